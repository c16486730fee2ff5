"""All rows' neighbors and the top 30 by `mst`, beside the fastest of scipy, pykdtree, faiss and scikit-learn.

    python benchmarks/search.py PATH... [--shapes ROWS COLUMNS]... [--integers] [--k 10] [--threads N] [--plain]

Ours is the public call on a loaded table with no cached tree, so decoding, scaling, building and making the result
all count. A peer starts from a ready z-scored array, and removes duplicate rows first if that is faster. None has a top
n, so both calls are compared with its all-rows search. --plain adds a top n with the same cut-off on a plain array.
Unset OPENBLAS_CORETYPE: it slows the peers.
"""

import statistics
from pathlib import Path

import numpy as np
from baselines import find_fastest_peer, find_top_by_scan
from timing import create_parser, measure_best_time, print_header, print_row

import ptreedb
from ptreedb.runtime.threads import get_core_count

TOP = 30
LABELS = {"class", "label"}
SHAPES = {
    "uniform": lambda rng, n, d: rng.random((n, d)),
    "clustered": lambda rng, n, d: (
        rng.normal(size=(n, d)) / 10 + rng.normal(size=(50, d))[rng.integers(50, size=n)]
    ),
    "heavy-tailed": lambda rng, n, d: rng.standard_t(2, (n, d)),
    "sorted": lambda rng, n, d: rng.exponential(size=(n, d)).cumsum(axis=0),
    "mostly equal": lambda rng, n, d: rng.normal(size=(n, d)) * (rng.random((n, 1)) < 0.05),
    "sparse 0/1": lambda rng, n, d: (rng.random((n, d)) < 0.05) * 1.0,
}


def generate_pixels(rng):
    colors = rng.integers(40, 216, (12, 3))[rng.integers(12, size=250_000)]
    return colors + rng.normal(size=(len(colors), 1)) * 12 + rng.normal(size=colors.shape) * 1.3


def generate_flags_and_counts(rng):
    flags = rng.random((620_000, 7)) < np.linspace(0.05, 0.5, 7)
    return np.hstack([flags, rng.geometric([0.6, 0.4, 0.2], (len(flags), 3))])


def generate_ratings(rng):
    return (4 + rng.normal(size=(1_000_000, 1)) + rng.normal(size=(1_000_000, 6)) * 1.5).clip(1, 7)


# Narrow tables that are rounded to small integers, which makes 80% to 95% of their rows duplicates.
INTEGER_TABLES = {
    "pixels": generate_pixels,
    "flags and counts": generate_flags_and_counts,
    "ratings": generate_ratings,
}


def read_numeric_rows(path):
    """A file's complete rows, in the numeric columns that vary and are not its label."""
    frame = ptreedb.connect().load("t", path).rows().df().select_dtypes("number").dropna()
    return frame.loc[:, (frame.nunique() > 1) & ~frame.columns.isin(LABELS)].reset_index(drop=True)


def add_table_arguments(parser):
    parser.add_argument("sources", nargs="*", type=Path)
    parser.add_argument(
        "--shapes",
        nargs=2,
        type=int,
        action="append",
        default=[],
        metavar=("ROWS", "COLUMNS"),
        help="also generated tables",
    )
    parser.add_argument("--integers", action="store_true", help="also narrow tables with many duplicate rows")


def iterate_tables(arguments):
    for source in arguments.sources:
        for path in sorted(source.iterdir()) if source.is_dir() else [source]:
            yield path.stem, read_numeric_rows(path)
    for size in arguments.shapes:
        for name, shape in SHAPES.items():
            yield name, shape(np.random.default_rng(0), *size)
    if arguments.integers:
        for name, generate in INTEGER_TABLES.items():
            yield name, generate(np.random.default_rng(0)).round().astype(np.int64)


def time_searches(rows, arguments):
    """Return the fastest peer's name, and the seconds of that peer, `knn`, the top n and the plain scan."""
    k, threads = arguments.k, arguments.threads
    table = ptreedb.connect(threads=threads).load("t", rows)
    rows = np.ascontiguousarray(rows, float)
    scaled = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    clear_cache = table._snapshot().cache.clear

    top = table.outliers("mst", k=k, scale="standard", top=TOP).arrow()
    kth = table.knn(k, scale="standard")[1][:, -1]
    for row in np.random.default_rng(0).integers(len(rows), size=5):
        np.testing.assert_allclose(
            kth[row], np.sort(np.linalg.norm(scaled - scaled[row], axis=1))[k], 1e-6, 1e-9
        )
    assert (
        top.drop_columns("why")
        == table.outliers("mst", k=k, scale="standard").arrow().sort_by("outlier_rank")[:TOP]
    )

    peer, peer_seconds = find_fastest_peer(scaled, k, threads, arguments.timeout)
    seconds = [
        peer_seconds,
        measure_best_time(lambda: table.knn(k, scale="standard"), 3, clear_cache),
        measure_best_time(lambda: table.outliers("mst", k=k, scale="standard", top=TOP), 7, clear_cache),
    ]
    if arguments.plain:
        np.testing.assert_allclose(find_top_by_scan(scaled, k, TOP, threads), np.sort(kth)[::-1][:TOP], 1e-6)
        seconds.append(measure_best_time(lambda: find_top_by_scan(scaled, k, TOP, threads), 1))
    return peer, seconds


def plot_ratios(ratios, headers, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(ratios))
    for shift, header, values in zip((-0.2, 0.2), headers, zip(*ratios.values(), strict=True), strict=False):
        bars = axes.barh(
            positions + shift, np.subtract(values, 1), 0.38, left=1, label=header.replace("`", "")
        )
        axes.bar_label(bars, [f"{value:.0f}x" for value in values], padding=3, fontsize=8)
    axes.set_yticks(positions, [f"{name}, {n:,} x {d}" for name, (n, d) in ratios])
    axes.set(xscale="log", xlabel="times as fast as the fastest peer's all-rows search")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = create_parser(__doc__)
    add_table_arguments(parser)
    parser.add_argument("--k", type=int, default=10)
    parser.add_argument("--threads", type=int, default=get_core_count())
    parser.add_argument("--timeout", type=float, default=3, help="seconds after which a peer is extrapolated")
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--plot", type=Path, help="draw the ratios into this file")
    arguments = parser.parse_args()

    headers = ["all rows' kNN", f"top {TOP} by `mst`"]
    if arguments.plain:
        headers.append("plain-array top n")
    print_header("table", "rows x columns", "fastest peer", *headers)
    ratios = {}
    for name, rows in iterate_tables(arguments):
        peer, (peer_seconds, *ours) = time_searches(rows, arguments)
        ratios[name, rows.shape] = [peer_seconds / seconds for seconds in ours]
        cells = (f"{seconds:.3g} s, {peer_seconds / seconds:.1f}x" for seconds in ours)
        print_row(name, f"{len(rows):,} x {rows.shape[1]}", f"{peer} {peer_seconds:.3g} s", *cells)
    columns = zip(*ratios.values(), strict=True)
    print_row("geometric mean", "", "", *(f"{statistics.geometric_mean(values):.1f}x" for values in columns))
    if arguments.plot:
        plot_ratios(ratios, headers, arguments.plot)


if __name__ == "__main__":
    main()
