"""Predicate P-trees, compared with Python's exact comparisons, the published formula, and DuckDB."""

import datetime as dt
import math
import operator
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb.errors import QueryError
from ptreedb.planes.predicates import filter_between, filter_comparison, filter_hobit_cell, filter_in
from tests.support.columns import (
    NUMBER_TYPES,
    build_column,
    draw_columns,
    get_sort_key,
    list_value_strategies,
    store_columns,
    to_numbers,
)

OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def list_rowids(ptree):
    root_count, rowids = ptree.root_count, ptree.to_numpy().tolist()
    assert root_count == len(rowids)
    return rowids


def assert_truth_values(ptree, truth_values):
    assert list_rowids(ptree) == [row for row, truth in enumerate(truth_values) if truth is True]
    assert list_rowids(~ptree) == [row for row, truth in enumerate(truth_values) if truth is False]


def build_literal_strategy(values):
    """Return a strategy for stored values, other values of their type, and unrepresentable numbers."""
    choices = [
        *list_value_strategies(values.type),
        *(st.just(value) for value in to_numbers(values)[:8] if value is not None),
    ]
    if values.type not in (pa.string(), pa.binary()):
        choices += [st.floats(), st.integers(), st.fractions(-20, 20), st.sampled_from([10**400, -(10**400)])]
    return st.one_of(choices)


def to_comparable(value):
    return get_sort_key(Fraction(value) if isinstance(value, Decimal) else value)


@settings(max_examples=120)
@given(draw_columns(), st.sampled_from([5, 1000]), st.data())
def test_exact_comparisons_match_python_for_every_type(values, segment_rows, data):
    column, low, high = (
        build_column(values, segment_rows),
        *(data.draw(build_literal_strategy(values)) for _ in range(2)),
    )

    def evaluate_rows(test):
        return [None if value is None else test(to_comparable(value)) for value in to_numbers(values)]

    first, last = to_comparable(low), to_comparable(high)
    for symbol, compare in OPERATORS.items():
        assert_truth_values(
            filter_comparison(column, symbol, low, exact=True),
            evaluate_rows(lambda x, compare=compare: compare(x, first)),
        )
    assert_truth_values(
        filter_between(column, low, high, exact=True), evaluate_rows(lambda x: first <= x <= last)
    )
    assert_truth_values(
        filter_in(column, [low, high], exact=True), evaluate_rows(lambda x: x in (first, last))
    )


def test_greater_equal_matches_the_published_formula():
    random = np.random.default_rng(1)
    skewed = np.minimum(random.pareto(1, 70_000), 4095).astype(int)
    values = np.concatenate([[0, 1, 4095], random.integers(0, 4096, 70_000), np.sort(skewed), skewed])
    column = build_column(values)
    for bound in [0, 1, 2, 2048, 4095, *random.integers(0, 4096, 10).tolist(), *range(3, 9)]:
        published = column.rows
        for bit, plane in enumerate(column.planes):
            published = plane & published if bound >> bit & 1 else plane | published
        actual = filter_comparison(column, ">=", bound)
        assert actual.root == published.root
        assert np.array_equal(actual.to_numpy(), np.flatnonzero(values >= bound))


