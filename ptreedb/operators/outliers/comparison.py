"""Finds the columns that make a row an outlier, and the values that similar rows have in them.

The nearest rows alone can show neither: in a sparse tail they are outliers too, and they were selected by the very
value that is wrong. So a row is compared with a random sample of its group, in three steps.

1. Drop the sampled rows on the near side of the separating edge, the longest in the spanning tree of the row and its
   nearest sampled rows. They are the row itself and the outliers near it.
2. Among the columns in which the row is farthest from the nearest remaining rows, find the smallest subset whose
   removal brings it close to them.
3. Summarize the rows that are nearest in the other columns.

The cost for a row is proportional to the sample size and the column count, whatever the size of the table.
Each step runs on a batch of rows. One kernel for all of them would take seconds to compile.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.features.grouping import concatenate_ranges
from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.search.metric import Metric

MAX_COMPARED_ROWS = 20  # not counting ties
MAX_COLUMNS = 3
MIN_DIFFERENCE_RATIO = 0.5  # of a reported column's difference to the largest difference
MIN_ISOLATION = 2.0  # of a row's distance from its neighbors' median to their median distance from it
MAX_DIFFERENCE = 1e150  # so that a sum of squares is finite
SQUARES_PER_BATCH = 1 << 17
ROWS_PER_BLOCK = 4  # They share each read of a pool column, and their squares stay in the L1 cache.


class Sample(NamedTuple):
    """A pseudorandom sample of the complete rows of each group, which includes all rows of a small group."""

    values: np.ndarray  # float64[d, any]; group g is values[:, offsets[g] : offsets[g + 1]]
    offsets: np.ndarray  # int64[groups + 1]
    fraction: float  # of the rows
    resolution: float  # A row whose k nearest rows are within this distance is not compared.


class Comparison(NamedTuple):
    """Some rows against the rows that they are compared with. Each array is float64[m, d]."""

    differences: np.ndarray  # the scaled distance from their median or most frequent category; 0 if missing
    low: np.ndarray  # their quartiles, or that category
    high: np.ndarray


class _Batch(NamedTuple):
    """Rows, each with its pool: the sample of its group, followed by its nearest rows if it uses those."""

    rows: np.ndarray  # float64[m, d]
    weights: np.ndarray  # float64[m, d]: 0 for a missing value
    ranges: np.ndarray  # int64[m, 2, 2]: the start and the size in `pool` of each of the two parts
    pool: np.ndarray  # float64[d, any]
    caps: np.ndarray  # float64[d], finite

    def select_rows(self, span: slice) -> _Batch:
        return _Batch(self.rows[span], self.weights[span], self.ranges[span], self.pool, self.caps)

    def mark_nearest(self, squares: np.ndarray, sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return a mask of the counts[i] smallest of squares[i, : sizes[i]], and their ties."""
        no_candidates = np.empty((len(squares), 0), np.int64)
        return self.mark_similar(squares, sizes, counts, no_candidates, np.zeros(len(squares)))

    def mark_similar(
        self,
        base: np.ndarray,
        sizes: np.ndarray,
        counts: np.ndarray,
        candidates: np.ndarray,
        penalties: np.ndarray,
    ) -> np.ndarray:
        """Like `mark_nearest`, after adding to `base` all `candidates` columns but the subset of the lowest cost.

        The cost is the counts[i]-th smallest square, plus penalties[i] for each column in the subset. `candidates`
        (int64[m, any]) is padded with -1.
        """
        is_marked = np.zeros(base.shape, bool)
        squares, smallest = np.empty((1, base.shape[1])), np.empty(counts.max())
        _mark_similar(self, base, sizes, counts, candidates, penalties, squares, smallest, is_marked)
        return is_marked


@np.errstate(over="ignore")
def compute_differences(
    values: np.ndarray, others: np.ndarray, metric: Metric, groups: np.ndarray
) -> np.ndarray:
    """Return the scaled differences of `values` (float64[d, m]) from `others` (float64[d, m, k]), 0 where missing."""
    d, _, k = others.shape
    differences = values.repeat(k, axis=1)  # Broadcasting over the short last axis would be slower.
    differences -= others.reshape(d, -1)
    np.abs(differences, out=differences)
    differences *= metric.weights.T if len(metric.weights) == 1 else metric.weights[groups.repeat(k)].T
    np.minimum(differences, np.minimum(metric.caps, MAX_DIFFERENCE)[:, None], out=differences)
    return np.fmax(differences, 0, out=differences).reshape(others.shape)


