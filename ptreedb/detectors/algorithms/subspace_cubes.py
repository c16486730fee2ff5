"""Counts the cubes of `pbod` on P-trees, and finds the sparsest cube of each row.

Each range of a column is a two-level P-tree over the rows in Z-order, where it is mostly pure: words of row bits, and
one bit for each block of words that is not pure-0. A cube is the AND of its ranges, and skips every block that is
pure-0 in one of them. Scores are assigned in ascending order of sparsity, each cube to its rows that have none yet.
"""

import math
import threading
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.threads import ThreadPool

BLOCK_WORDS = 16
MAX_CUBES_PER_BATCH = 1 << 20


class RangeTrees(NamedTuple):
    """The P-trees of one column's ranges or, with an additional first axis, of all columns."""

    words: np.ndarray  # int64[ranges, blocks * BLOCK_WORDS]
    blocks: np.ndarray  # int64[ranges, blocks / 64]
    root_counts: np.ndarray  # int64[ranges]


def build_range_trees(values: np.ndarray, boundaries: np.ndarray) -> RangeTrees:
    """Return the P-tree of boundaries[r] <= value < boundaries[r + 1] for each range r."""
    at_least = np.stack([_pack_bits(values >= boundary, BLOCK_WORDS) for boundary in boundaries])
    words = at_least[:-1] & ~at_least[1:]
    counts = (
        np.bitwise_count(words.view(np.uint64))
        .reshape(len(words), -1, BLOCK_WORDS)
        .sum(axis=2, dtype=np.int64)
    )
    return RangeTrees(words, np.stack([_pack_bits(row > 0, 1) for row in counts]), counts.sum(axis=1))


def _pack_bits(bits: np.ndarray, word_multiple: int) -> np.ndarray:
    packed = np.packbits(bits, bitorder="little")
    return np.append(packed, np.zeros(-len(packed) % (8 * word_multiple), np.uint8)).view(np.int64)


def compute_min_sparsities(trees: RangeTrees, n: int, dimensions: int, workers: ThreadPool) -> np.ndarray:
    """Return the minimum sparsity among the cubes of each of `n` rows, or infinity if it is in no cube."""
    d, ranges = trees.root_counts.shape
    flat = RangeTrees(*(array.reshape(d * ranges, *array.shape[2:]) for array in trees))
    corners = np.indices([ranges] * dimensions).reshape(dimensions, -1).T
    subspaces, lock = combinations(range(d), dimensions), threading.Lock()
    minima, batch_size = np.full(n, np.inf), MAX_CUBES_PER_BATCH // len(corners) + 1

    def process_subspaces(start: int, stop: int) -> None:
        for offset in range(start, stop, batch_size):
            with lock:  # A task may take any subspaces, because a minimum does not depend on the order.
                columns = np.array(list(islice(subspaces, min(batch_size, stop - offset))))
            cubes = np.ascontiguousarray((columns[:, None] * ranges + corners).reshape(-1, dimensions))
            sparsities, batch_minima = _compute_sparsities(flat, cubes, n), np.full(n, np.inf)
            _assign_sparsities(flat, cubes, sparsities, np.argsort(sparsities), batch_minima)
            with lock:
                np.minimum(minima, batch_minima, out=minima)

    workers.map_ranges(
        process_subspaces, math.comb(d, dimensions), max_size=(1 << 35) // (n * len(corners)) + 1
    )
    return minima


@inline_kernel
def _intersect_block_masks(trees: RangeTrees, cube: np.ndarray, mask_index: int) -> int:
    """Return a mask of the 64 blocks at `mask_index` that are pure-0 in no range of `cube`."""
    blocks = -1
    for i in range(len(cube)):
        blocks &= trees.blocks[cube[i], mask_index]
    return blocks


@inline_kernel
def _intersect_block(
    trees: RangeTrees, cube: np.ndarray, offset: int, mask: np.ndarray, output: np.ndarray
) -> int:
    """Store the AND of `mask` and each range's block at word `offset` in `output`, and return its bit count."""
    for w in range(BLOCK_WORDS):
        output[w] = mask[w]
    for i in range(len(cube)):
        words = trees.words[cube[i], offset:]
        for w in range(BLOCK_WORDS):
            output[w] &= words[w]
    count = 0
    for w in range(BLOCK_WORDS):
        count += simd.popcount(output[w])
    return count


@kernel
def _compute_sparsities(trees: RangeTrees, cubes: np.ndarray, n: int) -> np.ndarray:
    """Return the sparsity of each of `cubes` (int64[cubes, dimensions]), or infinity if it is empty."""
    sparsities, all_rows, block = (
        np.empty(len(cubes)),
        np.full(BLOCK_WORDS, -1),
        np.empty(BLOCK_WORDS, np.int64),
    )
    for c in range(len(cubes)):
        cube, root_count, f = cubes[c], 0, 1.0
        for mask_index in range(trees.blocks.shape[1]):
            blocks = _intersect_block_masks(trees, cube, mask_index)
            while blocks:
                offset = (mask_index * 64 + simd.find_lowest_bit(blocks)) * BLOCK_WORDS
                root_count += _intersect_block(trees, cube, offset, all_rows, block)
                blocks &= blocks - 1
        for i in range(len(cube)):
            f *= trees.root_counts[cube[i]] / n
        sparsity = (root_count - n * f) / math.sqrt(n * f * (1 - f)) if f < 1 else 0.0
        sparsities[c] = sparsity if root_count else np.inf
    return sparsities


@kernel
def _assign_sparsities(
    trees: RangeTrees, cubes: np.ndarray, sparsities: np.ndarray, order: np.ndarray, output: np.ndarray
) -> None:
    """Set output[row] to the sparsity of the first cube in `order` that contains the row."""
    unassigned, unassigned_count = np.full(trees.words.shape[1], -1), len(output)
    block = np.empty(BLOCK_WORDS, np.int64)
    for c in order:
        if not unassigned_count or sparsities[c] == np.inf:
            break
        for mask_index in range(trees.blocks.shape[1]):
            blocks = _intersect_block_masks(trees, cubes[c], mask_index)
            while blocks:
                offset = (mask_index * 64 + simd.find_lowest_bit(blocks)) * BLOCK_WORDS
                blocks &= blocks - 1
                count = _intersect_block(trees, cubes[c], offset, unassigned[offset:], block)
                if not count:
                    continue
                unassigned_count -= count
                for w in range(BLOCK_WORDS):
                    rows = block[w]
                    unassigned[offset + w] &= ~rows
                    while rows:
                        output[(offset + w) * 64 + simd.find_lowest_bit(rows)] = sparsities[c]
                        rows &= rows - 1
