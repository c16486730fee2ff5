"""RBDA: the mean rank of a row among the neighbors of each of its neighbors.

The rank of p for o is the number of rows strictly nearer to o than p, including o. It is 0 if o is a duplicate of p.
Huang, Mehrotra and Mohan, J. Statistical Computation and Simulation 83, 2013, doi:10.1080/00949655.2011.621124.
"""

import numpy as np

from ptreedb.detectors.algorithms.ball_counts import MAX_BALLS_PER_CALL, count_rows_in_balls
from ptreedb.detectors.interface import DetectorContext, Scores


def detect(context: DetectorContext) -> Scores:
    neighbors = context.find_nearest_rows()
    scores, batch_size = np.empty(len(neighbors.ids)), MAX_BALLS_PER_CALL // context.k + 1
    for start in range(0, len(scores), batch_size):
        batch = neighbors.select(slice(start, start + batch_size))
        ranks = count_rows_in_balls(context, neighbors, batch.points, np.nextafter(batch.distances, -1))
        scores[batch.ids] = ranks.mean(axis=1)
    return Scores(scores, neighbors=neighbors)
