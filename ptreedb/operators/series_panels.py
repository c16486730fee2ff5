"""Selects the series that show the top rows of a ranking, and computes their expected bands."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.features.feature import FeatureRole
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.model.bands import Band, Window, compute_series_band, read_windows
from ptreedb.operators.outliers.model.scoring import Scoring
from ptreedb.operators.outliers.model.tasks import TaskRunner
from ptreedb.operators.outliers.planner import plan_outliers
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot

MAX_PANELS = 4


class SeriesPanel(NamedTuple):
    """One column of one group. `band` is in the column's unit, or in seconds for a duration."""

    group: str  # the names and values of the `per` columns
    time_name: str
    column: str
    is_temporal: bool  # whether the time column is a date or a timestamp
    band: Band
    row_indexes: np.ndarray  # into the ranking, ascending
    positions: np.ndarray  # of those rows in `band`


def build_series_panels(
    snapshot: Snapshot,
    options: OutlierOptions,
    workers: ThreadPool,
    rowids: np.ndarray,
    columns: Sequence[str | None],
) -> list[SeriesPanel]:
    """Return the panels of the first `rowids`, whose `outlier_column` is in `columns`; none if there is no series."""
    plan = plan_outliers(snapshot, options, workers)
    with TaskRunner(plan) as runner:
        scoring = Scoring(plan, runner)
    if not scoring.scorer.series or not scoring.scorer.series_columns:
        return []
    panels: list[SeriesPanel] = []
    for window in read_windows(scoring, rowids):
        panels += _build_window_panels(scoring, window, rowids, columns)
        panels = sorted(panels, key=lambda panel: panel.row_indexes[0])[:MAX_PANELS]
    return panels


def _build_window_panels(
    scoring: Scoring, window: Window, rowids: np.ndarray, columns: Sequence[str | None]
) -> Iterator[SeriesPanel]:
    snapshot, reader, series = scoring.plan.snapshot, scoring.scorer.reader, scoring.fitted.series
    assert series
    column_indexes = {
        snapshot.get_column(reader.columns[j].name).name: j for j in scoring.scorer.series_columns
    }
    positions, first_columns = window.get_positions(rowids), dict[int, str]()
    panel_rows: dict[tuple[int, str], list[int]] = {}
    for index in np.flatnonzero(positions >= 0).tolist():
        start, name = window.get_series_span(positions[index]).start, columns[index]
        if name not in column_indexes:  # A gap or a category is marked on its group's first panel.
            name = first_columns.get(start, next(iter(column_indexes)))
        first_columns.setdefault(start, name)
        panel_rows.setdefault((start, name), []).append(index)

    for (start, name), indexes in list(panel_rows.items())[:MAX_PANELS]:
        feature = reader.features[column_indexes[name]]
        band = compute_series_band(scoring, window, column_indexes[name], window.get_series_span(start))
        unit = feature.unit if feature.role is FeatureRole.DURATION else 1
        values, low, high = (
            (array / feature.multiplier + float(feature.origin)) * unit
            for array in (band.values, band.low, band.high)
        )
        yield SeriesPanel(
            _format_group(scoring, rowids[indexes[:1]]),
            series.name,
            name,
            series.time_features[0].role is FeatureRole.TEMPORAL,
            band._replace(values=values, low=low, high=high),
            np.array(indexes),
            positions[indexes] - start,
        )


def _format_group(scoring: Scoring, rowids: np.ndarray) -> str:
    if not scoring.plan.options.per:
        return ""
    reader = scoring.scorer.reader
    name, _, keys, _ = reader.columns[-1]
    assert keys is not None
    return f"{name} '{keys[int(reader.take_values(scoring.plan.snapshot, rowids)[-1, 0])]}'"
