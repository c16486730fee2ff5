"""Scripts whose last statement must return the same rows in ptreedb and in DuckDB."""

import datetime as dt
from decimal import Decimal

import duckdb
import pytest

import ptreedb

UPPER_UUID = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"
UUID_TABLE = f"CREATE TABLE x (a UUID); INSERT INTO x VALUES ('{UPPER_UUID}'), (NULL)"
TIME_TABLE = "CREATE TABLE x (a TIME); INSERT INTO x VALUES ('00:00:00'), ('09:00:00'), ('24:00:00')"
ENUM_TABLE = (
    "CREATE TABLE x (a ENUM('low', 'it''s', 'high')); INSERT INTO x VALUES ('high'), ('it''s'), ('low')"
)
PAIR_TABLE = "CREATE TABLE x AS SELECT 1 AS a, 2 AS b"
HUGE = 10**30 + 7

SCRIPTS = [
    "CREATE TABLE x (a TIMESTAMP_NS, b TIMESTAMP); INSERT INTO x VALUES "
    "(TIMESTAMP '2024-01-01 10:00:00.123456189', DATE '2024-01-01 10:00'); SELECT a::VARCHAR, b FROM x",
    "CREATE TABLE x AS SELECT [1] AS a; SELECT count(*) FROM x WHERE a < NULL OR a IS NULL",
    f"{TIME_TABLE}; SELECT count(*) FROM x WHERE a BETWEEN '08:00:00' AND '24:00:00'",
    f"{TIME_TABLE}; SELECT count(*) FROM x WHERE a IN (TIME '24:00:00.000')",
    f"{TIME_TABLE}; SELECT min(a)::VARCHAR, max(a)::VARCHAR FROM x",
    f"{TIME_TABLE}; DELETE FROM x WHERE a >= '24:00:00'; SELECT a::VARCHAR FROM x",
    f"{TIME_TABLE}; SELECT count(*) FROM x WHERE a < '10:00:00'; SELECT count(*) FROM x WHERE a < '24:00:00'",
    "CREATE TABLE x AS SELECT TIMESTAMP '2024-01-02' AS a; SELECT count(*) FROM x WHERE a = '2024-01-01 24:00:00'",
    "CREATE TABLE x (a VARCHAR); INSERT INTO x VALUES ('a'\n'b'), (E'c\\nd'), ($$e$$), ('f''g'); FROM x",
    "CREATE TABLE x AS SELECT 'ab' AS a; SELECT count(*) FROM x WHERE a = 'a'\n'b'",
    "CREATE TABLE x (a INT); INSERT INTO x VALUES (007), (1_000), (-0), (- 5), (+3), (2 * 3); FROM x",
    "CREATE TABLE x (a VARCHAR); INSERT INTO x VALUES (-0.1::DOUBLE), (1::DOUBLE), ('2024-1-1'::DATE), "
    "(NULL::DATE), (2.5::INT), (1 + 2::DOUBLE), ('2024-01-01 10:00:00'::TIMESTAMP::DATE), ('a'::TEXT), ('b'); FROM x",
    "CREATE TABLE x (a BIGINT, b DOUBLE); INSERT INTO x VALUES (-9223372036854775808, -.5), (1, 1.); FROM x",
    f"CREATE TABLE x (a HUGEINT); INSERT INTO x VALUES (7), ({HUGE}); SELECT a // 2 FROM x",
    "CREATE TABLE x (a HUGEINT); INSERT INTO x VALUES (7); SELECT sum(a) // 2, max(a) // 2 FROM x",
    f"CREATE TABLE x AS SELECT {HUGE} AS a; SELECT a // 2 FROM x",
    f"{UUID_TABLE}; SELECT count(*) FROM x WHERE a = '{UPPER_UUID.lower()}'",
    f"{UUID_TABLE}; SELECT a::VARCHAR, rowid FROM x WHERE a IN ('{UPPER_UUID}')",
    f"{UUID_TABLE}; SELECT count(*), max(typeof(x.a)) FROM x JOIN x AS y USING (a)",
    f"{UUID_TABLE}; CREATE TABLE y AS FROM x; DELETE FROM y WHERE a = '{UPPER_UUID}'; FROM y",
    f"{ENUM_TABLE}; INSERT INTO x VALUES (NULL); FROM x ORDER BY a",
    f"{ENUM_TABLE}; CREATE TABLE y AS FROM x; SELECT max(a), count(*) FILTER (a LIKE '%o%') FROM y",
    f"{PAIR_TABLE}; INSERT INTO x SELECT * FROM (SELECT b, a FROM x); FROM x",
    f"{PAIR_TABLE}; INSERT INTO x FROM (SELECT b, a FROM x) WHERE a > 0; FROM x",
    f"{PAIR_TABLE}; INSERT INTO x FROM (VALUES (3, 4)) AS v (b, a); FROM x",
    f"{PAIR_TABLE}; INSERT INTO x (FROM x); INSERT INTO x AS y (b, a) (SELECT 3, 4) UNION ALL SELECT 5, 6; FROM x",
    f"{PAIR_TABLE}; INSERT INTO main.x BY POSITION (b) VALUES (3); INSERT INTO x TABLE x; FROM x",
    f"{PAIR_TABLE}; CREATE TABLE y AS PIVOT x ON a USING sum(b); FROM y",
    f"{PAIR_TABLE}; DELETE FROM x AS y USING (SELECT 1 AS c) WHERE y.a = c; FROM x",
    "CREATE TABLE x (generated DATE, values INT, key INT, exclude INT, index TIME WITHOUT TIME ZONE, if INT,); "
    "INSERT INTO x (generated, values) VALUES (DATE '2024-01-01', 1); FROM x",
    "CREATE TABLE x (a DOUBLE PRECISION, b CHARACTER VARYING(5), c NUMERIC(9, 2), d TIMESTAMP WITH TIME ZONE, "
    "e INT8, f UBIGINT, g TIMESTAMP_NS, h FLOAT(53), i TIME_NS, j LOGICAL); SELECT count(*) FROM x",
    "CREATE TABLE copy (values INT); CREATE TABLE exists AS FROM copy; INSERT INTO exists VALUES (1); FROM exists",
    "CREATE TABLE values (key INT); INSERT INTO values (key) VALUES (1), (2); DELETE FROM values WHERE key = 1; "
    "CREATE TABLE IF NOT EXISTS insert AS FROM values; DROP TABLE IF EXISTS values; FROM insert",
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_matches_duckdb(db, script):
    assert db.sql(script).fetchall() == duckdb.connect().execute(script).fetchall()


@pytest.mark.parametrize(
    ("type_name", "values"),
    [
        ("TIMESTAMP", [dt.datetime(2024, 3, 31, 2, 30), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)]),
        ("VARCHAR[]", [[2**53 + 1], [2.5]]),
        ("DOUBLE", [0.1, Decimal("-1E+3"), 2**40, None, float("inf"), 5e-324]),
        ("VARCHAR", ["a'\0b", True, 1e100, Decimal("1.50"), dt.date(2024, 1, 1)]),
    ],
)
def test_parameters_in_values_are_stored_as_if_inserted_alone(db, type_name, values):
    reference = duckdb.connect()
    for run in db.sql, reference.execute:
        run(f"SET TimeZone = 'Europe/Oslo'; CREATE TABLE x (a {type_name})")
    db.sql(f"INSERT INTO x VALUES {', '.join(['(?)'] * len(values))}", values)
    for value in values:
        reference.execute("INSERT INTO x VALUES (?)", [value])
    assert db.sql("FROM x").fetchall() == reference.sql("FROM x").fetchall()


