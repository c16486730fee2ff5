"""Evaluate SQL constants with DuckDB's semantics.

DuckDB casts a column and a constant to a common type before comparing them, and that cast can round. Each
constant is coerced here to a value whose exact comparison gives the same result. If none is known, the
comparison is not pushed down. Python types represent SQL types as in parameters: `1.5` is a Decimal and `15e-1`
is a float.
"""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier
from ptreedb.planes.types import MAX_DECIMAL_PRECISION
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast

UNRESOLVED: Any = object()  # The result for a value that DuckDB must evaluate.

DOUBLE_DIGITS = 15  # Distinct decimals with this many digits map to distinct doubles.
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

NUMBER = re.compile(
    r"(?:(?:0|[1-9][0-9]*)(?P<point>\.[0-9]*)?|(?P<only>\.[0-9]+))(?P<power>[eE][-+]?[0-9]{1,2})?"
)
STRING = re.compile("'(?:[^']++|'')*+'")  # DuckDB concatenates strings on adjacent lines into one token.
DATE_PATTERN = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
# Python parses 24:00:00 as 00:00:00. In DuckDB it is greater than every other time.
TIME_PATTERN = r"([01][0-9]|2[0-3]):[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?"
OFFSET_PATTERN = "Z|[-+](0[0-9]|1[0-4])(:[0-5][0-9])?"
STRING_PARSERS: dict[str, tuple[re.Pattern[str], Any]] = {
    "DATE": (re.compile(DATE_PATTERN), date.fromisoformat),
    "TIME": (re.compile(TIME_PATTERN), time.fromisoformat),
    "TIMESTAMPNTZ": (re.compile(f"{DATE_PATTERN}([ T]{TIME_PATTERN})?"), datetime.fromisoformat),
    "TIMESTAMPTZ": (
        re.compile(f"{DATE_PATTERN}([ T]{TIME_PATTERN}({OFFSET_PATTERN})?)?"),
        datetime.fromisoformat,
    ),
    "DOUBLE": (re.compile("nan|-?inf(inity)?", re.IGNORECASE | re.ASCII), float),
}


@dataclass(frozen=True)
class Constant:
    """A literal or a parameter, optionally negated or cast. `offset` is its character offset.

    With `addend`, it is the sum of two integers.
    """

    sql: str
    offset: int | None = None
    is_negated: bool = False
    cast_type: str | None = None
    addend: Constant | None = None

    def __str__(self) -> str:
        if self.addend:
            return f"{replace(self, addend=None)} + {self.addend}"
        cast = f"{self.cast_type.removesuffix('NTZ')} " if self.cast_type else ""
        return f"-{self.sql}" if self.is_negated else cast + self.sql

    def evaluate(self, context: StatementContext) -> Any:
        if self.addend:
            terms = replace(self, addend=None).evaluate(context), self.addend.evaluate(context)
            # DuckDB may report a larger sum as an overflow.
            is_small = all(type(term) is int for term in terms) and sum(map(abs, terms)) < 2**31
            return sum(terms) if is_small else UNRESOLVED
        sql = self.sql if self.offset is None else context.literal_overrides.get(self.offset, self.sql)
        value = evaluate_token(sql, context)
        if self.cast_type:
            return _parse_string(value, self.cast_type, context) if type(value) is str else UNRESOLVED
        return negate_number(value) if self.is_negated else value


def parse_constant(node: exp.Expr) -> Constant | None:
    """Return the Constant for `node`; None if it is any other expression."""
    node, is_negated, cast_type = node.unnest(), False, None
    if type(node) in (exp.Add, exp.Sub):
        left, right = parse_constant(node.this), parse_constant(node.expression)
        if not (left and right) or left.addend or right.addend or left.cast_type or right.cast_type:
            return None
        return replace(left, addend=replace(right, is_negated=right.is_negated != (type(node) is exp.Sub)))
    if type(node) is exp.Neg:
        node, is_negated = node.this, True
    elif (
        type(node) is exp.Cast and ast.has_only_args(node.to, "this") and node.to.this.name in STRING_PARSERS
    ):
        node, cast_type = node.this, node.to.this.name
    if isinstance(node, exp.Literal):
        sql = "'" + node.name.replace("'", "''") + "'" if node.is_string else node.name
        return Constant(sql, node.meta.get("start"), is_negated, cast_type)
    if isinstance(node, exp.Placeholder):
        return Constant(f"${node.name}", None, is_negated, cast_type)
    if isinstance(node, exp.Null | exp.Boolean):
        return Constant(
            "NULL" if isinstance(node, exp.Null) else str(node.this).upper(), None, is_negated, cast_type
        )
    return None


