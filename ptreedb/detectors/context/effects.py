"""Group effects: what a row's categories and bins add to a number's estimate, and to the log of its spread.

Effects are fitted in stages. Each stage groups the current residuals by the context with the least leave-one-out
error, and adds each group's mean, shrunk toward 0. The spread also grows by the uncertainty of that mean, so a
small or unseen group is judged leniently. A sample row is scored with its own contribution removed.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.encoding import Encoder
from ptreedb.detectors.context.robust import (
    MIN_SCALE,
    clip_tails,
    compute_group_deviations,
    compute_group_medians,
    compute_spread,
    compute_weights,
    get_quantile,
)
from ptreedb.runtime.jit import kernel

SHIFT, LOG_SPREAD, VARIANCE = range(3)
CENTER_STAGES, SPREAD_STAGES = 6, 4
PRIORS = np.array([1e-4, 0.01, 0.1, 1.0, 5.0, 25.0])  # in rows
MIN_GAIN, MIN_GAIN_ROWS = 0.01, 8
MAX_RETAINED_CANDIDATES = 10
SELECTION_ROWS = 4096
SPREAD_OFFSET = 0.5  # Added to a relative error before its logarithm, which an error of 0 would dominate.
WEIGHT_SCALE = 4.0  # A deviation of this many spreads has a quarter of the weight.
GROUP_CENTER_PRIOR, GROUP_SPREAD_PRIOR = 1e-12, 0.2  # `per` groups share almost nothing.
# About degrees of freedom * log(Student's t quantile / Gaussian quantile), at tail probabilities 0.005 and 1e-6.
STUDENT_CORRECTIONS = 3.0, 8.5
MIN_MEMBER_WEIGHT, MIN_REJECTED_ROWS, MIN_REJECTED_FRACTION = 0.02, 4, 0.1
MAX_GROUP_ERROR = 8.0  # in median errors


class Effects(NamedTuple):
    contexts: np.ndarray  # int64[stage_count]: indexes into `Rows.codes`
    starts: np.ndarray  # int64[stage_count]: where each stage's groups start in `table`
    table: np.ndarray  # float64[·, 3], indexed by SHIFT, LOG_SPREAD and VARIANCE
    corrections: np.ndarray  # float32[fitted_count, 3]: what removes a sample row's own contribution
    log_spread: float


class EffectsBuilder:
    """Fits `Effects` to the non-NULL sample rows of one column, whose contexts are `codes`."""

    def __init__(
        self, codes: np.ndarray, encoder: Encoder, candidates: np.ndarray, group: int | None
    ) -> None:
        self.codes, self.code_counts, self.group = codes, encoder.code_counts, group
        self.binned_contexts = {*encoder.numbers, len(codes) - 1}
        self.candidates = candidates[candidates != group]
        self.tables: dict[int, np.ndarray] = {}
        self.held_out = np.zeros((3, codes.shape[1]))  # Each row's effects, from the other rows.
        self.center_contexts: list[int] = []
        self.log_spread = 0.0

    def fit_center(self, residuals: np.ndarray) -> np.ndarray:
        """Fit the shifts, and return the leave-one-out errors."""
        errors, candidates = residuals, self.candidates
        if self.group is not None:
            deviations, scales = compute_group_deviations(residuals, self.codes[self.group])
            self._add_stage(
                self.group,
                SHIFT,
                errors,
                compute_weights(deviations / (WEIGHT_SCALE * scales)),
                GROUP_CENTER_PRIOR,
            )
            errors = residuals - self.held_out[SHIFT]
        # Later stages add the same shift to every `per` group, so they must help in relative terms.
        inverse_scales = 1.0 if self.group is None else 1 / scales
        for _ in range(CENTER_STAGES):
            context, prior, candidates = self._choose_context(clip_tails(errors * inverse_scales), candidates)
            if context < 0:
                break
            groups, group_count = self.codes[context], self.code_counts[context]
            deviations = errors - compute_group_medians(errors, groups, group_count)[groups]
            weights = compute_weights(deviations / (WEIGHT_SCALE * (compute_spread(deviations) + MIN_SCALE)))
            shifts = self._add_stage(context, SHIFT, errors, weights, prior)
            if context in self.binned_contexts:
                self._widen_mixed_bins(context, shifts, weights < MIN_MEMBER_WEIGHT)
            errors = residuals - self.held_out[SHIFT]
        return errors

    def fit_spread(self, errors: np.ndarray, floor: float) -> None:
        """Fit the spread of `errors`. Each stage refines the previous one, so a group can approach its own."""
        scale = max(compute_spread(errors), floor)
        errors = np.abs(errors) * scale / np.sqrt(scale * scale + self.held_out[VARIANCE])
        candidates, weights = self.candidates, np.ones(len(errors))
        if self.group is not None:
            self._fit_group_spreads(self.group, errors, scale, floor)
            scale = max(compute_spread(errors / np.exp(self.held_out[LOG_SPREAD])), floor)
        for _ in range(SPREAD_STAGES):
            targets = clip_tails(np.log(errors / (scale * np.exp(self.held_out[LOG_SPREAD])) + SPREAD_OFFSET))
            targets -= targets.mean()
            context, prior, candidates = self._choose_context(targets, candidates)
            if context < 0:
                break
            self._add_stage(context, LOG_SPREAD, targets, weights, max(prior, 1.0))
        self.log_spread = float(
            np.log(max(compute_spread(errors / np.exp(self.held_out[LOG_SPREAD])), floor))
        )

    def build_effects(self, is_valid: np.ndarray) -> Effects:
        """`is_valid` marks the sample rows that were fitted."""
        tables, corrections = list(self.tables.values()), np.zeros((len(is_valid), 3), np.float32)
        for output, held_out in enumerate(self.held_out):
            fitted = sum(table[:, output].take(self.codes[context]) for context, table in self.tables.items())
            corrections[:, output][is_valid] = held_out - fitted
        starts = np.cumsum([0, *map(len, tables)])[:-1]
        table = np.concatenate([*tables, np.empty((0, 3))])
        return Effects(np.array(list(self.tables), np.int64), starts, table, corrections, self.log_spread)

    def _widen_mixed_bins(self, context: int, shifts: np.ndarray, is_rejected: np.ndarray) -> None:
        """Add variance to each bin whose shift many of its rows contradict, as when it spans midnight."""
        groups = self.codes[context]
        rejected_counts = np.bincount(groups[is_rejected], minlength=len(shifts))
        if rejected_counts.max() >= MIN_REJECTED_ROWS:
            fractions = rejected_counts / np.maximum(np.bincount(groups, minlength=len(shifts)), 1)
            is_mixed = (rejected_counts >= MIN_REJECTED_ROWS) & (fractions >= MIN_REJECTED_FRACTION)
            variances = is_mixed * fractions * shifts * shifts
            self.tables[context][:, VARIANCE] += variances
            self.held_out[VARIANCE] += variances[groups]

    def _fit_group_spreads(self, context: int, errors: np.ndarray, scale: float, floor: float) -> None:
        groups, sizes = (
            self.codes[context],
            np.bincount(self.codes[context], minlength=self.code_counts[context]),
        )
        medians = compute_group_medians(errors, groups, len(sizes))[groups]
        targets = np.log(
            np.minimum(errors, MAX_GROUP_ERROR * medians + scale * (medians == 0)) + medians + floor
        )
        self._add_stage(
            context, LOG_SPREAD, targets - targets.mean(), np.ones(len(errors)), GROUP_SPREAD_PRIOR
        )
        # A few rows can be close together by chance, so a small group moves toward the table's spread, and further
        # if the groups' spreads differ by little more than chance.
        held_out = self.held_out[LOG_SPREAD]
        pooled, chance_variance = get_quantile(np.sort(held_out), 0.75), np.mean(1 / sizes[groups])
        low, high = STUDENT_CORRECTIONS
        high *= 3 if held_out.var() < 3 * chance_variance else 1
        for log_spreads, counts in (
            (self.tables[context][:, LOG_SPREAD], sizes),
            (held_out, sizes[groups] - 1),
        ):
            degrees_of_freedom = np.maximum(counts - 1, 1)
            log_spreads += np.clip(pooled - log_spreads, low / degrees_of_freedom, high / degrees_of_freedom)

    def _choose_context(self, targets: np.ndarray, contexts: np.ndarray) -> tuple[int, float, np.ndarray]:
        """Return the best of `contexts` or -1, its prior, and the candidates for the next stage."""
        targets = targets[: max(SELECTION_ROWS, len(targets) // 2)]
        losses = np.zeros((len(contexts), len(PRIORS)))
        _compute_losses(self.codes, self.code_counts, contexts, targets, losses)
        best, prior = divmod(int(losses.argmin()), len(PRIORS))
        min_gain = max(MIN_GAIN, MIN_GAIN_ROWS / len(targets))
        if losses[best, prior] >= (1 - min_gain) * len(targets) * targets.var():
            return -1, 0.0, contexts
        return (
            int(contexts[best]),
            PRIORS[prior],
            contexts[losses.min(axis=1).argsort(kind="stable")[:MAX_RETAINED_CANDIDATES]],
        )

    def _add_stage(
        self, context: int, output: int, targets: np.ndarray, weights: np.ndarray, prior: float
    ) -> np.ndarray:
        """Add the shrunken group means of `targets` to `output`, and return them."""
        table = self.tables.setdefault(context, np.zeros((self.code_counts[context], 3)))
        (totals, sizes), other_sizes = np.zeros((2, len(table))), np.empty(len(targets))
        _sum_groups(
            self.codes[context], targets, weights, totals, sizes, other_sizes, self.held_out[output], prior
        )
        sizes += prior
        table[:, output] += totals / sizes
        if output == SHIFT:
            self.center_contexts.append(context)
            # The variance between groups, of which shrinkage leaves this fraction unexplained.
            variance = prior * (totals * totals / sizes).sum() / len(targets)
            table[:, VARIANCE] += variance / sizes
            self.held_out[VARIANCE] += variance / other_sizes
        return totals / sizes


@kernel
def _sum_groups(
    groups: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    sizes: np.ndarray,
    other_sizes: np.ndarray,
    other_means: np.ndarray,
    prior: float,
) -> None:
    """Sum each group's targets and weights. Set `other_sizes`, and add to `other_means`, without each row."""
    for row in range(len(targets)):
        totals[np.uint32(groups[row])] += weights[row] * targets[row]
        sizes[np.uint32(groups[row])] += weights[row]
    for row in range(len(targets)):
        group = np.uint32(groups[row])
        other_sizes[row] = max(sizes[group] - weights[row], 0.0) + prior
        other_means[row] += (totals[group] - weights[row] * targets[row]) / other_sizes[row]


