"""Conversion of literals to ranges of a column's ordinals.

The ordinals that equal a literal form a half-open range. It is empty if the column's type cannot represent the
literal, and then still separates the smaller values from the larger ones. As in DuckDB, NaN is the maximum.
"""

import datetime as dt
import math
import re
import reprlib
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.errors import QueryError
from ptreedb.planes import intervals, types
from ptreedb.planes.chunk import Ordinal
from ptreedb.planes.column import PlaneColumn
from ptreedb.planes.encoding import float_to_ordinal

Number = int | float | Decimal | Fraction

# Magnitudes that exceed every stored integer and every finite float.
INTEGER_LIMIT = 1 << 200
FLOAT_LIMIT = 10**400
EPOCH = dt.datetime(1970, 1, 1)
MICROSECOND = dt.timedelta(microseconds=1)
NUMPY_UNIT_SECONDS = {"W": 604_800, "D": 86_400, "h": 3600, "m": 60} | {
    unit: Fraction(1, ticks) for unit, ticks in types.TICKS_PER_SECOND.items()
}


def find_ordinal_range(
    column: PlaneColumn, value: Any, exact: bool = False
) -> tuple[Ordinal, Ordinal] | None:
    """Return the first ordinal that is at least `value` and the first that is greater, or None for NULL.

    As in DuckDB, a number is rounded to the type of a float column, and an integer or decimal column is rounded
    to float64 for comparison with a float. If `exact`, nothing is rounded, and a number may denote a temporal
    value in the column's unit.
    """
    column.require_scalar("comparisons")
    value = _unwrap_scalar(value)
    if value is None or pa.types.is_null(column.type):
        return None
    if column.is_text:
        if not isinstance(value, str):
            raise _make_type_error(column, value, "a string")
        text = value.encode(errors="surrogatepass")
        return text, text + b"\0"
    if column.is_binary:
        if not isinstance(value, bytes | bytearray):
            raise _make_type_error(column, value, "bytes")
        return bytes(value), bytes(value) + b"\0"
    if pa.types.is_temporal(column.type) and not (exact and isinstance(value, Number)):
        return _find_integer_range(_to_seconds(column, value) / types.get_tick_size(column.type))
    if not isinstance(value, Number):
        raise _make_type_error(
            column, value, "True or False" if pa.types.is_boolean(column.type) else "a number"
        )
    number = _to_rational(value)
    if column.is_float:
        return _find_float_range(number if exact else _round_to_type(number, column.type))
    scale = 10 ** types.get_scale(column.type)
    if not isinstance(number, float):
        return _find_integer_range(number * scale)
    if not abs(number) < INTEGER_LIMIT:
        return _find_integer_range(-INTEGER_LIMIT if number < 0 else INTEGER_LIMIT)
    if exact:
        return _find_integer_range(Fraction(number) * scale)
    return _find_first_key(number, scale), _find_first_key(math.nextafter(number, math.inf), scale)


def to_exact_number(column: PlaneColumn, value: Any) -> Fraction:
    """Return the finite literal `value` as a number in the column's units."""
    value = _unwrap_scalar(value)
    if pa.types.is_temporal(column.type) and value is not None and not isinstance(value, Number):
        return _to_seconds(column, value) / types.get_tick_size(column.type)
    number = _to_rational(value) if isinstance(value, Number) else math.nan
    if isinstance(number, float) and not math.isfinite(number):
        raise _make_type_error(column, value, "a finite number")
    return Fraction(number)


