"""Reads the training rows of one query through an index: its count tree, chosen leaves, and the rows within balls."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.operators.outliers.indexed import count_tree
from ptreedb.operators.outliers.indexed.count_tree import Balls, CountTree, LeafRows
from ptreedb.operators.outliers.indexed.selection import IndexMatch
from ptreedb.ptree import PTree, Selection
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.index import count_segment_rows
from ptreedb.storage.manifest import SegmentEntry

NEAR_NODE_ROWS = 1024
MAX_MIXED_DUPLICATES = 128  # A point with more rows is alone in its leaf.


class IndexNotUsefulError(Exception):
    """The index prunes too little for this query, so another executor must run it."""


class Rows(NamedTuple):
    values: np.ndarray  # float64[d, m]
    rowids: np.ndarray  # int64[m]

    @classmethod
    def create_empty(cls, d: int) -> Rows:
        return cls(np.empty((d, 0)), np.empty(0, np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Rows:
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    def select(self, indices: np.ndarray) -> Rows:
        return Rows(self.values.take(indices, axis=1), self.rowids[indices])


class _Block(NamedTuple):
    """The leaves, or parts of leaves, in one segment of the rows."""

    segment: SegmentEntry
    leaves: slice
    offsets: np.ndarray  # int64[leaves + 1], within the segment


class IndexReader:
    """Returns only the indexed rows that are in `selected`, or all of them if it is None."""

    def __init__(self, match: IndexMatch, selected: PTree | None, max_rows: int, workers: ThreadPool) -> None:
        """Reading more than `max_rows` rows at once raises IndexNotUsefulError."""
        self._index, self._columns, entry = match.index, match.columns, match.index.entry
        self._max_rows, self._workers = max_rows, workers
        self._width, self.row_count = len(entry.column_ids), count_segment_rows(entry.rows)
        self._releases_pages = sum(file.size for file in entry.files) > workers.memory_limit // 4
        self._removed_bits = {} if selected is None else self._read_removed_bits(selected)
        cells = self._index.read_matrix(entry.cells, [2 * self._width, 2 * self._width + 1])
        self._leaf_sizes, self._depths = cells.astype(np.int64)
        offsets = np.concatenate([[0], np.cumsum(self._leaf_sizes)])
        self._blocks = [_locate_leaves(segment, offsets) for segment in entry.rows]
        self._is_decoded = np.zeros(len(self._leaf_sizes), bool)

    @property
    def decoded_row_count(self) -> int:
        return int(self._leaf_sizes[self._is_decoded].sum())

    def read_count_tree(self, weights: np.ndarray) -> CountTree:
        leaf_count, d = len(self._leaf_sizes), len(self._columns)
        node_count = 2 * leaf_count - 1
        low, high = np.empty((node_count, d)), np.empty((node_count, d))

        def read_bounds(task: tuple[SegmentEntry, np.ndarray, int]) -> None:
            segment, bounds, first_column = task
            values = self._index.read_matrix([segment], [first_column + j for j in self._columns])
            bounds[segment.first_rowid :][: segment.row_count] = values.T

        sides = (low, 0), (high, self._width)
        self._workers.map(read_bounds, [(each, *side) for each in self._index.entry.cells for side in sides])
        counts, links = np.empty(node_count, np.int64), np.empty((node_count, 4), np.int64)
        counts[:leaf_count] = self._leaf_sizes
        if self._removed_bits:
            for block in self._blocks:
                is_removed = self._unpack_removed(block)
                counts[block.leaves] -= np.add.reduceat(is_removed, block.offsets[:-1], dtype=np.int64)
        tree = CountTree(low, high, counts, links, weights, leaf_count, int(self._depths.max()))
        count_tree.link_nodes(tree, self._depths)
        return tree

    def read_removed_rows(self) -> Rows:
        """Return the indexed rows that are not selected."""

        def read_block(block: _Block) -> Rows:
            offsets = np.flatnonzero(self._unpack_removed(block))
            return self._decode_ranges(block, offsets, offsets + 1)

        return self._concatenate_blocks(read_block, self._blocks if self._removed_bits else [])

    def read_leaves(self, is_marked: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Return the rows of the leaves that are set in `is_marked`, and the leaf of each row."""
        if self._leaf_sizes[is_marked].sum() > self._max_rows:
            raise IndexNotUsefulError
        rows = self._concatenate_blocks(
            lambda block: self._decode_leaves(block, is_marked[block.leaves]), self._blocks
        )
        leaves = np.repeat(np.flatnonzero(is_marked), self._leaf_sizes[is_marked])
        if not self._removed_bits:
            return rows, leaves
        is_selected = [self._mark_selected(block, is_marked[block.leaves]) for block in self._blocks]
        indices = np.flatnonzero(np.concatenate(is_selected))
        return rows.select(indices), leaves[indices]

    def bound_balls(self, tree: CountTree, balls: Balls) -> None:
        """Shrink `balls` to the k nearest rows in a node near each, so that `read_balls` decodes few leaves."""
        near_balls = balls._replace(roots=balls.roots.copy())

        def search_block(block: _Block) -> None:
            self._search_block(tree, near_balls, block)

        # The smallest node prunes most queries, if there is a cutoff.
        for max_count in [0, NEAR_NODE_ROWS] if balls.min_square else [NEAR_NODE_ROWS]:
            count_tree.find_near_nodes(tree, near_balls, max_count)
            if not balls.is_pruned.all():
                self._workers.map(search_block, self._blocks)

    def read_balls(self, tree: CountTree, balls: Balls) -> Rows:
        """Shrink `balls`, and return rows that include all within those that are not pruned."""
        row_counts = list[int]()

        def read_block(block: _Block) -> Rows:
            rows, is_within = self._search_block(tree, balls, block)
            row_counts.append(int(np.count_nonzero(is_within)))
            if sum(row_counts) > self._max_rows:
                raise IndexNotUsefulError
            return rows.select(np.flatnonzero(is_within))

        return self._concatenate_blocks(read_block, self._blocks)

    def read_equal_rows(self, tree: CountTree, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return points and their row counts, which include every row that equals one of `values` (float64[d, m])."""
        leaves = np.flatnonzero(self._leaf_sizes > MAX_MIXED_DUPLICATES)
        leaves, counts = leaves[(tree.low[leaves] == tree.high[leaves]).all(axis=1)], tree.counts.copy()
        counts[leaves] = 0  # They need no decoding.
        balls = Balls.create(tree, values, count_tree.ABSOLUTE_MARGIN)
        rows = self.read_balls(tree._replace(counts=counts), balls)
        points = np.hstack([rows.values, tree.low[leaves].T])
        return points, np.concatenate([np.ones_like(rows.rowids), tree.counts[leaves]])

    def _read_removed_bits(self, selected: PTree) -> dict[SegmentEntry, np.ndarray]:
        """Return for each segment the packed mask of its rows that are not `selected`."""
        is_removed, layout = np.ones(self._index.entry.next_rowid, bool), selected.layout
        for selection in selected.selections:
            is_removed[layout.get_rowids(selection)] = False

        def read_bits(segment: SegmentEntry) -> np.ndarray:
            [rowids] = self._index.read_matrix([segment], [self._width])
            self._release_pages(segment)
            return np.packbits(is_removed.take(rowids.astype(np.int64)))

        segments = self._index.entry.rows
        return dict(zip(segments, self._workers.map(read_bits, segments), strict=True))

    def _unpack_removed(self, block: _Block) -> np.ndarray:
        return np.unpackbits(self._removed_bits[block.segment], count=block.segment.row_count).view(bool)

    def _mark_selected(self, block: _Block, is_marked: np.ndarray) -> np.ndarray:
        """Return whether each row of the block's marked leaves is selected."""
        return ~self._unpack_removed(block)[is_marked.repeat(np.diff(block.offsets))]

    def _search_block(self, tree: CountTree, balls: Balls, block: _Block) -> tuple[Rows, np.ndarray]:
        """Return the rows of the block's leaves that intersect a ball, and whether each may be within one."""
        is_marked = count_tree.mark_leaves(tree, balls, block.leaves.start, len(block.offsets) - 1)
        rows = self._decode_leaves(block, is_marked)
        is_within = np.zeros(len(rows.rowids), bool)
        if len(is_within):
            offsets = np.concatenate([[0], np.cumsum(np.diff(block.offsets) * is_marked)])
            is_selected = self._mark_selected(block, is_marked) if self._removed_bits else ~is_within
            leaf_rows = LeafRows(rows.values, offsets, is_selected)
            count_tree.search_leaves(tree, balls, block.leaves.start, leaf_rows, is_within)
        return rows, is_within

    def _concatenate_blocks(self, read_block: Callable[[_Block], Rows], blocks: Sequence[_Block]) -> Rows:
        return Rows.concatenate(
            [Rows.create_empty(len(self._columns)), *self._workers.map(read_block, blocks)]
        )

    def _decode_leaves(self, block: _Block, is_marked: np.ndarray) -> Rows:
        leaves = np.flatnonzero(is_marked)
        self._is_decoded[block.leaves.start + leaves] = True
        return self._decode_ranges(block, block.offsets[leaves], block.offsets[leaves + 1])

    def _decode_ranges(self, block: _Block, starts: np.ndarray, stops: np.ndarray) -> Rows:
        if not len(starts):
            return Rows.create_empty(len(self._columns))
        selection = Selection.from_ranges(starts, stops)
        values = self._index.read_selection(block.segment, [*self._columns, self._width], selection)
        self._release_pages(block.segment)
        return Rows(values[:-1], values[-1].astype(np.int64))

    def _release_pages(self, segment: SegmentEntry) -> None:
        if self._releases_pages:
            self._index.release_pages(segment)


def _locate_leaves(segment: SegmentEntry, leaf_offsets: np.ndarray) -> _Block:
    start, stop = segment.first_rowid, segment.first_rowid + segment.row_count
    leaves = slice(int(leaf_offsets.searchsorted(start, "right")) - 1, int(leaf_offsets.searchsorted(stop)))
    offsets = leaf_offsets[leaves.start : leaves.stop + 1]
    return _Block(segment, leaves, np.minimum(np.maximum(offsets, start), stop) - start)
