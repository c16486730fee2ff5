"""Converts small Z-order cells of rows to leaves of distinct points.

Duplicates are always in the same cell, so a small hash table finds them. Further splits by bit plane would leave the
leaves half empty, and the cost of searching a leaf does not depend on its size. The last splits are therefore made in
the column of highest variance, at a multiple of 64 points, unless that would divide a long run of equal values.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import WIDE_LANES, permute_values
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.z_order import VALUES_PER_TASK, Splits

MAX_CELL_ROWS = 1024
VARIANCE_SAMPLE_SIZE = 32
LEAF_LEVEL = 1 << 40  # Greater than the level of any Z-order split.
INDEX_MASK = (1 << 16) - 1  # The low bits of a sort key hold the row's index in its cell.
EMPTY_SLOT = INDEX_MASK


class Leaves(NamedTuple):
    """Distinct points, in the tree's order."""

    points: np.ndarray  # float64[d, points]
    first_row: np.ndarray  # int64[points + 1]: the offset of each point's rows
    splits: Splits  # positions among the points, with a split of level -1 at each end


def build_leaves(
    columns: np.ndarray, rows: np.ndarray, splits: Splits, weights: np.ndarray, workers: ThreadPool
) -> Leaves:
    """Deduplicate the sorted `columns` in place, and stably reorder `rows` so that each point's are contiguous.

    `weights` has one row for all cells, or one row for each cell.
    """
    d, n = columns.shape
    offsets, levels = np.concatenate([[0], splits.positions, [n]]), np.concatenate([[-1], splits.levels])
    first_row = np.empty(n + 1, np.int64)

    def process_cells(a: int, b: int) -> tuple[int, int, np.ndarray]:
        leaves = np.empty((offsets[b] - offsets[a], 2), np.int64)
        cell_weights = weights[a:b] if len(weights) > 1 else weights
        point_count, leaf_count = _split_cells(
            columns, rows, offsets[a : b + 1], levels[a:b], cell_weights, first_row, leaves
        )
        return offsets[a], point_count, leaves[:leaf_count].copy()

    cells_per_value = len(levels) / columns.size
    tasks = workers.map_ranges(
        process_cells, len(levels), int(VALUES_PER_TASK * cells_per_value) + 1, max_size=512
    )

    # Each task's points are at the front of its range. Compact them if there were duplicates.
    targets = np.cumsum([0, *(count for _, count, _ in tasks)]).tolist()
    total, flat = targets[-1], columns.reshape(-1)
    if total < n:
        for array, source_base, target_base in [
            (first_row, 0, 0),
            *((flat, j * n, j * total) for j in range(d)),
        ]:
            for (source, count, _), target in zip(tasks, targets, strict=False):
                array[target_base + target :][:count] = array[source_base + source :][:count]
    first_row[total] = n
    leaf_splits = [
        np.add(leaves, (target, 0)) for (_, _, leaves), target in zip(tasks, targets, strict=False)
    ]
    positions, levels = np.concatenate([*leaf_splits, [[total, -1]]]).T.copy()
    return Leaves(flat[: d * total].reshape(d, total), first_row[: total + 1], Splits(positions, levels))


@inline_kernel
def _hash_rows(
    columns: np.ndarray, start: int, weights: np.ndarray, hashes: np.ndarray, varying: np.ndarray
) -> int:
    """Hash the rows from `start` on to float64 `hashes`. List the `varying` columns, and return their number."""
    for i in range(len(hashes)):
        hashes[i] = 0.0
    varying_count = 0
    for j in range(len(columns)):
        values, factor, is_varying = columns[j, start:], weights[j] * math.sqrt(j * 1.37 + 2), False
        origin = values[0]
        for i in range(len(hashes)):
            hashes[i] += (values[i] - origin) * factor
            is_varying |= values[i] != origin
        varying[varying_count] = j
        varying_count += is_varying
    return varying_count


