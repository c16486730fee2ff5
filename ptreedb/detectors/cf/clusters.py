"""Clusters of probes, and the size test that separates normal clusters from small ones.

The paper compares the sizes of regions, but cell boundaries split one cluster into dozens of regions.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.detectors.cf.components import find_components
from ptreedb.detectors.cf.probes import Probes, compute_group_quantiles
from ptreedb.detectors.cf.regions import Grid

LINK_RADIUS = 3.5  # In spacings.
EDGE_QUANTILE = 0.9


class Clusters(NamedTuple):
    """Each array has one entry for each probe."""

    labels: np.ndarray  # int64: the probe's cluster. Normal clusters come first, by descending size.
    is_normal: np.ndarray  # bool: whether the cluster passes the size test
    edge_spacings: np.ndarray  # float64: the maximum of the probe's spacing and its cluster's EDGE_QUANTILE


def find_clusters(grid: Grid, probes: Probes, covered_counts: np.ndarray, size_factor: float) -> Clusters:
    """Link probes that are mutual neighbors, and test the size of each component."""
    radii = np.minimum(
        LINK_RADIUS * probes.spacings, probes.neighbors.distances[:, -1:].max(axis=1, initial=0)
    )
    labels = find_components(probes.neighbors, radii)
    sizes = np.bincount(labels, covered_counts)
    # The test counts only the rows in a cluster's cells, because an isolated probe can cover many other rows.
    core_sizes = np.bincount(labels, np.diff(grid.row_offsets)[probes.cells])
    is_large = core_sizes > size_factor * sizes.max()
    is_large[sizes.argmax()] = True

    is_normal, is_undecided = is_large.copy(), ~is_large & (core_sizes > size_factor * sizes[is_large].min())
    if is_undecided.any():
        undecided, nearest = _find_nearest_clusters(probes, labels, is_undecided, is_large)
        is_normal[undecided] = core_sizes[undecided] > size_factor * sizes[nearest]

    ranks = np.empty(len(sizes), np.int64)
    ranks[np.argsort(-sizes * is_normal, kind="stable")] = np.arange(len(sizes))
    edge_spacings = compute_group_quantiles(probes.local_spacings, labels, EDGE_QUANTILE)
    return Clusters(ranks[labels], is_normal[labels], np.maximum(probes.spacings, edge_spacings[labels]))


def _find_nearest_clusters(
    probes: Probes, labels: np.ndarray, is_source: np.ndarray, is_target: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the source clusters and, for each, the target cluster with the closest probe."""
    sources, targets = np.flatnonzero(is_source[labels]), np.flatnonzero(is_target[labels])
    neighbors = probes.subset.select(targets).find_nearest(probes.subset.points[sources], 1)
    order = np.argsort(neighbors.distances[:, 0], kind="stable")
    source_labels, closest = np.unique(labels[sources[order]], return_index=True)
    return source_labels, labels[targets[neighbors.indices[order[closest], 0]]]
