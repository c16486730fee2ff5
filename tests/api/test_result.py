import datetime as dt
import pickle
import sys
from decimal import Decimal
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest

import ptreedb


def test_frames_preserve_large_integers_and_nulls():
    result = ptreedb.connect().sql("SELECT * FROM (VALUES (9007199254740993, true), (NULL, NULL)) t(n, flag)")
    assert result.df()["n"][0] == 9007199254740993
    assert result.df().isna().sum().tolist() == [1, 1]
    assert result.pl().rows() == result.fetchall() == [(9007199254740993, True), (None, None)]


def test_integer_sum_converts_to_int():
    result = ptreedb.connect().sql("SELECT sum(range) AS total, 1.5 AS exact FROM range(5)")
    assert [type(value) for value in result.fetchall()[0]] == [int, Decimal]
    assert result.df()["total"].dtype == "int64"


def test_missing_package_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(ptreedb.Error, match="pip install polars"):
        ptreedb.Result(pa.table({"x": [1]})).pl()


def test_notebook_html_escapes_markup():
    name, value, note = "<b>name</b>", "<script>alert(1)</script> &amp; $x$", "<i>note</i>"
    page = ptreedb.Result(pa.table({name: [value]}), [note])._repr_html_().replace("<br>", "<br/>")
    assert list(ElementTree.fromstring(page).itertext()) == [name, value, "1 row", note]


def test_result_is_picklable():
    result = ptreedb.outliers({"x": [0, 1, 3, 7, 50]}, top=2)
    copied = pickle.loads(pickle.dumps(result))
    assert (copied.fetchall(), copied.notes) == (result.fetchall(), result.notes)


def test_indexing_returns_a_column_and_iteration_yields_rows():
    result = ptreedb.Result(pa.table({"x": [1.5, None], "name": ["a", "b"]}))
    np.testing.assert_array_equal(result["x"], [1.5, np.nan])
    assert list(result) == [(1.5, "a"), (None, "b")]
    assert ptreedb.connect().load("copy", result).columns == polars.DataFrame(result).columns == ["x", "name"]


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda result: result["amont"], "Did you mean 'amount'"),
        (lambda result: result[0], "fetchall"),
        (lambda result: result.save(None), "must be a file path"),
    ],
)
def test_invalid_call_raises_a_descriptive_error(call, remedy):
    with pytest.raises(ptreedb.Error, match=remedy):
        call(ptreedb.Result(pa.table({"amount": [1]})))


@pytest.mark.parametrize("read", ["df", "fetchall"])
def test_unrepresentable_date_error_names_the_column(read):
    result = ptreedb.connect().sql("SELECT 'infinity'::DATE AS due")
    with pytest.raises(ptreedb.Error, match=r"'due' has .* Python's types cannot hold"):
        getattr(result, read)()


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(10, 0, -2),
        pd.Index(list("abbcd")),
        pd.date_range("2024-01-01", periods=5, name="day"),
        pd.MultiIndex.from_arrays([list("aabbc"), [5, 6, 7, 8, 9]], names=["city", None]),
    ],
)
def test_df_has_the_index_labels_of_the_ranked_frame(index):
    frame = pd.DataFrame({"x": [0, 1, 50, 3, 7]}, index=index)
    top = ptreedb.outliers(frame, k=2, top=1).df()
    assert (top.index.tolist(), top["rowid"].tolist()) == ([index[2]], [2])
    assert top.reset_index()["x"].tolist() == [50]
    assert ptreedb.outliers(frame["x"], k=2).df().index.equals(index)
    assert ptreedb.outliers(frame, k=2, where="x > 0").df()["x"].index.equals(index[1:])


@pytest.mark.parametrize("time_zone", ["PST", "IST", "GMT+2", "+05:30"])
def test_any_time_zone_converts_to_the_same_instant(time_zone):
    instant = dt.datetime(2024, 7, 1, 12, tzinfo=dt.UTC)
    result = ptreedb.Result(pa.table({"t": pa.array([instant]).cast(pa.timestamp("us", time_zone))}))
    assert result.fetchall()[0][0] == result.df()["t"][0] == result.pl()["t"][0] == instant
    assert dt.datetime.fromisoformat(result.to_text().splitlines()[2]) == instant


def test_interval_converts_to_a_polars_duration():
    result = ptreedb.connect().sql(
        "SELECT unnest([INTERVAL '2 days 3 microseconds', INTERVAL 0 DAY, NULL]) AS i"
    )
    assert result.pl()["i"].to_list() == [dt.timedelta(days=2, microseconds=3), dt.timedelta(0), None]


@pytest.mark.parametrize("value", ["INTERVAL 1 MONTH", "[INTERVAL 1 DAY]", "[union_value(n := 2)]"])
def test_polars_conversion_names_an_unsupported_column(value):
    with pytest.raises(ptreedb.QueryError, match=r"'wait'.*VARCHAR"):
        ptreedb.connect().sql(f"SELECT {value} AS wait").pl()


def test_union_converts_to_python_objects():
    result = ptreedb.connect().sql(
        "SELECT unnest([2::UNION(n INT, s TEXT), 'a'::TEXT::UNION(n INT, s TEXT)]) AS u"
    )
    assert result.df()["u"].tolist() == result["u"].tolist() == [2, "a"]


def test_end_of_day_is_not_fetched_as_midnight():
    result = ptreedb.connect().sql("SELECT unnest([TIME '24:00', TIME '00:00'])")
    assert result.fetchall() == [("24:00:00",), (dt.time(0),)]


def test_fetchall_does_not_truncate_nanoseconds():
    with pytest.raises(ptreedb.QueryError, match="arrow"):
        ptreedb.Result(pa.table({"t": pa.array([1], pa.time64("ns"))})).fetchall()


@pytest.mark.parametrize("open_path", [ptreedb.connect, ptreedb.Result(pa.table({"x": [1]})).save])
def test_unusual_paths_work_or_raise_a_query_error(open_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    open_path("~draft.csv")
    assert (tmp_path / "~draft.csv").exists()
    with pytest.raises(ptreedb.QueryError, match="NUL"):
        open_path("a\0.csv")


@pytest.mark.parametrize("convert", [ptreedb.Result.df, ptreedb.Result.pl, lambda result: result["due"]])
@pytest.mark.parametrize(
    "value",
    [
        "'infinity'::TIMESTAMP",
        "'-infinity'::TIMESTAMPTZ",
        "'infinity'::TIMESTAMP_S",
        "'-infinity'::DATE",
        "{t: [NULL, 'infinity'::TIMESTAMP]}",
        "MAP {1: 'infinity'::TIMESTAMP}",
    ],
)
def test_infinite_timestamp_is_not_converted_to_a_year(value, convert):
    db = ptreedb.connect()
    with pytest.raises(ptreedb.QueryError, match="'due' has an infinite date"):
        convert(db.sql(f"SELECT {value} AS due"))
    assert len(convert(db.sql(f"SELECT {value} AS due LIMIT 0"))) == 0


def test_largest_pandas_timestamp_round_trips():
    table = pa.table({"t": pa.array([pd.Timestamp.max], pa.timestamp("ns"))})
    assert ptreedb.Result(table).df()["t"][0] == pd.Timestamp.max
