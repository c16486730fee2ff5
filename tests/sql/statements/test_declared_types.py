"""INSERT and UPDATE cast to a declared type as DuckDB does, and never change it."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import pytest

import ptreedb

# Each statement stores one parameter. A single row of constants bypasses DuckDB, and the others do not.
STATEMENTS = ["INSERT INTO t VALUES (?)", "INSERT INTO t SELECT ?", "UPDATE t SET x = ?"]


@pytest.mark.parametrize(
    ("type_name", "values"),
    [
        ("FLOAT", [0.2, 16_777_217, Decimal("0.1"), Decimal("1234.56789"), "1e-3"]),
        ("DOUBLE", [2**53 + 1, Decimal("0.1234567890123456789"), True]),
        ("DECIMAL(10,2)", [10 / 3, 24.99, 1.005, Decimal("1.005"), 7, "1.239"]),
        ("SMALLINT", [7, 7.0, Decimal("-7.00"), "7", "1e2", True]),
        ("DATE", [date(2024, 1, 2), datetime(2024, 1, 2), "2024-1-2", "2024-01-02 00:00:00"]),
        ("TIMESTAMP", [date(2024, 1, 2), "2024-01-02T10:00", "2024-01-02 10:00:00.123456789"]),
        ("DECIMAL(38,20)", [0.1, 1e-7, 12345.678, 2**40, Decimal("0.1234567890123456789")]),
        ("TIMESTAMPTZ", [datetime(2024, 1, 2, tzinfo=UTC), "2024-01-02 10:00:00+02"]),
        ("BOOLEAN", [False, 2, "yes"]),
        ("FLOAT[2]", [[0.1, 2], [1, None]]),
        ("INTERVAL", [timedelta(days=2, seconds=1), "1 month"]),
    ],
)
def test_value_is_cast_as_in_duckdb(db, type_name, values):
    reference = duckdb.connect()
    for run in db.sql, reference.execute:
        run(f"CREATE TABLE t (x {type_name})")
    for value in values:
        for run in db.sql, reference.execute:
            for statement in reversed(STATEMENTS):
                run(statement, [value])
        query = "SELECT x::VARCHAR, typeof(x) FROM t"
        assert db.sql(query).fetchall() == reference.sql(query).fetchall()


@pytest.mark.parametrize(
    ("type_name", "value"),
    [
        ("INTEGER", 2.5),
        ("BIGINT", Decimal("9007199254740993.5")),
        ("INTEGER", "2.5"),
        ("INTEGER", 2**31),
        ("INTEGER", float("nan")),
        ("FLOAT", 1e300),
        ("DECIMAL(4,2)", 100),
        ("INTEGER[]", [1.5]),
        ("INTEGER[]", ["a"]),
        ("DATE", datetime(2024, 1, 2, 0, 0, 1)),
        ("DATE", "2024-01-02 10:30"),
        ("DATE", "2024-02-30"),
    ],
)
def test_unrepresentable_value_is_rejected(db, type_name, value):
    db.sql(f"CREATE TABLE t (x {type_name}); INSERT INTO t VALUES (NULL)")
    for statement in STATEMENTS:
        with pytest.raises(ptreedb.QueryError, match=r"Column 'x' is .* which cannot hold"):
            db.sql(statement, [value])
    assert db.sql("SELECT x, typeof(x) FROM t").fetchall() == [(None, type_name)]


def test_insert_does_not_change_comparisons_of_existing_rows(db):
    db.sql("CREATE TABLE t (x FLOAT); INSERT INTO t VALUES (0.1); INSERT INTO t VALUES (?)", [0.2])
    assert db.sql("SELECT count(*) FROM t WHERE x = 0.1").fetchone() == (1,)
