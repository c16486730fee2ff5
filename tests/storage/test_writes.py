"""Create, append, delete, compact, vacuum and drop."""

import os
import pickle
import resource
import sys
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from ptreedb.errors import LoadError, QueryError, StorageError
from ptreedb.planes.aggregates import compute_scalar_aggregate
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Store, batching, manifest, reopen_snapshot
from tests.storage.helpers import (
    filter_rows,
    list_unreferenced_files,
    make_reader,
    read_files,
    read_rows,
    read_tables,
    select_size,
)


def test_append_outside_encoded_range_rewrites_no_segment(directory, store):
    store.create_table("t", make_reader(x=[-3, 2]))
    segments = {name: data for name, data in read_files(directory).items() if name.endswith("segment")}
    assert (
        store.append_rows("t", make_reader(x=[100]))
        == store.append_rows("t", make_reader(x=[-1000]))
        == (1, [])
    )
    assert read_tables(Store(directory)) == {"t": [(-3, 0), (2, 1), (100, 2), (-1000, 3)]}
    assert filter_rows(store, "<", 0).root_count == 2
    assert compute_scalar_aggregate("sum", store.get_snapshot("t").get_column("x")) == -901
    assert len(segments) == 1
    assert segments.items() < read_files(directory).items()


def test_append_matches_columns_by_name(store):
    store.append_rows("t", make_reader(a=[1], b=["x"]), create=True)
    store.append_rows("T", make_reader(B=["y"], a=[2]), create=True)
    assert read_tables(store) == {"t": [(1, "x", 0), (2, "y", 1)]}
    with pytest.raises(LoadError, match="they lack 'b', and the table has no 'c'"):
        store.append_rows("t", make_reader(a=[3], c=["z"]))
    with pytest.raises(QueryError, match="Did you mean 't'"):
        store.append_rows("tt", make_reader(a=[3], b=["z"]))


def test_failed_load_changes_nothing(store, monkeypatch):
    def batches():
        yield pa.record_batch({"x": [0.5, 1.5, 2.5]})
        raise LoadError("The connection was lost.")

    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 2)
    before = store.create_table("t", make_reader(x=[1]))
    for load in store.append_rows, lambda *arguments: store.create_table(*arguments, replace=True):
        with pytest.raises(LoadError, match="connection was lost"):
            load("t", pa.RecordBatchReader.from_batches(pa.schema({"x": pa.float64()}), batches()))
        assert store.get_snapshot("t").descriptor == before.descriptor
        assert not list_unreferenced_files(store)


def test_write_by_load_source_is_refused(store):
    def batches():
        store.append_rows("t", make_reader(x=[2]))
        yield pa.record_batch({"x": [3]})

    store.create_table("t", make_reader(x=[1]))
    with pytest.raises(StorageError, match="source of a load wrote"):
        store.append_rows("t", pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches()))
    assert read_tables(store) == {"t": [(1, 0)]}


def test_rowids_reach_limit_and_no_further(directory, store):
    entry = store.create_table("t", make_reader(x=[0])).descriptor.entry
    (directory / "ptreedb.manifest").write_bytes(
        manifest.serialize_manifest([replace(entry, next_rowid=2**32 - 3)])
    )
    store.append_rows("t", make_reader(x=[1, 2, 3]))
    for value in 2, 0:
        assert store.delete_rows("t", filter_rows(store, "=", value)) == store.vacuum() == 1
    assert read_tables(store) == {"t": [(1, 2**32 - 3), (3, 2**32 - 1)]}
    assert store.get_snapshot("t").take(np.array([2**32 - 1]))["x"].to_pylist() == [3]
    with pytest.raises(LoadError, match="limit of 4,294,967,296 rows"):
        store.append_rows("t", make_reader(x=[4]))


