"""Lossless type widening on append, without rewriting planes.

Appended values are cast to the column's type if the cast round-trips. Otherwise the column's type widens. A chunk
of the narrower type keeps its codes, and only its encoding is recomputed when it is opened.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as is_

from ptreedb.common import arrow
from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import LoadError
from ptreedb.planes import intervals, nested, types
from ptreedb.planes.chunk import Chunk
from ptreedb.planes.column import PlaneColumn
from ptreedb.planes.encoding import (
    encode_values,
    widen_encoding,
)

DECIMAL_PRECISIONS = 18, types.MAX_DECIMAL_PRECISION


def cast_losslessly(values: pa.Array, target_type: pa.DataType) -> pa.Array | None:
    """Return `values` cast to the stored type `target_type`, or None if the cast would lose information.

    A float and a decimal are equal if they have the same decimal representation, such as 0.1.
    """
    if values.type == target_type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target_type)
    if _get_family(values.type) != _get_family(target_type):
        return None
    if is_.is_nested(target_type):
        return _cast_nested(values, target_type)
    if is_.is_interval(values.type) or is_.is_interval(target_type):
        return _cast_interval(values, target_type)
    try:
        result = _cast_values(values, target_type)
        round_trip = _cast_values(result, values.type)
    except pa.ArrowInvalid:
        return None
    if is_.is_floating(values.type):
        before, after = (_to_floats(each.drop_null()) for each in (values, round_trip))
        return result if np.array_equal(before, after, equal_nan=True) else None
    return result if round_trip.equals(values) else None


def _cast_nested(values: pa.Array, target_type: pa.DataType) -> pa.Array | None:
    """Cast element by element. The fields of a struct are matched by name."""
    valid, (lengths, children) = arrow.get_validity(values), nested.split_array(values)
    if is_.is_struct(target_type) and values.type.names != target_type.names:
        by_name = dict(zip(map(fold_identifier, values.type.names), children, strict=True))
        names = list(map(fold_identifier, target_type.names))
        if len(by_name) < len(children) or not by_name.keys() <= set(names):
            return None
        children = [by_name.get(name, pa.nulls(len(values))) for name in names]
    valid_lengths = lengths if valid is None else lengths[valid]
    if is_.is_fixed_size_list(target_type) and (valid_lengths != target_type.list_size).any():
        return None
    children = list(map(cast_losslessly, children, nested.list_child_types(target_type), strict=True))
    if any(child is None for child in children):
        return None
    return nested.build_array(target_type, valid, lengths, children)


def _cast_interval(values: pa.Array, target_type: pa.DataType) -> pa.Array | None:
    """Cast a duration to an interval or the reverse. An interval with months is not a duration."""
    valid = arrow.get_validity(values)
    factor = types.get_tick_size(values.type) / types.get_tick_size(target_type)
    try:
        if is_.is_interval(target_type):
            ticks = np.where(True if valid is None else valid, arrow.to_numpy(values, np.int64), 0)
            return intervals.from_nanoseconds(ticks.astype(object) * factor.numerator, valid)
        parts = intervals.split_intervals(values)
        totals = intervals.to_nanoseconds(parts)
        if parts["months"].any() or (totals % factor.denominator).any():
            return None
        return arrow.to_arrow((totals // factor.denominator).astype(np.int64), valid, target_type)
    except OverflowError:
        return None


def widen_values(column: PlaneColumn, values: pa.Array) -> pa.Array:
    """Return `values` in a type that also holds the values of `column`. Raise `LoadError` if there is none."""
    if (result := _cast_to_common_type(column, values)) is not None:
        return result
    # One unparsable cell turns a file's whole column into text, so report that cell.
    convert = (
        _parse_texts
        if is_.is_string(values.type) and _parse_texts(column, values) is None
        else _cast_to_common_type
    )
    index = bisect_left(
        range(len(values)), True, key=lambda last: convert(column, values[: last + 1]) is None
    )
    value = values[index : index + 1]
    column_family, value_family = _get_family(column.type), _get_family(values.type)
    if column_family == value_family:
        cause = "no type holds both it and the column's other values exactly"
    else:
        cause = f"the column holds {column_family}, not {value_family}"
    has_text_cast = not (
        is_.is_nested(value.type) or is_.is_binary(value.type) or is_.is_interval(value.type)
    )
    formatted = value.cast(pa.string())[0].as_py() if has_text_cast else str(value[0])
    raise LoadError(
        f"Column {column.name!r} of table {column.layout.table!r} is {column.type}, and cannot take the "
        f"value {formatted!r:.80} ({values.type}): {cause}. Correct the value, or cast it to the column's type."
    )


def list_common_types(stored_types: list[pa.DataType]) -> list[pa.DataType]:
    """Return the types that may hold values of all `stored_types`, in order of preference.

    Whether one does depends on the values, so test them with `cast_losslessly`.
    """
    if len({_get_family(type_) for type_ in stored_types}) > 1 or not all(
        map(_is_ordered_scalar, stored_types)
    ):
        return []
    if is_.is_temporal(stored_types[0]):
        return sorted(stored_types, key=types.get_tick_size)
    scale = max(map(types.get_scale, stored_types))
    exact = pa.decimal128(types.MAX_DECIMAL_PRECISION, scale)
    if all(map(is_.is_integer, stored_types)):
        return [max(stored_types, key=lambda type_: type_.bit_width), pa.int64(), exact]
    if not any(map(is_.is_floating, stored_types)):
        return [*(pa.decimal128(size, scale) for size in DECIMAL_PRECISIONS if size >= scale), pa.float64()]
    return [
        pa.float64(),
        exact,
        pa.decimal128(types.MAX_DECIMAL_PRECISION, max(scale, DECIMAL_PRECISIONS[0])),
    ]


def _is_ordered_scalar(type_: pa.DataType) -> bool:
    tests = is_.is_integer, is_.is_floating, is_.is_decimal128, is_.is_temporal
    return any(test(type_) for test in tests)


def _cast_to_common_type(column: PlaneColumn, values: pa.Array) -> pa.Array | None:
    common_type = _find_common_type(column.type, column.chunks, values)
    return None if common_type is None else cast_losslessly(values, common_type)


def _find_common_type(narrow: pa.DataType, chunks: Sequence[Chunk], values: pa.Array) -> pa.DataType | None:
    """Return a type that holds `values` and `chunks`, which have the type `narrow`."""
    chunks = [chunk for chunk in chunks if chunk.has_values]
    if is_.is_nested(narrow) and _get_family(narrow) == _get_family(values.type):
        return _find_common_nested_type(narrow, chunks, values)
    for wide in narrow, *_list_wider_types(narrow, values):
        holds_chunks = all(widen_encoding(chunk.encoding, narrow, wide) for chunk in chunks)
        if holds_chunks and cast_losslessly(values, wide) is not None:
            return wide
    return None


def _find_common_nested_type(
    narrow: pa.DataType, chunks: Sequence[Any], values: pa.Array
) -> pa.DataType | None:
    """Widen the type of each child. A struct gains the new fields of `values` at its end."""
    _, children = nested.split_array(values)
    if not is_.is_struct(narrow):
        pages = [page for chunk in chunks for page in chunk.pages]
        if (element := _find_common_type(narrow.field(0).type, pages, children[0])) is None:
            return None
        if is_.is_map(narrow):
            return pa.map_(*nested.list_child_types(element))
        return pa.list_(element, getattr(narrow, "list_size", -1))
    new_fields = {
        fold_identifier(field.name): (field, child)
        for field, child in zip(values.type, children, strict=True)
    }
    fields = []
    for index, field in enumerate(narrow):
        _, child = new_fields.pop(fold_identifier(field.name), (None, pa.nulls(0)))
        if (wide := _find_common_type(field.type, [chunk.fields[index] for chunk in chunks], child)) is None:
            return None
        fields.append(field.with_type(wide))
    return pa.struct([*fields, *(field for field, _ in new_fields.values())])


def _parse_texts(column: PlaneColumn, texts: pa.Array) -> pa.Array | None:
    try:
        return texts.cast(pa.float64() if _get_family(column.type) == "numbers" else column.type)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def _list_wider_types(narrow: pa.DataType, values: pa.Array) -> list[pa.DataType]:
    """Return the candidate types that are wider than `narrow`, in order of preference."""
    if is_.is_null(narrow):
        return [values.type]
    if is_.is_interval(narrow):
        return []
    if is_.is_duration(narrow):
        durations = pa.duration("us"), pa.duration("ns")
        return [wide for wide in durations if types.get_tick_size(wide) < types.get_tick_size(narrow)]
    if is_.is_temporal(narrow):
        zone = getattr(narrow, "tz", None)
        finer = [
            pa.time64(unit) if is_.is_time(narrow) else pa.timestamp(unit, zone) for unit in ("us", "ns")
        ]
        return [wide for wide in finer if types.get_tick_size(wide) < types.get_tick_size(narrow)]
    if is_.is_floating(narrow):
        return [pa.float64()]
    scale = max(types.get_scale(narrow), _find_scale(values))
    max_decimal = pa.decimal128(types.MAX_DECIMAL_PRECISION, scale)
    if is_.is_decimal(narrow):
        precisions = [size for size in DECIMAL_PRECISIONS if size - scale >= narrow.precision - narrow.scale]
        return [*(pa.decimal128(size, scale) for size in precisions), max_decimal, pa.float64()]
    if is_.is_integer(narrow):
        if scale or is_.is_floating(values.type):
            return [pa.int64(), pa.float64(), max_decimal]
        return [pa.int64(), max_decimal]
    return []


def _find_scale(values: pa.Array) -> int:
    if is_.is_floating(values.type):
        return encode_values(values).encoding.digits
    return types.get_scale(values.type)


def _get_family(stored_type: pa.DataType) -> str:
    """Return the name of the type's family. Values are cast only within a family."""
    if is_.is_date(stored_type) or is_.is_timestamp(stored_type):
        return (
            "timestamps with a time zone" if getattr(stored_type, "tz", None) else "local dates or timestamps"
        )
    if is_.is_time(stored_type):
        return "times of day"
    if types.is_timespan(stored_type):
        return "durations"
    if is_.is_nested(stored_type):
        return "structs" if is_.is_struct(stored_type) else "maps" if is_.is_map(stored_type) else "lists"
    return {
        pa.string(): "text",
        pa.binary(): "binary data",
        pa.bool_(): "booleans",
        pa.null(): "only NULL",
    }.get(stored_type, "numbers")


def _cast_values(values: pa.Array, target_type: pa.DataType) -> pa.Array:
    # Arrow's direct casts use a float's binary expansion, and an integer's type range instead of its value.
    to_decimal, from_decimal = is_.is_decimal(target_type), is_.is_decimal(values.type)
    via_text = is_.is_floating(target_type) if from_decimal else to_decimal
    return (values.cast(pa.string()) if via_text else values).cast(target_type)


def _to_floats(values: pa.Array) -> np.ndarray:
    return arrow.to_numpy(values, f"f{values.type.byte_width}")
