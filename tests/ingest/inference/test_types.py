import io
import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb import Error


@pytest.fixture(scope="module")
def read_cells(read_text):
    def read_cells(cells, separator=";", **options):
        lines = [f'{row}{separator}"{cell}"' for row, cell in enumerate(cells)]
        return read_text("\n".join([f"n{separator}x", *lines, ""]), **options)

    return read_cells


@pytest.mark.parametrize(
    ("cells", "type_", "values"),
    [
        (["1", "-2", "+3", "", "NA", "n/a", "?", "-", "#DIV/0!", "NULL"], "int64", [1, -2, 3, *[None] * 7]),
        (["1", "2.75", "-.5", "1e3", "5.", "-inf"], "double", [1, 2.75, -0.5, 1000, 5, -math.inf]),
        (["1,5", "2,125"], "double", [1.5, 2.125]),
        (["1,234.5", "1,234"], "double", [1234.5, 1234]),
        (["1.234,5", "1.234"], "double", [1234.5, 1234]),
        (["1 234,5", "12\xa0345"], "double", [1234.5, 12345]),
        (["1'234.5"], "double", [1234.5]),
        (["12,34,567", "1,234"], "int64", [1234567, 1234]),
        (["0,123", "1,234"], "double", [0.123, 1.234]),
        (["$1,234", "$(4.50)", "-$2", "$-"], "double", [1234, -4.5, -2, 0]),
        (["12,50 €", "5,- €", "3"], "double", [12.5, 5, 3]),
        (["12.5%", "3 %"], "double", [12.5, 3]),
        (["(12)", "3-", "\N{MINUS SIGN}4"], "int64", [-12, -3, -4]),
        (["1.5 p", "2*", "3 (e)", ": c", "[x]", "(D)"], "double", [1.5, 2, 3, None, None, None]),
        (["1.5D+02", "2.5D-01"], "double", [150, 0.25]),
        (["1.25", "<0.1", "held"] * 3 + ["2"] * 4, "double", [1.25, None, None] * 3 + [2] * 4),
        (
            ["Wed Jan  3 00:00:00 2024", "03Jan2024:00:00:00", "2024-01-02 24:00"],
            "timestamp[us]",
            [datetime(2024, 1, 3)] * 3,
        ),
        (["41.25 DR", "1,000.50CR", "$2 Dr.", "DR 3.50"], "double", [-41.25, 1000.5, -2, -3.5]),
        (["41.25", "7.50 CR"], "double", [41.25, -7.5]),
        (["0.00", "7.50 CR"], "double", [0, 7.5]),
        (["106.5#", "2.5 §", "3[12]"], "double", [106.5, 2.5, 3]),
        (['=""15.75""', '="" 2""'], "double", [15.75, 2]),
        (["9007199254740993", "0.1234567891"], "decimal128(38, 10)", [2**53 + 1, Decimal("0.1234567891")]),
        (["12 kg", "3 kg"], "int64", [12, 3]),
        (["\uff0d\uff11\uff0e\uff15", "3"], "double", [-1.5, 3]),
        (["9223372036854775807", "-9223372036854775808"], "int64", [2**63 - 1, -(2**63)]),
        (["12345678901234567.89", "1"], "decimal128(38, 2)", [Decimal("12345678901234567.89"), 1]),
        (["TRUE", "false", "NA"], "bool", [True, False, None]),
        (["13/02/2024", "1/3/2024"], "date32[day]", [date(2024, 2, 13), date(2024, 3, 1)]),
        (["2/13/24", "1/3/69"], "date32[day]", [date(2024, 2, 13), date(1969, 1, 3)]),
        (
            ["Sep 05, 2017", "5-Sep-17", "5. September 2017", "2017/9/5"],
            "date32[day]",
            [date(2017, 9, 5)] * 4,
        ),
        (
            ["2024-01-02", "2024-01-02T03:04"],
            "timestamp[us]",
            [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4)],
        ),
        (["1/31/2024 12:05 AM"], "timestamp[us]", [datetime(2024, 1, 31, 0, 5)]),
        (
            ["2024-01-02T03:00Z", "2024-01-02 08:30:00+05:30"],
            "timestamp[us, tz=UTC]",
            [datetime(2024, 1, 2, 3, tzinfo=UTC)] * 2,
        ),
        (["9:05", "1:02:03.5 pm"], "time64[us]", [time(9, 5), time(13, 2, 3, 500000)]),
        (
            ["72:13:20", "0:00:01.5", "-1:00:00"],
            "duration[us]",
            [timedelta(seconds=seconds) for seconds in (260_000, 1.5, -3600)],
        ),
        (["", "NA"], "null", [None, None]),
        (["", ""], "string", ["", ""]),
    ],
)
def test_cell_format_gives_expected_type_and_values(read_cells, cells, type_, values):
    loaded = read_cells(cells)
    assert (loaded.types["x"], loaded.columns["x"]) == (type_, values)


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (["NA", "None", "EU"], ""),
        (["01234", "20095"], "leading zeros"),
        (["89014103211118510720", "89014103211118510721"], "identifiers too long"),
        (["+4712345678", "+4787654321"], "phone numbers"),
        (["$5", "€6"], "mixes $ and €"),
        (["1", "2", "3", "4", "5", "a", "b", "c"], "only 5 of its 8 cells are numbers"),
        (["01/02/2024", "03/04/2024"], "may be day first or month first. Set date_format"),
        (["13/02/2024", "02/13/2024"], "some day first and some month first"),
        (["£1.20", "£2.00"] * 3 + ["50 p"] * 3, "only 6 of its 9"),
        (["7", "7.5", "S"] * 3, "only 6 of its 9"),
        ([*map(str, range(536365, 536400)), "C536366"], "codes of letters and digits"),
        ([*map(str, range(85100, 85130)), "85123A"], "codes of letters and digits"),
        (["101", "102", "103", "Gym", "Lobby"] * 3, "only 9 of its 15"),
        ([*map(str, range(100)), *["ab", "cd", "ef", "gh", "ij", "kl", "mn", "op"]], "8 different words"),
        (["1,3", "2", "4"] * 5 + ["1,3,5"], "lists of choices"),
        (["9007199254740993", "9007199254740995", "1e-3"], "DOUBLE would round"),
        (["0.12", "0.3", "15%", "20%"], "only 2 of its 4"),
        (["1.2.3", "10.0.0.1"], ""),
        (["12:00", "25:00", "1:00"], "only 2 of its 3"),
    ],
)
def test_text_column_is_unchanged(read_cells, cells, note):
    loaded = read_cells(cells)
    assert loaded.columns["x"] == cells
    assert note in loaded.notes if note else not loaded.notes


