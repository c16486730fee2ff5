"""The training rows of a partitioned run: scaled, partitioned, indexed, and divided into blocks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ptreedb.features.imputation import MissingReason
from ptreedb.features.scaling import format_scaling_notes, scale_columns
from ptreedb.operators.outliers.comparison import Sample
from ptreedb.operators.outliers.group_index import get_default_k
from ptreedb.operators.outliers.notes import format_missing_notes, format_summary_note
from ptreedb.operators.outliers.partitioned.budget import TaskBudget
from ptreedb.operators.outliers.partitioned.executor import TaskExecutor
from ptreedb.operators.outliers.partitioned.partitioner import (
    create_partitions,
    send_external_queries,
    send_training_rows,
)
from ptreedb.operators.outliers.partitioned.scan import (
    SCORED_TABLE,
    TRAINING_TABLE,
    FeatureReader,
    ScanRange,
    split_rows,
)
from ptreedb.operators.outliers.partitioned.scoring import Block, ScoringConfig
from ptreedb.operators.outliers.partitioned.shuffle import Shuffle, split_slices
from ptreedb.operators.outliers.partitioned.statistics import (
    ScannedColumn,
    collect_statistics,
    create_spread_sources,
)
from ptreedb.operators.outliers.partitioned.trees import build_partition_trees, sample_partition
from ptreedb.operators.outliers.plan import OutlierPlan
from ptreedb.operators.outliers.sampling import build_sample, get_sample_size
from ptreedb.operators.outliers.validation import validate_complete_rows
from ptreedb.runtime.threads import ThreadPool

CONCURRENT_COLUMNS = 4  # Their passes overlap, so that no slot is idle while one pass finishes.


class PartitionedTrainingSet:
    """Also sends each scored row that is not in a tree, an external query, to its nearest partition."""

    def __init__(self, executor: TaskExecutor, budget: TaskBudget, plan: OutlierPlan) -> None:
        spill, features, training_count = executor.spill, plan.features, plan.training_rows.root_count
        has_reference = plan.options.reference is not None
        # Tasks need neither, and cannot unpickle them.
        options = replace(plan.options, where=None, reference=None)
        self.scan_ranges = training_ranges = split_rows(spill, SCORED_TABLE, plan.rows, budget.max_rows)
        if has_reference:
            training_ranges = split_rows(spill, TRAINING_TABLE, plan.training_rows, budget.max_rows)
        reader = FeatureReader(spill, tuple(features))
        if options.missing == "median":
            reader = reader._replace(fill_values=_compute_medians(executor, reader, training_ranges))
        self.reader, self._executor = reader, executor

        sample_size = -(-budget.sample_size * training_count // max(plan.rows.root_count, training_count))
        complete = collect_statistics(executor, reader, training_ranges, sample_size)
        self._row_count = row_count = complete.row_count
        varies = bool((complete.low < complete.high).any())
        validate_complete_rows(plan.options, row_count, row_count < training_count, varies)
        columns = create_spread_sources(executor, reader, complete)
        scaling = scale_columns(
            features, columns, np.array([row_count]), options.scale, ThreadPool(CONCURRENT_COLUMNS)
        )
        self._metric = scaling.metric
        self.config = ScoringConfig(spill, options, options.k or int(get_default_k(row_count)), budget)

        max_sample_rows = budget.partition_rows * complete.sample.shape[1] / row_count
        count = create_partitions(spill, complete.sample, scaling.metric, max_sample_rows)
        calls = [(reader, each, count) for each in complete.scan_ranges if each.row_count]
        shuffle = Shuffle(spill, executor.map(send_training_rows, calls, "Partitioning"), count)
        self._block_offsets = build_partition_trees(executor, shuffle, scaling.metric, budget)
        self.partition_count = len(self._block_offsets)

        sources = self.scan_ranges
        if not has_reference:  # Then only incomplete rows are external queries.
            pairs = zip(training_ranges, complete.scan_ranges, strict=True)
            sources = [each for each, subset in pairs if subset.row_count < each.row_count]
        external_calls = [(reader, each, count, options, has_reference) for each in sources]
        results = executor.map(send_external_queries, external_calls, "Partitioning")
        self.external_queries = dict(zip(sources, results, strict=True))
        self._external_shuffle = Shuffle(spill, [each.output for each in results], count)

        unscored = sum((Counter(each.unscored_counts) for each in results), Counter[MissingReason]())
        self.notes = [
            format_summary_note(plan, [self.config.k]),
            *plan.selection.notes,
            *format_scaling_notes(features, [scaling]),
            *format_missing_notes(
                sum(each.incomplete_count for each in results),
                {reason.text: unscored[reason] for reason in sorted(unscored)},
            ),
        ]

    def create_point_blocks(self, can_prune: bool) -> list[Block]:
        """Divide the trees' points into blocks. A pruned search retains few lists, so its block is a partition."""
        ranges = [
            (partition, range(start, stop))
            for partition, offsets in self._block_offsets.items()
            for start, stop in ([(0, offsets[-1])] if can_prune else pairwise(offsets))
        ]
        return [Block(number, partition, points) for number, (partition, points) in enumerate(ranges)]

    def create_external_blocks(self, can_prune: bool, first_number: int) -> list[Block]:
        """Divide the external queries into blocks. Those of a partition without a tree start at the first tree."""
        budget, first_tree = self.config.budget, next(iter(self._block_offsets))
        max_queries = budget.max_rows // 4 if can_prune else budget.max_queries
        batches = [
            (partition if partition in self._block_offsets else first_tree, slices)
            for partition in range(len(self._external_shuffle.sizes))
            for slices in split_slices(self._external_shuffle.get_slices(partition), max_queries)
        ]
        return [
            Block(number, partition, external_slices=slices)
            for number, (partition, slices) in enumerate(batches, first_number)
        ]

    def draw_sample(self) -> Sample:
        """Return the sample for `why`, which equals the one that is drawn in memory."""
        calls = [(self.config.spill, partition, self._row_count) for partition in self._block_offsets]
        samples = self._executor.map(sample_partition, calls, "Sampling")
        hashes, values = (np.concatenate(arrays, axis=-1) for arrays in zip(*samples, strict=True))
        values = values.take(np.argsort(hashes)[: get_sample_size(len(values))], axis=1)
        return build_sample(values, np.array([0, values.shape[1]]), self._row_count, self._metric)


def _compute_medians(
    executor: TaskExecutor, reader: FeatureReader, scan_ranges: Sequence[ScanRange]
) -> np.ndarray:
    columns = [
        ScannedColumn(executor, reader.select_feature(j), scan_ranges, np.empty(0))
        for j in range(len(reader.features))
    ]
    return np.array(ThreadPool(CONCURRENT_COLUMNS).map(ScannedColumn.compute_median, columns))
