"""The stored index: a new connection's first call with and without it, after 1,000 rows were appended.

    python benchmarks/index.py DATA/large --rows 10000000 --uniform-rows 1000000
    python benchmarks/index.py --rows 100000000 --memory-limit 2GB --only-indexed

With --baseline, another version's interpreter makes the calls without an index. Otherwise every pair of results is
checked to be equal. With --directory, the databases are kept, and a later run reuses them.
"""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from timing import create_parser, print_header, print_row, run_command

import ptreedb
from ptreedb.features.selection import select_features
from ptreedb.ptree.plane_format import CARDINALITY, CODE_PLANE, ENTRY_BYTES, LEAF_ROWS

APPENDED_ROWS = 1000
COLUMN_COUNT, CLUSTER_COUNT, ROWS_PER_BATCH = 8, 20, 1 << 20

LOAD_SCRIPT = """
import sys, ptreedb
with ptreedb.connect(sys.argv[1]) as db:
    db.load("t", sys.argv[2])
    db.load("new", sys.argv[3])
    db.load("t", sys.argv[3], mode="append")
"""
# The first repetition also loads the kernels, so there are at least two.
CALL_SCRIPT = """
import hashlib, json, sys, time, ptreedb
path, call, columns, repeats, options = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
times = []
for _ in range(repeats):
    with ptreedb.connect(path, **options) as db:
        start_time = time.perf_counter()
        result = eval(call)
        times.append(time.perf_counter() - start_time)
print(min(times), hashlib.sha256(repr(result.fetchall()).encode()).hexdigest())
"""
CALLS = {
    "top": "db['t'].outliers('mst', top=30, columns=columns)",
    "reference": "db['new'].outliers('mst', reference='t', columns=columns)",
    "neighbors": "db['t'].neighbors(dict.fromkeys(columns, 1), 20)",
    "build": "[db.sql('BEGIN'), db['t'].create_index(columns, 'timed'), db.sql('ROLLBACK')][-1]",
}


def generate_clusters(row_count, seed, has_heavy_tails=True):
    """Return clusters with Student's t (3 degrees of freedom) or uniform noise, rounded to 3 decimals."""
    centers, random = (
        np.random.default_rng(0).normal(0, 10, (COLUMN_COUNT, CLUSTER_COUNT)),
        np.random.default_rng(seed),
    )
    schema = pa.schema([(f"x{j}", pa.float64()) for j in range(COLUMN_COUNT)])

    def generate_batches():
        for start in range(0, row_count, ROWS_PER_BATCH):
            size = min(ROWS_PER_BATCH, row_count - start)
            if has_heavy_tails:
                noise = random.standard_normal((COLUMN_COUNT, size)) / np.sqrt(random.chisquare(3, size) / 3)
            else:
                noise = random.random((COLUMN_COUNT, size))
            values = centers[:, random.integers(CLUSTER_COUNT, size=size)] + noise
            yield pa.record_batch(list(values.round(3)), schema=schema)

    return pa.RecordBatchReader.from_batches(schema, generate_batches())


def create_indexed_database(directory, source, new_rows, arguments):
    """Index the default columns of `source`, and append `new_rows`, by default a sample of the table."""
    with ptreedb.connect(directory / "indexed", memory_limit=arguments.memory_limit) as db:
        if "t" not in db.tables:
            db.load("t", source)
        if db["t"].indexes:
            return
        snapshot = db["t"]._snapshot()
        features = select_features(snapshot, snapshot.rows, None, (), keep_constant=False).features
        if not arguments.only_indexed:
            db.sql(f"COPY t TO '{directory / 't.parquet'}'")
        new_rows = new_rows or db.sql(f"FROM t USING SAMPLE {APPENDED_ROWS} ROWS (reservoir, 0)").arrow()
        pq.write_table(new_rows, directory / "new.parquet")
        db.load("new", new_rows, mode="replace")
        db["t"].create_index([feature.name for feature in features], "nearby")
        db.sql("INSERT INTO t FROM new")


