"""ptreedb: an embedded vertical database for finding outliers.

>>> import ptreedb
>>> result = ptreedb.outliers({"x": [0, 1, 3, 7, 50]}, top=1)
>>> result.fetchall()[0][:2]
(4, 50)

`outliers` ranks the rows of a file or a frame and stores nothing. `connect` opens a database, whose tables
can also be filtered, aggregated and queried in SQL.
"""

# This import fails once the main thread has finished, which may be before another thread first calls us.
import concurrent.futures.thread  # noqa: F401

# Lazy, so that `ptreedb --help` loads no numpy, Arrow or numba.
from ptreedb.errors import (
    DatabaseError,
    DataError,
    Error,
    IntegrityError,
    InterfaceError,
    InternalError,
    LoadError,
    MemoryLimitError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    QueryError,
    StorageError,
    Warning,
)
lazy from ptreedb.api.column import Column
lazy from ptreedb.api.database import Database, connect
lazy from ptreedb.api.dbapi import (
    BINARY,
    DATETIME,
    NUMBER,
    ROWID,
    STRING,
    Binary,
    Cursor,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
)
lazy from ptreedb.api.functions import evaluate, outliers
lazy from ptreedb.api.result import Result
lazy from ptreedb.api.table import Table
lazy from ptreedb.ptree import PTree

# The module globals of PEP 249. Threads may share a connection, and `$1` and `$name` are accepted besides `?`.
apilevel, threadsafety, paramstyle = "2.0", 2, "qmark"

__all__ = [
    "BINARY",
    "DATETIME",
    "NUMBER",
    "ROWID",
    "STRING",
    "Binary",
    "Column",
    "Cursor",
    "DataError",
    "Database",
    "DatabaseError",
    "Date",
    "DateFromTicks",
    "Error",
    "IntegrityError",
    "InterfaceError",
    "InternalError",
    "LoadError",
    "MemoryLimitError",
    "NotSupportedError",
    "OperationalError",
    "PTree",
    "ProgrammingError",
    "QueryError",
    "Result",
    "StorageError",
    "Table",
    "Time",
    "TimeFromTicks",
    "Timestamp",
    "TimestampFromTicks",
    "Warning",
    "apilevel",
    "connect",
    "evaluate",
    "outliers",
    "paramstyle",
    "threadsafety",
]
