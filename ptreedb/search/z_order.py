"""Partially sorts rows into Z-order (Peano order), until all cells are small.

A value's code is its offset from the column minimum, in a unit that is a power of two. The significance of bit plane i
of column j is 2^i units times the column's weight. A cell is split on its most significant mixed plane, so each cell
is a HOBit cell. Eight planes form one digit of a radix sort. A cell that is still large after the last digit is
re-encoded from its own range, so one extreme value does not reduce the precision of the others.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import CACHE_LINE_BYTES, find_min_max, get_address, prefetch
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import Metric

CODE_BITS = 31
BLOCK_ROWS = 2048  # The codes of one block fit in the L1 cache.
VALUES_PER_TASK = 1 << 16  # The minimum amount of work for another thread.
SMALL_CELL_ROWS = 64
DIGIT_VALUES = 256
PREFETCH_ROWS = 32
NO_COUNTS = np.empty(0, np.int64)


class Splits(NamedTuple):
    """The positions at which a sequence of rows or points is split. A lower level is nearer to the root."""

    positions: np.ndarray  # int64, ascending
    levels: np.ndarray  # int64


def sort_rows(
    columns: np.ndarray, metric: Metric, max_rows: int, workers: ThreadPool, counts: np.ndarray = NO_COUNTS
) -> tuple[np.ndarray, Splits]:
    """Sort `columns` (float64[d, n]) in place, until each cell has at most `max_rows` rows or only duplicates.

    Return each sorted row's original position (uint32[n]), and the splits. The sort is stable within a cell.
    With `counts` (int64[n]), the columns hold distinct points, and point i has counts[i] rows.
    """
    n = columns.shape[1]
    rows = np.empty(0, np.uint32)
    splits = [np.empty((0, 2), np.int64)]
    stack = [(0, n, 0)] if max(n, counts.sum()) > max_rows else []
    # Small cells are deep in the tree, where re-encoding each would cost more than taking more planes at once.
    digit_count = 4 + (2 * len(columns) if max_rows < SMALL_CELL_ROWS else len(columns) // 2)
    while stack:
        start, stop, level = stack.pop()
        digits, varying = _compute_digits(columns, start, stop, digit_count, metric, workers)
        if not len(varying):
            continue
        cell_counts = counts[rows[start:stop]] if len(counts) and level else counts
        order, new_splits, large_cells = _sort_by_digits(digits, cell_counts, max_rows, workers)
        splits.append(np.add(new_splits, (start, level)))
        stack += [(start + first, start + last, level + plane) for first, last, plane in large_cells.tolist()]
        del digits
        _move_rows(columns, varying, start, order, workers)
        if level:
            rows[start:stop] = rows[start:stop].take(order)
        else:
            rows = order
    positions, levels = np.concatenate(splits).T
    by_position = np.argsort(positions)
    rows = rows if len(rows) else np.arange(n, dtype=np.uint32)
    return rows, Splits(positions[by_position], levels[by_position])


def _compute_digits(
    columns: np.ndarray, start: int, stop: int, digit_count: int, metric: Metric, workers: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a cell's most significant mixed planes as digits (uint8[digits, rows]), and its varying columns."""
    d, n = len(columns), stop - start
    encodings, mixed = np.empty((d, 3)), np.empty(d, np.int64)
    workers.map_ranges(
        lambda a, b: _find_mixed_planes(columns[a:b], start, stop, encodings[a:b], mixed[a:b]),
        d,
        VALUES_PER_TASK // n + 1,
    )
    column, bit = np.nonzero(mixed[:, None] >> np.arange(CODE_BITS) & 1)
    significance = bit - np.log2(encodings[column, 1:]).sum(axis=1) + np.log2(metric.weights[0, column])
    significance = np.minimum(significance, np.log2(metric.caps[column]) + bit / 1024)
    selected = np.argsort(-significance, kind="stable")[: 8 * digit_count]
    # Below this limit, a finer plane of the widest column would come first, but the codes do not have it.
    selected = selected[significance[selected] > significance.max(initial=-np.inf) - CODE_BITS]
    planes = np.column_stack([column[selected], bit[selected], np.arange(len(selected))])
    planes = planes[np.argsort(planes[:, 0], kind="stable")]
    digits = np.zeros((math.ceil(len(planes) / 8), n), np.uint8)
    if len(planes):
        workers.map_ranges(
            lambda a, b: _fill_digits(columns, start, a, b, encodings, planes, digits),
            n,
            VALUES_PER_TASK // d + BLOCK_ROWS,
        )
    return digits, np.flatnonzero(mixed)


