"""Builds the result table of `outliers`, for any executor."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.features.feature import FeatureSpec
from ptreedb.operators.outliers.plan import OutlierPlan, OutputSpec
from ptreedb.operators.outliers.reasons import Reasons
from ptreedb.operators.result import OperatorResult, build_result_table, get_result_names


def build_result(
    plan: OutlierPlan,
    rowids: np.ndarray,
    rows: pa.Table,
    ranks: pa.Array,
    scores: pa.Array,
    added_columns: Mapping[str, pa.Array],
    key_features: Sequence[FeatureSpec] | None = None,
) -> OperatorResult:
    """Return `rowid`, `rows`, the ranks, the scores and `added_columns`, which start with `unscored`.

    A narrow display prefers the columns of `key_features`, by default the plan's features in their order.
    """
    snapshot, columns = plan.snapshot, {"outlier_rank": ranks, "outlier_score": scores, **added_columns}
    names = get_result_names(snapshot.schema.names, list(columns))
    key_columns = ["outlier_rank", "outlier_score", "rowid"]
    key_columns += [names[snapshot.get_column(name).top_level_name] for name in plan.options.per]
    key_columns += ["why"] if "why" in columns else []
    key_columns += [
        names[snapshot.get_column(feature.name).top_level_name] for feature in key_features or plan.features
    ]
    return OperatorResult(
        build_result_table(rowids, rows, columns, names), key_columns=list(dict.fromkeys(key_columns))
    )


def build_ranked_result(
    plan: OutlierPlan,
    output: OutputSpec,
    rowids: np.ndarray,
    scores: pa.Array,
    reasons: Reasons | None,
    detector_columns: Mapping[str, pa.Array],
) -> OperatorResult:
    """Return the result of a query with a limit. `rowids` are in rank order."""
    columns, features = {"unscored": pa.nulls(len(rowids), pa.string())}, plan.features
    if reasons:
        columns["why"] = text_to_arrow(reasons.texts)
        features = [features[j] for j in np.argsort(-reasons.feature_weights, kind="stable")]
    rows, ranks = plan.snapshot.take(rowids, output.columns), to_arrow(np.arange(1, len(rowids) + 1))
    return build_result(plan, rowids, rows, ranks, scores, {**columns, **detector_columns}, features)
