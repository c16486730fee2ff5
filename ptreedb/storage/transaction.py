"""Transaction: one thread's uncommitted changes, with snapshot isolation.

A transaction reads the state that was committed when it began, plus its own changes. Its first write takes the write
lock, which it holds until it ends. It writes new files at once, but only its commit publishes a manifest that
references them, so a rollback or a crash has nothing to undo. Changing a relation that another writer changed after
the snapshot was taken is a write conflict: the first committer wins.
"""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pyarrow as pa

from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import StorageError
from ptreedb.storage.catalog import Relation, Relations
from ptreedb.storage.manifest import TableEntry, ViewEntry
from ptreedb.storage.namespace import CommittedState, Namespace
from ptreedb.storage.open_table import OpenTable
from ptreedb.storage.table_writer import TableWriter

MAX_BUFFERED_BATCHES = 4096
MAX_BUFFERED_BYTES = 16 << 20

# Keyed by object id. A later append reuses the rowids that these states assigned.
_rolled_back_entries = weakref.WeakValueDictionary[int, TableEntry]()

type RelationKey = tuple[Namespace, str]  # The name is folded.


class RowBuffer(NamedTuple):
    """Rows that are appended to a table but not yet encoded, because encoding has a high fixed cost."""

    batches: tuple[pa.RecordBatch, ...] = ()
    byte_count: int = 0


class WriteSet(NamedTuple):
    """A transaction's writes. It is immutable, so a savepoint is a reference to one."""

    relations: Mapping[RelationKey, Relation | None]
    """None marks a dropped relation."""
    buffers: Mapping[RelationKey, RowBuffer]


