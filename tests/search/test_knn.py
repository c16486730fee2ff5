import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.duplicates import list_neighbor_rows
from ptreedb.search.index import NeighborIndex
from ptreedb.search.metric import Metric
from ptreedb.search.planner import AccessPath
from ptreedb.search.queries import build_external_queries
from ptreedb.search.tree import build_forest, build_tree
from tests.support import brute_force
from tests.support.datasets import SHAPES, generate_rows

WORKERS = ThreadPool(2)
on_each_path = pytest.mark.parametrize("path", [AccessPath.TREE, AccessPath.SCAN])


def build_index(rows, weights, caps=None, path=None):
    metric = Metric.from_weights(weights)
    return NeighborIndex(
        build_tree(
            rows.T.copy(),
            metric if caps is None else metric._replace(caps=caps, is_categorical=np.isfinite(caps)),
            WORKERS,
        ),
        path,
    )


def find_all_neighbors(index, k):
    return list_neighbor_rows(
        index.tree, index.find_nearest_points(index.self_queries, k, WORKERS), None, WORKERS
    )


def assert_exact(rows, k, weights, caps=None, path=None):
    actual, expected = (
        find_all_neighbors(build_index(rows, weights, caps, path), k),
        brute_force.find_nearest(rows, k, weights, caps),
    )
    assert np.array_equal(actual[1], expected[1])
    assert np.array_equal(actual[0], expected[0])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("n", "d", "k"), [(63, 1, 5), (64, 2, 63), (65, 3, 1), (1500, 3, 10), (1100, 12, 70)]
)
@on_each_path
def test_neighbors_equal_brute_force(shape, n, d, k, path):
    assert_exact(generate_rows(shape, n, d), k, np.linspace(1, 3, d), path=path)


@pytest.mark.parametrize("shape", ["normal", "sparse flags"])
@on_each_path
def test_neighbors_of_600_columns_equal_brute_force(shape, path):
    assert_exact(generate_rows(shape, 150, 600), 7, np.ones(600), path=path)


@on_each_path
@settings(max_examples=150)
@given(
    arrays(
        float,
        st.tuples(st.integers(2, 140), st.integers(1, 4)),
        elements=st.floats(-(2.0**100), 2.0**100, width=32) | st.sampled_from([0.0, -0.0, 1.0, 2.0, 1.7e9]),
    ),
    st.integers(1, 80),
    st.sampled_from([1e-30, 0.3, 1.0, 1e30]),
)
def test_neighbors_of_arbitrary_values_equal_brute_force(path, rows, k, weight):
    assert_exact(rows, min(k, len(rows) - 1), np.full(rows.shape[1], weight), path=path)


def test_categorical_mismatches_have_equal_distance():
    rows = generate_rows("normal", 1500, 3)
    rows[:, 1] = np.random.default_rng(1).integers(300, size=1500)
    assert_exact(rows, 8, np.array([1.0, 2.0, 1.0]), np.array([np.inf, 2.0, np.inf]))


@on_each_path
def test_distances_survive_overflow_of_squares(path):
    rows = np.array([[0.0, 0.0], [3e200, 4e200], [1.0, 0.0], [3e200, 5e200]])
    neighbors, distances = find_all_neighbors(build_index(rows, np.ones(2), path=path), 2)
    assert neighbors.tolist() == [[2, 1], [3, 0], [0, 1], [1, 0]]
    assert distances[1] == pytest.approx([1e200, 5e200])


@pytest.mark.parametrize("shape", SHAPES)
def test_external_queries_with_missing_values_equal_brute_force(shape):
    rows, queries, weights = (
        generate_rows(shape, 1500, 4),
        generate_rows(shape, 300, 4, seed=1),
        np.linspace(1, 2, 4),
    )
    queries[:, 1:][np.random.default_rng(2).random((300, 3)) < 0.3] = np.nan
    queries[:5] *= 1000
    index = build_index(rows, weights)
    batched, order = build_external_queries(index.tree, queries.T)
    actual = index.find_nearest_rows(batched, 6, WORKERS)
    neighbors, distances = brute_force.find_nearest(rows, 6, weights, queries=queries[order])
    assert np.array_equal(actual.distances, distances)
    assert np.array_equal(index.tree.points.T[actual.points], rows[neighbors])


def test_selected_queries_equal_full_search():
    rows, ids = generate_rows("lattice", 2000, 5), np.array([0, 63, 64, 700])
    cached, fresh = build_index(rows, np.ones(5)), build_index(rows, np.ones(5))
    expected = cached.find_nearest_rows(cached.self_queries, 9, WORKERS).select(ids).truncate(4)
    for index in (cached, fresh):
        actual = index.find_nearest_rows(index.self_queries, 4, WORKERS, ids)
        assert all(map(np.array_equal, actual, expected, strict=True))


@pytest.mark.parametrize("shape", ["normal", "lattice", "mostly equal"])
def test_forest_search_stays_within_group(shape):
    offsets = np.cumsum([0, 4, 64, 1024, 5, 65, 300])
    rows, weights = generate_rows(shape, offsets[-1], 3), np.random.default_rng(0).uniform(0.01, 100, (6, 3))
    tree = build_forest(rows.T.copy(), offsets, Metric.from_weights(weights), WORKERS)
    neighbors, distances = find_all_neighbors(NeighborIndex(tree), 3)
    for start, stop, group_weights in zip(offsets, offsets[1:], weights, strict=False):
        expected = brute_force.find_nearest(rows[start:stop], 3, group_weights)
        assert np.array_equal(neighbors[start:stop], expected[0] + start)
        assert np.array_equal(distances[start:stop], expected[1])


@pytest.mark.parametrize("shape", SHAPES)
def test_nodes_have_root_counts_and_tight_boxes(shape):
    rows = generate_rows(shape, 5000, 3)
    tree = build_index(rows, np.ones(3)).tree
    nodes = tree.nodes
    assert np.array_equal(tree.points.T.repeat(tree.counts, axis=0), rows[tree.rows])
    assert tree.point_count == len(np.unique(rows, axis=0))
    assert tree.get_root_counts(tree.roots).tolist() == [5000]
    for node, lower in enumerate(nodes.lower):
        points = tree.points[:, nodes.start[node] : nodes.stop[node]]
        assert np.array_equal([nodes.low[node], nodes.high[node]], [points.min(axis=1), points.max(axis=1)])
        if lower:
            assert tree.get_root_counts(np.array([lower, lower + 1])).sum() == tree.get_root_counts(node)
        else:
            assert points.shape[1] <= 64
