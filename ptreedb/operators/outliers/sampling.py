"""The sample of training rows that `why` compares a row with.

It holds the rows with the smallest hashes of (values, duplicate number), in hash order. So it depends neither on load
order nor on partitioning, and a duplicated row is sampled in proportion to its count.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.operators.outliers.comparison import Sample, compute_probe_squares
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.graph import take_points
from ptreedb.search.hashing import POINTS_PER_BLOCK, hash_block, mix_bits
from ptreedb.search.index import NeighborIndex
from ptreedb.search.metric import Metric
from ptreedb.search.tree import SpatialTree
from ptreedb.search.z_order import VALUES_PER_TASK

SAMPLE_SIZE, MIN_SAMPLE_SIZE = 1024, 256
MAX_SAMPLE_VALUES = 1 << 16
EXPECTED_CANDIDATES, MAX_CANDIDATES = 2 * SAMPLE_SIZE, 4 * SAMPLE_SIZE
RESOLUTION_PROBES, RESOLUTION_QUANTILE = 32, 0.9


class SampledRows(NamedTuple):
    hashes: np.ndarray  # uint64[m], ascending
    points: np.ndarray  # int64[m]


def get_sample_size(column_count: int) -> int:
    """A wide table has a smaller sample, because comparing a row reads all of it."""
    return min(max(MAX_SAMPLE_VALUES // column_count, MIN_SAMPLE_SIZE), SAMPLE_SIZE)


def draw_rows(tree: SpatialTree, total_row_count: int, workers: ThreadPool) -> SampledRows:
    """Return the rows of `tree` that may be in the sample of a table of `total_row_count` rows."""
    return draw_points(
        tree.points, tree.first_row, total_row_count, get_sample_size(len(tree.points)), workers
    )


def draw_points(
    values: np.ndarray, first_row: np.ndarray, total_row_count: int, size: int, workers: ThreadPool
) -> SampledRows:
    """Like `draw_rows`, for a sample of `size` rows from the distinct `values`. `first_row` is as in a tree."""
    bits, max_hash = values.view(np.uint64), get_max_hash(total_row_count)

    def draw_range(start: int, stop: int) -> SampledRows:
        hashes, points = np.empty(MAX_CANDIDATES, np.uint64), np.empty(MAX_CANDIDATES, np.int64)
        count = _find_candidates(bits, first_row, start, stop, max_hash, hashes, points)
        return SampledRows(hashes[:count], points[:count])

    ranges = workers.map_ranges(draw_range, bits.shape[1], 4 * VALUES_PER_TASK // len(bits) + 1)
    hashes, points = map(np.concatenate, zip(*(ranges or [draw_range(0, 0)]), strict=True))
    order = np.argsort(hashes)[:size]
    return SampledRows(hashes[order], points[order])


def draw_hashed_rows(
    point_hashes: np.ndarray, total_row_count: int, max_sorted: int, size: int
) -> SampledRows:
    """Like `draw_points`, for rows that `hash_points` has hashed. A point is the position of its first row.

    Duplicates are counted by sorting, in passes over about `max_sorted` distinct hashes.
    """
    max_hash, count = get_max_hash(total_row_count), 0
    row_hashes, sampled = np.empty((2, MAX_CANDIDATES), np.uint64)
    pass_count = 1 << min((len(point_hashes) // max_sorted).bit_length(), 8)
    low_bytes = point_hashes.view(np.uint8)[::8]
    for bucket in range(pass_count):
        hashes = point_hashes[low_bytes & pass_count - 1 == bucket] if pass_count > 1 else point_hashes.copy()
        hashes.sort()
        count += _find_sorted_candidates(hashes, max_hash, row_hashes[count:], sampled[count:])
    order = np.argsort(row_hashes[:count])[:size]
    distinct, inverse = np.unique(sampled[order], return_inverse=True)
    return SampledRows(row_hashes[order], _find_first_positions(point_hashes, distinct)[inverse])


def build_sample(values: np.ndarray, offsets: np.ndarray, row_count: int, metric: Metric) -> Sample:
    """Return the sample of `row_count` rows. Its resolution is an upper quantile of its nearest-neighbor distances."""
    size = values.shape[1]
    if size == row_count:
        return Sample(values, offsets, 1.0, 0.0)
    squares = compute_probe_squares(values, np.arange(0, size, size // RESOLUTION_PROBES), metric)
    spacings = np.sqrt(np.partition(squares, 1)[:, 1])
    return Sample(values, offsets, size / row_count, float(np.quantile(spacings, RESOLUTION_QUANTILE)))


def get_index_sample(index: NeighborIndex, workers: ThreadPool) -> tuple[Sample, np.ndarray]:
    """Return the sample of the rows in `index`, and the point of each sampled row."""
    tree = index.tree
    if len(tree.roots) > 1:  # The groups of a forest are small, so all their rows are included.
        points = np.repeat(np.arange(tree.point_count), tree.counts)
        offsets = np.cumsum(np.append(0, tree.get_root_counts(tree.roots)))
        return Sample(tree.points.take(points, axis=1), offsets, 1.0, 0.0), points
    if __name__ not in index.cache:
        points = draw_rows(tree, tree.row_count, workers).points
        values, offsets = take_points(index, points), np.array([0, len(points)])
        index.cache[__name__] = build_sample(values, offsets, tree.row_count, tree.metric), points
    sample, points = index.cache[__name__]
    return sample, points


def get_max_hash(row_count: int) -> np.uint64:
    return np.uint64(min(2**64 * EXPECTED_CANDIDATES // row_count, 2**64 - 1))


@kernel
def _find_sorted_candidates(
    point_hashes: np.ndarray, max_hash: np.uint64, row_hashes: np.ndarray, sampled: np.ndarray
) -> int:
    """Like `_find_candidates`, for the sorted hashes of the rows' points. `sampled` receives those hashes."""
    count = duplicate = 0
    for i in range(len(point_hashes)):
        duplicate = duplicate + 1 if i and point_hashes[i] == point_hashes[i - 1] else 0
        row_hash = _hash_row(point_hashes[i], duplicate)
        if row_hash <= max_hash and count < len(row_hashes):
            row_hashes[count], sampled[count] = row_hash, point_hashes[i]
            count += 1
    return count


