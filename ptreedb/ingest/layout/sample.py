"""Infer the kind of each column from a sample of rows, and measure how well each row fits those kinds.

In a column that is not text, a cell of the column's kind is a *value*, and any other cell is a *label*.
"""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_arrow
from ptreedb.ingest.inference.patterns import PatternColumn
from ptreedb.ingest.inference.profile import BOUND, classify_cell, parse_pattern
from ptreedb.ingest.layout.block import Block, Row, count_filled_cells
from ptreedb.ingest.layout.column_names import STRAY_SEPARATORS

MAX_SAMPLE_ROWS = 200
MAX_SAMPLE_CELLS = 20_000
MIN_SAMPLE_ROWS = 40
MAX_LEADING_ROWS = 1000
MIN_SEQUENCE_LENGTH = 4
YEARS = range(1700, 2201)
KINDS = ("missing", "text", "boolean", "temporal", "number")
FOUR_DIGITS = len(KINDS)  # The code of a number that may be a year.


class SampleRow(NamedTuple):
    """A nonblank row. `cells` and `kinds` have its nonempty cells, by column index."""

    offset: int  # In its block.
    cells: dict[int, str]
    kinds: dict[int, str]

    @property
    def typed_count(self) -> int:
        return sum(kind not in ("text", "missing") for kind in self.kinds.values())


def is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isascii() and cell.isdecimal() and int(cell) in YEARS


def classify_row(offset: int, row: Row, date_format: str | None) -> SampleRow:
    cells = {index: cell for index, cell in enumerate(row) if cell and cell.strip(STRAY_SEPARATORS)}
    return SampleRow(
        offset, cells, {index: classify_cell(cell, date_format) for index, cell in cells.items()}
    )


def classify_rows(block: Block, date_format: str | None) -> list[SampleRow]:
    """Return the nonblank rows of `block`."""
    rows = (classify_row(offset, row, date_format) for offset, row in enumerate(block.to_rows()))
    return [row for row in rows if row.cells]


def classify_column(cells: pa.StringArray, rows: np.ndarray, date_format: str | None) -> np.ndarray:
    """Return the kind of each cell in `rows`, as FOUR_DIGITS or an index into KINDS: int8[row_count]."""
    column = PatternColumn(cells.take(to_arrow(rows)))
    codes = [
        FOUR_DIGITS if pattern == "9999" else KINDS.index(parse_pattern(pattern, date_format).kind)
        for pattern in column.patterns
    ]
    return np.array(codes, np.int8)[column.pattern_indices]


def take_sample(block: Block, date_format: str | None) -> Sample:
    """Sample the start of `block`. Leading rows of one cell do not count toward the limit."""
    leading_count = int((count_filled_cells(block[:MAX_LEADING_ROWS]) > 1).argmax())
    row_count = max(MIN_SAMPLE_ROWS, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(block.columns)))
    return Sample(classify_rows(block[: leading_count + row_count], date_format))


class Sample:
    """`column_kinds` covers the columns that are not text. `values` and `labels` have column indices for each row."""

    def __init__(self, rows: list[SampleRow]) -> None:
        self.rows = rows
        votes: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        widths: defaultdict[int, float] = defaultdict(float)
        rank = 1
        for row in rows:
            # Rows with many values outvote titles and notes, and later ones outvote settings.
            if typed_count := row.typed_count:
                rank += 1
                weight: float = rank * min(len(row.cells), 2 * typed_count) ** 2
            else:
                weight = rank * (0.7 if len(row.cells) > 1 else 0.1)
            widths[len(row.cells)] += weight
            for column, kind in row.kinds.items():
                if kind != "missing":
                    votes[column][kind] += weight
        self.width = max(widths, key=widths.__getitem__, default=1)
        self.full_rows = [row for row in rows if len(row.cells) >= max(min(2, self.width), self.width / 2)]
        self.used_columns = sorted({column for row in self.full_rows for column in row.cells}) or [0]
        kinds = {column: max(counts, key=counts.__getitem__) for column, counts in sorted(votes.items())}
        self.column_kinds = {column: kind for column, kind in kinds.items() if kind != "text"}
        self.values: list[list[int]] = []
        self.labels: list[list[int]] = []
        self._measure_rows()

    def _measure_rows(self) -> None:
        placeholders: set[tuple[int, str]] = set()  # Words that stand beside values in later rows.
        is_next_sequence = True
        numbers = [
            (column, row.cells[column])
            for row in self.rows
            for column in row.kinds
            if row.kinds[column] == "number"
        ]
        number_counts = Counter(column for column, _ in numbers)
        year_counts = Counter(column for column, cell in numbers if is_year(cell))
        year_columns = {
            column for column, count in year_counts.items() if count > max(1, number_counts[column] / 2)
        }
        for row in reversed(self.rows):
            columns = [
                index for index, kind in row.kinds.items() if index in self.column_kinds and kind != "missing"
            ]
            values = [column for column in columns if row.kinds[column] == self.column_kinds[column]]
            is_sequence = self._is_sequence(row, year_columns)
            if is_sequence and not is_next_sequence:
                values = [column for column in values if row.kinds[column] != "number"]
            is_next_sequence = is_sequence
            labels = [
                column
                for column in set(columns).difference(values)
                if (column, row.cells[column]) not in placeholders and not BOUND.fullmatch(row.cells[column])
            ]
            if values:
                placeholders.update((column, row.cells[column]) for column in labels)
            self.values.append(sorted(set(columns).difference(labels)))
            self.labels.append(sorted(labels))
        self.values.reverse()
        self.labels.reverse()

    def _is_sequence(self, row: SampleRow, year_columns: set[int]) -> bool:
        """Return whether the numbers in `row` may be column names: years, an arithmetic sequence, or 0, 1, 2."""
        columns = [column for column, kind in row.kinds.items() if kind == "number"]
        if not columns or not all(re.fullmatch("[0-9]{1,4}", row.cells[column]) for column in columns):
            return False
        numbers = [int(row.cells[column]) for column in columns]
        are_years = all(number in YEARS for number in numbers) and not year_columns.issuperset(columns)
        is_named = row.kinds.get(self.used_columns[0]) == "text"
        is_first = row is next(other for other in self.rows if len(other.cells) > 1 or other is row)
        if len(numbers) == 1:  # pandas names a Series 0.
            other_lengths = {
                len(other.cells.get(columns[0], "").partition(".")[0])
                for other in self.rows
                if other is not row
            }
            return is_first and (
                row.cells == {1: "0"} or (are_years and is_named and max(other_lengths, default=4) < 4)
            )
        steps = {later - earlier for earlier, later in pairwise(numbers)}
        is_monotonic = len({step > 0 for step in steps if step}) == 1
        return (
            is_first and numbers == list(range(len(numbers))) and len(numbers) >= len(self.used_columns) - 1
        ) or (
            is_monotonic
            and (are_years or (is_named and len(steps) == 1 and len(numbers) >= MIN_SEQUENCE_LENGTH))
        )
