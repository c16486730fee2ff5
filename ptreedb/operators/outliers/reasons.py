"""Writes `why`: the columns that make a row an outlier, each with its range in rows that are otherwise similar."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ptreedb.common.messages import format_list
from ptreedb.detectors.interface import DetectorContext
from ptreedb.features.feature import FeatureSpec
from ptreedb.features.vectors import get_vector_slices
from ptreedb.operators.outliers.comparison import (
    Comparison,
    Sample,
    compare_rows,
    compute_differences,
    select_largest_columns,
)
from ptreedb.operators.outliers.sampling import get_index_sample
from ptreedb.operators.outliers.scoring import ScoredBatch
from ptreedb.search.graph import take_points
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import Metric

VALUES_PER_CHUNK = 1 << 18
FENCE = 3.0  # Tukey's outer fence, in interquartile ranges beyond a quartile
NO_REASON = "no column stands out"
MIN_VECTOR_SHARE = 0.25
NEAREST_ROW_COUNT = 3

type RowidLookup = Callable[[DetectorContext, np.ndarray], np.ndarray]


class Reasons(NamedTuple):
    texts: list[str]
    feature_weights: np.ndarray  # float64[d]: how often and how early `texts` name each feature


class Causes(NamedTuple):
    """For each of m rows, the columns that `why` reports."""

    columns: np.ndarray  # int64[m, at most MAX_COLUMNS], in the order reported
    is_reported: np.ndarray  # bool, of the same shape; the true values come first
    shares: np.ndarray  # float64[m, d]: of the squared distances to the nearest rows
    comparison: Comparison
    compared_rows: np.ndarray  # as `compare_rows` returns them


def compute_reasons(
    features: Sequence[FeatureSpec],
    batches: Sequence[ScoredBatch],
    entries: np.ndarray,
    sample: Sample | None = None,
    get_rowids: RowidLookup | None = None,
) -> Reasons:
    """Return the reason for each of a ranking's `entries`. The default `sample` is drawn from each batch's index.

    Vector columns and the cosine metric require `get_rowids`, which maps indexed points to rowids.
    """
    distinct, inverse = np.unique(entries, return_inverse=True)
    texts: list[str] = []
    weights, first_entry = np.zeros(len(features)), 0
    for batch in batches:
        start, stop = np.searchsorted(distinct, [first_entry, first_entry + len(batch.ids)])
        if start < stop:
            context = batch.context
            if context.point_set.metric.is_cosine or all(feature.is_vector for feature in features):
                explain = partial(_format_reasons, features, batch, None, get_rowids)
            else:
                explain = partial(
                    _format_reasons,
                    features,
                    batch,
                    sample or get_index_sample(context.index, context.workers)[0],
                    get_rowids,
                )
            size = VALUES_PER_CHUNK // (len(features) * context.k) + 1
            chunks = np.split(distinct[start:stop] - first_entry, range(size, stop - start, size))
            for reasons in context.workers.map(explain, chunks):
                texts += reasons.texts
                weights += reasons.feature_weights
        first_entry += len(batch.ids)
    return Reasons([texts[index] for index in inverse.tolist()], weights)


@np.errstate(over="ignore")
def find_causes(
    sample: Sample, metric: Metric, values: np.ndarray, groups: np.ndarray, neighbors: np.ndarray
) -> Causes:
    """Select the columns to report. The arguments are those of `compare_rows`."""
    neighbor_differences = compute_differences(values, neighbors, metric, groups)
    shares = compute_shares(neighbor_differences)
    is_compared = np.linalg.norm(neighbor_differences[:, :, -1], axis=0) > sample.resolution
    comparison, compared_rows = Comparison(*np.zeros((3, *shares.shape))), np.empty(0, np.int64)
    if is_compared.any():
        subset, compared_rows = compare_rows(
            sample,
            metric,
            values[:, is_compared],
            groups[is_compared],
            neighbors.compress(is_compared, axis=1),
        )
        for target, source in zip(comparison, subset, strict=True):
            target[is_compared] = source
    columns, is_reported = _select_columns(comparison.differences, shares)

    # The sample overrules the nearest rows only if the value that it points to is outlying there.
    rows, first = np.arange(len(columns)), columns[:, 0]
    value, low, high = values[first, rows], comparison.low[rows, first], comparison.high[rows, first]
    is_outlying = np.maximum(low - value, value - high) > FENCE * (high - low)
    uses_nearest = ~is_reported[:, 0] | (~is_outlying & (first != shares.argmax(axis=1)))
    ordered, last = np.sort(neighbors.compress(uses_nearest, axis=1)), neighbors.shape[2] - 1
    ranks = np.where(metric.is_categorical, last // 2, [[round(last / 4)], [last - round(last / 4)]])
    for bound, rank in zip((comparison.low, comparison.high), ranks, strict=True):
        bound[uses_nearest] = ordered[np.arange(len(rank)), :, rank].T  # The median is any majority category.
    comparison.differences[uses_nearest] = np.sqrt(shares[uses_nearest])
    return Causes(*_select_columns(comparison.differences, shares), shares, comparison, compared_rows)


def _select_columns(differences: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `Causes.columns` and `Causes.is_reported`."""
    columns, is_reported = select_largest_columns(differences)
    # The column with the largest share goes first if it is reported, as it does in `explain`.
    is_leading = is_reported & (columns == shares.argmax(axis=1, keepdims=True))
    return np.take_along_axis(columns, np.argsort(~is_leading, axis=1, kind="stable"), axis=1), is_reported


