import datetime as dt
import json
import subprocess
import sys
from decimal import Decimal

import duckdb
import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import csv

import ptreedb
from ptreedb.output.writers import WRITERS

EVERY_TYPE = """
    SELECT 9223372036854775807 AS big, 0.1::FLOAT AS single, 1e-300 AS tiny, 12.50 AS price, true AS flag,
        'a "b",\nü' AS "100% text", DATE '2024-02-29' AS day, TIME '01:02:03.5' AS time,
        TIMESTAMP '2024-02-29 01:02:03' AS moment, TIMESTAMPTZ '2024-02-29 01:02:03+02' AS zoned
    UNION ALL BY NAME SELECT NULL AS big
"""


def save_columns(tmp_path, extension, **columns):
    path = tmp_path / f"rows{extension}"
    ptreedb.Result(pa.table(columns)).save(path, escape_formulas=False)
    return path


@pytest.mark.parametrize("extension", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
def test_duckdb_reads_back_the_same_values(extension, tmp_path):
    ptreedb.connect().sql(EVERY_TYPE).save(path := tmp_path / f"rows{extension}")
    with duckdb.connect() as duck:
        duck.execute(f"CREATE TABLE written AS {EVERY_TYPE}; CREATE TABLE read AS FROM written LIMIT 0")
        duck.execute(f"COPY read FROM '{path}' {'(ARRAY true)' if extension == '.json' else ''}")
        assert duck.table("read").to_arrow_table() == duck.table("written").to_arrow_table()


@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("limit", [0, 1])
def test_any_result_can_be_saved(extension, limit, tmp_path):
    query = "SELECT 1 a, 2 a, [1, NULL] l, {x: DATE '2024-01-01'} s, INTERVAL 3 DAY i, NULL n, 'a'::BLOB b"
    query += ", union_value(n := 2) u, [INTERVAL 1 DAY] li, ['infinity'::DATE] ld"
    ptreedb.connect().sql(f"{query}, 'x'::ENUM('x') e LIMIT {limit}").save(tmp_path / f"rows{extension}")
    assert [path.name for path in tmp_path.iterdir()] == [f"rows{extension}"]


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.none() | st.text(), st.none() | st.floats(allow_nan=False, allow_infinity=False)))
)
def test_csv_and_json_round_trip_text_and_floats(tmp_path_factory, rows):
    directory = tmp_path_factory.getbasetemp()
    schema = pa.schema({"text": pa.string(), "x": pa.float64()})
    table = pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)
    columns = dict(zip(schema.names, table.columns, strict=True))
    assert (
        json.loads(save_columns(directory, ".json", **columns).read_bytes(), parse_int=float)
        == table.to_pylist()
    )
    options = csv.ConvertOptions(
        column_types=schema, null_values=[""], strings_can_be_null=True, quoted_strings_can_be_null=False
    )
    parse = csv.ParseOptions(newlines_in_values=True)
    assert csv.read_csv(save_columns(directory, ".csv", **columns), None, parse, options) == table


@pytest.mark.parametrize("extension", [".csv", ".json", ".jsonl", ".parquet"])
def test_multiple_batches_are_all_written(extension, tmp_path):
    column = pa.chunked_array([range(70_000), [], range(70_000, 70_005)], pa.int64())
    assert duckdb.sql(f"FROM '{save_columns(tmp_path, extension, x=column)}'").to_arrow_table()["x"] == column


def test_csv_quoting_is_minimal(tmp_path):
    path = save_columns(
        tmp_path, ".csv", **{"a b": ["plain", "", None, 'x"y', "x\ny"], "c,d": [1.5, 2, None, 4, 5]}
    )
    assert path.read_bytes() == b'a b,"c,d"\nplain,1.5\n"",2\n,\n"x""y",4\n"x\ny",5\n'


def test_json_writes_non_finite_numbers_as_strings(tmp_path):
    path = save_columns(tmp_path, ".json", x=[float("nan"), float("-inf"), None])
    assert json.loads(path.read_text()) == [{"x": "NaN"}, {"x": "-Infinity"}, {"x": None}]


def test_infinite_dates_and_end_of_day_are_written_as_text(tmp_path):
    query = (
        "SELECT 'infinity'::DATE a, '-infinity'::TIMESTAMPTZ b, TIME '24:00' c, {x: ['nan'::DOUBLE, 1.5]} d"
    )
    result, temporal_texts = ptreedb.connect().sql(query), ["infinity", "-infinity", "24:00:00"]
    result.save(tmp_path / "a.jsonl")
    assert list(json.loads((tmp_path / "a.jsonl").read_text()).values()) == [
        *temporal_texts,
        {"x": ["NaN", 1.5]},
    ]
    result.save(tmp_path / "a.xlsx")
    assert [cell.value for cell in openpyxl.load_workbook(tmp_path / "a.xlsx").active[2]][
        :3
    ] == temporal_texts


def test_xlsx_text_is_never_a_formula_or_link(tmp_path):
    texts = ["=1+1", "{=A1}", "+1", "@SUM(1)", "http://example.com", "007", "<r><t>x</t></r>", "<r>&</r>"]
    [cells] = openpyxl.load_workbook(save_columns(tmp_path, ".xlsx", **{"=name": texts})).active.columns
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [
        (text, "s", None) for text in ["=name", *texts]
    ]


