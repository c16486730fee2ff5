"""Reference implementations of the detectors on a full distance matrix. Each is named after its method."""

import math
from fractions import Fraction
from itertools import combinations

import numpy as np
from scipy.sparse.csgraph import connected_components

from tests.support import brute_force


class DistinctPoints:
    """The distinct points of `rows` in value order, with their row counts and neighbors."""

    def __init__(self, rows, k, weights, caps=None):
        self.points, self.inverse, self.counts = np.unique(
            rows, axis=0, return_inverse=True, return_counts=True
        )
        self.k, self.weights, self.caps = k, weights, caps
        self.neighbors, self.distances = brute_force.find_nearest(
            self.points, min(k, len(self.points) - 1), weights, caps
        )
        self.k_distances = self.distances[:, -1]
        self.self_lists = list(zip(self.points, self.neighbors, self.distances, self.counts - 1, strict=True))

    def get_lists(self, queries):
        """Return (values, neighbors, distances, duplicate count) for each point or query."""
        if queries is None:
            return self.self_lists
        lists = brute_force.find_nearest(
            self.points, min(self.k, len(self.points)), self.weights, self.caps, queries
        )
        return list(zip(queries, *lists, [0] * len(queries), strict=True))

    def average(self, neighbors, values, duplicate_count, duplicate_value):
        return np.mean([*np.repeat(values, self.counts[neighbors]), *[duplicate_value] * duplicate_count])

    def compute_scores(self, compute_ratio, queries=None):
        values = [
            1.0
            if duplicate_count + self.counts[neighbors][distances == 0].sum() >= self.k
            else compute_ratio(p, neighbors, distances, duplicate_count)
            for p, neighbors, distances, duplicate_count in self.get_lists(queries)
        ]
        return np.array(values)[self.inverse] if queries is None else np.array(values)


def lof(rows, k, weights, caps=None, queries=None):
    table = DistinctPoints(rows, k, weights, caps)

    def compute_density(_, neighbors, distances, duplicate_count):
        return 1 / table.average(
            neighbors, np.maximum(table.k_distances[neighbors], distances), duplicate_count, distances[-1]
        )

    densities = np.array([compute_density(*entry) for entry in table.self_lists])

    def compute_ratio(p, neighbors, distances, duplicate_count):
        value = compute_density(p, neighbors, distances, duplicate_count)
        return table.average(neighbors, densities[neighbors], duplicate_count, value) / value

    return table.compute_scores(compute_ratio, queries)


def cof(rows, k, weights, caps=None, queries=None):
    table = DistinctPoints(rows, k, weights, caps)

    def compute_chain(p, neighbors):
        edges = brute_force.compute_mst_edges(np.vstack([p, table.points[neighbors]]), weights, caps)
        k = len(edges)
        return sum(edge * 2 * (k + 1 - i) / (k * (k + 1)) for i, edge in enumerate(edges, 1))

    chains = np.array([compute_chain(p, neighbors) for p, neighbors, _, _ in table.self_lists])

    def compute_ratio(p, neighbors, _, duplicate_count):
        value = compute_chain(p, neighbors)
        return value / table.average(neighbors, chains[neighbors], duplicate_count, value)

    return table.compute_scores(compute_ratio, queries)


def ldof(rows, k, weights, caps=None, queries=None):
    table = DistinctPoints(rows, k, weights, caps)

    def compute_ratio(p, neighbors, distances, duplicate_count):
        matrix = brute_force.compute_distances(
            table.points[neighbors], table.points[neighbors], weights * ~np.isnan(p), caps
        )
        return (
            table.average(neighbors, distances, duplicate_count, 0)
            / matrix[np.triu_indices(len(neighbors), 1)].mean()
        )

    return table.compute_scores(compute_ratio, queries)


def inflo(rows, k, weights, caps=None):
    table = DistinctPoints(rows, k, weights, caps)

    def compute_ratio(p, neighbors, distances, duplicate_count):
        (index,) = np.flatnonzero((table.points == p).all(axis=1))
        influencers = np.union1d(neighbors, np.flatnonzero((table.neighbors == index).any(axis=1)))
        return (
            table.average(influencers, 1 / table.k_distances[influencers], duplicate_count, 1 / distances[-1])
            * distances[-1]
        )

    return table.compute_scores(compute_ratio)


