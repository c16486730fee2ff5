"""How far a row is from the others, measured against a pool of sample rows, in time linear in the rows.

The score follows `ensemble`. A row's remoteness is its distance to the nearest row of small draws from the pool,
in a metric in which no one column can dominate. It is averaged with the remoteness of the row's neighbors, so that
an outlying member of an ordinary cluster ranks below a member of an unusual one. An isolation forest contributes
half of that, and runs on the pool alone. The distance to the neighbors counts instead if it scores higher.

The pool is split into k parts, and a row's neighbors are the nearest row of each part. That needs no sorting, and
estimates the same density as the k nearest. A pool row is never its own neighbor. A row's NULL columns are left out of
its distances, and a pool row has the median there.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.detectors.algorithms.isolation_forest import IsolationForest
from ptreedb.detectors.algorithms.sampling import QueryBatches
from ptreedb.detectors.context.encoding import Encoder, Rows
from ptreedb.detectors.context.findings import Finding, Reason, get_value
from ptreedb.detectors.context.robust import compute_group_medians, compute_spread, get_quantile
from ptreedb.detectors.context.tails import fit_tail
from ptreedb.runtime import simd
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.simd import WIDE_LANES
from ptreedb.runtime.threads import ThreadPool

MIN_ROWS, MIN_CALIBRATION_ROWS = 4, 2048
# Scoring a row takes time proportional to the pool, so a large table has a smaller one.
POOL_ROWS, LARGE_TABLE_POOL_ROWS, MAX_SMALL_TABLE_ROWS = 2048, 1024, 16_384
POOL_INDEXES = np.arange(1 << simd.TAG_BITS, dtype=np.int32)  # No pool is larger.
GROUP_PRIOR = 3  # in rows
# The least tail shape where the widest column's range is 9 and 18 deviations. A Gaussian has about 8.
MIN_TAIL_SHAPES = 0.1, 0.32
DEFAULT_NEIGHBOR_COUNT = 20
DRAW_COUNT, DRAW_ROWS = 32, 16
POOL_DRAW_COUNT = 128  # The pool is scored once, so its scores can have less sampling error.
NEIGHBOR_WEIGHT = 2 / 3
DISTANCE_WEIGHT = 0.4
CENTRAL_FRACTION = 0.65
MAX_DEVIATIONS = 4.0
MAX_RANGE = 64.0  # in deviations
MAX_COORDINATE = 1e15  # Sums of squares stay finite in float32.


class PointSets(NamedTuple):
    """Equally large sets of pool rows, and a metric: sqrt(sum(min(weight * |difference|, cap) ** 2))."""

    members: np.ndarray  # int64[set_count, size]: indexes into the pool
    points: np.ndarray  # float32[pool_size, d], weighted
    weights: np.ndarray  # float32[d]
    squared_caps: np.ndarray  # float32[d]

    @classmethod
    def from_pool(
        cls, pool: np.ndarray, members: np.ndarray, weights: np.ndarray, caps: np.ndarray
    ) -> PointSets:
        weights = weights.astype(np.float32)
        return cls(
            members, np.ascontiguousarray(pool.T * weights), weights, np.square(caps).astype(np.float32)
        )

    def find_nearest(self, queries: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's mean distance to the sets, and its nearest pool row in each: int32[set_count, n]."""
        distances, nearest = np.zeros(len(positions)), np.empty((len(self.members), len(positions)), np.int32)
        _find_nearest(
            self,
            queries,
            positions,
            simd.allocate_aligned((len(queries) + 1) * WIDE_LANES),
            distances,
            nearest,
        )
        return distances, nearest


class Normalizer(NamedTuple):
    """Standardizes the logarithm of a distance plus the typical distance."""

    offset: float
    median: float
    deviation: float

    @classmethod
    def from_distances(cls, distances: np.ndarray) -> Normalizer:
        offset = get_quantile(np.sort(distances), 0.5) or float(distances.mean()) or 1.0
        logs = np.log(distances + offset)
        return cls(offset, get_quantile(np.sort(logs), 0.5), float(_compute_deviations(logs[None])[0]) or 1.0)

    def compute_scores(self, distances: np.ndarray) -> np.ndarray:
        return (np.log(distances + self.offset) - self.median) / self.deviation


