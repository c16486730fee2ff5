"""Every feature through Python, SQL and the command line, beside its best peer, with the answers compared.

    python benchmarks/features.py [--rows 1000 100000 1000000] [--only NAME...]

The table has 8 clustered columns and one of 20 shops. Python and SQL are timed in a process that has its kernels
loaded, with no cached tree. The command is a whole process, and its peak memory is taken from outside. A detector's
peer is that of detectors.py. Growth is the Python time over that at the size before.
"""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
from detectors import Peers
from pykdtree.kdtree import KDTree
from search import SHAPES
from timing import PTREEDB, create_parser, measure_best_time, print_header, print_row, run_command

import ptreedb
from ptreedb.detectors.registry import DETECTORS
from ptreedb.runtime.threads import get_core_count

NUMERIC_COLUMNS = [f"x{j}" for j in range(8)]
NEW_ROWS, TOP, PEER_TIMEOUT_SECONDS = 1000, 30, 3
MAX_REPEATED_SECONDS = 0.3  # A run that is longer is not repeated.


class Feature(NamedTuple):
    """One operation in each interface. All return the same numbers: Python directly, the others in their last
    column.
    """

    name: str
    python: Callable
    sql: str | None
    command: tuple = ()  # by default `ptreedb sql`
    peer: str = ""
    run_peer: Callable | None = None


class Dataset:
    """The same rows in a CSV file, in ptreedb, in DuckDB and in an array."""

    def __init__(self, directory, n):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame(SHAPES["clustered"](rng, n + NEW_ROWS, 8).round(5), columns=NUMERIC_COLUMNS)
        frame["shop"] = rng.choice([f"shop {number}" for number in range(20)], len(frame))
        self.directory, self.path, self.frame, self.new = directory, directory / "db", frame[:n], frame[n:]
        self.csv, self.new_csv = directory / "rows.csv", directory / "new.csv"
        self.frame.to_csv(self.csv, index=False)
        self.new.to_csv(self.new_csv, index=False)
        self.db, self.duck = ptreedb.connect(self.path), duckdb.connect(directory / "duck.db")
        for name, path in ("t", self.csv), ("grown", self.csv), ("new", self.new_csv):
            self.db.load(name, path)
            self.duck.execute(f"CREATE TABLE {name} AS FROM '{path}'")
        self.t, self.rows = self.db["t"], np.ascontiguousarray(self.frame[NUMERIC_COLUMNS])

    def create_duckdb_peer(self, statement):
        return "DuckDB", lambda: get_last_column(self.duck.execute(statement).to_arrow_table())

    def clear_cache(self):
        self.t._snapshot().cache.clear()


def get_last_column(table):
    return table.column(-1).to_numpy() if table.num_columns else np.empty(0)


def generate_writes(dataset):
    def load(name, path, mode):
        return dataset.db.load(name, path, mode=mode)["x0"].max()

    for label, name, path, mode, statement in (
        ("load a CSV file", "copy", dataset.csv, "replace", "CREATE OR REPLACE TABLE copy AS"),
        (f"append {NEW_ROWS:,} rows", "grown", dataset.new_csv, "append", "INSERT INTO grown"),
    ):
        sql = f"{statement} FROM '{path}'; SELECT max(x0) FROM {name}"
        yield Feature(label, lambda a=(name, path, mode): load(*a), sql, (), *dataset.create_duckdb_peer(sql))


def generate_queries(dataset):
    t, point = dataset.t, dict(zip(NUMERIC_COLUMNS[:3], dataset.rows[0].tolist(), strict=False))
    x0, x1, x2 = t["x0"], t["x1"], t["x2"]
    where = "FROM t WHERE x0 > 0.1 AND x1 < 0.4"
    for name, python, sql in (
        (
            "read back",
            lambda: t.rows().arrow()["x7"].to_numpy(),
            f"SELECT shop, {', '.join(NUMERIC_COLUMNS)} FROM t",
        ),
        ("filtered count", lambda: ((x0 > 0.1) & (x1 < 0.4)).root_count, f"SELECT count(*) {where}"),
        ("filtered sum", lambda: x2.sum(where=(x0 > 0.1) & (x1 < 0.4)), f"SELECT sum(x2) {where}"),
        ("median", x2.median, "SELECT median(x2) FROM t"),
    ):
        yield Feature(name, python, sql, (), *dataset.create_duckdb_peer(sql))
    box = " AND ".join(f"abs({name} - {value}) <= 0.250005" for name, value in point.items())
    yield Feature(
        "neighborhood",
        lambda: t.neighborhood(point, radius=0.250005).root_count,
        f"SELECT count(*) FROM neighborhood(t, point => {point}, radius => 0.250005)",
        (),
        *dataset.create_duckdb_peer(f"SELECT count(*) FROM t WHERE {box}"),
    )
    squares = " + ".join(f"({name} - {value}) * ({name} - {value})" for name, value in point.items())
    yield Feature(
        "neighbors of a point",
        lambda: t.neighbors(point, k=5).arrow()["distance"].to_numpy(),
        f"SELECT distance FROM neighbors(t, point => {point}, k => 5)",
        (),
        *dataset.create_duckdb_peer(
            f"SELECT *, sqrt({squares}) AS distance FROM t ORDER BY distance LIMIT 5"
        ),
    )


