"""A set of a table's rows in terms of an index: the indexed rows, minus the removed ones, plus the added ones.

A row is removed if it was deleted or updated since the build, or if the query filters it out. It is added if it is
complete and the index does not have its current values.
"""

from contextlib import suppress
from functools import cached_property

import numpy as np

from ptreedb.features import imputation
from ptreedb.features.feature import read_features
from ptreedb.features.scaling import Scaling, scale_columns
from ptreedb.operators.outliers.indexed import count_tree, sample
from ptreedb.operators.outliers.indexed.count_tree import Balls, CountTree
from ptreedb.operators.outliers.indexed.isolated import IsolatedPoints
from ptreedb.operators.outliers.indexed.reader import IndexNotUsefulError, IndexReader, Rows
from ptreedb.operators.outliers.indexed.scaling import ColumnSummary, scale_summaries, scan_scaling
from ptreedb.operators.outliers.indexed.selection import MAX_K, IndexMatch
from ptreedb.operators.outliers.memory_estimate import estimate_tree_row_bytes, get_available_bytes
from ptreedb.ptree import PTree, node
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import Metric
from ptreedb.storage import Snapshot
from ptreedb.storage.index import count_segment_rows

# Beyond these fractions of the rows, a scan or a tree of all of them is faster.
MAX_DECODED_FRACTION, MAX_CHANGED_FRACTION, MAX_LOOKUP_FRACTION = 0.5, 0.2, 0.01
MAX_REMOVED_BALLS = 256


