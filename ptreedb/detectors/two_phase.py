"""Two-phase clustering: k-means in which a distant row starts a new cluster, then a split of the centers' MST.

The longest MST edge is removed. The rows on the side with fewer centers (on a tie, fewer rows) score its length, and
all others score 0, so some rows are always flagged. Rows are processed in value order.
After Jiang, Tseng and Su, Pattern Recognition Letters 22, 2001.
"""

import math

import numpy as np

from ptreedb.detectors.algorithms.clustering import (
    ScaledPoints,
    choose_cluster_count,
    compute_squared_distance,
    find_nearest_center,
)
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.runtime.jit import inline_kernel, kernel

MAX_CENTER_GROWTH = 4  # The ratio of the maximum to the initial number of centers.
MAX_ITERATIONS = 10
POINTS_PER_BATCH = 1 << 15


@np.errstate(over="ignore")
def detect(context: DetectorContext) -> Scores:
    scaled, count = ScaledPoints.from_tree(context.tree, context.workers), choose_cluster_count(context)
    seeds = np.random.default_rng(context.parameters.seed).choice(len(scaled.points), count, replace=False)
    centers, labels = scaled.points[seeds], np.empty(0, np.int64)
    for _ in range(MAX_ITERATIONS):
        previous_labels = labels
        centers = _update_centers(scaled, centers, MAX_CENTER_GROWTH * count)
        labels, sizes, centers = scaled.compute_centers(scaled.assign_to_centers(centers, context.workers)[0])
        if np.array_equal(labels, previous_labels):
            break

    sides, length = _split_at_longest_edge(centers)
    is_outlier = np.isin(labels, min(sides, key=lambda side: (len(side), sizes[side].sum())))
    return scaled.build_scores(np.where(is_outlier, length, 0.0), is_outlier, labels)


def _update_centers(scaled: ScaledPoints, initial: np.ndarray, max_count: int) -> np.ndarray:
    """Return the centers after one pass over all rows."""
    centers, weights, count = (
        np.empty((max_count + 1, initial.shape[1])),
        np.ones(max_count + 1),
        len(initial),
    )
    centers[:count], squares = initial, np.empty((max_count + 1, max_count + 1))
    for start in range(0, len(scaled.points), POINTS_PER_BATCH):
        batch = slice(start, start + POINTS_PER_BATCH)
        count = _insert_points(scaled.points[batch], scaled.counts[batch], centers, weights, squares, count)
    return centers[:count]


def _split_at_longest_edge(centers: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Return the two sides and the edge's length. Prim's algorithm completes one side before it adds that edge."""
    distances, order, lengths = np.full(len(centers), np.inf), [0], []
    while len(order) < len(centers):
        distances = np.minimum(distances, np.linalg.norm(centers - centers[order[-1]], axis=1))
        distances[order] = np.inf
        order.append(int(distances.argmin()))
        lengths.append(distances.min())
    return np.split(np.array(order), [np.argmax(lengths) + 1]), max(lengths)


@kernel
def _insert_points(
    points: np.ndarray,
    counts: np.ndarray,
    centers: np.ndarray,
    weights: np.ndarray,
    squares: np.ndarray,
    count: int,
) -> int:
    """Assign each row to a center or make it a new one, and return the new `count` of centers.

    `squares` holds the squared distances between centers. When `centers` is full, the closest two are merged.
    """
    for center in range(count):
        _update_squares(centers, center, count, squares)
    first, second = _find_closest_pair(squares, count)
    for i in range(len(points)):
        for remaining_count in range(counts[i], 0, -1):
            nearest, square = find_nearest_center(points[i], centers[:count])
            if square <= squares[first, second]:
                weights[nearest] += remaining_count
                break
            _set_center(centers, weights, count, points[i], 1.0)
            count += 1
            _update_squares(centers, count - 1, count, squares)
            first, second = _find_closest_pair(squares, count)
            if count == len(centers):
                count, weights[first] = count - 1, weights[first] + weights[second]
                for j in range(centers.shape[1]):
                    centers[first, j] += (
                        (centers[second, j] - centers[first, j]) * weights[second] / weights[first]
                    )
                _set_center(centers, weights, second, centers[count], weights[count])
                _update_squares(centers, first, count, squares)
                _update_squares(centers, second, count, squares)
                first, second = _find_closest_pair(squares, count)
    return count


@inline_kernel
def _set_center(
    centers: np.ndarray, weights: np.ndarray, center: int, point: np.ndarray, weight: float
) -> None:
    weights[center] = weight
    for j in range(len(point)):
        centers[center, j] = point[j]


@inline_kernel
def _update_squares(centers: np.ndarray, center: int, count: int, squares: np.ndarray) -> None:
    for other in range(count):
        squares[center, other] = squares[other, center] = compute_squared_distance(
            centers[center], centers[other]
        )


@inline_kernel
def _find_closest_pair(squares: np.ndarray, count: int) -> tuple[int, int]:
    pair, min_square = (0, 0), math.inf
    for first in range(count):
        for second in range(first + 1, count):
            if squares[first, second] < min_square:
                pair, min_square = (first, second), squares[first, second]
    return pair
