"""The two clustering methods that CF is compared with."""

import numpy as np
import pytest
from pyod.models.cblof import CBLOF
from sklearn.cluster import KMeans

import ptreedb
from tests.detectors.cf import reference
from tests.detectors.cf.datasets import DATASETS
from tests.support import brute_force
from tests.support.datasets import SHAPES, compute_scores, create_table, generate_rows, get_column


class FixedClusters:
    def __init__(self, labels):
        self.labels_ = labels

    def fit(self, X, y):
        return self


@pytest.mark.filterwarnings("ignore:The chosen clustering")
@pytest.mark.parametrize("options", [{}, {"use_weights": True}, {"contamination": 0.02}])
@pytest.mark.parametrize("shape", ["heavy tails", "mostly equal", "clustered"])
def test_cblof_equals_pyod_on_same_clusters(shape, options):
    rows = generate_rows(shape, 1000, 3)
    result = create_table(rows).outliers("cblof", scale="standard", **options)
    model = CBLOF(clustering_estimator=FixedClusters(get_column(result, "cluster")), **options)
    model.fit(rows / rows.std(axis=0))
    np.testing.assert_allclose(get_column(result), model.decision_scores_, rtol=1e-8)
    is_unambiguous = ~np.isclose(model.decision_scores_, model.threshold_, rtol=1e-9)
    assert np.array_equal(
        get_column(result, "is_outlier")[is_unambiguous], model.labels_[is_unambiguous] == 1
    )


def test_cblof_treats_equal_clusters_as_large():
    result = create_table([0, 2, 10, 12, 20, 22]).outliers("cblof", scale="none", clusters=3)
    assert get_column(result).tolist() == [1] * 6
    assert result.notes[-1] == "3 clusters. No row is flagged as an outlier."


@pytest.mark.parametrize(
    ("shape", "row_count", "d", "cluster_count"),
    [("normal", 20_000, 2, 8), ("clustered", 9000, 5, 3), ("heavy tails", 2000, 20, 19)],
)
def test_cblof_clusters_equal_scikit_learn(shape, row_count, d, cluster_count):
    points = generate_rows(shape, row_count, d)
    points = points[brute_force.argsort_rows(points)]
    counts = np.random.default_rng(0).integers(1, 4, row_count)
    expected = KMeans(cluster_count, random_state=5).fit(points, sample_weight=counts).labels_.repeat(counts)
    single, parallel = (
        ptreedb.outliers(
            points.repeat(counts, axis=0),
            "cblof",
            scale="none",
            clusters=cluster_count,
            seed=5,
            threads=threads,
        )
        for threads in (1, 3)
    )
    assert single.arrow() == parallel.arrow()
    assert (
        len(set(zip(single["cluster"], expected, strict=True)))
        == len(set(single["cluster"]))
        == cluster_count
    )


@pytest.mark.parametrize(("shape", "d"), [("normal", 2), ("clustered", 3), ("normal", 12)])
def test_two_phase_equals_reference(shape, d):
    points = generate_rows(shape, 150, d)
    points = points[brute_force.argsort_rows(points)]
    first = points[np.random.default_rng(0).choice(150, 3, replace=False)]
    rows = points.repeat(np.random.default_rng(0).integers(1, 4, 150), axis=0)
    np.testing.assert_allclose(
        compute_scores(rows, "two_phase", clusters=3), reference.two_phase(rows, first, 12)
    )


@pytest.mark.parametrize("name", ["far5", "far40", "ring"])
def test_two_phase_flags_only_injected_outliers(name):
    rows = DATASETS[name].generate()
    flagged = get_column(create_table(rows).outliers("two_phase"), "is_outlier")
    assert np.array_equal(flagged, np.arange(len(rows)) >= len(rows) - DATASETS[name].outlier_count)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", ["cblof", "two_phase"])
def test_scores_are_invariant_to_row_order(method, shape):
    rows, order = generate_rows(shape, 300, 3), np.random.default_rng(1).permutation(300)
    scores = compute_scores(rows, method)
    assert np.isfinite(scores).all()
    assert np.array_equal(scores[order], compute_scores(rows[order], method))


@pytest.mark.parametrize("size", [2.0**-900, 2.0**900])
@pytest.mark.parametrize("method", ["cblof", "two_phase"])
def test_scores_scale_without_overflow_or_underflow(method, size):
    rows = generate_rows("clustered", 100, 2)
    assert np.array_equal(compute_scores(rows * size, method), compute_scores(rows, method) * size)


@pytest.mark.parametrize("method", ["cblof", "two_phase"])
def test_small_tables_are_scored(method):
    assert len(compute_scores([0, 1], method)) == 2
    assert compute_scores([*range(15), 500], method).argmax() == 15
    with pytest.raises(ptreedb.Error, match="clusters=4 requires as many distinct rows, but there are 3"):
        compute_scores([0, 1, 1, 3], method, clusters=4)
