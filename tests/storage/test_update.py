"""UPDATE keeps rowids, and rewrites only the assigned columns of the affected segments."""

import numpy as np
import pyarrow as pa
import pytest

from ptreedb.errors import LoadError, QueryError
from ptreedb.planes.aggregates import compute_scalar_aggregate
from ptreedb.storage import Store, batching
from ptreedb.storage.table_writer import MAX_SEGMENT_FILES
from tests.storage.helpers import filter_rows, list_unreferenced_files, make_reader, read_files, read_tables


def test_update_writes_one_column_of_one_segment(directory, store, monkeypatch):
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 1000)
    noise = np.random.default_rng(0).random(3000)
    original = store.create_table("t", make_reader(noise=noise, x=np.arange(3000)))
    original_files = read_files(directory)
    assert store.update_rows("t", make_reader(X=[-7], rowid=[1500])) == (1, [])
    [new_file] = read_files(directory).keys() - original_files.keys()
    assert (directory / new_file).stat().st_size < original.stored_bytes / 10
    assert original_files.keys() < read_files(directory).keys()
    expected = pa.table({"noise": noise, "x": np.where(np.arange(3000) == 1500, -7, np.arange(3000))})
    assert Store(directory).get_snapshot("t").read().equals(expected)
    assert filter_rows(store, "<", 0).to_numpy().tolist() == [1500]
    assert compute_scalar_aggregate("min", store.get_snapshot("t").get_column("x")) == -7
    assert original.take(np.array([1500]))["x"].to_pylist() == [1500]


def test_update_accepts_unsorted_and_repeated_rowids(store, monkeypatch):
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 4)
    store.create_table("t", make_reader(x=[0] * 10))
    rowids = [9, 0, 5, 0, 4, 9, 9]
    assert store.update_rows("t", make_reader(x=range(1, 8), rowid=rowids)).row_count == 4
    assert store.get_snapshot("t").read()["x"].to_pylist() == [4, 0, 0, 0, 5, 3, 0, 0, 0, 7]


def test_update_handles_deleted_rows_and_rowid_gaps(directory, store):
    store.create_table("t", make_reader(x=range(6), rowid=list("abcdef")))
    store.delete_rows("t", filter_rows(store, "=", 1))
    store.vacuum()
    store.delete_rows("t", filter_rows(store, "=", 3))
    assignments = pa.Table.from_arrays([[None, 20], ["E", "C"], [4, 2]], ["x", "rowid", "rowid"])
    store.update_rows("t", assignments.to_reader())
    assert read_tables(Store(directory)) == {"t": [(0, "a", 0), (20, "C", 2), (None, "E", 4), (5, "f", 5)]}
    for rowid in 1, 3, 6, -1, 2**40, None:
        with pytest.raises(QueryError, match=f"no row.* {rowid}|NULL rowid"):
            store.update_rows("t", make_reader(x=[1], rowid=[rowid]))


def test_repeated_updates_keep_one_file_for_each_column(store):
    store.create_table("t", make_reader(x=[0], y=[0], z=[0]))
    for value in range(5):
        store.update_rows("t", make_reader(x=[value], rowid=[0]))
        store.update_rows("t", make_reader(y=[-value], rowid=[0]))
    assert len(store.get_table_entry("t").files) == 3
    assert (read_tables(store), list_unreferenced_files(store)) == ({"t": [(4, -4, 0, 0)]}, set())


def test_updates_of_many_columns_merge_segment_files(store):
    names = [f"x{index}" for index in range(MAX_SEGMENT_FILES + 2)]
    store.create_table("t", pa.table({name: [0, 0] for name in names}).to_reader())
    for index, name in enumerate(names):
        store.update_rows("t", pa.table({name: [index], "rowid": [1]}).to_reader())
        assert len(store.get_table_entry("t").files) <= MAX_SEGMENT_FILES
    assert read_tables(store) == {"t": [(*[0] * len(names), 0), (*range(len(names)), 1)]}


def test_vacuum_removes_overwritten_and_dropped_values_from_disk(directory, store):
    def is_on_disk(text):
        return any(text in data for data in read_files(directory).values())

    store.create_table("t", make_reader(x=["overwritten"], y=["dropped"], z=["retained"]))
    store.update_rows("t", make_reader(x=["new"], rowid=[0]))
    assert is_on_disk(b"overwritten")
    store.vacuum()
    assert not is_on_disk(b"overwritten")
    store.drop_column("t", "y")
    assert is_on_disk(b"dropped")
    store.vacuum()
    assert not is_on_disk(b"dropped")
    assert read_tables(store) == {"t": [("new", "retained", 0)]}


def test_update_widens_inferred_type(directory, store, monkeypatch):
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 2)
    store.create_table("t", make_reader(x=[1, 2, 3, 4, 5]))
    result = store.update_rows("t", make_reader(x=[7.0, 8.0, 0.5], rowid=[0, 1, 2]))
    assert result == (3, ["Column 'x' was widened from int64 to double."])
    assert Store(directory).get_snapshot("t").read()["x"].to_pylist() == [7.0, 8.0, 0.5, 4.0, 5.0]


def test_failed_update_changes_nothing(store, monkeypatch):
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 2)
    original = store.create_table("t", make_reader(x=[1, 2, 3]), declared=["x"])
    with pytest.raises(LoadError, match=r"cannot hold 0\.5"):
        store.update_rows("t", make_reader(x=[7.0, 8.0, 0.5], rowid=[0, 1, 2]))
    with pytest.raises(QueryError, match="Unknown column 'y'"):
        store.update_rows("t", make_reader(y=[1], rowid=[0]))
    assert (store.get_snapshot("t"), list_unreferenced_files(store)) == (original, set())


def test_update_splits_oversized_segment(store, monkeypatch):
    monkeypatch.setattr(batching, "MAX_SEGMENT_BYTES", 10_000)
    store.create_table("t", make_reader(x=range(500), note=[""] * 500))
    store.delete_rows("t", filter_rows(store, "=", 7))
    rowids = [rowid for rowid in range(500) if rowid != 7]
    store.update_rows("t", make_reader(note=[f"{rowid:200}" for rowid in rowids], rowid=rowids))
    assert max(segment.decoded_bytes for segment in store.get_table_entry("t").segments) <= 20_000
    assert read_tables(store) == {"t": [(rowid, f"{rowid:200}", rowid) for rowid in rowids]}
