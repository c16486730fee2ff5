"""Split a grid into regions, each of which is a table with its titles and notes, or a list of settings.

A region starts after a blank row or a title, at a header that differs from the current region's, or at a title over
columns of other kinds.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from ptreedb.errors import LoadError
from ptreedb.ingest.inference.profile import classify_cell
from ptreedb.ingest.layout.block import Block, Grid, count_filled_cells, match_row
from ptreedb.ingest.layout.header import MAX_HEADER_ROWS, Layout
from ptreedb.ingest.layout.sample import (
    FOUR_DIGITS,
    KINDS,
    Sample,
    SampleRow,
    classify_column,
    classify_rows,
    is_year,
    take_sample,
)

MISSING, TEXT, NUMBER = map(KINDS.index, ("missing", "text", "number"))
CONTEXT_ROWS = 30
MAX_SETTING_ROWS = 20
MAX_LOOKUP_ROWS = 2
MIN_BOUNDARY_SCORE = 3
MAX_UNFILTERED_CANDIDATES = 200  # Scoring more costs more than classifying every cell of a block.


class RegionReader:
    """`head` is the first block that has not been read, or None at the end of the grid."""

    def __init__(self, grid: Grid, blocks: Iterator[Block], date_format: str | None) -> None:
        self.grid, self.date_format = grid, date_format
        self.blocks: Iterator[Block] = filter(None, blocks)
        self.head = next(self.blocks, None)
        self.is_at_boundary = False

    def read_region(self, options: dict[str, Any]) -> Iterator[Block]:
        """Yield the blocks up to the next boundary. An uncertain one raises LoadError, unless table_number is set."""
        is_boundary_expected = options["table_number"] is not None
        may_split = is_boundary_expected or options["skip_footer"] is None
        previous: Block | None = None
        self.is_at_boundary = False
        while (block := self.head) is not None and not self.is_at_boundary:
            self.head = next(self.blocks, None)
            if previous is None:
                self.first_block = block[: 2 * CONTEXT_ROWS]
            end = self.find_boundary(previous, block, is_boundary_expected) if may_split else None
            if end is not None:
                rest = block[end:]
                if self.head is not None and len(rest) < len(self.head):  # The header needs a full sample.
                    self.head = rest + self.head
                else:
                    self.blocks = self.blocks if self.head is None else chain([self.head], self.blocks)
                    self.head = rest
                block, self.is_at_boundary = block[:end], True
            if len(block):
                yield block
            previous = block

    def classify(self, block: Block) -> list[SampleRow]:
        return classify_rows(block, self.date_format)

    def find_boundary(self, previous: Block | None, block: Block, is_expected: bool) -> int | None:
        """Return the index in `block` at which the next region starts."""
        above = block[:0] if previous is None else previous[-CONTEXT_ROWS:]
        counts = np.concatenate([count_filled_cells(above), count_filled_cells(block)])
        if counts.min() > 1 or len(wide_rows := np.flatnonzero(counts > 1)) < 2:
            return None
        # Each gap is a run of blank rows and titles between two rows of several cells.
        has_gap = (np.diff(wide_rows) > 1) & (wide_rows[1:] >= len(above))
        starts, ends = wide_rows[:-1][has_gap] + 1, wide_rows[1:][has_gap]
        blank_counts = np.diff(np.flatnonzero(counts == 0).searchsorted([starts, ends]), axis=0)[0]
        if not len(starts):
            return None
        self.first_rows = self.classify(self.first_block)
        is_titled = (blank_counts > 0) & (blank_counts < ends - starts)
        window = above + block if self.head is None else above + block + self.head[:CONTEXT_ROWS]
        is_candidate = self.find_candidates(window, starts, ends, is_titled)
        for start, end in zip(starts[is_candidate].tolist(), ends[is_candidate].tolist(), strict=True):
            score = self.score_boundary(window, start, end, counts)
            line = window.lines[end]
            if (
                score == MIN_BOUNDARY_SCORE - 1
                and not is_expected
                and line > self.first_block.lines[0] + MAX_SETTING_ROWS
            ):
                raise LoadError(
                    f"{self.grid.name} has two possible readings: {self.grid.location.format_line(line)} is the "
                    "header of a second table (set table_number=1 or 2), or it is data (set skip_footer=0)."
                )
            if score >= MIN_BOUNDARY_SCORE - 1:
                blank_rows = np.flatnonzero(counts[start:end] == 0)
                return max(0, start + int(blank_rows.max(initial=0)) - len(above))
        return None

    def find_candidates(
        self, window: Block, starts: np.ndarray, ends: np.ndarray, is_titled: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the gaps that may be boundaries. It is vectorized, because a file may have millions."""
        first = self.encode_kinds(window, ends)
        if not (mask := is_titled | ~(first == NUMBER).any(axis=1)).any():
            return mask
        last = self.encode_kinds(window, starts - 1)
        second = self.encode_kinds(window, np.minimum(ends + 1, len(window) - 1))
        has_new_years = ((first == FOUR_DIGITS) & (last != FOUR_DIGITS)).any(axis=1)
        has_new_years &= (first == FOUR_DIGITS).sum(axis=1) > 1
        is_different = (
            (np.minimum(first, NUMBER) != np.minimum(last, NUMBER)) & (first > MISSING) & (last > MISSING)
        )
        mask &= has_new_years | is_different.any(axis=1) | ~(first > TEXT).any(axis=1)
        may_repeat = mask & (second > TEXT).any(axis=1)
        for row in self.first_rows if may_repeat.any() else ():
            if len(row.cells) > 1 and not row.typed_count:
                is_later = window.lines[ends] > self.first_block.lines[row.offset]
                mask &= ~(may_repeat & is_later & match_row(window, row.cells)[ends])
        if mask.sum() > MAX_UNFILTERED_CANDIDATES:  # A header has labels above values.
            kinds = self.encode_kinds(window, np.arange(len(window)))
            value_counts = (kinds > TEXT).cumsum(axis=0, dtype=np.int32)
            is_above_value = (
                value_counts[np.minimum(ends + MAX_HEADER_ROWS, len(window) - 1)] > value_counts[ends]
            )
            mask &= is_titled | (is_above_value & np.isin(first, [TEXT, FOUR_DIGITS])).any(axis=1)
        return mask

    def encode_kinds(self, block: Block, rows: np.ndarray) -> np.ndarray:
        """Return the kind of each cell in `rows`, as in `classify_column`: int8[row_count, column_count]."""
        return np.column_stack([classify_column(cells, rows, self.date_format) for cells in block.columns])

    def score_boundary(self, window: Block, start: int, end: int, counts: np.ndarray) -> int:
        """Score the evidence that a table starts after the gap from row `start` to row `end`."""
        earlier_rows = [
            row.cells for row in self.first_rows if self.first_block.lines[row.offset] < window.lines[end]
        ]
        first, *following = self.classify(window[end : end + 2]) or [SampleRow(0, {}, {})]
        if first.cells in earlier_rows and all(
            row.typed_count or row.cells in earlier_rows for row in following
        ):
            return 0  # A repeated header.
        above = Sample(self.classify(window[max(0, start - CONTEXT_ROWS) : start]))
        below = Sample(self.classify(window[end : end + CONTEXT_ROWS]))
        height = next((index for index, values in enumerate(below.values) if values), MAX_HEADER_ROWS + 1)
        if height > MAX_HEADER_ROWS or not (any(above.values) or _is_text_table(above.full_rows)):
            return 0
        # In a double-spaced file, a single blank row separates nothing.
        spacing = min(np.diff([row.offset for row in above.rows]).tolist()[-5:] or [1]) - 1
        has_blank_row = int((counts[start:end] == 0).sum()) > spacing
        gap_rows = self.classify(window[max(start, end - CONTEXT_ROWS) : end])
        has_title = bool(gap_rows) and not any(row.typed_count for row in gap_rows)
        is_different = any(
            above.column_kinds.get(column) != below.column_kinds.get(column)
            for column in set(above.used_columns) & set(below.used_columns)
        )
        header = [row for row in below.rows[:height] if len(row.cells) > 1]
        if not header or any(cell.isdecimal() and not is_year(cell) for cell in header[0].cells.values()):
            is_table = has_blank_row and has_title and is_different and len(below.full_rows) > MAX_LOOKUP_ROWS
            return MIN_BOUNDARY_SCORE if is_table else 0
        placeholders = _find_words_in_data(above) | _find_words_in_data(below)
        labels = {
            (column, row.cells[column])
            for row, columns in zip(below.rows[:height], below.labels, strict=False)
            for column in columns
        }
        labeled_columns = {column for column, _ in labels}
        # Numbers in the header are data by chance if the rows above have years in the same columns.
        placeholders |= {
            (column, cell)
            for column, cell in labels
            if is_year(cell) and is_year(above.rows[-1].cells.get(column, ""))
        }
        word_count = len({word for _, word in labels - placeholders})
        if not word_count or len(labeled_columns) * 2 < len(below.values[height]):
            return 0
        if not has_blank_row and not (has_title and word_count > 1 and labels.isdisjoint(placeholders)):
            return 0
        return word_count + has_blank_row + has_title + (is_different or above.width != below.width)


