"""A backup is a verified copy of one commit. Its target is either complete or absent."""

import pytest

from ptreedb.errors import StorageError
from ptreedb.storage import Store
from tests.storage.helpers import filter_rows, make_reader, read_files, read_tables
from tests.storage.write_format_1 import DIRECTORY as FORMAT_1_DIRECTORY


@pytest.mark.parametrize("in_memory", [False, True])
def test_backup_has_only_committed_stored_relations(directory, tmp_path, in_memory):
    store, target = Store(None if in_memory else directory), tmp_path / "new" / "copy.ptree"
    store.create_table("t", make_reader(x=[1, 2], y=[3, 4]))
    store.delete_rows("t", filter_rows(store, "=", 1))
    store.update_rows("t", make_reader(y=[5], rowid=[1]))
    store.create_view("v", "FROM t")
    store.create_table("scratch", make_reader(x=[1]), temporary=True)
    with store.transaction():
        store.drop_table("t")
        store.backup(target)
    copy = Store(target)
    assert (read_tables(copy), copy.list_views(), copy.check()) == ({"t": [(2, 5, 1)]}, ["v"], [])
    assert list(target.parent.iterdir()) == [target]
    assert copy.append_rows("t", make_reader(x=[6], y=[7])).row_count == 1


def test_backup_of_format_1_is_identical(tmp_path):
    Store(FORMAT_1_DIRECTORY, read_only=True).backup(tmp_path)
    assert read_files(tmp_path) == read_files(FORMAT_1_DIRECTORY)


def test_backup_keeps_directory_permissions(directory, store, tmp_path):
    directory.chmod(0o750)
    store.backup(tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_mode == directory.stat().st_mode


def test_backup_never_overwrites(directory, store):
    store.create_table("t", make_reader(x=[1]))
    original_files = read_files(directory)
    for target in directory, directory / "ptreedb.manifest":
        with pytest.raises(StorageError, match="already exists"):
            store.backup(target)
    with pytest.raises(StorageError, match=r"Cannot write to the backup .*: Not a directory"):
        store.backup(directory / "ptreedb.manifest" / "a" / "b")
    assert read_files(directory) == original_files


def test_backup_of_corrupt_database_leaves_no_files(directory, store, tmp_path):
    store.create_table("t", make_reader(x=[1, 5, 2]))
    [path] = directory.glob("*segment")
    path.write_bytes(b"\xff" + path.read_bytes()[1:])
    with pytest.raises(StorageError, match=r"Verification .* failed.* Column 'x' of table 't' is corrupt"):
        store.backup(tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [directory]
