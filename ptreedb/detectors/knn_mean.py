"""The mean distance to the k nearest other rows.

Angiulli and Pizzuti, PKDD 2002, doi:10.1007/3-540-45681-3_2.
"""

from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.detectors.neighbor_scoring import score_by_neighbors


def detect(context: DetectorContext) -> Scores:
    return score_by_neighbors(context, lambda _, batch: Scores(batch.compute_mean_distances()))
