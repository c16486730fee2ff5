"""An append of a different type is either lossless or refused."""

import datetime as dt
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb.errors import LoadError
from ptreedb.planes import types
from ptreedb.planes.aggregates import compute_scalar_aggregate
from ptreedb.planes.predicates import filter_comparison
from ptreedb.storage import Store
from tests.storage.helpers import make_reader, read_tables, select_size
from tests.support.columns import (
    NUMBER_TYPES,
    TEMPORAL_TYPES,
    build_column,
    draw_columns,
    get_sort_key,
    read_floats,
    to_comparable_values,
    to_numbers,
)

DAY, NOON = dt.date(2025, 1, 1), dt.datetime(2025, 1, 2, 12)


def list_exact_values(values):
    """Return the set of exact numbers for each value. A float has its binary and its shortest decimal value."""
    if not pa.types.is_floating(values.type):
        unit = types.get_tick_size(values.type) if pa.types.is_temporal(values.type) else 1
        return [{None if value is None else Fraction(value) * unit} for value in to_numbers(values)]
    float_type = np.float32 if values.type == pa.float32() else float
    return [
        {Fraction(value), Fraction(str(float_type(value)))}
        if value is not None and math.isfinite(value)
        else {value and repr(value)}
        for value in values.to_pylist()
    ]


@settings(max_examples=select_size(150, 10_000))
@given(st.sampled_from([NUMBER_TYPES, NUMBER_TYPES, TEMPORAL_TYPES]), st.data())
def test_append_of_any_type_is_lossless_or_refused(data_types, data):
    old, new = (data.draw(draw_columns(data_types, max_size=4)) for _ in range(2))
    store = Store()
    before = store.create_table("t", make_reader(x=old))
    try:
        store.append_rows("t", make_reader(x=new))
    except LoadError:
        assert old.type != new.type
        assert store.get_snapshot("t").descriptor == before.descriptor
        return
    column = store.get_snapshot("t").get_column("x")
    read = column.read()
    assert all(
        a & b
        for a, b in zip(list_exact_values(read), list_exact_values(old) + list_exact_values(new), strict=True)
    )
    non_null = to_numbers(read.drop_null())
    for pivot in non_null:
        assert filter_comparison(column, "<", pivot, exact=True).root_count == sum(
            get_sort_key(x) < get_sort_key(pivot) for x in non_null
        )
    np.testing.assert_array_equal(read_floats(column), read_floats(build_column({"x": read})))


@pytest.mark.parametrize(
    ("old", "new", "data_type", "values"),
    [
        ([-3, 2], pa.array([100], pa.int8()), pa.int64(), None),
        ([1], [3.0, None], pa.int64(), None),
        ([1], [Decimal("3.00")], pa.int64(), None),
        (pa.array([1], pa.int8()), [100], pa.int8(), None),
        (pa.array([1], pa.int8()), [300], pa.int64(), None),
        (pa.array([1], pa.uint8()), [-1], pa.int64(), None),
        ([-1], pa.array([2**64 - 1], pa.uint64()), pa.decimal128(38, 0), None),
        ([-(2**63)], [Decimal(10**19)], pa.decimal128(38, 0), None),
        ([1, 2**53], [0.5, math.inf], pa.float64(), None),
        ([1], [Decimal("2.5")], pa.float64(), None),
        ([2**53 + 1], [0.5], pa.decimal128(38, 1), None),
        ([1.5, 2.5], [0.125], pa.float64(), None),
        ([1.5], [7], pa.float64(), None),
        ([1.5], [Decimal("0.30000000000000004")], pa.float64(), [1.5, 0.1 + 0.2]),
        (pa.array([0.1], pa.float32()), [0.1], pa.float64(), None),
        (pa.array([1], pa.float32()), [Decimal("0.1")], pa.float32(), [1, float(np.float32(0.1))]),
        ([Decimal("1.50")], [0.1], pa.decimal128(3, 2), [Decimal("1.5"), Decimal("0.1")]),
        ([Decimal("1.5")], [1000.125], pa.decimal128(18, 3), None),
        ([Decimal("1.5")], [1 / 3], pa.float64(), None),
        ([DAY], [dt.datetime(2025, 1, 2)], pa.date32(), [DAY, NOON.date()]),
        ([DAY], [NOON], pa.timestamp("us"), [dt.datetime(2025, 1, 1), NOON]),
        (pa.array([NOON], pa.timestamp("s")), [NOON.replace(microsecond=1)], pa.timestamp("us"), None),
        (
            pa.array([0], pa.timestamp("s", "UTC")),
            pa.array([1], pa.timestamp("s", "Japan")),
            pa.timestamp("s", "UTC"),
            None,
        ),
        (pa.array([1], pa.time32("s")), [dt.time(0, 0, 0, 5)], pa.time64("us"), None),
        (pa.nulls(2), ["a"], pa.string(), None),
        (pa.nulls(2), [0.5], pa.float64(), None),
        (["a"], pa.array([None], pa.float64()), pa.string(), None),
    ],
)
def test_append_widens_to_expected_type(directory, store, old, new, data_type, values):
    old, new = pa.array(old), pa.array(new)
    store.create_table("t", make_reader(x=old))
    notes = store.append_rows("t", make_reader(x=new)).notes
    type_name = (
        "hugeint" if pa.types.is_integer(old.type) and data_type == pa.decimal128(38, 0) else data_type
    )
    expected_note = f"Column 'x' was widened from {old.type} to {type_name}."
    assert notes == ([] if data_type == old.type else [expected_note])
    read = Store(directory).get_snapshot("t").get_column("x").read()
    assert (read.type, read.to_pylist()) == (data_type, values or old.to_pylist() + new.to_pylist())
    store.vacuum()
    assert to_comparable_values(store.get_snapshot("t").get_column("x").read()) == to_comparable_values(read)


@pytest.mark.parametrize(
    ("old", "new", "value"),
    [
        ([1], [None, "2.5", "n/a", "3"], "n/a"),
        ([1], [None, "007"], "007"),
        ([DAY], ["2025-01-02", "soon"], "soon"),
        (["007"], [7], "7"),
        ([True], [2], "2"),
        ([0.5], [1, 2**53 + 1, 3], "9007199254740993"),
        ([2**53 + 1], [2.0, 0.5, math.inf], "inf"),
        ([0.5], [Decimal("0.123456789012345678901")], "0.123456789012345678901"),
        ([NOON], [NOON.replace(tzinfo=dt.UTC)], "2025-01-02 12:00:00"),
        ([dt.date(9999, 1, 1)], pa.array([1], pa.timestamp("ns")), "00:00:00.000000001"),
    ],
)
def test_lossy_append_error_names_column_and_value(store, old, new, value):
    store.create_table("t", make_reader(x=old))
    before = read_tables(store)
    with pytest.raises(LoadError, match=f"Column 'x' of table 't' .* cannot take the value '[^']*{value}"):
        store.append_rows("t", make_reader(x=new))
    assert read_tables(store) == before


@pytest.mark.parametrize("new", [0.25, 1 / 3])
def test_aggregates_cover_segments_of_both_types(store, new):
    store.create_table("t", make_reader(x=[1, None, 5]))
    store.append_rows("t", make_reader(x=[new]))
    column = store.get_snapshot("t").get_column("x")
    actual = [
        compute_scalar_aggregate(function, column, None, 0.5)
        for function in ("sum", "min", "max", "quantile")
    ]
    assert actual == [pytest.approx(6 + new, rel=1e-15), new, 5.0, 1.0]
