"""The report: a self-contained HTML page with no scripts and no network requests.

Its size is bounded, because the rows, the columns and the length of each text are limited.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from importlib import metadata, resources

import pyarrow as pa

from ptreedb.common.messages import escape_control_characters, format_list, truncate_text
from ptreedb.output.axes import Plot, to_svg
from ptreedb.output.formatting import NULL, FormattedColumn, format_column
from ptreedb.output.neighbor_table import MIN_REPORTED_SHARE, NeighborTable, fill_missing_details
from ptreedb.output.terminal import FLAG_COLUMN, REASON_COLUMN, sort_columns_by_priority

MAX_ROWS, MAX_COLUMNS, MAX_NEIGHBORS, EXPANDED_EXPLANATIONS = 100, 30, 8, 3
VISIBLE_COLUMN_COUNT = (
    12  # The columns that fit without scrolling: those of highest priority, in table order.
)
MAX_CELLS = 8
MAX_CELL_LENGTH, MAX_TEXT_LENGTH = 60, 1000
SHORT_NAMES = {"outlier_rank": "rank", "outlier_score": "score", FLAG_COLUMN: "flagged"}
REASON_PARTS = ("outlier_column", "expected_value")  # `why` states both.
CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


@dataclass(frozen=True)
class Report:
    """The content of a report. `explanations` correspond to the first rows of `ranked`."""

    title: str
    summary: str
    options: Mapping[str, str]
    notes: Sequence[str]
    ranked: pa.Table
    key_columns: Sequence[str]
    figure: Plot | None
    histogram: Plot | None
    explanations: Sequence[NeighborTable]


def render_page(report: Report) -> str:
    return "\n".join(_render_lines(report))


def _render_lines(report: Report) -> Iterator[str]:
    style = resources.files("ptreedb.output").joinpath("page.css").read_text(encoding="utf-8")
    yield '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>{_escape_text(report.title)}</title><style>{style}</style></head><body><main>"
    yield f'<h1>{_escape_text(report.title)}</h1><p class="quiet">{_escape_text(report.summary)}</p>'
    if report.figure:
        yield _render_figure(
            report.figure, "The outliers among the other rows, on the columns that set them apart"
        )
    yield "<h2>Ranking</h2>"
    yield from _render_ranking(report)
    if report.histogram:
        yield "<h2>Score distribution</h2>"
        yield _render_figure(report.histogram, "How many rows have each score. The outliers are red")
    if report.explanations:
        yield "<h2>Outliers in context</h2>"
    for position, explanation in enumerate(report.explanations):
        yield from _render_explanation(
            explanation, report.ranked.slice(position, 1), is_open=position < EXPANDED_EXPLANATIONS
        )
    options = "".join(
        f"<dt>{name}</dt><dd>{_escape_text(value)}</dd>" for name, value in report.options.items()
    )
    notes = "".join(f"<li>{_escape_text(note)}</li>" for note in report.notes[:MAX_ROWS])
    yield f"<h2>Options and notes</h2><dl>{options}</dl><ul>{notes}</ul>"
    yield f'<p class="quiet">ptreedb {metadata.version("ptreedb")}</p></main></body></html>'


def _render_ranking(report: Report) -> Iterator[str]:
    table, names = report.ranked[:MAX_ROWS], report.ranked.column_names
    if not len(table):
        yield "<p>No rows match the limit options.</p>"
        return
    repeated_names = REASON_PARTS if REASON_COLUMN in names else ()
    order = [
        index
        for index in sort_columns_by_priority(table, report.key_columns)
        if table.column(index).null_count < len(table) and names[index] not in repeated_names
    ]
    # The `per` columns precede `why` in `key_columns`, and stay left of it so that they need no scrolling.
    keys = report.key_columns
    groups = keys[: keys.index(REASON_COLUMN)] if REASON_COLUMN in keys else []
    leading = ("outlier_rank", "outlier_score", "rowid", *groups, REASON_COLUMN, FLAG_COLUMN)
    first = [names.index(name) for name in leading if name in names]
    shown = list(
        dict.fromkeys(
            [*first, *sorted(order[:VISIBLE_COLUMN_COUNT]), *order[VISIBLE_COLUMN_COUNT:MAX_COLUMNS]]
        )
    )
    columns = [format_column(table, position, None) for position in shown]
    rows = [list(row) for row in zip(*map(_render_cells, columns), strict=True)]
    for row, rank, _ in zip(rows, columns[0].texts, report.explanations, strict=False):
        row[0] = f'<td class="number"><a href="#rank-{_escape_text(rank)}">{_escape_text(rank)}</a></td>'
    headings = [
        _render_heading(replace(each, name=SHORT_NAMES.get(each.name, each.name))) for each in columns
    ]
    yield _render_table("ranking", headings, rows)
    if len(report.ranked) > len(table):
        yield f'<p class="quiet">The first {len(table)} of {len(report.ranked):,} are listed.</p>'
    if hidden := [names[position] for position in sorted(order[MAX_COLUMNS:])]:
        yield f'<p class="quiet">Not shown: {_escape_text(format_list(hidden))}.</p>'


def _render_explanation(explanation: NeighborTable, ranked: pa.Table, is_open: bool) -> Iterator[str]:
    rank = _escape_text(str(ranked["outlier_rank"][0]))
    reason = ranked[REASON_COLUMN][0].as_py() if REASON_COLUMN in ranked.column_names else explanation.reason
    table = explanation.table[: MAX_NEIGHBORS + 1]
    columns = [
        format_column(table, position, None) for position in range(min(table.num_columns, MAX_COLUMNS))
    ]
    columns[1].texts[0] = ""  # The row's distance from itself.
    shares = [0, 0, *explanation.shares.values(), *[0] * len(columns)]
    open_attribute = " open" if is_open else ""
    yield f"<details{open_attribute}><summary><b>{rank}</b> {_escape_text(str(reason or ''))}</summary>"
    yield f'<span id="rank-{rank}"></span>'
    if explanation.cells is not None:
        yield from _render_cell_table(explanation.cells)
    yield f'<p class="quiet">{_escape_text(explanation.format_caption())}</p>'
    yield _render_table(
        "case",
        list(map(_render_heading, columns, shares, strict=False)),
        zip(*map(_render_cells, columns), strict=True),
    )
    yield "</details>"


def _render_cell_table(cells: pa.Table) -> Iterator[str]:
    shown = fill_missing_details(cells[:MAX_CELLS])
    columns = [format_column(shown, position, None) for position in range(shown.num_columns)]
    headings = [_render_heading(replace(each, name=each.name.replace("_", " "))) for each in columns]
    yield _render_table("cells", headings, zip(*map(_render_cells, columns), strict=True))
    if len(cells) > MAX_CELLS:
        yield f'<p class="quiet">The {MAX_CELLS} of {len(cells):,} tested cells with the most evidence are shown.</p>'


def _render_table(css_class: str, headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "\n".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    header = f"<tr>{''.join(headings)}</tr>"
    return f'<div class="{css_class}"><table><thead>{header}</thead><tbody>{body}</tbody></table></div>'


def _render_heading(column: FormattedColumn, share: float = 0) -> str:
    bar = f'<span class="share" style="--share: {share:.0%}">{share:.0%}</span>'
    if share < MIN_REPORTED_SHARE:
        bar = ""
    name = _escape_text(column.name, MAX_CELL_LENGTH)
    return f'<th class="{_get_css_class(column)}">{bar}{name}</th>'


def _render_cells(column: FormattedColumn) -> list[str]:
    if column.name == REASON_COLUMN:
        return [f'<td class="why">{_escape_text(text).replace("; ", ";<br>")}</td>' for text in column.texts]
    if column.name == FLAG_COLUMN:
        return [
            '<td class="flag">yes</td>' if text == "true" else '<td class="quiet">no</td>'
            for text in column.texts
        ]
    css_class = _get_css_class(column)
    return [
        f'<td class="{css_class}{" quiet" if text == NULL else ""}">{_escape_text(text, MAX_CELL_LENGTH)}</td>'
        for text in column.texts
    ]


def _get_css_class(column: FormattedColumn) -> str:
    return "number" if column.is_number else "text"


def _render_figure(plot: Plot, description: str) -> str:
    return f'<figure role="img" aria-label="{description}">{to_svg(plot)}</figure>'


def _escape_text(text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    """Truncate and HTML-escape `text`. All text from the user or the data must pass through here."""
    return escape(truncate_text(escape_control_characters(text), max_length))
