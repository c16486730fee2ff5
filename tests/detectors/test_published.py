"""Figures from Wang, Wang, Ma and Wilkes (2015) or from brute force, and the scores of scikit-learn and PyOD."""

import numpy as np
import pytest

import ptreedb
from tests.support.datasets import compute_scores, create_table, generate_rows, get_column

SETTINGS = {
    "shuttle": {"k": 7, "outlier_values": [2, 6, 7], "m": [20, 30, 60, 90, 120, 140, 200]},
    "ionosphere": {"k": 5, "outlier_values": "b", "m": [5, 10, 30, 60, 90, 120, 130, 140]},
}
EXPECTED_HITS = {
    "shuttle": {
        "knn_mean": [6, 6, 8, 9, 10, 11, 16],
        "lof": [1, 2, 10, 11, 11, 11, 13],
        "rbda": [1, 2, 8, 10, 12, 15, 16],
        "mst": [6, 6, 8, 10, 11, 14, 19],
    },
    "ionosphere": {
        "knn_mean": [5, 10, 30, 60, 88, 107, 109, 110],
        "mst": [5, 10, 30, 60, 89, 105, 109, 114],
        "mst_local": [5, 10, 25, 44, 61, 72, 78, 80],
        "rbda": [5, 10, 30, 60, 84, 98, 102, 105],
    },
}


@pytest.mark.parametrize("name", EXPECTED_HITS)
def test_hit_counts_equal_published_figures(data, name):
    methods = list(EXPECTED_HITS[name])
    result = ptreedb.evaluate(
        data / "paper" / f"{name}.csv", "class", methods=methods, scale="none", **SETTINGS[name]
    )
    assert (
        dict(zip(methods, get_column(result, "found").reshape(4, -1).tolist(), strict=True))
        == EXPECTED_HITS[name]
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ionosphere", {17: 5.291503, 29: 5.200737, 162: 4.982746}), ("shuttle", {10307: 25268.00283})],
)
def test_mst_top_rows_equal_published_figures(data, name, expected):
    options = {"k": SETTINGS[name]["k"], "scale": "none", "exclude": "class", "top": len(expected)}
    result = ptreedb.outliers(data / "paper" / f"{name}.csv", "mst", **options)
    assert get_column(result, "rowid").tolist() == list(expected)
    assert get_column(result) == pytest.approx(list(expected.values()))


def test_lof_equals_scikit_learn():
    from sklearn.neighbors import LocalOutlierFactor

    rows, queries = generate_rows("clustered", 2000, 5), generate_rows("normal", 100, 5)
    model = LocalOutlierFactor(20, novelty=True).fit(rows)
    np.testing.assert_allclose(compute_scores(rows, "lof"), -model.negative_outlier_factor_, rtol=1e-7)
    queries[:10] = rows[:10]
    actual = compute_scores(queries, "lof", reference=create_table(rows))
    np.testing.assert_allclose(actual, -model.score_samples(queries), rtol=1e-7)


@pytest.mark.parametrize(("method", "pyod_method"), [("knn", "largest"), ("knn_mean", "mean")])
def test_knn_equals_pyod(method, pyod_method):
    from pyod.models.knn import KNN

    rows = generate_rows("clustered", 2000, 5)
    np.testing.assert_allclose(
        compute_scores(rows, method), KNN(n_neighbors=20, method=pyod_method).fit(rows).decision_scores_
    )
