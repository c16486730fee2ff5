"""Small inputs that other tools have got wrong."""

import numpy as np
import pyarrow.csv
import pytest
from pytest import approx  # noqa: PT013

import ptreedb
from tests.support.datasets import compute_scores, create_table, generate_rows, get_column


def test_mst_matches_known_scores():
    assert compute_scores([0, 1, 3, 7, 50], k=2).tolist() == [2, 2, 2, 4, 43]


def test_distant_group_scores_its_separating_edge():
    result = create_table([0, 1, 2, 3, 4, 5, 100, 101, 102]).outliers("mst", k=3, scale="none")
    assert get_column(result).tolist() == [1] * 6 + [95] * 3
    assert get_column(result, "som") == approx([0] * 6 + [1.370475] * 3)


@pytest.mark.parametrize("method", ["mst", "knn"])
def test_most_frequent_row_is_not_outlier(method):
    top = get_column(
        create_table([0] * 1000 + [*range(1000, 1100), 1500]).outliers(method, k=5, top=5, scale="none"), "x"
    )
    assert top[0] == 1500
    assert 0 not in top


@pytest.mark.parametrize("method", ["mst", "mst_local", "knn", "knn_mean"])
@pytest.mark.parametrize("scale", ["standard", "auto", "robust", "minmax"])
def test_scores_ignore_row_order_and_offsets(method, scale):
    rows = np.array([*np.ndindex(5, 5), (9, 9)], float)
    expected = compute_scores(rows, method, scale)
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(len(rows))
        assert np.array_equal(compute_scores(rows[order] + 1000 * (seed % 2), method, scale), expected[order])


def test_large_offset_preserves_distances():
    rows = np.zeros((5, 16))
    rows[:, 0] = 1_700_000_000 + np.array([0, 1, 3, 7, 50])
    assert compute_scores(rows, "knn", k=1).tolist() == [1, 1, 2, 4, 43]
    assert compute_scores([2**62 + x for x in (0, 1, 3, 7, 50)], "knn", k=1).tolist() == [1, 1, 2, 4, 43]


@pytest.mark.parametrize("scale", ["none", "standard"])
@pytest.mark.parametrize("huge", [1e12, -1e12, -1.7e308])
def test_huge_value_preserves_other_distances(scale, huge):
    scores = compute_scores([0, 0.001, 0.003, 0.007, huge], "knn", scale, k=1)
    assert np.isfinite(scores).all()
    if (scale, huge) != (
        "standard",
        -1.7e308,
    ):  # There the others' squared distances are under the least float.
        assert scores[:4] / scores[0] == approx([1, 1, 2, 4])


def test_ties_at_cutoff_break_by_value():
    for seed in range(3):
        table = create_table(np.random.default_rng(seed).permutation(10).tolist())
        assert get_column(table.outliers("knn", k=1, top=3, scale="none"), "x").tolist() == [0, 1, 2]


def test_null_row_is_unscored():
    result = create_table([0, 1, None, 3, 50]).outliers("knn", k=1, scale="none").arrow()
    assert result["outlier_score"].to_pylist() == [1, 1, None, 2, 47]
    assert result["outlier_rank"].to_pylist() == [3, 4, None, 2, 1]
    assert result["unscored"].to_pylist() == [None, None, "x is NULL", None, None]


def test_incomplete_row_is_scored_on_available_columns():
    table = create_table({"a": [*range(10), 50], "b": [*range(10), None]})
    top = table.outliers("knn", k=1, scale="none", top=1)
    assert (get_column(top, "rowid").tolist(), get_column(top).tolist()) == ([10], [41])


def test_rare_flag_does_not_dominate_ranking():
    rows = np.column_stack([generate_rows("normal", 1000, 2), np.arange(1000) < 5])
    top = create_table(np.vstack([rows, [6, 6, 0]])).outliers("mst", top=1)
    assert get_column(top, "rowid").tolist() == [1000]
    assert "Two values, put 2 apart: x2." in top.notes


