"""The in-memory executor: runs the detector on each group index, ranks the rows, and builds the result.

A position is an index into `plan.rows`, in rowid order. An entry is an index into the concatenated scored batches.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.common.messages import format_count, format_list
from ptreedb.detectors.interface import DetectorContext, InsufficientDataError
from ptreedb.features import imputation
from ptreedb.features.feature import read_features
from ptreedb.features.grouping import sort_by_group
from ptreedb.operators.outliers.group_index import FeatureMatrix, GroupIndex, RowMapping
from ptreedb.operators.outliers.index_cache import get_index_cache
from ptreedb.operators.outliers.memory_estimate import NEIGHBOR_BYTES, MemoryBudget, estimate_result_row_bytes
from ptreedb.operators.outliers.notes import format_detector_notes, format_missing_notes, format_summary_note
from ptreedb.operators.outliers.output import build_ranked_result, build_result
from ptreedb.operators.outliers.plan import OutlierPlan, OutputSpec
from ptreedb.operators.outliers.ranking import GroupBatch, Ranking, concatenate, limit_each_group, rank_rows
from ptreedb.operators.outliers.reasons import compute_reasons
from ptreedb.operators.outliers.scoring import filter_scores, mark_unscorable_rows, run_detector
from ptreedb.operators.outliers.training_set import TrainingSet
from ptreedb.operators.outliers.validation import validate_complete_rows
from ptreedb.operators.result import OperatorResult
from ptreedb.ptree import PTree
from ptreedb.search.queries import build_external_queries
from ptreedb.search.top_n import Cutoff
from ptreedb.search.z_order import VALUES_PER_TASK


def execute_plan(plan: OutlierPlan, output: OutputSpec) -> OperatorResult:
    execution = Execution(plan, load_training_set(plan))
    execution.score_rows()
    return execution.build_result(output)


def load_training_set(plan: OutlierPlan) -> TrainingSet:
    """Return the plan's training set, from the index cache if possible. Raise if no group can be searched."""
    training_set = get_index_cache(plan.training_snapshot).get_training_set(
        plan.training_snapshot,
        plan.training_rows,
        plan.training_key,
        plan.selection,
        plan.memory,
        plan.workers,
    )
    validate_complete_rows(
        plan.options,
        int(training_set.group_sizes.max()),
        has_missing_values=training_set.incomplete.row_count > 0,
        varies=any(each.index.tree.point_count > 1 for each in training_set.group_indexes),
    )
    return training_set


