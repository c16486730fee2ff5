"""The spatial tree (a Peano count tree): distinct points in nodes that have root counts and tight bounding boxes.

`z_order` sorts the rows into HOBit cells, and `leaves` divides those into leaves of up to 64 points. A node's points
are contiguous, and so are its rows. A leaf has a tile for each column that varies in it: 64 float32 values, scaled and
relative to the leaf's low corner. The search filters on the tiles.

Many small groups of rows can share one tree as a forest. Each has its own root and weights, and is searched alone.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.simd import CACHE_LINE_BYTES, WIDE_LANES, find_min_max
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.leaves import MAX_CELL_ROWS, build_leaves
from ptreedb.search.metric import Metric
from ptreedb.search.preaggregation import aggregate_rows
from ptreedb.search.z_order import VALUES_PER_TASK, Splits, sort_rows


class TreeNodes(NamedTuple):
    """Node 0 is the root. Each array except the last two has one entry for each node."""

    start: np.ndarray  # int64: the node contains points[:, start:stop]
    stop: np.ndarray
    lower: np.ndarray  # int64: the lower child, which the upper child follows; 0 in a leaf
    split_column: np.ndarray  # int64: the column in which the children are farthest apart
    low: np.ndarray  # float64[nodes, d], in column units
    high: np.ndarray
    first_tile: np.ndarray  # int64: a leaf has the tiles first_tile:stop_tile
    stop_tile: np.ndarray
    tile_column: np.ndarray  # int32[tiles]
    tiles: np.ndarray  # float32[tiles * WIDE_LANES]


@dataclass(frozen=True, eq=False)
class SpatialTree:
    """Rows are numbered by their position in the columns that the tree was built from."""

    points: np.ndarray  # float64[d, point_count], distinct within a group
    rows: np.ndarray  # uint32[row_count]: point p has the ascending rows[first_row[p] : first_row[p + 1]]
    first_row: np.ndarray  # int64[point_count + 1]
    metric: Metric
    unit: float  # from distances to filter units: a power of two that keeps them in float32's range
    nodes: TreeNodes
    leaves: np.ndarray  # int64: the leaf nodes, in the order of their points
    depth: int
    roots: np.ndarray  # int64[groups]: each group's node

    @property
    def point_count(self) -> int:
        return self.points.shape[1]

    @property
    def row_count(self) -> int:
        return len(self.rows)

    @cached_property
    def leaf_groups(self) -> np.ndarray:
        """The group of each of `leaves`."""
        return np.searchsorted(self.nodes.stop[self.roots], self.nodes.start[self.leaves], side="right")

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows of each point."""
        return np.diff(self.first_row)

    def get_counts(self, points: np.ndarray) -> np.ndarray:
        """Return counts[points] without materializing `counts`."""
        return self.first_row[points + 1] - self.first_row[points]

    def get_root_counts(self, nodes: np.ndarray) -> np.ndarray:
        """Return the number of rows in each of `nodes`."""
        return self.first_row[self.nodes.stop[nodes]] - self.first_row[self.nodes.start[nodes]]


def build_tree(columns: np.ndarray, metric: Metric, workers: ThreadPool) -> SpatialTree:
    """Build the tree of `columns` (C-contiguous float64[d, n], n > 0), whose memory it may reuse.

    All values and column ranges must be finite, and all weights positive.
    """
    if aggregate := aggregate_rows(columns, workers):
        columns = aggregate.points
    rows, splits = sort_rows(columns, metric, MAX_CELL_ROWS, workers)
    tree = _build_from_cells(columns, rows, splits, np.array([0, len(rows)]), metric, workers)
    if not aggregate:
        return tree
    rows, first_row = aggregate.expand_order(tree.rows, tree.first_row, workers)
    return replace(tree, rows=rows, first_row=first_row)


def build_forest(
    columns: np.ndarray, offsets: np.ndarray, metric: Metric, workers: ThreadPool
) -> SpatialTree:
    """Build one tree for the groups columns[:, offsets[g] : offsets[g + 1]], each of 1 to MAX_CELL_ROWS rows."""
    splits = Splits(offsets[1:-1], np.arange(len(offsets) - 2))
    return _build_from_cells(
        columns, np.arange(offsets[-1], dtype=np.uint32), splits, offsets, metric, workers
    )


def create_empty_tree() -> SpatialTree:
    """Return a tree of one uninitialized leaf, which has the right types for compiling kernels."""
    offsets, metric = np.arange(2), Metric.from_weights(np.ones(1))
    nodes, leaves = _allocate_nodes(1, Splits(offsets, np.full(2, -1)))
    return SpatialTree(
        np.zeros((1, 1)), np.zeros(1, np.uint32), offsets, metric, 1.0, nodes, leaves, 0, leaves
    )


