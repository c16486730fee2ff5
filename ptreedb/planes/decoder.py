"""The kernel that decodes selected rows of stored planes to 8-byte values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from ptreedb.common.arrow import allocate_array
from ptreedb.planes.transpose import LINE_WORDS, STRIP_ROWS, STRIP_WORDS, load_codes, transpose_strip
from ptreedb.ptree import Selection
from ptreedb.ptree.plane_format import (
    CARDINALITY,
    CODE_PLANE,
    LEAF_BYTES,
    LEAF_WORDS,
    NEGATIVE_ZERO_PLANE,
    NULL_PLANE,
    count_leaf_rows,
    get_inversion,
    locate_entry,
    open_leaf,
)
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import (
    BLOCK_BYTES,
    BLOCK_WORDS,
    CACHE_LINE_BYTES,
    broadcast_word,
    define_intrinsic,
    find_lowest_bit,
    get_address,
    popcount,
    prefetch,
    store_block,
    to_float_pointer,
    to_int32_pointer,
    to_word_pointer,
)

# The output for key = base + step * code: the key modulo 2^64; the float64 whose ordinal is the key;
# key / 10^digits as float64; or that quotient rounded to float32.
KEYS, ORDINALS, QUOTIENTS, SINGLE_QUOTIENTS = range(4)

SIGN_BIT = -(1 << 63)
NAN_BITS = 0x7FF8 << 48

# Scratch offsets: the bytes of a strip's codes, 64 values, each plane's address and inversion, then unpacked leaves.
_VALUES = 8 * STRIP_ROWS
_PLANES = _VALUES + 512
_LEAVES, _LEAF_STRIDE = _PLANES + 2048, LEAF_BYTES + CACHE_LINE_BYTES
# A float has more planes than the hardware prefetcher has streams. Memory is faster for a run of lines than for one.
_PREFETCH_LINES = 8
_SMALL_KEY_LIMIT = 2.0**51
_BIAS = 3 * _SMALL_KEY_LIMIT
_BIAS_BITS = int(np.float64(_BIAS).view(np.int64))
_ZEROS = np.zeros(LEAF_WORDS, np.int64)


class DecodeTask(NamedTuple):
    """At most 64 planes of a chunk, and the conversion of their codes to 8 bytes. A NULL float decodes to NaN."""

    directory: int
    plane_count: int
    row_count: int
    first_plane: int
    width: int
    output: int = KEYS
    base: int = 0
    step: int = 1
    digits: int = 0


def run_tasks(
    tasks: Mapping[int, DecodeTask], rows: Selection, out: np.ndarray, accumulate: bool = False
) -> None:
    """Decode `rows` with each `tasks[i]` to `out[i]`, which is a contiguous int64[rows.row_count].

    With `accumulate`, `out[i]` instead holds 64 float64 partial sums, to which the non-NULL values are added.
    """
    if not tasks:
        return
    address, stride = out.ctypes.data, out.strides[0]
    table = np.array([(address + index * stride, *task) for index, task in tasks.items()], np.int64)
    max_width = max(task.width for task in tasks.values())
    scratch = allocate_array((_LEAVES + (CODE_PLANE + max_width) * _LEAF_STRIDE) // 8)
    _run_tasks(table, rows.word_indices, rows.words, accumulate, _ZEROS, scratch)


@kernel
def _run_tasks(
    table: np.ndarray,
    word_indices: np.ndarray,
    words: np.ndarray,
    accumulate: bool,
    zeros: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Each row of `table` is an output address followed by the fields of a `DecodeTask`."""
    for index in range(len(table)):
        task = to_word_pointer(get_address(table) + index * table.strides[0])
        _decode_planes(task, word_indices, words, accumulate, zeros, scratch)


