"""The VALUES of an INSERT, with each value kept in its own type.

As a query, VALUES casts each column to one type, which would round the second value of `(1), ('2.5')` to 3. A
column with several types is therefore split into one column per type, and merged after the assignment casts.

Constants reach DuckDB as Arrow strings with one cast per column, because binding each as an expression is slow.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.errors import QueryError
from ptreedb.planes.types import MAX_DECIMAL_PRECISION, get_logical_type
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.tokens import Token, TokenizedSql
from ptreedb.sql.planner.literals import DOUBLE_DIGITS, UNRESOLVED, evaluate_token, negate_number

NO_TYPE = '"NULL"'
TEMPORAL_TYPES = {"date", "time", "timestamp", "timestamptz"}
NUMBER_TYPES = ("INTEGER", "BIGINT", "DECIMAL", "DOUBLE")
INTEGER_TYPES = (("INTEGER", 2**31), ("BIGINT", 2**63), ("HUGEINT", 10**MAX_DECIMAL_PRECISION))
DIRECT_TYPES = {pa.string(): ("VARCHAR",), pa.bool_(): ("BOOLEAN",), pa.date32(): ("VARCHAR", "date")}
MAX_LITERAL_LENGTHS = {"date": len("2024-01-01"), "timestamp": len("2024-01-01 00:00:00.000000")}
MAX_FLOAT32 = 3e38

ColumnKey = tuple[int, str]  # The index of a column of the VALUES list, and a SQL type.


class ValuesList:
    """The rows of a VALUES list, separated into constants and other expressions."""

    def __init__(
        self,
        text: TokenizedSql,
        row_spans: Sequence[range],
        defaults: Sequence[str | None],
        context: StatementContext,
    ) -> None:
        """`defaults` has the SQL that the keyword DEFAULT stands for in each column."""
        self._context, self._row_count = context, len(row_spans)
        self._constants: dict[ColumnKey, dict[int, str]] = defaultdict(dict)
        self._expression_cells: list[tuple[int, int]] = []
        self.column_count = len(text.split_span(row_spans[0][1:-1]))
        expressions = []
        for row_index, row_span in enumerate(row_spans):
            spans = text.split_span(row_span[1:-1])
            if len(spans) != self.column_count:
                raise QueryError(
                    f"Row {row_index + 1} of VALUES has {len(spans)} values, but row 1 has {self.column_count}. "
                    "All rows must have the same number of values."
                )
            for column_index, span in enumerate(spans):
                if text.get_word(span.start) == "default":
                    if column_index < len(defaults) and (default := defaults[column_index]):
                        self._expression_cells.append((row_index, column_index))
                        expressions.append(default)
                elif (constant := read_constant(text, span, context)) is None:
                    self._expression_cells.append((row_index, column_index))
                    expressions.append(text.get_source(span))
                elif constant[0] != NO_TYPE:
                    self._constants[column_index, constant[0]][row_index] = constant[1]
        self.expression_query = TokenizedSql(f"VALUES ({'), ('.join(expressions or ['NULL'])})")
        """One row for each value that is not a constant. The planner resolves the tables that they read."""

    def bind_rows(
        self, planned_query: TokenizedSql, cursor: duckdb_connection.Connection
    ) -> tuple[duckdb_connection.Relation, list[int]]:
        """Return the rows with one type per column, and the VALUES column index of each of those columns.

        `planned_query` is the text of the plan for `expression_query`.
        """
        expressions = self._group_expressions(planned_query, cursor)
        filled_indexes = {index for index, _ in [*self._constants, *expressions]}
        for index in set(range(self.column_count)) - filled_indexes:
            self._constants[index, NO_TYPE] = {}
        tables = []
        if self._constants:
            arrays = [_scatter_strings(strings, self._row_count) for strings in self._constants.values()]
            cursor.register("#constants", pa.Table.from_arrays(arrays, list(map(str, range(len(arrays))))))
            casts = (
                "NULL" if type_name == NO_TYPE else f'"{number}"::{type_name}'
                for number, (_, type_name) in enumerate(self._constants)
            )
            tables.append(f'(SELECT {", ".join(casts)} FROM "#constants")')
        if expressions:
            tables.append(
                f"(VALUES ({'), ('.join(map(', '.join, zip(*expressions.values(), strict=True)))}))"
            )
        rows = self._context.bind(cursor, TokenizedSql(f"FROM {' POSITIONAL JOIN '.join(tables)}"))
        return rows, [index for index, _ in [*self._constants, *expressions]]

    def _group_expressions(
        self, text: TokenizedSql, cursor: duckdb_connection.Connection
    ) -> dict[ColumnKey, list[str]]:
        columns: dict[ColumnKey, list[str]] = defaultdict(lambda: ["NULL"] * self._row_count)
        if self._expression_cells:
            spans = text.split_span(range(1, len(text)))
            types = _infer_types(text, spans, cursor, self._context)
            for (row_index, column_index), span in zip(self._expression_cells, spans, strict=True):
                columns[column_index, types[span]][row_index] = text.get_source(span)
        return columns


def read_values_list(
    text: TokenizedSql, query: range, defaults: Sequence[str | None], context: StatementContext
) -> ValuesList | None:
    """Return the rows of `query` if it is a VALUES list with no other clause."""
    spans = text.split_span(query[1:]) if text.get_word(query.start) == "values" else []
    is_plain_list = spans and all(text.closing_brackets.get(span.start) == span[-1] for span in spans)
    return ValuesList(text, spans, defaults, context) if is_plain_list else None


def _scatter_strings(strings: Mapping[int, str], row_count: int) -> pa.Array:
    """Return an array with each string at its row index, and NULL in the other rows."""
    indexes = np.full(row_count, -1)
    indexes[list(strings)] = np.arange(len(strings))
    return text_to_arrow(list(strings.values())).take(to_arrow(indexes, indexes >= 0))


def read_constant(text: TokenizedSql, span: range, context: StatementContext) -> tuple[str, str] | None:
    """Return a constant's SQL type and a string that casts to its value; None for any other expression."""
    if len(span) > 2 and text.get_word(span[-2]) == "::":
        operand, type_name = read_constant(text, span[:-2], context), text.get_word(span[-1])
        is_text = operand and operand[0] == "VARCHAR" and type_name in TEMPORAL_TYPES
        is_number = operand and operand[0].startswith(NUMBER_TYPES) and type_name == "double"
        return (type_name, operand[1]) if operand and (is_text or is_number) else None
    first_word, value = text.get_word(span.start), evaluate_token(text.tokens[span[-1]].text, context)
    if len(span) == 2 and first_word in TEMPORAL_TYPES and type(value) is str:
        return first_word, value
    if len(span) > 1:
        value = negate_number(value) if len(span) == 2 and first_word == "-" else UNRESOLVED
    elif value is None:
        return NO_TYPE, ""
    return _format_value(value)


