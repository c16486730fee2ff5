"""The layout of the category index, and its construction.

The k-d trees are implicit: a node is a range of positions, and its children are its halves. A node of more than
`MAX_UNBOXED_SIZE` points has a box, at the slot of its midpoint. Midpoints are at least `SLOT_WIDTH` apart.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import find_min_max
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import Metric
from ptreedb.search.sorting import argsort_points
from ptreedb.search.tree import SpatialTree

MIN_CARDINALITY = 17  # The spatial tree separates fewer values in at most four levels.
MAX_INDEXED_COLUMNS = 4  # Each one doubles the index. Further text columns are residual.
SLOT_WIDTH = 8
MAX_UNBOXED_SIZE = 2 * SLOT_WIDTH
MAX_LEAF_SIZE = 2 * MAX_UNBOXED_SIZE
STACK_SIZE = 64


class CategoryIndex(NamedTuple):
    """A subset is a bit mask over `indexed_columns`. Each subset has its own order of the points."""

    points: np.ndarray  # the tree's points
    metric: Metric
    point_by_rank: np.ndarray  # int64[n]
    position_by_point: np.ndarray  # uint32[n]: in the order of the empty subset
    indexed_columns: np.ndarray  # int64[t]
    residual_indices: np.ndarray  # int64[d]: each column's index among the residual ones, or -1
    keys: np.ndarray  # int64[subsets, n], sorted: the parent group's start << 32 | the last column's code
    ranks: np.ndarray  # uint32[subsets, n]
    values: np.ndarray  # float64[subsets, residual columns, n]
    boxes: np.ndarray  # float64[subsets, slots, residual columns, 2]
    min_ranks: np.ndarray  # uint32[subsets, slots]
    cumulative_counts: np.ndarray  # int64[subsets, n + 1]

    def replace_counts(self, counts: np.ndarray) -> CategoryIndex:
        """Return an index in which point p stands for counts[p] rows."""
        cumulative = np.zeros_like(self.cumulative_counts)
        np.cumsum(counts[self.point_by_rank][self.ranks], axis=1, out=cumulative[:, 1:])
        return self._replace(cumulative_counts=cumulative)


def select_indexed_columns(tree: SpatialTree) -> np.ndarray:
    """Return the text columns of highest cardinality, or none if the spatial tree is the faster search.

    That is so in a forest, whose groups are small. It is also so for moderate cardinalities beside several residual
    columns, which the tree measures with vector instructions. The thresholds are near the measured break-even points.
    """
    columns = np.flatnonzero(tree.metric.is_categorical)
    if len(tree.roots) > 1:
        return columns[:0]
    cardinalities = np.array([len(np.unique(tree.points[j])) for j in columns], np.int64)
    order = np.argsort(-cardinalities, kind="stable")[:MAX_INDEXED_COLUMNS]
    order = order[cardinalities[order] >= MIN_CARDINALITY]
    residual_count = len(tree.points) - len(order)
    max_cardinality = min(64 * 2**residual_count, 1 << 10 if residual_count <= 8 else 1 << 15)
    has_many_values = cardinalities.max(initial=0) > max_cardinality
    has_many_combinations = math.prod(cardinalities[order].tolist()) > 64 * 4**residual_count
    return columns[order] if has_many_values or has_many_combinations else columns[:0]


def estimate_index_bytes(tree: SpatialTree, indexed_count: int) -> int:
    """Return the peak memory of a category index over `indexed_count` columns."""
    residual_count = len(tree.points) - indexed_count
    return tree.point_count * ((40 + 10 * residual_count << indexed_count) + 16 * residual_count)


def build_category_index(
    tree: SpatialTree, indexed_columns: np.ndarray, workers: ThreadPool
) -> CategoryIndex:
    """Index `indexed_columns`, whose values are dictionary codes: integers from 0."""
    (d, n), subset_count, point_by_rank = tree.points.shape, 1 << len(indexed_columns), argsort_points(tree)
    residual_columns, residual_indices = np.setdiff1d(np.arange(d), indexed_columns), np.full(d, -1)
    residual_indices[residual_columns] = np.arange(len(residual_columns))
    values = tree.points[np.ix_(residual_columns, point_by_rank)]
    value_ranks = np.empty(values.shape, np.int64)
    for column, output in zip(values, value_ranks, strict=True):
        output[:] = np.unique(column, return_inverse=True)[1]

    keys, ranks = np.zeros((subset_count, n), np.int64), np.empty((subset_count, n), np.uint32)
    ranks[0] = np.arange(n)
    for subset in range(1, subset_count):
        bit = subset.bit_length() - 1
        parent = subset ^ 1 << bit
        codes = tree.points[indexed_columns[bit], point_by_rank[ranks[parent]]].astype(np.int64)
        unsorted_keys = np.searchsorted(keys[parent], keys[parent]) << 32 | codes
        order = np.argsort(unsorted_keys)
        keys[subset], ranks[subset] = unsorted_keys[order], ranks[parent, order]

    slot_count = n // SLOT_WIDTH + 1
    index = CategoryIndex(
        tree.points,
        tree.metric,
        point_by_rank,
        np.empty(n, np.uint32),
        indexed_columns,
        residual_indices,
        keys,
        ranks,
        values=np.empty((subset_count, *values.shape)),
        boxes=np.empty((subset_count, slot_count, len(values), 2)),
        min_ranks=np.empty((subset_count, slot_count), np.uint32),
        cumulative_counts=np.empty((subset_count, n + 1), np.int64),
    )
    workers.map(lambda subset: _build_trees(index, subset, values, value_ranks), range(subset_count))
    index.position_by_point[point_by_rank[ranks[0]]] = np.arange(n)
    return index.replace_counts(tree.counts)


@inline_kernel
def get_slot(start: int, stop: int) -> int:
    return (start + stop) // 2 // SLOT_WIDTH


@kernel
def _build_trees(index: CategoryIndex, subset: int, values: np.ndarray, value_ranks: np.ndarray) -> None:
    """Order each group of `subset` as a k-d tree. `values` and `value_ranks` are indexed by rank."""
    keys, ranks, group_start = index.keys[subset], index.ranks[subset], 0
    weights, caps, stack = index.metric.weights[0], index.metric.caps, np.empty((STACK_SIZE, 2), np.int64)
    while group_start < len(keys):
        group_stop = group_start + 1
        while group_stop < len(keys) and keys[group_stop] == keys[group_start]:
            group_stop += 1
        stack[0, 0], stack[0, 1], depth, group_start = group_start, group_stop, 1, group_stop
        while depth:
            depth -= 1
            start, stop = stack[depth, 0], stack[depth, 1]
            split_column, max_extent, slot = -1, 0.0, get_slot(start, stop)
            for j in range(len(weights)):
                residual = index.residual_indices[j]
                if residual < 0:
                    continue
                column = index.values[subset, residual, start:stop]
                for i in range(stop - start):
                    column[i] = values[residual, ranks[start + i]]
                if stop - start > MAX_UNBOXED_SIZE:
                    low, high = find_min_max(column)
                    index.boxes[subset, slot, residual, 0], index.boxes[subset, slot, residual, 1] = low, high
                    extent = min((high - low) * weights[j], caps[j])
                    if extent > max_extent:
                        split_column, max_extent = residual, extent
            if stop - start > MAX_UNBOXED_SIZE:
                index.min_ranks[subset, slot] = ranks[start:stop].min()
            if stop - start <= MAX_LEAF_SIZE:
                continue

            sort_keys, middle = np.empty(stop - start, np.int64), (start + stop) // 2
            for i in range(stop - start):
                rank = np.int64(ranks[start + i])
                sort_keys[i] = (value_ranks[split_column, rank] << 32 if split_column >= 0 else 0) | rank
            sort_keys = np.partition(sort_keys, middle - start)
            for i in range(stop - start):
                ranks[start + i] = sort_keys[i] & 0xFFFFFFFF
            stack[depth, 1], stack[depth + 1, 0], stack[depth + 1, 1] = middle, middle, stop
            depth += 2
