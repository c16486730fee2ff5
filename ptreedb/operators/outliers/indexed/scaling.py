"""The scaling of a query's rows, from statistics that the index stores for each column.

The exact sums give the deviation. The two sorted tails give the bounds and the percentiles at which `auto` clips, and
subtracting them from the sums gives the clipped deviation. Rows that were added or removed since the build are merged
into both, so no other row is read. Only a rank beyond a tail, such as a quartile, requires a scan.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ptreedb.features.feature import FeatureSpec, read_features
from ptreedb.features.scaling import TAIL_FRACTION, Scaling, scale_columns, scale_features
from ptreedb.features.statistics import SummedColumn
from ptreedb.features.sums import Sums
from ptreedb.operators.outliers.memory_estimate import get_available_bytes
from ptreedb.ptree import PTree
from ptreedb.runtime.memory import get_temporary_directory
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import Metric
from ptreedb.storage import Snapshot
lazy from ptreedb.operators.outliers.partitioned.executor import open_thread_executor
lazy from ptreedb.operators.outliers.partitioned.scan import SCORED_TABLE, FeatureReader, split_rows
lazy from ptreedb.operators.outliers.partitioned.statistics import collect_statistics, create_spread_sources

# The margin beyond the percentile covers the rows that are appended or deleted before a rebuild.
STORED_TAIL_FRACTION, EXTRA_TAIL_VALUES = 1.5 * TAIL_FRACTION, 64
COLUMN_BYTES_PER_ROW = 32  # A column and its scratch copy, in half of the available memory
SCAN_RANGE_ROWS, SCAN_SAMPLE_SIZE = 1 << 18, 1 << 16


class RankNotStoredError(Exception):
    """A rank lies between the two tails."""


class Tail(NamedTuple):
    """The smallest values of a column. The upper tail is that of the negated column."""

    values: np.ndarray  # float64, ascending
    tie_count: int  # of the other values that equal the last one

    def select_smallest(self, batch: np.ndarray, size: int) -> Tail:
        """Return the `size` smallest values after `batch` joins the column. A shorter tail must be the whole column."""
        if len(self.values) == size:
            batch = batch[batch <= self.values[-1]]
        values = np.concatenate([self.values, batch])
        if len(values) > size:
            values.partition(size - 1)
        smallest = np.sort(values[:size])
        tie_count = self.tie_count if self.tie_count and smallest[-1] == self.values[-1] else 0
        return Tail(smallest, tie_count + int(np.count_nonzero(values[size:] == smallest[-1])))

    def add_values(self, added: np.ndarray) -> Tail:
        """Return the tail after `added` joins the column."""
        if not len(added := added[added <= self.values[-1]]):
            return self
        values = np.concatenate([self.values, added])
        values.sort(kind="stable")  # Timsort merges the sorted run in linear time.
        return self._replace(values=values)

    def remove_values(self, removed: np.ndarray) -> Tail:
        """Return the tail after `removed` leaves the column. Its `tie_count` is not maintained."""
        if not len(removed := np.sort(removed[removed <= self.values[-1]])):
            return self
        tie_count = min(self.tie_count, len(removed) - int(removed.searchsorted(self.values[-1])))
        removed = removed[: len(removed) - tie_count]
        repeats = np.arange(len(removed)) - removed.searchsorted(removed)
        values = np.delete(self.values, self.values.searchsorted(removed) + repeats)
        return Tail(values, 0)


class ColumnSummary(NamedTuple):
    sums: Sums
    lower: Tail
    upper: Tail

    @classmethod
    def from_batches(cls, batches: Iterable[np.ndarray], tail_size: int) -> Self:
        sums, lower, upper = Sums(), Tail(np.empty(0), 0), Tail(np.empty(0), 0)
        for values in batches:
            sums += Sums.from_values(values)
            lower, upper = lower.select_smallest(values, tail_size), upper.select_smallest(-values, tail_size)
        return cls(sums, lower, upper)

    @classmethod
    def from_stored(cls, fields: Sequence[int], tails: np.ndarray) -> Self:
        count, total, squares, shift, lower_tie_count, upper_tie_count = fields
        sums = Sums(count, total << shift, squares << 2 * shift)
        return cls(sums, Tail(tails[0], lower_tie_count), Tail(tails[1], upper_tie_count))

    def to_fields(self) -> list[int]:
        """Return the integers for `from_stored`. The sums are shortened by their trailing zeros."""
        count, total, squares = self.sums.count, self.sums.total, self.sums.squares
        bits = total * total | squares | 1 << 4096
        shift = ((bits & -bits).bit_length() - 1) // 2
        return [
            count,
            total >> shift,
            squares >> 2 * shift,
            shift,
            self.lower.tie_count,
            self.upper.tie_count,
        ]

    def merge_changes(self, added: np.ndarray, removed: np.ndarray) -> ColumnSummary:
        sums, lower, upper = self
        if len(added):
            sums += Sums.from_values(added)
            lower, upper = lower.add_values(added), upper.add_values(-added)
        if len(removed):
            sums -= Sums.from_values(removed)
            lower, upper = lower.remove_values(removed), upper.remove_values(-removed)
        return ColumnSummary(sums, lower, upper)


class _SummarizedColumn(SummedColumn):
    def __init__(self, summary: ColumnSummary) -> None:
        self.sums, self._lower, self._upper = summary.sums, summary.lower.values, summary.upper.values
        super().__init__(summary.sums, *self.select_values([0, summary.sums.count - 1]))

    def select_values(self, ranks: Sequence[int]) -> list[float]:
        return list(map(self._select_value, ranks))

    def sum_ranks(self, start: int, stop: int, low: float, high: float) -> Sums:
        upper_count = self.sums.count - stop
        if start > len(self._lower) or upper_count > len(self._upper):
            raise RankNotStoredError
        return self.sums - Sums.from_values(np.concatenate([self._lower[:start], -self._upper[:upper_count]]))

    def _select_value(self, rank: int) -> float:
        if rank < len(self._lower):
            return float(self._lower[rank])
        if (upper_rank := self.sums.count - 1 - rank) < len(self._upper):
            return -float(self._upper[upper_rank])
        raise RankNotStoredError


def get_tail_size(row_count: int) -> int:
    return min(int(row_count * STORED_TAIL_FRACTION) + EXTRA_TAIL_VALUES, row_count)


def scale_summaries(
    features: Sequence[FeatureSpec], summaries: Sequence[ColumnSummary], scale: str
) -> Scaling | None:
    """Return the scaling, or None if it requires a rank beyond the tails."""
    with suppress(RankNotStoredError):
        columns, sizes = list(map(_SummarizedColumn, summaries)), np.array([summaries[0].sums.count])
        return scale_columns(features, columns, sizes, scale, ThreadPool(1), len(features))
    return None


def scan_scaling(
    features: Sequence[FeatureSpec], snapshot: Snapshot, rows: PTree, scale: str, workers: ThreadPool
) -> Scaling:
    """Return the scaling of the complete `rows`, within the memory limit."""
    row_count, one_thread = rows.root_count, ThreadPool(1)

    def scale_feature(feature: FeatureSpec) -> tuple[float, bool, bool]:
        values = read_features([feature], snapshot, rows, one_thread)
        scaling = scale_features([feature], values, np.array([0, row_count]), scale, one_thread)
        return scaling.metric.weights[0, 0], scaling.two_valued[0], scaling.clipped[0]

    if max_columns := get_available_bytes(workers.memory_limit) // (COLUMN_BYTES_PER_ROW * row_count):
        columns = ThreadPool(min(workers.threads, max_columns)).map(scale_feature, features)
        weights, two_valued, clipped = map(np.array, zip(*columns, strict=True))
        return Scaling(Metric.from_weights(weights), two_valued, clipped)

    directory = Path(workers.spill_directory or get_temporary_directory())
    with open_thread_executor([snapshot], directory, workers) as executor:
        reader = FeatureReader(executor.spill, tuple(features))
        range_rows = max(SCAN_RANGE_ROWS * 8 // max(len(features), 8), 64)
        scan_ranges = split_rows(executor.spill, SCORED_TABLE, rows, range_rows)
        statistics = collect_statistics(executor, reader, scan_ranges, min(SCAN_SAMPLE_SIZE, row_count // 2))
        sources = create_spread_sources(executor, reader, statistics)
        return scale_columns(features, sources, np.array([row_count]), scale, one_thread)
