"""Tests a number or time against its expected value and its local spread.

The expected value is a formula plus group effects. The statistic is the error divided by the spread, and its tail
probability comes from the sample. A heavy-tailed column is compared as asinh. Three rules adjust the result:

- In a column that is mostly one value, the other values are compared only with each other.
- A negative value is improbable in a column that has almost none, however wide the spread.
- An exception that many rows share, with a similar value and a similar error, is a pattern of the table, such as
  an arrival after midnight. Its probability is its frequency. A few dozen copies of an error are not enough.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.effects import EffectsBuilder, apply_effects
from ptreedb.detectors.context.encoding import Encoder, Rows, assign_bins, choose_edges
from ptreedb.detectors.context.findings import Finding, Reason, get_value
from ptreedb.detectors.context.formulas import Design, Formula, apply_formula
from ptreedb.detectors.context.robust import compute_group_deviations, compute_spread, get_quantile
from ptreedb.detectors.context.tails import Tail, fit_tail
from ptreedb.runtime.jit import kernel

MAX_INPUT_CANDIDATES = 24
MIN_RELATIVE_SPREAD = 0.003  # of the column's own spread
EXACT_RELATIVE_SPREAD = 0.0001  # A formula with smaller errors is exact, and needs no effects.
MAX_FITTED_SHAPE = 0.5  # Exceptions to a close fit look like a heavier tail, which would hide gross errors.
MAX_NEGATIVE_FRACTION = 0.002
MAX_SKEW = 1.6
MIN_TAIL_GROUP_ROWS = 8
MIN_EXCEPTION_ODDS = 100.0
MAX_EXCEPTIONS = 1024
EXCEPTION_TOLERANCE = 0.25  # relative to the error
MIN_PATTERN_ROWS, FULL_PATTERN_ROWS = 30.0, 100.0  # Between these, the odds fall to those of the frequency.
MAX_NAMED_CONTEXTS = 2


class Prediction(NamedTuple):
    """Arrays over rows, in the units of the column's feature."""

    estimates: np.ndarray
    spreads: np.ndarray
    ratios: np.ndarray  # |error| / spread; NaN for NULL


class Exceptions(NamedTuple):
    """The sample's cells with a large error."""

    targets: np.ndarray
    errors: np.ndarray
    represented_rows: float  # How many rows of the table each one stands for.
    odds: float  # The reciprocal of that as a fraction of the table.


