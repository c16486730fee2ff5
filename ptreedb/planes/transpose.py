"""Bit matrix transposition between codes and planes.

Encoding works on a tile of 64 cache lines of 8 words. In row order, word i is the code of row i. In plane order, line i
holds bit i of every row. Swapping the off-diagonal quadrants of ever larger submatrices converts one to the other.

Decoding costs in proportion to the width: each 8 planes become one byte of every code, and the bytes are interleaved.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ptreedb.common.arrow import allocate_array
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import (
    BLOCK_WORDS,
    CACHE_LINE_BYTES,
    WORD,
    Lanes,
    copy_bytes,
    define_intrinsic,
    get_address,
    to_word_pointer,
)

LINE_WORDS = CACHE_LINE_BYTES // 8
TILE_ROWS = 64 * LINE_WORDS
TILE_BYTES = 64 * CACHE_LINE_BYTES

STRIP_WORDS = 4  # Decoding works on this many words of each plane at a time, which is one AVX2 register.
STRIP_ROWS = 64 * STRIP_WORDS

_LANE_BYTES = 16  # x86 interleaves bytes only within lanes of this size.
_GROUP_BYTES = 8 * CACHE_LINE_BYTES
_BYTE, _INDEX = ir.IntType(8), ir.IntType(32)
_LINE = ir.VectorType(WORD, LINE_WORDS)
_SHUFFLE_MASK = ir.VectorType(_INDEX, LINE_WORDS)


def _swap_bits(builder: Any, a: Any, b: Any, size: int) -> tuple[Any, Any]:
    low = a.type([sum(1 << bit for bit in range(64) if not bit & size)] * a.type.count)
    shift = a.type([size] * a.type.count)
    difference = builder.and_(builder.xor(builder.lshr(a, shift), b), low)
    return builder.xor(a, builder.shl(difference, shift)), builder.xor(b, difference)


def _swap_words(builder: Any, a: Any, b: Any, size: int) -> tuple[Any, Any]:
    lanes = [lane - size + LINE_WORDS if lane & size else lane for lane in range(LINE_WORDS)]
    return tuple(
        builder.shuffle_vector(a, b, _SHUFFLE_MASK([lane + offset for lane in lanes])) for offset in (0, size)
    )


def _transpose_vectors(builder: Any, vectors: list[Any], swap: Any, unit: int) -> None:
    """Apply three levels of `swap` to 8 `vectors`, in place."""
    for level in 1, 2, 4:
        for i in range(8):
            if not i & level:
                vectors[i], vectors[i + level] = swap(builder, vectors[i], vectors[i + level], unit * level)


def _define_swap(swap: Any, unit: int, source_stride: int, target_stride: int) -> Any:
    """Return an intrinsic of (target, source) that transposes 8 lines. The strides are in lines."""

    def swap_lines(builder: Any, target: Any, source: Any) -> None:
        def locate_line(address: Any, index: int) -> Any:
            return builder.inttoptr(builder.add(address, WORD(index * CACHE_LINE_BYTES)), _LINE.as_pointer())

        lines = [builder.load(locate_line(source, index * source_stride), align=8) for index in range(8)]
        _transpose_vectors(builder, lines, swap, unit)
        for index, line in enumerate(lines):
            builder.store(line, locate_line(target, index * target_stride), align=8)

    return define_intrinsic(types.void(types.int64, types.int64))(swap_lines)


_transpose_bits = _define_swap(_swap_bits, 1, 1, 1)
_transpose_bytes = _define_swap(_swap_bits, 8, 8, 8)
_gather_words = _define_swap(_swap_words, 1, 8, 1)


def _load_vector(builder: Any, address: Any, offset: int, type_: Any) -> Any:
    return builder.load(builder.inttoptr(builder.add(address, WORD(offset)), type_.as_pointer()), align=1)


def _shuffle(builder: Any, a: Any, b: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INDEX, len(indices))(list(indices)))


def _interleave_bytes(builder: Any, vectors: list[Any]) -> list[Any]:
    """Interleave the byte `vectors` within each lane. Their count is a power of two, and that of the results."""
    if len(vectors) == 1:
        return vectors
    size, count = len(vectors) // 2, vectors[0].type.count
    patterns = [
        [
            lane + start + item + source + byte
            for lane in range(0, count, _LANE_BYTES)
            for item in range(0, _LANE_BYTES // 2, size)
            for source in (0, count)
            for byte in range(size)
        ]
        for start in (0, _LANE_BYTES // 2)
    ]
    halves = _interleave_bytes(builder, vectors[:size]), _interleave_bytes(builder, vectors[size:])
    return [_shuffle(builder, a, b, pattern) for a, b in zip(*halves, strict=True) for pattern in patterns]


@define_intrinsic(types.void(types.int64, types.int64, types.int64))
def transpose_strip(builder: Any, target: Any, planes: Any, offset: Any) -> None:
    """Write STRIP_ROWS bytes to `target`: for each row at the byte `offset` of 8 planes, its bit of each.

    `planes` is the address of 8 pairs of int64: a plane's address, and the word to XOR with its words.
    """
    words, vectors = ir.VectorType(WORD, STRIP_WORDS), []
    for plane in range(8):
        address = builder.add(_load_vector(builder, planes, 16 * plane, WORD), offset)
        pair = _load_vector(builder, planes, 16 * plane, ir.VectorType(WORD, 2))
        inversion = _shuffle(builder, pair, pair, [1] * STRIP_WORDS)
        vectors.append(builder.xor(_load_vector(builder, address, 0, words), inversion))
    _transpose_vectors(builder, vectors, _swap_bits, 1)
    vectors = [builder.bitcast(vector, ir.VectorType(_BYTE, 8 * STRIP_WORDS)) for vector in vectors]
    for index, vector in enumerate(_interleave_bytes(builder, vectors)):
        for start in range(0, 8 * STRIP_WORDS, _LANE_BYTES):
            lane = _shuffle(builder, vector, vector, range(start, start + _LANE_BYTES))
            address = builder.add(target, WORD(8 * start + index * _LANE_BYTES))
            builder.store(lane, builder.inttoptr(address, lane.type.as_pointer()), align=1)


def _define_code_load(byte_count: int) -> Any:
    def load_codes(builder: Any, address: Any) -> Any:
        lane = ir.VectorType(_BYTE, _LANE_BYTES)
        parts = [_load_vector(builder, address, byte * STRIP_ROWS, lane) for byte in range(byte_count)]
        parts = _interleave_bytes(builder, parts)
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        codes = builder.bitcast(parts[0], ir.VectorType(ir.IntType(8 * byte_count), BLOCK_WORDS))
        return builder.zext(codes, ir.VectorType(WORD, BLOCK_WORDS))

    return define_intrinsic(Lanes(BLOCK_WORDS, types.int64)(types.int64))(load_codes)


_load_8_bits, _load_16_bits, _load_32_bits, _load_64_bits = map(_define_code_load, (1, 2, 4, 8))


@inline_kernel
def load_codes(address: int, width: int) -> Lanes:
    """Return a block of 16 codes. Their byte i is at `address + i * STRIP_ROWS`, and is zero from bit `width` on."""
    if width <= 16:
        return _load_8_bits(address) if width <= 8 else _load_16_bits(address)
    return _load_32_bits(address) if width <= 32 else _load_64_bits(address)


@inline_kernel
def to_planes(tile: int, codes: int, width: int) -> None:
    """Transpose `codes` to `tile`, of which only the first `width` lines are then valid."""
    for offset in range(0, _GROUP_BYTES, CACHE_LINE_BYTES):
        _gather_words(tile + 8 * offset, codes + offset)
    for offset in range(0, _GROUP_BYTES, CACHE_LINE_BYTES):
        _transpose_bytes(tile + offset, tile + offset)
    for offset in range(0, width * CACHE_LINE_BYTES, _GROUP_BYTES):
        _transpose_bits(tile + offset, tile + offset)


def fill_planes(keys: np.ndarray, base: int, planes: np.ndarray) -> None:
    """Fill at most 64 zeroed `planes` with the bits of `keys - base`, computed modulo 2^64."""
    _fill_planes(keys.ctypes.data, len(keys), base, planes, allocate_array(2 * TILE_ROWS))


@kernel
def _fill_planes(keys: int, row_count: int, base: int, planes: np.ndarray, scratch: np.ndarray) -> None:
    tile, codes = get_address(scratch), get_address(scratch) + TILE_BYTES
    for start in range(0, row_count, TILE_ROWS):
        count = row_count - start if row_count - start < TILE_ROWS else TILE_ROWS
        for row in range(count):
            to_word_pointer(codes)[row] = to_word_pointer(keys + 8 * start)[row] - base
        for row in range(count, TILE_ROWS):
            to_word_pointer(codes)[row] = 0
        to_planes(tile, codes, len(planes))
        for plane in range(len(planes)):
            target = get_address(planes) + plane * planes.strides[0] + start // 8
            copy_bytes(target, tile + plane * CACHE_LINE_BYTES, CACHE_LINE_BYTES)
