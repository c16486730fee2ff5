"""Generated typed tables are written to each database system, loaded, and compared value by value."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from decimal import Context, Decimal
from typing import NamedTuple

import duckdb
from hypothesis import given, settings
from hypothesis import strategies as st

import ptreedb


class ColumnType(NamedTuple):
    declaration: str
    values: st.SearchStrategy
    to_parameter: Callable = lambda value: value
    to_expected: Callable = lambda value: value


def generate_integers(bit_count):
    return st.integers(-(2 ** (bit_count - 1)), 2 ** (bit_count - 1) - 1)


def generate_decimals(precision, scale):
    limit = 10**precision - 1
    return st.integers(-limit, limit).map(lambda digits: Decimal(digits).scaleb(-scale, Context(prec=99)))


def format_decimal(value):
    return f"{value:f}"


def convert_to_utc(value):
    return value.replace(tzinfo=UTC)


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8) | st.sampled_from(
    ["", " ", "NULL", "NA", "\\N", "\\.", "007", "1.10", "1,5", "true", "2024-01-01", '"', "a\r\nb", "\ufeff"]
)
BYTES = st.binary(max_size=4) | st.sampled_from([b"\x12\x34", b"\x1e\x10"])
STANDARD_TYPES = [
    ColumnType("SMALLINT", generate_integers(16)),
    ColumnType("BIGINT", generate_integers(64)),
    ColumnType("BOOLEAN", st.booleans()),
    ColumnType("VARCHAR(20)", TEXTS),
    ColumnType("DATE", st.dates(), str),
]
DECIMAL_TYPES = [
    ColumnType(f"DECIMAL({precision}, {scale})", generate_decimals(precision, scale), format_decimal)
    for precision, scale in [(10, 2), (38, 0), (38, 20), (5, 5)]
]
WIDE_DECIMAL_TYPE = ColumnType("DECIMAL(65, 30)", generate_decimals(38, 12), format_decimal)
POSTGRESQL_STYLE_TYPES = [
    *STANDARD_TYPES,
    *DECIMAL_TYPES,
    ColumnType("REAL", st.floats(width=32), repr),
    ColumnType("DOUBLE PRECISION", st.floats(), repr),
    ColumnType("TIME", st.times(), str),
    ColumnType("TIMESTAMP", st.datetimes(), str),
    ColumnType("TIMESTAMPTZ", st.datetimes().map(convert_to_utc), str),
    ColumnType("UUID", st.uuids().map(str)),
]
SQLITE_TYPES = [
    *STANDARD_TYPES,
    ColumnType("REAL", st.floats(allow_nan=False)),  # SQLite stores NaN as NULL.
    ColumnType("NUMERIC", st.floats(-1e15, 1e15)),
    ColumnType("", st.floats(allow_nan=False)),
    ColumnType("", generate_integers(64)),
    ColumnType("TIME", st.times(), str),
    ColumnType("TIMESTAMP", st.datetimes(), str),
    ColumnType("BLOB", BYTES),
]
DUCKDB_TYPES = [
    *POSTGRESQL_STYLE_TYPES,
    ColumnType("UBIGINT", st.integers(0, 2**64 - 1)),
    ColumnType("HUGEINT", generate_integers(126), str),
    ColumnType("ENUM('b', 'a')", st.sampled_from("ab")),
]
POSTGRESQL_TYPES = [
    *POSTGRESQL_STYLE_TYPES,
    WIDE_DECIMAL_TYPE,
    ColumnType("NUMERIC", generate_decimals(20, 2) | generate_decimals(25, 18), format_decimal),
    ColumnType("BYTEA", BYTES),
    ColumnType("TEXT[]", st.lists(st.none() | TEXTS | st.sampled_from(["{", "a,b"]), max_size=3)),
    ColumnType("BIGINT[]", st.lists(st.none() | generate_integers(64), max_size=3)),
    ColumnType("FLOAT8[]", st.lists(st.none() | st.floats(allow_nan=False), max_size=3)),
]
MARIADB_TYPES = [
    *STANDARD_TYPES,
    *DECIMAL_TYPES,
    WIDE_DECIMAL_TYPE,
    ColumnType("BIGINT UNSIGNED", st.integers(0, 2**64 - 1)),
    ColumnType("BIT(64)", st.integers(0, 2**64 - 1)),
    ColumnType("FLOAT", st.floats(width=32, allow_nan=False, allow_infinity=False)),
    ColumnType("DOUBLE", st.floats(allow_nan=False, allow_infinity=False)),
    ColumnType("DATETIME(6)", st.datetimes(), str),
    ColumnType("YEAR", st.integers(1901, 2155)),
    ColumnType(
        "TIMESTAMP(6) NULL",
        st.datetimes(datetime(1971, 1, 1), datetime(2037, 1, 1)).map(convert_to_utc),
        lambda value: f"{value:%F %T.%f}",
    ),
    ColumnType("BLOB", BYTES),
]


def generate_rows(column_types):
    return st.lists(
        st.tuples(*(st.none() | column.values for column in column_types)), min_size=1, max_size=6
    )


def write_table(cursor, column_types, rows, placeholder):
    declarations = ", ".join(f"c{index} {column.declaration}" for index, column in enumerate(column_types))
    cursor.execute("DROP TABLE IF EXISTS round_trip")
    cursor.execute(f"CREATE TABLE round_trip ({declarations})")
    for row in rows:
        parameters = [
            None if value is None else column.to_parameter(value)
            for column, value in zip(column_types, row, strict=True)
        ]
        cursor.execute(f"INSERT INTO round_trip VALUES ({', '.join([placeholder] * len(row))})", parameters)


def assert_loads_equal(source, column_types, rows, **options):
    actual = ptreedb.connect().load("t", source, **options or {"table": "round_trip"}).rows().arrow()
    for index, column in enumerate(column_types):
        expected_values = [None if row[index] is None else column.to_expected(row[index]) for row in rows]
        for value, expected in zip(actual[f"c{index}"].to_pylist(), expected_values, strict=True):
            is_nan = value != value and expected != expected
            assert value == expected or is_nan, column.declaration


@settings(max_examples=40)
@given(rows=generate_rows(SQLITE_TYPES))
def test_sqlite_round_trip_preserves_every_value(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("sqlite") / "a.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        write_table(connection, SQLITE_TYPES, rows, "?")
    assert_loads_equal(path, SQLITE_TYPES, rows)


@settings(max_examples=20)
@given(rows=generate_rows(DUCKDB_TYPES))
def test_duckdb_round_trip_preserves_every_value(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("duckdb") / "a.db"
    with duckdb.connect(path) as connection:
        write_table(connection, DUCKDB_TYPES, rows, "?")
    assert_loads_equal(path, DUCKDB_TYPES, rows)


@settings(max_examples=30)
@given(rows=generate_rows(POSTGRESQL_TYPES))
def test_postgresql_round_trip_preserves_every_value(postgresql, rows):
    with postgresql.connection.cursor() as cursor:
        write_table(cursor, POSTGRESQL_TYPES, rows, "%s")
    assert_loads_equal(postgresql.build_url(), POSTGRESQL_TYPES, rows)


@settings(max_examples=30)
@given(rows=generate_rows(MARIADB_TYPES))
def test_mariadb_round_trip_preserves_every_value(mariadb, rows):
    mariadb.execute("SET time_zone = '+00:00'")
    try:
        with mariadb.connection.cursor() as cursor:
            write_table(cursor, MARIADB_TYPES, rows, "%s")
    finally:
        mariadb.execute("SET time_zone = DEFAULT")
    assert_loads_equal(mariadb.build_url(), MARIADB_TYPES, rows)
    assert_loads_equal(
        mariadb.build_url(), MARIADB_TYPES, rows, query="SELECT * FROM round_trip ORDER BY NULL"
    )
