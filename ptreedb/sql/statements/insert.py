"""INSERT INTO: match the columns of a query to those of a table, and append its rows."""

from contextlib import closing, suppress
from dataclasses import replace

import duckdb
import pyarrow as pa
from sqlglot import exp

from ptreedb.common.identifiers import find_unparsed_columns, fold_identifier
from ptreedb.common.messages import format_list
from ptreedb.errors import QueryError
from ptreedb.ingest import describe_append_target
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.executor import QueryExecution
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.statement import Statement
from ptreedb.sql.parser.table_references import QUERY_KEYWORDS
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import Plan
from ptreedb.sql.planner.planner import plan_query
from ptreedb.sql.result import StatementResult, build_count_result
from ptreedb.sql.statements import values
from ptreedb.sql.statements.casts import build_plain_cast, convert_rows, get_column_types
from ptreedb.sql.statements.file_sources import (
    add_unparsed_columns,
    keep_unparsed_cells,
    restore_load_settings,
)
from ptreedb.storage import TableEntry

SUBQUERY_KEYWORDS = QUERY_KEYWORDS - {"values"}


def insert_single_row(statement: Statement, context: StatementContext) -> StatementResult | None:
    """Execute an INSERT of one row of VALUES that reads no table. Return None for any other INSERT.

    Most constants are converted without DuckDB. In a transaction, storage buffers the row.
    """
    text, body = statement.text, statement.body
    is_single_row = (
        text.get_word(body.start) == "values" and text.closing_brackets.get(body.start + 1) == len(text) - 1
    )
    if not is_single_row or statement.column_matching == "name" or _has_unsupported_clause(statement):
        return None
    if not text.words.isdisjoint(SUBQUERY_KEYWORDS):
        return None
    table = context.store.get_table_entry(statement.table_name)
    spans = text.split_span(text.get_bracket_span(body.start + 1))
    spans_by_column = dict(
        zip(_resolve_target_columns(statement.column_names, len(spans), table), spans, strict=True)
    )
    arrays, expressions = {}, {}
    for column, field in zip(table.columns, table.schema, strict=True):
        source, span = text, spans_by_column.get(column.name)
        if span is None or text.get_word(span.start) == "default":
            source = TokenizedSql(column.default or "NULL")
            span = range(len(source))
        constant = values.read_constant(source, span, context)
        array = values.convert_constant(*constant, field, column.is_declared) if constant else None
        if array is None:
            expressions[column.name] = source.get_source(span)
        else:
            arrays[column.name] = array
    if expressions:
        arrays |= _evaluate_expressions(expressions, table, context)
    batch = pa.RecordBatch.from_arrays([arrays[name] for name in table.schema.names], table.schema.names)
    result = context.store.append_buffered(table.name, batch)
    return build_count_result(result.row_count, result.notes)


def _evaluate_expressions(
    expressions: dict[str, str], table: TableEntry, context: StatementContext
) -> dict[str, pa.Array]:
    """Return the value of each column's SQL expression as a one-element array, after its assignment cast."""
    with closing(context.duckdb.create_cursor()) as cursor:
        row = context.bind(cursor, TokenizedSql(f"VALUES ({', '.join(expressions.values())})"))
        types, casts = get_column_types(cursor, table), []
        for (name, expression), source in zip(expressions.items(), row.types, strict=True):
            index = table.get_column_index(name)
            casts.append(
                build_plain_cast(f"({expression})", source, types[index], table.columns[index].is_declared)
            )
        result = None
        if None not in casts:  # Planning the checked casts would take several times as long.
            with suppress(duckdb.Error):
                query = TokenizedSql(f"SELECT {', '.join(filter(None, casts))}")
                result = duckdb_connection.export_table(context.bind(cursor, query))
        if result is None:
            result = duckdb_connection.export_table(convert_rows(cursor, row, list(expressions), table))
    return {name: column.combine_chunks() for name, column in zip(expressions, result.columns, strict=True)}


