"""Accuracy, false alarms and speed of the default method, `auto`, through the public API and beside its peers.

    python benchmarks/default_method.py DATA [--parts errors dirty ...] [--no-peers] [--seed 0]

DATA is the directory that docs/benchmarks.md describes. Accuracy is in percent. The peers are PyOD's KNN, IForest and
ECOD with their defaults, on z-scored numbers and dates, and on the 50 most frequent values of each text, one-hot.

errors    mixed/, with one generated error in 1% of the rows; or --corrupted, a directory in the layout of dirty/
dirty     dirty/: each NAME.csv has a NAME.labels.csv, with the row and column of each wrong cell
labeled   labelled/, also against `ensemble`
clean     how many generated tables without errors have a flag
spike     how often one value 10 deviations out is flagged, in Gaussian rows
known     the known errors of financial_sample.csv, flights.parquet and examples/orders.csv
series    series.parquet, each series alone
replay    air_quality.csv, each day against the earlier days
outages   generated seasonal days against their history: healthy, and with each kind of outage
speed     from a frame to the top 20, against scikit-learn's IsolationForest; one new row; the cost of `time_column`
history   one day against a stored history of 10 million rows, as a whole command
"""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from generators import (
    CLEAN_SHAPES,
    OUTAGES,
    corrupt_cells,
    generate_clusters,
    generate_orders,
    generate_seasonal_rows,
)
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score
from timing import PTREEDB, create_parser, measure_best_time, print_header, print_row, run_command
lazy from pyod.models.ecod import ECOD
lazy from pyod.models.iforest import IForest
lazy from pyod.models.knn import KNN

import ptreedb

MAX_ONE_HOT_VALUES = 50
CLEAN_ROW_COUNTS, CLEAN_REPEATS = (10, 100, 1000, 5000), 5
SPEED_ROW_COUNTS = (1000, 10_000, 100_000, 1_000_000)
MIN_HISTORY_DAYS, MIN_DEAD_HOURS = 14, 20


def encode_frame(frame):
    """Return the matrix that the peers take. NULL becomes the median, or a category of its own."""
    columns = []
    for _, values in frame.items():
        if pd.api.types.is_datetime64_any_dtype(values):
            values = (values - values.min()).dt.total_seconds()
        if pd.api.types.is_numeric_dtype(values):
            values = values.astype(float)
            columns.append(((values.fillna(values.median()) - values.mean()) / (values.std() or 1)).fillna(0))
        else:
            values = values.astype(str).fillna("NULL")
            columns += [values == each for each in values.value_counts().index[:MAX_ONE_HOT_VALUES]]
    return np.column_stack(columns).astype(float)


def compute_peer_scores(frame, arguments):
    if arguments.no_peers:
        return {}
    rows = encode_frame(frame)
    rows = rows[:, np.ptp(rows, axis=0) > 0]
    peers = {"KNN": KNN(), "IForest": IForest(random_state=0), "ECOD": ECOD()}
    return {f"PyOD {name}": peer.fit(rows).decision_scores_ for name, peer in peers.items()}


def get_scores(result):
    """Return the scores of a full result. An unscored row ranks last."""
    scores = result["outlier_score"]
    return np.nan_to_num(scores, nan=np.nanmin(scores) - 1)


def print_table_with_mean(named_figures):
    """Print each `(name, {heading: fraction})` in percent as it arrives, and then the mean of each column."""
    rows = []
    for name, figures in named_figures:
        if not rows:
            print_header("table", *figures)
        rows.append(100 * np.array(list(figures.values())))
        print_row(name, *(f"{value:.1f}" for value in rows[-1]))
    print_row("mean", *(f"{value:.1f}" for value in np.nanmean(rows, axis=0)))


