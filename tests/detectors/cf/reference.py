"""Reference implementations of CF and two-phase clustering, with recursion and full distance matrices."""

from itertools import combinations, pairwise

import numpy as np
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist


def get_quantile(values, fraction):
    return np.sort(values)[int(fraction * (len(values) - 1))]


def find_regions(sizes, levels, m, delta):
    """Return the regions as ranges of leaf cells, given the cells' root counts and split levels."""
    regions = []

    def is_consistent(start, stop):
        if stop - start == 1:
            return 2 * sizes[start] >= m
        split = start + 1 + np.argmin(levels[start + 1 : stop])
        halves = [(a, b) for a, b in ((start, split), (split, stop)) if is_consistent(a, b)]
        n, lower = sizes[start:stop].sum(), sizes[start:split].sum()
        if len(halves) < 2 or abs(2 * lower - n) > delta * n + n**0.5:
            regions.extend((a, b) for a, b in halves if sizes[a:b].sum() >= m)
        elif levels[split] > max(levels[start], levels[stop]) + 1:
            regions.append((start, stop))
        else:
            return True
        return False

    return [(0, len(sizes))] if is_consistent(0, len(sizes)) else sorted(regions)


def cf(points, offsets, levels, m, delta=0.3, size_factor=0.05):
    """Return the scores, statuses and cluster count for distinct points without ties, in Z-order cells."""
    distance_factor, sizes = 1.5 + 2 / points.shape[1], np.diff(offsets)
    merged = find_regions(sizes, levels, m, delta)
    cells = np.concatenate([np.arange(*region) for region in merged])
    region = np.repeat(np.arange(len(merged)), [stop - start for start, stop in merged])
    off_center = [
        np.linalg.norm(points[a:b] - points[a:b].mean(axis=0), axis=1) for a, b in pairwise(offsets)
    ]
    probes = np.array([offsets[cell] + off_center[cell].argmin() for cell in cells])
    distances = cdist(points, points[probes])
    matrix, neighbors = distances[probes], np.argsort(distances[probes])[:, :21]
    neighbor_distances = np.take_along_axis(matrix, neighbors, axis=1)[:, 1:]

    local_spacing = np.minimum(
        neighbor_distances[:, :5].mean(axis=1), [3.5 * off_center[cell].max() for cell in cells]
    )
    median_spacing = get_quantile(local_spacing, 0.5)
    local_spacing = np.maximum(local_spacing, median_spacing / 2)
    spacing = np.array([get_quantile(local_spacing[region == label], 0.5) for label in region])

    def find_anchor(cell):
        adjacent = [p for p in np.searchsorted(cells, cell) + np.array([-1, 0]) if 0 <= p < len(cells)]
        ends = {p: sorted((cell, cells[p])) for p in adjacent}
        return max(adjacent, key=lambda p: levels[ends[p][0] + 1 : ends[p][1] + 1].min(initial=1 << 30))

    compared = np.full(distances.shape, np.inf)
    for cell, (a, b) in enumerate(pairwise(offsets)):
        compared[a:b, neighbors[find_anchor(cell)]] = distances[a:b, neighbors[find_anchor(cell)]]
    assigned = compared.argmin(axis=1)
    is_covered = compared.min(axis=1) <= 1.5 * spacing[assigned]

    radius = np.minimum(3.5 * spacing, neighbor_distances[:, -1])
    cluster = connected_components(matrix <= np.minimum.outer(radius, radius))[1]
    size, core_size = np.bincount(cluster[assigned[is_covered]]), np.bincount(cluster, sizes[cells])
    large = (core_size > size_factor * size.max()) | (np.arange(len(size)) == size.argmax())
    is_normal = large.copy()
    for small in np.flatnonzero(~large):
        nearest = cluster[large[cluster]][matrix[cluster == small][:, large[cluster]].min(axis=0).argmin()]
        is_normal[small] = core_size[small] > size_factor * size[nearest]

    pruned = is_covered & is_normal[cluster[assigned]]
    compared[~pruned] = np.where(is_normal[cluster], distances[~pruned], np.inf)
    nearest_probes = np.argsort(compared)[:, :3]
    nearest_distances = np.take_along_axis(compared, nearest_probes, axis=1)
    edge = np.maximum(spacing, [get_quantile(local_spacing[cluster == label], 0.9) for label in cluster])
    ratios = np.where(pruned, 0, nearest_distances[:, 0] / edge[nearest_probes].mean(axis=1))
    nearest_distances[pruned & (nearest_distances[:, 0] == 0), 0] = nearest_distances[
        pruned & (nearest_distances[:, 0] == 0), 1
    ]
    sparseness = (
        nearest_distances.mean(axis=1)
        + neighbor_distances[nearest_probes[:, 0], (neighbor_distances.shape[1] - 1) // 2] / 3
    )
    scores = np.where(ratios > distance_factor, ratios, sparseness / (sparseness + median_spacing))
    statuses = np.select(
        [pruned, ratios <= 1, ratios <= distance_factor], ["pruned", "merged", "boundary"], "outlier"
    )
    return scores, statuses, is_normal.sum()


def two_phase(rows, initial_centers, max_centers=32):
    """Return the scores of `rows`, which are in value order, starting from `initial_centers`."""
    centers, labels = list(initial_centers), None

    def find_closest_pair():
        matrix = cdist(centers, centers)
        return min((matrix[pair], pair) for pair in combinations(range(len(centers)), 2))

    for _ in range(10):
        weights, (min_distance, _) = [1] * len(centers), find_closest_pair()
        for row in rows:
            distances = cdist([row], centers)[0]
            if distances.min() <= min_distance:
                weights[distances.argmin()] += 1
                continue
            centers.append(row)
            weights.append(1)
            if len(centers) > max_centers:
                a, b = find_closest_pair()[1]
                centers[a] = np.average([centers[a], centers[b]], axis=0, weights=[weights[a], weights[b]])
                weights[a] += weights[b]
                del centers[b], weights[b]
            min_distance = find_closest_pair()[0]
        previous, labels = labels, np.unique(cdist(rows, centers).argmin(axis=1), return_inverse=True)[1]
        centers = [rows[labels == label].mean(axis=0) for label in range(labels.max() + 1)]
        if previous is not None and np.array_equal(labels[:, None] == labels, previous[:, None] == previous):
            break
    tree = minimum_spanning_tree(cdist(centers, centers)).toarray()
    side = connected_components(tree * (tree < tree.max()), directed=False)[1]
    smaller_side = min((0, 1), key=lambda s: ((side == s).sum(), (side[labels] == s).sum()))
    return np.where(side[labels] == smaller_side, tree.max(), 0)