def select_largest_columns(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns of the largest `differences` (float64[m, d]), and which are large enough to report."""
    remaining, rows, columns = differences.copy(), np.arange(len(differences)), []
    for _ in range(min(MAX_COLUMNS, differences.shape[1])):
        columns.append(remaining.argmax(axis=1))
        remaining[rows, columns[-1]] = -1
    largest = differences[rows, columns].T
    return np.transpose(columns), (largest > 0) & (largest >= largest[:, :1] * MIN_DIFFERENCE_RATIO)


def compute_probe_squares(values: np.ndarray, probes: np.ndarray, metric: Metric) -> np.ndarray:
    """Return the squared distances from the rows `probes` to all rows of `values` (float64[d, n])."""
    ranges = np.tile([[0, values.shape[1]], [0, 0]], (len(probes), 1, 1))
    weights, caps = metric.weights[np.zeros_like(probes)], np.minimum(metric.caps, MAX_DIFFERENCE)
    squares = np.zeros((len(probes), values.shape[1]))
    _add_squares(_Batch(values.T[probes], weights, ranges, np.ascontiguousarray(values), caps), squares)
    return squares


def compare_rows(
    sample: Sample, metric: Metric, values: np.ndarray, groups: np.ndarray, neighbors: np.ndarray
) -> tuple[Comparison, np.ndarray]:
    """Compare rows (float64[d, m]) with their groups, given the values of their nearest rows (float64[d, m, k]).

    Also returns the rows that the last one was compared with, as indices into its group's sample followed by its
    nearest rows.
    """
    _, row_count, k = neighbors.shape
    uses_neighbors = np.zeros(row_count, bool)
    if sample.fraction < 1:
        # A sample can miss a small cluster. The neighbors stand for it if they are much closer to each other.
        centers = np.sort(neighbors)[:, :, k // 2]
        radii = np.linalg.norm(compute_differences(centers, neighbors, metric, groups), axis=0)
        distances = np.linalg.norm(compute_differences(centers, values[:, :, None], metric, groups), axis=0)
        uses_neighbors = distances[:, 0] > MIN_ISOLATION * np.median(radii, axis=1)

    pool, ranges = _build_pool(sample, groups, neighbors.compress(uses_neighbors, axis=1), uses_neighbors)
    rows, sizes = np.ascontiguousarray(values.T), ranges[:, 0, 1]
    weights = np.where(np.isnan(rows), 0, metric.weights[groups])
    batch = _Batch(rows, weights, ranges, pool, np.minimum(metric.caps, MAX_DIFFERENCE))
    windows = np.minimum(math.ceil(k * sample.fraction) + 1, sizes // 2 + 1)
    counts = np.minimum(np.where(uses_neighbors, k, np.maximum(k, sizes // 4)), MAX_COMPARED_ROWS)
    summaries, batch_size = [], SQUARES_PER_BATCH // (sizes.max() + k) + 1
    for start in range(0, row_count, batch_size):
        span = slice(start, start + batch_size)
        summary, is_compared = _compare_batch(
            batch.select_rows(span), metric.is_categorical, windows[span], counts[span]
        )
        summaries.append(summary)
    return Comparison(*np.concatenate(summaries, axis=1)), np.flatnonzero(is_compared)


def _build_pool(
    sample: Sample, groups: np.ndarray, neighbors: np.ndarray, uses_neighbors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `_Batch.pool` and `_Batch.ranges`. `neighbors` (float64[d, any, k]) are of the rows that use them."""
    distinct, inverse = np.unique(groups, return_inverse=True)
    starts, stops = sample.offsets[distinct], sample.offsets[distinct + 1]
    sampled = sample.values
    if len(distinct) < len(sample.offsets) - 1:
        sampled = sampled.take(concatenate_ranges(starts, stops), axis=1)
    sizes = np.append(stops - starts, neighbors.shape[2] * uses_neighbors)
    parts = np.column_stack([inverse, np.arange(len(distinct), len(sizes))])
    ranges = np.column_stack([np.cumsum(sizes) - sizes, sizes]).take(parts, axis=0)
    return np.ascontiguousarray(np.hstack([sampled, neighbors.reshape(len(neighbors), -1)])), ranges


def _compare_batch(
    batch: _Batch, is_categorical: np.ndarray, windows: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the arrays of a `Comparison`, stacked, and a mask of the rows that the last row was compared with.

    The separating edge is sought among the `windows` nearest rows, and `counts` rows are summarized.
    """
    sample_sizes, sizes = batch.ranges[:, 0, 1].copy(), batch.ranges[:, :, 1].sum(axis=1)
    squares, base = np.zeros((2, len(sizes), sizes.max()))
    _add_squares(batch, squares)
    is_near = batch.mark_nearest(squares, sample_sizes, windows)
    members, lengths = np.empty(sizes.max(), np.int64), np.empty(sizes.max())
    _mark_near_side(batch, squares, windows, members, lengths, is_near)
    squares[is_near] = base[is_near] = np.inf
    counts = np.minimum(counts, sizes - np.count_nonzero(is_near, axis=1))
    is_nearest = batch.mark_nearest(squares, sizes, counts)
    summary = _summarize_rows(batch, is_categorical, is_nearest)

    columns, is_candidate = select_largest_columns(summary[0])
    other_weights, candidates = batch.weights.copy(), np.where(is_candidate, columns, -1).copy(order="C")
    other_weights[np.nonzero(is_candidate)[0], columns[is_candidate]] = 0
    _add_squares(batch._replace(weights=other_weights), base)
    penalties = np.square(MIN_DIFFERENCE_RATIO * summary[0].max(axis=1))
    is_similar = batch.mark_similar(base, sizes, counts, candidates, penalties)

    # The first summary stays if the row lies within every range of the second, as between two modes.
    differences, low, high = refined = _summarize_rows(batch, is_categorical, is_similar)
    differences *= (batch.rows < low) | (batch.rows > high)
    is_refined = is_candidate[:, 0] & differences.any(axis=1)
    summary[:, is_refined] = refined[:, is_refined]
    return summary, (is_similar if is_refined[-1] else is_nearest)[-1]


@np.errstate(over="ignore", invalid="ignore")
def _summarize_rows(batch: _Batch, is_categorical: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Compare each row with the selected rows of its pool. Return the arrays of a `Comparison`, stacked."""
    centers, low, high = summary = np.empty((3, *batch.rows.shape))
    owners, positions = np.divmod(np.flatnonzero(is_selected), is_selected.shape[1])
    counts = np.bincount(owners)
    starts, sizes, neighbor_starts, _ = batch.ranges.reshape(-1, 4).T.take(owners, axis=1)
    positions += np.where(positions < sizes, starts, neighbor_starts - sizes)
    for count in set(counts.tolist()):  # Ties make the counts differ.
        last, indices = count - 1, np.flatnonzero(counts == count)
        ordered = batch.pool.take(
            positions[(counts.cumsum()[indices] - count)[:, None] + np.arange(count)], axis=1
        )
        ordered.sort()
        ranks = [round(last / 4), last // 2, count // 2, last - round(last / 4)]
        low[indices], below, above, high[indices] = ordered.take(ranks, axis=2).T
        centers[indices] = below + (above - below) / 2
        if is_categorical.any():
            summary[:, indices[:, None], is_categorical] = _find_modes(ordered[is_categorical]).T
    np.fmax(np.minimum(np.abs(batch.rows - centers) * batch.weights, batch.caps), 0, out=centers)
    return summary


def _find_modes(ordered: np.ndarray) -> np.ndarray:
    """Return the smallest of the most frequent values along the last axis of `ordered`, which is sorted."""
    indices = np.arange(ordered.shape[-1])
    run_starts = np.maximum.accumulate(indices * (np.diff(ordered, prepend=-np.inf) != 0), axis=-1)
    return np.take_along_axis(ordered, (indices - run_starts).argmax(axis=-1, keepdims=True), axis=-1)[..., 0]


@inline_kernel
def _add_column_squares(batch: _Batch, row: int, j: int, squares: np.ndarray, target: int) -> None:
    """Add the squared differences of `row` from its pool in column j to squares[target]."""
    value, weight, cap, offset = batch.rows[row, j], batch.weights[row, j], batch.caps[j], np.uint64(0)
    for part in range(2 if weight > 0 else 0):
        start, size = np.uint64(batch.ranges[row, part, 0]), np.uint64(batch.ranges[row, part, 1])
        for i in range(size):
            difference = abs(batch.pool[j, start + i] - value) * weight
            difference = difference if difference < cap else cap
            squares[target, offset + i] += difference * difference
        offset += size


@kernel
def _add_squares(batch: _Batch, squares: np.ndarray) -> None:
    for first in range(0, len(squares), ROWS_PER_BLOCK):
        for j in range(len(batch.caps)):
            for row in range(first, min(first + ROWS_PER_BLOCK, len(squares))):
                _add_column_squares(batch, row, j, squares, row)


@inline_kernel
def _select_smallest(squares: np.ndarray, size: int, count: int, smallest: np.ndarray) -> float:
    """Return the `count`-th smallest of squares[0, :size], by insertion into `smallest`."""
    for i in range(count):
        smallest[i] = np.inf
    bound = np.inf
    for i in range(size):
        square = squares[0, i]
        if square < bound:
            index = count - 1
            while index and smallest[index - 1] > square:
                smallest[index] = smallest[index - 1]
                index -= 1
            smallest[index] = square
            bound = smallest[count - 1]
    return bound


@kernel
def _mark_similar(
    batch: _Batch,
    base: np.ndarray,
    sizes: np.ndarray,
    counts: np.ndarray,
    candidates: np.ndarray,
    penalties: np.ndarray,
    squares: np.ndarray,
    smallest: np.ndarray,
    is_marked: np.ndarray,
) -> None:
    """See `_Batch.mark_similar`. `squares` (float64[1, any]) and `smallest` are scratch space."""
    for row in range(len(base)):
        size, count, best_cost, candidate_count = simd.to_unsigned(sizes[row]), counts[row], np.inf, 0
        while candidate_count < candidates.shape[1] and candidates[row, candidate_count] >= 0:
            candidate_count += 1
        for subset in range(min(candidate_count, 1), 1 << candidate_count):
            cost = simd.popcount(subset) * penalties[row]
            if cost >= best_cost:
                continue
            for i in range(size):
                squares[0, i] = base[row, i]
            for bit in range(candidate_count):
                if not subset >> bit & 1:
                    _add_column_squares(batch, row, candidates[row, bit], squares, simd.to_signed(0))
            bound = _select_smallest(squares, size, count, smallest)
            if cost + bound < best_cost:
                best_cost = cost + bound
                for i in range(size):
                    is_marked[row, i] = squares[0, i] <= bound


@kernel
def _mark_near_side(
    batch: _Batch,
    squares: np.ndarray,
    edge_counts: np.ndarray,
    members: np.ndarray,
    lengths: np.ndarray,
    is_near: np.ndarray,
) -> None:
    """Add `edge_counts` edges by Prim's algorithm, from each row to the sampled rows in `is_near`.

    Only the rows that join before the longest edge stay marked. `members` and `lengths` are scratch space.
    """
    for row in range(len(squares)):
        start, count, longest = batch.ranges[row, 0, 0], 0, 0
        for i in range(is_near.shape[1]):
            if is_near[row, i]:
                members[count], lengths[count], is_near[row, i] = start + i, squares[row, i], False
                count += 1
        for edge in range(edge_counts[row]):
            best = edge
            for i in range(edge, count):
                best = i if lengths[i] < lengths[best] else best
            members[edge], members[best] = members[best], members[edge]
            lengths[edge], lengths[best] = lengths[best], lengths[edge]
            longest = edge if lengths[edge] > lengths[longest] else longest
            for i in range(edge + 1, count if edge + 1 < edge_counts[row] else 0):
                total = 0.0
                for j in range(len(batch.caps)):
                    difference = (
                        abs(batch.pool[j, members[i]] - batch.pool[j, members[edge]]) * batch.weights[row, j]
                    )
                    difference = difference if difference < batch.caps[j] else batch.caps[j]
                    total += difference * difference
                lengths[i] = min(lengths[i], total)
        for i in range(longest):
            is_near[row, members[i] - start] = True