def _sort_by_digits(
    digits: np.ndarray, counts: np.ndarray, max_rows: int, workers: ThreadPool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the order of a cell's rows, its splits as (position, plane), and large cells as (start, stop, plane)."""
    n = digits.shape[1]
    order, scratch = np.arange(n, dtype=np.uint32), np.empty(n, np.uint32)

    def split_cells(cells: np.ndarray, is_sorted: bool = False) -> tuple[np.ndarray, np.ndarray]:
        size = int((cells[:, 1] - cells[:, 0]).sum())
        capacity = size // (2 if len(counts) else max_rows) + 1
        splits = np.empty((min(capacity * 8 * len(digits), size), 2), np.int64)
        large = np.empty((capacity, 3), np.int64)
        split_count, large_count = _split_cells(
            digits, counts, order, scratch, cells, max_rows, is_sorted, splits, large
        )
        return splits[:split_count].copy(), large[:large_count]

    # All threads sort a cell together while it is too large for one task.
    splits, cells = [], np.array([[0, n, 0]])
    task_rows = max(n // (2 * workers.threads), 2 * VALUES_PER_TASK)
    while (is_shared := (cells[:, 1] - cells[:, 0] > task_rows) & (cells[:, 2] < 8 * len(digits))).any():
        for start, stop, plane in cells[is_shared].tolist():
            _sort_in_parallel(order[start:stop], digits[plane >> 3], scratch[start:stop], workers)
        new_splits, new_cells = split_cells(cells[is_shared], is_sorted=True)
        splits.append(new_splits)
        cells = np.concatenate([cells[~is_shared], new_cells])
    results = workers.map_ranges(
        lambda a, b: split_cells(cells[a:b]), len(cells), len(cells) * VALUES_PER_TASK // n + 1
    )
    splits += [new_splits for new_splits, _ in results]
    return order, np.concatenate(splits), np.concatenate([cells[:0], *(large for _, large in results)])


def _sort_in_parallel(order: np.ndarray, digit: np.ndarray, scratch: np.ndarray, workers: ThreadPool) -> None:
    """Like `_sort_by_digit`. Each task counts a range of `order`, and then moves it."""
    size = max(math.ceil(len(order) / workers.threads), VALUES_PER_TASK)
    ranges = [slice(start, start + size) for start in range(0, len(order), size)]
    counts, tasks = np.empty((len(ranges), DIGIT_VALUES), np.uint32), range(len(ranges))
    workers.map(lambda i: _count_range(order[ranges[i]], digit, scratch[ranges[i]], counts[i]), tasks)
    cursors = np.ascontiguousarray(np.cumsum(counts.T, dtype=np.uint32).reshape(DIGIT_VALUES, -1).T - counts)
    workers.map(lambda i: _distribute_range(scratch[ranges[i]], digit, cursors[i], order), tasks)


def _move_rows(
    columns: np.ndarray, varying: np.ndarray, start: int, order: np.ndarray, workers: ThreadPool
) -> None:
    """Permute the `varying` columns from `start` on. Scattering writes each cell in sequence, unlike gathering."""
    n = len(order)
    targets = np.empty(n, np.uint32)
    workers.map_ranges(lambda a, b: _invert_order(order[a:b], a, targets), n, VALUES_PER_TASK)

    # Each thread takes whole columns, and the threads share the rows of those that remain.
    count = len(varying) - len(varying) % workers.threads if n > 2 * VALUES_PER_TASK else len(varying)
    workers.map_ranges(
        lambda a, b: _scatter_columns(columns, varying[a:b], start, targets, np.empty(n)),
        count,
        max(VALUES_PER_TASK // n + 1, math.ceil(count / workers.threads)),
    )
    for j in varying[count:].tolist():
        _scatter_in_parallel(columns[j, start : start + n], targets, workers)


def _scatter_in_parallel(values: np.ndarray, targets: np.ndarray, workers: ThreadPool) -> None:
    n, scratch = len(values), np.empty_like(values)
    workers.map_ranges(lambda a, b: _scatter_range(values[a:b], targets[a:b], scratch), n, VALUES_PER_TASK)
    workers.map_ranges(lambda a, b: np.copyto(values[a:b], scratch[a:b]), n, VALUES_PER_TASK)


@inline_kernel
def _encode_value(value: float, encoding: tuple[float, float, float]) -> np.int32:
    return np.int32((value - encoding[0]) * encoding[1] * encoding[2])


@kernel
def _find_mixed_planes(
    columns: np.ndarray, start: int, stop: int, encodings: np.ndarray, mixed: np.ndarray
) -> None:
    """Fill encodings[j] with the minimum and the scale (two factors, to avoid overflow), and mixed[j] with a mask."""
    for j in range(len(columns)):
        values = columns[j, start:stop]
        low, high = find_min_max(values)
        exponent = CODE_BITS - math.frexp(high - low)[1]
        encoding = low, math.ldexp(1.0, exponent // 2), math.ldexp(1.0, exponent - exponent // 2)
        bits = np.int32(0)
        if low < high:
            for i in range(len(values)):
                bits = np.int32(bits | _encode_value(values[i], encoding))
        encodings[j, 0], encodings[j, 1], encodings[j, 2], mixed[j] = (
            encoding[0],
            encoding[1],
            encoding[2],
            bits,
        )


@kernel
def _fill_digits(
    columns: np.ndarray,
    offset: int,
    start: int,
    stop: int,
    encodings: np.ndarray,
    planes: np.ndarray,
    digits: np.ndarray,
) -> None:
    """Fill digits[:, start:stop]. `planes` has rows of (column, bit, position in the key), sorted by column."""
    codes = np.empty(BLOCK_ROWS, np.int32)
    for first in range(start, stop, BLOCK_ROWS):
        last = min(first + BLOCK_ROWS, stop)
        for p in range(len(planes)):
            j, position = planes[p, 0], planes[p, 2]
            if p == 0 or j != planes[p - 1, 0]:
                values = columns[j, offset + first : offset + last]
                encoding = encodings[j, 0], encodings[j, 1], encodings[j, 2]
                for i in range(len(values)):
                    codes[i] = _encode_value(values[i], encoding)
            digit = digits[position >> 3, first:last]
            code_bit, digit_bit = np.int32(1 << planes[p, 1]), np.uint8(128 >> (position & 7))
            for i in range(len(digit)):
                digit[i] |= digit_bit if np.int32(codes[i] & code_bit) else np.uint8(0)


@inline_kernel
def _count_digits(order: np.ndarray, digit: np.ndarray, copy: np.ndarray, counts: np.ndarray) -> None:
    """Count each value of digit[order], and copy `order`."""
    for value in range(DIGIT_VALUES):
        counts[value] = 0
    for i in range(len(order)):
        copy[i] = order[i]
        counts[digit[order[i]]] += 1


@inline_kernel
def _distribute_rows(rows: np.ndarray, digit: np.ndarray, cursors: np.ndarray, order: np.ndarray) -> None:
    """Append each of `rows` to `order`, at the cursor of its digit."""
    for i in range(len(rows)):
        row = rows[i]
        value = digit[row]
        order[cursors[value]] = row
        cursors[value] += 1


@inline_kernel
def _sort_by_digit(order: np.ndarray, digit: np.ndarray, scratch: np.ndarray, cursors: np.ndarray) -> None:
    """Sort `order` by digit[order] with a stable counting sort."""
    _count_digits(order, digit, scratch, cursors)
    total = 0
    for value in range(DIGIT_VALUES):
        cursors[value], total = total, total + cursors[value]
    _distribute_rows(scratch, digit, cursors, order)


_count_range, _distribute_range = kernel(_count_digits.py_func), kernel(_distribute_rows.py_func)  # type: ignore[attr-defined]


@kernel
def _split_cells(
    digits: np.ndarray,
    counts: np.ndarray,
    order: np.ndarray,
    scratch: np.ndarray,
    cells: np.ndarray,
    max_rows: int,
    is_sorted: bool,
    splits: np.ndarray,
    large: np.ndarray,
) -> tuple[int, int]:
    """Split `cells` (start, stop, next plane) recursively. Return the number of entries in `splits` and `large`.

    `large` receives the cells above `max_rows` that have no planes left. With `is_sorted`, each of `cells` is already
    sorted by its next digit, and is split by that digit only.
    """
    stack, cursors = np.empty((8 * len(digits) + 1, 3), np.int64), np.empty(DIGIT_VALUES, np.uint32)
    split_count = large_count = 0
    for cell in range(len(cells)):
        start, stop, plane, depth = cells[cell, 0], cells[cell, 1], cells[cell, 2], 0
        while True:
            row_count = stop - start
            if len(counts) and 1 < row_count <= max_rows:
                for i in range(start, stop):
                    row_count += counts[order[i]] - 1
            is_finished = row_count <= max_rows
            if not is_finished and plane & 7 == 0:
                is_finished = plane == 8 * len(digits) or (is_sorted and plane > cells[cell, 2])
                if is_finished:
                    large[large_count, 0], large[large_count, 1], large[large_count, 2] = start, stop, plane
                    large_count += 1
                elif not is_sorted:
                    _sort_by_digit(order[start:stop], digits[plane >> 3], scratch[start:stop], cursors)
            if is_finished:
                if depth == 0:
                    break
                depth -= 1
                start, stop, plane = stack[depth, 0], stack[depth, 1], stack[depth, 2]
                continue
            split, upper = start, stop
            while split < upper:
                middle = (split + upper) >> 1
                if digits[plane >> 3, order[middle]] & (128 >> (plane & 7)):
                    upper = middle
                else:
                    split = middle + 1
            plane += 1
            if start < split < stop:
                splits[split_count, 0], splits[split_count, 1] = split, plane
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = split, stop, plane
                split_count, depth, stop = split_count + 1, depth + 1, split
    return split_count, large_count


@kernel
def _invert_order(order: np.ndarray, start: int, targets: np.ndarray) -> None:
    """Set targets[order[i]] = start + i."""
    for i in range(len(order)):
        prefetch(
            get_address(targets) + np.int64(order[min(i + PREFETCH_ROWS, len(order) - 1)]) * targets.itemsize
        )
        targets[order[i]] = start + i


@inline_kernel
def _scatter_values(values: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    """Set out[targets[i]] = values[i], and prefetch the next cache line of each cell."""
    for i in range(len(targets)):
        prefetch(get_address(out) + np.int64(targets[i]) * out.itemsize + CACHE_LINE_BYTES)
        out[targets[i]] = values[i]


_scatter_range = kernel(_scatter_values.py_func)  # type: ignore[attr-defined]


@kernel
def _scatter_columns(
    columns: np.ndarray, selected: np.ndarray, start: int, targets: np.ndarray, scratch: np.ndarray
) -> None:
    for j in selected:
        values = columns[j, start:]
        _scatter_values(values, targets, scratch)
        for i in range(len(targets)):
            values[i] = scratch[i]
