"""Snapshot: one immutable state of a table, which stays readable after later commits."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import AbstractBitMap

from ptreedb.common import arrow
from ptreedb.common.identifiers import fold_identifier
from ptreedb.planes import PlaneColumn, batch
from ptreedb.ptree import PTree, RowLayout, Selection
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.index import OpenIndex
from ptreedb.storage.manifest import TableEntry
from ptreedb.storage.segment import Segment, select_thread_pool

MAX_BATCHED_TAKE_ROWS = 4096


class SnapshotDescriptor(NamedTuple):
    """A small, picklable value from which `reopen_snapshot` opens the snapshot in another process."""

    directory: Path | None
    entry: TableEntry


class Snapshot:
    """In every method, `names=None` selects all columns and `rows=None` selects all live rows."""

    def __init__(
        self,
        descriptor: SnapshotDescriptor,
        segments: Sequence[Segment],
        deleted: AbstractBitMap,
        workers: ThreadPool,
        indexes: Sequence[OpenIndex] = (),
    ) -> None:
        entry, self.indexes = descriptor.entry, indexes
        self.name, self.descriptor, self.segments = entry.name, descriptor, segments
        self.schema = entry.schema
        rowid_ranges = [segment.rowid_range for segment in segments]
        # A copied database can diverge, but all paths of one directory are equivalent.
        identity = descriptor.directory and descriptor.directory.resolve(), entry.identity
        self.layout = RowLayout(self.name, rowid_ranges, workers, deleted, identity, state=entry)
        self.rows = PTree(self.layout)
        self.row_count = self.layout.row_count
        self.stored_bytes = sum(file.size for segment in entry.segments for file in segment.files)
        self.cache: dict[Any, Any] = {}
        """Values that higher layers derive from this snapshot, kept for its lifetime. Its views share them."""
        self.column_mapping: tuple[tuple[tuple[str, str], ...], ...] = ()
        """The arguments of the `select_columns` calls that created this view, which identify it in a cache key."""
        self.is_filtered = False
        """Whether `select_rows` created this view."""
        self._columns: dict[int, PlaneColumn] = {}
        self._columns_by_name: dict[str, PlaneColumn] = {}

    @property
    def columns(self) -> list[PlaneColumn]:
        return [self._open_column(index) for index in range(len(self.schema))]

    def get_column(self, name: str) -> PlaneColumn:
        """Return the column `name` or, if there is none, the struct field with that dotted name."""
        if isinstance(name, str) and name in self._columns_by_name:
            return self._columns_by_name[name]
        entry = self.descriptor.entry
        is_path = isinstance(name, str) and "." in name and fold_identifier(name) not in entry.column_indexes
        if is_path and (field := next(filter(None, (each.find_field(name) for each in self.columns)), None)):
            return field
        return self._columns_by_name.setdefault(name, self._open_column(entry.get_column_index(name)))

    def select_columns(self, columns: Sequence[tuple[str, str]]) -> Snapshot:
        """Return a view with a column for each (name, stored name). It shares planes and row P-trees."""
        if list(columns) == [(name, name) for name in self.schema.names]:
            return self
        view, entry = copy.copy(self), self.descriptor.entry
        entry = replace(
            entry, columns=tuple(entry.get_column(stored)._replace(name=name) for name, stored in columns)
        )
        view.descriptor = SnapshotDescriptor(None, entry)  # Another process cannot reopen a view.
        view.schema, view.column_mapping = entry.schema, (*self.column_mapping, tuple(columns))
        view._columns, view._columns_by_name = {}, {}
        return view

    def get_stored_names(self) -> dict[str, str]:
        """Return the folded name that each column has in the stored table, by its folded name here."""
        names = {name: name for name in self.schema.names}
        for mapping in map(dict, reversed(self.column_mapping)):
            names = {name: mapping[source] for name, source in names.items()}
        return {fold_identifier(name): fold_identifier(stored) for name, stored in names.items()}

    def select_rows(self, rows: PTree) -> Snapshot:
        """Return a view in which only `rows` are live. It shares planes and rowids, but has no stored index."""
        view = copy.copy(self)
        view.layout = self.layout.restrict_rows(self.rows.resolve_row_filter(rows).materialize().words)
        view.rows, view.row_count, view.is_filtered = PTree(view.layout), view.layout.row_count, True
        view.descriptor = SnapshotDescriptor(None, self.descriptor.entry)
        view.indexes, view.cache, view._columns, view._columns_by_name = (), {}, {}, {}
        return view

    def read(
        self, names: Sequence[str] | None = None, rows: PTree | None = None, workers: ThreadPool | None = None
    ) -> pa.Table:
        """Decode the columns `names` of `rows`, in rowid order."""
        columns = self._get_columns(names)
        selections = self.rows.resolve_row_filter(rows).selections
        return self._decode_table(columns, selections, workers or self.layout.workers)

    def read_batches(
        self,
        names: Sequence[str] | None = None,
        rows: PTree | None = None,
        workers: ThreadPool | None = None,
        rowid: str | None = None,
        segments: range | None = None,
    ) -> Iterator[pa.Table]:
        """Yield the result of `read` one segment at a time.

        `rowid` names an extra last column with the rowids. `segments` restricts the scan to those segment indexes.
        """
        columns = self._get_columns(names)
        words = self.rows.resolve_row_filter(rows).materialize().words
        for selection in self.layout.select_words(words, segments):
            table = self._decode_table(columns, [selection], workers or self.layout.workers)
            if rowid is not None:
                rowids = pa.chunked_array([arrow.to_arrow(self.layout.get_rowids(selection))])
                table = pa.Table.from_arrays([*table.columns, rowids], [*table.column_names, rowid])
            yield table

    def take(self, rowids: np.ndarray, names: Sequence[str] | None = None) -> pa.Table:
        """Decode the columns `names` of `rowids`, in that order."""
        selections, indexes = self.layout.select_rowids(rowids)
        columns = self._get_columns(names)
        if len(indexes) > MAX_BATCHED_TAKE_ROWS:
            return self._decode_table(columns, selections, self.layout.workers).take(arrow.to_arrow(indexes))
        arrays = batch.take_rows(columns, selections, indexes, self.release_pages_if_large)
        return pa.Table.from_arrays(arrays, [column.name for column in columns])

    def release_pages(self, segment: int | None = None) -> None:
        """Remove the mapped pages of `segment`, or of all segments, from the resident set."""
        for selected in self.segments if segment is None else [self.segments[segment]]:
            selected.release_pages()

    def release_pages_if_large(self, segment: int | None = None) -> None:
        """Call `release_pages` if the table's files exceed a quarter of the memory limit."""
        if self.stored_bytes > self.layout.workers.memory_limit // 4:
            self.release_pages(segment)

    def _decode_table(
        self, columns: Sequence[PlaneColumn], selections: Sequence[Selection], workers: ThreadPool
    ) -> pa.Table:
        def decode(task: tuple[PlaneColumn, Selection]) -> pa.Array:
            values = task[0].read_selection(task[1])
            self.release_pages_if_large(task[1].segment)
            return values

        tasks = [(column, selection) for column in columns for selection in selections]
        workers = select_thread_pool(
            max((64 * len(selection.words) for selection in selections), default=0), workers
        )
        decoded = iter(workers.map(decode, tasks))
        values = [pa.chunked_array([next(decoded) for _ in selections], column.type) for column in columns]
        return pa.Table.from_arrays(values, [column.name for column in columns])

    def _get_columns(self, names: Sequence[str] | None) -> list[PlaneColumn]:
        return self.columns if names is None else [self.get_column(name) for name in names]

    def _open_column(self, index: int) -> PlaneColumn:
        if index not in self._columns:
            field, column = self.schema.field(index), self.descriptor.entry.columns[index]
            label = describe_column(self.name, field.name)
            chunks = [segment.open_chunk(column, field.type, label) for segment in self.segments]
            self._columns.setdefault(index, PlaneColumn(field.name, field.type, chunks, self.rows))
        return self._columns[index]


def describe_column(table_name: str, column_name: str) -> str:
    return f"Column {column_name!r} of table {table_name!r}"
