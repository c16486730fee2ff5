"""Memory that depends on the scores or on the text index counts against `memory_limit`."""

import re

import numpy as np
import pytest

import ptreedb
from tests.operators.outliers.partitioned.assertions import compare_executors, store_table
from tests.support.datasets import create_table, generate_rows


@pytest.fixture
def database_path(tmp_path):
    rows, rng = generate_rows("normal", 2000, 2), np.random.default_rng(0)
    users = [f"user {code}" for code in rng.integers(1000, size=2000)]
    return store_table(tmp_path, {"x": rows[:, 0], "y": rows[:, 1], "g": np.arange(2000) % 2, "user": users})


@pytest.mark.parametrize("method", ["knn", "lof"])
def test_threshold_that_all_rows_pass_runs_in_partitions(database_path, method):
    compare_executors(database_path, {"method": method, "columns": ["x", "y"], "threshold": 0}, limit="2MB")


def test_selective_threshold_runs_in_memory(database_path):
    table = ptreedb.connect(database_path, memory_limit="2MB")["t"]
    result = table.outliers("knn", columns=["x", "y"], per="g", threshold=1)
    assert 0 < len(result) < 100


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"method": "knn", "columns": ["x", "y"], "per": "g", "threshold": 0}, "2MB"),
        ({"method": "knn", "columns": ["x", "user"], "top": 1}, "600kB"),
        ({"method": "loci", "columns": ["x", "y"]}, "3MB"),
    ],
)
def test_refusal_names_sufficient_limit(database_path, options, limit):
    with pytest.raises(ptreedb.QueryError, match="needs a memory_limit") as error:
        ptreedb.connect(database_path, memory_limit=limit)["t"].outliers(**options)
    sufficient_limit = re.search(r"of about (\S+),", str(error.value))[1]
    assert len(ptreedb.connect(database_path, memory_limit=sufficient_limit)["t"].outliers(**options))


def test_k_above_limit_is_refused():
    table = create_table(generate_rows("normal", 10_100, 1))
    with pytest.raises(ptreedb.QueryError, match="k=10001 exceeds the limit of 10,000"):
        table.outliers("mst", k=10_001)
    with pytest.raises(ptreedb.QueryError, match="k=10001 exceeds the limit of 10,000"):
        table.knn(10_001)
