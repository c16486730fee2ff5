"""Converts a nonnegative statistic to odds: the reciprocal of its tail probability.

Up to the 99.5th percentile the probability is empirical. Above it, where a sample has few values and the errors
are among them, it follows a generalized Pareto distribution through the 95th and 99.5th percentiles. The shape is
an upper estimate from their ratio: near 0 for a Gaussian, and about 1/3 for Student's t with 3 degrees of freedom.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.robust import get_quantile
from ptreedb.runtime.jit import kernel

KNOT_COUNT = 32
MIN_SHAPE, SHAPE_OFFSET = 0.02, 0.25
MAX_LINEAR_EVIDENCE = 25.0  # Larger evidence grows logarithmically, so that odds stay finite and distinct.


class Tail(NamedTuple):
    threshold: float
    slope: float
    shape: float
    knots: np.ndarray  # float64[KNOT_COUNT + 1]: the odds at equal steps from 0 to `threshold`
    bound: float  # The statistic of about 99% of valid rows is below this.

    def compute_odds(self, statistics: np.ndarray) -> np.ndarray:
        """Return odds of at least 1, and 1 for NaN."""
        odds = np.empty(len(statistics))
        _compute_odds(statistics, self.threshold, self.slope, self.shape, self.knots, odds)
        return odds


def fit_tail(statistics: np.ndarray, min_shape: float = 0.0, max_shape: float = 1.0) -> Tail:
    """Fit the distribution of `statistics`, which are scaled so that a typical one is at most 1."""
    ordered, count = np.sort(statistics), len(statistics)
    # The threshold needs some values above it, so it is lower in a small sample.
    mass = min(max(0.005, min(10 / count, 0.01), 4 / count), 0.25)
    low = max(get_quantile(ordered, max(1 - 10 * mass, 0.5)), 1.0)
    high = max(get_quantile(ordered, 1 - mass), 1.4 * low)
    shape = min(max(math.log10(high / low - 1) + SHAPE_OFFSET, min_shape, MIN_SHAPE), max_shape)
    shape = max(shape, 2 / math.sqrt(count) - 0.04)  # A small sample cannot rule out a heavy tail.
    survival = 1 - ordered.searchsorted(np.arange(KNOT_COUNT + 1) * (high / KNOT_COUNT)) / count
    slope = (1 - min(10, 0.5 / mass) ** -shape) / (high - low)
    bound = high + ((mass * min(100, 2 * count)) ** shape - 1) / slope
    return Tail(high, slope, shape, 1 / np.maximum(survival, mass), min(bound, (2.5 + 20 * mass) * low))


@kernel
def _compute_odds(
    statistics: np.ndarray, threshold: float, slope: float, shape: float, knots: np.ndarray, odds: np.ndarray
) -> None:
    for row in range(len(statistics)):
        position = statistics[row] * (KNOT_COUNT / threshold)
        if position < KNOT_COUNT:
            knot = int(position)
            odds[row] = knots[knot] + (position - knot) * (knots[knot + 1] - knots[knot])
        elif position >= KNOT_COUNT:
            evidence = math.log1p(min(max(statistics[row] - threshold, 0.0) * slope, 1e300)) / shape
            if evidence > MAX_LINEAR_EVIDENCE:
                evidence = MAX_LINEAR_EVIDENCE + 4 * math.log1p((evidence - MAX_LINEAR_EVIDENCE) / 4)
            odds[row] = knots[KNOT_COUNT] * math.exp(evidence)
        else:
            odds[row] = 1.0
