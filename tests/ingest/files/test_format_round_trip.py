"""Generated typed tables, written by independent writers, load with equal values."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import duckdb
import openpyxl
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptreedb
from ptreedb.ingest.inference.profile import classify_cell

TEXTS = st.text(max_size=8)
DECIMALS = st.integers(-(10**38) + 1, 10**38 - 1).map(lambda unscaled: Decimal(f"{unscaled}e-4"))
FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
JSON_VALUES = {
    pa.bool_(): st.booleans(),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): FINITE_FLOATS,
    pa.decimal128(38, 4): DECIMALS,
    pa.date32(): st.dates(),
    pa.time64("us"): st.times(),
    pa.timestamp("us"): st.datetimes(),
    pa.timestamp("us", "UTC"): st.datetimes(timezones=st.just(UTC)),
    pa.string(): TEXTS,
}
PARQUET_VALUES = JSON_VALUES | {
    pa.int8(): st.integers(-128, 127),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(allow_nan=False, width=32),
    pa.float64(): st.floats(allow_nan=False),
}
# A sheet has doubles, which openpyxl prints with 16 digits, and timestamps from 1900 in milliseconds.
WORKBOOK_VALUES = {
    pa.bool_(): st.booleans(),
    pa.int64(): st.integers(-(2**53), 2**53),
    pa.float64(): st.floats(-1e300, 1e300).map(lambda value: float(f"{value:.15g}")),
    pa.date32(): st.dates(date(1900, 3, 1)),
    pa.time64("us"): st.times().map(
        lambda value: value.replace(microsecond=value.microsecond // 1000 * 1000)
    ),
    pa.timestamp("us"): st.datetimes(datetime(1900, 3, 1)).map(lambda value: value.replace(microsecond=0)),
    pa.string(): st.text("abcXYZ éß漢,;\"'", min_size=1, max_size=8)
    .map(str.strip)
    .filter(lambda text: classify_cell(text) == "text"),
}
SEEDED = settings(max_examples=40, derandomize=True, deadline=None)


@st.composite
def draw_table(draw, values_by_type):
    row_count = draw(st.integers(1, 8))
    columns = {"id": pa.array(range(row_count))}
    for index, type_ in enumerate(
        draw(st.lists(st.sampled_from(list(values_by_type)), min_size=1, max_size=5))
    ):
        values = st.lists(st.none() | values_by_type[type_], min_size=row_count, max_size=row_count)
        columns[f"column_{'abcde'[index]}"] = pa.array(draw(values), type_)
    return pa.table(columns)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trip")


def load_columns(path):
    table = ptreedb.connect().load("t", path)
    return table.rows().arrow().select(table.columns).to_pydict()


def format_json_value(value):
    if isinstance(value, Decimal):
        return f"{value:f}"
    return json.dumps(value.isoformat() if isinstance(value, date | time) else value)


def is_same_value(actual, expected):
    """Compare across the types that a format without a schema cannot distinguish."""
    if isinstance(expected, str):  # A quoted "12" may be a number, with the same characters.
        return actual == expected or format_json_value(actual) == expected
    if isinstance(actual, float | Decimal) and isinstance(expected, float | Decimal):
        return Decimal(str(actual)) == Decimal(str(expected))
    if type(actual) is date and type(expected) is datetime:
        return datetime.combine(actual, time()) == expected
    return actual == expected and isinstance(actual, bool) == isinstance(expected, bool)


def assert_same_values(columns, table):
    assert list(columns) == table.column_names
    for name, expected in table.to_pydict().items():
        assert all(map(is_same_value, columns[name], expected, strict=True)), (columns[name], expected)


@SEEDED
@given(draw_table(JSON_VALUES), st.sampled_from(["{}", "[{}]", '{{"data": [{}]}}']))
def test_json_round_trip_keeps_values(output_directory, table, layout):
    records = [
        "{" + ", ".join(f'"{name}": {format_json_value(value)}' for name, value in row.items()) + "}"
        for row in table.to_pylist()
    ]
    path = output_directory / "a.json"
    path.write_text(layout.format(("\n" if layout == "{}" else ",").join(records)))
    assert_same_values(load_columns(path), table)


@SEEDED
@given(draw_table(PARQUET_VALUES), st.sampled_from(["duckdb", "polars"]))
def test_parquet_round_trip_keeps_values(output_directory, table, writer):
    path = output_directory / "a.parquet"
    if writer == "duckdb":
        duckdb.from_arrow(table).write_parquet(str(path))
    else:
        pl.from_arrow(table).write_parquet(path)
    assert load_columns(path) == table.to_pydict()


@SEEDED
@given(draw_table(WORKBOOK_VALUES))
def test_xlsx_round_trip_keeps_values(output_directory, table):
    book = openpyxl.Workbook()
    book.active.append(table.column_names)
    for row in table.to_pylist():
        book.active.append(list(row.values()))
    book.save(output_directory / "a.xlsx")
    assert_same_values(load_columns(output_directory / "a.xlsx"), table)
