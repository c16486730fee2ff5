import numpy as np
import pytest

from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import Metric
from ptreedb.search.queries import build_external_queries, build_self_queries
from ptreedb.search.range_count import count_within
from ptreedb.search.sorting import argsort_points, get_points_at
from ptreedb.search.tree import build_tree
from tests.support import brute_force
from tests.support.datasets import SHAPES, generate_rows

WORKERS = ThreadPool(2)


def build_test_tree(rows, weights):
    return build_tree(rows.T.copy(), Metric.from_weights(weights), WORKERS)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("n", "d"), [(2, 1), (65, 2), (1500, 2), (600, 12)])
@pytest.mark.parametrize("is_self_query", [True, False])
def test_counts_at_boundary_radii_equal_brute_force(shape, n, d, is_self_query):
    rng, rows = np.random.default_rng(0), generate_rows(shape, n, d)
    weights = rng.uniform(0.5, 3, d)
    tree, external = build_test_tree(rows, weights), generate_rows(shape, 200, d, seed=1).T.copy()
    external[1:2, ::3] = np.nan
    queries = build_self_queries(tree) if is_self_query else build_external_queries(tree, external)[0]
    ids = rng.integers(queries.values.shape[1], size=600)
    distances = brute_force.compute_distances(queries.values.T[ids], rows, weights)
    radii = distances[np.arange(600), rng.integers(n, size=600)]
    radii[::2] = np.nextafter(radii[::2], 0)
    expected = (distances <= radii[:, None]).sum(axis=1)
    assert count_within(tree, queries, ids, radii, WORKERS).tolist() == expected.tolist()


def test_no_balls_give_no_counts():
    tree = build_test_tree(generate_rows("normal", 10, 2), np.ones(2))
    assert count_within(tree, build_self_queries(tree), np.empty(0, int), np.empty(0), WORKERS).size == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_value_order_equals_lexicographic_sort(shape):
    rows = generate_rows(shape, 900, 6)
    tree, positions = build_test_tree(rows, np.ones(6)), np.random.default_rng(0).integers(900, size=(4, 5))
    assert (tree.points.T[argsort_points(tree)] == np.unique(rows, axis=0)).all()
    assert (
        tree.points.T[get_points_at(tree, positions)] == rows[brute_force.argsort_rows(rows)][positions]
    ).all()
