"""Sorted dictionary encoding of strings and binary data.

An MSD radix sort finds the order and the duplicates together, in time linear in the text size. Its sort keys
hold 7 bytes of a string followed by the remaining length, so it rarely rereads the text.
"""

import numpy as np
import pyarrow as pa

from ptreedb.common import arrow
from ptreedb.common.arrow import allocate_array
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import (
    copy_bytes,
    find_highest_bit,
    get_address,
    load_big_endian,
    to_byte_pointer,
    to_word_pointer,
)

KEY_BYTES = 7
TRUNCATED = KEY_BYTES + 1  # The length byte of a key whose string continues past it.
MAX_INSERTION_SORT_SIZE = 24


def encode_dictionary(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return each string's code as int64 (0 for NULL), and the sorted dictionary as large strings."""
    _, offset_buffer, data = texts.buffers()
    offset_dtype = np.int64 if texts.type in (pa.large_string(), pa.large_binary()) else np.int32
    offsets = allocate_array(len(texts) + 1)
    offsets[:] = np.frombuffer(offset_buffer, offset_dtype)[texts.offset :][: len(offsets)]
    valid = arrow.get_validity(texts)
    rows = np.arange(len(texts)) if valid is None else np.flatnonzero(valid)
    codes, out_offsets = allocate_array(len(texts)), allocate_array(len(rows) + 1)
    out_text = allocate_array(offsets[-1] - offsets[0], np.uint8)
    codes.fill(0)
    scratch = allocate_array(5 * len(rows) + 2 + 256)
    size = _sort_strings(data.address if data else 0, offsets, rows, scratch, codes, out_offsets, out_text)
    return codes, pa.LargeStringArray.from_buffers(size, pa.py_buffer(out_offsets), pa.py_buffer(out_text))


@kernel
def _sort_strings(
    text: int,
    offsets: np.ndarray,
    rows: np.ndarray,
    scratch: np.ndarray,
    codes: np.ndarray,
    out_offsets: np.ndarray,
    out_text: np.ndarray,
) -> int:
    """Sort the nonempty `rows` by their text, fill the last three arrays, and return the dictionary size.

    `stack` holds pairs of (start, depth): ranges of `rows` whose strings share their first `depth` bytes. Each
    range ends where the one below it starts, so ranges are completed in sorted order.
    """
    count, address = len(rows), get_address(scratch)
    keys, buffer = to_word_pointer(address), address + 8 * count
    stack, buckets = to_word_pointer(address + 24 * count), to_word_pointer(address + 40 * count + 16)
    stack[0], stack[1], stack[2], stack[3] = count, 0, 0, -KEY_BYTES
    top, size, out_offsets[0] = 2, 0, 0
    while top:
        start, depth, stop = stack[top], stack[top + 1], stack[top - 2]
        top -= 2
        differing_bits = _find_differing_bits(keys, start, stop) if depth >= 0 else 0
        while not differing_bits and (depth < 0 or (stop - start > 1 and keys[start] & 255 == TRUNCATED)):
            depth += KEY_BYTES
            for i in range(start, stop):
                row = rows[i]
                keys[i] = _load_key(text, offsets[row] + depth, offsets[row + 1], offsets[len(offsets) - 1])
            differing_bits = _find_differing_bits(keys, start, stop)
        if not differing_bits:
            for i in range(start, stop):
                codes[rows[i]] = size
            offset = offsets[rows[start]]
            length = offsets[rows[start] + 1] - offset
            copy_bytes(get_address(out_text) + out_offsets[size], text + offset, length)
            out_offsets[size + 1] = out_offsets[size] + length
            size += 1
            continue
        shift = 0
        if stop - start <= MAX_INSERTION_SORT_SIZE:
            _sort_by_insertion(keys, rows, start, stop)
        else:
            shift = find_highest_bit(differing_bits | 128) - 7
            _sort_by_byte(
                address + 8 * start, get_address(rows) + 8 * start, stop - start, shift, buffer, buckets
            )
        for i in range(stop - 1, start - 1, -1):
            if i == start or (keys[i] ^ keys[i - 1]) >> shift:
                top += 2
                stack[top], stack[top + 1] = i, depth
    return size


@inline_kernel
def _load_key(text: int, start: int, stop: int, text_size: int) -> int:
    length = stop - start if stop - start < TRUNCATED else TRUNCATED
    word = 0
    if start + 8 <= text_size:
        word = load_big_endian(text + start)
    else:
        for i in range(length):
            word |= to_byte_pointer(text + start)[i] << (56 - 8 * i)
    byte_count = KEY_BYTES if length == TRUNCATED else length
    return word & (-256 << (56 - 8 * byte_count)) | length


@inline_kernel
def _find_differing_bits(keys: np.ndarray, start: int, stop: int) -> int:
    bits = 0
    for i in range(start, stop):
        bits |= keys[i] ^ keys[start]
    return bits


@inline_kernel
def _sort_by_insertion(keys: np.ndarray, rows: np.ndarray, start: int, stop: int) -> None:
    for i in range(start + 1, stop):
        key, row, j = keys[i], rows[i], i
        while j > start and np.uint64(keys[j - 1]) > np.uint64(key):
            keys[j], rows[j] = keys[j - 1], rows[j - 1]
            j -= 1
        keys[j], rows[j] = key, row


@inline_kernel
def _sort_by_byte(keys: int, rows: int, count: int, shift: int, buffer: int, buckets: np.ndarray) -> None:
    """Counting-sort `keys`, and `rows` with them, by the 8 bits from bit `shift` up."""
    for bucket in range(256):
        buckets[bucket] = 0
    for i in range(count):
        buckets[to_word_pointer(keys)[i] >> shift & 255] += 1
    total = 0
    for bucket in range(256):
        buckets[bucket], total = total, total + buckets[bucket]
    for i in range(count):
        key = to_word_pointer(keys)[i]
        index = buckets[key >> shift & 255]
        buckets[key >> shift & 255] = index + 1
        to_word_pointer(buffer)[index], to_word_pointer(buffer)[count + index] = key, to_word_pointer(rows)[i]
    copy_bytes(keys, buffer, 8 * count)
    copy_bytes(rows, buffer + 8 * count, 8 * count)
