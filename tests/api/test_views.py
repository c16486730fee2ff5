"""A view is accepted wherever a table is read."""

import pytest

import ptreedb

OPTIONS = {"method": "knn", "k": 1, "scale": "none", "top": 1}
VIEWS = {
    "SELECT x FROM t WHERE city = 'Oslo'": 5,
    "SELECT x FROM t WHERE rowid % 2 = 1": 5,
    "SELECT x + 0 AS x FROM t WHERE city = 'Oslo'": 5,
    "SELECT x FROM t WHERE city = 'Oslo' ORDER BY x": 2,
}


@pytest.fixture
def db(tmp_path):
    with ptreedb.connect(tmp_path / "db") as database:
        database.load("t", {"x": [900, 1, 0, 2, 0, 50], "city": ["Bern", "Oslo"] * 3})
        yield database


@pytest.mark.parametrize(("query", "rowid"), VIEWS.items())
def test_view_is_scored_as_in_sql(db, tmp_path, query, rowid):
    db.sql(f"CREATE VIEW v AS {query}")
    view, path = db["V"], str(tmp_path / "db")
    assert ("v" in db, view.name, view.columns, len(view)) == (True, "v", ["x"], 3)
    assert (view["x"].max(), (~(view["x"] > 1)).root_count) == (50, 1)
    for result in (
        db.sql("FROM outliers(v, method => knn, k => 1, scale => none, top => 1)"),
        view.outliers(**OPTIONS),
        view.outliers(where="x > 1", columns=["x"], **OPTIONS | {"threshold": 0, "top": None}),
        ptreedb.outliers(path, table="v", **OPTIONS),
    ):
        assert (result["rowid"].max(), result["outlier_score"][0]) == (rowid, 48)
    assert db.load("copy", path, table="v").rows().fetchall() == [(1,), (2,), (50,)]


@pytest.mark.parametrize("query", VIEWS)
def test_view_is_a_reference(db, tmp_path, query):
    db.sql(f"CREATE VIEW v AS {query}")
    new, path = db.load("new", {"x": [899]}), str(tmp_path / "db")
    sql = "FROM outliers(new, reference => ?, reference_table => v, method => knn, k => 1, scale => none)"
    for result in (
        new.outliers(reference="v", **OPTIONS),
        new.outliers(reference=path, reference_table="v", **OPTIONS),
        db.sql(sql, [path]),
    ):
        assert result["outlier_score"].tolist() == [849]


def test_view_is_read_only(db):
    db.sql("CREATE VIEW v AS FROM t")
    view = db["v"]
    for write in (
        lambda: view.delete(view["x"] > 0),
        lambda: view.create_index("x"),
        lambda: db.load("v", db["t"], mode="append"),
    ):
        with pytest.raises(ptreedb.Error, match="view"):
            write()


def test_information_schema_lists_tables_and_views(db):
    db.sql(
        "CREATE VIEW a AS SELECT x FROM t; CREATE VIEW b AS FROM outliers(t); ALTER TABLE t ADD n INT DEFAULT 7"
    )
    tables = db.sql("SELECT table_name, table_type FROM information_schema.tables ORDER BY 1")
    assert tables.fetchall() == [("a", "VIEW"), ("b", "VIEW"), ("t", "BASE TABLE")]
    columns = db.sql(
        "SELECT table_name, column_name, column_default FROM information_schema.columns ORDER BY ALL"
    )
    assert {("a", "x", None), ("t", "city", None), ("t", "n", "7")} <= set(columns.fetchall())
    mixed = "SELECT count(*), (SELECT sum(x) FROM a) FROM information_schema.tables"
    assert db.sql(mixed).fetchall() == [(3, 953)]