def _build_from_cells(
    columns: np.ndarray,
    rows: np.ndarray,
    splits: Splits,
    group_offsets: np.ndarray,
    metric: Metric,
    workers: ThreadPool,
) -> SpatialTree:
    points, first_row, splits = build_leaves(columns, rows, splits, metric.weights, workers)
    unit = _choose_unit(points, metric)
    nodes, leaves = _allocate_nodes(len(points), splits)
    group_splits = np.searchsorted(first_row[splits.positions], group_offsets)
    groups, scales = (
        np.repeat(np.arange(len(group_offsets) - 1), np.diff(group_splits)),
        metric.weights * unit,
    )
    workers.map_ranges(
        lambda a, b: _fill_leaves(nodes, leaves[a:b], groups[a:b], a * len(points), points, scales),
        len(leaves),
        VALUES_PER_TASK // (WIDE_LANES * len(points)) + 1,
    )
    depth = _link_nodes(nodes, splits.levels, groups, scales)
    roots = _get_nodes_between(splits, group_splits[:-1], group_splits[1:])
    return SpatialTree(points, rows, first_row, metric, unit, nodes, leaves, depth, roots)


def _get_nodes_between(splits: Splits, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Split s creates the nodes 2s - 1 and 2s. A node was created by the deeper of the splits at its two ends."""
    return np.where(splits.levels[right] > splits.levels[left], 2 * right - 1, 2 * left)


def _choose_unit(points: np.ndarray, metric: Metric) -> float:
    sample = points[:, :: points.shape[1] // 32 + 1]
    with np.errstate(over="ignore"):
        steps = np.sort((np.abs(np.diff(sample)).T * metric.weights[0]).max(axis=1))
    median = steps[len(steps) // 2] if len(steps) else 1.0
    # A tiny spread gives a huge weight, whose product with the unit must stay finite.
    min_exponent = max(-400, math.frexp(metric.weights.max())[1] - 1000)
    return 2.0 ** -min(max(math.frexp(median)[1], min_exponent), 400)


def _allocate_nodes(d: int, splits: Splits) -> tuple[TreeNodes, np.ndarray]:
    leaf_count = len(splits.positions) - 1
    node_count = 2 * leaf_count - 1
    leaves = _get_nodes_between(splits, np.arange(leaf_count), np.arange(1, leaf_count + 1))
    start, stop, lower, split_column, first_tile, stop_tile = np.zeros((6, node_count), np.int64)
    start[leaves], stop[leaves] = splits.positions[:-1], splits.positions[1:]
    low, high = np.empty((2, node_count, d))
    # Reserve a tile for every column of every leaf. Pages that are never written use no memory.
    tile_column, tiles = (
        np.empty(leaf_count * d, np.int32),
        simd.allocate_aligned(leaf_count * d * WIDE_LANES),
    )
    nodes = TreeNodes(start, stop, lower, split_column, low, high, first_tile, stop_tile, tile_column, tiles)
    return nodes, leaves


@kernel
def _fill_leaves(
    nodes: TreeNodes,
    leaves: np.ndarray,
    groups: np.ndarray,
    tile: int,
    points: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Compute the bounding box of each of `leaves`, and write their tiles from index `tile` on."""
    for i in range(len(leaves)):
        leaf, scale = leaves[i], scales[groups[i]]
        nodes.first_tile[leaf] = tile
        for j in range(len(points)):
            values = points[j, nodes.start[leaf] : nodes.stop[leaf]]
            # A wide table has more columns than the hardware prefetcher has streams.
            for offset in range(0, values.nbytes, CACHE_LINE_BYTES):
                simd.prefetch(simd.get_address(values) + values.nbytes + offset)
            low, high = find_min_max(values)
            nodes.low[leaf, j], nodes.high[leaf, j] = low, high
            if low < high:
                simd.fill_tile(nodes.tiles[tile * WIDE_LANES :], values, low, scale[j])
                nodes.tile_column[tile] = j
                tile += 1
        nodes.stop_tile[leaf] = tile


@kernel
def _link_nodes(nodes: TreeNodes, levels: np.ndarray, groups: np.ndarray, scales: np.ndarray) -> int:
    """Fill the inner nodes bottom-up from the leaves and the `levels` of the splits. Return the tree's depth."""
    stack, heights = np.empty(len(levels), np.int64), np.zeros(len(nodes.start), np.int64)
    stack[0] = top = 0
    for right in range(1, len(levels)):
        scale = scales[groups[right - 1]]
        while levels[stack[top]] > levels[right]:
            lower, top = 2 * stack[top] - 1, top - 1
            left, upper = stack[top], lower + 1
            node = 2 * right - 1 if levels[right] > levels[left] else 2 * left
            nodes.start[node], nodes.stop[node] = nodes.start[lower], nodes.stop[upper]
            nodes.lower[node], heights[node] = lower, max(heights[lower], heights[upper]) + 1
            max_separation = -np.inf
            for j in range(len(scale)):
                low = nodes.low[node, j] = min(nodes.low[lower, j], nodes.low[upper, j])
                high = nodes.high[node, j] = max(nodes.high[lower, j], nodes.high[upper, j])
                separation = (nodes.low[upper, j] - nodes.high[lower, j]) * scale[j]
                if low < high and separation > max_separation:
                    nodes.split_column[node], max_separation = j, separation
        top += 1
        stack[top] = right
    return heights[0]
