"""Resolve a user's source (a file, a frame or a database directory) to a table in a Store."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ptreedb.common.messages import format_list
from ptreedb.errors import QueryError
from ptreedb.ingest import open_source
from ptreedb.runtime.settings import DEFAULT_TABLE_NAME
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Store, is_database


class TableSource(NamedTuple):
    """A table's store and name, with the notes from loading it."""

    store: Store
    name: str
    notes: list[str]


def open_stored_table(
    source: Any, name: str | None, workers: ThreadPool, option: str = "table"
) -> TableSource | None:
    """Open table `name` if `source` is a ptreedb database directory. `name` is optional if it has one table.

    `option` is the option that sets `name`, for the error message.
    """
    if not isinstance(source, str | os.PathLike) or not is_database(source):
        return None
    store = Store(source, read_only=True, workers=workers)
    if name is None and len(names := store.list_tables()) != 1:
        raise QueryError(
            f"{os.fspath(source)!r} is a database. Name a table in it with the option {option}: "
            f"{format_list(map(repr, names)) or 'it has none yet'}."
        )
    return TableSource(store, names[0] if name is None else name, [])


def load_into_memory(
    source: Any, options: Mapping[str, Any], workers: ThreadPool, required_columns: Iterable[str] = ()
) -> TableSource:
    """Load `source` into an in-memory store, with unsupported columns outside `required_columns` as text."""
    store = Store(workers=workers)
    name = options.get("table") or (_is_file(source) and Path(source).name) or DEFAULT_TABLE_NAME
    with open_source(source, workers, **options) as opened:
        store.create_table(name, opened.convert_unsupported_columns(required_columns))
    return TableSource(store, name, opened.notes)


def open_reference(
    source: Any, options: Mapping[str, Any], workers: ThreadPool, required_columns: Iterable[str] = ()
) -> TableSource:
    """Open `source` if it is a ptreedb database directory, and otherwise load it with the load `options`."""
    stored = open_stored_table(source, options.get("table"), workers, "reference_table")
    return stored or load_into_memory(source, options, workers, required_columns)


def select_shared_options(source: Any, other: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the load `options` of `source` that also apply to the reference source `other`."""
    if _is_file(source) and _is_file(other) and Path(source).suffix.lower() == Path(other).suffix.lower():
        return dict(options)
    return {"nulls": options.get("nulls")}


def is_same_source(source: Any, other: Any) -> bool:
    """Return whether both are one object, one URL, or paths of one file."""
    if _is_file(source) and _is_file(other):
        return Path(source).expanduser().samefile(Path(other).expanduser())
    return source is other or (isinstance(source, str) and isinstance(other, str) and source == other)


def prefix_reference_notes(notes: Iterable[str]) -> list[str]:
    """Mark the notes from loading the reference, to distinguish them from those of the scored table."""
    return [f"In the reference: {note}" for note in notes]


def _is_file(source: object) -> bool:
    # Only a file name becomes a table name: a URL or a connection string may contain a password.
    return isinstance(source, str | os.PathLike) and os.path.isfile(os.path.expanduser(source))  # noqa: PTH111, PTH113
