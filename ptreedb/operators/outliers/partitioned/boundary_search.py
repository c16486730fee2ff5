"""Extends a neighbor search across partition boundaries, which makes its lists exact.

A query's list from its partition bounds its k-distance. The query then searches each other partition whose bounding box
is within that bound, nearest first. Each result is merged into the list, which tightens the bound.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ptreedb.operators.outliers.partitioned.trees import Forest
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.duplicates import expand_duplicates
from ptreedb.search.knn_kernel import Neighbors, Searcher
from ptreedb.search.metric import Metric, compute_distance, is_before
from ptreedb.search.queries import Queries, build_external_queries
from ptreedb.search.tree import SpatialTree

ROUNDING_FACTOR = 1 + 1e-9  # A mean of equal distances can round up.
ABSOLUTE_ERROR = 1e-150  # The square of a smaller difference can underflow.


@dataclass(frozen=True)
class GatheredPoints:
    """A `PointSet` of the points that some neighbor lists refer to, from any partitions."""

    points: np.ndarray  # float64[d, point_count]
    counts: np.ndarray  # int64: the number of rows that each point represents
    metric: Metric

    @cached_property
    def first_row(self) -> np.ndarray:
        return np.cumsum(np.append(0, self.counts))

    @property
    def point_count(self) -> int:
        return len(self.counts)

    @property
    def row_count(self) -> int:
        return int(self.first_row[-1])


@dataclass(frozen=True)
class PrecomputedGraph:
    """A `NeighborGraph` of exact lists for `queries`. Their points, and the ids of self queries, index `point_set`."""

    point_set: GatheredPoints
    queries: Queries
    neighbors: Neighbors
    global_ids: np.ndarray  # int64: of each point, as in `Forest`
    block_ids: np.ndarray  # int64: each list's query id in its block

    def get_point_values(self) -> np.ndarray:
        return self.point_set.points

    def find_nearest_points(self, queries: Queries, k: int, workers: ThreadPool) -> Neighbors:
        return self.neighbors.truncate(k)

    def find_nearest_rows(
        self, queries: Queries, k: int, workers: ThreadPool, ids: np.ndarray | None = None
    ) -> Neighbors:
        neighbors = self.neighbors
        if ids is not None:
            neighbors = neighbors.select(np.flatnonzero(np.isin(neighbors.ids, ids)))
        return expand_duplicates(self.point_set, queries, neighbors.truncate(k))


class _PointPool(NamedTuple):
    points: np.ndarray
    counts: np.ndarray
    global_ids: np.ndarray

    @classmethod
    def from_tree(cls, tree: SpatialTree, points: np.ndarray, first_global_id: int) -> _PointPool:
        return cls(tree.points.take(points, axis=1), tree.get_counts(points), points + first_global_id)


def refine_neighbors(
    forest: Forest,
    partition: int,
    tree: SpatialTree,
    queries: Queries,
    neighbors: Neighbors,
    lists_rows: bool,
    cutoff: float = 0.0,
) -> PrecomputedGraph:
    """Make `neighbors`, found in the `tree` of `partition`, exact. They list rows, or else distinct points.

    A query is dropped once its k-distance is known to be below `cutoff`.
    """
    ids, k, is_self_query = neighbors.ids, neighbors.points.shape[1], queries.is_self_query
    neighbors, used = _renumber_points(neighbors, is_self_query, tree.point_count)
    pool = _PointPool.from_tree(tree, used, forest.first_global_ids[partition])
    values, radii = (
        queries.values.take(ids, axis=1),
        neighbors.distances[:, -1],
    )  # `radii` shrinks with each merge.
    for other in _find_nearby_partitions(forest, partition, values, radii.max(initial=0)):
        intersects = np.empty(len(ids), bool)
        _mark_intersecting(
            forest.metric, forest.low[other], forest.high[other], values, neighbors, cutoff, intersects
        )
        if not intersects.any():
            continue
        other_tree, targets = forest.open_tree(other), np.flatnonzero(intersects)
        external, order = build_external_queries(other_tree, values.take(targets, axis=1))
        targets, candidates = targets[order], Neighbors.allocate(len(targets), k)
        Searcher(other_tree, external, k, radii[targets]).fill(candidates, external)
        candidates = candidates.select(
            np.flatnonzero(candidates.distances[:, 0] <= radii[targets[candidates.ids]])
        )
        if lists_rows:
            candidates = expand_duplicates(other_tree, external, candidates)
        candidates, used = _renumber_points(candidates, False, other_tree.point_count)
        candidates.points[:] += len(pool.counts)
        added = _PointPool.from_tree(other_tree, used, forest.first_global_ids[other])
        pool = _PointPool(*(np.concatenate(pair, axis=-1) for pair in zip(pool, added, strict=True)))
        _merge_lists(pool.points, is_self_query, neighbors, targets[candidates.ids], candidates)
        if len(pool.counts) > 2 * neighbors.points.size:
            neighbors, used = _renumber_points(neighbors, is_self_query, len(pool.counts))
            pool = _PointPool(*(array.take(used, axis=-1) for array in pool))
    if not (is_retained := radii * ROUNDING_FACTOR >= cutoff).all():
        neighbors, ids = neighbors.select(np.flatnonzero(is_retained)), ids[is_retained]
    counts = (
        np.ones_like(pool.counts) if lists_rows else pool.counts
    )  # Lists of rows already repeat duplicates.
    queries = queries._replace(values=pool.points) if is_self_query else queries
    return PrecomputedGraph(
        GatheredPoints(pool.points, counts, tree.metric), queries, neighbors, pool.global_ids, ids
    )


def _renumber_points(
    neighbors: Neighbors, is_self_query: bool, point_count: int
) -> tuple[Neighbors, np.ndarray]:
    """Number the points that `neighbors` refers to consecutively. Also return their previous numbers."""
    is_used, new_numbers = np.zeros(point_count, bool), np.empty(point_count, np.uint32)
    is_used[neighbors.points] = True
    if is_self_query:
        is_used[neighbors.ids] = True
    used = np.flatnonzero(is_used)
    new_numbers[used] = np.arange(len(used))
    ids = new_numbers[neighbors.ids].astype(np.int64) if is_self_query else neighbors.ids
    return neighbors._replace(ids=ids, points=new_numbers.take(neighbors.points)), used


@np.errstate(over="ignore", invalid="ignore")
def _find_nearby_partitions(forest: Forest, partition: int, values: np.ndarray, radius: float) -> list[int]:
    """Return the other partitions within `radius` of the bounding box of `values`, nearest first."""
    low, high = values.min(axis=1, initial=np.inf), values.max(axis=1, initial=-np.inf)
    distances = np.fmax(np.maximum(forest.low - high, low - forest.high) * forest.metric.weights, 0).max(
        axis=1
    )
    is_near = (distances <= radius * ROUNDING_FACTOR + ABSOLUTE_ERROR) | (radius > 1 / ABSOLUTE_ERROR)
    is_near &= np.diff(forest.first_global_ids) > 0
    return [other for other in np.argsort(distances).tolist() if is_near[other] and other != partition]


@kernel
def _mark_intersecting(
    metric: Metric,
    low: np.ndarray,
    high: np.ndarray,
    values: np.ndarray,
    neighbors: Neighbors,
    cutoff: float,
    out: np.ndarray,
) -> None:
    """Set out[q] if query values[:, q] has a k-distance of at least `cutoff`, and the box [low, high] within it."""
    nearest, weights = np.empty((len(low), 1)), metric.weights[0]
    for query in range(len(out)):
        radius = neighbors.distances[query, -1] * ROUNDING_FACTOR
        for j in range(len(low)):
            nearest[j, 0] = min(max(values[j, query], low[j]), high[j])
        out[query] = (
            radius >= cutoff and compute_distance(weights, metric.caps, values, query, nearest, 0) <= radius
        )


@kernel
def _merge_lists(
    pool: np.ndarray, is_self_query: bool, neighbors: Neighbors, targets: np.ndarray, candidates: Neighbors
) -> None:
    """Merge list i of `candidates` into list targets[i]. Ties are in value order, after a query's duplicates."""
    k = neighbors.points.shape[1]
    points, distances = np.empty(k, np.uint32), np.empty(k)
    for source in range(len(targets)):
        query, left = targets[source], 0
        for i in range(k):
            points[i], distances[i] = neighbors.points[query, i], neighbors.distances[query, i]
        for i in range(k):
            point, distance = candidates.points[source, i - left], candidates.distances[source, i - left]
            is_duplicate = is_self_query and points[left] == neighbors.ids[query]
            if distances[left] < distance or (
                distances[left] == distance and (is_duplicate or is_before(pool, points[left], point))
            ):
                point, distance, left = points[left], distances[left], left + 1
            neighbors.points[query, i], neighbors.distances[query, i] = point, distance
