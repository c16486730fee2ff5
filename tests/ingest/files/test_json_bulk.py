"""The vectorized JSON parser gives the same result as the general one, or declines."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb import Error
from ptreedb.ingest.files import json_bulk, json_reader

SCALARS = st.sampled_from(
    [
        None,
        True,
        0,
        -12,
        2**70,
        0.1,
        1e-7,
        float("nan"),
        "",
        "12",
        "2024-01-31",
        "n/a",
        "é東",
        'a"}{\\',
        "\\",
        "\n",
    ]
)
KEYS = st.sampled_from(["a", "b", "A", "a.b", "", '"'])
OBJECTS = st.dictionaries(KEYS, SCALARS, max_size=3)
VALUES = (
    SCALARS
    | OBJECTS
    | st.lists(SCALARS | OBJECTS, max_size=2)
    | st.sampled_from([[[1], []], "\x7f1", "\udc80"])
)
RECORD_LISTS = st.lists(OBJECTS | st.dictionaries(KEYS, VALUES, max_size=3), max_size=8)
FORMATTERS = [
    lambda records: "\n".join(map(json.dumps, records)),
    lambda records: json.dumps(records, indent=1),
    lambda records: json.dumps(records, separators=(",", ":")),
]


def read_with_both_parsers(read_text, text, **options):
    results = []
    for min_bytes in (0, 1 << 60):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_reader, "MIN_BULK_BYTES", min_bytes)
            patch.setattr(json_bulk, "CHUNK_CHARACTERS", 100)
            patch.setattr(json_bulk, "SAMPLE_RECORDS", 1)
            try:
                loaded = read_text(text, "a.json", threads=1, **options)
                results.append((loaded.types, loaded.columns, loaded.notes))
            except Error as error:
                results.append(str(error))
    return results


@settings(max_examples=100)
@given(RECORD_LISTS, st.sampled_from(FORMATTERS), st.sampled_from([None, ","]))
def test_bulk_parser_matches_the_general_parser(read_text, records, format_records, decimal):
    actual, expected = read_with_both_parsers(read_text, format_records(records), decimal=decimal)
    assert actual == expected


@settings(max_examples=100)
@given(
    st.sampled_from(FORMATTERS),
    st.integers(0, 150),
    st.integers(0, 2),
    st.sampled_from([*'",:{}[]0-.e\\ x', "null", ""]),
)
def test_bulk_parser_matches_the_general_parser_on_corrupt_text(
    read_text, format_records, offset, length, insertion
):
    text = format_records(
        [{"a": 10, "b": {"c": "x", "d": -1.5}}, {"a": None, "e": [1.5, {"f": "]"}]}, {"b": {"c": "y"}}] * 2
    )
    actual, expected = read_with_both_parsers(read_text, text[:offset] + insertion + text[offset + length :])
    assert actual == expected


@pytest.mark.parametrize("format_records", FORMATTERS)
def test_common_layout_does_not_use_the_general_parser(read_text, monkeypatch, format_records):
    monkeypatch.delattr(json_reader, "JsonParser")
    records = [{"n": index, "at": {"city": 'O"slo', "x": [0.5]}} for index in range(3000)] + [{"late": True}]
    assert read_text(format_records(records), "a.json").table[-2:].to_pydict() == {
        "n": [2999, None],
        "at.city": ['O"slo', None],
        "at.x": [[0.5], None],
        "late": [None, True],
    }
