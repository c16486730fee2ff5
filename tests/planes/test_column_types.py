"""Durations, intervals, binary data and nested types through the public interface: load, query, save, score."""

import datetime as dt
import json
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ptreedb

ROWS = [
    {
        "id": 0,
        "wait": dt.timedelta(days=3, microseconds=5),
        "blob": b"\0\xff",
        "tags": ["a", None],
        "address": {"lat": 1.5, "lines": ["x"]},
        "counts": [("a", 1), ("b", None)],
        "vector": [0.5, 1.0],
    },
    {
        "id": 1,
        "wait": -dt.timedelta(seconds=90),
        "blob": b"",
        "tags": [],
        "address": {"lat": None, "lines": None},
        "counts": [],
        "vector": [None, 2.0],
    },
    {"id": 2, **dict.fromkeys(["wait", "blob", "tags", "address", "counts", "vector"])},
]
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "wait": pa.duration("us"),
        "blob": pa.binary(),
        "tags": pa.list_(pa.string()),
        "address": pa.struct({"lat": pa.float64(), "lines": pa.list_(pa.string())}),
        "counts": pa.map_(pa.string(), pa.int64()),
        "vector": pa.list_(pa.float32(), 2),
    }
)
TABLE = pa.Table.from_pylist(ROWS, SCHEMA)


@pytest.fixture
def database():
    with ptreedb.connect() as database:
        database.load("t", TABLE)
        yield database


@pytest.mark.parametrize("source_kind", ["arrow", "parquet", "pandas", "polars", "duckdb"])
def test_every_source_round_trips_through_a_directory(source_kind, tmp_path):
    pq.write_table(TABLE, tmp_path / "t.parquet")
    source = {
        "arrow": lambda: TABLE,
        "parquet": lambda: tmp_path / "t.parquet",
        "pandas": lambda: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
        "polars": lambda: pl.from_arrow(TABLE),
        "duckdb": lambda: duckdb.from_arrow(TABLE),
    }[source_kind]()
    with ptreedb.connect(tmp_path / "db") as database:
        assert database.load("t", source).notes == []
    with ptreedb.connect(tmp_path / "db", read_only=True) as database:
        expected = duckdb.from_arrow(TABLE).to_arrow_table() if source_kind == "duckdb" else TABLE
        assert database["t"].rows().arrow().to_pylist() == expected.to_pylist()


def test_pandas_object_columns_load_as_nested_types():
    frame = pd.DataFrame(
        {
            "wait": pd.to_timedelta([1, None]),
            "vector": [np.array([1, 2], np.float32), None],
            "address": [{"lat": 1.5}, np.nan],
            "blob": [b"\xff", None],
        }
    )
    table = ptreedb.connect().load("t", frame).rows().arrow()
    assert table.to_pylist()[0] == {
        "wait": pd.Timedelta(1),
        "vector": [1, 2],
        "address": {"lat": 1.5},
        "blob": b"\xff",
    }
    assert set(table.to_pylist()[1].values()) == {None}


IDENTIFIER = uuid.UUID(int=5)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([[1], None, [2, 3]], pa.list_view(pa.int8()))[1:], [None, [2, 3]]),
        (pa.array([["a", None]], pa.large_list(pa.string_view())), [["a", None]]),
        (pa.array([["a", "a"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))), [["a", "a"]]),
        (
            pa.StructArray.from_arrays([pa.array([IDENTIFIER.bytes], pa.uuid())], ["u"]),
            [{"u": str(IDENTIFIER)}],
        ),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2), np.float16)), [[1, 1]]),
        (pa.array([b"ab", None], pa.binary(2)), [b"ab", None]),
        (pa.array([b"ab", None], pa.binary_view()), [b"ab", None]),
    ],
)
def test_nested_memory_layouts_load_as_their_value_type(values, expected):
    assert ptreedb.connect().load("t", {"x": values}).rows().arrow()["x"].to_pylist() == expected


