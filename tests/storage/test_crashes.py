"""Commits are atomic under I/O errors, Ctrl-C, power loss, a full disk and SIGKILL."""

import errno
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest

from ptreedb.errors import StorageError
from ptreedb.operators.outliers.indexed.build import build_index
from ptreedb.storage import Store
from ptreedb.storage.index import MAX_CHANGED_ROWS
from ptreedb.storage.manifest import compute_checksum
from tests.storage.helpers import (
    filter_rows,
    list_unreferenced_files,
    make_reader,
    read_files,
    read_tables,
    select_size,
)
from tests.storage.write_format_1 import DIRECTORY as FORMAT_1_DIRECTORY

FORK_CONTEXT = multiprocessing.get_context("fork")


def run_transaction(store):
    with store.transaction():
        store.update_rows("t", make_reader(x=[7], rowid=[0]))
        store.update_rows("t", make_reader(x=[8], rowid=[0]))
        store.append_buffered("u", pa.record_batch({"x": [9], "y": [9]}))
        store.rename_table("t", "renamed")
        store.create_view("t", "FROM renamed")


def create_index(store):
    store._index_builder = build_index
    store.create_index("t", "nearby", ["x"])


def rebuild_index(store):
    store._index_builder = build_index
    store.append_rows("t", make_reader(x=[0] * (MAX_CHANGED_ROWS + 1)))
    assert store.get_table_entry("t").indexes[0].next_rowid > MAX_CHANGED_ROWS


CHANGES = {
    "create": lambda store: store.create_table("new", make_reader(x=[1])),
    "replace": lambda store: store.create_table("t", make_reader(x=["a"]), replace=True),
    "append and merge": lambda store: store.append_rows("t", make_reader(x=[0.5])),
    "delete": lambda store: store.delete_rows("t", filter_rows(store, ">", 3)),
    "vacuum": lambda store: store.vacuum(),
    "drop": lambda store: store.drop_table("t"),
    "update": lambda store: store.update_rows("t", make_reader(x=[0.5, 6], rowid=[0, 4])),
    "add column": lambda store: store.add_column("t", pa.field("y", pa.string()), pa.array(["a"])),
    "change type": lambda store: store.change_column_type("u", make_reader(y=["2"], rowid=[0])),
    "transaction": run_transaction,
    "create index": create_index,
    "rebuild index": rebuild_index,
    "format upgrade": lambda store: store.update_rows("changed", make_reader(x=[7], rowid=[3])),
}


class DatabaseState(NamedTuple):
    format_version: int
    rows: dict
    schemas: dict
    views: dict
    index_next_rowids: dict
    stored_row_counts: dict
    """These include deleted rows, so they reveal a vacuum."""


def read_state(directory):
    store = Store(directory, read_only=True)
    assert store.check() == []
    catalog = store.get_catalog()
    return DatabaseState(
        int((directory / "ptreedb.manifest").read_bytes().split()[1]),
        read_tables(store),
        {key: table.schema for key, table in catalog.tables.items()},
        catalog.views,
        {key: [index.next_rowid for index in table.indexes] for key, table in catalog.tables.items()},
        {key: sum(segment.row_count for segment in table.segments) for key, table in catalog.tables.items()},
    )


def populate_store(store):
    for values in [1, 2], [3, 4], [5]:
        store.append_rows("t", make_reader(x=values), create=True)
    store.delete_rows("t", filter_rows(store, "=", 2))
    store.create_table("u", make_reader(x=[1], y=[2]))


def copy_format_1_table(directory):
    """Create a format 1 database with only the small table of the fixture."""
    tables = json.loads((FORMAT_1_DIRECTORY / "ptreedb.manifest").read_bytes().partition(b"\n")[2])
    body = json.dumps([table for table in tables if table[0] == "changed"])
    directory.mkdir()
    (directory / "ptreedb.manifest").write_text(f"ptreedb 1 {compute_checksum(body.encode())}\n{body}")
    for path in FORMAT_1_DIRECTORY.iterdir():
        if path.name in body:
            shutil.copy(path, directory)


