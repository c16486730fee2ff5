"""Time and peak memory of the exact out-of-core top 30, compared with in-memory runs and a Dask cluster.

    python benchmarks/partitions.py                                  # 4M rows
    python benchmarks/partitions.py --rows 100000000 --limit 2GB     # about 15 GB of disk

The table is 8 columns in 20 clusters, with one row in 10,000 scattered between them, in random order. Each run is a
process of its own, whose CPU time and peak resident memory are taken from outside. Runs on the same table must give
the same bits, and the scores of a table too large for that are checked by a plain scan.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
from timing import create_parser

import ptreedb
from ptreedb.runtime.memory import parse_size

COLUMNS, CLUSTERS, OUTLIER_FRACTION, TOP, K = 8, 20, 1e-4, 30, 20
BATCH_ROWS = 1 << 19
MAX_IN_MEMORY_ROWS = 20_000_000
MAX_FULL_RESULT_ROWS = 1_000_000


def generate_batches(rows, decimals):
    centers = np.random.default_rng(0).normal(size=(COLUMNS, CLUSTERS)) * 6
    for start in range(0, rows, BATCH_ROWS):
        rng, size = np.random.default_rng(start), min(BATCH_ROWS, rows - start)
        values = centers[:, rng.integers(CLUSTERS, size=size)] + rng.normal(size=(COLUMNS, size))
        outliers = np.flatnonzero(rng.random(size) < OUTLIER_FRACTION)
        values[:, outliers] = rng.uniform(-15, 15, (COLUMNS, len(outliers)))
        yield np.ascontiguousarray(values.round(decimals) if decimals else values)


def load(directory, table, rows, decimals, limit):
    names = [f"x{j}" for j in range(COLUMNS)]
    source = (pa.record_batch(list(values), names) for values in generate_batches(rows, decimals))
    reader = pa.RecordBatchReader.from_batches(pa.schema([(name, pa.float64()) for name in names]), source)
    start_time = time.perf_counter()
    ptreedb.connect(directory, memory_limit=limit).load(table, reader, mode="replace")
    return {"seconds": time.perf_counter() - start_time}


def score(directory, table, options, limit=None, processes=0):
    with ExitStack() as stack:
        client = None
        if processes:
            from distributed import Client, LocalCluster

            cluster = LocalCluster(
                n_workers=processes, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            )
            client = stack.enter_context(Client(stack.enter_context(cluster)))
        # The kernels are loaded, or compiled, before the clock starts.
        ptreedb.connect(directory, memory_limit=limit and "1MB", scheduler=client)["warm"].outliers(**options)
        start_time = time.perf_counter()
        result = ptreedb.connect(directory, memory_limit=limit, scheduler=client)[table].outliers(**options)
        digest = hashlib.sha256()
        for batch in pa.RecordBatchReader.from_stream(result):
            digest.update(
                np.column_stack([batch[name] for name in ("rowid", "outlier_rank", "outlier_score")]).data
            )
        seconds = time.perf_counter() - start_time
    first = result.arrow().slice(0, TOP).to_pylist()
    return {"seconds": seconds, "digest": digest.hexdigest(), "first": first, "note": result.notes[-1]}


def measure_in_subprocess(function, *arguments):
    """Call a function in a new process."""
    command = [sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments])]
    child = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert not status, f"{function.__name__}{arguments} failed"
    return json.loads(output) | {"cpu": usage.ru_utime + usage.ru_stime, "peak": usage.ru_maxrss * 1024}


def print_measurement(run, rows, measurement):
    partitions = measurement.get("note", "").partition("Ran in ")[2].partition(" ")[0]
    cells = f"{measurement['seconds']:.1f} | {measurement['cpu']:.1f} | {measurement['peak'] / 1e6:,.0f}"
    print(f"| {run} | {rows:,} | {partitions} | {cells} |", flush=True)
    return measurement


def check_by_scan(first, rows, decimals):
    """Verify the first and last scores of the top rows by brute force."""
    from scipy.sparse.csgraph import minimum_spanning_tree
    from scipy.spatial.distance import cdist

    sums = sum(
        np.array([values.sum(axis=1), (values**2).sum(axis=1)]) for values in generate_batches(rows, decimals)
    )
    deviations = np.sqrt(sums[1] / rows - (sums[0] / rows) ** 2)
    checked = [first[0], first[-1]]
    points = [np.array([[row[f"x{j}"] for j in range(COLUMNS)]]) / deviations for row in checked]
    nearest = [np.empty((0, COLUMNS))] * len(checked)
    for values in generate_batches(rows, decimals):
        for i, point in enumerate(points):
            candidates = np.vstack([nearest[i], values.T / deviations])
            nearest[i] = candidates[np.argpartition(cdist(point, candidates)[0], K)[: K + 1]]
    for row, members in zip(checked, nearest, strict=True):
        assert np.isclose(
            minimum_spanning_tree(cdist(members, members)).max(), row["outlier_score"], rtol=1e-9
        )


def main(directory, rows, limit, decimals, runs):
    print("| Run | Rows | Partitions | Seconds | CPU seconds, with start-up | Peak resident, MB |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    load(directory, "warm", 20_000, decimals, limit)
    top, tenth = {"method": "mst", "top": TOP}, rows // 10
    print_measurement("load", rows, measure_in_subprocess(load, directory, "whole", rows, decimals, limit))
    whole = print_measurement(
        f"top {TOP}, {limit}", rows, measure_in_subprocess(score, directory, "whole", top, limit)
    )
    if rows > MAX_IN_MEMORY_ROWS:
        check_by_scan(whole["first"], rows, decimals)
    else:
        memory = print_measurement(
            f"top {TOP}, in memory", rows, measure_in_subprocess(score, directory, "whole", top)
        )
        assert memory["digest"] == whole["digest"]
    if "cluster" in runs:
        for processes in 1, 2:
            measurement = measure_in_subprocess(score, directory, "whole", top, limit, processes)
            assert (
                print_measurement(f"top {TOP}, Dask workers: {processes}", rows, measurement)["digest"]
                == whole["digest"]
            )
    if "tenth" in runs:
        load(directory, "tenth", tenth, decimals, limit)
        print_measurement(
            f"top {TOP}, {limit}", tenth, measure_in_subprocess(score, directory, "tenth", top, limit)
        )
    if "all" in runs:
        subset_rows = min(rows, MAX_FULL_RESULT_ROWS)
        load(directory, "some", subset_rows, decimals, limit)
        small_limit = min(parse_size("limit", limit), 500 * subset_rows)
        for options in {"method": "mst"}, {"method": "lof"}:
            run = f"all rows, {options['method']}"
            memory = print_measurement(
                f"{run}, in memory", subset_rows, measure_in_subprocess(score, directory, "some", options)
            )
            out_of_core = print_measurement(
                f"{run}, {small_limit // 10**6}MB",
                subset_rows,
                measure_in_subprocess(score, directory, "some", options, small_limit),
            )
            assert memory["digest"] == out_of_core["digest"]


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--limit", default="700MB", help="the memory_limit")
    parser.add_argument("--decimals", type=int, default=4, help="0 keeps every digit, which takes more disk")
    parser.add_argument(
        "--runs", nargs="*", default=["cluster", "tenth", "all"], help="beside the top 30 itself"
    )
    parser.add_argument(
        "--directory", help="where to create the database; defaults to the temporary directory"
    )
    parser.add_argument("--call", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.call:
        name, *arguments = json.loads(parsed.call)
        print(json.dumps({"load": load, "score": score}[name](*arguments)))
    else:
        with tempfile.TemporaryDirectory(dir=parsed.directory) as temporary_directory:
            main(
                str(Path(temporary_directory, "large.ptree")),
                parsed.rows,
                parsed.limit,
                parsed.decimals,
                parsed.runs,
            )
