"""One point's consistent region, and the walk through the published procedure."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

import ptreedb
from tests.support.datasets import create_table

DENSE = [*itertools.product(range(8), repeat=2)]
SPARSE = [*itertools.product(range(32, 64, 4), repeat=2)]
ROWS = np.array([*DENSE, *SPARSE, (9, 12), (100, 100)])


@pytest.mark.parametrize("unit", [1, 2.0**-20, 2**30])
@pytest.mark.parametrize(
    ("point", "rowids"),
    [
        ((3, 5), range(64)),
        ((36, 60), range(64, 128)),
        ((37, 61), range(64, 128)),
        ((100, 100), [129]),
        ((-5, 0), []),
    ],
)
def test_region_ends_at_density_change(point, rowids, unit):
    region = create_table(ROWS * unit).consistent_region({"x0": point[0] * unit, "x1": point[1] * unit})
    assert region.to_numpy().tolist() == list(rowids)


def test_delta_bounds_density_change():
    table = create_table([*range(64)] * 20 + [*range(64, 128)] * 8)  # CF is 12 / 28 at the last bit.
    counts = [table.consistent_region({"x": 5}, delta=delta).root_count for delta in (0, 0.3, 0.45)]
    assert counts == [1280, 1280, 1792]


def test_uniform_rows_form_one_region():
    rows = np.random.default_rng(0).uniform(size=(4000, 2))
    table = create_table(rows)
    counts = [table.consistent_region({"x0": x, "x1": y}).root_count for x, y in rows[:10]]
    assert np.median(counts) == 4000


def test_hobit_sets_initial_cell():
    assert create_table(ROWS).consistent_region({"x0": 3, "x1": 5}, hobit=4).root_count == 65


def test_invalid_arguments_raise():
    table = create_table({"x": [1, 2], "city": ["Oslo", "Porto"]})
    for point, delta, message in [
        ({"x": 1}, 2, "delta must be"),
        ({"city": "Oslo"}, 0, "has no HOBit cells"),
        ({}, 0, "point"),
    ]:
        with pytest.raises(ptreedb.Error, match=message):
            table.consistent_region(point, delta)


def test_published_procedure_matches_method_on_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "published_cf.py"))
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Outliers: [(15, 14), (63, 62)]",
        'By method="cf": [(15, 14), (63, 62)]',
    ]
