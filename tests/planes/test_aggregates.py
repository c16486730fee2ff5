"""Aggregates and groups, compared with exact Python arithmetic and DuckDB."""

import datetime as dt
import math
from decimal import Decimal
from fractions import Fraction

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptreedb
from ptreedb.errors import QueryError
from ptreedb.planes.aggregates import (
    Aggregate,
    aggregate_groups,
    compute_aggregates,
    compute_scalar_aggregate,
)
from ptreedb.planes.groups import find_groups
from ptreedb.planes.predicates import filter_comparison
from ptreedb.planes.quantiles import select_ordinals
from tests.support.columns import (
    DECIMAL_TYPES,
    INTEGER_TYPES,
    build_column,
    draw_columns,
    get_sort_key,
    select_rows,
    store_columns,
    to_numbers,
)


def build_masked_column(values, random):
    """Return a multi-segment column, a P-tree of random rows, and those rows' non-NULL values."""
    column, mask = build_column(values, 7), np.array([random.random() < 0.7 for _ in values], bool)
    return column, select_rows(column, mask), to_numbers(values.filter(mask).drop_null())


@settings(max_examples=150)
@given(draw_columns(), st.randoms(use_true_random=True), st.sampled_from([0, 0.25, 0.5, 0.75, 1]))
def test_count_min_max_and_quantile_match_python_for_every_type(values, random, q):
    column, rows, non_null = build_masked_column(values, random)
    calls = [("count", column), ("min", column), ("max", column), ("quantile_disc", column, q)]
    count, *actual = compute_aggregates(rows, [Aggregate(*each) for each in calls])
    ordered = sorted(non_null, key=get_sort_key) or [None]
    assert count == len(non_null)
    assert [array.type for array in actual] == [values.type] * 3
    expected = ordered[0], ordered[-1], ordered[max(math.ceil(q * count) - 1, 0)]
    assert [get_sort_key(to_numbers(array)[0]) for array in actual] == list(map(get_sort_key, expected))


@settings(max_examples=150)
@given(draw_columns([*INTEGER_TYPES, *DECIMAL_TYPES, pa.bool_()]), st.randoms(use_true_random=True))
def test_sum_and_mean_are_exact(values, random):
    column, rows, non_null = build_masked_column(values, random)
    total, mean = compute_aggregates(rows, [Aggregate("sum", column), Aggregate("mean", column)])
    exact = sum(map(Fraction, non_null))
    assert (total, mean) == ((exact, float(exact / len(non_null))) if non_null else (None, None))


@pytest.fixture(scope="module")
def mixed_table():
    random, rows = np.random.default_rng(3), 200_000

    def add_nulls(values):
        return pa.array(values, mask=random.random(rows) < 0.05)

    table = pa.table(
        {
            "uniform": add_nulls(random.integers(-1000, 10**9, rows)),
            "skewed": random.pareto(1, rows).astype(int),
            "sorted": np.arange(rows) + 1_700_000_000,
            "cents": add_nulls(random.normal(1, size=rows).round(2)),
            "finer": add_nulls(
                np.where(np.arange(rows) < 150_000, 0.5, 0.125) * random.integers(0, 99, rows)
            ),
            "real": add_nulls(random.lognormal(size=rows)),
            "single": add_nulls(random.random(rows).round(3).astype(np.float32)),
            "city": add_nulls(random.choice(["Oslo", "Bern", "Åre"], rows)),
            "size": random.integers(0, 3, rows) * 50,
        }
    )
    connection = duckdb.connect()
    connection.from_arrow(table).create("t")
    return store_columns(table, segment_rows=140_000), connection


def to_approximate(row):
    return [pytest.approx(value, rel=1e-9) if isinstance(value, float) else value for value in row]


SQL_CALLS = {
    ("count", None): "count({})",
    ("sum", None): "sum({})",
    ("mean", None): "avg({})",
    ("min", None): "min({})",
    ("max", None): "max({})",
    ("std", None): "stddev_samp({})",
    ("variance", 0): "var_pop({})",
    ("quantile", 0.5): "median({})",
    ("quantile", 0.99): "quantile_cont({}, 0.99)",
    ("quantile_disc", 0.3): "quantile_disc({}, 0.3)",
}


@pytest.mark.parametrize("name", ["uniform", "skewed", "sorted", "cents", "finer", "real", "single"])
@pytest.mark.parametrize("minimum", [None, 1, 3_000, 10**12])
def test_aggregates_match_duckdb(mixed_table, name, minimum):
    snapshot, connection = mixed_table
    where = None if minimum is None else filter_comparison(snapshot.get_column("skewed"), ">=", minimum)
    actual = [
        compute_scalar_aggregate(function, snapshot.get_column(name), where, option)
        for function, option in SQL_CALLS
    ]
    calls = ", ".join(call.format(name) for call in SQL_CALLS.values())
    expected = connection.sql(f"SELECT {calls} FROM t WHERE skewed >= {minimum or 0}").fetchall()[0]
    assert actual == to_approximate(expected)


