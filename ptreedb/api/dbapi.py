"""The cursor, type objects and constructors of DB-API 2.0 (PEP 249). `Database` is the connection."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time
from typing import Any, NamedTuple, Self

import pyarrow as pa
lazy import pandas
lazy import polars

from ptreedb.api.result import Result
from ptreedb.errors import InterfaceError, QueryError
from ptreedb.storage import Store
lazy from ptreedb.sql import Session

Parameters = Sequence[Any] | Mapping[str, Any] | None
Row = tuple[Any, ...]

QUOTED_NAME = r'"(?:[^"\n]|"")*"'
PANDAS_CREATE_TABLE = re.compile(
    rf"CREATE TABLE {QUOTED_NAME} \(\n{QUOTED_NAME} .+(?:,\n  {QUOTED_NAME} .+)*\n\)"
)
PANDAS_CREATE_INDEX = re.compile(rf'CREATE INDEX "ix_.*"ON {QUOTED_NAME} \(.*\)')
SQLITE_TYPES = {"INTEGER": "BIGINT", "REAL": "DOUBLE"}

Date, Time, Timestamp, Binary = date, time, datetime, bytes
DateFromTicks, TimestampFromTicks = date.fromtimestamp, datetime.fromtimestamp


def TimeFromTicks(ticks: float) -> time:
    """Return the local time of day at `ticks` seconds since the epoch."""
    return datetime.fromtimestamp(ticks).time()


class TypeObject:
    """Compares equal to each `type_code` that matches `pattern`."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and bool(self._pattern.fullmatch(other)))

    def __hash__(self) -> int:
        return hash(self._pattern)


STRING = TypeObject("VARCHAR")
NUMBER = TypeObject(r"\w+INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")
DATETIME = TypeObject(r"DATE|TIME[\w ]*|INTERVAL")
BINARY = TypeObject("BLOB")
ROWID = TypeObject("BIGINT")


class ColumnDescription(NamedTuple):
    """One item of `Cursor.description`. `type_code` is the name of the SQL type."""

    name: str
    type_code: str
    display_size: None = None
    internal_size: None = None
    precision: int | None = None
    scale: int | None = None
    null_ok: bool = True


class Cursor:
    """A DB-API 2.0 cursor, obtained with `Database.cursor` or `Database.execute`.

    Attributes
    ----------
    rowcount : int
        The number of rows that the last statement returned or wrote; otherwise -1.
    arraysize : int
        The default `size` of `fetchmany`.
    notes : list of str
        The notes of the last statement.

    Examples
    --------
    >>> import ptreedb
    >>> ptreedb.connect().execute("SELECT ? + 1", [2]).fetchone()
    (3,)
    """

    def __init__(self, connection: Any, session: Session, store: Store) -> None:
        self.connection, self._session, self._store = connection, session, store
        self.rowcount, self.arraysize = -1, 1
        self.notes: list[str] = []
        self._result: Result | None = None
        self._is_closed = False
        _register_polars_driver()

    @property
    def description(self) -> list[ColumnDescription] | None:
        """The columns of the last result; None if the statement returned none."""
        if self._result is None or not (schema := self._result.arrow().schema):
            return None
        return list(map(_describe_column, schema, self._session.get_type_names(schema), strict=True))

    def execute(self, statements: str, parameters: Parameters = None) -> Self:
        """Run SQL as `Database.sql` does, and return this cursor."""
        self._reset()
        result = self._session.run(_translate_pandas_ddl(statements), parameters)
        self._result, self.notes = Result(result.table), result.notes
        if result.written_row_count is not None:
            self.rowcount = result.written_row_count
        elif result.table.num_columns:
            self.rowcount = result.table.num_rows
        return self

    def executemany(self, statements: str, parameter_sets: Iterable[Parameters]) -> Self:
        """Run SQL once for each item of `parameter_sets`, atomically."""
        self._reset()
        if not isinstance(parameter_sets, Iterable):
            raise QueryError(f"parameter_sets must be an iterable, not a {type(parameter_sets).__name__}.")
        row_count, notes = 0, []
        with self._store.transaction():
            for parameters in parameter_sets:
                result = self._session.run(statements, parameters)
                row_count += result.written_row_count or 0
                notes += result.notes
        self.rowcount, self.notes = row_count, notes
        return self

    def fetchone(self) -> Row | None:
        """Return the next row, or None after the last."""
        return self._get_result().fetchone()

    def fetchmany(self, size: int | None = None) -> list[Row]:
        """Return the next `size` rows, by default `arraysize`."""
        return self._get_result().fetchmany(self.arraysize if size is None else size)

    def fetchall(self) -> list[Row]:
        """Return all remaining rows."""
        return self.fetchmany(len(self._get_result()))

    def arrow(self) -> pa.Table:
        """Return the entire result as a `pyarrow.Table`."""
        return self._get_result().arrow()

    def df(self) -> pandas.DataFrame:
        """Return the entire result as a pandas frame."""
        return self._get_result().df()

    def pl(self) -> polars.DataFrame:
        """Return the entire result as a polars frame."""
        return self._get_result().pl()

    def iterate_polars_frames(self, size: int | None = None) -> Iterator[polars.DataFrame]:
        """Return the entire result as polars frames of `size` rows, by default as one."""
        frame = self.pl()
        return frame.iter_slices(size) if size else iter([frame])

    def setinputsizes(self, sizes: object) -> None:
        """Do nothing, as PEP 249 allows."""

    def setoutputsize(self, size: int, column: int | None = None) -> None:
        """Do nothing, as PEP 249 allows."""

    def close(self) -> None:
        """Release the result. The database stays open."""
        self._result, self._is_closed = None, True

    def __iter__(self) -> Iterator[Row]:
        return self

    def __next__(self) -> Row:
        if (row := self.fetchone()) is None:
            raise StopIteration
        return row

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reset(self) -> None:
        self._check_open()
        self._result, self.rowcount, self.notes = None, -1, []

    def _get_result(self) -> Result:
        self._check_open()
        if self._result is None:
            raise InterfaceError("The cursor has no result. Call execute() with a query first.")
        return self._result

    def _check_open(self) -> None:
        if self._is_closed:
            raise InterfaceError("The cursor is closed. Create another with cursor().")


def _register_polars_driver() -> None:
    """Make `polars.read_database` fetch typed frames. From tuples, it infers types and rejects maps."""
    if registry := sys.modules.get("polars.io.database._arrow_registry"):
        drivers, method = registry.ARROW_DRIVER_REGISTRY, Cursor.iterate_polars_frames.__name__
        properties = {"fetch_all": method, "fetch_batches": method, "minimum_version": None}
        drivers.setdefault("ptreedb", [drivers["duckdb"][0] | properties])


def _translate_pandas_ddl(statement: str) -> str:
    """Translate the DDL of `DataFrame.to_sql`, which takes any DB-API connection for SQLite's.

    INTEGER and REAL have 64 bits there and 32 here, and an index is one for lookups, which planes do not need.
    """
    if not isinstance(statement, str):
        return statement
    if PANDAS_CREATE_INDEX.fullmatch(statement):
        return "SELECT NULL LIMIT 0"
    if PANDAS_CREATE_TABLE.fullmatch(statement):
        return re.sub(r'(?<=" )(INTEGER|REAL)(?=,?\n)', lambda match: SQLITE_TYPES[match[0]], statement)
    return statement


def _describe_column(field: pa.Field, type_name: str) -> ColumnDescription:
    if pa.types.is_decimal(field.type):
        return ColumnDescription(
            field.name, type_name, precision=field.type.precision, scale=field.type.scale
        )
    return ColumnDescription(field.name, type_name)
