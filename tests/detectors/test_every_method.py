"""Properties of all methods, or of all methods with a capability."""

import numpy as np
import pytest

import ptreedb
from ptreedb.detectors.registry import DETECTORS
from ptreedb.search import knn_kernel
from tests.support.datasets import compute_scores, create_table, generate_rows, get_column

GRID = np.array([*np.ndindex(5, 5), (9, 9)], float)
DISTANCE_BASED = [name for name, method in DETECTORS.items() if not method.is_model_based]
WITH_K = [name for name, method in DETECTORS.items() if "k" in method.parameters]
WITH_REFERENCE = [name for name, method in DETECTORS.items() if method.query_support == "reference"]


def get_offset(method, offset):
    """A model tests ratios and logarithms, so its scores depend on the origin."""
    return offset if method in DISTANCE_BASED else 0


@pytest.mark.parametrize("method", DETECTORS)
def test_scores_are_invariant_to_order_and_offset(method):
    expected, rng = compute_scores(GRID, method, "standard"), np.random.default_rng(0)
    for iteration in range(10):
        order = rng.permutation(len(GRID))
        assert (
            compute_scores(GRID[order] + get_offset(method, 1000) * (iteration % 2), method, "standard")
            == expected[order]
        ).all()


@pytest.mark.parametrize("method", DETECTORS)
def test_tied_scores_are_invariant_to_order_and_threads(method):
    rows, order = (
        (generate_rows("clustered", 3000, 4) * 60).round(),
        np.random.default_rng(0).permutation(3000),
    )
    expected = get_column(create_table(rows, threads=1).outliers(method))
    assert (
        get_column(create_table(rows[order] + get_offset(method, 1.7e9), threads=3).outliers(method))
        == expected[order]
    ).all()


@pytest.mark.parametrize("method", DETECTORS)
@pytest.mark.parametrize("scale", ["auto", "none"])
@pytest.mark.parametrize(
    "rows",
    [
        np.repeat([[0.0, 0], [1, 1], [1, 5]], [300, 40, 1], axis=0),
        generate_rows("mostly equal", 400, 3),
        generate_rows("sparse flags", 300, 6),
        np.vstack([generate_rows("normal", 60, 2) * 1e-200, generate_rows("normal", 40, 2) * 1e300]),
    ],
    ids=["three points", "mostly equal", "flags", "overflowing squares"],
)
@pytest.mark.filterwarnings("error")
def test_all_scores_are_finite(method, scale, rows):
    assert np.isfinite(compute_scores(rows, method, scale)).sum() == len(rows)


@pytest.mark.parametrize("method", DETECTORS)
def test_constant_column_does_not_change_scores(method):
    rows = generate_rows("clustered", 200, 3)
    assert (
        compute_scores(np.c_[rows, np.ones(200)], method, "standard")
        == compute_scores(rows, method, "standard")
    ).all()


@pytest.mark.parametrize("method", DISTANCE_BASED)
def test_groups_are_scored_independently(method):
    rows, groups = generate_rows("clustered", 240, 2), np.arange(240) % 2
    table = create_table({"a": rows[:, 0], "b": rows[:, 1], "g": groups})
    assert (
        get_column(table.outliers(method, per="g"))[1::2] == compute_scores(rows[1::2], method, "auto")
    ).all()
    assert len(get_column(table.outliers(method, per="g", top_per=2), "why")) == 4


@pytest.mark.parametrize("method", WITH_REFERENCE)
def test_score_is_independent_of_batch(method):
    reference, queries = (
        create_table(generate_rows("clustered", 500, 5)),
        generate_rows("clustered", 1000, 5) * 1.01,
    )
    queries[1::2, 3] = np.nan
    expected = get_column(create_table(queries).outliers(method, reference=reference))
    for row in (0, 1, 500, 999):
        assert (
            get_column(create_table(queries[row : row + 1]).outliers(method, reference=reference))
            == expected[row]
        )


def test_lof_counts_duplicates():
    expected = [1, 1, 1, 1.725, 0.916667, 1.2, 0.916667, 17.6]
    assert compute_scores([0, 0, 0, 1, 10, 11, 13, 60], "lof", k=2) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("method", ["lof", "cof", "inflo", "sample"])
def test_most_frequent_row_is_not_an_outlier(method):
    table = create_table([0] * 1000 + [*range(1000, 1100), 1500])
    top = get_column(table.outliers(method, top=5, scale="none", k=5 if method in WITH_K else None), "x")
    assert top[0] == 1500
    assert 0 not in top


def test_ldof_rejects_k_of_one():
    with pytest.raises(ptreedb.Error, match="pairs of neighbors, but k is 1"):
        compute_scores([0, 1, 3, 7], "ldof", k=1)


@pytest.mark.parametrize("method", ["lof", "cof"])
def test_constant_reference_is_rejected(method):
    with pytest.raises(ptreedb.Error, match="density is undefined"):
        compute_scores([1, 2], method, reference=create_table([5] * 9))


def test_foreign_option_error_names_its_methods():
    with pytest.raises(ptreedb.Error, match=r"lof has no option som\. It belongs to mst, mst_local"):
        compute_scores([0, 1, 3, 7], "lof", som=1)
    with pytest.raises(ptreedb.Error, match=r"mst has no option ranges\. It belongs to pbod"):
        compute_scores([0, 1, 3, 7], "mst", ranges=3)


def test_methods_reuse_cached_search(monkeypatch):
    searches, find = [], knn_kernel.find_nearest
    monkeypatch.setattr(knn_kernel, "find_nearest", lambda *args: searches.append(1) or find(*args))
    table = create_table(generate_rows("normal", 60, 3))
    for method in ["lof", "mst", "mst_local", "knn", "distance", "cof", "inflo", "ldof", "rbda", "mst_lof"]:
        table.outliers(method)
    assert len(searches) == 1
