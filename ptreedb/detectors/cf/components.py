"""Connected components of points that are within each other's radius: clusters of probes, and groups of outliers."""

import numpy as np

from ptreedb.detectors.algorithms.union_find import find_root
from ptreedb.detectors.cf.regions import Grid
from ptreedb.detectors.cf.subset import Subset, SubsetNeighbors
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import is_before

OUTLIER_NEIGHBOR_COUNT = 6
MAX_ALL_PAIRS_COUNT = 48


def find_components(neighbors: SubsetNeighbors, radii: np.ndarray) -> np.ndarray:
    """Return each point's component. Components are numbered from 0, in the order of their first points."""
    labels = np.arange(len(radii))
    _label_components(neighbors, radii, labels)
    return labels


@kernel
def _label_components(neighbors: SubsetNeighbors, radii: np.ndarray, parents: np.ndarray) -> None:
    """Run union-find in `parents`. A parent never follows its child, so one pass converts parents to labels."""
    for point in range(len(radii)):
        root = find_root(parents, point)
        for rank in range(neighbors.indices.shape[1]):
            other = np.int64(neighbors.indices[point, rank])
            if neighbors.distances[point, rank] <= min(radii[point], radii[other]) and parents[other] != root:
                other_root = find_root(parents, int(other))
                parents[max(root, other_root)] = min(root, other_root)
                root = min(root, other_root)
    count = 0
    for point in range(len(radii)):
        is_root = parents[point] == point
        parents[point] = count if is_root else parents[parents[point]]
        count += is_root


def group_outliers(grid: Grid, points: np.ndarray, radii: np.ndarray, workers: ThreadPool) -> np.ndarray:
    """Return the group of each of the ascending `points`. Groups are numbered from 0, by descending size."""
    if len(points) < 2:
        return np.zeros(len(points), np.int64)
    order = np.arange(len(points))
    _sort_within_cells(grid.points, points, np.searchsorted(grid.offsets, points, side="right"), order)
    points, radii = points[order], radii[order]

    groups = _link_outliers(grid, points, radii, workers)
    by_size = np.argsort(-np.bincount(groups, grid.counts[points]), kind="stable")
    labels = np.empty(len(points), np.int64)
    labels[order] = np.argsort(by_size)[groups]
    return labels


def _link_outliers(grid: Grid, points: np.ndarray, radii: np.ndarray, workers: ThreadPool) -> np.ndarray:
    """Return the first point of each point's component.

    The neighbor lists of a dense component may contain no other point, so its representative is linked again.
    """
    groups, active = np.arange(len(points)), np.arange(len(points))
    while len(active) > 1:
        has_all_pairs = len(active) <= MAX_ALL_PAIRS_COUNT
        k = MAX_ALL_PAIRS_COUNT if has_all_pairs else OUTLIER_NEIGHBOR_COUNT
        neighbors = Subset(grid, points[active], workers).find_self_neighbors(k)
        labels = find_components(neighbors, radii[active])
        representatives, mapping = active[np.unique(labels, return_index=True)[1]], np.arange(len(points))
        mapping[active] = representatives[labels]
        groups = mapping[groups]
        if has_all_pairs or len(representatives) == len(active):
            break
        active = representatives[np.unique(labels[neighbors.distances[:, -1] <= radii[active]])]
    return groups


@kernel
def _sort_within_cells(values: np.ndarray, points: np.ndarray, cells: np.ndarray, order: np.ndarray) -> None:
    """Fill `order` by insertion sort of each cell's points by value, so that the load order has no effect."""
    for i in range(len(points)):
        index = i
        while (
            index and cells[index - 1] == cells[i] and is_before(values, points[i], points[order[index - 1]])
        ):
            order[index] = order[index - 1]
            index -= 1
        order[index] = i
