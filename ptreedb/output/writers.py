"""Write a table to a file at full precision. The file is replaced atomically."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
lazy from pyarrow import compute, parquet

from ptreedb.common.arrow import stream_batches, text_to_arrow
from ptreedb.common.identifiers import deduplicate_names
from ptreedb.common.messages import format_argument, format_list
from ptreedb.common.options import check_path
from ptreedb.errors import QueryError
from ptreedb.output.formatting import (
    contains_type,
    format_temporal,
    format_value,
    is_interval_or_union,
    is_number,
    is_temporal,
    to_plain_values,
)
from ptreedb.runtime.progress import Progress
from ptreedb.storage.sync import sync_descriptor
lazy from ptreedb.output.excel import write_workbook

Writer = Callable[[pa.Table, IO[bytes]], object]

TEXT_BATCH_ROWS, COLUMNAR_BATCH_ROWS = 1 << 14, 1 << 20
# JSON has no non-finite numbers, and null would be read as a missing value.
NON_FINITE_JSON = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}
DELIMITERS = {".csv": ",", ".tsv": "\t"}
# The characters that start a formula, with their full-width forms. A spreadsheet may trim whitespace first.
FORMULA_PREFIX = r"^([\t\r\n]|\s*[-=+@\x{FF0D}\x{FF1D}\x{FF0B}\x{FF20}])"

_encode_json = json.JSONEncoder(ensure_ascii=False, default=format_value).encode


def get_writer(path: str | os.PathLike[str]) -> Writer:
    """Return the writer for the extension of `path`."""
    if (extension := _get_extension(path)) not in WRITERS:
        raise QueryError(
            f"{os.fspath(path)!r} has an unsupported extension. Use one of {format_list(WRITERS)}."
        )
    return WRITERS[extension]


def save_table(table: pa.Table, path: str | os.PathLike[str], escape_formulas: bool) -> int:
    """Write `table` in the format that the extension of `path` names. Return the number of escaped cells."""
    write = get_writer(path)
    with write_atomically(path) as file:
        if delimiter := DELIMITERS.get(_get_extension(path)):
            return write_csv(table, file, delimiter, escape_formulas)
        write(table, file)
        return 0


def check_report_path(path: str | os.PathLike[str]) -> None:
    """Require an HTML extension, so that a browser opens the report and no data file is overwritten."""
    if _get_extension(path) not in (".html", ".htm"):
        raise QueryError(f"The report path {os.fspath(path)!r} must end in .html. Change its extension.")


def _get_extension(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise QueryError(f"path must be a file path, not {format_argument(path)}.")
    return Path(path).suffix.lower()


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path`, keeping its permissions, when the block succeeds."""
    target = check_path(path).resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as file:
            try:
                if target.exists():
                    temporary_path.chmod(target.stat().st_mode)
                yield file
                file.flush()
                sync_descriptor(file.fileno())  # Otherwise a power failure could lose both versions.
                file.close()
                temporary_path.replace(target)
            finally:
                temporary_path.unlink(missing_ok=True)
    except OSError as error:
        cause = error.strerror or error
        raise QueryError(f"{os.fspath(path)!r} cannot be written: {cause}. Choose another path.") from None


def write_csv(table: pa.Table, file: IO[bytes], separator: str = ",", escape_formulas: bool = False) -> int:
    """Write CSV with minimal quoting (Arrow's writer quotes all text). NULL is empty; empty text is quoted.

    With `escape_formulas`, an apostrophe precedes text that a spreadsheet would evaluate.
    Returns the count of those cells.
    """
    escaped_count = 0

    def format_fields(column: pa.ChunkedArray) -> pa.ChunkedArray:
        nonlocal escaped_count
        if is_number(column.type):
            return column.cast(pa.string())
        texts = _to_flat_type(column).cast(pa.string())
        if escape_formulas and not is_temporal(column.type):
            is_formula = compute.match_substring_regex(texts, FORMULA_PREFIX)
            if formula_count := compute.sum(is_formula).as_py():
                escaped_count += formula_count
                texts = compute.if_else(is_formula, compute.utf8_replace_slice(texts, 0, 0, "'"), texts)
        texts = compute.replace_substring(texts, '"', '""')
        return compute.replace_substring_regex(
            texts, rf'(?s)^(.*["{separator}\r\n].*|)$', r'"\1"', max_replacements=1
        )

    [separator_scalar] = text_to_arrow([separator])
    names = format_fields(pa.chunked_array([text_to_arrow(table.column_names)])).to_pylist()
    file.write(f"{separator.join(names)}\n".encode())
    for batch in filter(len, iterate_batches(table, TEXT_BATCH_ROWS)):
        lines = compute.binary_join_element_wise(
            *map(format_fields, batch.columns), separator_scalar, null_handling="replace"
        )
        file.write(("\n".join(lines.to_pylist()) + "\n").encode())
    return escaped_count


