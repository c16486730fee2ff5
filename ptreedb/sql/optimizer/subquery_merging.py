"""Merge a subquery that only filters a table, such as an expanded view, into the query that reads it.

`FROM (FROM t WHERE a) AS v WHERE b` becomes `FROM t AS v WHERE (a) AND (b)`, to which the other rules apply.
"""

from dataclasses import replace

from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.table_references import CLAUSE_KEYWORDS
from ptreedb.sql.parser.tokens import Edit, TokenizedSql
from ptreedb.sql.plan import ROWID_COLUMN, Plan

OUTER_CLAUSES = "expressions", "from_", "where", "group", "having", "order", "limit", "offset", "distinct"


def merge_subqueries(plan: Plan, context: StatementContext) -> Plan:
    # Merging would expose the table's rowid to the outer query, and a CTE may shadow the table.
    if "(" not in plan.text.words or "with" in plan.text.words or plan.text.names & {"rowid", ROWID_COLUMN}:
        return plan
    for name, scan in plan.get_table_scans().items():
        for table in ast.find_table_nodes(plan.text, name, scan.columns) or ():
            if _is_mergeable(table, scan.columns) and (edits := _build_edits(plan.text, table)):
                return merge_subqueries(replace(plan, text=plan.text.apply_edits(edits)), context)
    return plan


def _is_mergeable(table: exp.Table, columns: tuple[str, ...]) -> bool:
    """Whether `table` is in a subquery that filters it by its own `columns`, and is the only source of its parent."""
    inner = ast.get_parent_select(table)
    subquery = inner.parent if inner else None
    if inner is None or not isinstance(subquery, exp.Subquery) or not isinstance(subquery.parent, exp.From):
        return False
    outer, where = subquery.parent.parent, inner.args.get("where") or exp.Where()
    names = set(map(fold_identifier, columns))
    return (
        isinstance(outer, exp.Select)
        and ast.has_only_args(outer, *OUTER_CLAUSES)
        and not ast.is_in_select_list(outer)
        and ast.has_only_args(subquery, "this", "alias")
        and ast.has_only_args(inner, "expressions", "from_", "where")
        and ast.has_only_args(table, "this", "alias")
        and not where.find(exp.Select)
        and all(
            not column.table and fold_identifier(column.name) in names
            for column in where.find_all(exp.Column)
        )
    )


def _build_edits(text: TokenizedSql, table: exp.Table) -> list[Edit] | None:
    """Return the edits that merge `([SELECT *] FROM table [AS name] [WHERE ...]) AS alias`; None for other forms."""
    position = ast.get_token_position(text, table.this) or 0
    start = position - 4 if text.matches_keywords(position - 4, "( select * from") else position - 2
    if text.get_word(start) != "(" or text.get_word(position - 1) != "from":
        return None
    end, inner_where = (
        text.closing_brackets[start],
        position + 3 if text.get_word(position + 1) == "as" else position + 1,
    )
    outer_where = end + 3
    is_clause_next = outer_where == len(text) or text.get_word(outer_where) in CLAUSE_KEYWORDS - {
        "select"
    } | {")"}
    if (
        text.get_word(inner_where) not in ("where", ")")
        or text.get_word(end + 1) != "as"
        or not is_clause_next
    ):
        return None
    edits = [(range(start, end + 1), text.tokens[position].text)]
    if not (condition := text.get_source(range(inner_where + 1, end))):
        return edits
    if text.get_word(outer_where) != "where":
        return [*edits, (range(outer_where, outer_where), f" WHERE {condition} ")]
    stops = (
        index
        for index in text.iterate_top_level(range(outer_where + 1, len(text)))
        if text.get_word(index) in CLAUSE_KEYWORDS - {"from"} | {")"}
    )
    outer_condition = range(outer_where + 1, next(stops, len(text)))
    return [*edits, (outer_condition, f" ({condition}) AND ({text.get_source(outer_condition)})")]
