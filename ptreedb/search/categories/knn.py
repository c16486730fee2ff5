"""Exact kNN search on a category index."""

from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.search.categories.index import (
    MAX_LEAF_SIZE,
    MAX_UNBOXED_SIZE,
    CategoryIndex,
    get_slot,
)
from ptreedb.search.categories.traversal import (
    QueryState,
    bound_distances,
    compute_leaf_distances,
    load_query,
    set_match_set,
)
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.queries import BATCH_MASK, BATCH_START, BATCH_STOP, Queries


class CategorySearcher(NamedTuple):
    """The kNN search on a category index."""

    category_index: CategoryIndex

    def fill(self, output: Neighbors, queries: Queries, min_distance: float = 0.0) -> int:
        """Write lists to the front of `output` and return their number. Omit k-distances below `min_distance`."""
        index, min_distance = (
            self.category_index,
            min_distance * (1 - 1e-6),
        )  # A mean of equal distances can round up.
        return _find_neighbors(index, QueryState.allocate(index), queries, min_distance, output)


@inline_kernel
def _is_nearer(left_distance: float, left_rank: int, right_distance: float, right_rank: int) -> bool:
    return left_distance < right_distance or (left_distance == right_distance and left_rank < right_rank)


@inline_kernel
def _insert_neighbor(ranks: np.ndarray, distances: np.ndarray, rank: int, new_distance: float) -> None:
    """Insert a point that is nearer than the last, unless a larger match set has listed it already."""
    is_listed = False
    for i in range(len(ranks)):
        is_listed |= ranks[i] == rank
    if is_listed:
        return
    i = len(ranks) - 1
    while i and _is_nearer(new_distance, rank, distances[i - 1], ranks[i - 1]):
        ranks[i], distances[i] = ranks[i - 1], distances[i - 1]
        i -= 1
    ranks[i], distances[i] = rank, new_distance


@inline_kernel
def _get_min_rank(index: CategoryIndex, subset: int, start: int, stop: int) -> int:
    return index.min_ranks[subset, get_slot(start, stop)] if stop - start > MAX_UNBOXED_SIZE else 0


@inline_kernel
def _search_group(
    index: CategoryIndex,
    state: QueryState,
    subset: int,
    queries: np.ndarray,
    query: int,
    min_distance: float,
    ranks: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Merge the query's group of `subset` into its neighbor list, nearer child first."""
    stack, bounds, depth = state.stack, state.stack_bounds, 1
    stack[0, 0], stack[0, 1] = state.groups[subset, 0], state.groups[subset, 1]
    bounds[0] = set_match_set(index, state, subset)
    while depth and distances[-1] >= min_distance:
        depth -= 1
        start, stop = stack[depth, 0], stack[depth, 1]
        if not _is_nearer(bounds[depth], _get_min_rank(index, subset, start, stop), distances[-1], ranks[-1]):
            continue
        if stop - start <= MAX_LEAF_SIZE:
            compute_leaf_distances(index, state, subset, start, stop, queries, query)
            for i in range(stop - start):
                rank = index.ranks[subset, start + i]
                if _is_nearer(state.leaf_distances[i], rank, distances[-1], ranks[-1]):
                    _insert_neighbor(ranks, distances, rank, state.leaf_distances[i])
            continue
        middle = (start + stop) // 2
        left = bound_distances(index, state, subset, start, middle)[0]
        right = bound_distances(index, state, subset, middle, stop)[0]
        left_index, right_index = (depth + 1, depth) if left <= right else (depth, depth + 1)
        stack[left_index, 0], stack[left_index, 1], bounds[left_index] = start, middle, left
        stack[right_index, 0], stack[right_index, 1], bounds[right_index] = middle, stop, right
        depth += 2


@kernel
def _find_neighbors(
    index: CategoryIndex, state: QueryState, queries: Queries, min_distance: float, output: Neighbors
) -> int:
    """Search the subsets in descending order, so that a point is first seen under its own match set.

    Under a smaller one its distance is overestimated, so it is either listed already or rejected again.
    """
    k, list_count = output.points.shape[1], 0
    ranks, distances = np.empty(k + queries.is_self_query, np.uint32), np.empty(k + queries.is_self_query)
    for batch in queries.batches:
        for query in range(batch[BATCH_START], batch[BATCH_STOP]):
            if not batch[BATCH_MASK] >> query - batch[BATCH_START] & 1:
                continue
            load_query(index, state, queries.values, query)
            for i in range(len(ranks)):
                ranks[i], distances[i] = 0xFFFFFFFF, np.inf
            for subset in range(len(index.keys) - 1, -1, -1):
                _search_group(index, state, subset, queries.values, query, min_distance, ranks, distances)
            if distances[-1] < min_distance:
                continue
            output.ids[list_count], output.groups[list_count], length = query, 0, 0
            for i in range(len(ranks)):
                exists = distances[i] < np.inf
                point = index.point_by_rank[ranks[i] if exists else 0]
                if length < k and not (queries.is_self_query and exists and point == query):
                    output.points[list_count, length], output.distances[list_count, length] = (
                        point,
                        distances[i],
                    )
                    length += 1
            list_count += 1
    return list_count
