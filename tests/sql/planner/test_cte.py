"""All readers of a CTE see the same rows in the same order."""

import pytest

import ptreedb

SAMPLE = "SELECT range AS x, random() AS r FROM range($n) ORDER BY random() LIMIT 50"


@pytest.mark.parametrize(
    "query",
    [
        f"WITH s AS ({SAMPLE}) SELECT count(*) FROM outliers(s) JOIN s USING (x, r)",
        f"WITH s AS ({SAMPLE}), a AS (FROM outliers(s)), b AS (FROM outliers(s, method => 'lof')) "
        "SELECT count(*) FROM a JOIN b USING (rowid, x)",
        f"WITH s(a, b) AS ({SAMPLE}), t AS (SELECT a FROM s) SELECT count(*) FROM outliers(t) JOIN s USING (a)",
        f"WITH s AS ({SAMPLE}) SELECT count(*) FROM outliers((FROM outliers(s) SELECT x)) JOIN s USING (x)",
        f"WITH s AS ({SAMPLE}) SELECT count(*) FROM outliers(s, reference => s, k => 1, method => 'knn') "
        "WHERE outlier_score = 0",
        f"WITH orders AS ({SAMPLE}) SELECT count(*) FROM (WITH orders AS (FROM orders) FROM outliers(orders)) "
        "JOIN orders USING (x)",
        "WITH RECURSIVE s(x) AS (SELECT 0e0 UNION ALL SELECT x + 1 + random() / $n FROM s WHERE x < 49) "
        "SELECT count(*) FROM outliers(s) JOIN s USING (x)",
    ],
)
def test_volatile_cte_is_evaluated_once(db, query):
    assert db.sql(query, {"n": 10_000}).fetchall() == [(50,)]


def test_failed_query_drops_materialized_ctes(db):
    with pytest.raises(ptreedb.Error, match="Did you mean 'amount'"):
        db.sql("WITH s AS (FROM orders) SELECT s.amont FROM outliers(s) JOIN s USING (items)")
    assert db.sql("SELECT table_name FROM information_schema.tables").fetchall() == [("orders",)]
