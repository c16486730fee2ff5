"""Scaled points in value order and cluster centers, for `cblof` and `two_phase`."""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.flags import ClusterSummary
from ptreedb.detectors.interface import DetectorContext, InsufficientDataError, Scores
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import is_before
from ptreedb.search.tree import SpatialTree

DEFAULT_CLUSTER_COUNT = 8
MIN_POINTS_PER_CLUSTER = 4
POINTS_PER_TASK = 4096
POINTS_PER_TILE = 64
POINTS_PER_BUCKET, PIVOT_OVERSAMPLING = 1 << 14, 16


class ScaledPoints(NamedTuple):
    """A tree's weighted points in value order, scaled by a power of two so that no square overflows."""

    points: np.ndarray  # float64[n, d]
    counts: np.ndarray  # int64[n]
    positions: np.ndarray  # int64[n]: the index in `points` of each tree point
    exponent: int  # A distance here times 2**exponent is the distance under the metric.

    @classmethod
    def from_tree(cls, tree: SpatialTree, workers: ThreadPool) -> ScaledPoints:
        order = _argsort_by_value(tree.points, workers)
        fractions, exponents = np.frexp(tree.metric.weights[0])
        spans = tree.nodes.high[0] - tree.nodes.low[0]
        exponent = int((np.frexp(spans)[1] + exponents)[spans > 0].max())
        shifts = np.where(spans > 0, exponents - exponent, 0)
        # The power of two is applied as two factors, because it may itself overflow.
        origin, halves = tree.points[:, order[len(order) // 2]], shifts // 2
        transforms = np.column_stack(
            [origin, fractions, np.ldexp(1.0, halves), np.ldexp(1.0, shifts - halves)]
        )
        points, positions = np.empty(tree.points.shape[::-1]), np.empty_like(order)
        positions[order] = np.arange(len(order))
        workers.map_ranges(
            lambda a, b: _scatter_points(tree.points, a, positions[a:b], transforms, points),
            len(order),
            POINTS_PER_TASK,
        )
        return cls(points, tree.counts[order], positions, exponent)

    def compute_centers(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Renumber the non-empty clusters by descending size. Return the new labels, the sizes and the means."""
        sums = np.zeros((labels.max() + 1, self.points.shape[1]))
        _sum_by_label(self.points, self.counts, labels, sums)
        sizes = np.bincount(labels, self.counts)
        order = np.argsort(-sizes, kind="stable")
        non_empty = order[: np.count_nonzero(sizes)]
        return np.argsort(order)[labels], sizes[non_empty], sums[non_empty] / sizes[non_empty, None]

    def assign_to_centers(
        self, centers: np.ndarray, workers: ThreadPool, fixed_labels: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's nearest center (the first on a tie) and the distance to it.

        A point whose entry in `fixed_labels` is an index of `centers` is assigned to that center instead.
        """
        labels = np.full(len(self.points), len(centers)) if fixed_labels is None else fixed_labels.copy()
        distances = np.empty(len(self.points))
        workers.map_ranges(
            lambda a, b: _assign_points(self.points[a:b], centers, labels[a:b], distances[a:b]),
            len(labels),
            POINTS_PER_TASK,
        )
        return labels, distances

    def build_scores(self, distances: np.ndarray, is_outlier: np.ndarray, labels: np.ndarray) -> Scores:
        """Convert per-point results to the tree's order and the metric's units."""
        summary = ClusterSummary(
            int(self.counts.sum()), int(self.counts[is_outlier].sum()), int(labels.max()) + 1
        )
        columns = {"is_outlier": is_outlier[self.positions], "cluster": labels[self.positions]}
        return Scores(np.ldexp(distances[self.positions], self.exponent), columns, cluster_summary=summary)


def _argsort_by_value(columns: np.ndarray, workers: ThreadPool) -> np.ndarray:
    """Return the value order. Buckets of the first column are sorted in parallel, and fit in the CPU cache."""
    sample = np.sort(columns[0, :: POINTS_PER_BUCKET // PIVOT_OVERSAMPLING])
    pivots = sample[PIVOT_OVERSAMPLING::PIVOT_OVERSAMPLING]
    buckets = pivots.searchsorted(columns[0]).astype(np.min_scalar_type(len(pivots)))
    order = np.argsort(buckets, kind="stable")

    def sort_bucket(indices: np.ndarray) -> None:
        indices[:] = indices[np.argsort(columns[0].take(indices))]
        _sort_tied_runs(columns, indices)

    workers.map(sort_bucket, filter(len, np.split(order, np.cumsum(np.bincount(buckets)))))
    return order


def choose_cluster_count(context: DetectorContext) -> int:
    """Return the `clusters` option, or a default that depends on the number of points."""
    requested, n = context.parameters.clusters, context.point_set.point_count
    if requested and requested > n:
        raise InsufficientDataError(
            f"clusters={requested} requires as many distinct rows, but there are {n:,}. Reduce clusters."
        )
    return requested or min(max(n // MIN_POINTS_PER_CLUSTER, 2), DEFAULT_CLUSTER_COUNT)


@inline_kernel
def compute_squared_distance(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for j in range(len(left)):
        total += (left[j] - right[j]) * (left[j] - right[j])
    return total


@inline_kernel
def find_nearest_center(point: np.ndarray, centers: np.ndarray) -> tuple[int, float]:
    """Return the nearest center (the first on a tie) and the squared distance to it."""
    nearest, min_square = 0, math.inf
    for center in range(len(centers)):
        square = compute_squared_distance(point, centers[center])
        nearest, min_square = center if square < min_square else nearest, min(min_square, square)
    return nearest, min_square


@kernel
def _sort_tied_runs(columns: np.ndarray, order: np.ndarray) -> None:
    """Merge sort each run of `order` that is equal in the first column, by the other columns."""
    scratch, start, others = np.empty_like(order), 0, columns[1:]
    for stop in range(1, len(order) + 1):
        if stop < len(order) and columns[0, order[stop]] == columns[0, order[start]]:
            continue
        size = 1
        while size < stop - start:
            for first in range(start, stop - size, 2 * size):
                _merge_runs(others, order[first : min(first + 2 * size, stop)], size, scratch)
            size *= 2
        start = stop


@inline_kernel
def _merge_runs(columns: np.ndarray, order: np.ndarray, split: int, scratch: np.ndarray) -> None:
    """Merge the sorted order[:split] and order[split:] in place."""
    for i in range(split):
        scratch[i] = order[i]
    left, right = 0, split
    while left < split:
        takes_right = right < len(order) and is_before(columns, order[right], scratch[left])
        order[left + right - split] = order[right] if takes_right else scratch[left]
        left, right = left + (not takes_right), right + takes_right


@kernel
def _scatter_points(
    columns: np.ndarray, start: int, positions: np.ndarray, transforms: np.ndarray, points: np.ndarray
) -> None:
    """Write point `start + i` of `columns` to points[positions[i]]. transforms[j] is an origin and three factors."""
    for first in range(0, len(positions), POINTS_PER_TILE):
        targets = positions[first : first + POINTS_PER_TILE]
        for j in range(len(columns)):
            values, transform = columns[j, start + first :], transforms[j]
            origin, a, b, c = transform[0], transform[1], transform[2], transform[3]
            for i in range(len(targets)):
                points[targets[i], j] = (values[i] - origin) * a * b * c


@kernel
def _assign_points(
    points: np.ndarray, centers: np.ndarray, labels: np.ndarray, distances: np.ndarray
) -> None:
    for i in range(len(points)):
        if labels[i] < len(centers):
            square = compute_squared_distance(points[i], centers[labels[i]])
        else:
            labels[i], square = find_nearest_center(points[i], centers)
        distances[i] = math.sqrt(square)


@kernel
def _sum_by_label(points: np.ndarray, counts: np.ndarray, labels: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(points)):
        for j in range(points.shape[1]):
            sums[labels[i], j] += points[i, j] * counts[i]
