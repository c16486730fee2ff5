"""Conditions that P-trees evaluate: comparisons of columns with constants, combined by AND, OR and NOT.

Constants are kept unevaluated, so that a cached plan can substitute new ones.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier
from ptreedb.planes import PlaneColumn, predicates
from ptreedb.planes.types import get_logical_type
from ptreedb.ptree import PTree
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.planner.dictionary_predicates import DictionaryPredicate, parse_dictionary_predicate
from ptreedb.sql.planner.literals import Constant, coerce_constants, parse_constant
from ptreedb.storage import Snapshot

COMPARISONS = {exp.EQ: "=", exp.NEQ: "!=", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
# Query builders often start a WHERE clause with one of these.
ALWAYS_TRUE = (exp.true(), exp.EQ(this=exp.Literal.number(1), expression=exp.Literal.number(1)))
MIRRORED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class PushdownUnsupported(Exception):
    """A cached plan does not support its new constants or the current state of its table."""


@dataclass(frozen=True)
class ColumnPredicate:
    """A comparison, BETWEEN, IN or IS NULL on one column, with constant operands."""

    column: str
    operator: str
    constants: tuple[Constant, ...] = ()

    def __str__(self) -> str:
        listed = (" AND " if self.operator == "BETWEEN" else ", ").join(map(str, self.constants))
        return f"{self.column} {self.operator} {f'({listed})' if self.operator == 'IN' else listed}".rstrip()


@dataclass(frozen=True)
class CompoundPredicate:
    """AND or OR of several conditions, or NOT of one."""

    operator: str
    operands: tuple[Condition, ...]

    def __str__(self) -> str:
        if self.operator == "NOT":
            return f"NOT ({self.operands[0]})"
        parenthesized = (
            f"({operand})"
            if isinstance(operand, CompoundPredicate) and len(operand.operands) > 1
            else str(operand)
            for operand in self.operands
        )
        return f" {self.operator} ".join(parenthesized) or "TRUE"


Condition = ColumnPredicate | DictionaryPredicate | CompoundPredicate
NO_FILTER = CompoundPredicate("AND", ())
ROWID = "rowid"  # The pseudocolumn, unless the table has a column of this name.


def build_conjunction(conditions: Sequence[Condition]) -> Condition:
    return conditions[0] if len(conditions) == 1 else CompoundPredicate("AND", tuple(conditions))


def build_disjunction(conditions: Sequence[Condition]) -> Condition:
    return conditions[0] if len(conditions) == 1 else CompoundPredicate("OR", tuple(conditions))


def iterate_constants(condition: Condition | None) -> Iterator[Constant]:
    if isinstance(condition, ColumnPredicate):
        yield from condition.constants
    elif isinstance(condition, CompoundPredicate):
        for part in condition.operands:
            yield from iterate_constants(part)


def evaluate_condition(condition: Condition | None, snapshot: Snapshot, context: StatementContext) -> PTree:
    """Return the P-tree of the rows that match `condition`; all rows if it is None."""
    if condition is None:
        return snapshot.rows
    if isinstance(condition, CompoundPredicate):
        parts = [evaluate_condition(part, snapshot, context) for part in condition.operands]
        if condition.operator == "NOT":
            return ~parts[0]
        return reduce(
            operator.and_ if condition.operator == "AND" else operator.or_, parts or [snapshot.rows]
        )
    if isinstance(condition, DictionaryPredicate):
        return _require_supported(condition.evaluate(snapshot.get_column(condition.column), context))
    if condition.column == ROWID and ROWID not in map(fold_identifier, snapshot.schema.names):
        return _select_rowids(_require_supported(_evaluate_rowids(condition, context)), snapshot)
    column = snapshot.get_column(condition.column)
    values = _require_supported(_evaluate_constants(condition, column, context))
    match condition.operator:
        case "IS NULL":
            return column.nulls
        case "BETWEEN":
            return predicates.filter_between(column, values[0], values[1], exact=True)
        case "IN":
            return predicates.filter_in(column, values, exact=True)
    return predicates.filter_comparison(column, condition.operator, values[0], exact=True)


def _require_supported[Value](value: Value | None) -> Value:
    if value is None:
        raise PushdownUnsupported
    return value


def _evaluate_rowids(predicate: ColumnPredicate, context: StatementContext) -> list[int] | None:
    values = [constant.evaluate(context) for constant in predicate.constants]
    return (
        values
        if predicate.operator in ("=", "IN")
        and all(type(value) is int and 0 <= value < 2**32 for value in values)
        else None
    )


def _select_rowids(rowids: list[int], snapshot: Snapshot) -> PTree:
    spans = [span.to_rowids() for span in snapshot.layout.rowid_ranges]
    return PTree.from_rowids(snapshot.layout, [rowid for rowid in rowids if any(rowid in s for s in spans)])


def _evaluate_constants(
    predicate: ColumnPredicate, column: PlaneColumn, context: StatementContext
) -> list[Any] | None:
    return coerce_constants(
        column.type, [constant.evaluate(context) for constant in predicate.constants], context
    )


def flatten_operands(node: exp.Expr, connector: type[exp.Expr]) -> list[exp.Expr]:
    """Return the operands of a chain of `connector` in order. Iterative, because chains can be long."""
    operands, stack = [], [node]
    while stack:
        node = stack.pop()
        if type(node) is exp.Paren:
            stack.append(node.this)
        elif type(node) is connector:
            stack += [node.expression, node.this]
        else:
            operands.append(node)
    return operands


class PredicateParser:
    """Resolves sqlglot nodes to the columns of one table and conditions on them, or None if unsupported.

    `alias` is the table's alias in the query. `ambiguous_names` may resolve to another table if unqualified.
    """

    def __init__(
        self,
        text: TokenizedSql,
        context: StatementContext,
        table: str,
        alias: str,
        ambiguous_names: Collection[str] = (),
    ) -> None:
        self.text, self.context, self.snapshot = text, context, context.get_snapshot(table)
        self._alias, self._ambiguous_names = alias, ambiguous_names
        self._column_names = {fold_identifier(name) for name in self.snapshot.schema.names}
        # sqlglot reads `IN [...]` as `IN (...)`. DuckDB searches a list, with other rules for NULLs and casts.
        self._has_list_membership = "[" in text.words and any(
            text.matches_keywords(at, "in [") for at in range(len(text))
        )

    def resolve_column(self, node: exp.Expr | None) -> PlaneColumn | None:
        name = self._resolve_name(node)
        if name is None or name not in self._column_names:
            return None
        column = self.snapshot.get_column(name)
        return None if get_logical_type(self.snapshot.schema.field(column.name)) else column

    def _resolve_name(self, node: exp.Expr | None) -> str | None:
        while type(node) is exp.Paren:
            node = node.this
        if type(node) is not exp.Column or not ast.has_only_args(node, "this", "table"):
            return None
        name = fold_identifier(node.name)
        is_target_table = (
            fold_identifier(node.table) == self._alias if node.table else name not in self._ambiguous_names
        )
        return name if is_target_table and isinstance(node.this, exp.Identifier) else None

    def parse_condition(self, node: exp.Expr) -> Condition | None:
        kind = type(node)
        if kind is exp.Paren:
            return self.parse_condition(node.this)
        if kind in (exp.And, exp.Or, exp.Not):
            nodes = [node.this] if kind is exp.Not else flatten_operands(node, kind)
            operands = tuple(operand for child in nodes if (operand := self.parse_condition(child)))
            return CompoundPredicate(node.key.upper(), operands) if len(operands) == len(nodes) else None
        if node in ALWAYS_TRUE:
            return NO_FILTER
        if self._has_list_membership and node.find(exp.In):
            return None
        return self._parse_comparison(node) or self._parse_dictionary_predicate(node)

    def _parse_dictionary_predicate(self, node: exp.Expr) -> DictionaryPredicate | None:
        column, *others = set(map(self.resolve_column, node.find_all(exp.Column))) or [None]
        return parse_dictionary_predicate(node, column, self.context) if column and not others else None

    def _parse_comparison(self, node: exp.Expr) -> ColumnPredicate | None:
        kind = type(node)
        if kind in COMPARISONS:
            symbol = COMPARISONS[kind]
            return self._build_predicate(node.this, symbol, [node.expression]) or self._build_predicate(
                node.expression, MIRRORED_OPERATORS.get(symbol, symbol), [node.this]
            )
        if kind is exp.Between and ast.has_only_args(node, "this", "low", "high"):
            return self._build_predicate(node.this, "BETWEEN", [node.args["low"], node.args["high"]])
        if kind is exp.In and node.expressions and ast.has_only_args(node, "this", "expressions"):
            return self._build_predicate(node.this, "IN", node.expressions)
        if (
            kind is exp.Is
            and isinstance(node.expression, exp.Null)
            and ast.has_only_args(node, "this", "expression")
        ):
            return self._build_predicate(node.this, "IS NULL", [])
        return self._build_predicate(node, "=", [exp.true()])

    def _build_predicate(
        self, node: exp.Expr, symbol: str, constant_nodes: list[exp.Expr]
    ) -> ColumnPredicate | None:
        column, constants = (
            self.resolve_column(node),
            tuple(
                constant for constant_node in constant_nodes if (constant := parse_constant(constant_node))
            ),
        )
        if len(constants) < len(constant_nodes):
            return None
        if column is None:
            predicate = ColumnPredicate(ROWID, symbol, constants)
            return (
                predicate
                if self._resolve_name(node) == ROWID
                and ROWID not in self._column_names
                and _evaluate_rowids(predicate, self.context)
                else None
            )
        predicate = ColumnPredicate(column.name, symbol, constants)
        return None if _evaluate_constants(predicate, column, self.context) is None else predicate