class NumberTest:
    weight = 1.0

    def __init__(
        self,
        column: int,
        encoder: Encoder,
        sample: Rows,
        design: Design,
        contexts: np.ndarray,
        group: int | None,
    ) -> None:
        """Fit on `sample`. `contexts` are the candidate columns, most correlated first."""
        self.column, self.encoder = column, encoder
        number, is_valid = encoder.numbers[column], sample.codes[column] > 0
        groups = None if group is None else sample.codes[group][is_valid]
        features = sample.features[2 * column : 2 * column + 2].compress(is_valid, axis=1)
        linear_tail, log_tail = (_measure_tail(row, groups) for row in features)
        is_log = linear_tail > 4 and log_tail < 0.9 * linear_tail  # A Gaussian has about 3.
        self.feature, self.transform = 2 * column + is_log, number.log if is_log else number.linear
        self.resolution = number.resolution / self.transform.scale

        targets, ordered = features[int(is_log)], np.sort(features[int(is_log)])
        self.median = get_quantile(ordered, 0.5)
        self.limits = get_quantile(ordered, 0.001), get_quantile(ordered, 0.999)
        self.extremes = float(ordered[0]), float(ordered[-1])
        is_nonmodal = np.abs(targets - self.median) > self.resolution * 1e-6
        self.spread = compute_spread(targets[is_nonmodal] - self.median) if is_nonmodal.any() else 1.0
        scales = np.array([self.spread]) if groups is None else compute_group_deviations(targets, groups)[1]
        self.floor = MIN_RELATIVE_SPREAD * get_quantile(np.sort(scales), 0.1)

        def compute_loss(formula: Formula) -> float:
            errors = targets - self._apply_formula(formula, sample, self.limits)[0][is_valid]
            return compute_spread(
                errors if groups is None else compute_group_deviations(errors, groups)[0] / scales
            )

        inputs = np.array(
            [i for i in contexts if i in encoder.input_columns][:MAX_INPUT_CANDIDATES], np.int64
        )
        formulas = [
            Formula(inputs[:0], np.empty(0), np.empty(0), np.empty(0), self.median, self.transform),
            design.fit_formula(2 * column, 2 * inputs, number.linear),
            design.fit_formula(2 * column + 1, 2 * inputs + 1, number.log),
        ]
        self.formula = min(filter(None, formulas), key=compute_loss)
        self._fit_effects(sample, is_valid, contexts, group)
        self._fit_tails(sample, is_valid, is_nonmodal)
        self._fit_sign(np.sort(sample.values[column][is_valid]))
        self.tests_sign = self.is_nonnegative and not self.is_exact and group is None
        self.exceptions = Exceptions(np.empty(0), np.empty(0), 0.0, 0.0)

    def _fit_effects(
        self, sample: Rows, is_valid: np.ndarray, contexts: np.ndarray, group: int | None
    ) -> None:
        codes = sample.codes if is_valid.all() else sample.codes.compress(is_valid, axis=1)
        estimates, margins = (
            array[is_valid] for array in self._apply_formula(self.formula, sample, self.limits)
        )
        self.edges = choose_edges(np.sort(estimates))
        assign_bins(estimates, self.edges, codes[-1])
        builder = EffectsBuilder(codes, self.encoder, np.append(contexts, len(codes) - 1), group)
        residuals = sample.features[self.feature][is_valid] - estimates
        residuals -= residuals.clip(
            -margins, margins
        )  # No group should absorb what the margins already allow.
        max_exact_spread = self.floor * EXACT_RELATIVE_SPREAD / MIN_RELATIVE_SPREAD
        self.is_exact = len(self.formula.inputs) > 0 and compute_spread(residuals) < max_exact_spread
        if self.is_exact:
            builder.log_spread = math.log(self.floor / 3)
        else:
            builder.fit_spread(builder.fit_center(residuals), self.floor / 3)
        self.effects = builder.build_effects(is_valid)
        self.contexts = [index for index in dict.fromkeys(builder.center_contexts) if index < len(codes) - 1]

    def _fit_tails(self, sample: Rows, is_valid: np.ndarray, is_nonmodal: np.ndarray) -> None:
        self.side_scales = (1.0, 1.0)  # of the spread below and above the estimate
        estimates, _, ratios = (array[is_valid] for array in self.predict_cells(sample))
        is_above = sample.features[self.feature][is_valid] > estimates
        below, above = (1 + get_quantile(np.sort(ratios * mask), 0.99) for mask in (~is_above, is_above))
        skew = min(max(math.sqrt(above / below), 1 / MAX_SKEW), MAX_SKEW)
        self.side_scales = (1 / skew, skew)
        ratios /= np.where(is_above, skew, 1 / skew)
        # The errors of the rows that a formula was fitted on understate its tail, more so the fewer they are.
        min_shape = len(self.formula.inputs) / math.sqrt(len(ratios))
        self.tail = fit_tail(ratios, min_shape, MAX_FITTED_SHAPE if min_shape or self.contexts else 1.0)
        self.nonmodal_tail: Tail | None = (
            fit_tail(ratios[is_nonmodal]) if 0 < is_nonmodal.mean() < 0.5 else None
        )

    def _fit_sign(self, ordered: np.ndarray) -> None:
        negative_count = int(ordered.searchsorted(0))
        self.is_nonnegative = negative_count <= MAX_NEGATIVE_FRACTION * len(ordered)
        self.negative_odds = len(ordered) / max(negative_count, 1)
        # The nearer to 0 the small values are, the more it is a bound and not a distant tail.
        self.negative_scale = get_quantile(ordered, 0.1) + self.encoder.numbers[self.column].resolution

    def fit_exceptions(self, sample: Rows, row_count: int) -> np.ndarray:
        """Record the large errors of `sample`, drawn from `row_count` rows. Return `compute_odds(sample)`."""
        prediction, sample_count = self.predict_cells(sample), len(sample.positions)
        indexes = np.flatnonzero(prediction.ratios > self.tail.threshold / 2)
        stride = len(indexes) // MAX_EXCEPTIONS + 1
        targets, estimates = (
            sample.features[self.feature, indexes[::stride]],
            prediction.estimates[indexes[::stride]],
        )
        self.exceptions = Exceptions(
            targets, targets - estimates, stride * row_count / sample_count, sample_count / stride
        )
        return self._convert_ratios(sample, prediction)

    def predict_cells(self, rows: Rows) -> Prediction:
        estimates, margins = self._apply_formula(self.formula, rows, self.limits)
        prediction = Prediction(estimates, np.empty(len(estimates)), margins)
        assign_bins(estimates, self.edges, rows.codes[-1])
        apply_effects(self.effects, rows.codes, rows.positions, estimates, prediction.spreads)
        targets, is_log = rows.features[self.feature], self.transform.is_log
        _compute_ratios(
            targets, is_log, self.resolution, self.floor, self.side_scales, self.extremes, *prediction
        )
        return prediction

    def compute_odds(self, rows: Rows) -> np.ndarray:
        return self._convert_ratios(rows, self.predict_cells(rows))

    def repair_cells(self, rows: Rows, span: slice) -> float:
        estimates = self.predict_cells(rows.take_rows(np.arange(span.start, span.stop))).estimates
        rows.values[self.column, span] = self.transform.invert(estimates)
        self.encoder.encode_numbers(rows, self.column, span)
        return 0.0

    def explain_cells(self, rows: Rows) -> list[Finding]:
        numbers = [index for index in self.contexts if index in self.encoder.numbers][:MAX_NAMED_CONTEXTS]
        categories = [index for index in self.contexts if index not in self.encoder.numbers][
            :MAX_NAMED_CONTEXTS
        ]
        inputs = self.formula.inputs[(-self.formula.null_margins).argsort(kind="stable")] // 2
        return [
            Finding(
                self.column,
                Reason.RANGE,
                get_value(rows, self.column, row),
                *self.encoder.round_bounds(self.column, *bounds),
                tuple(inputs.tolist() or numbers),
                tuple((index, get_value(rows, index, row)) for index in categories),
            )
            for row, bounds in enumerate(self._compute_bounds(rows).T.tolist())
        ]

    @np.errstate(over="ignore")
    def _compute_bounds(self, rows: Rows) -> np.ndarray:
        """Return float64[3, n]: the expected values, and the lower and upper ends of their ranges."""
        if self.is_exact:
            estimates, margins = self._apply_formula(self.formula, rows, (-np.inf, np.inf))
            lows, highs = estimates - margins, estimates + margins
        else:
            estimates, spreads, _ = self.predict_cells(rows)
            margins = self._apply_formula(self.formula, rows, self.limits)[1]
            widths = (spreads - margins) * (self.nonmodal_tail or self.tail).bound
            lows, highs = estimates - widths * self.side_scales[0], estimates + widths * self.side_scales[1]
            # A range does not extend past the column's values, unless the estimate is near their end.
            lows = np.maximum(lows, np.minimum(self.limits[0], estimates - spreads + margins)) - margins
            highs = np.minimum(highs, np.maximum(self.limits[1], estimates + spreads - margins)) + margins
        bounds = self.transform.invert(np.array([estimates, lows, highs]))
        return np.maximum(bounds, 0) if self.is_nonnegative and not self.is_exact else bounds

    def _apply_formula(
        self, formula: Formula, rows: Rows, limits: tuple[float, float]
    ) -> tuple[np.ndarray, np.ndarray]:
        estimates, margins = np.empty(len(rows.positions)), np.empty(len(rows.positions))
        apply_formula(formula, rows.features, self.transform, *limits, self.spread, estimates, margins)
        return estimates, margins

    def _convert_ratios(self, rows: Rows, prediction: Prediction) -> np.ndarray:
        targets, odds = rows.features[self.feature], self.tail.compute_odds(prediction.ratios)
        if self.nonmodal_tail:
            np.minimum(
                odds,
                self.nonmodal_tail.compute_odds(prediction.ratios),
                out=odds,
                where=targets != self.median,
            )
        if self.tests_sign:
            _raise_negative_odds(rows.values[self.column], self.negative_odds, self.negative_scale, odds)
        _discount_patterns(targets, prediction.estimates, self.exceptions, odds)
        return odds


