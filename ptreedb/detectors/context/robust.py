"""Robust statistics for small arrays without NaN, free of the call overhead of `np.quantile`."""

import numpy as np

from ptreedb.runtime.jit import kernel

TRIM_FRACTION = 0.005
MIN_SCALE = 1e-12  # of a feature, which is typically 1
QUANTILE_ROWS = 2048  # Arrays are in pseudorandom order, so a prefix estimates a clipping bound.


def get_quantile(ordered: np.ndarray, fraction: float) -> float:
    """Return an element of the sorted array `ordered`, rounding the rank toward the median."""
    rank = fraction * (len(ordered) - 1)
    return float(ordered[int(rank) if fraction >= 0.5 else min(int(np.ceil(rank)), len(ordered) // 2)])


def clip_tails(values: np.ndarray, fraction: float = TRIM_FRACTION) -> np.ndarray:
    ordered = np.sort(values[:QUANTILE_ROWS])
    return np.minimum(
        np.maximum(values, get_quantile(ordered, fraction)), get_quantile(ordered, 1 - fraction)
    )


def compute_spread(residuals: np.ndarray) -> float:
    """Return the mean absolute residual, with the largest 1% clipped."""
    magnitudes = np.abs(residuals[:QUANTILE_ROWS])
    magnitudes.partition(rank := int(0.99 * (len(magnitudes) - 1)))
    magnitudes[rank:] = magnitudes[rank]
    return float(magnitudes.sum()) / len(magnitudes)


def compute_weights(relative_residuals: np.ndarray) -> np.ndarray:
    """Return Geman-McClure weights: 1 at 0, a quarter at 1, and small but positive far out."""
    return 1 / np.square(1 + np.square(np.minimum(np.abs(relative_residuals), 1e6)))


def compute_group_medians(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return float64[group_count], with 0 for an empty group. Of two middle values, the one nearer 0 is taken."""
    medians = np.zeros(group_count)
    _select_medians(values, values.argsort(), groups, np.bincount(groups, minlength=group_count), medians)
    return medians


def compute_group_deviations(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's deviation from its group's median, and the group's typical deviation, which is positive."""
    group_count = groups.max() + 1
    deviations = values - compute_group_medians(values, groups, group_count)[groups]
    magnitudes = np.abs(deviations)
    is_nonzero = magnitudes > 0
    scales = compute_group_medians(magnitudes[is_nonzero], groups[is_nonzero], group_count)
    return deviations, np.where(scales > MIN_SCALE, scales, max(compute_spread(deviations), MIN_SCALE))[
        groups
    ]


@kernel
def _select_medians(
    values: np.ndarray, order: np.ndarray, groups: np.ndarray, balances: np.ndarray, medians: np.ndarray
) -> None:
    """`balances` starts as the group sizes, and tracks the unvisited minus the visited rows of each group."""
    for row in order:
        group = groups[row]
        if balances[group] > 0 or (balances[group] == 0 and abs(values[row]) < abs(medians[group])):
            medians[group] = values[row]
        balances[group] -= 2
