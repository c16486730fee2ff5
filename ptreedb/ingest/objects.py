"""Convert a column of Python objects or a numpy array to Arrow without changing a value.

`pyarrow.array` infers a type from the first values and coerces later ones: a number after a date becomes a date,
and a datetime after a date loses its time. The types are therefore checked first. A column that has no common
type raises TypeError, ValueError or an error of Arrow's.
"""

from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_arrow

# Values of one kind can share a column. A subclass precedes its base class.
_KINDS = {
    "boolean": bool | np.bool_,
    "duration": timedelta | np.timedelta64,
    "number": int | float | Decimal | np.number,
    "datetime": date | np.datetime64,
    "time": time,
    "text": str,
    "binary": bytes | bytearray,
    "list": list | tuple | set | frozenset | np.ndarray,
    "mapping": dict,
}
_MAX_DEPTH = 32
_MAX_STRUCT_FIELDS = 200  # Dicts with more distinct keys are a map.
_MISSING_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")
_DATETIME_UNITS = (
    dict.fromkeys("YMW", "D") | dict.fromkeys("hm", "s") | dict.fromkeys(("ps", "fs", "as"), "ns")
)
_DURATION_UNITS = dict.fromkeys("WDhm", "s") | dict.fromkeys(("ps", "fs", "as"), "ns")


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT, pandas.NA or masked."""
    if isinstance(value, Decimal):
        return value.is_nan()
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return type(value).__name__ in _MISSING_TYPE_NAMES


def format_objects(values: Iterable[object]) -> pa.Array | pa.ChunkedArray:
    """Return the text of each value."""
    texts = [None if is_missing(value) else str(value) for value in values]
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.string())


def convert_numpy_array(values: np.ndarray) -> pa.Array | pa.ChunkedArray:
    """Convert a 1-D array, which may be masked or big-endian."""
    if values.dtype.kind in "OUT":
        return convert_objects(values.tolist())
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if type(values) is np.ndarray and values.dtype.char in "?bBhHiIlLqQefd":
        return to_arrow(values)
    if values.dtype.kind in "Mm":
        unit, _ = np.datetime_data(values.dtype)  # Arrow ignores the multiplier of a unit such as 10s.
        units = _DATETIME_UNITS if values.dtype.kind == "M" else _DURATION_UNITS
        converted = values.astype(f"{values.dtype.kind}8[{units.get(unit, unit)}]")
        if not np.array_equal(converted.astype(values.dtype), values, equal_nan=True):
            raise ValueError(f"{values.dtype} does not fit {converted.dtype}")
        values = converted
    return pa.array(values)


def convert_objects(objects: Iterable[Any], depth: int = 0) -> pa.Array | pa.ChunkedArray:
    """Convert Python objects. NaN is a value among numbers, and NULL among other kinds."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"nested over {_MAX_DEPTH} levels deep")
    values = list(objects)
    types = set(map(type, values)) - {type(None)}
    if types in ({float}, {str}, {bool}):
        return pa.array(values)
    if not all(issubclass(type_, int | float | np.integer | np.floating) for type_ in types) or bool in types:
        values = [None if is_missing(value) else value for value in values]
        types = set(map(type, values)) - {type(None)}
    kinds = {next((kind for kind in _KINDS if issubclass(type_, _KINDS[kind])), "other") for type_ in types}
    if len(kinds) > 1:
        raise TypeError(f"mixed kinds: {kinds}")
    if kinds == {"number"}:
        return _convert_numbers(values, types)
    if kinds == {"datetime"}:
        return _convert_datetimes(values, types)
    if kinds == {"duration"} and any(getattr(value, "nanoseconds", 0) for value in values):
        return pa.array(values, pa.duration("ns"))  # Inference truncates a pandas Timedelta.
    if kinds == {"list"}:
        return _convert_lists(values, depth)
    if kinds == {"mapping"}:
        return _convert_dicts(values, depth)
    if kinds == {"time"} and any(value and value.tzinfo for value in values):
        raise TypeError("Arrow has no time with a zone")
    return pa.array(values)


def _convert_lists(values: list[Any], depth: int) -> pa.Array:
    lists = [value for value in values if value is not None]
    is_numpy = all(type(value) is np.ndarray and value.ndim == 1 for value in lists)
    if is_numpy and len({value.dtype for value in lists}) == 1 and lists[0].dtype != object:
        elements = convert_numpy_array(np.concatenate(lists))
    else:
        elements = convert_objects(chain.from_iterable(lists), depth + 1)
    return pa.LargeListArray.from_arrays(_get_offsets(values), elements, mask=_get_null_mask(values))


def _convert_dicts(values: list[Any], depth: int) -> pa.Array:
    """Return structs if the keys are few and all text, and otherwise maps."""
    dicts, mask = [value for value in values if value is not None], _get_null_mask(values)
    names = dict.fromkeys(chain.from_iterable(dicts))
    if 0 < len(names) <= _MAX_STRUCT_FIELDS and all(isinstance(name, str) for name in names):
        fields = [
            convert_objects([value.get(name) if value else None for value in values], depth + 1)
            for name in names
        ]
        return pa.StructArray.from_arrays(fields, list(names), mask=mask)
    keys = convert_objects(chain.from_iterable(dicts), depth + 1) if names else pa.nulls(0, pa.string())
    items = convert_objects(chain.from_iterable(value.values() for value in dicts), depth + 1)
    return pa.MapArray.from_arrays(_get_offsets(values).cast(pa.int32()), keys, items, mask=mask)


def _get_offsets(values: list[Any]) -> pa.Array:
    return to_arrow(np.cumsum([0, *(0 if value is None else len(value) for value in values)]))


def _get_null_mask(values: list[Any]) -> pa.Array:
    return to_arrow(np.array([value is None for value in values]))


def _convert_numbers(values: list[Any], types: set[type]) -> pa.Array:
    if len(types) > 1:
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    non_null = [value for value in values if value is not None]
    if Decimal not in types:
        try:
            return pa.array(values)
        except OverflowError, pa.ArrowInvalid:
            pass  # An integer exceeds int64, or exceeds 53 bits in a column that has floats.
    decimals = [None if value is None else Decimal(str(value)) for value in values]
    if all(value is None or value.is_finite() for value in decimals):
        if pa.types.is_decimal128((result := pa.array(decimals)).type):
            return result
    elif all(Decimal(repr(float(value))) == Decimal(str(value)) for value in non_null):
        return pa.array([None if value is None else float(value) for value in values])
    raise ValueError("neither DECIMAL nor DOUBLE holds these numbers")


def _convert_datetimes(values: list[Any], types: set[type]) -> pa.Array:
    if types == {date}:
        return pa.array(values)
    if np.datetime64 in types:
        if len(types) > 1:
            raise TypeError("numpy and Python datetimes")
        return convert_numpy_array(np.array(values, "M8"))
    values = [datetime.combine(value, time()) if type(value) is date else value for value in values]
    if len({value.utcoffset() is None for value in values if value}) > 1:
        raise TypeError("naive and aware datetimes")
    result = pa.array(values)
    if any(getattr(value, "nanosecond", 0) for value in values):  # Inference truncates a pandas Timestamp.
        return pa.array(values, pa.timestamp("ns", result.type.tz))
    return result
