"""OpenTable: one state of a table with all its files memory-mapped, so that they stay readable after removal."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyroaring import FrozenBitMap

from ptreedb.common.messages import format_list
from ptreedb.errors import StorageError
from ptreedb.ptree.row_layout import NO_ROWS
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage.backends import DirectoryBackend, StorageBackend
from ptreedb.storage.index import OpenIndex
from ptreedb.storage.manifest import TableEntry, parse_manifest
from ptreedb.storage.mapped_file import MappedFile
from ptreedb.storage.segment import Segment, SegmentFile
from ptreedb.storage.snapshot import Snapshot, SnapshotDescriptor, describe_column


class OpenTable:
    def __init__(
        self,
        entry: TableEntry,
        backend: StorageBackend,
        workers: ThreadPool,
        previous: OpenTable | None = None,
    ) -> None:
        """Map the files of `entry`. Those that `previous` has mapped are shared, with their verified chunks."""
        self.entry, self.name, self.backend, self.workers = entry, entry.name, backend, workers
        self.label = f"Table {entry.name!r} (columns {format_list(column.name for column in entry.columns)})"
        self.file_names = {file.name for file in entry.files}
        self._snapshot: Snapshot | None = None
        self._map_files([file for file in previous.files if not file.is_missing] if previous else [])

    def with_entry(self, entry: TableEntry) -> OpenTable:
        """Return another state of this table, whose files are written but not necessarily committed."""
        if entry == self.entry and self.is_complete:
            return self
        return OpenTable(entry, self.backend, self.workers, self)

    def get_snapshot(self) -> Snapshot:
        if (snapshot := self._snapshot) is None:
            segments = [Segment(files, self.label) for files in self._segment_files]
            descriptor = SnapshotDescriptor(self.backend.path, self.entry)
            snapshot = self._snapshot = Snapshot(
                descriptor, segments, self._read_deleted_rowids(), self.workers, self.indexes
            )
        return snapshot

    def remap_modified_files(self) -> None:
        """Discard the cached state of any file that another program modified, so that it is verified again."""
        unmodified = [file for file in self.files if not file.is_modified()]
        if len(unmodified) < len(self.files):
            self._map_files(unmodified)
            self._snapshot = None

    def verify_files(self) -> list[str]:
        """Verify every checksum of a newly opened table, obsolete chunks included. Return the error messages."""
        errors: list[str] = []

        @contextmanager
        def collect_error() -> Iterator[None]:
            try:
                yield
            except StorageError as error:
                errors.append(str(error))

        labels = {column.id: describe_column(self.name, column.name) for column in self.entry.columns}
        with collect_error():
            self._read_deleted_rowids()
        for file in (file for files in self._segment_files for file in files):
            with collect_error():
                for column_id, (*_, extent) in file.parse_footer(self.label).chunks.items():
                    with collect_error():
                        file.read_extent(extent, labels.get(column_id, self.label))
            file.release_pages()
        for index in self.indexes:
            with collect_error():
                index.verify_files()
        return errors

    def _map_files(self, reusable_files: list[MappedFile]) -> None:
        reusable = {mapped_file.file: mapped_file for mapped_file in reusable_files}
        self._segment_files = [
            [
                cached
                if isinstance(cached := reusable.get(file), SegmentFile)
                else SegmentFile(self.backend, file, segment)
                for file in segment.files
            ]
            for segment in self.entry.segments
        ]
        files: list[MappedFile] = [file for files in self._segment_files for file in files]
        self._deleted_file = None
        if deleted := self.entry.deleted:
            self._deleted_file = reusable.get(deleted) or MappedFile(self.backend, deleted)
            files.append(self._deleted_file)
        self.indexes = [OpenIndex(index, self.name, self.backend, reusable) for index in self.entry.indexes]
        files += [file for index in self.indexes for file in index.files]
        self.files, self.is_complete = files, not any(file.is_missing for file in files)

    def _read_deleted_rowids(self) -> FrozenBitMap:
        file = self._deleted_file
        return FrozenBitMap.deserialize(file.read_footer(self.label)) if file else NO_ROWS


def reopen_snapshot(descriptor: SnapshotDescriptor, workers: ThreadPool) -> Snapshot:
    """Open the snapshot that `descriptor` identifies, regardless of later commits."""
    directory, entry = descriptor
    if directory is None:
        raise StorageError(
            f"Table {entry.name!r} is in memory, so another process cannot read it. "
            "Load it into a database directory."
        )
    backend = DirectoryBackend(directory)
    if not backend.exists():
        raise StorageError(f"This process cannot access {backend.label}. Mount it at the same path.")
    table = OpenTable(entry, backend, workers)
    if not table.is_complete and entry not in parse_manifest(backend.read_manifest(), backend.label).tables:
        raise StorageError(
            f"Table {entry.name!r} was rewritten before this process opened it. Retry the query."
        )
    return table.get_snapshot()
