"""The exact distance, and the order that breaks its ties.

A distance is sqrt(Σ min(w_j·|x_j - y_j|, cap_j)²) in float64, summed in column order. Values are subtracted before
they are weighted and are never centered, so neither a large offset nor one extreme value breaks a tie by rounding.
A column in which the query is NaN is missing and is skipped.

Under the cosine metric, the points have unit length, so 1 - cos is half the square of that Euclidean distance. Searches
run on Euclidean distances, and `NeighborIndex` converts their input and output.
"""

import math
import sys
from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel

MAX_FLOAT = sys.float_info.max
MAX_COSINE_RADIUS = 4.0  # Exceeds every cosine distance, including its rounding error.
OVERFLOW_SCALE = 2.0**-600


class Metric(NamedTuple):
    """The weight and the maximum contribution of each column."""

    weights: np.ndarray  # float64[groups, d]
    caps: np.ndarray  # float64[d]: the maximum weighted difference; infinite if there is none
    is_categorical: (
        np.ndarray
    )  # bool[d]: the column holds dictionary codes, and any mismatch counts as its cap
    is_cosine: bool = False

    @classmethod
    def from_weights(cls, weights: np.ndarray) -> Metric:
        """Return a metric over numeric columns. weights: float64[d], or float64[groups, d]."""
        d = np.shape(weights)[-1]
        return cls(np.array(weights, np.float64, ndmin=2), np.full(d, np.inf), np.zeros(d, bool))

    def from_euclidean(self, distances: np.ndarray) -> np.ndarray:
        """Convert Euclidean `distances` to this metric's."""
        return distances * distances / 2 if self.is_cosine else distances

    def to_euclidean(self, distances: np.ndarray) -> np.ndarray:
        """Return the largest Euclidean distances that convert to at most the non-negative `distances`."""
        if not self.is_cosine:
            return distances
        distances = np.minimum(distances, MAX_COSINE_RADIUS)
        roots = np.sqrt(2 * distances)
        return np.where(self.from_euclidean(roots) > distances, np.nextafter(roots, 0), roots)


def compute_distances(metric: Metric, query: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distances from `query` (float64[d, 1]) to `points` (float64[d, n]), under a single-group metric."""
    distances = np.empty(points.shape[1])
    _fill_distances(metric.weights[0], metric.caps, query, points, distances)
    return metric.from_euclidean(distances)


@kernel
def _fill_distances(
    weights: np.ndarray, caps: np.ndarray, query: np.ndarray, points: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(out)):
        out[i] = compute_distance(weights, caps, query, 0, points, i)


@inline_kernel
def compute_squared_term(x: float, y: float, weight: float, cap: float) -> float:
    """Return one column's term of a squared distance."""
    difference = (x - y) * weight
    return min(difference * difference, cap * cap)


@inline_kernel
def finish_distance(
    square: float,
    weights: np.ndarray,
    caps: np.ndarray,
    queries: np.ndarray,
    query: int,
    points: np.ndarray,
    point: int,
) -> float:
    """Return the distance from queries[:, query] to points[:, point], given its `square`, which may have overflowed."""
    if square <= MAX_FLOAT:
        return math.sqrt(square)
    square = 0.0
    for j in range(len(queries)):
        if not np.isnan(queries[j, query]):
            x, y = queries[j, query] * OVERFLOW_SCALE, points[j, point] * OVERFLOW_SCALE
            square += compute_squared_term(x, y, weights[j], caps[j] * OVERFLOW_SCALE)
    return min(math.sqrt(square) / OVERFLOW_SCALE, MAX_FLOAT)


@inline_kernel
def compute_distance(
    weights: np.ndarray, caps: np.ndarray, queries: np.ndarray, query: int, points: np.ndarray, point: int
) -> float:
    """Return the distance from queries[:, query] to points[:, point]."""
    square = 0.0
    for j in range(len(queries)):
        if not np.isnan(queries[j, query]):
            square += compute_squared_term(queries[j, query], points[j, point], weights[j], caps[j])
    return finish_distance(square, weights, caps, queries, query, points, point)


@inline_kernel
def is_before(points: np.ndarray, left: int, right: int) -> bool:
    """Return whether point `left` precedes point `right` in value order, which is lexicographic by column."""
    for j in range(len(points)):
        if points[j, left] != points[j, right]:
            return points[j, left] < points[j, right]
    return False
