"""Read a SQLite file.

SQLite is dynamically typed and has no date type. Values are therefore read as text and passed to type
inference, unless the declared type or the storage classes determine the type. A BLOB passes through as
hexadecimal text, and stays so in a column that also has other values.
"""

import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.common.identifiers import deduplicate_names, fold_identifier
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.databases.query import build_select_statement, fetch_column_batches
from ptreedb.ingest.databases.text_values import decode_hexadecimal
from ptreedb.ingest.descriptors import get_file_version, read_bytes
from ptreedb.ingest.inference.convert import SourceLocation, TextBatch, infer_and_convert
from ptreedb.ingest.inference.numbers import MAX_EXACT_INTEGER
from ptreedb.ingest.overrides import is_text_requested
from ptreedb.runtime.threads import run_in_thread

CATALOG_QUERY = (
    "SELECT 'main', name, 1 FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
)
# As in SQLite's type affinity rules, a declared type is matched by substring.
DECLARED_TYPES = {
    **dict.fromkeys(("CHAR", "CLOB", "TEXT"), pa.string()),
    **dict.fromkeys(("REAL", "FLOA", "DOUB"), pa.float64()),
    "BOOL": pa.bool_(),
}
SIGNATURE = b"SQLite format 3\0"
HEADER_BYTES, READ_VERSION_OFFSET, WAL_READ_VERSION = 100, 19, b"\x02"
PLAIN_FRACTION = re.compile(r"-?[0-9]+\.([0-9]+)")


@dataclass
class _ColumnStatistics:
    """The storage classes and ranges of a column's values, which may differ from its declared type."""

    value_types: set[type] = field(default_factory=set)
    min_integer: int = 0
    max_integer: int = 0
    text_scales: set[int] = field(default_factory=set)
    has_trailing_zero: bool = False

    def add(self, values: tuple[Any, ...], value_types: set[type], is_declared_text: bool) -> None:
        self.value_types |= value_types
        if int in value_types:
            integers = values if len(value_types) == 1 else [value for value in values if type(value) is int]
            self.min_integer = min(self.min_integer, min(integers))
            self.max_integer = max(self.max_integer, max(integers))
        if str in value_types and not is_declared_text:
            matches = (
                PLAIN_FRACTION.fullmatch(value) for value in values if type(value) is str and "." in value
            )
            fractions = {match[1] for match in matches if match}
            self.text_scales.update(map(len, fractions))
            self.has_trailing_zero |= any(value.endswith("0") for value in fractions - {"0"})

    def choose_type(self, declared: pa.DataType | None) -> pa.DataType | None:
        """Return a type that preserves every value, or None if the type is to be inferred from the text."""
        value_types = self.value_types - {NoneType}
        # 1.10 with 1.1 indicates a version or a code. 1.10 with 1.25 indicates a formatted number.
        if bytes in value_types or (self.has_trailing_zero and len(self.text_scales) > 1):
            return pa.string()
        is_boolean = float not in value_types and self.min_integer >= 0 and self.max_integer <= 1
        if declared is not None and (declared != pa.bool_() or is_boolean):
            return declared
        has_large_integer = max(-self.min_integer, self.max_integer) > MAX_EXACT_INTEGER
        return (
            pa.float64()
            if float in value_types and str not in value_types and not has_large_integer
            else None
        )


def read_table(path: Path, context: LoadContext) -> pa.RecordBatchReader:
    """Return the rows that the option `table` or `query` selects."""
    try:
        with _connect(path.resolve()) as connection:
            context.connections.append(connection)
            try:
                blob_names: list[str] = []
                batches = infer_and_convert(_read_text_batches(connection, blob_names, context), context)
                return _decode_blobs(batches, blob_names)
            finally:
                context.connections.remove(connection)
    except sqlite3.Error as error:
        raise LoadError(f"The SQLite file cannot be read: {str(error).rstrip('.')}.") from None


