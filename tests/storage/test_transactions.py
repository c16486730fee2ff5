"""Multi-statement transactions: atomicity, snapshot isolation, savepoints and buffered appends."""

import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pytest

import ptreedb
from ptreedb.errors import LoadError, QueryError, StorageError
from ptreedb.planes import types
from ptreedb.storage import Store, transaction
from tests.storage.helpers import filter_rows, list_unreferenced_files, make_reader, read_files, read_tables

INITIAL_TABLES = {"t": [(1, 0)], "u": [(2, 0)]}
MODIFIED_TABLES = {"renamed": [(5, 0)], "t": [(3, 1)]}


@pytest.fixture
def store(directory):
    store = Store(directory)
    store.create_table("t", make_reader(x=[1]))
    store.create_table("u", make_reader(x=[2]))
    return store


def modify_tables(store):
    store.append_buffered("t", pa.record_batch({"x": [3]}))
    store.delete_rows("t", filter_rows(store, "=", 1))
    store.vacuum()
    store.update_rows("u", make_reader(x=[5], rowid=[0]))
    store.rename_table("u", "renamed")


def run_in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def is_write_locked(directory):
    connection = Store(directory)
    connection.lock_timeout = 0
    try:
        with connection.lock_for_writing():
            return False
    except StorageError:
        return True


def test_writes_are_invisible_to_others_until_commit(directory, store):
    with store.transaction():
        modify_tables(store)
        assert read_tables(store) == MODIFIED_TABLES
        assert run_in_thread(read_tables, store) == read_tables(Store(directory)) == INITIAL_TABLES
    assert run_in_thread(read_tables, store) == read_tables(Store(directory)) == MODIFIED_TABLES
    assert not list_unreferenced_files(store)


@pytest.mark.parametrize("end", [Store.rollback, Store.close, lambda store: run_in_thread(store.close)])
def test_rollback_and_close_restore_files_and_release_lock(directory, store, end):
    original_files = read_files(directory)
    store.begin()
    modify_tables(store)
    assert is_write_locked(directory)
    end(store)
    assert (read_files(directory), is_write_locked(directory)) == (original_files, False)


def test_commit_after_close_raises(directory, store):
    with pytest.raises(StorageError, match="is closed"), store.transaction():  # noqa: PT012
        modify_tables(store)
        store.close()
    assert read_tables(Store(directory)) == INITIAL_TABLES


def test_thread_exit_rolls_back(directory, store):
    thread = threading.Thread(target=lambda: (store.begin(), modify_tables(store)))
    thread.start()
    thread.join()
    assert (read_tables(store), is_write_locked(directory)) == (INITIAL_TABLES, False)


@pytest.mark.parametrize("forks_in_same_thread", [False, True])
def test_forked_child_neither_sees_nor_ends_transaction(directory, store, forks_in_same_thread):
    def run_child():
        assert (store.in_transaction, read_tables(store)) == (False, INITIAL_TABLES)
        store.close()

    store.begin()
    modify_tables(store)
    process = multiprocessing.get_context("fork").Process(target=run_child)
    if forks_in_same_thread:
        process.start()
    else:
        run_in_thread(process.start)
    process.join(60)
    assert (process.exitcode, is_write_locked(directory)) == (0, True)
    store.commit()
    assert read_tables(Store(directory)) == MODIFIED_TABLES


def test_transaction_reads_its_snapshot_and_keeps_other_commits(directory, store):
    other = Store(directory)
    with store.transaction():
        other.create_table("u", make_reader(x=[9]), replace=True)
        assert read_tables(store) == INITIAL_TABLES
        store.append_rows("t", make_reader(x=[3]))
        assert read_tables(store)["u"] == INITIAL_TABLES["u"]
    assert read_tables(other) == {"t": [(1, 0), (3, 1)], "u": [(9, 0)]}


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.append_rows("t", make_reader(x=[3])),
        lambda store: store.append_buffered("t", pa.record_batch({"x": [3]})),
        lambda store: store.update_rows("t", make_reader(x=[3], rowid=[0])),
        lambda store: store.drop_table("t"),
        lambda store: store.create_table("new", make_reader(x=[3])),
        lambda store: store.rename_table("u", "new"),
    ],
)
def test_write_to_concurrently_changed_table_conflicts(directory, store, write):
    other = Store(directory)
    with store.transaction():
        store.get_snapshot("u")
        other.append_rows("t", make_reader(x=[7]))
        other.create_table("new", make_reader(x=[8]))
        with pytest.raises(StorageError, match="Write conflict"):
            write(store)
    assert read_tables(store) == {"new": [(8, 0)], "t": [(1, 0), (7, 1)], "u": [(2, 0)]}


