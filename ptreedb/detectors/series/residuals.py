"""Evidence from the residuals of one series: for each row alone, and for the runs of rows centered on it.

Each statistic is compared with a Student t distribution that is fitted to its values in the history. That accounts
for autocorrelation and heavy tails, neither of which is modeled otherwise.
"""

import numpy as np

from ptreedb.detectors.series.quantiles import sample_values, select_rank
from ptreedb.runtime.jit import inline_kernel, kernel

RUN_LENGTHS = (5, 17, 65, 257)
PADDING = RUN_LENGTHS[-1] // 2 + 1
MIN_RUNS = 10  # in the history, for a run length to be tested
MAX_RUN_TERM = 4.0  # in deviations, so that one spike does not implicate the rows around it
MIN_SPREAD_FRACTION = 0.4
BAND_DEVIATIONS = 2.6
GAUSSIAN_MEAN_DEVIATION, GAUSSIAN_QUARTILE = 0.8, 1.15  # of the absolute value
MAX_RANKING_TERM = 50.0
MIN_T_STATISTIC = 2.0  # Weaker evidence counts as none.


@kernel
def estimate_spreads(
    values: np.ndarray, expected: np.ndarray, history_count: int, spreads: np.ndarray
) -> None:
    """Fill `spreads` with each row's standard deviation, as a linear function of its expected value."""
    errors, center, resolution = spreads[:history_count], 0.0, np.inf
    for row in range(history_count):
        errors[row], center = abs(values[row] - expected[row]), center + expected[row] / history_count
        if row and values[row] != values[row - 1]:
            resolution = min(resolution, abs(values[row] - values[row - 1]))
    sample = sample_values(errors)
    limit = select_rank(sample, len(sample) * 19 // 20) or np.inf
    mean_error = covariance = variance = 0.0
    for row in range(history_count):
        mean_error += min(errors[row], limit) / history_count
        covariance += (expected[row] - center) * min(errors[row], limit)
        variance += (expected[row] - center) ** 2
    slope = covariance / variance if 0 < variance < np.inf else 0.0
    floor = max(
        MIN_SPREAD_FRACTION * mean_error, min(resolution / 4, 4 * mean_error), 1e-9 * abs(center), 1e-150
    )
    for row in range(len(values)):
        spreads[row] = max(mean_error + slope * (expected[row] - center), floor) / GAUSSIAN_MEAN_DEVIATION


@kernel
def _fit_student(statistics: np.ndarray) -> tuple[float, float]:
    """Return the scale and the tail weight (1 / degrees of freedom) of absolute `statistics`.

    Both come from two quantiles. The weight is an upper estimate: few values cannot rule out a heavy tail.
    """
    sample = sample_values(statistics)
    high = select_rank(sample, len(sample) - 1 - max(len(sample) // 50, 1))
    low = max(select_rank(sample, len(sample) * 3 // 4), high / 8, 1e-3)
    tail_weight = min(max(np.log(max(high / low, 1.0)) - 0.7, 0.0) / 1.4, 1.0)
    return low / (GAUSSIAN_QUARTILE + 0.85 * tail_weight), tail_weight + 0.02 + 0.7 / np.sqrt(len(statistics))


@inline_kernel
def _compute_evidence(t_statistic: float, tail_weight: float) -> float:
    """Return a lower bound on -log of the two-sided tail probability."""
    if t_statistic < MIN_T_STATISTIC:
        return 0.0
    return np.log1p(min(t_statistic * t_statistic, 1e300) * tail_weight) / (2 * tail_weight)


@kernel
def _accumulate_clipped(z_scores: np.ndarray, limit: float) -> np.ndarray:
    """Return the cumulative sums of the clipped `z_scores`, extended by PADDING constant entries at both ends."""
    sums, total = np.zeros(len(z_scores) + 2 * PADDING), 0.0
    padded = sums[PADDING:]
    for row in range(len(padded)):
        if row < len(z_scores):
            total += min(max(z_scores[row], -limit), limit)
        padded[row] = total
    return sums


@kernel
def score_residuals(
    values: np.ndarray,
    expected: np.ndarray,
    spreads: np.ndarray,
    history_count: int,
    evidence: np.ndarray,
    run_lengths: np.ndarray,
    deviations: np.ndarray,
) -> None:
    """Fill each row's `evidence`, the length of the run that gave it, and its largest deviation for ranking.

    Where the adjacent rows predict a row better than the forecast, `expected` and `spreads` are replaced.
    """
    z_scores, magnitudes = np.empty(len(values)), np.empty(len(values))
    for row in range(len(values)):
        z_scores[row] = (values[row] - expected[row]) / spreads[row]
        magnitudes[row] = abs(z_scores[row])
    scale, tail_weight = _fit_student(magnitudes[:history_count])
    for row in range(len(values)):
        deviations[row], run_lengths[row] = magnitudes[row] / scale, 1
        evidence[row] = _compute_evidence(deviations[row], tail_weight)

    sums = _accumulate_clipped(z_scores, MAX_RUN_TERM * scale)
    ranking_sums, means = _accumulate_clipped(z_scores, MAX_RANKING_TERM * scale), np.empty(len(values))
    signed_means = np.empty(len(values))
    for run_length in RUN_LENGTHS:
        if history_count < MIN_RUNS * run_length:
            break
        first, last = PADDING - run_length // 2 - 1, PADDING + run_length // 2
        before, after = sums[first:], sums[last:]
        for row in range(len(values)):
            signed_means[row] = (after[row] - before[row]) / run_length
            means[row] = abs(signed_means[row])
        # A long shift would pass for a heavy tail, so only the number of independent runs sets the tail weight.
        sample, tail_weight = sample_values(means[:history_count]), 0.03 + 2.5 * run_length / history_count
        run_scale = select_rank(sample, len(sample) * 3 // 4) / GAUSSIAN_QUARTILE
        run_scale = max(run_scale, 0.8 * scale / np.sqrt(run_length))
        before, after, factor = ranking_sums[first:], ranking_sums[last:], 1 / (run_length * run_scale)
        for row in range(len(values)):
            deviations[row] = max(deviations[row], abs(after[row] - before[row]) * factor)
        for row in range(len(values)):
            # A row belongs to a shift only if it deviates itself, in the same direction.
            deviation = z_scores[row] if signed_means[row] > 0 else -z_scores[row]
            is_member = deviation > max(means[row] / 2, MIN_T_STATISTIC * scale)
            if is_member and means[row] > MIN_T_STATISTIC * run_scale:
                run_evidence = _compute_evidence(means[row] / run_scale, tail_weight)
                if run_evidence > evidence[row]:
                    evidence[row], run_lengths[row] = run_evidence, run_length

    # In a smooth series, a spike can be within the forecast's error and yet far from both adjacent rows.
    for row in range(1, history_count):
        magnitudes[row] = abs(z_scores[row] - z_scores[row - 1])
    step_scale, tail_weight = _fit_student(magnitudes[1:history_count])
    for row in range(1, len(values) - 1):
        before, after = z_scores[row - 1], z_scores[row + 1]
        t_statistic = max(z_scores[row] - max(before, after), min(before, after) - z_scores[row]) / step_scale
        spike_evidence = _compute_evidence(t_statistic, tail_weight)
        if spike_evidence > evidence[row]:
            evidence[row], run_lengths[row] = spike_evidence, 1
            expected[row] += spreads[row] * (before + after) / 2
            spreads[row] *= step_scale
