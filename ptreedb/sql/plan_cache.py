"""A cache of aggregate plans, keyed by statement fingerprint: the SQL text without its literals.

Parsing and planning such a statement takes several times as long as executing it. A plan is reused only if the
table schema is unchanged and each new constant is supported for pushdown.
"""

import re
from dataclasses import dataclass

import pyarrow as pa

from ptreedb.common.identifiers import fold_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.executor import QueryExecution
from ptreedb.sql.parser.script import get_parameter_names
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import AggregateScan, Plan
from ptreedb.sql.planner.predicates import PushdownUnsupported, iterate_constants
from ptreedb.sql.result import StatementResult

MAX_CACHED_PLANS = 256
MAX_STATEMENT_LENGTH = 10_000

# Not a lexer: a match inside a comment or an identifier is not a constant of the plan, so it must not change.
LITERAL = re.compile(r"('(?:[^']|'')*'|(?<![\w$.])[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")

Fingerprint = tuple[tuple[str, ...], tuple[bool, ...]]


@dataclass(frozen=True)
class CachedPlan:
    """A plan, and the properties that a statement with the same fingerprint needs to reuse it."""

    plan: Plan
    table: str
    schema: pa.Schema
    parameter_names: set[str]
    literal_offsets: dict[int, int]  # Literal index -> character offset of the constant that it replaces.
    fixed_literals: dict[int, str]  # Literal index -> required text.


class PlanCache:
    def __init__(self) -> None:
        self._plans: dict[Fingerprint, CachedPlan] = {}

    def clear(self) -> None:
        self._plans.clear()

    def add_plan(self, sql: str, text: TokenizedSql, plan: Plan, context: StatementContext) -> None:
        """Cache the plan of a single-statement script, if its only input is an AggregateScan."""
        scan, *others = plan.inputs.values() or [None]
        if others or not isinstance(scan, AggregateScan) or scan.region or len(sql) > MAX_STATEMENT_LENGTH:
            return
        # A merged view or subquery moves the literals, and a view can be redefined.
        if text.get_word(text.find_keyword({"from"}) + 1) == "(" or not text.names.isdisjoint(
            context.catalog.views
        ):
            return
        fingerprint, literals = _split_literals(sql)
        matches = list(LITERAL.finditer(text.sql))
        if [match[0] for match in matches] != literals:
            return
        constants = {(constant.offset, constant.sql) for constant in iterate_constants(scan.filter)}
        offsets = {
            index: match.start()
            for index, match in enumerate(matches)
            if (match.start(), match[0]) in constants
        }
        fixed = {index: literal for index, literal in enumerate(literals) if index not in offsets}
        if len(self._plans) >= MAX_CACHED_PLANS:
            self.clear()
        schema = context.get_snapshot(scan.table).schema
        self._plans[fingerprint] = CachedPlan(
            plan, scan.table, schema, get_parameter_names(text), offsets, fixed
        )

    def execute_cached(self, sql: str, context: StatementContext) -> StatementResult | None:
        """Execute `sql` with a cached plan; return None if no cached plan applies."""
        if len(sql) > MAX_STATEMENT_LENGTH:
            return None
        fingerprint, literals = _split_literals(sql)
        cached = self._plans.get(fingerprint)
        if (
            cached is None
            or cached.parameter_names != context.parameters.keys()
            or any(literals[index] != literal for index, literal in cached.fixed_literals.items())
            or fold_identifier(cached.table) not in context.catalog.tables
            or not context.get_snapshot(cached.table).schema.equals(cached.schema, check_metadata=True)
        ):
            return None
        context.literal_overrides = {
            offset: literals[index] for index, offset in cached.literal_offsets.items()
        }
        try:
            with QueryExecution(context) as execution:
                return StatementResult(execution.fetch_table(cached.plan))
        except PushdownUnsupported:
            return None


def _split_literals(sql: str) -> tuple[Fingerprint, list[str]]:
    segments = LITERAL.split(sql)
    literals = segments[1::2]
    return (tuple(segments[::2]), tuple([literal[0] == "'" for literal in literals])), literals
