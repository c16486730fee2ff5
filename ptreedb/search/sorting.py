"""Multi-key sorting. Value order is lexicographic by column; detectors sample rows by their position in it."""

from collections.abc import Iterable

import numpy as np

from ptreedb.search.tree import SpatialTree


def argsort_points(tree: SpatialTree) -> np.ndarray:
    """Return the point indices of a single-group tree in value order."""
    return argsort_by_keys(tree.points)[0]


def argsort_by_keys(keys: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the lexicographic order by `keys`, NaN last. A key is consumed only if the previous keys leave ties.

    If ties remain, also return a non-decreasing class for each position in the order, equal for tied positions.
    """
    keys = iter(keys)
    first = next(keys)
    order = np.argsort(first)
    classes = np.zeros(len(order), np.int64)
    tied = _split_classes(np.arange(len(order)), classes, first[order])
    while len(tied) and (key := next(keys, None)) is not None:
        indices = order[tied]
        by_key = np.argsort(key[indices])
        # One sort of packed integers is several times faster than a stable sort by class.
        packed = np.sort(classes[tied][by_key].view(np.uint64) << 32 | np.arange(len(tied), dtype=np.uint64))
        indices = order[tied] = indices[by_key[(packed & 0xFFFFFFFF).view(np.int64)]]
        tied = _split_classes(tied, classes, key[indices])
    return order, classes if len(tied) else None


def _split_classes(positions: np.ndarray, classes: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Split `classes` where `key` changes, labeling each by its first position. Return the positions still tied."""
    labels, is_tied = classes[positions], np.zeros(len(positions) + 1, bool)
    is_tied[1:-1] = (labels[1:] == labels[:-1]) & ((key[1:] == key[:-1]) | np.isnan(key[:-1]))
    classes[positions] = np.maximum.accumulate(np.where(is_tied[:-1], 0, positions))
    return positions[is_tied[:-1] | is_tied[1:]]


def get_points_at(tree: SpatialTree, positions: np.ndarray) -> np.ndarray:
    """Return the points of the rows at `positions` in value order.

    After the first column, only the runs of tied points that contain one of the positions are sorted further.
    """
    order = np.argsort(tree.points[0])
    tied, runs = np.arange(len(order)), np.zeros(len(order), np.int64)
    for j, column in enumerate(tree.points):
        points = order[tied]
        if j:
            points = order[tied] = points[np.lexsort((column[points], runs))]
        values = column[points]
        runs = np.cumsum(np.append(False, (values[1:] != values[:-1]) | (runs[1:] != runs[:-1])))
        is_unresolved = np.bincount(runs) > 1
        targets = np.searchsorted(tied, _to_point_positions(tree, order, positions).ravel()).clip(
            max=len(runs) - 1
        )
        is_unresolved &= np.bincount(runs[targets], minlength=len(is_unresolved)) > 0
        tied, runs = tied[is_unresolved[runs]], runs[is_unresolved[runs]]
        if not len(tied):
            break
    return order[_to_point_positions(tree, order, positions)]


def _to_point_positions(tree: SpatialTree, order: np.ndarray, row_positions: np.ndarray) -> np.ndarray:
    """Convert positions among the rows to positions among the points, both in the given `order` of points."""
    if tree.point_count == tree.row_count:
        return row_positions
    return np.searchsorted(np.cumsum(tree.counts[order]), row_positions, side="right")
