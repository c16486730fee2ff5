"""The interface through which detectors get neighbors, whichever access path or executor finds them."""

from typing import Protocol

import numpy as np

from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import Metric
from ptreedb.search.queries import Queries


class PointSet(Protocol):
    """Distinct points, each of which represents one or more rows. The members are those of `SpatialTree`."""

    @property
    def points(self) -> np.ndarray: ...

    @property
    def counts(self) -> np.ndarray: ...

    @property
    def first_row(self) -> np.ndarray: ...

    @property
    def metric(self) -> Metric: ...

    @property
    def point_count(self) -> int: ...

    @property
    def row_count(self) -> int: ...


class NeighborGraph(Protocol):
    """Exact neighbor lists, nearest first and with ties in value order, whose points are indices into `point_set`."""

    @property
    def point_set(self) -> PointSet: ...

    def get_point_values(self) -> np.ndarray:
        """Return `point_set.points`, in the memory order that is fastest for reading whole points."""
        ...

    def find_nearest_points(self, queries: Queries, k: int, workers: ThreadPool) -> Neighbors:
        """Return each query's k nearest distinct points."""
        ...

    def find_nearest_rows(
        self, queries: Queries, k: int, workers: ThreadPool, ids: np.ndarray | None = None
    ) -> Neighbors:
        """Return the k nearest other rows of all queries, or of the ascending `ids`. A point repeats for each row."""
        ...


def take_points(graph: NeighborGraph, points: np.ndarray) -> np.ndarray:
    """Return the values of `points`, as a C-contiguous float64[d, *points.shape]."""
    values = graph.get_point_values()
    if values.flags.c_contiguous:
        return values.take(points, axis=1)
    return np.ascontiguousarray(np.moveaxis(values.T.take(points, axis=0), -1, 0))