@kernel
def _compute_losses(
    codes: np.ndarray, code_counts: np.ndarray, contexts: np.ndarray, targets: np.ndarray, losses: np.ndarray
) -> None:
    """Add to losses[c, p] the squared leave-one-out error of the group means of contexts[c], under PRIORS[p]."""
    for index in range(len(contexts)):
        groups, sums = codes[contexts[index]], np.zeros((code_counts[contexts[index]], 3))
        for row in range(len(targets)):
            code, target = np.uint32(groups[row]), targets[row]
            sums[code, 0] += 1.0
            sums[code, 1] += target
            sums[code, 2] += target * target
        for group in range(len(sums)):
            size, total, squares = sums[group, 0], sums[group, 1], sums[group, 2]
            if size:
                for prior in range(len(PRIORS)):
                    weight = 1 / (size - 1 + PRIORS[prior])
                    cross_term = weight * (size * weight - 2 * (1 + weight)) * total * total
                    losses[index, prior] += (1 + weight) * (1 + weight) * squares + cross_term


@kernel
def apply_effects(
    effects: Effects, codes: np.ndarray, positions: np.ndarray, estimates: np.ndarray, spreads: np.ndarray
) -> None:
    """Add the shifts to `estimates`, and set `spreads`."""
    log_spreads, variances = spreads, np.empty(len(spreads))
    for row in range(len(estimates)):
        log_spreads[row], variances[row] = effects.log_spread, 0.0
        if 0 <= positions[row] < len(effects.corrections):
            estimates[row] += effects.corrections[positions[row], SHIFT]
            log_spreads[row] += effects.corrections[positions[row], LOG_SPREAD]
            variances[row] += effects.corrections[positions[row], VARIANCE]
    for stage in range(len(effects.contexts)):
        groups, table = codes[effects.contexts[stage]], effects.table[effects.starts[stage] :]
        for row in range(len(estimates)):
            group = np.uint32(groups[row])
            estimates[row] += table[group, SHIFT]
            log_spreads[row] += table[group, LOG_SPREAD]
            variances[row] += table[group, VARIANCE]
    for row in range(len(estimates)):
        spreads[row] = np.sqrt(np.exp(2 * log_spreads[row]) + max(variances[row], 0.0))
