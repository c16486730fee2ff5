"""Each detector equals its reference implementation, including duplicates and ties."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ptreedb
from ptreedb.detectors.registry import DETECTORS
from tests.detectors import reference
from tests.support import brute_force
from tests.support.datasets import SHAPES, compute_scores, create_table, generate_rows, get_column

DISTANCE_METHODS = ["distance", "lof", "cof", "inflo", "ldof", "rbda", "loci", "mst_lof", "sample"]
REFERENCE_METHODS = [name for name in DISTANCE_METHODS if DETECTORS[name].query_support == "reference"]


def get_k_option(method, k):
    return {"k": k} if "k" in DETECTORS[method].parameters else {}


def limit_k(method, rows, k):
    return min(k, len(np.unique(rows, axis=0)) - 2) if DETECTORS[method].density_input == "k_distances" else k


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12 * np.abs(expected).min() + 1e-14)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", DISTANCE_METHODS)
def test_scores_equal_definition_on_edge_case_shapes(method, shape):
    rows = generate_rows(shape, 200, 3)
    k = limit_k(method, rows, 6)
    assert_close(
        compute_scores(rows, method, **get_k_option(method, k)),
        getattr(reference, method)(rows, k, np.ones(3)),
    )


@pytest.mark.parametrize("method", DISTANCE_METHODS)
@settings(max_examples=25)
@given(
    rows=arrays(float, st.tuples(st.integers(5, 40), st.just(2)), elements=st.integers(0, 4)),
    k=st.integers(2, 7),
)
def test_scores_equal_definition_with_ties(method, rows, k):
    rows = np.vstack([rows, [[0, 0], [1, 2], [9, 9]]])
    k = limit_k(method, rows, k)
    assert_close(
        compute_scores(rows, method, **get_k_option(method, k)),
        getattr(reference, method)(rows, k, np.ones(2)),
    )


@pytest.mark.parametrize("method", DISTANCE_METHODS)
def test_scores_equal_definition_on_scaled_columns(method):
    rows = generate_rows("clustered", 300, 40) * np.arange(1, 41)
    expected = getattr(reference, method)(rows, 20, brute_force.compute_weights(rows, "standard"))
    assert_close(compute_scores(rows, method, scale="standard"), expected)


@pytest.mark.parametrize("method", DISTANCE_METHODS)
def test_scores_equal_definition_with_text_column(method):
    rows = generate_rows("lattice", 150, 3)
    table = {"x": rows[:, 0], "y": rows[:, 1], "kind": [f"kind {code:.0f}" for code in rows[:, 2]]}
    actual = compute_scores(table, method, columns=list(table), **get_k_option(method, 5))
    assert_close(actual, getattr(reference, method)(rows, 5, np.ones(3), [np.inf, np.inf, 1]))


@pytest.mark.parametrize("shape", ["normal", "lattice", "mostly equal", "one huge value"])
@pytest.mark.parametrize("method", REFERENCE_METHODS)
def test_scores_equal_definition_against_reference_table(method, shape):
    rows, queries = generate_rows(shape, 200, 4), generate_rows(shape, 90, 4, seed=1)
    if shape == "normal":
        queries[::3, 0] = queries[::5, 2] = np.nan
    actual = compute_scores(queries, method, reference=create_table(rows), **get_k_option(method, 6))
    assert_close(actual, getattr(reference, method)(rows, 6, np.ones(4), queries=queries))


@pytest.mark.parametrize("radius", [0, 1, 2**0.5, 3, 100])
def test_distance_radius_is_inclusive(radius):
    rows = generate_rows("lattice", 700, 4)
    assert_close(
        compute_scores(rows, "distance", radius=radius),
        reference.distance(rows, 1, np.ones(4), radius=radius),
    )


def test_distance_with_threshold_returns_db_outliers():
    result = create_table([0, 1, 2, 3, 50, 51]).outliers("distance", radius=3, threshold=0.75, scale="none")
    assert sorted(get_column(result, "x")) == [50, 51]


def test_sample_depends_on_seed():
    rows = generate_rows("lattice", 300, 5)
    assert_close(compute_scores(rows, "sample", seed=7), reference.sample(rows, 1, np.ones(5), seed=7))
    assert (compute_scores(rows, "sample", seed=7) != compute_scores(rows, "sample")).any()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("ranges", "dimensions"), [(5, 2), (3, 3)])
def test_pbod_equals_definition(shape, ranges, dimensions):
    rows = generate_rows(shape, 130, 4)
    actual = compute_scores(rows, "pbod", ranges=ranges, dimensions=dimensions)
    assert_close(actual, reference.pbod(rows, ranges, dimensions))


def test_pbod_scores_rows_with_nulls():
    rows = generate_rows("clustered", 300, 4)
    rows[::4, 0] = rows[::6, 1] = rows[::9, 3] = np.nan
    assert_close(compute_scores(rows, "pbod"), reference.pbod(rows))


def test_pbod_equals_direct_counts_over_many_blocks():
    rows = np.random.default_rng(0).normal(size=(70_000, 3)).cumsum(axis=1)
    ranges = np.argsort(np.argsort(rows, axis=0), axis=0) // 14_000
    cubes = [ranges[:, a] * 5 + ranges[:, b] for a, b in [(0, 1), (0, 2), (1, 2)]]
    min_counts = np.min([np.bincount(cube)[cube] for cube in cubes], axis=0)
    assert_close(compute_scores(rows, "pbod"), (2800 - min_counts) / (2800 * 0.96) ** 0.5)


def test_pbod_rejects_infeasible_dimensions():
    with pytest.raises(ptreedb.Error, match="requires 2 columns with dimensions=2, but has only 1"):
        compute_scores([1, 2, 3, 9], "pbod")
    with pytest.raises(ptreedb.Error, match=r"would count .* cubes.*Reduce dimensions"):
        compute_scores(generate_rows("normal", 50, 60), "pbod", dimensions=6)
