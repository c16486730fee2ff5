"""The distance to the nearest of 16 random rows, averaged over 32 samples. A small table samples half its rows.

The rows of a large anomalous cluster mask each other in a kNN search, but are rarely in a sample. Rows are sampled by
position in value order, so the load order has no effect. The running time is linear in the row count.
After Sugiyama and Borgwardt, "Rapid distance-based outlier detection via sampling", NIPS 2013.
"""

import numpy as np

from ptreedb.detectors.algorithms.sampling import QueryBatches, RandomSamples
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.search.sorting import get_points_at

SAMPLE_COUNT = 32
ROWS_PER_SAMPLE = 16


def detect(context: DetectorContext) -> Scores:
    tree, cache, seed = context.tree, context.index.cache, context.parameters.seed
    if (__name__, seed) not in cache:
        rng, size = np.random.default_rng(seed), max(min(ROWS_PER_SAMPLE, tree.row_count // 2), 1)
        positions = np.concatenate(
            [rng.choice(tree.row_count, size, replace=False) for _ in range(SAMPLE_COUNT)]
        )
        rows = tree.points.take(get_points_at(tree, positions), axis=1)
        cache[__name__, seed] = RandomSamples(
            rows, size, tree.metric.weights[0], tree.metric.caps, tree.metric.is_cosine
        )
    queries = QueryBatches.from_queries(context.queries)
    return Scores(cache[__name__, seed].compute_mean_distances(queries, context.workers))
