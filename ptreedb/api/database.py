"""Database and `connect`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from ptreedb.api.dbapi import Cursor, Parameters
from ptreedb.api.docstrings import document_options
from ptreedb.api.outlier_query import OutlierQuery
from ptreedb.api.result import Result
from ptreedb.api.sources import open_stored_table
from ptreedb.api.table import Table
from ptreedb.api.warmup import register_compile_notice
from ptreedb.common.messages import format_argument
from ptreedb.common.options import check_options
from ptreedb.errors import QueryError, StorageError
from ptreedb.ingest import describe_append_target, open_source
from ptreedb.ingest.options import LOAD_OPTIONS, MODE
from ptreedb.operators.options import OutlierOptions
from ptreedb.runtime.settings import IN_MEMORY, create_thread_pool
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import IndexWriter, Snapshot, Store
lazy from ptreedb.operators.outliers.indexed.build import build_index
lazy from ptreedb.sql import Session, StatementResult

register_compile_notice()


class Database:
    """A collection of tables, in a directory or in memory, obtained with `ptreedb.connect`.

    Each load or statement is atomic, and commits immediately outside a transaction. A Database can be shared by
    threads and used after a fork. It is also a DB-API 2.0 connection.

    Examples
    --------
    >>> import ptreedb
    >>> with ptreedb.connect() as db:
    ...     orders = db.load("orders", {"amount": [10, 70, 90]})
    ...     db.sql("SELECT count(*) FROM orders WHERE amount > ?", [60]).fetchall()
    [(2,)]
    """

    def __init__(self, store: Store, label: str) -> None:
        self._store, self._label = store, label
        self._session: Session | None = None

    @property
    def tables(self) -> list[str]:
        """The names of the tables."""
        return self._store.list_tables()

    @property
    def views(self) -> list[str]:
        """The names of the views."""
        return self._store.list_views()

    @property
    def in_transaction(self) -> bool:
        """Whether the calling thread has an open transaction."""
        return self._store.in_transaction

    def __getitem__(self, name: str) -> Table:
        return Table(self._store, name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._store.get_catalog()

    def __iter__(self) -> Iterator[str]:
        return iter(self.tables)

    def _ipython_key_completions_(self) -> list[str]:
        return self.tables

    @document_options((MODE, *LOAD_OPTIONS))
    def load(self, name: str, source: Any, mode: str = "create", **options: Any) -> Table:
        """Store a source's rows as a table.

        Parameters
        ----------
        name : str
            The table's name.
        source : path, list of paths, URL, frame or array
            Delimited text, JSON, a workbook, Parquet, Arrow, SQLite or DuckDB; a pattern for several files;
            `-` for standard input; a `postgresql://` or `mysql://` URL; a pandas, polars or Arrow table; a
            DuckDB relation; a dict of columns; or a 2-D array, whose columns become x0, x1 and so on.
        {options}

        Returns
        -------
        Table
            Its `notes` say what was skipped or converted.
        """
        if not isinstance(name, str):
            raise QueryError(
                "load takes the table's name first, and then the source: load('orders', source)."
            )
        mode = MODE.check(mode)
        check_options(LOAD_OPTIONS, options)
        if self._store.get_catalog().find_view(name):
            raise QueryError(f"{name!r} is a view, and views are read-only. Choose another name.")
        if mode == "create" and name in self:  # Fail before reading the source.
            raise QueryError(
                f"Table {name!r} already exists. Use mode 'replace' or 'append', or choose another name."
            )
        source, options = resolve_stored_source(source, options, self._store.workers)
        if mode == "append" and self._store.in_transaction:
            # Lock before reading the target's schema, so that a transaction's first append cannot conflict.
            with self._store.lock_for_writing(self._store.get_catalog().is_temporary(name)):
                pass
        target = self[name] if mode == "append" and name in self else None
        target_schema = None if target is None else describe_append_target(target.schema, len(target))
        with open_source(source, self._store.workers, like=target_schema, **options) as opened:
            widening_notes: Sequence[str] = ()
            if mode == "append":
                widening_notes = self._store.append_rows(
                    name, opened.batches, create=True, new_columns=opened.new_columns
                ).notes
            else:
                self._store.create_table(name, opened.batches, replace=mode == "replace")
        return Table(self._store, name, [*opened.notes, *widening_notes])

    def drop(self, name: str) -> None:
        """Remove a table."""
        self._store.drop_table(name)

    def sql(self, statements: str, parameters: Parameters = None) -> Result:
        """Run one or more statements, in DuckDB's dialect with ptreedb's table functions.

        Parameters
        ----------
        statements : str
        parameters : list or dict, optional
            Values for `?` and `$1`, or for `$name`.

        Returns
        -------
        Result
            The last statement's rows.
        """
        return _wrap_result(self._get_session().run(statements, parameters))

    def sql_each(self, statements: str, parameters: Parameters = None) -> Iterator[Result]:
        """Like `sql`, but lazily run each statement and yield its result."""
        return map(_wrap_result, self._get_session().run_each(statements, parameters))

    def cursor(self) -> Cursor:
        """Return a new DB-API 2.0 cursor."""
        return Cursor(self, self._get_session(), self._store)

    def execute(self, statements: str, parameters: Parameters = None) -> Cursor:
        """Run SQL on a new cursor, and return the cursor."""
        return self.cursor().execute(statements, parameters)

    def executemany(self, statements: str, parameter_sets: Iterable[Parameters]) -> Cursor:
        """Run SQL on a new cursor once for each item of `parameter_sets`, atomically."""
        return self.cursor().executemany(statements, parameter_sets)

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Commit all writes of the `with` block together, or none if it raises an exception.

        The transaction belongs to the calling thread, and has snapshot isolation. A nested block is a savepoint.

        Examples
        --------
        >>> import ptreedb
        >>> db = ptreedb.connect()
        >>> with db.transaction():
        ...     orders = db.load("orders", {"amount": [10, 70]})
        ...     db.sql("UPDATE orders SET amount = 7 WHERE amount = 70").fetchone()
        (1,)
        """
        with self._store.transaction():
            yield self

    def commit(self) -> None:
        """Commit the transaction that BEGIN opened on the calling thread, if there is one."""
        if self.in_transaction:
            self._store.commit()

    def rollback(self) -> None:
        """Roll back the transaction that BEGIN opened on the calling thread, if there is one."""
        if self.in_transaction:
            self._store.rollback()

    def format_schema(self, name: str | None = None) -> str:
        """Return the CREATE statement of the table or view `name`, or by default those of all."""
        return self._get_session().format_schema(name)

    def backup(self, target: str | os.PathLike[str]) -> None:
        """Write a verified copy of the latest commit to `target`, a new path or an empty directory.

        Writers are not blocked. Temporary tables and uncommitted writes are not copied.
        """
        if not isinstance(target, str | os.PathLike):
            raise QueryError(f"target must be a directory path, not {target!r:.60}.")
        self._store.backup(target)

    def check(self) -> None:
        """Verify every stored byte against its checksum.

        Raises
        ------
        StorageError
            If any data is corrupt. The message lists each problem.
        """
        if problems := self._store.check():
            raise StorageError(" ".join(problems))

    def close(self) -> None:
        """Roll back any open transaction and close the files. Results that were returned stay readable."""
        if self._session:
            self._session.close()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Database {self._label!r}>"

    def _get_session(self) -> Session:
        if self._session is None:
            self._session = Session(self._store, self._store.workers)
        return self._session


