"""Aggregate pushdown: compute the aggregates of a single-table query from root counts, without decoding rows.

P-trees must support the entire WHERE clause, and the GROUP BY columns must have low cardinality. A select list
of bare aggregates bypasses DuckDB. Otherwise (arithmetic, HAVING, ORDER BY) DuckDB runs the query on one row
per group, with the WHERE clause removed and each aggregate replaced by a column reference.
"""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.aggregate import get_aggregate_column_name, has_few_groups
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.table_references import CLAUSE_KEYWORDS
from ptreedb.sql.parser.tokens import Edit, TokenizedSql
from ptreedb.sql.plan import AggregateScan, Plan, Scan, TableFunctionScan
from ptreedb.sql.planner.aggregates import Aggregate, parse_aggregate
from ptreedb.sql.planner.predicates import COMPARISONS, PredicateParser
from ptreedb.storage import Snapshot

# Node types that are neither aggregates, window functions nor subqueries.
SCALAR_EXPRESSIONS = {
    *(exp.Column, exp.Identifier, exp.Literal, exp.Null, exp.Boolean, exp.Placeholder, exp.Alias, exp.Paren),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.DPipe, exp.Pow),
    *(*COMPARISONS, exp.Between, exp.In, exp.Is, exp.And, exp.Or, exp.Not),
    *(exp.Case, exp.If, exp.Coalesce, exp.Nullif, exp.Cast, exp.TryCast, exp.DataType, exp.DataTypeParam),
    *(exp.Round, exp.Abs, exp.Floor, exp.Ceil, exp.Sqrt, exp.Ln, exp.Upper, exp.Lower),
    *(exp.Having, exp.Order, exp.Ordered, exp.Var, exp.Limit, exp.Offset),
}


def push_down_aggregates(plan: Plan, context: StatementContext) -> Plan:
    text, select = plan.text, ast.parse_query(plan.text) if plan.inputs else None
    if not isinstance(select, exp.Select) or not select.args.get("from_"):
        return plan
    table = select.args["from_"].this
    clauses = ("expressions", "from_", "where", "group", "having", "order", "limit", "offset")
    if not isinstance(table, exp.Table) or not ast.has_only_args(select, *clauses):
        return plan
    name = next((name for name in plan.inputs if fold_identifier(name) == fold_identifier(table.name)), "")
    table_name = _get_stored_table(plan.inputs.get(name))
    if (
        table_name is None
        or not ast.has_only_args(table, "this", "alias")
        or not ast.get_parent_select(table)
    ):
        return plan

    parser = PredicateParser(text, context, table_name, ast.get_alias(table))
    where = select.args.get("where")
    condition = parser.parse_condition(where.this) if where else None
    keys = _find_group_keys(select, parser)
    if (
        (where and not condition)
        or keys is None
        or not (aggregates := _find_aggregates(select, keys, parser))
    ):
        return plan
    schema = _get_result_schema(
        text.apply_edits(_remove_where(text)), name, context.get_snapshot(table_name).schema, context
    )
    if schema is None or any(
        fold_identifier(name) in text.names for name in _get_generated_names(select, schema).values()
    ):
        return plan

    source = plan.inputs[name]
    region = source if isinstance(source, TableFunctionScan) else None
    scan = AggregateScan(table_name, condition, keys, tuple(aggregates.values()), region)
    items = _find_select_items(text)
    is_bare = ast.has_only_args(select, "expressions", "from_", "where") and len(items) == len(aggregates)
    is_bare = is_bare and all(
        _is_bare_call(text, item, span) for item, span in zip(items, aggregates, strict=True)
    )
    edits = [
        *_replace_aggregates(aggregates, parser.snapshot),
        *_add_aliases(select, items, schema),
        *_remove_where(text),
    ]
    plan = replace(plan, text=text.apply_edits(edits), inputs={name: scan})
    return replace(plan, is_direct=True, schema=schema) if is_bare else plan


def _get_stored_table(source: object) -> str | None:
    if (
        isinstance(source, TableFunctionScan)
        and source.function.select_rows
        and isinstance(source.argument, str)
    ):
        return source.argument
    return source.table if isinstance(source, Scan) else None


