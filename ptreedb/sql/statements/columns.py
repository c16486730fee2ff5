"""Column definitions in CREATE TABLE and ALTER TABLE: a name, a type and an optional default."""

from contextlib import closing

import pyarrow as pa
from sqlglot import exp

from ptreedb.errors import QueryError
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.logical_types import annotate_schema
from ptreedb.sql.parser.ast import has_only_args
from ptreedb.sql.parser.statement import Statement
from ptreedb.sql.statements.casts import build_cast, get_sql_types


def read_column_definitions(
    statement: Statement, context: StatementContext
) -> tuple[pa.Schema, dict[str, str]]:
    """Return the schema that a CREATE TABLE declares, and the SQL of each default. DuckDB resolves the types."""
    if not all(map(_is_supported_definition, statement.tree.this.expressions)):
        raise QueryError(
            "A column definition has a name, a type and an optional DEFAULT. Remove keys, constraints and options."
        )
    text = statement.text
    bracket = text.find_keyword({"("})
    with closing(context.duckdb.create_cursor()) as cursor:
        cursor.execute(f"CREATE TEMP TABLE declared {text.get_source_from(bracket)}")
        relation = cursor.table("declared")
        schema = annotate_schema(
            duckdb_connection.fetch_table(cursor, relation).schema, relation, is_declared=True
        )
    defaults = {
        name: text.get_source(range(index + 1, span.stop))
        for name, span in zip(schema.names, text.split_span(text.get_bracket_span(bracket)), strict=True)
        for index in text.iterate_top_level(span)
        if text.get_word(index) == "default"
    }
    return schema, defaults


def evaluate_default(default: str, field: pa.Field, context: StatementContext) -> pa.Array:
    """Return the value of the SQL expression `default` as a one-element array of the type of `field`."""
    with closing(context.duckdb.create_cursor()) as cursor:
        [sql_type] = get_sql_types(cursor, pa.schema([field]))
        cursor.execute(f"CREATE TEMP TABLE checked (x {sql_type} DEFAULT {default})")  # Rejects subqueries.
        row = cursor.sql(f"SELECT {default}")
        row = row.project(build_cast("#1", row.types[0], field.name, sql_type, is_declared=True))
        return duckdb_connection.fetch_table(cursor, row).column(0).combine_chunks()


def _is_supported_definition(column: exp.Expr) -> bool:
    return (
        isinstance(column, exp.ColumnDef)
        and has_only_args(column, "this", "kind", "constraints")
        and all(
            isinstance(constraint.args.get("kind"), exp.DefaultColumnConstraint)
            for constraint in column.constraints
        )
    )
