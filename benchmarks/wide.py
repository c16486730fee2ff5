"""Wide tables: all rows' neighbors and the top 30 by `mst`, against the all-rows search of faiss IndexFlatL2.

    python benchmarks/wide.py DATA [--embeddings FILE] [--threads 1] [--repeats 3] [--paths] [--only NAME]...
        [--call knn|top] [--large | --table FILE... [--rows 30000]]

DATA has paper/optdigits.csv, paper/mfeat.parquet and labelled/mnist.parquet. FILE is a Parquet file with a vector
column `embedding`; without it, generated vectors of the same shape are used. Ours is the public call on a loaded table
with no cached index, and faiss starts from a z-scored float32 array. With one thread, times are CPU times.

--paths times each call with each access path forced, in place of faiss. --table runs the first --rows rows of other
tables in DATA. --large runs 100,000 x 384, once; the time of faiss, which is linear in the queries, is then
extrapolated from 5,000 of them. Unset OPENBLAS_CORETYPE: it slows faiss.
"""

import statistics
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
from search import SHAPES, TOP, read_numeric_rows
from timing import create_parser, print_header, print_row
lazy import faiss  # `baselines` must select its BLAS kernels first.

import ptreedb
from ptreedb.operators.outliers import group_index
from ptreedb.search.index import NeighborIndex
from ptreedb.search.planner import AccessPath

K = 10
MAX_FULL_ROWS, SAMPLED_QUERIES = 50_000, 5000
CALL_NAMES = {"knn": "all rows' kNN", "top": f"top {TOP} by `mst`"}
FILES = ["paper/optdigits.csv", "labelled/mnist.parquet", "paper/mfeat.parquet"]


def generate_embeddings(row_count, dimension=384):
    """Return unit vectors around 200 topics, with a decaying spectrum."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(200, dimension))[rng.integers(200, size=row_count)] / 2
    latent += rng.normal(size=latent.shape)
    rotation = np.linalg.qr(rng.normal(size=(dimension, dimension)))[0]
    vectors = latent / np.sqrt(np.arange(10, dimension + 10)) @ rotation
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def read_first_rows(path, row_count):
    rows = read_numeric_rows(path)[:row_count]
    return rows.loc[:, rows.nunique() > 1]


def list_tables(arguments):
    """Return a function that creates each table, by name."""
    if arguments.large:
        return {"generated embeddings": partial(generate_embeddings, 100_000)}
    if arguments.table:
        return {
            Path(name).stem: partial(read_first_rows, arguments.data / name, arguments.rows)
            for name in arguments.table
        }
    tables = {Path(name).stem: partial(read_numeric_rows, arguments.data / name) for name in FILES}
    if arguments.embeddings:
        tables["embeddings"] = lambda: np.stack(pq.read_table(arguments.embeddings)["embedding"].to_numpy())
    else:
        tables["generated embeddings"] = partial(generate_embeddings, 10_000)
    for name in ("uniform", "heavy-tailed", "sparse 0/1"):
        for shape in ((20_000, 60), (5_000, 600)):
            tables[f"{name} x {shape[1]}"] = partial(SHAPES[name], np.random.default_rng(0), *shape)
    return tables


def search_with_faiss(scaled, query_count):
    index = faiss.IndexFlatL2(scaled.shape[1])
    index.add(scaled)
    return index.search(scaled[:query_count], K + 1)[0]


def time_table(rows, arguments):
    """Return the best seconds of each call. The calls are interleaved, so that load on the machine affects all."""
    table = ptreedb.connect(threads=arguments.threads).load("t", rows)
    rows = np.asarray(rows, float)
    scaled = np.ascontiguousarray((rows - rows.mean(axis=0)) / rows.std(axis=0), np.float32)

    query_count = len(rows) if len(rows) <= MAX_FULL_ROWS else SAMPLED_QUERIES

    def run_call(name, path=None):
        with patch.object(group_index, "NeighborIndex", partial(NeighborIndex, forced_path=path)):
            if name == "knn":
                return table.knn(K, scale="standard")[1]
            return table.outliers("mst", k=K, scale="standard", top=TOP).arrow()["outlier_score"].to_numpy()

    paths = [None, AccessPath.TREE, AccessPath.SCAN] if arguments.paths else [None]
    calls = {(name, path): partial(run_call, name, path) for name in arguments.call for path in paths}
    if not arguments.paths:
        calls["faiss"] = partial(search_with_faiss, scaled, query_count)
    clock = time.process_time if arguments.threads == 1 else time.perf_counter
    seconds, results = dict.fromkeys(calls, np.inf), {}
    for _ in range(1 if arguments.large else arguments.repeats):
        for key, call in calls.items():
            table._snapshot().cache.clear()
            start = clock()
            results[key] = call()
            seconds[key] = min(seconds[key], clock() - start)
    if arguments.paths:
        for name, path in calls:
            np.testing.assert_array_equal(results[name, path], results[name, None])
        return seconds
    if "knn" in arguments.call:
        squares = results["knn", None][:query_count, -1] ** 2
        np.testing.assert_allclose(squares, results["faiss"][:, -1], rtol=1e-2, atol=1e-3)
    return seconds | {"faiss": seconds["faiss"] * len(rows) / query_count}


def report_paths(tables, arguments):
    headers = [f"{CALL_NAMES[name]}: tree, scan, planner over the better" for name in arguments.call]
    print_header("table", "rows x columns", *headers)
    for table_name, create_rows in tables.items():
        seconds, cells = time_table(rows := create_rows(), arguments), []
        for name in arguments.call:
            tree, scan = seconds[name, AccessPath.TREE], seconds[name, AccessPath.SCAN]
            cells.append(f"{tree:.3g} s, {scan:.3g} s, {seconds[name, None] / min(tree, scan) - 1:+.0%}")
        print_row(table_name, f"{len(rows):,} x {rows.shape[1]}", *cells)


def report_speedups(tables, arguments):
    print_header("table", "rows x columns", "faiss", *(CALL_NAMES[name] for name in arguments.call))
    ratios = []
    for table_name, create_rows in tables.items():
        seconds = time_table(rows := create_rows(), arguments)
        times = [seconds[name, None] for name in arguments.call]
        ratios.append([seconds["faiss"] / each for each in times])
        cells = [f"{each:.3g} s, {ratio:.1f}x" for each, ratio in zip(times, ratios[-1], strict=True)]
        print_row(table_name, f"{len(rows):,} x {rows.shape[1]}", f"{seconds['faiss']:.3g} s", *cells)
    for name, summarize in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        print_row(name, "", "", *(f"{summarize(values):.1f}x" for values in zip(*ratios, strict=True)))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--embeddings", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--paths", action="store_true")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--only", action="append", metavar="NAME")
    parser.add_argument("--call", nargs="+", choices=CALL_NAMES, default=list(CALL_NAMES))
    parser.add_argument("--table", nargs="+", metavar="FILE")
    parser.add_argument("--rows", type=int, default=30_000)
    arguments = parser.parse_args()
    faiss.omp_set_num_threads(arguments.threads)
    ptreedb.outliers(generate_embeddings(1000), method="mst", top=TOP)  # Loads the kernels.

    tables = {
        name: each for name, each in list_tables(arguments).items() if name in (arguments.only or [name])
    }
    (report_paths if arguments.paths else report_speedups)(tables, arguments)


if __name__ == "__main__":
    main()
