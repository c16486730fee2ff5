"""The SOM filter and the sweep over k, which `mst` and `mst_local` have in common.

Wang, Wang, Ma and Wilkes, Information Systems 48, 2015, doi:10.1016/j.is.2014.09.002.
"""

import math
from collections.abc import Callable

import numpy as np

from ptreedb.detectors.algorithms.spanning_tree import Edges, compute_mini_mst_edges
from ptreedb.detectors.interface import DetectorContext, InsufficientDataError, Scores
from ptreedb.detectors.neighbor_scoring import score_by_neighbors
from ptreedb.search.knn_kernel import Neighbors


def score_mini_msts(
    context: DetectorContext, score_edges: Callable[[Edges], np.ndarray], is_max_length: bool = False
) -> Scores:
    """Score each query by applying `score_edges` to its mini-MST.

    If the score `is_max_length`, the longest edge, a query that cannot reach `context.cutoff` may score 0.
    """
    min_som, sweep = context.parameters.som, context.parameters.sweep
    if min_som is not None and min_som >= math.sqrt(context.k - 1):
        raise InsufficientDataError(
            f"No row can have a som above {min_som:g}: with k={context.k} it is at most "
            f"{math.sqrt(context.k - 1):.3g}. Reduce som or increase k."
        )
    if sweep and context.k < 2:
        raise InsufficientDataError("sweep requires k of at least 2, but k is 1. Increase k.")

    def score_batch(context: DetectorContext, batch: Neighbors) -> Scores:
        cutoff = max(context.cutoff.value, 0.0) if is_max_length else 0.0
        edges = compute_mini_mst_edges(context, batch, cutoff)
        values = score_edges(edges)
        if min_som is not None:
            values = np.where(edges.som > min_som, values, np.nan)
        return Scores(values, {"som": edges.som})

    def sweep_batch(context: DetectorContext, batch: Neighbors) -> Scores:
        m = len(batch.ids)
        values, som, best_k = np.full(m, np.nan), np.zeros(m), np.zeros(m, np.int64)
        for k in range(2, context.k + 1):
            scores = score_batch(context, batch.truncate(k))
            is_higher = (scores.values > values) | np.isnan(values)
            values[is_higher], som[is_higher] = scores.values[is_higher], scores.columns["som"][is_higher]
            best_k[is_higher] = k
        return Scores(values, {"som": som, "found_at_k": best_k})

    return score_by_neighbors(context, sweep_batch if sweep else score_batch)
