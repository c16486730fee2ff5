"""How long a CSV file takes to load, against DuckDB loading the clean one into a file of its own.

    python benchmarks/loading.py [--megabytes N] [--runs N] [--directory PATH] [--loads [duckdb] [clean] [untidy]]

The untidy file has the same rows with a title, semicolons, Windows line ends, day-first dates, decimal commas,
digit groups, euro signs, padding and missing-value markers. Each time is the best of a whole process, start-up
included, with the files in the system's cache. The stored rows are checked against DuckDB's. With `--directory`,
the files are kept there and reused.
"""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from timing import create_parser, print_header, print_row, run_command

LOADS = ["duckdb", "clean", "untidy"]
ROWS_PER_MEGABYTE = 13_000
GENERATE_SQL = """CREATE VIEW t AS SELECT
    i AS id,
    DATE '2020-01-01' + (hash(i, 1) % 1500)::INT AS day,
    TIMESTAMP '2020-01-01' + to_seconds((hash(i, 2) % 100000000)::BIGINT) AS seen,
    ['Oslo', 'Bergen', 'Lyon', 'Porto', 'New York'][1 + (hash(i, 3) % 5)::INT] AS city,
    hash(i, 4) % 10000000 / 100 AS amount,
    hash(i, 5) % 20 AS items,
    hash(i, 6) % 100000 / 100000 AS part,
    ((hash(i, 7) % 2000000)::INT - 1000000) / 1000 AS x,
    nullif(hash(i, 8) % 1000, 7) AS y
    FROM range({rows}) r(i);
COPY t TO 'clean.csv';
COPY (FROM t LIMIT 1000) TO 'small.csv';
COPY (SELECT * REPLACE (
    strftime(day, '%d.%m.%Y') AS day,
    strftime(seen, '%d.%m.%Y %H:%M:%S') AS seen,
    ' ' || city AS city,
    translate(format('{{:,.2f}} €', amount), ',.', '.,') AS amount,
    replace(part::VARCHAR, '.', ',') AS part,
    replace(x::VARCHAR, '.', ',') AS x,
    coalesce(y::VARCHAR, 'n/a') AS y
) FROM t) TO 'untidy.csv' (SEP ';', HEADER false, NEW_LINE '\r\n',
    PREFIX 'Orders\r\nid;day;seen;city;amount;items;part;x;y\r\n', SUFFIX '\r\n')"""
CHECKSUM = "SELECT count(*), bit_xor(hash(id, day, seen, city, amount, items, part, x, y)) FROM t"


def run_python(*arguments):
    seconds, peak_bytes, lines = run_command(sys.executable, *arguments)
    return seconds, peak_bytes // 10**6, lines


def run_fastest(runs, *arguments):
    """The fastest of some runs, each of which starts with an empty directory `out`."""
    results = []
    for _ in range(runs):
        shutil.rmtree("out", ignore_errors=True)
        Path("out").mkdir()
        results.append(run_python(*arguments))
    return min(results)


def build_duckdb_command(database, statements):
    statements = f"SET enable_progress_bar = false; {statements}"  # It would be printed with the result.
    return "-c", f"import duckdb; print(duckdb.connect({database!r}).execute({statements!r}).fetchall())"


def build_ptreedb_command(expression):
    return "-c", f"import ptreedb; print(ptreedb.connect('out/db').{expression})"


def generate_files(megabytes):
    statements = f"{GENERATE_SQL.format(rows=megabytes * ROWS_PER_MEGABYTE)}; {CHECKSUM}"
    Path("checksum.txt").write_text(run_python(*build_duckdb_command(":memory:", statements))[2][-1])


def time_loads(loads, runs):
    print_header("Load", "MB", "Seconds", "Times DuckDB's", "Peak MB")
    duckdb_seconds = None
    for name in loads:
        path = Path("untidy.csv" if name == "untidy" else "clean.csv")
        if name == "duckdb":
            seconds, memory, _ = run_fastest(
                runs, *build_duckdb_command("out/db", f"CREATE TABLE t AS FROM '{path}'")
            )
            label, ratio, duckdb_seconds = "DuckDB, clean", "", seconds
        else:
            seconds, memory, _ = run_fastest(runs, *build_ptreedb_command(f"load('t', '{path}').notes"))
            checksum = run_python(*build_ptreedb_command(f"sql({CHECKSUM!r}).fetchall()"))[2][-1]
            if checksum != Path("checksum.txt").read_text():
                sys.exit(f"The {name} file's rows differ from DuckDB's.")
            label, ratio = f"ptreedb, {name}", f"{seconds / duckdb_seconds:.2f}" if duckdb_seconds else ""
        print_row(label, f"{path.stat().st_size / 1e6:,.0f}", f"{seconds:.1f}", ratio, memory)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--directory")
    parser.add_argument("--loads", nargs="*", choices=LOADS, default=LOADS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(options.directory or directory):
        if not Path("checksum.txt").exists():
            generate_files(options.megabytes)
        # This compiles the kernels, if they are not cached.
        run_python("-m", "ptreedb", "load", ":memory:", "t", "small.csv")
        time_loads(options.loads, options.runs)


if __name__ == "__main__":
    main()