def _unwrap_scalar(value: Any) -> Any:
    """Return the Python value of a numpy or Arrow scalar. Their missing values, and pandas', become None."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def _to_rational(number: Number) -> int | float | Fraction:
    if not isinstance(number, Decimal):
        return number
    if not number.is_finite():
        return math.nan if number.is_nan() else float(number)
    if number and abs(number.adjusted()) > 400:  # Expanding it could exhaust memory.
        magnitude = Fraction(FLOAT_LIMIT) if number.adjusted() > 0 else Fraction(1, FLOAT_LIMIT)
        return magnitude if number > 0 else -magnitude
    return Fraction(number)


def _find_integer_range(number: int | Fraction) -> tuple[int, int]:
    return math.ceil(number), math.floor(number) + 1


def _find_float_range(number: int | float | Fraction) -> tuple[int, int]:
    nearest = _to_nearest_float(number)
    ordinal = float_to_ordinal(nearest)
    return ordinal + 1 if nearest < number else ordinal, ordinal if nearest > number else ordinal + 1


def _to_nearest_float(number: int | float | Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _round_to_type(number: int | float | Fraction, float_type: pa.DataType) -> int | float | Fraction:
    """Return the nearest value of `float_type`, or `number` itself if that would overflow."""
    nearest = _to_nearest_float(number)
    if pa.types.is_float32(float_type):
        with np.errstate(over="ignore"):
            nearest = float(np.float32(nearest))
    return nearest if math.isfinite(nearest) else number


def _find_first_key(value: float, scale: int) -> int:
    """Return the smallest integer that, divided by `scale` and rounded to float64, is at least `value`."""
    midpoint = (Fraction(value) + Fraction(math.nextafter(value, -math.inf))) / 2
    key = math.ceil(midpoint * scale)
    return key + 1 if key / scale < value else key


def _to_seconds(column: PlaneColumn, value: Any) -> Fraction:
    """Return the seconds from the Unix epoch to `value` or, for a time column, from midnight."""
    if types.is_timespan(column.type):
        return _to_timespan_seconds(column, value)
    python_type: Any = dt.time if pa.types.is_time(column.type) else dt.date
    expected = (
        "a time such as '13:30:00'"
        if python_type is dt.time
        else "a date or a datetime, such as '2025-01-31'"
    )
    nanoseconds = getattr(value, "nanosecond", 0)  # A pandas Timestamp is more precise than a datetime.
    parsed = value
    if isinstance(value, np.datetime64):
        truncated = value.astype("M8[us]")
        parsed, nanoseconds = truncated.item(), int((value - truncated) / np.timedelta64(1, "ns"))
    elif isinstance(value, str):
        try:
            parsed = (dt.datetime if pa.types.is_timestamp(column.type) else python_type).fromisoformat(value)
        except ValueError:
            raise _make_type_error(column, value, expected) from None
        if getattr(column.type, "unit", None) == "ns":
            fraction = re.search(r"[.,]\d{6}(\d{1,3})", value)
            nanoseconds = int(fraction[1].ljust(3, "0")) if fraction else 0
    if not isinstance(parsed, python_type) or (python_type is dt.time and parsed.tzinfo):
        raise _make_type_error(column, value, expected)
    if python_type is dt.time:
        parsed = dt.datetime.combine(EPOCH, parsed)
        if isinstance(value, str) and value.removeprefix("T").startswith("24"):
            parsed += dt.timedelta(days=1)  # fromisoformat parses 24:00 as 00:00.
    elif isinstance(parsed, dt.datetime):
        parsed = dt.datetime.combine(parsed.date(), parsed.timetz())
    else:
        parsed = dt.datetime.combine(parsed, dt.time())
    zone = getattr(column.type, "tz", None)
    if zone and not parsed.tzinfo:
        parsed = parsed.replace(tzinfo=_parse_time_zone(zone))
    elif parsed.tzinfo and not zone:
        parsed = parsed.astimezone().replace(tzinfo=None)  # As in DuckDB, the column is in local time.
    elapsed = parsed - (EPOCH.replace(tzinfo=dt.UTC) if zone else EPOCH)
    return Fraction(elapsed // MICROSECOND * 1000 + nanoseconds, 10**9)


def _to_timespan_seconds(column: PlaneColumn, value: Any) -> Fraction:
    if isinstance(value, pa.MonthDayNano):
        days = value.months * intervals.DAYS_PER_MONTH + value.days
        return Fraction(days * intervals.NANOSECONDS_PER_DAY + value.nanoseconds, 10**9)
    if isinstance(value, dt.timedelta):  # A pandas Timedelta also has nanoseconds.
        nanoseconds = value.microseconds * 1000 + getattr(value, "nanoseconds", 0)
        return value.days * types.SECONDS_PER_DAY + value.seconds + Fraction(nanoseconds, 10**9)
    if isinstance(value, np.timedelta64):
        unit, multiplier = np.datetime_data(value.dtype)
        if unit in NUMPY_UNIT_SECONDS:
            return int(value.astype(np.int64)) * multiplier * Fraction(NUMPY_UNIT_SECONDS[unit])
    raise _make_type_error(column, value, "a timedelta")


def _parse_time_zone(name: str) -> dt.tzinfo | None:
    return dt.datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else zoneinfo.ZoneInfo(name)


def _make_type_error(column: PlaneColumn, value: Any, expected: str) -> QueryError:
    formatted = reprlib.repr(value).splitlines()[0]
    return QueryError(
        f"Column {column.name!r} has type {column.type} and cannot be compared with {formatted}. Pass {expected}."
    )
