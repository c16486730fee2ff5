import datetime as dt
from decimal import Decimal

import numpy as np
import pytest

import ptreedb
from tests.support import brute_force
from tests.support.datasets import SHAPES, create_table, generate_rows, get_column


@pytest.mark.parametrize("shape", SHAPES)
def test_neighbors_equal_brute_force(shape):
    rows = generate_rows(shape, 9000, 3)
    table = create_table(rows)
    for point, k in [(rows[5], 1), (rows[9] * 1.01 + 0.1, 12), (rows[1] + 1e6, 3)]:
        result = table.neighbors(dict(zip(table.columns, point, strict=True)), k=k)
        rowids, distances = brute_force.find_nearest(rows, k, np.ones(3), queries=point[None])
        assert np.array_equal(get_column(result, "distance"), distances[0])
        assert np.array_equal(get_column(result, "rowid"), rowids[0])


@pytest.mark.parametrize("radius", [0, 0.1, 0.3, 0.5, 1.3])
def test_boxes_and_balls_equal_brute_force_on_boundaries(radius):
    rows, point = np.random.default_rng(0).integers(-20, 20, (3000, 2)) / 10, np.array([0.8, -0.3])
    table, named = create_table(rows), {"x0": 0.8, "x1": -0.3}
    box, ball = (
        (np.abs(rows - point) <= radius).all(axis=1),
        brute_force.compute_distances(point[None], rows, [1, 1])[0] <= radius,
    )
    assert np.array_equal(table.neighborhood(named, radius).to_numpy(), np.flatnonzero(box))
    assert np.array_equal(
        table.neighborhood(named, radius, metric="euclidean").to_numpy(), np.flatnonzero(ball)
    )


def test_point_query_applies_scale_and_filter():
    rows = generate_rows("normal", 500, 2) * [1, 1000]
    table, kept = create_table(rows), np.flatnonzero(rows[:, 0] > 0)
    result = table.neighbors({"x0": 0, "x1": 0}, k=5, scale="standard", where=table["x0"] > 0)
    rowids, distances = brute_force.find_nearest(
        rows[kept], 5, brute_force.compute_weights(rows[kept], "standard"), queries=np.zeros((1, 2))
    )
    assert np.array_equal(get_column(result, "rowid"), kept[rowids[0]])
    assert get_column(result, "distance") == pytest.approx(distances[0])
    inside = (np.abs(rows) <= 0.5 * rows.std(axis=0)).all(axis=1)
    assert table.neighborhood({"x0": 0, "x1": 0}, 0.5, scale="standard").root_count == inside.sum()


@pytest.mark.parametrize(("bits", "values"), [(0, []), (1, [4]), (2, [4, 7]), (3, [0, 3, 4, 7])])
def test_hobit_cell_matches_high_bits(bits, values):
    table = create_table([-1, 0, 3, 4, 7, 8])
    assert get_column(table.rows(table.neighborhood({"x": 5}, hobit=bits)), "x").tolist() == values


def test_point_query_supports_all_types_and_nulls():
    table = create_table(
        {
            "day": [dt.date(2024, 1, day) for day in (1, 2, 3, 9)],
            "price": [Decimal(text) for text in ("0.9", "1.0", "1.1", "1.2")],
            "city": ["Oslo", "Porto", "Oslo", None],
            "x": [1.0, np.nan, np.inf, None],
            "big": [2**62 + x for x in range(4)],
        }
    )
    assert table.neighborhood({"day": "2024-01-02"}, 1).to_numpy().tolist() == [0, 1, 2]
    assert table.neighborhood({"price": 1}, 0.1).to_numpy().tolist() == [0, 1, 2]
    assert table.neighborhood({"big": 2**62 + 3}, 1).to_numpy().tolist() == [2, 3]
    assert (~table.neighborhood({"x": 9}, 1, metric="euclidean")).to_numpy().tolist() == [0, 1, 2]
    assert get_column(table.neighbors({"city": "Oslo", "price": 1.1}, k=3), "rowid").tolist() == [2, 0, 1]
    with pytest.raises(ptreedb.Error, match="k=2 needs at least 2 rows, but the table has 1 complete row"):
        table.neighbors({"x": 0}, k=2)


@pytest.mark.parametrize(
    ("point", "options", "message"),
    [
        ({"x": 1}, {}, "Give either radius"),
        ({"x": 1}, {"radius": 1, "hobit": 1}, "Give either radius"),
        ({}, {"radius": 1}, "Give the point as"),
        ({"x": None}, {"radius": 1}, "no value for 'x'"),
        ({"x": np.nan}, {"radius": 1}, "a finite number"),
        ({"x": "one"}, {"radius": 1}, "Pass a number"),
        ({"x": 1, "X": 2}, {"radius": 1}, "twice"),
    ],
)
def test_invalid_point_raises(point, options, message):
    with pytest.raises(ptreedb.Error, match=message):
        create_table([1, 2]).neighborhood(point, **options)


def test_knn_returns_rowids_and_rejects_null():
    table = create_table([5, None, 0, 6, 100])
    with pytest.raises(ptreedb.Error, match=r"'x' is NULL .* where"):
        table.knn(1)
    rowids, distances = table.knn(1, where=table["x"] < 100)
    assert (rowids.tolist(), distances.tolist()) == ([[3], [0], [0]], [[1], [5], [1]])
