"""Projection pushdown: decode only the columns whose names occur in a query, unless it has a `*`."""

from dataclasses import replace

from ptreedb.common.identifiers import fold_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import Plan, PlanInput


def push_down_projections(plan: Plan, context: StatementContext) -> Plan:
    names = plan.text.names
    pruned: dict[str, PlanInput] = {}
    for name, scan in plan.get_table_scans().items():
        if _is_read_by_name(plan.text, name, scan.columns):
            pruned[name] = replace(
                scan, columns=tuple(c for c in scan.columns if fold_identifier(c) in names)
            )
    for name, call in plan.get_function_scans().items():
        if _is_read_by_name(plan.text, name):
            pruned[name] = replace(call, referenced_names=frozenset(names))
    return plan.replace_inputs(pruned)


def _is_read_by_name(text: TokenizedSql, name: str, columns: tuple[str, ...] = ()) -> bool:
    tables = ast.find_table_nodes(text, name, columns)
    return tables is not None and all(
        (select := ast.get_parent_select(table))
        and not ast.find_stars(table, select)
        and not ast.reads_unnamed_columns(text, table, select)
        for table in tables
    )
