"""Read an Excel or OpenDocument worksheet as a grid of text cells.

Numbers are formatted with full precision, so that workbooks and delimited files share one type inference.
"""

import datetime
import re
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
lazy from python_calamine import (
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from ptreedb.common.arrow import text_to_arrow
from ptreedb.common.messages import format_list, make_missing_extra_error, make_unknown_name_error
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext, check_column_count
from ptreedb.ingest.files.discovery import SourceFile
from ptreedb.ingest.inference.convert import SourceLocation, TextBatch
from ptreedb.ingest.inference.profile import classify_cell
from ptreedb.ingest.layout.block import Block, Grid
from ptreedb.ingest.layout.body import read_data_rows
from ptreedb.ingest.overrides import pin_text_type

CELLS_PER_BLOCK = 1 << 18
MAX_EXACT_INTEGER = 2**53
MAX_COVER_SHEET_ROWS = 50
POINT_NUMERAL = re.compile(r"-?[0-9]+\.(?P<fraction>[0-9]+)")


@dataclass
class _ColumnSummary:
    """Evidence from the native cell types of a column, which its text does not preserve."""

    number_count: int = 0  # Numeric cells.
    text_count: int = 0  # Text cells other than numerals with a point or a comma.
    numeral_count: int = 0
    has_comma: bool = False
    has_ambiguous_point: bool = False  # As in 1.234.
    has_trailing_zero: bool = False  # As in 1.10.
    scales: set[int] = field(default_factory=set)

    def add_cell(self, cell: object) -> None:
        if type(cell) is not str:
            self.number_count += 1
        elif ("," in cell or "." in cell) and classify_cell(cell) == "number":
            self.numeral_count += 1
            self.has_comma |= "," in cell
            if match := POINT_NUMERAL.fullmatch(cell.strip()):
                fraction = match["fraction"]
                self.scales.add(len(fraction))
                self.has_ambiguous_point |= len(fraction) == 3
                self.has_trailing_zero |= fraction.endswith("0") and fraction != "0"
        elif cell:
            self.text_count += 1

    @property
    def is_version_like(self) -> bool:
        """Whether conversion to numbers would lose zeros that are no fixed format, as in 1.9 and 1.10."""
        return self.has_trailing_zero and len(self.scales) > 1 and not (self.number_count or self.has_comma)


def read_workbook(file: SourceFile, context: LoadContext) -> Iterator[TextBatch]:
    """Yield the data rows of the sheet that the option `sheet` selects, or of the first sheet that has a table."""
    sheet = _open_sheet(file, context)
    summaries = [_ColumnSummary() for _ in range(sheet.width)]
    for row in sheet.iter_rows() if sheet.height else ():
        for summary, cell in zip(summaries, row, strict=False):
            summary.add_cell(cell)
    # In a sheet that has text such as 1,5, the text 1.234 may be a thousand, but the number 1.234 is not.
    has_comma = any(summary.has_comma for summary in summaries) or any(
        settings.get("decimal_separator") == "," for settings in context.stored_settings.values()
    )
    has_ambiguous_text = has_comma and any(summary.has_ambiguous_point for summary in summaries)
    decimal_separators = [
        None
        if (summary.has_comma or has_ambiguous_text)
        and summary.number_count + summary.numeral_count >= summary.text_count
        else context.options["decimal"] or "."
        for summary in summaries
    ]
    grid = Grid(
        f"Sheet {sheet.name!r} of {file.name}",
        SourceLocation("row", file.location_suffix, None, has_ambiguous_text),
    )
    grid.blocks = _read_blocks(sheet, decimal_separators, context)
    for batch in read_data_rows(grid, context):
        for name, summary in zip(batch.columns, summaries, strict=False):
            if summary.is_version_like and not context.options["decimal"]:
                pin_text_type(name, "conversion would drop trailing zeros from its text cells", context)
        yield batch


def _open_sheet(file: SourceFile, context: LoadContext) -> CalamineSheet:
    try:
        import python_calamine as calamine
    except ImportError:
        raise make_missing_extra_error("python-calamine", "excel") from None
    try:
        # With a path, calamine would infer the format from the extension.
        with file.path.open("rb") as stream:
            book = calamine.CalamineWorkbook.from_filelike(stream)
        sheet = _choose_sheet(book, context.options["sheet"])
    except calamine.CalamineError as error:
        raise LoadError(
            f"{file.name} cannot be read as a workbook ({error}). Check that it is complete and not encrypted."
        ) from None
    others = format_list(repr(other) for other in book.sheet_names if other != sheet.name)
    if others and context.options["sheet"] is None:
        context.notes.append(
            f"Read sheet {sheet.name!r} of {file.name}. Set the option sheet to read one of {others}."
        )
    check_column_count(sheet.width, file.name)
    return sheet


def _choose_sheet(book: CalamineWorkbook, requested: str | None) -> CalamineSheet:
    def load_sheet(name: str) -> CalamineSheet:
        try:
            return book.get_sheet_by_name(name, load_merged_cells=True)
        except MergedCellsNotSupported:
            return book.get_sheet_by_name(name, load_merged_cells=False)

    names = book.sheet_names
    if requested is not None:
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        sheet_name = (by_number | {name.casefold(): name for name in names}).get(requested.casefold())
        if sheet_name is None:
            raise make_unknown_name_error("sheet", requested, names)
        return load_sheet(sheet_name)
    visible_names = [
        metadata.name
        for metadata in book.sheets_metadata
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible
    ]
    others = []
    for sheet in map(load_sheet, visible_names or names):
        if sheet.height > 1 and sheet.width > 1 and not _is_cover_sheet(sheet):
            return sheet
        others.append(sheet)
    return max(others, key=lambda sheet: sheet.height * sheet.width)


def _is_cover_sheet(sheet: CalamineSheet) -> bool:
    """Return whether `sheet` is short and nearly all text, as notes and tables of contents are."""
    return (
        sheet.height <= MAX_COVER_SHEET_ROWS and sum(map(_has_number, sheet.iter_rows())) * 4 < sheet.height
    )


def _has_number(row: list[Any]) -> bool:
    return any(classify_cell(str(cell)) == "number" for cell in row)


def _iterate_rows(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """Yield the rows of `sheet`. A cell that is merged over several data rows is repeated in each."""
    spans = defaultdict(list)
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, right) in sheet.merged_cell_ranges:
            if left == right and 0 <= (column := left - (sheet.start or (0, 0))[1]) < sheet.width:
                spans[top].append((column, bottom))
    merged_cells: list[tuple[int, int, Any]] = []
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for index, row in enumerate(rows):
        merged_cells = [(column, bottom, cell) for column, bottom, cell in merged_cells if index <= bottom]
        for column, _, cell in merged_cells:
            row[column] = cell
        if index in spans and _has_number(row):
            merged_cells += [(column, bottom, row[column]) for column, bottom in spans[index]]
        yield row


def _read_blocks(
    sheet: CalamineSheet, decimal_separators: list[str | None], context: LoadContext
) -> Generator[Block]:
    if not sheet.height:
        return
    row_offset = context.options["skip"] or 0
    rows = islice(_iterate_rows(sheet), row_offset, None)
    while block_rows := list(islice(rows, max(100, CELLS_PER_BLOCK // sheet.width))):
        columns = [
            text_to_arrow([_format_cell(cell, decimal_separator) for cell in cells])
            for decimal_separator, cells in zip(
                decimal_separators, zip(*block_rows, strict=True), strict=False
            )
        ]
        yield Block(np.arange(len(block_rows)) + row_offset + 1, columns)
        row_offset += len(block_rows)
        context.progress.update("Reading", row_offset, sheet.height)


def _format_cell(cell: object, decimal_separator: str | None) -> str:
    match cell:
        case str():
            return cell
        case float() if cell.is_integer() and abs(cell) <= MAX_EXACT_INTEGER:
            return str(int(cell))
        case float() if decimal_separator:
            return repr(cell).replace(".", decimal_separator)
        case float():  # Next to text such as 1,5, a point is ambiguous, so 1.234 is written as 1234e-3.
            sign, digits, exponent = Decimal(repr(cell)).as_tuple()
            return f"{'-' if sign else ''}{''.join(map(str, digits))}e{exponent}"
        case CellError():
            return cell.value
        case bool():
            return str(cell).lower()
        case datetime.timedelta() if not cell.days:  # Without a day count it would be a time of day.
            return f"0 days, {cell}"
    return str(cell)
