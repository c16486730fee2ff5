"""Thread pools for kernels that release the GIL.

numba's `prange` is either not fork-safe or not thread-safe, depending on its threading layer, so tasks are
scheduled here instead. Keep each task well under a second, because Ctrl-C is only handled between tasks.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache
from typing import Any

from ptreedb.runtime.memory import get_default_memory_limit
from ptreedb.runtime.progress import Progress

TASKS_PER_THREAD = 4
TARGET_TASK_SECONDS = 0.02
MIN_TASK_SECONDS = 0.001
POLL_INTERVAL_SECONDS = 0.05

Interrupt = Callable[[], object] | None


def get_core_count() -> int:
    """The number of cores that this process may run on."""
    return os.process_cpu_count() or 1


class FallbackExecutor(ThreadPoolExecutor):
    """An executor that runs a task on the calling thread if it cannot use another.

    ThreadPoolExecutor refuses tasks once the main thread has finished, although other threads may still run queries.
    """

    def submit[Value](self, function: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Future[Value]:
        future, claim = Future[Value](), threading.Lock()

        def run_once() -> None:
            # If starting a thread failed, the task is also in the pool's queue.
            if claim.acquire(blocking=False) and future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        try:
            super().submit(run_once)
        except RuntimeError:
            run_once()
        return future


@cache
def _get_executor(worker_count: int, process_id: int) -> FallbackExecutor:
    # Keyed by process, because a forked child inherits a pool but not its threads.
    return FallbackExecutor(worker_count, thread_name_prefix="ptreedb")


class ThreadPool:
    """Runs tasks on at most `threads` threads, including the calling thread.

    It also holds the connection's other resource settings: memory limit, Dask scheduler and spill directory.
    """

    def __init__(
        self,
        threads: int | None = None,
        memory_limit: int | None = None,
        scheduler: Any = None,
        spill_folder: str | None = None,
    ) -> None:
        self.threads, self.memory_limit = (
            threads or get_core_count(),
            memory_limit or get_default_memory_limit(),
        )
        self.scheduler, self.spill_directory = scheduler, spill_folder
        self.shows_progress = True

    def map[Item, Value](self, function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """Return `function(item)` for each item, in order. Calls may nest. The first exception cancels the rest."""
        pending = deque(enumerate(items))
        results: list[Any] = [None] * len(pending)

        def run_worker() -> None:
            try:
                while True:
                    try:
                        index, item = pending.popleft()
                    except IndexError:
                        return
                    results[index] = function(item)
            finally:
                pending.clear()

        worker_count = min(self.threads, len(pending)) - 1
        futures = [
            _get_executor(self.threads - 1, os.getpid()).submit(run_worker) for _ in range(worker_count)
        ]
        try:
            run_worker()
        finally:
            started = [future for future in futures if not future.cancel()]
            wait(started)
        for future in started:
            future.result()
        return results

    def map_ranges[Value](
        self, function: Callable[[int, int], Value], count: int, min_size: int = 1, max_size: int = 1 << 20
    ) -> list[Value]:
        """Split `range(count)` into a few ranges per thread, and return `function(start, stop)` for each."""
        size = max(min_size, min(max_size, -(-count // (self.threads * TASKS_PER_THREAD))))
        return self.map(lambda start: function(start, min(start + size, count)), range(0, count, size))

    def map_adaptive[Value](
        self, function: Callable[[int, int], Value], count: int, description: str
    ) -> list[Value]:
        """Like `map_ranges`, with progress, for items of unknown cost. Ranges grow from one item while fast."""
        results: dict[int, Value] = {}
        lock, next_start = threading.Lock(), 0

        def run_worker(_: int) -> None:
            nonlocal next_start
            size = 1
            try:
                while True:
                    with lock:
                        start, stop = next_start, min(next_start + size, count)
                        if start == stop:
                            return
                        next_start = stop
                        if self.shows_progress:
                            progress.update(description, start, count)
                    start_time = time.perf_counter()
                    results[start] = function(start, stop)
                    items_per_second = (stop - start) / (time.perf_counter() - start_time + 1e-9)
                    balanced_size = max(
                        (count - next_start) / (2 * self.threads), items_per_second * MIN_TASK_SECONDS
                    )
                    size = int(min(4 * size, items_per_second * TARGET_TASK_SECONDS, balanced_size)) + 1
            finally:
                with lock:
                    next_start = count

        with closing(Progress()) as progress:
            self.map(run_worker, range(min(self.threads, count)))
        return [results[start] for start in sorted(results)]


def run_in_thread[Item](function: Callable[[], Item], interrupt: Interrupt) -> Item:
    """Run `function` on another thread and return its result. On Ctrl-C, call `interrupt` until it ends."""
    with FallbackExecutor(1) as thread:
        return _wait_for_result(thread.submit(function), interrupt)


def read_ahead[Item](items: Iterator[Item], interrupt: Interrupt = None) -> Generator[Item]:
    """Yield `items`, prefetching the next one on another thread."""
    with FallbackExecutor(1) as thread:
        next_item = thread.submit(next, items, None)
        while (item := _wait_for_result(next_item, interrupt)) is not None:
            next_item = thread.submit(next, items, None)
            yield item


def _wait_for_result[Item](future: Future[Item], interrupt: Interrupt) -> Item:
    try:
        while not future.done():  # Once polars is imported, no signal ends a wait that has no timeout.
            wait([future], timeout=POLL_INTERVAL_SECONDS)
        return future.result()
    except KeyboardInterrupt:
        while interrupt and not future.done():  # Once is not enough if a query has yet to start.
            interrupt()
            wait([future], timeout=POLL_INTERVAL_SECONDS)
        raise


class stable_cached_property[Value]:
    """A cached property that keeps the first value if two threads compute it concurrently.

    `functools.cached_property` would replace it, and so free an array whose address a kernel is still reading.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
