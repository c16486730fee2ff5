"""The methods of an `outliers` result: explain, ptree, plot and report."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import ptreedb

POINTS = np.random.default_rng(0).normal(size=(200, 4))
POINTS[7, 2], POINTS[30, [0, 3]] = 30, [-9, 9]


@pytest.fixture
def table():
    return ptreedb.connect().load("t", POINTS)


def test_explain_returns_nearest_rows_and_column_shares(table):
    explained = table.outliers("mst", k=5, scale="none", top=1).explain(30)
    distances = cdist(POINTS[[30]], POINTS)[0]
    nearest = np.argsort(distances)[:6]
    squares = ((POINTS[nearest] - POINTS[30]) ** 2).sum(axis=0)
    assert explained.arrow()["rowid"].to_pylist() == nearest.tolist()
    assert explained.arrow()["x3"].to_pylist() == POINTS[nearest, 3].tolist()
    assert explained.arrow()["scaled_distance"].to_pylist()[1:] == pytest.approx(distances[nearest[1:]])
    assert explained.shares == pytest.approx(dict(zip(table.columns, squares / squares.sum(), strict=True)))


def test_explain_keeps_rowids_of_a_self_reference(table):
    history = table["x1"] > 0
    row = (~history).to_numpy()[0]
    explained = table.outliers("mst", where=~history, reference=history).explain(row).arrow()
    assert explained["x0"].to_pylist() == POINTS[explained["rowid"].to_numpy(), 0].tolist()


def test_explain_uses_the_scored_snapshot(table):
    result = table.outliers("mst", top=1)
    before = result.explain(7).fetchall()
    table.delete(table["x0"] > -100)
    assert result.explain(7).fetchall() == before


def test_ptree_contains_the_result_rows(table):
    top = table.outliers("mst", top=2)
    assert top.ptree().to_numpy().tolist() == [7, 30]
    assert (top.ptree() & (table["x2"] > 20)).to_numpy().tolist() == [7]
    assert table.outliers("mst").ptree(outlier_rank=[2, 1], unscored=None).to_numpy().tolist() == [7, 30]
    assert table.delete(top.ptree(outlier_rank=2)) == 1


def test_plot_marks_outliers_on_the_top_contributing_columns(table):
    result = table.outliers("mst", top=2)
    panels = [{axes.get_xlabel(), axes.get_ylabel()} for axes in result.plot().axes]
    assert {"x0", "x3"} in panels
    assert any("x2" in panel for panel in panels)
    ordinary, marked = result.plot("x1", "x2").axes[0].collections
    assert marked.get_offsets().tolist() == POINTS[[7, 30]][:, [1, 2]].tolist()
    assert len(ordinary.get_offsets()) == len(POINTS) - 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda result: result.explain(200), "Row 200"),
        (lambda result: result.explain(None), "rowid"),
        (lambda result: result.explain("7"), "whole number"),
        (lambda result: result.ptree(outlier_rnak=1), "Did you mean 'outlier_rank'"),
        (lambda result: result.ptree(outlier_rank="first"), "is int64"),
        (lambda result: result.ptree(outlier_rank=1.5), "is int64"),
        (lambda result: result.plot("x0"), "both x and y"),
        (lambda result: result.report("orders.csv"), "must end in .html"),
        (lambda result: result.explain(7).plot(), "one call of outliers"),
    ],
)
def test_invalid_call_raises_a_descriptive_error(call, cause, table):
    with pytest.raises(ptreedb.Error, match=cause):
        call(table.outliers("mst", top=2))


def test_where_takes_a_sql_condition(table):
    by_sql = table.outliers("mst", where="x1 > 0", top=3)
    assert by_sql.fetchall() == table.outliers("mst", where=table["x1"] > 0, top=3).fetchall()
    assert by_sql.notes[0] == f"{(POINTS[:, 1] > 0).sum()} of 200 rows have x1 > 0."


def test_comparisons_without_parentheses_raise(table):
    with pytest.raises(ptreedb.Error, match="in parentheses"):
        table.rows(table["x0"] > 0 & table["x1"] > 0)
