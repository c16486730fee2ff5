"""Readers and writers in several processes and threads."""

import multiprocessing
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

import numpy as np
import pytest

from ptreedb.errors import StorageError
from ptreedb.planes.aggregates import compute_scalar_aggregate
from ptreedb.planes.predicates import filter_comparison
from ptreedb.storage import Store
from tests.storage.helpers import (
    filter_rows,
    list_unreferenced_files,
    make_reader,
    read_rows,
    read_tables,
    select_size,
)

FORK_CONTEXT = multiprocessing.get_context("fork")


def compute_digest(store):
    """Return the row count and sum of table t, after checking that the planes and decoded rows agree."""
    catalog = store.get_catalog()
    if not catalog.list_tables():
        return None
    column = catalog.get_snapshot("t").get_column("x")
    values = column.read().to_numpy()
    assert compute_scalar_aggregate("sum", column, filter_comparison(column, ">=", 0)) == (
        values.sum() if len(values) else None
    )
    return len(values), int(values.sum())


def run_writer(directory, seed, seconds):
    """Make random writes, and return the digests of the committed states."""
    store, random, states, deadline = Store(directory), Random(seed), set(), time.monotonic() + seconds
    while time.monotonic() < deadline or not states:
        with store.lock_for_writing():
            choice = random.random() if store.list_tables() else 0
            if choice < 0.75:
                store.append_rows(
                    "t", make_reader(x=[random.getrandbits(40) for _ in range(50)]), create=True
                )
            elif choice < 0.9:
                store.delete_rows("t", filter_rows(store, "<", random.getrandbits(38)))
            elif choice < 0.98:
                store.vacuum()
            else:
                store.drop_table("t")
            states.add(compute_digest(store))
    return states


def run_reader(directory, reconnects, seconds):
    store, states, deadline = Store(directory, read_only=True), set(), time.monotonic() + seconds
    while time.monotonic() < deadline or not states:
        states.add(compute_digest(Store(directory, read_only=True) if reconnects else store))
    return states


def test_concurrent_readers_see_only_committed_states(directory, store):
    seconds = select_size(1.5, 60)
    store.create_table("t", make_reader(x=[1, 2]))
    committed = {compute_digest(store)}
    with ProcessPoolExecutor(6, FORK_CONTEXT) as pool:
        writers = [pool.submit(run_writer, directory, seed, seconds) for seed in range(2)]
        readers = [pool.submit(run_reader, directory, number % 2, seconds) for number in range(4)]
    committed = committed.union(*(writer.result() for writer in writers))
    seen = set().union(*(future.result() for future in readers))
    print(f"{len(committed):,} states committed, {len(seen):,} seen")
    assert seen <= committed
    assert len(seen) > 1
    assert (store.check(), list_unreferenced_files(store)) == ([], set())


def run_transfers(store, seed, seconds):
    """Move amounts between the tables a and b, retrying on conflict. Return the number of commits."""
    store, random, deadline = (
        store if isinstance(store, Store) else Store(store),
        Random(seed),
        time.monotonic() + seconds,
    )
    commit_count = 0
    while time.monotonic() < deadline or not commit_count:
        try:
            with store.transaction():
                amount = random.randrange(100)
                for name, delta in ("a", -amount), ("b", amount):
                    [(balance, version, _)] = read_rows(store.get_snapshot(name))
                    store.update_rows(
                        name, make_reader(x=[balance + delta], version=[version + 1], rowid=[0])
                    )
            commit_count += 1
        except StorageError as error:
            if "Write conflict" not in str(error):
                raise
    return commit_count


def read_transfer_count(store):
    """Return the number of committed transfers, after checking that both tables are of the same commit."""
    with store.transaction():
        [(balance_a, version_a, _)], [(balance_b, version_b, _)] = (
            read_rows(store.get_snapshot(name)) for name in "ab"
        )
    assert (balance_a + balance_b, version_a) == (0, version_b)
    return version_a


