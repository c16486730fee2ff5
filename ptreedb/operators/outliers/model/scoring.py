"""Scores batches of rows, flags them, and ranks those that the result includes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ptreedb.detectors import context
from ptreedb.detectors.context import Column, ContextModel, Kind, Role, Schema
from ptreedb.detectors.context.flags import MAX_FLAGGED_FRACTION, RANKING_DISCOVERY_RATE
from ptreedb.detectors.series.timeline import Timeline, build_timeline
from ptreedb.features.feature import FeatureRole
from ptreedb.features.grouping import concatenate_ranges, sort_by_group
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.memory_estimate import MemoryBudget, estimate_result_row_bytes
from ptreedb.operators.outliers.model.fitting import find_unscored_rows, get_model
from ptreedb.operators.outliers.model.reader import TableReader, require_comparable_keys
from ptreedb.operators.outliers.model.rules import Rule, find_rules, map_categories
from ptreedb.operators.outliers.model.series import (
    TimeReader,
    require_time_columns,
    select_history,
    split_windows,
)
from ptreedb.operators.outliers.model.tasks import Batch, Tables, TaskRunner, split_batches
from ptreedb.operators.outliers.plan import OutlierPlan
from ptreedb.planes import types
from ptreedb.ptree import PTree
from ptreedb.search.sorting import argsort_by_keys
lazy from ptreedb.detectors.auto import MIN_NAMED_CELL_EVIDENCE, AutoModel
lazy from ptreedb.detectors.series.analysis import SeriesScores, SeriesTest, analyze_series
lazy from ptreedb.operators.outliers.model.vectors import VectorEvidence, VectorTest, compute_vector_evidence

RULE_EVIDENCE = 30.0
MIN_THREAD_ROWS = 1 << 13
MODEL_SOURCE, SERIES_SOURCE, VECTOR_SOURCE = -1, -2, -3  # Any other source is the index of a rule.
SERIES_FIELDS = ("tests", "seasons", "lengths", "expected", "spreads")
MAX_PREDICTED_DEVIATION = 4.0
DEVIATION_WEIGHT, EVIDENCE_WEIGHT = 0.5, 0.05
EVIDENCE_OFFSET, MAX_UNFLAGGED_SCORE = 3.0, 2.25

type Records = dict[str, np.ndarray]
"""Arrays over rows: rowid, score, p_value, column, source and hash; group with `per`; SERIES_FIELDS for a series."""


class SeriesInput(NamedTuple):
    times: TimeReader
    central_ranges: np.ndarray  # as in `FittedModel`
    history_times: TimeReader | None = None
    group_map: np.ndarray | None = None  # from `map_categories`


@dataclass(frozen=True)
class Scorer:
    """Everything that a task needs to score rows of the scored table. Picklable."""

    model: ContextModel
    reader: TableReader
    training_reader: TableReader
    schema: Schema
    options: OutlierOptions
    new_columns: Sequence[Column] | None  # None if the rows are the training rows
    time_limits: dict[int, float]  # the training rows' maximum in each date or timestamp column
    rule_rowids: Sequence[np.ndarray]
    series: SeriesInput | None
    vector_tests: Sequence[VectorTest]

    @property
    def series_columns(self) -> list[int]:
        columns, roles = self.reader.columns, self.model.roles
        return [
            j for j, column in enumerate(columns) if column.kind is Kind.NUMBER and roles[j] is Role.MEASURE
        ]

    @property
    def defers_columns(self) -> bool:
        """Whether only the rows of the result get their column, afterwards. A series needs it for every row."""
        return self.options.has_limit and not self.series

    def shift_new_times(self, values: np.ndarray) -> np.ndarray:
        """Return `values` with each row that is later than the reference moved back to its end.

        All times of a row move by the same duration, so a row is not an outlier for being new, and their differences
        are still tested.
        """
        if not self.time_limits:
            return values
        indexes, limits = list(self.time_limits), np.array(list(self.time_limits.values()))[:, None]
        ticks = np.array([[float(types.get_tick_size(self.reader.features[j].type))] for j in indexes])
        excess = np.fmax(np.fmin.reduce((values[indexes] - limits) * ticks), 0)
        values = values.copy()
        values[indexes] -= np.round(excess / ticks)
        return values

    def score_batch(self, tables: Tables, batch: Batch, history: Batch) -> Records:
        snapshot = tables.scored
        values = self.reader.read_values(snapshot, batch)
        shifted = self.shift_new_times(values)
        parts = snapshot.layout.workers.map_ranges(
            lambda start, stop: self.model.score_rows(
                shifted[:, start:stop], self.new_columns, not self.defers_columns
            ),
            values.shape[1],
            MIN_THREAD_ROWS if self.series else values.shape[1],
        )
        scores, p_values, columns = map(np.concatenate, zip(*parts, strict=True))
        records = {
            "rowid": np.concatenate([snapshot.layout.get_rowids(selection) for selection in batch]),
            "score": scores,
            "p_value": p_values,
            "column": columns.astype(np.int16),
            "source": np.full(len(scores), MODEL_SOURCE, np.int16),
            "hash": self.schema.hash_rows(values),
        }
        if self.options.per:
            records["group"] = values[-1].astype(np.int32)
        if self.series:
            timeline, numbers = self.read_series(tables, batch, history, values)
            self._add_series_evidence(
                records, values, timeline, analyze_series(timeline, numbers, snapshot.layout.workers)
            )
        if self.vector_tests:
            self._add_vector_evidence(
                records, compute_vector_evidence(self.vector_tests, snapshot, records["rowid"])
            )
        for index, rowids in enumerate(self.rule_rowids):
            matches = np.isin(records["rowid"], rowids, kind="sort")
            records["source"][matches] = index
            records["p_value"][matches] *= math.exp(-RULE_EVIDENCE)
            records["score"][matches] = np.maximum(records["score"][matches], 0) + RULE_EVIDENCE
        return records

    def read_series(
        self, tables: Tables, batch: Batch, history: Batch, values: np.ndarray
    ) -> tuple[Timeline, np.ndarray]:
        """Return the timeline of the rows of `history` followed by those of `batch`, and their `series_columns`."""
        assert self.series
        times, _, history_times, group_map = self.series
        seconds, clock_seconds = times.read_times(tables.scored, batch)
        groups = values[-1] if self.options.per else np.zeros(len(seconds))
        inputs = [seconds, clock_seconds, groups, self.schema.hash_rows(values), values[self.series_columns]]
        history_count = len(seconds)
        if history and history_times:
            values = self.training_reader.read_values(tables.training, history)
            history_count, history_groups = values.shape[1], np.zeros(values.shape[1])
            if group_map is not None:
                codes = group_map[groups.astype(np.int64)]
                inputs[2], history_groups = np.where(codes < 0, -1 - groups, codes), values[-1]
            history_inputs = (
                *history_times.read_times(tables.training, history),
                history_groups,
                self.model.schema.hash_rows(values),
                values[self.series_columns],
            )
            inputs = [np.concatenate(pair, axis=-1) for pair in zip(history_inputs, inputs, strict=True)]
        seconds, clock_seconds, groups, hashes, numbers = inputs
        return build_timeline(seconds, clock_seconds, groups, hashes, history_count), numbers

    def _add_series_evidence(
        self, records: Records, values: np.ndarray, timeline: Timeline, series: SeriesScores
    ) -> None:
        assert self.series
        # A row without a time has position -1, which selects the entry without evidence.
        positions = timeline.positions[-values.shape[1] :]
        evidence, deviations = series.evidence[positions], series.deviations[positions].astype(float)
        cell_evidence = -np.log(records["p_value"])
        # A record high or low is no finding if the trend or the season predicts it.
        is_predicted = (
            (deviations > 0)
            & (deviations < MAX_PREDICTED_DEVIATION)
            & np.isin(records["column"], self.series_columns)
        )
        indexes = np.flatnonzero(is_predicted & (cell_evidence > 0))
        columns = records["column"][indexes]
        (low, high), cells = self.series.central_ranges[:, columns], values[columns, indexes]
        cell_evidence[indexes[(cells < low) | (cells > high)]] = 0

        is_outage = series.tests[positions] != SeriesTest.RESIDUAL
        ranking = np.where(
            deviations > 0, np.arcsinh(DEVIATION_WEIGHT * deviations), np.tanh(cell_evidence / 4)
        )
        # Time is the more specific context, so it explains a row unless a cell test has far more evidence.
        is_explained = (evidence > cell_evidence / 2) | (is_outage & (evidence > 0))
        is_explained |= (cell_evidence < 2) & np.isfinite(series.expected[positions])
        records["source"][is_explained] = SERIES_SOURCE
        columns = np.array([*self.series_columns, -1])[series.columns[positions]]
        records["column"][is_explained] = columns[is_explained]
        # The harmonic mean of the two p-values, as for the cell tests.
        evidence = np.logaddexp(evidence, cell_evidence) - math.log(2)
        records["p_value"] = np.exp(-np.maximum(evidence, 0))
        # Deviation ranks events better than evidence, which grows with a run's length. Flagged rows come first.
        ranking = np.maximum(ranking, EVIDENCE_WEIGHT * evidence)
        cutoff = context.compute_cutoff(records["p_value"], len(ranking), RANKING_DISCOVERY_RATE)
        records["score"] = np.where(
            records["p_value"] <= cutoff,
            MAX_UNFLAGGED_SCORE + ranking,
            MAX_UNFLAGGED_SCORE * np.tanh(ranking / MAX_UNFLAGGED_SCORE),
        )
        records |= {name: getattr(series, name)[positions] for name in SERIES_FIELDS}
        records["clock_seconds"] = np.append(timeline.clock_seconds, np.nan)[positions]

    def _add_vector_evidence(self, records: Records, vectors: VectorEvidence) -> None:
        """Take the harmonic mean of the two p-values, and rank by distance where the evidence is weak."""
        assert isinstance(self.model, AutoModel)
        offset = EVIDENCE_OFFSET if self.series else self.model.offset
        cell_evidence, scores = -np.log(records["p_value"]), records["score"]
        if not self.series and self.model.far_model is None:  # The score is only the cells' evidence.
            scores = np.where(cell_evidence > MIN_NAMED_CELL_EVIDENCE, cell_evidence - offset, -np.inf)
        is_explained = np.maximum(vectors.evidence - offset, vectors.ranking) > scores
        is_explained &= np.isfinite(vectors.ranking) & (cell_evidence < np.maximum(vectors.evidence, offset))
        records["source"][is_explained] = VECTOR_SOURCE
        records["column"][is_explained] = vectors.columns[is_explained]
        evidence = np.logaddexp(cell_evidence, vectors.evidence)
        records["p_value"] = np.minimum(2 * np.exp(-evidence), 1)
        records["score"] = np.maximum(np.maximum(scores, vectors.ranking), evidence - offset)

    def select_records(self, records: Records, cutoff: float) -> Records:
        """Return the records that pass the options' limits, in rank order. No p-value above `cutoff` is flagged."""
        options = self.options
        is_retained = records["score"] > (-np.inf if options.threshold is None else options.threshold)
        if options.flagged_only:
            is_retained &= records["p_value"] <= cutoff
        indexes = np.flatnonzero(is_retained)
        if options.top and not options.top_per and len(indexes) > options.top:
            scores = records["score"][indexes]
            indexes = indexes[scores >= np.partition(scores, -options.top)[-options.top]]
        records = take_records(records, indexes)
        order = argsort_records(records)
        if options.top_per:
            groups = records["group"][order]
            by_group, offsets = sort_by_group(groups, int(groups.max(initial=0)) + 1)
            leading = concatenate_ranges(
                offsets[:-1], np.minimum(offsets[1:], offsets[:-1] + options.top_per)
            )
            order = order[np.sort(by_group[leading])]
        return take_records(records, order[: options.top])


