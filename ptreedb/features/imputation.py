"""Missing values: finds them, imputes them for `missing='median'`, and describes them for `unscored`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.common.arrow import get_validity
from ptreedb.features.feature import FeatureSpec
from ptreedb.storage import Snapshot


class MissingReason(NamedTuple):
    """The first feature that a row is missing. Reasons are reported in the sort order of these tuples."""

    feature_index: int
    is_non_finite: bool
    text: str


def compute_fill_values(
    features: Sequence[FeatureSpec], values: np.ndarray, groups: np.ndarray, group_count: int
) -> np.ndarray:
    """Return each group's median or most frequent category: float64[d, group_count + 1].

    The result is NaN for a group without values, and in the last column, which is that of unknown groups.
    """
    fill_values = np.full((len(features), group_count + 1), np.nan)
    for feature, column, out in zip(features, values, fill_values, strict=True):
        is_present = ~np.isnan(column)
        column, value_groups = column[is_present], groups[is_present]
        if feature.dictionary:
            size = len(feature.dictionary.values)
            pairs, counts = np.unique(value_groups * size + column.astype(np.int64), return_counts=True)
            pairs = pairs[np.argsort(-counts, kind="stable")]
            nonempty, mode_indices = np.unique(pairs // size, return_index=True)
            out[nonempty] = pairs[mode_indices] % size
        else:
            column = np.sort(column) if group_count == 1 else column[np.lexsort((column, value_groups))]
            sizes = np.bincount(value_groups, minlength=group_count)
            nonempty = np.flatnonzero(sizes)
            starts, sizes = (np.cumsum(sizes) - sizes)[nonempty], sizes[nonempty]
            out[nonempty] = column[starts + (sizes - 1) // 2] / 2 + column[starts + sizes // 2] / 2
    return fill_values


def fill_missing(values: np.ndarray, groups: np.ndarray, fill_values: np.ndarray) -> None:
    """Replace each NaN in `values[j, i]` with `fill_values[j, groups[i]]`, in place."""
    for column, column_fill_values in zip(values, fill_values, strict=True):
        indices = np.flatnonzero(np.isnan(column))
        column[indices] = column_fill_values[groups[indices]]


def mark_incomplete_rows(values: np.ndarray) -> np.ndarray:
    """Return whether each row of `values` (float64[d, n]) has a NaN, using O(n) memory."""
    return np.isnan(values.min(axis=0, initial=0))


def find_missing_reasons(
    features: Sequence[FeatureSpec], values: np.ndarray, snapshot: Snapshot, rowids: np.ndarray
) -> Iterator[tuple[MissingReason, np.ndarray]]:
    """Yield each reason that applies to the incomplete rows `values`, with the indices of its rows."""
    first_missing = np.isnan(values).argmax(axis=0)
    for j in np.unique(first_missing).tolist():
        column, indices = snapshot.get_column(features[j].name), np.flatnonzero(first_missing == j)
        is_non_null = np.zeros(len(indices), bool)
        if column.is_float or features[j].is_vector:
            validity = get_validity(snapshot.take(rowids[indices], [column.name])[0].combine_chunks())
            is_non_null[:] = True if validity is None else validity
        if not is_non_null.all():
            yield MissingReason(j, False, f"{column.name} is NULL"), indices[~is_non_null]
        if is_non_null.any():
            yield MissingReason(j, True, f"{column.name} is not finite"), indices[is_non_null]
