"""The kNN search on the spatial tree, and the neighbor lists that every access path returns."""

import threading
from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import NARROW_LANES, WIDE_LANES, to_unsigned
from ptreedb.search import traversal
from ptreedb.search.candidates import Candidates, UpperBounds, add_hits, merge_bounds, refine_lane
from ptreedb.search.metric import Metric
from ptreedb.search.queries import Queries
from ptreedb.search.traversal import INFINITY, MAX_COST, BatchState
from ptreedb.search.tree import SpatialTree, TreeNodes

SEARCH_PROGRESS_LABEL = "Finding neighbors"
MIN_HITS_PER_MERGE = 16
NODE_COST_PER_COLUMN, LEAF_COST_PER_QUERY = 3, 3  # Relative to reading one tile for one query.
COLUMNS_PER_BLOCK = 32  # The tiles of one block stay in the L1 cache while all queries read them.


class Neighbors(NamedTuple):
    """The k nearest points of m queries, by ascending distance, with ties in value order.

    If a group has fewer than k other points, the list ends in infinite distances.
    """

    ids: np.ndarray  # int64[m]: each query's index in `Queries.values`
    groups: np.ndarray  # int64[m]
    points: np.ndarray  # uint32[m, k]
    distances: np.ndarray  # float64[m, k]

    @classmethod
    def allocate(cls, m: int, k: int) -> Neighbors:
        """Return uninitialized lists."""
        return cls(
            np.empty(m, np.int64), np.empty(m, np.int64), np.empty((m, k), np.uint32), np.empty((m, k))
        )

    def select(self, indices: slice | np.ndarray) -> Neighbors:
        """Return the lists at `indices`."""
        return Neighbors(*(array[indices] for array in self))

    @np.errstate(over="ignore")
    def compute_mean_distances(self) -> np.ndarray:
        """Return each query's mean distance to its neighbors."""
        means = self.distances.mean(axis=1)
        overflowed = np.isinf(means)
        means[overflowed] = (self.distances[overflowed] / self.distances.shape[1]).sum(axis=1)
        return means

    def convert_distances(self, metric: Metric) -> Neighbors:
        """Return these lists with their Euclidean distances converted to those of `metric`."""
        return self._replace(distances=metric.from_euclidean(self.distances))

    def truncate(self, k: int) -> Neighbors:
        """Return the first k entries of each list."""
        points, distances = (np.ascontiguousarray(array[:, :k]) for array in (self.points, self.distances))
        return Neighbors(self.ids, self.groups, points, distances)


class Searcher(threading.local):
    """The tree's kNN kernel, with separate scratch memory for each thread."""

    def __init__(
        self,
        tree: SpatialTree,
        queries: Queries,
        k: int,
        radii: np.ndarray | None = None,
        max_cost: int = MAX_COST,
    ) -> None:
        """Beyond radii[id], a query's list may be inexact or end in infinite distances.

        A search that exceeds `max_cost` is abandoned.
        """
        self.tree, self._max_cost = tree, max_cost
        with np.errstate(over="ignore"):
            initial = np.empty(0) if radii is None else (radii * tree.unit) ** 2 * (1 + 1e-6)
            bounds = UpperBounds.allocate(k + queries.is_self_query, initial.astype(np.float32))
        state = BatchState.allocate(tree.metric.caps * tree.unit, tree.depth, max_cost)
        self.scratch = state, bounds, Candidates.allocate(k + queries.is_self_query)

    @property
    def cost(self) -> int:
        """The cost of this thread's searches so far."""
        return self._max_cost - int(self.scratch[0].budget[0])

    def fill(self, output: Neighbors, queries: Queries, min_distance: float = 0.0) -> int:
        """Write lists to the front of `output` and return their number. Omit k-distances below `min_distance`."""
        tree = self.tree
        min_square = min(min_distance * tree.unit, 1e18) ** 2 * (1 - 1e-6)
        return find_nearest(
            tree.nodes, tree.points, tree.metric, tree.unit, queries, min_square, *self.scratch, output
        )


