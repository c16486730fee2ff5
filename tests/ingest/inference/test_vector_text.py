"""Text cells in pgvector's format are loaded as vectors."""

import pytest

import ptreedb


@pytest.fixture
def load_cells(tmp_path):
    database = ptreedb.connect()

    def load_cells(cells, **options):
        lines = [f'{row},"{cell}"\n' for row, cell in enumerate(cells)]
        (tmp_path / "vectors.csv").write_text("".join(["id,x\n", *lines]))
        return database.load("t", tmp_path / "vectors.csv", **options).rows().arrow()["x"].to_pylist()

    return load_cells


def test_vector_text_is_parsed(load_cells):
    assert load_cells(["", "[0.5,-1,3e-05]", "[1, 2.25, 3]"]) == [None, [0.5, -1, 3e-05], [1, 2.25, 3]]


@pytest.mark.parametrize(
    "cells", [["[1,2]", "[3,4]"], ["[0.5,1]", "[a,b]"], ["[0.5,1]", "see above"], ["[0.5,12345678901234567]"]]
)
def test_other_bracketed_text_stays_text(load_cells, cells):
    assert load_cells(cells) == cells


def test_text_type_overrides_vector_inference(load_cells):
    assert load_cells(["[0.5,1]"], types={"x": "VARCHAR"}) == ["[0.5,1]"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("[0.5,1]", "[2,3.5]", [[0.5, 1], [2, 3.5]]), ("[2,3]", "[0.5,1]", ["[2,3]", "[0.5,1]"])],
)
def test_append_keeps_stored_type(load_cells, first, second, expected):
    load_cells([first])
    assert load_cells([second], mode="append") == expected
