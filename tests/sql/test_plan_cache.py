"""A cached plan returns the same result as a new plan."""

import pytest

import ptreedb
from ptreedb.sql import session


def test_cached_plan_is_reused_with_new_constants(db, monkeypatch):
    sql = "SELECT count(*) FROM orders WHERE items > {} AND city <> '{}'"
    assert db.sql(sql.format(0, "Oslo")).fetchall() == [(3,)]
    monkeypatch.delattr(session, "plan_query")
    assert db.sql(sql.format(1.5, "it''s")).fetchall() == [(4,)]


def test_cached_plan_reads_the_latest_table(db):
    sql = "SELECT sum(items) FROM orders WHERE items > 2"
    assert db.sql(sql).fetchall() == [(43,)]
    db.load("orders", {"city": ["Graz"], "amount": [1.0], "items": [7]}, mode="append")
    assert db.sql(sql).fetchall() == [(50,)]
    db.load("orders", {"items": [2.5]}, mode="replace")
    assert db.sql(sql).fetchall() == [(2.5,)]
    db.drop("orders")
    with pytest.raises(ptreedb.Error, match="Unknown table 'orders'"):
        db.sql(sql)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("SELECT quantile_cont(items, 0.5) FROM orders", "SELECT quantile_cont(items, 1.0) FROM orders"),
        ('SELECT count(*) AS "a 1" FROM orders', 'SELECT count(*) AS "a 2" FROM orders'),
        ("SELECT count(*) FILTER (items > 1) FROM orders", "SELECT count(*) FILTER (items > 2) FROM orders"),
        (
            "SELECT count(*) FROM orders WHERE items > 1",
            f"SELECT count(*) FROM orders WHERE items > {10**40}",
        ),
        (
            "SELECT count(*) FROM orders -- 'a'\nWHERE items > 1",
            "SELECT count(*) FROM orders -- '\nAS o --'\nWHERE items > 2",
        ),
    ],
)
def test_cached_plan_matches_a_new_plan(db, first, second):
    fresh = db.sql(f"SELECT 1; {second}").arrow()  # Multi-statement scripts bypass the plan cache.
    db.sql(first)
    assert db.sql(second).arrow().equals(fresh)