def test_choice_lists_stay_text_in_a_file_with_decimal_points(read_text):
    assert read_text('choices,score\n"1,3",3.1\n2,4.2\n').columns["choices"] == ["1,3", "2"]
    assert read_text('price,n\n"1,3",3\n2,4\n').columns["price"] == [1.3, 2]


def test_formula_quoted_code_keeps_its_zeros(read_text):
    assert read_text('account,n\n="00410",1\n="00411",2\n').columns["account"] == ["00410", "00411"]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("common_cell", "last_cell", "expected"), [("1", "2.5", 1.0), ("1", "007", "1"), ("1,234", "0,5", 1.234)]
)
def test_last_cell_affects_the_column_type(read_cells, common_cell, last_cell, expected):
    value = read_cells([common_cell] * 5000 + [last_cell]).columns["x"][0]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("cells", "separator"), [(["1,234", "987"], ","), (["1,234"], ";"), (["1.234", "987"], ";")]
)
def test_ambiguous_numbers_are_rejected(read_cells, cells, separator):
    with pytest.raises(Error, match=r"Column 'x' has numbers like 1.234.* decimal="):
        read_cells(cells, separator)
    assert {read_cells(cells, separator, decimal=decimal).columns["x"][0] for decimal in ".,"} == {
        1.234,
        1234,
    }


