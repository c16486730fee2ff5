"""Add the `rowid` pseudocolumn to the scans of a query that references it, and exclude it from `*`.

Arrow has no hidden columns, so the rowids are an extra column and each plain `*` gets an EXCLUDE clause. Where
that rewrite does not apply, the scan is copied into a DuckDB table.
"""

from collections import defaultdict
from dataclasses import replace

from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.table_references import find_references
from ptreedb.sql.parser.tokens import Edit, TokenizedSql
from ptreedb.sql.plan import Plan, PlanInput


def expose_rowid(plan: Plan, context: StatementContext) -> Plan:
    if "rowid" not in plan.text.names:
        return plan
    exposed: dict[str, PlanInput] = {}
    excluded = defaultdict(list)
    for name, scan in plan.get_table_scans().items():
        columns = tuple(context.get_snapshot(scan.table).schema.names)
        if "rowid" not in map(fold_identifier, columns):
            stars = _find_stars(plan.text, name, columns)
            exposed[name] = replace(scan, rowid_column="rowid", is_rowid_hidden=stars is None)
            for position, alias in stars or ():
                excluded[position].append(f"{quote_identifier(alias)}.rowid")
    edits = [_build_exclude_edit(plan.text, position, columns) for position, columns in excluded.items()]
    return replace(plan.replace_inputs(exposed), text=plan.text.apply_edits(edits))


def _find_stars(text: TokenizedSql, name: str, columns: tuple[str, ...]) -> list[tuple[int, str]] | None:
    """Return (position, table alias) for each `*` over input `name`; None if one cannot take EXCLUDE."""
    tables = ast.find_table_nodes(text, name, columns)
    if tables is None:
        return None
    cte_positions = {
        reference.span.start for reference in find_references(text, set()) if reference.definition
    }
    stars = []
    for table in tables:
        if ast.get_token_position(text, table.this) in cte_positions:
            continue
        select = ast.get_parent_select(table)
        if select is None or ast.reads_unnamed_columns(text, table, select):
            return None
        for star in ast.find_stars(table, select):
            position = _find_star_position(text, star, select)
            if position is None:
                return None
            stars.append((position, table.alias_or_name))
    return stars


def _find_star_position(text: TokenizedSql, star: exp.Star, select: exp.Select) -> int | None:
    item = star.parent if isinstance(star.parent, exp.Column) else star
    joins_on_rowid = any(
        fold_identifier(key.name) == "rowid"
        for join in ast.get_joins(select)
        for key in join.args.get("using") or ()
    )
    if (
        item.parent is not select
        or not ast.has_only_args(star)
        or joins_on_rowid
        or ast.is_in_select_list(select)
    ):
        return None
    position = ast.get_token_position(text, star)
    if position is not None and text.get_word(position) == "*":
        return position
    # A FROM-first query has an implicit `*`.
    first = ast.get_token_position(text, select.args["from_"].this.this)
    return first - 1 if first and text.get_word(first - 1) == "from" else None


def _build_exclude_edit(text: TokenizedSql, position: int, columns: list[str]) -> Edit:
    star = f"* EXCLUDE ({', '.join(columns)})"
    return range(position, position + 1), star if text.get_word(position) == "*" else f"SELECT {star} FROM"
