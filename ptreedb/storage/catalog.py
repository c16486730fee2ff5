"""Catalog: the tables and views that one statement sees. It never changes.

Tables and views are relations, and share one set of names. A connection has two namespaces of relations: the
stored ones, and its own temporary ones, which shadow stored relations of the same name.
"""

from collections.abc import Mapping, MutableSet
from functools import cached_property

from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import make_unknown_name_error
from ptreedb.errors import QueryError
from ptreedb.storage.manifest import TableEntry, ViewEntry
from ptreedb.storage.open_table import OpenTable
from ptreedb.storage.snapshot import Snapshot

type Relation = OpenTable | ViewEntry
type Relations = Mapping[str, Relation]  # Keyed by folded name.


class Catalog:
    def __init__(self, stored: Relations, temporary: Relations, opened_tables: MutableSet[OpenTable]) -> None:
        """`get_snapshot` adds each table to `opened_tables`, and checks its files only the first time."""
        self._relations = {**stored, **temporary} if temporary else stored
        self._temporary, self._opened_tables = temporary, opened_tables

    @cached_property
    def tables(self) -> dict[str, TableEntry]:
        """The tables, by folded name."""
        return {key: table.entry for key, table in self._relations.items() if isinstance(table, OpenTable)}

    @cached_property
    def views(self) -> dict[str, ViewEntry]:
        """The views, by folded name."""
        return {key: view for key, view in self._relations.items() if isinstance(view, ViewEntry)}

    def __contains__(self, name: str) -> bool:
        return self._find_relation(name) is not None

    def find_view(self, name: str) -> ViewEntry | None:
        return relation if isinstance(relation := self._find_relation(name), ViewEntry) else None

    def list_tables(self) -> list[str]:
        return sorted(table.name for table in self.tables.values())

    def list_views(self) -> list[str]:
        return sorted(view.name for view in self.views.values())

    def is_temporary(self, name: str) -> bool:
        return isinstance(name, str) and fold_identifier(name) in self._temporary

    def get_table(self, name: str) -> OpenTable:
        relation = self._find_relation(name)
        if isinstance(relation, ViewEntry):
            raise QueryError(
                f"{relation.name!r} is a view, but this requires a table. Use the table that it reads, "
                "or remove it with DROP VIEW."
            )
        if relation is None:
            raise make_unknown_name_error("table", name, self.list_tables())
        return relation

    def get_view(self, name: str) -> ViewEntry:
        relation = self._find_relation(name)
        if isinstance(relation, OpenTable):
            raise QueryError(f"{relation.name!r} is a table, not a view. Remove it with DROP TABLE.")
        if relation is None:
            raise make_unknown_name_error("view", name, self.list_views())
        return relation

    def get_table_entry(self, name: str) -> TableEntry:
        return self.get_table(name).entry

    def get_snapshot(self, name: str) -> Snapshot:
        table = self.get_table(name)
        if table not in self._opened_tables:
            table.remap_modified_files()
            self._opened_tables.add(table)
        return table.get_snapshot()

    def find_index_table(self, index_name: str) -> TableEntry | None:
        """Return the table that has an index of that name."""
        key = fold_identifier(index_name)
        tables = (
            table
            for table in self.tables.values()
            for index in table.indexes
            if fold_identifier(index.name) == key
        )
        return next(tables, None)

    def _find_relation(self, name: str) -> Relation | None:
        return self._relations.get(fold_identifier(name)) if isinstance(name, str) else None