@kernel
def _find_first_positions(hashes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the first position in `hashes` of each of the sorted `keys`."""
    positions, filter_counts = np.full(len(keys), -1), np.zeros(1 << 16, np.int16)
    for key in keys:
        filter_counts[key >> np.uint64(48)] += 1
    for i in range(len(hashes)):
        if filter_counts[hashes[i] >> np.uint64(48)]:
            low, high = 0, len(keys) - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if keys[middle] < hashes[i] else (low, middle)
            if keys[low] == hashes[i] and positions[low] < 0:
                positions[low] = i
                filter_counts[hashes[i] >> np.uint64(48)] -= 1
    return positions


@kernel
def _find_candidates(
    bits: np.ndarray,
    first_row: np.ndarray,
    first: int,
    stop: int,
    max_hash: np.uint64,
    hashes: np.ndarray,
    points: np.ndarray,
) -> int:
    """Write the hash and the point of each row of the points first:stop whose hash is at most `max_hash`.

    Return their count. bits: uint64[d, point_count], the points' float64 values.
    """
    count, block = 0, np.empty(POINTS_PER_BLOCK, np.uint64)
    for start in range(first, stop, POINTS_PER_BLOCK):
        size = min(POINTS_PER_BLOCK, stop - start)
        hash_block(bits, start, block[:size])
        for i in range(size):
            for duplicate in range(first_row[start + i + 1] - first_row[start + i]):
                row_hash = _hash_row(block[i], duplicate)
                if row_hash <= max_hash and count < len(hashes):
                    hashes[count], points[count] = row_hash, start + i
                    count += 1
    return count


@inline_kernel
def _hash_row(point_hash: np.uint64, duplicate: int) -> np.uint64:
    return mix_bits(mix_bits(point_hash + np.uint64(duplicate + 1)))