def _format_value(value: object) -> tuple[str, str] | None:
    """Return the SQL type of `value` as a parameter and a string that casts to it; None if DuckDB must bind it."""
    if type(value) is date and date.min < value < date.max:  # DuckDB binds the extremes as infinities.
        return "date", str(value)
    if type(value) is datetime and value.tzinfo is None and datetime.min < value < datetime.max:
        return "timestamp", str(value)
    if (
        type(value) is datetime
        and value.tzinfo
        and 1700 < value.year < 2250
        and value.utcoffset() is not None
    ):
        return "timestamptz", str(value.astimezone(UTC))
    if type(value) is str:
        return "VARCHAR", value
    if type(value) is bool:
        return "BOOLEAN", str(value)
    if type(value) is float and math.isfinite(value):
        return "DOUBLE", repr(value)
    if type(value) is int:
        return next(((name, str(value)) for name, bound in INTEGER_TYPES if abs(value) < bound), None)
    if type(value) is Decimal and value.is_finite() and abs(value.adjusted()) < MAX_DECIMAL_PRECISION:
        digits = f"{value:f}"
        if len(digits) <= MAX_DECIMAL_PRECISION:
            integer_digits, _, fraction = digits.lstrip("-").partition(".")
            return f"DECIMAL({len(integer_digits) + len(fraction)}, {len(fraction)})", digits
    return None


