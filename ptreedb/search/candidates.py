"""The bounds and candidates of each query in a batch during a tree search.

Maintaining a sorted list of k neighbors costs a mispredicted branch for each insertion, so the work is split. The k
smallest upper bounds, without their points, are maintained by a sorting network over 16 queries at a time; the k-th is
the query's bound. The points are appended to an unordered candidate list. Only the candidates that are still within
the bound at the end are refined in float64.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel
from ptreedb.runtime.simd import NARROW_LANES, WIDE_LANES
from ptreedb.search.refinement import refine_candidates
from ptreedb.search.traversal import INFINITY

PENDING_SLOTS = 2 * WIDE_LANES


class UpperBounds(NamedTuple):
    """Upper bounds on squared distances. Rank or slot r of a lane is at index r * WIDE_LANES + lane."""

    smallest: np.ndarray  # float32[k * WIDE_LANES], ascending by rank
    pending: np.ndarray  # float32[PENDING_SLOTS * WIDE_LANES]: not yet merged; infinite where unused
    pending_counts: np.ndarray  # int32[WIDE_LANES]
    initial: np.ndarray  # float32: the initial bound of each query id; empty if there are none

    @classmethod
    def allocate(cls, k: int, initial: np.ndarray) -> UpperBounds:
        """Allocate k bounds for each lane."""
        pending = simd.allocate_aligned((PENDING_SLOTS + 4) * WIDE_LANES)
        pending.fill(INFINITY)
        return cls(simd.allocate_aligned(k * WIDE_LANES), pending, np.zeros(WIDE_LANES, np.int32), initial)


class Candidates(NamedTuple):
    """The points that passed the filter in each lane, and scratch memory for refining one lane."""

    points: np.ndarray  # uint32[WIDE_LANES, capacity]
    squares: np.ndarray  # float32[WIDE_LANES, capacity]: the filter's squares minus their absolute error
    counts: np.ndarray  # int64[WIDE_LANES]
    nearest: np.ndarray  # uint32[capacity]
    distances: np.ndarray  # float64[capacity]
    rank_counts: np.ndarray  # uint32[capacity]
    leaf_squares: np.ndarray  # float32[WIDE_LANES]

    @classmethod
    def allocate(cls, k: int) -> Candidates:
        """Allocate a small multiple of k candidates for each lane."""
        capacity = 4 * k + 2 * WIDE_LANES + NARROW_LANES + 1
        return cls(
            points=np.empty((WIDE_LANES, capacity), np.uint32),
            squares=np.empty((WIDE_LANES, capacity), np.float32),
            counts=np.zeros(WIDE_LANES, np.int64),
            nearest=np.zeros(capacity, np.uint32),
            distances=np.empty(capacity),
            rank_counts=np.empty(capacity, np.uint32),
            leaf_squares=simd.allocate_aligned(WIDE_LANES),
        )


@inline_kernel
def add_hits(
    candidates: Candidates,
    bounds: UpperBounds,
    lane: int,
    hits: int,
    first_point: int,
    error_factor: np.float32,
    error: np.float32,
    adds_bounds: bool,
) -> None:
    """Append the leaf points in the mask `hits`, whose squares are in `candidates.leaf_squares`, to `lane`."""
    count, slot = np.uint64(candidates.counts[lane]), np.uint64(bounds.pending_counts[lane])
    while hits:
        hit = np.uint64(simd.find_lowest_bit(hits))
        hits &= hits - 1
        square = candidates.leaf_squares[hit]
        candidates.points[lane, count] = first_point + np.int64(hit)
        candidates.squares[lane, count] = square - error if square > error else np.float32(0)
        count += np.uint64(1)
        if adds_bounds:
            bounds.pending[slot * np.uint64(WIDE_LANES) + lane] = square * error_factor + error
            slot += np.uint64(1)
    candidates.counts[lane], bounds.pending_counts[lane] = count, slot


@inline_kernel
def merge_bounds(bounds: UpperBounds) -> None:
    """Merge `bounds.pending` into `bounds.smallest`, four slots at a time."""
    smallest, pending = bounds.smallest, bounds.pending
    for first_lane in range(0, WIDE_LANES, NARROW_LANES):
        counts = bounds.pending_counts[first_lane:]
        slot_count = np.int32(0)
        for lane in range(NARROW_LANES):
            slot_count = max(slot_count, counts[lane])
            counts[lane] = 0
        for offset in range(first_lane, first_lane + slot_count * WIDE_LANES, 4 * WIDE_LANES):
            a = simd.load_narrow(pending, offset)
            b = simd.load_narrow(pending, offset + WIDE_LANES)
            c = simd.load_narrow(pending, offset + 2 * WIDE_LANES)
            d = simd.load_narrow(pending, offset + 3 * WIDE_LANES)
            for slot in range(4):
                simd.store(pending, offset + slot * WIDE_LANES, simd.maximum(a, INFINITY))
            for index in range(first_lane, len(smallest), WIDE_LANES):
                low = simd.load_narrow(smallest, index)
                low, a = simd.minimum_by_bits(low, a), simd.maximum_by_bits(low, a)
                low, b = simd.minimum_by_bits(low, b), simd.maximum_by_bits(low, b)
                low, c = simd.minimum_by_bits(low, c), simd.maximum_by_bits(low, c)
                low, d = simd.minimum_by_bits(low, d), simd.maximum_by_bits(low, d)
                simd.store(smallest, index, low)


@inline_kernel
def refine_lane(
    candidates: Candidates,
    lane: int,
    bound: np.float32,
    k: int,
    weights: np.ndarray,
    caps: np.ndarray,
    points: np.ndarray,
    queries: np.ndarray,
    query: int,
) -> None:
    """Store the k nearest candidates of `lane` in `nearest` and `distances`, exact and sorted, and update its count."""
    ids, squares = candidates.points[lane], candidates.squares[lane]
    nearest, distances, rank_counts = candidates.nearest, candidates.distances, candidates.rank_counts
    count = np.uint64(0)
    for i in range(candidates.counts[lane]):
        square = squares[i]
        ids[count], squares[count] = ids[i], square
        count += np.uint64(square <= bound)
    n = simd.to_signed(count)
    simd.store(squares, n, simd.maximum(simd.load_narrow(squares, 0), INFINITY))

    # A branch-free rank sort by the filter's squares leaves the points nearly in their final order.
    for i in range(n):
        rank_counts[i] = 0
    for i in range(n):
        rank = np.uint64(0)
        for offset in range(0, n, NARROW_LANES):
            rank += np.uint64(simd.popcount(simd.compare_less(simd.load_narrow(squares, offset), squares[i])))
        nearest[rank + rank_counts[rank]] = ids[i]
        rank_counts[rank] += 1
    refine_candidates(nearest, distances, n, k, weights, caps, points, queries, query)
    candidates.counts[lane] = min(n, k)
