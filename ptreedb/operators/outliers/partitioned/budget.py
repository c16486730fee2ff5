"""Divides the memory limit among concurrent tasks, and within each task."""

import math
from typing import NamedTuple

from ptreedb.operators.outliers.memory_estimate import (
    NEIGHBOR_BYTES,
    estimate_tree_row_bytes,
    get_available_bytes,
    make_memory_error,
)
from ptreedb.operators.outliers.partitioned.executor import TaskExecutor
from ptreedb.runtime.simd import WIDE_LANES

MIN_TASK_BYTES = 64_000_000  # A task may always use this much. A smaller limit only makes partitions smaller.
PREFERRED_TASK_BYTES = (
    250_000_000  # Threads stay idle rather than get less, as small partitions are mostly boundary.
)
MAX_ROWS = 1 << 22  # A larger partition would save little work and unbalance the tasks.
MAX_QUERIES = 1 << 16
ROWS_FRACTION, LISTS_FRACTION = 0.8, 0.2  # of a task's memory
FILL_FACTOR = 0.8  # of the partitions, as estimated from the sample; the rest absorbs sampling error
SAMPLE_ROWS_PER_PARTITION, DEFAULT_SAMPLE_SIZE = 256, 1 << 16
PARTITIONS_PER_SLOT = 2


class TaskBudget(NamedTuple):
    """A task holds its partition's tree, one other tree, and the neighbor lists of some queries."""

    max_rows: int  # that a task reads at once
    partition_rows: int  # the target size of a partition
    max_queries: int  # whose lists a task holds at once
    sample_size: int  # of the sample from which the splits are chosen


def allocate_budget(
    executor: TaskExecutor, task: str, n: int, d: int, k: int
) -> tuple[TaskExecutor, TaskBudget]:
    """Return `executor` limited to the slots that fit for n rows of d features, and the budget of each task."""
    # A task builds one tree, or maps two, or sorts a range of the ranking.
    row_bytes = max(estimate_tree_row_bytes(d), 2 * (13 * d + 16), 8 * d + 160)
    query_bytes = k * (5 * NEIGHBOR_BYTES + 16 * d)
    # The sample grows with the number of partitions, and must itself fit in one.
    min_rows = int(math.sqrt(n * SAMPLE_ROWS_PER_PARTITION / FILL_FACTOR))
    min_bytes = int(max(min_rows * row_bytes / ROWS_FRACTION, WIDE_LANES * query_bytes / LISTS_FRACTION))
    available_bytes = get_available_bytes(executor.memory_limit)
    if executor.is_local:
        max_slots = max(available_bytes // min_bytes, 2 if min_bytes <= MIN_TASK_BYTES else 1)
        slots = min(executor.slots, max(available_bytes // PREFERRED_TASK_BYTES, 2), max_slots)
        executor = executor._replace(slots=slots, slots_per_process=slots)
    task_bytes = available_bytes // executor.slots_per_process
    if min_bytes > max(task_bytes, MIN_TASK_BYTES):
        raise make_memory_error(task, min_bytes * executor.slots_per_process, executor.memory_limit)

    max_rows = max(min(int(ROWS_FRACTION * task_bytes / row_bytes), MAX_ROWS), WIDE_LANES, min_rows // 16)
    partition_rows = min(int(max_rows * FILL_FACTOR), -(-n // (executor.slots * PARTITIONS_PER_SLOT)))
    max_queries = max(min(int(LISTS_FRACTION * task_bytes / query_bytes), MAX_QUERIES), WIDE_LANES)
    sample_size = max(SAMPLE_ROWS_PER_PARTITION * -(-n // partition_rows), min(DEFAULT_SAMPLE_SIZE, max_rows))
    return executor, TaskBudget(max_rows, partition_rows, max_queries, min(sample_size, n))
