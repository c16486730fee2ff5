"""A memory-mapped data file. Bytes are returned only after their checksum is verified."""

import ctypes
import mmap
from typing import NoReturn

import pyarrow as pa

from ptreedb.errors import StorageError
from ptreedb.storage.backends import StorageBackend
from ptreedb.storage.manifest import File, compute_checksum

Extent = tuple[int, int, str]  # The offset, size and checksum of a byte range.


class MappedFile:
    """In every method, `label` names the table or column that an error reports as corrupt."""

    remedy = "Restore the directory from a backup, or load the table again."

    def __init__(self, backend: StorageBackend, file: File) -> None:
        self._backend, self.file = backend, file
        self._stat = backend.stat_file(file.name)
        self._data = backend.map_file(file.name)
        self.is_missing = self._data is None

    def is_modified(self) -> bool:
        """Return whether the file was modified after it was mapped. Removal is not a modification."""
        return self._backend.stat_file(self.file.name) not in (self._stat, None)

    def read_footer(self, label: str) -> bytes:
        _, size, offset, checksum = self.file
        return self.read_extent((offset, size - offset, checksum), label).to_pybytes()

    def read_extent(self, extent: Extent, label: str) -> pa.Buffer:
        return self.verify_extent(self.read_unverified(label), extent, label)

    def verify_extent(self, file_data: pa.Buffer, extent: Extent, label: str) -> pa.Buffer:
        """Return `extent` of `file_data`, which is from `read_unverified`."""
        offset, size, expected_checksum = extent
        data = file_data.slice(offset, size)
        if compute_checksum(data) != expected_checksum:
            self._raise_corruption(label, "does not match its checksum")
        return data

    def read_unverified(self, label: str) -> pa.Buffer:
        """Return the whole file after checking only its size, because reading a truncated mapping raises SIGBUS."""
        if self._data is None:
            self._raise_corruption(label, "is missing")
        stat = self._backend.stat_file(self.file.name)
        if wrong_sizes := {self._data.size, (stat or self._data).size} - {self.file.size}:
            self._raise_corruption(label, f"has {min(wrong_sizes):,} bytes, not {self.file.size:,}")
        return self._data

    def release_pages(self) -> None:
        """Remove the file's pages from this process's resident set. They stay readable."""
        if hasattr(mmap, "MADV_DONTNEED") and self._data and self._backend.is_mapped(self.file.name):
            address, size = ctypes.c_void_p(self._data.address), ctypes.c_size_t(self._data.size)
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)

    def _raise_corruption(self, label: str, problem: str) -> NoReturn:
        raise StorageError(f"{label} is corrupt: the file {self.file.name} {problem}. {self.remedy}")