def test_python_filter_treats_hour_24_as_the_end_of_the_day(db):
    db.sql(TIME_TABLE)
    assert (db["x"]["a"] < "24:00:00").root_count == 2


def test_append_normalizes_uuids_and_refuses_other_text(db):
    db.sql(UUID_TABLE)
    db.load("x", {"a": [UPPER_UUID.replace("-", "")]}, mode="append")
    assert db.sql("SELECT DISTINCT a FROM x WHERE a IS NOT NULL").fetchall() == [(UPPER_UUID.lower(),)]
    with pytest.raises(ptreedb.Error, match="cannot hold 'none of these'"):
        db.load("x", {"a": ["none of these"]}, mode="append")


def test_append_refuses_text_that_is_not_an_enum_member(db):
    db.sql(ENUM_TABLE)
    db.load("x", {"a": ["it's"]}, mode="append")
    with pytest.raises(ptreedb.Error, match="cannot hold 'medium'"):
        db.load("x", {"a": ["low", "medium"]}, mode="append")
    assert len(db["x"]) == 4


def test_table_function_result_keeps_hugeint(db):
    db.sql("CREATE TABLE x (a HUGEINT); INSERT INTO x VALUES (7), (20)")
    assert db.sql("SELECT a // 2 FROM neighbors(x, point => {a: 0}, k => 1)").fetchall() == [(3,)]


@pytest.mark.parametrize(
    ("statement", "parameters"),
    [
        ("INSERT INTO orders VALUES ('a', 1, 2), ('b', 1)", None),
        ("INSERT INTO orders (city) VALUES (?)", ["\ud800"]),
        ("INSERT INTO orders (city) VALUES (?)", [object()]),
        ("INSERT INTO orders (items) VALUES (DATE 'x')", None),
        ("SELECT ?", ["\ud800"]),
        ("CREATE TABLE x (a INT, A INT)", None),
        ("CREATE TABLE x (a NO_SUCH_TYPE)", None),
        ("CREATE TABLE x (a INT, b AS (a + 1))", None),
        ("CREATE TABLE x (a VARCHAR COLLATE nocase)", None),
        ("CREATE TABLE x (a INT) WITH (b = 1)", None),
        ("CREATE TABLE x ()", None),
        ("CREATE TABLE a.b.c.d (a INT)", None),
        ("COPY orders TO ?", [5]),
        ("COPY orders TO ?", ["a\0b.csv"]),
        ("COPY orders TO 'missing_directory/a.csv'", None),
        ("COPY FROM DATABASE a TO b", None),
        ("FROM outliers(())", None),
        ("FROM outliers((FROM orders WHERE amont > 1))", None),
        ("FROM outliers((SELECT amont FROM orders))", None),
        ("FROM outliers((FROM orders WHERE items > 1000))", None),
        ("FROM outliers((SELECT -items FROM orders WHERE items + 1 > 1000))", None),
        ("SET TimeZone = 'Nowhere'", None),
    ],
)
def test_invalid_statement_raises_a_ptreedb_error(db, statement, parameters):
    with pytest.raises(ptreedb.Error, match=r"\w"):
        db.sql(statement, parameters)
    assert db.sql("SHOW TABLES").fetchall() == [("orders",)]
    assert len(db["orders"]) == 6
