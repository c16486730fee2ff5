"""TableWriter: writes the files and builds the manifest entry of a table's next state, without committing."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import AbstractBitMap, BitMap

from ptreedb.common import arrow
from ptreedb.common.identifiers import UNPARSED_SUFFIX, find_unparsed_columns, fold_identifier
from ptreedb.common.messages import format_list
from ptreedb.errors import LoadError, QueryError
from ptreedb.planes import encode_chunk, types, update_chunk, widening
from ptreedb.ptree import PTree, RowidRange, node
from ptreedb.storage import batching, compaction, conversion
from ptreedb.storage.index import IndexBuilder, IndexWriter, OpenIndex, needs_rebuild, write_rowid_file
from ptreedb.storage.load_settings import get_load_settings
from ptreedb.storage.manifest import ColumnEntry, IndexEntry, SegmentEntry, to_json
from ptreedb.storage.open_table import OpenTable
from ptreedb.storage.segment import EncodedColumn, encode_fill_value, select_encoder_pool, write_segment_file
from ptreedb.storage.snapshot import Snapshot

MAX_TABLE_ROWS = 1 << 32
# A larger value is written to every row, because a segment filled with it would exceed the segment size limit.
MAX_FILL_VALUE_BYTES = 128
MAX_SEGMENT_FILES = 16  # Each file is a memory mapping, and Linux allows a process 65,530 of them.
ROWID_FIELD = pa.field("rowid", pa.int64())


class TableWriter:
    def __init__(self, table: OpenTable) -> None:
        self._table, self.entry = table, table.entry
        self._original_columns = {column.id: column for column in table.entry.columns}
        self._max_bytes = batching.get_max_segment_bytes(table.workers)

    def open_table(self) -> OpenTable:
        """Return the state after the writes so far."""
        self._table = self._table.with_entry(self.entry)
        return self._table

    def describe_widened_columns(self) -> list[str]:
        return [
            f"Column {column.name!r} was widened from {original.type_name} to {column.type_name}."
            for column in self.entry.columns
            if (original := self._original_columns.get(column.id, column)).type_name != column.type_name
        ]

    def append_rows(self, batches: pa.RecordBatchReader, has_rowids: bool = False) -> int:
        """Append `batches`, matching columns by name, and return the row count.

        With `has_rowids`, the last column of `batches` holds the rowids, in ascending order.
        """
        schema, first_rowid = batching.get_stored_schema(batches.schema), self.entry.next_rowid
        source_indexes = self._match_columns(schema.names[:-1] if has_rowids else schema.names)
        self._merge_load_settings([batches.schema.field(index) for index in source_indexes])
        for table in batching.split_into_segments(batches, schema, self._max_bytes):
            if has_rowids:
                rowid_range = RowidRange.from_rowids(_get_rowids(table))
            else:
                rowid_range = RowidRange(self.entry.next_rowid, len(table))
            if rowid_range.stop > MAX_TABLE_ROWS:
                raise LoadError(
                    f"Table {self.entry.name!r} would exceed the limit of {MAX_TABLE_ROWS:,} rows. "
                    "Load the rows into a new table."
                )
            segment = self._write_segment(self._convert_types(table.select(source_indexes)), rowid_range)
            self.entry = replace(
                self.entry, segments=(*self.entry.segments, segment), next_rowid=rowid_range.stop
            )
            del table  # Free it before the next segment is read.
        return self.entry.next_rowid - first_rowid

    def update_rows(self, batches: pa.RecordBatchReader) -> int:
        """Assign the columns of `batches`, whose last is the rowid, and return the number of distinct rowids."""
        rowid_index = len(batches.schema) - 1
        schema = batching.get_stored_schema(batches.schema.remove(rowid_index))
        updated_rowids = BitMap()
        for table in batching.split_into_segments(batches, schema.append(ROWID_FIELD), self._max_bytes):
            if table.column(rowid_index).null_count:
                raise QueryError(
                    f"An update of table {self.entry.name!r} has a NULL rowid. Filter out those rows."
                )
            values = self._convert_types(table.remove_column(rowid_index))
            rowids, snapshot = _get_rowids(table), self._open_snapshot()
            snapshot.layout.select_rowids(rowids)  # Raises for a rowid that is not live.
            order = rowids.argsort(kind="stable")
            rowids = rowids[order]
            # In reverse, because an oversized segment is split, which shifts the indexes after it.
            for index, rowid_range in reversed(list(enumerate(snapshot.layout.rowid_ranges))):
                start, stop = rowids.searchsorted([rowid_range.start, rowid_range.stop])
                if start < stop:
                    selected = values.take(arrow.to_arrow(order[start:stop]))
                    self._update_segment(snapshot, index, rowids[start:stop], selected)
            updated_rowids |= node.to_bitmap(rowids)
        self._exclude_from_indexes(updated_rowids, {self.entry.get_column(name).id for name in schema.names})
        return len(updated_rowids)

    def delete_rows(self, rows: PTree) -> int:
        """Delete `rows`, which may be of an earlier snapshot. Return the number of rows deleted."""
        layout = self._open_snapshot().layout
        rows.require_table(layout)
        requested = rows.to_roaring() - layout.deleted
        rows_to_delete = BitMap.union(
            BitMap(), *(requested & rowid_range.to_rowids() for rowid_range in layout.rowid_ranges)
        )
        if rows_to_delete:
            self._write_deleted_rowids(rows_to_delete | layout.deleted)
            self._set_indexes(_add_changed_rows(index, len(rows_to_delete)) for index in self.entry.indexes)
        return len(rows_to_delete)

    def add_column(self, field: pa.Field, value: pa.Array | None = None, **attributes: Any) -> None:
        """Add a column with the `ColumnEntry` fields `attributes`, and `value` or NULL in the existing rows."""
        self._check_column_name(field.name)
        column = self._allocate_column(field)._replace(**attributes)
        if value is None:
            value = pa.nulls(1, types.parse_type(column.type_name))
        value = batching.cast_to_stored_type(
            value, field.with_type(types.get_stored_type(field.name, value.type))
        )
        value = conversion.cast_to_declared_type(
            self.entry.name, column, conversion.normalize_values(column, value)
        )
        is_oversized = not value.null_count and value.nbytes > MAX_FILL_VALUE_BYTES
        segments = self.entry.segments
        if not is_oversized:
            column = column._replace(fill_value=None if value.null_count else encode_fill_value(value))
            segments = tuple(
                _add_decoded_bytes(segment, segment.row_count * value.nbytes) for segment in segments
            )
        self.entry = replace(self.entry, columns=(*self.entry.columns, column), segments=segments)
        if is_oversized:
            self.update_rows(_repeat_value(field.name, value, self._open_snapshot()))

    def drop_column(self, name: str) -> None:
        """Drop column `name` and its unparsed column."""
        dropped = self.entry.get_column(name)
        if unparsed_name := find_unparsed_columns(self.entry.schema).get(dropped.name):
            self.drop_column(unparsed_name)
        if len(self.entry.columns) == 1:
            raise QueryError(
                f"Cannot drop {dropped.name!r}, the only column of table {self.entry.name!r}. Drop the table instead."
            )
        self.entry = replace(
            self.entry, columns=tuple(column for column in self.entry.columns if column != dropped)
        )
        self._set_indexes(index for index in self.entry.indexes if dropped.id not in index.column_ids)

    def rename_column(self, name: str, new_name: str) -> None:
        """Rename column `name` and its unparsed column, which is associated with it by name."""
        index = self.entry.get_column_index(name)
        unparsed_name = find_unparsed_columns(self.entry.schema).get(self.entry.columns[index].name)
        if fold_identifier(name) != fold_identifier(new_name):
            self._check_column_name(new_name)
        self.entry = self.entry.replace_column(index, self.entry.columns[index]._replace(name=new_name))
        if unparsed_name:
            self.rename_column(unparsed_name, new_name + UNPARSED_SUFFIX)

    def set_column_default(self, name: str, default: str | None) -> None:
        index = self.entry.get_column_index(name)
        self.entry = self.entry.replace_column(index, self.entry.columns[index]._replace(default=default))

    def change_column_type(self, batches: pa.RecordBatchReader) -> None:
        """Replace a column by the first field of `batches`. The second holds the rowid of every live row."""
        field, snapshot = batches.schema.field(0), self._open_snapshot()
        index = self.entry.get_column_index(field.name)
        original = self.entry.columns[index]
        column = self._allocate_column(field)._replace(
            name=original.name, is_declared=True, default=original.default
        )
        self.entry = self.entry.replace_column(index, column)
        self._set_indexes(_replace_index_column(each, original.id, column.id) for each in self.entry.indexes)
        if (row_count := self.update_rows(batches)) != snapshot.row_count:
            raise QueryError(
                f"Changing the type of column {column.name!r} requires a value for each of the "
                f"{snapshot.row_count:,} rows, but {row_count:,} were supplied."
            )

    def create_index(self, name: str, columns: Sequence[str], build: IndexBuilder) -> None:
        check_name("index", name)
        ids = [self.entry.get_column(column).id for column in columns]
        if not ids or len(set(ids)) < len(ids):
            raise QueryError(
                f"Index {name!r} has the columns {list(columns)!r}. Name one or more columns, each of them once."
            )
        self._set_indexes([*self.entry.indexes, self._build_index(name, columns, build)])

    def drop_index(self, name: str) -> None:
        key = fold_identifier(name)
        self._set_indexes(index for index in self.entry.indexes if fold_identifier(index.name) != key)

    def rebuild_indexes(self, build: IndexBuilder, is_vacuum: bool) -> None:
        """Rebuild the indexes for which `needs_rebuild` is true."""
        self._set_indexes(
            self._build_index(index.name, [each.name for each in self.entry.get_index_columns(index)], build)
            if needs_rebuild(index, self.entry, is_vacuum)
            else index
            for index in self.entry.indexes
        )

    def compact_segments(self) -> None:
        """Merge the small segments at the end of the table."""
        self._rewrite_segments(compaction.select_merge_runs(self.entry.segments, self._max_bytes))

    def vacuum(self) -> int:
        """Remove deleted rows and obsolete chunks, and merge small segments. Return the number of rows removed."""
        snapshot, column_ids = self._open_snapshot(), {column.id for column in self.entry.columns}
        deleted = snapshot.layout.deleted
        has_garbage = [
            deleted.range_cardinality(segment.rowid_range.start, segment.rowid_range.stop) > 0
            or segment.has_obsolete_chunks(column_ids)
            for segment in snapshot.segments
        ]
        self._rewrite_segments(
            compaction.select_vacuum_runs(self.entry.segments, has_garbage, self._max_bytes)
        )
        return len(deleted)

    def _build_index(self, name: str, columns: Sequence[str], build: IndexBuilder) -> IndexEntry:
        writer = IndexWriter(name, columns, self.entry, self._table.backend, self._table.workers)
        build(self._open_snapshot(), writer)
        return writer.entry

    def _set_indexes(self, indexes: Iterable[IndexEntry]) -> None:
        self.entry = replace(self.entry, indexes=tuple(indexes))

    def _exclude_from_indexes(self, rowids: BitMap, column_ids: set[int]) -> None:
        """Record that the indexes on any of `column_ids` have outdated values for `rowids`."""

        def exclude_rowids(index: OpenIndex) -> IndexEntry:
            if column_ids.isdisjoint(index.entry.column_ids):
                return index.entry
            file = write_rowid_file(self._table.backend, rowids | index.read_excluded_rowids())
            return _add_changed_rows(index.entry, len(rowids))._replace(excluded=file)

        if rowids and self.entry.indexes:
            self._set_indexes(map(exclude_rowids, self.open_table().indexes))

    def _open_snapshot(self) -> Snapshot:
        table = self.open_table()
        table.remap_modified_files()
        return table.get_snapshot()

    def _allocate_column(self, field: pa.Field) -> ColumnEntry:
        column = ColumnEntry(self.entry.next_column_id, field.name, conversion.choose_type_name(field))
        self.entry = replace(self.entry, next_column_id=column.id + 1)
        return column

    def _check_column_name(self, name: str) -> None:
        check_name("column", name)
        if fold_identifier(name) in self.entry.column_indexes:
            raise QueryError(f"Table {self.entry.name!r} already has a column {name!r}. Choose another name.")

    def _match_columns(self, source_names: list[str]) -> list[int]:
        """Return the index in `source_names` of each of the table's columns."""
        source_indexes = {fold_identifier(name): index for index, name in enumerate(source_names)}
        keys, columns = self.entry.column_indexes, self.entry.columns
        missing = format_list(
            repr(columns[index].name) for key, index in keys.items() if key not in source_indexes
        )
        extra = format_list(repr(name) for name in source_names if fold_identifier(name) not in keys)
        if missing or extra:
            problems = [f"they lack {missing}"] if missing else []
            if extra:
                problems.append(f"the table has no {extra}")
            raise LoadError(
                f"The new rows need the columns of table {self.entry.name!r}, but {', and '.join(problems)}. "
                "Rename, add or exclude columns with a query, or replace the table."
            )
        return [source_indexes[key] for key in keys]

    def _merge_load_settings(self, fields: Sequence[pa.Field]) -> None:
        """Add the settings of each column's source field. A setting that the column already has is kept."""
        columns = tuple(
            column._replace(load_settings=to_json(settings | get_load_settings(column.to_field())))
            if (settings := get_load_settings(field))
            else column
            for column, field in zip(self.entry.columns, fields, strict=True)
        )
        self.entry = replace(self.entry, columns=columns)

    def _convert_types(self, table: pa.Table) -> pa.Table:
        """Return `table` in the types of the columns that it names, widening inferred types where necessary."""
        return pa.Table.from_arrays(
            list(map(self._convert_column, table.column_names, table.columns, strict=True)),
            table.column_names,
        )

    def _convert_column(self, name: str, chunked_values: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        index = self.entry.get_column_index(name)
        column = self.entry.columns[index]
        column_type = types.parse_type(column.type_name)
        if chunked_values.type == column_type and not types.get_physical_type(column.type_name):
            return chunked_values
        values = conversion.normalize_values(column, batching.combine_chunks(chunked_values))
        if column.is_declared:
            return conversion.cast_to_declared_type(self.entry.name, column, values)
        if (result := widening.cast_losslessly(values, column_type)) is None:
            result = widening.widen_values(self._open_snapshot().get_column(name), values)
            stays_integer = pa.types.is_integer(column_type) and result.type == types.HUGEINT
            type_name = "hugeint" if stays_integer else types.format_type(result.type)
            self.entry = self.entry.replace_column(index, column._replace(type_name=type_name))
        return result

    def _write_segment(self, table: pa.Table, rowid_range: RowidRange) -> SegmentEntry:
        def encode_column(index: int) -> EncodedColumn:
            values = batching.combine_chunks(table.column(index))
            return EncodedColumn(self.entry.columns[index].id, values.type, *encode_chunk(values))

        columns = select_encoder_pool(len(table), self._table.workers).map(
            encode_column, range(table.num_columns)
        )
        file = write_segment_file(self._table.backend, columns, rowid_range)
        return SegmentEntry((file,), rowid_range.start, rowid_range.row_count, table.nbytes)

    def _write_deleted_rowids(self, rowids: AbstractBitMap) -> None:
        self.entry = replace(self.entry, deleted=write_rowid_file(self._table.backend, rowids))

    def _update_segment(self, snapshot: Snapshot, index: int, rowids: np.ndarray, values: pa.Table) -> None:
        """Write new chunks for the columns of `values` in segment `index`, which contains `rowids`."""
        segment, entry = snapshot.segments[index], self.entry.segments[index]
        offsets = segment.rowid_range.find_offsets(rowids)

        def update_column(name: str) -> tuple[EncodedColumn, int]:
            chunk = snapshot.get_column(name).chunks[index]
            header, data, added_bytes = update_chunk(chunk, offsets, batching.combine_chunks(values[name]))
            return EncodedColumn(self.entry.get_column(name).id, chunk.type, header, data), added_bytes

        workers = select_encoder_pool(entry.row_count, self._table.workers)
        columns, added_bytes = zip(*workers.map(update_column, values.column_names), strict=True)
        other_ids = {column.id for column in self.entry.columns} - {column.id for column in columns}
        file = write_segment_file(self._table.backend, columns, segment.rowid_range)
        segments = list(self.entry.segments)
        segments[index] = _add_decoded_bytes(entry, sum(added_bytes))._replace(
            files=(file, *segment.select_files(other_ids))
        )
        self.entry = replace(self.entry, segments=tuple(segments))
        snapshot.release_pages_if_large(index)
        is_oversized = segments[index].decoded_bytes > max(2 * self._max_bytes, entry.decoded_bytes)
        if is_oversized or len(segments[index].files) > MAX_SEGMENT_FILES:
            self._rewrite_segments([slice(index, index + 1)])

    def _rewrite_segments(self, runs: list[slice]) -> None:
        """Replace each run of segments with the minimum number of segments that hold its live rows."""
        if not runs:
            return
        snapshot, segments = self._open_snapshot(), list(self.entry.segments)
        deleted = BitMap(snapshot.layout.deleted)
        for run in reversed(runs):
            rowid_ranges = snapshot.layout.rowid_ranges[run]
            segments[run] = self._merge_segments(snapshot, range(run.start, run.stop))
            deleted.remove_range(rowid_ranges[0].start, rowid_ranges[-1].stop)
        self.entry = replace(self.entry, segments=tuple(segments))
        if len(deleted) < len(snapshot.layout.deleted):
            self._write_deleted_rowids(deleted)

    def _merge_segments(self, snapshot: Snapshot, run: range) -> Iterator[SegmentEntry]:
        def read_batches() -> Iterator[pa.RecordBatch]:
            for table in snapshot.read_batches(rowid=ROWID_FIELD.name, segments=run):
                yield from table.to_batches()
                snapshot.release_pages()

        for table in batching.split_into_segments(
            read_batches(), snapshot.schema.append(ROWID_FIELD), self._max_bytes
        ):
            rowid_range = RowidRange.from_rowids(_get_rowids(table))
            yield self._write_segment(table.remove_column(len(snapshot.schema)), rowid_range)


def check_name(kind: str, name: str) -> None:
    """Raise QueryError unless `name` is valid for a table, view, index or column."""
    if not isinstance(name, str) or not name:
        raise QueryError(f"Invalid {kind} name {name!r}. Use a non-empty string.")
    if re.search("[\0\ud800-\udfff]", name):
        raise QueryError(f"Invalid {kind} name {name!r}. Remove its NUL and surrogate characters.")


def _get_rowids(table: pa.Table) -> np.ndarray:
    """Return the last column of `table`: int64[row_count]."""
    return arrow.to_numpy(batching.combine_chunks(table.columns[-1]), np.int64)


def _add_decoded_bytes(segment: SegmentEntry, byte_count: int) -> SegmentEntry:
    return segment._replace(decoded_bytes=max(0, segment.decoded_bytes + byte_count))


def _add_changed_rows(index: IndexEntry, row_count: int) -> IndexEntry:
    return index._replace(changed_row_count=index.changed_row_count + row_count)


def _replace_index_column(index: IndexEntry, old_id: int, new_id: int) -> IndexEntry:
    """If `index` has the column `old_id`, return an empty index on `new_id` instead, which needs a rebuild."""
    if old_id not in index.column_ids:
        return index
    return IndexEntry(
        index.name, tuple(new_id if each == old_id else each for each in index.column_ids), (), 0
    )


def _repeat_value(name: str, value: pa.Array, snapshot: Snapshot) -> pa.RecordBatchReader:
    """Return the input of `update_rows` that assigns `value` to column `name` in every row."""
    schema = pa.schema([(name, value.type), ROWID_FIELD])

    def generate_batches() -> Iterator[pa.RecordBatch]:
        for table in snapshot.read_batches([], rowid=ROWID_FIELD.name):
            for batch in table.to_batches(max(1, (16 << 20) // value.nbytes)):
                values = value.take(arrow.to_arrow(np.zeros(len(batch), np.int8)))
                yield pa.RecordBatch.from_arrays([values, batch.column(0)], schema=schema)

    return pa.RecordBatchReader.from_batches(schema, generate_batches())