def _find_words_in_data(sample: Sample) -> set[tuple[int, str]]:
    """Return the column and the text of each label that has values both above and below it."""
    indices = [index for index, values in enumerate(sample.values) if values]
    return {
        (column, sample.rows[index].cells[column])
        for index in range(min(indices, default=0), max(indices, default=0))
        if sample.rows[index].offset == sample.rows[index - 1].offset + 1
        for column in sample.labels[index]
    }


def _is_text_table(rows: list[SampleRow]) -> bool:
    """Return whether `rows`, which have no values, are too many or too regular for titles, settings or a header."""
    is_regular = all(len(row.cells) > 2 and min(row.cells) == min(rows[-1].cells) for row in rows)
    return len(rows) > (MAX_LOOKUP_ROWS if is_regular else MAX_SETTING_ROWS)


def is_settings_list(layout: Layout, head: Block) -> bool:
    """Return whether a region that precedes a table is a list of keys and values instead of a table."""
    rows = [row for row in layout.data_rows if row.typed_count]
    if not rows:
        return not _is_text_table(layout.data_rows)
    consistent_count = sum(
        all(
            row.kinds.get(column, "missing") in (kind, "missing")
            for column, kind in layout.column_kinds.items()
        )
        for row in rows
    )
    is_short, is_long = len(rows) <= MAX_LOOKUP_ROWS, len(rows) > MAX_SETTING_ROWS
    if _is_key_value_pairs(layout):
        is_consistent = bool(layout.column_kinds) and consistent_count >= len(layout.data_rows) * (
            0.5 if is_long else 0.85
        )
        # Below another pair, a pair of words is a setting too, and not a header.
        follows_pair = (count_filled_cells(head[: layout.first_header_row][-1:]) == 2).any()
        has_names = (
            bool(layout.header) and not follows_pair and "temporal" not in map(classify_cell, layout.names)
        )
        return is_short or not is_consistent or not (has_names or is_long)
    return (is_short and not layout.header) or (not is_long and consistent_count * 2 < len(rows))


def is_auxiliary_table(layout: Layout, following: Block) -> bool:
    """Return whether a table is a lookup table, a glossary or a short summary above a larger one in `following`."""
    typed_count = sum(bool(row.typed_count) for row in layout.data_rows)
    row_count = typed_count or len(layout.data_rows)
    if row_count > (MAX_SETTING_ROWS if _is_key_value_pairs(layout) or not typed_count else MAX_LOOKUP_ROWS):
        return False
    sample = take_sample(following, layout.date_format)
    return sum(map(bool, sample.values)) * sample.width > row_count * len(layout.used_columns)


def _is_key_value_pairs(layout: Layout) -> bool:
    pair_count = sum(len(row.cells) <= 2 for row in layout.data_rows)
    return layout.used_columns[0] not in layout.column_kinds and pair_count > 0.8 * len(layout.data_rows)
