"""LOCI: MDEF divided by its standard deviation, which is high if a row has fewer neighbors than nearby rows have.

For a radius r, each row within r of p, including p, counts the rows within r / 2 of itself. The paper evaluates every
radius, in cubic time. This implementation takes the maximum over three: the distances to p's k-th, 2k-th and 4k-th
neighbor, or to its last. The score is 0 if all counts are equal. Rows tied at a radius are all inside it.
Papadimitriou, Kitagawa, Gibbons and Faloutsos, ICDE 2003, doi:10.1109/ICDE.2003.1260802.
"""

import math
from collections.abc import Iterator

import numpy as np

from ptreedb.detectors.algorithms.ball_counts import MAX_BALLS_PER_CALL, count_rows_in_balls
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.runtime.jit import kernel
from ptreedb.search.duplicates import expand_duplicates
from ptreedb.search.knn_kernel import Neighbors

K_MULTIPLES = np.array([1, 2, 4])
PASS_COST_PER_POINT = 1024  # Listing a ball costs its squared size, in the same unit.
SQUARE_RADIX = 1 << 31  # Squared counts are summed as two digits, so that neither sum overflows.


def detect(context: DetectorContext) -> Scores:
    index, tree, workers = context.index, context.tree, context.workers
    ranks = np.minimum(K_MULTIPLES * context.k, tree.row_count - 1)
    list_length = int(ranks[-1]) + 1  # One extra neighbor reveals ties at the largest radius.
    neighbors = index.find_nearest_points(index.self_queries, min(list_length, tree.row_count - 1), workers)
    nearest_rows = expand_duplicates(tree, index.self_queries, neighbors)
    radii, scores = nearest_rows.distances[:, ranks - 1], np.full(tree.point_count, -np.inf)
    is_pending = np.ones(radii.shape, bool)

    # A ball whose radius ties with the end of its list may contain any number of points.
    is_truncated = (radii[:, -1] == neighbors.distances[:, -1]) & (list_length < tree.point_count - 1)
    for radius, ids in _group_large_balls(context, np.flatnonzero(is_truncated), radii[is_truncated, -1]):
        scores[ids] = np.maximum(scores[ids], _score_by_range_counts(context, nearest_rows, ids, radius))
        is_pending[ids] &= radii[ids] != radius
    radii[~is_pending] = 0  # A scored ball must not lengthen its list.

    pending = neighbors.ids[is_pending.any(axis=1)]
    while len(pending):
        batch_size, truncated = MAX_BALLS_PER_CALL // (2 * list_length) + 1, []
        for start in range(0, len(pending), batch_size):
            ids = pending[start : start + batch_size]
            if list_length == ranks[-1] + 1:
                lists = neighbors.select(ids)
            else:
                queries = index.self_queries.select_queries(ids)
                lists = index.find_nearest_points(queries, min(list_length, tree.point_count - 1), workers)
            is_complete = (lists.distances[:, -1] > radii[ids].max(axis=1)) | (
                list_length >= tree.point_count - 1
            )
            truncated.append(ids[~is_complete])
            ids, lists = ids[is_complete], lists if is_complete.all() else lists.select(is_complete)
            ball_scores = _score_by_lists(context, nearest_rows, lists, radii[ids])
            scores[ids] = np.maximum(
                scores[ids], ball_scores.max(axis=1, where=is_pending[ids], initial=-np.inf)
            )
        pending, list_length = np.concatenate(truncated), 2 * list_length
    return Scores(scores)


def _group_large_balls(
    context: DetectorContext, ids: np.ndarray, radii: np.ndarray
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each radius whose balls cost more to list than one pass over all points, with their centers."""
    sizes = context.index.count_rows_within(context.index.self_queries, ids, radii, context.workers)
    distinct_radii, groups = np.unique(radii, return_inverse=True)
    listing_costs = np.bincount(groups, np.minimum(sizes, context.point_set.point_count) ** 2.0)
    for group in np.flatnonzero(listing_costs > PASS_COST_PER_POINT * context.point_set.point_count):
        yield distinct_radii[group], ids[groups == group]


def _score_by_range_counts(
    context: DetectorContext, nearest_rows: Neighbors, ids: np.ndarray, radius: float
) -> np.ndarray:
    """Return MDEF / sigma at one radius from weighted range counts, which do not enumerate a ball's points."""
    centers = nearest_rows.ids.astype(np.uint32)
    counts = count_rows_in_balls(context, nearest_rows, centers, np.full(len(centers), radius / 2))

    def sum_weights(weights: np.ndarray | None) -> np.ndarray:
        sums = context.index.count_rows_within(
            context.index.self_queries, ids, np.full(len(ids), radius), context.workers, weights
        )
        return sums.astype(object)  # The variance needs more than 64 bits.

    row_counts, totals = sum_weights(None), sum_weights(counts)
    high, low = np.divmod(counts * counts, SQUARE_RADIX)
    squares = sum_weights(low + 1) - row_counts
    if high.any():
        squares += (sum_weights(high + 1) - row_counts) * SQUARE_RADIX
    excesses = (totals - row_counts * counts[ids]).astype(float)
    sigmas = np.sqrt((row_counts * squares - totals * totals).astype(float))
    return np.divide(excesses, sigmas, out=np.zeros(len(ids)), where=sigmas > 0)


def _score_by_lists(
    context: DetectorContext, nearest_rows: Neighbors, lists: Neighbors, radii: np.ndarray
) -> np.ndarray:
    """Return MDEF / sigma at each of `radii` (float64[m, 3]). `lists` must contain every point within them."""
    centers, half_radii, run_ends = _list_counting_balls(lists, radii)
    counts = count_rows_in_balls(context, nearest_rows, centers, half_radii)
    return _compute_run_scores(context.point_set.counts, centers, counts, run_ends).reshape(radii.shape)


@kernel
def _list_counting_balls(lists: Neighbors, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one run of balls for each query and radius, the query's ball first: centers, radii and run ends."""
    k = lists.points.shape[1]
    centers, half_radii = np.empty(radii.size * (k + 1), np.uint32), np.empty(radii.size * (k + 1))
    run_ends, ball = np.empty(radii.size, np.int64), 0
    for run in range(radii.size):
        query = run // radii.shape[1]
        radius = radii[query, run % radii.shape[1]]
        centers[ball], half_radii[ball], ball = lists.ids[query], radius / 2, ball + 1
        for i in range(k):
            if lists.distances[query, i] > radius:
                break
            centers[ball], half_radii[ball], ball = lists.points[query, i], radius / 2, ball + 1
        run_ends[run] = ball
    return centers[:ball], half_radii[:ball], run_ends


@kernel
def _compute_run_scores(
    weights: np.ndarray, centers: np.ndarray, counts: np.ndarray, run_ends: np.ndarray
) -> np.ndarray:
    """Return (mean - first) / standard deviation of each run of `counts`, weighted by weights[center]."""
    scores, start = np.empty(len(run_ends)), 0
    for run in range(len(run_ends)):
        row_count = total = squares = 0.0
        for ball in range(start, run_ends[run]):
            weight, excess = weights[centers[ball]], float(counts[ball] - counts[start])
            row_count += weight
            total += weight * excess
            squares += weight * excess * excess
        scores[run] = total / math.sqrt(row_count * squares - total * total) if squares else 0.0
        start = run_ends[run]
    return scores
