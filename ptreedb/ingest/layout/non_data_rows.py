"""Detect non-data rows between data rows: repeated headers, comments and section titles."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import get_validity, to_arrow, to_numpy
from ptreedb.ingest.inference.patterns import is_nonempty
from ptreedb.ingest.inference.profile import BOUND, classify_cell
from ptreedb.ingest.layout.block import Block, match_prefix, match_row
from ptreedb.ingest.layout.header import Layout
from ptreedb.ingest.layout.sample import FOUR_DIGITS, KINDS, classify_column, classify_row

IDENTIFIER = re.compile(r"[A-Z]*-?\d[\dA-Z-]*")  # A key such as C536366, which is not a title.
# Up to three words that may replace a value, such as `not measured`.
PLACEHOLDER = re.compile(r"[^\W\d_]+([-/ ][^\W\d_]+){0,2}[.?!]?")
PROSE = re.compile(r"[#*©(\[`]|.*:(\s|$)|(\S+\s+){4}", re.DOTALL)


def is_key(cell: str, layout: Layout) -> bool:
    """Return whether the text `cell` is plausible in the first column of a data row."""
    return bool(IDENTIFIER.fullmatch(cell) or BOUND.fullmatch(cell)) or cell in layout.keys


def find_repeated_headers(block: Block, layout: Layout) -> np.ndarray:
    """Return a mask of the rows that equal a header row."""
    repeated = np.zeros(len(block), bool)
    for cells in layout.header:
        row = classify_row(0, cells, None)
        # A single name may be a value of a text column, and a row of years or indices may be data.
        is_distinctive = len(row.cells) > 1 or not row.cells.keys().isdisjoint(layout.column_kinds)
        if is_distinctive and "text" in row.kinds.values():
            repeated |= match_row(block, row.cells)
    return repeated


def find_comment_rows(
    block: Block, layout: Layout, filled_counts: np.ndarray, repeated: np.ndarray
) -> np.ndarray:
    """Return a mask of comments and section titles. A row with a value of its column's kind is neither."""
    key_column = layout.used_columns[0]
    cells, is_typed = block.columns[key_column], key_column in layout.column_kinds
    is_single_cell = (filled_counts == 1) & is_nonempty(cells) & (len(layout.used_columns) > 1)
    mask = match_prefix(cells, "#" if is_typed else "# ") & (is_single_cell | bool(layout.column_kinds))
    if is_single_cell.any() and (is_typed or repeated.any()):
        mask |= _find_titles(block, layout, is_single_cell, filled_counts == 0, repeated)
    for column, kind in layout.column_kinds.items():
        if len(rows := np.flatnonzero(mask)):
            kinds = classify_column(block.columns[column], rows, layout.date_format)
            kinds[kinds == FOUR_DIGITS] = KINDS.index("number")
            mask[rows] = kinds == KINDS.index("text") if column == key_column else kinds != KINDS.index(kind)
    return mask


def _find_titles(
    block: Block, layout: Layout, is_single_cell: np.ndarray, is_blank: np.ndarray, repeated: np.ndarray
) -> np.ndarray:
    """Return the titles among the rows `is_single_cell`.

    A record with only a key, or with only a word such as `pending`, looks the same, so a title needs evidence.
    """
    key_column = layout.used_columns[0]
    cells = block.columns[key_column]
    follows_blank_row = np.concatenate([[False], is_blank[:-1]])
    # The index of the next row that is neither blank nor a single cell.
    next_rows = np.where(is_single_cell | is_blank, len(block), np.arange(len(block)))
    precedes_header = np.append(repeated, False)[np.minimum.accumulate(next_rows[::-1])[::-1]]
    if key_column not in layout.column_kinds:
        mask = is_single_cell & precedes_header
        is_prose = _filter_rows(cells, mask, lambda cell: layout.first_header_row or PROSE.match(cell))
        return mask & (is_prose | follows_blank_row)
    mask = _filter_rows(
        cells, is_single_cell, lambda cell: classify_cell(cell) == "text" and not is_key(cell, layout)
    )
    is_placeholder = _filter_rows(cells, mask & ~precedes_header, PLACEHOLDER.fullmatch)
    is_capitalized = _filter_rows(cells, is_placeholder, lambda cell: not cell.islower())
    is_detached = follows_blank_row
    if (has_every_field := get_validity(block.columns[layout.used_columns[-1]])) is not None:
        is_detached = is_detached | ~has_every_field
    # A table of sections starts with a title, and has other titles.
    first_title = layout.section_title
    if first_title and not first_title.islower():
        other_titles = _filter_rows(cells, mask, lambda cell: cell != first_title and not cell.islower())
        is_detached = is_detached | other_titles.any()
    return mask & (~is_placeholder | (is_capitalized & is_detached))


def _filter_rows(cells: pa.StringArray, mask: np.ndarray, predicate: Callable[[str], object]) -> np.ndarray:
    """Return the subset of `mask` whose cells satisfy `predicate`, which is called once for each distinct cell."""
    encoded, result = cells.filter(to_arrow(mask)).dictionary_encode(), mask.copy()
    matches = np.array([bool(predicate(cell)) for cell in encoded.dictionary.to_pylist()], bool)
    result[mask] = matches[to_numpy(encoded.indices, np.int32)]
    return result