def execute_insert(statement: Statement, context: StatementContext) -> StatementResult:
    if _has_unsupported_clause(statement):
        raise QueryError(
            "INSERT does not support OR, ON CONFLICT or RETURNING. For an upsert, run UPDATE ... FROM and then "
            "INSERT ... WHERE NOT EXISTS in one transaction."
        )
    table = context.catalog.get_table_entry(statement.table_name)
    text, body, column_names = statement.text, statement.body, statement.column_names
    if not body:  # DEFAULT VALUES
        text, column_names = TokenizedSql("VALUES (DEFAULT)"), table.schema.names[:1]
        body = range(len(text))
    defaults = [table.get_column(name).default for name in column_names or table.schema.names]
    values_list = values.read_values_list(text, body, defaults, context)
    query = values_list.expression_query if values_list else TokenizedSql(text.get_source(body))
    if statement.with_clause and values_list is None:
        query = TokenizedSql(f"{statement.with_clause} FROM ({query.sql})")
    elif statement.with_clause:
        raise QueryError("INSERT ... VALUES does not take a WITH clause. Use INSERT ... SELECT.")
    plan = _set_target_schema(plan_query(query, context), table, context)
    with QueryExecution(context) as execution, execution.open_cursor(plan) as cursor:
        if values_list:
            rows, indexes = values_list.bind_rows(plan.text, cursor)
            source_names = [f"col{index}" for index in range(values_list.column_count)]
        else:
            rows = context.bind(cursor, plan.text)
            source_names, indexes = rows.columns, list(range(len(rows.columns)))
        if execution.source_schemas and (
            unparsed_names := add_unparsed_columns(source_names, table, context.store)
        ):
            table = context.store.get_table_entry(table.name)
            if column_names and len(column_names) + len(unparsed_names) == len(source_names):
                column_names = [*column_names, *unparsed_names]
        if column_names is None and statement.column_matching == "name":
            column_names = source_names
        elif not (column_names or statement.column_matching) and _is_reordered(plan, source_names, table):
            column_names = source_names
            execution.notes.append(
                "Matched columns by name because their order differs. BY POSITION disables this."
            )
        targets = _resolve_target_columns(column_names, len(source_names), table)
        if not values_list:
            rows = keep_unparsed_cells(cursor, plan.text, rows, targets, execution)
            if unparsed_names := add_unparsed_columns(rows.columns[len(targets) :], table, context.store):
                table = context.store.get_table_entry(table.name)
                targets = [*targets, *(table.get_column(name).name for name in unparsed_names)]
                source_names, indexes = rows.columns, list(range(len(targets)))
        rows = convert_rows(cursor, rows, [targets[index] for index in indexes], table, fills_defaults=True)
        batches = duckdb_connection.stream_relation(cursor, rows)
        if execution.source_schemas:
            names = [
                name
                for name, source in zip(targets, source_names, strict=True)
                if name.lower() == source.lower()
            ]
            batches = restore_load_settings(batches, plan, execution.source_schemas, names)
        result = context.store.append_rows(table.name, batches)
    return build_count_result(result.row_count, [*execution.notes, *result.notes])


def _has_unsupported_clause(statement: Statement) -> bool:
    return any(map(statement.tree.args.get, ("alternative", "ignore", "conflict", "returning")))


def _set_target_schema(plan: Plan, table: TableEntry, context: StatementContext) -> Plan:
    """Read a file column as text if the target column is text, as an append does: 1.50 stays 1.50."""
    if not plan.get_source_scans():
        return plan
    schema = describe_append_target(table.schema, context.get_snapshot(table.name).row_count)
    return plan.replace_inputs(
        {name: replace(source, target_schema=schema) for name, source in plan.get_source_scans().items()}
    )


def _is_reordered(plan: Plan, source_names: list[str], table: TableEntry) -> bool:
    """Whether a file or a stored table supplies a column of `table` at another index."""
    indexes = {fold_identifier(name): index for index, name in enumerate(table.schema.names)}
    is_moved = any(
        indexes.get(fold_identifier(name), index) != index for index, name in enumerate(source_names)
    )
    return is_moved and _keeps_source_order(ast.parse_query(plan.text))


def _keeps_source_order(node: exp.Expr | None) -> bool:
    """Whether the column order is that of a file or a table. A select list or an alias list sets its own."""
    if node is None or node.args.get("with_") or node.alias_column_names:
        return False
    if isinstance(node, exp.Subquery | exp.SetOperation):
        return _keeps_source_order(node.this)
    if isinstance(node, exp.Select):
        source = node.args.get("from_")
        return bool(source) and node.selects[0].is_star and _keeps_source_order(node.args["from_"].this)
    return isinstance(node, exp.Table)


def _resolve_target_columns(column_names: list[str] | None, value_count: int, table: TableEntry) -> list[str]:
    """Return the target column for each of the `value_count` source columns."""
    names = (
        table.schema.names if column_names is None else [table.get_column(name).name for name in column_names]
    )
    if column_names is None and len(names) > value_count:  # Positional values may omit the unparsed columns.
        unparsed_names = find_unparsed_columns(table.schema).values()
        names = [name for name in names if name not in unparsed_names]
    if len(set(names)) < len(names):
        raise QueryError(f"Duplicate column in {format_list(names)}. List each column once.")
    if len(names) != value_count:
        raise QueryError(
            f"The rows have {value_count} values for the {len(names)} columns {format_list(names)}. "
            f"List the target columns, or write INSERT INTO {table.name} BY NAME."
        )
    return names
