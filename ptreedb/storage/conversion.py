"""Convert new values to a column's type, without losing information."""

import uuid
from bisect import bisect_left
from collections.abc import Sequence

import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.errors import LoadError
from ptreedb.planes import types, widening
from ptreedb.storage.manifest import ColumnEntry

INTEGER_DECIMAL_METADATA = {b"ptreedb": b"integers"}
"""Marks a decimal field that holds integers, for which Arrow has no 128-bit type. Its column starts as int64."""


def choose_type_name(field: pa.Field) -> str:
    """Return the type name of a new column for the values of `field`."""
    stored_type = types.get_stored_type(field.name, field.type)
    if (logical_type := types.get_logical_type(field)) and types.get_physical_type(
        logical_type
    ) == stored_type:
        return logical_type
    return (
        "int64"
        if INTEGER_DECIMAL_METADATA.items() <= (field.metadata or {}).items()
        else types.format_type(stored_type)
    )


def normalize_values(column: ColumnEntry, values: pa.Array) -> pa.Array:
    """Validate the values of a UUID or ENUM column, and return them in canonical form."""
    if column.type_name == "uuid":
        return _normalize_uuids(column, values)
    if types.ENUM_TYPE.fullmatch(column.type_name):
        members = {member.replace("''", "'") for member in types.ENUM_MEMBER.findall(column.type_name)}
        for value in values.unique().drop_null().to_pylist():
            if value not in members:
                raise _make_value_error(column.name, column.type_name, value)
    return values


def normalize_batch(columns: Sequence[ColumnEntry], batch: pa.RecordBatch) -> pa.RecordBatch:
    """Apply `normalize_values` to a batch that has the types of `columns`."""
    for index, column in enumerate(columns):
        if types.get_physical_type(column.type_name):
            batch = batch.set_column(index, batch.field(index), normalize_values(column, batch.column(index)))
    return batch


def cast_to_declared_type(table_name: str, column: ColumnEntry, values: pa.Array) -> pa.Array:
    """Return `values` in the type of `column`, or raise a LoadError that names the first that does not fit."""
    column_type = types.parse_type(column.type_name)
    if (result := _try_cast(values, column_type)) is not None:
        return result
    index = bisect_left(
        range(len(values)), True, key=lambda last: _try_cast(values[: last + 1], column_type) is None
    )
    value = values[index : index + 1].to_string(skip_new_lines=True)[1:-1]
    raise LoadError(
        f"Column {column.name!r} of table {table_name!r} is declared as {column.type_name}, which cannot hold "
        f"{value:.80} ({values.type}). Correct the value, or change the type with ALTER TABLE."
    )


def _try_cast(values: pa.Array, column_type: pa.DataType) -> pa.Array | None:
    """Cast losslessly, except that a floating-point type rounds floats and decimals that are within its range."""
    if (result := widening.cast_losslessly(values, column_type)) is not None:
        return result
    is_fractional = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
    if not (is_fractional and pa.types.is_floating(column_type)):
        return None
    doubles = values.cast(pa.string()).cast(pa.float64())  # Arrow's direct cast of a decimal rounds twice.
    rounded = doubles.cast(column_type)
    return rounded if pc.is_inf(rounded).equals(pc.is_inf(doubles)) else None


def _normalize_uuids(column: ColumnEntry, values: pa.Array) -> pa.Array:
    """Return each UUID in lower case with hyphens, so that equal UUIDs are equal strings."""
    normalized = []
    for value in values.to_pylist():
        try:
            normalized.append(None if value is None else str(uuid.UUID(str(value))))
        except ValueError:
            raise _make_value_error(column.name, "UUID", value) from None
    return pa.array(normalized, pa.string())


def _make_value_error(column_name: str, type_name: str, value: object) -> LoadError:
    return LoadError(
        f"Column {column_name!r} is {type_name:.200}, which cannot hold {value!r:.80}. Correct the value."
    )
