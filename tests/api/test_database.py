import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import ptreedb
from ptreedb.ingest.options import LOAD_OPTIONS
from ptreedb.operators.options import OUTLIERS_OPTIONS

BATCH_ROW_COUNT = 100


@pytest.fixture(params=["memory", "directory"])
def db(request, tmp_path):
    with ptreedb.connect(tmp_path / "db" if request.param == "directory" else None) as database:
        yield database


def get_scores(result):
    return result.arrow()["outlier_score"].to_pylist()


def test_load_modes_create_append_and_replace(db):
    table = db.load("t", {"x": [1], "y": ["a"]}, mode="append")
    with pytest.raises(ptreedb.Error, match="already exists"):
        db.load("T", {"x": [2]})
    db.load("t", {"y": ["b"], "x": [2]}, mode="append")
    assert table.rows().fetchall() == [(1, "a"), (2, "b")]
    db.load("t", {"z": [3]}, mode="replace")
    assert (table.columns, len(table), db.tables, "T" in db) == (["z"], 1, ["t"], True)
    db.drop("t")
    assert db.tables == []


def test_table_can_be_appended_to_itself(db):
    table = db.load("t", {"x": [1, 2]})
    assert db.load("t", table, mode="append").rows().fetchall() == [(1,), (2,), (1,), (2,)]
    assert db.load("u", db.sql("SELECT max(x) FROM t")).rows().fetchall() == [(2,)]


def test_database_directory_is_a_source(tmp_path):
    with ptreedb.connect(tmp_path) as db:
        db.load("a", {"x": [0, 1, 3, 7, 50]})
        assert get_scores(ptreedb.outliers(tmp_path, "mst", k=2, scale="none")) == [2, 2, 2, 4, 43]
        db.load("b", {"x": [1]})
    with pytest.raises(ptreedb.Error, match="option table: 'a', 'b'"):
        ptreedb.outliers(tmp_path)
    assert ptreedb.connect().load("copy", tmp_path, table="b").rows().fetchall() == [(1,)]


def test_scores_are_in_frame_order():
    frame = pd.DataFrame({"x": [50, 0, 7, 1, 3], "tags": [[1], [], [], [], []]}, index=[9, 7, 5, 3, 1])
    result = ptreedb.outliers(frame, "mst", k=2, scale="none")
    assert get_scores(result) == [43, 2, 4, 2, 2]
    assert result.arrow()["tags"].to_pylist() == frame["tags"].tolist()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda db: db["order"], "Did you mean 'orders'"),
        (lambda db: db["orders"]["amonut"], "Did you mean 'amount'"),
        (lambda db: db["orders"].outliers(colums=["amount"]), "Did you mean 'columns'"),
        (lambda db: db["orders"].outliers(where=[True, False, True]), "P-tree"),
        (lambda db: db.load({"x": [1]}, "t"), "name first"),
        (lambda db: db["orders"][db["orders"]["amount"] > 1], "table.rows"),
        (lambda db: db["orders"].delete(None), "takes a PTree"),
        (lambda db: db.load("t", {"x": [1]}, mode="apend"), "Did you mean 'append'"),
        (lambda db: db.load("t", "t.csv", seperator=";"), "Did you mean 'separator'"),
        (lambda db: ptreedb.outliers("t.csv", tpo=1), "Did you mean 'top'"),
        (lambda db: ptreedb.connect(threads=0), "at least 1"),
        (lambda db: ptreedb.connect(7), "path of a database directory"),
        (lambda db: ptreedb.connect("postgresql://ann:hunter2@db/shop"), "not a URL"),
        (lambda db: (db.close(), db.tables), "closed"),
    ],
)
def test_invalid_call_raises_a_descriptive_error(call, cause):
    db = ptreedb.connect()
    db.load("orders", {"amount": [1, 2, 4]})
    with pytest.raises(ptreedb.Error, match=cause):
        call(db)


def test_read_only_database_rejects_creation_and_writes(tmp_path):
    with pytest.raises(ptreedb.Error, match="no database"):
        ptreedb.connect(tmp_path / "db", read_only=True)
    assert list(tmp_path.iterdir()) == []
    ptreedb.connect(tmp_path / "db").load("t", {"x": [1]})
    db = ptreedb.connect(tmp_path / "db", read_only=True)
    for change in (lambda: db.drop("t"), lambda: db.load("u", {"x": [1]}), lambda: db.sql("DELETE FROM t")):
        with pytest.raises(ptreedb.Error, match="reading only"):
            change()
    assert len(db["t"]) == 1


def test_docstrings_list_the_declared_options():
    assert [
        o.name for o in OUTLIERS_OPTIONS + LOAD_OPTIONS if f"\n{o.name} : " not in ptreedb.outliers.__doc__
    ] == []


def append_and_read(db, seed):
    """Each batch sums to 0, so any committed state does."""
    half = np.random.default_rng(seed).integers(0, 1000, BATCH_ROW_COUNT // 2)
    table = db.load("t", {"x": np.concatenate([half, -half])}, mode="append")
    [(count, total)] = db.sql("SELECT count(*), sum(x + 0) FROM t").fetchall()
    assert (count % BATCH_ROW_COUNT, total) == (0, 0)
    assert sum(table.outliers(k=3).arrow()["x"].to_pylist()) == 0
    pinned = table.snapshot()
    assert ((pinned["x"] > 0) | (pinned["x"] <= 0)).root_count == len(pinned)


def test_threads_share_a_database(db):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: append_and_read(db, seed), range(16)))
    assert len(db["t"]) == 16 * BATCH_ROW_COUNT


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_database_works_after_fork(db, request):
    append_and_read(db, 0)
    children = [
        multiprocessing.get_context("fork").Process(target=append_and_read, args=(db, n)) for n in (1, 2)
    ]
    for child in children:
        child.start()
    append_and_read(db, 3)
    for child in children:
        child.join(60)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0]
    assert len(db["t"]) == BATCH_ROW_COUNT * (4 if request.node.callspec.id == "directory" else 2)
