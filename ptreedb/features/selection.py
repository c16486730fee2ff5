"""Selects the feature columns, and reports which columns were excluded and why."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_arrow
from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import format_list
from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureSpec, is_finite
from ptreedb.features.integer_roles import IntegerRole, classify_integer_column
from ptreedb.features.rounding import get_tolerance, has_constant_bounds, is_constant_range
from ptreedb.features.sentinels import format_sentinel_notes
from ptreedb.planes import PlaneColumn, vectors
from ptreedb.ptree import PTree, Selection
from ptreedb.storage import Snapshot

MAX_COLUMNS_IN_NOTE = 100
LIMIT_BYTES_PER_HASHED_VALUE, MIN_VALUES_PER_PASS = 256, 1 << 16


class Exclusion(StrEnum):
    """Why a column is not a feature, as the notes state it."""

    CONSTANT = "constant"
    EMPTY = "no values"
    SPARSE = "half or more NULL"
    KEY = "a key"
    LABEL = "a label; name it in columns to use it"
    TEXT = "text; name it in columns to use it"
    TEMPORAL = "a date or time; name it in columns to use it"
    ABSENT = "not in the scored table"
    STRUCT = "a struct; name its fields in columns to use them"
    NOT_A_VECTOR = "not a vector; name it in columns to use it"
    VECTOR = "a vector; use the method auto to measure it"
    UNMEASURABLE = "a list, a map or binary data"


class FeatureSelection(NamedTuple):
    features: list[FeatureSpec]
    has_missing_values: bool  # always true with a vector column, which has no statistics
    notes: list[str]


class ColumnStatistics(NamedTuple):
    value_count: int  # of finite values
    value_range: float
    is_constant: bool  # except for rounding error


def select_features(
    snapshot: Snapshot,
    rows: PTree,
    names: Sequence[str] | None,
    exclude: Sequence[str],
    keep_constant: bool,
    scored_columns: Collection[str] = (),
    prefers_vectors: bool = False,
) -> FeatureSelection:
    """Return the features for the columns in `names`, or for the default columns, without those in `exclude`.

    With `keep_constant`, a constant column is retained if it is in `names`, or if no column varies. It is also retained
    if its case-folded name is in `scored_columns`, since a row of that table may differ. Label columns are retained
    if no other column is. With `prefers_vectors`, the default columns are the vector columns, if there are any.
    """
    skipped = {snapshot.get_column(name).name for name in exclude}
    columns = snapshot.columns if names is None else list(dict.fromkeys(map(snapshot.get_column, names)))
    exclusions, candidates = defaultdict[Exclusion, list[str]](list), {}
    columns = [column for column in columns if column.name not in skipped]
    vector_columns = [column for column in columns if vectors.is_vector_type(column.type)]
    has_only_vectors = names is None and prefers_vectors and bool(vector_columns)
    vector_features = []
    for column in columns:
        if column in vector_columns and (names or has_only_vectors or vectors.find_dimension(column, rows)):
            is_sparse = 2 * column.exclude_nulls(rows).root_count <= rows.root_count
            if is_sparse and not (names or has_only_vectors):
                exclusions[Exclusion.SPARSE].append(column.name)
            else:
                vector_features += FeatureSpec.from_vector_column(column, rows)
            continue
        if has_only_vectors and not column.is_text:
            exclusions[Exclusion.NOT_A_VECTOR].append(column.name)
            continue
        if names is None and not column.is_measurable:
            is_struct = pa.types.is_struct(column.type)
            exclusions[Exclusion.STRUCT if is_struct else Exclusion.UNMEASURABLE].append(column.name)
            continue
        if names is None and (column.is_text or pa.types.is_temporal(column.type)):
            exclusions[Exclusion.TEXT if column.is_text else Exclusion.TEMPORAL].append(column.name)
            continue
        feature = FeatureSpec.from_column(column, rows)
        statistics = compute_column_statistics(snapshot, feature, rows)
        candidates[column.name] = feature, statistics
        reason = _find_exclusion(snapshot, feature, statistics, rows, is_named=names is not None)
        if reason and not (reason is Exclusion.CONSTANT and _is_comparable_constant(column, scored_columns)):
            exclusions[reason].append(column.name)

    excluded = {name for group in exclusions.values() for name in group}
    if excluded.issuperset(candidates) and not vector_features:
        excluded -= set(exclusions.pop(Exclusion.LABEL, ()))
    if keep_constant and (names is not None or (excluded.issuperset(candidates) and not vector_features)):
        excluded -= set(exclusions.pop(Exclusion.CONSTANT, ()))
    selected = [pair for name, pair in candidates.items() if name not in excluded]
    if not (selected or vector_features):
        for column in vector_columns:
            vectors.require_dimension(column, rows)  # Names a row of another length.
        raise _make_no_features_error(
            rows.root_count, _format_exclusions(exclusions), Exclusion.CONSTANT in exclusions
        )
    for feature, statistics in selected:
        if math.isinf(statistics.value_range):
            raise QueryError(
                f"The range of column {feature.name!r} overflows float64. Divide it by 10 first."
            )
    features = [feature for feature, _ in selected]
    notes = format_selection_notes(snapshot, rows, features + vector_features, exclusions)
    has_missing_values = any(statistics.value_count < rows.root_count for _, statistics in selected)
    return FeatureSelection(features + vector_features, has_missing_values or bool(vector_features), notes)


def format_selection_notes(
    snapshot: Snapshot,
    rows: PTree,
    features: Sequence[FeatureSpec],
    exclusions: Mapping[Exclusion, list[str]],
) -> list[str]:
    """Return the notes on the selected `features`, on the excluded columns, and on likely sentinel values."""
    names = dict.fromkeys(feature.name for feature in features)
    return [
        f"Measured on {format_list(names, MAX_COLUMNS_IN_NOTE)}.",
        *(f"Left out {reason}." for reason in _format_exclusions(exclusions)),
        *format_sentinel_notes([snapshot.get_column(name) for name in names], rows),
    ]


def _format_exclusions(exclusions: Mapping[Exclusion, list[str]]) -> list[str]:
    return [f"{format_list(names, MAX_COLUMNS_IN_NOTE)} ({reason})" for reason, names in exclusions.items()]


def compute_column_statistics(snapshot: Snapshot, feature: FeatureSpec, rows: PTree) -> ColumnStatistics:
    """Return the statistics of `feature` in `rows`, from the stored bounds if possible and otherwise by a scan."""
    column, tolerance = snapshot.get_column(feature.name), get_tolerance(feature.type)
    if rows is column.rows and not column.is_text and is_finite(column):
        minimum, maximum = column.get_bounds() or (0, 0)
        is_constant = has_constant_bounds(minimum, maximum, tolerance) if tolerance else minimum == maximum
        return ColumnStatistics(
            rows.root_count - column.null_count, float(maximum - minimum), bool(is_constant)
        )
    value_count, low, high = 0, math.inf, -math.inf
    for _, values in _scan_segments(snapshot, feature, rows):
        value_count += len(values) - int(np.count_nonzero(np.isnan(values)))
        low, high = np.fmin.reduce(values, initial=low), np.fmax.reduce(values, initial=high)
    if not value_count:
        return ColumnStatistics(0, 0.0, True)
    return ColumnStatistics(
        value_count, float(high) - float(low), bool(is_constant_range(low, high, tolerance))
    )


def classify_feature(
    snapshot: Snapshot, feature: FeatureSpec, statistics: ColumnStatistics, rows: PTree
) -> IntegerRole:
    """Return whether a numeric feature is a key, a label or a measurement."""
    column = snapshot.get_column(feature.name)

    def is_unique() -> bool:
        non_null = column.exclude_nulls(rows)
        return statistics.value_range + 1 >= statistics.value_count and (
            _is_increasing(snapshot, feature, non_null) or _has_distinct_values(snapshot, feature, non_null)
        )

    is_consecutive = statistics.value_range + 1 == statistics.value_count
    role = classify_integer_column(feature.name, is_unique, is_consecutive)
    if role is IntegerRole.MEASUREMENT or _is_integer_type(column.type):
        return role
    # pandas stores an integer column with a missing value as floats.
    segments = _scan_segments(snapshot, feature, rows)
    is_integral = column.is_float and not any((values % 1 > 0).any() for _, values in segments)
    return role if is_integral else IntegerRole.MEASUREMENT


def _find_exclusion(
    snapshot: Snapshot, feature: FeatureSpec, statistics: ColumnStatistics, rows: PTree, is_named: bool
) -> Exclusion | None:
    if not statistics.value_count:
        return Exclusion.EMPTY
    if is_named:
        return None if statistics.value_range else Exclusion.CONSTANT
    if 2 * statistics.value_count <= rows.root_count:
        return Exclusion.SPARSE
    if statistics.is_constant:
        return Exclusion.CONSTANT
    role = classify_feature(snapshot, feature, statistics, rows)
    return {IntegerRole.KEY: Exclusion.KEY, IntegerRole.LABEL: Exclusion.LABEL}.get(role)


def _is_comparable_constant(column: PlaneColumn, scored_columns: Collection[str]) -> bool:
    """A constant identifier, such as a batch id, is expected to change, so it is not comparable."""
    role = classify_integer_column(column.name, is_unique=lambda: False, is_consecutive=False)
    return fold_identifier(column.name) in scored_columns and role is IntegerRole.MEASUREMENT


def _is_increasing(snapshot: Snapshot, feature: FeatureSpec, rows: PTree) -> bool:
    previous = -math.inf
    for _, values in _scan_segments(snapshot, feature, rows):
        if values[0] <= previous or (values[1:] <= values[:-1]).any():
            return False
        previous = values[-1]
    return True


def _has_distinct_values(snapshot: Snapshot, feature: FeatureSpec, rows: PTree) -> bool:
    """Each pass checks one hash bucket, so that its values fit in memory."""
    column, memory_limit = snapshot.get_column(feature.name), snapshot.layout.workers.memory_limit
    pass_count = rows.root_count // max(memory_limit // LIMIT_BYTES_PER_HASHED_VALUE, MIN_VALUES_PER_PASS) + 1
    for bucket in range(pass_count):
        batches = []
        for selection, floats in _scan_segments(snapshot, feature, rows):
            hashes = (floats.view(np.uint64) ^ floats.view(np.uint64) >> 32) * 0x9E3779B97F4A7C15 >> 32
            batches.append(
                column.read_selection(selection).filter(to_arrow(hashes * pass_count >> 32 == bucket))
            )
        values = pa.chunked_array(batches)
        if len(values.unique()) < len(values):
            return False
    return True


def _is_integer_type(stored_type: pa.DataType) -> bool:
    return pa.types.is_integer(stored_type) or (pa.types.is_decimal(stored_type) and not stored_type.scale)


def _scan_segments(
    snapshot: Snapshot, feature: FeatureSpec, rows: PTree
) -> Iterator[tuple[Selection, np.ndarray]]:
    for selection in rows.selections:
        values = np.empty(selection.row_count)
        feature.read_selection(snapshot.get_column(feature.name), selection, values)
        yield selection, values
        snapshot.release_pages_if_large(selection.segment)


def _make_no_features_error(row_count: int, reasons: list[str], has_constant: bool) -> QueryError:
    details = f"Left out: {'; '.join(reasons)}." if reasons else "Every column is excluded."
    if has_constant:
        return QueryError(
            f"All {row_count:,} rows are equal in the feature columns, so none is an outlier. {details}"
        )
    return QueryError(f"There is no numeric column to measure on. {details}")
