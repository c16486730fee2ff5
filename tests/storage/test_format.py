"""Databases in every released format stay readable."""

import shutil

import pyarrow as pa
import pytest

from ptreedb.errors import StorageError
from ptreedb.storage import Store, get_load_settings
from ptreedb.storage.manifest import compute_checksum
from tests.storage import write_format_1, write_format_2
from tests.storage.helpers import make_reader, read_files, read_rows
from tests.support.columns import to_comparable_values


def assert_fixture_tables(store, writer):
    """Compare the tables of every type and leaf with the values that the module `writer` stored."""
    for name, expected in (
        ("every type", writer.build_type_table()),
        ("every leaf", writer.build_leaf_table()),
    ):
        snapshot = store.get_snapshot(name)
        assert snapshot.schema.equals(expected.schema, check_metadata=True)
        for actual_values, expected_values in zip(snapshot.read().columns, expected.columns, strict=True):
            if pa.types.is_floating(expected_values.type):  # Distinguish -0.0 from 0.0, and equate NaN.
                assert to_comparable_values(actual_values) == to_comparable_values(expected_values)
            else:
                assert actual_values.equals(expected_values)


def test_format_1_reads_completely():
    store = Store(write_format_1.DIRECTORY, read_only=True)
    assert (store.list_tables(), store.check()) == (["changed", "every leaf", "every type"], [])
    assert_fixture_tables(store, write_format_1)
    assert read_rows(store.get_snapshot("changed")) == write_format_1.MODIFIED_TABLE_ROWS


def test_format_1_is_upgraded_by_first_write(directory):
    store = Store(shutil.copytree(write_format_1.DIRECTORY, directory))
    store.create_table("scratch", make_reader(x=[1]), temporary=True)
    original_files = read_files(directory)
    assert original_files == read_files(write_format_1.DIRECTORY)
    store.append_rows("changed", make_reader(x=[2]))
    assert original_files.pop("ptreedb.manifest").startswith(b"ptreedb 1 ")
    assert (directory / "ptreedb.manifest").read_bytes().startswith(b"ptreedb 2 ")
    assert original_files.items() < read_files(directory).items()
    assert_fixture_tables(Store(directory), write_format_1)
    assert store.vacuum() == 1
    assert read_rows(store.get_snapshot("changed")) == [*write_format_1.MODIFIED_TABLE_ROWS, (2.0, 5)]


def test_format_2_reads_completely():
    store = Store(write_format_2.DIRECTORY, read_only=True)
    assert (store.list_tables(), store.check()) == (["altered", "every leaf", "every type", "indexed"], [])
    assert_fixture_tables(store, write_format_2)
    assert read_rows(store.get_snapshot("altered")) == write_format_2.ALTERED_TABLE_ROWS
    entry = store.get_table_entry("altered")
    assert [(column.name, column.is_declared, column.default) for column in entry.columns] == [
        ("weight", False, None),
        ("reviewed", True, "false"),
        ("note", True, None),
        ("code", True, None),
    ]
    assert get_load_settings(entry.schema.field("weight")) == write_format_2.LOAD_SETTINGS
    assert store.get_catalog().get_view("pending").sql == write_format_2.VIEW_SQL


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"views":', b'"indexes":[],"views":'),
        (b'"next_rowid":', b'"constraints":[],"next_rowid":'),
        (b'"files":[["', b'"files":[["../'),
    ],
)
def test_unsupported_manifest_entry_is_refused(directory, store, old, new):
    store.create_table("t", make_reader(x=[1]))
    path = directory / "ptreedb.manifest"
    body = path.read_bytes().partition(b"\n")[2].replace(old, new)
    path.write_bytes(f"ptreedb 2 {compute_checksum(body)}\n".encode() + body)
    original_files = read_files(directory)
    with pytest.raises(StorageError, match="does not support"):
        store.drop_table("t")
    assert read_files(directory) == original_files
