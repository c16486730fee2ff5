"""Chooses between the spatial tree and the quantized scan. Both return the same lists.

The scan's cost follows from the shape of the table. The tree's cost depends on how well its boxes prune, so a few
batches are searched as a probe. Both costs are counted, not timed, so the same input always gets the same plan. Their
unit is one vector operation of the tree: 64 terms of a distance.
"""

from enum import StrEnum

import numpy as np

from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.knn_kernel import Neighbors, Searcher
from ptreedb.search.queries import Queries
from ptreedb.search.tree import SpatialTree

MIN_SCAN_COLUMNS = 12
MIN_SCAN_TERMS = 1 << 26  # A smaller search takes milliseconds, which does not justify compiling the scan.
MAX_SCAN_MEMORY_FRACTION = 1 / 4
MIN_PROBE_BATCHES, MAX_PROBE_BATCHES, BATCHES_PER_PROBE = 2, 6, 48

# The scan's costs, fitted to both paths on 14 tables of 12 to 649 columns.
TERM_COST = 1 / 400
PAIR_OVERHEAD_TERMS = 20
QUERY_COST, QUERY_COST_PER_COLUMN = 350, 3
ENCODING_COST_PER_VALUE = 1.5


class AccessPath(StrEnum):
    TREE = "spatial tree"
    CATEGORIES = "category index"
    SCAN = "quantized scan"


def supports_scan(tree: SpatialTree, k: int) -> bool:
    """Return whether the scan can search `tree`: one group of more than k points, with no categorical column."""
    return len(tree.roots) == 1 and tree.point_count > k and not tree.metric.is_categorical.any()


def is_scan_cheaper(tree: SpatialTree, queries: Queries, k: int, workers: ThreadPool) -> bool:
    """Return whether the scan fits in its fraction of the memory limit, and costs less than the tree for `queries`."""
    (d, n), sizes = tree.points.shape, queries.sizes
    m = int(sizes.sum())
    scan_bytes = 10 * d * (n if queries.is_self_query else n + queries.values.shape[1]) + m * (24 * k + 400)
    if (
        d < MIN_SCAN_COLUMNS
        or m * n * d < MIN_SCAN_TERMS
        or scan_bytes > MAX_SCAN_MEMORY_FRACTION * workers.memory_limit
    ):
        return False
    pair_count = n * (min(m, n / 2) if queries.is_self_query else m)
    scan_cost = (
        pair_count * (d + PAIR_OVERHEAD_TERMS) * TERM_COST
        + m * (QUERY_COST + d * QUERY_COST_PER_COLUMN)
        + n * d * ENCODING_COST_PER_VALUE
    )
    probe_count = min(max(len(sizes) // BATCHES_PER_PROBE, MIN_PROBE_BATCHES), MAX_PROBE_BATCHES, len(sizes))
    probes = (2 * np.arange(probe_count) + 1) * len(sizes) // (2 * probe_count)
    max_cost = int(scan_cost * probe_count / len(sizes))

    def search_probes(batches: np.ndarray) -> int:
        searcher = Searcher(tree, queries, k, max_cost=max_cost)
        searcher.fill(Neighbors.allocate(sizes[batches].sum(), k), queries.select_batches(batches))
        return searcher.cost

    return (
        sum(workers.map(search_probes, np.array_split(probes, min(workers.threads, probe_count)))) > max_cost
    )
