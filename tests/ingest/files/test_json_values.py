import json
from datetime import date
from decimal import Decimal

import pytest

import ptreedb
from ptreedb import Error
from ptreedb.ingest.files import json_parser
from tests.support.ingest import read_source

UNLIKE_TABLES = {"users": [{"id": 1, "name": "a"}], "shop": {"all orders": [{"id": 7, "total": 2}] * 2}}


@pytest.fixture
def read_json(read_text):
    return lambda value, **options: read_text(json.dumps(value), "a.json", **options)


@pytest.fixture(params=[1 << 20, 32], ids=["buffered", "spilled"])
def buffer_size(request, monkeypatch):
    monkeypatch.setattr(json_parser, "BUFFER_CHARACTERS", request.param)


@pytest.mark.usefixtures("buffer_size")
@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (
            {"oslo": [{"a": 1}, {"a": 2}], "bern": [{"a": 3}, {"a": 4, "b": 5}], "rome": []},
            {"key": ["oslo", "oslo", "bern", "bern"], "a": [1, 2, 3, 4], "b": [None, None, None, 5]},
        ),
        ([[{"a": 1}, {"a": 2}], [{"a": 3}, {"a": 4}]], {"key": [0, 0, 1, 1], "a": [1, 2, 3, 4]}),
        (
            {"no": {"oslo": [{"key": 1}]}, "ch": {"bern": [{"key": 2}]}},
            {"key_1": ["no", "ch"], "key_2": ["oslo", "bern"], "key": [1, 2]},
        ),
        ({"oslo": [{"a": 1}, {"a": 2}], "bern": {"a": 3}}, {"key": ["oslo", "oslo", "bern"], "a": [1, 2, 3]}),
        ({"x": [[1], [2]], "y": [[3]]}, {"key": ["x", "x", "y"], "column1": [1, 2, 3]}),
        (
            {"oslo": {"a": 2, "rows": [{"a": 7}, {"a": 8}]}, "bern": {"a": 1, "rows": [{"a": 9}]}},
            {"key": ["oslo", "oslo", "bern"], "a": [7, 8, 9], "a_1": [2, 2, 1]},
        ),
        (
            {"ann": {"age": 3}, "bo": {"age": 4, "pets": [{"x": 1}]}},
            {"index": ["ann", "bo"], "age": [3, 4], "pets": [None, [{"x": 1}]]},
        ),
        ({"a": {"0": 5, "1": 6}}, {"a": [5, 6]}),
        ({"data": [{"a": "x" * 200}, None, {"a": "é\n"}]}, {"a": ["x" * 200, None, "é\n"]}),
    ],
)
def test_json_document_keeps_every_record(read_json, document, expected):
    assert read_json(document).columns == expected


def test_json_note_names_skipped_values(read_json):
    assert "outside the records: $.count." in read_json({"count": 1, "data": [{"a": 1}]}).notes


def test_json_lines_with_one_line_is_one_record(read_text):
    loaded = read_text('{"order": 1, "items": [{"a": 1.50}, {"a": 2}]}\n', "a.jsonl")
    assert loaded.columns == {"order": [1], "items": [[{"a": 1.5}, {"a": 2}]]}


def test_duplicate_key_keeps_both_values(read_text):
    assert read_text('{"a": 1, "a": 2}', "a.json").columns == {"a": [1], "a_1": [2]}


def test_dissimilar_tables_are_refused_with_their_paths(read_json):
    with pytest.raises(
        Error, match=r'\$.users \(1 record\), \$.shop\["all orders"\] \(2 records\).*json_path'
    ):
        read_json(UNLIKE_TABLES)


@pytest.mark.parametrize(
    "path", ['$.shop["all orders"]', "shop.all orders", "$.shop.*", "$['shop']", "shop.*[*]"]
)
def test_json_path_chooses_table(read_json, path):
    assert read_json(UNLIKE_TABLES, json_path=path).columns == {"id": [7, 7], "total": [2, 2]}


def test_json_path_applies_to_each_line(read_text):
    loaded = read_text('{"rows": [{"a": 1}]}\n{"rows": [{"a": 2}, {"a": 3}]}', "a.jsonl", json_path="rows")
    assert loaded.columns == {"key": [0, 1, 1], "a": [1, 2, 3]}


@pytest.mark.parametrize(
    ("path", "message"), [("user", r"selects no records.*\$.users"), ("a[", "not a path")]
)
def test_wrong_json_path_is_refused(read_json, path, message):
    with pytest.raises(Error, match=message):
        read_json(UNLIKE_TABLES, json_path=path)


def test_json_path_is_accepted_in_sql(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(UNLIKE_TABLES))
    result = ptreedb.connect().sql(f"SELECT name FROM source('{path}', json_path => '$.users')")
    assert result.fetchall() == [("a",)]


@pytest.mark.parametrize(
    "values",
    [
        ["1.10", "1.1"],
        [" a ", "e\N{COMBINING ACUTE ACCENT}", "", None],
        ["1,234.5", "7"],
        ["12 kg", "5 kg"],
        ["+5", "1e3"],
        ["-0", "1"],
        ["TRUE", "false"],
        ["1.2.10", "1.2.11"],
        ["NA", ""],
        [*["536365"] * 20, "C536366"],
        [*["2024-01-31"] * 20, "2024-02-31"],
        ["9007199254740993", "0.5"],
    ],
)
def test_quoted_string_keeps_its_characters(read_json, values):
    assert read_json([{"v": value} for value in values]).columns == {"v": values}


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["1", "-20", "n/a"], {}, [1, -20, None]),
        (["1.5", 2, "Infinity"], {}, [1.5, 2, float("inf")]),
        (["19.90", "5.00"], {}, [Decimal("19.90"), Decimal("5.00")]),
        ([1, "007"], {}, ["1", "007"]),
        (["1.10", "1.1"], {"types": {"v": "DOUBLE"}}, [1.1, 1.1]),
        (["1,5", 1.234], {"decimal": ","}, [1.5, 1.234]),
        (["31.01.2024"], {"date_format": "%d.%m.%Y"}, [date(2024, 1, 31)]),
    ],
)
def test_quoted_string_converts_if_exact_or_requested(read_json, values, options, expected):
    assert read_json([{"v": value} for value in values], **options).columns == {"v": expected}


def test_quoted_strings_are_typed_over_all_files(tmp_path):
    (tmp_path / "1.json").write_text('[{"v": "1.10"}]')
    (tmp_path / "2.json").write_text('[{"v": "1.1"}]')
    assert read_source(str(tmp_path / "*.json")).columns == {"v": ["1.10", "1.1"]}


def test_fraction_keeps_its_digits(read_text):
    text = '{"a": 12345678901234567.89}\n{"a": 1.10}'
    assert read_text(text, "a.json").columns == {"a": [Decimal("12345678901234567.89"), Decimal("1.10")]}
    assert read_text(text, "a.json", types={"a": "VARCHAR"}).columns == {
        "a": ["12345678901234567.89", "1.10"]
    }


@pytest.mark.usefixtures("buffer_size")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"data": [\n' + '{"a": 1},\n' * 20 + '{"a": oops}]}',
            r"Expecting value at character 218 \(line 22\)",
        ),
        ('[{"a": "' + "x" * 100, "Unterminated string"),
        (r'[{"a": "\ud800"}]', "unpaired surrogate"),
        ('[{"a": 1}, 2]', "mixes objects with other values"),
    ],
)
def test_invalid_json_is_refused_with_its_cause(read_text, text, message):
    with pytest.raises(Error, match=message):
        read_text(text, "a.json")
