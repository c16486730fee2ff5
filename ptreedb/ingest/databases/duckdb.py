"""Read a DuckDB file."""

import glob
from pathlib import Path

import pyarrow as pa

from ptreedb.common.identifiers import quote_string
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.databases.query import build_select_statement
from ptreedb.ingest.descriptors import find_descriptor, get_file_version, read_bytes
from ptreedb.runtime import duckdb_connection

MEMORY_LIMIT = "512MB"
COPY_BYTES = 8 << 20
CATALOG_QUERY = """SELECT table_schema, table_name, table_schema = current_schema() FROM information_schema.tables
    WHERE table_catalog = current_database()"""


def read_table(path: Path, context: LoadContext) -> pa.RecordBatchReader:
    """Return the rows that the option `table` or `query` selects."""
    path = path.resolve()
    if find_descriptor(path) is not None:
        path = _copy_database(path, context)
    error_prefix = "The DuckDB file cannot be read: "
    with duckdb_connection.translate_errors(LoadError, error_prefix):
        connection = context.duckdb
        # By default, DuckDB caches as much of the file as fits in memory.
        connection.execute(f"SET memory_limit = '{MEMORY_LIMIT}'")
        connection.execute(f"ATTACH {quote_string(str(path))} AS source (TYPE duckdb, READ_ONLY); USE source")
        select = build_select_statement(context, lambda: connection.sql(CATALOG_QUERY).fetchall())
        # Even on a read-only file, COPY and ATTACH could write others.
        if [statement.type.name for statement in connection.extract_statements(select)] != ["SELECT"]:
            raise LoadError("The option query must be a single SELECT statement.")
        return duckdb_connection.stream_relation(connection, connection.sql(select), LoadError, error_prefix)


def _copy_database(path: Path, context: LoadContext) -> Path:
    """Copy a database that this process has open, with its write-ahead log, and return the copy's path.

    DuckDB refuses to attach a file that the process has open for writing. It attaches one that is open for reading,
    but detaching that releases the other connection's lock.
    """

    def get_versions() -> dict[Path, tuple[int, int]]:
        logs = path.parent.glob(f"{glob.escape(path.name)}.wal*")
        return {file: get_file_version(file) for file in (path, *logs)}

    directory = context.make_temporary_path()
    directory.mkdir()
    versions = get_versions()
    for file in versions:
        with (directory / file.name).open("wb") as copy:
            while chunk := read_bytes(file, COPY_BYTES, copy.tell()):
                copy.write(chunk)
    if get_versions() != versions:
        raise LoadError(
            f"{path} was modified while it was read. Retry, or load a relation of the connection that has it open."
        )
    return directory / path.name
