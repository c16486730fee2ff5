"""Predicates on a low-cardinality text column, such as `city LIKE 'O%'` or `lower(city) = 'oslo'`.

DuckDB evaluates the predicate once for each dictionary value and for NULL. The result is the union of the value
P-trees of the matching values.
"""

from contextlib import closing, suppress
from dataclasses import dataclass

import duckdb
import pyarrow as pa
from sqlglot import exp

from ptreedb.common.identifiers import quote_identifier
from ptreedb.planes import PlaneColumn, predicates
from ptreedb.ptree import PTree
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.tokens import TokenizedSql

MAX_DICTIONARY_SIZE = 1024  # Per segment.

# Deterministic functions that sqlglot regenerates with unchanged semantics.
TEXT_FUNCTIONS = {
    *(exp.Like, exp.ILike, exp.RegexpLike, exp.StartsWith, exp.EndsWith, exp.Contains),
    *(exp.Lower, exp.Upper, exp.Trim, exp.Length, exp.Left, exp.Right, exp.Substring),
}
SUPPORTED_OPERATORS = {
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.In, exp.Between),
    *(exp.Column, exp.Identifier, exp.Literal, exp.Placeholder, exp.Paren),
}

TruthValues = dict[str | None, bool | None]


@dataclass(frozen=True)
class DictionaryPredicate:
    """A predicate on one text column. `sql` refers to the column without a table qualifier."""

    column: str
    sql: str

    def __str__(self) -> str:
        return self.sql

    def evaluate(self, column: PlaneColumn, context: StatementContext) -> PTree | None:
        """Return the matching rows; None if evaluation fails on a value, which the query might not reach."""
        if (self, column) not in context.predicate_cache:
            truth_values = self._evaluate_dictionary(column, context)
            context.predicate_cache[self, column] = (
                None if truth_values is None else _build_ptree(truth_values, column)
            )
        return context.predicate_cache[self, column]

    def _evaluate_dictionary(self, column: PlaneColumn, context: StatementContext) -> TruthValues | None:
        if any(chunk.encoding.max_code >= MAX_DICTIONARY_SIZE for chunk in column.chunks):
            return None
        dictionaries = [chunk.dictionary for chunk in column.chunks if chunk.has_values]
        values = pa.concat_arrays([pa.nulls(1, column.type), *dictionaries])
        query = TokenizedSql(f"SELECT {quote_identifier(self.column)}, ({self.sql})::BOOLEAN FROM dictionary")
        with suppress(duckdb.Error), closing(context.duckdb.create_cursor()) as cursor:
            cursor.register("dictionary", pa.Table.from_arrays([values], [self.column]))
            return dict(context.bind(cursor, query).fetchall())
        return None


def parse_dictionary_predicate(
    node: exp.Expr, column: PlaneColumn, context: StatementContext
) -> DictionaryPredicate | None:
    """Return the predicate for `node`, which references only `column`; None if unsupported."""
    node_types = {type(child) for child in node.walk()}
    if not (
        column.is_text and node_types & TEXT_FUNCTIONS and node_types <= TEXT_FUNCTIONS | SUPPORTED_OPERATORS
    ):
        return None
    unqualified = node.transform(
        lambda child: exp.Column(this=child.this) if type(child) is exp.Column else child
    )
    predicate = DictionaryPredicate(column.name, unqualified.sql("duckdb", comments=False))
    return None if predicate.evaluate(column, context) is None else predicate


def _build_ptree(truth_values: TruthValues, column: PlaneColumn) -> PTree:
    def select_rows(truth_value: bool | None) -> PTree:
        values = [
            value for value, result in truth_values.items() if result is truth_value and value is not None
        ]
        rows = predicates.filter_in(column, values).coalesce_false()
        return rows | column.nulls if truth_values[None] is truth_value else rows

    # The cost grows with the number of values, so only the smaller of the true and false sets is evaluated.
    results = list(truth_values.values())
    minority = results.count(True) <= results.count(False)
    minority_rows, null_rows = select_rows(minority), select_rows(None)
    majority_rows = ~(minority_rows | null_rows)
    true, false = (minority_rows, majority_rows) if minority else (majority_rows, minority_rows)
    return PTree(column.layout, true.true_program, false.true_program)
