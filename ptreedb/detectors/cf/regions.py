"""Neighborhood merging: uniformly filled Z-order cells merge into regions, based on their root counts only.

Cells are split until they have fewer than 2m rows, or only duplicates. Such a cell is consistent if it has at least
m/2 rows. A larger cell is consistent if both halves are, and their root counts N0 and N1 satisfy
|N0 - N1| <= delta·N + √N. A region is a consistent cell of at least m rows whose parent is not consistent.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import FLOAT64_LANES
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.tree import SpatialTree
from ptreedb.search.z_order import VALUES_PER_TASK, sort_rows

MIN_SEED_ROWS, DEFAULT_SEED_ROWS, MAX_SEED_ROWS = 2, 8, 16
NO_REGION = -1


class Grid(NamedTuple):
    """A tree's points, partitioned into leaf cells. Only the order within a cell depends on the load order."""

    padded: np.ndarray  # float64[d * n + FLOAT64_LANES]: `points`, with padding for a full vector load
    points: np.ndarray  # float64[d, n]
    weights: np.ndarray  # float64[d]
    counts: np.ndarray  # int64[n]
    ids: np.ndarray  # uint32[n]: each point's index in the tree
    offsets: np.ndarray  # int64[cells + 1]: the first point of each cell
    levels: np.ndarray  # int64[cells + 1]: the level of the split at each offset; -1 at both ends
    row_offsets: np.ndarray  # int64[cells + 1]: the number of rows before each cell


def take_points(grid: Grid, indices: np.ndarray, workers: ThreadPool) -> np.ndarray:
    """Return grid.points[:, indices]."""
    values = np.empty((len(grid.points), len(indices)))
    workers.map_ranges(
        lambda a, b: grid.points[a:b].take(indices, axis=1, out=values[a:b], mode="clip"),
        len(values),
        VALUES_PER_TASK // len(indices) + 1,
    )
    return values


def get_seed_row_count(row_count: int) -> int:
    """Return m: lower for a small table, so that it has several regions, and higher for a large one, for speed."""
    m = max(min(row_count // 16, DEFAULT_SEED_ROWS), round(math.sqrt(row_count) / 8), MIN_SEED_ROWS)
    return min(m, MAX_SEED_ROWS)


def build_grid(tree: SpatialTree, workers: ThreadPool) -> Grid:
    """Split the points of `tree` in Z-order, down to cells of fewer than 2m rows."""
    padded = np.zeros(tree.points.size + FLOAT64_LANES)
    points = padded[:-FLOAT64_LANES].reshape(tree.points.shape)
    workers.map_ranges(
        lambda a, b: np.copyto(points[a:b], tree.points[a:b]),
        len(points),
        VALUES_PER_TASK // tree.point_count + 1,
    )
    ids, splits = sort_rows(
        points, tree.metric, 2 * get_seed_row_count(tree.row_count) - 1, workers, tree.counts
    )
    counts, offsets = tree.counts.take(ids), np.concatenate([[0], splits.positions, [len(ids)]])
    levels = np.concatenate([[-1], splits.levels, [-1]])
    row_offsets = np.concatenate([[0], np.cumsum(counts)[offsets[1:] - 1]])
    return Grid(padded, points, tree.metric.weights[0], counts, ids, offsets, levels, row_offsets)


def merge_cells(grid: Grid, delta: float) -> np.ndarray:
    """Return the first cell of each cell's region, or NO_REGION."""
    regions = np.full(len(grid.offsets) - 1, NO_REGION)
    stack = np.empty((len(regions), 2), np.int64)
    _merge_halves(
        grid.levels, grid.row_offsets, get_seed_row_count(int(grid.row_offsets[-1])), delta, stack, regions
    )
    return regions


@kernel
def _merge_halves(
    levels: np.ndarray, row_offsets: np.ndarray, m: int, delta: float, stack: np.ndarray, regions: np.ndarray
) -> None:
    """Merge cells bottom-up. `stack` holds the pending lower halves as (first cell, is consistent)."""
    depth = 0
    for stop in range(1, len(levels)):
        start = stop - 1
        is_consistent = 2 * (row_offsets[stop] - row_offsets[start]) >= m
        while levels[start] > levels[stop]:
            depth -= 1
            start, split, is_lower_consistent = stack[depth, 0], start, stack[depth, 1] == 1
            lower, upper = row_offsets[split] - row_offsets[start], row_offsets[stop] - row_offsets[split]
            is_balanced = abs(lower - upper) <= delta * (lower + upper) + math.sqrt(lower + upper)
            if is_lower_consistent and is_consistent and is_balanced:
                # A skipped level means that half of the parent cell is empty, which ends the region.
                is_consistent = levels[split] == max(levels[start], levels[stop]) + 1
                if not is_consistent:
                    _mark_region(regions, start, stop)
            else:
                if is_lower_consistent and lower >= m:
                    _mark_region(regions, start, split)
                if is_consistent and upper >= m:
                    _mark_region(regions, split, stop)
                is_consistent = False
        stack[depth, 0], stack[depth, 1] = start, is_consistent
        depth += 1
    if stack[0, 1] == 1:
        _mark_region(regions, 0, len(regions))


@inline_kernel
def _mark_region(regions: np.ndarray, start: int, stop: int) -> None:
    for cell in range(start, stop):
        regions[cell] = start
