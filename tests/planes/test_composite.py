"""Lists, maps, structs and intervals round-trip, and intervals compare as in DuckDB."""

import datetime as dt

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb.errors import LoadError, QueryError
from ptreedb.planes import composite, types
from ptreedb.planes.aggregates import compute_scalar_aggregate
from ptreedb.planes.predicates import filter_comparison
from ptreedb.planes.widening import cast_losslessly
from ptreedb.storage import Store
from tests.support.columns import build_column, list_value_strategies, read_floats, select_rows, store_columns

INTERVAL = pa.month_day_nano_interval()
INT32, INT64 = st.integers(-(2**31), 2**31 - 1), st.integers(-(2**63), 2**63 - 1)
SCALAR_TYPES = [
    pa.int8(),
    pa.uint64(),
    pa.float32(),
    pa.float64(),
    pa.bool_(),
    pa.string(),
    pa.binary(),
    pa.decimal128(38, 10),
    pa.null(),
    INTERVAL,
]
STORED_TYPES = st.recursive(
    st.sampled_from(SCALAR_TYPES),
    lambda children: st.one_of(
        st.builds(pa.list_, children, st.sampled_from([-1, -1, 2])),
        st.builds(pa.map_, st.sampled_from([pa.string(), pa.int8()]), children),
        st.dictionaries(st.text('a.":<é ', max_size=3), children, max_size=3).map(pa.struct),
    ),
    max_leaves=4,
)


def build_value_strategy(arrow_type):
    if pa.types.is_null(arrow_type):
        return st.none()
    if pa.types.is_interval(arrow_type):
        values = st.tuples(INT32, INT32, INT64) | st.tuples(*[st.integers(-40, 40)] * 3)
    elif pa.types.is_struct(arrow_type):
        values = st.fixed_dictionaries({field.name: build_value_strategy(field.type) for field in arrow_type})
    elif pa.types.is_map(arrow_type):
        keys = list_value_strategies(arrow_type.key_type)[0]
        values = st.lists(st.tuples(keys, build_value_strategy(arrow_type.item_type)), max_size=3)
    elif pa.types.is_nested(arrow_type):
        size = getattr(arrow_type, "list_size", None)
        values = st.lists(build_value_strategy(arrow_type.value_type), min_size=size or 0, max_size=size or 3)
    else:
        values = st.one_of(list_value_strategies(arrow_type))
    return values | st.none()


def assert_same_values(actual, expected):
    actual.validate(full=True)
    assert actual.type == expected.type
    assert repr(actual.to_pylist()) == repr(expected.to_pylist())


@settings(max_examples=120)
@given(STORED_TYPES, st.sampled_from([3, 1000]), st.randoms(use_true_random=True), st.data())
def test_nested_values_round_trip(arrow_type, segment_rows, random, data):
    assert types.parse_type(types.format_type(arrow_type)) == arrow_type
    values = pa.array(data.draw(st.lists(build_value_strategy(arrow_type), max_size=12)), arrow_type)[1:]
    snapshot = store_columns(values, segment_rows)
    column = snapshot.get_column("x")
    assert_same_values(column.read(), values)
    assert column.nulls.root_count == values.null_count
    mask = np.array([random.random() < 0.5 for _ in values], bool)
    assert_same_values(column.read(select_rows(column, mask)), values.filter(mask))
    rowids = np.array(random.choices(range(len(values)), k=len(values)), np.int64)
    assert_same_values(snapshot.take(rowids)["x"], values.take(rowids))


def test_map_with_a_null_typed_field_round_trips():
    rows = [[], [(1, {"a": None}), (2, {"a": None}), (3, None)], None, None, [(0, {"a": None})], None]
    values = pa.array(rows, pa.map_(pa.int8(), pa.struct([("a", pa.null())])))[1:]
    assert_same_values(store_columns(values, 3).get_column("x").read(), values)


def test_list_elements_span_pages():
    random = np.random.default_rng(0)
    offsets = np.cumsum([0, *random.integers(0, 300, 15_000)])
    assert offsets[-1] > 2 * composite.PAGE_SIZE
    values = pa.ListArray.from_arrays(
        offsets, random.integers(0, 9, offsets[-1]), mask=pa.array(random.random(15_000) < 0.01)
    )
    column, mask = build_column(values), random.random(15_000) < 0.9
    assert column.read().chunk(0).equals(values)
    assert column.read(select_rows(column, mask)).chunk(0).equals(values.filter(mask))


def test_struct_fields_are_plane_columns():
    rows = [
        None,
        None,
        {"lat": 1.5, "geo": {"Zip": 7}},
        {"lat": None, "geo": None},
        {"lat": 9.0, "geo": {"Zip": 8}},
    ]
    snapshot = store_columns({"address": rows, "address.lat": [0] * 5}, segment_rows=2)
    assert [field.name for field in snapshot.get_column("address").fields] == ["address.lat", "address.geo"]
    assert snapshot.get_column("address.lat").type == pa.int64()
    zip_code = snapshot.get_column("ADDRESS.geo.zip")
    assert zip_code.read().to_pylist() == [None, None, 7, None, 8]
    assert filter_comparison(zip_code, ">", 7).to_numpy().tolist() == [4]
    assert compute_scalar_aggregate("sum", zip_code) == 15
    with pytest.raises(QueryError, match=r"address\.lon"):
        snapshot.get_column("address.lon")


