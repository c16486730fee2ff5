"""What storing, opening, appending and reading cost, on generated rows.

    python benchmarks/storage.py [--rows N]

Times are medians, in a process that has its kernels loaded and with the files in the system's cache. Every
answer is checked against numpy or Arrow.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from timing import create_parser

import ptreedb

BATCH_ROWS, APPENDS = 1000, 1000
CITIES = pa.array(["Oslo", "Bergen", "Lisbon", "Porto", "Vienna", "Graz", "Lyon", "Nice"])
RANDOM = np.random.default_rng(0)

GENERATORS = {
    "24-bit integers": lambda rows: RANDOM.integers(0, 1 << 24, rows),
    "sorted integers": np.arange,
    "two decimals": lambda rows: RANDOM.integers(0, 100_000, rows) / 100,
    "any floats": lambda rows: RANDOM.normal(size=rows),
    "8 strings": lambda rows: CITIES.take(RANDOM.integers(0, len(CITIES), rows)),
    "distinct strings": lambda rows: pa.array(RANDOM.integers(0, 1 << 60, rows)).cast(pa.string()),
}


def generate_orders(rows):
    kinds = {"x": "24-bit integers", "price": "two decimals", "noise": "any floats", "city": "8 strings"}
    return pa.table({name: GENERATORS[kind](rows) for name, kind in kinds.items()})


def time_call(function, runs=1):
    """Return the median seconds of `runs` calls of `function`, and its last result."""
    seconds = []
    for _ in range(runs):
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds), result


def check_result(is_correct, description):
    if not is_correct:
        raise SystemExit(f"Wrong answer: {description}")


def print_time(name, seconds):
    print(f"| {name} | {seconds * 1e3:,.2f} |", flush=True)


def run_encodings(directory, rows=2_000_000):
    print("| One column, one thread | bits a value | load, ns a value | read, ns a value |")
    print("| --- | ---: | ---: | ---: |")
    with ptreedb.connect(directory, threads=1) as db:
        for name, generate in GENERATORS.items():
            values = pa.table({"x": generate(rows)})
            load, table = time_call(partial(db.load, "t", values, mode="replace"), 3)
            read, result = time_call(table.rows, 5)
            check_result(result.arrow().equals(values), name)
            bits = 8 * sum(file.stat().st_size for file in directory.iterdir()) / rows
            print(f"| {name} | {bits:.1f} | {load / rows * 1e9:.1f} | {read / rows * 1e9:.2f} |", flush=True)


def count_rows(db):
    return (db["t"]["x"] > 5_000_000).root_count


def open_and_count(directory):
    with ptreedb.connect(directory, read_only=True) as db:
        return count_rows(db)


def run_table_operations(directory, rows):
    values, batch = generate_orders(rows), generate_orders(BATCH_ROWS)
    x = values["x"].to_numpy()
    with ptreedb.connect(directory) as db:
        db.load("t", values)
        seconds, actual = time_call(partial(open_and_count, directory), 11)
        check_result(actual == (x > 5_000_000).sum(), "the count")
        print_time(f"open and count, {rows:,} rows", seconds)
        seconds, _ = time_call(lambda: [db.load("t", batch, mode="append") for _ in range(64)])
        print_time(f"append {BATCH_ROWS:,} rows to {rows:,}, mean with merges", seconds / 64)
        x = np.concatenate([x, np.tile(batch["x"], 64)])
        seconds, deleted = time_call(lambda: db["t"].delete(db["t"]["x"] > 15_000_000))
        check_result(deleted == (x > 15_000_000).sum(), "the rows deleted")
        print_time(f"delete a tenth of {rows:,} rows", seconds)
        for step in "delete", "vacuum":
            if step == "vacuum":
                print_time(f"vacuum {rows:,} rows", time_call(partial(db.sql, "VACUUM"))[0])
            seconds, actual = time_call(partial(open_and_count, directory), 5)
            check_result(actual == (x > 5_000_000).sum() - deleted, f"the count after the {step}")
            print_time(f"open and count, {rows:,} rows, after the {step}", seconds)


def run_many_appends(directory):
    values = generate_orders(APPENDS * BATCH_ROWS)
    for name, rows in ("one load", len(values)), (f"{APPENDS:,} appends", BATCH_ROWS):
        with ptreedb.connect(directory / name) as db:
            for start in range(0, len(values), rows):
                table = db.load("t", values.slice(start, rows), mode="append")
            seconds, actual = time_call(partial(count_rows, db), 101)
            check_result(actual == (values["x"].to_numpy() > 5_000_000).sum(), f"the count after {name}")
            print_time(f"count, {len(values):,} rows from {name}", seconds)
            seconds, result = time_call(table.rows, 11)
            check_result(result.arrow().equals(values), f"the rows after {name}")
            print_time(f"read, {len(values):,} rows from {name}", seconds)


def measure_cpu_seconds(operation, run_count=5):
    """Return the median CPU time of `operation(run_index)`."""
    durations = []
    for run_index in range(run_count):
        start = time.process_time()
        operation(run_index)
        durations.append(time.process_time() - start)
    return statistics.median(durations)


def insert_rows(connection, uses_parameters, _run_index):
    connection.execute("BEGIN")
    for index in range(BATCH_ROWS):
        if uses_parameters:
            connection.execute("INSERT INTO log VALUES (?, ?, ?)", [index, index / 4, "Oslo"])
        else:
            connection.execute(f"INSERT INTO log VALUES ({index}, {index / 4}, 'Oslo')")
    connection.execute("COMMIT")


def run_sql_writes(directory, row_count):
    print("\n| SQL statement | CPU ms |\n| --- | ---: |")
    with ptreedb.connect(directory) as db, duckdb.connect(directory.with_suffix(".duckdb")) as baseline:
        db.load("t", generate_orders(row_count))
        for column, value in ("price", "24.99"), ("city", "'Wien'"):
            update = f"UPDATE t SET {column} = {value} WHERE rowid = {{}}"
            seconds = measure_cpu_seconds(lambda run, sql=update: db.sql(sql.format(run * row_count // 5)))
            print_time(f"update {column} in one row of {row_count:,}", seconds)
        check_result(
            db.sql("SELECT count(*) FROM t WHERE city = 'Wien' AND price = 24.99").fetchone() == (5,),
            "the updates",
        )
        seconds = measure_cpu_seconds(lambda run: db.sql(f"ALTER TABLE t ADD flag{run} BOOLEAN DEFAULT true"))
        check_result(
            db.sql("SELECT count(*) FROM t WHERE flag4").fetchone() == (row_count,), "the added column"
        )
        print_time(f"add a column with a default to {row_count:,} rows", seconds)
        for name, connection in ("ptreedb", db), ("DuckDB", baseline):
            connection.execute("CREATE TABLE log (id INTEGER, price DOUBLE, city VARCHAR)")
            for uses_parameters, kind in (True, "parameters"), (False, "literals"):
                seconds = measure_cpu_seconds(partial(insert_rows, connection, uses_parameters), 3)
                print_time(f"{BATCH_ROWS:,} INSERTs of {kind} in one transaction, {name}", seconds)
        check_result(
            db.sql("FROM log").fetchall() == baseline.sql("FROM log").fetchall(), "the inserted rows"
        )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_encodings(Path(temporary_directory, "codings"))
        print("\n| Four columns | ms |\n| --- | ---: |")
        run_table_operations(Path(temporary_directory, "small"), 10_000)
        run_table_operations(Path(temporary_directory, "large"), rows)
        run_many_appends(Path(temporary_directory))
        run_sql_writes(Path(temporary_directory, "writes"), rows)


if __name__ == "__main__":
    main()
