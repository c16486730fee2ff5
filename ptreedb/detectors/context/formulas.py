"""A robust linear formula that estimates one number from a few others.

A formula is fitted on linear features, where it finds sums, or on log features, where it finds products. Terms
are chosen by forward selection, and rows are reweighted by their residuals so that errors do not bias the slopes.
No BLAS routine is called, so the result does not depend on the number of threads.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.encoding import Transform, apply_transform
from ptreedb.detectors.context.robust import (
    MIN_SCALE,
    compute_group_deviations,
    compute_spread,
    compute_weights,
    get_quantile,
)
from ptreedb.runtime.jit import kernel

MAX_TERMS = 6
MAX_DESIGN_ROWS = 1024
ITERATION_COUNT = 3
MIN_GAIN = 0.02  # The fraction of the remaining variance that a term must explain,
MIN_GAIN_ROWS = 20  # and the same in rows, which keeps a small table from fitting noise.
EXACT_ERROR = 1e-4  # relative to the target's spread
CLIP_FRACTION = 0.005


class Formula(NamedTuple):
    inputs: np.ndarray  # int64[term_count]: indexes into `Rows.features`
    slopes: np.ndarray  # float64[term_count]
    defaults: np.ndarray  # float64[term_count]: the feature that replaces NULL
    null_margins: np.ndarray  # float64[term_count]: the uncertainty that this adds, in spreads of the target
    intercept: float
    transform: Transform  # of the formula's result


class Design:
    """The features of the first sample rows, with NULLs imputed and tails clipped, as deviations from a median.

    With `groups`, that is the median of the row's group, so that slopes describe the variation within groups.
    """

    def __init__(self, features: np.ndarray, columns: list[int], groups: np.ndarray | None) -> None:
        self.is_valid = np.zeros((len(features), min(features.shape[1], MAX_DESIGN_ROWS)), bool)
        self.matrix, self.medians = np.zeros(self.is_valid.shape), np.zeros(len(features))
        for index in (2 * column + is_log for column in columns for is_log in range(2)):
            is_valid = ~np.isnan(features[index])
            values = features[index, is_valid]
            ordered = np.sort(values)
            self.medians[index] = get_quantile(ordered, 0.5)
            if groups is None:
                values = values - self.medians[index]
            else:
                values = compute_group_deviations(values, groups[is_valid])[0]
            self.is_valid[index] = is_valid[:MAX_DESIGN_ROWS]
            values = values[: np.count_nonzero(self.is_valid[index])]
            self.matrix[index, self.is_valid[index]] = values
        ordered, rank = np.sort(self.matrix), math.ceil(CLIP_FRACTION * (self.matrix.shape[1] - 1))
        self.matrix = self.matrix.clip(ordered[:, [rank]], ordered[:, [-1 - rank]])
        self.spreads = np.abs(self.matrix).mean(axis=1)

    def fit_formula(self, target: int, candidates: np.ndarray, transform: Transform) -> Formula | None:
        """Estimate the feature `target` from some of the features `candidates`. Return None if none helps."""
        matrix = self.matrix[np.append(candidates, target)].compress(self.is_valid[target], axis=1)
        row_count = matrix.shape[1]
        if row_count <= MIN_GAIN_ROWS / 2 or not len(candidates):
            return None
        weights, min_gain = np.ones(row_count), max(MIN_GAIN, 1 - math.exp(-MIN_GAIN_ROWS / row_count))
        for _ in range(ITERATION_COUNT):
            slopes, intercept, residuals = _regress(matrix, weights, min_gain)
            if not slopes.any():
                return None
            weights = compute_weights(residuals / (3 * compute_spread(residuals) + MIN_SCALE))
        terms = np.flatnonzero(slopes)
        inputs, slopes = candidates[terms], slopes[terms]
        # If most rows satisfy the formula exactly, refit on those alone, so that expected values are exact too.
        if (error := get_quantile(np.sort(np.abs(residuals)), 0.8)) < EXACT_ERROR * self.spreads[target]:
            weights = compute_weights(residuals / (3 * error + MIN_SCALE))
            slopes, intercept, _ = _regress(matrix[np.append(terms, -1)], weights, 0.0)
        intercept += self.medians[target] - (self.medians[inputs] * slopes).sum()
        null_margins = np.minimum(np.abs(slopes) * self.spreads[inputs] / self.spreads[target], 1)
        return Formula(inputs, slopes, self.medians[inputs], null_margins, float(intercept), transform)


def _regress(
    matrix: np.ndarray, weights: np.ndarray, min_gain: float
) -> tuple[np.ndarray, float, np.ndarray]:
    """Regress the last row of `matrix` on a few others. Return the slopes (0 if unused), intercept and residuals."""
    means, slopes = np.einsum("ij,j->i", matrix, weights) / weights.sum(), np.empty(len(matrix) - 1)
    weighted = (matrix - means[:, None]) * np.sqrt(weights)
    _select_terms(np.einsum("ik,jk->ij", weighted, weighted), min_gain, slopes)
    intercept = float(means[-1] - (means[:-1] * slopes).sum())
    return slopes, intercept, matrix[-1] - np.einsum("ij,i->j", matrix[:-1], slopes) - intercept


@kernel
def _select_terms(gram: np.ndarray, min_gain: float, slopes: np.ndarray) -> None:
    """Regress the last variable of the covariance matrix `gram` on a few others, by the sweep operator.

    Selection continues past a term that gains less than `min_gain`, because a difference of two terms may gain more.
    """
    target = len(slopes)
    variances, is_selected = np.empty(target + 1), np.zeros(target + 1, np.bool_)
    for index in range(target + 1):
        variances[index] = gram[index, index]
    for index in range(target):
        slopes[index] = 0.0
    max_variance = variances[target]
    for _ in range(MAX_TERMS):
        pivot, best_gain = -1, 1e-15 * variances[target]
        for index in range(target):
            if not is_selected[index] and gram[index, index] > 1e-13 * variances[index]:
                gain = gram[index, target] / gram[index, index] * gram[index, target]
                if gain > best_gain:
                    pivot, best_gain = index, gain
        if pivot < 0:
            break
        is_selected[pivot], diagonal = True, gram[pivot, pivot]
        for column in range(target + 1):
            gram[pivot, column] /= diagonal
        for index in range(target + 1):
            factor = 0.0 if index == pivot else gram[index, pivot]
            for column in range(target + 1):
                gram[index, column] -= factor * gram[pivot, column]
        max_variance *= 1 - min_gain
        if gram[target, target] < max_variance:
            max_variance = gram[target, target]
            for index in range(target):
                slopes[index] = gram[index, target] if is_selected[index] else 0.0


@kernel
def apply_formula(
    formula: Formula,
    features: np.ndarray,
    transform: Transform,
    low: float,
    high: float,
    spread: float,
    estimates: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Set `estimates` to the formula's result under `transform`, clipped to [low, high].

    `margins` is the added uncertainty: the amount clipped, and a multiple of `spread` for each NULL input.
    """
    for row in range(len(estimates)):
        estimates[row], margins[row] = formula.intercept, 0.0
    for term in range(len(formula.inputs)):
        inputs, slope = features[formula.inputs[term]], formula.slopes[term]
        default, margin = formula.defaults[term], formula.null_margins[term] * spread
        for row in range(len(estimates)):
            is_null = np.isnan(inputs[row])
            estimates[row] += slope * (default if is_null else inputs[row])
            margins[row] += margin if is_null else 0.0
    if formula.transform.is_log != transform.is_log:
        origin, scale, is_log = formula.transform
        for row in range(len(estimates)):
            estimate = math.sinh(estimates[row]) if is_log else estimates[row]
            estimates[row] = apply_transform(estimate * scale + origin, transform)
    for row in range(len(estimates)):
        clipped = min(max(estimates[row], low), high)
        margins[row] += abs(estimates[row] - clipped)
        estimates[row] = clipped
