"""Selects the index for a query, from the manifest and root counts alone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptreedb.features.feature import FeatureSpec
from ptreedb.operators.outliers.index_cache import get_index_cache
from ptreedb.operators.outliers.memory_estimate import DEFAULT_K
from ptreedb.operators.outliers.plan import OutlierPlan
from ptreedb.storage import OpenIndex, Snapshot
from ptreedb.storage.index import count_segment_rows

# Increment this if a stored statistic, the sample or the list changes its meaning, so that older indexes are ignored.
METADATA_VERSION = 1
# Beyond these limits, building a tree of all training rows is as fast.
MIN_TRAINING_ROWS, MIN_ROWS_PER_FEATURE = 30_000, 2_000
MAX_K = 256
MIN_SELECTED_FRACTION = 0.5  # of the indexed rows, because the boxes do not shrink under a filter
MAX_QUERY_FRACTION = 0.001  # of the training rows: for `top`, and for all rows against a reference


@dataclass(frozen=True)
class IndexMatch:
    index: OpenIndex
    features: Sequence[FeatureSpec]
    columns: list[int]  # for each feature, its position in the index
    metadata: dict[str, Any]


def describe_encoding(feature: FeatureSpec) -> list[Any]:
    """Return the JSON values that determine how `feature` converts its column to floats."""
    return [str(feature.type), feature.origin_key, feature.multiplier]


def select_index(plan: OutlierPlan) -> IndexMatch | None:
    """Return the index for `plan`, if one can speed it up."""
    snapshot, options, training_count = plan.training_snapshot, plan.options, plan.training_rows.root_count
    if not options.detector.is_bounded_by_k_distance or (options.k or DEFAULT_K) > MAX_K:
        return None
    if options.missing == "median" and plan.selection.has_missing_values:
        return None
    query_count = options.top or 0
    if options.reference is not None:
        query_count = plan.rows.root_count // 10 if options.has_limit else plan.rows.root_count
        if options.missing == "median":
            return None
    elif not options.has_limit:
        return None
    if query_count > MAX_QUERY_FRACTION * training_count:
        return None
    if get_index_cache(snapshot).has_training_set(plan.training_key):
        return None
    return find_covering_index(snapshot, plan.features, training_count)


def find_covering_index(
    snapshot: Snapshot, features: Sequence[FeatureSpec], row_count: int
) -> IndexMatch | None:
    """Return the narrowest index that has every feature, if `row_count` selected rows are enough to use it."""
    if row_count < max(MIN_TRAINING_ROWS, MIN_ROWS_PER_FEATURE * len(features)):
        return None
    column_ids = {column.name: column.id for column in snapshot.descriptor.entry.columns}
    feature_ids = [column_ids.get(feature.name) for feature in features]  # None for a struct field
    for index in sorted(snapshot.indexes, key=lambda index: len(index.entry.column_ids)):
        entry = index.entry
        if not entry.metadata or row_count < MIN_SELECTED_FRACTION * count_segment_rows(entry.rows):
            continue
        if all(column_id in entry.column_ids for column_id in feature_ids):
            columns, metadata = list(map(entry.column_ids.index, feature_ids)), json.loads(entry.metadata)
            if metadata.get("version") != METADATA_VERSION:
                continue
            if [metadata["encodings"][j] for j in columns] == list(map(describe_encoding, features)):
                return IndexMatch(index, features, columns, metadata)
    return None
