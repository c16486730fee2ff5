"""Generated typed tables, written as CSV or TSV, load with the same values."""

import csv
import io
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

# The prefix keeps text from spelling a number, a date or a missing-value marker. Padding is trimmed on load.
TEXT = st.text("ab1é東,;|\t\"'\\#.\r\n ", max_size=6).map(lambda text: f"q{text}q")
VALUE_STRATEGIES = [
    st.integers(-(2**63), 2**63 - 1),
    st.integers(-3000, 3000),
    st.floats(allow_nan=False),
    st.integers(1001, 999_999).map(lambda thousandths: thousandths / 1000),
    st.booleans(),
    st.dates(),
    st.datetimes(),
    st.datetimes(datetime(1900, 1, 1), timezones=st.just(UTC)),
    st.times(),
    TEXT,
    TEXT | st.just(""),
    st.ip_addresses(v=4).map(str),
]


@st.composite
def generate_table(draw):
    row_count = draw(st.integers(1, 8))
    # A row with only NULLs is a blank row in the text, so each row has a key.
    columns = {"id": list(range(1, row_count + 1))}
    for index, values in enumerate(draw(st.lists(st.sampled_from(VALUE_STRATEGIES), min_size=1, max_size=4))):
        columns[f"c{index}"] = draw(st.lists(values | st.none(), min_size=row_count, max_size=row_count))
    return {name: columns[name] for name in draw(st.permutations(list(columns)))}


def format_field(value, separator):
    if value is None:
        return ""
    csv.writer(text := io.StringIO(), delimiter=separator).writerow([value])
    return text.getvalue().removesuffix("\r\n")


@settings(max_examples=100)
@given(generate_table(), st.sampled_from(",\t"), st.sampled_from(["\n", "\r\n"]))
def test_round_trip_preserves_every_value(read_text, columns, separator, line_end):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    text = "".join(separator.join(format_field(value, separator) for value in row) + line_end for row in rows)
    assert read_text(text).columns == columns
