"""The nearest rows to a vector, or under the cosine metric. No range predicate bounds those, so all rows are read."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureSpec, read_features
from ptreedb.features.imputation import mark_incomplete_rows
from ptreedb.features.scaling import make_cosine_scaling, scale_features
from ptreedb.features.vectors import normalize_rows
from ptreedb.operators.options import NeighborsOptions
from ptreedb.operators.outliers.memory_estimate import DEFAULT_K, get_available_bytes, make_memory_error
from ptreedb.planes import PlaneColumn
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import compute_distances
from ptreedb.storage import Snapshot

VALUES_PER_BATCH = 1 << 20


class NearestRows(NamedTuple):
    """Rows by ascending distance, with ties in value order."""

    rowids: np.ndarray
    distances: np.ndarray
    complete_count: int  # of all rows that have a distance


def parse_vector(column: PlaneColumn, value: Any, dimension: int) -> np.ndarray:
    """Convert a sequence of numbers, or its text as pgvector writes it, to float64[dimension]."""
    try:
        vector = np.array(json.loads(value) if isinstance(value, str) else value, float)
    except TypeError, ValueError, OverflowError:
        vector = np.empty(0)
    if vector.shape != (dimension,) or not np.isfinite(vector).all():
        raise QueryError(
            f"The point's value for {column.name!r} must be a list of {dimension:,} finite numbers."
        )
    return vector


def scan_nearest_rows(
    snapshot: Snapshot,
    rows: PTree,
    features: Sequence[FeatureSpec],
    point: np.ndarray,
    options: NeighborsOptions,
    workers: ThreadPool,
) -> NearestRows:
    """Return the k complete rows nearest to `point` (float64[d, 1]). Without k, return up to DEFAULT_K."""
    d, is_cosine = len(features), options.metric == "cosine"
    if is_cosine:
        normalize_rows(features, point, workers)
        if np.isnan(point).any():
            raise QueryError("The point is a zero vector, which has no cosine. Give another point.")
    # A scale depends on all rows, so they are one batch.
    batch_size = VALUES_PER_BATCH // d + 1 if is_cosine or options.scale == "none" else rows.root_count + 1
    if (required_bytes := 24 * d * min(batch_size, rows.root_count)) > get_available_bytes(
        workers.memory_limit
    ):
        raise make_memory_error(f"Searching {rows.root_count:,} rows", required_bytes, workers.memory_limit)

    k, nearest_values = options.k or DEFAULT_K, np.empty((d, 0))
    nearest = NearestRows(np.empty(0, np.int64), np.empty(0), 0)
    for batch in _split_rows(rows, batch_size):
        values = read_features(features, snapshot, batch, workers)
        if is_cosine:
            normalize_rows(features, values, workers)
        is_complete = ~mark_incomplete_rows(values)
        if not is_complete.any():
            continue
        values, offsets = values.compress(is_complete, axis=1), np.array([0, is_complete.sum()])
        scaling = (
            make_cosine_scaling(d, 1)
            if is_cosine
            else scale_features(features, values, offsets, options.scale, workers)
        )
        distances = compute_distances(scaling.metric, point, values)
        candidates = np.flatnonzero(distances <= np.sort(distances)[:k][-1])
        rowids = np.append(nearest.rowids, batch.to_numpy()[is_complete][candidates])
        distances = np.append(nearest.distances, distances[candidates])
        values = np.hstack([nearest_values, values[:, candidates]])
        order = np.lexsort([*values[::-1], distances])[:k]
        nearest = NearestRows(rowids[order], distances[order], nearest.complete_count + int(offsets[1]))
        nearest_values = values[:, order]
    return nearest


def _split_rows(rows: PTree, batch_size: int) -> Iterator[PTree]:
    for start in range(0, rows.root_count, batch_size):
        positions = np.arange(start, min(start + batch_size, rows.root_count))
        yield PTree.from_rowids(rows.layout, rows.get_rowids_at(positions))
