"""The quantized scan and its planner. test_knn.py compares the scan's self-join with brute force."""

import signal
import threading

import numpy as np
import pytest

import ptreedb
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search import index as index_module
from ptreedb.search.index import NeighborIndex
from ptreedb.search.metric import Metric
from ptreedb.search.planner import AccessPath
from ptreedb.search.queries import build_external_queries
from ptreedb.search.scan import search as scan_search
from ptreedb.search.scan.quantization import EncodedPoints
from ptreedb.search.tree import build_tree
from tests.support import brute_force
from tests.support.datasets import SHAPES, create_table, generate_rows, get_column

WORKERS = ThreadPool(2)


def build_index(rows, path=AccessPath.SCAN):
    return NeighborIndex(
        build_tree(rows.T.copy(), Metric.from_weights(np.ones(rows.shape[1])), WORKERS), path
    )


@pytest.fixture
def forced_scan(monkeypatch):
    monkeypatch.setattr(index_module, "is_scan_cheaper", lambda *args: True)
    monkeypatch.setattr(EncodedPoints, "has_resolution", lambda self: True)


@pytest.mark.parametrize("shape", SHAPES)
def test_self_join_equals_tree_on_any_thread_count(shape):
    rows = generate_rows(shape, 1500, 21)
    tree_index = build_index(rows, AccessPath.TREE)
    expected = tree_index.find_nearest_points(tree_index.self_queries, 17, WORKERS)
    for threads in (1, 2, 3):
        index = NeighborIndex(tree_index.tree, AccessPath.SCAN)
        actual = index.find_nearest_points(index.self_queries, 17, ThreadPool(threads))
        assert index.access_paths == {True: AccessPath.SCAN}
        assert all(map(np.array_equal, actual, expected, strict=True))


@pytest.mark.parametrize("shape", SHAPES)
def test_external_queries_equal_brute_force(shape):
    rows, values = generate_rows(shape, 701, 7), generate_rows(shape, 150, 7, seed=1)
    values[:5] *= 1000
    values[5:20] *= 1.5
    values[20:25] = rows[:5]
    index = build_index(rows)
    queries, order = build_external_queries(index.tree, values.T)
    actual = index.find_nearest_rows(queries, 6, WORKERS)
    neighbors, distances = brute_force.find_nearest(rows, 6, np.ones(7), queries=values[order])
    assert index.access_paths == {False: AccessPath.SCAN}
    assert np.array_equal(actual.distances, distances)
    assert np.array_equal(index.tree.points.T[actual.points], rows[neighbors])


@pytest.mark.parametrize("step", [97, 1])
def test_selected_queries_equal_full_search(step):
    index, ids = build_index(generate_rows("normal", 900, 9)), np.arange(3, 900, step)
    actual = index.find_nearest_rows(index.self_queries, 4, WORKERS, ids)
    expected = index.find_nearest_rows(index.self_queries, 4, WORKERS).select(ids)
    assert all(map(np.array_equal, actual, expected, strict=True))


def test_queries_with_missing_values_use_tree():
    index = build_index(generate_rows("normal", 100, 3))
    queries, _ = build_external_queries(index.tree, np.array([[0.0], [np.nan], [0.0]]))
    assert np.isfinite(index.find_nearest_rows(queries, 3, WORKERS).distances).all()
    assert index.access_paths == {False: AccessPath.TREE}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("method", "top"), [("mst", 12), ("knn", 1), ("knn_mean", 500)])
@pytest.mark.usefixtures("forced_scan")
def test_top_n_equals_brute_force(shape, method, top):
    rows = generate_rows(shape, 600, 16)
    result = create_table(rows).outliers(method, k=5, top=top, scale="none")
    scores, means = brute_force.compute_scores(method, rows, 5, np.ones(16))
    expected = brute_force.compute_rank_order(rows, scores, means)[:top]
    assert get_column(result, "rowid").tolist() == expected.tolist()
    np.testing.assert_allclose(get_column(result), scores[expected])


