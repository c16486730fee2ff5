"""Recomputes the windows of a series that hold given rows, with the expected value at each position.

A query retains only the strongest test of each row. Explanations and plots need the rest, for one window at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.series.timeline import Timeline
from ptreedb.operators.outliers.model.descriptions import compute_band
from ptreedb.operators.outliers.model.scoring import Scoring
from ptreedb.operators.outliers.model.tasks import Batch, Tables
from ptreedb.storage import Snapshot
lazy from ptreedb.detectors.series.analysis import analyze_column


class Window(NamedTuple):
    """The inputs of `timeline` are the rows of `history`, followed by those of `batch`."""

    batch: Batch
    history: Batch
    rowids: np.ndarray  # of `batch`, ascending
    history_rowids: np.ndarray
    timeline: Timeline
    numbers: np.ndarray  # float64[series_column_count, input_count]

    def get_positions(self, rowids: np.ndarray) -> np.ndarray:
        """Return the timeline position of each of `rowids`; -1 if its time is NULL or it is in another window."""
        indexes = self.rowids[:-1].searchsorted(rowids)
        positions = self.timeline.positions[len(self.history_rowids) + indexes]
        return np.where(self.rowids[indexes] == rowids, positions, -1)

    def get_series_span(self, position: int) -> slice:
        """Return the positions of the group that has `position`."""
        offsets = self.timeline.offsets
        group = offsets.searchsorted(position, "right") - 1
        return slice(int(offsets[group]), int(offsets[group + 1]))


class Band(NamedTuple):
    """One column of one group in time order, in the units of its feature. NaN is a NULL or no expectation."""

    clock_seconds: np.ndarray
    values: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_history: np.ndarray


def read_windows(scoring: Scoring, rowids: np.ndarray) -> Iterator[Window]:
    """Yield each window of a series that has any of `rowids`."""
    scorer, tables = scoring.scorer, Tables(scoring.plan.snapshot, scoring.plan.training_snapshot)
    for batch, history in scoring.list_batches():
        batch_rowids = list_rowids(tables.scored, batch)
        if np.isin(rowids, batch_rowids).any():
            values = scorer.reader.read_values(tables.scored, batch)
            timeline, numbers = scorer.read_series(tables, batch, history, values)
            yield Window(
                batch, history, batch_rowids, list_rowids(tables.training, history), timeline, numbers
            )


def compute_series_band(scoring: Scoring, window: Window, column: int, span: slice) -> Band:
    """Return the values and the expected range of the model's `column` at the positions in `span`."""
    index, rows = scoring.scorer.series_columns.index(column), window.timeline.rows[span]
    scores = analyze_column(window.timeline, window.numbers, index)
    _, low, high = compute_band(scoring, column, scores.expected[span], scores.spreads[span])
    is_history = rows < len(window.history_rowids)
    return Band(window.timeline.clock_seconds[span], window.numbers[index, rows], low, high, is_history)


def list_rowids(snapshot: Snapshot, batch: Batch) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *map(snapshot.layout.get_rowids, batch)])