def test_parquet_intervals_load_as_intervals(tmp_path):
    relation = duckdb.sql("FROM (VALUES (INTERVAL '1 month 2 days 3.5 seconds'), (NULL)) AS t (x)")
    relation.write_parquet(str(tmp_path / "t.parquet"))
    assert ptreedb.connect().load("t", tmp_path / "t.parquet").rows().arrow() == relation.to_arrow_table()


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM t ORDER BY id",
        "SELECT address.lat, tags[1], counts['a'], len(vector), epoch(wait) FROM t ORDER BY id",
        "SELECT id FROM t WHERE address.lat > 1 OR wait < INTERVAL 1 HOUR ORDER BY id",
        "SELECT id FROM t WHERE tags IS NULL AND blob IS NULL",
        "SELECT id FROM t WHERE tags = [] AND blob = ''",
        "SELECT count(tags), count(address), min(wait), max(blob), max(tags), avg(wait), median(wait) FROM t",
        "SELECT address, count(*) FROM t GROUP BY ALL ORDER BY ALL",
        "SELECT blob, count(*) FROM t GROUP BY ALL ORDER BY ALL",
        "SELECT wait, count(*) FROM t GROUP BY ALL ORDER BY ALL",
    ],
)
def test_queries_match_duckdb(database, sql):
    connection = duckdb.connect()
    connection.from_arrow(TABLE).create("t")
    expected = connection.sql(sql).to_arrow_table()
    assert database.sql(sql).arrow().columns == expected.columns


def test_writes_match_duckdb():
    database, connection = ptreedb.connect(), duckdb.connect()
    for sql in [
        "CREATE TABLE u (a DOUBLE[], s STRUCT(x INT, y TEXT), m MAP(TEXT, INT), b BLOB, i INTERVAL, v FLOAT[2])",
        "INSERT INTO u VALUES ([1, 2.5], {'x': 1, 'y': 'a'}, MAP {'k': 1}, '\\xFF', INTERVAL 1 MONTH, [1, 2])",
        "INSERT INTO u VALUES ([], NULL, MAP {}, NULL, '36 hours', NULL)",
        "INSERT INTO u VALUES (NULL, {'x': NULL, 'y': 'b'}, NULL, '', NULL, [0.1, 3])",
        "INSERT INTO u SELECT * FROM u",
        "DELETE FROM u WHERE s.x = 1 AND rowid > 0",
        "CREATE TABLE w AS FROM u",
    ]:
        database.sql(sql)
        connection.execute(sql)
    database.sql("VACUUM")
    for name in "u", "w":
        assert (
            database[name].rows().arrow().to_pylist() == connection.table(name).to_arrow_table().to_pylist()
        )


def test_insert_keeps_a_duration_column(database):
    database.sql("INSERT INTO t SELECT * FROM t")
    assert database["t"].rows().arrow() == pa.concat_tables([TABLE, TABLE])


def test_append_rejects_a_value_that_the_nested_type_cannot_hold(database):
    rows = TABLE.set_column(3, "tags", pa.array([[1], None, None]))
    with pytest.raises(ptreedb.LoadError, match=r"'tags'.*\[1\]"):
        database.load("t", rows, mode="append")
    assert len(database["t"]) == 3


def test_results_print_and_save(database, tmp_path):
    result = database["t"].rows()
    assert "72:00:00.000005" in result.to_text()
    assert database["t"].describe().arrow()["min"].to_pylist()[1:4] == ["-00:01:30", "", "NULL"]
    for suffix in "parquet", "jsonl", "csv", "xlsx":
        result.save(tmp_path / f"t.{suffix}")
    assert pq.read_table(tmp_path / "t.parquet").to_pylist() == ROWS
    first = json.loads((tmp_path / "t.jsonl").read_text().splitlines()[0])
    assert (first["wait"], first["address"], first["vector"]) == (
        "72:00:00.000005",
        ROWS[0]["address"],
        [0.5, 1],
    )
    assert result.df()["wait"][1] == ROWS[1]["wait"]
    assert result.pl()["tags"].to_list() == [row["tags"] for row in ROWS]


@pytest.fixture(scope="module")
def trips():
    """Row 7 is an outlier in each of `wait`, `span` and `address.lat`."""
    random = np.random.default_rng(0)
    seconds = np.where(np.arange(200) == 7, 100_000, random.integers(100, 200, 200))
    columns = {
        "x": random.normal(size=200),
        "wait": pa.array(seconds, pa.duration("s")),
        "span": pa.array([(0, 0, value * 10**9) for value in seconds.tolist()], pa.month_day_nano_interval()),
        "address": [{"lat": float(value), "city": "ab"[row % 2]} for row, value in enumerate(seconds)],
        "tags": [[row] for row in range(200)],
        "blob": [b"\xff"] * 200,
    }
    return ptreedb.connect().load("trips", columns)


