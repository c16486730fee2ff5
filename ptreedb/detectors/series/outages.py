"""Evidence that the source of a series has failed: a run of NULLs, a stuck value, or a gap in time.

An outage is one finding, so only its first row gets the evidence. New rows all get it: a check of today's rows must
report an outage that began yesterday.
"""

import numpy as np

from ptreedb.detectors.series.forecast import WEEK
from ptreedb.detectors.series.quantiles import select_rank
from ptreedb.runtime.jit import inline_kernel, kernel

MIN_HISTORY_RUNS = 12
MIN_LENGTH_RATIO = 3.0
MIN_STUCK_ROWS = 6
WEEKS_PER_IGNORED_RUN, MAX_IGNORED_RUNS = 3, 5
MAX_NULL_FRACTION = 0.08
MAX_LINEAR_EVIDENCE = 25.0


@kernel
def _find_runs(values: np.ndarray) -> np.ndarray:
    """Return the row offsets of the maximal runs of equal `values`. NaN equals NaN."""
    offsets, run_count = np.empty(len(values) + 1, np.int64), 1
    offsets[0] = 0
    for row in range(1, len(values)):
        previous, value = values[row - 1], values[row]
        if previous != value and not (np.isnan(previous) and np.isnan(value)):
            offsets[run_count], run_count = row, run_count + 1
    offsets[run_count] = len(values)
    return offsets[: run_count + 1]


@kernel
def _find_normal_maximum(lengths: np.ndarray, span: float, is_in_sample: bool) -> float:
    """Return the longest normal one of the history's `lengths`, or infinity if there are too few.

    A few of the longest are ignored, so that an earlier outage does not hide the next. They are fewer than the weeks
    in `span`, so that a weekend remains normal.
    """
    if len(lengths) < MIN_HISTORY_RUNS:
        return np.inf
    ignored_count = min(int(span / (WEEKS_PER_IGNORED_RUN * WEEK)), MAX_IGNORED_RUNS, len(lengths) // 50)
    return select_rank(lengths, len(lengths) - 1 - max(ignored_count, int(is_in_sample)))


@inline_kernel
def _limit_evidence(evidence: float) -> float:
    return min(evidence, MAX_LINEAR_EVIDENCE) + np.log1p(max(evidence - MAX_LINEAR_EVIDENCE, 0.0))


@inline_kernel
def _compute_length_evidence(length: float, normal_maximum: float, count: int) -> float:
    """Return -log of the probability of `length` under an exponential tail through the maximum of `count` lengths."""
    ratio = length / normal_maximum
    return _limit_evidence(ratio * np.log(count)) if ratio > MIN_LENGTH_RATIO else 0.0


@kernel
def score_runs(
    values: np.ndarray, history_count: int, span: float, evidence: np.ndarray, run_lengths: np.ndarray
) -> None:
    """Fill `evidence` and `run_lengths` for the stuck values and the runs of NaN in one series."""
    offsets = _find_runs(values)
    lengths, length_count, null_count, longest_null_run = np.empty(len(offsets)), 0, 0, 0
    for run in range(len(offsets) - 1):
        length = min(offsets[run + 1], history_count) - offsets[run]
        if length > 0 and np.isnan(values[offsets[run]]):
            null_count, longest_null_run = null_count + length, max(longest_null_run, length)
        elif length > 0:
            lengths[length_count], length_count = length, length_count + 1
    normal_maximum = _find_normal_maximum(lengths[:length_count], span, history_count == len(values))
    null_fraction = (null_count - longest_null_run + 1) / (history_count + 1)

    for run in range(len(offsets) - 1):
        start, stop = offsets[run], offsets[run + 1]
        length, run_evidence = stop - start, 0.0
        if not np.isnan(values[start]):
            if length >= MIN_STUCK_ROWS:
                run_evidence = _compute_length_evidence(float(length), normal_maximum, length_count)
        elif null_fraction <= MAX_NULL_FRACTION and null_count < history_count / 2:
            run_evidence = _limit_evidence(-length * np.log(null_fraction))
        for row in range(start, stop):
            evidence[row] = run_evidence if row == start or row >= history_count else 0.0
            run_lengths[row] = length


@kernel
def score_gaps(seconds: np.ndarray, history_count: int, evidence: np.ndarray, gaps: np.ndarray) -> float:
    """Fill the `evidence` and the `gaps` before each row of one series, and return the longest normal gap."""
    lengths, length_count = np.empty(history_count), 0
    for row in range(len(seconds)):
        gaps[row] = seconds[row] - seconds[max(row - 1, 0)]
        if row < history_count and gaps[row] > 0:
            lengths[length_count], length_count = gaps[row], length_count + 1
    span = seconds[history_count - 1] - seconds[0]
    normal_maximum = _find_normal_maximum(lengths[:length_count], span, history_count == len(seconds))
    for row in range(len(seconds)):
        evidence[row] = _compute_length_evidence(gaps[row], normal_maximum, length_count)
    return normal_maximum
