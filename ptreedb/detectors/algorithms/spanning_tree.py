"""The mini-MST: the minimum spanning tree of a query and its k nearest rows.

Wang, Wang, Ma and Wilkes, Information Systems 48, 2015, doi:10.1016/j.is.2014.09.002.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.algorithms.neighbor_distances import (
    OVERFLOW_DISTANCE,
    compute_lane_distances,
    gather_neighbors,
    pad_to_lanes,
)
from ptreedb.detectors.interface import DetectorContext
from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import FLOAT64_LANES
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import Metric, compute_distance


class Edges(NamedTuple):
    """The edge lengths of each query's mini-MST."""

    lengths: np.ndarray  # float64[m, k], in the order of Prim's algorithm, starting at the query
    max_length: np.ndarray  # float64[m]
    min_length: np.ndarray  # float64[m]: of the nonzero edges; infinite if there is none
    som: np.ndarray  # float64[m]: standard deviation over mean, or 0 if all lengths are 0

    @classmethod
    def allocate(cls, neighbors: Neighbors) -> Edges:
        """Return uninitialized arrays for the queries of `neighbors`."""
        return cls(np.empty_like(neighbors.distances), *np.empty((3, len(neighbors.ids))))


def compute_mini_mst_edges(context: DetectorContext, neighbors: Neighbors, cutoff: float = 0.0) -> Edges:
    """Build each query's mini-MST. On a tie, the earlier neighbor is added first.

    If all of a tree's edges are below `cutoff`, they may be reported as 0, which takes O(k) distances instead of O(k²).
    """
    metric = context.point_set.metric
    cutoff = float(metric.to_euclidean(np.array(cutoff))) * (1 - 1e-9)  # The conversion rounds.
    edges, points = Edges.allocate(neighbors), context.graph.get_point_values()
    queries = points if context.queries.values is context.point_set.points else context.queries.values
    build_spanning_trees(points, metric, queries, neighbors, cutoff, edges)
    return edges


@kernel
def build_spanning_trees(
    points: np.ndarray, metric: Metric, queries: np.ndarray, neighbors: Neighbors, cutoff: float, edges: Edges
) -> None:
    """Fill `edges` with Prim's algorithm. points: float64[d, n]. queries: float64[d, any]."""
    d, k = len(points), neighbors.points.shape[1]
    stride = pad_to_lanes(k)
    coordinates, scales, weights = np.empty(d * stride), np.empty((d, 2)), np.empty(d)
    distances = np.empty(stride)  # From each neighbor to the tree.
    lower_bounds = np.empty(stride)  # Infinite for a neighbor in the tree, which excludes it; otherwise 0.
    for query in range(len(neighbors.ids)):
        ids, lengths = neighbors.points[query], edges.lengths[query]
        column_count = gather_neighbors(
            points, metric, queries, neighbors, query, weights, coordinates, scales
        )
        active_scales = scales[:column_count]
        for i in range(stride):
            distances[i] = neighbors.distances[query, i] if i < k else np.inf

        if metric.is_cosine:  # The tree is the same under the Euclidean distance.
            for i in range(k):
                distances[i] = math.sqrt(2 * distances[i])

        if distances[0] < cutoff and _is_connected(
            coordinates, active_scales, distances, k, cutoff, lower_bounds
        ):
            for edge in range(k):
                lengths[edge] = 0.0
            edges.max_length[query], edges.min_length[query], edges.som[query] = 0.0, np.inf, 0.0
            continue

        for i in range(stride):
            lower_bounds[i] = 0.0 if i < k else np.inf
        last, lengths[0] = simd.to_signed(0), distances[0]
        for edge in range(1, k):
            lower_bounds[last] = np.inf
            if neighbors.distances[query, k - 1] > OVERFLOW_DISTANCE:
                for i in range(k):
                    distance = compute_distance(weights, metric.caps, points, ids[last], points, ids[i])
                    distances[i] = min(distances[i], distance)
            last = _relax_edges(coordinates, active_scales, last, distances, lower_bounds)
            lengths[edge] = distances[last]
        if metric.is_cosine:
            for edge in range(k):
                lengths[edge] *= lengths[edge] / 2
        edges.max_length[query], edges.min_length[query], edges.som[query] = _summarize_lengths(lengths)


@inline_kernel
def _is_connected(
    coordinates: np.ndarray,
    scales: np.ndarray,
    distances: np.ndarray,
    k: int,
    cutoff: float,
    lower_bounds: np.ndarray,
) -> bool:
    """Return whether two passes connect all k neighbors to the query by edges below `cutoff`.

    A neighbor is compared first with those of similar rank. `lower_bounds` is scratch: 0 if connected, else infinite.
    """
    stride, remaining = len(distances), k
    for i in range(stride):
        lower_bounds[i] = 0.0 if distances[i] < cutoff else np.inf
        remaining -= distances[i] < cutoff
    for _ in range(2):
        for i in range(k):
            offset, block_count = i & -FLOAT64_LANES, stride // FLOAT64_LANES
            while lower_bounds[i] and block_count:
                lanes = compute_lane_distances(coordinates, scales, stride, i, offset)
                if simd.compare_less(simd.maximum(lanes, simd.load_float64(lower_bounds, offset)), cutoff):
                    lower_bounds[i], remaining = 0.0, remaining - 1
                offset, block_count = (offset if offset else stride) - FLOAT64_LANES, block_count - 1
    return remaining == 0


@inline_kernel
def _relax_edges(
    coordinates: np.ndarray, scales: np.ndarray, last: int, distances: np.ndarray, lower_bounds: np.ndarray
) -> int:
    """Update `distances` with the edges from neighbor `last`, and return the index of the first minimum."""
    stride, minima = len(distances), simd.splat_float64(np.inf)
    for offset in range(0, stride, FLOAT64_LANES):
        lanes = compute_lane_distances(coordinates, scales, stride, last, offset)
        lanes = simd.minimum(lanes, simd.load_float64(distances, offset))
        lanes = simd.maximum(lanes, simd.load_float64(lower_bounds, offset))
        simd.store(distances, offset, lanes)
        minima = simd.minimum(minima, lanes)
    minimum, index = -simd.reduce_maximum(simd.subtract(0.0, minima)), 0
    for offset in range(stride - FLOAT64_LANES, -1, -FLOAT64_LANES):
        mask = simd.compare_not_greater(simd.load_float64(distances, offset), minimum)
        index = offset + simd.find_lowest_bit(mask | 1 << FLOAT64_LANES) if mask else index
    return index


@inline_kernel
def _summarize_lengths(lengths: np.ndarray) -> tuple[float, float, float]:
    """Return the maximum, the nonzero minimum and the SOM of `lengths`."""
    maximum, minimum = 0.0, np.inf
    for i in range(len(lengths)):
        maximum, minimum = max(maximum, lengths[i]), min(minimum, lengths[i] if lengths[i] > 0 else np.inf)
    scale = 1 / max(maximum, 1e-300)  # Squares of unscaled lengths could overflow.
    total = squares = 0.0
    for i in range(len(lengths)):
        total += lengths[i] * scale
    mean = total / len(lengths)
    for i in range(len(lengths)):
        squares += (lengths[i] * scale - mean) * (lengths[i] * scale - mean)
    return maximum, minimum, math.sqrt(squares / len(lengths)) / mean if maximum > 0 else 0.0
