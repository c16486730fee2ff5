"""Shrinks a column's spread in the small groups of `per` toward the pooled spread, under `scale='auto'`.

The deviation of a few rows is unreliable in both directions: two close values make it tiny, and one outlier inflates
it enough to mask itself. So a small group takes the pooled within-group spread, limited to the interval that its
rows make plausible. The interval narrows as the group grows, so a group on another scale keeps that scale.

Few rows are also far apart, which raises every distance score. The spread of a small group is widened to offset that.
"""

import numpy as np

MAX_SMALL_GROUP_ROWS = 100  # In a larger group, clipping to the 1st and 99th percentiles removes an outlier.
MAD_TO_DEVIATION = 1.4826  # for a normal distribution
MAX_DEVIATION_TO_MAD = 3.0  # A larger ratio is attributed to outliers.
# The natural logarithm of each limit's factor, times the group's degrees of freedom. The upper limit is wider,
# because a few rows are much more often close together by chance than far apart.
LOG_LOWER_LIMIT, LOG_UPPER_LIMIT = -2.0, 12.0
SPARSITY = 8.0  # Calibrated on normal data, so that the top scores of clean groups of any size are similar.


@np.errstate(over="ignore")
def pool_spreads(spreads: np.ndarray, mads: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return each group's spread after pooling: float64[groups]. It is 0 only if every group is constant.

    spreads: of each group alone, 0 if constant. mads: the median absolute deviations. sizes: the value counts.
    """
    is_small, varies = sizes <= MAX_SMALL_GROUP_ROWS, spreads > 0
    if not varies.any():
        return spreads
    robust = mads * MAD_TO_DEVIATION
    lower = np.minimum(spreads, robust)
    upper = np.where(is_small & (robust > 0), np.minimum(spreads, MAX_DEVIATION_TO_MAD * robust), spreads)

    # If most values of a small group are equal, its spread may be that of one outlier.
    is_reliable = varies & (~is_small | (robust > 0))
    donors = is_reliable if is_reliable.any() else varies
    pooled = _compute_weighted_median(upper[donors], sizes[donors] - 1)

    freedom = np.maximum(sizes - 1, 1)
    limited = np.clip(
        pooled, lower * np.exp(LOG_LOWER_LIMIT / freedom), upper * np.exp(LOG_UPPER_LIMIT / freedom)
    )
    shrunk = np.where(varies, np.where(is_small, limited, spreads), pooled)
    return np.where(is_small, shrunk * np.sqrt(1 + SPARSITY / freedom), shrunk)


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    totals = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(totals, totals[-1] / 2)]])
