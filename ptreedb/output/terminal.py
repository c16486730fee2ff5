"""Format a table for a terminal of a given width.

Width is allocated by priority: the flag, rank and score, the key columns, then the rest from left to right.
Columns that do not fit are listed in the footer. Long text is truncated, but numbers and `why` never are; a `why` that
does not fit is printed under its row. In a ranking, `!` in the left margin marks a flagged row.
"""

import math
import textwrap
from collections.abc import Sequence

import pyarrow as pa
from rich.cells import cell_len, set_cell_size

from ptreedb.common.messages import ELLIPSIS, escape_control_characters, format_list
from ptreedb.output.formatting import NULL, FormattedColumn, format_column, format_row_count, is_number

FLAG_COLUMN, REASON_COLUMN = "is_outlier", "why"
ALWAYS_SHOWN = (FLAG_COLUMN, "outlier_rank")
FLAG_MARKER = "! "
COLUMN_SEPARATOR, REASON_PREFIX = "  ", "  └ "
MIN_TEXT_WIDTH = 20
LEADING_LABEL_COUNT, TEXT_LABEL_COUNT = 2, 3


def to_text(table: pa.Table, key_columns: Sequence[str], width: int | None, max_rows: int | None) -> str:
    """Format `table` with a footer that has its row count and any hidden columns. A `width` of None is unlimited."""
    names = table.column_names
    if not names:
        return ""
    margins = _format_margins(table, max_rows) if width and key_columns else []
    line_width = width
    if width and margins:
        width -= len(FLAG_MARKER)
    order = sort_columns_by_priority(table, key_columns)
    columns, widths = _fit_columns(table, order, width, max_rows)
    reasons = []
    if REASON_COLUMN in key_columns and REASON_COLUMN in names:
        position = names.index(REASON_COLUMN)
        column = format_column(table, position, max_rows)
        if len(columns) < len(names) or widths[position] < _get_full_width(column):
            order.remove(position)
            columns, widths = _fit_columns(table, order, width, max_rows)
            reasons = column.texts

    rows = zip(
        *(_format_lines(columns[position], widths[position]) for position in sorted(columns)), strict=True
    )
    reason_wrapper = textwrap.TextWrapper(
        max(width or 0, MIN_TEXT_WIDTH), REASON_PREFIX, " " * len(REASON_PREFIX)
    )
    lines = []
    for row_index, row in enumerate(rows, -2):  # Two header lines come first.
        margin = margins[row_index + 2] if margins else ""
        lines.append((margin + COLUMN_SEPARATOR.join(row)).rstrip())
        if reasons and row_index >= 0 and reasons[row_index] not in (NULL, ELLIPSIS):
            lines += [" " * len(margin) + line for line in reason_wrapper.wrap(reasons[row_index])]
    footer = format_row_count(table, max_rows)
    if hidden := [
        escape_control_characters(names[position]) for position in sorted(order) if position not in columns
    ]:
        footer += f". {len(hidden):,} of {len(names):,} columns not shown: {format_list(hidden)}"
    return "\n".join([*lines, *textwrap.wrap(footer, line_width or len(footer))])


def sort_columns_by_priority(table: pa.Table, key_columns: Sequence[str]) -> list[int]:
    """Return all column positions, in the order in which they are allocated width."""
    names = table.column_names
    keys = [names.index(name) for name in (*ALWAYS_SHOWN, "outlier_score", *key_columns) if name in names]
    rest = [position for position in range(len(names)) if position not in keys]
    non_null = [position for position in rest if table.column(position).null_count < len(table)]
    # `why` already shows the outlying values, so the columns that identify a row come next.
    if REASON_COLUMN in key_columns and REASON_COLUMN in names:
        source_columns = [position for position in non_null if position < names.index(REASON_COLUMN)]
        texts = [position for position in source_columns if not is_number(table.field(position).type)]
        insert_index = keys.index(names.index(REASON_COLUMN)) + 2  # After `why` and the top contributor.
        keys[insert_index:insert_index] = sorted(
            {*source_columns[:LEADING_LABEL_COUNT], *texts[:TEXT_LABEL_COUNT]}
        )
    return list(dict.fromkeys([*keys, *non_null, *rest]))


def _format_margins(table: pa.Table, max_rows: int | None) -> list[str]:
    """Return the left margin of both header lines and of each row; an empty list if no shown row is flagged."""
    if FLAG_COLUMN not in table.column_names:
        return []
    flags = format_column(table, table.column_names.index(FLAG_COLUMN), max_rows).texts
    if "true" not in flags:
        return []
    return [FLAG_MARKER if flag == "true" else " " * len(FLAG_MARKER) for flag in ["", "", *flags]]


def _fit_columns(
    table: pa.Table, order: Sequence[int], width: int | None, max_rows: int | None
) -> tuple[dict[int, FormattedColumn], dict[int, int]]:
    """Return the formatted columns that fit in `width` and their widths, both keyed by position."""
    names = table.column_names
    columns: dict[int, FormattedColumn] = {}
    widths: dict[int, int] = {}
    free_width = math.inf if width is None else width + len(COLUMN_SEPARATOR)
    for position in order:
        is_required = not widths or names[position] in ALWAYS_SHOWN
        if (
            not is_required
            and len(COLUMN_SEPARATOR) + min(cell_len(names[position]), MIN_TEXT_WIDTH) > free_width
        ):
            continue
        column = format_column(table, position, max_rows)
        min_width = _get_min_width(column)
        if is_required or len(COLUMN_SEPARATOR) + min_width <= free_width:
            columns[position], widths[position] = column, min_width
            free_width -= len(COLUMN_SEPARATOR) + min_width
    for position, column in columns.items():
        extra_width = int(max(0, min(free_width, _get_full_width(column) - widths[position])))
        widths[position] += extra_width
        free_width -= extra_width
    return columns, widths


def _get_full_width(column: FormattedColumn) -> int:
    return max(cell_len(column.name), column.max_width)


def _get_min_width(column: FormattedColumn) -> int:
    name = min(cell_len(column.name), MIN_TEXT_WIDTH)
    return max(name, column.max_width if column.is_number else min(column.max_width, MIN_TEXT_WIDTH))


def _format_lines(column: FormattedColumn, width: int) -> list[str]:
    def fit_text(text: str) -> str:
        padding = width - cell_len(text)
        if padding < 0:
            return set_cell_size(text, width - 1) + ELLIPSIS
        return " " * padding + text if column.is_number else text + " " * padding

    values = [text.rjust(width) for text in column.texts] if column.is_number else map(fit_text, column.texts)
    return [fit_text(column.name), "─" * width, *values]
