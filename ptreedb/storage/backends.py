"""Storage backends: a directory, or memory.

A backend stores a manifest and immutable files, and admits one writer at a time. A commit writes and syncs new
files, then replaces the manifest atomically. Readers take no lock.
"""

import errno
import mmap
import os
import threading
import uuid
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any, NamedTuple
lazy import tempfile

import pyarrow as pa
lazy import filelock

from ptreedb.common.options import check_path
from ptreedb.errors import QueryError, StorageError
from ptreedb.runtime.memory import get_temporary_directory, make_spill_error
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.manifest import DATA_FILE_PATTERN, serialize_manifest
from ptreedb.storage.sync import sync_descriptor, sync_directory

MANIFEST_NAME, LOCK_NAME = "ptreedb.manifest", "ptreedb.lock"
EMPTY_MANIFEST = serialize_manifest([])
MIN_RESIDENT_BYTES = 16 << 20
LOCK_POLL_SECONDS = 0.002  # Short enough to acquire the lock between the commits of a busy writer.


class FileStat(NamedTuple):
    """The file attributes that reveal a modification by another program."""

    size: int
    modification_time: int


def is_database(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a database directory, even a corrupt one."""
    try:
        directory = check_path(path)
        return (directory / MANIFEST_NAME).exists() or any(directory.glob("*.ptree-segment"))
    except OSError, ValueError, QueryError:  # The string is not a valid path.
        return False


class MemoryBackend:
    """Keeps files in memory up to a quarter of the memory limit, and spills the rest to unlinked temporary files."""

    path = None

    def __init__(self, workers: ThreadPool, label: str = "the in-memory database") -> None:
        self._max_resident_bytes = max(workers.memory_limit // 4, MIN_RESIDENT_BYTES)
        self._spill_directory, self._spilled_names = workers.spill_directory, set[str]()
        self.label = label
        self._manifest, self._files = EMPTY_MANIFEST, dict[str, pa.Buffer]()
        # Keyed by process id, because a fork may copy a held lock.
        self._locks: dict[int, threading.Lock] = {}

    def exists(self) -> bool:
        return True

    def read_manifest(self) -> bytes:
        return self._manifest

    def map_file(self, name: str) -> pa.Buffer | None:
        return self._files.get(name)

    def stat_file(self, name: str) -> None:
        return None

    @contextmanager
    def acquire_write_lock(self, timeout: float) -> Iterator[None]:
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        if not lock.acquire(timeout=timeout):
            raise _make_timeout_error(self.label, timeout)
        try:
            yield
        finally:
            lock.release()

    def write_file(self, name: str, parts: Sequence[Any]) -> None:
        size = sum(map(len, parts))
        resident_bytes = sum(
            data.size for file_name, data in self._files.items() if file_name not in self._spilled_names
        )
        if resident_bytes + size > self._max_resident_bytes:
            self._files[name] = self._spill_file(parts)
            self._spilled_names.add(name)
            return
        self._files[name] = pa.allocate_buffer(size)
        writer = pa.FixedSizeBufferWriter(self._files[name])
        for part in parts:
            writer.write(part)

    def publish_manifest(self, encoded_manifest: bytes) -> None:
        self._manifest = encoded_manifest

    def remove_unreferenced_files(self, referenced_names: Set[str]) -> None:
        if not self._files.keys() <= referenced_names:
            self._files = {name: data for name, data in self._files.items() if name in referenced_names}

    def is_mapped(self, name: str) -> bool:
        return name in self._spilled_names

    def _spill_file(self, parts: Sequence[Any]) -> pa.Buffer:
        directory = self._spill_directory or get_temporary_directory()
        try:
            with tempfile.TemporaryFile(dir=directory) as file:
                file.writelines(parts)
                file.flush()
                return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
        except OSError as error:
            raise make_spill_error(directory, error) from error


class DirectoryBackend:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.label = f"the database {os.fspath(path)!r}"
        self.path = check_path(path).absolute()
        self._quoted_path = repr(os.fspath(path))
        # Every query reads the manifest, and pathlib would double the cost of that.
        self._prefix = f"{self.path}{os.sep}"

    def exists(self) -> bool:
        """Return whether the path is a database. Raise StorageError if it holds anything else."""
        with self.translate_errors("open"):
            if (self.path / MANIFEST_NAME).exists():
                return True
            if self.path.is_file():
                raise StorageError(
                    f"{self._quoted_path} is a file, but a database is a directory. Use another path."
                )
            names = {path.name for path in self.path.iterdir()} if self.path.exists() else set()
            if (self.path / MANIFEST_NAME).exists():  # Another process may have just created it.
                return True
        if any(name.endswith(".ptree-segment") for name in names):
            raise StorageError(
                f"The manifest of {self.label} is missing. Restore the directory from a backup."
            )
        if any(name != LOCK_NAME and not DATA_FILE_PATTERN.fullmatch(name) for name in names):
            raise StorageError(
                f"{self._quoted_path} is not a ptreedb database. Use a new path or an empty directory."
            )
        return False

    def read_manifest(self) -> bytes:
        try:
            with open(self._prefix + MANIFEST_NAME, "rb", buffering=0) as file:  # noqa: PTH123
                return file.readall()
        except FileNotFoundError:
            return self.read_manifest() if self.exists() else EMPTY_MANIFEST
        except OSError as error:
            raise self._make_io_error("read", error) from error

    def map_file(self, name: str) -> pa.Buffer | None:
        """Memory-map a file; None if it is missing. The mapping survives an unlink and holds no descriptor."""
        path = os.fsencode(self._prefix + name)
        with self.translate_errors("read"), suppress(FileNotFoundError), pa.memory_map(path) as file:
            return file.read_buffer()
        return None

    def is_mapped(self, name: str) -> bool:
        return True

    def stat_file(self, name: str) -> FileStat | None:
        try:
            status = os.stat(self._prefix + name)  # noqa: PTH116
        except OSError:
            return None
        return FileStat(status.st_size, status.st_mtime_ns)

    @contextmanager
    def acquire_write_lock(self, timeout: float) -> Iterator[None]:
        """Hold the write lock, creating the database if necessary. The OS releases a dead process's lock."""
        # A soft lock is a marker file, which outlives a killed process and does not exclude a holder of flock.
        lock = filelock.FileLock(self.path / LOCK_NAME, fallback_to_soft=False, thread_local=False)
        try:
            with self.translate_errors("write to"):
                if not self.exists():
                    self.create_directory()
                try:
                    lock.acquire(timeout, LOCK_POLL_SECONDS)
                except filelock.Timeout:
                    raise _make_timeout_error(self.label, timeout) from None
                except OSError as error:
                    if error.errno != errno.ENOSYS:
                        raise
                    raise StorageError(
                        f"Cannot lock {self.label} for writing: its file system does not support flock. "
                        "Move the database to one that does, or mount this one with locking enabled."
                    ) from error
            if not self.exists():
                self.publish_manifest(EMPTY_MANIFEST)
            yield
        finally:
            lock.release()

    def write_file(self, name: str, parts: Sequence[Any]) -> None:
        with self.translate_errors("write to"), (self.path / name).open("xb") as file:
            file.writelines(parts)
            file.flush()
            sync_descriptor(file.fileno())

    def publish_manifest(self, encoded_manifest: bytes) -> None:
        name = generate_file_name("pending")
        self.write_file(name, [encoded_manifest])
        with self.translate_errors("write to"):
            # New directory entries must be durable before the manifest that references them.
            sync_directory(self.path)
            (self.path / name).replace(self.path / MANIFEST_NAME)
        try:
            sync_directory(self.path)
        except OSError as error:
            raise StorageError(
                f"The change to {self.label} was committed, but may not survive a power failure: "
                f"{_describe_error(error)}. Check the disk, and do not repeat the change."
            ) from error

    def remove_unreferenced_files(self, referenced_names: Set[str]) -> None:
        """Remove data files that are not in `referenced_names`. A later commit retries any that fail."""
        with suppress(OSError):
            unreferenced = set(os.listdir(self.path)).difference(referenced_names)  # noqa: PTH208
            obsolete_paths = [
                self.path / name for name in sorted(unreferenced) if DATA_FILE_PATTERN.fullmatch(name)
            ]
            if obsolete_paths:  # The last writer may have crashed before it synced the new manifest.
                sync_directory(self.path)
            for path in obsolete_paths:
                with suppress(OSError):
                    path.unlink()

    def create_directory(self) -> None:
        new_parents = list(takewhile(lambda directory: not directory.exists(), self.path.parents))
        self.path.mkdir(parents=True, exist_ok=True)
        for directory in self.path, *new_parents:
            sync_directory(directory.parent)

    @contextmanager
    def translate_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._make_io_error(verb, error) from error

    def _make_io_error(self, verb: str, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot {verb} {self.label}: {_describe_error(error)}. Check its path, permissions and free space."
        )


StorageBackend = DirectoryBackend | MemoryBackend


def generate_file_name(kind: str) -> str:
    return f"{uuid.uuid4().hex}.ptree-{kind}"


def _make_timeout_error(label: str, timeout: float) -> StorageError:
    return StorageError(
        f"Timed out after {timeout:g} s waiting for the write lock on {label}. "
        "Retry after the other writer commits."
    )


def _describe_error(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)
