"""SQL on ptreedb beside DuckDB, on generated rows, with new constants in every run.

    python benchmarks/queries.py [counts] [aggregates] [fallback] [--rows N] [--directory PATH]

counts      filtered counts and sums, against DuckDB on its own table
aggregates  the other aggregates and GROUP BY, against the same
fallback    statements that DuckDB has to finish, against DuckDB on a Parquet file of the same rows

Times are medians, from a statement's text to its rows in Python. Both engines use the same threads,
alternate, and must return the same rows.
"""

import math
import statistics
import tempfile
import time
from pathlib import Path
from random import Random

import duckdb
import numpy as np
import pyarrow as pa
from timing import create_parser

import ptreedb
from ptreedb.runtime.threads import get_core_count

CITIES = ["Oslo", "Bergen", "Lisbon", "Porto", "Vienna", "Graz", "Lyon", "Nice"]

COUNT, SUM = "SELECT count(*) FROM t WHERE ", "SELECT sum(price) FROM t WHERE "
COUNTS = {
    "count, random": COUNT + "uniform BETWEEN {low} AND {high}",
    "count, random, equal": COUNT + "uniform = {low}",
    "count, skewed": COUNT + "skewed > {small}",
    "count, sorted": COUNT + "sorted BETWEEN {low} AND {high}",
    "count, sorted, equal": COUNT + "sorted = {low}",
    "count, two decimals": COUNT + "price < {price}",
    "count, any float": COUNT + "noise > {fraction}",
    "count, dates": COUNT + "day >= DATE '{day}'",
    "count, text": COUNT + "city IN ('{city}', '{town}')",
    "count, 2 columns": COUNT + "uniform > {low} AND skewed < {small}",
    "count, 3 columns": COUNT + "(uniform < {low} OR skewed > {small}) AND city <> '{city}'",
    "count, 4 columns": COUNT + "sorted > {low} AND uniform < {high} AND price > {price} AND city = '{city}'",
    "sum, random": "SELECT sum(uniform) FROM t WHERE uniform BETWEEN {low} AND {high}",
    "sum, skewed": "SELECT sum(skewed) FROM t WHERE skewed > {small}",
    "sum, sorted": "SELECT sum(sorted) FROM t WHERE sorted BETWEEN {low} AND {high}",
    "sum, any float": "SELECT sum(noise) FROM t WHERE uniform < {high}",
    "sum, 2 columns": SUM + "uniform > {low}",
    "sum, 3 columns": SUM + "sorted >= {low} AND sorted < {high} AND skewed < {small}",
    "sum, 4 columns": SUM + "uniform > {low} AND skewed < {small} AND city = '{city}'",
}
AGGREGATES = {
    "min and max": "SELECT min(price), max(price) FROM t WHERE uniform > {low}",
    "mean and deviation": "SELECT avg(price), stddev(price) FROM t WHERE uniform > {low}",
    "median": "SELECT median(price) FROM t WHERE uniform < {low}",
    "rounded mean": "SELECT round(avg(skewed), 2) FROM t WHERE uniform > {low}",
    "8 groups, count": "SELECT city, count(*) FROM t WHERE uniform > {low} GROUP BY city ORDER BY city",
    "8 groups, mean": "SELECT city, avg(price) FROM t WHERE uniform > {low} GROUP BY city ORDER BY city",
}
FALLBACK = {
    "expression in a sum": "SELECT sum(price * skewed + {small}) FROM t",
    "expression in a filter": COUNT + "uniform % 1000 < {small}",
    "any float": "SELECT max(abs(noise - {fraction})) FROM t",
    "text pattern": COUNT + "city LIKE '%{letter}%'",
    "many groups": "SELECT day, sum(skewed + {small}) FROM t GROUP BY day ORDER BY day",
    "groups of text": "SELECT city, sum(price * {small}) FROM t GROUP BY city ORDER BY city",
    "distinct": "SELECT count(DISTINCT skewed + {small}) FROM t",
    "top rows, all columns": "SELECT * FROM t ORDER BY noise DESC LIMIT {small}",
    "first rows": "SELECT * FROM t LIMIT {small}",
    "a few rows": "SELECT * FROM t WHERE uniform BETWEEN {low} AND {low} + 100 ORDER BY noise",
    "a few rows, by P-trees": "SELECT * FROM t WHERE uniform = {low} ORDER BY noise",
    "join": "SELECT sum(price) FROM range({small}) AS r JOIN t ON t.skewed = r.range",
    "window": "SELECT max(s) FROM (SELECT sum(skewed) OVER (ORDER BY noise) s FROM t WHERE price < {small})",
}
SUITES = {"counts": (COUNTS, 15), "aggregates": (AGGREGATES, 7), "fallback": (FALLBACK, 5)}


