"""Parquet, Arrow, frames and `types`: conversions that the libraries perform without reporting a loss."""

import subprocess
import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ptreedb
from ptreedb import Error
from ptreedb.ingest import arrow_encodings, open_source
from ptreedb.runtime.threads import ThreadPool
from tests.support.ingest import read_source

NOON = datetime(2024, 1, 2, 12)


@pytest.fixture
def write_parquet(tmp_path):
    def write_files(*columns, **options):
        paths = [tmp_path / f"{index}.parquet" for index in range(len(columns))]
        for column, path in zip(columns, paths, strict=True):
            pq.write_table(pa.table({"x": column}), path, **options)
        return paths

    return write_files


@pytest.mark.parametrize(
    "column",
    [
        pa.array([datetime(9999, 12, 31), None, datetime(1, 1, 1)]),
        pa.array([1, 10**18 + 1], pa.timestamp("ns")),
    ],
)
def test_int96_timestamps_keep_range_and_precision(write_parquet, column):
    paths = write_parquet(column, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_source(paths).table["x"].combine_chunks() == column


def test_int96_timestamps_that_fit_no_unit_are_refused(tmp_path):
    table = pa.table({"a": [datetime(9999, 12, 31)], "b": pa.array([1], pa.timestamp("ns"))})
    pq.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True)
    with pytest.raises(Error, match="INT96"):
        read_source(tmp_path / "a")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([Decimal("12345678.91")], pa.array([1.5], pa.float32()), [12345678.91, 1.5]),
        ([Decimal("19.99")], [1.5], [19.99, 1.5]),
        ([5], [Decimal("1.50")], [5, Decimal("1.50")]),
        ([2**53 + 1], [0.5], [2**53 + 1, Decimal("0.5")]),
        (pa.array([2**64 - 1], pa.uint64()), [-1], [2**64 - 1, -1]),
        (pa.array(["a"]).dictionary_encode(), ["b"], ["a", "b"]),
        (pa.array(["a"], pa.large_string()), pa.array(["b"], pa.string_view()), ["a", "b"]),
        ([date(2024, 1, 1)], [NOON], [datetime(2024, 1, 1), NOON]),
        ([None], [True], [None, True]),
    ],
)
def test_parquet_files_of_different_types_keep_their_values(write_parquet, first, second, expected):
    assert read_source(write_parquet(first, second)).columns == {"x": expected}


def test_types_resolves_conflict_between_parquet_files(write_parquet):
    assert read_source(write_parquet([1], ["a"]), types={"x": "VARCHAR"}).columns == {"x": ["1", "a"]}


def test_parquet_rows_after_an_empty_data_page_are_read(write_parquet):
    (path,) = write_parquet(
        pa.array([1, 2, 3]), use_dictionary=False, compression="none", write_statistics=False
    )
    # Insert a data page of no values (a Thrift PageHeader and an empty list of levels), and extend the chunk.
    empty_page = bytes.fromhex("1500150815082c15001500150615060000") + bytes(4)
    content, size = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0).total_compressed_size

    def encode_size(value):
        return bytes([0x16, 2 * value]) if value < 64 else bytes([0x16, 2 * value & 0x7F | 0x80, value >> 6])

    footer = content[4 + size : -8].replace(encode_size(size), encode_size(size + len(empty_page)))
    path.write_bytes(
        b"PAR1" + empty_page + content[4 : 4 + size] + footer + len(footer).to_bytes(4, "little") + b"PAR1"
    )
    assert read_source(path).columns == {"x": [1, 2, 3]}


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.RangeIndex(101, 105, 2, name="id"), {"id": [101, 103]}),
        (pd.date_range("2024-01-01", periods=2), {"index": [datetime(2024, 1, 1), datetime(2024, 1, 2)]}),
        (pd.Index(["p", "q"]), {"index": ["p", "q"]}),
    ],
)
def test_pandas_index_in_parquet_is_a_column(tmp_path, index, expected):
    pd.DataFrame({"v": [1, 2]}, index).to_parquet(tmp_path / "a.parquet")
    assert read_source(tmp_path / "a.parquet").columns == {"v": [1, 2]} | expected