def convert_constant(type_name: str, string: str, field: pa.Field, is_declared: bool) -> pa.Array | None:
    """Return a result of `read_constant` as a one-element array for `field`; None if it needs an assignment cast.

    Arrow's casts from strings never round an exact type and accept only ISO dates, so one that succeeds for a
    direct conversion agrees with DuckDB.
    """
    if type_name == NO_TYPE:
        return pa.nulls(1, field.type)
    if get_logical_type(field) or not _is_direct_conversion(
        type_name.partition("(")[0], string, field.type, is_declared
    ):
        return None
    array = text_to_arrow([string])
    try:
        if field.type == pa.float32() and type_name == "DOUBLE":
            return array.cast(pa.float64()).cast(field.type) if abs(float(string)) < MAX_FLOAT32 else None
        return array if field.type == array.type else array.cast(field.type)
    except pa.ArrowInvalid:
        return None


def _is_direct_conversion(source: str, string: str, target: pa.DataType, is_declared: bool) -> bool:
    """Whether parsing `string` as `target` is equivalent to casting it from the SQL type `source`."""
    if pa.types.is_integer(target):
        return source in ("INTEGER", "BIGINT")
    if pa.types.is_floating(target):  # An inferred column widens for a value that it would round.
        return (
            source == "DECIMAL"
            or (source in NUMBER_TYPES and is_declared)
            or (source in ("INTEGER", "DOUBLE") and target == pa.float64())
        )
    if pa.types.is_decimal(target):
        # DuckDB scales a DOUBLE in floating point, which is exact for few digits.
        return source in NUMBER_TYPES and (
            source != "DOUBLE" or abs(float(string)) * 10**target.scale < 10**DOUBLE_DIGITS
        )
    if pa.types.is_timestamp(target) and target.tz:
        return source == "timestamptz" and target.unit != "ns"
    if pa.types.is_timestamp(target):  # A DATE or TIMESTAMP literal drops its excess digits before the cast.
        return source == "VARCHAR" or len(string) <= MAX_LITERAL_LENGTHS.get(source, -1)
    return source in DIRECT_TYPES.get(target, ())


def _infer_types(
    text: TokenizedSql, spans: list[range], cursor: duckdb_connection.Connection, context: StatementContext
) -> dict[range, str]:
    """Return the SQL type of each span. DuckDB binds only one span per token pattern, for speed."""
    patterns = {
        span: tuple(_get_token_pattern(text.tokens[position], context) for position in span) for span in spans
    }
    examples = {pattern: f"(typeof({text.get_source(span)}))" for span, pattern in patterns.items()}
    rows = context.bind(cursor, TokenizedSql(f"VALUES {', '.join(examples.values())}")).fetchall()
    types = {pattern: name for pattern, (name,) in zip(examples, rows, strict=True)}
    return {span: types[pattern] for span, pattern in patterns.items()}


def _get_token_pattern(token: Token, context: StatementContext) -> object:
    if token.kind == "parameter":
        value = evaluate_token(token.text, context)
        if isinstance(value, list | tuple | dict):  # The SQL type depends on the elements.
            return token.text
        return type(value), getattr(value, "tzinfo", None) is None, getattr(value, "dtype", None)
    if token.kind == "number":
        return re.sub("[0-9]", "1", token.text)
    return str if token.kind == "string" else token.text
