"""The entry point of the model executor: builds the result and its notes from the scored records."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import map_table, text_to_arrow, to_arrow
from ptreedb.common.messages import format_count
from ptreedb.operators.outliers.memory_estimate import get_available_bytes, get_decoded_row_bytes
from ptreedb.operators.outliers.model.descriptions import (
    describe_records,
    get_column_indexes,
    list_column_names,
)
from ptreedb.operators.outliers.model.scoring import Records, Scoring, argsort_records, take_records
from ptreedb.operators.outliers.model.tasks import TaskRunner
from ptreedb.operators.outliers.notes import format_missing_notes, format_summary_note
from ptreedb.operators.outliers.output import build_result
from ptreedb.operators.outliers.plan import OutlierPlan, OutputSpec
from ptreedb.operators.result import OperatorResult
from ptreedb.runtime.memory import get_temporary_directory, make_spill_error

BATCH_ROWS = 1 << 18
ADDED_ROW_BYTES = 80  # of the columns that a result adds to the table's


def execute_plan(plan: OutlierPlan, output: OutputSpec) -> OperatorResult:
    with TaskRunner(plan) as runner:
        scoring = Scoring(plan, runner)
        records, cutoff, flagged_count = scoring.score_rows()
    builder = _ResultBuilder(scoring, output, cutoff)
    result = (
        builder.build_rank_order(records) if plan.options.has_limit else builder.build_load_order(records)
    )
    counters = {"rows": plan.rows.root_count, "flagged rows": flagged_count}
    return replace(result, notes=_format_notes(scoring, flagged_count), counters=counters)


class _ResultBuilder:
    def __init__(self, scoring: Scoring, output: OutputSpec, cutoff: float) -> None:
        self._scoring, self._plan, self._output, self._cutoff = scoring, scoring.plan, output, cutoff

    def build_rank_order(self, records: Records) -> OperatorResult:
        row_count = len(records["rowid"])
        # A LIMIT that was pushed down must give the same reasons as the full result.
        is_described = (
            np.ones(row_count, bool) if self._output.includes_why else records["p_value"] <= self._cutoff
        )
        columns = self._build_columns(records | {"rank": np.arange(1, row_count + 1)}, is_described)
        return self._build_table(records["rowid"], columns, pa.nulls(row_count, pa.string()))

    def build_load_order(self, records: Records) -> OperatorResult:
        """Return all rows. A table that exceeds the memory limit is memory-mapped from an unlinked file."""
        plan, ranks = self._plan, np.empty(len(records["rowid"]), np.int64)
        ranks[argsort_records(records)] = np.arange(1, len(ranks) + 1)
        records = records | {"rank": ranks}
        table_bytes = plan.rows.root_count * (get_decoded_row_bytes(plan.snapshot) + ADDED_ROW_BYTES)
        if plan.memory.min_bytes + table_bytes <= get_available_bytes(plan.workers.memory_limit):
            return next(self._generate_batches(records, plan.rows.root_count))
        directory = plan.workers.spill_directory or get_temporary_directory()
        batches = self._generate_batches(records, BATCH_ROWS)
        first = next(batches)
        try:
            with tempfile.TemporaryFile(dir=directory) as file:
                with pa.ipc.new_file(file, first.table.schema) as writer:
                    writer.write_table(first.table)
                    for batch in batches:
                        writer.write_table(batch.table)
                file.flush()
                return replace(first, table=map_table(file))
        except OSError as error:
            raise make_spill_error(directory, error) from error

    def _generate_batches(self, records: Records, batch_rows: int) -> Iterator[OperatorResult]:
        all_rowids, unscored_rows = self._plan.rows.to_numpy(), self._scoring.unscored
        unscored_rowids = [rows.to_numpy() for rows in unscored_rows.values()]
        for start in range(0, len(all_rowids), batch_rows):
            rowids = all_rowids[start : start + batch_rows]
            batch = take_records(records, slice(*records["rowid"].searchsorted([rowids[0], rowids[-1] + 1])))
            columns = self._build_columns(batch, batch["p_value"] <= self._cutoff)
            unscored = pa.nulls(len(rowids), pa.string())
            if unscored_rows:
                codes = np.select(
                    [np.isin(rowids, each) for each in unscored_rowids], range(1, len(unscored_rowids) + 1)
                )
                unscored = text_to_arrow(["", *unscored_rows]).take(to_arrow(codes, codes > 0))
                entries = to_arrow(np.cumsum(codes == 0) - 1, codes == 0)
                columns = {name: values.take(entries) for name, values in columns.items()}
            yield self._build_table(rowids, columns, unscored)

    def _build_columns(self, records: Records, is_described: np.ndarray) -> dict[str, pa.Array]:
        """Only the records in `is_described` get `why` and `expected_value`, which cost far more than a score."""
        descriptions = describe_records(self._scoring, take_records(records, np.flatnonzero(is_described)))
        entries = to_arrow(np.cumsum(is_described) - 1, is_described)
        has_expected = np.array([description.expected is not None for description in descriptions], bool)
        expected = text_to_arrow([description.expected or "" for description in descriptions])
        names = text_to_arrow(list_column_names(self._scoring))
        return {
            "rank": to_arrow(records["rank"]),
            "score": to_arrow(records["score"]),
            "why": text_to_arrow([description.reason for description in descriptions]).take(entries),
            "p_value": to_arrow(records["p_value"]),
            "is_outlier": to_arrow(records["p_value"] <= self._cutoff),
            "outlier_column": names.take(to_arrow(get_column_indexes(self._scoring, records))),
            "expected_value": expected.take(to_arrow(np.arange(len(descriptions)), has_expected)).take(
                entries
            ),
        }

    def _build_table(
        self, rowids: np.ndarray, columns: dict[str, pa.Array], unscored: pa.Array
    ) -> OperatorResult:
        plan, features = self._plan, self._plan.features
        if plan.options.has_limit:  # A narrow display prefers the columns that the reasons name.
            counts = Counter(columns["outlier_column"].to_pylist())
            features = sorted(features, key=lambda feature: -counts[feature.name])
        if len(rowids) == plan.rows.root_count and not plan.options.has_limit:
            rows = plan.snapshot.read(self._output.columns, plan.rows, plan.workers)
        else:
            rows = plan.snapshot.take(rowids, self._output.columns)
        ranks, scores = columns.pop("rank"), columns.pop("score")
        return build_result(plan, rowids, rows, ranks, scores, {"unscored": unscored, **columns}, features)


def _format_notes(scoring: Scoring, flagged_count: int) -> list[str]:
    plan, series = scoring.plan, scoring.fitted.series
    group_count = scoring.scorer.reader.group_count
    notes = [
        format_summary_note(plan, [plan.options.k] if plan.options.k else [], group_count),
        *plan.selection.notes,
    ]
    if series:
        notes.append(
            f"Treated as a time series along {series.name}. Set time_column to false if it is not one."
        )
    notes += format_missing_notes(0, {reason: rows.root_count for reason, rows in scoring.unscored.items()})
    if plan.on_cluster:
        notes.append("Ran on the cluster.")
    if not flagged_count:
        return [*notes, "No row is flagged as an outlier."]
    predicate = "is flagged as an outlier" if flagged_count == 1 else "are flagged as outliers"
    return [*notes, f"{format_count(flagged_count, 'row')} {predicate}."]