def test_rowids_are_stable_and_never_reused(store):
    store.create_table("t", make_reader(x=[10, 11, 12, 13]))
    assert store.delete_rows("t", filter_rows(store, "=", 11) | filter_rows(store, "=", 13)) == 2
    assert (store.vacuum(), store.vacuum()) == (2, 0)
    store.append_rows("t", make_reader(x=[14]))
    snapshot = store.get_snapshot("t")
    assert read_rows(snapshot) == [(10, 0), (12, 2), (14, 4)]
    assert snapshot.take(np.array([4, 2]))["x"].to_pylist() == [14, 12]
    assert snapshot.rows.get_rowids_at(np.array([2, 1])).tolist() == [4, 2]
    for deleted_rowid in 1, 3:
        with pytest.raises(QueryError, match=f"no row {deleted_rowid}"):
            snapshot.take(np.array([deleted_rowid]))


def test_deleted_rows_are_excluded_from_statistics(store):
    store.create_table("t", make_reader(x=[1, None, 5, 9]))
    column = store.get_snapshot("t").get_column("x")
    store.delete_rows("t", column.nulls | filter_rows(store, "=", 9))
    column = store.get_snapshot("t").get_column("x")
    assert (column.null_count, column.get_bounds(), (~filter_rows(store, "=", 1)).root_count) == (
        0,
        (1, 5),
        1,
    )


def test_vacuum_removes_deleted_values_from_disk(directory, store):
    def is_on_disk():
        return any(b"a secret" in data for data in read_files(directory).values())

    store.create_table("t", make_reader(x=["a secret", "kept"]))
    store.delete_rows("t", filter_rows(store, "=", "a secret"))
    assert is_on_disk()
    store.vacuum("t")
    assert not is_on_disk()
    store.delete_rows("t", store.get_snapshot("t").rows)
    store.vacuum()
    assert sorted(read_files(directory)) == ["ptreedb.lock", "ptreedb.manifest"]


def test_delete_and_vacuum_handle_many_leaves(store, monkeypatch):
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 1 << 17)
    values = np.random.default_rng(0).integers(0, 100, 400_000)
    values[100_000:300_000] = 0
    store.create_table("t", make_reader(x=values))
    for minimum in 1, 50, 99:
        store.delete_rows("t", filter_rows(store, "<", minimum))
        for _ in range(2):
            snapshot = store.get_snapshot("t")
            assert np.array_equal(snapshot.rows.to_numpy(), np.flatnonzero(values >= minimum))
            assert np.array_equal(snapshot.read()["x"], values[values >= minimum])
            store.vacuum()


def test_ptrees_of_different_snapshots_cannot_be_combined(directory, store):
    store.create_table("t", make_reader(x=[1, 2, 3]))
    old_rows = filter_rows(store, ">", 1)
    store.create_table("other", make_reader(x=[1]))
    assert (old_rows & filter_rows(Store(directory), "<", 3)).root_count == 1
    store.append_rows("t", make_reader(x=[4]))
    assert old_rows.to_numpy().tolist() == [1, 2]
    for combine in (
        lambda: old_rows & filter_rows(store, "<", 9),
        lambda: store.get_snapshot("t").read(rows=old_rows),
    ):
        with pytest.raises(QueryError, match="has changed since"):
            combine()


def test_old_ptree_deletes_only_its_rows(store):
    store.create_table("t", make_reader(x=[1, 2, 3]))
    old_rows = filter_rows(store, ">", 1)
    store.delete_rows("t", filter_rows(store, "=", 2))
    store.vacuum()
    store.append_rows("t", make_reader(x=[4]))
    assert (store.delete_rows("t", old_rows), store.delete_rows("t", old_rows)) == (1, 0)
    assert read_tables(store) == {"t": [(1, 0), (4, 3)]}
    store.create_table("t", make_reader(x=[1, 2, 3]), replace=True)
    with pytest.raises(QueryError, match="was replaced"):
        store.delete_rows("t", old_rows)


