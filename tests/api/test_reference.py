import sqlite3

import numpy as np
import pandas as pd
import pytest

import ptreedb

HISTORY = {"b": [0, 0, 0, 0], "a": [0, 10, 20, 30]}
NEW = {"a": [11, 33], "b": [0, 4]}
OPTIONS = {"method": "knn", "k": 1, "scale": "none", "columns": ["a", "b"]}
SQL_OPTIONS = "method => knn, k => 1, scale => none, columns => [a, b]"


def get_scores(result):
    return result.arrow()["outlier_score"].to_pylist()


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(HISTORY).to_csv("history.csv", index=False)
    ptreedb.connect("old.ptree").load("only", HISTORY)
    db = ptreedb.connect("shop.ptree")
    db.load("history", HISTORY)
    db.load("new", NEW)
    return db


@pytest.mark.parametrize(
    "create_reference",
    [
        lambda db: db["history"],
        lambda db: db.sql("FROM history"),
        lambda db: pd.DataFrame(HISTORY),
        lambda db: "history.csv",
        lambda db: "old.ptree",
    ],
)
def test_reference_accepts_any_source(create_reference, db):
    assert get_scores(db["new"].outliers(reference=create_reference(db), **OPTIONS)) == [1, 5]
    assert get_scores(ptreedb.outliers(NEW, reference=create_reference(db), **OPTIONS)) == [1, 5]


def test_reference_accepts_a_table_name(db):
    assert get_scores(db["new"].outliers(reference="HISTORY", **OPTIONS)) == [1, 5]
    assert get_scores(ptreedb.outliers("shop.ptree", table="new", reference="history", **OPTIONS)) == [1, 5]
    with pytest.raises(ptreedb.Error, match="Did you mean 'history'"):
        db["new"].outliers(reference="histroy")


def test_reference_accepts_a_ptree(db):
    both = db.load("history", NEW, mode="append")
    is_new = both["a"].isin(NEW["a"])
    assert get_scores(both.outliers(where=is_new, reference=~is_new, **OPTIONS)) == [1, 5]


def test_reference_file_inherits_load_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "today").mkdir()
    (tmp_path / "today" / "x.csv").write_text("x\n-190\n")
    (tmp_path / "x.csv").write_text("x\n0\n1\n-200\n")
    result = ptreedb.outliers("today/x.csv", reference="x.csv", nulls=-200, method="knn", k=1, scale="none")
    assert get_scores(result) == [190]


def test_reference_table_selects_a_table_of_a_database(db):
    pd.DataFrame(HISTORY).to_sql("past", connection := sqlite3.connect("old.sqlite"), index=False)
    connection.close()
    for location, name in (("shop.ptree", "history"), (db, "history"), ("old.sqlite", "past")):
        options = OPTIONS | {"reference": location, "reference_table": name}
        assert get_scores(db["new"].outliers(**options)) == [1, 5]
        assert get_scores(ptreedb.outliers(NEW, **options)) == [1, 5]
        if location is not db:
            query = f"FROM outliers(new, reference => ?, reference_table => {name}, {SQL_OPTIONS})"
            assert get_scores(db.sql(query, [location])) == [1, 5]


def test_reference_table_errors_name_the_option(db):
    with pytest.raises(ptreedb.Error, match="option reference_table: 'history', 'new'"):
        ptreedb.outliers(NEW, reference="shop.ptree")
    with pytest.raises(ptreedb.Error, match="requires reference, the database"):
        db.sql("FROM outliers(new, reference_table => history)")
    with pytest.raises(ptreedb.Error, match="not a Table"):
        db["new"].outliers(reference=db["history"], reference_table="history")


@pytest.mark.parametrize("method", ["auto", "context", "knn", "lof", "mst", "ensemble"])
def test_self_reference_excludes_the_selected_rows(method, db):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 2)).round(3), columns=["a", "b"])
    frame.loc[80:, "a"] += 50
    frame.loc[3, "a"] = None  # The filter is NULL, so the row stays in the reference.
    frame.to_csv("all.csv", index=False)
    expected = get_scores(ptreedb.outliers(frame[80:], method, reference=frame[:80]))
    earlier = db.load("t", frame[:85]).snapshot()
    table, options = db.load("t", frame[85:], mode="append"), {"method": method, "where": "a > 20"}
    db.sql("CREATE VIEW recent AS FROM t WHERE a > 20; CREATE VIEW ordinary AS FROM t WHERE b < 9")
    for result in (
        table.outliers(reference="t", **options),
        table.outliers(reference=table, **options),
        table.outliers(reference=earlier, **options),
        table.outliers(reference=~(table["b"] > 9), **options),
        table.outliers(reference="ordinary", **options),
        db["recent"].outliers(method, reference="t"),
        db["recent"].outliers(method, reference=db["ordinary"]),
        db.sql(f"FROM outliers(recent, reference => ordinary, method => {method})"),
        table.outliers(reference="shop.ptree/../shop.ptree", reference_table="t", **options),
        ptreedb.outliers("shop.ptree", table="t", reference="t", **options),
        ptreedb.outliers("all.csv", reference="./all.csv", **options),
        ptreedb.outliers(frame, reference=frame, **options),
        db.sql(f"FROM outliers((SELECT b, a FROM t WHERE a > 20), reference => t, method => {method})"),
    ):
        assert get_scores(result) == pytest.approx(expected)
        assert any("on 10 rows, against a reference of 80" in note for note in result.notes)
        assert (result.explain(int(result["rowid"][0]))["rowid"][1:] < 80).all()


def test_self_reference_without_where_equals_no_reference(db):
    assert get_scores(db["history"].outliers(reference="history", **OPTIONS)) == [10] * 4
    assert get_scores(db.sql(f"FROM outliers(history, reference => history, {SQL_OPTIONS})")) == [10] * 4


def test_self_reference_rejects_a_filter_that_keeps_all_rows(db):
    with pytest.raises(ptreedb.Error, match="keeps all of its 4 rows"):
        db["history"].outliers(where="a >= 0", reference="history", **OPTIONS)


def test_empty_batch_against_a_reference_raises(db):
    with pytest.raises(ptreedb.Error, match="the filter keeps no rows"):
        db["history"].outliers(where="a > 99", reference="history")
    db.sql("DELETE FROM new")
    with pytest.raises(ptreedb.Error, match="the table has no rows"):
        db["new"].outliers(reference="history")
