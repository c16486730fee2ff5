"""Batches of rows, and the runner that applies a task to each on this process's threads or on a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from ptreedb.operators.outliers.partitioned.executor import OPEN_TABLES, TaskExecutor
from ptreedb.operators.outliers.partitioned.spill import Spill
from ptreedb.operators.outliers.plan import OutlierPlan
from ptreedb.ptree import PTree, Selection, node
from ptreedb.runtime.progress import Progress
from ptreedb.storage import Snapshot
lazy from ptreedb.operators.outliers.partitioned.run import open_executor

MAX_BATCH_ROWS, MAX_BATCH_CELLS = 1 << 17, 1 << 21
MIN_BATCH_ROWS = 1 << 13  # For a smaller batch, thread overhead exceeds the gain.

type Batch = Sequence[Selection]


class Tables(NamedTuple):
    scored: Snapshot
    training: Snapshot


class TaskRunner(ExitStack):
    """A task is called as task(tables, *arguments). A cluster is connected on first use, and released on exit."""

    def __init__(self, plan: OutlierPlan) -> None:
        super().__init__()
        self._plan = plan
        self._executor: TaskExecutor | None = None

    def run_tasks[Value](
        self, task: Callable[..., Value], calls: Iterable[Sequence[Any]], description: str, call_count: int
    ) -> Iterator[Value]:
        """Yield the results in any order. Only a few are pending at a time, so that memory is bounded."""
        plan = self._plan
        if plan.on_cluster:
            self._executor = executor = self._executor or self.enter_context(open_executor(plan))
            remote_calls = ((task, executor.spill, *call) for call in calls)
            yield from (
                result
                for _, result in executor.run_tasks(_run_remotely, remote_calls, description, call_count)
            )
            return
        tables, threads = Tables(plan.snapshot, plan.training_snapshot), plan.workers.threads
        with closing(Progress()) as progress:
            for index, wave in enumerate(batched(calls, threads, strict=False)):
                progress.update(description, index * threads, call_count)
                yield from plan.workers.map(lambda call: task(tables, *call), wave)


def split_batches(rows: PTree, column_count: int, threads: int) -> list[Batch]:
    """Divide `rows` into batches of adjacent rows. Small segments share a batch."""
    max_rows = min(
        MAX_BATCH_ROWS, MAX_BATCH_CELLS // column_count, max(-(-rows.root_count // threads), MIN_BATCH_ROWS)
    )
    batches: list[list[Selection]] = [[]]
    row_count = 0
    for selection in rows.selections:
        count = -(-selection.row_count // max_rows)
        parts = [selection] if count == 1 else _split_selection(selection, count)
        for part in parts:
            if row_count and row_count + part.row_count > max_rows:
                batches.append([])
                row_count = 0
            batches[-1].append(part)
            row_count += part.row_count
    return list(batches)


def _split_selection(selection: Selection, count: int) -> list[Selection]:
    arrays = zip(
        np.array_split(selection.word_indices, count), np.array_split(selection.words, count), strict=True
    )
    return [
        Selection(selection.segment, node.count_bits(words), indices, words)
        for indices, words in arrays
        if len(words)
    ]


def _run_remotely(task: Callable[..., Any], spill: Spill, *arguments: Any) -> Any:
    tables = OPEN_TABLES[spill]
    return task(Tables(tables[0], tables[-1]), *arguments)