@pytest.fixture
def trial(request, directory, tmp_path):
    """A write operation, and the database states before and after it."""
    if request.param == "format upgrade":
        copy_format_1_table(directory)
    else:
        populate_store(Store(directory))
    if request.param == "rebuild index":
        create_index(Store(directory))
    change, copy = CHANGES[request.param], shutil.copytree(directory, tmp_path / "copy")
    change(Store(copy))
    assert read_state(directory) != read_state(copy)
    return change, read_state(directory), read_state(copy)


@contextmanager
def intercept_io(observe):
    """Call `observe(name, arguments, is_done)` before and after each system call that modifies the disk."""

    def wrap_call(name, call):
        def wrapper(*arguments, **options):
            observe(name, arguments, False)
            result = call(*arguments, **options)
            observe(name, arguments, True)
            return result

        return wrapper

    @contextmanager
    def open_intercepted(path, mode):
        with wrap_call("open", real_open)(path, mode) as file:

            class TornWriteFile:
                flush, fileno = staticmethod(wrap_call("flush", file.flush)), file.fileno

                def writelines(self, parts):
                    data = b"".join(parts)
                    for half in data[: len(data) // 2], data[len(data) // 2 :]:
                        wrap_call("write", file.write)(half)
                        file.flush()

            yield TornWriteFile()

    real_open = Path.open
    with pytest.MonkeyPatch.context() as patch:
        for name in "fsync", "replace", "unlink":
            patch.setattr(os, name, wrap_call(name, getattr(os, name)))
        patch.setattr(
            Path,
            "open",
            lambda path, mode="r", **options: (open_intercepted if "x" in mode else real_open)(path, mode),
        )
        yield


def make_failure_injector(call_index, failure):
    """Return an observer that raises `failure` at `call_index`, and the list of observed calls."""
    calls = []

    def observe(name, arguments, is_done):
        calls.append(name)
        if len(calls) == call_index + 1:
            raise failure

    return observe, calls


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("trial", "failure"),
    [(name, OSError(errno.EIO, "injected")) for name in CHANGES]
    + [(name, KeyboardInterrupt()) for name in select_size(["append and merge", "transaction"], CHANGES)],
    indirect=["trial"],
    ids=repr,
)
def test_commit_is_atomic_under_failure_at_every_call(directory, tmp_path, trial, failure):
    change, old, new = trial
    states = []
    for call_index in itertools.count():
        store = Store(copy := shutil.copytree(directory, tmp_path / str(call_index)))
        observe, calls = make_failure_injector(call_index, failure)
        allowed = [new]
        try:
            with intercept_io(observe):
                change(store)
        except StorageError as error:
            if "was committed" not in str(error):
                allowed = [old, new] if calls[call_index] == "replace" else [old]
        except KeyboardInterrupt:
            allowed = [old, new]
        states.append(read_state(copy))
        assert states[-1] in allowed
        assert read_tables(store) == states[-1].rows
        store.lock_timeout = 0
        store.create_table("next", make_reader(x=[1]))
        assert not list_unreferenced_files(store)
        if len(calls) <= call_index:
            break
    assert {"open", "write", "fsync", "replace"} <= set(calls)
    assert (states[0], states[-1]) == (old, new)


class PowerLossSimulator:
    """Enumerates the possible contents of a directory after power loss.

    An unsynced file is truncated. Each directory entry that changed since the last directory sync is independently
    old or new.
    """

    def __init__(self, directory):
        self.directory, self.durable = directory, read_files(directory)
        self.synced, self.images = set(self.durable.values()), set()

    def observe(self, name, arguments, is_done):
        if name == "fsync" and is_done:
            for path in self.directory, *self.directory.iterdir():
                if os.path.samestat(path.stat(), os.fstat(arguments[0])):
                    if path.is_dir():
                        self.durable = read_files(path)
                    else:
                        self.synced.add(path.read_bytes())
        self.images |= self.list_crash_images()

    def list_crash_images(self):
        current = read_files(self.directory)
        names = sorted(name for name in current.keys() | self.durable if not name.endswith("pending"))
        choices = [{current.get(name), self.durable.get(name)} for name in names]
        return {
            tuple(
                (name, data if data in self.synced else b"")
                for name, data in zip(names, combination, strict=True)
                if data is not None
            )
            for combination in itertools.product(*choices)
        }


