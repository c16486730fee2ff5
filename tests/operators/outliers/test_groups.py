import numpy as np
import pytest

from ptreedb.detectors.registry import DETECTORS
from tests.support.datasets import compute_scores, create_table, generate_rows, get_column


@pytest.mark.parametrize("method", [name for name, spec in DETECTORS.items() if not spec.is_model_based])
def test_per_equals_scoring_each_group_separately(method):
    groups = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [1100, 90, 100, 41]))
    rows = (generate_rows("clustered", len(groups), 2) * (groups[:, None] + 1) ** 3).round(2)
    table = create_table(
        {"x": rows[:, 0], "y": rows[:, 1], "odd": groups % 2 == 1, "half": (groups // 2).astype(str)}
    )
    scores = get_column(table.outliers(method, per=["odd", "half"], scale="standard"))
    for group in range(4):
        assert np.array_equal(
            scores[groups == group],
            get_column(create_table(rows[groups == group]).outliers(method, scale="standard")),
        )


def test_unscorable_group_has_reason():
    table = create_table(
        {"g": [0.0, -0.0, 0.0, 1, 1, None, None, None, 2, 2, 2], "x": [1, 2, 9, 1, 2, 1, 2, 4, 5, 5, 5]}
    )
    result = table.outliers("knn", k=2, per="g", scale="none")
    assert get_column(result)[[0, 1, 2, 5, 6, 7]].tolist() == [8, 7, 8, 3, 2, 3]
    assert get_column(result, "unscored")[[3, 8]].tolist() == [
        "group has 2 rows, k is 2",
        "group's 3 rows are all equal",
    ]
    assert any(note.startswith("Unscored: 5 of the rows") for note in result.notes)


def build_grouped_table(*groups):
    """Return a table with a group for each list of x values. y is normal, and NULL in the last row."""
    x = np.concatenate(groups)
    y = np.append(np.random.default_rng(1).normal(size=len(x) - 1), np.nan)
    return create_table({"g": np.repeat(np.arange(len(groups)), list(map(len, groups))), "x": x, "y": y})


@pytest.mark.parametrize("method", ["mst", "knn"])
@pytest.mark.parametrize("others", [[10] * 9, np.linspace(9, 11, 9), [10, 10.1], np.linspace(9, 11, 60)])
def test_small_groups_use_pooled_spread(method, others):
    large = np.append(90, np.random.default_rng(0).normal(50, 5, 500))
    table = build_grouped_table(large, [1e6, *others], [50, 50.02, 53], [50, 50.02, 53])
    result = table.outliers(method, per="g", top=2)
    assert get_column(result, "x").tolist() == [1e6, 90]


def test_small_group_with_larger_scale_keeps_it():
    random = np.random.default_rng(0)
    table = build_grouped_table(random.normal(1e6, 1e5, 12), np.append(12, random.normal(size=500)))
    assert get_column(table.outliers("mst", per="g", top=1), "x").tolist() == [12]


@pytest.mark.parametrize("size", [8, 200])
def test_row_with_null_does_not_outrank_same_complete_row(size):
    values = np.append(np.random.default_rng(0).normal(size=size), 25)
    scores = get_column(build_grouped_table(values, values).outliers("knn", per="g"))
    assert scores[-1] <= scores[size]


def test_large_groups_score_as_separate_tables_under_auto():
    rows = generate_rows("heavy tails", 400, 2)
    table = create_table({"a": rows[:, 0], "b": rows[:, 1], "g": np.arange(400) % 2})
    assert np.array_equal(
        get_column(table.outliers("mst", per="g"))[::2], compute_scores(rows[::2], scale="auto")
    )


def test_clean_small_groups_do_not_outrank_outlier_in_large_group():
    random = np.random.default_rng(0)
    table = build_grouped_table(np.append(7, random.normal(size=2000)), *random.normal(size=(300, 3)))
    assert get_column(table.outliers("mst", per="g", top=1), "x").tolist() == [7]
