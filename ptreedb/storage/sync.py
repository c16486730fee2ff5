"""Flush files and directory entries to the storage device, with the strongest call that the platform has."""

import errno
import os
import sys
from pathlib import Path
lazy import fcntl


def sync_descriptor(descriptor: int) -> None:
    """Flush an open file. On macOS, `fsync` leaves the data in the drive's volatile cache."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # Network file systems may implement only fsync.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def sync_directory(directory: Path) -> None:
    """Flush the entries of a directory. Windows cannot open one, so there this does nothing."""
    if not hasattr(os, "O_DIRECTORY"):
        return
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
