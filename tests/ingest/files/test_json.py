import json
from datetime import date

import pandas as pd
import pytest

from ptreedb import Error

RECORDS = [
    {"id": 2**63 - 1, "x": 0.1, "day": "2024-03-02", "at": {"city": "Tromsø", "zip": "007"}, "tags": [1, 2]},
    {"x": "n/a", "id": 2, "at": None, "a/b": True},
]
COLUMNS = {
    "id": [2**63 - 1, 2],
    "x": [0.1, None],
    "day": [date(2024, 3, 2), None],
    "at.city": ["Tromsø", None],
    "at.zip": ["007", None],
    "tags": [[1, 2], None],
    "a/b": [None, True],
}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
        json.dumps(RECORDS).encode("utf-8-sig"),
        "\r\n\r\n".join(map(json.dumps, RECORDS)),
        json.dumps({"count": 2, "data": RECORDS}),
        json.dumps({"result": {"rows": RECORDS}, "status": "ok"}),
    ],
    ids=["array", "utf-16", "mark", "lines", "wrapped", "wrapped twice"],
)
def test_json_variants_give_the_same_records(read_text, content):
    assert read_text(content, "no extension").columns == COLUMNS


@pytest.mark.parametrize(
    "content", ['{"a": [1, 2], "b": [3, 4]}', '{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}']
)
def test_object_of_columns_is_read(read_text, content):
    assert read_text(content, "a.json").columns == {"a": [1, 2], "b": [3, 4]}


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_pandas_orientations_are_read(read_text, orient):
    columns = {"a": [1, 2, 3], "b": [0.5, 1.5, 2.5]}
    frame = pd.DataFrame(columns, ["p", "q", "r"])
    assert read_text(frame.to_json(orient=orient), "a.json").columns == {"index": ["p", "q", "r"]} | columns


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("[[1, 2], [3, 4]]", {"column1": [1, 3], "column2": [2, 4]}),
        ('[["a", "b"], ["x", "1"], ["y", "2"]]', {"a": ["x", "y"], "b": [1, 2]}),
        ('[{"page": 1}, [{"a": 1}, {"a": 2}]]', {"a": [1, 2]}),
    ],
)
def test_nested_arrays_are_read_as_rows(read_text, content, columns):
    assert read_text(content, "a.json").columns == columns


def test_keys_and_types_come_from_all_records(read_text):
    loaded = read_text('{"a": 1}\n' * 70_000 + '{"a": 1.5, "b": "x"}\n{"a": "oops"}\n', "a.jsonl")
    assert loaded.table[-3:].to_pydict() == {
        "a": [1, 1.5, None],
        "b": [None, "x", None],
        "a_unparsed": [None, None, "oops"],
    }
    assert "'oops' in record 70002" in loaded.notes


def test_python_float_literals_round_trip(read_text):
    values = [1.234, float("nan"), float("inf"), 1e-7, 1234567890.123456, 100.0]
    loaded = read_text(json.dumps([{"x": value} for value in values]), "a.json")
    assert loaded.columns["x"] == [1.234, None, *values[2:]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1}, {"a"', "truncated or invalid JSON"),
        ('[{"a": 1}, {"a": 2}', "truncated or invalid JSON"),
        ('{"a": 1}\n{"a": oops}\n', "truncated or invalid JSON"),
        ("", "contains no records"),
        ("[]", "contains no records"),
        ("[1, 2]", "contains no records"),
        ('[{"a": 1}, [{"a": 2}], {"a": 3}]', "mixes objects"),
        pytest.param("[" * 2000 + "]" * 2000, "levels deep", id="deep"),
        pytest.param('{"}":' * 201 + "1" + "}" * 201, "over 200 levels deep", id="deep objects"),
    ],
)
def test_invalid_json_is_rejected(read_text, content, message):
    with pytest.raises(Error, match=message) as caught:
        read_text(content, "a.json")
    assert "ptreedb-" not in str(caught.value)
