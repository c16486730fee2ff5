"""Two mergeable scans of the reference: exact counts, then a bounded sample. Neither depends on row order or batching.

The sample holds the distinct rows with the smallest hashes, each with its exact multiplicity. That alone could
omit a row that is half of the table, so the first scan builds a count-min sketch of the row hashes, and the second
retains every row that the sketch shows to be frequent. It also retains some rows of each `per` group.
Cormode and Muthukrishnan, J. Algorithms 2005, doi:10.1016/j.jalgor.2003.12.001.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.schema import Column, Schema, rehash
from ptreedb.runtime.jit import kernel

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 2048, 1 << 15, 1 << 21
ROWS_PER_GROUP = 32
FREQUENT_FRACTION = 1 / 1024
SKETCH_DEPTH, SKETCH_BITS = 4, 14


class Counts(NamedTuple):
    """Exact statistics of all rows."""

    row_count: int
    null_counts: np.ndarray  # int64[column_count]
    extremes: np.ndarray  # float64[column_count, 2]: the minimum and the negated maximum; inf if all are NULL
    extreme_counts: np.ndarray  # int64[column_count, 2]
    entry_counts: dict[int, np.ndarray]  # For each text column, int64[len(dictionary)].
    sketch: np.ndarray  # int64[SKETCH_DEPTH, 2**SKETCH_BITS]


class DistinctRows(NamedTuple):
    """The retained rows, in hash order."""

    hashes: np.ndarray  # uint64[count]
    multiplicities: np.ndarray  # int64[count]
    values: np.ndarray  # float64[column_count, count]


class SampleIndex(NamedTuple):
    """Maps a row's hash to the position of its first copy in the sample."""

    hashes: np.ndarray  # sorted
    positions: np.ndarray

    def find_positions(self, hashes: np.ndarray) -> np.ndarray:
        """Return int64[len(hashes)], with -1 for a row that is not in the sample."""
        return np.append(self.positions, -1)[find_keys(self.hashes, hashes)]


class Sample(NamedTuple):
    """Rows in pseudorandom order, with duplicates in proportion, so that any prefix is a sample too."""

    values: np.ndarray  # float64[column_count, count]
    positions: np.ndarray  # int64[count]: the position of each row's first copy
    lookup: SampleIndex