def _decode_blobs(batches: pa.RecordBatchReader, names: list[str]) -> pa.RecordBatchReader:
    schema = pa.schema(
        field.with_type(pa.binary()) if field.name in names else field for field in batches.schema
    )

    def decode_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = [decode_hexadecimal(batch[name]) if name in names else batch[name] for name in schema.names]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, map(decode_batch, batches))


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    """Open `path` without leaving journal files in its directory."""
    header = read_bytes(path, HEADER_BYTES)
    if header and not header.startswith(SIGNATURE):  # SQLite would release another library's locks on it.
        raise LoadError(f"{path} is not a SQLite file. Pass its path without sqlite://.")
    mode = "mode=ro"
    if header.startswith(WAL_READ_VERSION, READ_VERSION_OFFSET) and not Path(f"{path}-wal").exists():
        # A reader of a closed WAL database creates -wal and -shm files, which only a writable connection removes.
        is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
        mode = "mode=rw" if is_writable else "immutable=1"
    version = get_file_version(path)
    with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, check_same_thread=False)) as connection:
        yield connection
    if mode == "immutable=1" and get_file_version(path) != version:  # That mode takes no lock.
        raise LoadError(f"{path} was modified while it was read. Retry the load.")


def _read_text_batches(
    connection: sqlite3.Connection, blob_names: list[str], context: LoadContext
) -> Iterator[TextBatch]:
    """Yield the rows as text.

    After the last batch, `context.pinned_types` has the types that need no inference, and `blob_names` has the
    columns to load as binary data.
    """
    select = build_select_statement(context, lambda: connection.execute(CATALOG_QUERY))
    # Only a SELECT can be a view, so nothing is written. A view also has its columns' declared types.
    connection.execute(f"CREATE TEMP VIEW ptreedb_source AS {select}")
    declarations = [
        name for (name,) in connection.execute("SELECT type FROM pragma_table_info('ptreedb_source')")
    ]
    is_imported = set(declarations) == {"TEXT"} and len(declarations) > 1 and _is_imported(connection, select)
    declared_types = list(map(_parse_declaration, declarations))
    cursor = run_in_thread(lambda: connection.execute(select), context.interrupt_queries)
    names = deduplicate_names(column[0] for column in cursor.description)
    statistics = [_ColumnStatistics() for _ in names]
    row_count = 0
    for columns in fetch_column_batches(cursor):
        texts = {}
        for name, values, declared, column in zip(names, columns, declared_types, statistics, strict=True):
            value_types = set(map(type, values))
            texts[name] = _format_values(values, value_types - {NoneType}, context.options["decimal"] or ".")
            column.add(values, value_types, declared == pa.string() and not is_imported)
        yield TextBatch(texts, np.arange(len(columns[0])) + row_count + 1, SourceLocation("row", ""))
        row_count += len(columns[0])
        context.progress.update(f"Read {row_count:,} rows")
    is_imported &= not any(NoneType in column.value_types for column in statistics)  # It writes '' instead.
    for name, declared, column in zip(names, declared_types, statistics, strict=True):
        if column.value_types - {NoneType} == {bytes} and not is_text_requested(name, context):
            blob_names.append(name)
        if (type_ := column.choose_type(None if is_imported else declared)) == pa.string():
            context.pinned_types[fold_identifier(name)] = type_
        elif type_ is not None:
            context.pinned_types.setdefault(fold_identifier(name), type_)


def _parse_declaration(declaration: str) -> pa.DataType | None:
    return next((type_ for part, type_ in DECLARED_TYPES.items() if part in declaration.upper()), None)


def _is_imported(connection: sqlite3.Connection, select: str) -> bool:
    """Return whether `select` reads only tables as `.import` declares them: all TEXT, with no constraint."""
    table_names: set[str | None] = set()

    def record_table(action: int, table_name: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ:
            table_names.add(table_name)
        return sqlite3.SQLITE_OK

    connection.set_authorizer(record_table)
    connection.execute(f"EXPLAIN {select}").close()
    connection.set_authorizer(None)
    other_columns = """SELECT 1 FROM pragma_table_info(?) WHERE type <> 'TEXT' OR pk OR "notnull" """
    return bool(table_names) and not any(
        connection.execute(other_columns, [name]).fetchall() for name in table_names
    )


def _format_values(values: tuple[Any, ...], value_types: set[type], decimal_separator: str) -> pa.StringArray:
    if value_types <= {int} or value_types == {str} or (value_types == {float} and decimal_separator == "."):
        return pa.array(values).cast(pa.string())
    formatters: dict[type, Callable[[Any], str | None]] = {
        NoneType: lambda _: None,
        bytes: bytes.hex,
        float: lambda value: repr(value).replace(".", decimal_separator),
    }
    return pa.array([formatters.get(type(value), str)(value) for value in values], pa.string())
