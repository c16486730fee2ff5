"""Executes `outliers` with a stored index.

1. The cutoff is a lower bound on the result's scores. It is the `threshold`, or for `top` an estimate from the list of
   isolated points, which the result then confirms. Otherwise probes are scored exactly: the rows of the widest leaves
   that have the largest k-distances among them. Their n-th highest score is the cutoff.
2. A leaf is pruned if the list, or a box of over k rows around it, bounds its k-distances below the cutoff. The other
   leaves are decoded, and a row is pruned if k of the decoded rows are nearer than the cutoff. A scored row outside
   the index is pruned by the rows of a near node.
3. Each remaining query has a ball that contains its k nearest rows. The rows within the balls form a reduced training
   set, in which the queries have the same neighbors as in the whole table.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ptreedb.features import imputation
from ptreedb.features.feature import read_features
from ptreedb.features.grouping import Grouping
from ptreedb.features.scaling import format_scaling_notes
from ptreedb.operators.outliers.comparison import Sample
from ptreedb.operators.outliers.group_index import FeatureMatrix, GroupIndex, RowMapping, get_default_k
from ptreedb.operators.outliers.in_memory import Execution
from ptreedb.operators.outliers.index_cache import get_index_cache
from ptreedb.operators.outliers.indexed import count_tree
from ptreedb.operators.outliers.indexed.count_tree import Balls
from ptreedb.operators.outliers.indexed.isolated import LIST_K, search_k_distances
from ptreedb.operators.outliers.indexed.reader import IndexNotUsefulError, Rows
from ptreedb.operators.outliers.indexed.sample import hash_values
from ptreedb.operators.outliers.indexed.selection import IndexMatch
from ptreedb.operators.outliers.indexed.view import IndexView
from ptreedb.operators.outliers.memory_estimate import estimate_memory
from ptreedb.operators.outliers.plan import OutlierPlan, OutputSpec
from ptreedb.operators.outliers.sampling import build_sample
from ptreedb.operators.outliers.scoring import mark_unscorable_rows
from ptreedb.operators.outliers.training_set import TrainingSet
from ptreedb.operators.result import OperatorResult
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.index import NeighborIndex
from ptreedb.search.planner import AccessPath
from ptreedb.search.top_n import Cutoff
from ptreedb.search.tree import build_tree
from ptreedb.storage import Snapshot

MAX_BALL_FRACTION = 0.02  # of the training rows; beyond it, a tree of all of them is faster
MAX_BOX_FEATURES = 16  # In more columns, boxes alone prune too little.
PROBES_PER_RESULT_ROW, MIN_PROBE_LEAVES = 2, 32


class Candidates(NamedTuple):
    """Queries that may reach the result, with upper bounds on their squared k-distances."""

    training: np.ndarray  # float64[d, m]: points of the training rows
    external: np.ndarray  # int64: indices into the external queries
    squares: np.ndarray  # float64: of `training`, then of `external`


class ReducedTrainingSet(TrainingSet):
    """Some training rows, which include the neighbors of the given queries, with the scaling of all of them."""

    def __init__(self, plan: OutlierPlan, group_index: GroupIndex, external: FeatureMatrix) -> None:
        self.selection, self.group_indexes, self.incomplete = plan.selection, [group_index], external
        self.grouping = Grouping(plan.training_snapshot, plan.training_rows, ())
        self.notes = plan.selection.notes + format_scaling_notes(plan.features, [group_index.scaling])

    def read_rows(self, snapshot: Snapshot, rows: PTree, workers: ThreadPool) -> FeatureMatrix:
        return self.incomplete


def execute_plan(plan: OutlierPlan, match: IndexMatch, output: OutputSpec) -> OperatorResult | None:
    """Return the result, or None if the index turns out to prune too little."""
    try:
        search = _IndexSearch(plan, match)
        execution = search.find_outliers()
        if output.includes_why and plan.options.has_limit:
            cache = get_index_cache(plan.training_snapshot)
            execution.training_set.sample = cache.get_model((Sample, plan.training_key), search.draw_sample)
    except IndexNotUsefulError:
        return None
    counters = {"rows": plan.rows.root_count, **search.view.collect_counters()}
    return replace(execution.build_result(output), counters=counters, index_name=match.index.name)


class _IndexSearch:
    def __init__(self, plan: OutlierPlan, match: IndexMatch) -> None:
        self._plan, self._workers = plan, plan.workers
        self._has_reference = plan.options.reference is not None
        view = self.view = IndexView(match, plan.training_snapshot, plan.training_rows, plan.workers)
        self._reader, self._k = view.reader, plan.options.k or int(get_default_k(view.row_count))
        if view.indexed_count <= self._k:
            raise IndexNotUsefulError
        self._unscorable, self._external = self._read_external_queries(view.incomplete)
        # If the index prunes too little, the in-memory executor reuses the scaling.
        self._scaling = get_index_cache(plan.training_snapshot).get_scaling(
            plan.training_key, lambda: view.compute_scaling(plan.options.scale)
        )
        self._isolated = None
        if self._k <= LIST_K and not self._has_reference:
            self._isolated = view.read_isolated_points(self._scaling.metric)
        if not (self._isolated or self._has_reference):
            self._require_few_features()
        tree = self._tree = self._reader.read_count_tree(self._scaling.metric.weights[0])
        # No training row is scored against a reference.
        self._leaf_squares = np.full(tree.leaf_count, -1.0)
        if not self._has_reference:
            self._leaf_squares = count_tree.bound_nodes(tree, self._k)[: tree.leaf_count]
            self._leaf_squares[tree.counts[: tree.leaf_count] == 0] = -1.0

    def find_outliers(self) -> Execution:
        """Return the execution that has scored every query that can reach the result."""
        top, threshold = self._plan.options.top, self._plan.options.threshold
        cutoff = threshold = -np.inf if threshold is None else threshold
        estimate = self._isolated.estimate_cutoff(top) if top and self._isolated else None
        if estimate is not None:
            cutoff = max(estimate, threshold)
            execution = self._score_candidates(self._find_candidates(cutoff), cutoff)
            if execution.shared_cutoff.value >= cutoff:
                return execution
            cutoff = execution.shared_cutoff.value
        if top and cutoff == threshold:
            probes = self._find_probes(PROBES_PER_RESULT_ROW * top, threshold)
            cutoff = self._score_candidates(probes, threshold).shared_cutoff.value
        return self._score_candidates(self._find_candidates(cutoff), cutoff)

    def draw_sample(self) -> Sample:
        values = self.view.draw_sample(self._tree)
        return build_sample(values, np.array([0, values.shape[1]]), self.view.row_count, self._scaling.metric)

    def _read_external_queries(self, incomplete: Rows) -> tuple[FeatureMatrix, FeatureMatrix]:
        """Return the scored rows that are not complete training rows: those that cannot be scored, and the others."""
        plan = self._plan
        if self._has_reference:
            self.view.require_few_rows(plan.rows.root_count, 1.0)
            values, positions = read_features(plan.features, plan.snapshot, plan.rows, plan.workers), None
        else:
            values, positions = incomplete.values, _find_positions(plan.rows, incomplete.rowids)
        matrix = FeatureMatrix(values, np.zeros(values.shape[1], np.int64), positions)
        is_unscorable = mark_unscorable_rows(values, plan.options)
        return (
            matrix.select_rows(np.flatnonzero(is_unscorable), plan.workers),
            matrix.select_rows(np.flatnonzero(~is_unscorable), plan.workers),
        )

    def _require_few_features(self) -> None:
        if len(self._plan.features) > MAX_BOX_FEATURES:
            raise IndexNotUsefulError

    def _find_probes(self, count: int, threshold: float) -> Candidates:
        """Return up to `count` queries that are likely to have high scores."""
        if self._has_reference:
            squares = self._bound_rows(self._external.values, threshold)
            external = np.argsort(-squares)[:count]
            return Candidates(self._external.values[:, :0], external, squares[external])
        self._require_few_features()
        leaf_count = min(count + MIN_PROBE_LEAVES, len(self._leaf_squares))
        is_query_leaf = np.zeros(len(self._leaf_squares), bool)
        is_query_leaf[np.argpartition(self._leaf_squares, -leaf_count)[-leaf_count:]] = True
        values, squares = self._bound_leaf_rows(is_query_leaf, Cutoff(count, threshold))
        return Candidates(values, np.empty(0, np.int64), squares)

    def _find_candidates(self, cutoff: float) -> Candidates:
        """Return the queries whose k-distance may reach `cutoff`."""
        min_square, isolated = count_tree.get_min_square(cutoff), self._isolated
        is_query_leaf, parts = self._leaf_squares >= min_square, []
        unbounded = [] if self._has_reference else [self.view.added.values]
        if isolated and isolated.unlisted_square < min_square:
            is_query_leaf &= self.view.mark_affected_leaves(self._tree, isolated.unlisted_square)
            is_bounded = np.isfinite(isolated.squares)
            parts.append((isolated.points[:, is_bounded], isolated.squares[is_bounded]))
            unbounded.append(isolated.points[:, ~is_bounded])
        elif not self._has_reference:
            self._require_few_features()
        parts.append(self._bound_leaf_rows(is_query_leaf, Cutoff(None, cutoff)))
        values = np.hstack([*unbounded, self._external.values])
        parts.append((values, self._bound_rows(values, cutoff)))

        values, squares = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
        is_candidate, first_external = squares >= min_square, len(squares) - self._external.row_count
        self.view.require_few_rows(int(is_candidate.sum()), MAX_BALL_FRACTION)
        training = values.compress(is_candidate[:first_external], axis=1)
        return Candidates(training, np.flatnonzero(is_candidate[first_external:]), squares[is_candidate])

    def _bound_rows(self, values: np.ndarray, cutoff: float) -> np.ndarray:
        """Return upper bounds on the squared k-distances of `values` (float64[d, m])."""
        balls = Balls.create(self._tree, values, np.inf, self._k, cutoff)
        self._reader.bound_balls(self._tree, balls)
        return balls.squares

    def _bound_leaf_rows(self, is_query_leaf: np.ndarray, cutoff: Cutoff) -> tuple[np.ndarray, np.ndarray]:
        """Return the leaves' points whose k-distance among the decoded rows reaches `cutoff`, and its square."""
        if not is_query_leaf.any():
            return self._external.values[:, :0], np.empty(0)
        rows, leaves = self._reader.read_leaves(is_query_leaf | self._mark_first_leaves())
        index = self._build_neighbor_index(rows, None)
        tree = index.tree
        points = np.flatnonzero(np.logical_or.reduceat(is_query_leaf[leaves[tree.rows]], tree.first_row[:-1]))
        queries = index.self_queries.select_queries(points)
        points, distances = search_k_distances(index, queries, self._k, cutoff, self._workers)
        return tree.points[:, points], count_tree.widen_squares(distances)

    def _mark_first_leaves(self) -> np.ndarray:
        """Return the first leaves that have over k rows together. They make any set of rows large enough to search."""
        counts = self._tree.counts[: self._tree.leaf_count]
        return (np.cumsum(counts) - counts <= self._k) & (counts > 0)

    def _build_neighbor_index(self, rows: Rows, path: AccessPath | None) -> NeighborIndex:
        """Return the index of `rows`, whose values it overwrites."""
        tree = build_tree(rows.values, self._scaling.metric, self._workers)
        if tree.point_count < 2:  # All rows may be equal, which the other executors report.
            raise IndexNotUsefulError
        return NeighborIndex(tree, path)

    def _score_candidates(self, candidates: Candidates, cutoff: float) -> Execution:
        plan, training_count = self._plan, candidates.training.shape[1]
        centers = np.hstack([candidates.training, self._external.values.take(candidates.external, axis=1)])
        balls = Balls.create(self._tree, centers, candidates.squares, self._k, cutoff)
        parts = [self._reader.read_balls(self._tree, balls), self.view.added]
        if (is_pruned := balls.is_pruned).all():
            parts.append(self._reader.read_leaves(self._mark_first_leaves())[0])
        rows = Rows.concatenate(parts)
        # Equal rows are ranked in rowid order.
        rows = rows.select(np.unique(rows.rowids, return_index=True)[1])

        index = self._build_neighbor_index(rows, AccessPath.TREE)
        points = _find_points(index.tree.points, candidates.training[:, ~is_pruned[:training_count]])
        queries = index.self_queries.select_queries(points)
        row_mapping = RowMapping.from_tree(index.tree, _find_positions(plan.training_rows, rows.rowids))
        group_index = GroupIndex(index, np.array([0]), row_mapping, self._scaling, self._k, queries)

        retained = self._external.select_rows(
            np.sort(candidates.external[~is_pruned[training_count:]]), plan.workers
        )
        pairs: Iterable[Any] = zip(self._unscorable, retained, strict=True)
        external = FeatureMatrix(*map(np.hstack, pairs))
        training_set = ReducedTrainingSet(plan, group_index, external)
        training_set.pruned_incomplete_count = _count_incomplete(self._external) - _count_incomplete(retained)

        counts = (
            int(index.tree.get_counts(points).sum()) + external.row_count,
            len(rows.rowids),
            len(plan.features),
        )
        memory = estimate_memory(plan.options.method, plan.snapshot, plan.options, *counts)
        execution = Execution(replace(plan, memory=memory), training_set)
        execution.score_rows()
        return execution


def _find_points(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the indices of the `points` that equal one of `values`. Both are float64[d, any]."""

    def to_records(matrix: np.ndarray) -> np.ndarray:
        return np.add(matrix.T, 0.0, order="C").view(f"V{8 * len(matrix)}").ravel()  # -0.0 becomes 0.0.

    indices = np.flatnonzero(np.isin(hash_values(points), hash_values(values)))
    return indices[np.isin(to_records(points[:, indices]), to_records(values))]


def _count_incomplete(rows: FeatureMatrix) -> int:
    return int(imputation.mark_incomplete_rows(rows.values).sum())


def _find_positions(rows: PTree, rowids: np.ndarray) -> np.ndarray:
    """Return the index in `rows` of each of the ascending `rowids`."""
    if rows.root_count == rows.layout.rowid_ranges[-1].stop:
        return rowids
    positions, first_position = np.empty_like(rowids), 0
    for selection in rows.selections:
        rowid_range = rows.layout.rowid_ranges[selection.segment]
        start, stop = rowids.searchsorted([rowid_range.start, rowid_range.stop])
        if start < stop:
            positions[start:stop] = (
                rows.layout.get_rowids(selection).searchsorted(rowids[start:stop]) + first_position
            )
        first_position += selection.row_count
    return positions