class IndexView:
    """Raises IndexNotUsefulError if too many of `rows` are outside the index."""

    def __init__(self, match: IndexMatch, snapshot: Snapshot, rows: PTree, workers: ThreadPool) -> None:
        self._match, self._snapshot, self._rows, self._workers = match, snapshot, rows, workers
        self.name, features, entry = match.index.name, match.features, match.index.entry
        # Half of the available memory is for the count tree and the mask, and half for the trees of decoded rows.
        available_bytes = get_available_bytes(workers.memory_limit) // 2
        if count_segment_rows(entry.cells) * (32 * len(features) + 120) + entry.next_rowid > available_bytes:
            raise IndexNotUsefulError
        self._max_rows = available_bytes // (estimate_tree_row_bytes(len(features)) + 16 * len(features))

        unindexed = self._find_unindexed_rows()
        self.require_few_rows(unindexed.root_count, MAX_CHANGED_FRACTION)
        decoded = Rows(read_features(features, snapshot, unindexed, workers), unindexed.to_numpy())
        is_incomplete = imputation.mark_incomplete_rows(decoded.values)
        self.added, self.incomplete = (
            decoded.select(np.flatnonzero(mask)) for mask in (~is_incomplete, is_incomplete)
        )
        self.row_count = rows.root_count - len(self.incomplete.rowids)
        """Of the complete rows."""
        self.indexed_count = rows.root_count - unindexed.root_count
        self._removed_count = count_segment_rows(entry.rows) - self.indexed_count
        max_rows = min(self._max_rows, int(MAX_DECODED_FRACTION * self.row_count))
        self.reader = IndexReader(match, rows - unindexed if self._removed_count else None, max_rows, workers)

    def require_few_rows(self, row_count: int, max_fraction: float) -> None:
        if row_count > min(max_fraction * self._rows.root_count, self._max_rows):
            raise IndexNotUsefulError

    def compute_scaling(self, scale: str) -> Scaling:
        """Return the scaling of the complete rows."""
        match, scaling = self._match, None
        if scale == "none":
            return scale_columns(match.features, [], np.array([self.row_count]), scale, self._workers)
        if match.index.entry.tails and self._removed is not None:
            columns = [2 * j + side for j in match.columns for side in range(2)]
            tails = match.index.read_matrix(match.index.entry.tails, columns).reshape(
                len(match.columns), 2, -1
            )
            summaries = [
                ColumnSummary.from_stored(match.metadata["sums"][j], pair).merge_changes(added, removed)
                for j, pair, added, removed in zip(
                    match.columns, tails, self.added.values, self._removed.values, strict=True
                )
            ]
            scaling = scale_summaries(match.features, summaries, scale)
        return scaling or scan_scaling(
            match.features, self._snapshot, self._complete_rows, scale, self._workers
        )

    def read_isolated_points(self, metric: Metric) -> IsolatedPoints | None:
        """Return the stored list, if it bounds the k-distances under `metric`. See also `mark_affected_leaves`."""
        match, entry = self._match, self._match.index.entry
        width = len(entry.column_ids)
        has_each_column_once = sorted(match.columns) == list(range(width))
        if not (entry.isolated and has_each_column_once) or self._removed_count > MAX_REMOVED_BALLS:
            return None
        matrix = match.index.read_matrix(entry.isolated, [*match.columns, width])
        with np.errstate(over="ignore"):
            ratios = metric.weights[0] / np.take(match.metadata["weights"], match.columns)
        points = IsolatedPoints.from_stored(matrix[:-1], matrix[-1], ratios)
        if points is None or self._removed is None:
            return None
        return points.remove_rows(self._removed.values, metric)

    def mark_affected_leaves(self, tree: CountTree, square: float) -> np.ndarray:
        """Return the leaves whose rows may have lost a neighbor within the squared distance `square`."""
        assert self._removed is not None
        return count_tree.mark_leaves(tree, Balls.create(tree, self._removed.values, square))

    def read_near_rows(self, metric: Metric, point: np.ndarray, k: int) -> Rows:
        """Return rows, in rowid order, that include the k complete rows nearest to `point` (float64[d, 1])."""
        if self.indexed_count <= k or k > MAX_K:
            raise IndexNotUsefulError
        tree = self.reader.read_count_tree(metric.weights[0])
        balls = Balls.create(tree, point, np.inf, k)
        self.reader.bound_balls(tree, balls)
        rows = Rows.concatenate([self.reader.read_balls(tree, balls), self.added])
        return rows.select(np.argsort(rows.rowids))

    def collect_counters(self) -> dict[str, int]:
        return {
            "index rows": self.reader.row_count,
            "index rows decoded": self.reader.decoded_row_count,
            "unindexed rows": len(self.added.rowids),
        }

    def draw_sample(self, tree: CountTree) -> np.ndarray:
        """Return the values of the rows that `sampling.draw_rows` selects from the complete rows."""
        with suppress(IndexNotUsefulError):  # A changed row has too many duplicates.
            if (merged := self._merge_stored_sample(tree)) is not None:
                return merged
        if not sample.can_scan_sample(self.row_count, self._workers):
            raise IndexNotUsefulError
        scanned = sample.scan_sample(self._match.features, self._snapshot, self._complete_rows, self._workers)
        return scanned.get_values()

    @cached_property
    def _complete_rows(self) -> PTree:
        rowids = self.incomplete.rowids
        return self._rows - PTree.from_rowids(self._rows.layout, rowids) if len(rowids) else self._rows

    @cached_property
    def _removed(self) -> Rows | None:
        """The removed rows with their values at the build, unless there are too many."""
        if self._removed_count > min(MAX_CHANGED_FRACTION * self.row_count, self._max_rows):
            return None
        return self.reader.read_removed_rows()

    def _find_unindexed_rows(self) -> PTree:
        rows, index = self._rows, self._match.index
        excluded = node.to_numbers(index.read_excluded_rowids())
        rowids = [np.empty(0, np.int64)]
        for rowid_range in rows.layout.rowid_ranges:
            start, stop = excluded.searchsorted(
                [rowid_range.start, min(rowid_range.stop, index.entry.next_rowid)]
            )
            appended = np.arange(max(rowid_range.start, index.entry.next_rowid), rowid_range.stop)
            candidates = np.concatenate([excluded[start:stop], appended])
            rowids.append(candidates[rowid_range.find_offsets(candidates) >= 0])  # A vacuum removes rowids.
        return rows & PTree.from_rowids(rows.layout, np.concatenate(rowids))

    def _merge_stored_sample(self, tree: CountTree) -> np.ndarray | None:
        """Return the values of the sample, or None if a scan is necessary or faster."""
        index, width = self._match.index, len(self._match.index.entry.column_ids)
        # A row's hash depends on all of its features and on their order.
        if not index.entry.sample or self._match.columns != list(range(width)) or self._removed is None:
            return None
        stored = sample.HashedSample.from_matrix(index.read_matrix(index.entry.sample, range(width + 2)))
        changed = np.hstack([self.added.values, stored.select_sampled(self._removed.values)])
        if changed.shape[1] > MAX_LOOKUP_FRACTION * self.row_count:
            return None
        values, counts = self.reader.read_equal_rows(tree, changed)
        values = np.hstack([values, self.added.values])
        counts = np.concatenate([counts, np.ones_like(self.added.rowids)])
        return stored.merge_points(changed, values, counts, self.reader.row_count, self.row_count)