def evaluate_cells(source, wrong_cells, arguments):
    """`right column` is among the wrong rows in the top 1%."""
    table = ptreedb.connect().load("t", source)
    result = table.outliers()
    is_wrong, is_flagged = (
        np.isin(result["rowid"], wrong_cells["row"]),
        result.df()["is_outlier"].eq(True).fillna(False).to_numpy(bool),
    )
    found = np.flatnonzero(is_wrong & (result["outlier_rank"] <= len(table) / 100))
    cells, named_columns = (
        set(zip(wrong_cells["row"], wrong_cells["column"], strict=True)),
        result["outlier_column"],
    )
    frame = pd.read_csv(source) if str(source).endswith(".csv") else table.rows().df()
    scores = {"`auto`": get_scores(result), **compute_peer_scores(frame, arguments)}
    return {
        **{f"{name} AP": average_precision_score(is_wrong, each) for name, each in scores.items()},
        "right column": np.mean([(row, named_columns[row]) in cells for row in found] or np.nan),
        "flag precision": is_wrong[is_flagged].mean() if is_flagged.any() else np.nan,
        "flag recall": is_flagged[is_wrong].mean(),
    }


def evaluate_directory(directory, arguments):
    for labels_path in sorted(directory.glob("*.labels.csv")):
        name = labels_path.name.removesuffix(".labels.csv")
        [path] = set(directory.glob(f"{name}.*")) - {labels_path}
        yield name, evaluate_cells(path, pd.read_csv(labels_path), arguments)


def run_errors(arguments):
    rng = np.random.default_rng(arguments.seed)
    print_table_with_mean(
        evaluate_directory(arguments.corrupted, arguments)
        if arguments.corrupted
        else (
            (path.stem, evaluate_cells(*corrupt_cells(pd.read_parquet(path), rng), arguments))
            for path in sorted(arguments.data.glob("mixed/*.parquet"))
        )
    )


def run_dirty(arguments):
    print_table_with_mean(evaluate_directory(arguments.data / "dirty", arguments))


def run_labeled(arguments):
    def evaluate_rows(path):
        frame = pd.read_parquet(path)
        labels = frame.pop("label")
        scores = {f"`{name}`": get_scores(ptreedb.outliers(frame, name)) for name in ("auto", "ensemble")}
        return {
            f"{name} {measure}": compute(labels, each)
            for name, each in (scores | compute_peer_scores(frame, arguments)).items()
            for measure, compute in (("AUC", roc_auc_score), ("AP", average_precision_score))
        }

    paths = sorted(arguments.data.glob("labelled/*.parquet"))
    print_table_with_mean((path.stem, evaluate_rows(path)) for path in paths)


def run_clean(arguments):
    rng, total = np.random.default_rng(arguments.seed), 0
    print_header(
        f"tables with a flag, of {CLEAN_REPEATS}", *(f"{count:,} rows" for count in CLEAN_ROW_COUNTS)
    )
    for name, generate in CLEAN_SHAPES.items():
        counts = [
            sum(
                len(ptreedb.outliers(generate(rng, count), flagged_only=True)) > 0
                for _ in range(CLEAN_REPEATS)
            )
            for count in CLEAN_ROW_COUNTS
        ]
        print_row(name, *counts)
        total += sum(counts)
    print(f"\n{total} of {len(CLEAN_SHAPES) * len(CLEAN_ROW_COUNTS) * CLEAN_REPEATS} tables have a flag.")


def run_spike(arguments):
    rng, column_counts = np.random.default_rng(arguments.seed), (1, 5, 20)

    def is_spike_flagged(shape):
        rows = rng.normal(size=shape)
        rows[0, 0] = 10
        return 0 in ptreedb.outliers(rows, flagged_only=True)["rowid"]

    print_header("flagged, of 5", *(f"{count} columns" for count in column_counts))
    for row_count in 1000, 3000, 10_000:
        counts = (sum(is_spike_flagged((row_count, count)) for _ in range(5)) for count in column_counts)
        print_row(f"{row_count:,} rows", *counts)


