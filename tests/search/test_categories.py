"""The category index returns the neighbors and range counts of brute force."""

import numpy as np
import pytest

from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.categories.index import select_indexed_columns
from ptreedb.search.duplicates import list_neighbor_rows
from ptreedb.search.index import NeighborIndex
from ptreedb.search.metric import Metric
from ptreedb.search.queries import build_external_queries
from ptreedb.search.tree import build_tree
from tests.support import brute_force

WORKERS = ThreadPool(2)
# An integer is the cardinality of a text column.
SCHEMAS = [
    (500,),
    (500, 20),
    (20, 500, 30),
    (3, 500),
    (40, "normal"),
    ("lattice", 500, 20),
    ("normal", 500, "lattice", 20, 3, 40),
    ("tiny", 500, 20),
    (20, 20, 20, 20, 20, 20),
]


def generate_rows(schema, row_count, seed):
    rng = np.random.default_rng(seed)
    numeric_columns = {
        "normal": lambda: rng.normal(size=row_count),
        "lattice": lambda: rng.integers(4, size=row_count),
        "tiny": lambda: rng.normal(size=row_count) * 1e-8,  # Adding a mismatch rounds these into ties.
    }
    columns = [
        numeric_columns[kind]() if kind in numeric_columns else rng.random(row_count) ** 2 * kind // 1
        for kind in schema
    ]
    return np.column_stack(columns).astype(float)


def build_index(schema, rows):
    is_text = np.array([isinstance(kind, int) for kind in schema])
    weights, caps = np.where(is_text, 2.0, 0.7), np.where(is_text, 2.0, np.inf)
    index = NeighborIndex(build_tree(rows.T.copy(), Metric(weights[None], caps, is_text), WORKERS))
    index.indexed_columns = np.flatnonzero([isinstance(kind, int) and kind > 3 for kind in schema])[:4]
    return index, weights, caps


def generate_queries(schema):
    queries, rng = generate_rows(schema, 150, seed=1), np.random.default_rng(2)
    queries[rng.random(queries.shape) < 0.1] = -1  # The code of an unseen value.
    queries[:, 1:][rng.random(queries[:, 1:].shape) < 0.2] = np.nan
    return queries


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
@pytest.mark.parametrize(("row_count", "k"), [(65, 64), (700, 1), (700, 20)])
def test_self_neighbors_equal_brute_force(schema, row_count, k):
    rows = generate_rows(schema, row_count, seed=0)
    index, weights, caps = build_index(schema, rows)
    actual = list_neighbor_rows(
        index.tree, index.find_nearest_points(index.self_queries, k, WORKERS), None, WORKERS
    )
    assert all(map(np.array_equal, actual, brute_force.find_nearest(rows, k, weights, caps), strict=True))


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
def test_external_neighbors_equal_brute_force(schema):
    rows, queries = generate_rows(schema, 700, seed=0), generate_queries(schema)
    index, weights, caps = build_index(schema, rows)
    batched, order = build_external_queries(index.tree, queries.T)
    actual = index.find_nearest_rows(batched, 9, WORKERS)
    neighbors, distances = brute_force.find_nearest(rows, 9, weights, caps, queries[order])
    assert np.array_equal(actual.distances, distances)
    assert np.array_equal(index.tree.points.T[actual.points], rows[neighbors])


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
@pytest.mark.parametrize("is_self_query", [True, False])
def test_range_counts_equal_brute_force(schema, is_self_query):
    rng, rows = np.random.default_rng(0), generate_rows(schema, 700, seed=0)
    index, weights, caps = build_index(schema, rows)
    queries = (
        index.self_queries
        if is_self_query
        else build_external_queries(index.tree, generate_queries(schema).T)[0]
    )
    ids = rng.integers(queries.values.shape[1], size=400)
    distances = brute_force.compute_distances(queries.values.T[ids], rows, weights, caps)
    radii = np.sort(distances)[np.arange(400), (rng.random(400) ** 3 * 700).astype(int)]
    radii[::2] = np.nextafter(radii[::2], 0)
    expected = (distances <= radii[:, None]).sum(axis=1)
    assert np.array_equal(index.count_rows_within(queries, ids, radii, WORKERS), expected)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ((20, 3, 3000), [2, 0]),
        ((20, 30, 40, 50, 60), [4, 3, 2, 1]),
        ((3000, *["normal"] * 8), [0]),
        ((3000, *["normal"] * 9), []),
        ((50, 50, *["normal"] * 8), []),
        ((3, 3, "normal"), []),
    ],
)
def test_index_covers_only_high_cardinality_columns(schema, expected):
    index, _, _ = build_index(schema, generate_rows(schema, 3000, seed=0))
    assert select_indexed_columns(index.tree).tolist() == expected


def test_neighbor_distances_survive_overflow_of_squares():
    rows = np.column_stack([np.arange(100.0), np.arange(100) * 1e200])
    index, _, _ = build_index((100, "normal"), rows)
    neighbors, distances = list_neighbor_rows(
        index.tree, index.find_nearest_points(index.self_queries, 2, WORKERS), None, WORKERS
    )
    assert neighbors[0].tolist() == [1, 2]
    assert distances[0] == pytest.approx([0.7e200, 1.4e200])
