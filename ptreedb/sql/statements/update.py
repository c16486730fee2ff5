"""UPDATE: select the new values and the rowid of each matching row, and stream them to storage."""

from collections.abc import Iterator

from ptreedb.errors import QueryError
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.executor import POSITION_FIELD, QueryExecution
from ptreedb.sql.parser.statement import Statement
from ptreedb.sql.parser.table_references import QUERY_KEYWORDS
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.result import StatementResult, build_count_result
from ptreedb.sql.statements.casts import convert_rows
from ptreedb.sql.statements.file_sources import require_unparsed_columns
from ptreedb.sql.statements.target import TargetQuery, make_position_error, translate_position_errors
from ptreedb.storage import TableEntry


def execute_update(statement: Statement, context: StatementContext) -> StatementResult:
    if statement.tree.args.get("returning"):
        raise QueryError("UPDATE does not support RETURNING. Select the rows after updating them.")
    snapshot, text = context.get_snapshot(statement.table_name), statement.text
    table, end = snapshot.descriptor.entry, text.find_keyword({"from", "where"}, statement.body.start)
    assignments = _read_assignments(text, range(statement.body.start + 1, end), table)
    expressions = [f'({value}) AS "#value{index}"' for index, value in enumerate(assignments.values())]
    clauses = (
        f", {text.get_source_from(end + 1)}" if text.get_word(end) == "from" else text.get_source_from(end)
    )
    query = TargetQuery(
        snapshot, statement.tree.this.alias_or_name, expressions, clauses, context, statement.with_clause
    )
    plan = query.build_plan()
    with (
        translate_position_errors("UPDATE", table.name),
        QueryExecution(query.context, guards_positions=True) as execution,
        execution.open_cursor(plan) as cursor,
    ):
        rows = query.context.bind(cursor, plan.text)
        if any(POSITION_FIELD in str(sql_type) for sql_type in rows.types):
            raise make_position_error("UPDATE", table.name)
        require_unparsed_columns(plan.text, execution)
        rows = convert_rows(cursor, rows, list(assignments), table)
        # A join loses the rowid order, in which storage rewrites fastest.
        if text.words & {"from", "select"}:
            rows = rows.order(f"#{len(assignments) + 1}")
        result = context.store.update_rows(table.name, duckdb_connection.stream_relation(cursor, rows))
    return build_count_result(result.row_count, [*execution.notes, *result.notes])


def _read_assignments(text: TokenizedSql, set_clause: range, table: TableEntry) -> dict[str, str]:
    """Return the SQL expression that `set_clause` assigns to each column of `table`."""
    assignments: dict[str, str] = {}
    for assignment in text.split_span(set_clause):
        for position, value in _split_assignment(text, assignment):
            column = table.get_column(text.tokens[position].name or "")
            if column.name in assignments:
                raise QueryError(f"Column {column.name!r} is assigned twice. Remove one assignment.")
            is_default = text.get_word(value.start) == "default"
            assignments[column.name] = (column.default or "NULL") if is_default else text.get_source(value)
    return assignments


def _split_assignment(text: TokenizedSql, span: range) -> Iterator[tuple[int, range]]:
    """Yield the position of each column name and the span of its value, for `a = 1` or `(a, b) = (1, 2)`."""
    if text.get_word(span.start) != "(":
        names, value = [span[:1]], span[2:]
    else:
        names = text.split_span(text.get_bracket_span(span.start))
        value = range(text.closing_brackets[span.start] + 2, span.stop)
    if text.get_word(value.start - 1) != "=":
        raise QueryError(
            f"SET assigns whole columns, not {text.get_source(span)!r}. Write SET column = value."
        )
    values, bracket = [value], value.start + 1 if text.get_word(value.start) == "row" else value.start
    is_row = (
        text.closing_brackets.get(bracket) == span[-1] and text.get_word(bracket + 1) not in QUERY_KEYWORDS
    )
    if len(names) > 1 and is_row:
        values = text.split_span(text.get_bracket_span(bracket))
    if len(values) != len(names):
        raise QueryError(
            f"SET needs a list of {len(names)} values for {len(names)} columns. Assign them one by one."
        )
    return zip((name.start for name in names), values, strict=True)
