"""Runs tasks on Dask workers, which read the tables and the spill from a directory shared with this process."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from ptreedb.common.messages import make_missing_extra_error
from ptreedb.errors import Error, QueryError, StorageError
from ptreedb.operators.outliers.partitioned.executor import (
    ONE_THREAD,
    OPEN_TABLES,
    TaskExecutor,
    register_tables,
)
from ptreedb.operators.outliers.partitioned.spill import Spill, create_spill
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot, SnapshotDescriptor, manifest, reopen_snapshot

try:
    import distributed
except ImportError:
    raise make_missing_extra_error("distributed", "dask") from None

TIMEOUT_SECONDS = 10
WORKER_MEMORY_FRACTION = 0.7  # Dask pauses a worker at 80% of its limit.
TABLES_FILE = "tables"

_OPEN_LOCK = threading.Lock()


class WorkerConfig(NamedTuple):
    """What a worker needs to open a run's tables, whenever it joins the cluster."""

    version: str
    spill: Spill
    directories: tuple[Path | None, ...]


@contextmanager
def open_dask_executor(
    tables: Sequence[Snapshot], directory: Path, workers: ThreadPool
) -> Iterator[TaskExecutor]:
    with ExitStack() as stack:
        client = workers.scheduler
        if isinstance(client, str):
            client = stack.enter_context(_connect_client(client))
        worker_infos = _list_workers(client)
        stack.callback(_release_workers, client)
        spill = stack.enter_context(create_spill(directory))
        stack.enter_context(register_tables(spill, tables))
        stack.enter_context(_translate_errors())
        with spill.create_file(TABLES_FILE) as file:
            file.write(manifest.serialize_manifest(table.descriptor.entry for table in tables))
        config = WorkerConfig(
            metadata.version("ptreedb"), spill, tuple(table.descriptor.directory for table in tables)
        )
        _register_workers(client, config)

        dask_executor = client.get_executor(pure=False)
        stack.callback(dask_executor.shutdown, wait=False)
        smallest = min(worker_infos, key=lambda info: _get_memory_limit(info, workers) / info["nthreads"])
        slots = sum(info["nthreads"] for info in worker_infos)
        submit = partial(dask_executor.submit, _run_task, config)
        yield TaskExecutor(
            spill, submit, slots, smallest["nthreads"], _get_memory_limit(smallest, workers), False
        )


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker:
        raise Error(
            "One task has killed several workers, most likely by running out of memory. Reduce memory_limit."
        ) from None
    except CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError:
        raise Error("The scheduler was lost, or the work was canceled there. Try again.") from None


def _connect_client(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, timeout=TIMEOUT_SECONDS, set_as_default=False)
    except OSError, ValueError:
        raise QueryError(
            f"No Dask scheduler answers at {address!r}. Start one, or check the address."
        ) from None


def _list_workers(client: distributed.Client) -> list[dict[str, Any]]:
    if client.status != "running":
        raise QueryError("The Dask client is closed. Connect with one that is open.")
    with suppress(TimeoutError):
        client.wait_for_workers(1, timeout=TIMEOUT_SECONDS)
    if worker_infos := list(client.scheduler_info(n_workers=-1)["workers"].values()):
        return worker_infos
    raise QueryError("The Dask cluster has no workers. Start some with: dask worker SCHEDULER")


def _get_memory_limit(info: dict[str, Any], workers: ThreadPool) -> int:
    return min(
        int((info["memory_limit"] or 0) * WORKER_MEMORY_FRACTION) or workers.memory_limit,
        workers.memory_limit,
    )


def _register_workers(client: distributed.Client, config: WorkerConfig) -> None:
    """Make every worker open the tables now, before a commit can remove their files."""
    # The first call uses only the standard library, so it works with any version of ptreedb or none.
    for worker, version in client.run(metadata.version, "ptreedb", on_error="return").items():
        if not isinstance(version, OSError):  # That worker has just died.
            _require_version(worker, None if isinstance(version, Exception) else version, config)
    for worker, failure in client.run(_open_tables, config, on_error="return").items():
        if failure and not isinstance(failure, OSError):
            error_type = type(failure) if isinstance(failure, Error) else Error
            raise error_type(f"On the worker {worker}: {failure}")


def _release_workers(client: distributed.Client) -> None:
    with suppress(Exception):  # Do not mask the error that stopped the run.
        client.run(_close_finished_runs, on_error="ignore")


def _require_version(worker: str, version: str | None, config: WorkerConfig) -> None:
    if version != config.version:
        installed = f"ptreedb {version}" if version else "no ptreedb"
        raise Error(
            f"The worker {worker} has {installed}, and this process has {config.version}. "
            "Install the same version on every worker."
        )


def _run_task(config: WorkerConfig, task: Callable[..., Any], *arguments: Any) -> Any:
    _open_tables(config)
    return task(*arguments)


def _open_tables(config: WorkerConfig) -> None:
    with _OPEN_LOCK:
        if config.spill in OPEN_TABLES:
            return
        _require_version("that joined late", metadata.version("ptreedb"), config)
        _close_finished_runs()
        try:
            entries = manifest.parse_manifest(config.spill.map(TABLES_FILE)[:], "this run").tables
            config.spill.write("written", {})
        except OSError as error:
            raise StorageError(
                f"Cannot use the directory {str(config.spill.path.parent)!r}: {error.strerror}. "
                "Share it with every worker, at the same path, for reading and writing."
            ) from None
        OPEN_TABLES[config.spill] = [
            reopen_snapshot(SnapshotDescriptor(*pair), ONE_THREAD)
            for pair in zip(config.directories, entries, strict=True)
        ]


def _close_finished_runs() -> None:
    for spill in list(OPEN_TABLES):
        if not spill.path.exists():
            OPEN_TABLES.pop(spill, None)
