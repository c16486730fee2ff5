"""INSERT converts each value as if it were inserted alone."""

from datetime import timedelta

import duckdb
import pytest

import ptreedb


@pytest.mark.parametrize(
    ("type_", "rows", "parameters"),
    [
        ("VARCHAR", "(5), ('abc'), (DEFAULT), (1.50), (2), (true), (1e0), (9007199254740993)", None),
        ("VARCHAR", "(?), (?), (?), (?)", [1, 2.5, None, "007"]),
        ("DECIMAL(6, 2)", "(1), ('2.5'), (0.3e0), (0.1), (NULL), ((SELECT 7))", None),
        ("DATE", "('2024-01-01'), (DATE '2024-01-02')", None),
        ("TIMESTAMP", "('9999-01-01 10:00:00.5'), (DATE '2024-01-02')", None),
        ("BOOLEAN", "(1), ('no'), (true)", None),
        ("INTEGER", "(NULL), (NULL)", None),
    ],
)
def test_values_of_several_types_are_stored_as_in_duckdb(db, type_, rows, parameters):
    reference = duckdb.connect()
    for run in db.sql, reference.execute:
        run(f"CREATE TABLE t (x {type_})")
        run(f"INSERT INTO t VALUES {rows}", parameters)
    assert db.sql("FROM t").fetchall() == reference.sql("FROM t").fetchall()


@pytest.mark.parametrize(
    ("type_", "rows", "message"),
    [
        ("BIGINT", "(1e0), (9007199254740993)", "No type holds all the values for column 'x'"),
        ("INTEGER", "(1), ('2.5')", "cannot hold '2.5'"),
        ("TIMESTAMP", "('2024-01-01 10:00:00.123456789')", "cannot hold"),
    ],
)
def test_inferred_type_rejects_lossy_conversion(db, type_, rows, message):
    with pytest.raises(ptreedb.Error, match=message):
        db.sql(f"CREATE TABLE t AS SELECT NULL::{type_} AS x LIMIT 0; INSERT INTO t VALUES {rows}")
    assert len(db["t"]) == 0


@pytest.mark.parametrize("query", ["FROM source(?)", "SELECT code FROM source(?) WHERE code IS NOT NULL"])
def test_insert_from_file_keeps_numeric_strings_in_varchar(db, tmp_path, query):
    (tmp_path / "codes.csv").write_text("code\n1.50\n2.10\n1e3\n")
    db.sql(f"CREATE TABLE t (code VARCHAR); INSERT INTO t {query}", [str(tmp_path / "codes.csv")])
    assert db.sql("FROM t").fetchall() == [("1.50",), ("2.10",), ("1e3",)]


@pytest.fixture
def unparsed_file(tmp_path):
    path = tmp_path / "orders.csv"
    path.write_text("id,amount\n" + "".join(f"{index},1.5\n" for index in range(40)) + "40,12..5\n")
    return str(path)


def test_renamed_column_keeps_its_unparsed_column(db, unparsed_file):
    db.load("t", unparsed_file)
    db.sql("ALTER TABLE t RENAME amount TO price; INSERT INTO t VALUES (41, 2.5)")
    assert db.sql("SELECT price_unparsed FROM t WHERE price IS NULL").fetchall() == [("12..5",)]


def test_dropped_column_takes_its_unparsed_column(db, unparsed_file):
    db.load("t", unparsed_file)
    db.sql("ALTER TABLE t DROP amount")
    assert db["t"].columns == ["id"]


@pytest.mark.parametrize(
    "statements",
    [
        "CREATE TABLE t AS SELECT id, amount AS price FROM source(?)",
        "CREATE TABLE t AS SELECT id, amount price, FROM source(?) WHERE id > 3 ORDER BY id",
        "CREATE TABLE t AS SELECT f.id, f.amount * 100 AS price FROM source(?) AS f JOIN range(99) ON range = id",
        "CREATE TABLE t AS SELECT CASE WHEN id IS DISTINCT FROM 1 THEN id END id, amount price FROM source(?)",
        "CREATE TABLE t (id INT, price DOUBLE); INSERT INTO t SELECT id, amount FROM source(?)",
        "CREATE TABLE t (id INT, price DOUBLE); INSERT INTO t (price, id) SELECT amount, id FROM source(?)",
        "CREATE TABLE t (id INT, price DOUBLE); INSERT INTO t BY NAME SELECT amount price, id FROM source(?)",
    ],
)
def test_select_list_keeps_unparsed_text(db, unparsed_file, statements):
    db.sql(statements, [unparsed_file])
    assert db.sql("FROM t WHERE price_unparsed IS NOT NULL").fetchall() == [(40, None, "12..5")]


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE t AS SELECT DISTINCT amount FROM source(?)",
        "CREATE TABLE t AS SELECT price FROM (SELECT amount AS price FROM source(?))",
        "INSERT INTO orders (amount) SELECT amount FROM source(?) UNION ALL SELECT 1",
        "UPDATE orders SET amount = f.amount FROM source(?) AS f WHERE id = items",
    ],
)
def test_statement_that_would_lose_unparsed_text_is_rejected(db, unparsed_file, statement):
    before = db.sql("FROM orders").fetchall()
    with pytest.raises(ptreedb.Error, match='Also store "amount_unparsed"'):
        db.sql(statement, [unparsed_file])
    assert (db.tables, db.sql("FROM orders").fetchall()) == (["orders"], before)


@pytest.mark.parametrize("select_list", ["id", "sum(amount) AS id"])
def test_note_reports_unparsed_text_that_is_not_stored(db, unparsed_file, select_list):
    result = db.sql(f"CREATE TABLE t AS SELECT {select_list} FROM source(?)", [unparsed_file])
    assert "The query does not select 'amount_unparsed', so that text was not stored." in result.notes
    assert db["t"].columns == ["id"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("to_hours(3000000)", timedelta(hours=3_000_000)),
        ("-to_hours(3000001) - to_seconds(1.5)", -timedelta(hours=3_000_001, seconds=1.5)),
        ("[[to_hours(3000000), NULL], NULL]", [[(0, 125_000, 0), None], None]),
        ("{a: 1, b: array_value(to_hours(3000000))}", {"a": 1, "b": [(0, 125_000, 0)]}),
        ("MAP {'a': to_hours(3000000)}", [("a", (0, 125_000, 0))]),
    ],
)
def test_interval_of_centuries_in_hours_does_not_overflow(db, expression, expected):
    db.sql(f"CREATE TABLE t AS SELECT {expression} AS x UNION ALL SELECT NULL")
    assert db.sql(f"SELECT x, x = {expression} FROM t").fetchall() == [(expected, True), (None, None)]
