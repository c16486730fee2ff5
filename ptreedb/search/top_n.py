"""Finds the highest scores without searching every point, for a score that never exceeds the k-distance.

The n-th highest score so far is the cutoff. Any k rows give an upper bound on a point's k-distance, so a point is
pruned as soon as it has k rows nearer than the cutoff. A whole node is pruned if it has more than k rows and a
diagonal below the cutoff. Leaves are searched in descending order of that bound, which raises the cutoff early.
"""

import math
import threading
from collections.abc import Callable

import numpy as np

from ptreedb.runtime.jit import kernel
from ptreedb.runtime.simd import fold_sum
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.duplicates import expand_duplicates
from ptreedb.search.index import MIN_PARALLEL_TERMS, BatchSearcher, NeighborIndex
from ptreedb.search.knn_kernel import SEARCH_PROGRESS_LABEL, Neighbors
from ptreedb.search.metric import Metric, compute_squared_term
from ptreedb.search.queries import BATCH_LEAF, Queries
from ptreedb.search.tree import TreeNodes


class Cutoff:
    """The minimum score that can still be in the result, given `top` and `threshold`. It is thread-safe."""

    def __init__(self, top: int | None = None, threshold: float | None = None) -> None:
        self.top, self.value = top, -math.inf if threshold is None else threshold
        self.prunes = top is not None or threshold is not None
        self.skipped_leaves = self.pruned_points = 0
        self._scores, self._counts, self._lock = np.empty(0), np.empty(0, np.int64), threading.Lock()

    def count_pruned(self, leaf_count: int, point_count: int) -> None:
        """Record leaves that were skipped, and points whose search was abandoned or skipped."""
        with self._lock:
            self.skipped_leaves += leaf_count
            self.pruned_points += point_count

    def add_scores(self, scores: np.ndarray, counts: np.ndarray) -> None:
        """Raise the cutoff with `scores`, each of which applies to counts[i] rows. Add each row only once."""
        if self.top is None or not (is_higher := scores > self.value).any():
            return
        with self._lock:
            scores = np.concatenate([self._scores, scores[is_higher]])
            counts = np.concatenate([self._counts, counts[is_higher]])
            order = np.argsort(-scores, kind="stable")
            last = np.searchsorted(np.cumsum(counts[order]), self.top)
            self._scores, self._counts = scores[order[: last + 1]], counts[order[: last + 1]]
            if last < len(order):
                self.value = max(self.value, float(self._scores[-1]))


def search_top_n[Result](
    index: NeighborIndex,
    queries: Queries,
    k: int,
    cutoff: Cutoff,
    score: Callable[[Neighbors], Result],
    workers: ThreadPool,
) -> list[Result]:
    """Call `score` on batches of the nearest rows of every query that may reach `cutoff`.

    `score` must add its scores to `cutoff`.
    """
    tree, searcher = index.tree, index.plan_search(queries, k, workers)

    def get_min_distance() -> float:
        return float(tree.metric.to_euclidean(np.array(max(cutoff.value, 0.0))))

    def score_points(neighbors: Neighbors) -> Result:
        return score(expand_duplicates(tree, queries, neighbors.convert_distances(tree.metric)))

    if not isinstance(searcher, BatchSearcher):
        ids, results, searched_count = queries.ids, [], 0
        for batch in searcher.iterate_most_distant(ids, get_min_distance, cutoff.top or 0):
            results.append(score_points(batch))
            searched_count += len(batch.ids)
        cutoff.count_pruned(0, len(ids) - searched_count)
        return results

    node_bounds = np.full(len(tree.nodes.start), np.inf)
    if queries.is_self_query:
        _compute_node_bounds(tree.nodes, tree.first_row, tree.metric, tree.roots, tree.depth, k, node_bounds)
    negated_bounds = -node_bounds[queries.batches[:, BATCH_LEAF]]
    order = np.argsort(negated_bounds)
    queries = queries._replace(batches=queries.batches.take(order, axis=0))
    negated_bounds, sizes = negated_bounds[order], queries.sizes

    def search_batches(start: int, stop: int) -> list[Result]:
        min_distance = get_min_distance()
        selected = slice(
            start, start + np.searchsorted(negated_bounds[start:stop], -min_distance, side="right")
        )
        neighbors = Neighbors.allocate(sizes[selected].sum(), k)
        count = (
            searcher.fill(neighbors, queries.select_batches(selected), min_distance)
            if selected.stop > start
            else 0
        )
        cutoff.count_pruned(int(stop - selected.stop), int(sizes[start:stop].sum()) - count)
        return [score_points(neighbors.select(slice(count)))] if count else []

    if int(sizes.sum()) * tree.points.size < MIN_PARALLEL_TERMS:
        split = (len(order) + 7) // 8  # The first round sets the cutoff for the other batches.
        return search_batches(0, split) + search_batches(split, len(order))
    tasks = workers.map_adaptive(search_batches, len(order), SEARCH_PROGRESS_LABEL)
    return [result for results in tasks for result in results]


@kernel
def _compute_node_bounds(
    nodes: TreeNodes,
    first_row: np.ndarray,
    metric: Metric,
    roots: np.ndarray,
    depth: int,
    k: int,
    bounds: np.ndarray,
) -> None:
    """Set bounds[leaf] to the diagonal of its lowest ancestor, or itself, that has more than k rows."""
    stack = np.empty(depth + 2, np.int64)
    for group in range(len(roots)):
        stack[0], size = roots[group], 1
        while size:
            size -= 1
            node = stack[size]
            start, stop, lower = nodes.start[node], nodes.stop[node], nodes.lower[node]
            is_needed = not lower or min(nodes.stop[lower] - start, stop - nodes.stop[lower]) <= k
            if is_needed and first_row[stop] - first_row[start] > k:
                square = 0.0
                for j in range(len(metric.caps)):
                    weight, cap = metric.weights[group, j], metric.caps[j]
                    term = compute_squared_term(nodes.high[node, j], nodes.low[node, j], weight, cap)
                    square = fold_sum(square, term)
                bounds[node] = math.sqrt(square) * (1 + 1e-9)  # This sum and a mean of distances round.
            if lower:
                bounds[lower], bounds[lower + 1] = bounds[node], bounds[node]
                stack[size], stack[size + 1] = lower, lower + 1
                size += 2
