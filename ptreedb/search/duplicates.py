"""Converts lists of distinct points to lists of rows. The search runs once for each set of equal rows."""

from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import CACHE_LINE_BYTES, get_address, prefetch
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.graph import PointSet
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.queries import Queries
from ptreedb.search.tree import SpatialTree

LISTS_PER_TASK = 4096
PREFETCH_LISTS = 8


class RowLists(NamedTuple):
    """The k nearest other rows of m rows."""

    rows: np.ndarray  # int64[m, k]
    distances: np.ndarray  # float64[m, k]

    @classmethod
    def allocate(cls, m: int, k: int) -> RowLists:
        """Return uninitialized lists."""
        return cls(np.empty((m, k), np.int64), np.empty((m, k)))


def expand_duplicates(tree: PointSet, queries: Queries, neighbors: Neighbors) -> Neighbors:
    """Return lists of the same length that repeat each point once for each row, a self-query's duplicates first."""
    if tree.point_count == tree.row_count:
        return neighbors
    expanded = neighbors._replace(
        points=np.empty_like(neighbors.points), distances=np.empty_like(neighbors.distances)
    )
    _repeat_points(tree.first_row, queries.is_self_query, neighbors, expanded)
    return expanded


def list_neighbor_rows(
    tree: SpatialTree, neighbors: Neighbors, rowids: np.ndarray | None, workers: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's nearest other rows (int64[n, k]) and their distances, from the lists of all tree points.

    Rows are identified by `rowids`, or by position if it is None.
    """
    n, (point_count, k) = tree.row_count, neighbors.points.shape
    row_labels = np.arange(n, dtype=np.uint32) if rowids is None else rowids.astype(np.uint32)
    labels = tree.rows if rowids is None else row_labels[tree.rows]
    # Each point's first row is listed, and its other rows copy that list. If they are the majority, they copy it from
    # a compact array, so that the output is written in sequence.
    output = source = RowLists.allocate(n, k)
    indices, source_labels = tree.rows[tree.first_row[:-1]] if point_count < n else tree.rows, row_labels
    if 2 * point_count < n:
        source, source_labels = RowLists.allocate(point_count, k), row_labels[indices]
        indices = np.arange(point_count, dtype=np.uint32)
    row_indices = np.empty(n if point_count < n else 0, np.uint32)
    workers.map_ranges(
        lambda a, b: _list_first_rows(
            tree.first_row, tree.rows, labels, neighbors.select(slice(a, b)), indices, source, row_indices
        ),
        point_count,
        LISTS_PER_TASK,
    )
    workers.map_ranges(
        lambda a, b: _copy_lists(source, source_labels, row_indices[a:b], a, row_labels, output),
        len(row_indices),
        LISTS_PER_TASK,
    )
    return output.rows, output.distances


@kernel
def _repeat_points(first_row: np.ndarray, is_self_query: bool, source: Neighbors, target: Neighbors) -> None:
    for query in range(len(source.ids)):
        point, distance, rank = source.ids[query], 0.0, 0
        remaining = first_row[point + 1] - first_row[point] - 1 if is_self_query else 0
        for i in range(source.points.shape[1]):
            if remaining == 0:
                point, distance = np.int64(source.points[query, rank]), source.distances[query, rank]
                remaining, rank = first_row[point + 1] - first_row[point], rank + 1
            target.points[query, i], target.distances[query, i] = point, distance
            remaining -= 1


@inline_kernel
def _prefetch_list(lists: RowLists, index: int) -> None:
    size = lists.rows.strides[0]
    for offset in range(0, size + CACHE_LINE_BYTES - 1, CACHE_LINE_BYTES):
        prefetch(get_address(lists.rows) + np.int64(index) * size + min(offset, size - 1))
        prefetch(get_address(lists.distances) + np.int64(index) * size + min(offset, size - 1))


@kernel
def _list_first_rows(
    first_row: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    neighbors: Neighbors,
    indices: np.ndarray,
    output: RowLists,
    row_indices: np.ndarray,
) -> None:
    """Write the list of each point's first row at indices[point]. Set `row_indices`, unless empty, likewise."""
    for query in range(len(neighbors.ids)):
        _prefetch_list(output, indices[neighbors.ids[min(query + PREFETCH_LISTS, len(neighbors.ids) - 1)]])
        point = neighbors.ids[query]
        index, cursor, stop = indices[point], first_row[point] + 1, first_row[point + 1]
        distance, rank = 0.0, 0
        if len(row_indices):
            for row in rows[cursor - 1 : stop]:
                row_indices[row] = index
        for i in range(neighbors.points.shape[1]):
            if cursor == stop:
                neighbor, distance = neighbors.points[query, rank], neighbors.distances[query, rank]
                cursor, stop, rank = first_row[neighbor], first_row[neighbor + np.uint32(1)], rank + 1
            output.rows[index, i], output.distances[index, i] = labels[np.uint64(cursor)], distance
            cursor += 1


@kernel
def _copy_lists(
    source: RowLists,
    source_labels: np.ndarray,
    indices: np.ndarray,
    start: int,
    labels: np.ndarray,
    output: RowLists,
) -> None:
    """Give row start + i the list at indices[i], preceded by the row that it belongs to, and without itself."""
    is_in_place = len(source.rows) == len(output.rows)
    for position in range(len(indices)):
        ahead = min(position + PREFETCH_LISTS, len(indices) - 1)
        if not is_in_place or indices[ahead] != start + ahead:
            _prefetch_list(source, indices[ahead])
        index, row = indices[position], np.uint64(start + position)
        if is_in_place and index == row:
            continue
        label, previous, has_passed = np.int64(labels[row]), np.int64(source_labels[index]), False
        for i in range(output.rows.shape[1]):
            current = source.rows[index, i]
            has_passed |= previous == label
            output.rows[row, i], previous = current if has_passed else previous, current
            output.distances[row, i] = source.distances[index, i]
