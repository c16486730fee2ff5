"""The index cache, tested by counting tree builds."""

import gc
import weakref

import numpy as np
import pytest

import ptreedb
from ptreedb.operators.outliers import group_index
from ptreedb.operators.outliers.index_cache import MAX_ENTRIES
from tests.support.datasets import generate_rows


@pytest.fixture
def builds(monkeypatch):
    """A weak reference to each tree that has been built."""
    trees, build_tree = [], group_index.build_tree

    def record_build(*arguments):
        trees.append(weakref.ref(tree := build_tree(*arguments)))
        return tree

    monkeypatch.setattr(group_index, "build_tree", record_build)
    return trees


def create_database(**settings):
    db = ptreedb.connect(**settings)
    db.load("t", generate_rows("normal", 2000, 3))
    return db


def test_filters_that_select_same_rows_share_tree(builds):
    db = create_database()
    for where in "x0 > 0", "x0 > 0", db["t"]["x0"] > 0, "NOT x0 <= 0":
        db["t"].outliers("mst", where=where, top=3)
    db.sql("FROM outliers((FROM t WHERE x0 > 0), method => 'knn', k => 4, top => 3)")
    assert len(builds) == 1
    db["t"].outliers("mst", where="x0 > 0.1", top=3)
    assert len(builds) == 2


def test_projection_subqueries_are_keyed_by_source_columns(builds):
    db = create_database()
    query = "SELECT outlier_score FROM outliers((SELECT {} AS a FROM t WHERE x2 > 0), method => 'knn')"
    first, second, other = (db.sql(query.format(name)).fetchall() for name in ("x0", "x0", "x1"))
    assert len(builds) == 2
    assert first == second != other


def test_knn_does_not_evict_outliers_tree(builds):
    table = create_database()["t"]
    for _ in range(2):
        table.outliers("mst", top=3)
        table.knn(3)
    assert len(builds) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"scale": "robust"},
        {"columns": ["x0"]},
        {"exclude": "x0"},
        {"missing": "median"},
        {"duplicates": "once"},
    ],
)
def test_index_option_builds_new_tree(builds, options):
    table = create_database()["t"]
    table.outliers("knn")
    build_count = len(builds)
    actual = table.outliers("knn", **options)
    assert len(builds) > build_count
    assert actual.arrow() == create_database()["t"].outliers("knn", **options).arrow()


def test_write_invalidates_cache(builds):
    db = create_database()
    db["t"].outliers("knn", top=1)
    db.load("t", np.full((1, 3), 99.0), mode="append")
    assert db["t"].outliers("knn", top=1).fetchall()[0][0] == 2000


@pytest.mark.parametrize(("memory_limit", "expected_count"), [(None, MAX_ENTRIES), ("800kB", 1)])
def test_cache_is_bounded_by_entry_count_and_memory_limit(builds, memory_limit, expected_count):
    table = create_database(memory_limit=memory_limit)["t"]
    for index in range(MAX_ENTRIES + 2):
        table.outliers("knn", where=f"rowid >= {index}", top=1)
    gc.collect()
    assert [tree() is not None for tree in builds[::-1]].index(False) == expected_count
    assert sum(tree() is not None for tree in builds) == expected_count
