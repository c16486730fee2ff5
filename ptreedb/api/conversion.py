"""Convert a result's Arrow columns to Python values, numpy, pandas and polars, without changing a value."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import time, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas
lazy import polars
lazy from pyarrow import compute

from ptreedb.errors import QueryError
from ptreedb.output.formatting import (
    contains_type,
    format_temporal,
    is_interval_or_union,
    normalize_time_zone,
)

HUGEINT = pa.decimal128(38, 0)  # How Arrow carries SQL's widest integer, such as a sum of integers.
END_OF_DAY = "24:00:00"
NANOSECONDS_PER_DAY = 86_400 * 10**9


def to_python_values(name: str, column: pa.ChunkedArray) -> list[Any]:
    with _translate_errors(name):
        if pa.types.is_time(column.type):  # The cast rejects nanoseconds, which `to_pylist` would truncate.
            column = column.cast(pa.time64("us"))
        values = normalize_time_zone(column).to_pylist()
    if pa.types.is_time(column.type) and time.min in values:  # Arrow wraps 24:00:00 to midnight.
        texts = format_temporal(column).to_pylist()
        return [text if text == END_OF_DAY else value for value, text in zip(values, texts, strict=True)]
    if pa.types.is_interval(column.type):
        return [None if value is None else _to_timedelta(value) for value in values]
    return [None if value is None else int(value) for value in values] if column.type == HUGEINT else values


def _to_timedelta(interval: pa.MonthDayNano) -> timedelta | pa.MonthDayNano:
    """Return `interval` as a timedelta, or unchanged if a timedelta cannot represent it."""
    microseconds, nanoseconds = divmod(interval.nanoseconds, 1000)
    if interval.months or nanoseconds or abs(interval.days) > timedelta.max.days // 2:
        return interval
    return timedelta(days=interval.days, microseconds=microseconds)


def to_numpy_array(name: str, column: pa.ChunkedArray) -> np.ndarray:
    if contains_type(column.type, pa.types.is_union):
        return np.fromiter(to_python_values(name, column), object)
    _check_finite_dates(name, column)
    with _translate_errors(name):
        return np.array(normalize_time_zone(column))


def to_pandas_series(name: str, column: pa.ChunkedArray) -> pandas.Series:
    if contains_type(column.type, pa.types.is_union):
        return pandas.Series(to_python_values(name, column), dtype=object)
    _check_finite_dates(name, column)
    if column.type == HUGEINT:
        try:
            column = column.cast(pa.int64())
        except pa.ArrowInvalid:
            return pandas.Series(to_python_values(name, column), dtype=object)
    if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        nullable = str(column.type).replace("uint", "UInt").replace("int", "Int").replace("bool", "boolean")
        return column.to_pandas(types_mapper=lambda _: pandas.api.types.pandas_dtype(nullable))
    with _translate_errors(name):
        return normalize_time_zone(column).to_pandas()


def to_polars_series(name: str, column: pa.ChunkedArray) -> polars.Series:
    _check_finite_dates(name, column)
    column = normalize_time_zone(column)
    if pa.types.is_interval(column.type):
        column = _convert_to_duration(name, column)
    elif pa.types.is_timestamp(column.type) and (column.type.tz or "")[-3:] in (":15", ":30", ":45"):
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))  # polars has only whole-hour offsets.
    error = QueryError(
        f"polars cannot represent column {name!r} of type {column.type}. Cast it to VARCHAR, or use arrow()."
    )
    if contains_type(column.type, is_interval_or_union):  # Checked first, because polars would panic.
        raise error
    try:
        return polars.Series(name, column)
    except polars.exceptions.PolarsError as cause:
        raise error from cause


def _check_finite_dates(name: str, column: pa.ChunkedArray) -> None:
    """Reject SQL's infinite dates and timestamps, which numpy, pandas and polars would read as a distant year."""
    type_ = column.type
    if not contains_type(type_, _has_infinity) or pa.types.is_union(type_):
        return
    if _has_infinity(type_):
        infinity = 2 ** (type_.bit_width - 1) - 1
        if any(bound.value in (infinity, -infinity) for bound in compute.min_max(column).values()):
            raise QueryError(
                f"Column {name!r} has an infinite date or timestamp, which Python's types cannot hold. "
                "Cast it to VARCHAR, filter with isfinite(), or use arrow()."
            )
    elif pa.types.is_struct(type_):
        for field_values in column.flatten():
            _check_finite_dates(name, field_values)
    else:
        lists = column.cast(pa.list_(type_.field(0))) if pa.types.is_map(type_) else column
        _check_finite_dates(name, compute.list_flatten(lists))


def _has_infinity(type_: pa.DataType) -> bool:
    # The largest nanosecond timestamp is a valid date: `pandas.Timestamp.max`.
    return pa.types.is_date(type_) or (pa.types.is_timestamp(type_) and type_.unit != "ns")


def _convert_to_duration(name: str, column: pa.ChunkedArray) -> pa.Array:
    intervals = column.to_pylist()
    if any(interval and interval.months for interval in intervals):
        raise QueryError(
            f"Column {name!r} has an interval with months, which is no fixed duration. "
            "Cast it to VARCHAR, or use arrow()."
        )
    durations = [
        interval and interval.days * NANOSECONDS_PER_DAY + interval.nanoseconds for interval in intervals
    ]
    with _translate_errors(name):
        if any(duration and duration % 1000 for duration in durations):
            return pa.array(durations, pa.duration("ns"))
        return pa.array([duration and duration // 1000 for duration in durations], pa.duration("us"))


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OverflowError, ValueError, KeyError, pa.ArrowException:  # KeyError: an unknown time zone.
        raise QueryError(
            f"Column {name!r} has a value that Python's types cannot hold. Use arrow()."
        ) from None
