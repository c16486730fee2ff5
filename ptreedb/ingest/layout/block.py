"""The raw cells of a delimited file or a worksheet, before header detection."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common.arrow import to_arrow
from ptreedb.ingest.inference.convert import SourceLocation
from ptreedb.ingest.inference.patterns import (
    build_string_array,
    get_string_buffers,
    is_nonempty,
    replace_empty_with_null,
)

PADDING = (
    " \t\n\r\0\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}\N{ZERO WIDTH SPACE}\ufeff"
)
# The UTF-8 lead bytes of combining accents, Hangul jamo and kana marks.
COMBINING_LEAD_BYTES = b"\xcc\xcd\xe1\xe3"
_MAY_BE_PADDING = np.isin(np.arange(256), list(PADDING.encode()))

Row = list[str | None]


@dataclass(frozen=True)
class Block:
    """Consecutive rows, stored by column. `lines` (int64) has the line number at which each row starts.

    A cell past the end of a short row is NULL. An empty cell is a missing value, unless
    `empty_strings[column_index]` contains its line number.
    """

    lines: np.ndarray
    columns: list[pa.StringArray]
    empty_strings: dict[int, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> Block:
        return replace(self, lines=self.lines[rows], columns=[column[rows] for column in self.columns])

    def __add__(self, other: Block) -> Block:
        width = max(len(self.columns), len(other.columns))
        pairs = zip(self.pad_columns(width).columns, other.pad_columns(width).columns, strict=True)
        empty_strings = self.empty_strings | other.empty_strings
        for index in self.empty_strings.keys() & other.empty_strings.keys():
            empty_strings[index] = np.concatenate([self.empty_strings[index], other.empty_strings[index]])
        lines = np.concatenate([self.lines, other.lines])
        return Block(lines, [pa.concat_arrays(pair) for pair in pairs], empty_strings)

    def pad_columns(self, width: int) -> Block:
        padding = [pa.nulls(len(self), pa.string())] * (width - len(self.columns))
        return replace(self, columns=self.columns + padding)

    def filter(self, is_selected: np.ndarray) -> Block:
        if is_selected.all():
            return self
        mask = to_arrow(is_selected)
        return replace(
            self, lines=self.lines[is_selected], columns=[column.filter(mask) for column in self.columns]
        )

    def shift_lines(self, offset: int) -> Block:
        """Return the same rows with `offset` added to their line numbers."""
        empty_strings = {index: lines + offset for index, lines in self.empty_strings.items()}
        return Block(self.lines + offset, self.columns, empty_strings)

    def mask_missing(self, index: int) -> pa.StringArray:
        """Return the column at `index`, with NULL for each empty cell that is not an empty string."""
        cells = self.columns[index]
        if index not in self.empty_strings:
            return replace_empty_with_null(cells)
        return build_string_array(
            *get_string_buffers(cells), is_nonempty(cells) | np.isin(self.lines, self.empty_strings[index])
        )

    def to_rows(self) -> list[Row]:
        return [list(row) for row in zip(*(column.to_pylist() for column in self.columns), strict=True)]


@dataclass
class Grid:
    """A source of blocks. `lacks_final_newline` is valid after the last one is read."""

    name: str
    location: SourceLocation
    blocks: Iterator[Block] = field(init=False)
    lacks_final_newline: bool = False


def normalize_cells(cells: pa.StringArray) -> pa.StringArray:
    """Trim the whitespace around each cell, unwrap `="00410"`, and normalize it to NFC."""
    offsets, data = get_string_buffers(cells)
    if (data == ord("=")).any():  # Exports use a formula to keep Excel from converting a value.
        cells = pc.replace_substring_regex(cells, r'^\s*="([^"]*)"\s*$', r"\1")
        offsets, data = get_string_buffers(cells)
    is_ascii = data.max(initial=0) < 128
    if is_ascii and data.min(initial=127) > ord(" "):
        return cells
    if _MAY_BE_PADDING.take(data.take(np.concatenate([offsets, offsets - 1]), mode="clip")).any():
        cells = pc.utf8_trim(cells, PADDING)
    if not is_ascii and any((data == lead).any() for lead in COMBINING_LEAD_BYTES):
        cells = pc.utf8_normalize(cells, "NFC")
    return cells


def count_filled_cells(block: Block) -> np.ndarray:
    """Return the number of nonempty cells in each row: int16[row_count]."""
    counts = np.zeros(len(block), np.int16)
    for column in block.columns:
        counts += is_nonempty(column)
    return counts


def match_prefix(cells: pa.StringArray, text: str, is_exact: bool = False) -> np.ndarray:
    """Return whether each cell starts with `text`, or equals it if `is_exact`: bool[row_count]."""
    offsets, data = get_string_buffers(cells)
    prefix = text.encode()
    lengths = np.diff(offsets)
    rows = np.flatnonzero(lengths == len(prefix) if is_exact else lengths >= len(prefix))
    for offset, byte in enumerate(prefix):
        rows = rows[data.take(offsets.take(rows) + offset) == byte]
    is_match = np.zeros(len(cells), bool)
    is_match[rows] = True
    return is_match


def match_row(block: Block, cells: dict[int, str]) -> np.ndarray:
    """Return whether each row of `block` has all of `cells`, which are keyed by column index."""
    is_match = np.ones(len(block), bool)
    for column, cell in cells.items():
        if is_match.any():
            is_match &= match_prefix(block.columns[column], cell, is_exact=True)
    return is_match
