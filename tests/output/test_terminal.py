import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from ptreedb import Result

REASON = (
    "x49 1126, neighbors mostly 292 to 379; x48 5, neighbors mostly 100 to 101; x47 1, neighbors mostly 8"
)


def create_wide_result():
    columns = {"rowid": [7], **{f"x{i}": [1000.5 + i] for i in range(50)}}
    ranked = {"outlier_rank": [1], "outlier_score": [12.5], "why": [REASON]}
    return Result(pa.table(columns | ranked), key_columns=["rowid", "why", "x49"])


def test_numbers_align_right_and_text_aligns_left():
    result = Result(pa.table({"city": ["Oslo", None, "東京"], "amount": [2.5, 100.25, None]}))
    assert result.to_text().splitlines() == [
        "city  amount",
        "────  ──────",
        "Oslo    2.50",
        "NULL  100.25",
        "東京    NULL",
        "3 rows",
    ]


@pytest.mark.parametrize("width", [50, 80, 200])
def test_wide_result_keeps_key_columns(width):
    lines = create_wide_result().to_text(width).splitlines()
    assert max(map(cell_len, lines)) <= width
    assert {"rowid", "x49", "outlier_rank", "outlier_score"} <= set(lines[0].split())
    assert REASON in " ".join(" ".join(lines).split())
    assert "columns not shown" in " ".join(lines)


def test_reason_is_a_column_if_it_fits():
    header, _, row, footer = create_wide_result().to_text(1000).splitlines()
    assert header.endswith("why")
    assert row.endswith(REASON)
    assert footer == "1 row"


def test_long_result_shows_head_and_tail():
    lines = Result(pa.table({"x": range(1000)})).to_text(max_rows=4).split()
    assert lines[2:] == ["0", "1", "…", "998", "999", "1,000", "rows", "(4", "shown)"]


@settings(max_examples=50)
@given(st.text(), st.lists(st.text(st.characters(max_codepoint=0x2100)), max_size=3))
def test_no_control_character_reaches_the_terminal(name, values):
    text = Result(pa.table({name: pa.array(values, pa.string())})).to_text(80)
    assert len(text.splitlines()) == len(values) + 3
    assert not any(ord(c) < 32 or 127 <= ord(c) < 160 for c in text.replace("\n", ""))
