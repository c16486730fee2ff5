"""Finds the training rows to show beside a finding. They illustrate it, and have no effect on any score.

The distance is Euclidean over scaled numbers, in which a different category or a NULL against a value counts as 1.
It omits the column of the finding, so that the rows show what that cell usually is.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context import Kind, Role
from ptreedb.operators.outliers.model.bands import Window, list_rowids
from ptreedb.operators.outliers.model.rules import map_categories
from ptreedb.operators.outliers.model.scoring import Records, Scoring
from ptreedb.operators.outliers.model.tasks import split_batches

DEFAULT_NEIGHBOR_COUNT = 10
MAX_COMPARED_CELLS = 1 << 20  # for each query; a larger group is sampled at a fixed stride
MAX_DIFFERENCE, PREDICTOR_WEIGHT = 3.0, 3.0


class SimilarRows(NamedTuple):
    rowids: np.ndarray  # of the training table, nearest first
    distances: np.ndarray


class SimilarityQuery(NamedTuple):
    rowid: int
    omitted_column: str
    predictors: Collection[str]  # the columns that its expected value is predicted from


def find_similar_rows(scoring: Scoring, queries: Sequence[SimilarityQuery]) -> list[SimilarRows]:
    """Return the nearest training rows in each query's group, from one scan that holds one batch at a time."""
    if not queries:
        return []
    plan, fitted = scoring.plan, scoring.fitted
    points = _read_points(scoring, np.array([query.rowid for query in queries]))
    weights = [_compute_weights(scoring, query) for query in queries]
    results = [SimilarRows(np.empty(0, np.int64), np.empty(0))] * len(queries)
    for batch in split_batches(fitted.rows, len(points), threads=1):
        rowids = list_rowids(plan.training_snapshot, batch)
        values = fitted.reader.read_values(plan.training_snapshot, batch)
        max_candidates = MAX_COMPARED_CELLS // len(points) * len(rowids) // fitted.rows.root_count + 1
        for index, (query, point) in enumerate(zip(queries, points.T, strict=True)):
            is_candidate = rowids != (query.rowid if plan.options.reference is None else -1)
            if plan.options.per:
                is_candidate &= values[-1] == point[-1]
            candidates = np.flatnonzero(is_candidate)
            candidates = candidates[:: len(candidates) // max_candidates + 1]
            distances = _compute_distances(scoring, point, values[:, candidates], weights[index])
            merged = map(np.append, results[index], (rowids[candidates], distances), strict=True)
            results[index] = _select_nearest(scoring, *merged)
    return results


def find_nearest_vectors(scoring: Scoring, record: Records) -> SimilarRows:
    """Return the sampled rows that are nearest by cosine in the vector column that explains the one `record`."""
    [test] = (each for each in scoring.scorer.vector_tests if each.column == record["column"][0])
    count = scoring.plan.options.k or DEFAULT_NEIGHBOR_COUNT
    return SimilarRows(*test.find_nearest_rows(scoring.plan.snapshot, record["rowid"], count)[0])


def find_adjacent_rows(scoring: Scoring, window: Window, position: int, season: int) -> SimilarRows:
    """Return the training rows nearest in time to `position` that have its slot of `season`.

    A distance is in multiples of the median interval between the rows of the series.
    """
    timeline, span = window.timeline, window.get_series_span(position)
    inputs, seconds = timeline.rows[span], timeline.seconds[span]
    is_candidate = timeline.slots[season, span] == timeline.slots[season, position]
    if scoring.plan.options.reference is None:
        is_candidate[position - span.start] = False
        rowids = window.rowids[inputs[is_candidate]]
    else:
        is_candidate &= inputs < len(window.history_rowids)
        rowids = window.history_rowids[inputs[is_candidate]]
    interval = (np.median(np.diff(seconds)) if len(seconds) > 1 else 0) or 1
    return _select_nearest(
        scoring, rowids, np.abs(seconds[is_candidate] - timeline.seconds[position]) / interval
    )


def _select_nearest(scoring: Scoring, rowids: np.ndarray, distances: np.ndarray) -> SimilarRows:
    order = distances.argsort(kind="stable")[: scoring.plan.options.k or DEFAULT_NEIGHBOR_COUNT]
    return SimilarRows(rowids[order], distances[order])


def _read_points(scoring: Scoring, rowids: np.ndarray) -> np.ndarray:
    """Return the values of `rowids` with the training table's category codes; -1 for a category that it lacks."""
    reader = scoring.scorer.reader
    points = scoring.scorer.shift_new_times(reader.take_values(scoring.plan.snapshot, rowids))
    for index, column in enumerate(reader.columns):
        if column.dictionary is not None and reader is not scoring.fitted.reader:
            codes = np.append(map_categories(reader, scoring.fitted, index), np.nan)
            points[index] = codes[np.nan_to_num(points[index], nan=-1).astype(np.int64)]
    return points


def _compute_weights(scoring: Scoring, query: SimilarityQuery) -> np.ndarray:
    columns, roles = scoring.scorer.reader.columns, scoring.fitted.model.roles
    weights = np.array([role in (Role.MEASURE, Role.BINARY, Role.CATEGORY) for role in roles], float)
    for index, column in enumerate(columns):
        name = (
            column.name if column.kind is Kind.GROUP else scoring.plan.snapshot.get_column(column.name).name
        )
        if name == query.omitted_column:
            weights[index] = 0
        elif name in query.predictors:
            weights[index] = PREDICTOR_WEIGHT
    return weights


def _compute_distances(
    scoring: Scoring, point: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    numbers, squares = scoring.fitted.model.encoder.numbers, np.zeros(values.shape[1])
    for index in np.flatnonzero(weights).tolist():
        differences = np.isnan(values[index]) != np.isnan(point[index])
        if index in numbers:
            with np.errstate(over="ignore"):
                scaled = np.abs(values[index] - point[index]) / numbers[index].linear.scale
            differences = np.fmax(differences, np.minimum(scaled, MAX_DIFFERENCE))
        elif not np.isnan(point[index]):
            differences = values[index] != point[index]
        squares += np.square(weights[index] * differences)
    return np.sqrt(squares)
