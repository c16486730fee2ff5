"""Splits the selected rows into ranges that one task can decode, and reads their features."""

from typing import NamedTuple

import numpy as np

from ptreedb.features import imputation
from ptreedb.features.feature import FeatureSpec
from ptreedb.operators.outliers.partitioned.executor import OPEN_TABLES
from ptreedb.operators.outliers.partitioned.spill import Spill
from ptreedb.ptree import PTree, Selection, node
from ptreedb.storage import Snapshot

SCORED_TABLE, TRAINING_TABLE = (
    0,
    -1,
)  # indices into a run's tables, of which there is one unless it has a reference


class ScanRange(NamedTuple):
    """Selected rows of one segment. Their bitmap is in the spill file `name`, so it is not sent with each task."""

    table: int
    name: str
    row_count: int


class FeatureReader(NamedTuple):
    """Picklable. It reads from the snapshots that the current process has opened for the run."""

    spill: Spill
    features: tuple[FeatureSpec, ...]
    fill_values: np.ndarray | None = None  # float64[d]: the imputed value of each feature

    def get_table(self, scan_range: ScanRange) -> Snapshot:
        return OPEN_TABLES[self.spill][scan_range.table]

    def select_feature(self, j: int) -> FeatureReader:
        fill_values = None if self.fill_values is None else self.fill_values[j : j + 1]
        return FeatureReader(self.spill, self.features[j : j + 1], fill_values)

    def read_selection(self, scan_range: ScanRange) -> Selection:
        arrays = self.spill.read(scan_range.name)
        return Selection(
            int(arrays["segment"]), scan_range.row_count, arrays["word_indices"], arrays["words"]
        )

    def read_rowids(self, scan_range: ScanRange) -> np.ndarray:
        return self.get_table(scan_range).layout.get_rowids(self.read_selection(scan_range))

    def read_values(self, scan_range: ScanRange) -> np.ndarray:
        """Return the features of the range's rows: float64[d, row_count]."""
        table, selection = self.get_table(scan_range), self.read_selection(scan_range)
        values = np.empty((len(self.features), selection.row_count))
        for feature, out in zip(self.features, values, strict=True):
            feature.read_selection(table.get_column(feature.name), selection, out)
        table.release_pages(selection.segment)
        if self.fill_values is not None:
            imputation.fill_missing(
                values, np.zeros(selection.row_count, np.int64), self.fill_values[:, None]
            )
        return values

    def filter_range(self, scan_range: ScanRange, mask: np.ndarray) -> ScanRange:
        """Return a new range of the rows for which `mask` (bool[row_count]) is true."""
        selection = self.read_selection(scan_range)
        bits = node.unpack_bits(selection.words).astype(bool)
        bits[bits.copy()] = mask
        words, name = np.packbits(bits, bitorder="little").view(np.int64), f"{scan_range.name}-filtered"
        return _write_range(
            self.spill, scan_range.table, name, selection.segment, selection.word_indices, words
        )


def split_rows(spill: Spill, table: int, rows: PTree, max_rows: int) -> list[ScanRange]:
    """Return ranges of at most `max_rows` rows, in rowid order."""
    scan_ranges: list[ScanRange] = []
    for segment, _, word_indices, words in rows.selections:
        count = -(-len(words) // (max_rows // 64))
        for arrays in zip(np.array_split(word_indices, count), np.array_split(words, count), strict=True):
            scan_ranges.append(
                _write_range(spill, table, f"rows{table}-{len(scan_ranges)}", segment, *arrays)
            )
    return scan_ranges


def _write_range(
    spill: Spill, table: int, name: str, segment: int, word_indices: np.ndarray, words: np.ndarray
) -> ScanRange:
    is_nonzero = words != 0
    spill.write(
        name,
        {"segment": np.array(segment), "word_indices": word_indices[is_nonzero], "words": words[is_nonzero]},
    )
    return ScanRange(table, name, node.count_bits(words))
