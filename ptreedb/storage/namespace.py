"""Namespace: the committed tables and views of one backend."""

from collections.abc import Iterable
from typing import NamedTuple

from ptreedb.common.identifiers import fold_identifier
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.backends import StorageBackend
from ptreedb.storage.catalog import Relation, Relations
from ptreedb.storage.manifest import ViewEntry, parse_manifest, serialize_manifest
from ptreedb.storage.open_table import OpenTable


class CommittedState(NamedTuple):
    encoded_manifest: bytes
    relations: Relations
    is_complete: bool
    """Whether every referenced file exists."""


class Namespace:
    def __init__(self, backend: StorageBackend, workers: ThreadPool) -> None:
        self.backend, self._workers = backend, workers
        self._state: CommittedState | None = None

    def read_state(self) -> CommittedState:
        """Return the latest commit of any process. Unchanged tables keep their snapshots."""
        state, encoded_manifest = self._state, self.backend.read_manifest()
        if state and state.encoded_manifest == encoded_manifest and state.is_complete:
            return state
        while True:
            state = self._state = self._open_state(encoded_manifest, state.relations if state else {})
            # A missing file means either corruption or a concurrent commit.
            if (
                state.is_complete
                or (encoded_manifest := self.backend.read_manifest()) == state.encoded_manifest
            ):
                return state

    def publish_relations(self, relations: Relations) -> None:
        """Commit `relations` as the new state. The caller holds the write lock."""
        tables = filter_tables(relations.values())
        views = [view for view in relations.values() if isinstance(view, ViewEntry)]
        encoded_manifest = serialize_manifest((table.entry for table in tables), views)
        self.backend.publish_manifest(encoded_manifest)
        self._state = CommittedState(encoded_manifest, relations, all(table.is_complete for table in tables))

    def remove_unreferenced_files(self, uncommitted: Iterable[Relation | None] = ()) -> None:
        """Remove the files of neither the latest commit nor `uncommitted`. The caller holds the write lock."""
        tables = filter_tables([*self.read_state().relations.values(), *uncommitted])
        self.backend.remove_unreferenced_files(set().union(*(table.file_names for table in tables)))

    def verify_files(self) -> list[str]:
        """Verify every stored byte, bypassing caches, and return the error messages."""
        relations = Namespace(self.backend, self._workers).read_state().relations
        errors = [error for table in filter_tables(relations.values()) for error in table.verify_files()]
        if errors:
            self._state = None  # It may cache chunks that were verified before the corruption.
        return errors

    def _open_state(self, encoded_manifest: bytes, previous: Relations) -> CommittedState:
        manifest = parse_manifest(encoded_manifest, self.backend.label)
        previous_tables = {table.entry.identity: table for table in filter_tables(previous.values())}
        tables = [
            table.with_entry(entry)
            if (table := previous_tables.get(entry.identity))
            else OpenTable(entry, self.backend, self._workers)
            for entry in manifest.tables
        ]
        relations: list[Relation] = [*tables, *manifest.views]
        return CommittedState(
            encoded_manifest,
            {fold_identifier(relation.name): relation for relation in relations},
            all(table.is_complete for table in tables),
        )


def filter_tables(relations: Iterable[Relation | None]) -> list[OpenTable]:
    return [relation for relation in relations if isinstance(relation, OpenTable)]