@pytest.mark.parametrize("values", [[[1], None], [{"a": 1}, None]])
def test_nested_column_supports_count_but_no_ordering(values):
    column = build_column(values)
    assert (compute_scalar_aggregate("count", column), column.get_bounds()) == (1, None)
    for operation in (
        lambda: filter_comparison(column, "=", 1),
        lambda: compute_scalar_aggregate("max", column),
    ):
        with pytest.raises(QueryError, match="does not support"):
            operation()


def test_interval_comparisons_match_duckdb():
    random = np.random.default_rng(0)
    parts = random.integers(-3, 4, (300, 3)) * [1, 15, 180 * 3600 * 10**9]
    table = pa.table({"x": pa.array([None, *map(tuple, parts.tolist())], INTERVAL)})
    column, connection = build_column(table["x"].chunk(0), 100), duckdb.connect()
    connection.from_arrow(table).create("t")
    for rowid in range(1, 8):
        for symbol in "=", "<":
            sql = f"SELECT rowid FROM t WHERE x {symbol} (SELECT x FROM t WHERE rowid = {rowid}) ORDER BY 1"
            actual = filter_comparison(column, symbol, table["x"][rowid]).to_numpy()
            assert actual.tolist() == connection.sql(sql).fetchnumpy()["rowid"].tolist()
    totals = parts @ [30 * 86_400 * 10**9, 86_400 * 10**9, 1]
    np.testing.assert_array_equal(read_floats(column), [np.nan, *totals])


@pytest.mark.parametrize("arrow_type", [pa.duration("s"), pa.duration("us"), INTERVAL])
def test_timespan_predicates_and_aggregates(arrow_type):
    durations = pa.array([dt.timedelta(hours=12), None, dt.timedelta(days=2), dt.timedelta(hours=84)])
    column = build_column(cast_losslessly(durations, arrow_type), 2)
    for literal in (
        dt.timedelta(days=2),
        np.timedelta64(48, "h"),
        pd.Timedelta(days=2),
        pa.MonthDayNano((1, -28, 0)),
    ):
        assert filter_comparison(column, ">=", literal).to_numpy().tolist() == [2, 3]
    assert filter_comparison(column, ">=", pd.Timedelta(days=2, nanoseconds=1)).to_numpy().tolist() == [3]
    assert len(column.planes) == 2
    for function, hours in {"sum": 144, "mean": 48, "std": 36, "min": 12, "max": 84, "quantile": 48}.items():
        actual = compute_scalar_aggregate(function, column, parameter=0.5 if function == "quantile" else None)
        days, rest = divmod(hours, 24)
        assert actual == (
            (0, days, rest * 3600 * 10**9) if arrow_type == INTERVAL else dt.timedelta(hours=hours)
        )


@pytest.mark.parametrize(
    "batches",
    [
        [[[1, 2], None], [[0.5, None]], [[3]]],
        [[None], [[]], [[None]], [["a"]]],
        [[{"a": 1}, None], [{"b": [{"c": 1}], "a": 2.5}], [{"b": [{"c": None, "d": "x"}]}]],
        [pa.array([[("k", value)]], pa.map_(pa.string(), pa.scalar(value).type)) for value in (1, 0.5)],
        [pa.array([1], pa.duration("s")), pa.array([1500], pa.duration("us"))],
    ],
)
def test_append_widens_the_type_and_keeps_old_values(batches):
    store, tables = Store(), [pa.table({"x": values}) for values in batches]
    store.create_table("t", tables[0].to_reader())
    for table in tables[1:]:
        store.append_rows("t", table.to_reader())
    expected = pa.concat_tables(tables, promote_options="permissive")["x"]
    assert_same_values(store.get_snapshot("t").get_column("x").read(), expected)


def test_append_rejects_widening_that_would_round_an_old_element():
    store = Store()
    store.create_table("t", pa.table({"x": [[2**60 + 1]]}).to_reader())
    with pytest.raises(LoadError, match=r"cannot take the value '\[1e\+300\]'"):
        store.append_rows("t", pa.table({"x": [[1.0], [1e300]]}).to_reader())


def test_duration_sum_reports_overflow():
    with pytest.raises(QueryError, match="overflows"):
        compute_scalar_aggregate("sum", build_column(pa.array([2**62] * 2, pa.duration("ns"))))


@pytest.mark.parametrize(
    ("values", "target_type", "expected"),
    [
        (pa.array([[1, None], None]), pa.list_(pa.float32(), 2), [[1.0, None], None]),
        (pa.array([[1], [2, 3]]), pa.list_(pa.int64(), 2), None),
        (pa.array([[1.5]]), pa.list_(pa.int64()), None),
        (pa.array([["1"]]), pa.list_(pa.int64()), None),
        (pa.array([[]]), pa.list_(pa.string()), [[]]),
        (pa.array([{"B": 1}]), pa.struct({"a": pa.string(), "b": pa.int8()}), [{"a": None, "b": 1}]),
        (pa.array([{"a": 1, "c": 2}]), pa.struct({"a": pa.int64()}), None),
        (pa.array([(0, 1, 10**9), None], INTERVAL), pa.duration("s"), [dt.timedelta(1, 1), None]),
        (pa.array([(1, 0, 0)], INTERVAL), pa.duration("s"), None),
        (pa.array([(0, 0, 1)], INTERVAL), pa.duration("us"), None),
        (pa.array([(0, 200_000, 0)], INTERVAL), pa.duration("ns"), None),
        (pa.array([5], pa.duration("s")), pa.int64(), None),
    ],
)
def test_cast_losslessly_converts_only_without_loss(values, target_type, expected):
    actual = cast_losslessly(values, target_type)
    assert (actual and actual.to_pylist()) == expected
