"""Selects the columns of a model-based method: every column that has a value to test, of any scalar type."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import pyarrow as pa

from ptreedb.common.identifiers import find_unparsed_columns, fold_identifier
from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureRole, FeatureSpec
from ptreedb.features.integer_roles import IntegerRole
from ptreedb.features.selection import (
    Exclusion,
    FeatureSelection,
    classify_feature,
    compute_column_statistics,
    format_selection_notes,
)
from ptreedb.planes import PlaneColumn, vectors
from ptreedb.ptree import PTree
from ptreedb.storage import Snapshot


def select_model_features(
    snapshot: Snapshot,
    rows: PTree,
    names: Sequence[str] | None,
    exclude: Sequence[str],
    scored_columns: Collection[str],
    includes_vectors: bool,
) -> FeatureSelection:
    """Return the features for the columns in `names`, or for all columns, without those in `exclude`.

    An integer label is a category, and a vector is one feature.
    `scored_columns` has the case-folded columns of the scored table if `snapshot` is
    its reference, and is otherwise empty. The model ignores text that is a key, and tests its format.
    """
    skipped = {snapshot.get_column(name).name for name in exclude}
    if names is None:  # Unparsed text is reported under the name of its typed column.
        skipped |= set(find_unparsed_columns(snapshot.schema).values())
    columns = snapshot.columns if names is None else list(dict.fromkeys(map(snapshot.get_column, names)))
    features, exclusions = [], defaultdict[Exclusion, list[str]](list)
    for column in (column for column in columns if column.name not in skipped):
        feature = _create_feature(snapshot, rows, column, names is not None, scored_columns, includes_vectors)
        if isinstance(feature, Exclusion):
            exclusions[feature].append(column.name)
        else:
            features.append(feature)
    if not features:
        for name in exclusions.get(Exclusion.UNMEASURABLE, ()):
            if vectors.is_vector_type((column := snapshot.get_column(name)).type):
                vectors.require_dimension(column, rows)  # Names a row of another length.
        reasons = format_selection_notes(snapshot, rows, features, exclusions)[1:]
        raise QueryError(
            f"There is no column to measure on. {' '.join(reasons) or 'Every column is excluded.'}"
        )
    return FeatureSelection(features, False, format_selection_notes(snapshot, rows, features, exclusions))


def _create_feature(
    snapshot: Snapshot,
    rows: PTree,
    column: PlaneColumn,
    is_named: bool,
    scored_columns: Collection[str],
    includes_vectors: bool,
) -> FeatureSpec | Exclusion:
    is_optional = not is_named and bool(scored_columns) and fold_identifier(column.name) not in scored_columns
    if vectors.is_vector_type(column.type) and (is_named or vectors.find_dimension(column, rows)):
        if includes_vectors:
            return Exclusion.ABSENT if is_optional else FeatureSpec.from_vector_column(column, rows)[0]
        if is_named:
            raise QueryError(
                f"This method does not support the vector column {column.name!r}. Use method='auto' or 'knn'."
            )
        return Exclusion.VECTOR
    if not is_named and not column.is_measurable:
        return Exclusion.STRUCT if pa.types.is_struct(column.type) else Exclusion.UNMEASURABLE
    if column.null_count == column.layout.row_count:
        return Exclusion.EMPTY
    if column.is_text:
        return (
            Exclusion.ABSENT if is_optional else FeatureSpec(column.name, column.type, FeatureRole.CATEGORY)
        )
    feature = FeatureSpec.from_column(column, rows)
    if feature.role is not FeatureRole.NUMBER:
        return Exclusion.ABSENT if is_optional else feature
    statistics = compute_column_statistics(snapshot, feature, rows)
    if not statistics.value_count:
        return Exclusion.EMPTY
    if statistics.is_constant and (is_optional or not scored_columns):
        # A constant column still has its NULLs to test.
        is_complete = statistics.value_count == rows.root_count
        return Exclusion.CONSTANT if is_optional or is_complete else feature
    role = IntegerRole.MEASUREMENT if is_named else classify_feature(snapshot, feature, statistics, rows)
    if role is IntegerRole.MEASUREMENT:
        return feature
    if role is IntegerRole.KEY:
        return Exclusion.KEY
    return Exclusion.ABSENT if is_optional else replace(feature, role=FeatureRole.CATEGORY)
