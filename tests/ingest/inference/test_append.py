"""Appending delimited text reads each column as the type that the table stores."""

from datetime import date, timedelta
from decimal import Decimal

import pandas as pd
import pytest

import ptreedb


@pytest.fixture
def db():
    return ptreedb.connect()


@pytest.fixture
def append_cells(db, tmp_path):
    def append_cells(cells, separator=",", **options):
        rows = [("id", "x"), *enumerate(cells)]
        (tmp_path / "day.csv").write_text("".join(f"{key}{separator}{cell}\n" for key, cell in rows))
        table = db.load("t", tmp_path / "day.csv", mode="append", **options)
        return table.rows().arrow()["x"].to_pylist()

    return append_cells


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (["20.5"], ["NA", "n/a"], [20.5, None, None]),
        (["NA", "NA"], ["20.5"], [None, None, 20.5]),
        (["-"], ["2024-01-31"], [None, date(2024, 1, 31)]),
        (["2024-01-31"], ["NULL"], [date(2024, 1, 31), None]),
        (["true"], ["no", "1", "NA"], [True, False, True, None]),
        (["12"], ["1.234"], [12, 1.234]),
        (["$5"], ["$6.50"], [5, 6.5]),
        (["5%"], ["6%"], [5, 6]),
        (["5 kg"], ["6 kg"], [5, 6]),
        (["5 kg"], ["6"], [5, 6]),
        (["5 DR", "6 CR"], ["7 CR"], [-5, 6, 7]),
        (["5", "6 CR"], ["7 CR"], [5, -6, -7]),
        (["28/02/2024"], ["01/04/2024"], [date(2024, 2, 28), date(2024, 4, 1)]),
        (["02/28/2024"], ["01/04/2024"], [date(2024, 2, 28), date(2024, 1, 4)]),
        (["28/02/2024"], ["04/13/2024"], [date(2024, 2, 28), date(2024, 4, 13)]),
        (['"1.234,5"'], ["1.234"], [1234.5, 1234]),
        (['"1,234.5"'], ['"1,234"'], [1234.5, 1234]),
        (["25:00:00"], ["1:00:00"], [timedelta(hours=25), timedelta(hours=1)]),
        (["a"], ["NA", "1.50"], ["a", "NA", "1.50"]),
    ],
)
def test_append_reads_the_stored_type(append_cells, first, second, expected):
    append_cells(first)
    assert append_cells(second) == expected


@pytest.mark.parametrize(
    ("first", "options", "second", "expected"),
    [
        ("1.234,5", {}, "1.234", 1234),
        ("1.234", {"decimal": ","}, "2.345", 2345),
        ("01/02/2024", {"date_format": "%m/%d/%Y"}, "01/04/2024", date(2024, 1, 4)),
        ("20240102", {"date_format": "%Y%m%d"}, "20240104", date(2024, 1, 4)),
        ("07", {"types": {"x": "INTEGER"}}, "08", 8),
    ],
)
def test_append_after_reopening_uses_the_format_of_the_first_load(tmp_path, first, options, second, expected):
    for cell, load_options in ((first, options), (second, {})):
        (tmp_path / "day.csv").write_text(f"id;x\n1;{cell}\n")
        with ptreedb.connect(tmp_path / "db") as db:
            table = db.load("t", tmp_path / "day.csv", mode="append", **load_options)
            actual = table.rows().arrow()["x"][-1].as_py()
    assert actual == expected


@pytest.mark.parametrize(
    ("first", "second", "option", "value", "expected"),
    [
        ("2024-02-28", "01/03/2024", "date_format", "%d/%m/%Y", [date(2024, 2, 28), date(2024, 3, 1)]),
        ("5", "1.234", "decimal", ",", [5, 1234]),
        ("5", "6 kg", "types", {"x": "DOUBLE"}, [5, 6]),
        ("12", "07", "types", {"x": "BIGINT"}, [12, 7]),
    ],
)
def test_ambiguous_append_names_the_option_that_resolves_it(
    append_cells, first, second, option, value, expected
):
    append_cells([first], "\t")
    with pytest.raises(ptreedb.Error, match=option):
        append_cells([second], "\t")
    assert append_cells([second], "\t", **{option: value}) == expected


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("5 kg", "500 g", "values in 'g'"),
        ("$5", "€6", "stores it in '\\$'"),
        ("$5", "50¢", "values in '¢'"),
        ("5", "high", "'high'"),
        ("true", "maybe", "'maybe'"),
        ("20095", "01234", "leading zeros"),
    ],
)
def test_append_of_an_incompatible_value_changes_nothing(db, append_cells, first, second, message):
    append_cells([first])
    with pytest.raises(ptreedb.Error, match=message):
        append_cells([second])
    assert len(db["t"]) == 1