def test_xlsx_uses_native_types_only_if_lossless(tmp_path):
    path = save_columns(
        tmp_path,
        ".xlsx",
        count=[10**14 + 1, 10**17 + 1],
        price=[Decimal("1.25"), None],
        x=[0.5, float("inf")],
        day=[dt.date(2024, 2, 29), dt.date(1850, 1, 1)],
    )
    assert list(openpyxl.load_workbook(path).active.values)[1:] == [
        (10**14 + 1, 1.25, 0.5, dt.datetime(2024, 2, 29)),
        ("100000000000000001", None, "inf", "1850-01-01"),
    ]


@pytest.mark.parametrize("column", [pa.array(["x" * 40_000]), pa.array(["😀" * 20_000]), pa.nulls(1 << 20)])
def test_failed_save_preserves_the_existing_file(column, tmp_path):
    before = save_columns(tmp_path, ".xlsx", a=[1]).read_bytes()
    with pytest.raises(ptreedb.Error, match=r"\.parquet or \.csv"):
        save_columns(tmp_path, ".xlsx", a=column)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_save_preserves_file_permissions(tmp_path):
    save_columns(tmp_path, ".csv", a=[1]).chmod(0o600)
    assert save_columns(tmp_path, ".csv", a=[2]).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("extension", "delimiter"), [(".csv", ","), (".TSV", "\t")])
def test_save_escapes_formulas_and_counts_them(extension, delimiter, tmp_path):
    formulas = ["=1+1", "+47 22", "-A1", "@SUM(1)", "\t1", "\r=1", " =1", '=A("b,c")', "\uff1d1"]
    texts = [*formulas, "a=b", "'quoted", "", None]
    table = pa.table({"=name": texts, "label": pa.array(texts).dictionary_encode(), "x": [-1.5] * len(texts)})
    result, path = ptreedb.Result(table), tmp_path / f"rows{extension}"
    result.save(path)
    result.save(path)
    expected = [*(f"'{text}" for text in formulas), "a=b", "'quoted", "", ""]
    actual = csv.read_csv(path, parse_options=csv.ParseOptions(delimiter=delimiter, newlines_in_values=True))
    assert actual.to_pydict() == {"'=name": expected, "label": expected, "x": [-1.5] * len(texts)}
    [note] = result.notes
    assert "19 cells" in note


def test_xlsx_round_trips_every_double(tmp_path):
    values = [index / 997 for index in range(1000)] + [sys.float_info.max, -sys.float_info.min, 1e22]
    path = save_columns(tmp_path, ".xlsx", x=values)
    assert [value for (value,) in openpyxl.load_workbook(path).active.values][1:] == values


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (dt.time(23, 59, 59, 999000), dt.time(23, 59, 59, 999000)),
        (dt.time(23, 59, 59, 999900), "23:59:59.999900"),
        (dt.datetime.max, "9999-12-31 23:59:59.999999"),
        (dt.datetime(9999, 12, 31, 23, 59, 59, 999000), dt.datetime(9999, 12, 31, 23, 59, 59, 999000)),
        (pa.scalar(1, pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
        (Decimal("1.000000000000000000000000000001"), "1.000000000000000000000000000001"),
        (123456789012345000, "123456789012345000"),
    ],
)
def test_xlsx_stores_text_where_excel_would_round(value, expected, tmp_path):
    assert openpyxl.load_workbook(save_columns(tmp_path, ".xlsx", x=[value])).active["A2"].value == expected


def test_xlsx_loads_back_with_the_same_times(tmp_path):
    times = [dt.datetime(2024, 2, 29, 1, 2, 3, microsecond) for microsecond in (0, 1000, 999000, 999999)]
    columns = {"timestamp": times, "time": [value.time() for value in times]}
    table = ptreedb.connect().load("t", save_columns(tmp_path, ".xlsx", **columns))
    assert table.rows().arrow().to_pydict() == columns


def test_xlsx_on_a_full_disk_is_one_clear_error(tmp_path):
    script = """
import resource, pyarrow as pa, ptreedb
for row_count in 1, 5000:
    result = ptreedb.Result(pa.table({"x": [index / 7 for index in range(row_count)]}))
    for byte_limit in 100, 4000:
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_limit, resource.RLIM_INFINITY))
        try:
            result.save("rows.xlsx")
        except ptreedb.Error as error:
            print(error)
"""
    process = subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.stdout.count("cannot be written: File too large"), process.stderr) == (4, "")
    assert list(tmp_path.iterdir()) == []


def test_nested_infinite_dates_are_printed_and_saved(tmp_path):
    result = ptreedb.connect().sql(
        "SELECT [['infinity'::DATE, NULL], NULL, []] a, {t: TIME '24:00'} b, MAP {1: '-infinity'::DATE} c, "
        "union_value(d := 'infinity'::DATE) d UNION ALL SELECT NULL, NULL, NULL, NULL"
    )
    result.save(path := tmp_path / "rows.json")
    assert json.loads(path.read_text()) == [
        {
            "a": [["infinity", None], None, []],
            "b": {"t": "24:00:00"},
            "c": [[1, "-infinity"]],
            "d": "infinity",
        },
        dict.fromkeys("abcd"),
    ]
    assert "[['infinity', None], None, []]" in result.to_text()


def test_interval_text_keeps_every_digit(tmp_path):
    interval = pa.MonthDayNano([1, 0, 4_000_000_000_000_001_000])
    assert (
        save_columns(tmp_path, ".csv", i=[interval]).read_text() == "i\n1 months 4000000000.000001 seconds\n"
    )
