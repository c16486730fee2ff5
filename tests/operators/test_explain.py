import numpy as np
import pytest

import ptreedb
from ptreedb.operators.explain import explain_rows
from ptreedb.operators.options import OutlierOptions
from ptreedb.runtime.threads import ThreadPool
from tests.support import brute_force
from tests.support.datasets import create_table, generate_rows


def explain_rowids(table, rowids, **options):
    return explain_rows(
        table._snapshot(),
        OutlierOptions.parse({"method": "mst", "scale": "none", **options}),
        ThreadPool(1),
        rowids,
    )


@pytest.mark.parametrize("shape", ["normal", "mostly equal"])
def test_neighbors_and_shares_equal_brute_force(shape):
    rows = generate_rows(shape, 300, 3)
    neighbors, distances = brute_force.find_nearest(rows, 5, np.ones(3))
    for explanation in explain_rowids(create_table(rows), [299, 0, 150], k=5):
        row = explanation.rowid
        assert np.array_equal(explanation.neighbors, neighbors[row])
        assert np.array_equal(explanation.distances, distances[row])
        squares = ((rows[neighbors[row]] - rows[row]) ** 2).sum(axis=0)
        assert [explanation.shares[f"x{j}"] for j in range(3)] == pytest.approx(
            squares / (squares.sum() or 1)
        )


def test_explain_handles_duplicates_nulls_and_groups():
    table = create_table({"g": [0, 0, 0, 0, 0, 1], "a": [1, 1, 2, 2, 9, 1], "b": [0, 0, 0, 1, None, 0]})
    once, gap = explain_rowids(table, [1, 4], k=2, duplicates="once", per="g")
    assert (once.neighbors.tolist(), gap.neighbors.tolist(), gap.shares) == ([2, 3], [2, 3], {"a": 1, "b": 0})
    for rowid, message in [(5, "has no score"), (6, "is not among"), (-1, "is not among")]:
        with pytest.raises(ptreedb.Error, match=message):
            explain_rowids(table, [rowid], per="g")
