"""`memory_limit`: its syntax, its errors, streamed results, and the cleanup of spill files."""

import re
import subprocess
import sys

import numpy as np
import pytest
from pyarrow import parquet

import ptreedb
from ptreedb.common.arrow import is_mapped
from ptreedb.features import selection
from ptreedb.operators.outliers.partitioned import run, top_n, trees
from ptreedb.operators.outliers.partitioned.budget import allocate_budget
from ptreedb.operators.outliers.partitioned.executor import TaskExecutor
from ptreedb.operators.outliers.partitioned.spill import SUFFIX, create_spill
from ptreedb.runtime import memory
from ptreedb.storage import backends
from tests.operators.outliers.partitioned.assertions import (
    assert_equal,
    compare_executors,
    list_spill_directories,
    store_table,
)
from tests.support.cli import run_cli as command
from tests.support.datasets import generate_rows

SMALL_LIMIT = "100kB"


@pytest.fixture
def directory(tmp_path):
    rows = generate_rows("normal", 1000, 2)
    return store_table(tmp_path / "db", {"x": rows[:, 0], "y": rows[:, 1], "city": ["Oslo", "Porto"] * 500})


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2 * 10**9), (" 1.5 gib", 3 << 29), ("512M", 512 * 10**6), ("9B", 9), (4096, 4096)],
)
def test_parse_size_accepts_units(text, size):
    assert memory.parse_size("limit", text) == size


@pytest.mark.parametrize("size", ["2", "GB", "-1GB", "0MB", "2 parsecs", 1.5, True, -3])
def test_invalid_size_raises(size):
    with pytest.raises(ptreedb.QueryError, match="memory_limit must be an amount with its unit"):
        ptreedb.connect(memory_limit=size)


def test_invalid_scheduler_and_spill_directory_raise(tmp_path):
    with pytest.raises(ptreedb.QueryError, match="scheduler must be a Dask scheduler's address"):
        ptreedb.connect(scheduler=8786)
    with pytest.raises(ptreedb.QueryError, match="spill_folder must be an existing directory"):
        ptreedb.connect(spill_folder=tmp_path / "missing")


@pytest.mark.skipif(sys.platform != "linux", reason="control groups")
def test_default_limit_respects_cgroup(tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name in "memory.max", "memory/memory.limit_in_bytes":
        (tmp_path / name).write_text("1000000\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert memory.get_default_memory_limit.__wrapped__() == 800_000


def test_small_table_runs_in_memory(directory):
    assert not any(
        "partition" in note
        for note in ptreedb.connect(directory, memory_limit="9MB")["t"].outliers("mst").notes
    )


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (lambda t: t.outliers("cof"), "Out-of-core execution supports only the methods mst, "),
        (lambda t: t.outliers("mst", per="city"), r"does not support per=\['city'\]"),
        (lambda t: t.outliers("mst", duplicates="once"), "does not support duplicates='once'"),
        (lambda t: t.outliers("mst", columns=["x", "city"]), "does not support text columns"),
        (lambda t: t.knn(3), r"knn\(\) on 1,000 rows of 2 columns"),
        (lambda t: t.neighbors({"x": 0, "y": 0}, k=1, scale="auto"), "Scaling 1,000 rows"),
        (lambda t: t.outliers("mst", top=1).explain(5), "Explaining a score on 1,000 rows"),
    ],
)
def test_memory_error_names_cause_and_sufficient_limit(directory, query, cause):
    with pytest.raises(ptreedb.MemoryLimitError, match=cause) as error:
        query(ptreedb.connect(directory, memory_limit="90kB")["t"])
    sufficient_limit = re.search(r"needs a memory_limit of about (\S+), and it is 90KB", str(error.value))[1]
    query(ptreedb.connect(directory, memory_limit=sufficient_limit)["t"])


def test_oversized_result_raises(directory, monkeypatch):
    monkeypatch.setattr(run, "MIN_TASK_BYTES", 0)
    table = ptreedb.connect(directory, memory_limit=SMALL_LIMIT)["t"]
    with pytest.raises(ptreedb.QueryError, match="The top 900 needs a memory_limit of about"):
        table.outliers("mst", top=900)
    with pytest.raises(ptreedb.QueryError, match="rows are above the threshold"):
        table.outliers("mst", threshold=0)
    assert not list_spill_directories(directory)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ({"x": [1.0, 2.0, None] * 200}, {"k": 450}),
        ({"x": [1, 1, 1, 2, None] * 100, "y": [5, 5, 5, None, 6] * 100}, {}),
    ],
)
def test_errors_match_in_memory_errors(tmp_path, rows, options):
    messages = []
    for limit in None, "5kB":
        with pytest.raises(ptreedb.QueryError) as error:
            ptreedb.connect(store_table(tmp_path, rows), memory_limit=limit)["t"].outliers("mst", **options)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_all_rows_stream_to_a_table_and_to_files(directory, tmp_path):
    expected = ptreedb.connect(directory)["t"].outliers("mst")
    with ptreedb.connect(directory, memory_limit=SMALL_LIMIT) as db:
        assert is_mapped(db["t"].outliers("mst").arrow())
        db.sql("CREATE TABLE scores AS SELECT * EXCLUDE (rowid) FROM outliers(t, method => 'mst')")
        assert db["scores"].rows().fetchall() == [row[1:] for row in expected.fetchall()]
        db.sql(f"COPY (FROM outliers(t, method => 'mst')) TO '{tmp_path / 'copied.parquet'}'")
    options = "--table", "t", "--all", "--memory-limit", SMALL_LIMIT, "--output", tmp_path / "saved.parquet"
    assert "partitions" in command("outliers", directory, "--method", "mst", *options).succeeded().err
    for name in "copied", "saved":
        assert parquet.read_table(tmp_path / f"{name}.parquet").to_pylist() == expected.arrow().to_pylist()


