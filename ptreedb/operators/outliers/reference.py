"""Determines which rows a query scores, and which rows it compares them with.

If `reference` is the scored table or a filtered view of it, the scored rows are subtracted from it as a P-tree, so no
value is copied. A filtered view that has only scored rows is used whole.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ptreedb.errors import QueryError
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.validation import describe_source
from ptreedb.ptree import PTree
from ptreedb.storage import Snapshot


class QueryRows(NamedTuple):
    options: OutlierOptions  # without `reference`, if that equals the scored rows
    rows: PTree
    training_rows: PTree  # of `options.reference` if there is one, and otherwise equal to `rows`


def resolve_query_rows(snapshot: Snapshot, options: OutlierOptions) -> QueryRows:
    """Return the scored rows and the training rows. Raise QueryError if a `reference` leaves either empty."""
    rows, reference = snapshot.rows.resolve_row_filter(options.where), options.reference
    if reference is None:
        return QueryRows(options, rows, rows)
    if not rows.root_count:  # A monitor must not report a missing batch as a clean one.
        raise QueryError(
            f"There is nothing to score against the reference: {describe_source(options.where)} no rows. "
            "Check that the new rows were loaded."
        )
    if not _is_same_table(snapshot, reference):
        return QueryRows(options, rows, reference.rows)
    is_same_state = snapshot.layout.table_state == reference.layout.table_state
    if options.where is None and not snapshot.is_filtered and not reference.is_filtered:
        if is_same_state:
            return QueryRows(replace(options, reference=None), rows, rows)
        return QueryRows(options, rows, reference.rows)
    if is_same_state:
        excluded = PTree(reference.layout, (rows.materialize(),))
    else:
        shared_rowids = np.intersect1d(rows.to_numpy(), reference.rows.to_numpy(), assume_unique=True)
        excluded = PTree.from_rowids(reference.layout, shared_rowids)
    training_rows = reference.rows - excluded
    if training_rows.root_count:
        return QueryRows(options, rows, training_rows)
    if not reference.is_filtered:
        raise QueryError(
            f"The reference is the scored table, and the filter keeps all of its {reference.row_count:,} rows, "
            "so none is left to compare with. Narrow the filter, or remove reference."
        )
    if reference.row_count == rows.root_count:
        return QueryRows(replace(options, reference=None), rows, rows)
    return QueryRows(options, rows, reference.rows)


def _is_same_table(snapshot: Snapshot, reference: Snapshot) -> bool:
    """Return whether a rowid and a column name denote the same cell in both snapshots."""
    scored, other = snapshot.get_stored_names(), reference.get_stored_names()
    has_same_cells = all(other.get(key, name) == name for key, name in scored.items())
    return snapshot.layout.identity == reference.layout.identity and has_same_cells
