"""The partitioned executor returns results that are bit-identical to those of the in-memory executor."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptreedb
from ptreedb.operators.outliers.planner import PARTITIONED
from tests.operators.outliers.partitioned.assertions import compare_executors, store_table
from tests.support.datasets import SHAPES, generate_rows

# A value other than the default for each option that PARTITIONED declares.
OPTION_VALUES = {
    "method": "knn",
    "columns": ["c", "a"],
    "exclude": ["b"],
    "scale": "robust",
    "top": 7,
    "threshold": 0.3,
    "where": "a > 2",
    "missing": "median",
    "reference": "history",
    "k": 6,
    "som": 0.5,
    "sweep": True,
    "seed": 3,
}


def generate_incomplete_rows(n, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.integers(12, size=(3, n)) + (rng.random((3, n)) < 0.5) * rng.normal(size=(3, n))
    rows[0, rng.random(n) < 0.03] = np.inf
    rows[1, rng.random(n) < 0.03] = np.nan
    missing = (rng.random((3, n)) < 0.1) | (rng.random(n) < 0.02)
    return {
        name: pa.array(values, mask=mask) for name, values, mask in zip("abc", rows, missing, strict=True)
    }


@pytest.mark.parametrize("shape", SHAPES)
def test_top_and_full_results_match(tmp_path, shape):
    store_table(tmp_path, generate_rows(shape, 700, 12 if shape == "sparse flags" else 3))
    assert compare_executors(tmp_path, {"top": 25}, "80kB") > 1
    assert compare_executors(tmp_path, {}, "200kB") > 1


@pytest.mark.parametrize("method", PARTITIONED.methods)
def test_each_method_matches_with_ties_across_boundaries(tmp_path, method):
    store_table(tmp_path, generate_rows("lattice", 600, 4))
    scores = ptreedb.connect(tmp_path)["t"].outliers(method, k=7).arrow()["outlier_score"].to_numpy()
    threshold = float(np.quantile(scores, 0.9, method="lower"))
    for limit_options in {}, {"top": 40}, {"threshold": threshold}:
        compare_executors(tmp_path, {"method": method, "k": 7, **limit_options}, "100kB")


@pytest.mark.parametrize("name", sorted(PARTITIONED.options))
def test_each_declared_option_matches(tmp_path, name):
    store_table(tmp_path, generate_incomplete_rows(400))
    store_table(tmp_path, generate_incomplete_rows(400, seed=1), "history")
    assert compare_executors(tmp_path, {"method": "mst", name: OPTION_VALUES[name]}, "50kB") > 1


@settings(max_examples=15)
@given(
    shape=st.sampled_from(list(SHAPES)),
    n=st.integers(150, 500),
    d=st.integers(1, 6),
    k=st.integers(1, 40),
    method=st.sampled_from(PARTITIONED.methods),
    top=st.none() | st.integers(0, 200),
    scale=st.sampled_from(["auto", "standard", "robust", "minmax", "none"]),
    bytes_per_row=st.integers(1, 60),
    threads=st.integers(1, 3),
)
def test_random_tables_and_partitionings_match(
    tmp_path_factory, shape, n, d, k, method, top, scale, bytes_per_row, threads
):
    directory = store_table(tmp_path_factory.mktemp("db"), generate_rows(shape, n, d, seed=k))
    compare_executors(
        directory, {"method": method, "k": k, "top": top, "scale": scale}, n * bytes_per_row, threads=threads
    )


@pytest.mark.parametrize("method", ["mst", "lof"])
def test_partitions_smaller_than_k_match(tmp_path, method):
    store_table(tmp_path, generate_rows("normal", 500, 2))
    for limit_options in {}, {"top": 5}:
        assert compare_executors(tmp_path, {"method": method, "k": 150, **limit_options}, "10kB") > 500 / 150


def test_lof_with_fewer_distinct_rows_than_k_matches(tmp_path):
    store_table(tmp_path, {"x": np.append(np.arange(600) % 3, [7, 30])})
    compare_executors(tmp_path, {"method": "lof"}, "10kB")
    with pytest.raises(ptreedb.QueryError, match="k=250 requires at least 252 distinct rows"):
        ptreedb.connect(tmp_path, memory_limit="10kB")["t"].outliers("lof", k=250)


@pytest.mark.parametrize("options", [{}, {"top": 700}, {"method": "lof"}])
def test_duplicates_exceeding_partition_size_match(tmp_path, options):
    rng = np.random.default_rng(1)
    rows = np.vstack([np.zeros((1200, 2)), np.full((500, 2), 0.25), rng.normal(size=(400, 2))])
    store_table(tmp_path, rng.permutation(rows))
    compare_executors(tmp_path, options, "100kB")


def test_underflowing_and_overflowing_distances_match(tmp_path):
    rng = np.random.default_rng(2)
    rows = rng.integers(-9, 9, size=(300, 2)) * rng.choice([1e-200, 1e200, 5e306], size=(300, 1))
    store_table(tmp_path, rows)
    for options in {}, {"top": 30}, {"method": "knn_mean", "k": 150}:
        compare_executors(tmp_path, {"scale": "none", **options}, "20kB")


@pytest.mark.parametrize("missing", ["available", "skip", "median"])
@pytest.mark.parametrize("options", [{}, {"top": 60}, {"method": "lof"}])
def test_missing_values_match(tmp_path, missing, options):
    store_table(tmp_path, generate_incomplete_rows(400))
    compare_executors(tmp_path, {"missing": missing, **options}, "50kB")


@pytest.mark.parametrize("options", [{}, {"top": 20}, {"method": "lof"}, {"missing": "median"}])
def test_reference_results_match(tmp_path, options):
    store_table(
        store_table(tmp_path, generate_incomplete_rows(300)), generate_incomplete_rows(400, seed=1), "history"
    )
    compare_executors(tmp_path, {"reference": "history", **options}, "60kB")


@pytest.mark.parametrize("options", [{"method": "mst", "top": 20}, {"method": "lof"}])
def test_self_reference_results_match(tmp_path, options):
    store_table(tmp_path, generate_incomplete_rows(600))
    assert compare_executors(tmp_path, {"reference": "t", "where": "a > 8", **options}, "60kB") > 1


def test_all_unscored_reference_results_match(tmp_path):
    store_table(store_table(tmp_path, {"x": pa.nulls(300, pa.float64())}), {"x": np.arange(500.0)}, "history")
    for options in {}, {"top": 3}, {"method": "lof"}:
        compare_executors(tmp_path, {"reference": "history", **options}, "20kB")


@pytest.mark.parametrize("options", [{"som": 0.5}, {"som": 0.5, "top": 9}, {"sweep": True, "k": 6}])
def test_method_parameters_match(tmp_path, options):
    compare_executors(store_table(tmp_path, generate_rows("clustered", 600, 2)), options, "60kB")


def test_types_keys_filters_and_deleted_rows_match(tmp_path):
    rng, n = np.random.default_rng(3), 250
    with ptreedb.connect(tmp_path) as db:
        for first in range(0, 3 * n, n):
            rows = {
                "id": first + rng.permutation(n),
                "big": 2**60 + rng.integers(1000, size=n),
                "price": [Decimal(int(cents)) / 100 for cents in rng.pareto(0.6, n) * 100 % 1e12],
                "flag": rng.random(n) < 0.1,
                "day": [
                    datetime.date(2020, 1, 1) + datetime.timedelta(int(i)) for i in rng.integers(99, size=n)
                ],
                "outlier_score": rng.choice(["a", "b"], n),
            }
            db.load("t", pa.table(rows), mode="append")
        db["t"].delete(db["t"]["id"].between(100, 300))
        db.sql("VACUUM")
        db["t"].delete(db["t"]["id"] > 700)
    for top in None, 10:
        compare_executors(tmp_path, {"top": top, "columns": ["day", "price"]}, "30kB")
        compare_executors(
            tmp_path,
            lambda db, top=top: db["t"].outliers("mst", top=top, where=db["t"]["big"] > 2**60 + 300),
            "60kB",
        )
