"""A column's spread in each group of rows. The results depend neither on row order nor on a constant offset.

Every statistic is a function of order statistics and exact `sums`. The kernels take them from values in memory, and a
`SummedColumn` from any other source, with the same result bit for bit.

In the kernels, `values` is float64[n], and group g is values[offsets[g] : offsets[g + 1]].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ptreedb.features.sums import LIMB_COUNT, Sums, compute_moments
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import find_min_max

RANGE, DEVIATION, TWO_VALUED, MINIMUM = range(4)
VALUES_PER_CHECK = 256


class SummedColumn(ABC):
    """A `SpreadSource` for one group whose values are not in memory."""

    def __init__(self, sums: Sums, minimum: float, maximum: float) -> None:
        self.sums, self.minimum, self.maximum = sums, minimum, maximum

    @abstractmethod
    def select_values(self, ranks: Sequence[int]) -> list[float]:
        """Return the values at the ascending indices `ranks` of the sorted column."""

    @abstractmethod
    def sum_ranks(self, start: int, stop: int, low: float, high: float) -> Sums:
        """Return the sums of sorted[start:stop], given low = sorted[start] and high = sorted[stop - 1]."""

    def describe_groups(self) -> np.ndarray:
        summary, minimum, maximum = np.empty((1, 4)), self.minimum, self.maximum
        summary[0, RANGE], summary[0, MINIMUM] = maximum - minimum, minimum
        summary[0, DEVIATION] = self.sums.compute_deviation()
        summary[0, TWO_VALUED] = minimum < maximum and self.sums.has_only_bounds(minimum, maximum)
        return summary

    def select_ranks(self, ranks: np.ndarray) -> np.ndarray:
        return np.array(self.select_values(ranks.tolist()))

    def estimate_min_clipped_spread(self, tail: float) -> float:
        return 0.0

    def compute_trimmed_spreads(self, tail: float, clip: bool) -> np.ndarray:
        n = self.sums.count
        low_rank, low_fraction = divmod((n - 1) * tail, 1)
        high_rank, high_fraction = divmod((n - 1) * (1 - tail), 1)
        start, stop = int(low_rank) + 1, int(high_rank) + 1
        origin, first = self.select_values([start - 1, min(start, n - 1)])
        last, following = self.select_values([stop - 1, min(stop, n - 1)])
        low, high = low_fraction * (first - origin), last - origin + high_fraction * (following - last)
        if not (clip and low < high):
            return np.array([high - low])
        inner = self.sum_ranks(start, stop, first, last) if start < stop else Sums()
        moments = inner.compute_mean(origin), inner.compute_deviation()
        return np.array([_combine_clipped.py_func(n, start, stop, *moments, low, high)])  # type: ignore[attr-defined]


@kernel
def describe_groups(values: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (float64[groups, 4]) with each group's RANGE, DEVIATION, TWO_VALUED and MINIMUM."""
    limbs = np.zeros(LIMB_COUNT, np.int64)
    for g in range(len(out)):
        group = values[offsets[g] : offsets[g + 1]]
        minimum, maximum = find_min_max(group)
        out[g, RANGE], out[g, MINIMUM] = maximum - minimum, minimum
        out[g, DEVIATION] = compute_moments(group, np.nan, limbs)[1] if minimum < maximum else 0.0
        out[g, TWO_VALUED] = minimum < maximum and _contains_only(group, minimum, maximum)


@kernel
def compute_trimmed_spreads(
    values: np.ndarray, offsets: np.ndarray, tail: float, clip: bool, scratch: np.ndarray, out: np.ndarray
) -> None:
    """Set out[g] to the range between the quantiles `tail` and `1 - tail`, or to the deviation once clipped to it."""
    limbs = np.zeros(LIMB_COUNT, np.int64)
    for g in range(len(out)):
        group = values[offsets[g] : offsets[g + 1]]
        n = len(group)
        for i in range(n):
            scratch[i] = group[i]
        origin = low = high = 0.0
        start = stop = 0
        for side in range(2):
            position = (n - 1) * (1 - tail if side else tail)
            rank = int(position)
            if rank >= stop:
                _quickselect(scratch[stop:n], rank - stop)
            origin = origin if side else scratch[rank]
            increment = find_min_max(scratch[min(rank + 1, n - 1) : n])[0] - scratch[rank]
            low, high = high, scratch[rank] - origin + (position - rank) * increment
            start, stop = stop, rank + 1
        out[g] = high - low
        if clip and low < high:
            mean, deviation = compute_moments(scratch[start:stop], origin, limbs)
            out[g] = _combine_clipped(n, start, stop, mean, deviation, low, high)


@kernel
def select_ranks(
    values: np.ndarray, offsets: np.ndarray, ranks: np.ndarray, scratch: np.ndarray, out: np.ndarray
) -> None:
    """Set out[g] to the value at index ranks[g] of the sorted group g. `scratch` is as long as the largest group."""
    for g in range(len(out)):
        size = offsets[g + 1] - offsets[g]
        for i in range(size):
            scratch[i] = values[offsets[g] + i]
        out[g] = select_value(scratch[:size], ranks[g])


@inline_kernel
def select_value(values: np.ndarray, rank: int) -> float:
    """Return the value at index `rank` of the sorted `values`, which are reordered."""
    _quickselect(values, rank)
    return values[rank]


@inline_kernel
def _contains_only(values: np.ndarray, first: float, second: float) -> bool:
    for start in range(0, len(values), VALUES_PER_CHECK):
        block, count = values[start : start + VALUES_PER_CHECK], 0
        for i in range(len(block)):
            count += (block[i] == first) | (block[i] == second)
        if count < len(block):
            return False
    return True


@inline_kernel
def _combine_clipped(
    n: int, start: int, stop: int, mean: float, deviation: float, low: float, high: float
) -> float:
    """Return the deviation of n values: `low` below rank `start`, `high` from `stop` on, and the given moments between.

    `mean`, `low` and `high` are relative to one origin, and 0 <= low < high.
    """
    low_weight, inner_weight, high_weight = start / n, (stop - start) / n, (n - stop) / n
    low, mean, deviation = low / high, mean / high, deviation / high  # so that no square overflows
    center = low_weight * low + inner_weight * mean + high_weight
    low, mean, rest = low - center, mean - center, 1 - center
    inner = deviation * deviation + mean * mean
    return math.sqrt(low_weight * low * low + inner_weight * inner + high_weight * rest * rest) * high


@inline_kernel
def _quickselect(values: np.ndarray, rank: int) -> None:
    """Partition `values` in place around the value at sorted index `rank` (quickselect)."""
    start, stop, seed = 0, len(values), np.uint64(1)
    while stop - start > 1:
        # Near an end, the extreme of a few samples discards most of the remaining values.
        size, lower = stop - start, 2 * rank < start + stop
        pivot = np.inf if lower else -np.inf
        for _ in range(min(size // (4 * min(rank - start + 1, stop - rank)), 16) + 1):
            seed = seed * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            sample = values[start + np.int64((seed >> np.uint64(32)) * np.uint64(size) >> np.uint64(32))]
            pivot = min(pivot, sample) if lower else max(pivot, sample)
        below = through = start
        for inclusive in range(2):
            below, part, front = through, values[through:stop], np.uint64(0)
            if below > rank:
                break
            for i in range(len(part)):
                value = part[i]
                part[i] = part[front]
                part[front] = value
                front += np.uint64((value < pivot) | ((value == pivot) & (inclusive == 1)))
            through = below + np.int64(front)  # type: ignore[assignment]
        if below <= rank < through:
            return
        start, stop = (start, below) if rank < below else (through, stop)
