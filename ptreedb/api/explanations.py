"""Reads the values that an explanation refers to, and builds its tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.common.identifiers import deduplicate_names, fold_identifier
from ptreedb.operators.explain import Explanation
from ptreedb.output.formatting import format_value, is_number, to_plain_values, widen_float32
from ptreedb.output.neighbor_table import NeighborTable
from ptreedb.storage import Snapshot

if TYPE_CHECKING:
    from ptreedb.operators.outliers.model.cells import Cell

PREDICTOR_AXIS_WEIGHT = 0.4


def build_neighbor_table(snapshot: Snapshot, reference: Snapshot | None, found: Explanation) -> NeighborTable:
    training = reference or snapshot
    types = {fold_identifier(field.name): field.type for field in training.schema}
    shared_names = [
        field.name for field in snapshot.schema if types.get(fold_identifier(field.name)) == field.type
    ]
    names = list(dict.fromkeys([*found.shares, *shared_names]))
    row, others = snapshot.take(np.array([found.rowid]), names), training.take(found.neighbors, names)
    columns = [
        to_arrow(np.append(found.rowid, found.neighbors)),
        to_arrow(np.append(0.0, found.distances), np.arange(len(others) + 1) > 0),
        *map(_concatenate_columns, row.columns, others.columns, strict=True),
    ]
    table = pa.Table.from_arrays(columns, deduplicate_names(["rowid", "scaled_distance", *names]))
    description = "its nearest rows" if found.are_nearest else "otherwise similar rows"
    neighbors = NeighborTable(table, found.shares, found.shares, reference is not None, description)
    if found.row_cells is None:
        return neighbors
    reason, cells, _, is_ordered_by_time = found.row_cells
    return neighbors._replace(
        axis_weights=_compute_axis_weights(cells[0]),
        neighbor_description="comparable rows at nearby times" if is_ordered_by_time else description,
        reason=reason,
        cells=_build_cell_table(cells, row),
    )


def _compute_axis_weights(cell: Cell) -> dict[str, float]:
    """A cell is plotted against the first column that predicts it."""
    if not cell.predictors:
        return {cell.column: 1.0}
    return {cell.predictors[0]: PREDICTOR_AXIS_WEIGHT, cell.column: 1 - PREDICTOR_AXIS_WEIGHT}


def _build_cell_table(cells: Sequence[Cell], row: pa.Table) -> pa.Table:
    """The first columns of `row` correspond to `cells`."""
    values = [to_plain_values(widen_float32(column))[0] for column in row.columns[: len(cells)]]
    columns = {
        "column": text_to_arrow([cell.column for cell in cells]),
        "value": _to_nullable_text([None if value is None else format_value(value) for value in values]),
        "expected": _to_nullable_text([cell.expected for cell in cells]),
        "expected_range": _to_nullable_text([cell.expected_range for cell in cells]),
        "evidence": to_arrow(np.array([cell.evidence for cell in cells]).round(1)),
        "predicted_from": _to_nullable_text([cell.predicted_from for cell in cells]),
    }
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _to_nullable_text(texts: Sequence[str | None]) -> pa.Array:
    indexes = to_arrow(np.arange(len(texts)), np.array([text is not None for text in texts]))
    return text_to_arrow([text or "" for text in texts]).take(indexes)


def _concatenate_columns(own: pa.ChunkedArray, others: pa.ChunkedArray) -> pa.ChunkedArray:
    """Concatenate a row's value and its neighbors' values, casting to a common type if they differ."""
    if own.type == others.type:
        return pa.chunked_array(own.chunks + others.chunks)
    common = pa.float64() if is_number(own.type) or is_number(others.type) else pa.string()
    return _concatenate_columns(own.cast(common, safe=False), others.cast(common, safe=False))
