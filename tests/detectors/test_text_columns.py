"""Methods on text columns of high cardinality equal their definitions."""

import numpy as np
import pytest

from ptreedb.detectors import loci
from tests.detectors import reference
from tests.support import brute_force
from tests.support.datasets import compute_scores, create_table, generate_rows, get_column


def generate_table(has_numbers):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.integers(high, size=250) for high in (250, 20, 3 if has_numbers else 1)])
    table = {name: [f"{code:03}" for code in rows[:, j]] for j, name in enumerate(["user", "city"])}
    return rows.astype(float), table | ({"x": rows[:, 2]} if has_numbers else {})


@pytest.mark.parametrize("has_numbers", [False, True])
@pytest.mark.parametrize("method", ["distance", "lof", "inflo", "rbda", "loci", "mst_lof"])
def test_scores_equal_definition(method, has_numbers):
    rows, table = generate_table(has_numbers)
    expected = getattr(reference, method)(rows, 5, np.ones(3), [1, 1, np.inf])
    np.testing.assert_allclose(compute_scores(table, method, columns=list(table), k=5), expected, rtol=1e-9)


def test_pruned_search_returns_top_scores():
    rows, table = generate_table(has_numbers=True)
    expected = np.sort(brute_force.find_nearest(rows, 5, np.ones(3), [1, 1, np.inf])[1].mean(axis=1))[::-1][
        :9
    ]
    result = create_table(table).outliers("knn_mean", columns=list(table), k=5, scale="none", top=9)
    assert np.array_equal(get_column(result), expected)


@pytest.mark.parametrize("shape", ["lattice", "sparse flags", "mostly equal"])
def test_loci_weighted_range_counts_equal_definition(monkeypatch, shape):
    monkeypatch.setattr(loci, "PASS_COST_PER_POINT", 0)
    monkeypatch.setattr(loci, "SQUARE_RADIX", 4)
    rows = generate_rows(shape, 300, 5)
    np.testing.assert_allclose(
        compute_scores(rows, "loci", k=2), reference.loci(rows, 2, np.ones(5)), atol=1e-12
    )
