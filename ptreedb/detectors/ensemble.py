"""The maximum of a global score, smoothed over the row's neighbors, and a weighted k-distance score.

The global score combines two z-scores: the distance to small random samples, as in `sample`, and the depth in an
isolation forest. No single column can dominate that distance: a difference is capped at four standard deviations,
and lower in a column whose range spans many deviations. The score is then averaged with the neighbors' scores, so
that a row near a normal cluster ranks below a member of an anomalous cluster.

The k-distance score detects isolated rows that the global score misses.

Distances are heavy-tailed, so they are log-transformed. The model is fitted on a pool of 1,024 rows, sampled by
position in value order.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.algorithms.isolation_forest import IsolationForest
from ptreedb.detectors.algorithms.sampling import QueryBatches, RandomSamples
from ptreedb.detectors.interface import DetectorContext, InsufficientDataError, Scores
from ptreedb.detectors.sample import ROWS_PER_SAMPLE, SAMPLE_COUNT
from ptreedb.search.index import map_neighbor_lists
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.sorting import get_points_at
from ptreedb.search.tree import SpatialTree

POOL_ROWS = 1024
FOREST_WEIGHT = 1 / 3
NEIGHBOR_WEIGHT = 2 / 3
K_DISTANCE_WEIGHT = 1 / 2  # With a lower weight, a distant row in a large table no longer ranks first.
MAX_DEVIATIONS = 4
MAX_RANGE_IN_DEVIATIONS = 64  # Keeps one extreme value from reducing its column's weight to zero.
MISMATCH_DISTANCE = math.sqrt(2)  # The scaled difference in a column of two equally frequent values.
MIN_SPREAD = 1e-300


class ScoreNormalizer(NamedTuple):
    """Converts values to z-scores. With a `log_offset`, it first takes the logarithm of value + log_offset."""

    median: float
    deviation: float
    log_offset: float | None = None

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> ScoreNormalizer:
        return cls(np.sort(scores)[len(scores) // 2], _compute_deviations(scores[None])[0] or 1.0)

    @classmethod
    def from_distances(cls, distances: np.ndarray) -> ScoreNormalizer:
        median, deviation, _ = cls.from_scores(distances)
        offset = median or deviation
        return cls.from_scores(cls(0.0, 1.0, offset).normalize(distances))._replace(log_offset=offset)

    def normalize(self, values: np.ndarray) -> np.ndarray:
        if self.log_offset is not None:
            values = np.log(values / 2 + self.log_offset / 2)
        return (values - self.median) / self.deviation


class EnsembleModel(NamedTuple):
    samples: RandomSamples
    forest: IsolationForest
    sample_normalizer: ScoreNormalizer
    forest_normalizer: ScoreNormalizer
    k_distance_normalizer: ScoreNormalizer

    def compute_global_scores(self, distances: np.ndarray, isolations: np.ndarray) -> np.ndarray:
        sample_scores = self.sample_normalizer.normalize(distances)
        return (1 - FOREST_WEIGHT) * sample_scores + FOREST_WEIGHT * self.forest_normalizer.normalize(
            isolations
        )


@np.errstate(over="ignore")
def detect(context: DetectorContext) -> Scores:
    if context.point_set.row_count < 2:
        raise InsufficientDataError(
            "ensemble requires at least 2 reference rows, but there is 1. Add rows or use knn."
        )
    neighbors = context.find_nearest_rows()
    if __name__ not in context.index.cache:
        context.index.cache[__name__] = _fit_model(context.self_query_context)
    model, point_scores = context.index.cache[__name__]
    if context.queries.is_self_query:
        query_scores = point_scores
    else:
        query_scores = model.compute_global_scores(*_compute_components(context, model.samples, model.forest))

    def score_batch(batch: Neighbors) -> np.ndarray:
        neighbor_means = point_scores.take(batch.points).mean(axis=1)
        smoothed = (1 - NEIGHBOR_WEIGHT) * query_scores[batch.ids] + NEIGHBOR_WEIGHT * neighbor_means
        return np.maximum(
            smoothed, K_DISTANCE_WEIGHT * model.k_distance_normalizer.normalize(batch.distances[:, -1])
        )

    return Scores(
        np.concatenate(map_neighbor_lists(score_batch, neighbors, context.workers)), neighbors=neighbors
    )


def _fit_model(context: DetectorContext) -> tuple[EnsembleModel, np.ndarray]:
    """Return the model of the indexed points, and the global score of each point."""
    tree, rng = context.tree, np.random.default_rng(0)
    positions = rng.choice(tree.row_count, min(POOL_ROWS, tree.row_count), replace=False)
    points = get_points_at(tree, np.sort(positions))
    pool = tree.points.take(points, axis=1)
    samples = _draw_samples(tree, pool, rng)
    forest = IsolationForest.fit(pool, np.flatnonzero(~tree.metric.is_categorical), rng)

    distances, isolations = _compute_components(context, samples, forest)
    ids, inverse = np.unique(points, return_inverse=True)
    neighbors = context.graph.find_nearest_rows(context.queries, context.k, context.workers, ids)
    model = EnsembleModel(
        samples,
        forest,
        ScoreNormalizer.from_distances(distances[points]),
        ScoreNormalizer.from_scores(isolations[points]),
        ScoreNormalizer.from_distances(neighbors.distances[inverse, -1]),
    )
    return model, model.compute_global_scores(distances, isolations)


def _compute_components(
    context: DetectorContext, samples: RandomSamples, forest: IsolationForest
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's mean distance to `samples`, and its isolation 2^(-depth / 2) in `forest`."""
    queries, workers = QueryBatches.from_queries(context.queries), context.workers
    return samples.compute_mean_distances(queries, workers), np.exp2(
        -forest.compute_mean_depths(queries, workers) / 2
    )


