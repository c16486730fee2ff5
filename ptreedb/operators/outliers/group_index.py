"""Builds the neighbor indexes of a training set: one for each large group, and one for all small groups of equal k."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ptreedb.features.feature import FeatureSpec, get_columns_per_task
from ptreedb.features.grouping import concatenate_ranges, sort_by_group
from ptreedb.features.scaling import Scaling, make_cosine_scaling, scale_features, scale_pooled_groups
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.memory_estimate import DEFAULT_K
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.index import NeighborIndex
from ptreedb.search.leaves import MAX_CELL_ROWS
from ptreedb.search.metric import Metric
from ptreedb.search.queries import Queries
from ptreedb.search.tree import SpatialTree, build_forest, build_tree


class FeatureMatrix(NamedTuple):
    """The features of a subset of the selected rows."""

    values: np.ndarray  # float64[d, m]
    groups: np.ndarray  # int64[m]
    # int64[m]: indices into the selected rows; None if the subset is all of them
    positions: np.ndarray | None

    @property
    def row_count(self) -> int:
        return len(self.groups)

    def select_rows(self, indices: np.ndarray, workers: ThreadPool) -> FeatureMatrix:
        values = np.empty((len(self.values), len(indices)))
        workers.map_ranges(
            lambda start, stop: self.values[start:stop].take(
                indices, axis=1, out=values[start:stop], mode="clip"
            ),
            len(values),
            get_columns_per_task(len(indices)),
        )
        return FeatureMatrix(values, self.groups[indices], self.get_positions(indices))

    def get_positions(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.positions is None else self.positions[indices]


class RowMapping(NamedTuple):
    """Maps a query id to the ascending positions of its rows: positions[rows[starts[id] : stops[id]]]."""

    starts: np.ndarray
    stops: np.ndarray
    rows: np.ndarray
    positions: np.ndarray | None

    @classmethod
    def from_tree(cls, tree: SpatialTree, positions: np.ndarray | None) -> RowMapping:
        return cls(tree.first_row[:-1], tree.first_row[1:], tree.rows, positions)

    def count_rows(self, ids: np.ndarray) -> int:
        return int((self.stops[ids] - self.starts[ids]).sum())

    def expand_ids(self, ids: np.ndarray, max_count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated positions of up to `max_count` rows of each id, and the count for each id."""
        starts, stops = self.starts[ids], self.stops[ids]
        stops = stops if max_count is None else np.minimum(stops, starts + max_count)
        counts = stops - starts
        rows = self.rows[starts if counts.sum() == len(ids) else concatenate_ranges(starts, stops)].astype(
            np.int64
        )
        return rows if self.positions is None else self.positions[rows], counts


@dataclass(frozen=True)
class GroupIndex:
    index: NeighborIndex
    groups: np.ndarray  # int64: the training set's group number for each group of the tree
    row_mapping: RowMapping
    scaling: Scaling
    default_k: int
    self_queries: Queries | None = None  # the points to score, if not all


def get_default_k(row_count: np.ndarray | int) -> np.ndarray:
    return np.clip(row_count // 4, 1, DEFAULT_K)


def build_group_indexes(
    features: Sequence[FeatureSpec],
    complete: FeatureMatrix,
    incomplete: FeatureMatrix,
    group_count: int,
    options: OutlierOptions,
    workers: ThreadPool,
    *,
    keeps_constants: bool,
    shares_trees: bool,
    known_scaling: Scaling | None = None,
) -> tuple[np.ndarray, list[GroupIndex]]:
    """Return each group's row count, and the indexes of the searchable groups. `complete.values` is overwritten."""
    duplicates, counts_once = None, options.duplicates == "once"
    if counts_once and complete.row_count:
        complete, duplicates = _deduplicate_complete(complete, workers)

    pooled = known_scaling
    if options.per and options.scale == "auto" and options.metric != "cosine" and complete.row_count:
        incomplete = _deduplicate_incomplete(incomplete, workers) if counts_once else incomplete
        all_groups = np.concatenate([complete.groups, incomplete.groups])
        pooled = scale_pooled_groups(
            features, [complete.values, incomplete.values], all_groups, group_count, workers
        )

    def build_index(groups: np.ndarray, rows: FeatureMatrix) -> GroupIndex:
        offsets = np.concatenate([[0], np.cumsum(sizes[groups])])
        if options.metric == "cosine":
            scaling = make_cosine_scaling(len(features), len(groups))
        elif pooled:
            scaling = pooled.select_groups(groups)
        else:
            scaling = scale_features(features, rows.values, offsets, options.scale, workers)
        if len(groups) > 1:
            tree = build_forest(rows.values, offsets, scaling.metric, workers)
        else:
            tree = build_tree(rows.values, scaling.metric, workers)
        row_mapping = RowMapping.from_tree(tree, rows.positions)
        if duplicates:
            distinct = rows.get_positions(tree.rows)
            row_mapping = duplicates._replace(
                starts=duplicates.starts[distinct], stops=duplicates.stops[distinct]
            )
        return GroupIndex(NeighborIndex(tree), groups, row_mapping, scaling, int(get_default_k(offsets[1])))

    if not options.per:
        sizes = np.array([complete.row_count])
        return sizes, [build_index(np.array([0]), complete)] if complete.row_count else []

    order, offsets = sort_by_group(complete.groups, group_count)
    sizes, min_k = np.diff(offsets), options.k or 1
    is_searchable = sizes >= min_k
    if not keeps_constants:  # A training row is not its own neighbor.
        is_searchable = (sizes > min_k) & _mark_varying_groups(complete, order, offsets)
    is_shared = is_searchable & (sizes <= MAX_CELL_ROWS) & shares_trees
    k_values = np.full(group_count, options.k) if options.k else get_default_k(sizes)
    group_sets = [np.flatnonzero(is_shared & (k_values == k)) for k in np.unique(k_values[is_shared])]
    group_sets += list(np.flatnonzero(is_searchable & ~is_shared)[:, None])

    def index_groups(groups: np.ndarray) -> GroupIndex:
        indices = order[concatenate_ranges(offsets[groups], offsets[groups + 1])]
        return build_index(groups, complete.select_rows(indices, workers))

    return sizes, workers.map(index_groups, group_sets)


def _mark_varying_groups(rows: FeatureMatrix, order: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return whether each group has two different rows."""
    varies, undecided = np.zeros(len(offsets) - 1, bool), order
    for column in rows.values:
        groups = rows.groups[undecided]
        varies[groups[column[undecided] != column[order[offsets[groups]]]]] = True
        undecided = undecided[~varies[groups]]
    return varies


def _deduplicate_incomplete(rows: FeatureMatrix, workers: ThreadPool) -> FeatureMatrix:
    keys = np.vstack([np.nan_to_num(rows.values, nan=np.inf), rows.groups])
    return rows.select_rows(np.unique(keys, axis=1, return_index=True)[1], workers)


def _deduplicate_complete(rows: FeatureMatrix, workers: ThreadPool) -> tuple[FeatureMatrix, RowMapping]:
    """Return the distinct rows of each group, and the mapping from each to its duplicates."""
    values = np.vstack([rows.values, rows.groups])
    tree = build_tree(values, Metric.from_weights(1 / np.maximum(np.ptp(values, axis=1), 1e-300)), workers)
    distinct = FeatureMatrix(tree.points[:-1], tree.points[-1].astype(np.int64), None)
    return distinct, RowMapping.from_tree(tree, rows.positions)
