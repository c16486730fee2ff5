"""Fits the model of the training rows. A snapshot caches its latest models, so repeated queries only score."""

import importlib
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ptreedb.detectors import context
from ptreedb.detectors.context import ContextModel, Schema
from ptreedb.detectors.context.sampling import Counts, DistinctRows
from ptreedb.detectors.context.totals import MIN_SUMMED_ROWS
from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureRole, FeatureSpec
from ptreedb.operators.outliers.index_cache import get_index_cache
from ptreedb.operators.outliers.model.reader import TableReader
from ptreedb.operators.outliers.model.series import MAX_WINDOW_ROWS, SeriesSpec, find_series, select_latest
from ptreedb.operators.outliers.model.tasks import Batch, Tables, TaskRunner, split_batches
from ptreedb.operators.outliers.plan import OutlierPlan
from ptreedb.operators.outliers.validation import require_rows
from ptreedb.ptree import PTree
from ptreedb.storage import Snapshot
lazy from ptreedb.operators.outliers.model.vectors import VectorTest, find_directionless_rows, fit_vector_test

CENTRAL_QUANTILES = 0.03, 0.97
MAX_TOTALS_CELLS = 1 << 23  # A larger table is not a report with totals.


class FittedModel(NamedTuple):
    model: ContextModel
    reader: TableReader  # of the training table
    rows: PTree  # the training rows that it was fitted on
    unscored: dict[str, PTree]  # the other training rows, by reason
    counts: Counts
    max_multiplicities: np.ndarray  # for each column, the most rows with one value, estimated from the sample
    series: SeriesSpec | None
    central_ranges: np.ndarray  # float64[2, column_count]: the sample's CENTRAL_QUANTILES, for a series
    vector_tests: list[VectorTest]


def get_model(plan: OutlierPlan, runner: TaskRunner) -> FittedModel:
    key = plan.training_key, plan.options.method, plan.options.k, plan.options.time_column
    return get_index_cache(plan.training_snapshot).get_model(key, partial(_fit_model, plan, runner))


def find_unscored_rows(
    snapshot: Snapshot, rows: PTree, reader: TableReader, missing: str, finds_totals: bool = True
) -> tuple[PTree, dict[str, PTree]]:
    """Return the `rows` to score, and the others by reason."""
    unscored = {}
    finds_totals &= MIN_SUMMED_ROWS < rows.root_count <= MAX_TOTALS_CELLS // len(reader.columns)
    if finds_totals and context.has_total_label(reader.columns):
        indexes = context.find_total_rows(reader.columns, reader.read_values(snapshot, rows.selections))
        if len(indexes):
            unscored["a total of other rows"] = totals = PTree.from_rowids(
                rows.layout, rows.get_rowids_at(indexes)
            )
            rows -= totals
    if all(feature.is_vector for feature in reader.features):
        for reason, directionless in find_directionless_rows(snapshot, rows, reader).items():
            unscored[reason], rows = directionless, rows - directionless
    for feature in reader.features if missing == "skip" else ():
        if (nulls := snapshot.get_column(feature.name).nulls & rows).root_count:
            unscored[f"{feature.name} is NULL"], rows = nulls, rows - nulls
    return rows, unscored


def _fit_model(plan: OutlierPlan, runner: TaskRunner) -> FittedModel:
    snapshot, options, features = plan.training_snapshot, plan.options, plan.features
    if options.missing == "median":
        raise QueryError(
            f"{options.method} tests NULLs and does not impute them. Remove missing='median', or choose another method."
        )
    reader = TableReader(snapshot, plan.training_rows, features, options.per)
    rows, unscored = find_unscored_rows(snapshot, plan.training_rows, reader, options.missing)
    if unscored:
        is_external = options.reference is not None
        source = "missing='skip' leaves" if options.missing == "skip" else "omitting the unscored rows leaves"
        require_rows(rows.root_count, source, options.k, is_external=is_external)
    series = find_series(snapshot, rows, reader, options)
    if series and (retained := _exclude_time(features, series, options.reference is not None)):
        reader = TableReader(snapshot, plan.training_rows, retained, options.per)

    fitted_rows = rows
    if series and options.reference is not None and rows.root_count > MAX_WINDOW_ROWS:
        # Recent rows describe new ones better, and a daily check then takes the same time however long the history.
        time_column = snapshot.get_column(series.time_features[0].name)
        fitted_rows = select_latest(time_column, rows, MAX_WINDOW_ROWS, reader)
    schema, batches = (
        Schema(reader.columns),
        split_batches(fitted_rows, len(reader.columns), plan.workers.threads),
    )
    calls = [(reader, schema, batch) for batch in batches]
    counts = reduce(context.merge_counts, runner.run_tasks(_count_batch, calls, "Counting", len(calls)))
    samples = runner.run_tasks(_sample_batch, [(*call, counts) for call in calls], "Sampling", len(calls))
    sample = context.build_sample(
        schema, counts, reduce(partial(context.merge_samples, schema, counts), samples)
    )
    module = importlib.import_module(f"ptreedb.detectors.{options.method}")
    model = module.fit_model(schema, counts, sample, options.k, options.scale, plan.workers)
    multiplicities = np.zeros(len(reader.columns))
    if options.reference is not None:
        multiplicities = np.array([np.unique_counts(values).counts.max() for values in sample.values], float)
        multiplicities = 1 + (multiplicities - 1) * counts.row_count / sample.values.shape[1]
    central_ranges = np.array([_find_central_range(values) for values in sample.values if series]).T
    vector_tests = [
        test
        for column, feature in enumerate(reader.features)
        if feature.is_vector and (test := fit_vector_test(plan, runner, reader, column, fitted_rows))
    ]
    return FittedModel(
        model, reader, rows, unscored, counts, multiplicities, series, central_ranges, vector_tests
    )


def _find_central_range(values: np.ndarray) -> np.ndarray:
    values = values[np.isfinite(values)]
    return np.quantile(values, CENTRAL_QUANTILES, method="nearest") if len(values) else np.full(2, np.nan)


def _exclude_time(features: list[FeatureSpec], series: SeriesSpec, has_reference: bool) -> list[FeatureSpec]:
    """The series tests account for time. As a feature, it would make every new row an extrapolation."""
    names = {feature.name for feature in series.time_features}
    temporal_names = {feature.name for feature in features if feature.role is FeatureRole.TEMPORAL}
    if not has_reference and temporal_names - names:  # Two times are retained to test their difference.
        excluded = {feature.name for feature in series.time_features if feature.role is FeatureRole.NUMBER}
    else:
        excluded = names | temporal_names
    return [feature for feature in features if feature.name not in excluded]


def _count_batch(tables: Tables, reader: TableReader, schema: Schema, batch: Batch) -> Counts:
    return context.count_rows(schema, reader.read_values(tables.training, batch))


def _sample_batch(
    tables: Tables, reader: TableReader, schema: Schema, batch: Batch, counts: Counts
) -> DistinctRows:
    return context.sample_rows(schema, counts, reader.read_values(tables.training, batch))