def run_known(arguments):
    sales = ptreedb.outliers(arguments.data / "wild/financial_sample.csv", flagged_only=True)
    print("financial_sample.csv has wrong cells in rows 200, 201, 210 and 688. Flagged:")
    print(*(f"- {rowid}: {why}" for rowid, why in zip(sales["rowid"], sales["why"], strict=True)), sep="\n")
    flights = ptreedb.outliers(arguments.data / "large/flights.parquet", top=20)
    ranks = flights["outlier_rank"][flights["dep_delay"] == 1301].tolist()
    print(f"\nflights.parquet: the 1,301-minute delay has the rank {ranks[0] if ranks else 'over 20'}.")
    print(f"The top 20 by column: {dict(Counter(flights['outlier_column']))}")
    orders = ptreedb.outliers(Path(__file__).parents[1] / "examples/orders.csv", top=5)
    print(f"\norders.csv has planted rows 137, 402, 561, 718 and 903. The top 5: {orders['rowid'].tolist()}")


def run_series(arguments):
    def evaluate_series(frame):
        result, events = ptreedb.outliers(frame[["timestamp", "value"]]), frame["event"].to_numpy()
        is_top = result["outlier_rank"] <= max(len(frame) // 100, 20)
        event_count = len(set(events) - {0})
        counts.update(events=event_count, found=len(set(events[is_top]) - {0}))
        return {"AP": average_precision_score(events > 0, get_scores(result))}

    counts, groups = Counter(), pd.read_parquet(arguments.data / "series.parquet").groupby("series")
    print_table_with_mean((name, evaluate_series(frame)) for name, frame in groups if frame["event"].any())
    print(f"\n{counts['found']} of {counts['events']} events have a row in the top 1%, or in the top 20.")


def run_replay(arguments):
    """An hour is dead if the station's own sensors have no reading. The other columns are from a reference analyzer."""
    table = ptreedb.connect().load("air", arguments.data / "wild/air_quality.csv", nulls=-200)
    frame, day_counts, flagged_counts = table.rows().df(), Counter(), Counter()
    dead_hours = frame["PT08.S1(CO)"].isna().groupby(frame["Date"]).sum()
    for day, hour_count in dead_hours.iloc[MIN_HISTORY_DAYS:].items():
        date = pd.Timestamp(day).date()
        result = table.outliers(
            where=table["Date"] == date, reference=table["Date"] < date, flagged_only=True
        )
        state = "dead" if hour_count >= MIN_DEAD_HOURS else "partly dead" if hour_count else "running"
        day_counts[state] += 1
        flagged_counts[state] += len(result) > 0
        if state == "running" and len(result):
            print(f"- {date}: {result['why'][0]}")
    print_header("station", "days", "flagged")
    for state, count in day_counts.items():
        print_row(state, count, flagged_counts[state])


def run_outages(arguments):
    rng, series_count, day_count = np.random.default_rng(arguments.seed), 10, 10
    flagged_counts = Counter()
    for series_index in range(series_count):
        history_days = 30 + 10 * series_index
        rows = generate_seasonal_rows(rng, 24 * (history_days + day_count))
        for start in range(24 * history_days, len(rows), 24):
            history, day = ptreedb.connect().load("history", rows[:start]), rows[start : start + 24]
            batches = {"healthy": day}
            if start == 24 * history_days:
                batches |= {name: corrupt(day) for name, corrupt in OUTAGES.items()}
            for name, batch in batches.items():
                flagged_counts[name] += len(ptreedb.outliers(batch, reference=history, flagged_only=True)) > 0
    print_header("day", "days", "flagged")
    for name, count in flagged_counts.items():
        print_row(name, series_count * (day_count if name == "healthy" else 1), count)


def time_top_rows(frame, **options):
    return measure_best_time(partial(ptreedb.outliers, frame, top=20, **options), get_repeat_count(frame))


def get_repeat_count(frame):
    return 3 if len(frame) <= 100_000 else 1


def time_isolation_forest(frame):
    """The forest gets a ready matrix, with text and dates as codes, and every core."""
    rows = frame.apply(
        lambda values: values if values.dtype.kind in "if" else values.factorize()[0]
    ).to_numpy(float)
    forest = IsolationForest(n_jobs=-1, random_state=0)

    def fit_and_score():
        with joblib.parallel_config("threading", n_jobs=-1):  # Scoring ignores the forest's own n_jobs.
            forest.fit(rows).score_samples(rows)

    return measure_best_time(fit_and_score, get_repeat_count(frame))


def run_speed(arguments):
    rng, flights = (
        np.random.default_rng(arguments.seed),
        pd.read_parquet(arguments.data / "large/flights.parquet"),
    )
    tables = {
        "8 numbers": generate_clusters(rng, SPEED_ROW_COUNTS[-1]),
        "orders, 9 columns": generate_orders(rng, SPEED_ROW_COUNTS[-1]),
        f"flights, {flights.shape[1]} columns": flights.sample(frac=1, random_state=0, ignore_index=True),
    }
    print_header("table", "rows", "`auto`, s", "IsolationForest, s", "speed", "time over a tenth of the rows")
    for name, frame in tables.items():
        previous_seconds = None
        for count in (count for count in SPEED_ROW_COUNTS if count <= len(frame)):
            seconds, peer_seconds = time_top_rows(frame[:count]), time_isolation_forest(frame[:count])
            growth = f"{seconds / previous_seconds:.1f}" if previous_seconds else ""
            print_row(
                name,
                f"{count:,}",
                f"{seconds:.3f}",
                f"{peer_seconds:.3f}",
                f"{peer_seconds / seconds:.1f}x",
                growth,
            )
            previous_seconds = seconds

    print()
    print_header("one loaded row against a fitted reference", "ms")
    for name, frame in tables.items():
        db = ptreedb.connect()
        score_row = partial(
            db.load("new", frame[-1:]).outliers, reference=db.load("history", frame[:100_000])
        )
        print_row(name, f"{1e3 * measure_best_time(score_row, 30):.2f}")

    print()
    print_header("series", "with `time_column`, s", "without, s", "ratio")
    readings = generate_seasonal_rows(rng, 500_000, "5min")
    grouped = readings.assign(time=np.tile(readings["time"][:50], 10_000), sensor=np.arange(500_000) // 50)
    for name, frame, options in (
        ("500,000 rows", readings, {}),
        ("in 10,000 groups", grouped, {"per": "sensor"}),
    ):
        time_top_rows(frame[:1000], time_column="time", **options)  # Loads the kernels.
        seconds = [time_top_rows(frame, time_column=value, **options) for value in ("time", False)]
        print_row(name, *(f"{each:.2f}" for each in (*seconds, seconds[0] / seconds[1])))


def run_history(arguments):
    rows, day_rows = generate_seasonal_rows(np.random.default_rng(arguments.seed), 10_001_440, "min"), 1440
    with tempfile.TemporaryDirectory() as directory:
        database, day = Path(directory, "history.ptree"), Path(directory, "day.csv")
        with ptreedb.connect(database) as db:
            db.load("readings", rows[:-day_rows])
        rows[-day_rows:].to_csv(day, index=False)
        options = "--reference", database, "--reference-table", "readings", "--flagged-only"
        result = run_command(PTREEDB, "outliers", day, *options, repeats=3)
    print(f"A day against 10 million rows: {result.seconds:.2f} s and {result.peak_bytes / 1e6:,.0f} MB.")


PARTS = {
    "errors": run_errors,
    "dirty": run_dirty,
    "labeled": run_labeled,
    "clean": run_clean,
    "spike": run_spike,
    "known": run_known,
    "series": run_series,
    "replay": run_replay,
    "outages": run_outages,
    "speed": run_speed,
    "history": run_history,
}

if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--corrupted", type=Path, help="the tables of the part errors, with their labels")
    parser.add_argument("--no-peers", action="store_true", help="skip PyOD, which takes most of the time")
    parser.add_argument("--seed", type=int, default=0)
    parsed = parser.parse_args()
    for part in parsed.parts:
        print(f"\n### {part}\n", flush=True)
        PARTS[part](parsed)