def write_json(table: pa.Table, file: IO[bytes]) -> None:
    """Write one JSON array, with one object per row and line."""
    file.write(b"[")
    for batch_index, objects in enumerate(_format_json_rows(table)):
        file.write(((",\n" if batch_index else "\n") + ",\n".join(objects)).encode())
    file.write(b"\n]\n")


def write_json_lines(table: pa.Table, file: IO[bytes]) -> None:
    for objects in _format_json_rows(table):
        file.write(("\n".join(objects) + "\n").encode())


def write_parquet(table: pa.Table, file: IO[bytes]) -> None:
    def convert_batch(batch: pa.Table) -> pa.Table:
        columns = [
            _to_flat_type(column) if contains_type(column.type, is_interval_or_union) else column
            for column in batch.columns
        ]
        return pa.Table.from_arrays(columns, deduplicate_names(table.column_names))

    with parquet.ParquetWriter(file, convert_batch(table[:0]).schema) as writer:
        for batch in iterate_batches(table, COLUMNAR_BATCH_ROWS):
            writer.write_table(convert_batch(batch))


def write_arrow(table: pa.Table, file: IO[bytes]) -> None:
    with pa.ipc.new_file(file, table.schema) as writer:
        for batch in iterate_batches(table, COLUMNAR_BATCH_ROWS):
            writer.write_table(batch)


def write_excel(table: pa.Table, file: IO[bytes]) -> None:
    write_workbook(table, file)


def _to_flat_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column`, converted to text if CSV cannot represent its type."""
    if is_temporal(column.type):
        return format_temporal(column)
    if is_number(column.type) or column.type in (pa.string(), pa.large_string(), pa.bool_(), pa.null()):
        return column
    formatter = _format_json if pa.types.is_nested(column.type) else format_value
    texts = [None if value is None else formatter(value) for value in to_plain_values(column)]
    return pa.chunked_array([pa.array(texts, pa.string())])


def _format_json(value: object) -> str:
    match value:
        case list() | tuple():
            return f"[{', '.join(map(_format_json, value))}]"
        case dict():
            return (
                "{"
                + ", ".join(f"{_encode_json(key)}: {_format_json(item)}" for key, item in value.items())
                + "}"
            )
        case float():
            return NON_FINITE_JSON.get(repr(value), repr(value))
    return _encode_json(value)


def _format_json_rows(table: pa.Table) -> Iterator[list[str]]:
    keys = [_format_json(name).replace("%", "%%") for name in deduplicate_names(table.column_names)]
    template = "{" + ", ".join(f"{key}: %s" for key in keys) + "}"
    for batch in filter(len, iterate_batches(table, TEXT_BATCH_ROWS)):
        yield [template % row for row in zip(*map(_format_json_column, batch.columns), strict=True)]


def _format_json_column(column: pa.ChunkedArray) -> list[str]:
    if is_number(column.type):
        return [NON_FINITE_JSON.get(text, text or "null") for text in column.cast(pa.string()).to_pylist()]
    if pa.types.is_nested(column.type):
        return list(map(_format_json, to_plain_values(column)))
    return list(map(_encode_json, _to_flat_type(column).to_pylist()))


WRITERS: dict[str, Writer] = {
    **{extension: partial(write_csv, separator=delimiter) for extension, delimiter in DELIMITERS.items()},
    ".json": write_json,
    ".jsonl": write_json_lines,
    ".ndjson": write_json_lines,
    ".parquet": write_parquet,
    ".arrow": write_arrow,
    ".xlsx": write_excel,
}


def iterate_batches(table: pa.Table, max_rows: int) -> Iterator[pa.Table]:
    """Yield `table` in batches of at most `max_rows`, showing progress. An empty table yields itself."""
    if not len(table):
        yield table
    rows_written = 0
    with closing(Progress()) as progress:
        for batch in stream_batches(table):
            for start in range(0, len(batch), max_rows):
                progress.update("Writing", rows_written + start, len(table))
                yield pa.Table.from_batches([batch.slice(start, max_rows)])
            rows_written += len(batch)
