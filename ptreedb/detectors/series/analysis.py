"""Runs the tests of a series on each column and group, and retains the strongest evidence for each row."""

from enum import IntEnum
from itertools import batched
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.series.forecast import forecast_values
from ptreedb.detectors.series.outages import score_gaps, score_runs
from ptreedb.detectors.series.residuals import estimate_spreads, score_residuals
from ptreedb.detectors.series.timeline import MIN_SERIES_ROWS, Timeline
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.threads import ThreadPool

TESTS_PER_COLUMN = 4  # The run lengths overlap, so together they count as fewer independent tests.
MIN_OUTAGE_EVIDENCE = 1.0
MAX_DEVIATION = 1e30  # within float32
MAX_MAGNITUDE = 1e150  # Sums of squares stay finite.


class SeriesTest(IntEnum):
    RESIDUAL = 0
    RUN = 1  # of one value, or of NULL
    GAP_BEFORE = 2
    GAP_AFTER = 3  # only for the first row of a series, whose own time is then the likely error


class SeriesScores(NamedTuple):
    """The strongest test of each position of a timeline. An extra last entry has no evidence."""

    evidence: np.ndarray  # float64: -log of the tail probability
    columns: np.ndarray  # int16: the index in `values`, or -1 for a gap
    tests: np.ndarray  # int8: a SeriesTest
    seasons: np.ndarray  # int8: a Season
    lengths: np.ndarray  # float32: the rows in the run, or the seconds in the gap
    expected: np.ndarray  # float64: the expected value, or the longest normal gap; NaN if there is none
    spreads: np.ndarray  # float64: the standard deviation around `expected`
    deviations: np.ndarray  # float32: the largest of any column and run length, which ranks unflagged rows

    @classmethod
    def allocate(cls, timeline: Timeline) -> SeriesScores:
        dtypes = (float, np.int16, np.int8, np.int8, np.float32, float, float, np.float32)
        return cls(*(np.empty(len(timeline.rows) + 1, dtype) for dtype in dtypes))

    def reset(self, column: int) -> SeriesScores:
        for array in self:
            array.fill(0)
        self.columns.fill(column)
        self.expected.fill(np.nan)
        return self


def analyze_series(timeline: Timeline, values: np.ndarray, workers: ThreadPool) -> SeriesScores:
    """Test `values` (float64[column_count, n], NaN for NULL). The evidence is corrected for the number of tests."""
    best = SeriesScores.allocate(timeline).reset(-1)
    _score_gaps(timeline, best)
    # Each thread reuses one buffer, because touching new pages costs as much as the tests.
    buffers = [SeriesScores.allocate(timeline) for _ in range(min(workers.threads, len(values)))]
    for columns in batched(range(len(values)), workers.threads, strict=False):
        calls = zip(columns, buffers, strict=False)
        for scores in workers.map(lambda call: analyze_column(timeline, values, *call), calls):
            _retain_strongest(best, scores)
    best.evidence[:] -= np.log(TESTS_PER_COLUMN * len(values) + 1)
    return best


def analyze_column(
    timeline: Timeline, values: np.ndarray, column: int, out: SeriesScores | None = None
) -> SeriesScores:
    """Test one column of `values`."""
    scores = (out or SeriesScores.allocate(timeline)).reset(column)
    _score_groups(timeline, values[column].take(timeline.rows), scores)
    return scores


@kernel
def _score_gaps(timeline: Timeline, scores: SeriesScores) -> None:
    for group, history_count in enumerate(timeline.history_counts):
        start, stop = timeline.offsets[group], timeline.offsets[group + 1]
        if history_count >= MIN_SERIES_ROWS:
            evidence, gaps = scores.evidence[start:stop], scores.lengths[start:stop]
            normal_gap = score_gaps(timeline.seconds[start:stop], history_count, evidence, gaps)
            for row in range(start, stop):
                if scores.evidence[row] > 0:
                    scores.tests[row], scores.expected[row] = SeriesTest.GAP_BEFORE.value, normal_gap
            if evidence[1] > 0 and history_count == stop - start:
                evidence[0], evidence[1], gaps[0] = evidence[1], 0.0, gaps[1]
                scores.tests[start], scores.expected[start] = SeriesTest.GAP_AFTER.value, normal_gap


@kernel
def _score_groups(timeline: Timeline, values: np.ndarray, scores: SeriesScores) -> None:
    for group, history_count in enumerate(timeline.history_counts):
        start, stop = timeline.offsets[group], timeline.offsets[group + 1]
        if history_count >= MIN_SERIES_ROWS:
            span = timeline.seconds[start + history_count - 1] - timeline.seconds[start]
            score_runs(
                values[start:stop],
                history_count,
                span,
                scores.evidence[start:stop],
                scores.lengths[start:stop],
            )
            _score_values(timeline, values, start, stop, start + history_count, scores)


@kernel
def _score_values(
    timeline: Timeline, all_values: np.ndarray, start: int, stop: int, history_stop: int, scores: SeriesScores
) -> None:
    """Test the residuals of the non-NULL rows in `start:stop`, and overwrite the weaker results of `score_runs`."""
    rows, count, history_count = np.empty(stop - start, np.int64), 0, 0
    for row in range(start, stop):
        scores.tests[row] = SeriesTest.RUN.value
        if np.isfinite(all_values[row]):
            rows[count], count, history_count = row, count + 1, history_count + (row < history_stop)
    if history_count < MIN_SERIES_ROWS:
        return
    values, clock_seconds, slots = (
        np.empty(count),
        np.empty(count),
        np.empty((len(timeline.slots), count), np.uint16),
    )
    for index in range(count):
        values[index] = min(max(all_values[rows[index]], -MAX_MAGNITUDE), MAX_MAGNITUDE)
        clock_seconds[index] = timeline.clock_seconds[rows[index]]
    for season in range(len(slots)):
        for index in range(count):
            slots[season, index] = timeline.slots[season, rows[index]]

    expected, spreads, evidence, deviations = (
        np.empty(count),
        np.empty(count),
        np.empty(count),
        np.empty(count),
    )
    run_lengths = np.empty(count, np.int64)
    season = forecast_values(clock_seconds, slots, values, history_count, expected)
    estimate_spreads(values, expected, history_count, spreads)
    score_residuals(values, expected, spreads, history_count, evidence, run_lengths, deviations)
    for index in range(count):
        row = rows[index]
        scores.expected[row], scores.spreads[row] = expected[index], spreads[index]
        scores.seasons[row], scores.deviations[row] = season, min(deviations[index], MAX_DEVIATION)
        # An outage is the more specific finding, and it also causes residuals.
        if scores.evidence[row] < MIN_OUTAGE_EVIDENCE:
            scores.tests[row], scores.lengths[row] = SeriesTest.RESIDUAL.value, run_lengths[index]
        scores.evidence[row] = max(scores.evidence[row], evidence[index])


@kernel
def _retain_strongest(best: SeriesScores, scores: SeriesScores) -> None:
    for row in range(len(best.evidence)):
        best.deviations[row] = max(best.deviations[row], scores.deviations[row])
        # A gap also makes the forecast wrong, so it remains the finding. Any column replaces an empty entry.
        if best.evidence[row] == 0 if best.columns[row] < 0 else scores.evidence[row] > best.evidence[row]:
            best.columns[row] = scores.columns[row]
            best.tests[row], best.seasons[row] = scores.tests[row], scores.seasons[row]
            best.lengths[row], best.expected[row] = scores.lengths[row], scores.expected[row]
            best.spreads[row] = scores.spreads[row]
        best.evidence[row] = max(best.evidence[row], scores.evidence[row])
