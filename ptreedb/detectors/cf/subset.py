"""A neighbor index over a subset of the grid's points."""

from typing import NamedTuple

import numpy as np

from ptreedb.detectors.cf.regions import Grid, take_points
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.index import NeighborIndex
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import Metric
from ptreedb.search.queries import build_external_queries
from ptreedb.search.tree import build_tree

QUERIES_PER_TASK = 4096


class SubsetNeighbors(NamedTuple):
    """Each query's nearest points in a subset, by ascending distance, with ties in value order."""

    indices: np.ndarray  # uint32[m, k]: into `Subset.points`
    distances: np.ndarray  # float64[m, k]


class Subset:
    """Searches return k neighbors, or all points if there are fewer."""

    def __init__(self, grid: Grid, points: np.ndarray, workers: ThreadPool) -> None:
        self.grid, self.points, self.workers = grid, points, workers
        tree = build_tree(take_points(grid, points, workers), Metric.from_weights(grid.weights), workers)
        self._index = NeighborIndex(tree)

    def select(self, indices: np.ndarray) -> Subset:
        """Return the subset of the points at the ascending `indices`."""
        return (
            self
            if len(indices) == len(self.points)
            else Subset(self.grid, self.points[indices], self.workers)
        )

    def find_self_neighbors(self, k: int) -> SubsetNeighbors:
        """Return the nearest other points of each point in the subset."""
        index = self._index
        if len(self.points) == 1:
            return self._restore_order(Neighbors.allocate(1, 0), index.tree.rows)
        neighbors = index.find_nearest_points(index.self_queries, min(k, len(self.points) - 1), self.workers)
        return self._restore_order(neighbors, index.tree.rows)

    def find_nearest(self, points: np.ndarray, k: int) -> SubsetNeighbors:
        """Return the points in the subset that are nearest to each of the grid's `points`."""
        queries, order = build_external_queries(
            self._index.tree, take_points(self.grid, points, self.workers)
        )
        neighbors = self._index.find_nearest_points(queries, min(k, len(self.points)), self.workers)
        return self._restore_order(neighbors, order)

    def _restore_order(self, neighbors: Neighbors, order: np.ndarray) -> SubsetNeighbors:
        inverse = np.empty(len(order), np.int64)
        inverse[order] = np.arange(len(order))
        result = SubsetNeighbors(np.empty_like(neighbors.points), np.empty_like(neighbors.distances))

        def restore_range(start: int, stop: int) -> None:
            sources = inverse[start:stop]
            result.indices[start:stop] = self._index.tree.rows.take(neighbors.points.take(sources, axis=0))
            neighbors.distances.take(sources, axis=0, out=result.distances[start:stop], mode="clip")

        self.workers.map_ranges(restore_range, len(order), QUERIES_PER_TASK, QUERIES_PER_TASK)
        return result