def compute_shares(differences: np.ndarray) -> np.ndarray:
    """Return each column's share of the sum of squared `differences` (float64[d, m, k]): float64[m, d]."""
    largest = differences.max(axis=0).max(axis=1, keepdims=True)
    scaled = differences / np.where(largest > 0, largest, 1).repeat(differences.shape[2], axis=1)
    squares = np.einsum("jmk,jmk->mj", scaled, scaled, order="C")
    return squares / np.maximum(squares.sum(axis=1, keepdims=True), 1)


def _format_reasons(
    features: Sequence[FeatureSpec],
    batch: ScoredBatch,
    sample: Sample | None,
    get_rowids: RowidLookup | None,
    indices: np.ndarray,
) -> Reasons:
    """`sample` is None if every feature belongs to a vector."""
    neighbors, point_set = batch.find_neighbors(indices), batch.context.point_set
    values = batch.context.queries.values.take(neighbors.ids, axis=1)
    neighbor_values = take_points(batch.context.graph, neighbors.points)
    phrases: list[list[str]] = [[] for _ in indices]
    if sample:
        causes = find_causes(sample, point_set.metric, values, neighbors.groups, neighbor_values)
        shares, weights = causes.shares, _add_value_phrases(features, values, causes, phrases)
    else:
        differences = compute_differences(values, neighbor_values, point_set.metric, neighbors.groups)
        shares, weights = compute_shares(differences), np.zeros(len(features))

    slices = get_vector_slices(features)
    if point_set.metric.is_cosine:  # The direction is that of all columns together.
        slices = {format_list(dict.fromkeys(feature.name for feature in features)): slice(len(features))}
    for name, elements in slices.items():
        assert get_rowids is not None
        for row, share in enumerate(shares[:, elements].sum(axis=1).tolist()):
            if share >= MIN_VECTOR_SHARE / len(slices):
                rowids = get_rowids(batch.context, _get_nearest_points(neighbors, row))
                phrase = f"{name} far from its nearest rows: {', '.join(map(str, rowids.tolist()))}"
                phrases[row].insert(0 if share >= shares[row].max() else len(phrases[row]), phrase)
    return Reasons(["; ".join(row) or NO_REASON for row in phrases], weights)


def _get_nearest_points(neighbors: Neighbors, row: int) -> np.ndarray:
    """Return the first few distinct points in one list, without the query's duplicates."""
    points = dict.fromkeys(neighbors.points[row, neighbors.distances[row] > 0].tolist())
    return np.array(list(points)[:NEAREST_ROW_COUNT], np.int64)


def _add_value_phrases(
    features: Sequence[FeatureSpec], values: np.ndarray, causes: Causes, phrases: list[list[str]]
) -> np.ndarray:
    """Append each row's reported values to its `phrases`, and return `Reasons.feature_weights`."""
    columns = causes.columns
    is_reported = causes.is_reported & ~np.array([feature.is_vector for feature in features])[columns]
    texts = np.empty(columns.shape, object)
    for j in np.unique(columns[is_reported]).tolist():
        feature, (rows, slots) = features[j], np.nonzero(is_reported & (columns == j))
        arrays = values[j, rows], causes.comparison.low[rows, j], causes.comparison.high[rows, j]
        for row, slot, value, low, high in zip(rows, slots, *map(feature.format_values, arrays), strict=True):
            expected = low if low == high else f"{low} to {high}"
            texts[row, slot] = f"{feature.name} {value}, neighbors mostly {expected}"
    for row_phrases, row_texts in zip(phrases, texts.tolist(), strict=True):
        row_phrases += filter(None, row_texts)
    return np.bincount(columns[is_reported], 1 / (np.nonzero(is_reported)[1] + 1), len(features))
