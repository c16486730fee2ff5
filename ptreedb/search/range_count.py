"""Exact range counts on the spatial tree: the number of rows within a radius of a query.

A query may have several radii, and traverses the tree once for all of them. A node that is entirely within its
smallest radius contributes its root count without being visited. At a leaf, the float32 filter classifies every point
except those close to a radius, which are refined in float64.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import WIDE_LANES
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search import traversal
from ptreedb.search.metric import Metric, compute_distance
from ptreedb.search.queries import BATCH_GROUP, BATCH_LEAF, BATCH_ROOT, BATCH_START, Queries
from ptreedb.search.traversal import ZERO, BatchState
from ptreedb.search.tree import SpatialTree, TreeNodes


class RangeQueries(NamedTuple):
    """Balls to count, sorted by query id and then by radius."""

    ids: np.ndarray  # int64
    radii: np.ndarray  # float64, non-negative
    counts: np.ndarray  # int64


def count_within(
    tree: SpatialTree, queries: Queries, ids: np.ndarray, radii: np.ndarray, workers: ThreadPool
) -> np.ndarray:
    """Return the number of rows within radii[i] of query ids[i], including the rows of a self-query.

    `ids` may be in any order and may repeat.
    """
    order = np.argsort(radii)
    # One sort of packed integers is several times faster than a stable sort by id.
    packed = np.sort(ids[order].astype(np.uint64) << 32 | np.arange(len(ids), dtype=np.uint64))
    order = order[(packed & 0xFFFFFFFF).view(np.int64)]
    balls = RangeQueries((packed >> 32).view(np.int64), radii[order], np.zeros(len(ids), np.int64))
    offsets = np.append(np.searchsorted(balls.ids, queries.batches[:, BATCH_START]), len(ids))
    non_empty = np.flatnonzero(np.diff(offsets))
    queries, offsets = queries.select_batches(non_empty), np.append(offsets[non_empty], len(ids))

    def count_batches(start: int, stop: int) -> None:
        state = BatchState.allocate(tree.metric.caps * tree.unit, tree.depth)
        batches = queries.select_batches(slice(start, stop))
        _count_balls(
            tree.nodes,
            tree.points,
            tree.first_row,
            tree.metric,
            tree.unit,
            batches,
            offsets[start:],
            state,
            balls,
        )

    workers.map_adaptive(count_batches, len(non_empty), "Counting neighbors")
    counts = np.empty_like(balls.counts)
    counts[order] = balls.counts
    return counts


@kernel
def _count_balls(
    nodes: TreeNodes,
    points: np.ndarray,
    first_row: np.ndarray,
    metric: Metric,
    unit: float,
    queries: Queries,
    offsets: np.ndarray,
    state: BatchState,
    balls: RangeQueries,
) -> None:
    """Add to `balls.counts`. The balls of batch b are offsets[b] : offsets[b + 1]."""
    error_factor, mask_stack = (
        traversal.compute_error_factor(len(points)),
        np.empty(len(state.stack), np.int64),
    )
    first_ball, stop_ball = np.empty(WIDE_LANES, np.int64), np.empty(WIDE_LANES, np.int64)
    inner_squares = np.empty_like(state.squared_radii)  # Each query's smallest squared radius.
    for b in range(len(queries.batches)):
        batch = queries.batches[b]
        start, weights = batch[BATCH_START], metric.weights[batch[BATCH_GROUP]]
        varying_count, batch_error = traversal.load_batch(state, nodes, queries, b, weights, unit)
        active, max_radius, max_inner_square = 0, ZERO, ZERO
        for ball in range(offsets[b], offsets[b + 1]):
            lane, square = balls.ids[ball] - start, _to_filter_square(balls.radii[ball], unit)
            if not active >> lane & 1:
                first_ball[lane], inner_squares[lane], max_inner_square = (
                    ball,
                    square,
                    max(max_inner_square, square),
                )
            stop_ball[lane], state.squared_radii[lane] = ball + 1, square * error_factor + batch_error
            active, max_radius = active | 1 << lane, max(max_radius, state.squared_radii[lane])

        state.stack[0], mask_stack[0], depth = batch[BATCH_ROOT], active, 1
        while depth:
            depth -= 1
            node = state.stack[depth]
            low, high, first = nodes.low[node], nodes.high[node], nodes.start[node]
            mask = mask_stack[depth] & traversal.intersect_box(state, varying_count, low, high, max_radius)
            size, row_count = nodes.stop[node] - first, first_row[nodes.stop[node]] - first_row[first]
            if mask and _compute_squared_half_diagonal(state, low, high) < max_inner_square:
                corners = simd.add(
                    simd.multiply(_compute_corner_squares(state, low, high), error_factor), batch_error
                )
                enclosing = mask & simd.compare_less(corners, simd.load(inner_squares, 0))
                mask &= ~enclosing
                while enclosing:
                    lane = simd.find_lowest_bit(enclosing)
                    enclosing &= enclosing - 1
                    for ball in range(first_ball[lane], stop_ball[lane]):
                        balls.counts[ball] += row_count
            if not mask:
                continue
            if nodes.lower[node]:
                mask_stack[depth] = mask_stack[depth + 1] = mask
                depth = traversal.push_children(state, depth, nodes, node, batch[BATCH_LEAF])
                continue

            tile_count, error = traversal.load_leaf(state, varying_count, nodes, node)
            error += batch_error
            while mask:
                lane = simd.find_lowest_bit(mask)
                mask &= mask - 1
                squares = traversal.compute_query_squares(
                    state, simd.to_signed(0), tile_count, nodes.tiles, simd.to_unsigned(lane)
                )
                hits = traversal.make_lane_mask(size)
                upper_bounds = simd.add(simd.multiply(squares, error_factor), error)
                for ball in range(stop_ball[lane] - 1, first_ball[lane] - 1, -1):
                    square = _to_filter_square(balls.radii[ball], unit)
                    hits &= simd.compare_not_greater(squares, square * error_factor + error)
                    if not hits:
                        break
                    uncertain = hits & ~simd.compare_less(upper_bounds, square)
                    while uncertain:
                        hit = simd.find_lowest_bit(uncertain)
                        uncertain &= uncertain - 1
                        distance = compute_distance(
                            weights, metric.caps, queries.values, start + lane, points, first + hit
                        )
                        hits ^= (distance > balls.radii[ball]) << hit
                    balls.counts[ball] += (
                        simd.popcount(hits) if row_count == size else _count_rows(first_row[first:], hits)
                    )


@inline_kernel
def _to_filter_square(radius: float, unit: float) -> np.float32:
    return np.float32(radius * unit * (radius * unit))


@inline_kernel
def _compute_squared_half_diagonal(state: BatchState, low: np.ndarray, high: np.ndarray) -> np.float32:
    """Return approximately the smallest squared radius that can enclose a box."""
    total = ZERO
    for j in range(len(low)):
        side = min(np.float32((high[j] - low[j]) * state.scale[j] * 0.5), state.caps[j])
        total = simd.fold_sum(total, side * side)
    return total


@inline_kernel
def _compute_corner_squares(state: BatchState, low: np.ndarray, high: np.ndarray) -> simd.Lanes:
    """Return the squared distance from each query to the farthest corner of a box."""
    total = simd.splat(ZERO)
    for j in range(len(low)):
        coordinates = simd.load(state.coordinates, j * WIDE_LANES)
        below = simd.subtract(coordinates, (low[j] - state.origin[j]) * state.scale[j])
        above = simd.subtract((high[j] - state.origin[j]) * state.scale[j], coordinates)
        total = simd.add_square(total, simd.minimum(simd.maximum(below, above), state.caps[j]))
    return total


@inline_kernel
def _count_rows(first_row: np.ndarray, hits: int) -> int:
    """Return the number of rows of the leaf points in the mask `hits`."""
    row_count = 0
    while hits:
        hit = simd.find_lowest_bit(hits)
        hits &= hits - 1
        row_count += first_row[hit + 1] - first_row[hit]
    return row_count
