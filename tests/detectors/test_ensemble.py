import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import ptreedb
from tests.support import brute_force
from tests.support.datasets import compute_scores, create_table, generate_rows, get_column


def compute_deviation(values):
    tail = -(-len(values) // 100)
    low, high = np.sort(values)[[tail, -1 - tail]]
    return (values.clip(low, high) if low < high else values).std()


def compute_reference_depths(queries, sample, uniforms, node=1):
    """Return the depth of each query in one isolation tree."""
    n, varying = len(sample), np.flatnonzero(np.ptp(sample, axis=0))
    if node >= 256 or not len(varying):
        return 2 * (np.log(n - 1) + np.euler_gamma - (n - 1) / n) if n > 2 else n - 1
    j = varying[int(uniforms[node, 0] * len(varying))]
    split = sample[:, j].min() + uniforms[node, 1] * np.ptp(sample[:, j])
    smaller = np.less if 2 * (sample[:, j] > split).sum() > n else np.greater
    depths = np.ones(len(queries))
    for side in (0, 1):
        query_mask, sample_mask = smaller(queries[:, j], split) == side, smaller(sample[:, j], split) == side
        depths[query_mask] += compute_reference_depths(
            queries[query_mask], sample[sample_mask], uniforms, 2 * node + side
        )
    return depths


def compute_reference_scores(rows):
    n, rng = len(rows), np.random.default_rng(0)
    pool = brute_force.argsort_rows(rows)[np.sort(rng.choice(n, min(n, 1024), replace=False))]

    def get_median(scores):
        return np.sort(scores[pool])[len(pool) // 2]

    def standardize(scores):
        return (scores - get_median(scores)) / (compute_deviation(scores[pool]) or 1)

    def log_transform(distances):
        return np.log(distances + (get_median(distances) or compute_deviation(distances[pool])))

    spreads = np.array([compute_deviation(values) for values in rows[pool].T])
    weights = 1 / np.sqrt(spreads * np.minimum(np.ptp(rows, axis=0), 64 * spreads))
    matrix, samples_per_permutation = (
        brute_force.compute_distances(rows, rows, weights, 4 * spreads * weights),
        len(pool) // 16,
    )
    permutations = rng.permuted(np.tile(pool, (-(-32 // samples_per_permutation), 1)), axis=1)
    draws = permutations[:, : samples_per_permutation * 16].reshape(-1, 16)[:32]
    sample_distances = np.mean([matrix[:, draw].min(axis=1) for draw in draws], axis=0)

    samples = [rows[rng.choice(pool, min(len(pool), 256), replace=False)] for _ in range(64)]
    trees = zip(samples, rng.random((64, 256, 2)), strict=True)
    depths = np.mean([compute_reference_depths(rows, *tree) + np.zeros(n) for tree in trees], axis=0)

    global_scores = (2 * standardize(log_transform(sample_distances)) + standardize(2 ** (-depths / 2))) / 3
    neighbors, distances = brute_force.find_nearest(rows, 20, brute_force.compute_weights(rows, "auto"))
    return np.maximum(
        (global_scores + 2 * global_scores[neighbors].mean(axis=1)) / 3,
        standardize(log_transform(distances[:, -1])) / 2,
    )


@pytest.mark.parametrize("shape", ["clustered", "mostly equal", "heavy tails", "one huge value"])
@pytest.mark.parametrize("n", [150, 1200])
def test_ensemble_equals_definition(shape, n):
    rows = generate_rows(shape, n, 4)
    np.testing.assert_allclose(
        compute_scores(rows, "ensemble", "auto"), compute_reference_scores(rows), 1e-7, 1e-9
    )


def test_ensemble_detects_large_masked_group():
    rng = np.random.default_rng(0)
    rows = np.vstack([rng.normal(size=(1800, 6)), rng.normal(4, 0.3, (200, 6))])
    labels = np.arange(2000) >= 1800
    assert roc_auc_score(labels, compute_scores(rows, "ensemble", "auto")) > 0.99
    assert roc_auc_score(labels, compute_scores(rows, "knn", "auto")) < 0.1


def test_ensemble_detects_single_column_outliers_despite_extreme_value():
    rows = generate_rows("normal", 3000, 20)
    rows[:4, 3] = [1e12, -40, 20, 14]
    assert get_column(create_table(rows).outliers("ensemble", top=4), "rowid").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("n", "d"), [(30, 1), (1000, 5), (20_000, 3)])
def test_distant_row_ranks_first(n, d):
    rows = generate_rows("normal", n, d)
    rows[7, 0] = 10
    assert get_column(create_table(rows).outliers("ensemble", top=1), "rowid") == [7]


def test_isolated_rows_rank_above_second_cluster():
    rng = np.random.default_rng(0)
    rows = np.vstack([[(10, 10), (-6, 5)], rng.normal(0, 1, (1400, 2)), rng.normal(20, 1, (600, 2))])
    assert set(get_column(create_table(rows).outliers("ensemble", top=2), "rowid")) == {0, 1}


def test_rare_category_ranks_first():
    table = {"x": np.arange(200) % 10, "kind": ["common"] * 199 + ["rare"]}
    assert get_column(create_table(table).outliers("ensemble", columns=list(table), top=1), "kind") == [
        "rare"
    ]


@pytest.mark.parametrize("reference", [[5, 5, 5], [5, 6]])
def test_small_reference_ranks_distant_row_higher(reference):
    near, far = compute_scores([5, 50], "ensemble", reference=create_table(reference))
    assert near < far


def test_single_row_reference_is_rejected():
    with pytest.raises(ptreedb.Error, match="at least 2 reference rows"):
        compute_scores([5, 50], "ensemble", reference=create_table([5]))
