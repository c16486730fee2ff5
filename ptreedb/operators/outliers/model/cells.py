"""Explains scored rows cell by cell: each cell's expected value, its evidence, and what predicts it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context import Finding, Kind, format_expected
from ptreedb.detectors.context.findings import Reason
from ptreedb.detectors.series.forecast import Season
from ptreedb.operators.outliers.model.bands import Window, read_windows
from ptreedb.operators.outliers.model.descriptions import (
    compute_band,
    describe_records,
    explain_values,
    format_season,
    restore_times,
)
from ptreedb.operators.outliers.model.scoring import (
    MODEL_SOURCE,
    SERIES_SOURCE,
    VECTOR_SOURCE,
    Records,
    Scoring,
    take_records,
)
from ptreedb.operators.outliers.model.similar_rows import (
    SimilarityQuery,
    SimilarRows,
    find_adjacent_rows,
    find_nearest_vectors,
    find_similar_rows,
)
from ptreedb.operators.outliers.model.tasks import Tables
from ptreedb.ptree import PTree
lazy from ptreedb.detectors.series.analysis import SeriesScores, SeriesTest, analyze_column

MIN_SPECIFIC_EVIDENCE = 5.0  # In a series, a test that ignores time is shown only if it has more evidence.


class Cell(NamedTuple):
    column: str
    evidence: float  # -log of the tail probability
    expected: str | None = None
    expected_range: str | None = None
    predicted_from: str | None = None
    predictors: tuple[str, ...] = ()  # the columns in `predicted_from`


class RowCells(NamedTuple):
    reason: str
    cells: list[Cell]  # `outlier_column` first, then by descending evidence
    similar_rows: SimilarRows | None  # None until `explain_cells` returns
    is_ordered_by_time: bool  # whether `similar_rows` are the nearest in time


def explain_cells(scoring: Scoring, rowids: Sequence[int]) -> list[RowCells]:
    """Explain each of `rowids`, which must be in `scoring.rows`."""
    distinct = np.unique(rowids)
    rows = dict(
        _explain_series(scoring, distinct) if scoring.scorer.series else _explain_table(scoring, distinct)
    )
    queries = [
        SimilarityQuery(rowid, row.cells[0].column, row.cells[0].predictors)
        for rowid, row in rows.items()
        if row.similar_rows is None
    ]
    for query, similar_rows in zip(queries, find_similar_rows(scoring, queries), strict=True):
        rows[query.rowid] = rows[query.rowid]._replace(similar_rows=similar_rows)
    return [rows[rowid] for rowid in rowids]


def _explain_table(scoring: Scoring, rowids: np.ndarray) -> Iterator[tuple[int, RowCells]]:
    plan = scoring.plan
    batch = PTree.from_rowids(plan.snapshot.layout, rowids).selections
    records = scoring.scorer.score_batch(Tables(plan.snapshot, plan.training_snapshot), batch, ())
    for index, rowid in enumerate(rowids.tolist()):
        yield rowid, _explain_record(scoring, take_records(records, np.array([index])), [])


def _explain_series(scoring: Scoring, all_rowids: np.ndarray) -> Iterator[tuple[int, RowCells]]:
    scorer, tables = scoring.scorer, Tables(scoring.plan.snapshot, scoring.plan.training_snapshot)
    for window in read_windows(scoring, all_rowids):
        records = scorer.score_batch(tables, window.batch, window.history)
        indexes = np.flatnonzero(np.isin(window.rowids, all_rowids))
        positions = window.get_positions(window.rowids[indexes])
        series_cells: list[list[Cell]] = [[] for _ in indexes]
        for series_index, column in enumerate(scorer.series_columns):
            scores = analyze_column(window.timeline, window.numbers, series_index)
            for cells, position in zip(series_cells, positions, strict=True):
                if position >= 0:
                    cells.append(_describe_series_cell(scoring, window, column, scores, position))
        for index, position, cells in zip(indexes, positions, series_cells, strict=True):
            row = _explain_record(scoring, take_records(records, np.array([index])), cells)
            if records["source"][index] == SERIES_SOURCE and position >= 0:
                is_seasonal = records["tests"][index] == SeriesTest.RESIDUAL
                season = int(records["seasons"][index]) if is_seasonal else Season.NONE
                adjacent_rows = find_adjacent_rows(scoring, window, position, season)
                row = row._replace(similar_rows=adjacent_rows, is_ordered_by_time=True)
            yield int(window.rowids[index]), row


def _explain_record(scoring: Scoring, record: Records, series_cells: Sequence[Cell]) -> RowCells:
    """`record` has one row. Each column is shown with its strongest test, and `outlier_column` with that of `why`."""
    scorer, source = scoring.scorer, record["source"][0]
    values = scorer.reader.take_values(scoring.plan.snapshot, record["rowid"])
    shifted = scorer.shift_new_times(values)
    findings = scorer.model.explain_cells(shifted, scorer.new_columns)
    model_cells = (
        _describe_finding(scoring, restore_times(each, values[:, 0] - shifted[:, 0])) for each in findings
    )
    cells = {cell.column: cell for cell in model_cells}
    for feature in scoring.fitted.series.time_features if scoring.fitted.series else ():
        if feature.name in cells and cells[feature.name].evidence < MIN_SPECIFIC_EVIDENCE:
            del cells[feature.name]
    for cell in series_cells:
        other = cells.get(cell.column)
        if other is None or other.evidence < max(cell.evidence, MIN_SPECIFIC_EVIDENCE):
            cells[cell.column] = cell

    [description] = describe_records(scoring, record)
    leading = Cell(description.column, float(-np.log(max(record["p_value"][0], np.finfo(float).tiny))))
    if source == MODEL_SOURCE:
        leading = _describe_finding(scoring, explain_values(scoring, values)[0])
    elif source == SERIES_SOURCE:
        leading = next((cell for cell in series_cells if cell.column == description.column), leading)
    cells.pop(leading.column, None)
    similar_rows = find_nearest_vectors(scoring, record) if source == VECTOR_SOURCE else None
    return RowCells(
        description.reason,
        [leading, *sorted(cells.values(), key=lambda cell: -cell.evidence)],
        similar_rows,
        False,
    )


def _describe_finding(scoring: Scoring, finding: Finding) -> Cell:
    reader = scoring.scorer.reader
    expected = format_expected(finding, reader.format_value)
    if finding.reason is Reason.NULL:
        expected = "a value"
    elif finding.reason is Reason.PATTERN:
        expected = f"a format like {finding.example!r}"
    columns = [*(column for column, _ in finding.groups), *finding.inputs]
    predictors = tuple(name for column in columns for name in _get_names(scoring, column))
    sources = {Reason.FAR_ROW: "the nearest rows", Reason.FAR_GROUP: "most rows"}
    return Cell(
        _get_names(scoring, finding.column)[0],
        finding.evidence,
        expected,
        _format_range(scoring, finding.column, finding.low, finding.high),
        sources.get(finding.reason) or ", ".join(predictors) or None,
        predictors,
    )


def _describe_series_cell(
    scoring: Scoring, window: Window, column: int, scores: SeriesScores, position: int
) -> Cell:
    series = scoring.fitted.series
    assert series
    cell = Cell(_get_names(scoring, column)[0], float(scores.evidence[position]), predicted_from=series.name)
    if scores.tests[position] == SeriesTest.RUN and cell.evidence > 0:
        is_null = np.isnan(window.numbers[scores.columns[position], window.timeline.rows[position]])
        return cell._replace(expected="a value" if is_null else "a change")
    if np.isnan(scores.expected[position]):
        return cell
    band = compute_band(scoring, column, scores.expected[position], scores.spreads[position])
    expected, low, high = scoring.scorer.model.encoder.round_bounds(column, *map(float, band))
    cell = cell._replace(
        expected=scoring.scorer.reader.format_value(column, expected),
        expected_range=_format_range(scoring, column, low, high),
    )
    if (season := Season(int(scores.seasons[position]))) is Season.NONE:
        return cell
    slot = format_season(season, float(window.timeline.clock_seconds[position]))
    return cell._replace(predicted_from=f"{series.name}, {slot}")


def _format_range(scoring: Scoring, column: int, low: float | None, high: float | None) -> str | None:
    if low is None or high is None or low == high:
        return None
    return " to ".join(scoring.scorer.reader.format_value(column, bound) for bound in (low, high))


def _get_names(scoring: Scoring, column: int) -> list[str]:
    """Return the scored table's name for the model's `column`, or all the names of a group key."""
    model_column, plan = scoring.scorer.reader.columns[column], scoring.plan
    names = plan.options.per if model_column.kind is Kind.GROUP else [model_column.name]
    return [plan.snapshot.get_column(name).name for name in names]
