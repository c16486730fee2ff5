"""INFLO: the mean density of a row's neighbors and reverse neighbors, divided by the row's density.

A density is the reciprocal of the k-distance. `density` defines the treatment of duplicates.
Jin, Tung, Han and Wang, PAKDD 2006, doi:10.1007/11731139_68.
"""

import numpy as np

from ptreedb.detectors.algorithms.density import build_ratio_scores, find_neighborhoods
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.runtime.jit import kernel
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import is_before


@np.errstate(all="ignore")
def detect(context: DetectorContext) -> Scores:
    neighbors, counts = find_neighborhoods(context), context.point_set.counts
    k_distances = neighbors.distances[:, -1].copy()
    terms = counts / k_distances
    totals, row_counts = np.where(counts > 1, (counts - 1) / k_distances, 0.0), counts - 1
    order = np.argsort(terms)  # Summing in this order makes the rounding independent of the row order.
    _add_influences(
        context.point_set.points, counts, neighbors, k_distances, terms, order, totals, row_counts
    )
    return build_ratio_scores(context, neighbors, totals / row_counts * k_distances)


@kernel
def _add_influences(
    points: np.ndarray,
    counts: np.ndarray,
    neighbors: Neighbors,
    k_distances: np.ndarray,
    terms: np.ndarray,
    order: np.ndarray,
    totals: np.ndarray,
    row_counts: np.ndarray,
) -> None:
    """Add terms[o] to totals[p] and counts[o] to row_counts[p], once for each neighbor or reverse neighbor o of p."""
    k = neighbors.points.shape[1]
    for p in range(len(order)):
        for o in neighbors.points[p]:
            totals[p] += terms[o]
            row_counts[p] += counts[o]
    for o in order:
        for i in range(k):
            p, distance = neighbors.points[o, i], neighbors.distances[o, i]
            if distance > k_distances[p] or (
                distance == k_distances[p] and is_before(points, neighbors.points[p, k - 1], o)
            ):
                totals[p] += terms[o]
                row_counts[p] += counts[o]