def _measure_tail(features: np.ndarray, groups: np.ndarray | None) -> float:
    """Return the ratio of the largest to the mean deviation from the median, with 1% clipped at each end."""
    if groups is not None:
        sizes = np.bincount(groups)[groups]
        features = np.divide(*compute_group_deviations(features, groups))[
            sizes >= min(MIN_TAIL_GROUP_ROWS, sizes.max())
        ]
    ordered = np.sort(features)
    low, median, high = (get_quantile(ordered, fraction) for fraction in (0.01, 0.5, 0.99))
    return max(high - median, median - low) / (
        float(np.abs(ordered.clip(low, high) - median).mean()) + 1e-300
    )


@kernel
def _compute_ratios(
    targets: np.ndarray,
    is_log: bool,
    resolution: float,
    floor: float,
    side_scales: tuple[float, float],
    extremes: tuple[float, float],
    estimates: np.ndarray,
    spreads: np.ndarray,
    ratios: np.ndarray,
) -> None:
    """On entry, `ratios` holds the formula's margins. Add those, `floor` and half a rounding step to `spreads`."""
    for row in range(len(targets)):
        estimates[row] = min(max(estimates[row], extremes[0]), extremes[1])
        rounding = resolution
        if is_log:
            rounding /= (math.exp(abs(estimates[row])) + 1 + resolution) / 2
        spreads[row] += rounding / 2 + ratios[row] + floor
        error = targets[row] - estimates[row]
        ratios[row] = abs(error) / (spreads[row] * (side_scales[1] if error > 0 else side_scales[0]))


