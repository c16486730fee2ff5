"""Vectors: list columns of floats in which every row has the same length."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ptreedb.errors import QueryError
from ptreedb.planes.accumulators import MinMaxAccumulator, run_accumulators
from ptreedb.planes.column import PlaneColumn
from ptreedb.planes.composite import ListChunk
from ptreedb.planes.predicates import filter_comparison
from ptreedb.ptree import PTree, Selection

BATCH_ELEMENTS = 1 << 17  # Decoded at a time, so that the transposition reads from the CPU cache.


def is_vector_type(stored_type: pa.DataType) -> bool:
    """Return whether `stored_type` is a list of floats or of decimals, the type of SQL's `[1.5, 2.5]`."""
    if not (pa.types.is_list(stored_type) or pa.types.is_fixed_size_list(stored_type)):
        return False
    return pa.types.is_floating(stored_type.value_type) or pa.types.is_decimal(stored_type.value_type)


def find_dimension(column: PlaneColumn, rows: PTree | None = None) -> int | None:
    """Return the common, nonzero length of the non-NULL vectors in `rows`, or None if there is none."""
    if not is_vector_type(column.type):
        return None
    accumulators = [MinMaxAccumulator(column.lengths.chunks, is_max) for is_max in (False, True)]
    low, high = run_accumulators(column.rows.resolve_row_filter(rows), accumulators)
    return low if low and low == high else None


def require_dimension(column: PlaneColumn, rows: PTree | None = None) -> int:
    """Return `find_dimension(column, rows)`, or raise a `QueryError` that says why there is none."""
    if dimension := find_dimension(column, rows):
        return dimension
    if not is_vector_type(column.type):
        raise QueryError(
            f"Column {column.name!r} has type {column.type}, which is not a vector. "
            "Cast it to DOUBLE[], or select another column."
        )
    rows = column.exclude_nulls(rows)
    lengths = column.lengths.read(rows).to_numpy()
    if not lengths.any():
        raise QueryError(f"Column {column.name!r} has only NULL or empty vectors. Select another column.")
    values, counts = np.unique(lengths, return_counts=True)
    common_length = int(values[counts.argmax()])
    rowid = (rows & filter_comparison(column.lengths, "!=", common_length)).to_numpy()[0]
    raise QueryError(
        f"The vectors of column {column.name!r} differ in length: row {rowid} has length "
        f"{lengths[lengths != common_length][0]:,}, and the most common is {common_length:,}. "
        "Correct that row, or filter it out with where."
    )


def read_vectors(column: PlaneColumn, selections: Sequence[Selection], out: np.ndarray) -> None:
    """Fill `out`, float64[dimension, row_count], with the vectors of `selections`. NULL decodes to NaN."""
    dimension, position = len(out), 0
    batch_rows = BATCH_ELEMENTS // dimension + 1
    for selection in selections:
        chunk = column.chunks[selection.segment]
        assert isinstance(chunk, ListChunk)
        starts, stops = chunk.get_element_ranges(selection)
        valid = chunk.read_validity(selection)
        if (stops - starts != (dimension if valid is None else valid * dimension)).any():
            raise QueryError(
                f"Column {column.name!r} has a vector whose length is not {dimension:,}. Correct it, or filter it out."
            )
        target = out[:, position : position + selection.row_count]
        for start in range(0, selection.row_count, batch_rows):
            batch = slice(start, start + batch_rows)
            values = _read_elements(chunk, starts[batch], stops[batch]).reshape(-1, dimension).T
            if valid is None:
                target[:, batch] = values
            else:
                target[:, batch] = np.nan
                target[:, batch][:, valid[batch]] = values
        position += selection.row_count


def _read_elements(chunk: ListChunk, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    values, position = np.empty((stops - starts).sum()), 0
    for page, elements in chunk.select_elements(starts, stops):
        page.read_floats(elements, values[position : position + elements.row_count])
        position += elements.row_count
    return values
