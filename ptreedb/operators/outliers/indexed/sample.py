"""The sample for `why`, which is defined in `sampling`, as an index stores it and merges changed rows into it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.features.feature import FeatureSpec, decode_features, read_features
from ptreedb.operators.outliers import sampling
from ptreedb.operators.outliers.memory_estimate import get_available_bytes
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.hashing import hash_points
from ptreedb.storage import Snapshot

STORED_SIZE = sampling.SAMPLE_SIZE * 5 // 4  # The additional rows replace those that are removed.
HASH_BYTES_PER_ROW = 12
VALUES_PER_BLOCK = 1 << 18


class HashedSample(NamedTuple):
    """The STORED_SIZE rows with the smallest hashes, among those that `sampling.get_max_hash` admits."""

    values: np.ndarray  # float64[d, m]
    hashes: np.ndarray  # uint64[m], ascending

    @classmethod
    def from_points(
        cls, points: np.ndarray, first_row: np.ndarray, row_count: int, workers: ThreadPool
    ) -> HashedSample:
        """Draw from distinct `points`, which are part of `row_count` rows. `first_row` is as in a tree."""
        drawn = sampling.draw_points(points, first_row, row_count, STORED_SIZE, workers)
        return cls(points.take(drawn.points, axis=1), drawn.hashes)

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> HashedSample:
        high, low = matrix[-2:].astype(np.uint64)
        return cls(matrix[:-2], high << 32 | low)

    def to_matrix(self) -> np.ndarray:
        """Return the values, then the high and the low 32 bits of the hashes."""
        return np.vstack([self.values, self.hashes >> 32, self.hashes & 0xFFFFFFFF])

    def get_values(self) -> np.ndarray:
        return self.values[:, : sampling.SAMPLE_SIZE].copy()

    def select_sampled(self, values: np.ndarray) -> np.ndarray:
        """Return those of `values` (float64[d, m]) that equal a sampled row."""
        return values.compress(np.isin(hash_values(values), hash_values(self.values)), axis=1)

    def merge_points(
        self, changed: np.ndarray, values: np.ndarray, counts: np.ndarray, stored_count: int, row_count: int
    ) -> np.ndarray | None:
        """Return `get_values` after the table went from `stored_count` rows to `row_count`, or None if too few remain.

        `changed` has every added point, and every sampled point that lost a row. `values`, with counts[i] copies
        of values[:, i], includes every current row that equals one of them.
        """
        changed_hashes, hashes = hash_values(changed), hash_values(values)
        indices = np.flatnonzero(np.isin(hashes, changed_hashes))
        _, first, inverse = np.unique(hashes[indices], return_index=True, return_inverse=True)
        first_row = np.cumsum(np.append(0, np.bincount(inverse, counts[indices]).astype(np.int64)))
        drawn = self.from_points(values.take(indices[first], axis=1), first_row, row_count, ThreadPool(1))

        max_hash = sampling.get_max_hash(row_count)
        is_retained = ~np.isin(hash_values(self.values), changed_hashes) & (self.hashes <= max_hash)
        hashes = np.concatenate([drawn.hashes, self.hashes[is_retained]])
        order = np.argsort(hashes)[: sampling.SAMPLE_SIZE]
        required_hash = hashes[order[-1]] if len(order) == sampling.SAMPLE_SIZE else max_hash
        is_full = len(self.hashes) == STORED_SIZE
        if required_hash > (self.hashes[-1] if is_full else sampling.get_max_hash(stored_count)):
            return None
        return np.hstack([drawn.values, self.values[:, is_retained]]).take(order, axis=1)


def can_scan_sample(row_count: int, workers: ThreadPool) -> bool:
    return HASH_BYTES_PER_ROW * row_count <= get_available_bytes(workers.memory_limit)


def scan_sample(
    features: Sequence[FeatureSpec], snapshot: Snapshot, rows: PTree, workers: ThreadPool
) -> HashedSample:
    """Return the sample of the complete `rows`."""
    hashes, step = np.zeros(rows.root_count, np.uint64), VALUES_PER_BLOCK // min(64 * len(features), 1024)
    starts = np.cumsum([0, *(selection.row_count for selection in rows.selections)])

    def hash_segment(index: int) -> None:
        selection, start = rows.selections[index], starts[index]
        for first_word in range(0, len(selection.words), step):
            block = selection.slice_words(first_word, first_word + step)
            values = np.empty((len(features), block.row_count))
            decode_features(features, snapshot, block, values)
            hash_points(values.view(np.uint64), hashes[start : start + block.row_count])
            start += block.row_count
        snapshot.release_pages_if_large(selection.segment)

    workers.map(hash_segment, range(len(rows.selections)))
    available_bytes = get_available_bytes(workers.memory_limit) - hashes.nbytes
    drawn = sampling.draw_hashed_rows(hashes, len(hashes), max(available_bytes // 32, 1 << 16), STORED_SIZE)
    rowids, order = np.unique(rows.get_rowids_at(drawn.points), return_inverse=True)
    values = read_features(features, snapshot, PTree.from_rowids(rows.layout, rowids), workers)
    return HashedSample(values.take(order, axis=1), drawn.hashes)


def hash_values(values: np.ndarray) -> np.ndarray:
    hashes = np.empty(values.shape[1], np.uint64)
    hash_points(np.ascontiguousarray(values).view(np.uint64), hashes)
    return hashes
