"""The kernels that read cells, against plain Python."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptreedb.ingest.inference.estimates import estimate_numbers
from ptreedb.ingest.inference.patterns import PatternColumn, to_pattern


@given(st.lists(st.none() | st.text("0017.:/é\0", max_size=20), max_size=40), st.integers(0, 2))
def test_patterns_match_a_regular_expression(cells, start):
    expected = [re.sub("[1-9]|(?<=[0-9])0", "9", cell or "") for cell in cells[start:]]
    column = PatternColumn(pa.array(cells, pa.string())[start:])
    assert [column.patterns[index] for index in column.pattern_indices] == expected
    assert list(zip(column.patterns, column.counts, strict=True)) == list(Counter(expected).items())
    assert [to_pattern(cell or "") for cell in cells[start:]] == expected


@pytest.mark.parametrize(
    ("cell", "separator", "expected"),
    [
        ("1,234.5", ".", 1234.5),
        ("-.5", ".", -0.5),
        ("1\N{NO-BREAK SPACE}234,5 €", ",", 1234.5),
        ("\N{MINUS SIGN}1.234,5", ",", -1234.5),
        ("$(12.50)", ".", -12.5),
        ("Rs. 12", ".", 12),
        ("12-", ".", -12),
        ("12,-", ",", 12),
        ("12 EUR", ".", 12),
        ("12 [1]", ".", 12),
        ("1234e-3", ",", 1.234),
        ("1.5E+09", ".", 1.5e9),
        ("Total 2024", ".", np.nan),
        ("n/a", ".", np.nan),
        ("", ".", np.nan),
    ],
)
def test_estimate_equals_the_value_of_a_cell(cell, separator, expected):
    output = np.empty(2)
    estimate_numbers(pa.array([cell, "7"]), separator, output)
    np.testing.assert_allclose(output, [expected, 7], rtol=1e-14)
