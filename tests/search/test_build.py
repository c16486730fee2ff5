"""The steps of building a tree that only large tables take."""

import numpy as np
import pytest
from scipy.spatial import cKDTree

from ptreedb.runtime.threads import ThreadPool
from ptreedb.search import preaggregation
from ptreedb.search.duplicates import list_neighbor_rows
from ptreedb.search.index import NeighborIndex
from ptreedb.search.metric import Metric
from ptreedb.search.preaggregation import aggregate_rows, estimate_distinct_count
from ptreedb.search.tree import build_tree
from ptreedb.search.z_order import sort_rows
from tests.support.datasets import generate_rows

WORKERS = ThreadPool(2)


def generate_duplicates(row_count, distinct_count):
    """Return columns whose zeros have both signs."""
    rng = np.random.default_rng(0)
    points = rng.integers(200, size=(3, distinct_count)).astype(float)
    columns = points.take(rng.integers(distinct_count, size=row_count), axis=1)
    return np.where(columns == 0, rng.choice([-0.0, 0.0], columns.shape), columns)


def assert_tree_groups_rows(columns, workers):
    tree = build_tree(columns.copy(), Metric.from_weights(np.ones(len(columns))), workers)
    assert np.array_equal(np.sort(tree.rows), np.arange(columns.shape[1]))
    assert np.array_equal(tree.points.repeat(tree.counts, axis=1), columns[:, tree.rows])
    assert tree.point_count == len(set(map(tuple, columns.T.tolist())))
    assert np.isin(np.flatnonzero(tree.rows[1:] < tree.rows[:-1]) + 1, tree.first_row).all()
    return tree


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("distinct_count", [1, 50, 8000])
def test_aggregated_tree_groups_equal_rows_in_ascending_order(distinct_count, threads):
    columns, workers = generate_duplicates(100_003, distinct_count), ThreadPool(threads)
    assert len(aggregate_rows(columns, workers).tasks) == threads
    assert_tree_groups_rows(columns, workers)


def test_full_hash_table_evicts_points_that_the_tree_merges(monkeypatch):
    monkeypatch.setattr(preaggregation, "MIN_ROWS", 1000)
    monkeypatch.setattr(preaggregation, "estimate_distinct_count", lambda columns: 1)
    columns = generate_duplicates(20_000, 1200)
    assert aggregate_rows(columns, ThreadPool(1)).points.shape[1] > 1200
    assert_tree_groups_rows(columns, ThreadPool(1))


def test_hash_collision_disables_aggregation(monkeypatch):
    columns, assign_points = generate_duplicates(40_000, 3000), preaggregation._assign_points
    monkeypatch.setattr(preaggregation, "_assign_points", lambda bits, *rest: assign_points(bits[:1], *rest))
    assert aggregate_rows(columns, WORKERS) is None
    assert_tree_groups_rows(columns, WORKERS)


def test_distinct_count_estimate_separates_duplicates_from_distinct_rows():
    assert 2500 < estimate_distinct_count(generate_duplicates(100_000, 5000)) < 10_000
    assert estimate_distinct_count(np.arange(100_000.0)[None]) == 100_000


@pytest.mark.parametrize("distinct_count", [2000, 60_000])
def test_neighbors_of_duplicated_rows_equal_scipy(distinct_count):
    columns, k = generate_duplicates(40_000, distinct_count), 20
    index, rowids = NeighborIndex(assert_tree_groups_rows(columns, WORKERS)), 3 * np.arange(40_000)
    lists = index.find_nearest_points(index.self_queries, k, WORKERS)
    neighbors, distances = list_neighbor_rows(index.tree, lists, rowids, WORKERS)
    assert np.array_equal(distances, cKDTree(columns.T).query(columns.T, k + 1)[0][:, 1:])
    assert np.array_equal(distances, np.linalg.norm(columns[:, neighbors // 3] - columns[:, :, None], axis=0))
    assert np.diff(np.sort(np.column_stack([rowids, neighbors]))).all()


@pytest.mark.parametrize("shape", ["normal", "heavy tails", "mostly equal"])
def test_parallel_sort_equals_serial_sort(shape, monkeypatch):
    columns, metric = generate_rows(shape, 150_000, 3).T.copy(), Metric.from_weights(np.ones(3))
    actual = columns.copy()
    rows, splits = sort_rows(actual, metric, 1024, WORKERS)
    assert np.array_equal(actual, columns[:, rows])
    monkeypatch.setattr("ptreedb.search.z_order.VALUES_PER_TASK", columns.size)
    expected_rows, expected_splits = sort_rows(columns, metric, 1024, ThreadPool(1))
    assert np.array_equal(rows, expected_rows)
    assert np.array_equal(splits, expected_splits)
