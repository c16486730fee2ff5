"""The density ratios rank a gross outlier first however few distinct rows there are."""

import numpy as np
import pytest

import ptreedb
from tests.operators.outliers.partitioned.assertions import compare_executors, store_table
from tests.support.datasets import create_table, get_column

DENSITY_METHODS = ["lof", "cof", "inflo", "ldof", "mst_lof"]


def generate_ratings(max_rating, outliers):
    ratings = np.random.default_rng(0).integers(1, max_rating + 1, (1000, 2))
    return np.vstack([ratings, outliers]).astype(float)


@pytest.mark.parametrize("method", DENSITY_METHODS)
@pytest.mark.parametrize("max_rating", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("duplicate_count", [1, 6])
def test_gross_outlier_has_highest_score(method, max_rating, duplicate_count):
    scores = get_column(
        create_table(generate_ratings(max_rating, [[400, 400]] * duplicate_count)).outliers(method)
    )
    assert scores[1000:].min() > 10 * scores[:1000].max()


@pytest.mark.parametrize("method", DENSITY_METHODS)
@pytest.mark.parametrize("max_rating", [1, 2, 4])
@pytest.mark.parametrize("outliers", [[[400, 400], [401, 400]], [[400, 400], [-900, 2], [3, 2000]]], ids=str)
def test_several_outliers_rank_first(method, max_rating, outliers):
    ranks = get_column(create_table(generate_ratings(max_rating, outliers)).outliers(method), "outlier_rank")
    assert ranks[1000:].max() == len(outliers)


@pytest.mark.parametrize("method", DENSITY_METHODS)
def test_outlier_ranks_first_in_each_group(method):
    values = [*[1, 2, 3] * 100, 400, *[7] * 50, 400, 1, 1, 2, 3, 400]
    table = create_table({"x": values, "g": np.repeat([0, 1, 2], [301, 51, 5])})
    assert get_column(table.outliers(method, per="g", top_per=1), "x").tolist() == [400] * 3


@pytest.mark.parametrize("method", ["lof", "cof", "ldof"])
def test_outlier_ranks_first_although_reference_contains_it(method):
    reference = create_table(generate_ratings(4, [[400, 400]]))
    scores = get_column(
        create_table(np.array([[1.0, 2], [400, 400], [4, 4]])).outliers(method, reference=reference)
    )
    assert scores[1] > 5 * scores[[0, 2]].max()


@pytest.mark.parametrize("max_rating", [1, 4])
def test_partitioned_lof_equals_in_memory_lof(tmp_path, max_rating):
    rows = generate_ratings(max_rating, [[400, 400]])
    compare_executors(store_table(tmp_path, {"x": rows[:, 0], "y": rows[:, 1]}), {"method": "lof"})


@pytest.mark.parametrize("method", ["lof", "inflo", "mst_lof"])
def test_k_that_spans_all_distinct_rows_is_refused(method):
    table = create_table(generate_ratings(4, [[400, 400]]))
    with pytest.raises(ptreedb.Error, match=r"k=16 requires at least 18 distinct rows.* at most 15\."):
        table.outliers(method, k=16)
    assert get_column(table.outliers(method, k=15), "outlier_rank")[-1] == 1


@pytest.mark.parametrize("method", ["cof", "ldof"])
def test_methods_without_kth_distance_accept_large_k(method):
    result = create_table(generate_ratings(4, [[400, 400]])).outliers(method, k=20)
    assert get_column(result, "outlier_rank")[-1] == 1
