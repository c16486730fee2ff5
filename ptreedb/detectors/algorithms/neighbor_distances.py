"""Inline kernels for distances among one query's neighbors, one SIMD vector at a time, rounded as in `metric`."""

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel
from ptreedb.runtime.simd import FLOAT64_LANES
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import Metric

OVERFLOW_DISTANCE = 1e150  # Above this k-distance, squared distances among the neighbors may overflow.


@inline_kernel
def pad_to_lanes(k: int) -> int:
    """Round `k` up to a multiple of FLOAT64_LANES."""
    return (k + FLOAT64_LANES - 1) // FLOAT64_LANES * FLOAT64_LANES


@inline_kernel
def gather_neighbors(
    points: np.ndarray,
    metric: Metric,
    queries: np.ndarray,
    neighbors: Neighbors,
    query: int,
    weights: np.ndarray,
    coordinates: np.ndarray,
    scales: np.ndarray,
) -> int:
    """Copy the columns that vary among the neighbors of `query` to `coordinates`, and return their number.

    coordinates: float64[d * pad_to_lanes(k)]. `scales` (float64[d, 2]) receives the weight and squared cap of each
    copied column. `weights` (float64[d]) receives the weights of all columns, with 0 where the query is NaN.
    """
    ids, count = neighbors.points[query], 0
    stride = pad_to_lanes(len(ids))
    for j in range(len(points)):
        is_missing = np.isnan(queries[j, neighbors.ids[query]])
        weights[j] = 0.0 if is_missing else metric.weights[neighbors.groups[query], j]
        scales[count, 0], scales[count, 1] = weights[j], metric.caps[j] * metric.caps[j]
        count += _gather_column(points[j], ids, coordinates[count * stride : (count + 1) * stride])
    return count


@inline_kernel
def _gather_column(column: np.ndarray, ids: np.ndarray, output: np.ndarray) -> bool:
    """Copy column[ids] to `output`, and return whether the values differ."""
    first, is_varying = column[ids[0]], False
    simd.store(output, len(output) - FLOAT64_LANES, simd.splat_float64(first))
    for i in range(len(ids)):
        value = output[i] = column[ids[i]]
        is_varying |= value != first
    return is_varying


@inline_kernel
def compute_lane_distances(
    coordinates: np.ndarray, scales: np.ndarray, stride: int, source: int, offset: int
) -> simd.Lanes:
    """Return the distances from gathered neighbor `source` to the FLOAT64_LANES neighbors from `offset` on."""
    squares = simd.splat_float64(0.0)
    for j in range(len(scales)):
        value = coordinates[np.uint64(j * stride + source)]
        differences = simd.subtract(value, simd.load_float64(coordinates, j * stride + offset))
        differences = simd.multiply(differences, scales[j, 0])
        squares = simd.add(squares, simd.minimum(simd.multiply(differences, differences), scales[j, 1]))
    return simd.sqrt(squares)
