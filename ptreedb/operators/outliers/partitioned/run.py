"""The entry point of the partitioned executor."""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ptreedb.common.messages import format_count
from ptreedb.operators.outliers.index_cache import get_index_cache
from ptreedb.operators.outliers.memory_estimate import (
    DEFAULT_K,
    estimate_result_row_bytes,
    get_available_bytes,
    make_memory_error,
)
from ptreedb.operators.outliers.partitioned import lof, scoring
from ptreedb.operators.outliers.partitioned.budget import MIN_TASK_BYTES, allocate_budget
from ptreedb.operators.outliers.partitioned.executor import TaskExecutor, open_thread_executor
from ptreedb.operators.outliers.partitioned.external_sort import rank_all_rows
from ptreedb.operators.outliers.partitioned.results import build_load_order, build_rank_order
from ptreedb.operators.outliers.partitioned.top_n import ResultLimit, find_reasons, find_top_records
from ptreedb.operators.outliers.partitioned.training_set import PartitionedTrainingSet
from ptreedb.operators.outliers.plan import OutlierPlan, OutputSpec
from ptreedb.operators.result import OperatorResult
from ptreedb.runtime.memory import format_size, get_temporary_directory
lazy from ptreedb.operators.outliers.partitioned.dask_executor import open_dask_executor


def execute_plan(plan: OutlierPlan, output: OutputSpec) -> OperatorResult:
    with open_executor(plan) as executor:
        result = _run_tasks(executor, plan, output)
    partitions = format_count(result.counters["partitions"], "partition")
    purpose = (
        "on the cluster" if plan.on_cluster else f"to keep within {format_size(plan.workers.memory_limit)}"
    )
    return replace(result, notes=[*result.notes, f"Ran in {partitions}, {purpose}."])


def _run_tasks(executor: TaskExecutor, plan: OutlierPlan, output: OutputSpec) -> OperatorResult:
    options, limit = plan.options, _compute_result_limit(plan)
    row_count = max(plan.rows.root_count, plan.training_rows.root_count)
    task = f"{options.method} out of core on {row_count:,} rows"
    executor, budget = allocate_budget(executor, task, row_count, len(plan.features), options.k or DEFAULT_K)
    training_set = PartitionedTrainingSet(executor, budget, plan)

    config, score_block = training_set.config, scoring.score_block
    point_blocks = training_set.create_point_blocks(options.can_prune)
    if options.detector.partitioned_scoring == "densities":
        lof.spill_densities(executor, config, point_blocks)
        score_block = lof.score_block
    blocks = point_blocks if options.reference is None else []
    blocks += training_set.create_external_blocks(options.can_prune, len(blocks))
    # An empty result still needs one block, which supplies the detector's columns.
    blocks = blocks or [point_blocks[0]._replace(points=range(0))]

    counters = {"rows": plan.rows.root_count, "partitions": training_set.partition_count}
    if options.has_limit:
        records, pruned = find_top_records(
            executor, config, blocks, limit, None if options.can_prune else score_block
        )
        reasons = None
        if output.includes_why:
            reasons = find_reasons(
                executor, config, plan.features, blocks, records, training_set.draw_sample()
            )
        result, counters = build_rank_order(plan, output, records, reasons), counters | pruned
    else:
        first_rowids = np.array(
            [training_set.reader.read_rowids(each)[0] for each in training_set.scan_ranges]
        )
        ranks, empty = rank_all_rows(
            executor, config, blocks, score_block, plan.rows.root_count, first_rowids
        )
        result = build_load_order(plan, output, training_set, ranks, empty)
    return replace(result, notes=training_set.notes, counters=counters)


def _compute_result_limit(plan: OutlierPlan) -> ResultLimit:
    """A result in rank order is held in memory, and so is each task's buffer of candidates for it."""
    top, memory_limit = plan.options.top, plan.workers.memory_limit
    row_bytes = estimate_result_row_bytes(plan.snapshot) + 48 * (len(plan.features) + 5)
    max_rows = max(get_available_bytes(memory_limit) // 2, MIN_TASK_BYTES) // row_bytes
    if (row_count := min(top or 0, plan.rows.root_count)) > max_rows:
        hint = "Without top, all rows are scored within the limit."
        raise make_memory_error(f"The top {row_count:,}", 2 * row_count * row_bytes, memory_limit, hint)
    return ResultLimit(top, max_rows, memory_limit)


def open_executor(plan: OutlierPlan) -> AbstractContextManager[TaskExecutor]:
    """Release the cached indexes, and open the plan's threads or cluster with a new spill directory."""
    tables = [plan.snapshot] if plan.options.reference is None else [plan.snapshot, plan.training_snapshot]
    for table in tables:
        get_index_cache(table).clear()
    open_tasks = open_dask_executor if plan.on_cluster else open_thread_executor
    return open_tasks(tables, _choose_spill_parent(plan), plan.workers)


def _choose_spill_parent(plan: OutlierPlan) -> Path:
    if plan.workers.spill_directory:
        return Path(plan.workers.spill_directory)
    directory = plan.snapshot.descriptor.directory
    if directory and (plan.on_cluster or os.access(directory, os.W_OK)):
        return directory
    return get_temporary_directory()
