from datetime import date, datetime, time

import openpyxl
import pandas as pd
import pytest
import xlwt

from ptreedb import Error
from tests.support.ingest import read_source

ROWS = [["city", "amount", "items", "paid"], ["Tromsø", 1.234, 3, True], ["007", 0.125, 987, False]]
COLUMNS = {name: values for name, *values in zip(*ROWS, strict=True)}


@pytest.fixture
def write_xlsx(tmp_path):
    def write_xlsx(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name == "hidden" else "visible"
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write_xlsx


def test_workbook_format_is_detected_from_content(write_xlsx, tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("a")
    for index, row in enumerate(ROWS):
        for column, cell in enumerate(row):
            sheet.write(index, column, cell)
    book.save(tmp_path / "book.xls")
    pd.DataFrame(COLUMNS).to_excel(tmp_path / "book.ods", index=False)
    for path in (write_xlsx(a=ROWS), tmp_path / "book.xls", tmp_path / "book.ods"):
        assert (
            read_source(path).columns == read_source(path.replace(tmp_path / "book.csv")).columns == COLUMNS
        )


def test_cells_keep_their_values(write_xlsx):
    columns = {
        "day": [date(2024, 1, 2), date(2024, 3, 4)],
        "seen": [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4, 5)],
        "at": [time(1, 2), time(23, 59, 59)],
        "x": [1e-7, 1.5e300],
        "y": [1234567890.123456, 0.5],
    }
    assert read_source(write_xlsx(a=[list(columns), *zip(*columns.values(), strict=True)])).columns == columns


def test_sheet_layout_is_detected_as_in_csv(write_xlsx):
    rows = [[], [None, "Orders"], [], [None, "city", "amount"], *[[None, "Oslo", 1.5]] * 9]
    rows += [
        [None, "Lyon", "1,234.50"],
        [None, "Porto", "#N/A"],
        [None, "Bern", "oops"],
        [],
        [None, "Source: shop"],
    ]
    loaded = read_source(write_xlsx(a=rows))
    assert (list(loaded.columns), loaded.columns["amount"]) == (
        ["city", "amount", "amount_unparsed"],
        [*[1.5] * 9, 1234.5, None, None],
    )
    assert "'oops' in row 16" in loaded.notes
    assert read_source(write_xlsx(a=rows), skip=3).columns == loaded.columns


def test_numeric_cells_mix_with_decimal_comma_text(write_xlsx):
    rows = [["n", "x"], [1, "1,5"], [2, "2,25"], [3, 1.234], [4, "1.234,5"], [5, 2.5]]
    assert read_source(write_xlsx(a=rows)).columns["x"] == [1.5, 2.25, 1.234, 1234.5, 2.5]


def test_vertically_merged_cell_is_repeated(tmp_path):
    columns = {"region": ["N", "N", "S", "S"], "city": ["a", "b", "c", "d"], "x": [1, 2, 3, 4]}
    pd.DataFrame(columns).set_index(["region", "city"]).to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1)
    assert read_source(tmp_path / "a.xlsx").columns == columns


def test_sheet_is_selected_by_content_name_or_number(write_xlsx):
    path = write_xlsx(
        cover=[["Title", "Orders"], ["By", "Sales"]], hidden=[["a", "b"], [1, 2]], orders=ROWS, empty=[]
    )
    assert (
        read_source(path).columns
        == read_source(path, sheet="ORDERS").columns
        == read_source(path, sheet=3).columns
        == COLUMNS
    )
    assert "Read sheet 'orders'" in read_source(path).notes
    with pytest.raises(Error, match="Did you mean 'orders'"):
        read_source(path, sheet="order")
    with pytest.raises(Error, match=r"Sheet 'empty' of .* is empty"):
        read_source(path, sheet="empty")


def test_truncated_workbook_is_rejected(write_xlsx):
    path = write_xlsx(a=ROWS)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(Error, match="truncated"):
        read_source(path)


def test_error_cells_are_null_and_keep_their_rows(write_xlsx):
    loaded = read_source(write_xlsx(a=[["x"], [1.5], ["#DIV/0!"], [3.5], ["#DIV/0!"]]))
    assert loaded.columns == {"x": [1.5, None, 3.5, None]}
    assert "2 cells marked '#DIV/0!' read as NULL" in loaded.notes


def test_text_cells_keep_significant_trailing_zeros(write_xlsx):
    path = write_xlsx(
        a=[[None, "version", "price", "n"], [None, "1.1", "19.90", 1], [None, "1.10", "5.25", 2]]
    )
    assert read_source(path).columns == {"version": ["1.1", "1.10"], "price": [19.9, 5.25], "n": [1, 2]}
    assert read_source(path, types={"version": "DOUBLE"}).columns["version"] == [1.1, 1.1]


def test_decimal_comma_applies_to_text_cells_only(write_xlsx):
    rows = [["amount", "ratio"], ["1.234,5", 1.234], ["2.000", 2.345]]
    assert read_source(write_xlsx(a=rows)).columns == {"amount": [1234.5, 2000], "ratio": [1.234, 2.345]}


def test_number_in_text_column_keeps_its_format(write_xlsx):
    rows = [["n", "label"], *enumerate(["red", "green", "blue", "1,5", 1.25])]
    assert read_source(write_xlsx(a=rows)).columns["label"] == ["red", "green", "blue", "1,5", "1.25"]
