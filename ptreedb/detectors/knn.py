"""The k-distance: the distance to the k-th nearest other row.

Ramaswamy, Rastogi and Shim, SIGMOD 2000, doi:10.1145/342009.335437.
"""

from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.detectors.neighbor_scoring import score_by_neighbors


def detect(context: DetectorContext) -> Scores:
    return score_by_neighbors(context, lambda _, batch: Scores(batch.distances[:, -1]))
