"""A cell that does not parse as its column's type keeps its text in `<name>_unparsed`."""

import json
import sqlite3
from contextlib import closing, suppress

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptreedb
from ptreedb.common.identifiers import find_unparsed_columns
from ptreedb.ingest.inference.profile import classify_cell
from tests.support.ingest import read_source


def format_rows(cells):
    return "n\tx\n" + "".join(f"{index}\t{cell}\n" for index, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("valid_cell", "invalid_cell", "options"),
    [
        ("1.5", "about 3", {}),
        ("12 MB", "4 GB", {}),
        ("1204", "12O4", {}),
        ("0.25", "15%", {}),
        ("1e-3", "9007199254740993", {}),
        ("2024-02-29", "2023-02-29", {}),
        ("2024-02-29 10:00", "2024-02-29 10:00Z", {}),
        ("2024-02-29 10:00:00.123456789", "9999-12-31 00:00:00", {}),
        ("true", "maybe", {}),
        ("1", "7", {"types": {"x": "BOOLEAN"}}),
        ("12", "C12", {"types": {"x": "INTEGER"}}),
    ],
)
def test_unparsed_cell_keeps_its_text(read_text, valid_cell, invalid_cell, options):
    loaded = read_text(format_rows([valid_cell] * 20 + [invalid_cell, "NA", invalid_cell]), **options)
    assert list(loaded.columns) == ["n", "x", "x_unparsed"]
    assert [value is None for value in loaded.columns["x"]] == [False] * 20 + [True] * 3
    assert loaded.columns["x_unparsed"] == [None] * 20 + [invalid_cell, None, invalid_cell]
    assert f"'x_unparsed' keeps the text. The first is '{invalid_cell}' in line 22." in loaded.notes
    assert find_unparsed_columns(loaded.table.schema) == {"x": "x_unparsed"}


@pytest.mark.parametrize(
    ("cells", "options"),
    [(["1", "NA"], {}), (["yes", "0"], {"types": {"x": "BOOLEAN"}}), (["1e-3", "2.5", str(2**60)], {})],
)
def test_column_that_parses_has_no_unparsed_column(read_text, cells, options):
    assert list(read_text(format_rows(cells), **options).columns) == ["n", "x"]


@pytest.mark.parametrize("suffix", ["xlsx", "json", "sqlite"])
def test_every_inferred_source_keeps_unparsed_text(tmp_path, suffix):
    records = [{"size": size, "n": 1} for size in [*range(20), "4 GB", 5]]
    path = tmp_path / f"table.{suffix}"
    if suffix == "xlsx":
        pd.DataFrame(records).to_excel(path, index=False)
    elif suffix == "json":
        path.write_text(json.dumps(records))
    else:
        with closing(sqlite3.connect(path, autocommit=True)) as connection:
            connection.execute("CREATE TABLE t (size INTEGER, n INTEGER)")
            connection.executemany("INSERT INTO t VALUES (:size, :n)", records)
    columns = read_source(path).columns
    assert (columns["size"], columns["size_unparsed"]) == (
        [*range(20), None, 5],
        [None] * 20 + ["4 GB", None],
    )


def test_exported_unparsed_column_stays_text_and_is_not_overwritten(read_text):
    columns = read_text("x,x_unparsed\n" + "1,\n" * 20 + ",4 GB\noops,5 GB\n2,\n").columns
    assert columns["x_unparsed"][20:] == ["4 GB", "5 GB", None]
    assert columns["x_unparsed_unparsed"][20:] == [None, "oops", None]


CELL_PARTS = [
    *"0019.,-+eE%$:/ #*(T)",
    "00",
    "234",
    "2024",
    "kg",
    "DR",
    "CR",
    "true",
    "NA",
    " days ",
    "Jan",
    "\uff19",
]
CELLS = st.lists(st.sampled_from(CELL_PARTS), min_size=1, max_size=6).map("".join).map(str.strip)
COMMON_CELLS = ["7", "1.5", "1,5", "$2", "3 kg", "2024-01-31", "13/01/24", "10:00:00", "72:00:00", "true"]


@settings(max_examples=120)
@given(st.sampled_from(COMMON_CELLS), st.lists(CELLS, max_size=3))
def test_no_cell_is_lost(read_text, common_cell, other_cells):
    cells = [common_cell] * 15 + other_cells + [common_cell] * 15
    with suppress(ptreedb.Error):
        table = read_text(format_rows(cells), separator="tab", header=1, skip_footer=0).table
        texts = table["x_unparsed"].to_pylist() if table.num_columns == 3 else [None] * len(cells)
        for cell, is_valid, text in zip(cells, table["x"].is_valid().to_pylist(), texts, strict=True):
            assert text == (None if is_valid or classify_cell(cell) == "missing" else cell)
