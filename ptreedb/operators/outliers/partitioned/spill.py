"""Spill files: arrays that one task writes and others map.

A file is the length of its JSON header, the header, and the arrays. It is published atomically, and a task that
runs twice writes the same bytes, so a task can be retried after its worker dies.
"""

import json
import math
import mmap
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import filelock
import numpy as np

from ptreedb.runtime.memory import make_spill_error

Arrays = dict[str, np.ndarray]

SUFFIX, LOCK = ".ptree-spill", "lock"
ALIGNMENT = 256


class Spill(NamedTuple):
    """One run's spill directory. Removing it cancels the run, because its tasks then fail."""

    path: Path

    @contextmanager
    def create_file(self, name: str) -> Iterator[IO[bytes]]:
        """Yield a new file, and rename it to `name` once it is complete."""
        temporary_path = self.path / uuid.uuid4().hex
        with temporary_path.open("x+b") as file:
            yield file
        temporary_path.replace(self.path / name)

    def write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        header = json.dumps([(key, array.dtype.str, array.shape) for key, array in arrays.items()]).encode()
        with self.create_file(name) as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for array in arrays.values():
                file.write(bytes(-file.tell() % ALIGNMENT))
                file.write(array.ravel().data)

    def map(self, name: str) -> mmap.mmap:
        """Memory-map a file. A page is resident from its first access until the map is released."""
        with (self.path / name).open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # Kernels take writable arrays.

    def read(self, name: str) -> Arrays:
        data, arrays = self.map(name), {}
        offset = 8 + int.from_bytes(data[:8], "little")
        for key, dtype, shape in json.loads(data[8:offset]):
            offset += -offset % ALIGNMENT
            arrays[key] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[key].nbytes
        return arrays

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def require_running(self) -> None:
        self.path.stat()


@contextmanager
def create_spill(parent: Path) -> Iterator[Spill]:
    """Yield a temporary spill directory in `parent`, after removing any that a killed process left there."""
    path = parent / f"{uuid.uuid4().hex}{SUFFIX}"
    try:
        _remove_abandoned(parent)
        with ExitStack() as stack:
            # Restrict access in a world-writable parent. Elsewhere the parent's permissions apply.
            path.mkdir(0o700 if parent.stat().st_mode & 0o002 else 0o777)
            stack.callback(_remove_directory, path)
            stack.enter_context(filelock.FileLock(path / LOCK))
            yield Spill(path)
    except OSError as error:
        raise make_spill_error(parent, error) from error


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{'[0-9a-f]' * 32}{SUFFIX}"):
        with suppress(OSError):  # It is in use, or another user's.
            # The lock is a directory's first file, so one without other files may be about to be locked.
            if any(file.name != LOCK for file in path.iterdir()):
                with filelock.FileLock(path / LOCK, blocking=False):
                    pass
                _remove_directory(path)


def _remove_directory(path: Path) -> None:
    with suppress(OSError):  # After the rename, no task that is still running can add a file.
        path = path.rename(path.with_name(f"{uuid.uuid4().hex}{SUFFIX}"))
    shutil.rmtree(path, ignore_errors=True)
