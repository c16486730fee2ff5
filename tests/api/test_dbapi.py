from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pandas
import polars
import pytest

import ptreedb


@pytest.fixture
def db():
    with ptreedb.connect() as database:
        database.sql("CREATE TABLE t AS SELECT range AS n, 'row ' || range AS label FROM range(5)")
        yield database


def test_fetch_methods_share_one_position(db):
    cursor = db.execute("SELECT n FROM t WHERE n >= ?", [0])
    assert (cursor.fetchone(), cursor.fetchmany(), next(cursor)) == ((0,), [(1,)], (2,))
    assert (cursor.fetchall(), cursor.fetchall(), cursor.fetchone()) == ([(3,), (4,)], [], None)
    assert list(db.execute("FROM range(3000)")) == [(n,) for n in range(3000)]


def test_result_fetchall_is_repeatable(db):
    result = db.sql("SELECT n FROM t WHERE n < 3")
    assert result.fetchone() == (0,)
    assert result.fetchall() == result.fetchall() == [(1,), (2,)]


def test_description_and_rowcount_follow_the_last_statement(db):
    cursor = db.cursor()
    assert (cursor.description, cursor.rowcount) == (None, -1)
    cursor.execute("SELECT n, label AS n, 1.50 AS price, today() AS day, 'a'::BLOB AS bytes FROM t")
    expected = [ptreedb.NUMBER, ptreedb.STRING, ptreedb.NUMBER, ptreedb.DATETIME, ptreedb.BINARY]
    assert [column[1] for column in cursor.description] == expected
    assert cursor.description[0][1] != ptreedb.STRING
    assert (cursor.description[2], cursor.rowcount) == (("price", "DECIMAL(3,2)", None, None, 3, 2, True), 5)
    assert cursor.execute("UPDATE t SET n = 0 WHERE n > 2").rowcount == 2
    assert (cursor.execute("DROP TABLE t").description, cursor.rowcount) == (None, -1)


def test_executemany_is_atomic(db):
    assert db.executemany("INSERT INTO t VALUES (?, ?)", [(5, "a"), (6, None)]).rowcount == 2
    with pytest.raises(ptreedb.ProgrammingError, match="cannot hold 'x'"):
        db.executemany("INSERT INTO t (n) VALUES ($n)", [{"n": 7}, {"n": "x"}])
    assert db.execute("SELECT max(n) FROM t").fetchone() == (6,)


def test_commit_and_rollback_end_an_open_transaction(db):
    for end, expected in (db.rollback, 5), (db.commit, 0):
        db.execute("BEGIN; DELETE FROM t")
        end()
        end()
        assert (len(db["t"]), db.in_transaction) == (expected, False)


def test_cursor_misuse_raises_interface_error(db):
    with db.cursor() as cursor, pytest.raises(ptreedb.InterfaceError, match="no result"):
        cursor.fetchone()
    with pytest.raises(ptreedb.InterfaceError, match="closed"):
        cursor.execute("SELECT 1")


@pytest.mark.filterwarnings("ignore:pandas only supports SQLAlchemy")
def test_pandas_read_sql_matches_df(db):
    frame = pandas.read_sql("FROM t WHERE n > ?", db, params=[1])
    pandas.testing.assert_frame_equal(frame, db.sql("FROM t WHERE n > 1").df())
    assert [len(chunk) for chunk in pandas.read_sql("FROM t", db, chunksize=2)] == [2, 2, 1]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2::UBIGINT + 9223372036854775807::UBIGINT", 2**63 + 1),
        ("sum(7) OVER ()", 1400),
        ("1.50", Decimal("1.50")),
        ("'a'", "a"),
        ("DATE '2024-01-02'", date(2024, 1, 2)),
        ("INTERVAL 90 MINUTE", timedelta(minutes=90)),
        ("[1.5, 2]::DOUBLE[]", [1.5, 2]),
        ("{x: 1, y: 'a'}", {"x": 1, "y": "a"}),
        ("MAP {1: 'a'}", {1: "a"}),
        ("TIMESTAMPTZ '2024-01-02 00:00:00+00'", datetime(2024, 1, 2, tzinfo=UTC)),
    ],
)
def test_polars_read_database_reads_a_column_with_leading_nulls(db, expression, expected):
    frame = polars.read_database(f"SELECT if(range = 199, {expression}, NULL) AS x FROM range(200)", db)
    assert frame["x"].to_list() == [None] * 199 + [expected]


def test_polars_read_database_infers_zoned_and_nested_columns(db):
    frame = polars.read_database("SELECT TIMESTAMPTZ '2024-01-02 00:00:00+00', {x: 1}, [1, 2]::INT[2]", db)
    assert frame.rows() == [(datetime(2024, 1, 2, tzinfo=UTC), {"x": 1}, [1, 2])]


def test_polars_read_database_iterates_batches(db):
    frames = polars.read_database("FROM t", db, iter_batches=True, batch_size=2)
    assert [frame["n"].to_list() for frame in frames] == [[0, 1], [2, 3], [4]]


@pytest.mark.filterwarnings("ignore:pandas only supports SQLAlchemy")
def test_pandas_to_sql_stores_every_digit(db):
    frame = pandas.DataFrame(
        {"n": [2**53 + 1, -1], 'a "REAL"': [0.1, None], "day": pandas.to_datetime(["2024-01-02", None])},
        index=pandas.Index(["a", "b"], name="key"),
    )
    expected = [("a", 2**53 + 1, 0.1, datetime(2024, 1, 2)), ("b", -1, None, None)]
    for mode, repeat_count in ("fail", 1), ("append", 2), ("replace", 1):
        assert frame.to_sql("u", db, if_exists=mode) == 2
        assert db.sql("FROM u").fetchall() == expected * repeat_count
    with pytest.raises(ValueError, match="already exists"):
        frame.to_sql("u", db)
