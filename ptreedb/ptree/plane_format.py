"""The storage format of a chunk's planes, which kernels read in place.

The planes start with a directory of leaf_count * plane_count entries: int32 cardinality, uint16 run count, uint16
flags and int32 byte offset. A pure leaf has no bytes. A mixed leaf is a Roaring container:

array   The sorted rows as uint16. It has the flag IS_ARRAY.
run     uint16 pairs of (first row, length - 1). It has a run count.
bitset  Words. Those after a segment's last block hold no rows, and are omitted.

Arrays and runs must be unpacked before use, so they are chosen only where they save most of the bytes. Roaring
requires a bitset to have over 4,096 set bits, so a sparser bitset is stored as its complement, with the flag
IS_INVERTED. Format 1 has neither flag.
"""

from typing import Any

import numpy as np

from ptreedb.common.arrow import allocate_array
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import (
    BLOCK_BYTES,
    BLOCK_WORDS,
    CACHE_LINE_BYTES,
    broadcast_word,
    find_lowest_bit,
    get_address,
    load_block,
    popcount,
    store_block,
    to_int32_pointer,
    to_uint16_pointer,
    to_word_pointer,
)

LEAF_ROWS = 1 << 16
LEAF_WORDS = LEAF_ROWS // 64
LEAF_BYTES = LEAF_ROWS // 8
BLOCK_ROWS = 64 * BLOCK_WORDS

# Plane order: NULLs, negative zeros (which have the code of 0.0), then the code's bits, lowest first.
NULL_PLANE, NEGATIVE_ZERO_PLANE, CODE_PLANE = range(3)

# Indexes of an entry's int32 fields. CONTAINER has the run count in its low half, and the flags.
CARDINALITY, CONTAINER, OFFSET = range(3)
RUN_COUNT_MASK, IS_ARRAY, IS_INVERTED = 0xFFFF, 1 << 16, 1 << 17
ENTRY_BYTES = 12

MAX_ARRAY_CARDINALITY = 4096
# At most one unpacked item, a row or a run, for this many bytes of the equivalent bitset.
MIN_BYTES_PER_ITEM = 16


