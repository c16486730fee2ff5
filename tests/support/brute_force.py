"""Brute-force reference implementations, independent of the engine."""

import numpy as np


def compute_spread(column, scale):
    """Return the divisor of a column's differences, or 1 if it is constant."""
    column = column - np.sort(column)[len(column) // 2]
    deviation = column.std()
    if scale == "none" or not deviation:
        return 1.0
    if scale == "minmax":
        return np.ptp(column)
    if scale == "robust":
        return np.subtract(*np.percentile(column, [75, 25])) or deviation
    if scale == "auto":
        counts = np.unique(column, return_counts=True)[1]
        if len(counts) == 2:
            is_spike = counts.min() <= max(len(column) // 100, 1) and np.ptp(column) not in (1, 2)
            return deviation if is_spike else np.ptp(column) / 2
        low, high = np.percentile(column, [1, 99])
        clipped = column.clip(low, high).std()
        if low < high and deviation > 3 * clipped:
            return clipped
    return deviation


def compute_weights(rows, scale):
    return np.array([1 / compute_spread(column, scale) for column in rows.T])


def compute_distances(queries, rows, weights, caps=None):
    """Return the distance matrix. A column in which a query is NaN is skipped for that query."""
    squares = np.zeros((len(queries), len(rows)))
    for j, weight in enumerate(weights):
        differences = np.abs(queries[:, j, None] - rows[:, j]) * weight
        squares += np.nan_to_num(np.minimum(differences, np.inf if caps is None else caps[j])) ** 2
    return np.sqrt(squares)


def argsort_rows(rows):
    """Return the lexicographic order of `rows`, with ties by position."""
    return np.lexsort(rows.T[::-1])


def find_nearest(rows, k, weights, caps=None, queries=None):
    """Return the k nearest other rows of each row, or the k nearest rows of each query, and their distances."""
    order = argsort_rows(rows)
    matrix = compute_distances(rows if queries is None else queries, rows[order], weights, caps)
    if queries is None:
        matrix[order, np.arange(len(rows))] = np.inf
    indices = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return order[indices], np.take_along_axis(matrix, indices, axis=1)


def compute_mst_edges(points, weights, caps=None):
    """Return the MST edge lengths in the order of Prim's algorithm from points[0], with ties by index."""
    matrix = compute_distances(points, points, np.where(np.isnan(points[0]), 0, weights), caps)
    matrix[0] = compute_distances(points[:1], points, weights, caps)
    distances, remaining, edges = matrix[0], list(range(1, len(points))), []
    while remaining:
        nearest = min(remaining, key=distances.__getitem__)
        edges.append(distances[nearest])
        remaining.remove(nearest)
        distances = np.minimum(distances, matrix[nearest])
    return np.array(edges)


def compute_scores(method, rows, k, weights, caps=None, queries=None):
    """Return the scores of mst, mst_local, knn or knn_mean, and the mean neighbor distances."""
    neighbors, distances = find_nearest(rows, k, weights, caps, queries)
    means = distances.mean(axis=1)
    if method in ("knn", "knn_mean"):
        return distances[:, -1] if method == "knn" else means, means
    points = rows if queries is None else queries
    trees = [
        compute_mst_edges(np.vstack([p, rows[ids]]), weights, caps)
        for p, ids in zip(points, neighbors, strict=True)
    ]
    if method == "mst":
        return np.array([edges.max() for edges in trees]), means
    return np.array([edges.max() / edges[edges > 0].min() if edges.any() else 1.0 for edges in trees]), means


def compute_rank_order(rows, scores, means):
    """Return the row positions by descending score."""
    return np.lexsort([*rows.T[::-1], -means, -scores])
