"""The stored Arrow types, their names in the manifest, and the units of their physical integers."""

import json
import re
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as is_

from ptreedb.common import arrow
from ptreedb.common.identifiers import quote_identifier
from ptreedb.errors import LoadError
from ptreedb.planes import nested

MAX_DECIMAL_PRECISION = 38
SECONDS_PER_DAY = 86_400
# DuckDB represents infinite dates and timestamps as these values and their negatives.
INFINITE_DATE, INFINITE_TIME = (1 << 31) - 1, (1 << 63) - 1
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
HUGEINT = pa.decimal128(MAX_DECIMAL_PRECISION, 0)

# A logical type is a SQL type that is stored as another. The manifest and a field's metadata have its name.
LOGICAL_TYPE_KEY = b"ptreedb.type"
ENUM_MEMBER = re.compile("'((?:[^']|'')*+)'")
ENUM_TYPE = re.compile(rf"ENUM\({ENUM_MEMBER.pattern}(, {ENUM_MEMBER.pattern})*\)")


def get_physical_type(type_name: str) -> pa.DataType | None:
    """Return the type that stores the logical type `type_name`; None if it is not a logical type."""
    if type_name == "uuid" or ENUM_TYPE.fullmatch(type_name):
        return pa.string()
    return HUGEINT if type_name == "hugeint" else None


def get_logical_type(field: pa.Field) -> str | None:
    """Return the name of the logical type that `field` is marked with, if any."""
    type_name = (field.metadata or {}).get(LOGICAL_TYPE_KEY, b"").decode(errors="replace")
    return type_name if get_physical_type(type_name) else None


def create_field(name: str, type_name: str) -> pa.Field:
    """Return the field for a column of the manifest."""
    metadata = {LOGICAL_TYPE_KEY: type_name} if get_physical_type(type_name) else None
    return pa.field(name, parse_type(type_name), metadata=metadata)


def get_stored_type(column: str, source_type: pa.DataType) -> pa.DataType:
    """Return the type in which `column` is stored and read back: `source_type` without its memory layout."""
    if is_.is_dictionary(source_type) or is_.is_run_end_encoded(source_type):
        return get_stored_type(column, source_type.value_type)
    if is_.is_string(source_type) or is_.is_large_string(source_type) or is_.is_string_view(source_type):
        return pa.string()
    if (
        is_.is_decimal(source_type)
        and 0 <= source_type.scale <= source_type.precision <= MAX_DECIMAL_PRECISION
    ):
        return pa.decimal128(source_type.precision, source_type.scale)
    if is_.is_float16(source_type):
        return pa.float32()
    if is_.is_date(source_type):
        return pa.date32()
    if source_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or is_.is_fixed_size_binary(
        source_type
    ):
        return pa.binary()
    if nested.is_container(source_type):
        return nested.convert_child_types(source_type, lambda field: get_stored_type(column, field.type))
    tests = is_.is_integer, is_.is_floating, is_.is_boolean, is_.is_temporal, is_.is_null
    if any(test(source_type) for test in tests):
        return source_type
    quoted = quote_identifier(column)
    cast = f"CAST({quoted} AS {'DOUBLE' if is_.is_decimal(source_type) else 'VARCHAR'})"
    raise LoadError(
        f"Column {column!r} has the type {' '.join(str(source_type).split())}, which cannot be stored. "
        f"Convert it with SELECT * REPLACE ({cast} AS {quoted}), or exclude it with EXCLUDE."
    )


def format_type(stored_type: pa.DataType) -> str:
    """Return the name of `stored_type` in the manifest: its `str`, or JSON for a nested type."""
    if not is_.is_nested(stored_type):
        return str(stored_type)
    return json.dumps(_describe_type(stored_type), ensure_ascii=False)


def _describe_type(stored_type: pa.DataType) -> Any:
    if is_.is_struct(stored_type):
        return {"struct": [[field.name, _describe_type(field.type)] for field in stored_type]}
    if is_.is_map(stored_type):
        return {"map": [_describe_type(stored_type.key_type), _describe_type(stored_type.item_type)]}
    if is_.is_fixed_size_list(stored_type):
        return {"list": _describe_type(stored_type.value_type), "size": stored_type.list_size}
    return {"list": _describe_type(stored_type.value_type)} if is_.is_list(stored_type) else str(stored_type)


def _build_type(description: Any) -> pa.DataType:
    match description:
        case {"struct": fields}:
            return pa.struct([(name, _build_type(field)) for name, field in fields])
        case {"map": [key, item]}:
            return pa.map_(_build_type(key), _build_type(item))
        case {"list": element}:
            return pa.list_(_build_type(element), description.get("size", -1))
    return parse_type(description)


@cache
def parse_type(name: str) -> pa.DataType:
    """Return the stored type whose `format_type` is `name`."""
    if name.startswith("{"):
        return _build_type(json.loads(name))
    if physical_type := get_physical_type(name):
        return physical_type
    if decimal := re.fullmatch(r"decimal128\((\d+), (\d+)\)", name):
        return pa.decimal128(*map(int, decimal.groups()))
    if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", name):
        return pa.timestamp(*zoned.groups())
    return pa.type_for_alias(name)


def is_timespan(stored_type: pa.DataType) -> bool:
    return is_.is_duration(stored_type) or is_.is_interval(stored_type)


def format_timespan(ticks: int, stored_type: pa.DataType) -> str:
    """Format the ticks of a duration or an interval as `[-]HH:MM:SS[.fraction]`, with any number of hours."""
    seconds, nanoseconds = divmod(int(abs(ticks) * get_tick_size(stored_type) * 10**9), 10**9)
    text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{nanoseconds:09}"
    return ("-" if ticks < 0 else "") + text.rstrip("0").removesuffix(".")


def is_primitive(stored_type: pa.DataType) -> bool:
    """Return whether a value of `stored_type` is one number of at most 8 bytes."""
    return is_.is_primitive(stored_type) and not (is_.is_null(stored_type) or is_.is_interval(stored_type))


def from_words(words: np.ndarray, valid: np.ndarray | None, stored_type: pa.DataType) -> pa.Array:
    """Return an array of a primitive type from int64 `words`: its integers, or the bits of float64 values."""
    if is_.is_floating(stored_type):
        values = words.view(np.float64).astype(f"f{stored_type.byte_width}", copy=False)
    else:
        values = words.astype(get_integer_dtype(stored_type), copy=False)
    return arrow.to_arrow(values, valid, stored_type)


def get_integer_dtype(stored_type: pa.DataType) -> np.dtype:
    """Return the dtype of Arrow's physical values for a boolean, integer or temporal type."""
    if is_.is_boolean(stored_type):
        return np.dtype(bool)
    return np.dtype(f"{'u' if is_.is_unsigned_integer(stored_type) else 'i'}{stored_type.byte_width}")


def get_scale(stored_type: pa.DataType) -> int:
    return stored_type.scale if is_.is_decimal(stored_type) else 0


def get_tick_size(stored_type: pa.DataType) -> Fraction:
    """Return the value of one unit of the type's physical integer; for a temporal type, in seconds."""
    if is_.is_date(stored_type):
        return Fraction(SECONDS_PER_DAY)
    if is_.is_interval(stored_type):
        return Fraction(1, TICKS_PER_SECOND["ns"])
    if is_.is_temporal(stored_type):
        return Fraction(1, TICKS_PER_SECOND[stored_type.unit])
    return Fraction(1, 10 ** get_scale(stored_type))