def allocate_planes(plane_count: int, row_count: int) -> np.ndarray:
    """Return zeroed int64[plane_count, word_count]. A cache line of padding avoids cache set conflicts."""
    words = allocate_array(plane_count * (-(-row_count // BLOCK_ROWS) * BLOCK_WORDS + CACHE_LINE_BYTES // 8))
    words.fill(0)
    return words.reshape(plane_count, -1)


def serialize_planes(planes: np.ndarray, row_count: int) -> np.ndarray:
    """Return the stored bytes of `planes`, an array from `allocate_planes`."""
    entry_count = len(planes) * -(-row_count // LEAF_ROWS)
    out = allocate_array(entry_count * (ENTRY_BYTES + CACHE_LINE_BYTES) + planes.nbytes + 2, np.uint8)
    out.fill(0)
    size = _write_leaves(planes, row_count, entry_count * ENTRY_BYTES, out)
    return out[: size + -size % 4]  # Aligns the int32 offsets of a dictionary.


@kernel
def _write_leaves(planes: np.ndarray, row_count: int, size: int, out: np.ndarray) -> int:
    """Fill the directory, which is the first `size` bytes of `out`, append the leaves, and return the size."""
    address = get_address(out)
    for plane in range(len(planes)):
        for leaf in range((row_count + LEAF_ROWS - 1) // LEAF_ROWS):
            leaf_rows = count_leaf_rows(row_count, leaf)
            word_count = count_blocks(leaf_rows) * BLOCK_WORDS
            source = get_address(planes) + plane * planes.strides[0] + leaf * LEAF_BYTES
            words = to_word_pointer(source)
            cardinality, run_count = popcount(words[0]), popcount(words[0] & ~(words[0] << 1))
            for i in range(1, word_count):
                cardinality += popcount(words[i])
                run_count += popcount(words[i] & ~(words[i] << 1 | words[i - 1] >> 63 & 1))
            entry = to_int32_pointer(locate_entry(address, len(planes), leaf, plane))
            entry[CARDINALITY] = cardinality
            if cardinality == 0 or cardinality == leaf_rows:
                continue
            max_items = 8 * word_count // MIN_BYTES_PER_ITEM
            if cardinality <= max_items and cardinality <= 2 * run_count:
                entry[CONTAINER], entry[OFFSET] = IS_ARRAY, size
                _write_array(words, word_count, address + size)
                size += 2 * cardinality
            elif run_count <= max_items:
                entry[CONTAINER], entry[OFFSET] = run_count, size
                _write_runs(words, word_count, address + size)
                size += 4 * run_count
            else:
                entry[CONTAINER] = IS_INVERTED if cardinality <= MAX_ARRAY_CARDINALITY else 0
                entry[OFFSET] = size = (size + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
                invert = broadcast_word(get_inversion(locate_entry(address, len(planes), leaf, plane)))
                for offset in range(0, 8 * word_count, BLOCK_BYTES):
                    store_block(address + size + offset, load_block(source + offset) ^ invert)
                size += 8 * word_count
                if leaf == 0 and leaf_rows == LEAF_ROWS:
                    size += CACHE_LINE_BYTES  # Padding, as in `allocate_planes`.
    return size


@inline_kernel
def _write_array(words: np.ndarray, word_count: int, address: int) -> None:
    index = 0
    for i in range(word_count):
        word = words[i]
        while word:
            to_uint16_pointer(address)[index] = 64 * i + find_lowest_bit(word)
            index += 1
            word &= word - 1


@inline_kernel
def _write_runs(words: np.ndarray, word_count: int, address: int) -> None:
    pairs = to_uint16_pointer(address)
    index = carry = 0
    for i in range(word_count + 1):
        word = words[i] if i < word_count else 0
        edges = word ^ (word << 1 | carry)
        carry = word >> 63 & 1
        while edges:
            row = 64 * i + find_lowest_bit(edges)
            pairs[index] = row - pairs[index - 1] - 1 if index & 1 else row
            index += 1
            edges &= edges - 1


@inline_kernel
def count_leaf_rows(segment_rows: int, leaf: int) -> int:
    remaining = segment_rows - leaf * LEAF_ROWS
    return remaining if remaining < LEAF_ROWS else LEAF_ROWS


@inline_kernel
def count_blocks(row_count: int) -> int:
    return (row_count + BLOCK_ROWS - 1) // BLOCK_ROWS


@inline_kernel
def locate_entry(directory: int, plane_count: int, leaf: int, plane: int) -> int:
    """Return the address of a leaf's entry in the directory that is at address `directory`."""
    return directory + (leaf * plane_count + plane) * ENTRY_BYTES


@inline_kernel
def get_inversion(entry_address: int) -> int:
    """Return the word to XOR with those of `open_leaf`: -1 if the leaf is stored as its complement, else 0."""
    return -1 if to_int32_pointer(entry_address)[CONTAINER] & IS_INVERTED else 0


@inline_kernel
def open_leaf(directory: int, entry_address: int, row_count: int, scratch: int) -> int:
    """Return the address of a leaf's words, in place or unpacked to `scratch`.

    Apply `get_inversion` to them. Bits past `row_count` are arbitrary.
    """
    entry = to_int32_pointer(entry_address)
    if entry[OFFSET] and not entry[CONTAINER] & (IS_ARRAY | RUN_COUNT_MASK):
        return directory + entry[OFFSET]
    fill = broadcast_word(-1 if entry[CARDINALITY] == row_count else 0)
    for block in range(count_blocks(row_count)):
        store_block(scratch + block * BLOCK_BYTES, fill)
    words, items = to_word_pointer(scratch), to_uint16_pointer(directory + entry[OFFSET])
    if entry[CONTAINER] & IS_ARRAY:
        for i in range(entry[CARDINALITY]):
            row: Any = np.int64(items[i])
            words[row >> 6] |= 1 << (row & 63)
    for run in range(entry[CONTAINER] & RUN_COUNT_MASK):
        first: Any = np.int64(items[2 * run])
        last = first + items[2 * run + 1]
        bits, index = -1 << (first & 63), first >> 6
        while index < last >> 6:
            words[index] |= bits
            bits, index = -1, index + 1
        words[index] |= bits & ~(-2 << (last & 63))
    return scratch
