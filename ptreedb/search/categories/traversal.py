"""Inline kernels for one query on a category index: its groups, node bounds and leaf distances."""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel
from ptreedb.search.categories.index import (
    MAX_LEAF_SIZE,
    MAX_UNBOXED_SIZE,
    STACK_SIZE,
    CategoryIndex,
    get_slot,
)
from ptreedb.search.metric import MAX_FLOAT, compute_distance, compute_squared_term

MIN_OVERFLOWED_DISTANCE = 1e154  # a lower bound on any distance whose square overflows


class QueryState(NamedTuple):
    """Scratch memory for one query."""

    values: np.ndarray  # float64[d]
    terms: np.ndarray  # float64[d]: what each indexed column adds to a squared distance
    groups: np.ndarray  # int64[subsets, 2]: the range of the points that equal the query in each subset
    stack: np.ndarray  # int64[STACK_SIZE, 2]
    stack_bounds: np.ndarray  # float64[STACK_SIZE]
    leaf_distances: np.ndarray  # float64[MAX_LEAF_SIZE]

    @classmethod
    def allocate(cls, index: CategoryIndex) -> QueryState:
        d = len(index.points)
        groups, stack = np.empty((len(index.keys), 2), np.int64), np.empty((STACK_SIZE, 2), np.int64)
        return cls(np.empty(d), np.zeros(d), groups, stack, np.empty(STACK_SIZE), np.empty(MAX_LEAF_SIZE))


@inline_kernel
def _bisect(keys: np.ndarray, key: int, low: int, high: int) -> int:
    """Return the first position in keys[low:high] whose key is at least `key`."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@inline_kernel
def load_query(index: CategoryIndex, state: QueryState, queries: np.ndarray, query: int) -> None:
    """Copy a query into `state` and find its groups. A missing or unseen value has an empty group."""
    for j in range(len(queries)):
        state.values[j] = queries[j, query]
    state.groups[0, 0], state.groups[0, 1] = 0, len(index.point_by_rank)
    for bit in range(len(index.indexed_columns)):
        code = state.values[index.indexed_columns[bit]]
        for parent in range(1 << bit):
            subset, start, stop = parent | 1 << bit, state.groups[parent, 0], state.groups[parent, 1]
            if code >= 0:
                key = start << 32 | np.int64(code)
                start = _bisect(index.keys[subset], key, start, stop)
                stop = _bisect(index.keys[subset], key + 1, start, stop)
            state.groups[subset, 0], state.groups[subset, 1] = start, stop if code >= 0 else start


@inline_kernel
def set_match_set(index: CategoryIndex, state: QueryState, match_set: int) -> float:
    """Count each indexed column outside `match_set` as a mismatch. Return the minimum distance that results."""
    for bit in range(len(index.indexed_columns)):
        j = index.indexed_columns[bit]
        is_mismatch = not match_set >> bit & 1 and not np.isnan(state.values[j])
        state.terms[j] = index.metric.caps[j] * index.metric.caps[j] if is_mismatch else 0.0
    squares = 0.0
    for j in range(len(state.terms)):
        squares += state.terms[j]
    return math.sqrt(squares)


@inline_kernel
def bound_distances(
    index: CategoryIndex, state: QueryState, subset: int, start: int, stop: int
) -> tuple[float, float]:
    """Return a lower and an upper bound on the distances to a node's points."""
    if stop - start <= MAX_UNBOXED_SIZE:
        return 0.0, np.inf
    box, lower, upper = index.boxes[subset, get_slot(start, stop)], 0.0, 0.0
    for j in range(len(state.values)):
        residual, value = index.residual_indices[j], state.values[j]
        if residual < 0:
            lower, upper = lower + state.terms[j], upper + state.terms[j]
        elif not np.isnan(value):
            low, high = box[residual, 0], box[residual, 1]
            weight, cap = index.metric.weights[0, j], index.metric.caps[j]
            lower += compute_squared_term(value, min(max(value, low), high), weight, cap)
            upper += max(
                compute_squared_term(value, low, weight, cap), compute_squared_term(value, high, weight, cap)
            )
    return math.sqrt(lower) if lower <= MAX_FLOAT else MIN_OVERFLOWED_DISTANCE, math.sqrt(upper)


@inline_kernel
def compute_leaf_distances(
    index: CategoryIndex,
    state: QueryState,
    subset: int,
    start: int,
    stop: int,
    queries: np.ndarray,
    query: int,
) -> None:
    """Set `state.leaf_distances` to the distances to a leaf's points under the current match set."""
    output, weights, caps = state.leaf_distances[: stop - start], index.metric.weights[0], index.metric.caps
    for i in range(len(output)):
        output[i] = 0.0
    for j in range(len(state.values)):
        residual, value, term = index.residual_indices[j], state.values[j], state.terms[j]
        if residual < 0:
            for i in range(len(output)):
                output[i] += term
        elif not np.isnan(value):
            column, weight, cap = index.values[subset, residual, start:stop], weights[j], caps[j]
            for i in range(len(output)):
                output[i] += compute_squared_term(value, column[i], weight, cap)
    has_overflow = False
    for i in range(len(output)):
        has_overflow |= output[i] > MAX_FLOAT
        output[i] = math.sqrt(output[i])
    if not has_overflow:
        return
    for i in range(len(output)):
        if output[i] > MAX_FLOAT:  # At this magnitude, the match set makes no difference.
            point = index.point_by_rank[index.ranks[subset, start + i]]
            output[i] = compute_distance(weights, caps, queries, query, index.points, point)
