"""The input: column descriptions, and batches of rows as float64[column_count, row_count] with NaN for NULL.

The infinities count as NULL. A text cell is an index into its column's dictionary.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.detectors.context.text import TextScan, scan_text
from ptreedb.runtime.jit import inline_kernel, kernel

NULL_HASH = 0x7FF8000000000000


class Kind(Enum):
    NUMBER = auto()  # Includes durations.
    TIME = auto()  # A date, time or timestamp, in ticks of any unit.
    BOOLEAN = auto()
    CATEGORY = auto()  # Any text, and integers that are labels.
    GROUP = auto()  # The `per` key, as text. It is a context for all other columns, and is not tested.


class Column(NamedTuple):
    name: str
    kind: Kind
    dictionary: pa.Array | None = None  # Sorted distinct strings, for the last two kinds.
    null_text: str = "NULL"  # What a reason calls NaN.


class Schema:
    """The columns of a reference table, whose batches share dictionaries. At most one has `Kind.GROUP`."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = tuple(columns)
        self.scans: dict[int, TextScan] = {
            index: scan_text(column.dictionary)
            for index, column in enumerate(columns)
            if column.dictionary is not None
        }
        self.group_column = next((i for i, column in enumerate(columns) if column.kind is Kind.GROUP), None)

    def hash_rows(self, values: np.ndarray) -> np.ndarray:
        """Return uint64[row_count]. Text is hashed by content, so unused dictionary entries have no effect."""
        hashes, no_entries = np.zeros(values.shape[1], np.uint64), np.empty(0, np.uint64)
        for index, column in enumerate(values):
            entry_hashes = self.scans[index].hashes if index in self.scans else no_entries
            _update_hashes(np.ascontiguousarray(column), entry_hashes, hashes)
        return hashes


def rehash(hashes: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return a hash of each pair in `hashes` (uint64[n]) and `salts` (numbers[n])."""
    result = hashes.copy()
    _update_hashes(salts.astype(np.float64), np.empty(0, np.uint64), result)
    return result


@kernel
def _update_hashes(values: np.ndarray, entry_hashes: np.ndarray, hashes: np.ndarray) -> None:
    if len(entry_hashes):
        for row in range(len(values)):
            word = entry_hashes[int(values[row])] if np.isfinite(values[row]) else np.uint64(NULL_HASH)
            hashes[row] = _mix_bits(hashes[row] ^ word)
    else:
        for row in range(len(values)):
            bits = np.float64(values[row] + 0.0).view(np.uint64)  # Adding 0 turns -0.0 into 0.0.
            hashes[row] = _mix_bits(
                hashes[row] ^ (bits if np.isfinite(values[row]) else np.uint64(NULL_HASH))
            )


@inline_kernel
def _mix_bits(word: np.uint64) -> np.uint64:
    """The SplitMix64 output function."""
    word += np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))