def draw_constants(rng):
    low = rng.randrange(1 << 23)
    return {
        "low": low,
        "high": low + rng.randrange(1 << 20, 1 << 23),
        "small": rng.randrange(5, 60),
        "price": round(rng.uniform(10, 900), 2),
        "fraction": rng.uniform(0.01, 2),
        "day": np.datetime64("2020-01-01") + np.timedelta64(rng.randrange(1500), "D"),
        "city": rng.choice(CITIES),
        "town": rng.choice(CITIES),
        "letter": rng.choice("aeio"),
    }


def generate_data(directory, rows):
    """Write the same rows as a database, as DuckDB's own and as Parquet."""
    rng = np.random.default_rng(0)
    table = pa.table(
        {
            "uniform": rng.integers(0, 1 << 24, rows),
            "skewed": rng.lognormal(3, 1.5, rows).astype(np.int64),
            "sorted": np.sort(rng.integers(0, 1 << 24, rows)),
            "price": rng.integers(0, 100_000, rows) / 100,
            "noise": rng.normal(size=rows),
            "day": np.datetime64("2020-01-01") + rng.integers(0, 1500, rows),
            "city": pa.array(CITIES).take(rng.integers(0, len(CITIES), rows)),
        }
    )
    directory.mkdir(parents=True)
    with ptreedb.connect(directory / "rows.ptree") as db:
        db.load("t", table)
    with duckdb.connect(directory / "rows.duckdb") as peer:
        peer.from_arrow(table).to_parquet(str(directory / "rows.parquet"))
        peer.execute("CREATE TABLE t AS FROM read_parquet(?)", [str(directory / "rows.parquet")])


def print_sizes(directory):
    print("| Stored as | MB |\n| --- | ---: |")
    for label, name in (("ptreedb", "rows.ptree"), ("Parquet", "rows.parquet"), ("DuckDB", "rows.duckdb")):
        files = [file for file in [directory / name, *(directory / name).rglob("*")] if file.is_file()]
        print(f"| {label} | {sum(file.stat().st_size for file in files) / 1e6:.1f} |")


def time_query(connection, sql):
    start_time = time.perf_counter()
    rows = connection.sql(sql).fetchall()
    return time.perf_counter() - start_time, rows


def rows_match(ours, baseline):
    pairs = [pair for rows in zip(ours, baseline, strict=True) for pair in zip(*rows, strict=True)]
    return all(math.isclose(a, b, rel_tol=1e-9) if isinstance(a, float) else a == b for a, b in pairs)


def run_suite(db, peer, suite):
    """Print a line for each statement, and the geometric mean and the worst of the speed-ups."""
    (statements, runs), rng, ratios = SUITES[suite], Random(0), []
    print(f"\n| {suite} | ptreedb, ms | DuckDB, ms | speed-up |\n| --- | ---: | ---: | ---: |")
    for name, template in statements.items():
        ours, baseline = [], []
        for _ in range(runs + 1):  # The first run is not counted: it reads the columns from disk.
            sql = template.format(**draw_constants(rng))
            (our_time, our_rows), (peer_time, peer_rows) = time_query(db, sql), time_query(peer, sql)
            if not rows_match(our_rows, peer_rows):
                raise SystemExit(f"{sql} gave {our_rows[:3]}, but DuckDB gave {peer_rows[:3]}")
            ours.append(our_time)
            baseline.append(peer_time)
        our_median, peer_median = statistics.median(ours[1:]), statistics.median(baseline[1:])
        ratios.append(peer_median / our_median)
        print(
            f"| {name} | {our_median * 1e3:.2f} | {peer_median * 1e3:.2f} | {peer_median / our_median:.2f}x |",
            flush=True,
        )
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f}x |")
    print(f"| worst | | | {min(ratios):.2f}x |")


def connect_peer(suite, directory, threads):
    if suite != "fallback":
        return duckdb.connect(directory / "rows.duckdb", read_only=True, config={"threads": threads})
    peer = duckdb.connect(config={"threads": threads})
    peer.read_parquet(str(directory / "rows.parquet")).create_view("t")
    return peer


def main():
    parser = create_parser(__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--threads", type=int, default=get_core_count())
    parser.add_argument("--directory", type=Path, help="where to keep the generated rows for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = (options.directory or Path(temporary)) / f"{options.rows}-rows"
        if not directory.exists():
            generate_data(directory, options.rows)
        print_sizes(directory)
        with ptreedb.connect(directory / "rows.ptree", read_only=True, threads=options.threads) as db:
            for suite in options.suites:
                with connect_peer(suite, directory, options.threads) as peer:
                    run_suite(db, peer, suite)


if __name__ == "__main__":
    main()