@inline_kernel
def _decode_planes(
    task: np.ndarray,
    word_indices: np.ndarray,
    words: np.ndarray,
    accumulate: bool,
    zeros: np.ndarray,
    scratch: np.ndarray,
) -> None:
    target, directory, plane_count, row_count = task[0], task[1], task[2], task[3]
    first_plane, width, output, base, step, divisor = task[4], task[5], task[6], task[7], task[8], 1.0
    for _ in range(task[9]):
        divisor *= 10
    has_small_keys = abs(float(base)) + abs(float(step)) * 2.0**width < _SMALL_KEY_LIMIT
    codes, leaf, strip = get_address(scratch), -1, -1
    planes = to_word_pointer(codes + _PLANES)
    for offset in range(0, _VALUES, BLOCK_BYTES):
        store_block(codes + offset, broadcast_word(0))
    for i in range(len(word_indices)):
        index, selected = word_indices[i] & (LEAF_WORDS - 1), words[i]
        if word_indices[i] // LEAF_WORDS != leaf:
            leaf, strip = word_indices[i] // LEAF_WORDS, -1
            for slot in range(CODE_PLANE + ((width + 7) & -8)):
                plane = slot if slot < CODE_PLANE else first_plane + slot - CODE_PLANE
                entry = locate_entry(directory, plane_count, leaf, plane)
                planes[2 * slot], planes[2 * slot + 1] = get_address(zeros), 0
                is_used = slot < CODE_PLANE + width and (output != KEYS or slot >= CODE_PLANE)
                if is_used and to_int32_pointer(entry)[CARDINALITY]:
                    buffer = codes + _LEAVES + slot * _LEAF_STRIDE
                    planes[2 * slot] = open_leaf(directory, entry, count_leaf_rows(row_count, leaf), buffer)
                    planes[2 * slot + 1] = get_inversion(entry)
        if index // STRIP_WORDS != strip:
            if index // STRIP_WORDS == strip + 1:
                _prefetch_planes(codes + _PLANES + 16 * CODE_PLANE, width, strip + 1)
            strip = index // STRIP_WORDS
            for bit in range(0, width, 8):
                group = codes + _PLANES + 16 * (CODE_PLANE + bit)
                transpose_strip(codes + bit // 8 * STRIP_ROWS, group, 8 * STRIP_WORDS * strip)
        values = target if selected == -1 and not accumulate else codes + _VALUES
        for row in range(0, 64, BLOCK_WORDS):
            block = load_codes(codes + 64 * (index & (STRIP_WORDS - 1)) + row, width)
            store_block(values + 8 * row, block + broadcast_word(base if step == 1 else 0))
        if step != 1:
            for row in range(64):
                to_word_pointer(values)[row] = to_word_pointer(values)[row] * step + base
        _convert_keys(values, output, has_small_keys, divisor)
        nulls = to_word_pointer(planes[2 * NULL_PLANE])[index] ^ planes[2 * NULL_PLANE + 1]
        if accumulate:
            _add_selected(target, values, selected & ~nulls)
            continue
        _fill_selected(values, nulls, NAN_BITS)
        zero_signs = to_word_pointer(planes[2 * NEGATIVE_ZERO_PLANE])[index]
        _fill_selected(values, zero_signs ^ planes[2 * NEGATIVE_ZERO_PLANE + 1], SIGN_BIT)
        if selected != -1:
            for position in range(popcount(selected)):
                to_word_pointer(target)[position] = to_word_pointer(values)[find_lowest_bit(selected)]
                selected &= selected - 1
        target += 8 * popcount(words[i])


@inline_kernel
def _prefetch_planes(planes: int, width: int, strip: int) -> None:
    """Prefetch a run of lines for some of the planes. Successive strips rotate through them."""
    period = _PREFETCH_LINES * LINE_WORDS // STRIP_WORDS
    for bit in range(strip & (period - 1), width, period):
        start = to_word_pointer(planes)[2 * bit] + 8 * STRIP_WORDS * (strip + period)
        for line in range(_PREFETCH_LINES):
            prefetch(start + line * CACHE_LINE_BYTES)


@inline_kernel
def _convert_keys(address: int, output: int, has_small_keys: bool, divisor: float) -> None:
    """Replace the 64 keys at `address` by their `output`."""
    words, floats = to_word_pointer(address), to_float_pointer(address)
    if output == ORDINALS:
        for row in range(64):
            sign = words[row] >> 63  # A conditional expression would compile to slow masked stores.
            words[row] = ((words[row] ^ sign) - sign) ^ (sign & SIGN_BIT)
    if output < QUOTIENTS:
        return
    if has_small_keys:  # AVX2 cannot convert int64, but a small one can be added to the mantissa of a float.
        for row in range(64):
            words[row] += _BIAS_BITS
            floats[row] -= _BIAS
    else:
        for row in range(64):
            floats[row] = words[row]
    if divisor != 1:
        for row in range(64):
            floats[row] /= divisor
    if output == SINGLE_QUOTIENTS:
        for row in range(64):
            floats[row] = np.float32(floats[row])


@define_intrinsic(types.void(types.int64, types.int64, types.int64))
def _add_selected(builder: Any, sums: Any, values: Any, mask: Any) -> None:
    """Set `sums[i] += values[i]` for each bit i of `mask`. Both are addresses of float64[64]."""
    vector = ir.VectorType(ir.DoubleType(), 64)
    sums, values = (builder.inttoptr(address, vector.as_pointer()) for address in (sums, values))
    flags = builder.bitcast(mask, ir.VectorType(ir.IntType(1), 64))
    terms = builder.select(flags, builder.load(values, align=8), vector(None))
    builder.store(builder.fadd(builder.load(sums, align=8), terms), sums, align=8)


@inline_kernel
def _fill_selected(address: int, mask: int, value: int) -> None:
    while mask:
        to_word_pointer(address)[find_lowest_bit(mask)] = value
        mask &= mask - 1
