"""The manifest: the tables and views of one committed state of a database, and their files.

Its first line is `ptreedb <format version> <checksum of the rest>`, and the rest is JSON. In format 2 each entry is
an object whose keys are the field names below, so renaming a field changes the format. A field that has its
default value is omitted. Format 1 has positional entries, and is only read.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import make_unknown_name_error
from ptreedb.errors import StorageError
from ptreedb.planes import types
from ptreedb.storage.load_settings import with_load_settings

FORMAT_VERSION = 2
INDEX_MATRICES = ("rows", "cells", "sample", "tails", "isolated")
DATA_FILE_PATTERN = re.compile(r"[0-9a-f]{32}\.ptree-(segment|deleted|pending)")


class File(NamedTuple):
    """An immutable file. `checksum` covers its footer, which has the checksums of all other bytes."""

    name: str
    size: int
    footer_offset: int
    checksum: str


class SegmentEntry(NamedTuple):
    files: tuple[File, ...]
    """Newest first. A column's values are in the first file that has a chunk with its id."""
    first_rowid: int
    row_count: int
    decoded_bytes: int
    """The size of its rows in Arrow format; an overestimate after a column is dropped."""


class ColumnEntry(NamedTuple):
    id: int
    """Identifies the column's chunks. It is never reused within a table."""
    name: str
    type_name: str
    is_declared: bool = False
    """Whether the type is fixed. An inferred type widens to hold new values."""
    default: str | None = None
    """The SQL expression for an INSERT that omits the column."""
    fill_value: str | None = None
    """The encoded value of the rows in segments that have no chunk for the column. None means NULL."""
    load_settings: str | None = None
    """A JSON object that records how the column's text was parsed."""

    def to_field(self) -> pa.Field:
        field = types.create_field(self.name, self.type_name)
        return with_load_settings(field, json.loads(self.load_settings)) if self.load_settings else field


class IndexEntry(NamedTuple):
    """An index has the current values of the live rows below `next_rowid` that are not in `excluded`."""

    name: str
    column_ids: tuple[int, ...]
    type_names: tuple[str, ...]
    """Of the columns, when the index was built."""
    next_rowid: int
    rows: tuple[SegmentEntry, ...] = ()
    cells: tuple[SegmentEntry, ...] = ()
    sample: tuple[SegmentEntry, ...] = ()
    tails: tuple[SegmentEntry, ...] = ()
    isolated: tuple[SegmentEntry, ...] = ()
    metadata: str | None = None
    """A JSON object that storage does not interpret."""
    excluded: File | None = None
    """The rowids that the build omitted, and those with a later update of an indexed column."""
    changed_row_count: int = 0
    """The rows deleted, or updated in an indexed column, since the build."""

    @property
    def segments(self) -> tuple[SegmentEntry, ...]:
        return tuple(segment for key in INDEX_MATRICES for segment in getattr(self, key))

    @property
    def files(self) -> list[File]:
        return [*(segment.files[0] for segment in self.segments), *filter(None, [self.excluded])]


@dataclass(frozen=True)
class TableEntry:
    name: str
    identity: str
    """Distinguishes the table from a dropped one of the same name."""
    columns: tuple[ColumnEntry, ...]
    next_column_id: int
    segments: tuple[SegmentEntry, ...] = ()
    next_rowid: int = 0
    deleted: File | None = None
    indexes: tuple[IndexEntry, ...] = ()

    @cached_property
    def files(self) -> list[File]:
        segment_files = [file for segment in self.segments for file in segment.files]
        segment_files += [file for index in self.indexes for file in index.files]
        return [*segment_files, self.deleted] if self.deleted else segment_files

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([column.to_field() for column in self.columns])

    @cached_property
    def column_indexes(self) -> dict[str, int]:
        """The index of each column, by its folded name."""
        return {fold_identifier(column.name): index for index, column in enumerate(self.columns)}

    @cached_property
    def json_text(self) -> str:
        """Cached, so that unchanged tables add little to the cost of a commit."""
        fields: dict[str, Any] = {
            "name": self.name,
            "identity": self.identity,
            "columns": list(map(_to_json_object, self.columns)),
            "next_column_id": self.next_column_id,
            "segments": list(map(_to_json_object, self.segments)),
            "next_rowid": self.next_rowid,
        }
        if self.indexes:
            fields["indexes"] = [
                _to_json_object(index)
                | {key: list(map(_to_json_object, getattr(index, key))) for key in INDEX_MATRICES}
                for index in self.indexes
            ]
        return to_json(fields | {"deleted": self.deleted} if self.deleted else fields)

    def get_column_index(self, name: str) -> int:
        if not isinstance(name, str) or (index := self.column_indexes.get(fold_identifier(name))) is None:
            raise make_unknown_name_error("column", name, self.schema.names)
        return index

    def get_column(self, name: str) -> ColumnEntry:
        return self.columns[self.get_column_index(name)]

    def get_index_columns(self, index: IndexEntry) -> list[ColumnEntry]:
        columns = {column.id: column for column in self.columns}
        return [columns[column_id] for column_id in index.column_ids]

    def replace_column(self, index: int, column: ColumnEntry) -> TableEntry:
        return replace(self, columns=(*self.columns[:index], column, *self.columns[index + 1 :]))


