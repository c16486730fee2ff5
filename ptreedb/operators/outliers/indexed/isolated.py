"""The index's list of isolated points: those with the largest k-distances at the build.

Boxes bound k-distances loosely in many columns. The list bounds them tightly: each listed point by its own distance,
and every other indexed row by the last one. An added row or a smaller k can only reduce a k-distance, and other
weights multiply it by at most their largest ratio to those of the build. A removed row voids the bounds near it.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ptreedb.operators.outliers.indexed.count_tree import ABSOLUTE_MARGIN, RELATIVE_MARGIN, widen_squares
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.index import NeighborIndex
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import Metric, compute_distances
from ptreedb.search.queries import Queries
from ptreedb.search.top_n import Cutoff, search_top_n
from ptreedb.search.tree import SpatialTree

LIST_SIZE, LIST_K = 256, 20
# The n-th score is expected to exceed the k-distance at rank RANKS_PER_RESULT_ROW * n + EXTRA_RANKS.
RANKS_PER_RESULT_ROW, EXTRA_RANKS = 3, 40
MAX_WEIGHT_RATIO = 1e50  # so that its square neither overflows nor underflows


class IsolatedPoints(NamedTuple):
    points: np.ndarray  # float64[d, m], by descending k-distance
    squares: np.ndarray  # float64: upper bounds on their squared k-distances under the query's weights
    estimates: np.ndarray  # float64: their likely k-distances under those weights
    unlisted_square: float  # the bound for every other indexed row

    @classmethod
    def from_stored(cls, points: np.ndarray, distances: np.ndarray, weight_ratios: np.ndarray) -> Self | None:
        """Return the list under weights that are `weight_ratios` times those of the build, if they are comparable."""
        if not 1 / MAX_WEIGHT_RATIO < (max_ratio := float(weight_ratios.max())) < MAX_WEIGHT_RATIO:
            return None
        with np.errstate(over="ignore"):
            squares = widen_squares(distances) * max_ratio**2 + ABSOLUTE_MARGIN
            return cls(points, squares, distances * np.median(weight_ratios), float(squares[-1]))

    def remove_rows(self, removed: np.ndarray, metric: Metric) -> IsolatedPoints:
        """Return the list with no bound for each point that may have had one of `removed` as a neighbor.

        A removed point stays listed, because it may have duplicates.
        """
        squares = self.squares.copy()
        for query in removed.T:
            distances = compute_distances(metric, query.reshape(-1, 1).copy(), self.points)
            squares[distances <= np.sqrt(squares)] = np.inf
        return self._replace(squares=squares)

    def estimate_cutoff(self, top: int) -> float | None:
        """Return a likely lower bound on the `top` scores that excludes every unlisted row, if there is one."""
        min_cutoff, last = math.sqrt(self.unlisted_square) * RELATIVE_MARGIN, len(self.estimates) - 1
        if not min_cutoff < self.estimates[min(2 * top, last)]:
            return None
        return max(min_cutoff, float(self.estimates[min(RANKS_PER_RESULT_ROW * top + EXTRA_RANKS, last)]))


def list_isolated_points(tree: SpatialTree, workers: ThreadPool) -> list[np.ndarray]:
    """Return the columns of the matrix `isolated`."""
    index = NeighborIndex(tree)
    points, distances = search_k_distances(index, index.self_queries, LIST_K, Cutoff(LIST_SIZE), workers)
    return [*tree.points[:, points], distances]


def search_k_distances(
    index: NeighborIndex, queries: Queries, k: int, cutoff: Cutoff, workers: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of the queries whose k-distance reaches `cutoff`, and those distances, in descending order."""

    def add_batch(batch: Neighbors) -> tuple[np.ndarray, np.ndarray]:
        cutoff.add_scores(batch.distances[:, -1], np.ones_like(batch.ids))
        return batch.ids.copy(), batch.distances[:, -1].copy()

    batches = [(np.empty(0, np.int64), np.empty(0))]
    if len(queries.batches):
        batches += search_top_n(index, queries, k, cutoff, add_batch, workers)
    ids, distances = map(np.concatenate, zip(*batches, strict=True))
    order = np.argsort(-distances)[: cutoff.top]
    return ids[order], distances[order]
