"""The neighbor index: selects an access path, runs its searches on threads, and caches the self-join."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.duplicates import expand_duplicates
from ptreedb.search.knn_kernel import SEARCH_PROGRESS_LABEL, Neighbors, Searcher
from ptreedb.search.planner import AccessPath, is_scan_cheaper, supports_scan
from ptreedb.search.queries import Queries, build_self_queries
from ptreedb.search.tree import SpatialTree
lazy from ptreedb.search.categories.index import (
    CategoryIndex,
    build_category_index,
    estimate_index_bytes,
    select_indexed_columns,
)
lazy from ptreedb.search.categories.knn import CategorySearcher
lazy from ptreedb.search.categories.range_count import count_in_categories
lazy from ptreedb.search.range_count import count_within
lazy from ptreedb.search.scan.kernels import ScanInput
lazy from ptreedb.search.scan.quantization import EncodedPoints, Grid, encode_points, encode_queries
lazy from ptreedb.search.scan.search import QuantizedScan

LISTS_PER_BATCH = 512
MIN_PARALLEL_TERMS = 1 << 23  # Below this, even brute force is faster than distributing the work.


@runtime_checkable
class BatchSearcher(Protocol):
    """An access path that searches each batch of queries independently: the tree or the category index."""

    def fill(self, output: Neighbors, queries: Queries, min_distance: float = 0.0) -> int: ...


class NeighborIndex:
    """A tree, with the structures and results that have been derived from it."""

    def __init__(self, tree: SpatialTree, forced_path: AccessPath | None = None) -> None:
        """`forced_path` overrides the choice between tree and scan, where both can search the queries."""
        self.tree, self.forced_path = tree, forced_path
        self.access_paths: dict[bool, AccessPath] = {}
        """The access path of the latest kNN search, by `Queries.is_self_query`."""
        self.cache: dict[Any, Any] = {}
        """Values that detectors derive from the tree and reuse in later calls."""
        self._self_neighbors: Neighbors | None = None
        self._category_index: CategoryIndex | None = None
        self._encoding: tuple[Grid, EncodedPoints] | None = None

    @property
    def point_set(self) -> SpatialTree:
        return self.tree

    @cached_property
    def self_queries(self) -> Queries:
        """All points of the tree, as queries."""
        return build_self_queries(self.tree)

    @cached_property
    def indexed_columns(self) -> np.ndarray:
        """The categorical columns that are searched through a category index."""
        has_text = self.tree.metric.is_categorical.any()
        return select_indexed_columns(self.tree) if has_text else np.empty(0, np.int64)

    def estimate_category_bytes(self) -> int:
        """Return the memory that a search needs for the category index."""
        column_count = len(self.indexed_columns)
        return estimate_index_bytes(self.tree, column_count) if column_count else 0

    def _get_category_index(self, workers: ThreadPool) -> CategoryIndex | None:
        if self._category_index is None and len(self.indexed_columns):
            self._category_index = build_category_index(self.tree, self.indexed_columns, workers)
        return self._category_index

    def plan_search(self, queries: Queries, k: int, workers: ThreadPool) -> BatchSearcher | QuantizedScan:
        """Return the cheapest access path for the k nearest points of `queries`. All return the same lists."""
        if category_index := self._get_category_index(workers):
            self.access_paths[queries.is_self_query] = AccessPath.CATEGORIES
            return CategorySearcher(category_index)
        scan = self._plan_scan(queries, k, workers)
        self.access_paths[queries.is_self_query] = AccessPath.SCAN if scan else AccessPath.TREE
        return scan or Searcher(self.tree, queries, k)

    def _plan_scan(self, queries: Queries, k: int, workers: ThreadPool) -> QuantizedScan | None:
        tree, is_forced = self.tree, self.forced_path is AccessPath.SCAN
        if self.forced_path is AccessPath.TREE or not supports_scan(tree, k):
            return None
        if not (is_forced or is_scan_cheaper(tree, queries, k, workers)):
            return None
        encoding = self._encoding or encode_points(tree.points, tree.metric.weights[0], workers)
        if encoding is None or not (is_forced or encoding[1].has_resolution()):
            return None
        grid, points = self._encoding = encoding
        encoded = points if queries.is_self_query else encode_queries(grid, queries.values, workers)
        if encoded is None:
            return None
        scan = ScanInput(
            points, encoded, queries.is_self_query, grid.weights, tree.metric.caps, grid.scale, k
        )
        return QuantizedScan(scan, workers)

    def count_rows_within(
        self,
        queries: Queries,
        ids: np.ndarray,
        radii: np.ndarray,
        workers: ThreadPool,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        """Count the rows within radii[i] of query ids[i]. A row of point p counts weights[p] >= 1 times."""
        tree, radii = self.tree, self.tree.metric.to_euclidean(radii)
        if weights is not None:
            tree = replace(tree, first_row=np.cumsum(np.append(0, tree.counts * weights)))
        if category_index := self._get_category_index(workers):
            category_index = category_index if weights is None else category_index.replace_counts(tree.counts)
            return count_in_categories(category_index, queries, ids, radii, workers)
        return count_within(tree, queries, ids, radii, workers)

    def get_point_values(self) -> np.ndarray:
        """Return the points (float64[d, n]), from the scan's row-major copy if there is one."""
        return self._encoding[1].rows.T if self._encoding else self.tree.points

    def has_searched(self, queries: Queries, k: int) -> bool:
        """Return whether the k nearest points of `queries` are cached."""
        cached = self._self_neighbors
        return queries is self.self_queries and cached is not None and cached.points.shape[1] >= k

    def find_nearest_points(self, queries: Queries, k: int, workers: ThreadPool) -> Neighbors:
        """Return each query's k nearest distinct points. The result for `self_queries` is cached and read-only."""
        if self._self_neighbors and self.has_searched(queries, k):
            return self._self_neighbors.truncate(k)
        search = self.plan_search(queries, k, workers)
        if isinstance(search, BatchSearcher):
            neighbors = self._search_batches(search, queries, k, workers)
        else:
            neighbors = search.find_nearest(queries.ids)
        neighbors = neighbors.convert_distances(self.tree.metric)
        if queries is self.self_queries:
            self._self_neighbors = neighbors
        return neighbors

    def _search_batches(
        self, searcher: BatchSearcher, queries: Queries, k: int, workers: ThreadPool
    ) -> Neighbors:
        offsets = np.concatenate([[0], np.cumsum(queries.sizes)])
        neighbors = Neighbors.allocate(offsets[-1], k)

        def search_range(start: int, stop: int) -> None:
            output = neighbors.select(slice(offsets[start], offsets[stop]))
            searcher.fill(output, queries.select_batches(slice(start, stop)))

        if int(offsets[-1]) * self.tree.points.size < MIN_PARALLEL_TERMS:
            searcher.fill(neighbors, queries)
        else:
            workers.map_adaptive(search_range, len(queries.batches), SEARCH_PROGRESS_LABEL)
        return neighbors

    def find_nearest_rows(
        self, queries: Queries, k: int, workers: ThreadPool, ids: np.ndarray | None = None
    ) -> Neighbors:
        """Return the k nearest other rows of all queries, or of the ascending `ids`. A point repeats for each row."""
        if ids is None or len(ids) == queries.values.shape[1]:
            neighbors = self.find_nearest_points(queries, k, workers)
        elif self._self_neighbors and self.has_searched(queries, k):
            neighbors = self._self_neighbors.select(ids).truncate(k)
        else:
            neighbors = self.find_nearest_points(queries.select_queries(ids), k, workers)
        return expand_duplicates(self.tree, queries, neighbors)

    def map_self_neighbors[Result](
        self, function: Callable[[Neighbors], Result], k: int, workers: ThreadPool
    ) -> list[Result]:
        """Apply `function` to batches of the nearest rows of `self_queries`, expanding one batch at a time."""
        neighbors = self.find_nearest_points(self.self_queries, k, workers)
        return map_neighbor_lists(
            lambda batch: function(expand_duplicates(self.tree, self.self_queries, batch)), neighbors, workers
        )


def map_neighbor_lists[Result](
    function: Callable[[Neighbors], Result], neighbors: Neighbors, workers: ThreadPool
) -> list[Result]:
    """Apply `function` to batches of `neighbors` in parallel. It is called at least once."""
    return workers.map_adaptive(
        lambda a, b: function(neighbors.select(slice(a * LISTS_PER_BATCH, b * LISTS_PER_BATCH))),
        len(neighbors.ids) // LISTS_PER_BATCH + 1,
        "Scoring",
    )