def test_period_is_read_as_its_start(tmp_path):
    frame = pd.DataFrame(
        {"m": pd.PeriodIndex(["2024-02", None], freq="M"), "h": pd.period_range(NOON, periods=2, freq="h")}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    expected = {"m": [date(2024, 2, 1), None], "h": [NOON, NOON.replace(hour=13)]}
    assert read_source(frame).columns == read_source(tmp_path / "a.parquet").columns == expected
    script = "import ptreedb; print(ptreedb.connect().load('t', 'a.parquet').rows().arrow()['m'][0])"
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "2024-02-01\n", process.stderr  # pandas has not registered its extension type.


def test_partition_values_are_typed(tmp_path):
    columns = {
        "v": [1],
        "day": [date(2024, 1, 1)],
        "rate": [0.5],
        "ok": [True],
        "at": [NOON],
        "version": ["1.10"],
    }
    pq.write_to_dataset(pa.table(columns), tmp_path, partition_cols=list(columns)[1:])
    assert read_source(str(tmp_path / "**/*.parquet")).columns == columns


def test_arrow_stream_is_read(tmp_path):
    table = pa.table({"a": [1, 2]})
    with pa.ipc.new_stream(tmp_path / "a", table.schema) as writer:
        writer.write_table(table, 1)
    assert read_source(tmp_path / "a").table == table


def test_nulls_applies_to_every_layout(tmp_path):
    pl.DataFrame({"c": pl.Series(["a", "2"], dtype=pl.Categorical), "s": ["a", "2"]}).write_ipc(
        tmp_path / "a"
    )
    assert read_source(tmp_path / "a", nulls=2).columns == {"c": ["a", None], "s": ["a", None]}
    columns = {
        "half": np.array([1, 2], "f2"),
        "small": pa.array([1, 2], pa.decimal32(3, 1)),
        "runs": pa.RunEndEncodedArray.from_arrays([2, 4], [1, 2])[1:3],
    }
    assert read_source(columns, nulls=2).columns == {name: [1, None] for name in columns}


@pytest.mark.parametrize("encode", [pa.Array.dictionary_encode, lambda texts: texts.cast(pa.large_string())])
def test_decoded_text_is_split_into_bounded_batches(monkeypatch, encode):
    monkeypatch.setattr(arrow_encodings, "MAX_TEXT_BYTES", 1000)
    texts = ["a" * 300, "b" * 300, None] * 10
    with open_source(pa.table({"x": encode(pa.array(texts))}), ThreadPool(1)) as source:
        batches = [batch["x"].to_pylist() for batch in source.batches]
    assert [text for batch in batches for text in batch] == texts
    assert max(len("".join(filter(None, batch))) for batch in batches) <= 1000


@pytest.mark.parametrize(
    "values",
    [
        [NOON, 45322],
        [NOON.date(), 45322],
        [NOON.replace(tzinfo=UTC), NOON],
        [time(12, tzinfo=UTC)],
        [1.5, True],
        ["a", b"b"],
        [10**40, 1],
    ],
)
def test_objects_without_common_type_are_text(values):
    for source in {"x": values}, pd.DataFrame({"x": pd.Series(values, dtype=object)}):
        loaded = read_source(source)
        assert loaded.columns == {"x": list(map(str, values))}
        assert "kept as text" in loaded.notes


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([date(2024, 1, 1), NOON], [datetime(2024, 1, 1), NOON]),
        ([pd.Timestamp(NOON), pd.NaT], [NOON, None]),
        ([pd.Timestamp(1)], [pd.Timestamp(1)]),
        ([1, pd.NA], [1, None]),
        (["a", float("nan")], ["a", None]),
        ([2**64, -1], [2**64, -1]),
        ([np.float32(0.5), 0.1], [0.5, 0.1]),
        ([Decimal("1.5"), Decimal("Infinity")], [1.5, float("inf")]),
        (pd.Series(np.array([1.5, np.nan], ">f8")), [1.5, None]),
        (np.array([NOON, "NaT"], "M8[m]"), [NOON, None]),
        (np.array([NOON], "M8[10s]"), [NOON]),
        (pd.Series(np.array([NOON, "NaT"], "M8[s]")), [NOON, None]),
        (np.array(["2024-02"], "M8[M]"), [date(2024, 2, 1)]),
        (pd.Series(pd.cut([1, 9], [0, 5])), ["(0, 5]", None]),
        (pl.Series([1, None], dtype=pl.UInt128), [1, None]),
        (pl.Series([2**127 - 1], dtype=pl.Int128), [str(2**127 - 1)]),
    ],
)
def test_frame_column_keeps_its_values(values, expected):
    assert read_source({"x": values}).columns == {"x": expected}


