import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest

import ptreedb
from ptreedb import Error
from tests.support.ingest import read_source


def create_sqlite_file(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def create_duckdb_file(path, script):
    with duckdb.connect(path) as connection:
        connection.execute(script)
    return path


@pytest.fixture(params=[create_sqlite_file, create_duckdb_file])
def shop_database(request, tmp_path):
    return request.param(
        tmp_path / "shop #1 [a].db",
        """CREATE TABLE orders (id BIGINT, amount DOUBLE, zip TEXT, day DATE, seen TIMESTAMP, paid BOOLEAN);
        INSERT INTO orders VALUES (9007199254740993, 2, '1234', '2024-03-02', '2024-03-02 10:00:00', 1),
            (NULL, NULL, NULL, NULL, NULL, NULL), (3, 4, '', '2024-03-03', '2024-03-03 00:00:00.5', 0);
        CREATE VIEW large AS SELECT id FROM orders WHERE id > 3""",
    )


def test_table_keeps_its_types(shop_database):
    loaded = read_source(shop_database, table="Orders")
    assert loaded.types["amount"] == "double"
    assert loaded.columns == {
        "id": [9007199254740993, None, 3],
        "amount": [2, None, 4],
        "zip": ["1234", None, ""],
        "day": [date(2024, 3, 2), None, date(2024, 3, 3)],
        "seen": [datetime(2024, 3, 2, 10), None, datetime(2024, 3, 3, 0, 0, 0, 500000)],
        "paid": [True, None, False],
    }
    assert loaded.types["paid"] == "bool"


def test_view_query_and_empty_result_are_read(shop_database):
    assert read_source(shop_database, table="large").columns == {"id": [9007199254740993]}
    assert read_source(shop_database, query="SELECT sum(amount) / 9 AS x FROM orders;").columns == {
        "x": [6 / 9]
    }
    assert read_source(shop_database, query="SELECT amount FROM orders WHERE id < 0").types == {
        "amount": "double"
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has 'large', 'orders'"),
        ({"table": "order"}, "Did you mean 'orders'"),
        ({"table": "orders", "query": "SELECT 1"}, "not both"),
        ({"query": "SELECT nope FROM orders"}, "nope"),
        ({"table": "orders", "sheet": "a"}, "sheet does not apply"),
    ],
)
def test_invalid_options_are_rejected(shop_database, options, message):
    with pytest.raises(Error, match=message):
        read_source(shop_database, **options)


@pytest.mark.parametrize(
    "query", ["DELETE FROM orders", "COPY orders TO '{}'", "VACUUM INTO '{}'", "ATTACH '{}' AS b"]
)
def test_write_query_is_rejected(shop_database, query):
    before = shop_database.read_bytes()
    with pytest.raises(Error):
        read_source(shop_database, query=query.format(shop_database.parent / "new"))
    assert (shop_database.read_bytes(), list(shop_database.parent.iterdir())) == (before, [shop_database])


def test_truncated_database_is_rejected(shop_database):
    shop_database.write_bytes(shop_database.read_bytes()[:3000])
    with pytest.raises(Error, match="cannot be read"):
        read_source(shop_database, table="orders")


def test_file_url_is_read(tmp_path):
    path = create_sqlite_file(tmp_path / "a.db", "CREATE TABLE t AS SELECT 1 AS x")
    assert read_source(f"sqlite:///{path}").columns == {"x": [1]}
    with pytest.raises(Error, match="There is no file"):
        read_source(f"sqlite:///{tmp_path}/b.db")
    assert list(tmp_path.iterdir()) == [path]


def test_sqlite_column_is_typed_from_all_its_values(tmp_path):
    script = """CREATE TABLE t (late, dirty INTEGER, bytes BLOB);
        INSERT INTO t WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50000)
            SELECT NULL, i, NULL FROM n;
        INSERT INTO t VALUES (1, '', x'00ff'), (2.5, 'oops', x'12')"""
    loaded = read_source(create_sqlite_file(tmp_path / "a.db", script))
    assert loaded.table[-2:].to_pydict() == {
        "late": [1, 2.5],
        "dirty": [None, None],
        "bytes": [b"\x00\xff", b"\x12"],
        "dirty_unparsed": [None, "oops"],
    }
    assert "'oops' in row 50002" in loaded.notes


def test_sqlite_table_imported_from_csv_is_inferred(tmp_path):
    script = "CREATE TABLE t (a TEXT, b TEXT); INSERT INTO t VALUES ('1.5', '007'), ('', '010')"
    assert read_source(create_sqlite_file(tmp_path / "a.db", script)).columns == {
        "a": [1.5, None],
        "b": ["007", "010"],
    }


def test_duckdb_file_open_in_the_caller_is_read(tmp_path):
    path = create_duckdb_file(tmp_path / "a.db", "CREATE TABLE t AS SELECT 1 AS x")
    with duckdb.connect(path, read_only=True):
        assert read_source(path).columns == {"x": [1]}


def test_duckdb_keeps_every_digit(tmp_path):
    script = f"CREATE TABLE t AS SELECT 0.10::DECIMAL(30, 20) AS d, {10**30 + 1}::HUGEINT AS h"
    assert read_source(create_duckdb_file(tmp_path / "a.db", script)).columns == {
        "d": [Decimal("0.1")],
        "h": [10**30 + 1],
    }


