from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import ptreedb


def fetch_scalar(db, sql, parameters=None):
    [(value,)] = db.sql(sql, parameters).fetchall()
    return value


@pytest.mark.parametrize("value", ["x' OR '1' = '1", "'; DROP TABLE orders; --", "$1", "?", "a\0b", "\\'"])
def test_parameter_is_not_interpreted_as_sql(db, value):
    assert fetch_scalar(db, "SELECT count(*) FROM orders WHERE city = ?", [value]) == 0
    assert fetch_scalar(db, "SELECT count(*) FROM orders WHERE city || '' = ?", [value]) == 0
    db.sql("INSERT INTO orders (city) VALUES (?)", [value])
    assert fetch_scalar(db, "SELECT city FROM orders WHERE city = $c", {"c": value}) == value
    assert fetch_scalar(db, "DELETE FROM orders WHERE city = ?", [value]) == 1
    assert len(db["orders"]) == 6


def test_placeholders_in_strings_and_comments_are_ignored(db):
    assert db.sql("SELECT '?' AS \"$1\", ? AS b /* ? */ -- $2", [5]).fetchall() == [("?", 5)]


def test_placeholders_are_numbered_across_statements(db):
    script = "CREATE TABLE a AS SELECT ? AS x; INSERT INTO a VALUES (?); SELECT sum(x) FROM a WHERE x < ?"
    assert fetch_scalar(db, script, [1, 20, 300]) == 21


def test_parameters_accept_numpy_decimal_and_date_values(db):
    assert (
        fetch_scalar(db, "SELECT count(*) FROM orders WHERE items > ? AND amount < ?", np.array([1, 100]))
        == 2
    )
    assert fetch_scalar(db, "SELECT count(*) FROM orders WHERE amount = ?", [Decimal("10.5")]) == 1
    assert fetch_scalar(db, "SELECT year(?)", [date(2024, 1, 1)]) == 2024


def test_options_and_tables_may_be_parameters(db):
    sql = "SELECT items FROM outliers(?, columns => ?, k => ?, top => $4)"
    assert fetch_scalar(db, sql, ["orders", ["items"], 2, 1]) == 40
    frame = pa.table({"items": [1, 2, 3, 70]})
    assert fetch_scalar(db, sql, [frame, "items", 2, 1]) == 70
    assert "source(<Table>)" in db.sql(f"EXPLAIN {sql}", [frame, "items", 2, 1]).to_text()


@pytest.mark.parametrize(
    ("sql", "parameters", "message"),
    [
        ("SELECT ?, ?", [1], r"Missing value for parameter \$2"),
        ("SELECT $low", {"high": 1}, r"Missing value for parameter \$low"),
        ("SELECT ?", [1, 2], r"no parameter \$2"),
        ("SELECT ?", "a", "a list or a dict"),
        ("SELECT ?", [object()], "object"),
        (b"SELECT 1", None, "not a bytes"),
        (" ; -- nothing", None, "no statement"),
        ("SELECT '\ud800'", None, "invalid Unicode character"),
    ],
)
def test_invalid_arguments_raise_specific_errors(db, sql, parameters, message):
    with pytest.raises(ptreedb.Error, match=message):
        db.sql(sql, parameters)