def test_dict_of_dicts_gives_values_by_label():
    assert read_source({"a": {0: 10, 1: 20}, "b": {1: 2, 0: 1}}).columns == {"a": [10, 20], "b": [1, 2]}
    assert read_source({"a": {"p": 1}, "b": {"q": 2}}).columns == {
        "index": ["p", "q"],
        "a": [1, None],
        "b": [None, 2],
    }


def test_dask_frame_keeps_its_names():
    columns = {"a": [1, 2], "b": [0.5, 1.5]}
    assert read_source(dd.from_pandas(pd.DataFrame(columns), npartitions=2)).columns == columns


@pytest.mark.parametrize(
    "source",
    [
        {"a": {1, 2}},
        {"a": np.eye(2)},
        {"a": np.array(1)},
        {"\ud800": [1]},
        [np.eye(2), np.ones((2, 3))],
        pl.LazyFrame({"a": ["x"]}).cast(pl.Int8),
        {"a": pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])},
    ],
    ids=range(7),
)
def test_unusable_frame_raises_ptreedb_error(source):
    with pytest.raises(Error):
        ptreedb.connect().load("t", source)


@pytest.mark.parametrize(
    ("value", "type_"),
    [
        (2.6789, "DECIMAL(10,2)"),
        (1e300, "FLOAT"),
        (16777217.0, "FLOAT"),
        ("1e400", "DOUBLE"),
        (5, "BOOLEAN"),
        (1700000000, "TIMESTAMP"),
        (NOON, "TIME"),
        (Decimal("12345678901234567.89"), "DOUBLE"),
    ],
)
def test_types_refuses_lossy_cast(value, type_):
    with pytest.raises(Error, match="'x' does not fit"):
        read_source({"x": [None, value]}, types={"x": type_})


@pytest.mark.parametrize(
    ("text", "type_"), [("1e300", "FLOAT"), ("16777217", "FLOAT"), ("9007199254740993", "DOUBLE")]
)
def test_types_refuses_lossy_float_in_text(read_text, text, type_):
    with pytest.raises(Error, match="'x' does not fit"):
        read_text(f"x\n1.5\n{text}\n", types={"x": type_})


@pytest.mark.parametrize(
    ("value", "type_", "expected"),
    [
        (Decimal("19.99"), "DOUBLE", 19.99),
        (19.99, "DECIMAL(10,2)", Decimal("19.99")),
        (5, "DECIMAL(10,2)", 5),
        (0.1, "FLOAT", float(np.float32(0.1))),
        (1e18, "BIGINT", 10**18),
        (10**18, "DOUBLE", 1e18),
        (1, "BOOLEAN", True),
        (date(2024, 1, 1), "TIMESTAMP", datetime(2024, 1, 1)),
    ],
)
def test_types_performs_exact_cast(value, type_, expected):
    assert read_source({"x": [None, value]}, types={"x": type_}).columns == {"x": [None, expected]}