def _draw_samples(tree: SpatialTree, pool: np.ndarray, rng: np.random.Generator) -> RandomSamples:
    """Split random permutations of `pool` into samples, so that all rows are drawn about equally often."""
    n = pool.shape[1]
    size = min(ROWS_PER_SAMPLE, n // 2)
    samples_per_permutation = n // size
    permutation_count = math.ceil(SAMPLE_COUNT / samples_per_permutation)
    permutations = rng.permuted(np.tile(np.arange(n), (permutation_count, 1)), axis=1)
    indices = permutations[:, : samples_per_permutation * size].ravel()[: SAMPLE_COUNT * size]
    return RandomSamples(pool.take(indices, axis=1), size, *_compute_weights_and_caps(tree, pool))


def _compute_weights_and_caps(tree: SpatialTree, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale each numeric column by the geometric mean of its standard deviation and its range."""
    spans = tree.nodes.high[0] - tree.nodes.low[0]
    spans = np.where(spans > 0, spans, 1 / tree.metric.weights[0])
    deviations = _compute_deviations(pool)
    deviations = np.maximum(np.where(deviations > 0, deviations, spans / MAX_RANGE_IN_DEVIATIONS), MIN_SPREAD)
    factors = np.clip(spans / deviations, 1, MAX_RANGE_IN_DEVIATIONS) ** -0.5
    is_categorical = tree.metric.is_categorical
    weights = np.where(is_categorical, MISMATCH_DISTANCE, factors / deviations)
    return weights, np.where(is_categorical, MISMATCH_DISTANCE, MAX_DEVIATIONS * factors)


def _compute_deviations(columns: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, winsorized at the 1st and 99th percentiles if those differ."""
    ordered, n = np.sort(columns), columns.shape[1]
    tail = math.ceil(n / 100) if n > 3 else 0
    low, high = ordered[:, [tail]], ordered[:, [-1 - tail]]
    ordered = np.where(low < high, ordered.clip(low, high), ordered)
    offsets = ordered - ordered[:, :1]
    spans = np.maximum(offsets[:, -1], MIN_SPREAD)  # Squares of unscaled values could overflow.
    return (offsets / spans[:, None]).std(axis=1) * spans
