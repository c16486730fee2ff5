"""DuckDB connections: configuration, error translation, interruption and conversion of results to Arrow."""

import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from ptreedb.common.identifiers import quote_identifier
from ptreedb.errors import Error, QueryError
from ptreedb.runtime.threads import read_ahead, run_in_thread

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation

BATCH_ROW_COUNT = 1 << 16
MAX_MESSAGE_LENGTH = 400

# Arrow has no such types. By default DuckDB overflows a UHUGEINT, drops a time's zone, and exports
# the others in its internal binary format. These casts keep every digit, or fail.
ARROW_EXPORT_CASTS = {
    "hugeint": "DECIMAL(38, 0)",
    "uhugeint": "DECIMAL(38, 0)",
    "bignum": "VARCHAR",
    "bit": "VARCHAR",
    "time with time zone": "VARCHAR",
    "variant": "JSON",
}
MAX_INTERVAL_HOURS = 2**63 // (3600 * 10**9)  # Arrow has the time part of an interval in int64 nanoseconds.
NESTED_TYPE_IDS = "list", "array", "map", "struct", "tuple"


def connect(threads: int) -> Connection:
    """Open an in-memory DuckDB connection, with extension downloads and Python replacement scans disabled."""
    spill_directory = Path(tempfile.gettempdir()) / f"ptreedb-{uuid.uuid4().hex}"  # Created on demand.
    return duckdb.connect(
        ":memory:",
        config={
            "threads": threads,
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": str(spill_directory),
        },
    )


@contextmanager
def translate_errors(kind: type[Error] = QueryError, prefix: str = "") -> Iterator[None]:
    """Raise DuckDB's errors as one-line errors of `kind`, and its interruption as KeyboardInterrupt."""
    try:
        yield
    except duckdb.Error as error:
        raise kind(prefix + format_error_message(str(error))) from None
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # How DuckDB reports Ctrl-C.
            raise KeyboardInterrupt from None
        raise


def format_error_message(message: str) -> str:
    """Reduce a DuckDB message to one line, without the error class, statement excerpt or overload list."""
    message = re.split(r"\n\nLINE \d+:|\n\tCandidate functions:", message)[0]
    lines = re.sub(r"^([A-Z][\w ]* Error: )+", "", message).strip().splitlines()
    sentences = [line if line.endswith((*".!?:,",)) else f"{line}." for line in map(str.strip, lines) if line]
    text = " ".join(sentences)
    return text if len(text) <= MAX_MESSAGE_LENGTH else f"{text[:MAX_MESSAGE_LENGTH]}..."


def run_interruptibly[Item](connection: Connection | None, function: Callable[[], Item]) -> Item:
    """Run the blocking DuckDB call `function` on another thread, because DuckDB can miss Ctrl-C."""
    return run_in_thread(function, connection.interrupt if connection else None)


def fetch_table(connection: Connection, relation: Relation) -> pa.Table:
    """Fetch all rows of `relation` losslessly. Call it inside `translate_errors`."""
    return run_interruptibly(connection, lambda: export_table(relation))


def export_table(relation: Relation) -> pa.Table:
    """Like `fetch_table`, on the calling thread, for a query that is too short to interrupt."""
    return _cast_for_arrow(relation).to_arrow_table().rename_columns(relation.columns)


def stream_relation(
    connection: Connection | None,
    relation: Relation,
    kind: type[Error] = QueryError,
    prefix: str = "",
    rows: int = BATCH_ROW_COUNT,
) -> pa.RecordBatchReader:
    """Stream `relation` losslessly in batches of `rows`. Errors are raised as `kind`, with `prefix`."""
    with translate_errors(kind, prefix):
        reader = run_interruptibly(connection, lambda: _cast_for_arrow(relation).to_arrow_reader(rows))
    schema = pa.schema(
        [field.with_name(name) for field, name in zip(reader.schema, relation.columns, strict=True)]
    )

    def iterate_batches() -> Iterator[pa.RecordBatch]:
        try:
            for batch in read_ahead(reader, connection.interrupt if connection else None):
                yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)
        except OSError as error:  # Arrow's stream interface carries only the text of DuckDB's error.
            raise kind(prefix + format_error_message(str(error))) from None

    return pa.RecordBatchReader.from_batches(schema, iterate_batches())


def _format_export_type(type_: Any) -> str:
    """Return the SQL for `type_` with ARROW_EXPORT_CASTS applied at any depth."""
    if type_.id not in NESTED_TYPE_IDS:
        return ARROW_EXPORT_CASTS.get(type_.id) or str(type_)
    if type_.id in ("list", "array"):
        children = dict(type_.children)
        return f"{_format_export_type(children['child'])}[{children.get('size', '')}]"
    members = [
        (f"{quote_identifier(name)} " if type_.id == "struct" else "") + _format_export_type(child)
        for name, child in type_.children
    ]
    return f"{type_.id}({', '.join(members)})"


def _contains_type(type_: Any, type_ids: Collection[str]) -> bool:
    if type_.id in NESTED_TYPE_IDS:
        return any(
            _contains_type(child, type_ids) for _, child in type_.children if not isinstance(child, int)
        )
    return type_.id in type_ids


def _format_interval_carry(value: str, type_: Any, depth: int = 0) -> str:
    """Return SQL for `value` with the hours of each interval carried to days, where they would overflow in Arrow."""
    if not _contains_type(type_, {"interval"}):
        return value
    if type_.id == "interval":
        days = f"(hour({value}) // 24)"
        carried = f"{value} - to_hours(24 * {days}) + to_days({days}::INTEGER)"
        return f"if(abs(hour({value})) < {MAX_INTERVAL_HOURS}, {value}, {carried})"
    children, item = [child for _, child in type_.children], f"item{depth}"

    def format_list_carry(items: str, item_type: Any) -> str:
        return f"list_transform({items}, lambda {item}: {_format_interval_carry(item, item_type, depth + 1)})"

    if type_.id in ("list", "array"):
        result = format_list_carry(value, children[0])
    elif type_.id == "map":
        keys = format_list_carry(f"map_keys({value})", children[0])
        result = f"map({keys}, {format_list_carry(f'map_values({value})', children[1])})"
    else:
        fields = (
            _format_interval_carry(f"struct_extract_at({value}, {number})", child, depth)
            for number, child in enumerate(children, 1)
        )
        result = f"row({', '.join(fields)})"
    return f"if({value} IS NULL, NULL, CAST({result} AS {type_}))"


def _cast_for_arrow(relation: Relation) -> Relation:
    types = relation.types
    if not any(_contains_type(type_, {"interval", *ARROW_EXPORT_CASTS}) for type_ in types):
        return relation
    # A lambda cannot refer to a column by position.
    named = relation.project(", ".join(f"#{index + 1} AS column{index}" for index in range(len(types))))
    values = [_format_interval_carry(f"column{index}", type_) for index, type_ in enumerate(types)]
    casts = [
        f"{value}::{_format_export_type(type_)}" if _contains_type(type_, ARROW_EXPORT_CASTS) else value
        for value, type_ in zip(values, types, strict=True)
    ]
    return named.project(", ".join(casts))