@kernel
def find_nearest(
    nodes: TreeNodes,
    points: np.ndarray,
    metric: Metric,
    unit: float,
    queries: Queries,
    min_square: float,
    state: BatchState,
    bounds: UpperBounds,
    candidates: Candidates,
    output: Neighbors,
) -> int:
    """Write the queries' neighbors to the front of `output`, and return the number of lists.

    A query is omitted once its squared k-distance, in filter units, is known to be below `min_square`.
    All remaining queries are omitted once `state.budget` is negative.
    """
    k = output.points.shape[1] + queries.is_self_query
    error_factor, k_bounds = (
        traversal.compute_error_factor(len(points)),
        bounds.smallest[(k - 1) * WIDE_LANES :],
    )
    list_count, budget = 0, state.budget[0]
    for b in range(len(queries.batches)):
        batch = queries.batches[b]
        start, stop, active, first_leaf, root, group = (
            batch[0],
            batch[1],
            batch[2],
            batch[3],
            batch[4],
            batch[5],
        )
        weights = metric.weights[group]
        varying_count, batch_error = traversal.load_batch(state, nodes, queries, b, weights, unit)
        simd.store(bounds.smallest, 0, simd.splat(INFINITY))
        if len(bounds.initial):
            for i in range(stop - start):
                bounds.smallest[i] = bounds.initial[start + i]
        for rank in range(1, k):
            simd.store(bounds.smallest, rank * WIDE_LANES, simd.load(bounds.smallest, 0))

        # The batch's leaf is searched first, and skipped when the traversal from the root reaches it.
        state.stack[0], state.stack[1], depth = root, first_leaf, 2
        max_radius, is_first, pending_count = INFINITY, True, 0
        while depth and active:
            depth -= 1
            node, mask = state.stack[depth], active
            budget -= NODE_COST_PER_COLUMN * len(points)
            if budget < 0:
                active = 0
                break
            if not nodes.start[node] <= nodes.start[first_leaf] < nodes.stop[node]:
                mask &= traversal.intersect_box(
                    state, varying_count, nodes.low[node], nodes.high[node], max_radius
                )
            if not mask or (node == first_leaf and not is_first):
                continue
            if nodes.lower[node]:
                depth = traversal.push_children(state, depth, nodes, node, first_leaf)
                continue

            first_point, size = nodes.start[node], nodes.stop[node] - nodes.start[node]
            tile_count, error = traversal.load_leaf(state, varying_count, nodes, node)
            error += batch_error
            budget -= simd.popcount(mask) * LEAF_COST_PER_QUERY
            if is_first:
                _seed_bounds(bounds, state, tile_count, nodes.tiles, size, error_factor, error)
                mask &= ~simd.compare_less(simd.load(k_bounds, 0), min_square)
                pending_count = MIN_HITS_PER_MERGE
            first_tile = simd.to_signed(0)
            while mask and first_tile + COLUMNS_PER_BLOCK < tile_count:
                budget -= simd.popcount(mask) * COLUMNS_PER_BLOCK
                mask = _filter_block(
                    state, first_tile, nodes.tiles, mask, size, k_bounds, error_factor, error
                )
                first_tile += COLUMNS_PER_BLOCK
            budget -= simd.popcount(mask) * (tile_count - first_tile)
            while mask:
                lane = to_unsigned(simd.find_lowest_bit(mask))
                mask &= mask - 1
                squares = traversal.compute_query_squares(state, first_tile, tile_count, nodes.tiles, lane)
                hits = simd.compare_not_greater(squares, k_bounds[lane] * error_factor + error)
                hits &= traversal.make_lane_mask(size)
                if hits:
                    simd.store(candidates.leaf_squares, 0, squares)
                    add_hits(candidates, bounds, lane, hits, first_point, error_factor, error, not is_first)
                    pending_count += simd.popcount(hits)
                    if candidates.counts[lane] > candidates.points.shape[1] - WIDE_LANES - NARROW_LANES:
                        bound, query = k_bounds[lane] * error_factor, start + np.int64(lane)
                        refine_lane(
                            candidates, lane, bound, k, weights, metric.caps, points, queries.values, query
                        )
                        _retain_refined(candidates, lane)
            is_first = False
            if pending_count >= MIN_HITS_PER_MERGE:
                merge_bounds(bounds)
                pending_count = 0
                active &= ~simd.compare_less(simd.load(k_bounds, 0), min_square)
                max_radius = _update_radii(state, k_bounds, error_factor, batch_error)

        merge_bounds(bounds)
        active &= ~simd.compare_less(simd.load(k_bounds, 0), min_square)
        while active:
            lane = to_unsigned(simd.find_lowest_bit(active))
            active &= active - 1
            bound, query = k_bounds[lane] * error_factor, start + np.int64(lane)
            refine_lane(candidates, lane, bound, k, weights, metric.caps, points, queries.values, query)
            output.ids[list_count], output.groups[list_count] = query, group
            excluded = query if queries.is_self_query else -1
            _write_list(candidates, lane, excluded, output.points[list_count], output.distances[list_count])
            list_count += 1
        for i in range(WIDE_LANES):
            candidates.counts[i] = 0
    state.budget[0] = budget
    return list_count


