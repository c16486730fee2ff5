"""Adding a detector takes one module and one registry entry, and adding an option takes one field.

Each test makes that edit in a copy of the source files, which a new process imports before the originals.
"""

import subprocess
import sys
from pathlib import Path

import ptreedb

PREAMBLE = """
import sys, numpy as np, pytest, ptreedb, ptreedb.detectors, ptreedb.operators
ptreedb.detectors.__path__.insert(0, sys.argv[1] + "/detectors")
ptreedb.operators.__path__.insert(0, sys.argv[1] + "/operators")
from tests.support.cli import run_cli
db = ptreedb.connect()
table = db.load("t", {"x": [0, 1, 3, 7, 50]})
rows = np.random.default_rng(0).normal(size=(600, 2))
"""


def insert_line(directory, module_path, anchor, line):
    source = (Path(ptreedb.__file__).parent / module_path).read_text()
    assert source.count(anchor) == 1
    (directory / module_path).parent.mkdir()
    (directory / module_path).write_text(source.replace(anchor, f"{line}\n{anchor}"))


def run_script(directory, script):
    command = [sys.executable, "-c", PREAMBLE + script, directory]
    process = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr


def test_new_detector_works_in_every_interface_and_executor(tmp_path):
    entry = '_NearestRowsSpec("nearest", "Distance to the nearest row", is_bounded_by_k_distance=True),'
    insert_line(tmp_path, "detectors/registry.py", '        DetectorSpec(\n            "cf",', entry)
    (tmp_path / "detectors/nearest.py").write_text("""
from ptreedb.detectors.interface import Scores
from ptreedb.detectors.neighbor_scoring import score_by_neighbors

def detect(context):
    return score_by_neighbors(context, lambda _, batch: Scores(batch.distances[:, 0]))
""")
    run_script(
        tmp_path,
        """
assert table.outliers("nearest", k=2, scale="none")["outlier_score"].tolist() == [1, 1, 2, 4, 43]
assert db.sql("SELECT x FROM outliers(t, method => 'nearest', top => 1)").fetchall() == [(50,)]
assert "Distance to the nearest row" in run_cli("methods").out
partitioned = ptreedb.outliers(rows, "nearest", top=5, memory_limit="50kB")
assert "partitions" in partitioned.notes[-1]
assert partitioned.arrow() == ptreedb.outliers(rows, "nearest", top=5).arrow()
""",
    )


def test_new_option_is_validated_documented_keyed_and_refused_out_of_core(tmp_path):
    field = '    max_lag: int = declare_option("integer", "The largest lag.", 0, minimum=0)'
    insert_line(tmp_path, "operators/options.py", "    per: tuple[str, ...] = declare_option(", field)
    run_script(
        tmp_path,
        """
from ptreedb.operators.options import OutlierOptions
assert "max_lag : int, default=0" in ptreedb.Table.outliers.__doc__
assert "--max-lag" in run_cli("outliers", "--help").out
assert len(db.sql("FROM outliers(t, method => 'mst', max_lag => 2)")) == 5
with pytest.raises(ptreedb.QueryError, match="max_lag must be at least 0"):
    table.outliers("mst", max_lag=-1)
assert OutlierOptions(max_lag=2).to_index_options() != OutlierOptions().to_index_options()
with pytest.raises(ptreedb.MemoryLimitError, match="does not support max_lag=2"):
    ptreedb.outliers(rows, "mst", max_lag=2, memory_limit="50kB")
""",
    )
