"""Converts CF's classification to result columns and a summary."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.detectors.cf.clusters import Clusters
from ptreedb.detectors.cf.probes import Probes
from ptreedb.detectors.cf.regions import Grid
from ptreedb.detectors.flags import ClusterSummary
from ptreedb.detectors.interface import Scores

STATUSES = text_to_arrow(["pruned", "merged", "boundary", "outlier"])
PRUNED, MERGED, BOUNDARY, OUTLIER = range(4)


class Classification(NamedTuple):
    """Each array has one entry for each grid point."""

    scores: np.ndarray  # float64
    statuses: np.ndarray  # int8
    probes: np.ndarray  # int64: the assigned probe, which is in a normal cluster
    groups: np.ndarray  # int32: defined for outliers only


def build_scores(grid: Grid, probes: Probes, clusters: Clusters, classification: Classification) -> Scores:
    """Return `classification` in the tree's order. A region that spans two clusters counts as two regions."""
    regions = np.zeros(len(probes.cells), np.int32)
    keys = probes.regions * len(probes.cells) + clusters.labels
    distinct_keys, regions[clusters.is_normal] = np.unique(keys[clusters.is_normal], return_inverse=True)

    positions = np.empty(len(grid.ids), np.int64)
    positions[grid.ids] = np.arange(len(positions))
    scores, statuses, assigned, groups = (values.take(positions) for values in classification)
    columns = {
        "is_outlier": statuses == OUTLIER,
        "status": pa.DictionaryArray.from_arrays(to_arrow(statuses), STATUSES, safe=False),
        "region": to_arrow(regions.take(assigned), statuses < BOUNDARY),
        "cluster": to_arrow(clusters.labels.astype(np.int32).take(assigned), statuses < OUTLIER),
        "outlier_group": to_arrow(groups, statuses == OUTLIER),
    }

    row_count, searched = int(grid.row_offsets[-1]), np.flatnonzero(classification.statuses != PRUNED)
    summary = ClusterSummary(
        row_count,
        outlier_count=int(grid.counts[searched] @ (classification.statuses[searched] == OUTLIER)),
        cluster_count=int(clusters.labels[clusters.is_normal].max()) + 1,
        region_count=len(distinct_keys),
        pruned_count=row_count - int(grid.counts[searched].sum()),
    )
    return Scores(scores, columns, cluster_summary=summary)
