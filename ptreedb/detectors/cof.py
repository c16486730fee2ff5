"""COF: a row's average chaining distance divided by the mean of its neighbors'. `density` defines duplicates.

The chain is the row's mini-MST. Its i-th edge in the order of Prim's algorithm has weight 2(k + 1 - i) / (k(k + 1)).
Tang, Chen, Fu and Cheung, PAKDD 2002, doi:10.1007/3-540-47887-6_53.
"""

import numpy as np

from ptreedb.detectors.algorithms.density import (
    average_point_values,
    build_ratio_scores,
    find_neighborhoods,
    get_training_values,
    map_neighborhoods,
)
from ptreedb.detectors.algorithms.spanning_tree import compute_mini_mst_edges
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.search.knn_kernel import Neighbors


def detect(context: DetectorContext) -> Scores:
    point_values = get_training_values(context, __name__, _compute_chaining_distances)
    neighbors = find_neighborhoods(context)
    is_self_query = context.queries.is_self_query
    query_values = point_values if is_self_query else _compute_chaining_distances(context, neighbors)

    def compute_ratios(batch: Neighbors) -> np.ndarray:
        return query_values[batch.ids] / average_point_values(context, batch, point_values)

    return build_ratio_scores(context, neighbors, map_neighborhoods(context, neighbors, compute_ratios))


def _compute_chaining_distances(context: DetectorContext, neighbors: Neighbors) -> np.ndarray:
    k = neighbors.points.shape[1]
    weights = np.arange(k, 0, -1) * 2 / (k * (k + 1))
    return map_neighborhoods(
        context,
        neighbors,
        lambda batch: (compute_mini_mst_edges(context, batch).lengths * weights).sum(axis=1),
    )
