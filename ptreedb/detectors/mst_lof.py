"""MST-LOF: remove the longest edges of a spanning forest. Rows in small components score their LOF, others 0.

The forest is the minimum spanning forest of the kNN graph on distinct points. The longest 5% of its edges are removed,
rounded up, and edges of equal length are treated alike. A component is small if it has at most k rows.
Wang, Wang and Wilkes, ICDM 2012 (Advances in Data Mining), doi:10.1007/978-3-642-31488-9_17.
"""

import numpy as np

from ptreedb.detectors import lof
from ptreedb.detectors.algorithms.density import find_neighborhoods
from ptreedb.detectors.algorithms.union_find import find_root
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.runtime.jit import kernel
from ptreedb.search.knn_kernel import Neighbors

RETAINED_EDGE_PERCENT = 95


def detect(context: DetectorContext) -> Scores:
    neighbors = find_neighborhoods(context)
    lengths = np.sort(_build_spanning_forest(neighbors, np.inf)[1])
    retained_count = len(lengths) * RETAINED_EDGE_PERCENT // 100
    components, _ = _build_spanning_forest(
        neighbors, lengths[retained_count - 1] if retained_count else -np.inf
    )
    is_small = np.bincount(components, context.point_set.counts)[components] <= context.k
    return Scores(np.where(is_small, lof.detect(context).values, 0.0))


@kernel
def _build_spanning_forest(neighbors: Neighbors, max_length: float) -> tuple[np.ndarray, np.ndarray]:
    """Run Borůvka's algorithm on edges up to `max_length`. Return each point's component, and the edge lengths."""
    n, k = neighbors.points.shape
    components = np.arange(n)
    internal_counts = np.zeros(n, np.int64)  # The length of the list prefix that is in the point's component.
    min_distances, targets, lengths = np.empty(n), np.empty(n, np.int64), np.empty(n)
    edge_count, previous_count = 0, -1
    while edge_count > previous_count:
        previous_count = edge_count
        for p in range(n):
            min_distances[p] = np.inf
        for p in range(n):
            for i in range(internal_counts[p], k):
                source, target = components[p], components[neighbors.points[p, i]]
                distance = neighbors.distances[p, i]
                if distance > max_length:
                    break
                if source == target:
                    internal_counts[p] += internal_counts[p] == i
                    continue
                if distance < min_distances[source]:
                    min_distances[source], targets[source] = distance, target
                if distance < min_distances[target]:
                    min_distances[target], targets[target] = distance, source
        for c in range(n):
            if min_distances[c] < np.inf and find_root(components, c) != find_root(components, targets[c]):
                components[find_root(components, c)] = find_root(components, targets[c])
                lengths[edge_count], edge_count = min_distances[c], edge_count + 1
        for p in range(n):
            components[p] = find_root(components, p)
    return components, lengths[:edge_count]
