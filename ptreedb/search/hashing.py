"""A 64-bit hash of a row's values. Stored indexes hold samples that were drawn with it."""

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel

POINTS_PER_BLOCK = 1024  # The hashes of one block stay in the L1 cache while all columns are read.


@kernel
def hash_points(bits: np.ndarray, hashes: np.ndarray) -> None:
    """Set hashes[i] to the hash of bits[:, i], which are float64 values as uint64."""
    for start in range(0, len(hashes), POINTS_PER_BLOCK):
        hash_block(bits, start, hashes[start : start + POINTS_PER_BLOCK])


@inline_kernel
def hash_block(bits: np.ndarray, start: int, block: np.ndarray) -> None:
    """Set block[i] to the hash of bits[:, start + i]."""
    for i in range(len(block)):
        block[i] = 0
    for j in range(len(bits)):
        column = bits[j, start : start + len(block)]
        for i in range(len(block)):
            value = column[i] if column[i] << np.uint64(1) else np.uint64(0)  # -0.0 equals 0.0.
            block[i] = mix_bits(block[i] + value)


@inline_kernel
def mix_bits(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return value ^ (value >> np.uint64(29))