@pytest.fixture(scope="module")
def mixed_table():
    """Return a table, its snapshot of several multi-leaf segments, and a DuckDB copy."""
    random, rows = np.random.default_rng(2), 330_000
    table = pa.table(
        {
            "uniform": pa.array(random.integers(-1000, 10**6, rows), mask=random.random(rows) < 0.1),
            "skewed": random.pareto(1, rows).astype(int),
            "sorted": pa.array(np.arange(rows) // 7, mask=np.arange(rows) // 66_000 == 2),
            "cents": pa.array(random.normal(size=rows).round(2), mask=random.random(rows) < 0.001),
            "real": random.normal(size=rows),
            "city": pa.array(random.integers(0, 300, rows).astype(str), mask=random.random(rows) < 0.3),
        }
    )
    connection = duckdb.connect()
    connection.from_arrow(table).create("t")
    return table, store_columns(table, segment_rows=140_000), connection


def generate_condition(random, table, snapshot, depth):
    """Return a random P-tree and the equivalent SQL."""
    if depth and random.random() < 0.85:
        (p, p_sql), (q, q_sql) = (generate_condition(random, table, snapshot, depth - 1) for _ in range(2))
        choices = [
            (p & q, f"({p_sql} AND {q_sql})"),
            (p | q, f"({p_sql} OR {q_sql})"),
            (~p, f"(NOT {p_sql})"),
        ]
        ptree, sql = choices[random.integers(3)]
        if random.random() < 0.3:
            assert ptree.root.row_count == len(table)  # Later operations then start from the tree.
        return ptree, sql
    name = random.choice(table.column_names)
    column, symbol = snapshot.get_column(name), random.choice(list(OPERATORS))
    values = table[name].take(random.integers(0, len(table), random.choice([3, 3, 200]))).to_pylist()
    texts = ["NULL" if value is None else f"'{value}'" for value in values]
    choices = [
        lambda: (filter_comparison(column, symbol, values[0]), f"{name} {symbol} {texts[0]}"),
        lambda: (filter_between(column, *values[:2]), f"{name} BETWEEN {texts[0]} AND {texts[1]}"),
        lambda: (filter_in(column, values), f"{name} IN ({', '.join(texts)})"),
        lambda: (column.nulls, f"{name} IS NULL"),
    ]
    return choices[random.choice([0, 0, 1, 1, 2, 3])]()


@pytest.mark.parametrize("seed", range(40))
def test_three_valued_logic_matches_duckdb(mixed_table, seed):
    table, snapshot, connection = mixed_table
    ptree, sql = generate_condition(np.random.default_rng(seed), table, snapshot, seed % 4)
    for actual, condition in (ptree, sql), (~ptree, f"NOT ({sql})"):
        expected = connection.sql(f"SELECT rowid FROM t WHERE {condition} ORDER BY 1").fetchnumpy()["rowid"]
        assert actual.root_count == len(expected)
        assert np.array_equal(actual.to_numpy(), expected)


@pytest.mark.parametrize(
    ("values", "symbol", "literal", "count"),
    [
        ([1, 5, 7], "=", 13, 0),
        ([1, 5, 7], "<", 13, 3),
        ([1, 5, 7], ">", -1, 3),
        ([1, 2, 3], "=", 2.5, 0),
        ([1, 2, 3], ">", 2.5, 1),
        ([1, 2, 3], "<=", 2.5, 2),
        ([1, 2, 3], "<", Decimal("1e999999999"), 3),
        ([1, 2, 3], "<", math.nan, 3),
        ([1, 2, 3], "=", np.int8(2), 1),
        ([1, 2, 3], "=", pa.scalar(2), 1),
        ([1, 2, 3], "!=", None, 0),
        ([1, 2, 3], "!=", pd.NA, 0),
        ([2**53, 2**53 + 1, 2**53 + 2], "=", 2.0**53, 2),
        ([2**53, 2**53 + 1, 2**53 + 2], "=", 2**53, 1),
        ([Decimal("0.1"), Decimal("0.3")], "=", 0.1, 1),
        ([Decimal("0.1"), Decimal("0.3")], "<=", 0.3, 2),
        ([0.1, 0.3], "=", Decimal("0.1"), 1),
        (pa.array([0.1, 0.3], pa.float32()), "<=", 0.1, 1),
        (pa.array([0.1, math.inf], pa.float32()), ">", 1e300, 1),
        ([-0.0, 0.0, 5e-324], "=", 0, 2),
        ([math.nan, math.inf, -math.inf], ">", math.inf, 1),
        ([math.nan, math.inf, -math.inf], "=", math.nan, 1),
        ([True, False, None], "=", np.True_, 1),
        (pa.nulls(2), "=", "anything", 0),
        ([dt.date(2025, 1, 1), dt.date(2025, 1, 2)], "=", "2025-01-02", 1),
        ([dt.date(2025, 1, 1), dt.date(2025, 1, 2)], "<", dt.datetime(2025, 1, 1, 0, 0, 1), 1),
        ([dt.datetime(2025, 1, 1), dt.datetime(2025, 1, 1, 1)], "=", dt.date(2025, 1, 1), 1),
        ([dt.datetime(2025, 1, 1), dt.datetime(2025, 1, 1, 1)], ">", np.datetime64("2025-01"), 1),
        ([dt.time(9), dt.time(13, 30)], ">=", "13:30", 1),
        (pa.array([1, 2, 3], pa.timestamp("ns")), "=", pd.Timestamp(2), 1),
        (pa.array([1, 2, 3], pa.timestamp("ns")), ">", np.datetime64(1, "ns"), 2),
        (pa.array([1, 2, 3], pa.timestamp("ns")), "=", "1970-01-01 00:00:00.000000003", 1),
        (pa.array([0, 1], pa.timestamp("s", "Europe/Oslo")), "=", "1970-01-01 01:00", 1),
        (pa.array([0, 1], pa.timestamp("s", "-02:00")), "=", dt.datetime(1969, 12, 31, 22), 1),
        (
            pa.array([0], pa.timestamp("s", "UTC")),
            "=",
            dt.datetime(1970, 1, 1, 9, tzinfo=ZoneInfo("Japan")),
            1,
        ),
    ],
)
def test_comparison_accepts_python_literals(values, symbol, literal, count):
    assert filter_comparison(build_column(values), symbol, literal).root_count == count


@pytest.mark.parametrize(
    ("values", "literal", "hint"),
    [
        ([1], "1", "a number"),
        ([1.5], dt.date(2025, 1, 1), "a number"),
        ([1], [1, 2], "a number"),
        (["a"], 1, "a string"),
        ([True], "yes", "True or False"),
        ([dt.date(2025, 1, 1)], 5, "a date"),
        ([dt.date(2025, 1, 1)], "soon", "a date"),
        ([dt.time(9)], dt.datetime(2025, 1, 1), "a time"),
    ],
)
def test_comparison_rejects_a_literal_of_another_type(values, literal, hint):
    with pytest.raises(QueryError, match=f"Column 'x' has type .* cannot be compared with .* Pass {hint}"):
        filter_comparison(build_column(values), "=", literal)


def test_negation_excludes_nulls():
    column = build_column([1, None, 3])
    assert_truth_values(filter_comparison(column, ">", 2), [False, None, True])
    assert_truth_values(filter_in(column, [1, None]), [True, None, None])
    assert_truth_values(filter_in(column, []), [False, False, False])
    assert_truth_values(filter_between(column, None, 2), [None, None, False])
    assert_truth_values(filter_comparison(column, ">", 2).coalesce_false(), [False, False, True])


def test_isin_rejects_a_single_string():
    with pytest.raises(QueryError, match=r"isin\(\[value\]\)"):
        filter_in(build_column(["Oslo"]), "Oslo")


@pytest.mark.parametrize(
    ("bits", "cell"), [(0, []), (1, [4]), (2, [4, 7]), (3, [0, 3, 4, 7]), (10**9, [0, 3, 4, 7, 8])]
)
def test_hobit_cell_grows_with_bits(bits, cell):
    column = build_column([-1, 0, 3, 4, 7, 8])
    assert column.read(filter_hobit_cell(column, 5, bits)).to_pylist() == cell


@settings(max_examples=150)
@given(draw_columns(NUMBER_TYPES), st.integers(-12, 70), st.data())
def test_hobit_cell_selects_values_with_the_same_high_bits(values, bits, data):
    finite = [value for value in values.to_pylist() if value is not None and math.isfinite(value)]
    point = data.draw(st.sampled_from([0, *finite]))

    def get_cell(value):
        return Fraction(value) // Fraction(2) ** bits

    expected = [
        row
        for row, value in enumerate(values.to_pylist())
        if value in finite and get_cell(value) == get_cell(point)
    ]
    assert list_rowids(filter_hobit_cell(build_column(values, 9), point, bits)) == expected
