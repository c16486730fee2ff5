"""The aggregate calls for which root counts match DuckDB's result, and their result types."""

import re
from dataclasses import dataclass

import pyarrow as pa
from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier
from ptreedb.planes import PlaneColumn
from ptreedb.planes.types import MAX_DECIMAL_PRECISION, is_timespan
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.planner.predicates import Condition, PredicateParser

# SQL name -> (function in `planes.aggregates`, parameter). A quantile's parameter comes from the call.
AGGREGATE_FUNCTIONS: dict[str, tuple[str, float | None]] = {
    **{name: (name, None) for name in ("count", "sum", "mean", "min", "max", "quantile_disc")},
    "avg": ("mean", None),
    "median": ("quantile", 0.5),
    "quantile_cont": ("quantile", None),
    "stddev": ("std", 1),
    "stddev_samp": ("std", 1),
    "stddev_pop": ("std", 0),
    "variance": ("variance", 1),
    "var_samp": ("variance", 1),
    "var_pop": ("variance", 0),
}
SHORT_FRACTION = re.compile(r"[01]|[01]?\.[0-9]{1,5}")  # With more digits, DuckDB may round to another row.
ROW_COUNT_DIGITS = 10  # A sum has at most this many more digits than its terms.
MAX_SAFE_FLOAT = 1e140  # A sum of squares of smaller values cannot overflow.


@dataclass(frozen=True)
class Aggregate:
    """An aggregate call and its original `sql`. Without `column`, it is `count(*)`."""

    sql: str
    function: str
    column: str | None = None
    parameter: float | None = None
    filter: Condition | None = None

    def __str__(self) -> str:
        return self.sql

    def get_result_type(self, column: PlaneColumn | None) -> pa.DataType | None:
        """Return the Arrow result type on `column`; None if DuckDB's result could differ."""
        if self.function == "count" or column is None:
            return pa.int64()
        type_ = column.type
        if self.function in ("min", "max", "quantile_disc"):
            return type_ if is_lossless_in_duckdb(type_) else None
        if pa.types.is_floating(type_):
            is_in_safe_range = all(abs(bound) < MAX_SAFE_FLOAT for bound in column.get_bounds() or ())
            return (
                pa.float64()
                if is_in_safe_range and (self.function != "quantile" or type_ == pa.float64())
                else None
            )
        if pa.types.is_decimal(type_):
            if type_.precision + ROW_COUNT_DIGITS > MAX_DECIMAL_PRECISION or self.function not in (
                "sum",
                "mean",
            ):
                return None
            return (
                pa.decimal128(MAX_DECIMAL_PRECISION, type_.scale) if self.function == "sum" else pa.float64()
            )
        if self.function == "sum":
            is_integral = pa.types.is_integer(type_) or pa.types.is_boolean(type_)
            return pa.decimal128(MAX_DECIMAL_PRECISION, 0) if is_integral else None
        if not pa.types.is_integer(type_):
            return None
        # For these functions DuckDB first rounds each value to a double.
        loses_precision = self.function != "mean" and any(
            abs(bound) > 2**53 for bound in column.get_bounds() or ()
        )
        return None if loses_precision else pa.float64()


def is_lossless_in_duckdb(type_: pa.DataType) -> bool:
    """Whether DuckDB reads `type_` exactly. It truncates zoned timestamps to microseconds."""
    if is_timespan(type_) or pa.types.is_nested(type_):  # DuckDB changes their type or their representation.
        return False
    return not (pa.types.is_null(type_) or (pa.types.is_timestamp(type_) and type_.tz and type_.unit == "ns"))


def is_aggregate(node: exp.Expr, context: StatementContext) -> bool:
    """Whether `node` calls any aggregate function, including one that root counts do not support."""
    if isinstance(node, exp.Anonymous):  # sqlglot does not know all of DuckDB's aggregates.
        return fold_identifier(node.name) in context.duckdb.aggregate_names
    return isinstance(node, exp.AggFunc)


def parse_aggregate(node: exp.Expr, parser: PredicateParser) -> tuple[range, Aggregate] | None:
    """Return the token span and the Aggregate of `node`; None if it is not a supported call."""
    text, condition = parser.text, None
    if type(node) is exp.Filter:
        condition, node = parser.parse_condition(node.expression.this), node.this
        if condition is None:
            return None
    if not isinstance(node, exp.AggFunc | exp.Anonymous):
        return None
    # sqlglot maps several functions to one class and omits some positions, so the call is read from tokens.
    argument = node.expressions[0] if isinstance(node, exp.Anonymous) and node.expressions else node.this
    first = argument.parts[0] if isinstance(argument, exp.Column) else argument
    start = ast.get_token_position(text, first) if isinstance(first, exp.Expr) else None
    if (
        start is None
        or text.get_word(start - 1) != "("
        or text.get_word(start - 2) not in AGGREGATE_FUNCTIONS
    ):
        return None
    name, stop = text.get_word(start - 2), text.closing_brackets[start - 1] + 1
    function, parameter = AGGREGATE_FUNCTIONS[name]
    argument_span, *others = text.split_span(text.get_bracket_span(start - 1))
    if name.startswith("quantile") and [len(other) for other in others] == [1]:
        fraction = text.tokens[others.pop().start]
        if not SHORT_FRACTION.fullmatch(fraction.text):
            return None
        parameter = float(fraction.text)
    column = parser.resolve_column(argument)
    counts_rows = name == "count" and text.get_source(argument_span) in ("*", "1")
    is_column = column is not None and len(argument_span) == 2 * len(argument.parts) - 1
    is_quantile = function.startswith("quantile")
    if others or not (counts_rows or is_column) or (is_quantile and (parameter is None or parameter > 1)):
        return None
    span = range(start - 2, text.closing_brackets[stop + 1] + 1 if condition else stop)
    aggregate = Aggregate(
        " ".join(text.get_source(span).split()),
        function,
        column.name if column else None,
        parameter,
        condition,
    )
    return (span, aggregate) if aggregate.get_result_type(column) is not None else None