def read_image_states(images, scratch):
    states = []
    for files in images:
        scratch.mkdir()
        for name, data in files:
            (scratch / name).write_bytes(data)
        states.append(read_state(scratch))
        shutil.rmtree(scratch)
    return states


# A rebuild has the most crash images, and writes its files in the same way as "create index".
@pytest.mark.parametrize("trial", [name for name in CHANGES if name != "rebuild index"], indirect=True)
def test_commit_is_atomic_under_power_loss_at_every_call(directory, tmp_path, trial):
    change, old, new = trial
    with intercept_io((simulator := PowerLossSimulator(directory)).observe):
        change(Store(directory))
    during, after = (
        read_image_states(images, tmp_path / "image")
        for images in (simulator.images, simulator.list_crash_images())
    )
    assert old in during
    assert all(actual in (old, new) for actual in during)
    assert after == [new] * len(after)


@pytest.mark.parametrize("trial", CHANGES, indirect=True)
def test_commit_is_atomic_after_failed_final_sync(directory, tmp_path, trial):
    change, old, new = trial
    simulator, renamed = PowerLossSimulator(directory), []

    def observe(name, arguments, is_done):
        simulator.observe(name, arguments, is_done)
        if name == "fsync" and renamed:
            raise OSError(errno.EIO, "injected")
        if name == "replace":
            renamed.append(True)

    with intercept_io(observe), pytest.raises(StorageError, match="may not survive a power failure"):
        change(Store(directory))
    assert all(actual in (old, new) for actual in read_image_states(simulator.images, tmp_path / "image"))


def test_file_size_limit_leaves_database_unchanged(directory, store):
    store.create_table("t", make_reader(x=[1.0]))
    before, original_limit = read_files(directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    rows = make_reader(x=np.random.default_rng(0).random(500_000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, original_limit[1]))
    try:
        with pytest.raises(StorageError, match=r"File too large.* free space"):
            store.append_rows("t", rows)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limit)
    assert read_files(directory) == before


def test_format_upgrade_is_atomic_under_kill_at_every_call(directory, tmp_path):
    def run_upgrade(copy, call_index):
        call_indexes = itertools.count()

        def observe(*_):
            if next(call_indexes) == call_index:
                os.kill(os.getpid(), signal.SIGKILL)

        with intercept_io(observe):
            CHANGES["format upgrade"](Store(copy))

    copy_format_1_table(directory)
    CHANGES["format upgrade"](Store(upgraded := shutil.copytree(directory, tmp_path / "upgraded")))
    old, new, states = read_state(directory), read_state(upgraded), []
    assert (old.format_version, new.format_version) == (1, 2)
    for call_index in itertools.count():
        copy = shutil.copytree(directory, tmp_path / str(call_index))
        process = FORK_CONTEXT.Process(target=run_upgrade, args=(copy, call_index))
        process.start()
        process.join()
        states.append(read_state(copy))
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0
    assert [state for state, _ in itertools.groupby(states)] == [old, new]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("failure", [OSError(errno.EIO, "injected"), KeyboardInterrupt()], ids=repr)
def test_backup_is_complete_or_absent_under_failure_at_every_call(directory, store, tmp_path, failure):
    populate_store(store)
    expected, outcomes = read_state(directory), set()
    for call_index in itertools.count():
        target = tmp_path / str(call_index) / "backup"
        observe, calls = make_failure_injector(call_index, failure)
        with suppress(StorageError, KeyboardInterrupt), intercept_io(observe):
            store.backup(target)
            assert len(calls) <= call_index, "The failure was not reported."
        outcomes.add(target.exists())
        assert list(target.parent.iterdir()) in ([], [target])
        assert not target.exists() or read_state(target) == expected
        if len(calls) <= call_index:
            break
    assert outcomes == {False, True}