class Scoring:
    """One query's fitted model, scored rows and rules."""

    def __init__(self, plan: OutlierPlan, runner: TaskRunner) -> None:
        self.plan, self._runner, self.fitted = plan, runner, get_model(plan, runner)
        snapshot, options, fitted = plan.snapshot, plan.options, self.fitted
        reader, schema, self.rows, self.unscored = (
            fitted.reader,
            fitted.model.schema,
            fitted.rows,
            fitted.unscored,
        )
        new_columns, time_limits, vector_tests = None, {}, fitted.vector_tests
        if options.reference is not None:
            if fitted.series:
                require_time_columns(snapshot, fitted.series)
            require_comparable_keys(snapshot, options.reference, options.per)
            reader = TableReader(snapshot, plan.rows, reader.features, options.per)
            self.rows, self.unscored = find_unscored_rows(
                snapshot, plan.rows, reader, options.missing, plan.tests_whole_batch
            )
            schema, new_columns = Schema(reader.columns), reader.columns
            temporal = (
                j for j, feature in enumerate(reader.features) if feature.role is FeatureRole.TEMPORAL
            )
            time_limits = {j: -float(fitted.counts.extremes[j, 1]) for j in temporal}
            group_map = map_categories(reader, fitted, -1) if options.per else None
            vector_tests = [test.bind_new_rows(reader, group_map) for test in vector_tests]
        self.rules: list[Rule] = find_rules(plan, fitted, self.rows, reader)
        self.history: PTree | None = None
        series = None
        if fitted.series and self.rows.root_count:
            series = SeriesInput(TimeReader(snapshot, self.rows, fitted.series), fitted.central_ranges)
            self._windows = split_windows(snapshot, self.rows, fitted.series, reader)
            if options.reference is not None:
                end = np.fmax.reduce(series.times.read_times(snapshot, self._windows[0].selections)[0])
                self.history = select_history(
                    plan.training_snapshot, fitted.rows, fitted.series, fitted.reader, end
                )
                history_times = TimeReader(plan.training_snapshot, self.history, fitted.series)
                series = series._replace(history_times=history_times, group_map=group_map)
        options = replace(options, where=None, reference=None)
        rule_rowids = [rule.rowids for rule in self.rules]
        self.scorer = Scorer(
            fitted.model,
            reader,
            fitted.reader,
            schema,
            options,
            new_columns,
            time_limits,
            rule_rowids,
            series,
            vector_tests,
        )

    def list_batches(self) -> list[tuple[Batch, Batch]]:
        """Return each batch with its history. Only the first window of a series follows the reference in time."""
        if not self.scorer.series:
            batches = split_batches(self.rows, len(self.scorer.reader.columns), self.plan.workers.threads)
            return [(batch, ()) for batch in batches if batch]
        history = self.history.selections if self.history is not None else ()
        return [(window.selections, () if index else history) for index, window in enumerate(self._windows)]

    def score_rows(self) -> tuple[Records, float, int]:
        """Return the records of the result, the largest flagged p-value, and the number of flagged rows.

        With a limit the records are in rank order, and otherwise in rowid order.
        """
        options, batches = self.plan.options, self.list_batches()
        budget = MemoryBudget(self.plan.memory, self.plan.workers.memory_limit)
        calls = ((self.scorer, *batch) for batch in batches)
        parts, candidates = [create_empty_records()], [np.empty(0)]
        for records, p_values in self._runner.run_tasks(_run_scoring_task, calls, "Scoring", len(batches)):
            parts.append(records)
            candidates.append(p_values)
            if options.has_limit and options.top is None:
                budget.reserve_bytes(len(records["rowid"]) * estimate_result_row_bytes(self.plan.snapshot))
        p_values = np.concatenate(candidates)
        cutoff = self._compute_cutoff(p_values)
        records = {
            name: np.concatenate([part[name] for part in parts[bool(batches) :]]) for name in parts[-1]
        }
        if options.has_limit:
            records = self.scorer.select_records(records, cutoff)
            if self.scorer.defers_columns:
                is_model = records["source"] == MODEL_SOURCE
                records["column"][is_model] = self._find_columns(records["rowid"][is_model])
        elif len(batches) > 1:
            records = take_records(records, records["rowid"].argsort(kind="stable"))
        return records, cutoff, int(np.count_nonzero(p_values <= cutoff))

    def _find_columns(self, rowids: np.ndarray) -> np.ndarray:
        scorer, columns = self.scorer, np.empty(len(rowids), np.int16)
        for start in range(0, len(rowids), MIN_THREAD_ROWS):
            span = slice(start, start + MIN_THREAD_ROWS)
            values = scorer.shift_new_times(scorer.reader.take_values(self.plan.snapshot, rowids[span]))
            columns[span] = scorer.model.score_rows(values, scorer.new_columns).columns
        return columns

    def _compute_cutoff(self, p_values: np.ndarray) -> float:
        rate, model = self.plan.options.false_discovery_rate, self.fitted.model
        if self.plan.options.reference is None:
            return context.compute_cutoff(p_values, self.rows.root_count, rate)
        cutoff = context.compute_reference_cutoff(
            p_values, self.rows.root_count, rate, model.sample_p_values, model.row_count
        )
        # A monitor controls the false alarms of each batch, however long its history is.
        if self.scorer.series:
            return max(cutoff, context.compute_cutoff(p_values, self.rows.root_count, rate))
        return cutoff


