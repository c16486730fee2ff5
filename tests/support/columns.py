"""Hypothesis strategies for values of every stored type, and helpers that store and compare them."""

import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from ptreedb.ptree import PTree
from ptreedb.storage import Store, batching

INTEGER_TYPES = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
DECIMAL_TYPES = [pa.decimal128(*shape) for shape in [(5, 2), (18, 3), (38, 0), (38, 10), (38, 30)]]
TEMPORAL_TYPES = [
    pa.date32(),
    *(pa.time32(unit) for unit in ("s", "ms")),
    *(pa.time64(unit) for unit in ("us", "ns")),
    *(pa.timestamp(unit) for unit in ("s", "ms", "us", "ns")),
    pa.timestamp("us", "UTC"),
    pa.timestamp("ns", "Europe/Oslo"),
]
DURATION_TYPES = [pa.duration("s"), pa.duration("ns")]
FLOAT_TYPES = [pa.float32(), pa.float64()]
NUMBER_TYPES = [*INTEGER_TYPES, *DECIMAL_TYPES, *FLOAT_TYPES]
TYPES = [*NUMBER_TYPES, *TEMPORAL_TYPES, *DURATION_TYPES, pa.bool_(), pa.string(), pa.binary()]


def list_integer_strategies(low, high):
    """Return strategies for integers that span a range, cluster at one end, or are multiples of a step."""
    step = max(1, high // 7)
    return [
        st.integers(low, high) | st.sampled_from([low, high]),
        st.integers(max(low, -5), 20),
        st.integers(high - 20, high),
        st.integers(0, 7).map(lambda n: n * step),
    ]


def list_value_strategies(arrow_type):
    """Return a strategy for each encoding of `arrow_type`. Temporal values are integers."""
    if pa.types.is_boolean(arrow_type):
        return [st.booleans()]
    if pa.types.is_string(arrow_type):
        return [st.text(max_size=4), st.text("ab\0é", max_size=3)]
    if pa.types.is_binary(arrow_type):
        return [st.binary(max_size=9)]
    if pa.types.is_floating(arrow_type):
        short_decimals = st.builds(
            lambda n, digits: n / 10**digits, st.integers(-9999, 9999), st.integers(0, 3)
        )
        return [
            st.floats(width=arrow_type.bit_width),
            short_decimals,
            short_decimals | st.just(-0.0),
            st.integers(-3, 9).map(float),
        ]
    if pa.types.is_decimal(arrow_type):
        max_key = 10**arrow_type.precision - 1
        return [
            keys.map(lambda key: Decimal(f"{key}e-{arrow_type.scale}"))
            for keys in list_integer_strategies(-max_key, max_key)
        ]
    if pa.types.is_time(arrow_type):
        return list_integer_strategies(
            0, 86_400 * {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[arrow_type.unit] - 1
        )
    info = np.iinfo(f"{'u' if pa.types.is_unsigned_integer(arrow_type) else 'i'}{arrow_type.byte_width}")
    return list_integer_strategies(int(info.min), int(info.max))


@st.composite
def draw_columns(draw, arrow_types=TYPES, max_size=40):
    arrow_type = draw(st.sampled_from(arrow_types))
    values = draw(st.sampled_from(list_value_strategies(arrow_type)))
    return pa.array(
        draw(st.lists(values | st.none() if draw(st.booleans()) else values, max_size=max_size)), arrow_type
    )


def store_columns(columns, segment_rows=batching.MAX_SEGMENT_ROWS, store=None, name="t"):
    """Store a table, a dict, or one array as column x, in segments of `segment_rows`. Return the snapshot."""
    table = pa.table({"x": columns} if isinstance(columns, pa.Array | np.ndarray | list) else columns)
    default, batching.MAX_SEGMENT_ROWS = batching.MAX_SEGMENT_ROWS, segment_rows
    try:
        return (store or Store()).create_table(name, table.to_reader())
    finally:
        batching.MAX_SEGMENT_ROWS = default


def build_column(values, segment_rows=batching.MAX_SEGMENT_ROWS):
    return store_columns(values, segment_rows).get_column("x")


def select_rows(column, mask):
    """Return the P-tree of the rows where `mask` is true."""
    return PTree.from_rowids(column.layout, np.flatnonzero(mask))


def read_floats(column):
    out, start = np.empty(column.rows.root_count), 0
    for selection in column.rows.selections:
        column.chunks[selection.segment].read_floats(
            selection, out[start : start + selection.row_count], column.origin_key
        )
        start += selection.row_count
    return out


def to_comparable_values(values):
    """Return Python values that are equal only if `values` are: times as integers, floats as text."""
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.type_for_alias(f"int{values.type.bit_width}"))
    return [repr(value) if isinstance(value, float) else value for value in values.to_pylist()]


def to_numbers(values):
    """Return Python values that sort like `values` under `get_sort_key`."""
    return values.to_pylist() if pa.types.is_floating(values.type) else to_comparable_values(values)


def get_sort_key(value):
    return (1, 0) if isinstance(value, float) and math.isnan(value) else (0, value)
