"""ORDER BY ... LIMIT on a table that is large enough for the limit to become a filter."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import ptreedb

ROW_COUNT = 140_000


@pytest.fixture(scope="module")
def engines():
    rng = np.random.default_rng(0)
    table = pa.table(
        {
            "id": np.arange(ROW_COUNT),
            "x": pa.array(
                np.where(rng.random(ROW_COUNT) < 1e-4, np.nan, rng.normal(size=ROW_COUNT)),
                mask=rng.random(ROW_COUNT) < 0.1,
            ),
            "n": rng.geometric(0.5, ROW_COUNT),
            "rare": pa.array(rng.integers(9, size=ROW_COUNT), mask=np.arange(ROW_COUNT) > 3),
        }
    )
    db, reference = ptreedb.connect(), duckdb.connect()
    db.sql("CREATE TABLE t AS FROM source(?)", [table])
    reference.from_arrow(table).create("t")
    return db, reference


@pytest.mark.parametrize(
    ("clauses", "is_pushed_down"),
    [
        ("id FROM t ORDER BY x DESC, id LIMIT 30", True),
        ("id FROM t ORDER BY x LIMIT 5 OFFSET 7", True),
        ("id FROM t WHERE n BETWEEN 3 - 1 AND 3 + -1 ORDER BY x LIMIT 5", True),
        ("id FROM t ORDER BY n, id DESC LIMIT 5", True),
        ("id FROM t ORDER BY rare DESC, id LIMIT 6", True),
        ("id FROM t ORDER BY x NULLS FIRST, id LIMIT 5", False),
        ("id FROM t WHERE n = 2 AND id % 7 = 0 ORDER BY x LIMIT 5", False),
        ("id, -x AS x FROM t ORDER BY x LIMIT 5", False),
        ("id FROM (SELECT * REPLACE (-x AS x) FROM t) ORDER BY x LIMIT 5", False),
        ("count(*) OVER () FROM t ORDER BY x LIMIT 5", False),
        ("DISTINCT n FROM t ORDER BY n LIMIT 5", False),
        ("t.id FROM t JOIN range(9) ON id = range ORDER BY x, id LIMIT 5", False),
        ("id FROM t ORDER BY x LIMIT 1%", False),
        ("quantile_disc(x, 0.3), median(n), quantile_cont(id, 0.999) FROM t WHERE n < 9", False),
    ],
)
def test_limit_returns_the_rows_of_duckdb(engines, clauses, is_pushed_down):
    db, reference = engines
    assert db.sql(f"SELECT {clauses}").fetchall() == reference.sql(f"SELECT {clauses}").fetchall()
    assert ("LIMIT as a filter" in "".join(db.sql(f"EXPLAIN SELECT {clauses}")["plan"])) == is_pushed_down