def create_empty_records() -> Records:
    dtypes = {"rowid": np.int64, "score": float, "p_value": float, "column": np.int16, "source": np.int16}
    return {
        name: np.empty(0, dtype) for name, dtype in (dtypes | {"hash": np.uint64, "group": np.int32}).items()
    }


def take_records(records: Records, indexes: np.ndarray | slice) -> Records:
    return {name: array[indexes] for name, array in records.items()}


def argsort_records(records: Records) -> np.ndarray:
    """Order by descending score. The hash of a row's values breaks ties, so that load order has no effect."""

    def generate_keys() -> Iterator[np.ndarray]:
        yield -records["score"]
        yield (records["hash"] >> 11).astype(np.float64)
        yield records["rowid"].astype(np.float64)

    return argsort_by_keys(generate_keys())[0]


def _run_scoring_task(
    tables: Tables, scorer: Scorer, batch: Batch, history: Batch
) -> tuple[Records, np.ndarray]:
    """Return the records that may be in the result, and the p-values that may be flagged."""
    records, options = scorer.score_batch(tables, batch, history), scorer.options
    max_cutoff = MAX_FLAGGED_FRACTION * options.false_discovery_rate
    p_values = records["p_value"][records["p_value"] <= max_cutoff]
    if options.flagged_only:  # Which rows are flagged is unknown until all batches are scored.
        return take_records(records, np.flatnonzero(records["p_value"] <= max_cutoff)), p_values
    return scorer.select_records(records, max_cutoff) if options.has_limit else records, p_values