@pytest.mark.parametrize("method", ["mst", "knn"])
@pytest.mark.parametrize("row_count", [900, 3000])
@pytest.mark.usefixtures("forced_scan")
def test_top_n_of_equidistant_rows_equals_full_ranking(method, row_count):
    # On a sphere the cutoff prunes few rows, so the rounds end in a join.
    rows = generate_rows("normal", row_count, 80)
    table = create_table(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    actual = get_column(table.outliers(method, top=40))
    assert np.array_equal(actual, np.sort(get_column(table.outliers(method)))[::-1][:40])


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_scan_and_leaves_index_usable(monkeypatch, threads):
    rows, scan_block, calls = generate_rows("normal", 2000, 16), scan_search.scan_block, []

    def scan_with_interrupt(*arguments):
        calls.append(None)
        if len(calls) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        scan_block(*arguments)

    monkeypatch.setattr(scan_search, "scan_block", scan_with_interrupt)
    index, workers = build_index(rows), ThreadPool(threads)
    with pytest.raises(KeyboardInterrupt):
        index.find_nearest_points(index.self_queries, 5, workers)
    interrupted_count = len(calls)
    actual = index.find_nearest_points(index.self_queries, 5, workers)
    assert interrupted_count < len(calls) - interrupted_count
    _, distances = brute_force.find_nearest(index.tree.points.T, 5, np.ones(16))
    assert np.array_equal(actual.distances, distances)


@pytest.mark.usefixtures("forced_scan")
def test_why_of_wide_table_names_wrong_cell():
    rows = generate_rows("normal", 1500, 300)
    rows[7, 123] = 60
    table = create_table(rows)
    [reason] = get_column(table.outliers("mst", top=1), "why")
    assert reason.startswith(f"{table.schema.names[123]} 60, neighbors mostly ")
    assert ";" not in reason


@pytest.mark.usefixtures("forced_scan")
def test_threshold_against_reference_equals_brute_force():
    rows, queries = generate_rows("normal", 900, 16), generate_rows("normal", 400, 16, seed=1)
    scores, _ = brute_force.compute_scores("knn", rows, 5, np.ones(16), queries=queries)
    expected = np.sort(scores)[::-1]
    options = {"k": 5, "scale": "none", "threshold": expected[40], "reference": create_table(rows)}
    assert np.array_equal(get_column(create_table(queries).outliers("knn", **options)), expected[:40])


@pytest.mark.parametrize(
    ("shape", "d", "memory_limit", "expected"),
    [
        ("normal", 60, None, AccessPath.SCAN),
        ("normal", 60, 1 << 22, AccessPath.TREE),
        ("normal", 8, None, AccessPath.TREE),
        ("sorted", 60, None, AccessPath.TREE),
    ],
)
def test_planner_chooses_scan_only_if_tree_cannot_prune(shape, d, memory_limit, expected):
    index = build_index(generate_rows(shape, 4000, d), None)
    index.plan_search(index.self_queries, 10, ThreadPool(1, memory_limit))
    assert index.access_paths == {True: expected}


def test_planner_rejects_grid_that_is_coarser_than_clusters():
    rows = generate_rows("normal", 4000, 60) + 1e7 * (np.arange(4000) % 2)[:, None]
    index = build_index(rows, None)
    index.plan_search(index.self_queries, 10, WORKERS)
    assert index.access_paths == {True: AccessPath.TREE}


@pytest.mark.parametrize(("d", "expected"), [(60, "quantized scan"), (3, "spatial tree")])
def test_explain_analyze_names_access_path(d, expected):
    database = ptreedb.connect()
    database.load("t", generate_rows("normal", 2000, d))
    lines = database.sql("EXPLAIN ANALYZE FROM outliers(t, method => 'mst', top => 5)").fetchall()
    assert f"distinct rows by {expected} 2,000" in str(lines)
