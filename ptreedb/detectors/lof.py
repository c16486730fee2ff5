"""LOF: the mean density of a row's neighbors, divided by the row's density. `density` defines duplicates.

A density is the reciprocal of the mean reachability distance, max(d_k(o), d(p, o)), to the neighbors o.
Breunig, Kriegel, Ng and Sander, SIGMOD 2000, doi:10.1145/342009.335388.
"""

import numpy as np

from ptreedb.detectors.algorithms.density import (
    average_over_neighborhoods,
    average_point_values,
    build_ratio_scores,
    find_neighborhoods,
    get_training_values,
    map_neighborhoods,
)
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.search.knn_kernel import Neighbors


def detect(context: DetectorContext) -> Scores:
    k_distances, densities = get_training_values(context, __name__, _fit_densities)
    neighbors = find_neighborhoods(context)
    return compute_outlier_factors(context, neighbors, k_distances, densities, context.point_set.point_count)


def compute_outlier_factors(
    context: DetectorContext,
    neighbors: Neighbors,
    k_distances: np.ndarray,
    densities: np.ndarray,
    point_count: int,
) -> Scores:
    """Score the queries of `neighbors`. `k_distances` and `densities` have one entry for each indexed point."""

    def compute_ratios(batch: Neighbors) -> np.ndarray:
        if context.queries.is_self_query:
            query_densities = densities[batch.ids]
        else:
            query_densities = _compute_batch_densities(context, batch, k_distances)
        return average_point_values(context, batch, densities) / query_densities

    return build_ratio_scores(
        context, neighbors, map_neighborhoods(context, neighbors, compute_ratios), point_count
    )


def compute_densities(context: DetectorContext, neighbors: Neighbors, k_distances: np.ndarray) -> np.ndarray:
    """Return the local reachability density of each query of `neighbors`."""
    return map_neighborhoods(
        context, neighbors, lambda batch: _compute_batch_densities(context, batch, k_distances)
    )


def _fit_densities(context: DetectorContext, neighbors: Neighbors) -> tuple[np.ndarray, np.ndarray]:
    k_distances = neighbors.distances[:, -1].copy()
    return k_distances, compute_densities(context, neighbors, k_distances)


def _compute_batch_densities(
    context: DetectorContext, batch: Neighbors, k_distances: np.ndarray
) -> np.ndarray:
    reachabilities = np.maximum(k_distances.take(batch.points), batch.distances)
    return 1 / average_over_neighborhoods(context, batch, reachabilities, batch.distances[:, -1])
