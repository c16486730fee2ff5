"""CREATE, DROP and VACUUM."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.common.messages import format_count
from ptreedb.common.passwords import redact_passwords
from ptreedb.errors import QueryError
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.executor import QueryExecution, bind_plan
from ptreedb.sql.parser.script import get_parameter_names
from ptreedb.sql.parser.statement import Statement
from ptreedb.sql.parser.table_references import Scope, read_reference
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import Plan
from ptreedb.sql.planner.planner import plan_query
from ptreedb.sql.planner.views import expand_views
from ptreedb.sql.result import StatementResult, build_empty_result
from ptreedb.sql.statements.columns import evaluate_default, read_column_definitions
from ptreedb.sql.statements.file_sources import keep_unparsed_cells, restore_load_settings

SUPPORTED_PROPERTIES = exp.WithDataProperty | exp.TemporaryProperty


def execute_create(statement: Statement, context: StatementContext) -> StatementResult:
    name, tree, catalog = statement.table_name, statement.tree, context.catalog
    properties = tree.args.get("properties")
    if properties and not all(isinstance(option, SUPPORTED_PROPERTIES) for option in properties.expressions):
        raise QueryError(f"CREATE {tree.args['kind']} takes no options. Remove them.")
    key = fold_identifier(name)
    existing_kind = "Table" if key in catalog.tables else "View" if key in catalog.views else None
    # A temporary object may shadow a stored one.
    if (
        existing_kind
        and catalog.is_temporary(name) == statement.is_temporary
        and not tree.args.get("replace")
    ):
        if tree.args.get("exists"):
            return build_empty_result([f"{existing_kind} {name!r} already exists and was not changed."])
        raise QueryError(
            f"{existing_kind} {name!r} already exists. Use CREATE OR REPLACE, or choose another name."
        )
    return (
        _create_view(statement, context) if tree.args["kind"] == "VIEW" else _create_table(statement, context)
    )


def _create_table(statement: Statement, context: StatementContext) -> StatementResult:
    name = statement.table_name
    create_table = partial(
        context.store.create_table,
        name,
        replace=bool(statement.tree.args.get("replace")),
        temporary=statement.is_temporary,
    )
    if not statement.body:
        schema, defaults = read_column_definitions(statement, context)
        for column_name, default in defaults.items():
            evaluate_default(default, schema.field(column_name), context)
        create_table(pa.Table.from_batches([], schema).to_reader(), declared=schema.names, defaults=defaults)
        return build_empty_result()
    with QueryExecution(context) as execution:
        plan = plan_query(_build_source_query(statement), context)

        def bind(cursor: duckdb_connection.Connection, text: TokenizedSql) -> duckdb_connection.Relation:
            rows = context.bind(cursor, text)
            return keep_unparsed_cells(cursor, text, rows, rows.columns, execution)

        batches = execution.stream_batches(plan, bind)
        snapshot = create_table(
            restore_load_settings(batches, plan, execution.source_schemas, batches.schema.names)
        )
    size = f"{format_count(snapshot.row_count, 'row')} of {format_count(len(snapshot.schema), 'column')}"
    return build_empty_result([f"Stored {size} as {name!r}.", *execution.notes])


def _create_view(statement: Statement, context: StatementContext) -> StatementResult:
    name, query = statement.table_name, _build_source_query(statement)
    if get_parameter_names(query):
        raise QueryError(f"View {name!r} cannot have parameters. Write their values in its query.")
    if redact_passwords(query.sql) != query.sql:
        raise QueryError(
            f"View {name!r} would store a password. Remove it from the query, or copy the rows with CREATE TABLE AS."
        )
    plan = plan_query(expand_views(query, context, (fold_identifier(name),)), context)
    bind_plan(plan, context)
    for call in plan.get_function_scans().values():
        if not call.table_options and not any(isinstance(value, Plan) for value in call.options.values()):
            call.function.validate_options(call.options)
    context.store.create_view(
        name, query.sql, replace=bool(statement.tree.args.get("replace")), temporary=statement.is_temporary
    )
    return build_empty_result()


def _build_source_query(statement: Statement) -> TokenizedSql:
    """Return the query of CREATE TABLE AS or CREATE VIEW, with the column list and WITH NO DATA applied."""
    query, names = statement.text.get_source(statement.body), statement.column_names
    with_data = statement.tree.find(exp.WithDataProperty)
    limit = " LIMIT 0" if with_data and with_data.args.get("no") else ""
    aliases = f"({', '.join(map(quote_identifier, names))})" if names else ""
    return TokenizedSql(f"FROM ({query}) AS t {aliases}{limit}" if aliases or limit else query)


def execute_drop(statement: Statement, context: StatementContext) -> StatementResult:
    name, kind, catalog = statement.table_name, statement.tree.args["kind"], context.catalog
    if len(statement.tree.args["tables"]) > 1:
        raise QueryError(f"DROP {kind} takes one name. Write a statement for each.")
    key = fold_identifier(name)
    if statement.tree.args.get("exists") and key not in catalog.tables and key not in catalog.views:
        return build_empty_result()
    if key in (catalog.tables if kind == "VIEW" else catalog.views):
        other_kind = "table" if kind == "VIEW" else "view"
        raise QueryError(f"{name!r} is a {other_kind}. Use DROP {other_kind.upper()}.")
    if kind == "VIEW":
        context.store.drop_view(name)
    else:
        context.store.drop_table(name)
    return build_empty_result(describe_dependent_views([name], context))


def describe_dependent_views(names: Sequence[str], context: StatementContext) -> list[str]:
    """Return a note for each view whose query mentions all of `names`, which were dropped or renamed."""
    keys = set(map(fold_identifier, names))
    if len(names) == 1 and keys <= context.store.get_catalog().tables.keys():
        return []  # The name was that of a temporary table, which shadowed a stored one.
    return [
        f"View {view.name!r} refers to {names[-1]!r}. Update it with CREATE OR REPLACE VIEW, or drop it."
        for key, view in context.catalog.views.items()
        if key not in keys and keys <= TokenizedSql(view.sql).names
    ]


def execute_vacuum(text: TokenizedSql, context: StatementContext) -> StatementResult:
    """sqlglot has no syntax tree for VACUUM, so this reads tokens."""
    index = 1
    while text.get_word(index) in ("full", "analyze", "analyse"):  # A vacuum is always full.
        index += 1
    if text.find_keyword({"("}) < len(text):
        raise QueryError("VACUUM takes no options or columns. Write VACUUM, or VACUUM orders.")
    table = read_reference(text, index, Scope())
    context.store.vacuum(table.name.removeprefix("main.") if table else None)
    return build_empty_result()
