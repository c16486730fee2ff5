"""Exact range counts on a category index."""

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.categories.index import (
    MAX_LEAF_SIZE,
    CategoryIndex,
)
from ptreedb.search.categories.traversal import (
    QueryState,
    bound_distances,
    compute_leaf_distances,
    load_query,
    set_match_set,
)
from ptreedb.search.queries import Queries


def count_in_categories(
    index: CategoryIndex, queries: Queries, ids: np.ndarray, radii: np.ndarray, workers: ThreadPool
) -> np.ndarray:
    """Return the number of rows within radii[i] of query ids[i]."""
    # In this order, consecutive balls have the same center or nearby memory.
    order = np.argsort(index.position_by_point[ids] if queries.is_self_query else ids)
    counts, ids, radii = np.zeros(len(ids), np.int64), ids[order].astype(np.int64), radii[order]

    def count_range(a: int, b: int) -> None:
        _count_rows(index, QueryState.allocate(index), queries.values, ids[a:b], radii[a:b], counts[a:b])

    workers.map_adaptive(count_range, len(ids), "Counting neighbors")
    counts[order] = counts.copy()
    return counts


@inline_kernel
def _count_group(
    index: CategoryIndex, state: QueryState, subset: int, queries: np.ndarray, query: int, radius: float
) -> int:
    """Count the rows in the query's group of `subset` that are within `radius` under the current match set."""
    stack, cumulative, depth, row_count = state.stack, index.cumulative_counts[subset], 1, 0
    stack[0, 0], stack[0, 1] = state.groups[subset, 0], state.groups[subset, 1]
    while depth:
        depth -= 1
        start, stop = stack[depth, 0], stack[depth, 1]
        lower, upper = bound_distances(index, state, subset, start, stop)
        if lower > radius or start == stop:
            continue
        if upper <= radius:
            row_count += cumulative[stop] - cumulative[start]
        elif stop - start <= MAX_LEAF_SIZE:
            compute_leaf_distances(index, state, subset, start, stop, queries, query)
            for i in range(start, stop):
                row_count += (cumulative[i + 1] - cumulative[i]) * (state.leaf_distances[i - start] <= radius)
        else:
            middle = (start + stop) // 2
            stack[depth, 1], stack[depth + 1, 0], stack[depth + 1, 1] = middle, middle, stop
            depth += 2
    return row_count


@kernel
def _count_rows(
    index: CategoryIndex,
    state: QueryState,
    queries: np.ndarray,
    ids: np.ndarray,
    radii: np.ndarray,
    counts: np.ndarray,
) -> None:
    """A group also holds the points of larger match sets, which inclusion-exclusion removes from its count."""
    for ball in range(len(ids)):
        if ball == 0 or ids[ball] != ids[ball - 1]:
            load_query(index, state, queries, ids[ball])
        for match_set in range(len(index.keys)):
            if set_match_set(index, state, match_set) > radii[ball]:
                continue
            for subset in range(match_set, len(index.keys)):
                if subset & match_set == match_set:
                    sign = 1 - 2 * (simd.popcount(subset ^ match_set) & 1)
                    counts[ball] += sign * _count_group(index, state, subset, queries, ids[ball], radii[ball])
