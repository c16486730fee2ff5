"""LDOF: a row's mean distance to its neighbors, divided by their mean pairwise distance.

`density` defines the treatment of duplicates.
Zhang, Hutter and Jin, PAKDD 2009, doi:10.1007/978-3-642-01307-2_84.
"""

import numpy as np

from ptreedb.detectors.algorithms.density import (
    average_over_neighborhoods,
    build_ratio_scores,
    find_neighborhoods,
    map_neighborhoods,
)
from ptreedb.detectors.algorithms.neighbor_distances import (
    OVERFLOW_DISTANCE,
    compute_lane_distances,
    gather_neighbors,
    pad_to_lanes,
)
from ptreedb.detectors.interface import DetectorContext, InsufficientDataError, Scores
from ptreedb.runtime import simd
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.simd import FLOAT64_LANES
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import Metric, compute_distance


def detect(context: DetectorContext) -> Scores:
    if context.parameters.k == 1:
        raise InsufficientDataError("ldof requires pairs of neighbors, but k is 1. Increase k.")

    def compute_ratios(batch: Neighbors) -> np.ndarray:
        pair_means = np.empty(len(batch.ids))
        _compute_pair_means(
            context.point_set.points, context.point_set.metric, context.queries.values, batch, pair_means
        )
        return (
            average_over_neighborhoods(context, batch, batch.distances, np.zeros_like(pair_means))
            / pair_means
        )

    neighbors = find_neighborhoods(context)
    has_pairs = neighbors.points.shape[1] > 1
    ratios = (
        map_neighborhoods(context, neighbors, compute_ratios) if has_pairs else np.ones(len(neighbors.ids))
    )
    return build_ratio_scores(context, neighbors, ratios)


@kernel
def _compute_pair_means(
    points: np.ndarray, metric: Metric, queries: np.ndarray, neighbors: Neighbors, means: np.ndarray
) -> None:
    """Fill `means` (float64[m]) with the mean pairwise distance among each query's neighbors."""
    d, k = len(points), neighbors.points.shape[1]
    stride, pair_weight = pad_to_lanes(k), 2 / (k * (k - 1))
    coordinates, scales = np.empty(d * stride), np.empty((d, 2))
    weights, distances = np.empty(d), np.empty(stride)
    for query in range(len(means)):
        ids, total = neighbors.points[query], 0.0
        column_count = gather_neighbors(
            points, metric, queries, neighbors, query, weights, coordinates, scales
        )
        active_scales = scales[:column_count]
        for source in range(1, k):
            for offset in range(0, source, FLOAT64_LANES):
                simd.store(
                    distances,
                    offset,
                    compute_lane_distances(coordinates, active_scales, stride, source, offset),
                )
            if neighbors.distances[query, k - 1] > OVERFLOW_DISTANCE:
                for i in range(source):
                    distances[i] = compute_distance(weights, metric.caps, points, ids[source], points, ids[i])
            subtotal = 0.0
            for i in range(source):
                distance = distances[i] * distances[i] / 2 if metric.is_cosine else distances[i]
                subtotal += distance * pair_weight
            total += subtotal
        means[query] = total
