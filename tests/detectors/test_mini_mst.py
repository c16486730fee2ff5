"""The SOM filter, the sweep and the DHCA search."""

import numpy as np
import pytest

import ptreedb
from tests.detectors import reference
from tests.support import brute_force
from tests.support.datasets import compute_scores, create_table, generate_rows, get_column

FAR_GROUP = [0, 1, 2, 3, 4, 5, 100, 101, 102]


@pytest.mark.parametrize("method", ["mst", "mst_local"])
def test_som_retains_distant_group(method):
    result = create_table(FAR_GROUP).outliers(method, k=3, som=1.3, scale="none")
    assert get_column(result, "x").tolist() == [100, 101, 102]
    assert get_column(result).tolist() == [95] * 3
    assert get_column(result, "som") == pytest.approx([1.370475] * 3)


@pytest.mark.parametrize("options", [{}, {"top": 3}, {"sweep": True}, {"search": "dhca", "top": 3}])
def test_unmatched_som_returns_no_rows(options):
    assert create_table(FAR_GROUP).outliers("mst", k=3, som=1.4, **options).fetchall() == []


def test_unsatisfiable_options_are_rejected():
    with pytest.raises(ptreedb.Error, match=r"with k=3 it is at most 1\.41"):
        create_table(FAR_GROUP).outliers("mst", k=3, som=1.5)
    with pytest.raises(ptreedb.Error, match="at least 2, but k is 1"):
        create_table(FAR_GROUP).outliers("mst", k=1, sweep=True)


@pytest.mark.parametrize("shape", ["clustered", "mostly equal", "heavy tails"])
@pytest.mark.parametrize("method", ["mst", "mst_local"])
@pytest.mark.parametrize("som", [None, 0.61])
def test_sweep_equals_definition(shape, method, som):
    rows = generate_rows(shape, 150, 3)
    expected = reference.compute_sweep_scores(method, rows, 7, np.ones(3), som or -1)
    result = create_table(rows).outliers(method, k=7, som=som, sweep=True, scale="none")
    passing = np.flatnonzero(~np.isnan(expected[0]))
    assert get_column(result, "rowid").tolist() == passing.tolist()
    actual = [get_column(result, name) for name in ("outlier_score", "found_at_k", "som")]
    np.testing.assert_allclose(actual, expected[:, passing], atol=1e-12)


@pytest.mark.parametrize("options", [{"som": 0.5}, {"sweep": True}, {"som": 0.9, "sweep": True}])
def test_pruned_top_equals_top_of_full_ranking(options):
    rows = generate_rows("clustered", 3000, 3)
    top, all_rows = (
        create_table(rows).outliers("mst", top=15, **options),
        create_table(rows).outliers("mst", **options),
    )
    first = np.argsort(get_column(all_rows, "outlier_rank"))[:15]
    assert get_column(top, "rowid").tolist() == get_column(all_rows, "rowid")[first].tolist()


@pytest.mark.parametrize("shape", ["normal", "lattice", "mostly equal", "sparse flags", "every magnitude"])
@pytest.mark.parametrize("method", ["mst", "knn", "knn_mean"])
def test_dhca_top_is_exact(shape, method):
    rows = generate_rows(shape, 400, 8)
    result = create_table(rows).outliers(method, k=5, top=12, search="dhca", scale="none")
    scores, means = brute_force.compute_scores(method, rows, 5, np.ones(8))
    expected = brute_force.compute_rank_order(rows, scores, means)[:12]
    assert get_column(result, "rowid").tolist() == expected.tolist()
    np.testing.assert_allclose(get_column(result), scores[expected])
    assert "The scores are exact" in result.notes[-1]


@pytest.mark.parametrize("options", [{"k": 8}, {"k": 41}, {"k": 9, "sweep": True}, {"metric": "cosine"}])
def test_top_of_evenly_spaced_rows_equals_top_of_full_ranking(options):
    rows = np.random.default_rng(0).exponential(size=(3000, 3)).cumsum(axis=0) + np.array([500, 0, 0])
    rows[::50, 1] = np.nan
    top = create_table(rows).outliers("mst", top=10, **options).arrow().drop_columns("why")
    assert top == create_table(rows).outliers("mst", **options).arrow().sort_by("outlier_rank")[:10]


def test_dhca_k_distance_is_tight_upper_bound():
    rows = generate_rows("normal", 500, 10)
    result = create_table(rows).outliers("knn", k=5, search="dhca", scale="none")
    excess = get_column(result) - compute_scores(rows, "knn", k=5)
    assert excess.min() == 0
    assert 0 < np.mean(excess > 0) < 0.1
    assert "approximate" in result.notes[-1]


def test_dhca_depends_on_seed_but_not_row_order():
    rows, order = generate_rows("normal", 300, 10), np.random.default_rng(0).permutation(300)
    scores = compute_scores(rows, "mst_local", k=3, search="dhca")
    assert (compute_scores(rows[order], "mst_local", k=3, search="dhca") == scores[order]).all()
    assert (compute_scores(rows, "mst_local", k=3, search="dhca", seed=1) != scores).any()


def test_dhca_accepts_fewer_distinct_rows_than_k():
    assert compute_scores([0] * 4 + [1, 5], "knn", k=4, search="dhca").tolist() == [1, 1, 1, 1, 1, 5]


def test_dhca_stays_within_groups():
    table = create_table({"x": [0, 1, 3, 0, 10, 30], "g": list("aaabbb")})
    assert get_column(table.outliers("knn", k=1, per="g", search="dhca", scale="none")).tolist() == [
        1,
        1,
        2,
        10,
        10,
        20,
    ]
