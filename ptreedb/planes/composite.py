"""Chunks whose values have several parts, and the entry points that encode and open a chunk of any type.

A composite chunk starts as a scalar chunk, which holds its NULLs and a key for each row. Child chunks follow:

Type       Key                 Children
struct     0                   One for each field, NULL where the struct is NULL.
list, map  The length          The elements of all rows in order, in pages of PAGE_SIZE.
interval   Total nanoseconds   The months and the days.

The bytes end with a JSON array of each child's header fields and size, and then that array's size as uint32.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from ptreedb.common import arrow
from ptreedb.planes import intervals, nested, types
from ptreedb.planes.chunk import Chunk, Header, encode_scalar_chunk
from ptreedb.planes.encoding import Encoding, build_decimals, widen_encoding
from ptreedb.ptree import Selection
from ptreedb.runtime.simd import CACHE_LINE_BYTES
from ptreedb.runtime.threads import stable_cached_property

PAGE_SIZE = 1 << 20  # Bounds the memory for encoding a list's elements. Part of the storage format.
_SIZE_BYTES = 4


def encode_chunk(values: pa.Array) -> tuple[Header, pa.Buffer]:
    """Return the header and the bytes of the chunk for `values`, which have a stored type."""
    if values.null_count == len(values) or not _get_chunk_class(values.type):
        return encode_scalar_chunk(values)
    keys, children = _split_values(values)
    header, key_data = encode_scalar_chunk(keys)
    encoded = list(map(encode_chunk, children))
    index = json.dumps([[*child, len(data)] for child, data in encoded], separators=(",", ":")).encode()
    index += b" " * (-(len(index) + _SIZE_BYTES) % CACHE_LINE_BYTES)
    parts = [key_data, *(data for _, data in encoded), index, len(index).to_bytes(_SIZE_BYTES, "little")]
    data = pa.allocate_buffer(sum(map(len, parts)))
    np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=np.frombuffer(data, np.uint8))
    return header, data


def open_chunk(
    column_type: pa.DataType, written_type: pa.DataType, header: Header, load_data: Callable[[], pa.Buffer]
) -> Chunk:
    """Open what `encode_chunk` wrote for `written_type` as `column_type`, which may be wider.

    `load_data` is called when the bytes are first needed.
    """
    header = header._replace(
        encoding=widen_encoding(header.encoding, written_type, column_type) or Encoding()
    )
    if chunk_class := _get_chunk_class(column_type):
        return chunk_class(column_type, written_type, header, load_data)
    return Chunk(column_type, header, load_data)


def create_constant_chunk(column_type: pa.DataType, value: pa.Array, row_count: int) -> Chunk:
    """Return a chunk in memory in which every row has the one element of `value`."""
    header, data = encode_chunk(value.take(arrow.to_arrow(np.zeros(row_count, np.int8))))
    return open_chunk(column_type, value.type, header, lambda: data)


def _get_chunk_class(stored_type: pa.DataType) -> type[CompositeChunk] | None:
    if pa.types.is_nested(stored_type):
        return StructChunk if pa.types.is_struct(stored_type) else ListChunk
    return IntervalChunk if pa.types.is_interval(stored_type) else None


def _split_values(values: pa.Array) -> tuple[pa.Array, list[pa.Array]]:
    """Return the keys and the children of `values`."""
    valid = arrow.get_validity(values)
    if pa.types.is_interval(values.type):
        parts = intervals.split_intervals(values)
        keys = build_decimals(intervals.to_nanoseconds(parts), valid, types.HUGEINT)
        return keys, [arrow.to_arrow(parts["months"]), arrow.to_arrow(parts["days"])]
    lengths, children = nested.split_array(values)
    if not pa.types.is_struct(values.type):
        children = [children[0].slice(start, PAGE_SIZE) for start in range(0, len(children[0]), PAGE_SIZE)]
    return arrow.to_arrow(lengths, valid), children


class CompositeChunk(Chunk):
    def __init__(
        self,
        column_type: pa.DataType,
        written_type: pa.DataType,
        header: Header,
        load_data: Callable[[], pa.Buffer],
    ) -> None:
        super().__init__(column_type, header, load_data)
        self._written_type = written_type

    @stable_cached_property
    def _child_entries(self) -> list[tuple[Header, Callable[[], pa.Buffer]]]:
        data = self._data
        index_size = int.from_bytes(data[-_SIZE_BYTES:].to_pybytes(), "little")
        index = json.loads(data[-_SIZE_BYTES - index_size : -_SIZE_BYTES].to_pybytes())
        first = self.header.plane_bytes + -self.header.plane_bytes % CACHE_LINE_BYTES
        starts = accumulate((size for *_, size in index), initial=first)
        return [
            (Header(row_count, null_count, Encoding(*fields), plane_bytes), partial(data.slice, start, size))
            for (row_count, null_count, fields, plane_bytes, size), start in zip(index, starts, strict=False)
        ]


class StructChunk(CompositeChunk):
    @stable_cached_property
    def fields(self) -> list[Chunk]:
        written = (
            zip(self.type, self._written_type, self._child_entries, strict=False) if self.has_values else ()
        )
        fields = [
            open_chunk(field.type, written_field.type, *entry) for field, written_field, entry in written
        ]
        # An all-NULL chunk stores no children, and an older chunk lacks the fields that were added since.
        missing_types = nested.list_child_types(self.type)[len(fields) :]
        return fields + [create_constant_chunk(type_, pa.nulls(1), self.row_count) for type_ in missing_types]

    def _read_values(self, rows: Selection) -> pa.Array:
        children = [field.read(rows) for field in self.fields]
        return nested.build_array(self.type, self.read_validity(rows), np.zeros(rows.row_count), children)


class ListChunk(CompositeChunk):
    @stable_cached_property
    def lengths(self) -> Chunk:
        """The lengths as an integer chunk, which shares this chunk's planes."""
        return Chunk(pa.int64(), self.header, self._load_data)

    def get_element_ranges(self, rows: Selection) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop index of the elements of each of `rows`."""
        offsets = rows.to_offsets()
        if not self.null_count and not self.encoding.max_code:
            return offsets * self.encoding.base, (offsets + 1) * self.encoding.base
        return self._element_offsets[offsets], self._element_offsets[offsets + 1]

    def select_elements(self, starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[Chunk, Selection]]:
        """Yield each page that has elements in the sorted ranges, with the selection of those elements."""
        elements, page_words = Selection.from_ranges(starts, stops), PAGE_SIZE // 64
        if not elements.row_count:
            return
        bounds = elements.word_indices.searchsorted(np.arange(len(self.pages) + 1) * page_words).tolist()
        for page, (start, stop) in enumerate(pairwise(bounds)):
            if start < stop:
                selection = elements.slice_words(start, stop)
                word_indices = selection.word_indices - page * page_words
                yield self.pages[page], selection._replace(word_indices=word_indices)

    def _read_values(self, rows: Selection) -> pa.Array:
        starts, stops = self.get_element_ranges(rows)
        arrays = [page.read(selection) for page, selection in self.select_elements(starts, stops)]
        elements = pa.concat_arrays(arrays or [pa.nulls(0, self.type.field(0).type)])
        return nested.build_array(self.type, self.read_validity(rows), stops - starts, [elements])

    @stable_cached_property
    def pages(self) -> list[Chunk]:
        return [
            open_chunk(self.type.field(0).type, self._written_type.field(0).type, *entry)
            for entry in self._child_entries
        ]

    @stable_cached_property
    def _element_offsets(self) -> np.ndarray:
        rows = Selection.from_ranges(np.array([0]), np.array([self.row_count]))
        lengths = self._read_wrapped_keys(rows, 0)
        if (valid := self.read_validity(rows)) is not None:
            lengths[~valid] = 0
        return np.cumulative_sum(lengths, dtype=np.int32, include_initial=True)


class IntervalChunk(CompositeChunk):
    def _read_values(self, rows: Selection) -> pa.Array:
        parts = np.empty(rows.row_count, intervals.PARTS)
        for name, entry in zip(("months", "days"), self._child_entries, strict=True):
            parts[name] = arrow.to_numpy(Chunk(pa.int32(), *entry).read(rows), np.int32)
        # The difference fits int64, so arithmetic modulo 2^64 is exact.
        day_nanoseconds = intervals.count_days(parts) * intervals.NANOSECONDS_PER_DAY
        parts["nanoseconds"] = self._read_wrapped_keys(rows, 0) - day_nanoseconds
        return arrow.to_arrow(parts, self.read_validity(rows), self.type)
