"""The `knn` operator: every row's nearest other rows."""

from dataclasses import replace

import numpy as np

from ptreedb.errors import QueryError
from ptreedb.operators.options import KnnOptions, OutlierOptions
from ptreedb.operators.outliers.index_cache import get_index_cache
from ptreedb.operators.outliers.memory_estimate import estimate_knn_memory
from ptreedb.operators.outliers.training_set import TrainingSetKey
from ptreedb.operators.outliers.validation import describe_source, require_rows, validate_k
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.duplicates import list_neighbor_rows
from ptreedb.storage import Snapshot


def find_knn(snapshot: Snapshot, options: KnnOptions, workers: ThreadPool) -> tuple[np.ndarray, np.ndarray]:
    """Return the rowids and distances of each selected row's neighbors, nearest first. Rows are in rowid order."""
    rows = snapshot.rows.resolve_row_filter(options.where)
    require_rows(rows.root_count, describe_source(options.where), options.k)
    validate_k(options.k)
    index_options = OutlierOptions(
        method="knn",
        columns=options.columns,
        exclude=options.exclude,
        scale=options.scale,
        metric=options.metric,
    )
    index_options.validate_combination()
    key = replace(TrainingSetKey.from_options(snapshot, rows, index_options), keeps_constants=True)
    if key.names_text_column(snapshot):  # Selecting a text feature reads its column.
        estimate_knn_memory(rows.root_count, len(options.columns or ()), options.k).require(
            workers.memory_limit
        )
    cache = get_index_cache(snapshot)
    selection = cache.get_features(snapshot, rows, key)
    estimate = estimate_knn_memory(rows.root_count, len(selection.features), options.k)
    estimate.require(workers.memory_limit)
    training_set = cache.get_training_set(snapshot, rows, key, selection, estimate, workers)
    if training_set.incomplete.row_count:
        missing_counts = np.isnan(training_set.incomplete.values).sum(axis=1)
        name = selection.features[missing_counts.argmax()].name
        cause = "NULL, not finite or a zero vector" if options.metric == "cosine" else "NULL or not finite"
        raise QueryError(
            f"Column {name!r} is {cause} in {missing_counts.max():,} of the rows. "
            f"Filter them out, as in where=~t[{name!r}].is_null(), or exclude the column."
        )
    [group_index] = training_set.group_indexes
    index, k = group_index.index, options.k or group_index.default_k
    rowids_are_positions = rows.root_count == rows.get_rowids_at(np.array([rows.root_count - 1]))[0] + 1
    neighbors = index.find_nearest_points(index.self_queries, k, workers)
    return list_neighbor_rows(
        index.tree, neighbors, None if rowids_are_positions else rows.to_numpy(), workers
    )