def describe_index(table):
    """Return the index's bytes over the allowed ones, and the share of its nodes that are pure.

    The allowance is 1.5 times the columns' planes, plus 4 bytes a row. A node is one plane of 65,536 rows. A plane of
    the table that is constant in a segment of the index is not stored, and counts as pure.
    """
    snapshot = table._snapshot()
    [index], columns = snapshot.indexes, list(map(snapshot.get_column, table.indexes["nearby"]))
    plane_bytes = sum(chunk.header.plane_bytes for column in columns for chunk in column.chunks)
    node_count = mixed_count = 0
    for segment in index.entry.rows:
        file = index._segment_files[segment]
        leaf_rows = np.diff([*range(0, segment.row_count, LEAF_ROWS), segment.row_count])
        for j, column in enumerate(columns):
            chunk = file.open_chunk(j, pa.float64(), index.label)
            entries = np.frombuffer(
                chunk._data, np.int32, len(leaf_rows) * chunk.plane_count * ENTRY_BYTES // 4
            )
            counts = entries.reshape(len(leaf_rows), chunk.plane_count, -1)[:, CODE_PLANE:, CARDINALITY]
            mixed_count += np.count_nonzero(counts % leaf_rows[:, None])
            node_count += len(leaf_rows) * max(each.encoding.width for each in (chunk, *column.chunks))
    index_bytes = sum(file.size for file in index.entry.files)
    return index_bytes / (1.5 * plane_bytes + 4 * snapshot.row_count), 1 - mixed_count / node_count


def measure_call(python, path, call, columns, arguments):
    """Return the minimum seconds of `call` on a new connection, a digest of its result, and the peak memory."""
    options = {"threads": arguments.threads, "memory_limit": arguments.memory_limit}
    parameters = map(json.dumps, (columns, arguments.repeats, options))
    result = run_command(python, "-P", "-c", CALL_SCRIPT, path, CALLS[call], *parameters)
    seconds, digest = result.lines[-1].split()
    return float(seconds), digest, result.peak_bytes


def run_table(directory, source, new_rows, arguments):
    """Print a row with a cell for each call, and return the speedup of the first."""
    directory.mkdir(parents=True, exist_ok=True)
    create_indexed_database(directory, source, new_rows, arguments)
    python, plain = (
        arguments.baseline or sys.executable,
        directory / ("baseline" if arguments.baseline else "plain"),
    )
    if not (arguments.only_indexed or plain.exists()):
        run_command(
            python, "-P", "-c", LOAD_SCRIPT, plain, directory / "t.parquet", directory / "new.parquet"
        )
    with ptreedb.connect(directory / "indexed") as db:
        row_count, columns = len(db["t"]), db["t"].indexes["nearby"]
        size, pure_share = describe_index(db["t"])

    cells, speedups = [], []
    for call in arguments.calls:
        seconds, digest, peak_bytes = measure_call(
            sys.executable, directory / "indexed", call, columns, arguments
        )
        if arguments.only_indexed or call == "build":
            cells.append(f"{seconds * 1000:,.0f}, {peak_bytes / 1e9:.2f} GB")
            continue
        plain_seconds, plain_digest, _ = measure_call(python, plain, call, columns, arguments)
        assert arguments.baseline or digest == plain_digest
        speedups.append(plain_seconds / seconds)
        cells.append(f"{plain_seconds * 1000:,.0f} / {seconds * 1000:,.0f} = {speedups[-1]:.1f}x")
    print_row(directory.name, f"{row_count:,} x {len(columns)}", *cells, f"{size:.2f}", f"{pure_share:.0%}")
    return speedups[:1]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("tables", nargs="*", type=Path, help="Parquet files, or directories of them")
    parser.add_argument("--rows", type=int, help="of a generated table with heavy tails")
    parser.add_argument("--uniform-rows", type=int, help="of a generated table with no far rows")
    parser.add_argument("--calls", nargs="*", choices=CALLS, default=["top", "reference", "build"])
    parser.add_argument("--baseline", help="a Python interpreter with another version of ptreedb")
    parser.add_argument("--only-indexed", action="store_true")
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--memory-limit")
    arguments = parser.parse_args()
    paths = [each for path in arguments.tables for each in sorted(path.glob("*.parquet")) or [path]]
    root = arguments.directory or Path(tempfile.mkdtemp())
    print("Milliseconds without / with the index, or with it and the peak memory.\n")
    print_header("Table", "Size", *arguments.calls, "Index size / allowance", "Pure nodes")
    try:
        speedups = [each for path in paths for each in run_table(root / path.stem, path, None, arguments)]
        if speedups:
            print_row("geometric mean", "", f"{statistics.geometric_mean(speedups):.1f}x")
        for name, row_count in ("heavy tails", arguments.rows), ("no far rows", arguments.uniform_rows):
            if row_count:
                source = generate_clusters(row_count, 1, name == "heavy tails")
                new_rows = generate_clusters(APPENDED_ROWS, 2, name == "heavy tails").read_all()
                run_table(root / f"{name} {row_count}", source, new_rows, arguments)
    finally:
        if not arguments.directory:
            shutil.rmtree(root)


if __name__ == "__main__":
    main()
