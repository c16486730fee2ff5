"""Vector columns decode to the matrix that numpy holds."""

import numpy as np
import pyarrow as pa
import pytest

from ptreedb.errors import QueryError
from ptreedb.planes import vectors
from tests.support.columns import build_column, select_rows


@pytest.mark.parametrize(("row_count", "dimension"), [(65, 1), (300, 63), (9000, 129)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("has_nulls", [False, True])
def test_read_vectors_matches_numpy(row_count, dimension, dtype, has_nulls):
    random = np.random.default_rng(dimension)
    matrix = random.normal(size=(row_count, dimension)).astype(dtype)
    is_null = (random.random(row_count) < 0.1) & has_nulls
    values = pa.FixedSizeListArray.from_arrays(matrix.ravel(), dimension, mask=pa.array(is_null))
    matrix[is_null] = np.nan
    column = build_column(
        values.cast(pa.list_(values.type.value_type)) if dimension == 63 else values, row_count - 9
    )
    assert vectors.require_dimension(column) == dimension
    for mask in np.ones(row_count, bool), random.random(row_count) < 0.3:
        out = np.empty((dimension, mask.sum()))
        vectors.read_vectors(column, select_rows(column, mask).selections, out)
        np.testing.assert_array_equal(out, matrix[mask].T)


def test_vectors_of_unequal_length_raise_an_error_that_names_the_row():
    column = build_column([[1.0, 2.0], None, [1.0], [3.0, None]], 2)
    assert vectors.find_dimension(column) is None
    assert vectors.find_dimension(column, select_rows(column, [1, 1, 0, 1])) == 2
    with pytest.raises(QueryError, match="row 2 has length 1, and the most common is 2"):
        vectors.require_dimension(column)
    with pytest.raises(QueryError, match="length is not 2"):
        vectors.read_vectors(column, column.rows.selections, np.empty((2, 4)))


@pytest.mark.parametrize(
    ("values", "message"),
    [([["a"]], "not a vector"), (pa.array([[], None], pa.list_(pa.float32())), "NULL or empty")],
)
def test_require_dimension_rejects_other_columns(values, message):
    with pytest.raises(QueryError, match=message):
        vectors.require_dimension(build_column(values))
