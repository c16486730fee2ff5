"""Load public data files, unmodified, and compare them with known statistics."""

from datetime import date

import pyarrow.compute as pc
import pytest

from tests.support.ingest import read_source

# Rows and columns; then for some columns, by name or number: the type, the NULLs, and the sum or the range.
FILES = {
    "air_quality.csv": (
        (9357, 15),
        ("Date", "date32[day]", 0, (date(2004, 3, 10), date(2005, 4, 4))),
        ("CO(GT)", "double", 0, -320_079.8),
        ("T", "double", 0, 91_495.6),
    ),
    "algerian_forest_fires.csv": (
        (244, 15),
        ("DC_unparsed", "string", 243, ("14.6 9", "14.6 9")),
        ("Temperature", "int64", 0, 7850),
        ("Rain", "double", 0, 185.6),
        ("DC", "double", 1, 12_011.7),
        ("Classes", "string", 0, ("fire", "not fire")),
    ),
    "automobile.data": (
        (205, 26),
        (1, "int64", 41, 20_008),
        (21, "int64", 2, 21_164),
        (25, "int64", 4, 2_654_633),
    ),
    "bitcoin_price.csv": (
        (1592, 7),
        ("Date", "date32[day]", 0, (date(2013, 4, 28), date(2017, 9, 5))),
        ("Close", "double", 0, 1_052_053.77),
        ("Volume", "int64", 243, 271_027_387_620),
    ),
    "bundestag_2017.csv": (
        (316, 191),
        ("gehört zu", "int64", 1, 3837),
        ("Wahlberechtigte Erststimmen Vorläufig", "int64", 0, 185_026_587),
        (35, "int64", 268, 9_766_812),
    ),
    "financial_sample.csv": (
        (700, 16),
        ("Sales", "double", 0, 230_926_350.29),
        ("Profit", "double", 0, 27_893_702.29),
        ("Discount Band", "string", 0, ("High", "None")),
    ),
    "gistemp.csv": (
        (143, 19),
        ("Year", "int64", 0, (1880, 2022)),
        ("J-D", "double", 1, 7.87),
        ("DJF", "double", 2, 7.45),
    ),
    "montreal_bikes.csv": (
        (310, 10),
        ("Date", "date32[day]", 0, (date(2012, 1, 1), date(2012, 11, 5))),
        ("Berri 1", "int64", 0, 925_365),
        ("Côte-Sainte-Catherine", "int64", 0, 382_339),
    ),
    "us_county_population.xlsx": ((3143, 13), (1, "int64", 0, 617_484_854), (12, "int64", 0, 656_479_046)),
}


def assert_column_statistics(table, name, type_, null_count, expected):
    column = table[name]
    assert (str(column.type), column.null_count) == (type_, null_count)
    if isinstance(expected, tuple):
        assert (pc.min(column).as_py(), pc.max(column).as_py()) == expected
    else:
        assert pc.sum(column).as_py() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", FILES)
def test_public_file_loads_without_options(data, name):
    shape, *columns = FILES[name]
    table = read_source(data / "wild" / name).table
    assert table.shape == shape
    for column in columns:
        assert_column_statistics(table, *column)


def test_numeric_null_marker_becomes_null(data):
    table = read_source(data / "wild" / "air_quality.csv", nulls=-200).table
    assert_column_statistics(table, "CO(GT)", "double", 1683, 16_520.2)
    assert_column_statistics(table, "T", "double", 366, 164_695.6)


def test_ambiguous_dates_require_date_format(data):
    path = data / "wild" / "financial_sample.csv"
    loaded = read_source(path)
    assert loaded.types["Date"] == "string"
    assert (
        "'Date': kept as text, because its dates may be day first or month first. Set date_format"
        in loaded.notes
    )
    assert_column_statistics(
        read_source(path, date_format="%m/%d/%Y").table,
        "Date",
        "date32[day]",
        0,
        (date(2013, 9, 1), date(2014, 12, 1)),
    )
