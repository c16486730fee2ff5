"""Runs the quantized scan on threads, for all queries or for those with the largest k-distances."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import count

import numpy as np

from ptreedb.runtime.progress import Progress
from ptreedb.runtime.simd import INT32_LANES
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.knn_kernel import SEARCH_PROGRESS_LABEL, Neighbors
from ptreedb.search.scan.kernels import (
    MAX_SQUARE,
    ScanInput,
    ScanState,
    Scratch,
    scan_block,
    tighten_bounds,
    write_lists,
)

SEED_WINDOW = 128  # Points that are adjacent in the tree's order give each self-query its first bound.
BLOCK_BYTES = 1 << 19  # The codes of one block of points stay in the L2 cache.
MIN_BLOCK_POINTS, MAX_BLOCK_POINTS = 128, 2048
FIRST_ROUND_POINTS = 32
MIN_ROUNDS_FRACTION = 1 / 16  # of the points, which the rounds reach even if they prune nothing
# If this fraction of the first bounds exceeds the first k-distances by this ratio, clusters lie far from the center.
FAR_CLUSTER_FRACTION, FAR_CLUSTER_RATIO = 1 / 8, 1.12
PROBE_ROUND = 1  # After it, a sample of the queries shows how many cannot be pruned.
REFINEMENT_POINTS = 256  # Refining a list takes about as long as scanning this many points.
MIN_TASK_TERMS = 1 << 25


class QuantizedScan:
    """One scan for the k nearest points of queries. It requires more than k points."""

    def __init__(self, scan: ScanInput, workers: ThreadPool) -> None:
        self.scan, self.workers = scan, workers
        self.point_count, self.column_count = scan.points.rows.shape
        self._unprojected = np.flatnonzero(scan.points.excesses == 0)
        self._local = threading.local()

    def find_nearest(self, ids: np.ndarray) -> Neighbors:
        """Return the lists of the ascending queries `ids`."""
        if self._is_join_cheaper(len(ids)):
            return self._refine_slots(
                self._join_points(self._compute_seed_bounds(np.arange(self.point_count))), ids
            )
        return self._search_queries(ids, self._compute_seed_bounds(ids))

    def iterate_most_distant(
        self, ids: np.ndarray, get_cutoff: Callable[[], float], first_count: int
    ) -> Iterator[Neighbors]:
        """Yield batches of lists that include every query in `ids` whose k-distance can reach `get_cutoff()`.

        Each round compares the queries with twice as many points as before, the most central first. It searches those
        with the highest upper bounds, which lets the caller raise the cutoff, and drops those below it. Once a round
        prunes too few, the others are searched in descending order of their bounds.
        """
        bounds, smallest = np.full(len(ids), np.inf), self._allocate_smallest(len(ids))
        central = self._unprojected[np.argsort(self.scan.points.squared_norms[self._unprojected])]
        start, stop = 0, max(FIRST_ROUND_POINTS, 2 * self.scan.k)
        batch_size = min((first_count // INT32_LANES + 1) * INT32_LANES, MAX_BLOCK_POINTS)
        is_seeded = needs_join = False
        if not len(ids):
            return
        for round_index in count():
            query_count = len(ids)
            self._tighten_bounds(ids, central[start:stop], len(central), smallest)
            bounds = np.minimum(bounds, self._to_bounds(ids, smallest))
            is_pending = np.ones(len(ids), bool)
            # After the first rounds, search a batch only if that costs less than the next round.
            if round_index <= PROBE_ROUND or 2 * len(ids) * stop > batch_size * self.point_count:
                is_pending = _mark_all_but_highest(bounds, batch_size)
                yield (batch := self._search_queries(ids[~is_pending], bounds[~is_pending]))
            if round_index == 0:
                min_distance = batch.distances[:, -1].min() * self.scan.scale
                if is_seeded := np.mean(bounds > FAR_CLUSTER_RATIO * min_distance) > FAR_CLUSTER_FRACTION:
                    bounds = np.minimum(bounds, self._compute_seed_bounds(ids))
            retained = np.flatnonzero(is_pending & (bounds >= get_cutoff() * self.scan.scale))
            if round_index == PROBE_ROUND and self._is_join_cheaper(len(retained)):
                probes = np.s_[:: math.ceil(len(retained) / INT32_LANES)]
                yield (batch := self._search_queries(ids[retained[probes]], bounds[retained[probes]]))
                retained = np.delete(retained, probes)
                # A query that cannot be pruned pays for the rounds as well as for its search.
                unprunable_count = np.mean(batch.distances[:, -1] >= get_cutoff()) * len(retained)
                needs_join = self._is_join_cheaper(2 * unprunable_count)
            ids, bounds, smallest = ids[retained], bounds[retained], smallest.take(retained, axis=0)
            start, stop, batch_size = stop, 2 * stop, INT32_LANES
            # The next round costs start / len(central) of a search, and may prune as many as this one.
            is_worthwhile = 1 - len(ids) / query_count > start / len(central) - MIN_ROUNDS_FRACTION
            if needs_join or not (is_worthwhile and start < len(central) and len(ids) > INT32_LANES):
                break

        state = None
        if needs_join or self._is_join_cheaper(len(ids)):
            all_bounds = np.zeros(self.point_count)  # The other points need few candidates.
            all_bounds[ids] = bounds if is_seeded else np.minimum(bounds, self._compute_seed_bounds(ids))
            state = self._join_points(all_bounds)
            thresholds = state.thresholds[ids]
            bounds = np.where(thresholds < MAX_SQUARE, np.sqrt(thresholds + 1.0), np.inf)
        while (is_retained := bounds >= get_cutoff() * self.scan.scale).any():
            ids, bounds = ids[is_retained], bounds[is_retained]
            is_pending = _mark_all_but_highest(bounds, batch_size)
            highest = ids[~is_pending]
            yield (
                self._refine_slots(state, highest)
                if state
                else self._search_queries(highest, bounds[~is_pending])
            )
            ids, bounds = ids[is_pending], bounds[is_pending]
            batch_size = min(2 * batch_size, MAX_BLOCK_POINTS)

    def _is_join_cheaper(self, query_count: float) -> bool:
        return self.scan.is_self_query and 2 * query_count > self.point_count

    def _get_scratch(self) -> Scratch:
        if not hasattr(self._local, "scratch"):
            self._local.scratch = Scratch.allocate(self.scan)
        return self._local.scratch

    def _allocate_smallest(self, query_count: int) -> np.ndarray:
        return np.full((query_count, self.scan.k), MAX_SQUARE, np.int32)

    def _to_bounds(self, ids: np.ndarray, smallest: np.ndarray) -> np.ndarray:
        """Return upper bounds on the k-distances of `ids`, in grid units."""
        queries, squares = self.scan.queries, smallest[:, -1]
        return np.where(
            squares < MAX_SQUARE, np.sqrt(squares) + queries.errors[ids] + queries.excesses[ids], np.inf
        )

    def _compute_seed_bounds(self, ids: np.ndarray) -> np.ndarray:
        smallest = self._allocate_smallest(len(ids))
        if self.scan.is_self_query:
            self._tighten_bounds(ids, self._unprojected, SEED_WINDOW, smallest)
        return self._to_bounds(ids, smallest)

    def _map_panels(self, function: Callable[[int, int], None], query_count: int, point_count: int) -> None:
        """Call function(start, stop) on ranges of whole panels, each query of which reads `point_count` points."""
        size = (
            math.ceil(MIN_TASK_TERMS / (INT32_LANES * self.column_count * max(point_count, 1))) * INT32_LANES
        )
        if query_count <= size:
            function(0, query_count)
        else:
            self.workers.map_adaptive(
                lambda a, b: function(a * size, min(b * size, query_count)),
                math.ceil(query_count / size),
                SEARCH_PROGRESS_LABEL,
            )

    def _tighten_bounds(
        self, ids: np.ndarray, references: np.ndarray, window: int, smallest: np.ndarray
    ) -> None:
        self._map_panels(
            lambda a, b: tighten_bounds(
                self.scan, self._get_scratch(), ids[a:b], references, window, smallest[a:b]
            ),
            len(ids),
            min(window, len(references)),
        )

    def _search_queries(self, ids: np.ndarray, bounds: np.ndarray) -> Neighbors:
        """Compare each of the queries `ids` with all points."""
        output = self._allocate_output(ids)

        def search_range(start: int, stop: int) -> None:
            state, scratch = (
                ScanState.allocate(self.scan, ids[start:stop], bounds[start:stop]),
                self._get_scratch(),
            )
            scan_block(self.scan, scratch, state, 0, stop - start, 0, self.point_count, False)
            write_lists(self.scan, scratch, state, np.arange(stop - start), output.select(slice(start, stop)))

        self._map_panels(search_range, len(ids), self.point_count)
        return output

    def _join_points(self, bounds: np.ndarray) -> ScanState:
        """Compare each pair of points once. The tasks of a round have disjoint blocks, so they need no locks."""
        n = self.point_count
        state = ScanState.allocate(self.scan, np.arange(n), bounds)
        size = min(BLOCK_BYTES // (2 * self.column_count), n // (4 * self.workers.threads))
        size = min(max(size, MIN_BLOCK_POINTS), MAX_BLOCK_POINTS) // INT32_LANES * INT32_LANES

        def compare_blocks(pair: tuple[int, int]) -> None:
            point, slot = pair[0] * size, pair[1] * size
            scan_block(
                self.scan,
                self._get_scratch(),
                state,
                slot,
                min(slot + size, n),
                point,
                min(point + size, n),
                True,
            )

        block_count, compared_count = math.ceil(n / size), 0
        with closing(Progress()) as progress:
            for pairs in _schedule_block_pairs(block_count):
                if self.workers.shows_progress:
                    progress.update(
                        SEARCH_PROGRESS_LABEL, compared_count, block_count * (block_count + 1) // 2
                    )
                self.workers.map(compare_blocks, pairs)
                compared_count += len(pairs)
        return state

    def _refine_slots(self, state: ScanState, ids: np.ndarray) -> Neighbors:
        """Return the lists of the points `ids`, after `_join_points`."""
        output = self._allocate_output(ids)
        self._map_panels(
            lambda a, b: write_lists(
                self.scan, self._get_scratch(), state, ids[a:b], output.select(slice(a, b))
            ),
            len(ids),
            REFINEMENT_POINTS,
        )
        return output

    def _allocate_output(self, ids: np.ndarray) -> Neighbors:
        return Neighbors.allocate(len(ids), self.scan.k)._replace(
            ids=ids, groups=np.zeros(len(ids), np.int64)
        )


def _mark_all_but_highest(bounds: np.ndarray, excluded_count: int) -> np.ndarray:
    mask = np.ones(len(bounds), bool)
    mask[np.argpartition(-bounds, min(excluded_count, len(bounds) - 1))[:excluded_count]] = False
    return mask


def _schedule_block_pairs(block_count: int) -> Iterator[list[tuple[int, int]]]:
    """Yield each pair a <= b once, in rounds in which no block is in two pairs. Nearby blocks come first."""
    for mask in range(1 << (block_count - 1).bit_length()):
        yield [(a, a ^ mask) for a in range(block_count) if a <= a ^ mask < block_count]
