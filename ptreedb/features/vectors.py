"""Vector columns, which are one feature with one `FeatureSpec` for each element, and the cosine metric."""

import math
from collections.abc import Sequence

import numpy as np

from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureRole, FeatureSpec, read_vectors
from ptreedb.ptree import PTree
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.z_order import VALUES_PER_TASK
from ptreedb.storage import Snapshot

ROWS_PER_BLOCK = 512
ELEMENTS_PER_PART = 1 << 19


def get_vector_slices(features: Sequence[FeatureSpec]) -> dict[str, slice]:
    """Return the range of `features` that belongs to each vector column."""
    return {
        feature.name: slice(j, j + feature.dimension)
        for j, feature in enumerate(features)
        if feature.is_vector and feature.element == 0
    }


def split_vector_rows(feature: FeatureSpec, rowids: np.ndarray) -> list[np.ndarray]:
    """Split `rowids` into parts whose vectors take a few megabytes."""
    return np.array_split(rowids, len(rowids) * feature.dimension // ELEMENTS_PER_PART + 1)


def read_vector_column(feature: FeatureSpec, snapshot: Snapshot, rowids: np.ndarray) -> np.ndarray:
    """Return the vectors of the ascending `rowids` in the column of `feature`: float64[dimension, n]."""
    values, rows = np.empty((feature.dimension, len(rowids))), PTree.from_rowids(snapshot.layout, rowids)
    read_vectors(snapshot.get_column(feature.name), rows, values, snapshot.layout.workers)
    return values


def normalize_rows(features: Sequence[FeatureSpec], values: np.ndarray, workers: ThreadPool) -> None:
    """Scale each row of `values` (float64[d, n]) to unit length. A zero or incomplete row becomes all NaN."""
    for j, feature in enumerate(features):
        if feature.role not in (FeatureRole.NUMBER, FeatureRole.VECTOR):
            raise QueryError(
                f"metric='cosine' requires numbers or vectors, but column {feature.name!r} has type {feature.type}. "
                "Exclude it."
            )
        if feature.origin or feature.multiplier != 1:  # A direction depends on the true values.
            values[j] = values[j] / feature.multiplier + float(feature.origin)
    min_rows = max(VALUES_PER_TASK // len(values), ROWS_PER_BLOCK)
    workers.map_ranges(lambda start, stop: _normalize_range(values, start, stop), values.shape[1], min_rows)


@kernel
def _normalize_range(values: np.ndarray, start: int, stop: int) -> None:
    """Normalize values[:, start:stop]. Dividing by the largest magnitude first keeps the squares in range."""
    maxima, norms = np.empty(ROWS_PER_BLOCK), np.empty(ROWS_PER_BLOCK)
    for first in range(start, stop, ROWS_PER_BLOCK):
        count = min(ROWS_PER_BLOCK, stop - first)
        for i in range(count):
            maxima[i] = norms[i] = 0.0
        for j in range(len(values)):
            block = values[j, first:]
            for i in range(count):
                maxima[i] = max(maxima[i], abs(block[i]))
        for j in range(len(values)):
            block = values[j, first:]
            for i in range(count):
                block[i] /= maxima[i]
                norms[i] += block[i] * block[i]
        for i in range(count):
            norms[i] = 1 / math.sqrt(norms[i])
        for j in range(len(values)):
            block = values[j, first:]
            for i in range(count):
                block[i] *= norms[i]
