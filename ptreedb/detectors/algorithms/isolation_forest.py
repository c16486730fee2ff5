"""An isolation forest: the number of random splits that separate a query from a sample of the rows.

Each tree is complete and stored as an array: node 1 is the root, and node i has children 2i and 2i + 1. The even child
gets the larger side of a split, and queries with a missing value in the split column. A split is relative to one end
of its node's range, so adding an offset to a column moves no row across it.
Liu, Ting and Zhou, ICDM 2008, doi:10.1109/ICDM.2008.17.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.algorithms.sampling import QueryBatches, compute_bounding_box
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import WIDE_LANES
from ptreedb.runtime.threads import ThreadPool

TREE_COUNT = 64
LEAF_COUNT = 256  # Also the sample size of a tree.


class IsolationForest(NamedTuple):
    """A node sends x to its odd child if (x[column] - origin) * slope > 1. A node without a split has slope 0."""

    columns: np.ndarray  # uint64[TREE_COUNT, LEAF_COUNT]
    origins: np.ndarray  # float64[TREE_COUNT, LEAF_COUNT]
    slopes: np.ndarray  # float64[TREE_COUNT, LEAF_COUNT]
    depths: np.ndarray  # float64[TREE_COUNT, 2 * LEAF_COUNT]; a leaf's includes its expected depth

    @classmethod
    def fit(cls, rows: np.ndarray, split_columns: np.ndarray, rng: np.random.Generator) -> IsolationForest:
        """Build each tree from a separate sample of `rows` (float64[d, n]), splitting only `split_columns`."""
        shape, n = (TREE_COUNT, LEAF_COUNT), rows.shape[1]
        depths = np.zeros((TREE_COUNT, 2 * LEAF_COUNT))
        forest = cls(np.zeros(shape, np.uint64), np.zeros(shape), np.zeros(shape), depths)
        samples = np.array([rng.choice(n, min(n, LEAF_COUNT), replace=False) for _ in range(TREE_COUNT)])
        _build_trees(forest, rows, split_columns, samples, rng.random((*shape, 2)))
        return forest

    def compute_mean_depths(self, queries: QueryBatches, workers: ThreadPool) -> np.ndarray:
        """Return each query's mean depth over the trees."""
        return queries.accumulate(partial(_add_depths, self), workers)


@kernel
def _build_trees(
    forest: IsolationForest,
    rows: np.ndarray,
    split_columns: np.ndarray,
    samples: np.ndarray,
    uniforms: np.ndarray,
) -> None:
    """Fill `forest`. uniforms[tree, node] selects a non-constant column, and the position of the split in it."""
    varying, ranges = np.empty(len(split_columns), np.int64), np.empty((2 * LEAF_COUNT, 2), np.int64)
    for tree in range(TREE_COUNT):
        sample, depths = samples[tree], forest.depths[tree]
        ranges[1, 0], ranges[1, 1] = 0, len(sample)
        for node in range(1, LEAF_COUNT):
            start, stop = ranges[node, 0], ranges[node, 1]
            indices, varying_count = sample[start:stop], 0
            for j in split_columns:
                varying[varying_count] = j
                varying_count += _is_varying(rows[j], indices)
            even_count = len(indices)
            if varying_count:
                j = varying[int(uniforms[tree, node, 0] * varying_count)]
                origin, slope, even_count = _split_node(rows[j], indices, uniforms[tree, node, 1])
                forest.columns[tree, node], forest.origins[tree, node] = j, origin
                forest.slopes[tree, node] = slope
            ranges[2 * node, 0], ranges[2 * node, 1] = start, start + even_count
            ranges[2 * node + 1, 0], ranges[2 * node + 1, 1] = start + even_count, stop
            depths[2 * node] = depths[2 * node + 1] = depths[node] + (varying_count > 0)
        for leaf in range(LEAF_COUNT, 2 * LEAF_COUNT):
            depths[leaf] += _compute_expected_depth(ranges[leaf, 1] - ranges[leaf, 0])


@inline_kernel
def _is_varying(values: np.ndarray, indices: np.ndarray) -> bool:
    i = 1
    while i < len(indices) and values[indices[i]] == values[indices[0]]:
        i += 1
    return i < len(indices)


@inline_kernel
def _split_node(values: np.ndarray, indices: np.ndarray, fraction: float) -> tuple[float, float, int]:
    """Partition `indices` at `fraction` of their range, larger side first. Return origin, slope and its size."""
    low, high, upper_count = math.inf, -math.inf, 0
    for index in indices:
        low, high = min(low, values[index]), max(high, values[index])
    origin, slope = low, 1 / (fraction * (high - low))
    for index in indices:
        upper_count += (values[index] - origin) * slope > 1
    if 2 * upper_count > len(indices):
        origin, slope = high, 1 / ((1 - fraction) * (low - high))
    even_count = 0
    for i in range(len(indices)):
        index = indices[i]
        indices[i], indices[even_count] = indices[even_count], index
        even_count += not (values[index] - origin) * slope > 1
    return origin, slope, even_count


@inline_kernel
def _compute_expected_depth(n: int) -> float:
    """Return the mean number of splits that isolate one of n rows."""
    return 2 * (math.log(n - 1) + np.euler_gamma - (n - 1) / n) if n > 2 else max(n - 1.0, 0.0)


@kernel
def _add_depths(forest: IsolationForest, queries: QueryBatches, means: np.ndarray) -> None:
    """Add each query's mean depth to `means`. A batch descends as a unit until a split crosses its bounding box."""
    box, nodes = np.empty((len(queries.values), 2)), np.empty(WIDE_LANES, np.uint64)
    for batch in range(len(queries.offsets) - 1):
        start, stop = queries.offsets[batch], queries.offsets[batch + 1]
        compute_bounding_box(queries.values, start, stop, box)
        for tree in range(TREE_COUNT):
            columns, origins, slopes = forest.columns[tree], forest.origins[tree], forest.slopes[tree]
            common_node = 1
            while common_node < LEAF_COUNT:
                j, origin, slope = columns[common_node], origins[common_node], slopes[common_node]
                side = (box[j, 0] - origin) * slope > 1
                if side != ((box[j, 1] - origin) * slope > 1):
                    break
                common_node = 2 * common_node + side
            for lane in range(stop - start):
                nodes[lane] = common_node
            while nodes[0] < LEAF_COUNT:
                for lane in range(stop - start):
                    node = nodes[lane]
                    value = queries.values[columns[node], np.uint64(start + lane)]
                    nodes[lane] = node + node + np.uint64((value - origins[node]) * slopes[node] > 1)
            for lane in range(stop - start):
                means[start + lane] += forest.depths[tree, nodes[lane]] / TREE_COUNT