def _wrap_result(result: StatementResult) -> Result:
    call = result.outliers_call
    origin = OutlierQuery(call.snapshot, OutlierOptions.parse(call.options), call.workers) if call else None
    return Result(result.table, result.notes, result.key_columns, origin)


def connect(
    path: str | os.PathLike[str] | None = None,
    read_only: bool = False,
    threads: int | None = None,
    create: bool = True,
    memory_limit: str | int | None = None,
    scheduler: Any = None,
    spill_folder: str | os.PathLike[str] | None = None,
) -> Database:
    """Open a database.

    Parameters
    ----------
    path : str or path, optional
        The database directory. With none, or ":memory:", the database is in memory.
    read_only : bool, default=False
        Reject all writes. The database must exist.
    threads : int, optional
        The maximum number of threads. Defaults to the number of cores available to the process.
    create : bool, default=True
        Create the database immediately if it does not exist. If false, the first write creates it.
    memory_limit : str or int, optional
        The memory budget, such as "2GB" or a number of bytes. Defaults to 80% of the available memory.
        A larger table is scored out of core, with the same result.
    scheduler : str or distributed.Client, optional
        A Dask cluster, whose workers then score the stored tables. They must see the database directory.
    spill_folder : str or path, optional
        The directory for out-of-core temporary files. Defaults to the database directory.

    Returns
    -------
    Database
        It is also a context manager, which closes it.
    """
    if not isinstance(path, str | os.PathLike | None) or path == "":
        raise QueryError(f"path must be the path of a database directory, not {format_argument(path)}.")
    if "://" in str(path):
        raise QueryError("path must be a directory, not a URL. To read from a server, load it into a table.")
    directory = None if path is None or path == IN_MEMORY else os.fspath(path)
    workers = create_thread_pool(
        {
            "threads": threads,
            "memory_limit": memory_limit,
            "scheduler": scheduler,
            "spill_folder": spill_folder,
        }
    )
    return Database(Store(directory, read_only, workers, create, _build_index), directory or IN_MEMORY)


def _build_index(snapshot: Snapshot, writer: IndexWriter) -> None:
    """Defers the import of the search kernels until an index is built."""
    build_index(snapshot, writer)


def resolve_stored_source(
    source: Any, options: Mapping[str, Any], workers: ThreadPool
) -> tuple[Any, dict[str, Any]]:
    """Return `source`, opened as a Table if it is a ptreedb database, and the remaining load options."""
    options = {name: value for name, value in options.items() if value is not None}
    if found := open_stored_table(source, options.get("table"), workers):
        options.pop("table", None)
        return Table(*found), options
    return source, options