@pytest.mark.parametrize("columns", [None, ["a", "same"]])
def test_constant_column_does_not_change_scores(columns):
    result = create_table({"a": [0, 1, 3, 7, 50], "same": [4] * 5}).outliers(
        "mst", scale="standard", columns=columns
    )
    assert np.array_equal(get_column(result), compute_scores([0, 1, 3, 7, 50], scale="standard"))
    assert "Left out same (constant)." in result.notes


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ([1, 2, 3], {"k": 5}, "k=5 needs at least 6 rows, but the table has 3 rows"),
        ({"x": pyarrow.array([], "int64")}, {}, "the table has no rows"),
        ([1], {}, "the table has 1 row"),
        ([7, 7, 7], {}, "All 3 rows are equal"),
        (["a", "b", "c"], {}, r"no numeric column to measure on. Left out: x \(text"),
        ([1, 2, 3], {"columns": ["xx"]}, "Did you mean 'x'"),
        ([1, 2, 3], {"exclude": ["x"]}, "Every column is excluded"),
        ([1, 2, 3], {"top_per": 1}, "top_per needs per"),
        ([1, 2, None], {"k": 2}, "has 2 complete rows"),
        ([1, 1, 2, 2], {"k": 2, "duplicates": "once"}, "has 2 distinct rows"),
        ([1e308, -1e308, 0], {}, "overflows float64"),
        (
            {"a": [1, 2, None], "b": [None, None, 1], "c": [None, 1, 2]},
            {"columns": ["a", "c"]},
            "1 complete row",
        ),
        ({"g": [1, 2, 3], "x": [1, 2, 3]}, {"per": "g"}, "the largest group has 1 row"),
        ({"g": [1, 1, 2, 2], "x": [1, 1, 3, 3]}, {"per": "g"}, "each group are all equal"),
    ],
)
def test_insufficient_data_raises(columns, options, message):
    with pytest.raises(ptreedb.Error, match=message):
        create_table(columns).outliers(**{"method": "mst", **options})


def test_why_names_outlying_columns():
    table = create_table({"a": [*range(10), 2], "b": [*range(10), 7], "c": [i % 2 for i in range(10)] + [1]})
    why = get_column(table.outliers("mst", k=3, top=1, scale="none"), "why")
    assert why.tolist() == ["b 7, neighbors mostly 1 to 3"]


def test_knn_has_no_placeholder_even_if_all_rows_are_equal():
    rowids, distances = create_table([5, 5, 5]).knn(2)
    assert rowids.tolist() == [[1, 2], [0, 2], [0, 1]]
    assert not distances.any()


@pytest.mark.parametrize(
    ("name", "k", "method", "found"),
    [
        ("shuttle", 7, "knn_mean", [6, 6, 8, 9, 10, 11, 16]),
        ("shuttle", 7, "mst", [6, 6, 8, 10, 11, 14, 19]),
        ("ionosphere", 5, "knn_mean", [5, 10, 30, 60, 88, 107, 109, 110]),
        ("ionosphere", 5, "mst", [5, 10, 30, 60, 89, 105, 109, 114]),
        ("ionosphere", 5, "mst_local", [5, 10, 25, 44, 61, 72, 78, 80]),
    ],
)
def test_top_contains_expected_outlier_counts(data, name, k, method, found):
    ms, outlying = {
        "shuttle": ([20, 30, 60, 90, 120, 140, 200], [2, 6, 7]),
        "ionosphere": ([5, 10, 30, 60, 90, 120, 130, 140], ["b"]),
    }[name]
    path = next((data / "paper").glob(f"{name}*"))
    top = ptreedb.outliers(path, method=method, k=k, scale="none", exclude=["class"], top=ms[-1])
    assert np.cumsum(np.isin(get_column(top, "class"), outlying))[np.array(ms) - 1].tolist() == found
    if method == "mst":
        leaders = {
            "shuttle": {10307: 25268.00283},
            "ionosphere": {17: 5.291503, 29: 5.200737, 162: 4.982746},
        }[name]
        assert dict(zip(get_column(top, "rowid"), get_column(top)[: len(leaders)], strict=False)) == approx(
            leaders
        )