@inline_kernel
def _find_duplicates(
    cell: np.ndarray,
    varying: np.ndarray,
    hashes: np.ndarray,
    table: np.ndarray,
    representatives: np.ndarray,
    keys: np.ndarray,
) -> int:
    """Set representatives[i] to the first row equal to row i. List those rows in `keys`, and return their number."""
    bits = 4
    while 1 << bits < 8 * len(hashes):
        bits += 1
    for slot in range(1 << bits):
        table[slot] = EMPTY_SLOT
    point_count = 0
    for i in range(len(hashes)):
        mixed = (hashes[i] ^ hashes[i] >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
        slot = mixed >> np.uint64(64 - bits)
        while table[slot] != EMPTY_SLOT:
            other = table[slot]
            if hashes[other] == hashes[i]:
                is_equal = True
                for position in range(len(varying)):
                    is_equal &= cell[varying[position], other] == cell[varying[position], i]
                if is_equal:
                    break
            slot = (slot + np.uint64(1)) & np.uint64((1 << bits) - 1)
        table[slot] = representatives[i] = min(table[slot], i)
        keys[point_count] = i
        point_count += representatives[i] == i
    return point_count


@inline_kernel
def _choose_split_column(cell: np.ndarray, varying: np.ndarray, weights: np.ndarray, keys: np.ndarray) -> int:
    """Return the column with the highest weighted variance in a sample of the points in `keys`."""
    best, max_variance, stride = varying[0], 0.0, len(keys) // VARIANCE_SAMPLE_SIZE
    for position in range(len(varying)):
        j = varying[position]
        values, total, squares = cell[j], 0.0, 0.0
        for i in range(VARIANCE_SAMPLE_SIZE):
            difference = values[keys[i * stride] & INDEX_MASK] - values[keys[0] & INDEX_MASK]
            total, squares = total + difference, squares + difference * difference
        variance = (squares - total * total / VARIANCE_SAMPLE_SIZE) * weights[j] * weights[j]
        if variance > max_variance:
            best, max_variance = j, variance
    return best


@inline_kernel
def _partition_keys(keys: np.ndarray, pivot: int) -> int:
    """Move the keys below `pivot` to the front without branching, and return their number."""
    count = np.uint64(0)
    for i in range(len(keys)):
        key = keys[i]
        keys[i] = keys[count]
        keys[count] = key
        count += np.uint64(key < pivot)
    return np.int64(count)  # type: ignore[return-value]


@inline_kernel
def _split_points(keys: np.ndarray, values: np.ndarray) -> int:
    """Partition the points in `keys` by `values` with quickselect, and return the size of the lower part."""
    n, origin = len(keys), values[keys[0] & INDEX_MASK]
    for i in range(n):
        index = keys[i] & INDEX_MASK
        bits = np.float64(values[index] - origin + 0.0).view(np.int64)
        keys[i] = (bits ^ (bits >> 63 & 0x7FFFFFFFFFFFFFFF)) & ~INDEX_MASK | index
    split = (n + WIDE_LANES - 1) // WIDE_LANES // 2 * WIDE_LANES
    start, stop, pivot = 0, n, keys[0]
    while start != split and stop != split:
        a, b, c = keys[start], keys[(start + stop) >> 1], keys[stop - 1]
        pivot = max(min(a, b), min(max(a, b), c))
        pivot += pivot < max(max(a, b), c)
        boundary = start + _partition_keys(keys[start:stop], pivot)
        start, stop = (boundary, stop) if boundary <= split else (start, boundary)
    run_start = run_stop = 0  # The ranks of the values that equal the pivot.
    for i in range(n):
        run_start += keys[i] < (pivot & ~INDEX_MASK)
        run_stop += keys[i] <= (pivot | INDEX_MASK)
    if run_stop - run_start <= n // 4 or run_stop - run_start == n:
        return split
    is_start_nearer = run_start > 0 and (run_stop == n or split - run_start < run_stop - split)
    return _partition_keys(keys, pivot & ~INDEX_MASK if is_start_nearer else pivot | INDEX_MASK)


@kernel
def _split_cells(
    columns: np.ndarray,
    rows: np.ndarray,
    offsets: np.ndarray,
    levels: np.ndarray,
    cell_weights: np.ndarray,
    first_row: np.ndarray,
    leaves: np.ndarray,
) -> tuple[int, int]:
    """Pack the distinct points of adjacent cells at the front of their range. Return the point and leaf counts.

    `leaves` (int64[any, 2]) receives each leaf's first point and the level of the split there.
    """
    scratch, keys = np.empty(MAX_CELL_ROWS), np.empty(MAX_CELL_ROWS, np.int64)
    table, representatives = np.empty(8 * MAX_CELL_ROWS, np.uint16), np.empty(MAX_CELL_ROWS, np.uint16)
    order, cursors = np.empty(MAX_CELL_ROWS, np.uint32), np.empty(MAX_CELL_ROWS, np.uint32)
    cell_rows, stack = np.empty(MAX_CELL_ROWS, np.uint32), np.empty((MAX_CELL_ROWS, 3), np.int64)
    varying = np.empty(len(columns), np.int64)
    point_count = leaf_count = 0
    for c in range(len(levels)):
        first, target = offsets[c], offsets[0] + point_count
        size = offsets[c + 1] - first
        if size > MAX_CELL_ROWS:  # It contains only duplicates, so its first row represents it.
            size = 1
        cell, weights = columns[:, first : first + size], cell_weights[min(c, len(cell_weights) - 1)]
        cell_varying = varying[: _hash_rows(columns, first, weights, scratch[:size], varying)]
        count = _find_duplicates(
            cell, cell_varying, scratch[:size].view(np.uint64), table, representatives, keys
        )

        stack[0, 0], stack[0, 1], stack[0, 2], depth = 0, count, levels[c], 1
        level = LEAF_LEVEL
        while depth:
            depth -= 1
            start, stop = stack[depth, 0], stack[depth, 1]
            leaves[leaf_count, 0], leaves[leaf_count, 1] = point_count + start, stack[depth, 2]
            leaf_count += 1
            while stop - start > WIDE_LANES:
                j = _choose_split_column(cell, cell_varying, weights, keys[start:stop])
                split = start + _split_points(keys[start:stop], columns[j, first:])
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = split, stop, level
                depth, level, stop = depth + 1, level + 1, split

        # A counting sort groups the rows by point.
        for i in range(size):
            cursors[i], cell_rows[i] = 0, rows[first + i]
        for i in range(size):
            cursors[representatives[i]] += 1
        total = 0
        for p in range(count):
            i = order[p] = keys[p] & INDEX_MASK
            first_row[target + p] = first + total
            cursors[i], total = total, total + cursors[i]
        for i in range(size):
            rows[first + cursors[representatives[i]]] = cell_rows[i]
            cursors[representatives[i]] += 1
        position = 0
        for j in range(len(columns)):
            values = columns[j, target : target + count]
            if position < len(cell_varying) and cell_varying[position] == j:
                permute_values(columns[j, first:], order[:count], scratch, values)
                position += 1
            elif target != first:
                value = columns[j, first]
                for p in range(count):
                    values[p] = value
        point_count += count
    return point_count, leaf_count
