"""Decoding many columns in one kernel call gives each column's own values."""

from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb.planes import batch, decoder
from tests.support.columns import (
    NUMBER_TYPES,
    TEMPORAL_TYPES,
    draw_columns,
    store_columns,
    to_comparable_values,
    to_numbers,
)


@settings(max_examples=60)
@given(
    st.lists(draw_columns([*NUMBER_TYPES, *TEMPORAL_TYPES, pa.bool_()], max_size=12), min_size=1, max_size=5)
)
def test_batch_decoding_matches_the_stored_values(arrays):
    arrays = [pa.concat_arrays([values, pa.nulls(12 - len(values), values.type)]) for values in arrays]
    snapshot = store_columns({f"x{index}": values for index, values in enumerate(arrays)}, segment_rows=5)
    out, rowids = np.empty((len(arrays), 12)), np.array([11, 0, 7, 0, 3])
    batch.read_float_matrix(snapshot.columns, snapshot.rows.selections, out)
    for values, column, floats, taken in zip(
        arrays, snapshot.columns, out, snapshot.take(rowids).columns, strict=True
    ):
        expected = [
            value if value is None or column.is_float else float(Fraction(value) - column.origin)
            for value in to_numbers(values)
        ]
        np.testing.assert_array_equal(floats, np.array(expected, float))
        assert to_comparable_values(taken) == to_comparable_values(values.take(rowids))


def test_batch_decoding_makes_one_kernel_call(monkeypatch):
    snapshot = store_columns({f"x{index}": [index, None, 1.5] for index in range(50)})
    task_counts, run_tasks = [], decoder._run_tasks
    monkeypatch.setattr(
        decoder, "_run_tasks", lambda table, *rest: task_counts.append(len(table)) or run_tasks(table, *rest)
    )
    batch.read_float_matrix(snapshot.columns, snapshot.rows.selections, np.empty((50, 3)))
    snapshot.take(np.array([2, 1]))
    assert task_counts == [50, 100]


@pytest.mark.parametrize("out", [np.empty((1, 2)), np.empty((1, 3), np.float32), np.empty((1, 6))[:, ::2]])
def test_read_float_matrix_rejects_a_mismatched_output_array(out):
    snapshot = store_columns([1, 2, 3])
    with pytest.raises(ValueError, match=r"float64\[1, 3\]"):
        batch.read_float_matrix(snapshot.columns, snapshot.rows.selections, out)
