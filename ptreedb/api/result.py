"""Result: a query's Arrow table and notes, with methods to convert, print and save it."""

import os
import shutil
import textwrap
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas
lazy import polars
lazy from matplotlib.figure import Figure
lazy from pyarrow import compute

from ptreedb.api.conversion import to_numpy_array, to_pandas_series, to_polars_series, to_python_values
from ptreedb.api.outlier_query import OutlierQuery
from ptreedb.common.arrow import stream_batches
from ptreedb.common.messages import (
    escape_control_characters,
    format_argument,
    format_count,
    make_missing_extra_error,
    make_unknown_name_error,
)
from ptreedb.common.options import Option
from ptreedb.errors import QueryError
from ptreedb.output import writers
from ptreedb.output.html_table import to_html
from ptreedb.output.neighbor_table import fill_missing_details
from ptreedb.output.terminal import to_text
from ptreedb.ptree import PTree
from ptreedb.runtime.settings import ESCAPE_FORMULAS

__all__ = ["Explanation", "OutlierQuery", "Result"]

ROWID = Option("rowid", "integer", "A row's rowid.", -1)
WIDTH = Option("width", "integer", "The maximum line length.", minimum=0)
MAX_ROWS = Option("max_rows", "integer", "The maximum number of rows to show.", minimum=0)
FETCH_SIZE = Option("size", "integer", "The number of rows to fetch.", 1, minimum=0)
MAX_DISPLAYED_ROWS = 40
FETCH_BATCH_ROWS = 1024


