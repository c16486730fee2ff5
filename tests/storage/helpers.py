"""Build inputs for a store, read back its contents, and size the long trials."""

import os

import pyarrow as pa

from ptreedb.planes.predicates import filter_comparison


def select_size(quick, full):
    """Return `full` if PTREEDB_FULL_SIZE is set."""
    return full if os.environ.get("PTREEDB_FULL_SIZE") else quick


def make_reader(**columns):
    return pa.table(columns).to_reader()


def filter_rows(store, operator, value, column="x", table="t"):
    return filter_comparison(store.get_snapshot(table).get_column(column), operator, value)


def read_rows(snapshot):
    """Return each row as a tuple that ends with its rowid."""
    return [tuple(row.values()) for batch in snapshot.read_batches(rowid="#") for row in batch.to_pylist()]


def read_tables(store):
    catalog = store.get_catalog()
    return {name: read_rows(catalog.get_snapshot(name)) for name in catalog.list_tables()}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def list_unreferenced_files(store):
    """Return the files in the store's directory that its manifest does not reference."""
    catalog = store.get_catalog()
    referenced = {file.name for table in catalog.tables.values() for file in table.files}
    return (
        {path.name for path in store.backend.path.iterdir()}
        - referenced
        - {"ptreedb.manifest", "ptreedb.lock"}
    )