def _find_group_keys(select: exp.Select, parser: PredicateParser) -> tuple[str, ...] | None:
    """Return the GROUP BY columns; None if a key is not a column or there are too many groups."""
    group, items = select.args.get("group"), select.expressions
    if group is None:
        return ()
    if not ast.has_only_args(group, "expressions", "all"):
        return None
    aliased = {fold_identifier(item.alias): item.this for item in items if isinstance(item, exp.Alias)}
    nodes = [item.unalias() for item in items if not item.find(exp.AggFunc)] if group.args.get("all") else []
    for node in group.expressions:
        if isinstance(node, exp.Literal) and node.is_int and 1 <= int(node.name) <= len(items):
            node = items[int(node.name) - 1].unalias()
        elif isinstance(node, exp.Column) and not parser.resolve_column(node):
            node = aliased.get(fold_identifier(node.name), node)
        nodes.append(node)
    columns = [column for node in nodes if (column := parser.resolve_column(node))]
    keys = tuple(dict.fromkeys(column.name for column in columns))
    return keys if len(columns) == len(nodes) and has_few_groups(parser.snapshot, keys) else None


def _find_aggregates(
    select: exp.Select, keys: tuple[str, ...], parser: PredicateParser
) -> dict[range, Aggregate] | None:
    """Return each aggregate by token span; None unless all other expressions are scalar over `keys`."""
    aggregates: dict[range, Aggregate] = {}
    trailing_clauses = [select.args.get(clause) for clause in ("having", "order", "limit", "offset")]
    aliases = {fold_identifier(item.alias) for item in select.expressions if isinstance(item, exp.Alias)}
    stack = [*select.expressions, *filter(None, trailing_clauses)]
    while stack:
        node = stack.pop()
        if parsed := parse_aggregate(node, parser):
            aggregates[parsed[0]] = parsed[1]
        elif type(node) not in SCALAR_EXPRESSIONS:
            return None
        elif not isinstance(node, exp.Column):
            stack += node.iter_expressions()
        elif not _is_key_or_alias(node, keys, aliases, parser):
            return None
    return dict(sorted(aggregates.items(), key=lambda pair: pair[0].start))


def _is_key_or_alias(
    node: exp.Column, keys: tuple[str, ...], aliases: set[str], parser: PredicateParser
) -> bool:
    column, is_alias = parser.resolve_column(node), not node.table and fold_identifier(node.name) in aliases
    # An alias takes precedence over a column only in ORDER BY.
    if is_alias and (column is None or isinstance(node.parent, exp.Ordered)):
        return True
    return column is not None and column.name in keys


def _get_result_schema(
    text: TokenizedSql, name: str, columns: pa.Schema, context: StatementContext
) -> pa.Schema | None:
    mentioned = [field for field in columns if fold_identifier(field.name) in text.names] or [columns[0]]
    return context.duckdb.get_result_schema(
        text.sql, name, pa.schema(mentioned), context.select_parameters(text)
    )


def _find_clause(text: TokenizedSql, keyword: str) -> range:
    start = text.find_keyword({keyword})
    return range(start, text.find_keyword(CLAUSE_KEYWORDS, start + 1) if start < len(text) else start)


def _find_select_items(text: TokenizedSql) -> list[range]:
    return text.split_span(_find_clause(text, "select")[1:])


def _is_bare_call(text: TokenizedSql, item: range, call: range) -> bool:
    """Whether the select item `item` is exactly `call`, with an optional alias."""
    after = range(call.stop, item.stop)
    is_name = len(after) == 2 and text.get_word(after.start) == "as"
    return item.start == call.start and (not after or is_name)


def _replace_aggregates(aggregates: dict[range, Aggregate], snapshot: Snapshot) -> Iterator[Edit]:
    for index, (span, aggregate) in enumerate(aggregates.items()):
        summed_type = (
            snapshot.get_column(aggregate.column or "").type if aggregate.function == "sum" else pa.null()
        )
        cast = "::HUGEINT" if pa.types.is_integer(summed_type) or pa.types.is_boolean(summed_type) else ""
        # Each group has one row. `any_value` keeps the query an aggregation, which preserves name resolution.
        yield span, f"any_value({quote_identifier(get_aggregate_column_name(index))}{cast})"


def _get_generated_names(select: exp.Select, schema: pa.Schema) -> dict[int, str]:
    """Return the column names that DuckDB derives from expression text, by select item index."""
    named = enumerate(zip(select.expressions, schema.names, strict=True))
    return {
        index: name for index, (node, name) in named if not isinstance(node.unnest(), exp.Alias | exp.Column)
    }


def _add_aliases(select: exp.Select, items: list[range], schema: pa.Schema) -> Iterator[Edit]:
    for index, name in _get_generated_names(select, schema).items():
        yield range(items[index].stop, items[index].stop), f" AS {quote_identifier(name)}"


def _remove_where(text: TokenizedSql) -> list[Edit]:
    return [(clause, "")] if (clause := _find_clause(text, "where")) else []
