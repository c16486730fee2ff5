"""Detect the footer of a table: the notes, sources and legends below the data.

A data row that has only a key resembles a note, so the footer starts only at a row that is certainly not data. Less
evidence is required of rows that a blank row detaches from the table.
"""

import re
from enum import Enum, auto

import numpy as np

from ptreedb.ingest.layout.block import Block, match_prefix
from ptreedb.ingest.layout.header import Layout
from ptreedb.ingest.layout.non_data_rows import PLACEHOLDER, PROSE, is_key
from ptreedb.ingest.layout.sample import SampleRow, classify_row
from ptreedb.ingest.layout.summaries import MAX_SUMMARY_ROWS, SUMMARY

MAX_FOOTER_ROWS = 1000
FOOTNOTE = re.compile(
    r"[*©†(\[`]|# |[-_=+]{3,}$|.{0,80}\b(sources?|notes?|quelle|fuente|generated|exported|updated)\b.{0,80}:",
    re.I,
)


class _RowClass(Enum):
    DATA = auto()
    NOTE = auto()
    AMBIGUOUS = auto()


def find_footer_start(block: Block, rows: np.ndarray, layout: Layout, is_summary: np.ndarray) -> int:
    """Return the index in the last block at which the footer starts. `rows` indexes its nonempty rows."""
    tail = rows[-MAX_FOOTER_ROWS:].tolist()
    spacing = np.diff(rows[: 2 * MAX_SUMMARY_ROWS]).min(initial=2) if len(rows) > 2 else 1
    classifier = _RowClassifier(block, layout)
    start, data_count = len(block), 0  # The count of rows below `index` that are data unless detached.
    for previous_index, index in zip(tail[-2::-1], tail[::-1], strict=False):
        row = classify_row(index, block[index : index + 1].to_rows()[0], layout.date_format)
        if not row.cells:
            continue
        attached, detached = classifier.classify(row, False), classifier.classify(row, True)
        if is_summary[index]:
            attached = detached = _RowClass.NOTE
        data_count += attached is _RowClass.DATA
        follows_blank_row = index > previous_index + spacing and len(block.columns) > 1
        if detached is _RowClass.DATA or data_count > MAX_SUMMARY_ROWS:
            break
        if (detached is _RowClass.NOTE and follows_blank_row) or (
            attached is _RowClass.NOTE and not data_count
        ):
            start, data_count = index, 0
    # A final group of rows that starts with a summary, such as a total and its rate of change, has no data.
    above = rows[rows < start][-MAX_SUMMARY_ROWS:]
    group_starts = above[1:][np.diff(above) > spacing]
    return int(group_starts[-1]) if len(group_starts) and is_summary[group_starts[-1]] else start


class _RowClassifier:
    def __init__(self, block: Block, layout: Layout) -> None:
        self.block, self.layout, self.key_column = block, layout, layout.used_columns[0]
        first_rows = layout.data_rows[: min(10, max(1, len(layout.data_rows) // 2))]
        prose_count = sum(bool(PROSE.match(row.cells.get(self.key_column, ""))) for row in first_rows)
        self.has_prose_keys = prose_count * 2 > len(first_rows)
        self.min_cell_count = min((len(row.cells) for row in first_rows), default=0)

    def classify(self, row: SampleRow, is_detached: bool) -> _RowClass:
        column_kinds, width = self.layout.column_kinds, len(self.layout.used_columns)
        first_column, first_cell = next(iter(row.cells.items()))
        value_count = sum(row.kinds.get(column) == kind for column, kind in column_kinds.items())
        labels = [column for column in column_kinds if row.kinds.get(column) == "text"]
        is_named = first_column <= self.key_column and row.kinds[first_column] in ("text", "missing")
        may_be_note = is_detached or not is_key(first_cell, self.layout)
        is_prose = may_be_note and not self.has_prose_keys and bool(PROSE.match(first_cell))
        is_footnote = may_be_note and not self.has_prose_keys and bool(FOOTNOTE.match(first_cell))
        is_short = len(row.cells) < self.min_cell_count
        has_wrong_key = (
            is_named
            and not is_key(first_cell, self.layout)
            and (first_column in labels or first_column < self.key_column)
        )
        if width == 1:
            return _RowClass.NOTE if has_wrong_key and is_prose else _RowClass.DATA
        if not is_named:  # An indented or numbered note.
            has_prose = any(PROSE.match(row.cells[column]) for column in labels)
            is_numbered = first_column == self.key_column and value_count == 1
            is_note = len(row.cells) <= 2 and (
                (has_prose and width > 2 and (is_detached or not value_count))
                or (is_detached and bool(column_kinds) and not value_count and "text" in row.kinds.values())
            )
            if is_note:
                return _RowClass.NOTE
            is_sentence = is_numbered and is_short and any(map(PROSE.match, row.cells.values()))
            return _RowClass.AMBIGUOUS if is_detached and (is_sentence or not value_count) else _RowClass.DATA
        if value_count:
            is_total = bool(SUMMARY.fullmatch(first_cell)) and (has_wrong_key or is_detached)
            if (
                is_total
                and match_prefix(self.block.columns[first_column], first_cell, is_exact=True).sum() == 1
            ):
                return _RowClass.NOTE
            # Separators split a note, and a part may be a value by chance, as in `Source: NASA, 2020`.
            is_split_note = (
                value_count == 1 and is_prose and is_short and (has_wrong_key or ":" in first_cell)
            )
            is_misfit = has_wrong_key and (is_detached or len(labels) > max(2, value_count))
            if (
                is_split_note
                or is_misfit
                or (is_footnote and value_count == 1 and (is_detached or has_wrong_key))
            ):
                return _RowClass.NOTE
            return _RowClass.AMBIGUOUS if is_detached and is_short and len(row.cells) == 2 else _RowClass.DATA
        if not column_kinds and len(row.cells) > 1:
            return _RowClass.DATA
        # A row with every field may be a record with only its key, however long that is.
        has_every_field = self.block.columns[self.layout.used_columns[-1]][row.offset].is_valid
        if is_footnote or (is_prose and (is_detached or not has_every_field)):
            return _RowClass.NOTE
        is_placeholder = PLACEHOLDER.fullmatch(first_cell) and (has_every_field or first_cell.islower())
        if has_wrong_key and (is_detached or is_prose or (len(row.cells) == 1 and not is_placeholder)):
            return _RowClass.NOTE
        is_note = is_detached and bool(column_kinds) and (len(row.cells) == 1 or (is_short and bool(labels)))
        return _RowClass.NOTE if is_note else _RowClass.AMBIGUOUS
