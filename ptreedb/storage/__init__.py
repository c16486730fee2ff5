"""Storage: immutable segment files, referenced by a manifest that each commit replaces atomically."""

from ptreedb.storage.backends import is_database
from ptreedb.storage.catalog import Catalog
from ptreedb.storage.conversion import INTEGER_DECIMAL_METADATA
from ptreedb.storage.index import IndexWriter, OpenIndex
from ptreedb.storage.load_settings import get_load_settings, with_load_settings
from ptreedb.storage.manifest import ColumnEntry, TableEntry, ViewEntry
from ptreedb.storage.open_table import reopen_snapshot
from ptreedb.storage.snapshot import Snapshot, SnapshotDescriptor
from ptreedb.storage.store import Store, WriteResult, create_temporary_snapshot

__all__ = [
    "INTEGER_DECIMAL_METADATA",
    "Catalog",
    "ColumnEntry",
    "IndexWriter",
    "OpenIndex",
    "Snapshot",
    "SnapshotDescriptor",
    "Store",
    "TableEntry",
    "ViewEntry",
    "WriteResult",
    "create_temporary_snapshot",
    "get_load_settings",
    "is_database",
    "reopen_snapshot",
    "with_load_settings",
]
