"""Query points, grouped into batches that traverse the tree together."""

from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import kernel
from ptreedb.runtime.simd import WIDE_LANES
from ptreedb.search.tree import SpatialTree, TreeNodes

BATCH_START, BATCH_STOP, BATCH_MASK, BATCH_LEAF, BATCH_ROOT, BATCH_GROUP = range(6)
# External queries share a batch only if their nearest leaves are in the same range of this many points.
POINTS_PER_BATCH_RANGE = 16 * WIDE_LANES


class Queries(NamedTuple):
    """A batch is the queries of values[:, start:stop] whose bit is set in its mask.

    They have the same missing columns and are in or near its leaf. Their search is limited to their group's root.
    """

    values: np.ndarray  # float64[d, any]; NaN where a value is missing
    batches: np.ndarray  # int64[batches, 6]
    is_self_query: bool  # whether `values` are the tree's points, which are excluded from their own lists

    @property
    def sizes(self) -> np.ndarray:
        """The number of queries in each batch."""
        return np.bitwise_count(self.batches[:, BATCH_MASK].view(np.uint64)).astype(np.int64)

    @property
    def ids(self) -> np.ndarray:
        """The ids of the queries, in the order of their batches."""
        bits = np.unpackbits(
            self.batches[:, BATCH_MASK, None].astype("<i8").view(np.uint8), axis=1, bitorder="little"
        )
        batches, lanes = np.nonzero(bits)
        return self.batches[batches, BATCH_START] + lanes

    def get_groups(self, ids: np.ndarray) -> np.ndarray:
        """Return the group of each query in `ids`."""
        return self.batches[self._find_batches(ids), BATCH_GROUP]

    def select_batches(self, indices: slice | np.ndarray) -> Queries:
        """Return the batches at `indices`."""
        return Queries(self.values, self.batches[indices], self.is_self_query)

    def select_queries(self, ids: np.ndarray) -> Queries:
        """Return the queries in `ids`. A search lists each of them once, in ascending order."""
        batches, indices = self.batches.copy(), self._find_batches(ids)
        batches[:, BATCH_MASK] = 0
        np.bitwise_or.at(batches[:, BATCH_MASK], indices, np.int64(1) << ids - batches[indices, BATCH_START])
        return Queries(self.values, batches[batches[:, BATCH_MASK] != 0], self.is_self_query)

    def _find_batches(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.batches[:, BATCH_START], ids, side="right") - 1


def build_self_queries(tree: SpatialTree) -> Queries:
    """Return the tree's points as queries, one batch for each leaf. A query's id is its point index."""
    start, stop = tree.nodes.start[tree.leaves], tree.nodes.stop[tree.leaves]
    return Queries(tree.points, _build_batches(tree, start, stop, tree.leaves, tree.leaf_groups), True)


def build_external_queries(
    tree: SpatialTree, values: np.ndarray, groups: np.ndarray | None = None
) -> tuple[Queries, np.ndarray]:
    """Sort `values` (float64[d, m]) by nearest leaf. Return the queries, and each id's position in `values`."""
    m = values.shape[1]
    groups = np.zeros(m, np.int64) if groups is None else groups
    leaves = tree.roots[groups]
    find_nearest_leaves(tree.nodes, np.ascontiguousarray(values), leaves)
    missing = np.packbits(np.isnan(values), axis=0)
    missing = missing[missing.any(axis=1)]
    positions = tree.nodes.start[leaves]
    order = np.lexsort([positions, *missing])
    leaves, groups = leaves[order], groups[order]

    keys = np.vstack([positions[order] // POINTS_PER_BATCH_RANGE, groups, missing[:, order]])
    run_starts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
    run_offsets = np.arange(m) - np.repeat(run_starts, np.diff(run_starts, append=m))
    start = np.flatnonzero(run_offsets % WIDE_LANES == 0)
    stop = np.append(start, m)[1:]
    batches = _build_batches(tree, start, stop, leaves[(start + stop) // 2], groups[start])
    return Queries(values.take(order, axis=1), batches, False), order


def _build_batches(
    tree: SpatialTree, start: np.ndarray, stop: np.ndarray, leaves: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    masks = (np.int64(2) << stop - start - 1) - 1
    return np.stack([start, stop, masks, leaves, tree.roots[groups], groups], axis=1)


@kernel
def find_nearest_leaves(nodes: TreeNodes, values: np.ndarray, current: np.ndarray) -> None:
    """Descend from the node current[query] through the nearer child to a leaf, in place. values: float64[d, m]."""
    for start in range(0, len(current), WIDE_LANES):
        is_descending = True
        while is_descending:  # Interleave several queries, because each step depends on the previous load.
            is_descending = False
            for query in range(np.uint64(start), np.uint64(min(start + WIDE_LANES, len(current)))):
                node = np.uint64(current[query])
                lower, j = np.uint64(nodes.lower[node]), np.uint64(nodes.split_column[node])
                upper, value = lower + np.uint64(lower > 0), values[j, query]
                child = upper if value - nodes.high[lower, j] > nodes.low[upper, j] - value else lower
                current[query] = child if lower else node
                is_descending |= bool(lower)
