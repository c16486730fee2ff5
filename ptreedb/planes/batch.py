"""Decode many columns with one kernel call for each segment, for tables where per-column Python cost dominates."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa

from ptreedb.common import arrow
from ptreedb.planes import decoder, types
from ptreedb.planes.column import PlaneColumn
from ptreedb.ptree import Selection


def read_float_matrix(
    columns: Sequence[PlaneColumn], selections: Sequence[Selection], out: np.ndarray
) -> None:
    """Fill `out`, float64[column_count, row_count], as `Chunk.read_floats` does from each column's origin."""
    row_count = sum(selection.row_count for selection in selections)
    if out.dtype != np.float64 or out.shape != (len(columns), row_count) or not out[:1].flags.carray:
        raise ValueError(f"out must be float64[{len(columns)}, {row_count}] with contiguous rows")
    for selection, target in zip(selections, _split_columns(out, selections), strict=True):
        tasks = {}
        for index, column in enumerate(columns):
            if task := column.chunks[selection.segment].get_float_task(column.origin_key):
                tasks[index] = task
            else:
                column.chunks[selection.segment].read_floats(selection, target[index], column.origin_key)
        decoder.run_tasks(tasks, selection, target.view(np.int64))


def take_rows(
    columns: Sequence[PlaneColumn],
    selections: Sequence[Selection],
    positions: np.ndarray,
    release_pages: Callable[[int], None],
) -> list[pa.Array | pa.ChunkedArray]:
    """Return, for each column, the values at `positions` among the rows of `selections`.

    It allocates up to 32 bytes for each value, so it is meant for few rows. `release_pages` is called with
    each segment that has been read.
    """
    primitive = [column for column in columns if column.is_primitive]
    others: dict[PlaneColumn, list[pa.Array]] = {column: [] for column in columns if not column.is_primitive}
    nullable = [column for column in primitive if column.may_be_null]
    words = np.empty((len(primitive) + len(nullable), sum(each.row_count for each in selections)), np.int64)
    for selection, target in zip(selections, _split_columns(words, selections), strict=True):
        tasks = [column.chunks[selection.segment].value_task for column in primitive]
        tasks += [column.chunks[selection.segment].null_task for column in nullable]
        decoder.run_tasks(dict(enumerate(tasks)), selection, target)
        for column, chunks in others.items():
            chunks.append(column.read_selection(selection))
        release_pages(selection.segment)
    words = words.take(positions, axis=1)
    validity = dict(zip(nullable, words[len(primitive) :] == 0, strict=True))
    arrays = {
        column: types.from_words(row, validity.get(column), column.type)
        for column, row in zip(primitive, words, strict=False)
    }
    indices = arrow.to_arrow(positions)
    return [
        arrays[column] if column.is_primitive else pa.chunked_array(others[column], column.type).take(indices)
        for column in columns
    ]


def _split_columns(matrix: np.ndarray, selections: Sequence[Selection]) -> list[np.ndarray]:
    """Return the view of `matrix` that belongs to each selection."""
    return np.split(matrix, list(accumulate(each.row_count for each in selections)), axis=1)[:-1]
