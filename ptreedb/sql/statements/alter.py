"""ALTER TABLE and ALTER VIEW. Only a type change or a volatile default rewrites rows.

The action is read from tokens, because sqlglot misparses the forms without the keyword COLUMN.
"""

from dataclasses import replace

import pyarrow as pa

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.errors import QueryError
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.executor import QueryExecution
from ptreedb.sql.logical_types import annotate_schema
from ptreedb.sql.parser.statement import Statement, parse_statement
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.result import StatementResult, build_empty_result
from ptreedb.sql.statements.columns import evaluate_default, read_column_definitions
from ptreedb.sql.statements.ddl import describe_dependent_views
from ptreedb.sql.statements.target import TargetQuery
from ptreedb.sql.statements.update import execute_update
from ptreedb.storage import TableEntry

CONSTRAINT_KEYWORDS = {"constraint", "primary", "unique", "check", "foreign"}
UNSUPPORTED_ACTION_MESSAGE = (
    "ALTER TABLE supports ADD, DROP and RENAME of a column, ALTER column TYPE, SET DEFAULT, DROP DEFAULT and "
    "RENAME TO. Tables have no constraints, so check such a condition with a query."
)


def execute_alter(statement: Statement, context: StatementContext) -> StatementResult:
    name, text, start = statement.table_name, statement.text, statement.body.start
    key, catalog = fold_identifier(name), context.catalog
    if statement.tree.args.get("exists") and key not in catalog.tables and key not in catalog.views:
        return build_empty_result()
    if text.matches_keywords(start, "rename to"):
        _rename_object(name, text.tokens[start + 2].name or "", context)
        return build_empty_result(describe_dependent_views([name], context))
    if key in catalog.views:
        raise QueryError(f"{name!r} is a view. Change its columns with CREATE OR REPLACE VIEW.")
    table, action = catalog.get_table_entry(name), text.get_word(start)
    start += 2 if text.get_word(start + 1) == "column" else 1
    condition = next(
        (words for words in ("if not exists", "if exists") if text.matches_keywords(start, words)), ""
    )
    start += len(condition.split())
    if action in ("set", "reset") or text.get_word(start) in CONSTRAINT_KEYWORDS:
        raise QueryError(UNSUPPORTED_ACTION_MESSAGE)
    if text.get_word(start + 1) == ".":
        raise QueryError(
            "A struct field cannot be altered alone. Use ALTER column TYPE ... USING for the whole struct."
        )
    column_name = text.tokens[start].name or ""
    has_column = fold_identifier(column_name) in map(fold_identifier, table.schema.names)
    if condition == ("if not exists" if has_column else "if exists"):
        return build_empty_result()
    match action:
        case "add":
            _add_column(table, text.get_source_from(start), context)
            return build_empty_result()
        case "alter":
            _alter_column(table, column_name, TokenizedSql(text.get_source_from(start + 1)), context)
            return build_empty_result()
        case "drop":
            context.store.drop_column(table.name, column_name)
        case "rename":
            context.store.rename_column(table.name, column_name, text.tokens[start + 2].name or "")
    return build_empty_result(describe_dependent_views([table.name, column_name], context))


def _rename_object(name: str, new_name: str, context: StatementContext) -> None:
    store, catalog = context.store, context.catalog
    if view := catalog.views.get(fold_identifier(name)):
        store.drop_view(name)
        store.create_view(new_name, view.sql, temporary=catalog.is_temporary(name))
    else:
        store.rename_table(name, new_name)


def _add_column(table: TableEntry, definition: str, context: StatementContext) -> None:
    statement = parse_statement(TokenizedSql(f"CREATE TABLE t ({definition})"))
    [field], defaults = read_column_definitions(statement, context)
    default = defaults.get(field.name)
    value = None if default is None else evaluate_default(default, field, context)
    context.store.add_column(table.name, field, value, default)
    if default is not None and _is_volatile(TokenizedSql(default), context):
        update = f"UPDATE {quote_identifier(table.name)} SET {quote_identifier(field.name)} = DEFAULT"
        execute_update(parse_statement(TokenizedSql(update)), replace(context))


def _is_volatile(expression: TokenizedSql, context: StatementContext) -> bool:
    return "(" in expression.words and not expression.names.isdisjoint(context.duckdb.volatile_names)


def _alter_column(table: TableEntry, name: str, action: TokenizedSql, context: StatementContext) -> None:
    """Execute `action`, the part of ALTER COLUMN after the column `name`."""
    name = table.get_column(name).name
    if action.matches_keywords(0, "set default"):
        evaluate_default(default := action.get_source_from(2), table.schema.field(name), context)
        context.store.set_column_default(table.name, name, default)
    elif action.matches_keywords(0, "drop default"):
        context.store.set_column_default(table.name, name, None)
    elif (type_index := action.find_keyword({"type"})) < len(action) and "collate" not in action.words:
        using_index = action.find_keyword({"using"})
        value = action.get_source_from(using_index + 1) or quote_identifier(name)
        type_name = action.get_source(range(type_index + 1, using_index))
        _change_type(table, name, f"CAST(({value}) AS {type_name})" if type_name else f"({value})", context)
    else:
        raise QueryError(UNSUPPORTED_ACTION_MESSAGE)


def _change_type(table: TableEntry, name: str, value: str, context: StatementContext) -> None:
    """Replace the values and the type of column `name` by those of the SQL expression `value`."""
    query = TargetQuery(context.get_snapshot(table.name), table.name, [f'{value} AS "#value"'], "", context)
    plan = query.build_plan()
    with QueryExecution(query.context) as execution, execution.open_cursor(plan) as cursor:
        rows = query.context.bind(cursor, plan.text).project(
            f'#1 AS {quote_identifier(name)}, #2 AS "#rowid"'
        )
        batches = duckdb_connection.stream_relation(cursor, rows)
        schema = annotate_schema(batches.schema, rows, is_declared=True)
        context.store.change_column_type(table.name, pa.RecordBatchReader.from_batches(schema, batches))
