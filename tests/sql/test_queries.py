"""Every file in queries/ runs unmodified from the project directory."""

import shutil
from pathlib import Path

import pytest

import ptreedb

PROJECT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch):
    shutil.copytree(PROJECT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    with ptreedb.connect() as db:
        yield lambda name: db.sql((PROJECT / "queries" / name).read_text())


@pytest.mark.parametrize("path", sorted(PROJECT.glob("queries/*.sql")), ids=lambda path: path.stem)
def test_example_query_has_a_comment_and_returns_rows(path, run):
    assert path.read_text().startswith("-- ")
    assert len(run(path.name)) > 0


def test_top_outliers_query_matches_python_api(run):
    assert run("top_outliers.sql").arrow().equals(ptreedb.outliers("examples/orders.csv", top=10).arrow())


def test_saved_table_excludes_only_the_outliers(run):
    run("save_without_outliers.sql")
    ranking = ptreedb.outliers("examples/orders.csv").arrow().to_pylist()
    saved = ptreedb.connect().sql("SELECT amount FROM 'clean_orders.parquet'").fetchall()
    assert saved == [(row["amount"],) for row in ranking if (row["outlier_rank"] or 6) > 5]