@pytest.mark.parametrize(
    ("name", "value"), [("wait", "27:46:40"), ("span", "27:46:40"), ("address.lat", "100000")]
)
def test_timespans_and_struct_fields_are_features(trips, name, value, tmp_path):
    options = {"method": "knn", "k": 1, "scale": "none", "columns": [name], "top": 1}
    result = trips.outliers(**options, per=["address.city"])
    [row] = result.arrow().to_pylist()
    assert (row["rowid"], row["tags"]) == (7, [7])
    assert row["why"].startswith(f"{name} {value},")
    assert row["outlier_score"] == pytest.approx(99_801, abs=5)  # In seconds.
    trips.outliers(**options | {"columns": ["x", name]}).report(tmp_path / "report.html")
    assert name in (tmp_path / "report.html").read_text()


def test_nested_and_binary_columns_are_no_default_features(trips):
    notes = trips.outliers(method="knn", exclude=["blob"]).notes
    assert "Measured on x." in notes
    assert any("tags (a list" in note for note in notes)
    assert not any("blob" in note for note in notes)


@pytest.mark.parametrize(
    "options", [{"columns": ["tags"]}, {"columns": ["blob"]}, {"columns": ["address"]}, {"per": ["span"]}]
)
def test_unmeasurable_column_is_rejected_by_name(trips, options):
    with pytest.raises(ptreedb.QueryError, match="does not support"):
        trips.outliers(method="knn", **options)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("['10:00:00+01'::TIMETZ]", ["10:00:00+01"]),
        (
            "{'a b': MAP {1: '101'::BIT}, 'n': NULL, 'e': 'x'::ENUM('x')}",
            {"a b": [(1, "101")], "n": None, "e": "x"},
        ),
        ("[row(12::BIGNUM, 2)]::TUPLE(BIGNUM, INT)[1]", [{"element1": "12", "element2": 2}]),
    ],
)
def test_nested_duckdb_types_that_arrow_lacks_keep_their_value(sql, expected):
    database = ptreedb.connect()
    database.sql(f"CREATE TABLE t AS SELECT {sql} AS x")
    assert database["t"].rows().arrow()["x"].to_pylist() == [expected]


def test_nested_uhugeint_does_not_overflow():
    with pytest.raises(ptreedb.Error, match="DECIMAL"):
        ptreedb.connect().sql(f"CREATE TABLE t AS SELECT [{2**128 - 1}::UHUGEINT] AS x")


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            [[dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 5)]],
            [[dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, 5)]],
        ),
        ([[dt.date(2020, 1, 1), 5]], ["[datetime.date(2020, 1, 1), 5]"]),
        ([[1.5, True]], ["[1.5, True]"]),
        ([["a", b"b"]], ["['a', b'b']"]),
        ([CYCLE], ["[[...]]"]),
        ([{"a": pd.Timestamp(1)}, {}, None], [{"a": pd.Timestamp(1)}, {"a": None}, None]),
        ([{1: [2]}, None, {}], [[(1, [2])], None, []]),
        ([{None: 1}], ["{None: 1}"]),
        ([{}], [[]]),
        ([np.eye(2), None], [[[1, 0], [0, 1]], None]),
        ([pd.Timedelta(1), np.timedelta64("NaT", "s")], [pd.Timedelta(1), None]),
        (np.array([2, "NaT"], "m8[D]"), [dt.timedelta(days=2), None]),
    ],
)
def test_nested_python_objects_are_never_coerced(values, expected):
    assert ptreedb.connect().load("t", {"x": values}).rows().arrow()["x"].to_pylist() == expected


def test_unsupported_column_passes_through_as_text_and_can_be_excluded():
    table = pa.table({"x": [1, 2, 9], "wide": pa.array([10**45, None, 1], pa.decimal256(50, 0))})
    result = ptreedb.outliers(table, method="knn", k=1, exclude=["wide"])
    assert result.arrow()["wide"].to_pylist() == [str(10**45), None, "1"]
    with pytest.raises(ptreedb.LoadError, match="cannot be stored"):
        ptreedb.outliers(table, method="knn", k=1, columns=["wide"])
    subquery = "SELECT range AS x, union_value(a := x) AS u FROM range(3)"
    sql = f"FROM outliers(({subquery}), exclude => ['u'], method => 'knn', k => 1)"
    assert ptreedb.connect().sql(sql).arrow()["u"].to_pylist() == ["0", "1", "2"]
