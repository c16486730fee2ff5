"""Extract the data rows of a grid: the rows below the header, except blank rows, repeated headers, comments,
summaries and the footer.

A note reports the count and the first occurrence of each category of skipped row.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common.arrow import get_validity
from ptreedb.common.identifiers import deduplicate_names
from ptreedb.common.messages import format_count
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext, format_excerpt
from ptreedb.ingest.inference.convert import TextBatch
from ptreedb.ingest.inference.profile import classify_cell
from ptreedb.ingest.layout import non_data_rows
from ptreedb.ingest.layout.block import Block, Grid, count_filled_cells, match_prefix, normalize_cells
from ptreedb.ingest.layout.column_names import STRAY_SEPARATORS
from ptreedb.ingest.layout.footer import find_footer_start
from ptreedb.ingest.layout.header import Layout, find_layout
from ptreedb.ingest.layout.summaries import SummaryFinder
from ptreedb.ingest.layout.tables import RegionReader, is_auxiliary_table, is_settings_list

MIN_DOUBLE_SPACED_ROWS = 20
MIN_BLOCK_ROWS = 1000  # A shorter last block is merged into its predecessor, so that no footer is split.

# The message template and the counted noun for each category of reported row.
TITLE_NOTE = ("Skipped {} above the table", "line")
EMPTY_ROW_NOTE = ("Skipped {}", "empty row")
REPEATED_HEADER_NOTE = ("Skipped {}", "repeated header")
COMMENT_NOTE = ("Skipped {} between data rows", "comment")
SUMMARY_NOTE = ("Skipped {} between data rows (see skip_footer)", "subtotal")
NULL_ROW_NOTE = ("Read {} as NULL", "empty row")
FOOTER_NOTE = ("Skipped {} below the table (see skip_footer)", "line")
LONG_ROW_NOTE = ("Kept {} with more fields than the header, so values may be shifted", "row")


def read_data_rows(grid: Grid, context: LoadContext) -> Iterator[TextBatch]:
    """Yield the data rows of a table in `grid` as named columns of trimmed text, with NULL for each empty cell."""
    options, report = context.options, _Report(grid)
    blocks = (
        replace(block, columns=context.workers.map(normalize_cells, block.columns)) for block in grid.blocks
    )
    regions = RegionReader(grid, blocks, options["date_format"])
    requested, table_count, is_first = options["table_number"], 0, True
    while regions.head is not None:
        region: Iterator[tuple[Block, bool]] = _merge_short_last_block(regions.read_region(options))
        head, is_complete = next(region)
        layout = find_layout(head, options, allow_titles=options["skip"] is None or not is_first)
        may_skip = is_complete and (options["skip"] is None or bool(requested))
        following = regions.head if may_skip else None
        is_table = following is None or not is_settings_list(layout, head)
        table_count, is_first = table_count + is_table, False
        region = chain([(head, is_complete)], region)
        if is_table and (
            table_count == requested
            if requested
            else following is None or not is_auxiliary_table(layout, following)
        ):
            break
        for block, _ in region:
            report.record_rows(TITLE_NOTE, block, count_filled_cells(block) > 0)
    else:
        if requested and table_count:
            raise LoadError(
                f"table_number={requested} is out of range: {grid.name} has {format_count(table_count, 'table')}."
            )
        raise _make_empty_error(grid)
    body = _BodyReader(grid, head, layout, context, report)
    for block, is_last in region:
        block = block[layout.first_data_row :] if block is head else block
        yield body.read_batch(block, is_last, ends_grid=is_last and regions.head is None)
    if not (body.row_count or any(layout.names)):
        raise _make_empty_error(grid)
    notes = report.build_notes()
    if regions.head is not None and not requested:
        line = regions.head.lines[(count_filled_cells(regions.head) > 0).argmax()]
        notes.append(
            f"Skipped another table from {grid.location.format_line(line)}. "
            f"Set table_number={table_count + 1} to read it."
        )
    if table_count > 1 and not requested:
        notes.append(f"Read table {table_count}, because those above it are small. See table_number.")
    context.notes += body.describe_layout(is_plain=not notes) + notes


def _make_empty_error(grid: Grid) -> LoadError:
    return LoadError(f"{grid.name} is empty. Check that it was saved or downloaded completely.")


def _merge_short_last_block(blocks: Iterator[Block]) -> Iterator[tuple[Block, bool]]:
    """Yield each nonempty block, and whether it is the last."""
    previous: Block | None = None
    last: Block | None = None
    for block in filter(None, blocks):
        if previous:
            yield previous, False
        previous, last = last, block
    if previous and last and len(last) < MIN_BLOCK_ROWS:
        last = previous + last
        previous = None
    if previous:
        yield previous, False
    if last:
        yield last, True


class _Report:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        # For each category, the row count and a description of the first row.
        self.reported_rows: dict[tuple[str, str], tuple[int, str]] = {}

    def record_rows(self, category: tuple[str, str], block: Block, mask: np.ndarray) -> None:
        if mask.any():
            index = int(mask.argmax())
            text = ", ".join(filter(None, block[index : index + 1].to_rows()[0]))
            line = self.grid.location.format_line(block.lines[index])
            first_row = f"{format_excerpt(text)} in {line}" if text else line
            previous_count, first_row = self.reported_rows.get(category, (0, first_row))
            self.reported_rows[category] = (previous_count + int(mask.sum()), first_row)

    def build_notes(self) -> list[str]:
        return [
            f"{message.format(format_count(count, noun))}: {'the first is ' if count > 1 else ''}{first_row}."
            for (message, noun), (count, first_row) in self.reported_rows.items()
        ]


class _BodyReader:
    def __init__(
        self, grid: Grid, head: Block, layout: Layout, context: LoadContext, report: _Report
    ) -> None:
        self.grid, self.layout, self.options = grid, layout, context.options
        self.record_rows = report.record_rows
        self.summaries = SummaryFinder(layout)
        self.row_count = self.short_row_count = 0
        self.data_lines: list[int] = []  # The first and the last.
        self.header_lines = head.lines[layout.first_header_row : layout.first_data_row].tolist()
        titles = head[: layout.first_header_row]
        self.record_rows(TITLE_NOTE, titles, count_filled_cells(titles) > 0)
        if layout.alternative:
            readings = (
                f"{self.describe_header(head.lines[start:end].tolist())} "
                f"(set skip={head.lines[start] - 1} and header={end - start})"
                for start, end in sorted(
                    [(layout.first_header_row, layout.first_data_row), layout.alternative]
                )
            )
            raise LoadError(f"{grid.name} has two possible readings: {', or '.join(readings)}.")

    def format_lines(self, lines: list[int]) -> str:
        location = self.grid.location
        if lines[0] == lines[-1]:
            return location.format_line(lines[0])
        return f"{location.row_noun}s {lines[0]} to {lines[-1]}{location.file_suffix}"

    def describe_header(self, lines: list[int]) -> str:
        return f"a header in {self.format_lines(lines)}" if lines else "no header"

    def describe_layout(self, is_plain: bool) -> list[str]:
        """Return notes on the header and the data. A plain table with one header row needs none."""
        layout, notes = self.layout, []
        is_inferred = self.options["header"] is None and (
            len(layout.header) != 1 or any(classify_cell(name) == "number" for name in layout.names)
        )
        if is_inferred or not is_plain:
            data = f"data in {self.format_lines(self.data_lines)}" if self.data_lines else "no data"
            hint = " Set the option header to override this." if is_inferred else ""
            notes.append(f"Found {self.describe_header(self.header_lines)} and {data}.{hint}")
        if not layout.header and any(layout.names):
            notes.append("Read the column names from the comment above the data.")
        if layout.has_row_names:
            notes.append("Read the first column as row names, because the header is one field short.")
        return notes

    def read_batch(self, block: Block, is_last: bool, ends_grid: bool) -> TextBatch:
        block = block.pad_columns(max(len(self.layout.names), self.layout.used_columns[-1] + 1))
        header_names = self.layout.names + [""] * (len(block.columns) - len(self.layout.names))
        if self.layout.header:
            pairs = zip(header_names, block.columns, strict=True)
            block = replace(
                block, columns=[cells if name else _remove_stray_separators(cells) for name, cells in pairs]
            )
        last_line = block.lines[-1:]
        block = block.filter(self.select_data_rows(block, is_last))
        self.row_count += len(block)
        if len(block):
            self.data_lines = [*(self.data_lines or block.lines)[:1], block.lines[-1]]
        self.check_field_counts(block, ends_file=ends_grid and np.array_equal(block.lines[-1:], last_line))
        names = deduplicate_names(header_names)
        columns = {name: block.mask_missing(index) for index, name in enumerate(names)}
        optional_names = frozenset(
            name for name, header_name in zip(names, header_names, strict=True) if not header_name
        )
        return TextBatch(columns, block.lines, self.grid.location, optional_names)

    def select_data_rows(self, block: Block, is_last: bool) -> np.ndarray:
        counts = count_filled_cells(block)
        empty = counts == 0
        for lines in block.empty_strings.values():
            empty &= ~np.isin(block.lines, lines)
        footer, summaries = np.zeros((2, len(block)), bool)
        rows, footer_row_count = np.flatnonzero(counts), self.options["skip_footer"]
        if is_last and footer_row_count is None:
            footer[find_footer_start(block, rows, self.layout, summaries) :] = True
        elif is_last:
            footer[rows[::-1][:footer_row_count]] = True
        repeated = non_data_rows.find_repeated_headers(block, self.layout) & ~footer
        comments = non_data_rows.find_comment_rows(block, self.layout, counts, repeated) & ~repeated & ~footer
        if footer_row_count is None:
            is_data = ~(empty | repeated | comments | footer)
            summaries = self.summaries.find_summaries(block, is_data, repeated, is_last)
            if is_last and summaries.any():
                footer[find_footer_start(block, rows[~footer[rows]], self.layout, summaries) :] = True
        elif is_last:  # The option determines where the table ends.
            comments &= ~_get_trailing_run(comments | footer | empty)
        is_trailing = _get_trailing_run(empty | footer) if is_last else footer
        # In a file of one column, a blank line is how NULL is written.
        if len(block.columns) == 1 and not self.is_double_spaced(empty):
            is_null = empty & ~is_trailing if footer.any() else empty
            self.record_rows(NULL_ROW_NOTE, block, is_null)
            empty = empty & ~is_null
        self.record_rows(EMPTY_ROW_NOTE, block, empty & ~_get_trailing_run(empty) if is_last else empty)
        self.record_rows(REPEATED_HEADER_NOTE, block, repeated & ~footer)
        self.record_rows(COMMENT_NOTE, block, comments & ~footer)
        self.record_rows(SUMMARY_NOTE, block, summaries & ~footer)
        self.record_rows(FOOTER_NOTE, block, footer & ~empty)
        return ~(empty | repeated | comments | summaries | footer)

    def is_double_spaced(self, empty: np.ndarray) -> bool:
        return len(empty) >= MIN_DOUBLE_SPACED_ROWS and bool((empty[1:] != empty[:-1]).all())

    def check_field_counts(self, block: Block, ends_file: bool) -> None:
        field_count = max(
            [self.layout.field_count, *(len(row) - row.count(None) for row in self.layout.header)]
        )
        extra_fields = Block(block.lines, block.columns[field_count:])
        self.record_rows(LONG_ROW_NOTE, block, count_filled_cells(extra_fields) > 0)
        if (is_complete := get_validity(block.columns[self.layout.field_count - 1])) is None:
            return
        self.short_row_count += int((~is_complete).sum())
        is_truncated = (
            ends_file
            and self.grid.lacks_final_newline
            and not is_complete[-1]
            and self.short_row_count == 1 < self.row_count
        )
        if is_truncated and self.options["skip_footer"] is None:
            raise LoadError(
                f"{self.grid.name} is truncated in its last row, {self.grid.location.format_line(block.lines[-1])}. "
                "Copy it again, or skip that row with skip_footer=1."
            )


def _get_trailing_run(flags: np.ndarray) -> np.ndarray:
    """Return `flags` with only the trailing run of true values set."""
    return np.logical_and.accumulate(flags[::-1])[::-1]


def _remove_stray_separators(cells: pa.StringArray) -> pa.StringArray:
    if not any(match_prefix(cells, separator).any() for separator in STRAY_SEPARATORS):
        return cells
    return pc.replace_substring_regex(cells, f"^[{STRAY_SEPARATORS}]+$", "")