def test_transaction_that_read_nothing_does_not_conflict(directory, store):
    with store.transaction():
        Store(directory).append_rows("t", make_reader(x=[7]))
        store.append_buffered("t", pa.record_batch({"x": [8]}))
    assert read_tables(store)["t"] == [(1, 0), (7, 1), (8, 2)]


def test_first_load_in_transaction_does_not_conflict(directory, store):
    with ptreedb.connect(directory) as db, db.transaction():
        store.append_rows("t", make_reader(x=[7]))
        db.load("t", {"x": [8]}, mode="append")
    assert read_tables(store)["t"] == [(1, 0), (7, 1), (8, 2)]


def test_failed_statement_undoes_only_its_own_writes(store):
    with store.transaction():
        store.update_rows("t", make_reader(x=[3], rowid=[0]))
        store.append_buffered("u", pa.record_batch({"x": [4]}))
        with pytest.raises(QueryError), store.lock_for_writing():  # noqa: PT012
            for value in 5, 6:
                store.update_rows("t", make_reader(x=[value], rowid=[0]))
            store.drop_table("u")
            store.drop_table("missing")
    assert (read_tables(store), store.check()) == ({"t": [(3, 0)], "u": [(2, 0), (4, 1)]}, [])


def test_transaction_removes_its_superseded_files(store):
    with store.transaction():
        store.update_rows("t", make_reader(x=[-1], rowid=[0]))
        first_snapshot = weakref.ref(store.get_snapshot("t"))
        for value in range(10):
            store.update_rows("t", make_reader(x=[value], rowid=[0]))
        assert first_snapshot() is None
        assert len(list_unreferenced_files(store)) == 2  # The committed file and the previous version.


@pytest.mark.parametrize("is_savepoint", [False, True])
def test_ptree_of_rolled_back_rows_cannot_delete_reused_rowids(store, is_savepoint):
    if is_savepoint:
        store.begin()
    with suppress(ZeroDivisionError), store.transaction():
        store.append_buffered("t", pa.record_batch({"x": [3]}))
        rolled_back_rows = filter_rows(store, "=", 3)
        raise ZeroDivisionError
    with store.transaction():
        store.append_rows("t", make_reader(x=[4, 5]))
        committed_rows = filter_rows(store, "=", 5)
    with pytest.raises(QueryError, match="rolled back"):
        store.delete_rows("t", rolled_back_rows)
    assert store.delete_rows("t", committed_rows) == 1
    assert read_tables(store)["t"] == [(1, 0), (4, 1)]


def test_temporary_tables_are_transactional(store):
    store.create_table("scratch", make_reader(x=[0]), temporary=True)
    for end, expected in (store.rollback, [(0, 0)]), (store.commit, [(0, 0), (1, 1)]):
        store.begin()
        store.append_buffered("scratch", pa.record_batch({"x": [1]}))
        store.append_rows("t", make_reader(x=[1]))
        assert run_in_thread(read_tables, store)["scratch"] == [(0, 0)]
        end()
        assert read_tables(store)["scratch"] == expected


def test_buffered_appends_are_written_in_bulk(directory, store, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_BUFFERED_BATCHES", 60)
    with store.transaction():
        for value in range(100):
            assert store.append_buffered("t", pa.record_batch({"x": [value]})) == (1, [])
        assert store.append_buffered("t", pa.record_batch({"x": [0.5]})).notes
    assert store.get_snapshot("t").read()["x"].to_pylist() == [1, *range(100), 0.5]
    assert store.get_table_entry("t").next_rowid == 102


def test_buffered_append_validates_values_immediately(store):
    schema = pa.schema([types.create_field("id", "uuid")])
    store.create_table("keys", schema.empty_table().to_reader())
    with store.transaction():
        store.append_buffered("keys", pa.record_batch({"id": ["A" * 32]}))
        with pytest.raises(LoadError, match="cannot hold 'invalid'"):
            store.append_buffered("keys", pa.record_batch({"id": ["invalid"]}))
    assert read_tables(store)["keys"] == [("aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", 0)]


def test_misplaced_transaction_control_raises(store):
    for end in store.commit, store.rollback:
        with pytest.raises(QueryError, match="requires an open transaction"):
            end()
    with store.transaction():
        with pytest.raises(QueryError, match="already open"):
            store.begin()
        assert store.in_transaction


def test_commit_is_refused_if_lock_file_was_removed(directory, store):
    store.begin()
    store.append_rows("t", make_reader(x=[3]))
    (directory / "ptreedb.lock").unlink()
    run_in_thread(Store(directory).drop_table, "u")
    with pytest.raises(StorageError, match="changed while its write lock was held"):
        store.commit()
    assert (read_tables(store), store.check()) == ({"t": [(1, 0)]}, [])
