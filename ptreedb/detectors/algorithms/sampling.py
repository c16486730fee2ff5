"""The distance from each query to the nearest row of several small samples, rounded as in `metric`.

The queries of a batch are close together, so their bounding box prunes most rows of a sample.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import FLOAT64_LANES, WIDE_LANES, find_min_max
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import MAX_FLOAT, compute_distance, compute_squared_term
from ptreedb.search.queries import BATCH_START, Queries


class QueryBatches(NamedTuple):
    """Batch b is values[:, offsets[b] : offsets[b + 1]]: up to WIDE_LANES queries with the same missing columns."""

    values: np.ndarray  # float64[d, m]
    offsets: np.ndarray  # int64[batches + 1]

    @classmethod
    def from_queries(cls, queries: Queries) -> QueryBatches:
        return cls(queries.values, np.append(queries.batches[:, BATCH_START], queries.values.shape[1]))

    def accumulate(self, add: Callable[[QueryBatches, np.ndarray], None], workers: ThreadPool) -> np.ndarray:
        """Call add(batches, totals) on ranges of batches in parallel, and return totals (float64[m])."""
        totals, (values, offsets) = np.zeros(self.values.shape[1]), self
        workers.map_adaptive(
            lambda a, b: add(QueryBatches(values, offsets[a : b + 1]), totals), len(offsets) - 1, "Scoring"
        )
        return totals


class RandomSamples(NamedTuple):
    """Samples of `size` rows each, and the metric for distances to them."""

    rows: np.ndarray  # float64[d, samples * size]
    size: int
    weights: np.ndarray  # float64[d]
    caps: np.ndarray  # float64[d]
    is_cosine: bool = False

    def compute_mean_distances(self, queries: QueryBatches, workers: ThreadPool) -> np.ndarray:
        """Return each query's distance to the nearest row of a sample, averaged over the samples."""
        return queries.accumulate(partial(_add_nearest_distances, *self), workers)


@inline_kernel
def compute_bounding_box(values: np.ndarray, start: int, stop: int, box: np.ndarray) -> None:
    """Fill `box` (float64[d, 2]) with the min and max of values[:, start:stop], or NaN for a missing column."""
    for j in range(len(values)):
        box[j, 0], box[j, 1] = (
            (np.nan, np.nan) if np.isnan(values[j, start]) else find_min_max(values[j, start:stop])
        )


@kernel
def _add_nearest_distances(
    rows: np.ndarray,
    size: int,
    weights: np.ndarray,
    caps: np.ndarray,
    is_cosine: bool,
    queries: QueryBatches,
    means: np.ndarray,
) -> None:
    """Visit each sample's rows in ascending order of their lower bounds, until no query's nearest can change."""
    d, row_count = rows.shape
    tile, box, columns = np.empty(d * WIDE_LANES), np.empty((d, 2)), np.empty(d, np.int64)
    lower_bounds, min_squares = np.empty(row_count), np.empty(WIDE_LANES)
    for batch in range(len(queries.offsets) - 1):
        start, stop = queries.offsets[batch], queries.offsets[batch + 1]
        for row in range(row_count):
            lower_bounds[row] = 0.0
        compute_bounding_box(queries.values, start, stop, box)
        for j in range(d):
            values = queries.values[j, start:stop]
            for lane in range(WIDE_LANES):
                tile[j * WIDE_LANES + lane] = values[min(lane, len(values) - 1)]
            low, high, weight, cap, column = box[j, 0], box[j, 1], weights[j], caps[j], rows[j]
            if not np.isnan(low):
                for row in range(row_count):
                    lower_bounds[row] += compute_squared_term(
                        min(max(column[row], low), high), column[row], weight, cap
                    )

        for first in range(0, row_count, size):
            for lane in range(WIDE_LANES):
                min_squares[lane] = np.inf
            upper_bound = np.inf
            while True:
                row = first
                for other in range(first, first + size):
                    row = other if lower_bounds[other] < lower_bounds[row] else row
                if lower_bounds[row] >= upper_bound:
                    break
                lower_bounds[row], count = np.inf, 0
                for j in range(d):  # Skip the columns in which the row equals every query.
                    columns[count] = j
                    count += (box[j, 0] < rows[j, row]) | (box[j, 1] > rows[j, row]) | (box[j, 0] < box[j, 1])
                upper_bound = _update_min_squares(
                    tile, columns[:count], rows, row, weights, caps, min_squares
                )
            for query in range(start, stop):
                distance = math.sqrt(min_squares[query - start])
                if distance > MAX_FLOAT:  # The square overflowed.
                    for row in range(first, first + size):
                        distance = min(
                            distance, compute_distance(weights, caps, queries.values, query, rows, row)
                        )
                distance = distance * distance / 2 if is_cosine else distance
                means[query] += distance * (size / row_count)


@inline_kernel
def _update_min_squares(
    tile: np.ndarray,
    columns: np.ndarray,
    rows: np.ndarray,
    row: int,
    weights: np.ndarray,
    caps: np.ndarray,
    min_squares: np.ndarray,
) -> float:
    """Lower each query's entry in `min_squares` to its squared distance to `row`, and return the largest entry."""
    maxima = simd.splat_float64(0.0)
    for lane in range(0, WIDE_LANES, 2 * FLOAT64_LANES):
        first = second = simd.splat_float64(0.0)
        for i in range(len(columns)):
            j, offset = np.uint64(columns[i]), columns[i] * WIDE_LANES + lane
            value, weight, cap = rows[j, np.uint64(row)], weights[j], caps[j]
            first = _add_term(first, simd.load_float64(tile, offset), value, weight, cap)
            second = _add_term(second, simd.load_float64(tile, offset + FLOAT64_LANES), value, weight, cap)
        first = simd.minimum(first, simd.load_float64(min_squares, lane))
        second = simd.minimum(second, simd.load_float64(min_squares, lane + FLOAT64_LANES))
        simd.store(min_squares, lane, first)
        simd.store(min_squares, lane + FLOAT64_LANES, second)
        maxima = simd.maximum(maxima, simd.maximum(first, second))
    return simd.reduce_maximum(maxima)


@inline_kernel
def _add_term(
    squares: simd.Lanes, queries: simd.Lanes, value: float, weight: float, cap: float
) -> simd.Lanes:
    differences = simd.multiply(simd.subtract(queries, value), weight)
    return simd.add(squares, simd.minimum(simd.multiply(differences, differences), cap * cap))