def evaluate_token(token_text: str, context: StatementContext) -> Any:
    """Return the Python value of a literal or parameter token, or UNRESOLVED."""
    if token_text[0] == "'":
        return token_text[1:-1].replace("''", "'") if STRING.fullmatch(token_text) else UNRESOLVED
    if token_text[0] == "$":
        return context.parameters.get(fold_identifier(token_text[1:]), UNRESOLVED)
    if len(token_text) <= MAX_DECIMAL_PRECISION and (number := NUMBER.fullmatch(token_text)):
        if number["power"]:
            return float(token_text)
        return Decimal(token_text) if number["point"] or number["only"] else int(token_text)
    return {"null": None, "true": True, "false": False}.get(fold_identifier(token_text), UNRESOLVED)


def negate_number(value: Any) -> Any:
    if type(value) is Decimal:
        return value.copy_negate()  # Unlike `-`, it does not round.
    return -value if type(value) in (int, float) else UNRESOLVED


def coerce_constants(
    type_: pa.DataType, values: Sequence[Any], context: StatementContext
) -> list[Any] | None:
    """Coerce the constants of one comparison, BETWEEN or IN for exact comparison with `type_`.

    They are coerced together because DuckDB casts them to one type. NULLs are preserved. Return None if
    unsupported.
    """
    if values and pa.types.is_nested(type_):
        return None
    non_null = [value for value in values if value is not None]
    if pa.types.is_integer(type_) or pa.types.is_decimal(type_) or pa.types.is_floating(type_):
        if not all(map(_is_number, non_null)):
            return None
        coerced = (
            _coerce_for_float(type_, non_null)
            if pa.types.is_floating(type_)
            else _coerce_for_exact_numeric(type_, non_null)
        )
    else:
        coerced = [_coerce_for_non_numeric(type_, value, context) for value in non_null]
        if len(set(map(type, non_null))) > 1 and pa.types.is_temporal(type_):
            return None  # A string would be cast to the other constant's type, which may be more precise.
    if coerced is None or any(value is UNRESOLVED for value in coerced):
        return None
    remaining = iter(coerced)
    return [None if value is None else next(remaining) for value in values]


def _is_number(value: Any) -> bool:
    if type(value) is Decimal:
        return value.is_finite() and sum(_count_digits(value)) <= MAX_DECIMAL_PRECISION
    return type(value) is float or (type(value) is int and abs(value) < 10**MAX_DECIMAL_PRECISION)


def _count_digits(value: int | Decimal) -> tuple[int, int]:
    """Return the maximum integer digits and fraction digits of the SQL type of `value`."""
    if isinstance(value, int):
        return 10 if abs(value) < 2**31 else 20 if abs(value) < 2**63 else MAX_DECIMAL_PRECISION, 0
    return max(value.adjusted() + 1, 1), max(-int(value.as_tuple().exponent), 0)


def _coerce_for_float(type_: pa.DataType, numbers: list[Any]) -> list[float] | None:
    if any(type(number) is int and abs(number) >= 2**63 for number in numbers):
        return None  # A HUGEINT is rounded twice.
    doubles = [float(number) for number in numbers]
    if type_ == pa.float64() or float in map(type, numbers):
        return doubles
    singles = [float(np.float32(double)) for double in doubles]
    # Double rounding changes the result only if the double is halfway between two float32 values.
    is_halfway = any(np.float64(double).view(np.uint64) & (2**29 - 1) == 2**28 for double in doubles)
    return None if is_halfway else singles


