"""Views and temporary tables."""

import pyarrow as pa
import pytest

from ptreedb.errors import QueryError, StorageError
from ptreedb.storage import Store, ViewEntry
from tests.storage.helpers import make_reader, read_files, read_tables


def test_view_is_stored_replaced_and_dropped(directory, store):
    store.create_view("Suspects", "SELECT 1")
    store.create_view("suspects", "SELECT 'å\n'", replace=True)
    reopened = Store(directory)
    assert reopened.get_catalog().views == {"suspects": ViewEntry("suspects", "SELECT 'å\n'")}
    assert (reopened.list_tables(), reopened.list_views()) == ([], ["suspects"])
    store.drop_view("SUSPECTS")
    assert reopened.list_views() == []


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda store: store.create_view("V", "SELECT 2"), "View 'v' already exists"),
        (lambda store: store.create_view("t", "SELECT 2", replace=True), "Table 't' already exists"),
        (lambda store: store.create_table("v", make_reader(x=[1]), replace=True), "View 'v' already exists"),
        (lambda store: store.rename_table("t", "v"), "View 'v' already exists"),
        (lambda store: store.append_rows("v", make_reader(x=[1]), create=True), "'v' is a view"),
        (lambda store: store.drop_table("v"), "'v' is a view"),
        (lambda store: store.drop_view("t"), "'t' is a table"),
        (lambda store: store.drop_view("w"), "Unknown view 'w'"),
    ],
)
def test_tables_and_views_share_names(directory, store, operation, message):
    store.create_table("t", make_reader(x=[1]))
    store.create_view("v", "SELECT 1")
    original_files = read_files(directory)
    with pytest.raises(QueryError, match=message):
        operation(store)
    assert read_files(directory) == original_files


@pytest.mark.parametrize("read_only", [False, True])
def test_temporary_table_is_private_and_shadows_stored_table(directory, store, read_only):
    store.create_table("t", make_reader(x=[1]))
    original_files, connection = read_files(directory), Store(directory, read_only=read_only)
    with connection.lock_for_writing():
        connection.create_table("t", make_reader(x=[2]), temporary=True)
    connection.append_rows("t", make_reader(x=[3]), create=True)
    connection.update_rows("t", make_reader(x=[4], rowid=[0]))
    connection.add_column("t", pa.field("y", pa.int8()))
    assert connection.get_catalog().is_temporary("T")
    assert read_tables(connection) == {"t": [(4, None, 0), (3, None, 1)]}
    assert (read_tables(store), read_files(directory)) == ({"t": [(1, 0)]}, original_files)
    connection.drop_table("t")
    assert read_tables(connection) == {"t": [(1, 0)]}


def test_temporary_relations_do_not_create_database(directory):
    store = Store(directory, create=False)
    with store.lock_for_writing():
        store.create_table("t", make_reader(x=[1]), temporary=True)
        store.create_view("v", "FROM t", temporary=True)
    assert (store.list_tables(), store.list_views(), directory.exists()) == (["t"], ["v"], False)


def test_temporary_write_does_not_wait_for_other_connection(directory, store):
    connection = Store(directory)
    connection.lock_timeout = 0
    with store.lock_for_writing():
        with connection.lock_for_writing(temporary=True):
            connection.create_table("t", make_reader(x=[1]), temporary=True)
        with pytest.raises(StorageError, match="Timed out"):
            connection.create_table("u", make_reader(x=[1]))
    assert connection.list_tables() == ["t"]
