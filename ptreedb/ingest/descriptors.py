"""Read a file without releasing the POSIX record locks that this process holds on it.

SQLite and DuckDB protect their files with such locks, and closing any descriptor of a file releases all of the
process's locks on it. So a file that the process already has open is read through that descriptor.
"""

import os
from contextlib import suppress
from pathlib import Path

DESCRIPTOR_DIRECTORY = Path("/dev/fd")


def find_descriptor(path: Path) -> int | None:
    """Return a readable descriptor that this process has open on `path`. The caller must not close it."""
    status = path.stat()
    for entry in DESCRIPTOR_DIRECTORY.glob("*"):  # Empty on Windows, where a lock belongs to its handle.
        with suppress(OSError):  # The descriptor is write-only, or was closed after the listing.
            descriptor = int(entry.name)
            if os.path.samestat(os.fstat(descriptor), status):
                os.pread(descriptor, 1, 0)
                return descriptor
    return None


def read_bytes(path: Path, byte_count: int, offset: int = 0) -> bytes:
    """Return up to `byte_count` bytes of `path`, starting at `offset`."""
    if (descriptor := find_descriptor(path)) is not None:
        return os.pread(descriptor, byte_count, offset)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(byte_count)


def get_file_version(path: Path) -> tuple[int, int]:
    """Return the size and modification time of `path`, to detect a write during a read that holds no lock."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns
