"""The first passes over the planes: the complete rows, a sample of them, and each feature's exact spread."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ptreedb.features import imputation
from ptreedb.features.scaling import bound_clipped_spread
from ptreedb.features.statistics import SummedColumn
from ptreedb.features.sums import Sums
from ptreedb.operators.outliers.partitioned.executor import TaskExecutor
from ptreedb.operators.outliers.partitioned.scan import FeatureReader, ScanRange

RANGES_PER_TASK = 16
MAX_RETAINED_VALUES = 1 << 19  # values around a rank, in one pass
MARGIN_STANDARD_ERRORS = 4


class ScanStatistics(NamedTuple):
    """Statistics of the complete rows."""

    scan_ranges: list[ScanRange]
    low: np.ndarray  # float64[d]
    high: np.ndarray
    sample: np.ndarray  # float64[d, any]
    sums: list[Sums]  # for each feature

    @property
    def row_count(self) -> int:
        return sum(scan_range.row_count for scan_range in self.scan_ranges)


def collect_statistics(
    executor: TaskExecutor, reader: FeatureReader, scan_ranges: Sequence[ScanRange], sample_size: int
) -> ScanStatistics:
    """Scan all rows. The result has one range of complete rows, possibly empty, for each of `scan_ranges`."""
    fraction = sample_size / sum(scan_range.row_count for scan_range in scan_ranges)
    parts = executor.map(
        _scan_range,
        [(reader, scan_range, fraction, seed) for seed, scan_range in enumerate(scan_ranges)],
        "Reading",
    )
    return ScanStatistics(
        [part.scan_ranges[0] for part in parts],
        np.min([part.low for part in parts], axis=0),
        np.max([part.high for part in parts], axis=0),
        np.concatenate([part.sample for part in parts], axis=1),
        [sum(sums, Sums()) for sums in zip(*(part.sums for part in parts), strict=True)],
    )


def _scan_range(reader: FeatureReader, scan_range: ScanRange, fraction: float, seed: int) -> ScanStatistics:
    values = reader.read_values(scan_range)
    if (is_incomplete := imputation.mark_incomplete_rows(values)).any():
        scan_range, values = (
            reader.filter_range(scan_range, ~is_incomplete),
            values.compress(~is_incomplete, axis=1),
        )
    sampled = np.random.default_rng(seed).choice(
        scan_range.row_count, math.ceil(scan_range.row_count * fraction), replace=False
    )
    bounds = values.min(axis=1, initial=np.inf), values.max(axis=1, initial=-np.inf)
    return ScanStatistics(
        [scan_range], *bounds, values.take(sampled, axis=1), list(map(Sums.from_values, values))
    )


class RankCounts(NamedTuple):
    """The counts of a feature's values relative to the bounds `low` and `high`."""

    below_low: int
    through_low: int
    below_high: int
    through_high: int
    between: np.ndarray  # sorted: some or all of those strictly between


