"""Read-only helpers on the sqlglot syntax tree of a query. A query without a tree is not optimized."""

import logging
import re
from functools import lru_cache

import sqlglot
from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier
from ptreedb.sql.parser.tokens import TokenizedSql

CATALOG_NAME = re.compile(r"information_schema|pg_catalog|(duckdb|pragma|sqlite|pg)_\w+")
UNNESTING_FUNCTIONS = {"unnest", "unlist", "generate_subscripts", "regexp_split_to_table"}

logging.getLogger("sqlglot").addHandler(logging.NullHandler())  # Suppress its fallback warnings.


def may_read_any_table(text: TokenizedSql) -> bool:
    """Whether a query reads the system catalog or names tables in strings."""
    return reads_catalog(text) or names_tables_in_strings(text)


def reads_catalog(text: TokenizedSql) -> bool:
    return any(map(CATALOG_NAME.fullmatch, text.names)) or any(
        _lists_tables(text, position)
        for position in range(len(text))
        if text.get_word(position) in ("show", "describe", "desc")
    )


def names_tables_in_strings(text: TokenizedSql) -> bool:
    return any(
        text.get_word(position) in ("query", "query_table") and text.get_word(position + 1) == "("
        for position in range(len(text))
    )


def _lists_tables(text: TokenizedSql, position: int) -> bool:
    starts_query = position == 0 or text.get_word(position - 1) == "("
    return starts_query and (
        position + 1 == len(text) or text.get_word(position + 1) in ("tables", "all", ")")
    )


@lru_cache(maxsize=4)
def parse_query(text: TokenizedSql) -> exp.Expr | None:
    """Return the cached syntax tree, which must not be mutated; None if it may omit a table that is read."""
    if may_read_any_table(text):
        return None
    try:
        return sqlglot.parse_one(text.sql, read="duckdb")
    except Exception:  # DuckDB accepted the syntax, so the query runs without optimization.
        return None


def get_token_position(text: TokenizedSql, node: exp.Expr) -> int | None:
    """Return the token index of an identifier or literal `node`."""
    return text.positions_by_offset.get(node.meta.get("start", -1))


def has_only_args(node: exp.Expr, *arg_names: str) -> bool:
    """Whether `node` sets no sqlglot arguments other than `arg_names`, and so has no unhandled modifier."""
    return not any(value for name, value in node.args.items() if name not in arg_names)


def get_alias(table: exp.Table) -> str:
    return fold_identifier(table.alias_or_name)


@lru_cache(maxsize=16)
def find_table_nodes(text: TokenizedSql, name: str, columns: tuple[str, ...] = ()) -> list[exp.Table] | None:
    """Return the table nodes that may refer to input `name`; None if it may be read in another way.

    References to a CTE of the same name are included, which is safe because an input serves all of its
    references. `columns` are the input's columns, one of which may also be called `name`.
    """
    tree, name = parse_query(text), fold_identifier(name)
    if tree is None:
        return None
    tables, resolved_positions = [], set()
    for identifier in tree.find_all(exp.Identifier):
        parent = identifier.parent
        if fold_identifier(identifier.name) != name or parent is None:
            continue
        if isinstance(parent, exp.Table) and identifier.arg_key == "this":
            tables.append(parent)
        elif isinstance(parent, exp.Column) and identifier.arg_key == "this":
            is_argument = isinstance(parent.find_ancestor(exp.Table, exp.Select), exp.Table)
            if is_argument or name not in map(fold_identifier, columns):
                return None
        resolved_positions.add(get_token_position(text, identifier))
    mentions = {
        position for position, token in enumerate(text.tokens) if fold_identifier(token.name or "") == name
    }
    return tables if tables and mentions <= resolved_positions else None


def get_joins(select: exp.Select) -> list[exp.Join]:
    """Return the joins of `select`. In a FROM-first query, sqlglot attaches them to the first table."""
    first = select.args["from_"].this
    return [*(first.args.get("joins") or ()), *(select.args.get("joins") or ())]


def get_parent_select(table: exp.Table) -> exp.Select | None:
    """Return the SELECT that lists `table` without column aliases, sampling or parentheses."""
    select, alias = table.parent_select, table.args.get("alias")
    if (
        select is None
        or "from_" not in select.args
        or not has_only_args(table, "this", "db", "alias", "joins")
    ):
        return None
    listed = [select.args["from_"].this, *(join.this for join in get_joins(select))]
    is_plain = any(table is item for item in listed) and not (alias and alias.columns)
    return select if is_plain else None


def find_stars(table: exp.Table, select: exp.Select) -> list[exp.Star]:
    """Return each `*` in `select` that expands to the columns of `table`."""
    only_filters = isinstance(table.parent, exp.Join) and table.parent.kind in ("SEMI", "ANTI")
    return [
        star
        for star in select.find_all(exp.Star)
        if (
            fold_identifier(star.parent.table) == get_alias(table)
            if isinstance(star.parent, exp.Column)
            else star.parent_select is select and not isinstance(star.parent, exp.Count) and not only_filters
        )
    ]


def reads_unnamed_columns(text: TokenizedSql, table: exp.Table, select: exp.Select) -> bool:
    """Whether `select` may read columns of `table` by pattern, by position or as a row value."""
    alias = get_alias(table)
    return bool(text.words & {"columns", "natural", "pivot", "unpivot", "#"}) or any(
        fold_identifier(column.name) == alias for column in select.find_all(exp.Column)
    )


def is_in_select_list(node: exp.Expr) -> bool:
    """Whether `node` is inside a select list, where its text may become a column name."""
    while node.parent:
        if isinstance(node.parent, exp.Select) and node.arg_key == "expressions":
            return True
        node = node.parent
    return False
