"""Store: a connection to one database, and the operations on its tables and views. Each operation is atomic."""

import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as replace_fields
from typing import NamedTuple

import pyarrow as pa

from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import make_unknown_name_error
from ptreedb.errors import QueryError, StorageError
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import batching, conversion
from ptreedb.storage.backends import DirectoryBackend, MemoryBackend
from ptreedb.storage.backup import write_backup
from ptreedb.storage.catalog import Catalog, Relation
from ptreedb.storage.index import IndexBuilder
from ptreedb.storage.manifest import ColumnEntry, TableEntry, ViewEntry
from ptreedb.storage.namespace import Namespace
from ptreedb.storage.open_table import OpenTable
from ptreedb.storage.snapshot import Snapshot
from ptreedb.storage.table_writer import TableWriter, check_name
from ptreedb.storage.transaction import Transaction, is_rolled_back
from ptreedb.storage.transaction_manager import TransactionManager


class WriteResult(NamedTuple):
    row_count: int
    notes: list[str]
    """One message for each column whose type was widened."""


class Store(TransactionManager):
    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        read_only: bool = False,
        workers: ThreadPool | None = None,
        create: bool = True,
        index_builder: IndexBuilder | None = None,
    ) -> None:
        """Open the directory `path`, or an in-memory database if it is None.

        A missing database is created now if `create`, and otherwise by the first write. Without `index_builder`,
        indexes stay correct under writes, but none is created or rebuilt.
        """
        self._index_builder = index_builder
        workers = workers or ThreadPool()
        super().__init__(
            MemoryBackend(workers) if path is None else DirectoryBackend(path), read_only, workers
        )
        if path is not None and not self.backend.exists():
            if read_only:
                raise StorageError(f"There is no database at {os.fspath(path)!r}. Check the path.")
            if create:
                with self.backend.acquire_write_lock(self.lock_timeout):
                    pass
        self.get_catalog()

    def list_tables(self) -> list[str]:
        return self._get_unflushed_catalog().list_tables()

    def list_views(self) -> list[str]:
        return self._get_unflushed_catalog().list_views()

    def get_snapshot(self, name: str) -> Snapshot:
        return self.get_catalog().get_snapshot(name)

    def get_table_entry(self, name: str) -> TableEntry:
        """Return the definition of a table. Its segments exclude the rows that `append_buffered` holds."""
        return self._get_unflushed_catalog().get_table_entry(name)

    def check(self) -> list[str]:
        """Verify every stored byte of the latest commit, and return the error messages."""
        self._check_open()
        return self._stored.verify_files()

    def backup(self, target: str | os.PathLike[str]) -> None:
        """Write a verified copy of the latest commit to `target`, a new path or an empty directory."""
        self._check_open()
        write_backup(self._stored, target, self.workers)

    def create_table(
        self,
        name: str,
        batches: pa.RecordBatchReader,
        replace: bool = False,
        has_rowids: bool = False,
        *,
        temporary: bool = False,
        declared: Collection[str] = (),
        defaults: Mapping[str, str] | None = None,
    ) -> Snapshot:
        """Create a table with the rows of `batches`.

        With `has_rowids`, the last column of `batches` holds the rowids, in ascending order. The types of the columns
        in `declared` never change. `defaults` maps column names to SQL expressions.
        """
        schema = batches.schema.remove(len(batches.schema) - 1) if has_rowids else batches.schema
        entry = _create_table_entry(name, schema, declared, defaults or {})
        namespace = self._select_namespace(temporary)
        with self._write_namespace(namespace) as transaction:
            existing = transaction.get_relations(namespace).get(fold_identifier(name))
            if not (replace and isinstance(existing, OpenTable)):
                _check_name_available(existing)
            writer = TableWriter(OpenTable(entry, namespace.backend, self.workers))
            writer.append_rows(batches, has_rowids)
            transaction.put_relation(namespace, name, writer.open_table())
            return writer.open_table().get_snapshot()

    def append_rows(
        self,
        name: str,
        batches: pa.RecordBatchReader,
        create: bool = False,
        *,
        new_columns: Collection[str] = (),
    ) -> WriteResult:
        """Append `batches`, matching columns by name. With `create`, create the table if it is missing.

        Each column of `batches` in `new_columns` that the table lacks is added, with NULL in the existing rows.
        """
        with self.transaction():
            if create:
                entry = _create_table_entry(name, batches.schema, (), {})
                namespace = self._select_namespace(self._get_unflushed_catalog().is_temporary(name))
                with self._write_namespace(namespace) as transaction:
                    if fold_identifier(name) not in transaction.get_relations(namespace):
                        table = OpenTable(entry, namespace.backend, self.workers)
                        transaction.put_relation(namespace, name, table)
            with self._write_table(name) as writer:
                for field in batches.schema:
                    is_missing = fold_identifier(field.name) not in writer.entry.column_indexes
                    if is_missing and field.name in new_columns:
                        writer.add_column(field)
                if row_count := writer.append_rows(batches):
                    writer.compact_segments()
        return WriteResult(row_count, writer.describe_widened_columns())

    def append_buffered(self, name: str, batch: pa.RecordBatch) -> WriteResult:
        """Append a small `batch`, whose memory the caller must not modify afterwards.

        In a transaction, a batch that has the table's schema is not encoded until the next read, write or commit.
        """
        if self.in_transaction and len(batch):
            catalog = self._get_unflushed_catalog()
            entry = catalog.get_table_entry(name)
            namespace = self._select_namespace(catalog.is_temporary(name))
            with self._guard_transaction(transaction := self._lock_namespace(namespace)):
                # Locking may have advanced the snapshot to another definition of the table.
                table = transaction.get_relations(namespace).get(fold_identifier(name))
                if (
                    isinstance(table, OpenTable)
                    and table.entry is entry
                    and batch.schema.equals(entry.schema)
                ):
                    transaction.buffer_rows(namespace, name, conversion.normalize_batch(entry.columns, batch))
                    return WriteResult(len(batch), [])
        return self.append_rows(name, pa.RecordBatchReader.from_batches(batch.schema, [batch]))

    def update_rows(self, name: str, batches: pa.RecordBatchReader) -> WriteResult:
        """Assign the columns of `batches`, by name, to the rows whose rowids are in its last column.

        Ascending rowids are fastest. If a rowid is repeated, its last row is used.
        """
        with self._write_table(name) as writer:
            row_count = writer.update_rows(batches)
        return WriteResult(row_count, writer.describe_widened_columns())

    def delete_rows(self, name: str, rows: PTree) -> int:
        """Delete `rows`, which may be of an earlier snapshot. Return the number of rows deleted."""
        if is_rolled_back(rows.layout.table_state):
            raise QueryError(
                f"This P-tree selects rows of {rows.layout.table!r} in a transaction that was rolled back. "
                "Write the condition again."
            )
        with self._write_table(name) as writer:
            return writer.delete_rows(rows)

    def vacuum(self, name: str | None = None) -> int:
        """Remove the deleted rows and overwritten values of table `name`, or of all. Return the row count."""
        row_count = 0
        with self.lock_for_writing():
            for table_name in self.list_tables() if name is None else [name]:
                with self._write_table(table_name, is_vacuum=True) as writer:
                    row_count += writer.vacuum()
        return row_count

    def add_column(
        self, name: str, field: pa.Field, value: pa.Array | None = None, default: str | None = None
    ) -> None:
        """Add a column with a declared type. The existing rows get the one element of `value`, or NULL."""
        with self._write_table(name) as writer:
            writer.add_column(field, value, is_declared=True, default=default)

    def drop_column(self, name: str, column: str) -> None:
        with self._write_table(name) as writer:
            writer.drop_column(column)

    def rename_column(self, name: str, column: str, new_name: str) -> None:
        with self._write_table(name) as writer:
            writer.rename_column(column, new_name)

    def set_column_default(self, name: str, column: str, default: str | None) -> None:
        with self._write_table(name) as writer:
            writer.set_column_default(column, default)

    def change_column_type(self, name: str, batches: pa.RecordBatchReader) -> None:
        """Declare a column's type. `batches` has the column's new value and the rowid for every live row."""
        with self._write_table(name) as writer:
            writer.change_column_type(batches)

    def rename_table(self, name: str, new_name: str) -> None:
        check_name("table", new_name)
        with self._write_relation(name, Catalog.get_table) as (transaction, namespace, table):
            transaction.put_relation(namespace, name, None)
            _check_name_available(transaction.get_relations(namespace).get(fold_identifier(new_name)))
            transaction.put_relation(
                namespace, new_name, table.with_entry(replace_fields(table.entry, name=new_name))
            )

    def drop_table(self, name: str) -> None:
        with self._write_relation(name, Catalog.get_table) as (transaction, namespace, _):
            transaction.put_relation(namespace, name, None)

    def create_index(
        self, table_name: str, name: str, columns: Sequence[str], *, if_not_exists: bool = False
    ) -> bool:
        """Build an index and return True. With `if_not_exists`, return False if an index already has `name`."""
        check_name("index", name)
        if self._index_builder is None:
            raise QueryError(f"Cannot create index {name!r}: this Store has no index_builder. Use connect().")
        with self._write_table(table_name) as writer:
            owner = self._get_unflushed_catalog().find_index_table(name)
            if owner is None:
                writer.create_index(name, columns, self._index_builder)
            elif not if_not_exists:
                raise QueryError(
                    f"Index {name!r} already exists on table {owner.name!r}. Drop it, or choose another name."
                )
        return owner is None

    def drop_index(self, name: str) -> None:
        check_name("index", name)
        catalog = self._get_unflushed_catalog()
        if (table := catalog.find_index_table(name)) is None:
            names = [index.name for each in catalog.tables.values() for index in each.indexes]
            raise make_unknown_name_error("index", name, names)
        with self._write_table(table.name) as writer:
            writer.drop_index(name)

    def create_view(self, name: str, sql: str, replace: bool = False, *, temporary: bool = False) -> None:
        """Store the query text `sql`, which is not validated, as a view."""
        check_name("view", name)
        with self._write_namespace(namespace := self._select_namespace(temporary)) as transaction:
            existing = transaction.get_relations(namespace).get(fold_identifier(name))
            if not (replace and isinstance(existing, ViewEntry)):
                _check_name_available(existing)
            transaction.put_relation(namespace, name, ViewEntry(name, sql))

    def drop_view(self, name: str) -> None:
        with self._write_relation(name, Catalog.get_view) as (transaction, namespace, _):
            transaction.put_relation(namespace, name, None)

    @contextmanager
    def _write_table(self, name: str, is_vacuum: bool = False) -> Iterator[TableWriter]:
        with self._write_relation(name, Catalog.get_table) as (transaction, namespace, table):
            writer = TableWriter(table)
            yield writer
            if self._index_builder and writer.entry.indexes:
                writer.rebuild_indexes(self._index_builder, is_vacuum)
            transaction.put_relation(namespace, name, writer.open_table())

    @contextmanager
    def _write_relation[Kind](
        self, name: str, get_relation: Callable[[Catalog, str], Kind]
    ) -> Iterator[tuple[Transaction, Namespace, Kind]]:
        """Run the body as one atomic write to the existing relation `name`."""
        catalog = self._get_unflushed_catalog()
        get_relation(catalog, name)  # Check first, because locking creates a missing database.
        namespace = self._select_namespace(catalog.is_temporary(name))
        with self._write_namespace(namespace) as transaction:
            catalog = Catalog(transaction.get_relations(namespace), {}, set())
            yield transaction, namespace, get_relation(catalog, name)

    def _select_namespace(self, temporary: bool) -> Namespace:
        return self._temporary if temporary else self._stored


def create_temporary_snapshot(
    batches: pa.RecordBatchReader, workers: ThreadPool, name: str = "source", has_rowids: bool = False
) -> Snapshot:
    """Return an in-memory table that belongs to no database."""
    return Store(workers=workers).create_table(name, batches, has_rowids=has_rowids)


def _create_table_entry(
    name: str, schema: pa.Schema, declared: Collection[str], defaults: Mapping[str, str]
) -> TableEntry:
    check_name("table", name)
    batching.get_stored_schema(schema)  # Raises for duplicate names and unsupported types.
    columns = tuple(
        ColumnEntry(
            index,
            field.name,
            conversion.choose_type_name(field),
            field.name in declared,
            defaults.get(field.name),
        )
        for index, field in enumerate(schema)
    )
    return TableEntry(name, uuid.uuid4().hex, columns, len(columns))


def _check_name_available(existing: Relation | None) -> None:
    if isinstance(existing, OpenTable):
        raise QueryError(
            f"Table {existing.name!r} already exists. Replace it, append to it, or choose another name."
        )
    if existing is not None:
        raise QueryError(f"View {existing.name!r} already exists. Drop it, or choose another name.")
