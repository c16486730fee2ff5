"""Merges equal rows before a tree is built, if a sample shows that most rows are duplicates.

Each task aggregates a range of rows in its own hash table, which evicts an entry when it is full. Equal rows can
therefore remain as several points, which the tree's leaves merge. Rows are matched by hash, and then compared.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import kernel
from ptreedb.runtime.simd import get_address, prefetch
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.hashing import POINTS_PER_BLOCK, hash_block, hash_points

MIN_ROWS = 1 << 15
MAX_DISTINCT_FRACTION = 0.5  # Beyond this, the points cost more time and memory than they save.
MAX_ESTIMATED_FRACTION = 0.2  # On skewed tables, the estimate is a half to a fifth of the distinct rows.
SAMPLE_SIZE_FACTOR = 3  # times the square root of the row count
MAX_TASK_ROWS = ID_MASK = (1 << 24) - 1  # A slot holds the high bits of a hash, and a point's id plus 1.
MAX_PROBES, PREFETCH_ROWS = 8, 16


class _Task(NamedTuple):
    start: int
    ids: np.ndarray  # uint32[rows]: each row's point, numbered within the task
    representatives: np.ndarray  # uint32[points]: each point's first row
    counts: np.ndarray  # uint32[points]


class Aggregate(NamedTuple):
    """Points that each represent one or more equal rows."""

    points: np.ndarray  # float64[d, point_count], in the order of their first rows
    tasks: list[_Task]
    offsets: list[int]  # of each task's points

    def expand_order(
        self, order: np.ndarray, offsets: np.ndarray, workers: ThreadPool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Replace each point in `order` by its ascending rows. Return those, and `offsets` converted to rows."""
        cursors = np.concatenate([task.counts for task in self.tasks])
        rows = np.empty(sum(len(task.ids) for task in self.tasks), np.uint32)
        row_offsets = np.empty_like(offsets)
        _accumulate_counts(order, offsets, cursors, row_offsets)

        def scatter_task(index: int) -> None:
            task = self.tasks[index]
            _scatter_rows(task.ids, task.start, cursors[self.offsets[index] :], rows)

        workers.map(scatter_task, range(len(self.tasks)))
        return rows, row_offsets


def aggregate_rows(columns: np.ndarray, workers: ThreadPool) -> Aggregate | None:
    """Return the points of `columns` (float64[d, n]), or None if they are too many or two hashes collide."""
    d, n = columns.shape
    if n < MIN_ROWS or (estimate := estimate_distinct_count(columns)) > MAX_ESTIMATED_FRACTION * n:
        return None

    def assign_range(start: int, stop: int) -> _Task:
        table = np.zeros(1 << min(max(6 * estimate, MIN_ROWS), stop - start).bit_length(), np.uint64)
        ids, representatives, counts = (np.empty(stop - start, np.uint32) for _ in range(3))
        count = _assign_points(columns.view(np.uint64), start, table, ids, representatives, counts)
        return _Task(start, ids, representatives[:count], counts[:count])

    task_count = max(min(workers.threads, n // max(2 * estimate, MIN_ROWS)), math.ceil(n / MAX_TASK_ROWS))
    tasks = workers.map_ranges(assign_range, n, math.ceil(n / task_count))
    offsets = np.cumsum([0, *(len(task.counts) for task in tasks)]).tolist()
    if offsets[-1] > MAX_DISTINCT_FRACTION * n:
        return None
    points = np.empty((d, offsets[-1]))

    def copy_columns(start: int, stop: int) -> bool:
        return all(
            _copy_points(columns[start:stop], *task[:3], points[start:stop], offset)
            for task, offset in zip(tasks, offsets, strict=False)
        )

    return Aggregate(points, tasks, offsets) if all(workers.map_ranges(copy_columns, d)) else None


def estimate_distinct_count(columns: np.ndarray) -> int:
    """Return Chao's lower estimate of the distinct rows, from those that occur once and twice in a sample."""
    n = columns.shape[1]
    size = SAMPLE_SIZE_FACTOR * math.isqrt(n)
    positions = np.sort(np.random.default_rng(0).choice(n, size, replace=False, shuffle=False))
    hashes = np.empty(size, np.uint64)
    hash_points(columns.take(positions, axis=1).view(np.uint64), hashes)
    counts = np.unique_counts(hashes).counts
    once, twice = np.bincount(counts, minlength=3)[1:3].tolist()
    return len(counts) + (round(once**2 / (2 * twice + once * size / (n - size))) if once else 0)


@kernel
def _assign_points(
    bits: np.ndarray,
    start: int,
    table: np.ndarray,
    ids: np.ndarray,
    representatives: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Fill the arrays of a `_Task` for the rows of `bits` from `start` on, and return the number of points."""
    hashes = np.zeros(POINTS_PER_BLOCK + PREFETCH_ROWS, np.uint64)
    slot_mask, id_mask, count = np.uint64(len(table) - 1), np.uint64(ID_MASK), 0
    for first in range(0, len(ids), POINTS_PER_BLOCK):
        block_ids = ids[first : first + POINTS_PER_BLOCK]
        hash_block(bits, start + first, hashes[: len(block_ids)])
        for i in range(len(block_ids)):
            prefetch(get_address(table) + np.int64(hashes[i + PREFETCH_ROWS] & slot_mask) * table.itemsize)
            entry = slot = np.uint64(0)
            for probe in range(MAX_PROBES):
                slot = (hashes[i] + np.uint64(probe)) & slot_mask
                entry = table[slot]
                if not entry or entry ^ hashes[i] <= id_mask:
                    break
            if not entry or entry ^ hashes[i] > id_mask:
                representatives[count], counts[count] = start + first + i, 0
                count += 1
                entry = table[slot] = hashes[i] & ~id_mask | np.uint64(count)
            point = block_ids[i] = (entry & id_mask) - np.uint64(1)
            counts[point] += 1
    return count


@kernel
def _copy_points(
    columns: np.ndarray,
    start: int,
    ids: np.ndarray,
    representatives: np.ndarray,
    points: np.ndarray,
    offset: int,
) -> bool:
    """Copy a task's points to points[:, offset:], and return whether each row equals its point."""
    mismatch_count = 0
    for j in range(len(columns)):
        values, target = columns[j, start:], points[j, offset:]
        for i in range(len(representatives)):
            target[i] = columns[j, representatives[i]]
        for i in range(len(ids)):
            mismatch_count += values[i] != target[ids[i]]
    return mismatch_count == 0


@kernel
def _accumulate_counts(
    order: np.ndarray, offsets: np.ndarray, counts: np.ndarray, row_offsets: np.ndarray
) -> None:
    """Replace each point's count by the rows that precede it in `order`, and convert `offsets` to `row_offsets`."""
    total = 0
    for i in range(len(offsets) - 1):
        row_offsets[i] = total
        for point in order[offsets[i] : offsets[i + 1]]:
            counts[point], total = total, total + counts[point]
    row_offsets[-1] = total


@kernel
def _scatter_rows(ids: np.ndarray, start: int, cursors: np.ndarray, rows: np.ndarray) -> None:
    """Append each row of a task to `rows`, at the cursor of its point."""
    for i in range(len(ids)):
        ahead = ids[min(i + PREFETCH_ROWS, len(ids) - 1)]
        prefetch(get_address(rows) + np.int64(cursors[ahead]) * rows.itemsize)
        rows[cursors[ids[i]]] = start + i
        cursors[ids[i]] += 1
