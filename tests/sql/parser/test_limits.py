import pytest

import ptreedb
from ptreedb.sql.parser.script import MAX_NESTING_DEPTH

NESTINGS = {
    "brackets": lambda n: f"SELECT count(*) FROM orders WHERE {'(' * n}items > 2{')' * n}",
    "negations": lambda n: f"SELECT count(*) FROM orders WHERE {'NOT (' * n}items > 2{')' * n}",
    "subqueries": lambda n: f"SELECT count(*) FROM {'(FROM ' * n}orders{')' * n} WHERE items > 2",
    "calls": lambda n: f"SELECT count(*) FROM orders WHERE {'abs(' * n}items{')' * n} > 2",
    "alternating": lambda n: (
        f"SELECT count(*) FROM orders WHERE {'items > 2 AND (items > 90 OR (' * (n // 2)}true{')' * n}"
    ),
}
CHAINS = {
    "sums": lambda n: f"SELECT count(*) FROM orders WHERE items{' + 0' * n} > 2",
    "nots": lambda n: f"SELECT count(*) FROM orders WHERE {'NOT ' * n}items > 2",
    "casts": lambda n: f"SELECT count(*) FROM orders WHERE items{'::INT' * n} > 2",
}


@pytest.mark.parametrize("kind", NESTINGS | CHAINS)
def test_nesting_beyond_the_limit_is_rejected(db, kind):
    statement = (NESTINGS | CHAINS)[kind]
    assert db.sql(statement(MAX_NESTING_DEPTH)).fetchall() == [(2,)]
    with pytest.raises(ptreedb.Error, match="nested too deeply"):
        db.sql(statement(MAX_NESTING_DEPTH + 2 if kind in NESTINGS else 20_000))


def test_long_lists_and_chains_are_not_nesting(db):
    values = range(3, 3000)
    for condition in (f"items IN {tuple(values)}", " OR ".join(f"items = {value}" for value in values)):
        assert db.sql(f"SELECT count(*) FROM orders WHERE {condition}").fetchall() == [(2,)]
