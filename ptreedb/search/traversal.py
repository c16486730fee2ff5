"""Tree traversal for a batch of up to 64 queries, one in each SIMD lane, in float32.

One test of a node's bounding box gives the mask of the queries whose search radius it intersects. At a leaf, each of
those queries computes 64 distances with one vector operation for each column that varies in the leaf.

These distances are only a filter. Coordinates are relative to the batch's first query and the leaf's low corner, so
their rounding error is at most 2^-24 (3B + 4L) plus a relative term, where B and L are the diagonals of the two
boxes. By (a + e)² <= a²(1 + r) + e²(1 + 1/r) with r = 2^-16, a filter square s and the true square t satisfy

    s <= t * error_factor + error    and    t <= s * error_factor + error,    error = 2^-26 (B² + L²).

An overflow gives infinity or NaN, and both pass every filter that they could affect.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel
from ptreedb.runtime.simd import WIDE_LANES, to_unsigned
from ptreedb.search.queries import BATCH_LEAF, BATCH_START, BATCH_STOP, Queries
from ptreedb.search.tree import TreeNodes

DIAGONAL_ERROR = np.float32(2.0**-26)
UNDERFLOW_ERROR = np.float32(1e-35)
MAX_COST = 2**63 - 1
ZERO = np.float32(0)
INFINITY = np.float32(np.inf)


class BatchState(NamedTuple):
    """The loaded batch and leaf, in filter units. Each thread reuses one instance."""

    scale: np.ndarray  # float64[d]: from column units to filter units; 0 for a missing column
    caps: np.ndarray  # float32[d]
    has_caps: bool
    origin: np.ndarray  # float64[d]: the first query
    coordinates: np.ndarray  # float32[d * WIDE_LANES], column-major
    box: np.ndarray  # float32[3, d]: min, max, and 1 if they are equal
    varying: np.ndarray  # int64[d]: the columns that vary in the batch
    tile_offsets: np.ndarray  # int64[2, d]: for each leaf tile, offsets into `coordinates` and the tiles
    tile_parameters: np.ndarray  # float32[2, d]: for each leaf tile, the low corner and the cap
    stack: np.ndarray  # int64[depth + 2]: the nodes to visit
    base_squares: np.ndarray  # float32[WIDE_LANES]: each query's sum over the leaf's constant columns
    partial_squares: np.ndarray  # float32[WIDE_LANES * WIDE_LANES]: sums over the blocks so far
    squared_radii: np.ndarray  # float32[WIDE_LANES]
    budget: np.ndarray  # int64[1]: the cost that a kNN search may still incur, in vector operations

    @classmethod
    def allocate(cls, caps: np.ndarray, depth: int, max_cost: int = MAX_COST) -> BatchState:
        """Allocate the state for a tree of the given `depth`."""
        d = len(caps)
        return cls(
            scale=np.empty(d),
            caps=caps.astype(np.float32),
            has_caps=bool(np.isfinite(caps).any()),
            origin=np.empty(d),
            coordinates=simd.allocate_aligned(d * WIDE_LANES),
            box=np.empty((3, d), np.float32),
            varying=np.empty(d, np.int64),
            tile_offsets=np.empty((2, d), np.int64),
            tile_parameters=np.empty((2, d), np.float32),
            stack=np.empty(depth + 2, np.int64),
            base_squares=simd.allocate_aligned(WIDE_LANES),
            partial_squares=simd.allocate_aligned(WIDE_LANES * WIDE_LANES),
            squared_radii=simd.allocate_aligned(WIDE_LANES),
            budget=np.array([max_cost]),
        )


@inline_kernel
def compute_error_factor(d: int) -> np.float32:
    """Return 1 plus the filter's relative error over d columns."""
    return np.float32(1 + 2.0**-15 + d * 2.0**-22)


@inline_kernel
def make_lane_mask(count: int) -> int:
    """Return a mask of the first `count` lanes."""
    return -1 if count == WIDE_LANES else (1 << count) - 1


