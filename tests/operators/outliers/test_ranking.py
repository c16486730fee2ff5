import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ptreedb.search.sorting import argsort_by_keys
from tests.support import brute_force
from tests.support.datasets import SHAPES, create_table, generate_rows, get_column

METHODS = ["mst", "mst_local", "knn", "knn_mean"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", METHODS)
def test_scores_and_ranks_equal_brute_force(shape, method):
    rows = generate_rows(shape, 200, 3)
    scores, means = brute_force.compute_scores(method, rows, 9, np.ones(3))
    result = create_table(rows).outliers(method, k=9, scale="none")
    assert np.array_equal(get_column(result), scores)
    assert np.array_equal(
        np.argsort(get_column(result, "outlier_rank")), brute_force.compute_rank_order(rows, scores, means)
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", METHODS)
def test_top_and_threshold_are_prefixes_of_full_ranking(shape, method):
    rows = generate_rows(shape, 6000, 4)
    full = create_table(rows).outliers(method, k=6).arrow().sort_by("outlier_rank")
    threshold = full["outlier_score"][50].as_py()
    above = (full["outlier_score"].to_numpy() > threshold).sum()
    table = create_table(rows)
    for options, count in [
        ({"top": 30}, 30),
        ({"top": 0}, 0),
        ({"threshold": threshold}, above),
        ({"top": 1500}, 1500),
    ]:
        assert table.outliers(method, k=6, **options).arrow().drop_columns("why") == full[:count]


@pytest.mark.parametrize("shape", ["clustered", "lattice", "heavy tails"])
def test_result_is_independent_of_thread_count(shape):
    rows = generate_rows(shape, 70_000, 4)
    one, three = create_table(rows, threads=1), create_table(rows, threads=3)
    for options in ({"top": 30}, {}):
        assert one.outliers("mst", k=5, **options).arrow() == three.outliers("mst", k=5, **options).arrow()
    assert all(map(np.array_equal, one.knn(5), three.knn(5), strict=True))


def test_mini_mst_handles_overflowing_squares():
    scores = get_column(create_table([0.0, 1.0, 2.0, 2e200, 3e200]).outliers("mst", k=2, scale="none"))
    assert scores == pytest.approx([1, 1, 1, 2e200, 2e200])


@given(
    arrays(
        float, st.tuples(st.integers(1, 4), st.integers(0, 40)), elements=st.sampled_from([0, 1, 2, np.nan])
    )
)
def test_argsort_by_keys_equals_lexsort(keys):
    order, classes = argsort_by_keys(keys)
    order = order if classes is None else order[np.lexsort((order, classes))]
    assert np.array_equal(order, np.lexsort(keys[::-1]))


def test_colliding_column_name_gets_suffix():
    result = (
        create_table({"SOM": [1, 2, 9], "rowid": ["a", "b", "c"], "why": ["x", "y", "z"]})
        .outliers("mst", top=1)
        .arrow()
    )
    assert result.select(["rowid", "SOM_1", "rowid_1", "why_1"]).to_pylist() == [
        {"rowid": 2, "SOM_1": 9, "rowid_1": "c", "why_1": "z"}
    ]