@pytest.mark.parametrize("concurrency", ["processes", "threads", "threads with a temporary table"])
def test_readers_and_backups_never_see_partial_transaction(directory, store, tmp_path, concurrency):
    store.create_table("a", make_reader(x=[0], version=[0]))
    store.create_table("b", make_reader(x=[0], version=[0]), temporary="temporary" in concurrency)
    counts, backup = {read_transfer_count(store)}, tmp_path / "backup"
    with (
        ProcessPoolExecutor(2, FORK_CONTEXT) if concurrency == "processes" else ThreadPoolExecutor(2) as pool
    ):
        source = directory if concurrency == "processes" else store
        writers = [pool.submit(run_transfers, source, seed, select_size(0.4, 20)) for seed in range(2)]
        while not all(writer.done() for writer in writers):
            counts.add(read_transfer_count(store))
            if "temporary" not in concurrency:
                store.backup(backup)
                counts.add(read_transfer_count(Store(backup)))
                shutil.rmtree(backup)
    print(f"{len(counts):,} states seen")
    assert read_transfer_count(store) == sum(writer.result() for writer in writers)
    assert (store.check(), list_unreferenced_files(store)) == ([], set())


def append_numbers(store, writer):
    store = store if isinstance(store, Store) else Store(store)
    for number in range(15):
        store.append_rows("t", make_reader(x=[100 * writer + number]), create=True)
        assert (
            filter_comparison(store.get_snapshot("t").get_column("x"), "=", 100 * writer + number).root_count
            == 1
        )


@pytest.mark.parametrize("concurrency", ["processes", "threads", "threads in memory"])
def test_concurrent_appends_survive_database_creation(directory, concurrency):
    store = Store(None if "memory" in concurrency else directory, create=False)
    with (
        ProcessPoolExecutor(4, FORK_CONTEXT) if concurrency == "processes" else ThreadPoolExecutor(4) as pool
    ):
        list(pool.map(append_numbers, [directory if concurrency == "processes" else store] * 4, range(4)))
    values, rowids = zip(*read_tables(store)["t"], strict=True)
    assert sorted(values) == [100 * writer + number for writer in range(4) for number in range(15)]
    assert rowids == tuple(range(60))


def test_snapshot_survives_file_removal(directory, store):
    store.create_table("t", make_reader(x=[1, 2]))
    catalog = Store(directory).get_catalog()
    store.drop_table("t")
    assert read_rows(catalog.get_snapshot("t")) == [(1, 0), (2, 1)]


@contextmanager
def hold_lock_in_thread(store):
    lock_acquired, done = threading.Event(), threading.Event()

    def hold_lock():
        with store.lock_for_writing():
            lock_acquired.set()
            done.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold_lock)
        try:
            assert lock_acquired.wait(30)
            yield
        finally:
            done.set()


@pytest.mark.parametrize("in_memory", [False, True])
def test_second_writer_times_out(directory, in_memory):
    store = Store(None if in_memory else directory)
    store.create_table("t", make_reader(x=[1]))
    store.lock_timeout = 0.05
    with hold_lock_in_thread(store):
        with pytest.raises(StorageError, match=r"Timed out after 0.05 s waiting for the write lock"):
            store.drop_table("t")
        assert read_tables(store) == {"t": [(1, 0)]}
    store.drop_table("t")


@pytest.mark.parametrize("in_memory", [False, True])
def test_forked_child_writes_after_lock_release(directory, in_memory):
    def run_child():
        store.append_rows("t", make_reader(x=values))
        assert filter_rows(store, "<", 10).root_count == 20

    store, values = Store(None if in_memory else directory), np.arange(1 << 21)
    store.create_table("t", make_reader(x=values))
    process = FORK_CONTEXT.Process(target=run_child, daemon=True)
    with hold_lock_in_thread(store):
        process.start()
    process.join(60)
    assert process.exitcode == 0
    assert store.get_snapshot("t").row_count == len(values) * (1 if in_memory else 2)