def test_other_columns_resolve_ambiguity(read_text):
    row = read_text("a;b;c;d\n1.234;0,5;01/02/2024;13/02/2024\n").table.to_pylist()[0]
    assert (row["a"], row["c"]) == (1234, date(2024, 2, 1))


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["01/02/2024"], {"date_format": "%m/%d/%Y"}, [date(2024, 1, 2)]),
        (["20240102"], {"date_format": "%Y%m%d"}, [date(2024, 1, 2)]),
        (["18.30.00"], {"date_format": "%H.%M.%S"}, [time(18, 30)]),
        (["-200", "-200,0", "1,5", "x"], {"nulls": [-200, "x"]}, [None, None, 1.5, None]),
        (["007", "010"], {"types": {"x": "INTEGER"}}, [7, 10]),
        (["1.50", "NA"], {"types": {"x": "VARCHAR"}}, ["1.50", "NA"]),
        (["0,10"], {"types": {"x": "DECIMAL(4, 2)"}}, [Decimal("0.10")]),
        (["1:00:00"], {"types": {"x": "INTERVAL"}}, [(0, 0, 3600 * 10**9)]),
        (["yes", "N"], {"types": {"x": "BOOLEAN"}}, [True, False]),
        (["", ""], {"types": {"x": "INTEGER"}}, [None, None]),
        (["", ""], {"types": {"x": "DATE"}}, [None, None]),
    ],
)
def test_options_override_inference(read_cells, cells, options, values):
    assert read_cells(cells, **options).columns["x"] == values


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("2.75", {"types": {"x": "BIGINT"}}, "does not fit"),
        ("300", {"types": {"x": "TINYINT"}}, "does not fit"),
        ("01/02/2024", {"types": {"x": "DATE"}}, "Set date_format"),
        ("1", {"date_format": "dd/mm/yyyy"}, "Use a format such as"),
    ],
)
def test_unsatisfiable_options_are_rejected(read_cells, cell, options, message):
    with pytest.raises(Error, match=message):
        read_cells([cell], **options)


@settings(max_examples=60)
@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=20))
def test_floats_read_back_exactly(read_cells, values):
    assert list(map(float, read_cells(map(repr, values), ",").columns["x"])) == values


@settings(max_examples=60)
@given(
    st.lists(st.integers(-(10**14), 10**14), min_size=1, max_size=20),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "{} €", "£{}", "{}%"]),
    st.sampled_from(["-{}", "({})", "{}-"]),
)
def test_money_formats_round_trip(read_cells, cents, separators, unit, negative):
    magnitudes = [
        f"{Decimal(abs(item)) / 100:,.2f}".translate(str.maketrans(",.", separators)) for item in cents
    ]
    cells = [
        unit.format(negative.format(text) if item < 0 else text)
        for item, text in zip(cents, magnitudes, strict=True)
    ]
    assert read_cells(cells).columns["x"] == [item / 100 for item in cents]