class ViewEntry(NamedTuple):
    name: str
    sql: str


class Manifest(NamedTuple):
    tables: list[TableEntry]
    views: list[ViewEntry]


def compute_checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def serialize_manifest(tables: Iterable[TableEntry], views: Iterable[ViewEntry] = ()) -> bytes:
    tables_json = ",".join(table.json_text for table in tables)
    views_json = to_json(list(map(_to_json_object, views)))
    body = f'{{"tables":[{tables_json}],"views":{views_json}}}\n'.encode()
    return f"ptreedb {FORMAT_VERSION} {compute_checksum(body)}\n".encode() + body


def parse_manifest(encoded_manifest: bytes, label: str) -> Manifest:
    """Parse a manifest of any supported format. `label` names the database in errors."""
    first_line, _, body = encoded_manifest.partition(b"\n")
    header = re.fullmatch(r"ptreedb ([1-9]\d{0,8}) (.*)", first_line.decode("latin-1"))
    if header and int(header[1]) > FORMAT_VERSION:
        raise StorageError(
            f"The manifest of {label} has format {header[1]}, and this ptreedb reads formats up to "
            f"{FORMAT_VERSION}. Upgrade ptreedb to open it."
        )
    if not header or header[2] != compute_checksum(body):
        raise StorageError(f"The manifest of {label} is corrupt. Restore the directory from a backup.")
    try:
        return (_parse_format_1 if header[1] == "1" else _parse_format_2)(json.loads(body))
    except (TypeError, ValueError) as error:
        # Ignoring an unknown key would drop it, and any files that it references, at the next commit.
        raise StorageError(
            f"The manifest of {label} has an entry that this ptreedb does not support: {error}. "
            "Upgrade ptreedb, or restore the directory from a backup."
        ) from error


def _to_json_object(entry: ColumnEntry | IndexEntry | SegmentEntry | ViewEntry) -> dict[str, Any]:
    defaults = entry._field_defaults
    return {key: value for key, value in entry._asdict().items() if (key, value) not in defaults.items()}


def _parse_file(fields: list[Any]) -> File:
    file = File(*fields)
    if not DATA_FILE_PATTERN.fullmatch(file.name):
        raise ValueError(f"invalid file name {file.name!r}")
    return file


def _parse_format_2(body: Any) -> Manifest:
    def parse_segment(files: list[Any], **fields: Any) -> SegmentEntry:
        return SegmentEntry(tuple(map(_parse_file, files)), **fields)

    def parse_index(
        column_ids: list[int], type_names: list[str], excluded: Any = None, **fields: Any
    ) -> IndexEntry:
        for key in INDEX_MATRICES:
            fields[key] = tuple(parse_segment(**segment) for segment in fields.get(key, ()))
        return IndexEntry(
            column_ids=tuple(column_ids),
            type_names=tuple(type_names),
            excluded=excluded and _parse_file(excluded),
            **fields,
        )

    def parse_table(
        columns: list[Any], segments: list[Any], deleted: Any = None, indexes: Any = (), **fields: Any
    ) -> TableEntry:
        return TableEntry(
            columns=tuple(ColumnEntry(**column) for column in columns),
            segments=tuple(parse_segment(**segment) for segment in segments),
            deleted=deleted and _parse_file(deleted),
            indexes=tuple(parse_index(**index) for index in indexes),
            **fields,
        )

    def parse_body(tables: list[Any], views: list[Any]) -> Manifest:
        return Manifest([parse_table(**table) for table in tables], [ViewEntry(**view) for view in views])

    return parse_body(**body)


def _parse_format_1(body: Any) -> Manifest:
    """A column's id is its index, which is also the index of its chunk in every segment file."""
    tables = [
        TableEntry(
            name,
            identity,
            tuple(ColumnEntry(index, *column) for index, column in enumerate(columns)),
            len(columns),
            tuple(SegmentEntry((_parse_file(file),), *fields) for file, *fields in segments),
            next_rowid,
            deleted and _parse_file(deleted),
        )
        for name, identity, columns, segments, next_rowid, deleted in body
    ]
    return Manifest(tables, [])