@pytest.mark.parametrize("sizes", [[16], [1, 300, 7], [3000, 1]])
def test_small_segments_are_merged(monkeypatch, sizes):
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 4096)
    store, written, rows = Store(), set(), 0
    for count in sizes * (300 // len(sizes)):
        store.append_rows("t", make_reader(x=np.arange(rows, rows + count)), create=True)
        rows += count
        segments = store.get_catalog().get_table_entry("t").segments
        written |= set(segments)
        assert len(segments) <= 2 * rows / 3000 + 14
    assert sum(segment.row_count for segment in written) <= 6 * rows
    assert np.array_equal(store.get_snapshot("t").read()["x"], np.arange(rows))


def test_many_files_open_with_few_descriptors(directory, store, monkeypatch):
    columns, appends = select_size((5, 5), (1000, 1000))
    table = pa.table({f"x{number}": [number, None] for number in range(columns)})
    for _ in range(appends):
        store.append_rows("t", table.to_reader(), create=True)
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 1)
    assert len(store.create_table("files", make_reader(x=range(260))).layout.rowid_ranges) == 260
    original_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, original_limit[1]))
    try:
        reopened = Store(directory)
        assert reopened.get_snapshot("t").read().equals(pa.concat_tables([table] * appends))
        assert filter_rows(reopened, ">=", 60, table="files").root_count == 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limit)


NAMES = [
    "t",
    "T",
    'a"b',
    "a'b",
    "../t",
    "/",
    "a.b",
    "..",
    " ",
    "a\nb",
    "表",
    "Å",
    "å",
    "ß",
    "SS",
    "ss",
    "x" * 300,
]


def test_names_match_as_in_duckdb(directory, store):
    reference = duckdb.connect()
    for number, name in enumerate(NAMES):
        quoted = '"' + name.replace('"', '""') + '"'
        reference.execute(f"CREATE OR REPLACE TABLE {quoted} AS SELECT {number} AS {quoted}")
        store.create_table(name, pa.table({name: [number]}).to_reader(), replace=True)
    reopened = Store(directory)
    assert reopened.list_tables() == sorted(name for (name,) in reference.sql("SHOW TABLES").fetchall())
    for name in NAMES:
        quoted = '"' + name.replace('"', '""') + '"'
        [expected] = reference.sql(f"SELECT {quoted} FROM {quoted}").fetchall()
        assert reopened.get_snapshot(name).get_column(name).read().to_pylist() == list(expected)
    assert list(directory.parent.iterdir()) == [directory]
    assert not list_unreferenced_files(store)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_non_utf8_path_is_accepted(tmp_path):
    assert read_rows(Store(tmp_path / os.fsdecode(b"caf\xe9")).create_table("t", make_reader(x=[1]))) == [
        (1, 0)
    ]


def test_create_rejects_invalid_names(store):
    store.create_table("t", make_reader(x=[1]))
    with pytest.raises(QueryError, match="Table 't' already exists"):
        store.create_table("T", make_reader(x=[1]))
    with pytest.raises(LoadError, match="'a' and 'A' have the same name"):
        store.create_table("u", make_reader(a=[1], A=[2]))
    with pytest.raises(LoadError, match="no columns"):
        store.create_table("u", make_reader())
    for name in "", "a\0", os.fsdecode(b"caf\xe9"):
        with pytest.raises(QueryError, match="Invalid table name"):
            store.create_table(name, make_reader(x=[1]))


def test_descriptor_reopens_same_snapshot(store):
    store.create_table("t", make_reader(x=[1, 2]))
    snapshot = store.get_snapshot("t")
    descriptor = pickle.loads(pickle.dumps(snapshot.descriptor))
    store.append_rows("t", make_reader(x=[3]))
    reopened = reopen_snapshot(descriptor, ThreadPool(1))
    store.drop_table("t")
    reopened.release_pages()
    assert read_rows(reopened) == [(1, 0), (2, 1)]
    assert (reopened.rows & snapshot.rows).root_count == 2
    with pytest.raises(StorageError, match="was rewritten"):
        reopen_snapshot(descriptor, ThreadPool(1))
    with pytest.raises(StorageError, match="cannot access"):
        reopen_snapshot(descriptor._replace(directory=descriptor.directory / "elsewhere"), ThreadPool(1))
    with pytest.raises(StorageError, match="is in memory"):
        reopen_snapshot(Store().create_table("t", make_reader(x=[1])).descriptor, ThreadPool(1))
