import multiprocessing
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ptreedb
from ptreedb.sql import is_complete
from ptreedb.sql.executor import scan


@pytest.fixture
def long_table(db, monkeypatch):
    """A table of 500 batches."""
    monkeypatch.setattr(scan, "BATCH_WORDS", 1)
    return db.load("long", {"n": np.arange(32_000), "word": np.array(["a", "b", "c", "d"] * 8000)})


def count_scanned_rows(db, sql):
    return int(
        re.findall(r"rows pruned \S+ rows ([\d,]+)", db.sql(f"EXPLAIN ANALYZE {sql}").to_text())[0].replace(
            ",", ""
        )
    )


def test_scan_returns_batches_in_rowid_order(db, long_table):
    assert db.sql("SELECT rowid, * FROM long WHERE n <> 70").fetchall() == [
        (n, n, "abcd"[n % 4]) for n in range(32_000) if n != 70
    ]


@pytest.mark.parametrize("sql", ["FROM long LIMIT 3", "FROM range(5) JOIN long ON n % 5 = range LIMIT 3"])
def test_limit_stops_a_streaming_scan(db, long_table, sql):
    assert count_scanned_rows(db, sql) < len(long_table) / 2


def test_sort_larger_than_memory_limit_spills(tmp_path):
    with ptreedb.connect(tmp_path / "db", memory_limit="1MB", threads=1) as db:
        db.sql("CREATE TABLE t AS SELECT range AS n FROM range(1000000)")
        assert db.sql("SELECT current_setting('memory_limit')").fetchall() == [("64.0 MiB",)]
        db.sql("CREATE TABLE wide AS SELECT n, repeat('x', 90) || n % 7 AS pad FROM t ORDER BY -n, pad")
        assert db.sql("SELECT n FROM wide LIMIT 2").fetchall() == [(999_999,), (999_998,)]


def test_corrupt_table_is_reported_and_others_stay_readable(tmp_path):
    with ptreedb.connect(tmp_path) as db:
        db.sql("CREATE TABLE corrupt AS SELECT hash(range) AS n FROM range(5000)")
    [segment] = tmp_path.glob("*segment")
    data = bytearray(segment.read_bytes())
    data[len(data) // 2] ^= 1
    segment.write_bytes(data)
    with ptreedb.connect(tmp_path) as db:
        assert db.sql("CREATE TABLE intact AS SELECT 1; SHOW TABLES").fetchall() == [
            ("corrupt",),
            ("intact",),
        ]
        for sql in (
            "SELECT sum(n) FROM corrupt",
            "SELECT sum(n % 2) FROM corrupt",
            "CREATE TABLE copy AS FROM corrupt",
        ):
            with pytest.raises(ptreedb.StorageError, match="'n' of table 'corrupt'"):
                db.sql(sql)


def test_rewriting_a_table_loses_no_concurrent_insert(tmp_path):
    def insert_and_rewrite(number):
        with ptreedb.connect(tmp_path) as db:
            db.sql(
                "INSERT INTO t VALUES (?); CREATE OR REPLACE TABLE t AS FROM t; DELETE FROM t WHERE n < 0",
                [number],
            )

    with ptreedb.connect(tmp_path) as db, ThreadPoolExecutor(4) as pool:
        db.sql("CREATE TABLE t AS SELECT -1 AS n")
        list(pool.map(insert_and_rewrite, range(8)))
        assert db.sql("FROM t ORDER BY n").fetchall() == [(n,) for n in range(8)]


def test_threads_share_a_database(db):
    def count_rows(minimum):
        return [
            db.sql(f"SELECT count(*) FROM orders WHERE {x} > {minimum}").fetchall()
            for x in ("items", "items + 0")
        ]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_rows, [0, 1, 2, 3] * 5)) == [[[(n,)]] * 2 for n in (6, 4, 2, 1)] * 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_runs_sql(db):
    sql = "SELECT sum(items * 2) FROM orders"
    fork_context = multiprocessing.get_context("fork")
    expected, results = db.sql(sql).fetchall(), fork_context.Queue()
    fork_context.Process(target=lambda: results.put(db.sql(sql).fetchall()), daemon=True).start()
    assert results.get(timeout=30) == expected


@pytest.mark.parametrize("prefix", ["", "CREATE TABLE endless AS ", "INSERT INTO orders (items) "])
def test_ctrl_c_stops_a_statement_and_changes_nothing(db, prefix):
    import polars  # noqa: F401  Its own signal handler keeps a plain wait from ending.

    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        db.sql(f"{prefix}SELECT max(hash(range, items)) % 9 FROM range(1_000_000_000_000), orders")
    assert db.tables == ["orders"]
    assert db.sql("SELECT count(items + 0) FROM orders").fetchall() == [(6,)]


def test_failed_statement_creates_no_database(tmp_path):
    with ptreedb.connect(tmp_path / "typo", create=False) as db:
        for sql in ("INSERT INTO t VALUES (1)", "DELETE FROM t", "DROP TABLE t", "CREATE TABLE t AS FROM u"):
            with pytest.raises(ptreedb.Error, match="Unknown table"):
                db.sql(sql)
        db.sql("VACUUM; DROP TABLE IF EXISTS t")
    assert list(tmp_path.iterdir()) == []


def test_is_complete_ignores_semicolons_in_strings_and_comments():
    assert is_complete("SELECT 1; -- done")
    assert not any(
        map(is_complete, ["", "SELECT ';", "SELECT 1 -- ;", "SELECT 1 /* ; */", "SELECT 1; SELECT"])
    )
