"""Moves records from the tasks that produce them to those that consume them.

Records are arrays of one length along their last axis. A sender sorts its records by destination, and a receiver reads
its slice of each sender's. Destinations are grouped into a few files, so disk space is freed incrementally.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.features.grouping import sort_by_group
from ptreedb.operators.outliers.partitioned.spill import Arrays, Spill

MAX_FILES = 12


class FileSlice(NamedTuple):
    file: str
    start: int
    stop: int


class ShuffleOutput(NamedTuple):
    name: str
    counts: np.ndarray  # uint32, for each destination


def select_records(records: Arrays, indices: np.ndarray) -> Arrays:
    return {key: array.take(indices, axis=-1) for key, array in records.items()}


def concatenate_records(parts: Sequence[Arrays]) -> Arrays:
    return {key: np.concatenate([part[key] for part in parts], axis=-1) for key in parts[0]}


def send_records(
    spill: Spill, name: str, records: Arrays, destinations: np.ndarray, count: int
) -> ShuffleOutput:
    """Write records for `count` destinations. The order within a destination is preserved."""
    order, offsets = sort_by_group(destinations, count)
    for first in range(0, count, destinations_per_file := _get_destinations_per_file(count)):
        if len(indices := order[offsets[first] : offsets[min(first + destinations_per_file, count)]]):
            spill.write(f"{name}-{first}", select_records(records, indices))
    return ShuffleOutput(name, np.diff(offsets).astype(np.uint32))


def receive_records(spill: Spill, slices: Sequence[FileSlice]) -> Arrays:
    """Return the concatenated records of `slices`."""
    total, offset, records = count_records(slices), 0, {}
    for file, start, stop in slices:
        for key, array in spill.read(file).items():
            if key not in records:
                records[key] = np.empty((*array.shape[:-1], total), array.dtype)
            records[key][..., offset : offset + stop - start] = array[..., start:stop]
        offset += stop - start
    return records


def count_records(slices: Sequence[FileSlice]) -> int:
    return sum(stop - start for _, start, stop in slices)


def split_slices(slices: Sequence[FileSlice], max_records: int) -> Iterator[list[FileSlice]]:
    """Yield the records of `slices` in batches of at most `max_records`."""
    batch, capacity = [], max_records
    for file, start, stop in slices:
        while start < stop:
            batch.append(FileSlice(file, start, min(stop, start + capacity)))
            start, capacity = batch[-1].stop, capacity - (batch[-1].stop - start)
            if not capacity:
                yield batch
                batch, capacity = [], max_records
    if batch:
        yield batch


class Shuffle:
    """The record count from each sender to each destination, which locates a destination's slices."""

    def __init__(self, spill: Spill, outputs: Sequence[ShuffleOutput], count: int) -> None:
        self._spill, self._names, self._destinations_per_file = (
            spill,
            [each.name for each in outputs],
            _get_destinations_per_file(count),
        )
        self._counts = np.array([each.counts for each in outputs], np.uint32).reshape(len(outputs), count)
        self.sizes = self._counts.sum(axis=0, dtype=np.int64)
        self._is_pending = self.sizes > 0

    def get_slices(self, destination: int) -> list[FileSlice]:
        """Return the location of a destination's records, in sender order."""
        first = destination - destination % self._destinations_per_file
        senders = np.flatnonzero(self._counts[:, destination])
        counts = self._counts[senders, first : destination + 1]
        return [
            FileSlice(f"{self._names[sender]}-{first}", stop - count, stop)
            for sender, count, stop in zip(
                senders.tolist(), counts[:, -1].tolist(), counts.sum(axis=1).tolist(), strict=True
            )
        ]

    def mark_received(self, destination: int) -> None:
        """Remove the files whose destinations have all been received."""
        first, self._is_pending[destination] = destination - destination % self._destinations_per_file, False
        if not self._is_pending[first : first + self._destinations_per_file].any():
            for name in self._names:
                self._spill.remove(f"{name}-{first}")


def _get_destinations_per_file(count: int) -> int:
    return -(-count // MAX_FILES)


def group_indices(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct value of `keys` with the indices at which it occurs."""
    order, offsets = sort_by_group(keys, int(keys.max(initial=0)) + 1)
    for key in np.flatnonzero(np.diff(offsets)).tolist():
        yield key, order[offsets[key] : offsets[key + 1]]