def test_backup_is_durable_before_it_is_renamed(directory, store, tmp_path):
    populate_store(store)
    target, simulators, images, synced_after_rename = tmp_path / "backup", [], set(), []

    def observe(name, arguments, is_done):
        if target.exists():
            if name == "fsync":
                synced_after_rename.append(os.fstat(arguments[0]))
            return
        if not simulators:
            simulators.append(PowerLossSimulator(next(tmp_path.glob("*.partial"))))
        simulators[0].observe(name, arguments, is_done)
        if name == "replace" and arguments[1] == target:
            images.update(simulators[0].list_crash_images())

    with intercept_io(observe):
        store.backup(target)
    assert read_image_states(images, tmp_path / "image") == [read_state(directory)]
    assert any(os.path.samestat(stat, tmp_path.stat()) for stat in synced_after_rename)


BATCH_ROWS, RETAINED_BATCHES = 50, 20


def commit_batch(store, batch):
    """Append a numbered batch to t, and record its number in a value, a column name and a view."""
    with store.transaction():
        store.append_buffered("t", pa.record_batch({"x": [batch] * BATCH_ROWS, "index": range(BATCH_ROWS)}))
        store.update_rows("progress", make_reader(batch=[batch], rowid=[0]))
        store.add_column("progress", pa.field(f"batch {batch}", pa.int64()), pa.array([-batch]))
        store.drop_column("progress", f"batch {batch - 1}")
        store.create_view("v", f"SELECT {batch}", replace=True)


def run_writer(store, batch, acknowledge, backup_directory):
    """Commit batches until killed, deleting and vacuuming the old ones, and taking backups."""
    while True:
        commit_batch(store, batch)
        acknowledge.send(batch)
        batch += 1
        if batch % 3 == 0:
            store.delete_rows("t", filter_rows(store, "<", batch - RETAINED_BATCHES))
        if batch % 5 == 0:
            store.backup(backup_directory / f"{batch}.ptree")
        if batch % 7 == 0:
            store.vacuum()


def read_newest_batch(directory):
    """Return the number of the newest batch, after checking that every relation agrees on it."""
    state = read_state(directory)
    rows = state.rows["t"]
    first, newest = rows[0][0], rows[-1][0]
    assert first <= max(0, newest + 1 - RETAINED_BATCHES)
    rowids = range(first * BATCH_ROWS, (newest + 1) * BATCH_ROWS)
    assert rows == [(*divmod(rowid, BATCH_ROWS), rowid) for rowid in rowids]
    assert state.rows["progress"] == [(newest, -newest, 0)]
    assert state.schemas["progress"].names == ["batch", f"batch {newest}"]
    assert state.views["v"].sql == f"SELECT {newest}"
    return newest


def test_random_kills_lose_no_acknowledged_commit(directory, store, tmp_path):
    random, last, backup_directory, backup_count = Random(0), 0, tmp_path / "backups", 0
    store.create_table("t", make_reader(x=pa.array([], pa.int64()), index=pa.array([], pa.int64())))
    store.create_table("progress", pa.table({"batch": [-1], "batch -1": [1]}).to_reader())
    commit_batch(store, 0)
    store.get_snapshot("t").take(filter_rows(store, "=", 0).to_numpy())  # Load the kernels before forking.
    for _ in range(select_size(20, 1000)):
        acknowledged, acknowledge = FORK_CONTEXT.Pipe(duplex=False)
        writer = FORK_CONTEXT.Process(
            target=run_writer, args=(store, last + 1, acknowledge, backup_directory)
        )
        start_time = time.monotonic()
        writer.start()
        acknowledge.close()
        try:
            last = acknowledged.recv()
            # Scaled to the first commit's duration, so that kills reach every step on a machine of any speed.
            time.sleep(random.uniform(0, 1.5) * (time.monotonic() - start_time))
        finally:
            writer.kill()
            writer.join()
        with suppress(EOFError):
            while True:
                last = acknowledged.recv()
        newest = read_newest_batch(directory)
        assert writer.exitcode == -signal.SIGKILL
        assert newest in (last, last + 1)
        for backup in backup_directory.glob("*.ptree"):
            assert read_newest_batch(backup) == int(backup.stem) - 1
            backup_count += 1
        shutil.rmtree(backup_directory, ignore_errors=True)
        last = newest
    print(f"{last:,} transactions committed, {backup_count:,} backups verified")
    store.vacuum()
    assert not list_unreferenced_files(store)
