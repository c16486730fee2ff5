"""The files of a stored index: matrices of float64, each stored as segments in the table's own format.

Storage keeps the matrices and tracks the rows that they no longer describe. Their meaning is defined by the
`IndexBuilder`, in `operators.outliers.indexed`. A query that does not use an index never reads its files.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyroaring import AbstractBitMap, FrozenBitMap

from ptreedb.common.arrow import allocate_array, to_arrow
from ptreedb.common.identifiers import quote_identifier
from ptreedb.planes import decoder, encode_chunk
from ptreedb.planes.chunk import Chunk, Header
from ptreedb.planes.decoder import DecodeTask
from ptreedb.planes.encoding import Encoding
from ptreedb.ptree import RowidRange, Selection
from ptreedb.ptree.row_layout import NO_ROWS
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.backends import StorageBackend, generate_file_name
from ptreedb.storage.manifest import File, IndexEntry, SegmentEntry, TableEntry, compute_checksum
from ptreedb.storage.mapped_file import MappedFile
from ptreedb.storage.segment import EncodedColumn, SegmentFile, select_encoder_pool, write_segment_file

if TYPE_CHECKING:
    from ptreedb.storage.snapshot import Snapshot

FLOAT64 = pa.float64()
MAX_SEGMENT_ROWS = 1 << 18
MAX_SEGMENT_VALUES = 1 << 22  # 32 MB decoded
# A write rebuilds an index once the changed rows exceed both of these.
MAX_CHANGED_FRACTION, MAX_CHANGED_ROWS = 0.1, 4096

type IndexBuilder = Callable[[Snapshot, IndexWriter], None]


class IndexWriter:
    """Writes the files of a new index over every row of `table`, and builds its manifest entry."""

    def __init__(
        self,
        name: str,
        columns: Sequence[str],
        table: TableEntry,
        backend: StorageBackend,
        workers: ThreadPool,
    ) -> None:
        self.name, self.columns, self._backend, self._workers = name, columns, backend, workers
        entries = list(map(table.get_column, columns))
        self.entry = IndexEntry(
            name,
            tuple(column.id for column in entries),
            tuple(column.type_name for column in entries),
            table.next_rowid,
        )

    def append_matrix(self, key: str, matrix: Sequence[np.ndarray]) -> None:
        """Append `matrix`, a sequence of columns of equal length, to the one of INDEX_MATRICES named `key`."""
        segments = getattr(self.entry, key)
        size = min(MAX_SEGMENT_ROWS, MAX_SEGMENT_VALUES // len(matrix))
        for start in range(0, len(matrix[0]), size):
            columns = [column[start : start + size] for column in matrix]
            rowid_range = RowidRange(count_segment_rows(segments), len(columns[0]))
            pool = select_encoder_pool(rowid_range.row_count, self._workers)
            file = write_segment_file(
                self._backend, pool.map(_encode_column, list(enumerate(columns))), rowid_range
            )
            decoded_bytes = 8 * len(columns) * rowid_range.row_count
            segments += (SegmentEntry((file,), rowid_range.start, rowid_range.row_count, decoded_bytes),)
        self.entry = self.entry._replace(**{key: segments})

    def write_metadata(self, metadata: str) -> None:
        self.entry = self.entry._replace(metadata=metadata)

    def write_excluded_rowids(self, rowids: AbstractBitMap) -> None:
        self.entry = self.entry._replace(excluded=write_rowid_file(self._backend, rowids))


class _MatrixFile(SegmentFile):
    """One segment of a matrix. A wide index has thousands of chunks, so it keeps only their decode tasks."""

    def __init__(self, backend: StorageBackend, segment: SegmentEntry) -> None:
        super().__init__(backend, segment.files[0], segment)
        self._tasks: dict[int, DecodeTask] = {}  # They point into the mapped file.

    def decode_rows(self, columns: Sequence[int], rows: Selection, out: np.ndarray, label: str) -> None:
        if unopened := [column for column in columns if column not in self._tasks]:
            data, records = self.read_unverified(label), self.parse_footer(label).chunks
            for column in unopened:
                _, null_count, fields, plane_bytes, extent = records[column]
                header = Header(self._row_count, null_count, Encoding(*fields), plane_bytes)
                load_data = partial(self.verify_extent, data, extent, label)
                self._tasks[column] = Chunk(FLOAT64, header, load_data).value_task
        decoder.run_tasks(
            {i: self._tasks[column] for i, column in enumerate(columns)}, rows, out.view(np.int64)
        )


class OpenIndex:
    """An index with its files memory-mapped. A read of a corrupt file raises an error that names the index."""

    def __init__(
        self, entry: IndexEntry, table_name: str, backend: StorageBackend, reusable: dict[File, MappedFile]
    ) -> None:
        self.entry, self.name = entry, entry.name
        self.label = f"Index {entry.name!r} of table {table_name!r}"
        self._segment_files = {
            segment: cached
            if isinstance(cached := reusable.get(segment.files[0]), _MatrixFile)
            else _MatrixFile(backend, segment)
            for segment in entry.segments
        }
        self.files: list[MappedFile] = list(self._segment_files.values())
        self._excluded_file = None
        if entry.excluded:
            self._excluded_file = reusable.get(entry.excluded) or MappedFile(backend, entry.excluded)
            self.files.append(self._excluded_file)
        for file in self.files:
            file.remedy = (
                f"The table is intact. Remove the index with DROP INDEX {quote_identifier(entry.name)}."
            )

    def read_excluded_rowids(self) -> FrozenBitMap:
        file = self._excluded_file
        return FrozenBitMap.deserialize(file.read_footer(self.label)) if file else NO_ROWS

    def read_selection(self, segment: SegmentEntry, columns: Sequence[int], rows: Selection) -> np.ndarray:
        """Decode `rows` of one segment: float64[len(columns), rows.row_count]."""
        values = _allocate_matrix(len(columns), rows.row_count)
        self._segment_files[segment].decode_rows(columns, rows, values, self.label)
        return values

    def read_matrix(self, segments: Sequence[SegmentEntry], columns: Sequence[int]) -> np.ndarray:
        """Decode all rows of the consecutive `segments`, as `read_selection` does."""
        start = segments[0].first_rowid
        values = _allocate_matrix(len(columns), count_segment_rows(segments) - start)
        for segment in segments:
            rows = Selection.from_ranges(np.array([0]), np.array([segment.row_count]))
            out = values[:, segment.first_rowid - start :]
            self._segment_files[segment].decode_rows(columns, rows, out, self.label)
        return values

    def release_pages(self, segment: SegmentEntry) -> None:
        self._segment_files[segment].release_pages()

    def verify_files(self) -> None:
        """Raise StorageError at the first wrong checksum."""
        self.read_excluded_rowids()
        for file in self._segment_files.values():
            for *_, extent in file.parse_footer(self.label).chunks.values():
                file.read_extent(extent, self.label)
            file.release_pages()


def count_segment_rows(segments: Sequence[SegmentEntry]) -> int:
    return segments[-1].first_rowid + segments[-1].row_count if segments else 0


def needs_rebuild(index: IndexEntry, table: TableEntry, is_vacuum: bool) -> bool:
    """Return whether a column's type has changed, or enough rows have. For a vacuum, one row is enough."""
    changed_count = index.changed_row_count + table.next_rowid - index.next_rowid
    max_count = (
        0 if is_vacuum else max(MAX_CHANGED_FRACTION * count_segment_rows(index.rows), MAX_CHANGED_ROWS)
    )
    type_names = tuple(column.type_name for column in table.get_index_columns(index))
    return changed_count > max_count or type_names != index.type_names


def write_rowid_file(backend: StorageBackend, rowids: AbstractBitMap) -> File | None:
    """Write `rowids` as a portable Roaring bitmap. An empty set needs no file."""
    if not rowids:
        return None
    data, name = rowids.serialize(), generate_file_name("deleted")
    backend.write_file(name, [data])
    return File(name, len(data), 0, compute_checksum(data))


def _allocate_matrix(column_count: int, row_count: int) -> np.ndarray:
    return allocate_array(column_count * row_count, np.float64).reshape(column_count, row_count)


def _encode_column(item: tuple[int, np.ndarray]) -> EncodedColumn:
    column_id, values = item
    return EncodedColumn(
        column_id, FLOAT64, *encode_chunk(to_arrow(np.ascontiguousarray(values, np.float64)))
    )
