"""Zero-copy conversion between numpy and Arrow, and memory-mapped Arrow tables.

`pyarrow.array`, `pyarrow.scalar` and `Array.to_numpy` import pandas if it is installed, which takes longer than
most commands. These functions use the buffers directly.
"""

import mmap
import weakref
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

_MAPPINGS: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()  # By address.


def to_arrow(values: np.ndarray, valid: np.ndarray | None = None, arrow_type: pa.DataType = None) -> pa.Array:
    """Wrap fixed-width values or booleans. Rows where `valid` (booleans) is false are NULL."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    validity = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    arrow_type = arrow_type or pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(arrow_type, len(values), [validity, pa.py_buffer(data)])


def text_to_arrow(texts: Sequence[str]) -> pa.Array:
    """Build a string array from a short list of Python strings."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def to_numpy(array: pa.Array, dtype: DTypeLike) -> np.ndarray:
    """View the values of a fixed-width array, or unpack booleans. A NULL's value is arbitrary."""
    if pa.types.is_boolean(array.type):
        return _unpack_bits(array, array.buffers()[1])
    return np.frombuffer(
        array.buffers()[1] or b"", dtype, len(array), array.offset * np.dtype(dtype).itemsize
    )


def get_validity(array: pa.Array) -> np.ndarray | None:
    """Return a boolean mask that is false for each NULL, or None if there are no NULLs."""
    return _unpack_bits(array, array.buffers()[0]) if array.null_count else None


def map_table(file: IO[bytes]) -> pa.Table:
    """Memory-map an Arrow IPC file as a table. The table stays valid after `file` is closed."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = pa.py_buffer(mapping)
    _MAPPINGS[data.address] = mapping
    reader, batches = pa.ipc.open_file(data), []
    for position in range(reader.num_record_batches):
        batches.append(reader.get_batch(position))
        _release_pages(mapping)
    return pa.Table.from_batches(batches, reader.schema)


def is_mapped(table: pa.Table) -> bool:
    """Whether any column of `table` is backed by a mapping from `map_table`."""
    return bool(_find_mappings(table))


def stream_batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """Yield the batches of `table`, releasing mapped pages after each so that resident memory stays bounded."""
    mappings = _find_mappings(table)
    for batch in table.to_batches():
        yield batch
        for mapping in mappings:
            _release_pages(mapping)


def _release_pages(mapping: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):  # Windows has no madvise.
        mapping.madvise(mmap.MADV_DONTNEED)


def _find_mappings(table: pa.Table) -> list[mmap.mmap]:
    chunks = (column.chunk(0) for column in table.columns if column.num_chunks) if _MAPPINGS else ()
    addresses = [buffer.address for chunk in chunks for buffer in chunk.buffers() if buffer]
    return [
        mapping
        for start, mapping in list(_MAPPINGS.items())
        if any(start <= address < start + len(mapping) for address in addresses)
    ]


def _unpack_bits(array: pa.Array, buffer: pa.Buffer | None) -> np.ndarray:
    packed = np.frombuffer(buffer or b"", np.uint8)[array.offset // 8 :]
    bit_offset = array.offset % 8
    return np.unpackbits(packed, count=bit_offset + len(array), bitorder="little")[bit_offset:].view(bool)


def allocate_array(count: int, dtype: DTypeLike = np.int64) -> np.ndarray:
    """Like `numpy.empty`, but from Arrow's memory pool, which reuses pages and aligns to a cache line.

    numpy maps new pages for each large array, and their page faults cost more than encoding or decoding them.
    """
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)
