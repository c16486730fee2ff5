"""Stored values round-trip: in full, by mask, by rowid and as floats."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb.errors import LoadError, QueryError
from tests.support.columns import (
    TYPES,
    build_column,
    draw_columns,
    get_sort_key,
    read_floats,
    select_rows,
    store_columns,
    to_comparable_values,
    to_numbers,
)

SEGMENT_ROWS = st.sampled_from([3, 17, 1000])


@settings(max_examples=120)
@given(draw_columns(), SEGMENT_ROWS, st.randoms(use_true_random=True))
def test_values_round_trip(values, segment_rows, random):
    snapshot = store_columns(values, segment_rows)
    column = snapshot.get_column("x")
    assert (column.type, column.read().type, column.null_count) == (
        values.type,
        values.type,
        values.null_count,
    )
    assert to_comparable_values(column.read()) == to_comparable_values(values)
    mask = np.array([random.random() < 0.5 for _ in values], bool)
    assert to_comparable_values(column.read(select_rows(column, mask))) == to_comparable_values(
        values.filter(mask)
    )
    rowids = np.array(random.choices(range(len(values)), k=len(values)), np.int64)
    assert to_comparable_values(snapshot.take(rowids)["x"]) == to_comparable_values(values.take(rowids))


@settings(max_examples=120)
@given(
    draw_columns([arrow_type for arrow_type in TYPES if arrow_type not in (pa.string(), pa.binary())]),
    SEGMENT_ROWS,
)
def test_read_floats_rounds_correctly_relative_to_the_origin(values, segment_rows):
    column = build_column(values, segment_rows)
    exact = [
        value if value is None or isinstance(value, float) else Fraction(value)
        for value in to_numbers(values)
    ]
    expected = [np.nan if value is None else float(value - column.origin) for value in exact]
    np.testing.assert_array_equal(read_floats(column), expected)
    non_null = [value for value in exact if value is not None]
    bounds = (min(non_null, key=get_sort_key), max(non_null, key=get_sort_key)) if non_null else None
    np.testing.assert_equal(column.get_bounds(), bounds)


def test_origin_preserves_differences_of_large_integers():
    column = build_column([2**62 + 1, 2**62 + 4])
    assert (column.origin, read_floats(column).tolist()) == (2**62 + 1, [0, 3])
    assert build_column([2**53, 5]).origin == build_column([-(2**62), 2**62]).origin == 0


@pytest.mark.parametrize("rows", [1, 63, 64, 65, 1023, 1025, 65_535, 65_536, 65_537, 200_000])
def test_every_leaf_container_and_code_width_round_trips(rows):
    random = np.random.default_rng(rows)
    table = pa.table(
        {
            f"bits_{bits}": random.integers(0, 2**bits, rows, np.uint64)
            for bits in (1, 8, 9, 16, 17, 32, 33, 64)
        }
        | {
            "sorted": np.arange(rows) // 3,
            "rare": random.random(rows) < 0.002,
            "common": random.random(rows) > 0.002,
            "null_runs": pa.array(random.normal(size=rows), mask=np.arange(rows) % 70_000 < 66_000),
            "cents": pa.array(random.normal(size=rows).round(2), mask=random.random(rows) < 0.3),
        }
    )
    snapshot, mask = store_columns(table), random.random(rows) < 0.9
    assert snapshot.read().equals(table)
    assert snapshot.read(rows=select_rows(snapshot, mask)).equals(table.filter(mask))


@pytest.mark.parametrize(
    ("values", "planes"),
    [
        (pa.array([1_700_000_000, 1_700_000_003]), 1),
        (pa.array([-0.0, 0.25, 2.56, -0.01]), 9),
        (pa.array([0.1, 0.2, 0.7], pa.float32()), 3),
        (pa.array([0, 60_000_000, 420_000_000], pa.timestamp("us")), 3),
        (pa.array(["pear", "apple", "fig"]), 2),
        (pa.array([5, 5, None]), 0),
    ],
)
def test_encoding_uses_few_planes(values, planes):
    assert len(build_column(values).planes) == planes


@pytest.mark.parametrize("exception", [7.0, 0.125, 1 / 3, np.nan, 1e300])
def test_encoding_covers_values_outside_the_sample(exception):
    values = np.arange(10_000) * 10.0
    values[4_321] = exception
    np.testing.assert_array_equal(build_column(values).read(), values)


def test_planes_use_one_encoding_across_segments():
    values = [3, 0, None, 6, 7, 1, 4]
    planes = build_column(values, segment_rows=2).planes
    assert [plane.to_numpy().tolist() for plane in planes] == [[0, 4, 5], [0, 3, 4], [3, 4, 6]]
    assert (planes[2] & ~planes[1] & ~planes[0]).to_numpy().tolist() == [6]
    assert (~planes[0]).to_numpy().tolist() == [1, 3, 6]


def test_hugeint_keeps_all_128_bits():
    limbs = np.array([[-1, 2**63 - 1], [0, -(2**63)], [1, 0]], np.int64)
    values = pa.Array.from_buffers(pa.decimal128(38, 0), 3, [None, pa.py_buffer(limbs)])
    column = build_column(values)
    assert column.read().chunk(0).equals(values)
    assert column.get_bounds() == (-(2**127), 2**127 - 1)


@pytest.mark.parametrize(
    ("values", "arrow_type"),
    [
        (pa.array(["b", None, "a", "b"]).dictionary_encode(), pa.string()),
        (pa.array(["b", None, "a"], pa.large_string()), pa.string()),
        (pa.array(["b", None, "a long string that is not inlined"], pa.string_view()), pa.string()),
        (pa.array([7, 7, None]).dictionary_encode(), pa.int64()),
        (pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]), pa.string()),
        (pa.array([Decimal("1.5")], pa.decimal32(3, 1)), pa.decimal128(3, 1)),
        (pa.array([Decimal("1.5")], pa.decimal256(30, 1)), pa.decimal128(30, 1)),
        (pa.array(np.array([1.5], np.float16)), pa.float32()),
        (pa.array([86_400_000], pa.date64()), pa.date32()),
        (pa.nulls(3), pa.null()),
        (pa.array([1, 2, None, 4, 5]).slice(1, 3), pa.int64()),
        (pa.array([True, False, None, True]).slice(1), pa.bool_()),
    ],
)
def test_memory_layouts_are_stored_as_their_value_type(values, arrow_type):
    read = build_column(values).read()
    assert (read.type, read.to_pylist()) == (arrow_type, values.to_pylist())


@pytest.mark.parametrize(
    ("values", "hint"),
    [
        (pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]), 'CAST("x" AS VARCHAR)'),
        (pa.array([Decimal(1)], pa.decimal256(50, 0)), 'CAST("x" AS DOUBLE)'),
    ],
)
def test_unsupported_types_are_rejected_with_a_cast(values, hint):
    with pytest.raises(LoadError, match="Column 'x' has the type") as error:
        store_columns(values)
    assert hint in str(error.value)


@pytest.mark.parametrize("rowid", [-1, 5, 2**40])
def test_take_rejects_an_unknown_rowid(rowid):
    with pytest.raises(QueryError, match=f"no row {rowid}"):
        store_columns([1, 2, 3, 4, 5], segment_rows=2).take(np.array([0, rowid]))


@pytest.mark.parametrize("out", [np.empty(2), np.empty(3, np.float32), np.empty(6)[::2]])
def test_read_floats_rejects_a_mismatched_output_array(out):
    column = build_column([1, 2, 3])
    with pytest.raises(ValueError, match="one contiguous float64 for each row"):
        column.chunks[0].read_floats(column.rows.selections[0], out)
