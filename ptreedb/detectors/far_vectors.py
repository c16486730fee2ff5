"""The far-row evidence of one vector column: the distance of a unit vector from a pool of sampled ones.

On unit vectors the Euclidean distance is sqrt(2 - 2 cos), so it orders neighbors as the cosine distance does. As in
`far_rows`, a row's neighbors are the nearest of each of k parts of the pool. Each `per` group has its own pool, and its
distances are relative to their median.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.robust import compute_group_medians, compute_spread, get_quantile
from ptreedb.detectors.context.sampling import Sample, find_keys
from ptreedb.detectors.context.tails import fit_tail
from ptreedb.detectors.far_rows import GROUP_PRIOR, POOL_ROWS, Normalizer, PointSets

DEFAULT_NEIGHBOR_COUNT = 10
MIN_TAIL_SHAPE = 0.1
MIN_DISTANCE = 1e-5  # Exceeds the float32 rounding error of unit vectors.


class VectorScores(NamedTuple):
    scores: np.ndarray  # float64[n]: in standard deviations from a typical row; -inf without neighbors
    odds: np.ndarray  # float64[n]: the reciprocal of the tail probability of the distance


class FarVectorModel:
    """Fitted on a `sample` of unit vectors, in which one of the `group_count` `groups` has two rows or more.

    In the methods, `vectors` is float64[dimension, n], with NaN for a row that has no direction. A group of -1 is
    unknown. `positions` are those of `Sample.lookup`.
    """

    def __init__(self, sample: Sample, groups: np.ndarray, group_count: int, k: int | None) -> None:
        order = groups.argsort(kind="stable")
        self.members = np.split(order, groups[order].searchsorted(np.arange(1, group_count)))
        self.pools = [members[:POOL_ROWS] for members in self.members]
        self.k, self.positions = k, sample.positions
        self.points = sample.values.T.astype(np.float32, order="C")

        rows = np.concatenate([pool for pool in self.pools if len(pool) > 1])
        groups = groups[rows]
        distances = self._compute_distances(sample.values[:, rows], groups, sample.positions[rows])
        sizes = np.bincount(groups, minlength=group_count)
        totals = sizes * compute_group_medians(distances, groups, group_count)
        self.units = (totals + GROUP_PRIOR * np.median(distances)) / (sizes + GROUP_PRIOR)
        ratios = distances / self.units[groups]
        self.normalizer = Normalizer.from_distances(ratios)
        self.base_ratio = get_quantile(np.sort(ratios), 0.25)
        self.excess_unit = compute_spread(ratios - self.base_ratio) or 1.0
        self.tail = fit_tail(self._compute_excess(ratios), MIN_TAIL_SHAPE)

    def score_vectors(self, vectors: np.ndarray, groups: np.ndarray, positions: np.ndarray) -> VectorScores:
        ratios = self._compute_distances(vectors, groups, positions) / self.units[groups]
        scores = np.nan_to_num(self.normalizer.compute_scores(ratios), nan=-np.inf)
        return VectorScores(scores, self.tail.compute_odds(self._compute_excess(ratios)))

    def find_nearest(self, vector: np.ndarray, group: int, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the other distinct vectors of `group`, nearest first, and their cosine distances."""
        members = self.members[group]
        members = members[(self.positions[members] == members) & (members != position)]
        differences = self.points[members] - vector.astype(np.float32)
        distances = np.einsum("ij,ij->i", differences, differences).astype(np.float64) / 2
        order = distances.argsort(kind="stable")
        return members[order], distances[order]

    def _compute_distances(
        self, vectors: np.ndarray, groups: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """Return the mean distance to the neighbors, or NaN if there are none."""
        distances = np.full(len(groups), np.nan)
        indexes = np.flatnonzero(~np.isnan(vectors[0]) & (groups >= 0))
        indexes = indexes[groups[indexes].argsort(kind="stable")]
        present, starts = np.unique(groups[indexes], return_index=True)
        for group, rows in zip(present, np.split(indexes, starts)[1:], strict=True):
            pool = self.pools[group]
            if k := min(self.k or min(DEFAULT_NEIGHBOR_COUNT, len(pool) // 4 + 1), len(pool) // 2):
                members = np.arange(len(pool) // k * k).reshape(k, -1)
                ones = np.ones(len(vectors), np.float32)
                parts = PointSets(members, self.points[pool], ones, ones * np.inf)
                queries = vectors[:, rows].astype(np.float32, order="C")
                distances[rows] = parts.find_nearest(queries, find_keys(pool, positions[rows]))[0]
        return np.maximum(distances, MIN_DISTANCE)

    def _compute_excess(self, ratios: np.ndarray) -> np.ndarray:
        return np.maximum(ratios - self.base_ratio, 0) / self.excess_unit
