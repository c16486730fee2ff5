"""A table function over a filtered and projected table returns the table's rowids."""

import numpy as np
import pytest

import ptreedb

OUTLIER_ROWID = 101
OSLO = "FROM t WHERE city = 'Oslo'"

# Each subquery returns `amount`, and only rows of Oslo. The WITH clause precedes the statement's query.
MASKED_SUBQUERIES = [
    ("", f"({OSLO})"),
    ("", f"(({OSLO} AND rowid IN (1, 3, 7, 9, 11, 13, 101)))"),
    ("", "(SELECT items, amount, FROM main.t AS o WHERE o.city = 'Oslo')"),
    ("", "(FROM t SELECT * EXCLUDE (items) RENAME (city AS town) WHERE city = 'Oslo')"),
    ("", "(SELECT amount, items AS n FROM t WHERE n + 1 > 0 AND city || '' = 'Oslo')"),
    ("", "(FROM t WHERE rowid % 2 = 1 AND city IS DISTINCT FROM 'Bern')"),
    ("", "(FROM t WHERE city IN (SELECT max(city) FROM t))"),
    ("", "(FROM t AS renamed (town) WHERE town = 'Oslo')"),
    ("", "(FROM o: t WHERE o.city = 'Oslo')"),
    (f"WITH amount AS ({OSLO})", "(SELECT amount FROM amount)"),
    (f"WITH a AS ({OSLO})", "(TABLE a)"),
    ("", "(FROM t QUALIFY dense_rank() OVER (ORDER BY city) = 2)"),
    ("", f"(SELECT s.* FROM ({OSLO}) s WHERE s.items < 5)"),
    ("", "(FROM (SELECT city AS items, items AS city, amount FROM t) WHERE items = 'Oslo' AND city < 5)"),
    ("", f"(WITH a AS ({OSLO}) SELECT amount FROM a WHERE a.items % 2 = 1)"),
    (f"WITH t AS ({OSLO})", "t"),
    (f"WITH a (town, x) AS ({OSLO}), b AS (SELECT town, x AS amount FROM a)", "b"),
    (f"WITH a AS ({OSLO})", "(FROM a WHERE items >= (SELECT min(items) FROM a))"),
]
COMPUTED_SUBQUERIES = [
    ("", f"(SELECT amount, items * 2 AS doubled {OSLO})"),
    ("", f"(SELECT * REPLACE (upper(city) AS city) {OSLO})"),
    ("", f"(SELECT amount, amount - avg(amount) OVER () AS deviation {OSLO})"),
    ("", f"(SELECT COLUMNS('amount|items') {OSLO})"),
    ("", f"(SELECT rowid AS id, amount {OSLO})"),
    ("", f"(FROM (SELECT *, items + 1 AS n FROM ({OSLO})) AS s (a, amount, c, d) WHERE d < 6)"),
    ("", "(SELECT amount + 0 AS amount FROM t WHERE rowid IN (SELECT 199 - 2 * range FROM range(100)))"),
    (f"WITH a AS ({OSLO} AND random() < 2)", "(FROM a WHERE items >= (SELECT min(items) FROM a))"),
]
POSITIONAL_SUBQUERIES = [
    f"({OSLO} ORDER BY amount DESC)",
    f"({OSLO} LIMIT 80)",
    f"({OSLO} USING SAMPLE 150)",
    f"(SELECT DISTINCT amount {OSLO})",
    "(SELECT max(amount) AS amount FROM t GROUP BY rowid // 2)",
    "(SELECT amount, unnest([1, 2]) AS n FROM t)",
    "(SELECT amount FROM t JOIN (SELECT 'Oslo' AS city) USING (city))",
    f"(SELECT * NOT LIKE 'city' FROM ({OSLO}))",
    f"({OSLO} UNION ALL {OSLO})",
    f"(FROM ({OSLO} LIMIT 80) WHERE items > 0)",
]
CALLS = [
    "outliers({}, method => 'knn', k => 3)",
    "outliers({}, method => 'mst', k => 3, top => 3)",
    "neighbors({}, point => {{amount: 9000}}, k => 3)",
    "neighborhood({}, point => {{amount: 50}}, radius => 0.5, scale => 'standard')",
    "neighborhood({}, point => {{amount: 50}}, hobit => 9)",
]


@pytest.fixture
def db():
    amounts = np.random.default_rng(0).normal(50, 5, 200).round(2)
    amounts[[100, OUTLIER_ROWID]] = 20_000, 9_999
    with ptreedb.connect() as database:
        database.load("t", {"city": ["Bern", "Oslo"] * 100, "amount": amounts, "items": np.arange(200) % 7})
        database.sql("DELETE FROM t WHERE rowid IN (4, 5); VACUUM; DELETE FROM t WHERE rowid = 15")
        yield database


def build_top_query(subquery):
    return f"SELECT rowid FROM outliers({subquery}, method => 'knn', k => 3, columns => [amount], top => 1)"


@pytest.mark.parametrize(("with_clause", "subquery"), MASKED_SUBQUERIES + COMPUTED_SUBQUERIES)
def test_delete_removes_the_outlier_of_a_subquery(db, with_clause, subquery):
    before = set(db.sql("SELECT rowid FROM t")["rowid"])
    db.sql(f"DELETE FROM t WHERE rowid IN ({with_clause} {build_top_query(subquery)})")
    assert before - set(db.sql("SELECT rowid FROM t")["rowid"]) == {OUTLIER_ROWID}


