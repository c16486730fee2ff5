"""The fraction of other rows that are farther than `radius`. With `threshold` p, these are the DB(p, D) outliers.

Knorr and Ng, "Algorithms for mining distance-based outliers in large datasets", VLDB 1998.
"""

import numpy as np

from ptreedb.detectors.interface import DetectorContext, InsufficientDataError, Scores


def detect(context: DetectorContext) -> Scores:
    radius, notes = context.parameters.radius, []
    if radius is None:
        radius = _get_median_k_distance(context)
        notes.append(f"The radius is {radius:.6g}, the median distance to the k-th neighbor.")
    queries, row_count = context.queries, context.point_set.row_count
    ids = np.arange(queries.values.shape[1])
    counts = context.index.count_rows_within(queries, ids, np.full(len(ids), radius), context.workers)
    return Scores((row_count - counts) / (row_count - queries.is_self_query), notes=notes)


def _get_median_k_distance(context: DetectorContext) -> float:
    tree, cache, key = context.tree, context.index.cache, (__name__, context.k)
    if tree.row_count <= context.k:
        raise InsufficientDataError(
            f"The default radius with k={context.k} requires at least {context.k + 1:,} reference rows, "
            f"but there are {tree.row_count:,}. Set radius or reduce k."
        )
    if key not in cache:
        # Halve the distances, because the sum of the two middle values could overflow.
        halves = context.self_query_context.find_nearest_rows().distances[:, -1] / 2
        cache[key] = 2 * float(np.median(np.repeat(halves, tree.counts)))
    return cache[key]
