"""Assignment casts: convert the values of INSERT, UPDATE and DEFAULT for their target columns.

A declared type never changes, so values are cast to it as in DuckDB, except that a fraction for an integer
column and a time of day for a DATE are errors. For an inferred type, only a value of another category is cast,
such as text to a date, and never with rounding. Storage then widens the column if a value needs it.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from ptreedb.common.identifiers import quote_identifier, quote_string
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.logical_types import cast_logical_types
from ptreedb.storage import TableEntry

FLOAT_TYPES = {"float", "double"}
INTEGER_TYPES = {
    sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")
}
NUMERIC_TYPES = {"decimal"} | FLOAT_TYPES | INTEGER_TYPES
NAIVE_DATETIME_TYPES = {"date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"}
TIME_TYPES = {"time", "time_ns"}
NESTED_TYPES = {"list", "array", "struct", "map"}
INTEGER_VALUES = re.compile(r"(\w+INT|U?INTEGER)(\[\d*\])*")  # An integer type, or lists of one.
EXACT_ELEMENT_TYPE = re.compile(r"(INT|INTEGER|DATE)\b")

# For each target type, a more precise type that reveals whether a cast from text rounds.
HIGHER_PRECISION_TYPES = {
    **dict.fromkeys(NUMERIC_TYPES - FLOAT_TYPES | {"boolean"}, "DOUBLE"),
    **dict.fromkeys(("date", "timestamp_s", "timestamp_ms"), "TIMESTAMP"),
    "timestamp": "TIMESTAMP_NS",
}

_sql_types: dict[str, DuckDBPyType] = {}


def get_sql_types(cursor: duckdb_connection.Connection, schema: pa.Schema) -> list[DuckDBPyType]:
    """Return the SQL type of each field of `schema`."""
    return cast_logical_types(cursor, cursor.from_arrow(pa.Table.from_batches([], schema)), schema).types


def get_column_types(cursor: duckdb_connection.Connection, table: TableEntry) -> list[DuckDBPyType]:
    """Return the SQL type of each column of `table`. Resolving a type is slow, so it is cached by its name."""
    names = [column.type_name for column in table.columns]
    if not all(name in _sql_types for name in names):
        _sql_types.update(zip(names, get_sql_types(cursor, table.schema), strict=True))
    return [_sql_types[name] for name in names]


def build_plain_cast(value: str, source: DuckDBPyType, target: DuckDBPyType, is_declared: bool) -> str | None:
    """Return SQL that equals `build_cast` except in its error message; None if the cast needs a rounding check."""
    if _needs_no_cast(source, target, is_declared):
        return value
    has_check = _build_rounding_check(value, value, source, target, is_declared)
    return None if has_check else f"CAST({value} AS {target})"


def convert_rows(
    cursor: duckdb_connection.Connection,
    rows: duckdb_connection.Relation,
    targets: Sequence[str],
    table: TableEntry,
    fills_defaults: bool = False,
) -> duckdb_connection.Relation:
    """Convert the first columns of `rows` for the columns `targets` of `table`. Further columns pass through.

    Several source columns may have the same target if at most one is non-NULL in each row. With `fills_defaults`,
    the result has every column of `table`.
    """
    types = dict(zip(table.schema.names, get_column_types(cursor, table), strict=True))
    converted, sources = [f"#{number}" for number in range(1, len(rows.types) + 1)], defaultdict(list)
    for index, (name, source_type) in enumerate(zip(targets, rows.types, strict=False)):
        value = converted[index]
        sources[name].append(value)
        converted[index] = build_cast(
            value, source_type, name, types[name], table.get_column(name).is_declared
        )
    columns = []
    for name in types if fills_defaults else list(sources):
        values = sources.get(name) or [f"CAST(({table.get_column(name).default or 'NULL'}) AS {types[name]})"]
        columns.append(f"{_build_merge(values, name)} AS {quote_identifier(name)}")
    return rows.project(", ".join(converted)).project(", ".join(columns + converted[len(targets) :]))


def build_cast(value: str, source: DuckDBPyType, column: str, target: DuckDBPyType, is_declared: bool) -> str:
    """Return SQL that converts the expression `value` for `column`, or raises an error that names both."""
    if _needs_no_cast(source, target, is_declared):
        return value
    cast = f"TRY(CAST({value} AS {target}))"  # TRY_CAST would turn an invalid list element into NULL.
    is_valid = f"{cast} IS NOT NULL"
    if check := _build_rounding_check(value, cast, source, target, is_declared):
        is_valid += f" AND {check}"
    prefix = quote_string(f"Column {column!r} is {target}, which cannot hold '")
    raise_error = f"error({prefix} || left({value}::VARCHAR, 60) || '''. Correct the value, or cast it.')"
    return f"CASE WHEN {value} IS NULL OR ({is_valid}) THEN {cast} ELSE {raise_error} END"


def _needs_no_cast(source: DuckDBPyType, target: DuckDBPyType, is_declared: bool) -> bool:
    return str(source) == str(target) or (not is_declared and _can_widen(source.id, target.id))


def _build_rounding_check(
    value: str, cast: str, source: DuckDBPyType, target: DuckDBPyType, is_declared: bool
) -> str | None:
    """Return SQL that is false if `cast` rounds `value` in a way that is an error; None if it never does."""
    if INTEGER_VALUES.fullmatch(str(source)) and INTEGER_VALUES.fullmatch(str(target)):
        return None
    if target.id in INTEGER_TYPES and source.id in FLOAT_TYPES | {"decimal"}:
        return f"{value} = trunc({value})"
    if target.id == "date" and source.id.startswith("timestamp"):
        return f"{value} = {cast}"
    if source.id in NESTED_TYPES and target.id in NESTED_TYPES and EXACT_ELEMENT_TYPE.search(str(target)):
        return f"TRY(CAST({cast} AS {source})) IS NOT DISTINCT FROM {value}"
    if target.id in HIGHER_PRECISION_TYPES and (not is_declared or target.id in INTEGER_TYPES | {"date"}):
        precise = HIGHER_PRECISION_TYPES[target.id]
        return f"coalesce(TRY_CAST({cast} AS {precise}) = TRY_CAST({value} AS {precise}), true)"
    return None


def _can_widen(source_id: str, target_id: str) -> bool:
    """Whether storage takes values of type `source_id` as they are, for an inferred type `target_id`."""
    if source_id == "decimal" and target_id in FLOAT_TYPES:  # 0.1 is a DECIMAL in SQL.
        return False
    categories = NUMERIC_TYPES, NAIVE_DATETIME_TYPES, TIME_TYPES
    return "null" in target_id or any({source_id, target_id} <= category for category in categories)


def _build_merge(expressions: Sequence[str], column: str) -> str:
    """Return SQL for the non-NULL one of `expressions`, which fails if their common type alters it."""
    if len(expressions) == 1:
        return expressions[0]
    value = f"coalesce({', '.join(expressions)})"
    is_lossy = " OR ".join(
        f"({expression} IS NOT NULL AND TRY(cast_to_type({value}, {expression})) IS DISTINCT FROM {expression})"
        for expression in expressions
    )
    message = (
        f"No type holds all the values for column {column!r} exactly. Insert them separately, or cast them."
    )
    return f"CASE WHEN {is_lossy} THEN error({quote_string(message)}) ELSE {value} END"
