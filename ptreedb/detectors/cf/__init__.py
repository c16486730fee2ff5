"""CF: a row is an outlier if it is far from every large cluster, relative to that cluster's spacing.

Uniformly filled Z-order cells merge into `regions`. Each cell of a region is represented by one of the `probes`, which
are linked into `clusters`. The `assignment` to probes of large clusters prunes most rows without a search. The rest
are searched against those probes only, so the rows of a distant group cannot mask each other. The result does not
depend on the row order.

After Ren, Rahal and Perrizo, "A vertical outlier detection algorithm with clusters as by-product", ICTAI 2004.
docs/cf.md lists the differences.
"""

import numpy as np

from ptreedb.detectors.cf.assignment import NEAREST_PROBE_COUNT, ProbeAssignments, assign_probes
from ptreedb.detectors.cf.clusters import Clusters, find_clusters
from ptreedb.detectors.cf.components import group_outliers
from ptreedb.detectors.cf.output import BOUNDARY, MERGED, OUTLIER, PRUNED, Classification, build_scores
from ptreedb.detectors.cf.probes import Probes, compute_row_means, select_probes
from ptreedb.detectors.cf.regions import Grid, build_grid, merge_cells
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.search.metric import MAX_FLOAT

COVERAGE_RADIUS = 1.5  # In spacings.
SPREAD_WEIGHT = 1 / 3
SATURATING_DUPLICATE_COUNT = 16  # A pruned row with this many duplicates scores 0.


@np.errstate(over="ignore")
def detect(context: DetectorContext) -> Scores:
    parameters, workers = context.parameters, context.workers
    grid = build_grid(context.tree, workers)
    varying_count = np.count_nonzero(context.tree.nodes.low[0] < context.tree.nodes.high[0])
    # Distances concentrate as d grows.
    distance_factor = parameters.distance_factor or 1.5 + 2 / varying_count
    probes = select_probes(context, grid, merge_cells(grid, parameters.delta))

    assignments = assign_probes(grid, probes, workers)
    coverage_radii = min(COVERAGE_RADIUS, distance_factor) * probes.spacings
    is_covered = assignments.distances <= coverage_radii.take(assignments.probes)
    covered_counts = np.bincount(assignments.probes, grid.counts * is_covered)
    clusters = find_clusters(grid, probes, covered_counts, parameters.size_factor)

    is_pruned = is_covered & clusters.is_normal.take(assignments.probes)
    candidates = np.flatnonzero(~is_pruned)
    spacings = _reassign_exactly(probes, clusters, candidates, assignments)
    ratios = assignments.distances[candidates] / spacings
    is_outlier = ratios > distance_factor
    outliers = candidates[is_outlier]

    scores = _compute_inlier_scores(grid, probes, assignments, is_pruned)
    scores[outliers] = ratios[is_outlier]
    statuses, groups = np.full(len(scores), PRUNED, np.int8), np.zeros(len(scores), np.int32)
    statuses[candidates] = np.select([is_outlier, ratios > 1], [OUTLIER, BOUNDARY], MERGED)
    groups[outliers] = group_outliers(grid, outliers, distance_factor * spacings[is_outlier], workers)
    return build_scores(grid, probes, clusters, Classification(scores, statuses, assignments.probes, groups))


def _reassign_exactly(
    probes: Probes, clusters: Clusters, points: np.ndarray, assignments: ProbeAssignments
) -> np.ndarray:
    """Assign `points` to their nearest probes in normal clusters, and return the mean spacing of those probes."""
    if not len(points):
        return np.empty(0)
    normal = np.flatnonzero(clusters.is_normal)
    neighbors = probes.subset.select(normal).find_nearest(points, NEAREST_PROBE_COUNT)
    assignments.probes[points] = normal[neighbors.indices[:, 0]]
    assignments.distances[points] = neighbors.distances[:, 0]
    assignments.mean_distances[points] = compute_row_means(neighbors.distances)
    return compute_row_means(clusters.edge_spacings[normal].take(neighbors.indices))


def _compute_inlier_scores(
    grid: Grid, probes: Probes, assignments: ProbeAssignments, is_pruned: np.ndarray
) -> np.ndarray:
    """Return scores in [0, 1], from the distance to the nearest probes and the spread around the assigned probe."""
    probe_distances = probes.neighbors.distances
    k = probe_distances.shape[1]
    spreads = probe_distances[:, (k - 1) // 2] * SPREAD_WEIGHT if k else np.zeros(1)
    distances = np.minimum(assignments.mean_distances + spreads.take(assignments.probes), MAX_FLOAT / 2)
    if grid.row_offsets[-1] > len(distances):  # A pruned row's duplicates are its nearest neighbors.
        distances *= np.maximum(1 - (grid.counts - 1) * is_pruned / SATURATING_DUPLICATE_COUNT, 0)
    return distances / (distances + probes.median_spacing)
