"""Queries on the target table of DELETE, UPDATE or ALTER TABLE that return the rowid of each matching row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from sqlglot import exp

from ptreedb.common import arrow
from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.errors import QueryError
from ptreedb.ptree import PTree
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.executor import POSITION_FIELD, QueryExecution
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import ROWID_COLUMN, Plan
from ptreedb.sql.planner.aggregates import is_aggregate
from ptreedb.sql.planner.planner import plan_query
from ptreedb.sql.planner.predicates import PredicateParser, evaluate_condition
from ptreedb.storage import Snapshot

TARGET = "#target"
NON_SCALAR_NODES = exp.Window | exp.Explode | exp.Unnest | exp.Columns | exp.Star


class TargetQuery:
    """`<with_clause> SELECT <expressions>, rowid FROM <snapshot> AS <alias> <clauses>`, and its own `context`."""

    def __init__(
        self,
        snapshot: Snapshot,
        alias: str,
        expressions: Sequence[str],
        clauses: str,
        context: StatementContext,
        with_clause: str = "",
    ) -> None:
        self.context = replace(context, extra_tables={TARGET: snapshot})
        self._rowid = ROWID_COLUMN if "rowid" in map(fold_identifier, snapshot.schema.names) else "rowid"
        table = quote_identifier(alias)
        select_list = ", ".join([*expressions, f'{table}."{self._rowid}"'])
        self.text = TokenizedSql(f'{with_clause} SELECT {select_list} FROM "{TARGET}" AS {table} {clauses}')

    def build_plan(self) -> Plan:
        self._require_scalar_expressions()
        plan = plan_query(self.text, self.context)
        return plan.replace_inputs(
            {TARGET: replace(plan.get_table_scans()[TARGET], rowid_column=self._rowid)}
        )

    def _require_scalar_expressions(self) -> None:
        """Reject an aggregate, window function, unnest or star outside a subquery, as DuckDB does."""
        select = ast.parse_query(self.text)
        for item in select.expressions if isinstance(select, exp.Select) else ():
            for node in item.walk(prune=lambda child: isinstance(child, exp.Query)):
                is_unnest = isinstance(node, exp.Anonymous) and node.name.lower() in ast.UNNESTING_FUNCTIONS
                if is_unnest or isinstance(node, NON_SCALAR_NODES) or is_aggregate(node, self.context):
                    raise QueryError(
                        f"The new value must be a scalar, not {node.sql('duckdb')!r}. Use a subquery."
                    )


def select_matching_rows(query: TargetQuery, guards_positions: bool = False) -> tuple[PTree, list[str]]:
    """Return the rows that `query`, which has no expressions, selects, and its notes."""
    snapshot = query.context.get_snapshot(TARGET)
    select = ast.parse_query(query.text)
    if isinstance(select, exp.Select) and ast.has_only_args(select, "expressions", "from_", "where"):
        where = select.args.get("where")
        parser = PredicateParser(query.text, query.context, TARGET, ast.get_alias(select.args["from_"].this))
        condition = parser.parse_condition(where.this) if where else None
        if condition or not where:
            return evaluate_condition(condition, snapshot, query.context), []
    with QueryExecution(query.context, guards_positions=guards_positions) as execution:
        result = execution.fetch_table(query.build_plan())
    rowids = arrow.to_numpy(result.column(0).combine_chunks().drop_null(), np.int64)
    return PTree.from_rowids(snapshot.layout, rowids), execution.notes


def make_position_error(verb: str, table_name: str) -> QueryError:
    return QueryError(
        f"This {verb} uses a position as a rowid of {table_name!r}. A table function returns a table's rowid "
        "only if its argument just filters and projects that table. Select the rowid in the subquery, as in "
        "(SELECT t.rowid AS id, ... FROM t ...), and compare with id."
    )


@contextmanager
def translate_position_errors(verb: str, table_name: str) -> Iterator[None]:
    """Explain DuckDB's type error for a guarded position, which it reports only as text."""
    try:
        yield
    except QueryError as error:
        if POSITION_FIELD not in str(error):
            raise
        raise make_position_error(verb, table_name) from None
