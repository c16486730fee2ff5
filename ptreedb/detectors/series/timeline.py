"""The order of a table's rows in time, and the test for whether they form a series."""

from typing import NamedTuple

import numpy as np

from ptreedb.detectors.series.forecast import compute_slots

MIN_SERIES_ROWS = 24
MIN_DISTINCT_FRACTION = 0.9
MIN_AUTOCORRELATION, MIN_AUTOCORRELATION_Z_SCORE = 0.1, 4.0


class Timeline(NamedTuple):
    """The distinct rows that have a time, by group and then by time. Each group is one series."""

    rows: np.ndarray  # int64[m]: the input row at each position
    positions: np.ndarray  # int64[n]: the position of each input row, or -1 if its time is NULL
    seconds: np.ndarray  # float64[m]: elapsed time, which measures gaps
    clock_seconds: np.ndarray  # float64[m]: local time, which determines the season
    slots: np.ndarray  # uint16[SEASON_COUNT, m]
    offsets: np.ndarray  # int64[group_count + 1]
    # int64[group_count]: the leading rows of each series that models are fitted on
    history_counts: np.ndarray


def build_timeline(
    seconds: np.ndarray, clock_seconds: np.ndarray, groups: np.ndarray, hashes: np.ndarray, history_count: int
) -> Timeline:
    """Order n rows, of which the first `history_count` are the history and the others are new.

    `hashes` (uint64[n]) identify rows by value. They order rows with equal times, so row order has no effect.
    """
    rows = np.flatnonzero(np.isfinite(seconds))
    rows = rows[seconds[rows].argsort(kind="stable")]
    rows = rows[groups[rows].argsort(kind="stable")]
    is_tied = (np.diff(seconds[rows]) == 0) & (np.diff(groups[rows]) == 0)
    if is_tied.any():
        instants = np.cumsum(np.r_[0, ~is_tied])
        rows = rows[np.lexsort((hashes[rows], rows >= history_count, instants))]
        is_tied &= (np.diff(hashes[rows]) == 0) & ~np.diff(rows >= history_count)
    is_distinct = np.r_[True, ~is_tied][: len(rows)]
    positions = np.full(len(seconds), -1)
    positions[rows] = is_distinct.cumsum() - 1
    rows = rows[is_distinct]

    offsets = np.flatnonzero(np.diff(groups[rows], prepend=-np.inf, append=np.inf))
    history_sums = np.r_[0, np.cumsum(rows < history_count)]
    history_counts = np.diff(history_sums[offsets])
    # New rows that do not all follow the history cannot be forecast from it, so that series is fitted as a whole.
    is_prefix = history_sums[offsets[:-1] + history_counts] == history_sums[offsets[1:]]
    history_counts = np.where(is_prefix, history_counts, np.diff(offsets))
    clock_seconds = clock_seconds[rows]
    return Timeline(
        rows, positions, seconds[rows], clock_seconds, compute_slots(clock_seconds), offsets, history_counts
    )


def is_series(timeline: Timeline, values: np.ndarray) -> bool:
    """Return whether the times are nearly unique in each group, and a column of `values` is correlated along them."""
    is_adjacent = np.ones(max(len(timeline.rows) - 1, 0), bool)
    is_adjacent[timeline.offsets[1:-1] - 1] = False
    tie_count = np.count_nonzero(is_adjacent & (np.diff(timeline.seconds) == 0))
    if len(timeline.rows) - tie_count < MIN_DISTINCT_FRACTION * len(timeline.positions):
        return False
    if len(timeline.rows) < MIN_SERIES_ROWS * len(timeline.history_counts):
        return False
    return any(_is_autocorrelated(column[timeline.rows], timeline.offsets, is_adjacent) for column in values)


def _is_autocorrelated(values: np.ndarray, offsets: np.ndarray, is_adjacent: np.ndarray) -> bool:
    """Test the lag-1 autocorrelation of the ranks, after removing each group's mean rank."""
    is_valid = np.isfinite(values)
    ordered = np.sort(values[is_valid])
    ranks = np.where(is_valid, ordered.searchsorted(values) + ordered.searchsorted(values, "right"), 0.0)
    means = np.add.reduceat(ranks, offsets[:-1]) / np.maximum(
        np.add.reduceat(is_valid * 1.0, offsets[:-1]), 1
    )
    ranks = np.where(is_valid, ranks - means.repeat(np.diff(offsets)), 0.0)
    covariance, variance = (ranks[1:] * ranks[:-1])[is_adjacent].sum(), np.square(ranks).sum()
    minimum = max(MIN_AUTOCORRELATION, MIN_AUTOCORRELATION_Z_SCORE / np.sqrt(max(len(ordered), 1)))
    return bool(covariance > minimum * variance)
