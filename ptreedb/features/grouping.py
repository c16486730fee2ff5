"""Assigns rows to the groups of `per`. NULL is an ordinary key."""

from collections.abc import Sequence

import numpy as np

from ptreedb.features.categories import UNKNOWN_CODE, Dictionary
from ptreedb.ptree import PTree
from ptreedb.storage import Snapshot


class Grouping:
    """Numbers the groups of the training rows in key order. `groups` is int64[row_count]."""

    def __init__(self, snapshot: Snapshot, rows: PTree, per: Sequence[str]) -> None:
        self.groups, self.group_count = np.zeros(rows.root_count, np.int64), 1
        self._levels: list[tuple[Dictionary, np.ndarray]] = []
        for column in map(snapshot.get_column, per):
            column.require_sortable("per")
            values = column.read(rows)
            dictionary = Dictionary(column.name, values)
            self.groups = self.groups * len(dictionary.values) + dictionary.encode(values)
            keys = np.arange(len(dictionary.values))
            if self._levels:
                keys, self.groups = np.unique(self.groups, return_inverse=True)
            self._levels.append((dictionary, keys))
            self.group_count = len(keys)

    def find_groups(self, snapshot: Snapshot, rows: PTree) -> np.ndarray:
        """Return the group of each of `rows` in any table, or `group_count` if no training row has its key."""
        groups, is_unknown = np.zeros(rows.root_count, np.int64), np.zeros(rows.root_count, bool)
        for dictionary, keys in self._levels:
            codes = dictionary.encode(snapshot.get_column(dictionary.name).read(rows))
            row_keys = groups * len(dictionary.values) + codes
            groups = np.minimum(np.searchsorted(keys, row_keys), len(keys) - 1)
            is_unknown |= (codes == UNKNOWN_CODE) | (keys[groups] != row_keys)
        return np.where(is_unknown, self.group_count, groups)


def sort_by_group(groups: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the stable argsort of `groups`, and each group's offset in it: int64[group_count + 1]."""
    order = np.argsort(groups.astype(np.min_scalar_type(group_count)), kind="stable")
    return order, np.concatenate([[0], np.cumsum(np.bincount(groups, minlength=group_count))])


def concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of range(starts[i], stops[i]) for all i."""
    sizes = stops - starts
    return np.repeat(stops - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
