"""The state that a statement is planned and executed with: table snapshots, parameters and a DuckDB instance."""

import os
import re
import threading
import uuid
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from ptreedb.common.identifiers import quote_string
from ptreedb.ptree import PTree
from ptreedb.runtime import duckdb_connection
from ptreedb.runtime.memory import get_temporary_directory
from ptreedb.runtime.threads import ThreadPool
from ptreedb.sql.parser.script import get_parameter_names
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.storage import Catalog, Snapshot, Store

MAX_CACHED_SCHEMAS = 256
MIN_BYTES_PER_THREAD = 64 << 20  # With less, DuckDB fails instead of spilling.

# A fork waits for this lock. Otherwise the child could inherit it, or a mutex inside DuckDB, in the locked state.
_CONNECT_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_CONNECT_LOCK.acquire,
        after_in_parent=_CONNECT_LOCK.release,
        after_in_child=_CONNECT_LOCK.release,
    )


class DuckDBInstance:
    """An in-memory DuckDB that stores no rows. Each query gets a cursor, which scopes its views.

    With `has_definitions`, it has an empty copy of each table and view, for a query on the system catalog.
    """

    def __init__(self, workers: ThreadPool, has_definitions: bool = False) -> None:
        self.has_definitions = has_definitions
        self.time_zone: str | None = None
        self._workers = workers
        # Keyed by process id, because a forked child inherits none of DuckDB's threads.
        self._connections: dict[int, duckdb_connection.Connection] = {}
        self._schemas: dict[tuple[object, ...], pa.Schema] = {}

    def create_cursor(self) -> duckdb_connection.Connection:
        with _CONNECT_LOCK:
            if os.getpid() not in self._connections:
                self._connections[os.getpid()] = self._connect()
            return self._connections[os.getpid()].cursor()

    def get_result_schema(
        self, sql: str, table_name: str, table_schema: pa.Schema, parameters: Mapping[str, Any] | None
    ) -> pa.Schema | None:
        """Return the result schema of `sql` on an empty table of `table_schema`; None if it fails."""
        key = sql, table_name, self.time_zone, *table_schema
        if not parameters and (cached := self._schemas.get(key)):
            return cached
        with closing(self.create_cursor()) as cursor:
            cursor.register(table_name, pa.Table.from_batches([], table_schema))
            try:
                schema = duckdb_connection.fetch_table(cursor, cursor.sql(sql, params=parameters)).schema
            except duckdb.Error:
                return None
        if len(self._schemas) >= MAX_CACHED_SCHEMAS:
            self._schemas.clear()
        self._schemas[key] = schema
        return schema

    @cached_property
    def aggregate_names(self) -> frozenset[str]:
        """The names of DuckDB's aggregate functions, and of its macros that call one."""
        return self._find_functions("function_type = 'aggregate'")

    @cached_property
    def volatile_names(self) -> frozenset[str]:
        """The names of DuckDB's functions and macros whose result can differ for each row, such as `random`."""
        return self._find_functions("stability = 'VOLATILE' AND function_type = 'scalar'")

    def _find_functions(self, condition: str) -> frozenset[str]:
        """Return the functions in `duckdb_functions()` that match `condition`, and the macros that call them."""
        with closing(self.create_cursor()) as cursor:
            functions = cursor.execute(
                f"SELECT DISTINCT function_name, macro_definition FROM duckdb_functions() WHERE ({condition}) "
                "OR (function_type = 'macro' AND macro_definition NOT LIKE '%SELECT%')"
            ).fetchall()
        names = {name for name, definition in functions if definition is None}
        calls = [
            (name, set(re.findall(r'(\w+)"?\(', definition))) for name, definition in functions if definition
        ]
        while macros := {name for name, callees in calls if name not in names and callees & names}:
            names |= macros
        return frozenset(names)

    def _connect(self) -> duckdb_connection.Connection:
        """Connect with half of the memory limit. A larger sort, join or aggregation spills to disk."""
        threads = self._workers.threads
        connection = duckdb_connection.connect(threads)
        memory_limit = max(self._workers.memory_limit // 2, MIN_BYTES_PER_THREAD * threads)
        directory = Path(self._workers.spill_directory or get_temporary_directory()).expanduser().absolute()
        connection.execute(
            f"SET temp_directory = {quote_string(str(directory / f'ptreedb-{uuid.uuid4().hex}'))}"
        )
        if self.time_zone is not None:
            connection.execute(f"SET GLOBAL TimeZone = {quote_string(self.time_zone)}")
        return connection.execute(f"SET memory_limit = '{memory_limit}B'")

    def close(self) -> None:
        if connection := self._connections.pop(os.getpid(), None):
            connection.close()


@dataclass
class StatementContext:
    """The inputs of one statement.

    `literal_overrides` replaces the literals of a cached plan, by character offset in the original statement.
    `extra_tables` holds tables that are not in the catalog, by folded name.
    """

    store: Store
    workers: ThreadPool
    duckdb: DuckDBInstance
    parameters: Mapping[str, Any]
    literal_overrides: Mapping[int, str] = field(default_factory=dict)
    extra_tables: Mapping[str, Snapshot] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Predicates that were evaluated during planning, for reuse during execution.
        self.predicate_cache: dict[object, PTree | None] = {}

    @cached_property
    def catalog(self) -> Catalog:
        """The state of the database at first use. A statement that writes must take the lock before that."""
        return self.store.get_catalog()

    def get_snapshot(self, name: str) -> Snapshot:
        """Return the snapshot of table `name`, which is the same throughout the statement."""
        return self.extra_tables.get(name) or self.catalog.get_snapshot(name)

    def get_table_names(self) -> dict[str, str]:
        """Return a mapping from folded name to name for every table."""
        return {key: table.name for key, table in self.catalog.tables.items()} | {
            key: key for key in self.extra_tables
        }

    def bind(self, cursor: duckdb_connection.Connection, text: TokenizedSql) -> duckdb_connection.Relation:
        """Bind the names and types of a query in DuckDB, with the parameters that it references."""
        return cursor.sql(text.sql, params=self.select_parameters(text))

    def select_parameters(self, text: TokenizedSql) -> dict[str, Any] | None:
        return {name: self.parameters[name] for name in get_parameter_names(text)} or None
