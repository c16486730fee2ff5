"""The experiment of the CF paper: `cf` beside `cblof`, `two_phase` and PyOD's CBLOF, as the rows grow.

    python benchmarks/cf.py DATA [seasons] [large] [growth] [accuracy] [--threads N] [--plot FILE]

seasons   1,024 to 16,384 player seasons of the NHL and the NBA, from DATA/sports; --plot draws them
large     `cf` and `cblof` on each table of DATA/large, or on those in --tables
growth    `cf` on generated rows, ten times as many at each step
accuracy  ROC AUC and average precision on DATA/labelled, each set cut to 10,000 rows

The default is seasons and growth. Ours is the public call on a loaded table with no cached tree, so decoding, scaling,
building, ranking and making the result all count. PyOD starts from a ready z-scored array, and its time is the median
over the first three seeds that it can fit. Unset OPENBLAS_CORETYPE: it slows PyOD.
"""

import statistics
from pathlib import Path

import numpy as np
from pyod.models.cblof import CBLOF
from sklearn.metrics import average_precision_score, roc_auc_score
from threadpoolctl import threadpool_limits
from timing import create_parser, measure_best_time, print_header, print_row

import ptreedb
from ptreedb.runtime.threads import get_core_count

SEASONS = {
    "NHL": ("nhl_player_seasons.csv", ["games_played", "goals", "assists", "points", "penalty_minutes"]),
    "NBA": ("nba_player_seasons.csv", ["gp", "minutes", "pts", "reb", "asts"]),
}
SIZES = [1024, 2048, 4096, 8192, 16384]
PTREEDB_METHODS, PYOD = ["cf", "cblof", "two_phase"], "PyOD CBLOF"
LABELS = ["class", "label"]
TARGET_SECONDS, MAX_RUNS, MAX_REPEATED_SECONDS = 0.3, 30, 1


def time_repeatedly(run):
    if (seconds := measure_best_time(run, 1)) > MAX_REPEATED_SECONDS:
        return seconds
    return measure_best_time(run, min(int(TARGET_SECONDS / seconds) + 2, MAX_RUNS))


def read_frame(path):
    return ptreedb.connect().load("t", path).rows().df().select_dtypes("number")


def select_varying_columns(frame):
    rows = frame.drop(columns=LABELS, errors="ignore").dropna().to_numpy(float)
    return np.ascontiguousarray(rows[:, np.ptp(rows, axis=0) > 0])


def time_ptreedb(rows, methods, threads):
    """Return the seconds of each method, after checking that `cf` gives shuffled rows the same scores."""
    db, order = ptreedb.connect(threads=threads), np.random.default_rng(0).permutation(len(rows))
    table = db.load("t", rows)

    def run(method):
        table._snapshot().cache.clear()
        return table.outliers(method, scale="standard").arrow()["outlier_score"]

    shuffled = db.load("shuffled", rows[order]).outliers("cf", scale="standard").arrow()["outlier_score"]
    assert run("cf").take(order) == shuffled
    for method in methods:  # Loads the kernels.
        ptreedb.outliers(rows[order[:1000]], method, scale="standard")
    return {method: time_repeatedly(lambda method=method: run(method)) for method in methods}


def fit_pyod(rows):
    """PyOD's models for the first three seeds whose clusters it can split into large and small, and its input."""
    scaled, models = (rows - rows.mean(axis=0)) / rows.std(axis=0), []
    for seed in range(20):
        try:
            models.append(CBLOF(random_state=seed).fit(scaled))
        except ValueError:
            continue
        if len(models) == 3:
            break
    return models, scaled


def time_pyod(rows):
    models, scaled = fit_pyod(rows)
    return statistics.median(
        [time_repeatedly(lambda model=model: model.fit(scaled)) for model in models] or [np.nan]
    )


def format_milliseconds(seconds):
    return f"{seconds * 1000:,.1f}"


