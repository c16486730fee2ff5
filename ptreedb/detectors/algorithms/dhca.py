"""DHCA, the approximate search of the mini-MST paper: rounds of random divisive hierarchical clustering.

Each distinct point starts with its k neighbors in value order. A round assigns each point to the nearest of five
random centers, recurses until a partition is small, and compares all pairs in it. Each distance may update both lists.
The resulting k-distance is an upper bound, so the top rows of a score that it bounds can be verified exactly.
Wang, Wang, Ma and Wilkes, Information Systems 48, 2015, doi:10.1016/j.is.2014.09.002.
"""

from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.interface import DetectorContext, ScoreFunction, Scores
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.progress import Progress
from ptreedb.search.duplicates import expand_duplicates
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import compute_distance
from ptreedb.search.sorting import argsort_points

CENTER_COUNT = 5
MIN_SPLIT_SIZE = 7
CONVERGENCE_TOLERANCE = 1e-6
MIN_VERIFICATION_BATCH = 64


class ApproximateGraph(NamedTuple):
    """A kNN graph on points numbered in value order, so that random choices and ties depend on values only."""

    values: np.ndarray  # float64[n, d]
    weights: np.ndarray  # float64[d]
    caps: np.ndarray  # float64[d]
    nearest: np.ndarray  # int64[n, k]
    distances: np.ndarray  # float64[n, k], ascending; infinite in unfilled entries


def score_by_dhca(context: DetectorContext, score: ScoreFunction, is_bounded: bool) -> Scores:
    """Score the indexed points. The scores are exact if `is_bounded` and there is a cutoff."""
    points, round_count = find_approximate_neighbors(context)
    neighbors, note = (
        expand_duplicates(context.tree, context.queries, points),
        f"dhca took {round_count:,} rounds.",
    )
    if is_bounded and context.cutoff.prunes:
        neighbors = _verify_top_n(context, score, neighbors.distances[:, -1])
        note += f" The scores are exact: {len(neighbors.ids):,} distinct rows were verified."
    else:
        note += " The scores are approximate."
    return replace(score(context, neighbors), neighbors=neighbors, notes=[note])


def find_approximate_neighbors(context: DetectorContext) -> tuple[Neighbors, int]:
    """Return lists of k distinct points, and the number of rounds until their mean distance converged."""
    tree, order, rng = (
        context.tree,
        argsort_points(context.tree),
        np.random.default_rng(context.parameters.seed),
    )
    n, shape = tree.point_count, (tree.point_count, context.k)
    values = np.ascontiguousarray(tree.points.T[order])
    graph = ApproximateGraph(
        values, tree.metric.weights[0], tree.metric.caps, np.zeros(shape, np.int64), np.full(shape, np.inf)
    )
    _initialize_graph(graph)
    distances = graph.distances[:, : n - 1]
    mean = (distances / distances.size).sum()
    with closing(Progress()) as progress:
        for round_count in count(1):
            progress.update(f"Finding neighbors, round {round_count:,}")
            _run_round(graph, int(rng.integers(1 << 63)))
            previous_mean, mean = mean, (distances / distances.size).sum()
            if not previous_mean - mean > CONVERGENCE_TOLERANCE * mean:
                break
    neighbors = Neighbors(np.arange(n), np.zeros(n, np.int64), np.empty(shape, np.uint32), np.empty(shape))
    neighbors.points[order], neighbors.distances[order] = order[graph.nearest], graph.distances
    return neighbors.convert_distances(tree.metric), round_count


@np.errstate(over="ignore")
def _verify_top_n(context: DetectorContext, score: ScoreFunction, bounds: np.ndarray) -> Neighbors:
    """Return exact lists for the points in descending order of `bounds`, until a bound is below the cutoff."""
    order, start, batches = np.argsort(-bounds), 0, [Neighbors.allocate(0, context.k)]
    while (
        start < len(order) and bounds[order[start]] * (1 + 1e-9) >= context.cutoff.value
    ):  # A mean can round up.
        ids = np.sort(order[start : start + max(start, MIN_VERIFICATION_BATCH)])
        batches.append(context.graph.find_nearest_rows(context.queries, context.k, context.workers, ids))
        context.cutoff.add_scores(score(context, batches[-1]).values, context.tree.get_counts(ids))
        start += len(ids)
    return Neighbors(*map(np.concatenate, zip(*batches, strict=True)))


@kernel
def _initialize_graph(graph: ApproximateGraph) -> None:
    n, k = graph.nearest.shape
    for point in range(n):
        start = max(min(point - k // 2, n - k - 1), 0)
        for other in range(start, min(start + k + 1, n)):
            if other != point:
                _compare_points(graph, point, other)


@kernel
def _run_round(graph: ApproximateGraph, seed: int) -> None:
    n, rng_state = len(graph.values), np.uint64(seed)
    order, scratch, labels = np.arange(n), np.empty(n, np.int64), np.empty(n, np.int64)
    stack, ends = np.empty((n, 2), np.int64), np.empty(CENTER_COUNT, np.int64)
    stack[0, 0], stack[0, 1], depth = 0, n, 1
    while depth:
        depth -= 1
        start, stop = stack[depth, 0], stack[depth, 1]
        if stop - start < MIN_SPLIT_SIZE:
            for i in range(start, stop):
                for j in range(start, i):
                    _compare_points(graph, order[i], order[j])
            continue
        for i in range(start, start + CENTER_COUNT):
            rng_state = rng_state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            j = i + np.int64((rng_state >> np.uint64(32)) * np.uint64(stop - i) >> np.uint64(32))  # type: ignore[assignment]
            order[i], order[j], ends[i - start] = order[j], order[i], 0
        for i in range(start, stop):
            min_distance = np.inf
            for shift in range(CENTER_COUNT):
                center = (i + shift) % CENTER_COUNT  # Round-robin ties, so that equidistant points are split.
                distance = (
                    -np.inf
                    if i == start + center
                    else _compare_points(graph, order[i], order[start + center])
                )
                if distance < min_distance:
                    min_distance, labels[i] = distance, center
            ends[labels[i]] += 1
        for center in range(CENTER_COUNT):
            size, ends[center] = ends[center], stack[depth - 1, 1] if center else start
            stack[depth, 0], stack[depth, 1], depth = ends[center], ends[center] + size, depth + 1
        for i in range(start, stop):
            scratch[ends[labels[i]]] = order[i]
            ends[labels[i]] += 1
        for i in range(start, stop):
            order[i] = scratch[i]


@inline_kernel
def _compare_points(graph: ApproximateGraph, left: int, right: int) -> float:
    """Insert each point into the other's list if it is near enough, and return their distance."""
    distance = compute_distance(graph.weights, graph.caps, graph.values.T, left, graph.values.T, right)
    _insert_neighbor(graph.nearest[left], graph.distances[left], right, distance)
    _insert_neighbor(graph.nearest[right], graph.distances[right], left, distance)
    return distance


@inline_kernel
def _insert_neighbor(nearest: np.ndarray, distances: np.ndarray, point: int, distance: float) -> None:
    index = len(nearest)
    while index and (distances[index - 1], nearest[index - 1]) >= (distance, point):
        index -= 1
    if index == len(nearest) or (distances[index] == distance and nearest[index] == point):
        return
    for i in range(len(nearest) - 1, index, -1):
        nearest[i], distances[i] = nearest[i - 1], distances[i - 1]
    nearest[index], distances[index] = point, distance
