"""JSON arrays load as lists where that changes no value, and otherwise stay JSON text."""

import json

import pyarrow as pa
import pytest

import ptreedb
from ptreedb.ingest.files import json_reader


def write_values(path, values):
    path.write_text(
        "".join(json.dumps({"id": index, "x": value}) + "\n" for index, value in enumerate(values))
    )
    return path


@pytest.fixture(params=[1, 1 << 22], ids=["one row per batch", "one batch"])
def load_column(request, monkeypatch, tmp_path):
    monkeypatch.setattr(json_reader, "BATCH_BYTES", request.param)
    path = tmp_path / "rows.jsonl"
    return lambda values, **options: (
        ptreedb.connect().load("t", write_values(path, values), **options).rows().arrow()["x"]
    )


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        ([[1], None, [], [None, 2]], pa.list_(pa.int64())),
        ([[1, 2], [0.1, -1.2345678901234567e-200]], pa.list_(pa.float64())),
        ([["2024-01-31", "1", ""], ['\n"é']], pa.list_(pa.string())),
        ([[], [[True], None]], pa.list_(pa.list_(pa.bool_()))),
        ([[], [None]], pa.list_(pa.null())),
        (
            [[{"a": 1, "b": None}], [None, {"a": 2, "b": "x"}]],
            pa.list_(pa.struct({"a": pa.int64(), "b": pa.string()})),
        ),
    ],
)
def test_uniform_arrays_load_as_lists(load_column, values, expected_type):
    column = load_column(values)
    assert (column.type, column.to_pylist()) == (expected_type, values)


@pytest.mark.parametrize(
    "values",
    [
        [[1], ["a"]],
        [[1], [True]],
        [[1], [[1]]],
        [[1], 2],
        [[2**53 + 1], [0.5]],
        [[1.5], [float("inf")]],
        [[1.5], [1e300]],
        [[{}], [{}]],
        [[{"a": 1}], [{"A": 2}]],
    ],
)
def test_other_arrays_stay_json_text(load_column, values):
    assert list(map(json.loads, load_column(values).to_pylist())) == values


def test_types_option_keeps_arrays_as_text(load_column):
    assert load_column([[1], [2]], types={"x": "VARCHAR"}).to_pylist() == ["[1]", "[2]"]


@pytest.mark.parametrize(("first", "expected"), [([1], [[1], [], [0.5]]), ("[1]", ["[1]", "[]", "[0.5]"])])
def test_append_follows_the_stored_type(first, expected, tmp_path):
    database = ptreedb.connect()
    database.load("t", {"id": [0], "x": [first]})
    database.load("t", write_values(tmp_path / "rows.jsonl", [[], [0.5]]), mode="append")
    assert database["t"].rows().arrow()["x"].to_pylist() == expected
