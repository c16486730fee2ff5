"""Whole commands, timed and measured from outside the process.

    python benchmarks/commands.py DATA_DIRECTORY

start   --help, and the README's command on a first run and a later one
script  from a CSV file to its top 20, beside the pandas and PyOD script that it replaces
memory  the peak of a top 30 on each stored table of DATA_DIRECTORY, above that of the same command on a tiny table
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from search import SHAPES, read_numeric_rows
from timing import PTREEDB, create_parser, run_command

import ptreedb

ORDERS = Path(__file__).parents[1] / "examples" / "orders.csv"
SCRIPT = """
import sys
import pandas as pd
from pyod.models.knn import KNN
frame = pd.read_csv(sys.argv[1])
scores = KNN(n_neighbors=20, n_jobs=-1).fit((frame - frame.mean()) / frame.std(ddof=0)).decision_scores_
print(*pd.Series(scores).nlargest(20).index)
"""


def run_start(temporary_directory, _):
    readme, cache = (PTREEDB, "outliers", ORDERS, "--top", "5"), str(temporary_directory / "kernels")
    print("| command | seconds |\n| --- | --- |")
    print(f"| `ptreedb --help` | {run_command(PTREEDB, '--help', repeats=3).seconds:.2f} |")
    print(f"| the README's, first run | {run_command(*readme, NUMBA_CACHE_DIR=cache).seconds:.1f} |")
    print(f"| the README's, later | {run_command(*readme, repeats=3, NUMBA_CACHE_DIR=cache).seconds:.2f} |")


def run_script(temporary_directory, _):
    print("| rows x 8 | pandas and PyOD | ptreedb | |\n| --- | --- | --- | --- |")
    for n in (1_000, 100_000, 1_000_000):
        path = temporary_directory / "rows.csv"
        pd.DataFrame(SHAPES["clustered"](np.random.default_rng(0), n, 8)).add_prefix("x").round(5).to_csv(
            path, index=False
        )
        baseline, _, expected = run_command(
            sys.executable, "-c", SCRIPT, path, repeats=2 if n < 1_000_000 else 1
        )
        ours, _, rows = run_command(
            PTREEDB, "outliers", path, "--method", "knn", "--scale", "standard", "--format", "csv", repeats=3
        )
        assert [line.split(",")[0] for line in rows[1:]] == expected[0].split()
        print(f"| {n:,} | {baseline:.2f} s | {ours:.2f} s | {baseline / ours:.1f}x |", flush=True)


def run_memory(temporary_directory, data_directory):
    def measure_peak(rows):
        with ptreedb.connect(temporary_directory / "db") as db:
            db.load("t", rows, mode="replace")
        command = (
            PTREEDB,
            "outliers",
            temporary_directory / "db",
            "--table=t",
            "--method=mst",
            "--k=10",
            "--top=30",
        )
        run_command(*command)  # Compiling takes memory of its own.
        return run_command(*command).peak_bytes

    interpreter = measure_peak(np.random.default_rng(0).normal(size=(2000, 3)))
    print(f"| table | as float64 | peak above {interpreter / 1e6:.0f} MB | |\n| --- | --- | --- | --- |")
    for path in sorted(data_directory.iterdir()):
        rows = read_numeric_rows(path)
        size, used = rows.size * 8, measure_peak(rows) - interpreter
        print(f"| {path.stem} | {size / 1e6:.0f} MB | {used / 1e6:.0f} MB | {used / size:.1f}x |", flush=True)


def main():
    parts = {part.__name__.removeprefix("run_"): part for part in (run_start, run_script, run_memory)}
    parser = create_parser(__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](Path(temporary_directory), arguments.data_directory)
            print()


if __name__ == "__main__":
    main()
