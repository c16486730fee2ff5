"""The input and output of a detector. Each detector module defines `detect(context: DetectorContext) -> Scores`.

A detector scores distinct points, not rows: `context.point_set.counts` has each point's row count. Scores must
depend on the point values only, never on their order in the tree, which depends on the load order.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ptreedb.detectors.flags import ClusterSummary
from ptreedb.detectors.parameters import DetectorParameters
from ptreedb.detectors.registry import DetectorSpec
from ptreedb.errors import QueryError
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.graph import NeighborGraph, PointSet
from ptreedb.search.index import NeighborIndex, map_neighbor_lists
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.queries import Queries
from ptreedb.search.top_n import Cutoff
from ptreedb.search.tree import SpatialTree


class InsufficientDataError(QueryError):
    """The method needs more rows, or more distinct rows. With `per`, only the affected group is left unscored."""


@dataclass(frozen=True)
class DetectorContext:
    """The `queries` to score against `graph`.

    Self-queries require at least two points and k + 1 rows in the graph. External queries require k rows.
    """

    graph: NeighborGraph
    queries: Queries
    """The indexed points, or external queries if the method supports them. May be empty."""
    k: int
    detector: DetectorSpec
    parameters: DetectorParameters
    cutoff: Cutoff
    workers: ThreadPool
    incomplete: np.ndarray | None = None
    """Training rows that are not indexed because a value is missing: float64[d, m], NaN where missing."""
    reserve_neighbors: Callable[[int], None] = lambda neighbor_count: None
    """Accounts for neighbors that a pruned search retains, and raises if they exceed `memory_limit`."""

    @property
    def point_set(self) -> PointSet:
        return self.graph.point_set

    @property
    def index(self) -> NeighborIndex:
        """The index of all training rows, for range counts, pruning and caching. It exists only in memory."""
        if not isinstance(self.graph, NeighborIndex):
            raise TypeError(
                f"{self.detector.name} reads the index, so it must not declare partitioned_scoring."
            )
        return self.graph

    @property
    def is_self_join(self) -> bool:
        """Whether the queries are all points of an index, which then caches their lists."""
        return isinstance(self.graph, NeighborIndex) and self.queries is self.graph.self_queries

    @property
    def tree(self) -> SpatialTree:
        return self.index.tree

    @property
    def self_query_context(self) -> DetectorContext:
        """This context with all indexed points as the queries, and no cutoff."""
        return replace(self, queries=self.index.self_queries, cutoff=Cutoff())

    def find_nearest_rows(self) -> Neighbors:
        """Return each query's k nearest other rows, including its duplicates."""
        return self.graph.find_nearest_rows(self.queries, self.k, self.workers)

    def map_nearest_rows[Value](self, function: Callable[[Neighbors], Value]) -> list[Value]:
        """Apply `function` to batches of `find_nearest_rows()` in parallel. A self-join expands one batch at a time."""
        if self.is_self_join:
            return self.index.map_self_neighbors(function, self.k, self.workers)
        return map_neighbor_lists(function, self.find_nearest_rows(), self.workers)


@dataclass(frozen=True)
class Scores:
    """Higher scores are more outlying. NaN excludes a query from the result; infinity becomes the largest float."""

    values: np.ndarray  # float64[m]
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Method-specific result columns: numpy or Arrow arrays of length m."""
    notes: Sequence[str] = ()
    neighbors: Neighbors | None = None
    """The k nearest rows of the scored queries. If None, `values` covers all queries."""
    cluster_summary: ClusterSummary | None = None

    def select(self, indices: np.ndarray) -> Scores:
        """Return the scores at `indices`."""
        columns = {name: values.take(indices) for name, values in self.columns.items()}
        neighbors = self.neighbors and self.neighbors.select(indices)
        return replace(self, values=self.values[indices], columns=columns, neighbors=neighbors)


type ScoreFunction = Callable[[DetectorContext, Neighbors], Scores]
