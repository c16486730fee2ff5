"""SHOW TABLES, EXPLAIN, SET and RESET. sqlglot has no syntax trees for most of their forms, so tokens are read."""

from contextlib import closing

import pyarrow as pa

from ptreedb.common.arrow import text_to_arrow
from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import QueryError
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.executor import QueryExecution, bind_plan
from ptreedb.sql.executor.explain import format_plan
from ptreedb.sql.parser.statement import find_verb
from ptreedb.sql.parser.table_references import QUERY_KEYWORDS
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.planner.planner import plan_query
from ptreedb.sql.result import StatementResult, build_empty_result


def is_query(text: TokenizedSql) -> bool:
    """Whether the planner takes `text`. It takes every SHOW except SHOW TABLES."""
    is_show_tables = len(text) == 2 and text.matches_keywords(0, "show tables")
    return text.get_word(find_verb(text)) in QUERY_KEYWORDS | {"("} and not is_show_tables


def execute_show_tables(text: TokenizedSql, context: StatementContext) -> StatementResult:
    """List the tables and views. No table is opened, so a corrupt one is listed too."""
    names = sorted(context.catalog.list_tables() + context.catalog.list_views())
    return StatementResult(pa.Table.from_arrays([text_to_arrow(names)], ["name"]))


def execute_explain(text: TokenizedSql, context: StatementContext) -> StatementResult:
    is_analyzing = text.get_word(1) in ("analyze", "analyse")
    query = TokenizedSql(text.get_source_from(2 if is_analyzing else 1))
    has_options = query.get_word(0) == "(" and query.get_word(1) not in QUERY_KEYWORDS | {"("}
    if has_options or not is_query(query):
        raise QueryError("EXPLAIN and EXPLAIN ANALYZE take a query and no options. Pass only the SELECT.")
    plan = plan_query(query, context)
    with QueryExecution(context, is_analyzing) as execution:
        if is_analyzing:
            execution.fetch_table(plan)
        else:
            bind_plan(plan, context)
        lines = format_plan(plan, execution.profiles, execution.find_index_name)
    return StatementResult(pa.Table.from_arrays([text_to_arrow(lines)], ["plan"]), execution.notes)


def execute_set(text: TokenizedSql, context: StatementContext) -> StatementResult:
    verb, index = text.get_word(0), 2 if text.get_word(1) in ("session", "global") else 1
    if text.matches_keywords(index, "time zone"):
        assignment = f"TimeZone = {text.get_source_from(index + 2)}" if verb == "set" else "TimeZone"
    elif fold_identifier(text.tokens[index].name or "") == "timezone":
        assignment = text.get_source_from(index)
    else:
        raise QueryError(
            "The only setting is TimeZone. Pass threads to connect(), and variables as parameters."
        )
    with closing(context.duckdb.create_cursor()) as cursor:
        cursor.execute(f"{verb} GLOBAL {assignment}", context.select_parameters(text))
        [(context.duckdb.time_zone,)] = cursor.execute("SELECT current_setting('TimeZone')").fetchall()
    return build_empty_result()
