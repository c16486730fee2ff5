"""UUID, ENUM and HUGEINT columns are stored as text or decimals, and cast back when DuckDB reads them."""

from typing import Any

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from ptreedb.common.identifiers import quote_identifier
from ptreedb.planes.types import LOGICAL_TYPE_KEY, create_field, get_logical_type, get_physical_type
from ptreedb.runtime import duckdb_connection
from ptreedb.storage import INTEGER_DECIMAL_METADATA


def annotate_schema(
    schema: pa.Schema, relation: duckdb_connection.Relation, is_declared: bool = False
) -> pa.Schema:
    """Mark the fields whose type in `relation` Arrow lacks. A computed HUGEINT starts as a BIGINT column."""

    def annotate_field(field: pa.Field, sql_type: DuckDBPyType) -> pa.Field:
        if "hugeint" in sql_type.id:
            return (
                create_field(field.name, "hugeint")
                if is_declared
                else field.with_metadata(INTEGER_DECIMAL_METADATA)
            )
        type_name = str(sql_type) if sql_type.id == "enum" else sql_type.id
        return field.with_metadata({LOGICAL_TYPE_KEY: type_name}) if get_physical_type(type_name) else field

    return pa.schema(map(annotate_field, schema, relation.types, strict=True))


def cast_logical_types(cursor: duckdb_connection.Connection, rows: Any, schema: pa.Schema) -> Any:
    """Return `rows`, which is Arrow data or a relation, with each marked column of `schema` cast."""
    casts = [
        f"{quote_identifier(field.name)}::{type_name} AS {quote_identifier(field.name)}"
        for field in schema
        if (type_name := get_logical_type(field))
    ]
    if not casts:
        return rows
    relation = rows if isinstance(rows, duckdb_connection.Relation) else cursor.from_arrow(rows)
    return relation.project(f"* REPLACE ({', '.join(casts)})")


def copy_logical_types(source: pa.Schema, table: pa.Table) -> pa.Table:
    """Mark the columns of a table function's result that come from marked columns of `source`."""
    for field in filter(get_logical_type, source):
        index = table.schema.get_field_index(field.name)
        if index >= 0 and table.field(index).type == field.type and table.column_names[0] == "rowid":
            table = table.set_column(index, field, table.column(index))
    return table