class Execution:
    def __init__(self, plan: OutlierPlan, training_set: TrainingSet) -> None:
        self.plan, self.options, self.workers = plan, plan.options, plan.workers
        self.training_set = training_set
        self.batches: list[GroupBatch] = []
        self._unscored: dict[str, list[np.ndarray]] = defaultdict(list)  # positions, by reason
        self._has_reference = plan.options.reference is not None
        self.shared_cutoff = Cutoff(plan.options.top, plan.options.threshold)
        self._budget = MemoryBudget(plan.memory, plan.workers.memory_limit)

    def score_rows(self) -> None:
        """Fill `batches`, and record the reason for each row that cannot be scored."""
        external = self.training_set.incomplete
        if self._has_reference:
            external = self.training_set.read_rows(self.plan.snapshot, self.plan.rows, self.workers)
        is_unscorable = mark_unscorable_rows(external.values, self.options)
        if is_unscorable.any():
            self._record_missing_values(external.select_rows(np.flatnonzero(is_unscorable), self.workers))
            external = external.select_rows(np.flatnonzero(~is_unscorable), self.workers)

        group_errors = {}
        for group_index, group_rows in self.training_set.split_by_group(external, self.workers):
            try:
                self.batches += self._score_group(group_index, group_rows)
            except InsufficientDataError as error:
                if not self.options.per:
                    raise
                group_errors[int(group_index.groups[0])] = str(error)
        if self.options.per:
            self._record_unscored_groups(external, group_errors)
        if not self.batches:
            raise InsufficientDataError(f"No group can be scored. {next(iter(group_errors.values()))}")
        if self.options.has_limit:
            self._budget.reserve_bytes(
                self._count_result_rows() * estimate_result_row_bytes(self.plan.snapshot)
            )

    def build_result(self, output: OutputSpec) -> OperatorResult:
        ranking = rank_rows(self.batches, by_mean_distance="k" in self.options.detector.parameters)
        if self.options.top_per:
            ranking = limit_each_group(ranking, self.batches, self.options.top_per)
        build = self.build_rank_order if self.options.has_limit else self.build_load_order
        return replace(build(ranking, output), notes=self.format_notes(), counters=self.collect_counters())

    def build_rank_order(self, ranking: Ranking, output: OutputSpec) -> OperatorResult:
        ranking = ranking.select_rows(slice(self.options.top))
        reasons = (
            compute_reasons(
                self.plan.features,
                self.batches,
                ranking.entries,
                self.training_set.sample,
                get_rowids=self._get_training_rowids,
            )
            if output.includes_why
            else None
        )
        scores, columns = self._take_scores(to_arrow(ranking.entries))
        rowids = self.plan.rows.get_rowids_at(ranking.positions)
        return build_ranked_result(self.plan, output, rowids, scores, reasons, columns)

    def build_load_order(self, ranking: Ranking, output: OutputSpec) -> OperatorResult:
        rows, row_count = self.plan.rows, self.plan.rows.root_count
        ranks, reason_codes = np.zeros(row_count, np.int64), np.zeros(row_count, np.int32)
        ranks[ranking.positions] = np.arange(1, len(ranking.positions) + 1)
        for code, positions in enumerate(self._unscored.values(), 1):
            reason_codes[np.concatenate(positions)] = code
        if len(ranking.positions) + np.count_nonzero(reason_codes) < row_count:
            # Omit the rows that the detector rejected, as `som` does.
            retained = np.flatnonzero(ranks | reason_codes)
            rows = PTree.from_rowids(rows.layout, rows.get_rowids_at(retained))
            ranks, reason_codes = ranks[retained], reason_codes[retained]
        is_scored, unscored = None, pa.nulls(len(ranks), pa.string())
        if self._unscored:
            is_scored = ranks > 0
            unscored = text_to_arrow(["", *self._unscored]).take(to_arrow(reason_codes, reason_codes > 0))
        scores, columns = self._take_scores(
            to_arrow(np.concatenate([[0], ranking.entries])[ranks], is_scored)
        )
        table = self.plan.snapshot.read(output.columns, rows, self.workers)
        added_columns = {"unscored": unscored, **columns}
        return build_result(
            self.plan, rows.to_numpy(), table, to_arrow(ranks, is_scored), scores, added_columns
        )

    def format_notes(self) -> list[str]:
        contexts = [batch.context for batch in self.batches]
        external = [context.queries.values for context in contexts if not context.queries.is_self_query]
        incomplete_count = sum(int(np.isnan(values).any(axis=0).sum()) for values in external)
        incomplete_count += self.training_set.pruned_incomplete_count
        unscored_counts = {reason: sum(map(len, positions)) for reason, positions in self._unscored.items()}
        k_values, group_count = {context.k for context in contexts}, self.training_set.grouping.group_count
        return [
            format_summary_note(self.plan, k_values, group_count),
            *self.training_set.notes,
            *format_missing_notes(incomplete_count, unscored_counts),
            *format_detector_notes([batch.scores for batch in self.batches]),
        ]

    def collect_counters(self) -> dict[str, int]:
        cutoffs, access_paths = {batch.context.cutoff for batch in self.batches}, Counter[str]()
        for context in (batch.context for batch in self.batches):
            if path := context.index.access_paths.get(context.queries.is_self_query):
                access_paths[f"distinct rows by {path}"] += context.queries.values.shape[1]
        return {
            "rows": self.plan.rows.root_count,
            "distinct rows": sum(batch.context.queries.values.shape[1] for batch in self.batches),
            **access_paths,
            "distinct rows pruned": sum(cutoff.pruned_points for cutoff in cutoffs),
            "cells": sum(len(batch.context.queries.batches) for batch in self.batches),
            "cells pruned": sum(cutoff.skipped_leaves for cutoff in cutoffs),
        }

    def _score_group(self, group_index: GroupIndex, external: FeatureMatrix) -> list[GroupBatch]:
        options, index, cutoff = self.options, group_index.index, self.shared_cutoff
        if options.top_per:
            cutoff = Cutoff(options.top_per if len(group_index.groups) == 1 else None, options.threshold)
        k, tree = options.k or group_index.default_k, index.tree
        context = DetectorContext(
            graph=index,
            queries=group_index.self_queries or index.self_queries,
            k=k,
            detector=options.detector,
            parameters=options,
            cutoff=cutoff,
            workers=self.workers,
            incomplete=None if self._has_reference else external.values,
            reserve_neighbors=self._budget.reserve_neighbors,
        )
        self._budget.reserve_bytes(index.estimate_category_bytes())
        # Without duplicates, the lists of points are the lists of rows.
        if tree.point_count < tree.row_count:
            self._budget.reserve_bytes(
                NEIGHBOR_BYTES * k * options.detector.row_list_multiple * tree.point_count
            )
        if options.can_prune and not cutoff.prunes:
            self._budget.reserve_neighbors(tree.point_count * k)

        def score_queries(context: DetectorContext, row_mapping: RowMapping) -> GroupBatch:
            batch = filter_scores(context, run_detector(context), options.threshold, options.flagged_only)
            return GroupBatch(context, batch.ids, batch.scores, group_index.groups, row_mapping)

        batches = [] if self._has_reference else [score_queries(context, group_index.row_mapping)]
        # An empty result still needs one batch, which supplies the detector's columns.
        if external.row_count or not (batches or self.batches):
            queries, order = build_external_queries(tree, external.values, external.groups)
            ids = np.arange(len(order))
            row_mapping = RowMapping(ids, ids + 1, order, external.positions)
            batches.append(score_queries(replace(context, queries=queries), row_mapping))
        return batches

    def _get_training_rowids(self, context: DetectorContext, points: np.ndarray) -> np.ndarray:
        """Return the first rowid of each of `points` in the index of `context`."""
        [group_index] = (each for each in self.training_set.group_indexes if each.index is context.graph)
        return self.plan.training_rows.get_rowids_at(
            group_index.row_mapping.expand_ids(points, max_count=1)[0]
        )

    def _count_result_rows(self) -> int:
        """Return an upper bound on the rows that pass `threshold`, `top` and `top_per`."""
        row_count = sum(batch.row_mapping.count_rows(batch.ids) for batch in self.batches)
        if self.options.top_per:
            row_count = min(row_count, self.options.top_per * self.training_set.grouping.group_count)
        return row_count if self.options.top is None else min(row_count, self.options.top)

    def _take_scores(self, entries: pa.Array) -> tuple[pa.Array, dict[str, pa.Array]]:
        """Return the scores and the detector's columns at `entries`, with NULL for a NULL entry."""

        def take_column(name: str) -> pa.Array:
            chunks = [batch.scores.columns[name] for batch in self.batches]
            arrays = [to_arrow(chunk) if isinstance(chunk, np.ndarray) else chunk for chunk in chunks]
            column = pa.concat_arrays(arrays).take(entries)
            return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

        scores = to_arrow(concatenate([batch.scores.values for batch in self.batches])).take(entries)
        names = list(self.batches[0].scores.columns)
        columns = (
            self.workers.map(take_column, names)
            if len(entries) > VALUES_PER_TASK
            else map(take_column, names)
        )
        return scores, dict(zip(names, columns, strict=True))

    def _record_missing_values(self, rows: FeatureMatrix) -> None:
        plan, positions = self.plan, rows.get_positions(np.arange(rows.row_count))
        rowids = plan.rows.get_rowids_at(positions)
        values = rows.values
        if self.options.metric == "cosine":  # Normalization has made these rows all NaN.
            values = read_features(
                plan.features, plan.snapshot, PTree.from_rowids(plan.rows.layout, rowids), self.workers
            )
            is_missing = imputation.mark_incomplete_rows(values)
            if not is_missing.all():
                names = format_list(dict.fromkeys(feature.name for feature in plan.features))
                self._unscored[f"{names} is a zero vector, which has no cosine"].append(
                    positions[~is_missing]
                )
            values, positions, rowids = values[:, is_missing], positions[is_missing], rowids[is_missing]
        for reason, indices in imputation.find_missing_reasons(plan.features, values, plan.snapshot, rowids):
            self._unscored[reason.text].append(positions[indices])

    def _record_unscored_groups(self, external: FeatureMatrix, group_errors: dict[int, str]) -> None:
        """Record a reason for the rows of each group without scores, unless they already have one."""
        sizes = np.append(self.training_set.group_sizes, 0)
        is_unscored_group = np.ones(len(sizes), bool)
        for batch in self.batches:
            is_unscored_group[batch.groups] = False
        groups = external.groups if self._has_reference else self.training_set.grouping.groups
        needs_reason = is_unscored_group[groups]
        if not self._has_reference:
            for recorded in self._unscored.values():
                needs_reason[np.concatenate(recorded)] = False
        indices = np.flatnonzero(needs_reason)
        order, offsets = sort_by_group(groups[indices], len(sizes))
        positions = external.get_positions(indices[order]) if self._has_reference else indices[order]
        for group in np.flatnonzero(np.diff(offsets)).tolist():
            reason = group_errors.get(group) or self._format_group_reason(int(sizes[group]))
            self._unscored[reason].append(positions[offsets[group] : offsets[group + 1]])

    def _format_group_reason(self, size: int) -> str:
        k, rows = self.options.k or 1, format_count(size, "row")
        if self._has_reference:
            return f"group has {rows} in the reference, k is {k}" if size else "group is not in the reference"
        return f"group has {rows}, k is {k}" if size <= k else f"group's {rows} are all equal"
