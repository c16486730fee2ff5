"""The mapping between the rowids of one table state and the bits of its P-trees.

Each segment starts a new leaf, so no leaf spans two files. A row's offset is its index within its segment.
Offsets and rowids have the same order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

from ptreedb.errors import QueryError
from ptreedb.ptree import node
from ptreedb.ptree.plane_format import LEAF_ROWS, LEAF_WORDS
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.threads import ThreadPool, stable_cached_property

NO_ROWS = FrozenBitMap()


@dataclass(frozen=True)
class RowidRange:
    """The rowids of a segment: consecutive from `start`, or those in `retained` if a vacuum removed some."""

    start: int
    row_count: int
    retained: AbstractBitMap | None = None

    @classmethod
    def from_rowids(cls, rowids: np.ndarray) -> RowidRange:
        """Return the range of the sorted `rowids`."""
        is_consecutive = rowids[-1] - rowids[0] < len(rowids)
        return cls(int(rowids[0]), len(rowids), None if is_consecutive else node.to_bitmap(rowids))

    @property
    def stop(self) -> int:
        """One past the last rowid."""
        return self.start + self.row_count if self.retained is None else self.retained.max() + 1

    def to_rowids(self) -> AbstractBitMap:
        return self.retained or FrozenBitMap(range(self.start, self.stop))

    def get_rowids_at(self, offsets: np.ndarray) -> np.ndarray:
        if self.retained is None:
            return offsets + self.start
        return self._retained_rowids[offsets].astype(np.int64)

    def find_offsets(self, rowids: np.ndarray) -> np.ndarray:
        """Return the offset of each of `rowids`, which are in [start, stop); -1 for a removed row."""
        if self.retained is None:
            return rowids - self.start
        offsets = np.searchsorted(self._retained_rowids, rowids.astype(np.uint32))
        return np.where(self._retained_rowids[offsets] == rowids, offsets, -1)

    @stable_cached_property
    def _retained_rowids(self) -> np.ndarray:
        assert self.retained is not None
        return np.asarray(self.retained.to_array())


class Selection(NamedTuple):
    """Selected rows of one segment: the nonzero words of their mask, and those words' indices."""

    segment: int
    row_count: int
    word_indices: np.ndarray
    words: np.ndarray

    @classmethod
    def from_ranges(cls, starts: np.ndarray, stops: np.ndarray) -> Selection:
        """Return the selection, in segment 0, of the offsets in sorted and disjoint half-open ranges."""
        starts, stops = starts.astype(np.int64), stops.astype(np.int64)
        row_count = int((stops - starts).sum())
        word_indices, words = np.empty((2, row_count // 64 + 2 * len(starts)), np.int64)
        word_count = _fill_ranges(starts, stops, word_indices, words)
        return cls(0, row_count, word_indices[:word_count], words[:word_count])

    def slice_words(self, start: int, stop: int) -> Selection:
        """Return the selection of the rows in `words[start:stop]`."""
        words = self.words[start:stop]
        return Selection(self.segment, node.count_bits(words), self.word_indices[start:stop], words)

    def to_offsets(self) -> np.ndarray:
        """Return the sorted offsets of the selected rows."""
        offsets, indices = np.flatnonzero(node.unpack_bits(self.words)), self.word_indices
        if indices[-1] >= len(indices):
            skipped_rows = 64 * (indices - np.arange(len(indices)))
            offsets += np.repeat(skipped_rows, node.count_bits_per_word(self.words))
        return offsets


@kernel
def _fill_ranges(starts: np.ndarray, stops: np.ndarray, word_indices: np.ndarray, words: np.ndarray) -> int:
    """Write the nonzero words of the mask of the ranges, and return their count. All arrays are int64."""
    count = 0
    for i in range(len(starts)):
        start = starts[i]
        while start < stops[i]:
            last = min(stops[i] - 1, start | 63)
            if not count or word_indices[count - 1] != start >> 6:
                word_indices[count], words[count] = start >> 6, 0
                count += 1
            words[count - 1] |= -1 << (start & 63) & ~(-2 << (last & 63))
            start = last + 1
    return count


class RowLayout:
    """The rows of one table state.

    A rowid denotes the same row in all layouts with the same `identity`. Two P-trees can be combined only if
    their layouts have the same `state`.
    """

    def __init__(
        self,
        table: str,
        rowid_ranges: Sequence[RowidRange],
        workers: ThreadPool,
        deleted: AbstractBitMap,
        identity: object,
        state: object,
    ) -> None:
        self.table, self.rowid_ranges, self.workers, self.deleted = table, rowid_ranges, workers, deleted
        self.identity, self.state = identity, state
        self.table_state = state
        """The state of the whole table, which `restrict_rows` keeps."""
        segment_rows = [rowid_range.row_count for rowid_range in rowid_ranges]
        self.row_count = sum(segment_rows) - len(deleted)
        leaves = [
            (segment, start // LEAF_ROWS, min(LEAF_ROWS, row_count - start))
            for segment, row_count in enumerate(segment_rows)
            for start in range(0, row_count, LEAF_ROWS)
        ]
        self.leaves = np.array(leaves, np.int64).reshape(-1, 3)
        """For each leaf: its segment, its index within the segment, and its row count."""
        self.leaf_row_count = [row_count for _, _, row_count in leaves]
        self.segment_leaf_counts = -(-np.array(segment_rows, np.int64) // LEAF_ROWS)
        self._first_leaves = np.cumsum([0, *self.segment_leaf_counts])

    def restrict_rows(self, words: np.ndarray) -> RowLayout:
        """Return a layout of a new state, in which only the rows of the whole-table mask `words` are live."""
        deleted = BitMap.union(BitMap(), *(rowid_range.to_rowids() for rowid_range in self.rowid_ranges))
        for selection in self.select_words(words):
            deleted -= node.to_bitmap(self.get_rowids(selection))
        layout = RowLayout(self.table, self.rowid_ranges, self.workers, deleted, self.identity, object())
        layout.live_words, layout.table_state = words, self.table_state
        return layout

    def allocate_words(self) -> np.ndarray:
        """Return an empty whole-table mask: int64[leaf_count, LEAF_WORDS]."""
        return np.zeros((len(self.leaves), LEAF_WORDS), np.int64)

    @stable_cached_property
    def live_words(self) -> np.ndarray:
        """The mask of the rows that are not deleted."""
        words, stored_count = self.allocate_words(), sum(self.leaf_row_count)
        node.flatten_tree(node.Node(stored_count, stored_count), words, self.leaf_row_count)
        if self.deleted:
            words &= ~self.build_words(node.to_numbers(self.deleted))
        return words

    @stable_cached_property
    def live_root(self) -> node.Node:
        return node.build_tree(self.live_words, self.leaf_row_count)

    def build_words(self, rowids: np.ndarray) -> np.ndarray:
        """Return the whole-table mask of the sorted `rowids`."""
        words = self.allocate_words()
        for segment, offsets in self._split_by_segment(rowids):
            bits = np.zeros(self.segment_leaf_counts[segment] * LEAF_ROWS, bool)
            bits[offsets] = True
            self._slice_segment(words, segment)[:] = np.packbits(bits, bitorder="little").view(np.int64)
        return words

    def get_rowids(self, selection: Selection) -> np.ndarray:
        """Return the sorted rowids of `selection`."""
        return self.rowid_ranges[selection.segment].get_rowids_at(selection.to_offsets())

    def get_rowids_at(self, selection: Selection, positions: np.ndarray) -> np.ndarray:
        """Return `get_rowids(selection)[positions]`, unpacking only the words that hold those positions."""
        if len(positions) > len(selection.words):
            return self.get_rowids(selection)[positions]
        ends = np.cumsum(node.count_bits_per_word(selection.words), dtype=np.int64)
        indices = np.searchsorted(ends, positions, side="right")
        words = selection.words[indices]
        bits = np.flatnonzero(node.unpack_bits(words)) & 63
        bit_ends = np.cumsum(node.count_bits_per_word(words), dtype=np.int64)
        offsets = 64 * selection.word_indices[indices] + bits[bit_ends - (ends[indices] - positions)]
        return self.rowid_ranges[selection.segment].get_rowids_at(offsets)

    def select_words(self, words: np.ndarray, segments: range | None = None) -> Iterator[Selection]:
        """Yield a selection for each of `segments` that has rows in the whole-table mask `words`."""
        for segment in range(len(self.rowid_ranges)) if segments is None else segments:
            segment_words = self._slice_segment(words, segment)
            if len(indices := np.flatnonzero(segment_words != 0)):
                yield Selection(segment, node.count_bits(segment_words), indices, segment_words[indices])

    def select_rowids(self, rowids: np.ndarray) -> tuple[list[Selection], np.ndarray]:
        """Return the selections of the distinct `rowids`, and each rowid's position among the selected rows."""
        distinct, positions = np.unique(rowids, return_inverse=True)
        selections = []
        for segment, offsets in self._split_by_segment(distinct):
            indices, starts = np.unique(offsets >> 6, return_index=True)
            words = np.bitwise_or.reduceat(1 << (offsets & 63), starts)
            selections.append(Selection(segment, len(offsets), indices, words))
            if self.deleted:
                live_bits = self._slice_segment(self.live_words, segment)[offsets >> 6] >> (offsets & 63) & 1
                self._require_rows(self.rowid_ranges[segment].get_rowids_at(offsets), live_bits == 1)
        return selections, positions

    def _slice_segment(self, words: np.ndarray, segment: int) -> np.ndarray:
        return words[self._first_leaves[segment] : self._first_leaves[segment + 1]].ravel()

    def _split_by_segment(self, rowids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (segment, offsets) for each segment that has any of the sorted `rowids`."""
        bounds = np.searchsorted(rowids, [(each.start, each.stop) for each in self.rowid_ranges]).tolist()
        exists = np.zeros(len(rowids), bool)
        for segment, (start, stop) in enumerate(bounds):
            if stop > start:
                offsets = self.rowid_ranges[segment].find_offsets(rowids[start:stop])
                self._require_rows(rowids[start:stop], offsets >= 0)
                exists[start:stop] = True
                yield segment, offsets
        self._require_rows(rowids, exists)

    def _require_rows(self, rowids: np.ndarray, exists: np.ndarray) -> None:
        if not exists.all():
            rowid = rowids[exists.argmin()]
            raise QueryError(f"Table {self.table!r} has no row {rowid}. Pass the rowid of an existing row.")
