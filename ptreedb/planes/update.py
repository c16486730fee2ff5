"""Encode a copy of a chunk in which some rows have new values."""

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common import arrow
from ptreedb.planes.chunk import Chunk, Header, serialize_chunk
from ptreedb.planes.composite import encode_chunk
from ptreedb.planes.encoding import TEXT, EncodedValues, Encoding
from ptreedb.ptree import Selection

# Above this, a binary search for each new string takes longer than sorting all the strings again.
MAX_MERGED_STRINGS = 2048


def update_chunk(chunk: Chunk, offsets: np.ndarray, values: pa.Array) -> tuple[Header, pa.Buffer, int]:
    """Return the header and bytes of `chunk` with `values` at `offsets`, and the change in its decoded size.

    offsets: int64[len(values)]. If an offset is repeated, its last value is used.
    """
    row_count = chunk.row_count
    all_rows = Selection.from_ranges(np.array([0]), np.array([row_count]))
    source_indexes = np.arange(row_count, dtype=np.int32)
    source_indexes[offsets] = np.arange(row_count, row_count + len(offsets))

    def assign_values(old: pa.Array, new: pa.Array) -> pa.Array:
        return pa.concat_arrays([old, new]).take(arrow.to_arrow(source_indexes))

    if chunk.encoding.form == TEXT and len(values) <= MAX_MERGED_STRINGS:
        old_codes = chunk.read_indices(all_rows)
        strings, sort_order, new_codes = _merge_dictionary(chunk, values)
        codes = assign_values(old_codes, new_codes)
        if codes.null_count < row_count:
            encoded = _compact_dictionary(strings, sort_order, codes)
            replaced = chunk.dictionary.take(old_codes.take(arrow.to_arrow(offsets)))
            return *serialize_chunk(encoded, codes), values.nbytes - replaced.nbytes
    old_values = chunk.read(all_rows)
    new_values = assign_values(old_values, values)
    return *encode_chunk(new_values), new_values.nbytes - old_values.nbytes


def _merge_dictionary(chunk: Chunk, values: pa.Array) -> tuple[pa.Array, np.ndarray, pa.Array]:
    """Return the chunk's dictionary followed by the distinct `values`, and two arrays of indexes into it.

    The first lists each distinct string once, in sorted order. The second has the index of each of `values`.
    """
    size = chunk.encoding.max_code + 1
    binary = values.view(pa.binary())
    distinct = binary.drop_null().unique().sort()
    indexes, insertion_points = np.arange(size, size + len(distinct)), []
    for index, string in enumerate(distinct.to_pylist()):
        code = chunk.find_first_code(string)
        if code < size and chunk.to_ordinal(code) == string:
            indexes[index] = code
        else:
            insertion_points.append(code)
    strings = pa.concat_arrays([chunk.dictionary.view(pa.binary()), distinct])
    sort_order = np.insert(
        np.arange(size, dtype=np.int32), np.array(insertion_points, np.int64), indexes[indexes >= size]
    )
    return strings, sort_order, arrow.to_arrow(indexes).take(pc.index_in(binary, distinct))


def _compact_dictionary(strings: pa.Array, sort_order: np.ndarray, indexes: pa.Array) -> EncodedValues:
    """Encode `strings.take(indexes)`. Unused strings are removed, because a chunk's bounds come from its dictionary."""
    is_used = np.zeros(len(strings), bool)
    is_used[arrow.to_numpy(indexes.drop_null(), np.int64)] = True
    sort_order = sort_order[is_used[sort_order]]
    ranks, codes = arrow.allocate_array(len(strings)), arrow.allocate_array(len(indexes))
    ranks[sort_order] = np.arange(len(sort_order), dtype=np.int32)
    ranks.take(arrow.to_numpy(indexes, np.int64), mode="clip", out=codes)  # The index of a NULL is arbitrary.
    dictionary = strings.take(arrow.to_arrow(sort_order)).cast(pa.large_binary())
    return EncodedValues(Encoding(TEXT, max_code=len(dictionary) - 1), [codes], dictionary=dictionary)