@kernel
def _raise_negative_odds(values: np.ndarray, base_odds: float, scale: float, odds: np.ndarray) -> None:
    for row in range(len(values)):
        if -np.inf < values[row] < 0:
            odds[row] = max(odds[row], base_odds * min(1 - values[row] / scale, 100.0) ** 3)


@kernel
def _discount_patterns(
    targets: np.ndarray, estimates: np.ndarray, exceptions: Exceptions, odds: np.ndarray
) -> None:
    """Lower the odds of each cell that resembles many `exceptions`."""
    exception_targets, exception_errors, represented_rows, exception_odds = exceptions
    for row in range(len(targets)):
        if odds[row] > MIN_EXCEPTION_ODDS:
            target, error, match_count = targets[row], targets[row] - estimates[row], 0
            tolerance = EXCEPTION_TOLERANCE * abs(error)
            for index in range(len(exception_targets)):
                distance = max(abs(exception_targets[index] - target), abs(exception_errors[index] - error))
                match_count += distance <= tolerance
            row_count = (
                match_count - 2
            ) * represented_rows  # The row itself may match, and one other by chance.
            if row_count > MIN_PATTERN_ROWS and odds[row] * match_count > exception_odds:
                strength = min((row_count - MIN_PATTERN_ROWS) / (FULL_PATTERN_ROWS - MIN_PATTERN_ROWS), 1.0)
                odds[row] *= (exception_odds / match_count / odds[row]) ** strength
