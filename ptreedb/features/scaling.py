"""Computes the metric for a `scale`: each column's weight is the inverse of its spread in the group."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np

from ptreedb.common.messages import format_list
from ptreedb.features import statistics
from ptreedb.features.feature import FeatureSpec, get_columns_per_task
from ptreedb.features.grouping import sort_by_group
from ptreedb.features.pooling import pool_spreads
from ptreedb.features.rounding import get_tolerance, is_constant_range, is_zero_residue
from ptreedb.features.vectors import get_vector_slices
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import Metric

FLAG_DISTANCE = 2.0
HEAVY_TAIL_RATIO = 3.0  # the ratio of the deviation to the clipped deviation above which `auto` clips
TAIL_FRACTION = 0.01  # the fraction of a column's values, at each end, that `auto` treats as rare
FLAG_RANGES = (1.0, 2.0)  # of flags coded as 0 and 1, 1 and 2, or -1 and 1
NOISE_MARGIN = 1000.0  # Rounding error in a constant column adds at most the inverse of this to a distance.
MIN_ESTIMATED_ROWS, ESTIMATE_SAMPLE_SIZE = 1 << 14, 256
MIN_SPREAD = 1e-300  # so that a weight is finite


class Scaling(NamedTuple):
    metric: Metric
    two_valued: np.ndarray  # bool[d]: whether `auto` treated the feature as a flag in some group
    clipped: np.ndarray  # bool[d]: whether it used the clipped deviation in some group

    def select_groups(self, groups: np.ndarray) -> Scaling:
        """Return the scaling of the given groups."""
        return self._replace(metric=self.metric._replace(weights=self.metric.weights[groups]))


class _ColumnScale(NamedTuple):
    spreads: np.ndarray  # float64[groups]; 0 keeps the column's unit
    is_flag: np.ndarray | bool = False  # for each group, or for all
    is_clipped: np.ndarray | bool = False


class SpreadSource(Protocol):
    """One feature of the complete rows, in memory or out of core. The methods match the kernels in `statistics`."""

    def describe_groups(self) -> np.ndarray: ...

    def compute_trimmed_spreads(self, tail: float, clip: bool) -> np.ndarray: ...

    def select_ranks(self, ranks: np.ndarray) -> np.ndarray: ...

    def estimate_min_clipped_spread(self, tail: float) -> float:
        """Return a cheap lower bound on `compute_trimmed_spreads(tail, True)` for every group, or 0."""
        ...


class _InMemoryColumn(NamedTuple):
    values: np.ndarray
    offsets: np.ndarray

    def describe_groups(self) -> np.ndarray:
        summary = np.empty((len(self.offsets) - 1, 4))
        statistics.describe_groups(self.values, self.offsets, summary)
        return summary

    def compute_trimmed_spreads(self, tail: float, clip: bool) -> np.ndarray:
        trimmed = np.empty(len(self.offsets) - 1)
        statistics.compute_trimmed_spreads(
            self.values, self.offsets, tail, clip, np.empty_like(self.values), trimmed
        )
        return trimmed

    def select_ranks(self, ranks: np.ndarray) -> np.ndarray:
        selected = np.empty(len(ranks))
        statistics.select_ranks(self.values, self.offsets, ranks, np.empty_like(self.values), selected)
        return selected

    def estimate_min_clipped_spread(self, tail: float) -> float:
        values = self.values[self.offsets[0] : self.offsets[-1]]
        if len(self.offsets) > 2 or len(values) < MIN_ESTIMATED_ROWS:
            return 0.0

        def count_outer(low: float, high: float) -> int:
            return int(min(np.count_nonzero(values <= low), np.count_nonzero(values >= high)))

        sample = np.sort(values[:: len(values) // ESTIMATE_SAMPLE_SIZE])
        return bound_clipped_spread(sample, len(values), tail, count_outer)


class _StackedColumns(NamedTuple):
    """The groups of several columns, as those of one."""

    columns: Sequence[SpreadSource]

    def describe_groups(self) -> np.ndarray:
        return np.concatenate([column.describe_groups() for column in self.columns])

    def compute_trimmed_spreads(self, tail: float, clip: bool) -> np.ndarray:
        return np.concatenate([column.compute_trimmed_spreads(tail, clip) for column in self.columns])

    def select_ranks(self, ranks: np.ndarray) -> np.ndarray:
        pairs = zip(self.columns, ranks.reshape(len(self.columns), -1), strict=True)
        return np.concatenate([column.select_ranks(column_ranks) for column, column_ranks in pairs])

    def estimate_min_clipped_spread(self, tail: float) -> float:
        return min(column.estimate_min_clipped_spread(tail) for column in self.columns)


def bound_clipped_spread(
    sample: np.ndarray, n: int, tail: float, count_outer: Callable[[float, float], int]
) -> float:
    """Return a lower bound on the clipped deviation of n values, given a sorted `sample` of them.

    If two fractions p of the values are a distance s apart, the variance is at least s² p / 2.
    `count_outer(low, high)` returns the smaller of the counts of values <= low and >= high.
    """
    low, high = sample[len(sample) // 8].item(), sample[-1 - len(sample) // 8].item()
    outer = count_outer(low, high)
    is_unclipped = outer > n * tail + 2
    return (high - low) * math.sqrt(outer / n / 2) * (1 - 1e-6) if is_unclipped else 0.0


def scale_features(
    features: Sequence[FeatureSpec], values: np.ndarray, offsets: np.ndarray, scale: str, workers: ThreadPool
) -> Scaling:
    """Compute the scaling of each group of complete rows (float64[d, n]) independently."""
    row_count, sizes = values.shape[1], np.diff(offsets)

    def scale_run(run: slice) -> _ColumnScale:
        """Treat each group of each column as a group of one long column, so that a run takes one kernel call."""
        count = run.stop - run.start
        run_offsets = np.append(np.add.outer(np.arange(count) * row_count, offsets[:-1]), count * row_count)
        source = _InMemoryColumn(values[run].reshape(-1), run_offsets)
        return _scale_source(features[run.start], source, np.tile(sizes, count), scale)

    runs = _find_runs(features, get_columns_per_task(row_count))
    return _build_scaling(features, scale_run, runs, len(sizes), scale, workers)


def _find_runs(features: Sequence[FeatureSpec], max_length: int) -> list[slice]:
    """Return ranges of up to `max_length` adjacent features that are scaled by the same rules."""
    runs, start = [], 0
    for _, group in groupby(features, lambda feature: (feature.role, feature.type, feature.multiplier)):
        stop = start + len(list(group))
        runs += [slice(first, min(first + max_length, stop)) for first in range(start, stop, max_length)]
        start = stop
    return runs


def _scale_source(feature: FeatureSpec, source: SpreadSource, sizes: np.ndarray, scale: str) -> _ColumnScale:
    if scale != "auto" or feature.is_vector:
        return _ColumnScale(_compute_spreads(source, "standard" if scale == "auto" else scale))
    summary = source.describe_groups()
    return _fill_constant_groups(
        feature, _compute_auto_scale(feature, source, summary, sizes), summary, sizes
    )


def make_cosine_scaling(feature_count: int, group_count: int) -> Scaling:
    """Return the scaling of rows that `normalize_rows` has scaled to unit length."""
    metric = Metric.from_weights(np.ones((group_count, feature_count)))._replace(is_cosine=True)
    return Scaling(metric, *np.zeros((2, feature_count), bool))


def scale_columns(
    features: Sequence[FeatureSpec],
    columns: Sequence[SpreadSource],
    sizes: np.ndarray,
    scale: str,
    workers: ThreadPool,
    columns_per_task: int = 1,
) -> Scaling:
    """Compute the scaling of groups of `sizes` rows from `columns`, which need not be in memory."""

    def scale_run(run: slice) -> _ColumnScale:
        source, count = _StackedColumns(columns[run]), run.stop - run.start
        return _scale_source(features[run.start], source, np.tile(sizes, count), scale)

    return _build_scaling(
        features, scale_run, _find_runs(features, columns_per_task), len(sizes), scale, workers
    )


def scale_pooled_groups(
    features: Sequence[FeatureSpec],
    values: Sequence[np.ndarray],
    groups: np.ndarray,
    group_count: int,
    workers: ThreadPool,
) -> Scaling:
    """Compute `scale='auto'` for all groups of `per` together, so that small groups can use the pooled spread.

    values: blocks of rows, float64[d, any], NaN where missing. groups: the group of each row of their concatenation.
    Incomplete rows count too, or an extreme value would score higher in a row with a NULL than in a complete row.
    """
    order, _ = sort_by_group(groups, group_count)
    sorted_groups = groups[order]

    def scale_column(run: slice) -> _ColumnScale:
        j = run.start
        ordered = np.concatenate([block[j] for block in values])[order]
        is_present = ~np.isnan(ordered)
        all_sizes = np.bincount(sorted_groups[is_present], minlength=group_count)
        sizes = all_sizes[all_sizes > 0]
        column = _InMemoryColumn(ordered[is_present], np.cumsum(np.append(0, sizes)))
        if features[j].is_vector:  # All groups use the deviation of the whole column.
            whole = column._replace(offsets=np.array([0, len(column.values)]))
            return _ColumnScale(_compute_spreads(whole, "standard").repeat(group_count))
        summary = column.describe_groups()
        result = _compute_auto_scale(features[j], column, summary, sizes)
        pooled = pool_spreads(result.spreads, _compute_mads(features[j], column, sizes), sizes)
        result = _fill_constant_groups(features[j], result._replace(spreads=pooled), summary, sizes)
        all_spreads = np.zeros(group_count)
        all_spreads[all_sizes > 0] = result.spreads
        # A few rows of any column can have two values, which does not make the column a flag.
        is_flag = (
            np.any(result.is_flag)
            and np.isin(column.values, (column.values.min(), column.values.max())).all()
        )
        return _ColumnScale(all_spreads, bool(is_flag), bool(np.any(result.is_clipped)))

    return _build_scaling(features, scale_column, _find_runs(features, 1), group_count, "auto", workers)


def _build_scaling(
    features: Sequence[FeatureSpec],
    scale_run: Callable[[slice], _ColumnScale],
    runs: Sequence[slice],
    group_count: int,
    scale: str,
    workers: ThreadPool,
) -> Scaling:
    d = len(features)
    weights, exceptions = np.empty((group_count, d)), np.zeros((2, d), bool)
    # A mismatch of categories counts as much as a difference in a column of two equally common values.
    mismatch = FLAG_DISTANCE if scale in ("auto", "standard") else 1.0
    is_categorical = np.array([feature.is_category for feature in features], bool)

    spreads = np.zeros((d, group_count))

    def compute_spreads(run: slice) -> None:
        result, shape = scale_run(run), spreads[run].shape
        spreads[run] = result.spreads.reshape(shape)
        for exception, flags in zip(exceptions, (result.is_flag, result.is_clipped), strict=True):
            exception[run] = np.broadcast_to(flags, result.spreads.shape).reshape(shape).any(axis=1)

    if scale != "none":
        workers.map(compute_spreads, [run for run in runs if not features[run.start].is_category])
    for elements in get_vector_slices(
        features
    ).values():  # A vector keeps its geometry, and counts as one column.
        spreads[elements] = np.hypot.reduce(spreads[elements])
    weights[:] = np.where(is_categorical, mismatch, [feature.unit for feature in features])
    np.divide(1, np.maximum(spreads.T, MIN_SPREAD), out=weights, where=spreads.T > 0)
    return Scaling(Metric(weights, np.where(is_categorical, mismatch, np.inf), is_categorical), *exceptions)


def format_scaling_notes(features: Sequence[FeatureSpec], scalings: Sequence[Scaling]) -> list[str]:
    """Return a note for each way in which `auto` differed from `standard`."""
    exceptions = {
        "Two values, put 2 apart": [scaling.two_valued for scaling in scalings],
        "Heavy tails, scaled by the deviation within the 1st and 99th percentiles": [
            scaling.clipped for scaling in scalings
        ],
    }
    return [
        f"{description}: {format_list(features[j].name for j in np.flatnonzero(np.any(flags, axis=0)).tolist())}."
        for description, flags in exceptions.items()
        if np.any(flags)
    ]


def _compute_spreads(column: SpreadSource, scale: str) -> np.ndarray:
    summary = column.describe_groups()
    if scale == "minmax":
        return summary[:, statistics.RANGE]
    if scale == "standard":
        return summary[:, statistics.DEVIATION]
    trimmed = column.compute_trimmed_spreads(0.25, False)
    return np.where(trimmed > 0, trimmed, summary[:, statistics.DEVIATION])


def _compute_auto_scale(
    feature: FeatureSpec, column: SpreadSource, summary: np.ndarray, sizes: np.ndarray
) -> _ColumnScale:
    """Return the spread of each group alone, or 0 if the group is constant except for rounding error."""
    value_range, deviation, minimum = summary[
        :, [statistics.RANGE, statistics.DEVIATION, statistics.MINIMUM]
    ].T
    tolerance = get_tolerance(feature.type)
    varies = ~is_constant_range(minimum, minimum + value_range, tolerance)

    # Two values with frequencies p and 1 - p have the deviation value_range * sqrt(p * (1 - p)).
    rare_frequency = np.minimum((np.maximum(np.floor(sizes * TAIL_FRACTION), 1) + 0.5) / sizes, 0.5)
    is_rare = deviation < value_range * np.sqrt(rare_frequency * (1 - rare_frequency))
    is_two_valued = varies & (summary[:, statistics.TWO_VALUED] == 1)
    is_flag = is_two_valued & (~is_rare | np.isin(value_range, FLAG_RANGES))

    clipped, may_be_heavy = np.zeros(len(sizes)), varies & ~is_two_valued
    if (
        may_be_heavy.any()
        and (deviation / HEAVY_TAIL_RATIO > column.estimate_min_clipped_spread(TAIL_FRACTION)).any()
    ):
        clipped = column.compute_trimmed_spreads(TAIL_FRACTION, True)
    is_heavy = may_be_heavy & (clipped > 0) & (deviation / HEAVY_TAIL_RATIO > clipped)
    if tolerance and is_heavy.any():
        ranks = np.ceil((sizes - 1) * TAIL_FRACTION).astype(np.int64)
        low, high = column.select_ranks(ranks), column.select_ranks(sizes - 1 - ranks)
        is_heavy &= ~is_constant_range(low, high, tolerance)

    spread = np.select([is_flag, is_heavy, varies], [value_range / FLAG_DISTANCE, clipped, deviation])
    return _ColumnScale(spread, is_flag, is_heavy)


def _compute_mads(feature: FeatureSpec, column: _InMemoryColumn, sizes: np.ndarray) -> np.ndarray:
    """Return each group's median absolute deviation, or 0 if it is rounding error."""
    medians = column.select_ranks((sizes - 1) // 2)
    deviations = np.abs(column.values - np.repeat(medians, sizes))
    mads = _InMemoryColumn(deviations, column.offsets).select_ranks(sizes // 2)
    with np.errstate(over="ignore"):
        return np.where(is_constant_range(medians, medians + mads, get_tolerance(feature.type)), 0, mads)


def _fill_constant_groups(
    feature: FeatureSpec, result: _ColumnScale, summary: np.ndarray, sizes: np.ndarray
) -> _ColumnScale:
    """Give a spread to constant groups, which matters for a new row that differs from its reference.

    A difference of one unit, or of the constant if that is smaller, counts as sqrt(n). So does the only value that
    differs in a column of n rows, when divided by the deviation.
    """
    magnitudes = np.abs(summary[:, statistics.MINIMUM])
    steps = np.where(is_zero_residue(magnitudes), np.inf, magnitudes).clip(max=1 / feature.unit)
    noise = magnitudes * (get_tolerance(feature.type) * NOISE_MARGIN)
    fallback = np.maximum(steps / np.sqrt(sizes), noise)
    return result._replace(spreads=np.where(result.spreads > 0, result.spreads, fallback))
