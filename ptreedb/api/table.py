"""Table: a named table in a database, and its queries.

Each call works on the table's latest snapshot. Operators are imported lazily, so a program that only loads or
counts rows does not load their kernels.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.api.column import Column
from ptreedb.api.docstrings import document_options
from ptreedb.api.result import OutlierQuery, Result
from ptreedb.api.sources import open_reference, prefix_reference_notes
from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import (
    escape_control_characters,
    format_count,
    format_list,
    make_unknown_name_error,
)
from ptreedb.errors import QueryError
from ptreedb.operators.options import (
    EVALUATE_OPTIONS,
    KNN_OPTIONS,
    NEIGHBORHOOD_OPTIONS,
    NEIGHBORS_OPTIONS,
    OUTLIERS_OPTIONS,
    REGION_OPTIONS,
    KnnOptions,
    NeighborhoodOptions,
    NeighborsOptions,
    OutlierOptions,
    RegionOptions,
)
from ptreedb.output.formatting import format_cells
from ptreedb.ptree import PTree
from ptreedb.storage import Snapshot, Store
lazy from ptreedb.api.database import Database
lazy from ptreedb.operators.evaluate import evaluate_methods
lazy from ptreedb.operators.knn import find_knn
lazy from ptreedb.operators.outliers.planner import find_outliers
lazy from ptreedb.operators.point_query import find_consistent_region, find_neighborhood, find_neighbors
lazy from ptreedb.sql import Session


class Table:
    """A stored table. Get it with `db.load(...)` or `db["name"]`. For a view, it is a snapshot of the view's rows.

    Attributes
    ----------
    name : str
    notes : list of str
        What the load that returned this table skipped or converted.

    Examples
    --------
    >>> import ptreedb
    >>> table = ptreedb.connect().load("orders", {"amount": [10, 70, 90], "city": ["Oslo", "Oslo", "Porto"]})
    >>> table.rows((table["amount"] > 60) & (table["city"] == "Oslo")).fetchall()
    [(70, 'Oslo')]
    """

    def __init__(self, store: Store, name: str, notes: Iterable[str] = ()) -> None:
        self._store, self.notes = store, list(notes)
        self._pinned: Snapshot | None = None
        catalog = store.get_catalog()
        if view := catalog.find_view(name):
            with closing(Session(store, store.workers)) as session:
                self._pinned, view_notes = session.read_view(view.name)
            self.notes += view_notes
        self.name, self._is_view = (view or catalog.get_snapshot(name)).name, view is not None

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in order."""
        return self.schema.names

    @property
    def schema(self) -> pa.Schema:
        """The names of the columns with their Arrow types."""
        return self._snapshot().schema

    def __len__(self) -> int:
        return self._snapshot().row_count

    def __getitem__(self, name: str) -> Column:
        if isinstance(name, PTree):
            raise QueryError(
                "A Table is indexed by column name. For the rows of a P-tree, use table.rows(p)."
            )
        return Column(lambda: self._snapshot().get_column(name))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and fold_identifier(name) in map(fold_identifier, self.columns)

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def _ipython_key_completions_(self) -> list[str]:
        return self.columns

    def snapshot(self) -> Table:
        """Return a read-only view of the table's current state, isolated from later appends and deletes."""
        pinned = copy(self)
        pinned._pinned, pinned.notes = self._snapshot(), []
        return pinned

    def describe(self) -> Result:
        """Return each column's name, type, NULL count, and minimum and maximum as text."""
        columns = self._snapshot().columns
        bounds = [
            format_cells(pa.chunked_array([c.decode_ordinals(c.ordinal_bounds or (None, None))]))
            for c in columns
        ]
        summary = {
            "column": text_to_arrow([column.name for column in columns]),
            "type": text_to_arrow([str(column.type) for column in columns]),
            "nulls": to_arrow(np.array([column.null_count for column in columns], np.int64)),
            "min": text_to_arrow([minimum for minimum, _ in bounds]),
            "max": text_to_arrow([maximum for _, maximum in bounds]),
        }
        return Result(pa.Table.from_arrays(list(summary.values()), list(summary)))

    def rows(self, where: PTree | None = None) -> Result:
        """Return all rows, or those of `where`, in rowid order."""
        return Result(self._snapshot().read(None, where))

    def delete(self, where: PTree) -> int:
        """Delete the rows in `where` and return their count. Other rows keep their rowids."""
        if not isinstance(where, PTree):
            raise QueryError(
                f"delete takes a PTree, such as table['amount'] > 60, not a {type(where).__name__}."
            )
        if self._pinned:
            raise QueryError("A view or a snapshot cannot be changed. Delete from the table itself.")
        return self._store.delete_rows(self.name, where)

    @property
    def indexes(self) -> dict[str, list[str]]:
        """The columns of each stored index, by its name."""
        if self._is_view:
            return {}
        entry = self._snapshot().descriptor.entry
        return {
            index.name: [column.name for column in entry.get_index_columns(index)] for index in entry.indexes
        }

    def create_index(self, columns: str | Iterable[str], name: str | None = None) -> str:
        """Store an index that speeds up the top `outliers` by mst, knn and knn_mean. Return its name.

        Parameters
        ----------
        columns : list of str
            Numeric or temporal columns. A query can use the index if it measures on some or all of them.
        name : str, optional
            By default, the names of the table and the columns, joined by underscores.

        Examples
        --------
        >>> import ptreedb
        >>> table = ptreedb.connect().load("orders", {"amount": [10, 70, 90], "items": [1, 2, 2]})
        >>> table.create_index(["amount", "items"])
        'orders_amount_items'
        """
        if self._pinned:
            raise QueryError("A view or a snapshot cannot be changed. Create the index on the table itself.")
        names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
        names = [self._snapshot().get_column(each).name for each in names]
        name = "_".join([self.name, *names]) if name is None else name
        self._store.create_index(self.name, name, names)
        return name

    def drop_index(self, name: str) -> None:
        """Remove one of `indexes`."""
        if self._pinned:
            raise QueryError("A view or a snapshot cannot be changed. Drop the index from the table itself.")
        if not isinstance(name, str) or fold_identifier(name) not in map(fold_identifier, self.indexes):
            raise make_unknown_name_error("index", name, list(self.indexes))
        self._store.drop_index(name)

    @document_options(OUTLIERS_OPTIONS)
    def outliers(self, method: str | None = None, **options: Any) -> Result:
        """Score the rows by how outlying they are. `where` may also be a SQL condition, such as "amount > 60".

        Parameters
        ----------
        {options}

        Returns
        -------
        Result
            `rowid`, the table's columns, `outlier_rank`, `outlier_score`, `unscored` and the method's own.
            With `top`, `top_per` or `threshold` the rows come in rank order, each with `why`. Otherwise all
            come, in load order.

        Examples
        --------
        >>> import ptreedb
        >>> table = ptreedb.connect().load("t", {"x": [0, 1, 3, 7, 50]})
        >>> table.outliers("mst", k=2, scale="none").arrow()["outlier_score"].to_pylist()
        [2.0, 2.0, 2.0, 4.0, 43.0]
        """
        options["method"] = method
        OutlierOptions.parse(options)  # Fail before loading a reference table.
        snapshot = self._snapshot()
        notes = [*self._resolve_reference(snapshot, options), *self._resolve_where(snapshot, options)]
        parsed = OutlierOptions.parse(options)
        result = find_outliers(snapshot, parsed, self._store.workers)
        flagged_count = result.counters.get("flagged rows")
        origin = OutlierQuery(snapshot, parsed, self._store.workers, flagged_count)
        return Result(result.table, [*notes, *result.notes], result.key_columns, origin)

    @document_options(EVALUATE_OPTIONS)
    def evaluate(self, label: str | None = None, **options: Any) -> Result:
        """Compare methods by how well they find the rows that a column marks as true outliers.

        Parameters
        ----------
        {options}

        Returns
        -------
        Result
            For each method and m: precision, recall and rank power at m, ROC AUC, average precision and seconds.
        """
        options["label"] = label
        snapshot = self._snapshot()
        notes = [*self._resolve_reference(snapshot, options), *self._resolve_where(snapshot, options)]
        result = evaluate_methods(snapshot, options, self._store.workers)
        return Result(result.table, [*notes, *result.notes], result.key_columns)

    @document_options(KNN_OPTIONS)
    def knn(self, k: int | None = None, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        """Find each row's nearest other rows, exactly.

        Parameters
        ----------
        {options}

        Returns
        -------
        rowids : ndarray of int64, of shape (rows, k)
            For each row that takes part, in rowid order, its neighbors, the nearest first.
        distances : ndarray of float64, of shape (rows, k)
            The distance to each.
        """
        return find_knn(self._snapshot(), KnnOptions.parse({"k": k, **options}), self._store.workers)

    @document_options(NEIGHBORS_OPTIONS)
    def neighbors(self, point: Mapping[str, Any], k: int | None = None, **options: Any) -> Result:
        """Find the rows nearest to a point.

        Parameters
        ----------
        point : dict
            A value for each column to measure on.
        {options}

        Returns
        -------
        Result
            `rowid`, the table's columns and `distance`, the nearest row first.
        """
        result = find_neighbors(
            self._snapshot(), point, NeighborsOptions.parse({"k": k, **options}), self._store.workers
        )
        return Result(result.table, result.notes, result.key_columns)

    @document_options(NEIGHBORHOOD_OPTIONS)
    def neighborhood(self, point: Mapping[str, Any], radius: float | None = None, **options: Any) -> PTree:
        """Find the rows around a point: in a box or ball of some `radius`, or in its `hobit` cell.

        Parameters
        ----------
        point : dict
            A value for each column to measure on.
        {options}

        Returns
        -------
        PTree
        """
        return find_neighborhood(
            self._snapshot(), point, NeighborhoodOptions.parse({"radius": radius, **options})
        )

    @document_options(REGION_OPTIONS)
    def consistent_region(
        self, point: Mapping[str, Any], delta: float | None = None, **options: Any
    ) -> PTree:
        """Widen a point's HOBit cell, a bit at a time, while each new ring is about as dense as the cell.

        Parameters
        ----------
        point : dict
            A value for each column to measure on.
        {options}

        Returns
        -------
        PTree
        """
        return find_consistent_region(
            self._snapshot(), point, RegionOptions.parse({"delta": delta, **options})
        )

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        snapshot = self._snapshot()
        batches = (batch for part in snapshot.read_batches() for batch in part.to_batches())
        return pa.RecordBatchReader.from_batches(snapshot.schema, batches).__arrow_c_stream__(
            requested_schema
        )

    def __repr__(self) -> str:
        snapshot = self._snapshot()
        columns = format_list(map(repr, snapshot.schema.names))
        title = f"<Table {self.name!r}: {format_count(snapshot.row_count, 'row')} of {columns}>"
        return "\n".join([title, *map(escape_control_characters, self.notes)])

    def _snapshot(self) -> Snapshot:
        return self._pinned or self._store.get_snapshot(self.name)

    def _resolve_where(self, snapshot: Snapshot, options: dict[str, Any]) -> list[str]:
        """Replace a SQL condition in `options["where"]` with its P-tree. Return a note with the row count."""
        if not isinstance(condition := options.get("where"), str):
            return []
        with closing(Session(self._store, self._store.workers)) as session:
            rows = options["where"] = session.filter_rows(snapshot, condition)
        return [f"{rows.root_count:,} of {snapshot.row_count:,} rows have {' '.join(condition.split())}."]

    def _resolve_reference(self, snapshot: Snapshot, options: dict[str, Any]) -> list[str]:
        """Replace `reference` and `reference_table` in `options` with a Snapshot. Return the load notes."""
        if (source := options.get("reference")) is None:
            return []
        table_name = options.pop("reference_table", None)
        if isinstance(source, PTree) and table_name is None:
            options["reference"] = snapshot.select_rows(source)
            return []
        table = self._open_reference(source, table_name)
        reference = table._snapshot()
        # A commit after `snapshot` was taken must not make the scored table differ from itself.
        is_scored_table = not table._pinned and reference.layout.identity == snapshot.layout.identity
        options["reference"] = snapshot if is_scored_table and not self._is_view else reference
        return [] if table is source else prefix_reference_notes(table.notes)

    def _open_reference(self, source: Any, table_name: str | None) -> Table:
        """Resolve a Table, the name of a table or a view, a database or a loadable source."""
        workers = self._store.workers
        if isinstance(source, Database) and table_name is not None:
            return source[table_name]
        if isinstance(source, Database):
            raise QueryError("reference is a database. Name a table in it with the option reference_table.")
        if isinstance(source, str) and table_name is None:
            is_stored = source in self._store.get_catalog()
            if is_stored or (source.isidentifier() and not Path(source).exists()):
                return Table(self._store, source)
        if not isinstance(source, Table | PTree):
            return Table(*open_reference(source, {"table": table_name}, workers))
        if table_name is not None or isinstance(source, PTree):
            raise QueryError(
                f"reference_table={table_name!r} requires reference to be a database, "
                f"not a {type(source).__name__}. Remove reference_table."
            )
        return source
