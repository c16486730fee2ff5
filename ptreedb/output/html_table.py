"""Render a table as HTML. All text from the data is escaped."""

from collections.abc import Sequence
from html import escape

import pyarrow as pa

from ptreedb.common.messages import escape_control_characters
from ptreedb.output.formatting import FormattedColumn, format_column, format_row_count

# These classes keep a notebook from rendering text between two dollar signs as math.
NO_MATH = "tex2jax_ignore mathjax_ignore"


def to_html(table: pa.Table, notes: Sequence[str], max_rows: int) -> str:
    """Render `table`, followed by its row count and `notes`."""
    columns = [format_column(table, position, max_rows) for position in range(table.num_columns)]
    head = "".join(_render_cell("th", column, column.name) for column in columns)
    rows = zip(
        *([_render_cell("td", column, text) for text in column.texts] for column in columns), strict=True
    )
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    footer = "<br>".join(
        escape(escape_control_characters(line)) for line in [format_row_count(table, max_rows), *notes]
    )
    return (
        f'<div class="{NO_MATH}"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
        f"<p><small>{footer}</small></p></div>"
    )


def _render_cell(tag: str, column: FormattedColumn, text: str) -> str:
    return f'<{tag} style="text-align: {"right" if column.is_number else "left"}">{escape(text)}</{tag}>'
