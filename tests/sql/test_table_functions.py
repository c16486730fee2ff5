"""The table functions return the same results as the Python API."""

import numpy as np
import pyarrow as pa
import pytest

import ptreedb
from ptreedb.detectors.registry import DETECTORS
from ptreedb.operators.options import OUTLIERS_OPTIONS
from ptreedb.sql import FUNCTION_OPTIONS


@pytest.fixture(scope="module")
def db():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 9, 120).astype(float)  # Few values, so scores tie.
    y = pa.array(rng.integers(0, 9, 120), mask=np.arange(120) % 17 == 0)
    x[5] = 60
    rows = pa.table(
        {"x": x, "y": y, "kind": ["a", "b", None] * 40, "why": ["mine"] * 120, "is_planted": x > 50}
    )
    with ptreedb.connect() as database:
        database.load("t", rows)
        database.load("history", rows.slice(20))
        yield database


def get_columns_and_rows(result):
    return result.columns, result.fetchall()


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("k => 3", {"k": 3}),
        ('columns => [x, "Y"], top => 5', {"columns": ["x", "y"], "top": 5}),
        (
            "exclude => is_planted, threshold => 0.5, scale => robust",
            {"exclude": "is_planted", "threshold": 0.5, "scale": "robust"},
        ),
        ("per => [kind], top_per => 2, k => 4", {"per": ["kind"], "top_per": 2, "k": 4}),
        ("missing => 'skip'", {"missing": "skip"}),
        ("method => knn, duplicates => 'once'", {"method": "knn", "duplicates": "once"}),
        ("method => 'mst', sweep => true, top => 3", {"method": "mst", "sweep": True, "top": 3}),
    ],
)
def test_outliers_matches_python_api(db, arguments, options):
    result, expected = db.sql(f"FROM outliers(t, {arguments})"), db["t"].outliers(**options)
    assert get_columns_and_rows(result) == get_columns_and_rows(expected)
    assert result.notes == expected.notes


@pytest.mark.parametrize("reference", ["history", "'history'", "(FROM t OFFSET 20)", "earlier"])
def test_reference_accepts_table_subquery_or_cte(db, reference):
    sql = f"WITH earlier AS (FROM history) FROM outliers(t, reference => {reference}, top => 4)"
    assert get_columns_and_rows(db.sql(sql)) == get_columns_and_rows(
        db["t"].outliers(reference=db["history"], top=4)
    )


def test_outliers_exposes_every_declared_option():
    assert set(FUNCTION_OPTIONS["outliers"]) == {option.name for option in OUTLIERS_OPTIONS} - {"where"}


CALLS = [f"method => '{name}'" for name in DETECTORS]
CALLS += ["per => kind", "missing => skip", "reference => history"]
CALLS += ["method => mst, som => 1.2", "method => mst, search => dhca, k => 3"]


@pytest.mark.parametrize("options", CALLS)
def test_limit_returns_prefix_of_full_ranking(db, options):
    call = f"FROM outliers(t, columns => [x, y], {options})"
    columns, full_ranking = get_columns_and_rows(db.sql(f"{call} ORDER BY outlier_rank"))
    for limit in (7, 118):  # The second reaches the rows with no score.
        actual_columns, actual = get_columns_and_rows(
            db.sql(f"{call} ORDER BY outlier_score DESC LIMIT {limit}")
        )
        ranked = [row for row in full_ranking[:limit] if row[columns.index("outlier_rank")]]
        assert (actual_columns, actual[: len(ranked)]) == (columns, ranked)
        assert len(actual) == min(limit, len(full_ranking))


def test_stored_column_named_why_stays_readable(db):
    assert db.sql("SELECT why FROM outliers(t, method => mst) ORDER BY outlier_rank LIMIT 1").fetchall() == [
        ("mine",)
    ]
    assert db.sql("SELECT why_1 FROM outliers(t, top => 1)").fetchall() == [("mine",)]


def test_result_explain_matches_python_api(db):
    actual, expected = db.sql("FROM outliers(t, k => 3, top => 2)"), db["t"].outliers(k=3, top=2)
    assert repr(actual.explain(5)) == repr(expected.explain(5))


def test_neighbors_matches_python_api(db):
    result = db.sql("FROM neighbors(t, point => {x: 2.5, 'Y': -1}, k => 4)")
    assert get_columns_and_rows(result) == get_columns_and_rows(db["t"].neighbors({"x": 2.5, "y": -1}, k=4))


@pytest.mark.parametrize(
    ("arguments", "condition"),
    [
        ("radius => 1.5", "abs(x - 4.5) <= 1.5 AND abs(y - 3) <= 1.5"),
        ("radius => 1.5, metric => euclidean", "(x - 4.5) ** 2 + (y - 3) ** 2 <= 2.25"),
        ("hobit => 2", "floor(x / 4) = 1 AND y // 4 = 0"),
    ],
)
def test_neighborhood_matches_equivalent_where(db, arguments, condition):
    call = f"neighborhood(t, point => {{x: 4.5, y: 3}}, {arguments})"
    assert get_columns_and_rows(db.sql(f"FROM {call}")) == get_columns_and_rows(
        db.sql(f"SELECT rowid, * FROM t WHERE {condition}")
    )
    totals = "SELECT count(*), sum(y) FROM {} kind = 'a'"
    counted = totals.format(f"{call} WHERE")
    assert get_columns_and_rows(db.sql(counted)) == get_columns_and_rows(
        db.sql(totals.format(f"t WHERE {condition} AND"))
    )
    assert "root counts" in db.sql(f"EXPLAIN {counted}").to_text()


def test_evaluate_finds_labeled_rows(db):
    sql = "SELECT method, m, found FROM evaluate(t, label => is_planted, methods => [knn, lof], m => [1, 2], k => 5)"
    assert sorted(db.sql(sql).fetchall()) == [("knn", 1, 1), ("knn", 2, 1), ("lof", 1, 1), ("lof", 2, 1)]


def test_explain_analyze_reports_pruned_rows(db):
    plan = db.sql("EXPLAIN ANALYZE FROM outliers((FROM t WHERE x < 50), method => mst, top => 1)").to_text()
    assert "rows pruned 1, rows 119" in plan
    assert "cells pruned" in plan