class FarScores(NamedTuple):
    scores: np.ndarray  # float64[n]: about 0 for a typical row, in standard deviations
    odds: np.ndarray  # float64[n]: the reciprocal of the tail probability of the distance to the neighbors
    points: np.ndarray  # float32[d, n]
    neighbors: np.ndarray  # int32[k, n]
    is_isolated: np.ndarray  # bool[n]: whether that distance, and not remoteness, decides the score


class FarRowModel:
    """Fitted on the `columns` of `sample`, which has at least MIN_ROWS rows.

    Each `group` is scaled separately. `k` is at most half the pool. `scale` is as in `outliers`.
    """

    def __init__(
        self,
        encoder: Encoder,
        sample: Rows,
        columns: list[int],
        group: int | None,
        k: int | None,
        scale: str,
    ) -> None:
        self.encoder, self.columns, self.group = encoder, np.array(columns), group
        max_pool_size = POOL_ROWS if encoder.row_count <= MAX_SMALL_TABLE_ROWS else LARGE_TABLE_POOL_ROWS
        features = sample.features[2 * self.columns]
        self.centers, self.units = np.zeros((len(columns), 1)), np.ones((len(columns), 1))
        if group is not None:
            statistics = [
                _fit_group_scales(row, sample.codes[group], encoder.code_counts[group]) for row in features
            ]
            self.centers, self.units = np.array(statistics).transpose(1, 0, 2)
        calibration_count = max(MIN_CALIBRATION_ROWS, encoder.row_count // 16)
        points = np.nan_to_num(self._locate_rows(sample))
        deviations = _compute_deviations(points[:, :calibration_count].astype(np.float64))
        deviations[deviations == 0] = 1
        max_range = (np.ptp(points, axis=1) / deviations).max()
        self.units, sample = self.units * deviations[:, None], sample.take_prefix(calibration_count)
        queries = self._locate_rows(sample)
        points = np.nan_to_num(queries)
        self.pool = points[:, :max_pool_size].copy()

        pool_size = self.pool.shape[1]
        k = min(k or min(DEFAULT_NEIGHBOR_COUNT, pool_size // 4), pool_size // 2)
        weights = 1 / self._compute_divisors(points.astype(np.float64), scale)
        parts = np.arange(pool_size // k * k).reshape(k, -1)
        self.parts = PointSets.from_pool(
            self.pool, parts, weights / weights.max(), np.full(len(columns), np.inf)
        )
        weights = 1 / np.ptp(points, axis=1).clip(1, MAX_RANGE)
        draws = PointSets.from_pool(self.pool, _draw_samples(pool_size), weights, MAX_DEVIATIONS * weights)
        # Draw again from the least remote rows, so that the members of an unusual cluster do not hide each other.
        order = draws.find_nearest(self.pool, sample.positions[:pool_size])[0].argsort(kind="stable")
        central_rows = np.sort(order[: max(int(CENTRAL_FRACTION * pool_size), MIN_ROWS)])
        draws = draws._replace(members=central_rows[_draw_samples(len(central_rows))])
        self.draws = draws._replace(members=draws.members[:DRAW_COUNT])

        remoteness = draws.find_nearest(self.pool, sample.positions[:pool_size])[0]
        self.remoteness_normalizer = Normalizer.from_distances(remoteness)
        self.pool_remoteness = (
            self.remoteness_normalizer.compute_scores(remoteness) + _compute_isolation(self.pool)
        ) / 2
        distances = self.parts.find_nearest(queries, sample.positions)[0]
        self.distance_normalizer = Normalizer.from_distances(distances)
        # Distances concentrate in many dimensions, so the tail is fitted to their excess over the lower quartile.
        self.base_distance = get_quantile(np.sort(distances), 0.25)
        self.distance_unit = compute_spread(distances - self.base_distance) or 1.0
        min_shape = float(np.interp(max_range, (9, 18), MIN_TAIL_SHAPES))
        self.tail = fit_tail(self._compute_excess(distances), min_shape)

    def score_rows(self, rows: Rows) -> FarScores:
        points = self._locate_rows(rows)
        remoteness = self.remoteness_normalizer.compute_scores(
            self.draws.find_nearest(points, rows.positions)[0]
        )
        distances, neighbors = self.parts.find_nearest(points, rows.positions)
        neighbor_remoteness = sum(self.pool_remoteness.take(neighbors)) / len(neighbors)
        remoteness = (1 - NEIGHBOR_WEIGHT) * remoteness + NEIGHBOR_WEIGHT * neighbor_remoteness
        isolation = self.distance_normalizer.compute_scores(distances)
        scores = np.maximum(remoteness, DISTANCE_WEIGHT * isolation)
        odds = self.tail.compute_odds(self._compute_excess(distances))
        return FarScores(scores, odds, points, neighbors, isolation > 2 * remoteness)

    def choose_columns(self, far: FarScores, indexes: np.ndarray) -> np.ndarray:
        """Return the column in which each of the rows `indexes` differs most from the rows it is compared with."""
        means = sum(self.pool.T.take(self._get_compared_rows(far, indexes), axis=0)) / len(far.neighbors)
        differences = np.abs((far.points.T[indexes] - means) * self.parts.weights)
        return self.columns[np.nan_to_num(differences, nan=-1).argmax(axis=1)]

    def explain_rows(self, rows: Rows, far: FarScores, indexes: np.ndarray) -> list[Finding]:
        findings, compared_rows = [], self._get_compared_rows(far, indexes).T
        for row, column, compared in zip(
            indexes, self.choose_columns(far, indexes).tolist(), compared_rows, strict=True
        ):
            axis, group = (
                self.columns.searchsorted(column),
                0 if self.group is None else rows.codes[self.group, row],
            )
            ordered = np.sort(self.pool[axis, compared]) * self.units[axis, group] + self.centers[axis, group]
            bounds = np.array([get_quantile(ordered, fraction) for fraction in (0.5, 0.05, 0.95)])
            values = self.encoder.get_linear_transform(column).invert(bounds).tolist()
            reason = Reason.FAR_ROW if far.is_isolated[row] else Reason.FAR_GROUP
            finding = Finding(
                column, reason, get_value(rows, column, row), *self.encoder.round_bounds(column, *values)
            )
            findings.append(finding._replace(evidence=float(np.log(far.odds[row]))))
        return findings

    def _get_compared_rows(self, far: FarScores, indexes: np.ndarray) -> np.ndarray:
        """Return int[k, len(indexes)]: the neighbors or, for a member of a remote group, random pool rows."""
        return np.where(far.is_isolated[indexes], far.neighbors[:, indexes], self.parts.members[:, :1])

    def _locate_rows(self, rows: Rows) -> np.ndarray:
        groups = slice(None) if self.group is None else rows.codes[self.group]
        points = (rows.features[2 * self.columns] - self.centers[:, groups]) / self.units[:, groups]
        return points.clip(-MAX_COORDINATE, MAX_COORDINATE, out=points).astype(np.float32, order="C")

    def _compute_excess(self, distances: np.ndarray) -> np.ndarray:
        return np.maximum(distances - self.base_distance, 0) / self.distance_unit

    def _compute_divisors(self, points: np.ndarray, scale: str) -> np.ndarray:
        """Return what `scale` divides each coordinate by. A coordinate's clipped deviation is 1."""
        deviations, ranges = points.std(axis=1), np.ptp(points, axis=1)
        match scale:
            case "none":
                units = [self.encoder.get_linear_transform(column).scale for column in self.columns]
                divisors = 1 / np.maximum(np.divide(units, max(units)) * self.units.mean(axis=1), 1e-30)
            case "minmax":
                divisors = ranges
            case "standard":
                divisors = deviations
            case "robust":
                quartile_ranges = np.subtract(*np.quantile(points, [0.75, 0.25], axis=1))
                divisors = np.where(quartile_ranges > 0, quartile_ranges, deviations)
            case _:
                is_binary = [column in self.encoder.binaries for column in self.columns]
                divisors = np.where(is_binary, ranges / 2, np.where(deviations > 3, 1, deviations))
        return np.where(divisors > 0, divisors, 1)


def _fit_group_scales(
    features: np.ndarray, groups: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's median, and its median absolute deviation shrunk toward the table's."""
    features, groups = features[~np.isnan(features)], groups[~np.isnan(features)]
    centers, sizes = (
        compute_group_medians(features, groups, group_count),
        np.bincount(groups, minlength=group_count),
    )
    deviations = np.abs(features - centers[groups])
    totals = sizes * compute_group_medians(deviations, groups, group_count)
    return centers, (totals + GROUP_PRIOR * (compute_spread(deviations) or 1.0)) / (sizes + GROUP_PRIOR)


def _compute_isolation(pool: np.ndarray) -> np.ndarray:
    """Return how soon an isolation forest separates each pool row, as a standard score."""
    pool, pool_size = pool.astype(np.float64), pool.shape[1]
    forest = IsolationForest.fit(pool, np.arange(len(pool)), np.random.default_rng(0))
    batches = QueryBatches(pool, np.append(np.arange(0, pool_size, WIDE_LANES), pool_size))
    isolation = np.exp2(-forest.compute_mean_depths(batches, ThreadPool(threads=1)) / 2)
    return (isolation - np.median(isolation)) / (isolation.std() or 1.0)


def _draw_samples(pool_size: int) -> np.ndarray:
    """Return int64[POOL_DRAW_COUNT, size], in which each pool row appears about equally often."""
    random, size = np.random.default_rng(0), min(DRAW_ROWS, pool_size // 2)
    draws_per_shuffle = pool_size // size
    shuffles = (random.permutation(pool_size) for _ in range(-(-POOL_DRAW_COUNT // draws_per_shuffle)))
    rows = np.concatenate([order[: draws_per_shuffle * size] for order in shuffles])
    return rows.reshape(-1, size)[:POOL_DRAW_COUNT]


def _compute_deviations(columns: np.ndarray) -> np.ndarray:
    """Return each row's standard deviation, once clipped to its 1st and 99th percentiles if those differ."""
    ordered, rank = np.sort(columns), -(-columns.shape[1] // 100) * (columns.shape[1] > 3)
    low, high = ordered[:, [rank]], ordered[:, [-1 - rank]]
    return np.where(low < high, ordered.clip(low, high), ordered).std(axis=1)


@kernel
def _find_nearest(
    sets: PointSets,
    queries: np.ndarray,
    positions: np.ndarray,
    tile: np.ndarray,
    distances: np.ndarray,
    nearest: np.ndarray,
) -> None:
    """Measure WIDE_LANES queries at a time. `tile` is scratch space for their coordinates and one result.

    The low bits of a squared distance are replaced by the pool row's index, so one minimum finds both.
    """
    dimension_count, set_count = len(queries), len(sets.members)
    # For each pool row, the mask of the queries that are that row.
    own_lanes = np.zeros(len(sets.points), np.int64)
    results, is_capped = tile[dimension_count * WIDE_LANES :], sets.squared_caps[0] < np.inf
    result_bits, tags = results.view(np.int32), POOL_INDEXES.view(np.float32)
    for start in range(0, len(positions), WIDE_LANES):
        lane_count, has_nulls = min(WIDE_LANES, len(positions) - start), False
        for j in range(dimension_count):
            simd.store(tile, j * WIDE_LANES, simd.splat(0))
            source, target = queries[j, start:], tile[j * WIDE_LANES :]
            for lane in range(lane_count):
                target[lane] = source[lane] * sets.weights[j]
                has_nulls |= np.isnan(source[lane])
        for lane in range(lane_count):
            if 0 <= positions[start + lane] < len(own_lanes):
                own_lanes[positions[start + lane]] |= 1 << lane
        for index in range(set_count):
            best = simd.splat(np.inf)
            for member in sets.members[index]:
                row, squares = np.uint64(member), simd.splat(0)
                for j in range(dimension_count):
                    differences = simd.subtract(
                        simd.load(tile, j * WIDE_LANES), sets.points[row, np.uint64(j)]
                    )
                    if has_nulls:  # Both extremes of NaN and 0 are 0.
                        differences = simd.add(simd.maximum(differences, 0), simd.minimum(differences, 0))
                    if is_capped:
                        terms = simd.multiply(differences, differences)
                        squares = simd.add(squares, simd.minimum(terms, sets.squared_caps[np.uint64(j)]))
                    else:
                        squares = simd.add_square(squares, differences)
                if own_lanes[row]:
                    squares = simd.select_lanes(own_lanes[row], np.inf, squares)
                best = simd.minimum_by_bits(best, simd.replace_low_bits(squares, tags[row]))
            simd.store(results, 0, best)
            totals, members = distances[start:], nearest[index, start:]
            for lane in range(lane_count):
                members[lane] = result_bits[lane] & (len(POOL_INDEXES) - 1)
            simd.store(results, 0, simd.sqrt(simd.replace_low_bits(best, 0)))
            for lane in range(lane_count):
                totals[lane] += results[lane] * (1 / set_count)
        for lane in range(lane_count):
            if 0 <= positions[start + lane] < len(own_lanes):
                own_lanes[positions[start + lane]] = 0