class Transaction:
    def __init__(self, snapshot: Mapping[Namespace, Relations]) -> None:
        self.snapshot = snapshot
        self.opened_tables = weakref.WeakSet[OpenTable]()  # Weak, so that superseded states are unmapped.
        self.locked_states: dict[Namespace, CommittedState] = {}
        """The latest commit of each namespace whose write lock is held."""
        self.is_writing = False
        self.mutex = threading.RLock()
        """Held while files are written, so that another thread cannot end the transaction in between."""
        self._writes, self._savepoints = WriteSet({}, {}), list[WriteSet]()
        self._uncommitted_entries: list[weakref.ref[TableEntry]] = []
        self._process_id, self._locks = os.getpid(), ExitStack()
        # The finalizer also runs if the thread exits without ending the transaction.
        self._release_locks = weakref.finalize(self, self._locks.close)

    @property
    def is_active(self) -> bool:
        """False after it has ended, and in a forked child."""
        return self._release_locks.alive and self._process_id == os.getpid()

    @property
    def modified_namespaces(self) -> set[Namespace]:
        return {namespace for namespace, _ in self._writes.relations}

    def get_relations(self, namespace: Namespace) -> Relations:
        """Return the relations that this transaction sees, without their buffered rows."""
        return self._apply_writes(namespace, self.snapshot[namespace])

    def acquire_write_lock(self, namespace: Namespace, timeout: float) -> None:
        self._locks.enter_context(namespace.backend.acquire_write_lock(timeout))
        self.locked_states[namespace] = namespace.read_state()
        namespace.remove_unreferenced_files()

    @contextmanager
    def create_savepoint(self) -> Iterator[None]:
        """Undo the writes of the body if it raises."""
        self._savepoints.append(self._writes)
        entry_count = len(self._uncommitted_entries)
        try:
            yield
        except BaseException:
            self._writes = self._savepoints[-1]
            self._mark_rolled_back(entry_count)
            raise
        finally:
            self._savepoints.pop()

    def put_relation(self, namespace: Namespace, name: str, relation: Relation | None) -> None:
        """Create or replace the relation `name`, or drop it if `relation` is None."""
        key = fold_identifier(name)
        if _get_entry(relation) != _get_entry(self.get_relations(namespace).get(key)):
            self._check_conflict(namespace, key)
            if isinstance(relation, OpenTable):
                self._uncommitted_entries.append(weakref.ref(relation.entry))
            self._writes = self._writes._replace(
                relations={**self._writes.relations, (namespace, key): relation}
            )

    def buffer_rows(self, namespace: Namespace, name: str, batch: pa.RecordBatch) -> None:
        """Append `batch`, which has the table's schema and valid values, at the next flush."""
        key, buffers = fold_identifier(name), self._writes.buffers
        if (buffer := buffers.get((namespace, key))) is None:
            self._check_conflict(namespace, key)
            buffer = RowBuffer()
        elif len(buffer.batches) >= MAX_BUFFERED_BATCHES or buffer.byte_count >= MAX_BUFFERED_BYTES:
            self.flush_buffers()
            buffers, buffer = {}, RowBuffer()
        buffer = RowBuffer((*buffer.batches, batch), buffer.byte_count + batch.get_total_buffer_size())
        self._writes = WriteSet(self._writes.relations, {**buffers, (namespace, key): buffer})

    def flush_buffers(self) -> None:
        """Write the buffered rows as segments. If that fails, they all stay buffered."""
        if not self._writes.buffers:
            return
        relations = dict(self._writes.relations)
        for (namespace, key), buffer in self._writes.buffers.items():
            table = self.get_relations(namespace)[key]
            assert isinstance(table, OpenTable)
            writer = TableWriter(table)
            writer.append_rows(pa.Table.from_batches(buffer.batches).combine_chunks().to_reader())
            writer.compact_segments()
            relations[namespace, key] = table = writer.open_table()
            self._uncommitted_entries.append(weakref.ref(table.entry))
        self._writes = WriteSet(relations, {})

    def remove_obsolete_files(self) -> None:
        """Remove the files that this transaction wrote and then superseded, unless a savepoint needs them."""
        write_sets = self._writes, *self._savepoints
        for namespace in self.modified_namespaces:
            namespace.remove_unreferenced_files(
                relation for writes in write_sets for relation in writes.relations.values()
            )

    def publish_writes(self, namespace: Namespace) -> None:
        state = self.locked_states[namespace]
        if namespace.backend.read_manifest() != state.encoded_manifest:
            raise StorageError(
                f"The manifest of {namespace.backend.label} changed while its write lock was held, so nothing was "
                "committed. Do not remove or replace the files of a database that is in use."
            )
        namespace.publish_relations(self._apply_writes(namespace, state.relations))
        self._uncommitted_entries.clear()

    def end(self) -> None:
        """Remove the files that no commit references, and release the locks."""
        if self._process_id != os.getpid():
            return
        with self.mutex:
            try:
                self._mark_rolled_back(0)
                while self.locked_states:
                    namespace, _ = self.locked_states.popitem()
                    namespace.remove_unreferenced_files()
            finally:
                self._release_locks()

    def _mark_rolled_back(self, start: int) -> None:
        for reference in self._uncommitted_entries[start:]:
            if entry := reference():
                _rolled_back_entries[id(entry)] = entry
        del self._uncommitted_entries[start:]

    def _apply_writes(self, namespace: Namespace, relations: Relations) -> Relations:
        writes = {
            key: value for (target, key), value in self._writes.relations.items() if target is namespace
        }
        if not writes:
            return relations
        return {key: relation for key, relation in {**relations, **writes}.items() if relation is not None}

    def _check_conflict(self, namespace: Namespace, key: str) -> None:
        expected, actual = self.snapshot[namespace].get(key), self.locked_states[namespace].relations.get(key)
        if _get_entry(expected) != _get_entry(actual) and (relation := actual or expected):
            raise StorageError(
                f"Write conflict: another writer changed {relation.name!r} after this transaction began. "
                "Roll back the transaction and run it again."
            )


def is_rolled_back(entry: object) -> bool:
    """Return whether `entry` is a table state that was never committed and never will be."""
    return id(entry) in _rolled_back_entries


def _get_entry(relation: Relation | None) -> TableEntry | ViewEntry | None:
    return relation.entry if isinstance(relation, OpenTable) else relation