def test_sql_without_table_columns_matches(directory):
    compare_executors(
        directory,
        lambda db: db.sql(
            "SELECT outlier_score FROM outliers(t, method => 'mst') ORDER BY outlier_score DESC LIMIT 4"
        ),
    )
    compare_executors(
        directory,
        lambda db: db.sql("SELECT max(outlier_rank) FROM outliers(t, method => 'mst')"),
        SMALL_LIMIT,
    )


def test_unstored_source_spills_planes(tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "MIN_RESIDENT_BYTES", 0)
    rows = generate_rows("normal", 2000, 3)
    assert_equal(
        ptreedb.outliers(rows, "mst", top=5, memory_limit=SMALL_LIMIT, spill_folder=tmp_path),
        ptreedb.outliers(rows, "mst", top=5),
    )
    assert not list(tmp_path.iterdir())
    db = ptreedb.connect(memory_limit=SMALL_LIMIT, spill_folder=tmp_path)
    tmp_path.rmdir()
    with pytest.raises(ptreedb.StorageError, match="Cannot spill to"):
        db.load("t", rows)


@pytest.mark.parametrize("repeats", [False, True])
def test_key_is_detected_in_several_passes(monkeypatch, repeats):
    monkeypatch.setattr(selection, "MIN_VALUES_PER_PASS", 50)
    ids = np.random.default_rng(0).permutation(400) * 3
    ids[7] = ids[300] if repeats else ids[7]
    notes = ptreedb.outliers({"id": ids, "x": np.arange(400.0) ** 2}, "mst", top=1, memory_limit="10kB").notes
    assert ("Left out id (a key)." in notes) != repeats


@pytest.mark.parametrize(
    ("module", "name", "failure", "expected_error"),
    [
        (trees, "build_tree", OSError(28, "No space left on device"), ptreedb.StorageError),
        (top_n, "search_top_n", KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_failure_removes_spill(directory, monkeypatch, module, name, failure, expected_error):
    def fail(*_):
        assert list_spill_directories(directory)
        raise failure

    monkeypatch.setattr(module, name, fail)
    with pytest.raises(expected_error):
        ptreedb.connect(directory, memory_limit=SMALL_LIMIT)["t"].outliers("mst", top=3)
    assert not list_spill_directories(directory)


def test_only_abandoned_spills_are_removed(directory):
    script = f"""
import os, pathlib
from ptreedb.operators.outliers.partitioned.spill import create_spill
with create_spill(pathlib.Path({str(directory)!r})) as spill:
    spill.write("rows", {{}})
    os._exit(9)
"""
    with create_spill(directory) as active_spill:
        active_spill.write("rows", {})
        assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
        assert len(list_spill_directories(directory)) == 2
        (user_directory := directory / f"mine{SUFFIX}").mkdir()
        (user_directory / "notes").touch()
        ptreedb.connect(directory, memory_limit=SMALL_LIMIT)["t"].outliers("mst", top=1)
        assert set(list_spill_directories(directory)) == {active_spill.path, user_directory}


def test_spill_in_world_writable_directory_is_private(tmp_path):
    tmp_path.chmod(0o1777)
    with create_spill(tmp_path) as spill:
        assert spill.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("n", "d", "k"), [(4 * 10**9, 8, 20), (10**8, 500, 20), (10**7, 2, 50_000)])
def test_slots_are_reduced_before_memory_error(n, d, k):
    def allocate(limit):
        return allocate_budget(TaskExecutor(None, None, 64, 64, limit, True), "mst", n, d, k)[0]

    with pytest.raises(ptreedb.QueryError, match="needs a memory_limit") as error:
        allocate(10**8)
    sufficient_limit = memory.parse_size("limit", re.search(r"about (\S+),", str(error.value))[1])
    assert allocate(sufficient_limit).slots == 1
    assert allocate(100 * sufficient_limit).slots == 64
