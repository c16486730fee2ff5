"""Probes: the most central point of each cell in a region, which represents the cell in every search.

A probe's spacing is its mean distance to the five nearest other probes. The paper's Davg is derived from the cell size
instead, which is a poor estimate of distance in high-dimensional or correlated data.
"""

import math
from dataclasses import dataclass

import numpy as np

from ptreedb.detectors.cf.regions import MAX_SEED_ROWS, NO_REGION, Grid
from ptreedb.detectors.cf.subset import Subset, SubsetNeighbors
from ptreedb.detectors.interface import DetectorContext
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.simd import find_min_max
from ptreedb.search.metric import MAX_FLOAT, is_before
from ptreedb.search.queries import build_external_queries
from ptreedb.search.z_order import VALUES_PER_TASK

PROBE_NEIGHBOR_COUNT = 20
SPACING_NEIGHBOR_COUNT = 5
# The nearest probes of a small cluster are in other clusters, so a spacing is limited by its cell's radius.
MAX_SPACING_IN_RADII = 3.5
QUANTIZATION_STEPS = 2.0**20  # A cell's mean is summed in fixed point, which is exact in any order.
MIN_SPACING = 1e-300
RANK_BITS = 32


@dataclass(frozen=True)
class Probes:
    """The probes, in Z-order."""

    cells: np.ndarray  # int64[p]: the grid cell that each represents
    regions: np.ndarray  # int64[p], numbered from 0
    subset: Subset
    neighbors: SubsetNeighbors  # the nearest other probes
    median_spacing: float
    local_spacings: np.ndarray  # float64[p]
    spacings: np.ndarray  # float64[p]: the median of `local_spacings` in the probe's region


def select_probes(context: DetectorContext, grid: Grid, regions: np.ndarray) -> Probes:
    """Select a probe for each cell that is in a region, and compute the spacings."""
    cells, r = np.flatnonzero(regions != NO_REGION), context.parameters.r
    points, radii = np.empty(len(cells), np.int64), np.empty(len(cells))
    context.workers.map_ranges(
        lambda a, b: _find_central_points(grid, cells[a:b], points[a:b], radii[a:b]),
        len(cells),
        VALUES_PER_TASK // (4 * len(grid.points)) + 1,
    )
    subset = Subset(grid, points, context.workers)
    neighbors = subset.find_self_neighbors(PROBE_NEIGHBOR_COUNT)

    spacings = np.where(radii > 0, MAX_SPACING_IN_RADII * radii, r or np.inf)
    counts = grid.counts[points]
    is_dominated = (
        len(points) <= 2 and counts.sum() - counts.max() <= context.parameters.size_factor * counts.max()
    )
    if is_dominated and not radii.any() and not r:
        # The distance between two repeated values cannot also be the unit that it is measured in.
        spacings[:] = _compute_mode_spacing(context, grid, points[[counts.argmax()]])
    elif len(points) > 1:
        spacings = np.minimum(spacings, compute_row_means(neighbors.distances[:, :SPACING_NEIGHBOR_COUNT]))
    spacings, middle = spacings.clip(MIN_SPACING, MAX_FLOAT / 2), (len(points) - 1) // 2
    median = float(np.partition(spacings, middle)[middle])
    local_spacings, labels = np.maximum(spacings, r or median / 2), np.cumsum(regions[cells] == cells) - 1
    region_spacings = compute_group_quantiles(local_spacings, labels, 0.5)
    return Probes(cells, labels, subset, neighbors, median, local_spacings, region_spacings[labels])


def compute_row_means(values: np.ndarray) -> np.ndarray:
    """Return values.mean(axis=1) for short rows, without intermediate overflow."""
    return np.add.reduce(np.divide(values.T, values.shape[1], order="C"))


def compute_group_quantiles(values: np.ndarray, labels: np.ndarray, quantile: float) -> np.ndarray:
    """Return the lower `quantile` of `values` for each label. Every label from 0 to the maximum must occur."""
    order, sizes = np.argsort(values), np.bincount(labels)
    keys = np.sort(labels[order] << RANK_BITS | np.arange(len(order)))
    selected = keys[np.cumsum(sizes) - sizes + (quantile * (sizes - 1)).astype(np.int64)]
    return values[order[selected & (1 << RANK_BITS) - 1]]


def _compute_mode_spacing(context: DetectorContext, grid: Grid, probe: np.ndarray) -> float:
    """Return the distance from `probe` to the next point, times twice the fraction of rows that differ from it."""
    queries, _ = build_external_queries(context.tree, grid.points[:, probe])
    distance = context.graph.find_nearest_points(queries, 2, context.workers).distances[0, 1]
    return distance * (1 - grid.counts[probe[0]] / context.point_set.row_count) * 2


@kernel
def _find_central_points(grid: Grid, cells: np.ndarray, points: np.ndarray, radii: np.ndarray) -> None:
    """Find each cell's point nearest to its mean (ties in value order), and the maximum distance to the mean."""
    squares = np.empty(2 * MAX_SEED_ROWS)
    for position in range(len(cells)):
        cell = cells[position]
        start, stop = grid.offsets[cell], grid.offsets[cell + 1]
        counts, row_count = grid.counts[start:stop], grid.row_offsets[cell + 1] - grid.row_offsets[cell]
        for i in range(len(squares)):
            squares[i] = 0.0
        for j in range(len(grid.points)):
            values = grid.points[j, start:stop]
            low, high = find_min_max(values)
            if low < high:
                span, total = high - low, 0.0
                for i in range(len(values)):
                    total += np.rint((values[i] - low) / span * QUANTIZATION_STEPS) * counts[i]
                mean = total / (QUANTIZATION_STEPS * row_count) * span
                for i in range(len(values)):
                    difference = (values[i] - low - mean) * grid.weights[j]
                    squares[i] += difference * difference
        best, max_square = 0, squares[0]
        for i in range(1, stop - start):
            wins_tie = squares[i] == squares[best] and is_before(grid.points, start + i, start + best)
            best, max_square = (
                i if squares[i] < squares[best] or wins_tie else best,
                max(max_square, squares[i]),
            )
        points[position], radii[position] = start + best, math.sqrt(max_square)