class Result:
    """The rows returned by a query. It prints as a table in a terminal or a notebook.

    Attributes
    ----------
    notes : list of str
        Automatic choices and omissions, such as the columns that a detector used.
    key_columns : list of str
        The columns that a narrow terminal keeps, the most important first.
    source_index : pandas.Index or None
        The index of the pandas frame that was ranked. `rowid` is a position in it.

    Examples
    --------
    >>> import ptreedb
    >>> ptreedb.connect().sql("SELECT 1 AS a, 'x' AS b").fetchall()
    [(1, 'x')]
    """

    def __init__(
        self,
        table: pa.Table,
        notes: Iterable[str] = (),
        key_columns: Iterable[str] = (),
        origin: OutlierQuery | None = None,
    ) -> None:
        self._table, self._origin = table, origin
        self.notes = list(notes)
        self.key_columns = list(key_columns)
        self.source_index: pandas.Index | None = None
        self._position = 0
        self._next_rows: deque[tuple[Any, ...]] = deque()  # Converted rows, starting at `_position`.

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in order."""
        return self._table.column_names

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, name: str) -> np.ndarray:
        """Return one column as an array. Among numbers, NULL is NaN."""
        return to_numpy_array(name, self._get_column(name))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.fetchall())

    def fetchall(self) -> list[tuple[Any, ...]]:
        """Return the rows as tuples of Python values, with None for NULL.

        It omits the rows that `fetchone` and `fetchmany` have returned, and consumes none itself.
        """
        return _to_tuples(self._table.slice(self._position))

    def fetchone(self) -> tuple[Any, ...] | None:
        """Return the next row, or None after the last."""
        return next(iter(self._fetch_rows(1)), None)

    def fetchmany(self, size: int = 1) -> list[tuple[Any, ...]]:
        """Return the next `size` rows, or fewer at the end."""
        return self._fetch_rows(FETCH_SIZE.check(size))

    def arrow(self) -> pa.Table:
        """Return the rows as a `pyarrow.Table`, without copying them."""
        return self._table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        reader = pa.RecordBatchReader.from_batches(self._table.schema, stream_batches(self._table))
        return reader.__arrow_c_stream__(requested_schema)

    def df(self) -> pandas.DataFrame:
        """Return the rows as a pandas frame.

        Integers and booleans with NULLs get pandas' nullable types, since floats would lose digits.
        In a ranking of a pandas frame, each row has the index label that it has in that frame.
        """
        try:
            import pandas
        except ImportError:
            raise make_missing_extra_error("pandas", "pandas") from None
        series = list(map(to_pandas_series, self.columns, self._table.columns, strict=True))
        frame = pandas.DataFrame(dict(enumerate(series))).set_axis(self.columns, axis="columns")
        if self.source_index is not None:
            labels = self.source_index.take(self["rowid"])
            # A named level is also loaded as a column, and pandas rejects a name that refers to both.
            frame.index = labels.set_names([None if name in self.columns else name for name in labels.names])
        return frame

    def pl(self) -> polars.DataFrame:
        """Return the rows as a polars frame."""
        try:
            import polars
        except ImportError:
            raise make_missing_extra_error("polars", "polars") from None
        if len(set(self.columns)) < len(self.columns):
            raise QueryError("polars requires unique column names. Rename the duplicates with AS.")
        return polars.DataFrame({name: to_polars_series(name, self._table[name]) for name in self.columns})

    def save(self, path: str | os.PathLike[str], escape_formulas: bool = True) -> None:
        """Write the rows to a .csv, .tsv, .json, .jsonl, .parquet, .arrow or .xlsx file, replacing any.

        Parameters
        ----------
        path : str or path
        escape_formulas : bool, default=True
            In .csv and .tsv, put an apostrophe before text that a spreadsheet would evaluate, such as `=1+1`.
            A note that counts those cells is added to `notes`.
        """
        if escaped_count := writers.save_table(self._table, path, ESCAPE_FORMULAS.check(escape_formulas)):
            note = (
                f"Put an apostrophe before {format_count(escaped_count, 'cell')} that a spreadsheet would evaluate, in "
                f"{os.fspath(path)!r}. For the exact text, use escape_formulas=False (--no-escape-formulas)."
            )
            if note not in self.notes:
                self.notes.append(note)

    def has_outliers(self) -> bool:
        """Return whether any scored row is flagged, even one beyond `top`.

        For a method without `is_outlier`, return whether any row passes `threshold`.
        """
        return self._get_outlier_query("has_outliers").has_outliers(self._table)

    def explain(self, rowid: int) -> Explanation:
        """Show a scored row beside its neighbors and, for `auto` and `context`, each cell beside its expectation.

        Examples
        --------
        >>> import ptreedb
        >>> result = ptreedb.outliers({"x": [0, 1, 2, 1], "y": [0, 0, 0, 3]}, "knn", k=1, scale="none")
        >>> explained = result.explain(3)
        >>> explained.fetchall(), explained.shares
        ([(3, None, 3, 1), (1, 3.0, 0, 1)], {'y': 1.0, 'x': 0.0})
        """
        [found] = self._get_outlier_query("explain").find_neighbors([ROWID.check(rowid)])
        explanation = Explanation(found.table, [found.format_caption()])
        explanation.shares, explanation.why = dict(found.shares), found.reason
        explanation.cells = None if found.cells is None else Result(found.cells)
        return explanation

    def ptree(self, **values: Any) -> PTree:
        """Return the result's rows as a P-tree of the table that was scored, to combine with its predicates.

        Parameters
        ----------
        **values
            Keep only the rows with this value in a column, or one in a list: `is_outlier=True`, `cluster=[0, 1]`.
        """
        layout = self._get_outlier_query("ptree").snapshot.layout
        table = pa.table({name: self._get_column(name) for name in ("rowid", *values)})
        for name, value in values.items():
            table = table.filter(_match_values(name, table[name], value))
        return PTree.from_rowids(layout, table["rowid"].drop_null().to_numpy())

    def plot(self, x: str | None = None, y: str | None = None) -> Figure:
        """Draw the outliers among a sample of the other rows, as a matplotlib figure.

        A time series is drawn against time, with its expected range.

        Parameters
        ----------
        x, y : str, optional
            The columns on the axes. By default, up to three pairs on which the outliers stand out most.
        """
        return self._get_outlier_query("plot").plot(self._table, x, y)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page with the ranking, plots, and each outlier's neighbors."""
        writers.check_report_path(path)
        with writers.write_atomically(path) as file:
            file.write(
                self._get_outlier_query("report")
                .render_report(self._table, self.notes, self.key_columns)
                .encode()
            )

    def to_text(self, width: int | None = None, max_rows: int | None = None) -> str:
        """Format the rows as a text table.

        Parameters
        ----------
        width : int, optional
            The maximum line length. Columns that do not fit are listed under the table. No limit by default.
        max_rows : int, optional
            The maximum number of rows; the middle rows of a longer result are omitted. No limit by default.
        """
        return to_text(self._table, self.key_columns, WIDTH.check(width), MAX_ROWS.check(max_rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._table,), vars(self) | {"_origin": None}  # The origin is a live table.

    def __repr__(self) -> str:
        width = shutil.get_terminal_size().columns
        notes = [textwrap.fill(escape_control_characters(note), width) for note in self.notes]
        return "\n".join(filter(None, [self.to_text(width, MAX_DISPLAYED_ROWS), *notes]))

    def _repr_html_(self) -> str:
        return to_html(self._table, self.notes, MAX_DISPLAYED_ROWS)

    def _fetch_rows(self, row_count: int) -> list[tuple[Any, ...]]:
        if len(self._next_rows) < row_count:
            start = self._position + len(self._next_rows)
            # The batch grows with the position, so that one row is cheap and so is a loop over all rows.
            self._next_rows += _to_tuples(
                self._table.slice(start, max(row_count, min(start, FETCH_BATCH_ROWS)))
            )
        rows = [self._next_rows.popleft() for _ in range(min(row_count, len(self._next_rows)))]
        self._position += len(rows)
        return rows

    def _get_column(self, name: str) -> pa.ChunkedArray:
        if not isinstance(name, str):
            raise QueryError("A Result is indexed by column name. For rows, use fetchall() or df().")
        if self.columns.count(name) != 1:
            raise make_unknown_name_error("column", name, [other for other in self.columns if other != name])
        return self._table[name]

    def _get_outlier_query(self, action: str) -> OutlierQuery:
        if self._origin is None:
            raise QueryError(f"{action} needs the result of one call of outliers, made in this process.")
        return self._origin.resolve_method()


class Explanation(Result):
    """A row, then its neighbors, the nearest first. The columns come in order of their share.

    Attributes
    ----------
    shares : dict
        For each measured column, its fraction of the squared distances to the neighbors, in descending order.
        For `auto` and `context`, its fraction of the evidence, in which no column exceeds `outlier_column`.
    cells : Result or None
        For `auto` and `context`, a row for each tested cell: `column`, `value`, `expected`, `expected_range`,
        `evidence` (-log of the tail probability) and `predicted_from`. The first is `outlier_column`.
    why : str or None
        For `auto` and `context`, the row's reason.
    """

    shares: dict[str, float]
    cells: Result | None
    why: str | None

    def __repr__(self) -> str:
        if self.cells is None:
            return super().__repr__()
        reason = textwrap.fill(escape_control_characters(self.why or ""), shutil.get_terminal_size().columns)
        cells = Result(fill_missing_details(self.cells.arrow()))
        return f"{reason}\n\n{cells!r}\n\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        if self.cells is None:
            return super()._repr_html_()
        cells = fill_missing_details(self.cells.arrow())
        return to_html(cells, [self.why or ""], MAX_DISPLAYED_ROWS) + super()._repr_html_()


def _match_values(name: str, column: pa.ChunkedArray, value: Any) -> pa.ChunkedArray:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    try:
        return compute.is_in(column, pa.array(values).cast(column.type))
    except pa.ArrowException, OverflowError:
        raise QueryError(
            f"Column {name!r} is {column.type}. Pass a value of that type, not {format_argument(value)}."
        ) from None


def _to_tuples(table: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*map(to_python_values, table.column_names, table.columns, strict=True), strict=True))
