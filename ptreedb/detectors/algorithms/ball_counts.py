"""Range counts around indexed points. A ball is counted from its center's neighbor list if that list covers it."""

import numpy as np

from ptreedb.detectors.interface import DetectorContext
from ptreedb.runtime.jit import kernel
from ptreedb.search.knn_kernel import Neighbors

DISTANCES_PER_CACHE_LINE = 8
BALLS_PER_TASK = 1 << 15
MAX_BALLS_PER_CALL = 1 << 20  # Callers batch their balls, so that memory stays linear in the row count.


def count_rows_in_balls(
    context: DetectorContext, nearest_rows: Neighbors, centers: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """Return the number of rows within radii[i] of point centers[i], including the center's rows.

    `nearest_rows` has the lists of all indexed points. A ball with a negative radius is empty.
    """
    shape, centers, radii = centers.shape, centers.ravel(), radii.ravel()
    counts = np.empty(len(centers), np.int64)
    context.workers.map_ranges(
        lambda a, b: _count_from_lists(nearest_rows.distances, centers[a:b], radii[a:b], counts[a:b]),
        len(counts),
        BALLS_PER_TASK,
    )
    uncovered = np.flatnonzero(counts > nearest_rows.distances.shape[1])
    counts[uncovered] = context.index.count_rows_within(
        context.index.self_queries, centers[uncovered], radii[uncovered], context.workers
    )
    return counts.reshape(shape)


@kernel
def _count_from_lists(
    distances: np.ndarray, centers: np.ndarray, radii: np.ndarray, counts: np.ndarray
) -> None:
    """Count each ball's center and its neighbors in `distances` (float64[n, k]). A count of k + 1 is a lower bound."""
    k = distances.shape[1]
    for ball in range(len(counts)):
        center_distances, radius, count = distances[centers[ball]], radii[ball], 1
        stop = DISTANCES_PER_CACHE_LINE  # Lists are read in random order, so each line is a cache miss.
        while stop < k and center_distances[stop - 1] <= radius:
            stop += DISTANCES_PER_CACHE_LINE
        for i in range(min(stop, k)):
            count += center_distances[i] <= radius
        counts[ball] = 0 if radius < 0 else count