@inline_kernel
def load_batch(
    state: BatchState, nodes: TreeNodes, queries: Queries, b: int, weights: np.ndarray, unit: float
) -> tuple[int, np.float32]:
    """Load batch `b` into `state`. Return the number of varying columns, and the batch's absolute error."""
    batch = queries.batches[b]
    start, stop, leaf = batch[BATCH_START], batch[BATCH_STOP], batch[BATCH_LEAF]
    varying_count, diagonal = 0, ZERO
    for j in range(len(weights)):
        # For self-queries, the leaf's box identifies constant columns without reading them.
        is_constant = queries.is_self_query and nodes.low[leaf, j] == nodes.high[leaf, j]
        origin = nodes.low[leaf, j] if is_constant else queries.values[j, start]
        is_missing = np.isnan(origin)
        state.origin[j], state.scale[j] = (0.0, 0.0) if is_missing else (origin, weights[j] * unit)
        tile, low, high = state.coordinates[j * WIDE_LANES :], ZERO, ZERO
        if is_constant or is_missing:
            simd.store(tile, 0, simd.splat(ZERO))
        else:
            simd.fill_tile(tile, queries.values[j, start:stop], origin, state.scale[j])
            low = -simd.reduce_maximum(simd.subtract(ZERO, simd.load(tile, 0)))
            high = simd.reduce_maximum(simd.load(tile, 0))
        state.box[0, j], state.box[1, j], state.box[2, j] = low, high, low == high
        state.varying[varying_count] = j
        varying_count += low != high
        diagonal += (high - low) * (high - low)
    return varying_count, diagonal * DIAGONAL_ERROR + UNDERFLOW_ERROR


@inline_kernel
def _add_capped_squares(total: simd.Lanes, differences: simd.Lanes, cap: np.float32) -> simd.Lanes:
    if cap < INFINITY:
        differences = simd.maximum(simd.minimum(differences, cap), -cap)
    return simd.add_square(total, differences)


@inline_kernel
def intersect_box(
    state: BatchState, varying_count: int, low: np.ndarray, high: np.ndarray, max_radius: np.float32
) -> int:
    """Return the mask of queries within their `squared_radii` of a box. `max_radius` is the maximum of those."""
    box_square, constant_square = ZERO, ZERO
    for j in range(len(low)):
        below = np.float32((low[j] - state.origin[j]) * state.scale[j]) - state.box[1, j]
        above = state.box[0, j] - np.float32((high[j] - state.origin[j]) * state.scale[j])
        distance = min(max(max(below, above), ZERO), state.caps[j])
        box_square = simd.fold_sum(box_square, distance * distance)
        constant_square = simd.fold_sum(constant_square, distance * distance * state.box[2, j])
    if box_square > max_radius:
        return 0
    total = simd.splat(constant_square)
    for i in range(varying_count):
        j = to_unsigned(state.varying[i])
        coordinates = simd.load(state.coordinates, j * WIDE_LANES)
        nearest = simd.maximum(coordinates, (low[j] - state.origin[j]) * state.scale[j])
        nearest = simd.minimum(nearest, (high[j] - state.origin[j]) * state.scale[j])
        total = _add_capped_squares(total, simd.subtract(coordinates, nearest), state.caps[j])
    return simd.compare_not_greater(total, simd.load(state.squared_radii, 0))


@inline_kernel
def push_children(state: BatchState, depth: int, nodes: TreeNodes, node: int, leaf: int) -> int:
    """Push the children of `node`, the one nearer to `leaf` on top, and return the new stack depth."""
    lower, j = nodes.lower[node], nodes.split_column[node]
    is_upper_nearer = (
        nodes.high[leaf, j] - nodes.high[lower, j] > nodes.low[lower + 1, j] - nodes.low[leaf, j]
    )
    state.stack[depth], state.stack[depth + 1] = lower + 1 - is_upper_nearer, lower + is_upper_nearer
    return depth + 2


