"""The state that all readers of one load share."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import pyarrow as pa

from ptreedb.common.messages import format_list
from ptreedb.errors import LoadError
from ptreedb.runtime.progress import Progress
from ptreedb.runtime.threads import ThreadPool, read_ahead
lazy from ptreedb.runtime import duckdb_connection
lazy from ptreedb.runtime.duckdb_connection import Connection

MAX_COLUMNS = 10_000
MAX_EXCERPT_LENGTH = 40
COMMON_OPTIONS = ("nulls", "types")


@dataclass
class LoadContext:
    """The options, threads, notes and open resources of one load. `resources` is closed when the load ends."""

    options: dict[str, Any]
    workers: ThreadPool
    resources: ExitStack
    progress: Progress
    notes: list[str] = field(default_factory=list)
    # These four are keyed by folded column name.
    pinned_types: dict[str, pa.DataType] = field(default_factory=dict)  # Exempt from type inference.
    stored_types: dict[str, pa.DataType] = field(default_factory=dict)  # Types in the append target.
    stored_settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # Formats in the append target.
    load_settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # Formats that this load inferred.
    unparsed_names: list[str] = field(default_factory=list)  # The unparsed columns that this load added.
    has_stored_rows: bool = False  # Whether there is an append target that is not empty.
    connections: list[Any] = field(default_factory=list)  # Open DuckDB and SQLite connections.
    row_count: int | None = None  # The total for the progress bar, if known.

    @cached_property
    def duckdb(self) -> Connection:
        self.connections.append(self.resources.enter_context(duckdb_connection.connect(self.workers.threads)))
        return self.connections[-1]

    @cached_property
    def _temporary_directory(self) -> Path:
        return Path(self.resources.enter_context(tempfile.TemporaryDirectory(prefix="ptreedb-")))

    def make_temporary_path(self) -> Path:
        """Return an unused path in a private directory, which is deleted when the load ends."""
        return self._temporary_directory / uuid.uuid4().hex

    def prefetch[Item](self, items: Iterator[Item]) -> AbstractContextManager[Iterator[Item]]:
        """Produce `items` one ahead on a background thread, if more than one thread is allowed."""
        return (
            closing(read_ahead(items, self.interrupt_queries))
            if self.workers.threads > 1
            else nullcontext(items)
        )

    def interrupt_queries(self) -> None:
        """Interrupt the database queries that are running on other threads."""
        for connection in self.connections:
            connection.interrupt()

    def check_allowed_options(self, source_description: str, *names: str) -> None:
        """Raise LoadError if an option is set that is neither in `names` nor in COMMON_OPTIONS."""
        allowed = names + COMMON_OPTIONS
        for name, value in self.options.items():
            if value is not None and name not in allowed:
                raise LoadError(
                    f"The option {name} does not apply to {source_description}. Valid options: {format_list(allowed)}."
                )


def check_column_count(column_count: int, source_name: str) -> None:
    """Raise LoadError if `column_count` exceeds MAX_COLUMNS."""
    if column_count > MAX_COLUMNS:
        raise LoadError(
            f"{source_name} has more than {MAX_COLUMNS:,} columns, which is the limit. Select fewer columns."
        )


def format_excerpt(text: str) -> str:
    """Return `text` truncated and quoted for use in a message."""
    return repr(text if len(text) <= MAX_EXCERPT_LENGTH else f"{text[:MAX_EXCERPT_LENGTH]}...")