@settings(max_examples=60)
@given(
    st.lists(st.datetimes(datetime(1000, 1, 1)), max_size=20),
    st.sampled_from(
        ["%Y-%m-%d %H:%M:%S.%f", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S"]
    ),
)
def test_timestamps_agree_with_strptime(read_cells, timestamps, format_):
    cells = [timestamp.strftime(format_) for timestamp in [datetime(2024, 1, 31), *timestamps]]
    assert read_cells(cells).columns["x"] == [datetime.strptime(cell, format_) for cell in cells]


@pytest.mark.parametrize(
    "text",
    [
        "ip,x\n192.168.178.229,52.764\n192.168.178.67,36.460\n192.168.178.9,7.125\n",
        "ip\tx\n192.168.178.229\t52.764\n192.168.178.103\t36.460\n",
        'tags,x\n"1,5",52.764\n"2,3",36.460\n',
        'price,x\n"1.234,5",52.764\n"2,3",36.460\n',
        "price|x\n$1,5|52.764\n€2,3|36.460\n",
    ],
)
def test_fraction_is_independent_of_other_columns(read_text, text):
    assert read_text(text).columns["x"][:2] == [52.764, 36.46]


@pytest.mark.parametrize(
    "text",
    [
        "tags\tx\n1,5\t52.764\n2,3\t36.460\n",
        '"tags","x"\n"1,5","52.764"\n"2,3","36.460"\n',
        "version;x\n1.5;52,764\n2.3;36,460\n",
        'n,x\n1,52.764\n2,36.460\n3,"1,5"\n',
        "n,x\n1,52.764\n2,36.460\n3,1.234.567\n",
    ],
)
def test_weak_evidence_of_digit_groups_stops_the_load(read_text, text):
    with pytest.raises(Error, match=r"Column 'x' has numbers like .* decimal="):
        read_text(text)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("last_cell", "expected"), [("14/02/2024", date(2024, 2, 1)), ("02/14/2024", "01/02/2024")]
)
def test_date_order_is_checked_in_every_chunk(read_cells, last_cell, expected):
    assert read_cells(["13/02/2024", *["01/02/2024"] * 5000, last_cell]).columns["x"][-2] == expected


@settings(max_examples=30)
@given(
    st.lists(st.timedeltas(timedelta(-(10**5)), timedelta(10**5)), max_size=10),
    st.sampled_from([str, pd.Timedelta]),
)
def test_durations_printed_by_python_and_pandas_round_trip(read_cells, durations, convert):
    durations = [timedelta(days=1), *durations]
    assert read_cells([str(convert(duration)) for duration in durations]).columns["x"] == durations


def test_duration_cells_of_a_workbook_are_durations(read_text):
    durations = [timedelta(hours=1, seconds=5), timedelta(minutes=90)]
    book = openpyxl.Workbook()
    for row in [("n", "x"), *enumerate(durations)]:
        book.active.append(row)
    book.save(content := io.BytesIO())
    assert read_text(content.getvalue(), "a.xlsx").columns["x"] == durations


def test_ip_addresses_stay_text(read_cells):
    addresses = ["192.168.178.229", "172.217.168.110"]
    assert read_cells(addresses).columns["x"] == addresses


@pytest.mark.parametrize(
    "years", [[1955, 1961, 1975], [1955], [2024, 2031], range(1931, 2010, 3), [1999, 2000]]
)
def test_two_digit_years_get_their_century(read_cells, years):
    cells = [f"31.01.{year % 100:02}" for year in years]
    assert read_cells(cells).columns["x"] == [date(year, 1, 31) for year in years]


def test_two_digit_years_that_fit_either_century_stay_text(read_cells):
    cells = [f"31.01.{year}" for year in range(25, 56)]
    loaded = read_cells(cells)
    assert loaded.columns["x"] == cells
    assert "either century" in loaded.notes


def test_number_cells_are_independent_of_text_cells(read_text):
    pd.DataFrame({"tags": ["1,5", "2,3"], "x": [48.137, 52.521]}).to_excel(book := io.BytesIO(), index=False)
    assert read_text(book.getvalue(), "a.xlsx").columns["x"] == [48.137, 52.521]
    assert read_text('[{"tags": "1,5", "x": 48.137}]', "a.json").columns["x"] == [48.137]


def test_ambiguous_text_cell_of_a_sheet_stops_the_load(read_text):
    pd.DataFrame({"price": ["1.234,5", "2,3"], "x": ["1.234", "987"]}).to_excel(
        book := io.BytesIO(), index=False
    )
    with pytest.raises(Error, match="decimal="):
        read_text(book.getvalue(), "a.xlsx")