def _coerce_for_exact_numeric(type_: pa.DataType, numbers: list[Any]) -> list[Any] | None:
    is_decimal = pa.types.is_decimal(type_)
    if float in map(type, numbers):  # The column is cast to DOUBLE.
        doubles = _coerce_for_float(pa.float64(), numbers)
        if doubles is None or (is_decimal and type_.precision > DOUBLE_DIGITS):
            return None
        if is_decimal:
            return [Decimal(repr(double)) if np.isfinite(double) else double for double in doubles]
        return (
            None
            if type_.bit_width == 64 and any(2**53 <= abs(double) <= 2**64 for double in doubles)
            else doubles
        )
    if not is_decimal and Decimal not in map(type, numbers):
        return numbers
    column_digits = (
        (type_.precision - type_.scale, type_.scale) if is_decimal else (len(str(2**type_.bit_width)), 0)
    )
    integer_digits, fraction_digits = map(max, zip(column_digits, *map(_count_digits, numbers), strict=True))
    return numbers if integer_digits + fraction_digits <= MAX_DECIMAL_PRECISION else None


def _coerce_for_non_numeric(type_: pa.DataType, value: Any, context: StatementContext) -> Any:
    if pa.types.is_boolean(type_):
        return value if type(value) is bool else UNRESOLVED
    if pa.types.is_string(type_) or pa.types.is_large_string(type_):
        return value if type(value) is str and not re.search("[\ud800-\udfff]", value) else UNRESOLVED
    if pa.types.is_date(type_):
        value = _parse_string(value, "DATE", context) if type(value) is str else value
        return value if type(value) is date and date.min < value < date.max else UNRESOLVED
    if pa.types.is_time(type_) and type_.unit != "ns":  # DuckDB compares no TIME with a TIME_NS.
        value = _parse_string(value, "TIME", context) if type(value) is str else value
        return value if type(value) is time and value.tzinfo is None else UNRESOLVED
    return _coerce_for_timestamp(type_, value, context) if pa.types.is_timestamp(type_) else UNRESOLVED


def _coerce_for_timestamp(type_: pa.DataType, value: Any, context: StatementContext) -> Any:
    if type(value) is str:
        value = _parse_string(value, "TIMESTAMPTZ" if type_.tz else "TIMESTAMPNTZ", context)
        if type_.unit in ("s", "ms") and value is not UNRESOLVED and value.microsecond:
            return UNRESOLVED  # It would be rounded to the column's unit.
    elif type(value) is date:
        value = datetime.combine(value, time())
    if type(value) is not datetime or not 1700 < value.year < 2250:  # Within the range of int64 nanoseconds.
        return UNRESOLVED
    if type_.tz:
        in_microseconds = type_.unit != "ns"  # DuckDB truncates nanoseconds.
        return value if value.tzinfo and in_microseconds else UNRESOLVED
    return UNRESOLVED if value.tzinfo else value


def _parse_string(text: str, sql_type: str, context: StatementContext) -> Any:
    """Cast `text` to `sql_type` if it is in ISO format; otherwise return UNRESOLVED."""
    pattern, parse = STRING_PARSERS[sql_type]
    try:
        value = parse(text) if pattern.fullmatch(text) else UNRESOLVED
    except ValueError:
        return UNRESOLVED
    if sql_type == "TIMESTAMPTZ" and value is not UNRESOLVED and value.tzinfo is None:
        return _localize_timestamp(value, context) if 1700 < value.year < 2250 else UNRESOLVED
    return value


def _localize_timestamp(local: datetime, context: StatementContext) -> datetime:
    # DuckDB has its own time zone data, and its own rule for skipped and repeated hours.
    with closing(context.duckdb.create_cursor()) as cursor:
        [(microseconds,)] = cursor.execute(f"SELECT epoch_us(TIMESTAMPTZ '{local}')").fetchall()
    return EPOCH + timedelta(microseconds=microseconds)
