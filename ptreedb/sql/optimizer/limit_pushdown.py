"""Limit pushdown: run `FROM outliers(...) ORDER BY outlier_score DESC LIMIT n` as a pruned top-n search.

On a stored table, `ORDER BY column LIMIT n` becomes a filter on the column's n-th value. The SQL text keeps its
ORDER BY and LIMIT. Equal scores are ordered by rank. No other part of the query may depend on the rows below the top n.
"""

from dataclasses import replace

from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.tokens import Edit, TokenizedSql
from ptreedb.sql.plan import Plan, PlanInput, Scan, TopRows
from ptreedb.sql.planner.aggregates import is_aggregate, is_lossless_in_duckdb
from ptreedb.sql.planner.literals import parse_constant
from ptreedb.sql.planner.predicates import PredicateParser

RANKING_ORDERS = {("outlier_score", True), ("outlier_rank", False)}  # (column, is_descending)
# An explicit limit keeps its `why` column. An approximate search rescores its top rows.
INCOMPATIBLE_OPTIONS = {"top", "top_per", "threshold", "flagged_only", "search"}


def push_down_limit(plan: Plan, context: StatementContext) -> Plan:
    limited: dict[str, PlanInput] = {}
    edits = []
    for name, call in plan.get_function_scans().items():
        tables = ast.find_table_nodes(plan.text, name) if call.function.name == "outliers" else None
        if (
            tables
            and (select := ast.get_parent_select(tables[0]))
            and _is_top_n_query(plan.text, tables[0], select)
        ):
            limit = _get_row_limit(select, context)
            if limit is not None and not call.options.keys() & INCOMPATIBLE_OPTIONS:
                limited[name] = replace(call, limit=limit)
            edits += _add_rank_tiebreaker(plan.text, tables[0], select)
    for name, scan in plan.get_table_scans().items():
        if top := _find_top_rows(plan.text, name, scan, context):
            limited[name] = replace(scan, top=top)
    return replace(plan.replace_inputs(limited), text=plan.text.apply_edits(edits))


def _find_top_rows(text: TokenizedSql, name: str, scan: Scan, context: StatementContext) -> TopRows | None:
    tables = ast.find_table_nodes(text, name, scan.columns) if "limit" in text.words else None
    if not tables or len(tables) > 1 or not (select := ast.get_parent_select(tables[0])):
        return None
    if (
        not ast.has_only_args(select, "expressions", "from_", "where", "order", "limit", "offset")
        or not ast.has_only_args(tables[0], "this", "alias")
        or not (select.args.get("order") and select.args.get("limit"))
        or ast.get_joins(select)
        or select.parent  # In a subquery, a name may refer to an outer query.
        or not text.names.isdisjoint({"columns", *ast.UNNESTING_FUNCTIONS})
    ):
        return None
    parser = PredicateParser(text, context, scan.table, ast.get_alias(tables[0]))
    keys, where, limit = (
        select.args["order"].expressions,
        select.args.get("where"),
        _get_row_limit(select, context),
    )
    column = parser.resolve_column(keys[0].this)
    if not (limit and column and column.is_primitive and is_lossless_in_duckdb(column.type)):
        return None
    if keys[0].args.get("nulls_first") or (
        where and not (scan.filter and parser.parse_condition(where.this))
    ):
        return None
    has_only_scalars = all(
        _is_scalar_item(item, fold_identifier(column.name))
        and not any(is_aggregate(function, context) for function in item.find_all(exp.Func))
        for item in [*select.expressions, *keys]
    )
    return TopRows(column.name, bool(keys[0].args.get("desc")), limit) if has_only_scalars else None


def _is_top_n_query(text: TokenizedSql, table: exp.Table, select: exp.Select) -> bool:
    if not ast.has_only_args(select, "with_", "expressions", "from_", "order", "limit", "offset"):
        return False
    if ast.get_joins(select) or not select.args.get("order") or not select.args.get("limit"):
        return False
    key, *other_keys = select.args["order"].expressions
    if not isinstance(key.this, exp.Column) or fold_identifier(key.this.table) not in (
        "",
        ast.get_alias(table),
    ):
        return False
    column = fold_identifier(key.this.name)
    return (
        (column, bool(key.args.get("desc"))) in RANKING_ORDERS
        and not key.args.get("nulls_first")
        and (not other_keys or column == "outlier_rank")  # Secondary keys could reorder ties at the limit.
        and all(_is_scalar_item(item, column) for item in select.expressions)
        and not text.names & {"columns", *ast.UNNESTING_FUNCTIONS}
    )


def _is_scalar_item(item: exp.Expr, column: str) -> bool:
    """Whether the select item depends only on its own row and does not shadow the sort `column`."""
    renames = any(fold_identifier(alias.alias) == column for alias in item.find_all(exp.Alias))
    return not renames and not item.find(exp.Window, exp.AggFunc)


def _get_row_limit(select: exp.Select, context: StatementContext) -> int | None:
    clauses = [clause for arg_name in ("limit", "offset") if (clause := select.args.get(arg_name))]
    total = 0
    for clause in clauses:
        constant = parse_constant(clause.expression) if ast.has_only_args(clause, "expression") else None
        count = constant.evaluate(context) if constant else None
        if type(count) is not int or count < 0:
            return None
        total += count
    return total


def _add_rank_tiebreaker(text: TokenizedSql, table: exp.Table, select: exp.Select) -> list[Edit]:
    key = select.args["order"].expressions[0].this
    if fold_identifier(key.name) == "outlier_rank":
        return []
    end = text.find_keyword({"limit", "offset", "fetch"}, text.positions_by_offset[key.this.meta["start"]])
    return [(range(end, end), f", {quote_identifier(table.alias_or_name)}.outlier_rank")]