@pytest.mark.parametrize(
    ("declaration", "literals", "expected"),
    [
        ("BLOB", ["x'1234'", "x'1e10'"], [b"\x12\x34", b"\x1e\x10"]),
        ("", ["x'1234'", "x'1e10'"], [b"\x12\x34", b"\x1e\x10"]),
        ("REAL", ["1.5", "x'12'"], ["1.5", "12"]),
        ("BLOB", ["1", "2"], [1, 2]),
        ("", ["'1.10'", "'1.1'"], ["1.10", "1.1"]),
        ("BOOLEAN", ["0", "1", "-1"], [0, 1, -1]),
        ("NUMERIC", ["1e30", "2e30"], [1e30, 2e30]),
        ("NUMERIC", ["9007199254740993", "0.5"], [9007199254740993, Decimal("0.5")]),
        ("NUMERIC", ["9007199254740993", "0.1234567891"], [9007199254740993, Decimal("0.1234567891")]),
        ("NUMERIC", ["9e999", "0.5"], [float("inf"), 0.5]),
    ],
)
def test_sqlite_column_keeps_its_stored_values(tmp_path, declaration, literals, expected):
    script = f"CREATE TABLE t (x {declaration}); INSERT INTO t VALUES ({'), ('.join(literals)})"
    assert read_source(create_sqlite_file(tmp_path / "a.db", script)).columns == {"x": expected}


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_sqlite_real_is_independent_of_the_decimal_mark(tmp_path, options):
    script = "CREATE TABLE t (x REAL, y); INSERT INTO t VALUES (1.234, '1,5'), (52.764, '2,25')"
    loaded = read_source(create_sqlite_file(tmp_path / "a.db", script), **options)
    assert loaded.columns == {"x": [1.234, 52.764], "y": [1.5, 2.25]}


@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE t (zip TEXT, city TEXT, id INT); INSERT INTO t VALUES ('20095', 'a', 1)",
        "CREATE TABLE t (zip TEXT PRIMARY KEY, city TEXT); INSERT INTO t VALUES ('20095', 'a')",
        "CREATE TABLE t (zip TEXT, city TEXT); INSERT INTO t VALUES ('20095', NULL)",
    ],
)
def test_sqlite_text_that_was_not_imported_stays_text(tmp_path, script):
    loaded = read_source(create_sqlite_file(tmp_path / "a.db", script), query="SELECT zip, city FROM t")
    assert loaded.columns["zip"] == ["20095"]


WAL_SCRIPT = "PRAGMA journal_mode = wal; CREATE TABLE t AS SELECT 1 AS x"


def test_closed_wal_database_is_unchanged_and_gets_no_auxiliary_files(tmp_path):
    path = create_sqlite_file(tmp_path / "a.db", WAL_SCRIPT)
    content = path.read_bytes()
    assert read_source(path).columns == {"x": [1]}
    with pytest.raises(Error):
        read_source(path, query="DELETE FROM t RETURNING x")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (content, [path])


def test_open_wal_database_includes_its_log(tmp_path):
    with closing(sqlite3.connect(path := create_sqlite_file(tmp_path / "a.db", WAL_SCRIPT))) as connection:
        connection.executescript("INSERT INTO t VALUES (2); BEGIN; INSERT INTO t VALUES (3)")
        assert read_source(path).columns == {"x": [1, 2]}


def test_wal_database_in_a_read_only_directory_loads():
    with tempfile.TemporaryDirectory() as directory:
        path = create_sqlite_file(Path(directory) / "a.db", WAL_SCRIPT)
        read_source(path)  # Imports the reader, whose files the unprivileged user may be unable to read.
        path.parent.chmod(0o555)
        if is_root := os.getuid() == 0:  # Permissions do not apply to root.
            os.setresuid(65534, 65534, 0)
        try:
            assert read_source(path).columns == {"x": [1]}
        finally:
            if is_root:
                os.setresuid(0, 0, 0)


def is_locked(path):
    """Return whether another process is denied an exclusive record lock on `path`."""
    code = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return (
        b"BlockingIOError"
        in subprocess.run([sys.executable, "-S", "-c", code, path], capture_output=True).stderr
    )


def load_through_each_api(path):
    """Load `path` through each kind of public call, and return the rows of those that must succeed."""
    db = ptreedb.connect()
    for source in (f"{path}*", [path, path], path.parent, f"sqlite:///{path}", f"duckdb:///{path}"):
        with suppress(Error):
            read_source(source)
    (link := path.with_name("link")).symlink_to(path)
    return [
        db.load("t", link).rows().arrow()["x"].to_pylist(),
        db.sql("FROM source(?)", [str(path)]).arrow()["x"].to_pylist(),
        db.sql(f"FROM '{path}'").arrow()["x"].to_pylist(),
    ]


@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
def test_load_keeps_the_sqlite_locks_of_the_caller(tmp_path, journal_mode):
    path = create_sqlite_file(tmp_path / "a.db", WAL_SCRIPT.replace("wal", journal_mode))
    assert not is_locked(path)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("INSERT INTO t VALUES (2)")
        assert load_through_each_api(path) == [[1]] * 3
        assert is_locked(path)
        assert journal_mode != "wal" or is_locked(f"{path}-shm")
        connection.commit()
    assert read_source(path).columns == {"x": [1, 2]}


def test_load_keeps_the_lock_on_a_sqlite_file_before_its_first_commit(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.db")) as connection:
        connection.executescript("BEGIN; CREATE TABLE t (x)")
        with pytest.raises(Error, match="is empty"):
            read_source(path)
        assert is_locked(path)


@pytest.mark.parametrize("read_only", [False, True])
def test_load_keeps_the_duckdb_lock_of_the_caller(tmp_path, read_only):
    path = create_duckdb_file(tmp_path / "a.db", "CREATE TABLE t AS SELECT 1 AS x")
    with duckdb.connect(path, read_only=read_only) as connection:
        if not read_only:  # The first row is only in the write-ahead log, and the second is not committed.
            connection.execute("INSERT INTO t VALUES (2); BEGIN; INSERT INTO t VALUES (3)")
        assert load_through_each_api(path) == [[1] if read_only else [1, 2]] * 3
        assert is_locked(path)
