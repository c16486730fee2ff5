import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import ptreedb

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture(scope="module")
def points():
    return np.random.default_rng(0).normal(0, 8, (300, 2)).round(2)


@pytest.fixture
def table(points):
    return ptreedb.connect().load("points", {"x": points[:, 0], "y": points[:, 1]})


def to_rowids(mask):
    return np.flatnonzero(mask).tolist()


@settings(max_examples=40)
@given(
    st.lists(st.none() | st.integers(-5, 5), max_size=70), st.integers(-6, 6), st.sampled_from(COMPARISONS)
)
def test_comparisons_match_python(values, constant, compare):
    values = [0, *values]
    x = ptreedb.connect().load("t", {"x": values})["x"]
    expected = [None if value is None else compare(value, constant) for value in values]
    assert compare(x, constant).to_numpy().tolist() == to_rowids([match is True for match in expected])
    assert (~compare(x, constant)).to_numpy().tolist() == to_rowids([match is False for match in expected])
    assert x.is_null().to_numpy().tolist() == to_rowids([match is None for match in expected])


def test_predicates_select_matching_rows(table, points):
    x, y = points.T
    selected = (np.float64(1) < table["x"]) & table["y"].between(-3, 9) | table["x"].isin(x[:2])
    mask = (x > 1) & (y >= -3) & (y <= 9) | np.isin(x, x[:2])
    assert table.rows(selected).fetchall() == list(map(tuple, points[mask]))


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max", "median"])
def test_aggregates_match_numpy(name, table, points):
    x, y = points.T
    assert getattr(table["x"], name)(where=table["y"] > 0) == pytest.approx(getattr(np, name)(x[y > 0]))
    assert getattr(table["x"], name)(where=table["y"] > 1000) is None


def test_std_quantile_and_count_match_numpy(table, points):
    x = points[:, 0]
    found = [table["x"].std(), table["x"].std(ddof=0), table["x"].quantile(0.9), table["x"].count()]
    assert found == pytest.approx([x.std(ddof=1), x.std(), np.quantile(x, 0.9), len(x)])


def test_planes_hold_the_bits():
    planes = ptreedb.connect().load("t", {"x": [0, 5, 2, 7]})["x"].planes
    assert [plane.to_numpy().tolist() for plane in planes] == [[1, 3], [2, 3], [1, 3]]


def test_neighborhoods_match_numpy(table, points):
    point, offsets = {"x": 1, "y": 2}, points - [1, 2]
    box, ball = np.abs(offsets).max(axis=1) <= 4.005, np.hypot(*offsets.T) <= 4.005
    assert table.neighborhood(point, radius=4.005).to_numpy().tolist() == to_rowids(box)
    assert table.neighborhood(point, radius=4.005, metric="euclidean").to_numpy().tolist() == to_rowids(ball)
    assert table.neighborhood(point, hobit=3).to_numpy().tolist() == to_rowids((points // 8 == 0).all(axis=1))


def test_neighbors_and_knn_match_brute_force(table, points):
    nearest = table.neighbors({"x": 1, "y": 2}, k=5).arrow()
    assert nearest["rowid"].to_pylist() == np.argsort(cdist([[1, 2]], points)[0])[:5].tolist()
    kept = points[points[:, 0] > 0]
    found, distances = table.knn(k=3, where=table["x"] > 0)
    np.testing.assert_allclose(distances, np.sort(cdist(kept, kept))[:, 1:4])
    np.testing.assert_allclose(distances, np.linalg.norm(points[found] - kept[:, None], axis=2))


def test_delete_preserves_rowids_and_snapshots(table, points):
    before, positive_rows = table.snapshot(), table["x"] > 0
    assert table.delete(positive_rows) == (points[:, 0] > 0).sum()
    assert table.outliers().arrow()["rowid"].to_pylist() == to_rowids(points[:, 0] <= 0)
    assert before.rows(positive_rows).fetchall() == list(map(tuple, points[points[:, 0] > 0]))
    with pytest.raises(ptreedb.Error, match="changed"):
        table.rows(positive_rows)
    with pytest.raises(ptreedb.Error, match="snapshot cannot be changed"):
        before.delete(positive_rows)


def test_describe_returns_type_null_count_and_range():
    table = ptreedb.connect().load("t", {"x": [2.5, None, -1.0], "city": ["Oslo", "Bergen", None]})
    assert table.describe().fetchall() == [
        ("x", "double", 1, "-1.0", "2.5"),
        ("city", "string", 1, "Bergen", "Oslo"),
    ]
