"""DELETE: evaluate the USING and WHERE clauses as a P-tree, and delete its rows."""

from ptreedb.errors import QueryError
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.statement import Statement
from ptreedb.sql.result import StatementResult, build_count_result
from ptreedb.sql.statements.target import TargetQuery, select_matching_rows, translate_position_errors


def execute_delete(statement: Statement, context: StatementContext) -> StatementResult:
    if statement.tree.args.get("returning"):
        raise QueryError("DELETE does not support RETURNING. Select the rows first, then delete them.")
    table, text, body = context.get_snapshot(statement.table_name), statement.text, statement.body
    clauses = (
        f", {text.get_source(body[1:])}" if text.get_word(body.start) == "using" else text.get_source(body)
    )
    query = TargetQuery(table, statement.tree.this.alias_or_name, [], clauses, context, statement.with_clause)
    with translate_position_errors("DELETE", table.name):
        rows, notes = select_matching_rows(query, guards_positions=True)
    return build_count_result(context.store.delete_rows(table.name, rows), notes)
