"""What the library requires of the operating system and of the interpreter's life cycle."""

import os
import subprocess
import sys

import psutil

from ptreedb.runtime import memory


def run_script(script, directory, **environment):
    process = subprocess.run(
        [sys.executable, "-c", script],
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.split()


def test_database_works_without_posix_only_functions(tmp_path):
    script = """
import mmap, os
del os.sysconf, os.O_DIRECTORY, mmap.MADV_DONTNEED
import pyarrow as pa, ptreedb
from ptreedb.common.arrow import map_table, stream_batches
db = ptreedb.connect("db")
db.load("t", {"x": [0, 1, 3, 7, 50]})
db.check()
db["t"].outliers(k=2, top=1).save("top.arrow")
with open("top.arrow", "rb") as file:
    print(*(batch["x"][0] for batch in stream_batches(map_table(file))))
"""
    assert run_script(script, tmp_path) == ["50"]


def test_default_memory_limit_is_a_share_of_physical_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    expected = int(psutil.virtual_memory().total * 0.8)
    assert memory.get_default_memory_limit.__wrapped__() == expected
    monkeypatch.setattr(memory, "_read_linux_limits", list)
    assert memory.get_default_memory_limit.__wrapped__() == expected


def test_queries_run_after_the_main_thread_has_finished(tmp_path):
    script = """
import threading, ptreedb

def run_queries():
    threading.main_thread().join()
    db = ptreedb.connect(threads=2)
    db.sql("COPY (SELECT range AS x, range * range AS y FROM range(500)) TO 'rows.csv'")
    db.load("t", "rows.csv")
    print(db.sql("SELECT sum(x * 2) FROM t").fetchall()[0][0], len(db["t"].outliers(top=3)))

threading.Thread(target=run_queries).start()
"""
    assert run_script(script, tmp_path) == ["249500", "3"]


def test_first_compilation_in_the_library_starts_no_subprocess(tmp_path):
    script = """
import sys, ptreedb
db = ptreedb.connect()
sys.addaudithook(lambda event, arguments: print(arguments[1]) if event == "subprocess.Popen" else None)
db.load("t", {"x": [1.5, 2]})
print(len(db["t"]))
"""
    assert run_script(script, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) == ["2"]
