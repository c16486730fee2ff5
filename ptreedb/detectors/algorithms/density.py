"""Neighborhoods and means for the density-ratio methods, including their treatment of duplicates.

A row with k duplicates has a k-distance of 0 and an infinite density. N(p) is therefore defined as the k nearest
*distinct* other points (all, if there are fewer) plus p's duplicates. A mean over N(p) counts every duplicate, while
k-distances, tree edges and pairwise distances use distinct points. A row with k or more duplicates scores 1.
Without duplicates, the scores equal the published definitions.

If N(p) contained nearly all points, an outlier would determine every other point's k-distance and appear equally
dense. By default N(p) therefore has at most a third of the distinct points, while the rules on rows still use k.
In such a table scores are at least 1, so that a rare row never ranks below a frequent one.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ptreedb.detectors.interface import DetectorContext, InsufficientDataError, Scores
from ptreedb.detectors.parameters import DetectorParameters
from ptreedb.detectors.registry import DetectorSpec
from ptreedb.runtime.jit import kernel
from ptreedb.search.knn_kernel import Neighbors

LISTS_PER_BATCH = 256
MIN_POINTS_PER_NEIGHBOR = 3


def map_neighborhoods(
    context: DetectorContext, neighbors: Neighbors, function: Callable[[Neighbors], np.ndarray]
) -> np.ndarray:
    """Apply `function` to cache-sized batches of `neighbors` in parallel, and concatenate the results."""

    @np.errstate(all="ignore")
    def run_task(start: int, stop: int) -> np.ndarray:
        return function(neighbors.select(slice(start * LISTS_PER_BATCH, stop * LISTS_PER_BATCH)))

    batch_count = math.ceil(len(neighbors.ids) / LISTS_PER_BATCH)
    return np.concatenate([[], *context.workers.map_adaptive(run_task, batch_count, "Scoring")])


def choose_neighbor_count(
    detector: DetectorSpec, parameters: DetectorParameters, k: int, point_count: int, is_self_query: bool
) -> int:
    """Return the number of distinct points in N(p). Raise if `parameters.k` makes all densities equal."""
    if point_count < 2:
        raise InsufficientDataError(
            "The training rows are all equal, so their density is undefined. Use a distance-based method."
        )
    if parameters.k is None:
        # A large N(p) does not distort pairwise distances, and they need at least one pair.
        k = (
            max(k, 2)
            if detector.density_input == "neighbor_pairs"
            else max(min(k, point_count // MIN_POINTS_PER_NEIGHBOR), 1)
        )
    elif detector.density_input == "k_distances" and 2 < point_count < k + 2:
        raise InsufficientDataError(
            f"{detector.name} with k={k} requires at least {k + 2:,} distinct rows, but there are {point_count:,}. "
            f"Omit k, or reduce it to at most {point_count - 2:,}."
        )
    return min(k, point_count - is_self_query)


def find_neighborhoods(context: DetectorContext) -> Neighbors:
    """Return the distinct points in N(p) for each query."""
    count = choose_neighbor_count(
        context.detector,
        context.parameters,
        context.k,
        context.point_set.point_count,
        context.queries.is_self_query,
    )
    return context.graph.find_nearest_points(context.queries, count, context.workers)


def get_training_values(
    context: DetectorContext, name: Hashable, compute: Callable[[DetectorContext, Neighbors], Any]
) -> Any:
    """Apply `compute` to the neighborhoods of the indexed points. For external queries, cache it under `name`."""
    if context.queries.is_self_query:
        return compute(context, find_neighborhoods(context))
    key = (
        name,
        choose_neighbor_count(
            context.detector, context.parameters, context.k, context.point_set.point_count, True
        ),
    )
    if key not in context.index.cache:
        training_context = context.self_query_context
        context.index.cache[key] = compute(training_context, find_neighborhoods(training_context))
    return context.index.cache[key]


def average_over_neighborhoods(
    context: DetectorContext, neighbors: Neighbors, neighbor_values: np.ndarray, duplicate_values: np.ndarray
) -> np.ndarray:
    """Return the mean over N(p) of `neighbor_values` (float64[m, k]) and `duplicate_values` (float64[m])."""
    means, duplicate_values = np.empty(len(neighbors.ids)), np.ascontiguousarray(duplicate_values)
    _compute_means(
        context.point_set.counts,
        context.queries.is_self_query,
        neighbors,
        neighbor_values,
        duplicate_values,
        means,
    )
    return means


def average_point_values(context: DetectorContext, neighbors: Neighbors, values: np.ndarray) -> np.ndarray:
    """Return the mean over N(p) of `values`, which has one entry for each indexed point."""
    duplicate_values = (
        values[neighbors.ids] if context.queries.is_self_query else np.zeros(len(neighbors.ids))
    )
    return average_over_neighborhoods(context, neighbors, values.take(neighbors.points), duplicate_values)


def build_ratio_scores(
    context: DetectorContext, neighbors: Neighbors, ratios: np.ndarray, point_count: int | None = None
) -> Scores:
    """Return `ratios` as scores, with 1 for queries that have k duplicates or a NaN ratio.

    `point_count` is the number of distinct points in the table, if `context.point_set` has only some of them.
    """
    counts, point_count = context.point_set.counts, point_count or context.point_set.point_count
    if context.parameters.k is None and point_count < MIN_POINTS_PER_NEIGHBOR * context.k:
        ratios = np.maximum(ratios, 1)
    if context.queries.is_self_query:
        duplicate_counts = counts[neighbors.ids] - 1
        if point_count == 2:  # There is only one distance, so the densities differ only by row count.
            ratios = np.maximum(counts[neighbors.points[:, 0]] / counts[neighbors.ids], 1)
    else:
        duplicate_counts = (counts[neighbors.points] * (neighbors.distances == 0)).sum(axis=1)
    return Scores(np.where((duplicate_counts >= context.k) | np.isnan(ratios), 1.0, ratios))


@kernel
def _compute_means(
    counts: np.ndarray,
    is_self_query: bool,
    neighbors: Neighbors,
    neighbor_values: np.ndarray,
    duplicate_values: np.ndarray,
    means: np.ndarray,
) -> None:
    for query in range(len(means)):
        row_count = counts[neighbors.ids[query]] - 1 if is_self_query else 0
        total = row_count * duplicate_values[query] if row_count else 0.0
        for i in range(neighbors.points.shape[1]):
            count = counts[neighbors.points[query, i]]
            total, row_count = total + count * neighbor_values[query, i], row_count + count
        means[query] = total / row_count
