"""What `why`, `per`, NULLs and `reference` cost, on one table and on a generated reference.

python benchmarks/options.py FILE
"""

from pathlib import Path

import numpy as np
from search import SHAPES, read_numeric_rows
from sklearn.neighbors import LocalOutlierFactor
from timing import create_parser, measure_best_time

import ptreedb
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.planner import find_outliers

GROUPS = 10_000
REFERENCE_ROWS, NEW_ROWS, REFERENCE_COLUMNS = 1_000_000, 10_000, 8


def time_uncached(table, repeats, why=True, **options):
    snapshot, workers = table._snapshot(), table._store.workers
    return measure_best_time(
        lambda: find_outliers(snapshot, OutlierOptions.parse({"method": "mst", **options}), workers, why=why),
        repeats,
        snapshot.cache.clear,
    )


def time_table_options(frame):
    db, rng, n = ptreedb.connect(), np.random.default_rng(0), len(frame)
    table = db.load("t", frame.assign(group=rng.integers(GROUPS, size=n).astype(str)))
    is_missing = (rng.random((n, 1)) < 0.1) & (
        rng.integers(frame.shape[1], size=(n, 1)) == np.arange(frame.shape[1])
    )
    with_nulls, all_rows = db.load("with_nulls", frame.mask(is_missing)), time_uncached(table, 2)
    top = time_uncached(table, 9, top=30)
    yield "top 30 with `why`", top, "without", time_uncached(table, 9, why=False, top=30)
    yield f"`per`, {GROUPS:,} groups", time_uncached(table, 2, per="group"), "ungrouped", all_rows
    yield "a NULL in a tenth of the rows, all scores", time_uncached(with_nulls, 2), "no NULL", all_rows
    yield "a NULL in a tenth of the rows, top 30", time_uncached(with_nulls, 9, top=30), "no NULL", top


def time_reference():
    rows = SHAPES["clustered"](np.random.default_rng(0), REFERENCE_ROWS + NEW_ROWS, REFERENCE_COLUMNS)
    history, new, db = rows[:REFERENCE_ROWS], rows[REFERENCE_ROWS:], ptreedb.connect()
    options = {"reference": db.load("old", history), "scale": "none"}
    peer = LocalOutlierFactor(novelty=True, n_jobs=-1).fit(history)
    for count in (1, NEW_ROWS):
        table, baseline = db.load(f"new{count}", new[:count]), -peer.score_samples(new[:count])
        np.testing.assert_allclose(table.outliers("lof", **options).arrow()["outlier_score"], baseline, 1e-6)
        repeats = 50 if count == 1 else 3
        peer_seconds = measure_best_time(lambda count=count: peer.score_samples(new[:count]), repeats)
        for method in ("mst", "lof"):
            seconds = measure_best_time(
                lambda table=table, method=method: table.outliers(method, **options), repeats
            )
            yield (
                f"`{method}`, {count:,} against {REFERENCE_ROWS:,}",
                seconds,
                "scikit-learn's LOF",
                peer_seconds,
            )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--no-reference", action="store_true", help="skip it: scikit-learn takes minutes to fit"
    )
    arguments = parser.parse_args()
    print("| job | ms | baseline | ms | ratio |\n| --- | --- | --- | --- | --- |")
    for jobs in (
        time_table_options(read_numeric_rows(arguments.file)),
        () if arguments.no_reference else time_reference(),
    ):
        for job, ours, other, baseline in jobs:
            print(
                f"| {job} | {ours * 1e3:,.1f} | {other} | {baseline * 1e3:,.1f} | {ours / baseline:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
