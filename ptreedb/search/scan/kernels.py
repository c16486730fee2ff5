"""The kernels of the quantized scan.

A *panel* holds the codes of INT32_LANES queries, one in each lane. A *tile* is the squared code distances from a panel
to four points. It is computed and compared in registers, so no distance matrix is written.

If D_k is the k-th smallest code distance from x so far, its k-distance is at most D_k + errors[x] + excesses[x]. Every
neighbor, ties included, has a code distance of at most that bound plus errors[x], which is the query's *threshold*.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import FLOAT64_LANES, INT32_LANES, NARROW_LANES, to_signed, to_unsigned
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.refinement import refine_candidates
from ptreedb.search.scan.quantization import EncodedPoints

TILE_POINTS = 4
MAX_SQUARE = 2**31 - 1  # Greater than any squared code distance.
PREFETCH_BYTES = 512  # of each candidate. The hardware prefetches the rest of a longer row.
NO_THRESHOLD = -1  # Less than any squared code distance.


class ScanInput(NamedTuple):
    """The points and the queries of a scan."""

    points: EncodedPoints
    queries: EncodedPoints
    is_self_query: bool
    weights: np.ndarray  # float64[d]
    caps: np.ndarray  # float64[d]
    scale: float  # from distances to grid units
    k: int

    @property
    def capacity(self) -> int:
        """The number of candidates that a query can hold."""
        return 2 * self.k + 2 * NARROW_LANES


class ScanState(NamedTuple):
    """The progress of m queries. A *slot* is an index into these arrays."""

    ids: np.ndarray  # int64[m]: the query in each slot
    thresholds: np.ndarray  # int32[m], squared
    smallest: np.ndarray  # int32[m, > k]: 0, followed by the smallest squared code distances, ascending
    candidates: np.ndarray  # int64[m, capacity]: squared code distance << 32 | point
    counts: np.ndarray  # int64[m]: of `candidates`

    @classmethod
    def allocate(cls, scan: ScanInput, ids: np.ndarray, bounds: np.ndarray) -> ScanState:
        """Start the queries `ids`, whose k-distances are at most `bounds`, in grid units."""
        thresholds = (np.minimum(bounds + scan.queries.errors[ids], MAX_SQUARE) ** 2).clip(max=MAX_SQUARE)
        smallest = np.full(
            (len(ids), 1 + math.ceil(scan.k / NARROW_LANES) * NARROW_LANES), MAX_SQUARE, np.int32
        )
        smallest[:, 0] = 0
        candidates = np.empty((len(ids), scan.capacity), np.int64)
        return cls(ids, thresholds.astype(np.int32), smallest, candidates, np.zeros(len(ids), np.int64))


class Scratch(NamedTuple):
    """The scratch memory of one thread. In `panel`, `tile` and `ranks`, entry i of a lane is at i * INT32_LANES."""

    panel: np.ndarray  # int32: the queries' code pairs
    squared_norms: np.ndarray  # int32[INT32_LANES]
    lane_values: np.ndarray  # int32[INT32_LANES]: a threshold or an id
    tile: np.ndarray  # int32[TILE_POINTS * INT32_LANES]
    ranks: np.ndarray  # int32[k * INT32_LANES]
    nearest: np.ndarray  # uint32
    distances: np.ndarray  # float64

    @classmethod
    def allocate(cls, scan: ScanInput) -> Scratch:
        sizes = scan.points.codes.shape[1], 1, 1, TILE_POINTS, scan.k
        panel, squared_norms, lane_values, tile, ranks = (
            simd.allocate_aligned(size * INT32_LANES).view(np.int32) for size in sizes
        )
        capacity = scan.capacity + FLOAT64_LANES
        return cls(
            panel, squared_norms, lane_values, tile, ranks, np.empty(capacity, np.uint32), np.empty(capacity)
        )


@inline_kernel
def _load_panel(scratch: Scratch, queries: EncodedPoints, ids: np.ndarray) -> None:
    """Transpose the codes of the queries `ids` into the panel. Unused lanes repeat the last query."""
    for lane in range(INT32_LANES):
        query = to_unsigned(ids[min(lane, len(ids) - 1)])
        for pair in range(queries.codes.shape[1]):
            scratch.panel[to_unsigned(pair * INT32_LANES + lane)] = queries.codes[query, pair]
        scratch.squared_norms[lane] = queries.squared_norms[query]


@inline_kernel
def _compute_tile(
    scratch: Scratch, points: EncodedPoints, p: int, q: int, r: int, s: int
) -> tuple[simd.Lanes, ...]:
    """Return the squared code distances from the panel to four points, as |x|² + |y|² - 2 x·y."""
    codes, a = points.codes, simd.splat_int32(0)
    b = c = d = a
    for pair in range(codes.shape[1]):
        panel = simd.load_int32(scratch.panel, pair * INT32_LANES)
        a = simd.add_int32(a, simd.multiply_add_int16(panel, codes[p, pair]))
        b = simd.add_int32(b, simd.multiply_add_int16(panel, codes[q, pair]))
        c = simd.add_int32(c, simd.multiply_add_int16(panel, codes[r, pair]))
        d = simd.add_int32(d, simd.multiply_add_int16(panel, codes[s, pair]))
    norms = points.squared_norms
    return (
        _to_squares(scratch, a, norms[p]),
        _to_squares(scratch, b, norms[q]),
        _to_squares(scratch, c, norms[r]),
        _to_squares(scratch, d, norms[s]),
    )


@inline_kernel
def _to_squares(scratch: Scratch, products: simd.Lanes, squared_norm: int) -> simd.Lanes:
    norms = simd.add_int32(simd.load_int32(scratch.squared_norms, 0), squared_norm)
    return simd.subtract_int32(norms, simd.add_int32(products, products))


@kernel
def tighten_bounds(
    scan: ScanInput,
    scratch: Scratch,
    ids: np.ndarray,
    references: np.ndarray,
    window: int,
    smallest: np.ndarray,
) -> None:
    """Merge the squared code distances from query ids[i] to `references` into the ascending smallest[i] (int32[k]).

    `references` (int64) are points that were not projected. A panel is compared with at most `window` of them: those
    around its first query, which requires ascending `references` if there are more.
    """
    ranks, last_rank = scratch.ranks, (scan.k - 1) * INT32_LANES
    for first in range(0, len(ids), INT32_LANES):
        panel_ids = ids[first : first + INT32_LANES]
        _load_panel(scratch, scan.queries, panel_ids)
        for lane in range(INT32_LANES):
            i = first + min(lane, len(panel_ids) - 1)
            scratch.lane_values[lane] = ids[i]
            for rank in range(scan.k):
                ranks[rank * INT32_LANES + lane] = smallest[i, rank]
        start = min(panel_ids[0] - (window - INT32_LANES) // 2, len(references) - window)
        selected = references[max(start, 0) :][:window]
        for i in range(0, len(selected) - TILE_POINTS + 1, TILE_POINTS):
            p, q = to_unsigned(selected[i]), to_unsigned(selected[i + 1])
            r, s = to_unsigned(selected[i + 2]), to_unsigned(selected[i + 3])
            for offset, squares in enumerate(_compute_tile(scratch, scan.points, p, q, r, s)):
                if not simd.compare_less_int32(squares, simd.load_int32(ranks, last_rank)):
                    continue
                if scan.is_self_query:
                    is_self = simd.compare_equal_int32(
                        simd.load_int32(scratch.lane_values, 0), selected[i + offset]
                    )
                    squares = simd.select_lanes(is_self, MAX_SQUARE, squares)
                for index in range(0, len(ranks), INT32_LANES):  # A branch-free insertion into every lane.
                    previous = simd.load_int32(ranks, index)
                    simd.store(ranks, index, simd.minimum_int32(previous, squares))
                    squares = simd.maximum_int32(previous, squares)
        for lane in range(len(panel_ids)):
            for rank in range(scan.k):
                smallest[first + lane, rank] = ranks[rank * INT32_LANES + lane]


@kernel
def scan_block(
    scan: ScanInput,
    scratch: Scratch,
    state: ScanState,
    first_slot: int,
    stop_slot: int,
    first_point: int,
    stop_point: int,
    is_symmetric: bool,
) -> None:
    """Collect the candidates of a range of slots among a range of points.

    With `is_symmetric`, slot i holds point i. Only the pairs with point < slot are compared, and both get a candidate.
    """
    thresholds = scratch.lane_values
    for first in range(first_slot, stop_slot, INT32_LANES):
        lane_count = min(INT32_LANES, stop_slot - first)
        _load_panel(scratch, scan.queries, state.ids[first : first + lane_count])
        for lane in range(INT32_LANES):
            thresholds[lane] = state.thresholds[first + min(lane, lane_count - 1)]
        last = (min(stop_point, first + lane_count) if is_symmetric else stop_point) - 1
        for start in range(first_point, last + 1, TILE_POINTS):
            p, q = to_unsigned(start), to_unsigned(min(start + 1, last))
            r, s = to_unsigned(min(start + 2, last)), to_unsigned(min(start + 3, last))
            a, b, c, d = _compute_tile(scratch, scan.points, p, q, r, s)
            low_hits = _filter_squares(scratch, state, a, to_signed(0), p, is_symmetric)
            low_hits |= _filter_squares(scratch, state, b, to_signed(1), q, is_symmetric)
            high_hits = _filter_squares(scratch, state, c, to_signed(2), r, is_symmetric)
            high_hits |= _filter_squares(scratch, state, d, to_signed(3), s, is_symmetric)
            while low_hits | high_hits:
                index = simd.find_lowest_bit(low_hits if low_hits else high_hits) + (
                    0 if low_hits else 2 * INT32_LANES
                )
                high_hits &= high_hits - (low_hits == 0)
                low_hits &= low_hits - 1
                lane, point, square = index % INT32_LANES, start + index // INT32_LANES, scratch.tile[index]
                slot = first + lane
                if lane >= lane_count or point > last or (is_symmetric and point > slot):
                    continue
                if scan.is_self_query and point == state.ids[to_unsigned(slot)]:
                    continue
                for _ in range(1 + is_symmetric):
                    if square <= state.thresholds[to_unsigned(slot)]:
                        _add_candidate(scan, scratch, state, to_unsigned(slot), to_unsigned(point), square)
                    slot, point = point, slot
                thresholds[lane] = state.thresholds[to_unsigned(first + lane)]


@inline_kernel
def _filter_squares(
    scratch: Scratch, state: ScanState, squares: simd.Lanes, row: int, point: int, is_symmetric: bool
) -> int:
    """Store `squares` in `row` of the tile. Return the mask of those within a threshold, shifted for an odd `row`."""
    simd.store(scratch.tile, row * INT32_LANES, squares)
    point_threshold = state.thresholds[point] if is_symmetric else NO_THRESHOLD
    limits = simd.maximum_int32(simd.load_int32(scratch.lane_values, 0), point_threshold)
    return simd.compare_not_greater_int32(squares, limits) << row % 2 * INT32_LANES


@inline_kernel
def _add_candidate(
    scan: ScanInput, scratch: Scratch, state: ScanState, slot: int, point: int, square: int
) -> None:
    count = state.counts[slot]
    state.candidates[slot, to_unsigned(count)], state.counts[slot] = (
        np.int64(square) << 32 | np.int64(point),
        count + 1,
    )
    if scan.points.excesses[point] == 0:
        smallest, query = state.smallest[slot], to_unsigned(state.ids[slot])
        for start in range(
            len(smallest) - 1 - NARROW_LANES, -1, -NARROW_LANES
        ):  # A branch-free sorted insertion.
            shifted = simd.maximum_int32(simd.load_narrow_int32(smallest, start), square)
            simd.store(
                smallest, start + 1, simd.minimum_int32(simd.load_narrow_int32(smallest, start + 1), shifted)
            )
        bound = (
            math.sqrt(smallest[to_unsigned(scan.k)])
            + scan.queries.errors[query]
            + scan.queries.excesses[query]
        )
        _lower_threshold(scan, state, slot, bound)
    if count + 1 == state.candidates.shape[1] and _drop_candidates(state, slot) > count - NARROW_LANES:
        _refine_slot(scan, scratch, state, slot)


@inline_kernel
def _lower_threshold(scan: ScanInput, state: ScanState, slot: int, bound: float) -> None:
    """Apply an upper `bound` on the k-distance of `slot`, in grid units."""
    threshold = bound + scan.queries.errors[to_unsigned(state.ids[slot])]
    state.thresholds[slot] = min(state.thresholds[slot], threshold * threshold)


@inline_kernel
def _drop_candidates(state: ScanState, slot: int) -> int:
    """Remove the candidates of `slot` that are above its threshold, and return how many remain."""
    candidates, count = state.candidates[slot], 0
    for i in range(state.counts[slot]):
        candidate = candidates[to_unsigned(count)] = candidates[i]
        count += candidate >> 32 <= state.thresholds[slot]
    state.counts[slot] = count
    return count


@inline_kernel
def _refine_slot(scan: ScanInput, scratch: Scratch, state: ScanState, slot: int) -> None:
    """Keep only the k nearest candidates of `slot`, and leave them in `scratch` with their exact distances."""
    nearest, distances, count = scratch.nearest, scratch.distances, state.counts[slot]
    for i in range(count):
        nearest[i] = state.candidates[slot, i] & 0xFFFFFFFF
    points, queries = scan.points.rows.T, scan.queries.rows.T
    refine_candidates(
        nearest, distances, count, scan.k, scan.weights, scan.caps, points, queries, state.ids[slot]
    )
    for i in range(scan.k):
        state.candidates[slot, i] = nearest[i]
    state.counts[slot] = scan.k
    _lower_threshold(scan, state, slot, distances[scan.k - 1] * scan.scale)


@kernel
def write_lists(
    scan: ScanInput, scratch: Scratch, state: ScanState, slots: np.ndarray, output: Neighbors
) -> None:
    """Refine `slots` (int64), which have been compared with all points, into the lists of `output`."""
    rows = scan.points.rows
    for slot in slots:
        _drop_candidates(state, to_unsigned(slot))
    for index in range(len(slots)):
        slot, next_slot = to_unsigned(slots[index]), to_unsigned(slots[min(index + 1, len(slots) - 1)])
        for i in range(state.counts[next_slot]):
            address = simd.get_address(rows) + (state.candidates[next_slot, i] & 0xFFFFFFFF) * rows.strides[0]
            for offset in range(0, min(rows.strides[0], PREFETCH_BYTES), simd.CACHE_LINE_BYTES):
                simd.prefetch(address + offset)
        _refine_slot(scan, scratch, state, slot)
        for i in range(scan.k):
            output.points[index, i], output.distances[index, i] = scratch.nearest[i], scratch.distances[i]
