"""A real cluster of worker processes on this machine."""

import os
import signal
import socket
import sys
from importlib import metadata

import numpy as np
import pytest

import ptreedb
from ptreedb.operators.outliers.partitioned import training_set
from tests.operators.outliers.partitioned.assertions import (
    assert_equal,
    compare_executors,
    list_spill_directories,
    store_table,
)
from tests.support.cli import run_cli
from tests.support.datasets import generate_rows

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def directory(tmp_path):
    rows = generate_rows("clustered", 1500, 2)
    rows[::50, 0] = np.nan
    return store_table(tmp_path / "db", rows)


@pytest.mark.parametrize("options", [{"top": 20}, {"method": "lof"}])
def test_cluster_result_equals_in_memory_result(client, directory, options):
    def query(db):
        return db["t"].outliers(where=db["t"]["x1"] < 1, **{"method": "mst", **options})

    with distributed.get_task_stream(client) as stream:
        assert compare_executors(directory, query, limit=None, scheduler=client) >= 4
    assert len({task["worker"] for task in stream.data}) == 2
    assert set(
        client.run(
            lambda: len(sys.modules["ptreedb.operators.outliers.partitioned.executor"].OPEN_TABLES)
        ).values()
    ) == {0}


def test_scheduler_flag_uses_cluster(client, directory):
    local = run_cli("outliers", directory, "--method", "mst", "--format", "csv")
    clustered = run_cli(
        "outliers", directory, "--method", "mst", "--format", "csv", "--scheduler", client.scheduler.address
    )
    assert clustered.succeeded().out == local.out
    assert "on the cluster" in clustered.err


def test_unsupported_query_runs_locally(client, directory):
    result = ptreedb.connect(directory, scheduler=client)["t"].outliers("mst", duplicates="once", top=1)
    assert (
        result.notes[-1] == "Ran in this process. Out-of-core execution does not support duplicates='once'."
    )
    result = ptreedb.outliers({"x": [0, 1, 3, 7, 50]}, "mst", top=1, scheduler=client)
    assert result.fetchall()[0][:2] == (4, 50)
    assert result.notes[-1].startswith("Ran in this process.")


def test_concurrent_commits_are_invisible(client, directory, monkeypatch):
    expected, create_partitions = (
        ptreedb.connect(directory)["t"].outliers("mst", top=5),
        training_set.create_partitions,
    )

    def commit_then_partition(*arguments):
        with ptreedb.connect(directory) as db:
            db.load("t", np.full((1, 2), 99.0), mode="append")
            db.sql("DELETE FROM t WHERE rowid < 1000; VACUUM")
        return create_partitions(*arguments)

    monkeypatch.setattr(training_set, "create_partitions", commit_then_partition)
    assert_equal(ptreedb.connect(directory, scheduler=client)["t"].outliers("mst", top=5), expected)


def test_worker_version_mismatch_raises(client, directory, tmp_path):
    (tmp_path / "ptreedb-9.9.dist-info").mkdir()
    (tmp_path / "ptreedb-9.9.dist-info" / "METADATA").write_text("Name: ptreedb\nVersion: 9.9\n")
    one = [next(iter(client.nthreads()))]
    client.run(lambda: sys.path.insert(0, str(tmp_path)), workers=one)
    try:
        with pytest.raises(
            ptreedb.Error, match=f"has ptreedb 9.9, and this process has {metadata.version('ptreedb')}"
        ):
            ptreedb.connect(directory, scheduler=client)["t"].outliers("mst")
    finally:
        client.run(lambda: sys.path.pop(0), workers=one)
    assert not list_spill_directories(directory)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("spills_elsewhere", [False, True])
def test_unshared_directory_raises(client, directory, tmp_path, monkeypatch, spills_elsewhere):
    monkeypatch.chdir(directory.parent)  # The same path then names another directory in each process.
    db = ptreedb.connect(
        "/proc/self/cwd/db", scheduler=client, spill_folder=tmp_path if spills_elsewhere else None
    )
    with pytest.raises(ptreedb.StorageError, match=r"On the worker tcp://127.* at the same path"):
        db["t"].outliers("mst")
    assert not list_spill_directories(directory)


def test_unreachable_scheduler_raises(directory, monkeypatch):
    monkeypatch.setattr("ptreedb.operators.outliers.partitioned.dask_executor.TIMEOUT_SECONDS", 0.2)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        with pytest.raises(ptreedb.QueryError, match="No Dask scheduler answers"):
            ptreedb.connect(directory, scheduler=f"tcp://127.0.0.1:{listener.getsockname()[1]}")[
                "t"
            ].outliers("mst")


def test_run_survives_killed_worker(client, directory, tmp_path):
    marker_file = tmp_path / "killed"

    def die_while_writing_a_tree():
        from ptreedb.operators.outliers.partitioned.spill import Spill

        write = Spill.write

        def write_and_die(spill, name, arrays):
            if name.startswith("tree-"):
                with spill.create_file(name) as file:
                    file.write(b"half")
                    marker_file.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            write(spill, name, arrays)

        Spill.write = write_and_die

    client.run(die_while_writing_a_tree, workers=[next(iter(client.nthreads()))])
    compare_executors(directory, {}, "300kB", scheduler=client)
    assert marker_file.exists()


@pytest.mark.parametrize("options", [{"top": 20}, {}, {"time_column": "x1", "flagged_only": True}])
def test_model_result_on_the_cluster_equals_local_result(client, directory, options):
    result = ptreedb.connect(directory, scheduler=client)["t"].outliers("auto", **options)
    assert "Ran on the cluster." in result.notes
    assert result.df().equals(ptreedb.connect(directory)["t"].outliers("auto", **options).df())