class ScannedColumn:
    """One feature on disk. Each statistic takes one or two passes, and is bit-identical to its in-memory value."""

    def __init__(
        self,
        executor: TaskExecutor,
        reader: FeatureReader,
        scan_ranges: Sequence[ScanRange],
        sample: np.ndarray,
    ) -> None:
        scan_ranges = [scan_range for scan_range in scan_ranges if scan_range.row_count]
        size = min(-(-len(scan_ranges) // executor.slots), RANGES_PER_TASK)
        self._executor, self.sample, self.n = (
            executor,
            np.sort(sample),
            sum(scan_range.row_count for scan_range in scan_ranges),
        )
        self._calls = [
            (reader, scan_ranges[start : start + size]) for start in range(0, len(scan_ranges), size)
        ]

    def compute_median(self) -> float:
        """Return the median of the non-missing values."""
        value_count = self.count_values(-math.inf, math.inf, 0).through_high
        lower, upper = self.select_ranks([(value_count - 1) // 2, value_count // 2], value_count)
        return lower / 2 + upper / 2

    def select_ranks(self, ranks: Sequence[int], n: int) -> list[float]:
        """Return the values at the indices `ranks` of the n sorted values.

        A sample brackets each rank with high probability, and a pass counts and samples the values in the bracket.
        """
        count_values, selected = cache(self.count_values), []
        for rank in ranks:
            low, high, before, inside, sample = -math.inf, math.inf, 0, n, self.sample
            while len(sample) < inside:
                fraction = min((ranks[0] if before <= ranks[0] else rank) - before, inside) / inside
                margin = MARGIN_STANDARD_ERRORS * (math.sqrt(len(sample) * fraction * (1 - fraction)) + 1)
                first, last = (
                    math.floor(fraction * len(sample) - margin),
                    math.ceil(fraction * len(sample) + margin),
                )
                bracket_low, bracket_high = (
                    sample[first] if first >= 0 else low,
                    sample[last] if last < len(sample) else high,
                )
                expected = inside * min((last - first) / (len(sample) + 1), 1)
                counts = count_values(
                    float(bracket_low), float(bracket_high), min(MAX_RETAINED_VALUES / expected, 1)
                )
                if rank < counts.below_low:
                    high, inside, sample = (
                        bracket_low,
                        counts.below_low - before,
                        sample[sample < bracket_low],
                    )
                elif rank >= counts.through_high:
                    low, inside, sample = (
                        bracket_high,
                        before + inside - counts.through_high,
                        sample[sample > bracket_high],
                    )
                    before = counts.through_high
                elif counts.through_low <= rank < counts.below_high:
                    low, high, before, sample = bracket_low, bracket_high, counts.through_low, counts.between
                    inside = counts.below_high - before
                else:
                    before, inside, sample = (
                        rank,
                        1,
                        np.array([bracket_low if rank < counts.through_low else bracket_high]),
                    )
            selected.append(float(sample[rank - before]))
        return selected

    def count_values(self, low: float, high: float, fraction: float) -> RankCounts:
        parts = self._executor.map(_count_values, [(*call, low, high, fraction) for call in self._calls])
        counts = np.sum([counts for counts, _ in parts], axis=0).tolist()
        return RankCounts._make([*counts, np.sort(np.concatenate([between for _, between in parts]))])

    def sum_range(self, low: float, high: float) -> tuple[int, Sums]:
        """Return the count of the values up to `low`, and the sums of those strictly between the bounds."""
        parts = self._executor.map(_sum_range, [(*call, low, high) for call in self._calls])
        return sum(count for count, _ in parts), sum((sums for _, sums in parts), Sums())


class ScannedSpreads(SummedColumn):
    """One feature of the complete rows."""

    def __init__(self, column: ScannedColumn, sums: Sums, minimum: float, maximum: float) -> None:
        super().__init__(sums, minimum, maximum)
        self._column = column

    def select_values(self, ranks: Sequence[int]) -> list[float]:
        return self._column.select_ranks(ranks, self.sums.count)

    def sum_ranks(self, start: int, stop: int, low: float, high: float) -> Sums:
        through_low, sums = self._column.sum_range(low, high)
        sums += Sums.from_copies(low, min(through_low, stop) - start)
        return sums + Sums.from_copies(high, stop - start - sums.count)

    def estimate_min_clipped_spread(self, tail: float) -> float:
        def count_outer(low: float, high: float) -> int:
            counts = self._column.count_values(low, high, 0)
            return min(counts.through_low, self.sums.count - counts.below_high)

        return bound_clipped_spread(self._column.sample, self.sums.count, tail, count_outer)


def create_spread_sources(
    executor: TaskExecutor, reader: FeatureReader, complete: ScanStatistics
) -> list[ScannedSpreads]:
    """Return a source for each feature of the complete rows."""
    features = zip(complete.sample, complete.sums, complete.low.tolist(), complete.high.tolist(), strict=True)
    return [
        ScannedSpreads(
            ScannedColumn(executor, reader.select_feature(j), complete.scan_ranges, sample), sums, low, high
        )
        for j, (sample, sums, low, high) in enumerate(features)
    ]


def _sum_range(
    reader: FeatureReader, scan_ranges: Sequence[ScanRange], low: float, high: float
) -> tuple[int, Sums]:
    through_low, sums = 0, Sums()
    for scan_range in scan_ranges:
        [values] = reader.read_values(scan_range)
        through_low += int(np.count_nonzero(values <= low))
        sums += Sums.from_values(values[(values > low) & (values < high)])
    return through_low, sums


def _count_values(
    reader: FeatureReader, scan_ranges: Sequence[ScanRange], low: float, high: float, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    counts, retained, random = np.zeros(4, np.int64), [], np.random.default_rng(0)
    for scan_range in scan_ranges:
        [values] = reader.read_values(scan_range)
        through_low, below_high = values <= low, values < high
        counts += [np.count_nonzero(mask) for mask in (values < low, through_low, below_high, values <= high)]
        between = values[below_high & ~through_low] if fraction else values[:0]
        retained.append(between if fraction == 1 else between[random.random(len(between)) < fraction])
    return counts, np.concatenate(retained)