def test_grouped_aggregates_match_duckdb(mixed_table):
    snapshot, connection = mixed_table
    city, size, uniform, real = map(snapshot.get_column, ["city", "size", "uniform", "real"])
    rows = filter_comparison(size, "<", 100) | filter_comparison(city, "=", "Oslo")
    keys, ptrees = find_groups([city, size], rows, limit=12)
    results = aggregate_groups(
        rows, ptrees, [Aggregate("count"), Aggregate("sum", uniform), Aggregate("mean", real)]
    )
    actual = [
        [*key, *result] for *key, result in zip(*(key.to_pylist() for key in keys), results, strict=True)
    ]
    expected = connection.sql(
        "SELECT city, size, count(*), sum(uniform), avg(real) FROM t WHERE size < 100 OR city = 'Oslo' "
        "GROUP BY ALL ORDER BY ALL"
    ).fetchall()
    assert actual == list(map(to_approximate, expected))


def test_find_groups_returns_none_above_the_limit(mixed_table):
    snapshot, _ = mixed_table
    assert find_groups([snapshot.get_column("uniform")], snapshot.rows, limit=1000) is None
    assert (
        find_groups([snapshot.get_column("city"), snapshot.get_column("size")], snapshot.rows, limit=11)
        is None
    )


@pytest.mark.parametrize(
    ("values", "function", "expected"),
    [
        ([2**63 - 1, 2**63 - 1, -(2**63)], "sum", 2**63 - 2),
        ([Decimal("0.10"), Decimal("0.25")], "sum", Decimal("0.35")),
        ([-0.0, 5e-324], "sum", 5e-324),
        ([math.inf, 1.0, None], "sum", math.inf),
        ([math.inf, -math.inf], "sum", math.nan),
        ([math.nan, 1.0], "mean", math.nan),
        ([math.nan, math.inf], "max", math.nan),
        ([2**62, 2**62 + 2, 2**62 + 4], "std", 2.0),
        ([7], "std", None),
        (pa.nulls(2), "sum", None),
        (pa.nulls(2), "quantile", None),
        (pa.array([], pa.float64()), "max", None),
        ([1, 2], "quantile", 1.5),
        ([1.0, math.inf], "quantile", math.inf),
        ([Decimal("-1.01"), Decimal("-1.04")], "quantile", Decimal("-1.02")),
        ([dt.date(2025, 1, 1), dt.date(2025, 1, 2)], "quantile", dt.datetime(2025, 1, 1, 12)),
        ([dt.time(1), dt.time(2)], "quantile", dt.time(1, 30)),
        (["b", "a", "d", "c"], "quantile", "b"),
    ],
)
def test_aggregates_handle_edge_cases(values, function, expected):
    actual = compute_scalar_aggregate(
        function, build_column(values), parameter=0.5 if function == "quantile" else None
    )
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize(
    ("values", "call", "message"),
    [
        (["a"], {"function": "sum"}, "sum requires numbers"),
        ([dt.date(2025, 1, 1)], {"function": "std"}, "std requires numbers"),
        ([1], {"function": "quantile", "parameter": 50}, "from 0 to 1"),
        ([1], {"function": "quantile", "parameter": math.nan}, "from 0 to 1"),
        ([1], {"function": "std", "parameter": 2}, "1 for a sample"),
        ([1], {"function": "sum", "where": "x > 0"}, "must be a P-tree"),
        (pa.array([2**31 - 1], pa.date32()), {"function": "max"}, "Python's types cannot hold"),
        ([1], {"function": "summ"}, "Did you mean 'sum'"),
    ],
)
def test_invalid_aggregate_raises_query_error(values, call, message):
    with pytest.raises(QueryError, match=message):
        compute_scalar_aggregate(column=build_column(values), **call)


@pytest.mark.parametrize("distinct_count", [2, 40, 10**6])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_selection_by_sampling_equals_sorting(distinct_count, is_sorted):
    values = np.random.default_rng(0).integers(distinct_count, size=140_000)
    expected = np.sort(values)
    column = ptreedb.connect().load("t", {"x": expected if is_sorted else values})._snapshot().get_column("x")
    boundary = int(expected.searchsorted(expected[70_000]))
    for ranks in [0], [max(boundary - 1, 0), boundary], [3, 70_000, 139_990, 139_999]:
        assert select_ordinals(column, column.rows, ranks) == expected[ranks].tolist()