def find_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `keys` in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    indexes = np.minimum(sorted_keys.searchsorted(keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[indexes] == keys, indexes, -1)


def count_rows(schema: Schema, values: np.ndarray) -> Counts:
    """Return the counts of one batch."""
    values, column_count = np.ascontiguousarray(values), len(values)
    counts = Counts(
        values.shape[1],
        np.zeros(column_count, np.int64),
        np.empty((column_count, 2)),
        np.zeros((column_count, 2), np.int64),
        {},
        np.array(
            [
                np.bincount(keys, minlength=1 << SKETCH_BITS)
                for keys in _split_hashes(schema.hash_rows(values))
            ]
        ),
    )
    _count_extremes(values, counts.null_counts, counts.extremes, counts.extreme_counts)
    for index, scan in schema.scans.items():
        entries = values[index][np.isfinite(values[index])].astype(np.int64)
        counts.entry_counts[index] = np.bincount(entries, minlength=len(scan.hashes))
    return counts


def merge_counts(left: Counts, right: Counts) -> Counts:
    extremes = np.minimum(left.extremes, right.extremes)
    return Counts(
        left.row_count + right.row_count,
        left.null_counts + right.null_counts,
        extremes,
        left.extreme_counts * (left.extremes == extremes)
        + right.extreme_counts * (right.extremes == extremes),
        {index: counts + right.entry_counts[index] for index, counts in left.entry_counts.items()},
        left.sketch + right.sketch,
    )


def sample_rows(schema: Schema, counts: Counts, values: np.ndarray) -> DistinctRows:
    """Return the rows of one batch that may be in the sample. `counts` covers all batches."""
    rows = DistinctRows(schema.hash_rows(values), np.ones(values.shape[1], np.int64), values)
    return _retain_rows(schema, counts, rows)


def merge_samples(schema: Schema, counts: Counts, left: DistinctRows, right: DistinctRows) -> DistinctRows:
    rows = DistinctRows(*(np.concatenate(pair, axis=-1) for pair in zip(left, right, strict=True)))
    return _retain_rows(schema, counts, rows)


def build_sample(schema: Schema, counts: Counts, rows: DistinctRows) -> Sample:
    """Repeat each retained row in proportion to its multiplicity, and shuffle by hash."""
    capacity, copy_counts = _get_capacity(schema), rows.multiplicities
    if counts.row_count > capacity:
        is_frequent = _is_frequent(counts, rows.hashes)
        expected = rows.multiplicities * (capacity / counts.row_count)
        if len(other_hashes := rows.hashes[~is_frequent]) >= capacity:
            inclusion_probability = other_hashes[capacity - 1] / 2.0**64
            weighted = np.minimum(expected / inclusion_probability, capacity * FREQUENT_FRACTION)
            expected = np.where(is_frequent, expected, weighted)
        rounded = (expected + rehash(rows.hashes, copy_counts) / 2.0**64).astype(np.int64)
        copy_counts = np.clip(rounded, int(schema.group_column is not None), rows.multiplicities)
    sources = np.repeat(np.arange(len(copy_counts)), copy_counts)
    sources = sources[rehash(rows.hashes[sources], _rank_within_runs(sources)).argsort()]
    first_positions = np.full(len(copy_counts), len(sources))
    np.minimum.at(first_positions, sources, np.arange(len(sources)))
    lookup = SampleIndex(rows.hashes[copy_counts > 0], first_positions[copy_counts > 0])
    return Sample(rows.values.take(sources, axis=1), first_positions[sources], lookup)


def summarize_table(columns: Sequence[Column], values: np.ndarray) -> tuple[Schema, Counts, Sample]:
    """Run both scans on a table in one batch, and return the arguments of a model."""
    schema = Schema(columns)
    counts = count_rows(schema, values)
    return schema, counts, build_sample(schema, counts, sample_rows(schema, counts, values))


def _get_capacity(schema: Schema) -> int:
    return min(max(MAX_SAMPLE_CELLS // len(schema.columns), MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)


def _retain_rows(schema: Schema, counts: Counts, rows: DistinctRows) -> DistinctRows:
    """Combine equal rows, and apply rules under which a row that the table retains is retained by every subset."""
    order = rows.hashes.argsort()
    hashes = rows.hashes[order]
    starts = np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1]][: len(hashes)])
    multiplicities = np.add.reduceat(rows.multiplicities[order], starts)
    hashes, sources = hashes[starts], order[starts]
    is_retained = _is_frequent(counts, hashes)
    is_retained[np.flatnonzero(~is_retained)[: _get_capacity(schema)]] = True
    if schema.group_column is not None:
        groups = np.nan_to_num(rows.values[schema.group_column][sources], nan=-1)
        by_group = groups.argsort(kind="stable")
        is_retained[by_group[_rank_within_runs(groups[by_group]) < ROWS_PER_GROUP]] = True
    values = rows.values.take(sources[is_retained], axis=1) + 0.0  # Rows with equal hashes become identical.
    values[np.isinf(values)] = np.nan
    return DistinctRows(hashes[is_retained], multiplicities[is_retained], values)


def _rank_within_runs(sorted_keys: np.ndarray) -> np.ndarray:
    return np.arange(len(sorted_keys)) - sorted_keys.searchsorted(sorted_keys)


def _split_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return each hash's bucket in each row of the sketch: uint16[SKETCH_DEPTH, len(hashes)]."""
    return (hashes.view(np.uint16) & ((1 << SKETCH_BITS) - 1)).reshape(-1, SKETCH_DEPTH).T


def _is_frequent(counts: Counts, hashes: np.ndarray) -> np.ndarray:
    is_full = counts.sketch >= counts.row_count * FREQUENT_FRACTION
    return np.all([row.take(keys) for row, keys in zip(is_full, _split_hashes(hashes), strict=True)], axis=0)


@kernel
def _count_extremes(
    values: np.ndarray, null_counts: np.ndarray, extremes: np.ndarray, extreme_counts: np.ndarray
) -> None:
    for index in range(len(values)):
        low, high, low_count, high_count, null_count = np.inf, -np.inf, 0, 0, 0
        for row in range(values.shape[1]):
            value = values[index, row]
            if not np.isfinite(value):
                null_count += 1
                continue
            if value < low:
                low, low_count = value + 0.0, 0
            if value > high:
                high, high_count = value + 0.0, 0
            low_count += value == low
            high_count += value == high
        null_counts[index], extremes[index, 0], extremes[index, 1] = null_count, low, -high
        extreme_counts[index, 0], extreme_counts[index, 1] = low_count, high_count
