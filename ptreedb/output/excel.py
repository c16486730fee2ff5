"""Write an Excel workbook. Text never becomes a formula or a link, and values that Excel would round stay text."""

import io
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import IO, Any

import pyarrow as pa

from ptreedb.common.messages import make_missing_extra_error
from ptreedb.errors import QueryError
from ptreedb.output.formatting import (
    format_temporal,
    format_value,
    is_temporal,
    to_plain_values,
    widen_float32,
)
from ptreedb.output.writers import iterate_batches

try:
    import xlsxwriter
except ImportError:
    raise make_missing_extra_error("XlsxWriter", "xlsx") from None

MAX_ROWS, MAX_COLUMNS, MAX_TEXT_LENGTH, MAX_DIGITS = 1_048_575, 16_384, 32_767, 15
MIN_DATE, MAX_DATE = "1900-03-01", "9999-12-31"  # Excel wrongly treats 1900 as a leap year.
DATE_FORMATS = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss"}
SUB_MILLISECOND = re.compile(r"\.\d{3}0*[1-9]")  # Excel rounds times to milliseconds.
BATCH_ROWS = 1 << 12
MIN_COLUMN_WIDTH, TIMESTAMP_COLUMN_WIDTH = 11, 19


class _ExactFloat(float):
    """Formats with round-trip precision. XlsxWriter asks for 16 significant digits, and a double needs 17."""

    def __format__(self, format_spec: str) -> str:
        return repr(self).removesuffix(".0").upper()


class _FileProxy:
    """Forwards to `target`, which can be replaced while XlsxWriter holds the proxy."""

    def __init__(self, target: IO[bytes]) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)


def write_workbook(table: pa.Table, file: IO[bytes]) -> None:
    """Write `table` as one sheet with a frozen header row."""
    if table.num_rows > MAX_ROWS or table.num_columns > MAX_COLUMNS:
        raise QueryError(
            f"A sheet holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,} columns, and the result has "
            f"{table.num_rows:,} of {table.num_columns:,}. Save it as .parquet or .csv."
        )
    proxy = _FileProxy(file)
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": temporary_directory}
        workbook = xlsxwriter.Workbook(proxy, options)
        sheet = workbook.add_worksheet()
        try:
            _write_sheet(table, workbook, sheet)
            workbook.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # The OSError.
        finally:
            # After a failure XlsxWriter leaves its files open, and their finalizers would write again.
            proxy.target = io.BytesIO()
            for temporary_file in sheet.fh, sheet.row_data_fh:
                with suppress(OSError):
                    temporary_file.close()


def _write_sheet(table: pa.Table, workbook: Any, sheet: Any) -> None:
    formats = {kind: workbook.add_format({"num_format": text}) for kind, text in DATE_FORMATS.items()}
    sheet.freeze_panes(1, 0)
    for position, field in enumerate(table.schema):
        min_width = TIMESTAMP_COLUMN_WIDTH if pa.types.is_timestamp(field.type) else MIN_COLUMN_WIDTH
        sheet.set_column(position, position, max(min_width, len(field.name) + 1))
    for row, values in enumerate(_iterate_rows(table)):
        for position, value in enumerate(values):
            if isinstance(value, str):
                _write_text(sheet, row, position, value)
            elif isinstance(value, _ExactFloat):
                sheet.write_number(row, position, value)
            elif value is not None:
                sheet.write(row, position, value, formats.get(type(value)))


def _write_text(sheet: Any, row: int, position: int, text: str) -> None:
    if len(text.encode("utf-16-le")) // 2 > MAX_TEXT_LENGTH:
        raise QueryError(
            f"A cell holds {MAX_TEXT_LENGTH:,} characters (UTF-16 code units), and one in row {row:,} has more. "
            "Save the result as .parquet or .csv."
        )
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its own markup.
        sheet.write_rich_string(row, position, *text.partition("r"))
    else:
        sheet.write_string(row, position, text)


def _iterate_rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    yield tuple(table.column_names)
    for batch in iterate_batches(table, BATCH_ROWS):
        yield from zip(*map(_convert_column, batch.columns), strict=True)


def _convert_column(column: pa.ChunkedArray) -> list[Any]:
    if not is_temporal(column.type):
        return [_convert_value(value) for value in to_plain_values(widen_float32(column))]
    texts = format_temporal(column).to_pylist()
    if pa.types.is_time(column.type):
        return [
            time.fromisoformat(text) if text and text < "24" and not SUB_MILLISECOND.search(text) else text
            for text in texts
        ]
    if pa.types.is_duration(column.type) or (pa.types.is_timestamp(column.type) and column.type.tz):
        return texts
    parse = date.fromisoformat if pa.types.is_date(column.type) else datetime.fromisoformat
    return [
        parse(text)
        if text and text[4] == "-" and MIN_DATE <= text[:10] <= MAX_DATE and not SUB_MILLISECOND.search(text)
        else text
        for text in texts
    ]


def _convert_value(value: Any) -> Any:
    match value:
        case None | bool():
            return value
        case float() if math.isfinite(value):
            return _ExactFloat(value)
        case int() | Decimal() if len(format_value(value).replace(".", "").strip("-0")) <= MAX_DIGITS:
            if abs(float(value)) < 2**53 or float(value) == value:
                return _ExactFloat(value)
    return format_value(value)
