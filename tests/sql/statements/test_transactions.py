"""Transactions and temporary tables, as seen from a second connection."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ptreedb

STATE = "SELECT (SELECT list(n ORDER BY rowid) FROM a), (SELECT count(*) FROM b)"
WRITES = "INSERT INTO a VALUES (2); UPDATE a SET n = n * 10; INSERT INTO a VALUES (3); DELETE FROM b"


@pytest.fixture
def db(tmp_path):
    with ptreedb.connect(tmp_path / "db") as database:
        database.sql("CREATE TABLE a AS SELECT 1 AS n; CREATE TABLE b AS FROM a")
        yield database


@pytest.fixture
def observer(db, tmp_path):
    with ptreedb.connect(tmp_path / "db") as database:
        yield database


@pytest.mark.parametrize(("end", "expected"), [("COMMIT", ([10, 20, 3], 0)), ("ROLLBACK", ([1], 1))])
def test_writes_are_invisible_until_commit(db, observer, end, expected):
    db.sql(f"BEGIN; {WRITES}")
    assert db.sql(STATE).fetchone() == ([10, 20, 3], 0)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(db.sql, STATE).result().fetchone() == ([1], 1)
    assert observer.sql(STATE).fetchone() == ([1], 1)
    db.sql(end)
    assert db.sql(STATE).fetchone() == observer.sql(STATE).fetchone() == expected


def test_close_rolls_back(db, observer):
    db.sql(f"BEGIN; {WRITES}")
    db.close()
    assert observer.sql(f"INSERT INTO b VALUES (5); {STATE}").fetchone() == ([1], 2)


def test_failed_statement_leaves_the_transaction_open(db):
    db.sql("BEGIN; INSERT INTO a VALUES (2)")
    with pytest.raises(ptreedb.QueryError, match="cannot hold 'x'"):
        db.sql("INSERT INTO a VALUES (3), ('x'); COMMIT")
    assert db.sql(f"COMMIT; {STATE}").fetchone() == ([1, 2], 1)


def test_failed_script_rolls_back_its_own_transaction(db):
    with pytest.raises(ptreedb.QueryError, match="Unknown table"):
        db.sql(f"BEGIN; {WRITES}; DELETE FROM missing; COMMIT")
    assert not db.in_transaction
    assert db.sql(f"ROLLBACK; {STATE}").fetchone() == ([1], 1)


def test_update_from_a_stale_snapshot_conflicts(db, observer):
    db.sql("BEGIN; FROM a")
    observer.sql("UPDATE a SET n = 5")
    assert db.sql(STATE).fetchone() == ([1], 1)
    with pytest.raises(ptreedb.StorageError, match="conflict"):
        db.sql("UPDATE a SET n = n + 1")
    assert db.sql(f"ROLLBACK; {STATE}").fetchone() == ([5], 1)


def test_concurrent_updates_lose_no_increment(db):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(db.sql, ["UPDATE a SET n = n + 1", "BEGIN; UPDATE a SET n = n + 1; COMMIT"] * 4))
    assert db.sql(STATE).fetchone() == ([9], 1)


def test_transaction_block_rolls_back_on_an_exception(db):
    def write_and_fail():
        with db.transaction():
            db.load("c", {"n": [1]})
            db.sql(f"{WRITES}; CREATE VIEW v AS FROM a; ALTER TABLE a RENAME n TO m")
            raise ValueError("interrupted")

    with db.transaction():
        db.sql("INSERT INTO b VALUES (2)")
        with pytest.raises(ValueError, match="interrupted"):
            write_and_fail()
    assert (db.tables, db.views, db.sql(STATE).fetchone()) == (["a", "b"], [], ([1], 2))


def test_temporary_table_shadows_a_stored_one_in_one_connection(db, tmp_path):
    with ptreedb.connect(tmp_path / "db", read_only=True) as reader:
        reader.sql(
            "CREATE TEMP TABLE a AS SELECT n + 1 AS n FROM a; INSERT INTO a VALUES (7); UPDATE a SET n = -n"
        )
        assert (reader.sql(STATE).fetchone(), db.sql(STATE).fetchone()) == (([-2, -7], 1), ([1], 1))
        assert reader.sql(f"DROP TABLE a; {STATE}").fetchone() == ([1], 1)


def test_view_is_stored_and_reads_the_latest_rows(db, observer):
    db.sql("CREATE VIEW total AS SELECT sum(n) FROM a; INSERT INTO a VALUES (4)")
    assert observer.sql("FROM total").fetchone() == (5,)


def test_backup_omits_uncommitted_and_temporary_data(db, tmp_path):
    db.sql(f"CREATE VIEW v AS FROM a; CREATE TEMP TABLE c AS FROM a; BEGIN; {WRITES}")
    db.backup(tmp_path / "copy")
    with ptreedb.connect(tmp_path / "copy") as copy:
        assert (copy.tables, copy.views, copy.sql(STATE).fetchone()) == (["a", "b"], ["v"], ([1], 1))