def test_append_in_another_unit_is_rejected_despite_types(append_cells):
    append_cells(["5 kg"])
    with pytest.raises(ptreedb.Error, match="stores it in 'kg'"):
        append_cells(["500 g"], types={"x": "DOUBLE"})


@pytest.mark.parametrize(("cell", "expected"), [("1.234", 1234), (1.234, 1.234)])
def test_stored_decimal_comma_applies_to_text_cells_of_a_workbook(db, append_cells, tmp_path, cell, expected):
    append_cells(["1.234,5"], ";")
    pd.DataFrame({"id": [1], "x": [cell]}).to_excel(tmp_path / "day.xlsx", index=False)
    assert db.load("t", tmp_path / "day.xlsx", mode="append").rows().arrow()["x"][-1].as_py() == expected


def test_append_with_conflicting_evidence_is_rejected(append_cells):
    append_cells(["1.234,5"], ";")
    with pytest.raises(ptreedb.Error, match="decimal="):
        append_cells(["1.234"], ",")


@pytest.mark.parametrize(
    ("valid_cell", "invalid_cell"),
    [("5 kg", "500 g"), ("$5", "€6"), ("20095", "01234"), ("536365", "C536366"), ("2024-01-31", "soon")],
)
def test_append_adds_the_unparsed_column(db, append_cells, valid_cell, invalid_cell):
    (value,) = append_cells([valid_cell])
    append_cells([valid_cell, invalid_cell])
    append_cells([valid_cell])
    db.load("t", {"id": [0], "x": [value]}, mode="append")
    assert db.sql("SELECT x, x_unparsed FROM t").fetchall() == [
        *[(value, None)] * 2,
        (None, invalid_cell),
        *[(value, None)] * 2,
    ]


@pytest.mark.parametrize("create", ["AS FROM '{}'", "(id BIGINT, x DOUBLE); INSERT INTO t FROM '{}'"])
@pytest.mark.parametrize("columns", ["", "(id, x)", "BY NAME"])
def test_sql_statements_keep_formats_and_unparsed_cells(db, tmp_path, create, columns):
    (path := tmp_path / "day.csv").write_text("id;x\n1;1.234,5 kg\n")
    db.sql(f"CREATE TABLE t {create.format(path)}")
    for rows in ("2;1.234 kg\n3;500 g\n", "4;2 kg\n"):
        path.write_text(f"id;x\n{rows}")
        db.sql(f"INSERT INTO t {columns} FROM '{path}'")
    db.sql("INSERT INTO t VALUES (5, 3)")
    assert db.sql("FROM t").fetchall() == [
        (1, 1234.5, None),
        (2, 1234, None),
        (3, None, "500 g"),
        (4, 2, None),
        (5, 3, None),
    ]


def test_computed_column_does_not_inherit_the_unit(db, tmp_path):
    (path := tmp_path / "day.csv").write_text("id,x\n1,5 kg\n")
    db.sql(f"CREATE TABLE t AS SELECT * REPLACE (x * 1000 AS x) FROM '{path}'")
    with pytest.raises(ptreedb.Error, match="does not record"):
        db.load("t", path, mode="append")


def test_failed_insert_adds_no_unparsed_column(db, tmp_path):
    (path := tmp_path / "day.csv").write_text("id,x\n1,5\n1000,oops\n3,6\n")
    db.sql("CREATE TABLE t (id TINYINT, x BIGINT)")
    with pytest.raises(ptreedb.Error):
        db.sql(f"INSERT INTO t FROM '{path}'")
    assert db["t"].columns == ["id", "x"]


@pytest.mark.parametrize(
    ("sql_type", "cell", "expected"),
    [
        ("FLOAT", "0.1", pytest.approx(0.1)),
        ("DECIMAL(38, 20)", "0.12345678901234567891", Decimal("0.12345678901234567891")),
    ],
)
def test_append_keeps_a_declared_type(db, append_cells, sql_type, cell, expected):
    db.sql(f"CREATE TABLE t (id BIGINT, x {sql_type})")
    schema = db["t"].schema
    assert append_cells([cell]) == [expected]
    assert db["t"].schema == schema
