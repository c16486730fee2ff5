"""Weighted k-means, whose result does not depend on the thread count: sums are taken over fixed blocks of points.

Seeding is greedy k-means++ (Arthur and Vassilvitskii, SODA 2007). The iterations are Lloyd's, and skip each point whose
distance bounds prove its label (Hamerly, SDM 2010). The random draws and the stopping rule are scikit-learn's, and so
are the labels, except for rounding and that an empty cluster keeps its center.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.algorithms.clustering import ScaledPoints
from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import FLOAT64_LANES
from ptreedb.runtime.threads import ThreadPool

MAX_ITERATIONS = 300
TOLERANCE = 1e-4  # For the squared shifts of the centers, relative to the mean variance of a column.
MIN_BLOCK_POINTS, MAX_BLOCK_COUNT = 8192, 32


class Assignment(NamedTuple):
    """The state of each point."""

    labels: np.ndarray  # int64[n]; -1 before the first iteration
    margins: np.ndarray  # float64[n]: a lower bound on how much farther every other center is than its own


def fit_k_means(scaled: ScaledPoints, cluster_count: int, seed: int, workers: ThreadPool) -> np.ndarray:
    """Return the cluster of each point: int64[n]."""
    points, counts = scaled.points, scaled.counts
    n, d = points.shape
    size = max(MIN_BLOCK_POINTS, math.ceil(n / MAX_BLOCK_COUNT))
    blocks = [slice(start, start + size) for start in range(0, n, size)]
    centers = _seed_centers(scaled, cluster_count, np.random.RandomState(seed % 2**32), blocks, workers)
    variance = (
        np.einsum("ij,ij->", points, points) / n - np.square(np.einsum("ij->j", points) / n).sum()
    ) / d
    assignment = Assignment(np.full(n, -1), np.zeros(n))
    sums = np.zeros((len(blocks), cluster_count, d + 1))  # The last column has the row counts.

    def assign_points(centers: np.ndarray, shifts: np.ndarray) -> int:
        tiles, (second, largest) = _tile_centers(centers), np.sort(np.append(shifts, 0))[-2:]
        losses = shifts + np.where(shifts == largest, second, largest)

        def assign_block(index: int) -> int:
            block = blocks[index]
            state = Assignment(assignment.labels[block], assignment.margins[block])
            return _assign_block(points[block], counts[block], tiles, losses, state, sums[index])

        return sum(workers.map(assign_block, range(len(blocks))))

    assign_points(centers, np.zeros(cluster_count))
    for _ in range(MAX_ITERATIONS):
        totals = sums.sum(axis=0)
        means = np.divide(totals[:, :-1], totals[:, -1:], out=centers.copy(), where=totals[:, -1:] > 0)
        centers, squared_shifts = means, np.square(means - centers).sum(axis=1)
        moved_count = assign_points(centers, np.sqrt(squared_shifts))
        if not moved_count or squared_shifts.sum() <= TOLERANCE * variance:
            break
    return assignment.labels


def _seed_centers(
    scaled: ScaledPoints, count: int, rng: np.random.RandomState, blocks: list[slice], workers: ThreadPool
) -> np.ndarray:
    """Draw each center by squared distance to the earlier ones, as the best of a few trials."""
    points, counts = scaled.points, scaled.counts
    trial_count = min(2 + int(math.log(count)), FLOAT64_LANES)
    squares, trial_squares = np.full(len(points), math.inf), np.empty((trial_count, len(points)))
    row_stops = np.cumsum(counts)
    trials, chosen = row_stops.searchsorted([int(rng.uniform() * row_stops[-1])], side="right"), []

    def try_centers(tiles: np.ndarray, trial_count: int) -> np.ndarray:
        """Return the weighted sum of squares in each block after adding each trial: float64[blocks, trials]."""
        potentials = np.empty((len(blocks), FLOAT64_LANES))
        workers.map(
            lambda index: _try_centers(
                points,
                counts,
                *blocks[index].indices(len(points))[:2],
                tiles,
                squares,
                trial_squares[:trial_count],
                potentials[index],
            ),
            range(len(blocks)),
        )
        return potentials[:, :trial_count]

    def find_point(cumulative: np.ndarray, target: float) -> int:
        index = int(cumulative[:-1].searchsorted(target))
        block, remainder = blocks[index], target - (cumulative[index - 1] if index else 0)
        return block.start + int(np.cumsum(squares[block] * counts[block])[:-1].searchsorted(remainder))

    while True:
        potentials = try_centers(_tile_centers(points[trials]), len(trials))
        chosen.append(trials[best := potentials.sum(axis=0).argmin()])
        if len(chosen) == count:
            return points[chosen]
        squares[:], cumulative = trial_squares[best], np.cumsum(potentials[:, best])
        trials = np.array(
            [find_point(cumulative, each * cumulative[-1]) for each in rng.uniform(size=trial_count)]
        )


def _tile_centers(centers: np.ndarray) -> np.ndarray:
    """Return float64[tiles, d * FLOAT64_LANES], with a center in each lane. The other lanes are infinitely far."""
    padded = np.full((-(-len(centers) // FLOAT64_LANES) * FLOAT64_LANES, centers.shape[1]), math.inf)
    padded[: len(centers)] = centers
    tiles = padded.reshape(-1, FLOAT64_LANES, centers.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(tiles).reshape(len(tiles), -1)


@inline_kernel
def _compute_squares(point: np.ndarray, tile: np.ndarray) -> simd.Lanes:
    """Return the squared distances from `point` to the centers of `tile`."""
    squares = simd.splat_float64(0.0)
    for j in range(len(point)):
        differences = simd.subtract(simd.load_float64(tile, j * FLOAT64_LANES), point[j])
        squares = simd.add(squares, simd.multiply(differences, differences))
    return squares


@kernel
def _try_centers(
    points: np.ndarray,
    counts: np.ndarray,
    start: int,
    stop: int,
    tiles: np.ndarray,
    squares: np.ndarray,
    trial_squares: np.ndarray,
    potentials: np.ndarray,
) -> None:
    """Set trial_squares[t, i] to the minimum of squares[i] and the square to center t, and sum them by weight."""
    scratch, totals, tile = np.empty(FLOAT64_LANES), simd.splat_float64(0.0), tiles[0]
    for i in range(simd.to_unsigned(start), simd.to_unsigned(stop)):
        nearest = simd.minimum(_compute_squares(points[i], tile), squares[i])
        totals = simd.add(totals, simd.multiply(nearest, float(counts[i])))
        simd.store(scratch, 0, nearest)
        for trial in range(len(trial_squares)):
            trial_squares[trial, i] = scratch[trial]
    simd.store(potentials, 0, totals)


@kernel
def _assign_block(
    points: np.ndarray,
    counts: np.ndarray,
    tiles: np.ndarray,
    losses: np.ndarray,
    assignment: Assignment,
    sums: np.ndarray,
) -> int:
    """Update `assignment` and `sums`, and return how many labels changed. A margin falls by `losses[label]`."""
    labels, margins = assignment
    squares = np.empty(len(tiles) * FLOAT64_LANES)
    pending, pending_count = np.empty(len(points), np.uint32), 0
    for i in range(len(points)):
        margins[i] -= losses[labels[i]]
        pending[pending_count] = i
        pending_count += margins[i] <= 0
    moved_count = 0
    for position in range(pending_count):
        i = pending[position]
        point = points[i]
        for tile in range(len(tiles)):
            simd.store(squares, tile * FLOAT64_LANES, _compute_squares(point, tiles[tile]))
        nearest, first, second = 0, math.inf, math.inf
        for center in range(len(losses)):
            nearest = center if squares[center] < first else nearest
            first, second = min(first, squares[center]), min(second, max(first, squares[center]))
        margins[i] = math.sqrt(second) - math.sqrt(first)
        if nearest != labels[i]:
            if labels[i] >= 0:
                _add_point(sums[labels[i]], point, -counts[i])
            _add_point(sums[nearest], point, counts[i])
            labels[i], moved_count = nearest, moved_count + 1
    return moved_count


@inline_kernel
def _add_point(sums: np.ndarray, point: np.ndarray, count: int) -> None:
    for j in range(len(point)):
        sums[j] += point[j] * count
    sums[len(point)] += count