def run_seasons(arguments):
    print_header(
        "table",
        "rows",
        *(f"{name}, ms" for name in [*PTREEDB_METHODS, PYOD]),
        "PyOD over cf",
        "cblof over cf",
    )
    times = {}
    for league, (name, columns) in SEASONS.items():
        rows = select_varying_columns(read_frame(arguments.data / "sports" / name)[columns])
        rows = rows[np.random.default_rng(0).permutation(len(rows))]
        for n in SIZES:
            seconds = time_ptreedb(rows[:n], PTREEDB_METHODS, arguments.threads) | {PYOD: time_pyod(rows[:n])}
            ratios = (f"{seconds[name] / seconds['cf']:.1f}x" for name in (PYOD, "cblof"))
            print_row(league, f"{n:,}", *map(format_milliseconds, seconds.values()), *ratios)
            times[league, n] = seconds
    if arguments.plot:
        plot_times(times, arguments.plot)


def plot_times(times, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, league in zip(figure.subplots(1, 2, sharey=True), SEASONS, strict=True):
        for method in [*PTREEDB_METHODS, PYOD]:
            axes.loglog(SIZES, [times[league, n][method] * 1000 for n in SIZES], marker="o", label=method)
        axes.set(title=f"{league} player seasons", xlabel="rows")
        axes.set_xticks(SIZES, [f"{n:,}" for n in SIZES])
        axes.set_xticks([], minor=True)
    figure.axes[0].set_ylabel("milliseconds")
    figure.axes[0].set_yticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def run_large(arguments):
    methods, ratios = ["cf", "cblof"], []
    print_header("table", "rows x columns", f"{PYOD}, ms", *(f"`{method}`, ms" for method in methods))
    for path in sorted((arguments.data / "large").iterdir()):
        if arguments.tables and path.stem not in arguments.tables:
            continue
        rows = select_varying_columns(read_frame(path))
        seconds, baseline = time_ptreedb(rows, methods, arguments.threads), time_pyod(rows)
        ratios.append([baseline / seconds[method] for method in methods])
        cells = (f"{format_milliseconds(each)}, {baseline / each:.2f}x" for each in seconds.values())
        print_row(path.stem, f"{len(rows):,} x {rows.shape[1]}", format_milliseconds(baseline), *cells)
    print_row(
        "geometric mean", "", "", *(f"{statistics.geometric_mean(each):.2f}x" for each in np.array(ratios).T)
    )


def run_growth(arguments):
    sizes = [10_000, 100_000, 1_000_000]
    print_header("normal columns", *(f"{n:,} rows, ms" for n in sizes), "steps")
    for d in (2, 3, 5):
        rows = np.random.default_rng(0).normal(size=(sizes[-1], d))
        times = np.array([time_ptreedb(rows[:n], ["cf"], arguments.threads)["cf"] for n in sizes])
        print_row(
            d, *map(format_milliseconds, times), ", ".join(f"{step:.1f}x" for step in times[1:] / times[:-1])
        )


def run_accuracy(arguments):
    print_header("set", "cf", PYOD, "pruned")
    measures = []

    def print_metrics(name, ours, baseline, pruned):
        print_row(
            name, *(f"{auc:.3f} / {precision:.3f}" for auc, precision in (ours, baseline)), f"{pruned:.0%}"
        )

    for path in sorted((arguments.data / "labelled").iterdir()):
        frame = read_frame(path)
        frame = frame.iloc[
            np.random.default_rng(0).choice(len(frame), min(len(frame), 10_000), replace=False)
        ]
        rows, labels = select_varying_columns(frame), frame["label"]
        result = ptreedb.outliers(rows, method="cf", scale="standard").df()
        rankings = [result["outlier_score"], *(model.decision_scores_ for model in fit_pyod(rows)[0])]
        ours, *baseline = [[roc_auc_score(labels, s), average_precision_score(labels, s)] for s in rankings]
        measures.append((ours, np.mean(baseline, axis=0), (result["status"] == "pruned").mean()))
        print_metrics(path.stem, *measures[-1])
    print_metrics("mean", *(np.mean(values, axis=0) for values in zip(*measures, strict=True)))


def main():
    suites = {
        suite.__name__.removeprefix("run_"): suite
        for suite in (run_seasons, run_large, run_growth, run_accuracy)
    }
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("suites", nargs="*", default=["seasons", "growth"])
    parser.add_argument("--threads", type=int, default=get_core_count())
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"There is no suite {unknown.pop()}. Choose from {', '.join(suites)}.")
    with threadpool_limits(arguments.threads):
        for name in arguments.suites:
            suites[name](arguments)
            print()


if __name__ == "__main__":
    main()
