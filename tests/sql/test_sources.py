import socket
import sqlite3
from contextlib import closing

import pytest

import ptreedb

PASSWORD = "hunter2hunter2hunter2hunter2"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def url():
    """A URL with a local port that this test binds without listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"postgresql://ann:{PASSWORD}@127.0.0.1:{bound_socket.getsockname()[1]}/shop"


def test_source_reads_a_sqlite_table_or_query(db):
    with closing(sqlite3.connect("shop.db")) as other:
        other.executescript("CREATE TABLE sales (n INTEGER); INSERT INTO sales VALUES (1), (2), (40)")
    db.sql("CREATE TABLE sales AS FROM source('shop.db', table => 'sales')")
    assert db["sales"].rows().fetchall() == [(1,), (2,), (40,)]
    joined = "SELECT city FROM orders JOIN source('shop.db', query => ?) ON n = items"
    assert db.sql(joined, ["SELECT max(n) AS n FROM sales"]).fetchall() == [("Porto",)]


def test_file_reference_matches_load(db, tmp_path):
    (tmp_path / "a.csv").write_text("Sales in March\n\nshop;total\nA;1.234,5\nB;n/a\nC;7,5\n")
    loaded, result = db.load("a", "a.csv"), db.sql("FROM 'a.csv'")
    assert result.fetchall() == loaded.rows().fetchall() == [("A", 1234.5), ("B", None), ("C", 7.5)]
    assert result.notes == loaded.notes
    assert [row[:2] for row in db.sql("DESCRIBE 'a.csv'").fetchall()] == [
        ("shop", "VARCHAR"),
        ("total", "DOUBLE"),
    ]
    twice = "WITH f AS NOT MATERIALIZED (FROM 'a.csv') SELECT count(*) FROM f a JOIN f b ON a.total > b.total"
    assert db.sql(twice).fetchall() == [(1,)]


@pytest.mark.parametrize("extension", ["csv", "tsv", "json", "parquet", "arrow", "xlsx"])
def test_copy_round_trips(db, extension):
    assert db.sql(f"COPY orders TO 'out.{extension}'").fetchall() == [(6,)]
    assert db.sql(f"FROM 'out.{extension}'").fetchall() == db["orders"].rows().fetchall()


def test_copy_to_tsv_writes_tabs(db, tmp_path):
    db.sql("COPY orders TO ?", ["out.tsv"])
    assert (tmp_path / "out.tsv").read_text().startswith("city\tamount\titems\n")


def test_failed_copy_keeps_the_existing_file(db, tmp_path):
    (tmp_path / "out.csv").write_text("kept")
    with pytest.raises(ptreedb.Error, match="Oslo"):
        db.sql("COPY (SELECT city::INTEGER FROM orders) TO 'out.csv'")
    assert (tmp_path / "out.csv").read_text() == "kept"


@pytest.mark.parametrize(
    "statement",
    [
        "FROM source('{url}', table => 'orders')",
        "FROM '{url}'",
        'FROM source("{url}", table => orders)',
        "FROM source('{start}' || '{end}', table => 'orders')",
        "SELECT (SELECT count(*) FROM source('{url}', table => 'orders'))",
        "FROM outliers(source('{url}', table => 'orders'))",
        "FROM outliers(orders, reference => '{url}')",
        "WITH o AS (FROM source('{url}', table => 'orders')) FROM outliers(o)",
        "FROM source('{url}', tabel => 'orders')",
        "FROM source('{url}' table => 'orders')",
        "FROM source({url})",
        "FROM source('{url}",
        'SELECT 1 a "{url}"',
        "FROM sorce('{url}')",
        "FROM source('a.csv', skip => '{url}')",
        "FROM outliers(orders, method => '{url}')",
    ],
)
@pytest.mark.parametrize("prefix", ["EXPLAIN ", "CREATE TABLE copied AS "])
def test_plans_and_errors_redact_passwords(db, url, prefix, statement):
    password_start = url.index(PASSWORD)
    try:
        result = db.sql(
            prefix + statement.format(url=url, start=url[:password_start], end=url[password_start:])
        )
        output = result.to_text() + " ".join(result.notes)
    except ptreedb.Error as error:
        output = str(error)
    assert output
    assert "hunter2" not in output