@inline_kernel
def load_leaf(state: BatchState, varying_count: int, nodes: TreeNodes, leaf: int) -> tuple[int, np.float32]:
    """Load `leaf` into `state`. Return the number of tiles to read, and the leaf's absolute error."""
    low, high = nodes.low[leaf], nodes.high[leaf]
    constant_square = ZERO
    for j in range(len(low)):
        distance = min(abs(np.float32((low[j] - state.origin[j]) * state.scale[j])), state.caps[j])
        term = distance * distance * state.box[2, j] if low[j] == high[j] else ZERO
        constant_square = simd.fold_sum(constant_square, term)
    total = simd.splat(constant_square)
    for i in range(varying_count):
        j = to_unsigned(state.varying[i])
        if low[j] == high[j]:
            value = (low[j] - state.origin[j]) * state.scale[j]
            differences = simd.subtract(simd.load(state.coordinates, j * WIDE_LANES), value)
            total = _add_capped_squares(total, differences, state.caps[j])
    simd.store(state.base_squares, 0, total)

    count, diagonal = 0, ZERO
    for tile in range(nodes.first_tile[leaf], nodes.stop_tile[leaf]):
        j = to_unsigned(nodes.tile_column[tile])
        state.tile_offsets[0, count], state.tile_offsets[1, count] = j * WIDE_LANES, tile * WIDE_LANES
        state.tile_parameters[0, count] = (low[j] - state.origin[j]) * state.scale[j]
        state.tile_parameters[1, count] = state.caps[j]
        count += state.scale[j] > 0
        side = np.float32((high[j] - low[j]) * state.scale[j])
        diagonal += side * side
    return count, diagonal * DIAGONAL_ERROR


@inline_kernel
def compute_query_squares(
    state: BatchState, start: int, stop: int, tiles: np.ndarray, lane: int
) -> simd.Lanes:
    """Return the squared distances from query `lane` to the loaded leaf's points, over the tiles before `stop`.

    The sum over the tiles before `start` is read from `partial_squares`.
    """
    total = (
        simd.load(state.partial_squares, lane * WIDE_LANES) if start else simd.splat(state.base_squares[lane])
    )
    return _add_tiles(total, state, start, stop, tiles, lane, np.bool_(False))


@inline_kernel
def compute_point_squares(state: BatchState, tile_count: int, tiles: np.ndarray, lane: int) -> simd.Lanes:
    """Return the squared distances from point `lane` of the loaded leaf to each query."""
    total = simd.load(state.base_squares, 0)
    return _add_tiles(total, state, simd.to_signed(0), tile_count, tiles, to_unsigned(lane), np.bool_(True))


@inline_kernel
def _add_tiles(
    total: simd.Lanes,
    state: BatchState,
    start: int,
    stop: int,
    tiles: np.ndarray,
    lane: int,
    is_point: np.bool_,
) -> simd.Lanes:
    # Separate loops, because with AVX2 the cap would spill the totals from registers even if no column has one.
    if state.has_caps:
        for i in range(start, stop):
            differences = _subtract_tile(state, to_unsigned(i), tiles, lane, is_point)
            total = _add_capped_squares(total, differences, state.tile_parameters[1, i])
    else:
        for i in range(start, stop):
            total = simd.add_square(total, _subtract_tile(state, to_unsigned(i), tiles, lane, is_point))
    return total


@inline_kernel
def _subtract_tile(state: BatchState, i: int, tiles: np.ndarray, lane: int, is_point: np.bool_) -> simd.Lanes:
    column, tile, corner = state.tile_offsets[0, i], state.tile_offsets[1, i], state.tile_parameters[0, i]
    if is_point:
        return simd.subtract(tiles[to_unsigned(tile + lane)] + corner, simd.load(state.coordinates, column))
    return simd.subtract(state.coordinates[to_unsigned(column + lane)] - corner, simd.load(tiles, tile))
