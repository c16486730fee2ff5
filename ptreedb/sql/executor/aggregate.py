"""Execute an AggregateScan on the bit planes and return the result as an Arrow table."""

import struct
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from ptreedb.planes import aggregates as planes
from ptreedb.planes.groups import find_groups
from ptreedb.ptree import PTree
from ptreedb.sql.context import StatementContext
from ptreedb.sql.plan import AggregateScan
from ptreedb.sql.planner.aggregates import is_lossless_in_duckdb
from ptreedb.sql.planner.predicates import PushdownUnsupported, evaluate_condition
from ptreedb.storage import Snapshot

MAX_GROUPS = 16


def get_aggregate_column_name(index: int) -> str:
    """Return the column name of the aggregate at `index` in the rewritten query."""
    return f"#{index + 1}"


def has_few_groups(snapshot: Snapshot, keys: Sequence[str]) -> bool:
    columns = [snapshot.get_column(key) for key in keys]
    if not all(is_lossless_in_duckdb(column.type) and not column.name.startswith("#") for column in columns):
        return False
    return not columns or find_groups(columns, ~snapshot.rows, MAX_GROUPS) is not None  # Reads only metadata.


def compute_aggregate_table(
    scan: AggregateScan, rows: PTree, context: StatementContext, schema: pa.Schema | None = None
) -> pa.Table:
    """Return one row for each group in `rows`. With `schema`, cast the columns to it."""
    snapshot = context.get_snapshot(scan.table)
    keys, group_rows = list[pa.Array](), None
    if scan.keys:
        if (groups := find_groups([snapshot.get_column(key) for key in scan.keys], rows, MAX_GROUPS)) is None:
            raise PushdownUnsupported
        keys, group_rows = groups
    columns: dict[int, pa.Array] = {}
    for condition in {aggregate.filter for aggregate in scan.aggregates}:
        requested, types = {}, []
        for index, aggregate in enumerate(scan.aggregates):
            if aggregate.filter == condition:
                column = None if aggregate.column is None else snapshot.get_column(aggregate.column)
                requested[index] = planes.Aggregate(aggregate.function, column, aggregate.parameter)
                types.append(aggregate.get_result_type(column))
        if any(type_ is None for type_ in types):
            raise PushdownUnsupported
        filtered_rows = rows & evaluate_condition(condition, snapshot, context) if condition else rows
        if group_rows is None:
            by_group = [planes.compute_aggregates(filtered_rows, list(requested.values()))]
        else:
            by_group = planes.aggregate_groups(filtered_rows, group_rows, list(requested.values()))
        for position, (index, type_) in enumerate(zip(requested, types, strict=True)):
            columns[index] = _build_array([values[position] for values in by_group], type_)
    arrays = [columns[index] for index in range(len(columns))]
    if schema is not None:
        cast = [
            array if array.type == field.type else array.cast(field.type)
            for array, field in zip(arrays, schema, strict=True)
        ]
        return pa.Table.from_arrays(cast, schema=schema)
    return pa.Table.from_arrays(
        [*keys, *arrays], [*scan.keys, *map(get_aggregate_column_name, range(len(arrays)))]
    )


def _build_array(values: list[Any], type_: pa.DataType) -> pa.Array:
    scalars = [_build_scalar_array(value, type_) for value in values]
    return scalars[0] if len(scalars) == 1 else pa.concat_arrays([pa.nulls(0, type_), *scalars])


def _build_scalar_array(value: Any, type_: pa.DataType) -> pa.Array:
    # `pyarrow.array` would import pandas.
    if isinstance(value, pa.Array):
        return value
    if value is None:
        return pa.nulls(1, type_)
    if isinstance(value, Decimal):
        numerator, denominator = value.as_integer_ratio()
        value = numerator * 10**type_.scale // denominator
    data = (
        struct.pack("d", value)
        if isinstance(value, float)
        else value.to_bytes(type_.byte_width, "little", signed=True)
    )
    return pa.Array.from_buffers(type_, 1, [None, pa.py_buffer(data)])
