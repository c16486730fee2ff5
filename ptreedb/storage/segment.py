"""A segment: a range of a table's rows, in one or more immutable files.

A segment file has chunks for some columns, then a Roaring bitmap of the rowids if they have gaps, then a JSON footer
with each chunk's column id, type, header, extent and checksum. The manifest has the footer's checksum.

An append writes one file with every column. An UPDATE adds a file with only the assigned columns, whose chunks
supersede those of older files. A column that was added later has no chunk, and reads as its fill value.
"""

import base64
import json
from collections.abc import Sequence, Set
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
from pyroaring import FrozenBitMap

from ptreedb.planes import chunk, create_constant_chunk, open_chunk, types
from ptreedb.planes.encoding import Encoding
from ptreedb.ptree import RowidRange
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.backends import StorageBackend, generate_file_name
from ptreedb.storage.manifest import ColumnEntry, File, SegmentEntry, compute_checksum, to_json
from ptreedb.storage.mapped_file import Extent, MappedFile

# Below this row count, time is dominated by Python code, which holds the GIL.
MIN_PARALLEL_ROWS = 1 << 13
MAX_ENCODER_THREADS = 8  # Each may need 60 MB to sort a column of text.


def select_thread_pool(row_count: int, workers: ThreadPool) -> ThreadPool:
    """Return the thread pool for encoding or decoding columns of `row_count` rows."""
    return workers if row_count >= MIN_PARALLEL_ROWS else ThreadPool(1)


def select_encoder_pool(row_count: int, workers: ThreadPool) -> ThreadPool:
    return select_thread_pool(row_count, ThreadPool(min(workers.threads, MAX_ENCODER_THREADS)))


class EncodedColumn(NamedTuple):
    id: int
    type: pa.DataType
    header: chunk.Header
    data: pa.Buffer


def write_segment_file(
    backend: StorageBackend, columns: Sequence[EncodedColumn], rowid_range: RowidRange
) -> File:
    parts: list[Any] = []
    size = 0

    def add_extent(data: Any) -> Extent:
        nonlocal size
        parts.append(data)
        size += len(data)
        return size - len(data), len(data), compute_checksum(data)

    chunks = [
        [
            types.format_type(column_type),
            header.null_count,
            header.encoding,
            header.plane_bytes,
            add_extent(data),
        ]
        for _, column_type, header, data in columns
    ]
    fields: dict[str, Any] = {
        "chunks": chunks,
        "kept": rowid_range.retained and add_extent(rowid_range.retained.serialize()),
    }
    if (column_ids := [column.id for column in columns]) != list(range(len(chunks))):
        fields["column_ids"] = column_ids
    footer, name = to_json(fields).encode(), generate_file_name("segment")
    backend.write_file(name, [*parts, footer])
    return File(name, size + len(footer), size, compute_checksum(footer))


class Footer(NamedTuple):
    chunks: dict[int, list[Any]]
    """The footer record of each chunk, by column id. Its last item is the chunk's extent."""
    rowid_range: RowidRange


class SegmentFile(MappedFile):
    """A segment file with its parsed footer and verified chunks, shared by every snapshot that contains it."""

    def __init__(self, backend: StorageBackend, file: File, segment: SegmentEntry) -> None:
        super().__init__(backend, file)
        self._first_rowid, self._row_count = segment.first_rowid, segment.row_count
        self._footer: Footer | None = None
        self._chunks: dict[tuple[int, pa.DataType, str], chunk.Chunk] = {}

    def parse_footer(self, label: str) -> Footer:
        if self._footer is None:
            fields = json.loads(self.read_footer(label))
            column_ids = fields.get("column_ids", range(len(fields["chunks"])))
            extent = fields["kept"]
            rowids = extent and FrozenBitMap.deserialize(self.read_extent(extent, label).to_pybytes())
            self._footer = Footer(
                dict(zip(column_ids, fields["chunks"], strict=True)),
                RowidRange(self._first_rowid, self._row_count, rowids),
            )
        return self._footer

    def open_chunk(self, column_id: int, column_type: pa.DataType, label: str) -> chunk.Chunk:
        """Return the chunk of `column_id` as `column_type`, which may be wider than its stored type."""
        key = column_id, column_type, label
        if key not in self._chunks:
            type_name, null_count, fields, plane_bytes, extent = self.parse_footer(label).chunks[column_id]
            header = chunk.Header(self._row_count, null_count, Encoding(*fields), plane_bytes)
            fetch = partial(self.read_extent, extent, label)
            self._chunks.setdefault(key, open_chunk(column_type, types.parse_type(type_name), header, fetch))
        return self._chunks[key]


class Segment:
    """The files of one segment, newest first."""

    def __init__(self, files: Sequence[SegmentFile], label: str) -> None:
        self._footers = {file: file.parse_footer(label) for file in files}
        self.rowid_range = self._footers[files[0]].rowid_range

    def open_chunk(self, column: ColumnEntry, column_type: pa.DataType, label: str) -> chunk.Chunk:
        if file := self._find_file(column.id):
            return file.open_chunk(column.id, column_type, label)
        return _create_fill_chunk(column.fill_value, column_type, self.rowid_range.row_count)

    def select_files(self, column_ids: Set[int]) -> list[File]:
        """Return the files that have the current chunk of any of `column_ids`."""
        selected = set(map(self._find_file, column_ids))
        return [file.file for file in self._footers if file in selected]

    def has_obsolete_chunks(self, column_ids: Set[int]) -> bool:
        """Return whether any chunk is superseded or belongs to none of `column_ids`."""
        stored_ids = [column_id for footer in self._footers.values() for column_id in footer.chunks]
        return len(stored_ids) > len(column_ids & set(stored_ids))

    def release_pages(self) -> None:
        for file in self._footers:
            file.release_pages()

    def _find_file(self, column_id: int) -> SegmentFile | None:
        for file, footer in self._footers.items():
            if column_id in footer.chunks:
                return file
        return None


def encode_fill_value(value: pa.Array) -> str:
    """Return a one-element array as an Arrow IPC stream in Base64."""
    batch, sink = pa.RecordBatch.from_arrays([value], ["value"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return base64.b64encode(sink.getvalue()).decode()


@lru_cache(maxsize=32)  # All full segments have the same row count, so they share one chunk.
def _create_fill_chunk(fill_value: str | None, column_type: pa.DataType, row_count: int) -> chunk.Chunk:
    if fill_value is None:
        return create_constant_chunk(column_type, pa.nulls(1), row_count)
    value = pa.ipc.open_stream(base64.b64decode(fill_value)).read_next_batch().column(0)
    return create_constant_chunk(column_type, value, row_count)
