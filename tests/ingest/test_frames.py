import subprocess
import sys
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ptreedb
from ptreedb import Error
from tests.support.ingest import read_source

TABLE = pa.table(
    {
        "id": [2**63 - 1, None, -(2**63)],
        "x": [0.1, None, 5e-324],
        "price": pa.array([Decimal("1.10"), None, Decimal("-2.25")], pa.decimal128(9, 2)),
        "flag": [True, None, False],
        "day": [date(2024, 3, 2), None, date(1, 1, 1)],
        "seen": [datetime(2024, 3, 2, 1, 2, 3, 4), None, datetime(1960, 1, 1)],
        "text": ["007", None, ""],
    }
)


def write_table_file(write, path):
    write(TABLE, path)
    return path


def write_arrow(table, path):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


SOURCES = {
    "table": lambda _: TABLE,
    "batch": lambda _: TABLE.to_batches()[0],
    "reader": lambda _: TABLE.to_reader(1),
    "pandas": lambda _: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda _: pl.from_arrow(TABLE),
    "lazy": lambda _: pl.from_arrow(TABLE).lazy(),
    "relation": lambda _: duckdb.connect().from_arrow(TABLE),
    "dict": lambda _: TABLE.to_pydict(),
    "records": lambda _: TABLE.to_pylist(),
    "parquet": lambda directory: write_table_file(pq.write_table, directory / "no extension"),
    "arrow": lambda directory: write_table_file(write_arrow, directory / "a.feather"),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_loaded_table_round_trips(kind, tmp_path):
    stored = ptreedb.connect().load("t", SOURCES[kind](tmp_path)).rows().arrow()
    assert stored.select(TABLE.column_names).to_pydict() == TABLE.to_pydict()


@pytest.mark.parametrize(
    "array",
    [
        np.array([[1, 2], [3, 4]]),
        np.asfortranarray([[1, 2], [3, 4]], np.float32),
        np.array([[1, 2], [3, 4]], ">i2"),
        np.array([[1, 0, 2], [3, 0, 4]])[:, ::2],
        np.array([(1, 2), (3, 4)], [("x0", "i1"), ("x1", "f8")]),
        [[1, 2], [3, 4]],
    ],
)
def test_array_columns_are_numbered(array):
    assert read_source(array).columns == {"x0": [1, 3], "x1": [2, 4]}


def test_masked_values_are_null():
    assert read_source(np.ma.masked_equal([[1], [2]], 2)).columns == {"x0": [1, None]}


def test_pandas_dtypes_keep_their_values():
    frame = pd.DataFrame(
        {
            0: [1.5, np.nan],
            "kind": pd.Categorical(["a", None]),
            "count": pd.array([None, 2], "Int8"),
            "mixed": [1, "a"],
            "seen": pd.to_datetime(["2024-03-02", None], utc=True),
            "key": [uuid.UUID(int=1), None],
        },
        pd.Index(["p", "q"], name="name"),
    )
    loaded = read_source(frame)
    assert loaded.columns == {
        "name": ["p", "q"],
        "0": [1.5, None],
        "kind": ["a", None],
        "count": [None, 2],
        "mixed": ["1", "a"],
        "seen": [datetime(2024, 3, 2, tzinfo=UTC), None],
        "key": [str(uuid.UUID(int=1)), None],
    }
    assert "'mixed': kept as text" in loaded.notes


@pytest.mark.parametrize("series", [pd.Series([1, 2], name="a"), pl.Series("a", [1, 2])])
def test_series_is_one_column(series):
    assert read_source(series).columns == {"a": [1, 2]}


def test_duplicate_names_are_renamed():
    loaded = read_source(pd.DataFrame([[1, 2, 3, 4]], columns=["a", "A", "A_1", ""]))
    assert list(loaded.columns) == ["a", "A_2", "A_1", "column4"]
    assert "Renamed 'A' to 'A_2'" in loaded.notes


def test_unnamed_index_is_dropped(tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 3]}, [5, 9, 7])
    frame.to_parquet(tmp_path / "a.parquet")
    assert read_source(frame).columns == read_source(tmp_path / "a.parquet").columns == {"a": [1, 2, 3]}


def test_nulls_and_types_apply_to_frames():
    loaded = read_source(
        {"a": [-200.0, 1.0], "b": ["?", "2"]}, nulls=[-200, "?"], types={"A": "TINYINT", "b": "INT"}
    )
    assert (loaded.columns, loaded.types) == ({"a": [None, 1], "b": [None, 2]}, {"a": "int8", "b": "int32"})


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (np.zeros((2, 2, 2)), {}, "3 dimensions is not a table"),
        (None, {}, "NoneType is not a table"),
        ({}, {}, "no columns"),
        ({"a": 1}, {}, "single value"),
        ({"a": [1], "b": [1, 2]}, {}, "'b' has 2 values, but 'a' has 1"),
        ([[1, 2], [3]], {}, "rows differ in length"),
        (np.zeros((1, 10_001)), {}, "more than 10,000 columns"),
        ({"a": [1.5]}, {"types": {"a": "INT"}}, "'a' does not fit int32"),
        ({"a": [datetime(2024, 1, 1, 5)]}, {"types": {"a": "DATE"}}, "times of day"),
        ({"a": [1]}, {"types": {"a": "INTEGR"}}, "is invalid"),
        ({"amount": [1]}, {"types": {"amont": "INT"}}, "Did you mean 'amount'"),
        ({"a": [1]}, {"header": 0}, "header does not apply"),
    ],
)
def test_invalid_frame_or_option_is_rejected(source, options, message):
    with pytest.raises(Error, match=message):
        read_source(source, **options)


def test_small_sources_import_neither_pandas_nor_duckdb(tmp_path):
    (tmp_path / "a.csv").write_text(
        'Title\nday;x;name\n31.01.2024;1,5 €; a\n01.02.2024;n/a;"b\nc"\n', "utf-8"
    )
    pq.write_table(TABLE, tmp_path / "a.parquet")
    script = """if True:
        import sys, numpy, ptreedb
        for source in ("a.csv", "a.parquet", numpy.eye(3)):
            ptreedb.connect().load("t", source, mode="replace", nulls=-200)
        print({"pandas", "duckdb"} & set(sys.modules))"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "set()\n", process.stderr