def create_scoring_feature(dataset, name, table="t", peer=(), **options):
    options = {"scale": "standard", **options}
    return Feature(
        name,
        lambda: dataset.db[table].outliers(**options).arrow()["outlier_score"].to_numpy(),
        f"SELECT outlier_score FROM outliers({table}, {', '.join(f'{k} => {v}' for k, v in options.items())})",
        (
            *("outliers", dataset.path, "--table", table, *([] if "top" in options else ["--all"])),
            *(f"--{key}={value}" for key, value in options.items()),
        ),
        *peer,
    )


def generate_option_features(dataset):
    def find_kth_distances(rows, queries=None):
        mean, deviation = rows.mean(axis=0), rows.std(axis=0)
        scaled = (rows - mean) / deviation
        scaled_queries = scaled if queries is None else (queries - mean) / deviation
        return KDTree(scaled).query(scaled_queries, 5 + (queries is None))[0][:, -1]

    def score_by_shop():
        scores = np.empty(len(dataset.rows))
        for rows in dataset.frame.groupby("shop").indices.values():
            scores[rows] = find_kth_distances(dataset.rows[rows])
        return scores

    def report():
        result = dataset.t.outliers(top=TOP)
        result.report(dataset.directory / "report.html")
        return result.arrow()["outlier_score"].to_numpy()

    knn, new = {"method": "knn", "k": 5}, np.ascontiguousarray(dataset.new[NUMERIC_COLUMNS])
    yield create_scoring_feature(
        dataset,
        f"top {TOP}",
        peer=("pykdtree", lambda: np.sort(find_kth_distances(dataset.rows))[: -TOP - 1 : -1]),
        top=TOP,
        **knn,
    )
    yield create_scoring_feature(
        dataset, "`per`, 20 groups", peer=("pykdtree", score_by_shop), per="shop", **knn
    )
    yield create_scoring_feature(
        dataset,
        "`reference`",
        "new",
        ("pykdtree", lambda: find_kth_distances(dataset.rows, new)),
        reference="t",
        **knn,
    )
    command = (
        "outliers",
        dataset.path,
        "--table",
        "t",
        f"--top={TOP}",
        "--report",
        dataset.directory / "report.html",
    )
    yield Feature("report", report, None, command)


def time_call(run, before):
    """Return the result of `run` and its best time in seconds."""
    results = []
    seconds = measure_best_time(lambda: results.append(run()), 1, before)
    if seconds < 10 * MAX_REPEATED_SECONDS:  # The first run may have loaded kernels.
        seconds = measure_best_time(run, 1, before)
    if seconds < MAX_REPEATED_SECONDS:
        seconds = min(seconds, measure_best_time(run, 4, before))
    return results[0], seconds


def measure_feature(dataset, feature, peers):
    """Return the Python seconds and the other cells of the feature's table row."""
    expected, python = time_call(feature.python, dataset.clear_cache)
    output = dataset.directory / "result.arrow"
    command = run_command(
        PTREEDB, *(feature.command or ("sql", dataset.path, feature.sql)), "--output", output
    )
    written = pa.feather.read_table(output)
    results = [get_last_column(written.select(["outlier_score"]) if feature.command else written)]
    sql = peer = ""
    if feature.sql:
        result, seconds = time_call(
            lambda: get_last_column(dataset.db.sql(feature.sql).arrow()), dataset.clear_cache
        )
        results, sql = [*results, result], f"{seconds * 1e3:,.1f}"
    if feature.run_peer:
        result, seconds = time_call(feature.run_peer, dataset.clear_cache)
        results, peer = [*results, result], f"{feature.peer}, {seconds / python:,.1f}x"
    elif timing := peers.time_peer(feature.name.strip("`"), expected):
        peer = f"{timing.name}, {'>' if timing.is_bound else ''}{timing.seconds / python:,.1f}x"
    for result in results:
        np.testing.assert_allclose(result, expected, 1e-6, 1e-9, err_msg=feature.name)
    return python, (sql, f"{command.seconds:.2f}", f"{command.peak_bytes / 1e6:,.0f}", peer)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--only", nargs="+", default=[""], help="the features whose names hold one of these")
    arguments, previous_seconds = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    for n in arguments.rows:
        print_header(
            f"{n:,} rows", "Python, ms", "SQL, ms", "command, s", "peak, MB", "speed over peer", "growth"
        )
        with tempfile.TemporaryDirectory() as directory:
            dataset = Dataset(Path(directory), n)
            detectors = [
                create_scoring_feature(dataset, f"`{method}`", method=method) for method in DETECTORS
            ]
            peers = Peers(dataset.rows, get_core_count(), PEER_TIMEOUT_SECONDS)
            for feature in (
                *generate_writes(dataset),
                *generate_queries(dataset),
                *generate_option_features(dataset),
                *detectors,
            ):
                if any(part in feature.name for part in arguments.only):
                    seconds, cells = measure_feature(dataset, feature, peers)
                    growth = (
                        f"{seconds / previous_seconds[feature.name]:.1f}x"
                        if feature.name in previous_seconds
                        else ""
                    )
                    print_row(feature.name, f"{seconds * 1e3:,.1f}", *cells, growth)
                    previous_seconds[feature.name] = seconds
        print()


if __name__ == "__main__":
    main()