@inline_kernel
def _seed_bounds(
    bounds: UpperBounds,
    state: BatchState,
    tile_count: int,
    tiles: np.ndarray,
    size: int,
    error_factor: np.float32,
    error: np.float32,
) -> None:
    """Initialize all queries' bounds from the loaded leaf's points, without branching on a distance."""
    for point in range(size):
        squares = traversal.compute_point_squares(state, tile_count, tiles, point)
        simd.store(bounds.pending, point * WIDE_LANES, simd.add(simd.multiply(squares, error_factor), error))
    for lane in range(WIDE_LANES):
        bounds.pending_counts[lane] = size
    merge_bounds(bounds)


@inline_kernel
def _filter_block(
    state: BatchState,
    first_tile: int,
    tiles: np.ndarray,
    mask: int,
    size: int,
    k_bounds: np.ndarray,
    error_factor: np.float32,
    error: np.float32,
) -> int:
    """Add one block of columns to the partial squares of the queries in `mask`. Return those that still have a hit."""
    retained = 0
    while mask:
        lane = simd.find_lowest_bit(mask)
        mask &= mask - 1
        stop_tile = first_tile + COLUMNS_PER_BLOCK
        squares = traversal.compute_query_squares(state, first_tile, stop_tile, tiles, to_unsigned(lane))
        simd.store(state.partial_squares, lane * WIDE_LANES, squares)
        hits = simd.compare_not_greater(squares, k_bounds[to_unsigned(lane)] * error_factor + error)
        retained |= np.int64(hits & traversal.make_lane_mask(size) != 0) << lane
    return retained


@inline_kernel
def _update_radii(
    state: BatchState, k_bounds: np.ndarray, error_factor: np.float32, error: np.float32
) -> np.float32:
    """Set each query's squared search radius from its bound, and return the maximum."""
    radii = simd.add(simd.multiply(simd.load(k_bounds, 0), error_factor), error)
    simd.store(state.squared_radii, 0, radii)
    return simd.reduce_maximum(radii)


@inline_kernel
def _retain_refined(candidates: Candidates, lane: int) -> None:
    for i in range(candidates.counts[lane]):
        candidates.points[lane, i], candidates.squares[lane, i] = candidates.nearest[i], 0


@inline_kernel
def _write_list(
    candidates: Candidates, lane: int, excluded: int, points: np.ndarray, distances: np.ndarray
) -> None:
    """Copy the refined list of `lane`, without the point `excluded`, and pad it with infinite distances."""
    shift = 0
    for i in range(len(points)):
        shift |= candidates.nearest[i] == excluded
        exists = i + shift < candidates.counts[lane]
        points[i] = candidates.nearest[to_unsigned(i + shift) if exists else to_unsigned(0)]
        distances[i] = candidates.distances[to_unsigned(i + shift)] if exists else np.inf
