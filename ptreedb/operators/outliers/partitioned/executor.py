"""Runs tasks on an Executor. A task is a plain function of picklable arguments, and uses one thread."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ptreedb.operators.outliers.partitioned.spill import Spill, create_spill
from ptreedb.runtime.progress import Progress
from ptreedb.runtime.threads import POLL_INTERVAL_SECONDS, FallbackExecutor, ThreadPool
from ptreedb.storage import Snapshot

OPEN_TABLES: dict[Spill, Sequence[Snapshot]] = {}
"""The snapshots that each run reads, in every process that executes its tasks."""

ONE_THREAD = ThreadPool(1)
ONE_THREAD.shows_progress = False


class TaskExecutor(NamedTuple):
    spill: Spill
    submit: Callable[..., Future[Any]]
    slots: int  # tasks that run at once
    slots_per_process: int  # tasks that share one `memory_limit`
    memory_limit: int
    is_local: bool

    def run_tasks[Value](
        self,
        task: Callable[..., Value],
        calls: Iterable[Sequence[Any]],
        description: str = "",
        call_count: int = 0,
    ) -> Iterator[tuple[int, Value]]:
        """Yield each call's index and result as it finishes. `calls` is consumed only shortly ahead of execution."""
        pending, running, done = enumerate(calls), dict[Future[Value], int](), 0
        # A cluster gets extra queued tasks, so that no slot waits for a message.
        max_running = self.slots if self.is_local else self.slots + self.slots // 2
        with closing(Progress()) as progress:
            while True:
                for index, call in islice(pending, max_running - len(running)):
                    running[self.submit(task, *call)] = index
                if not running:
                    return
                for future in wait(running, POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
                    done += 1
                if description:
                    progress.update(description, done, call_count)

    def map[Value](
        self, task: Callable[..., Value], calls: Sequence[Sequence[Any]], description: str = ""
    ) -> list[Value]:
        """Return each call's result, in order."""
        results = dict(self.run_tasks(task, calls, description, len(calls)))
        return [results[index] for index in range(len(calls))]


@contextmanager
def register_tables(spill: Spill, tables: Sequence[Snapshot]) -> Iterator[None]:
    OPEN_TABLES[spill] = tables
    try:
        yield
    finally:
        OPEN_TABLES.pop(spill, None)


@contextmanager
def open_thread_executor(
    tables: Sequence[Snapshot], directory: Path, workers: ThreadPool
) -> Iterator[TaskExecutor]:
    """Yield an executor on this process's threads, with a spill directory in `directory`."""
    pool: Executor = FallbackExecutor(workers.threads, thread_name_prefix="ptreedb")
    with ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)  # Runs last: removing the spill stops the tasks.
        spill = stack.enter_context(create_spill(directory))
        stack.enter_context(register_tables(spill, tables))
        yield TaskExecutor(spill, pool.submit, workers.threads, workers.threads, workers.memory_limit, True)
