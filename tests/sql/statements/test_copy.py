import gzip

import pytest

import ptreedb


@pytest.mark.parametrize(
    ("name", "options", "separator"),
    [
        ("out.tsv", "", "\t"),
        ("out.tsv", "(HEADER true)", "\t"),
        ("out.tsv", "WITH CSV HEADER", "\t"),
        ("out.TSV.gz", "WITH (HEADER)", "\t"),
        ("out.tsv", "(SEP '|')", "|"),
        ("out.csv", "(HEADER)", ","),
    ],
)
def test_copy_delimiter_defaults_by_extension(db, tmp_path, name, options, separator):
    db.sql(f"COPY orders TO '{tmp_path / name}' {options}")
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "rt") as file:
        assert file.readline().strip().split(separator) == ["city", "amount", "items"]


def test_copy_to_xlsx_rejects_options(db, tmp_path):
    with pytest.raises(ptreedb.Error, match=r"\.xlsx takes no options"):
        db.sql(f"COPY orders TO '{tmp_path / 'out.xlsx'}' (HEADER)")


@pytest.mark.parametrize(
    "target", ["'out.csv'", "out.csv", "('out' || '.csv')", "'out.csv' (USE_TMP_FILE true)"]
)
def test_copy_over_a_file_changes_no_other_file(db, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp_out.csv").write_text("unrelated")
    (tmp_path / "out.csv").write_text("previous")
    db.sql(f"COPY (SELECT 1 AS a) TO {target}")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"tmp_out.csv": "unrelated", "out.csv": "a\n1\n"}


def test_failed_copy_keeps_the_previous_file(db, tmp_path):
    (tmp_path / "out.csv").write_text("previous")
    with pytest.raises(ptreedb.Error, match="Could not convert"):
        db.sql("COPY (SELECT city::INTEGER FROM orders) TO ?", [str(tmp_path / "out.csv")])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "previous"}