def mst_lof(rows, k, weights, caps=None):
    table = DistinctPoints(rows, k, weights, caps)
    n = len(table.points)
    edges = sorted(
        (length, p, o)
        for p in range(n)
        for o, length in zip(table.neighbors[p], table.distances[p], strict=True)
    )
    components, forest = np.arange(n), []
    for length, p, o in edges:
        if components[p] != components[o]:
            components[components == components[p]] = components[o]
            forest.append((length, p, o))
    retained = forest[: len(forest) - math.ceil(len(forest) / 20)]
    links = np.zeros((n, n))
    for length, p, o in forest:
        links[p, o] = bool(retained) and length <= retained[-1][0]
    components = connected_components(links, directed=False)[1][table.inverse]
    return np.where(np.bincount(components)[components] <= k, lof(rows, k, weights, caps), 0)


def distance(rows, k, weights, caps=None, queries=None, radius=None):
    radius = (
        np.median(brute_force.find_nearest(rows, k, weights, caps)[1][:, -1]) if radius is None else radius
    )
    farther = (
        brute_force.compute_distances(rows if queries is None else queries, rows, weights, caps) > radius
    )
    return farther.sum(axis=1) / (len(rows) - (queries is None))


def rbda(rows, k, weights, caps=None):
    matrix, (neighbors, _) = (
        brute_force.compute_distances(rows, rows, weights, caps),
        brute_force.find_nearest(rows, k, weights, caps),
    )
    return np.array(
        [np.mean([(matrix[o] < matrix[o, p]).sum() for o in neighbors[p]]) for p in range(len(rows))]
    )


def loci(rows, k, weights, caps=None):
    matrix = brute_force.compute_distances(rows, rows, weights, caps)

    def compute_score(p, rank):
        radius = np.sort(matrix[p])[min(rank, len(rows) - 1)]
        counts = (matrix[matrix[p] <= radius] <= radius / 2).sum(axis=1)
        mdef, sigma = 1 - (matrix[p] <= radius / 2).sum() / counts.mean(), counts.std() / counts.mean()
        return mdef / sigma if sigma else 0.0

    return np.array([max(compute_score(p, rank) for rank in (k, 2 * k, 4 * k)) for p in range(len(rows))])


def sample(rows, _, weights, caps=None, queries=None, seed=0):
    rng, ordered, n = np.random.default_rng(seed), rows[brute_force.argsort_rows(rows)], len(rows)
    samples = [ordered[rng.choice(n, min(16, n // 2), replace=False)] for _ in range(32)]
    points = rows if queries is None else queries
    return np.mean(
        [brute_force.compute_distances(points, drawn, weights, caps).min(axis=1) for drawn in samples], axis=0
    )


def pbod(rows, ranges=5, dimensions=2):
    n, range_ids = len(rows), np.full(rows.shape, -1)
    for column, out in zip(rows.T, range_ids.T, strict=True):
        present = column[~np.isnan(column)]
        for value in np.unique(present):
            middle = Fraction(int((present < value).sum() + (present <= value).sum()), 2 * len(present))
            out[column == value] = int(middle * ranges)

    def compute_sparsity(row, columns):
        inside = range_ids[:, columns] == range_ids[row, columns]
        f = inside.mean(axis=0).prod()
        return (inside.all(axis=1).sum() - n * f) / math.sqrt(n * f * (1 - f)) if f < 1 else 0

    cubes = [combinations(np.flatnonzero(row >= 0), dimensions) for row in range_ids]
    return np.array(
        [-min((compute_sparsity(row, list(c)) for c in cubes[row]), default=0) for row in range(n)]
    )


def compute_sweep_scores(method, rows, k, weights, som=-1):
    """Return each row's highest score, its first k and its SOM, or NaN if no k passes the filter."""
    neighbors, best = brute_force.find_nearest(rows, k, weights)[0], []
    for p, ids in zip(rows, neighbors, strict=True):
        passed = []
        for i in range(2, k + 1):
            edges = brute_force.compute_mst_edges(np.vstack([p, rows[ids[:i]]]), weights)
            spread = edges.std() / edges.mean() if edges.any() else 0
            local = edges.max() / edges[edges > 0].min() if edges.any() else 1
            if spread > som:
                passed.append((edges.max() if method == "mst" else local, i, spread))
        best.append(max(passed, key=lambda entry: entry[0], default=[np.nan] * 3))
    return np.array(best).T