@pytest.mark.parametrize(("with_clause", "subquery"), MASKED_SUBQUERIES + COMPUTED_SUBQUERIES)
def test_table_functions_match_a_stored_copy_of_the_subquery(db, with_clause, subquery):
    db.sql(f"CREATE TABLE stored AS {with_clause} FROM {subquery} ORDER BY amount")
    stored_amounts = dict(db.sql("SELECT rowid, amount FROM t").fetchall())
    for call in CALLS:
        actual = db.sql(f"{with_clause} FROM {call.format(subquery)}")
        expected = db.sql(f"FROM {call.format('stored')}")
        assert actual.columns == expected.columns
        assert sorted(actual["amount"]) == sorted(expected["amount"])
        assert [stored_amounts[rowid] for rowid in actual["rowid"]] == list(actual["amount"])
        if "outlier_score" in actual.columns:
            assert sorted(actual["outlier_score"]) == pytest.approx(sorted(expected["outlier_score"]))


@pytest.mark.parametrize(("with_clause", "subquery"), MASKED_SUBQUERIES)
def test_plain_projection_is_planned_as_a_mask(db, with_clause, subquery):
    plan = db.sql(f"EXPLAIN {with_clause} {build_top_query(subquery)}")["plan"]
    assert any("mask of t" in line for line in plan)


def test_evaluate_reads_only_the_masked_rows(db):
    db.sql("CREATE TABLE labeled AS SELECT *, amount = 9999 AS label FROM t")
    subquery = "(SELECT amount, label AS truth FROM labeled WHERE city = 'Oslo')"
    assert db.sql(f"FROM evaluate({subquery}, label => truth, methods => [knn])")["roc_auc"][0] == 1


@pytest.mark.parametrize("subquery", [f"({OSLO} AND items + 1 > 0)", f"(SELECT *, -items AS n {OSLO})"])
def test_stored_column_named_rowid_does_not_replace_the_rowid(db, subquery):
    db.sql("CREATE OR REPLACE TABLE t AS SELECT -range AS rowid, 'Oslo' AS city, range AS items, "
           "if(range = 7, 9999, range) AS amount FROM range(2, 40)")  # fmt: skip
    assert db.sql(build_top_query(subquery)).fetchall() == [(5,)]


@pytest.mark.parametrize("subquery", POSITIONAL_SUBQUERIES)
def test_delete_refuses_a_position_as_a_rowid(db, subquery):
    with pytest.raises(ptreedb.Error, match="uses a position as a rowid of 't'"):
        db.sql(f"DELETE FROM t WHERE rowid IN ({build_top_query(subquery)})")
    assert len(db["t"]) == 197


@pytest.mark.parametrize(
    "clauses",
    [
        "WHERE rowid = ({})",
        "WHERE rowid NOT IN ({})",
        "WHERE rowid = ANY ({})",
        "USING ({}) AS o WHERE t.rowid = o.rowid",
        "WHERE EXISTS (FROM ({}) AS o (id) WHERE id = t.rowid)",
        "WHERE rowid IN (WITH o AS ({}) SELECT rowid + 0 FROM o)",
        "WHERE rowid IN (SELECT 0 UNION {})",
        "WHERE list_contains((SELECT list(rowid) FROM ({})), rowid)",
    ],
)
def test_delete_refuses_a_position_in_every_comparison(db, clauses):
    with pytest.raises(ptreedb.Error, match="uses a position"):
        db.sql(f"DELETE FROM t {clauses.format(build_top_query(POSITIONAL_SUBQUERIES[0]))}")
    assert len(db["t"]) == 197


def test_delete_accepts_a_rowid_selected_inside_a_join(db):
    subquery = "(SELECT t.rowid AS id, amount FROM t JOIN (SELECT 'Oslo' AS city) USING (city))"
    db.sql(f"DELETE FROM t WHERE rowid IN ({build_top_query(subquery).replace('rowid', 'id', 1)})")
    assert db.sql("SELECT count(*), count(*) FILTER (amount = 9999) FROM t").fetchall() == [(196, 0)]


@pytest.mark.parametrize(
    "aggregate", ["mad(items)", "geometric_mean(amount)", "list(items)[1]", "fsum(items)"]
)
def test_ungrouped_aggregate_in_a_subquery_is_one_row(db, aggregate):
    [(expected,)] = db.sql(f"SELECT {aggregate} FROM t").fetchall()
    query = f"SELECT rowid, x FROM neighbors((SELECT {aggregate} AS x FROM t), point => {{x: 0}}, k => 1)"
    assert db.sql(query).fetchall() == [(0, expected)]


@pytest.mark.parametrize(("with_clause", "subquery"), MASKED_SUBQUERIES[::3] + COMPUTED_SUBQUERIES[::3])
def test_update_changes_the_outlier_of_a_view(db, with_clause, subquery):
    db.sql(f"CREATE VIEW inner_view AS {with_clause} FROM {subquery}; CREATE VIEW v AS FROM inner_view")
    db.sql(f"UPDATE t SET items = -1 FROM ({build_top_query('v')}) AS o WHERE t.rowid = o.rowid")
    assert db.sql("SELECT rowid FROM t WHERE items = -1").fetchall() == [(OUTLIER_ROWID,)]


def test_update_refuses_a_position_from_a_view(db):
    db.sql(f"CREATE VIEW suspects AS {build_top_query(POSITIONAL_SUBQUERIES[0])}")
    with pytest.raises(ptreedb.Error, match="UPDATE uses a position"):
        db.sql("UPDATE t SET amount = 0 WHERE rowid IN (SELECT rowid FROM suspects)")
