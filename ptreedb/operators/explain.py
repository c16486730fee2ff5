"""The `explain` operator: a row's neighbors, and each column's share of its squared distance from them.

The column with the largest share is always the first in `why`. If the nearest rows point to another column, as they
do when they are outliers too, the neighbors returned are the rows that `why` compared the row with.

For a model-based method, the shares are of the evidence in the row's cells, and the neighbors only illustrate them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ptreedb.errors import QueryError
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.comparison import compute_differences
from ptreedb.operators.outliers.group_index import GroupIndex
from ptreedb.operators.outliers.in_memory import load_training_set
from ptreedb.operators.outliers.plan import OutlierPlan
from ptreedb.operators.outliers.planner import IN_MEMORY, apply_vector_method, plan_outliers
from ptreedb.operators.outliers.reasons import compute_shares, find_causes
from ptreedb.operators.outliers.sampling import get_index_sample
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.queries import build_external_queries
from ptreedb.search.tree import SpatialTree
from ptreedb.storage import Snapshot
lazy from ptreedb.operators.outliers.model.cells import explain_cells
lazy from ptreedb.operators.outliers.model.scoring import Scoring
lazy from ptreedb.operators.outliers.model.tasks import TaskRunner

if TYPE_CHECKING:
    from ptreedb.operators.outliers.model.cells import RowCells

MIN_LEADING_EVIDENCE = 1e-9  # The shares of a row without any evidence still sum to 1.


class Explanation(NamedTuple):
    rowid: int
    neighbors: np.ndarray  # int64 rowids, in the reference if there is one, nearest first
    distances: np.ndarray
    shares: dict[str, float]  # by column, largest first; 0 for a missing value
    are_nearest: bool  # false if the neighbors are the rows that `why` compared with
    row_cells: RowCells | None = None  # for a model-based method


def explain_rows(
    snapshot: Snapshot, options: OutlierOptions, workers: ThreadPool, rowids: Sequence[int]
) -> list[Explanation]:
    """Return the explanation of each of `rowids`."""
    options, _ = apply_vector_method(snapshot, options)
    if options.detector.is_model_based:
        return _explain_model_rows(plan_outliers(snapshot, options, workers), rowids)
    plan = plan_outliers(snapshot, options, workers, [IN_MEMORY], "Explaining a score")
    training_set, selected = load_training_set(plan), plan.rows.to_numpy()
    present = np.intersect1d(selected[np.searchsorted(selected[:-1], rowids)], rowids)
    rows = training_set.read_rows(snapshot, PTree.from_rowids(snapshot.layout, present), workers)
    rows = rows.select_rows(np.flatnonzero(~np.isnan(rows.values).all(axis=0)), workers)

    explanations = {}
    for group_index, group_rows in training_set.split_by_group(rows, workers):
        if not group_rows.row_count:
            continue
        index, k = group_index.index, options.k or group_index.default_k
        queries, order = build_external_queries(index.tree, group_rows.values, group_rows.groups)
        neighbors = index.find_nearest_points(queries, k + 1, workers)
        for query, rowid in enumerate(present[group_rows.get_positions(order)].tolist()):
            nearest = neighbors.select(slice(query, query + 1))
            explanations[rowid] = _explain_row(
                plan, group_index, rowid, queries.values[:, [query]], nearest, k
            )

    for rowid in rowids:
        if rowid not in explanations:
            raise _make_unscored_error(rowid, is_selected=rowid in present)
    return [explanations[rowid] for rowid in rowids]


def _explain_model_rows(plan: OutlierPlan, rowids: Sequence[int]) -> list[Explanation]:
    with TaskRunner(plan) as runner:
        scoring = Scoring(plan, runner)
    for rowid in rowids:
        if not _contains_row(scoring.rows, rowid):
            raise _make_unscored_error(rowid, is_selected=_contains_row(plan.rows, rowid))
    explanations = []
    for rowid, row in zip(rowids, explain_cells(scoring, rowids), strict=True):
        # One wrong cell also makes the cells that it predicts improbable, so none outweighs the cause.
        evidence = np.array([cell.evidence for cell in row.cells])
        evidence[0] = max(evidence[0], MIN_LEADING_EVIDENCE)
        evidence = evidence.clip(0, evidence[0])
        shares = {
            cell.column: share
            for cell, share in zip(row.cells, (evidence / evidence.sum()).tolist(), strict=True)
        }
        assert row.similar_rows
        explanations.append(Explanation(rowid, *row.similar_rows, shares, False, row))
    return explanations


def _contains_row(rows: PTree, rowid: int) -> bool:
    try:
        return (rows & PTree.from_rowids(rows.layout, [rowid])).root_count > 0
    except QueryError, OverflowError:  # The table never had this rowid.
        return False


def _make_unscored_error(rowid: int, is_selected: bool) -> QueryError:
    cause = "has no score" if is_selected else "is not among the selected rows"
    return QueryError(f"Row {rowid} {cause}. Give the rowid of a scored row.")


def _explain_row(
    plan: OutlierPlan, group_index: GroupIndex, rowid: int, values: np.ndarray, nearest: Neighbors, k: int
) -> Explanation:
    """`values` is float64[d, 1], and `nearest` lists the row's k + 1 nearest points."""
    tree, (sample, sampled_points) = group_index.index.tree, get_index_sample(group_index.index, plan.workers)
    is_training_row = plan.options.reference is None and not np.isnan(values).any()
    rowids, indices = _expand_to_rows(plan, group_index, nearest, k, rowid if is_training_row else None)
    points = nearest.points[:, indices]
    causes = find_causes(sample, tree.metric, values, nearest.groups, tree.points.take(points, axis=1))
    shares = causes.shares[0]
    has_vectors = tree.metric.is_cosine or any(feature.is_vector for feature in plan.features)
    are_nearest = has_vectors or bool(not causes.is_reported[0, 0] or causes.columns[0, 0] == shares.argmax())
    if not are_nearest:
        start, stop = sample.offsets[nearest.groups[0] + np.arange(2)]
        compared = np.append(sampled_points[start:stop], points)[causes.compared_rows]
        nearest = _replace_neighbors(tree, values, nearest, np.unique(compared))
        rowids, indices = _expand_to_rows(plan, group_index, nearest, k, None)
        shares = compute_shares(causes.comparison.differences.T[:, :, None])[0]
    totals = defaultdict[str, float](float)
    for feature, share in zip(plan.features, shares.tolist(), strict=True):
        totals[plan.snapshot.get_column(feature.name).name] += share
    shares_by_column = dict(sorted(totals.items(), key=lambda pair: -pair[1]))
    return Explanation(rowid, rowids, nearest.distances[0, indices], shares_by_column, are_nearest)


def _expand_to_rows(
    plan: OutlierPlan, group_index: GroupIndex, nearest: Neighbors, k: int, excluded_rowid: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rowids of one query's k nearest rows, and the index of each one's point in `nearest`."""
    counts_once = plan.options.duplicates == "once"
    points = nearest.points[0, np.isfinite(nearest.distances[0])].astype(np.int64)
    positions, counts = group_index.row_mapping.expand_ids(points, max_count=1 if counts_once else k + 1)
    rowids, indices = plan.training_rows.get_rowids_at(positions), np.repeat(np.arange(len(points)), counts)
    is_other = indices > 0 if counts_once and excluded_rowid is not None else rowids != excluded_rowid
    return rowids[is_other][:k], indices[is_other][:k]


def _replace_neighbors(
    tree: SpatialTree, values: np.ndarray, nearest: Neighbors, points: np.ndarray
) -> Neighbors:
    """Return one query's list with `points` as its neighbors, nearest first."""
    differences = compute_differences(values, tree.points[:, None, points], tree.metric, nearest.groups)
    distances = np.linalg.norm(differences, axis=0)
    order = np.argsort(distances, kind="stable")
    return nearest._replace(points=points[order], distances=distances[:, order[0]])
