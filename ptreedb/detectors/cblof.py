"""CBLOF: the distance to the center of the row's k-means cluster or, for a small cluster, the nearest large one.

K-means runs on the points in value order, and a center is the mean of its cluster. The rule for
large clusters is PyOD's, except that all clusters are large if the rule finds no boundary.
He, Xu and Deng, Pattern Recognition Letters 24, 2003, doi:10.1016/S0167-8655(03)00003-5.
"""

import numpy as np

from ptreedb.detectors.algorithms.clustering import ScaledPoints, choose_cluster_count
from ptreedb.detectors.algorithms.k_means import fit_k_means
from ptreedb.detectors.interface import DetectorContext, Scores

LARGE_CLUSTER_FRACTION = 0.9  # alpha in the paper
MIN_SIZE_RATIO = 5  # beta in the paper


@np.errstate(over="ignore")
def detect(context: DetectorContext) -> Scores:
    workers = context.workers
    scaled = ScaledPoints.from_tree(context.tree, workers)
    labels = fit_k_means(scaled, choose_cluster_count(context), context.parameters.seed, workers)
    labels, sizes, centers = scaled.compute_centers(labels)
    _, scores = scaled.assign_to_centers(centers[: _count_large_clusters(sizes)], workers, labels)
    if context.parameters.use_weights:
        scores *= sizes[labels]
    is_outlier = scores > np.quantile(np.repeat(scores, scaled.counts), 1 - context.parameters.contamination)
    return scaled.build_scores(scores, is_outlier, labels)


def _count_large_clusters(sizes: np.ndarray) -> int:
    """Return the first boundary in descending `sizes` that meets both criteria or, failing that, one of them."""
    has_fraction = np.cumsum(sizes[:-1]) >= LARGE_CLUSTER_FRACTION * sizes.sum()
    has_ratio = sizes[:-1] / sizes[1:] >= MIN_SIZE_RATIO
    criteria = has_fraction & has_ratio, has_fraction, has_ratio
    return next((int(is_met.argmax()) + 1 for is_met in criteria if is_met.any()), len(sizes))
