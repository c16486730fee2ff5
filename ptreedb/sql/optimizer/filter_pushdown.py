"""Predicate pushdown: evaluate WHERE conjuncts on P-trees, so that a scan decodes only the matching rows.

A conjunct is pushed down if it compares the columns of one table with constants. The SQL text keeps its whole
WHERE clause, so a scan may return a superset. A table that is referenced twice gets the union of both filters.
"""

from dataclasses import replace

from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import Plan, PlanInput, Scan
from ptreedb.sql.planner.predicates import (
    Condition,
    PredicateParser,
    build_conjunction,
    build_disjunction,
    flatten_operands,
)


def push_down_filters(plan: Plan, context: StatementContext) -> Plan:
    filtered: dict[str, PlanInput] = {}
    for name, scan in plan.get_table_scans().items():
        tables = ast.find_table_nodes(plan.text, name, scan.columns) or []
        conditions = [
            condition for table in tables if (condition := _extract_filter(plan.text, table, scan, context))
        ]
        if conditions and len(conditions) == len(tables):
            filtered[name] = replace(scan, filter=build_disjunction(conditions))
    return plan.replace_inputs(filtered)


def _extract_filter(
    text: TokenizedSql, table: exp.Table, scan: Scan, context: StatementContext
) -> Condition | None:
    select = ast.get_parent_select(table)
    if select is None or not select.args.get("where") or select.args.get("sample"):
        return None
    joins = ast.get_joins(select)
    if not _can_filter_before_joins(table, joins):
        return None
    using_columns = {fold_identifier(key.name) for join in joins for key in join.args.get("using") or ()}
    ambiguous_names = using_columns | {"rowid"} if joins else using_columns
    parser = PredicateParser(text, context, scan.table, ast.get_alias(table), ambiguous_names)
    conjuncts = [
        parser.parse_condition(conjunct) for conjunct in flatten_operands(select.args["where"].this, exp.And)
    ]
    supported = [conjunct for conjunct in conjuncts if conjunct]
    return build_conjunction(supported) if supported else None


def _can_filter_before_joins(table: exp.Table, joins: list[exp.Join]) -> bool:
    """Whether filtering `table` before `joins` is equivalent to filtering after them.

    It is not on the null-padded side of an outer join, or in a POSITIONAL or ASOF join.
    """
    is_joined = not any(join.this is table for join in joins)
    for join in joins:
        if not ast.has_only_args(join, "this", "on", "using", "side", "kind") or _has_nested_joins(join):
            return False
        if join.this is table:
            is_joined = True
            if join.side in ("LEFT", "FULL") or join.kind in ("SEMI", "ANTI"):
                return False
        elif is_joined and join.side in ("RIGHT", "FULL"):
            return False
    return True


def _has_nested_joins(join: exp.Join) -> bool:
    return bool(join.this.args.get("joins"))
