"""The experiments of Wang, Wang, Ma and Wilkes (Information Systems 48, 2015), as docs/experiments.md shows them.

    python benchmarks/experiments.py DATA [scenes] [real] [wide] [time] [--pictures DIRECTORY] [--full]

scenes  three generated 2-D scenes with six planted outliers; --pictures draws each method's top six
real    shuttle, lymphography and ionosphere, beside the published figures
wide    optdigits and mfeat, with many columns
time    mst beside mst_lof on ipums and covertype, by rows and by k; --full goes up to all their rows

DATA has the directories paper/ and large/. Columns are measured in their own units, as in the paper.
"""

import argparse
from pathlib import Path

import numpy as np
from timing import measure_best_time

import ptreedb
from ptreedb.detectors.registry import DETECTORS

METHODS = [
    "mst",
    "mst_local",
    "knn",
    "knn_mean",
    "distance",
    "lof",
    "cof",
    "inflo",
    "ldof",
    "rbda",
    "loci",
    "mst_lof",
    "pbod",
    "sample",
    "ensemble",
]
SCENE_K = 5
REAL = {
    "shuttle": {"k": 7, "outlier_values": [2, 6, 7], "m": [20, 30, 60, 90, 120, 140, 200]},
    "lymphography": {"k": 7, "outlier_values": [1, 4], "m": [5, 10, 15, 20, 30]},
    "ionosphere": {"k": 5, "outlier_values": "b", "m": [5, 10, 30, 60, 90, 120, 130, 140]},
}
PUBLISHED = {
    "shuttle": {
        "mst": [9, 12, 16, 17, 18, 18, 19],
        "knn_mean": [6, 6, 8, 9, 10, 11, 16],
        "lof": [1, 2, 10, 11, 11, 11, 13],
        "rbda": [1, 2, 8, 10, 12, 15, 16],
        "pbod": [6, 6, 7, 7, 7, 7, 7],
    },
    "lymphography": {"mst": [4, 5, 6, 6, 6], "lof": [4, 5, 6, 6, 6]},
    "ionosphere": {
        "mst": [5, 10, 30, 60, 83, 94, 96, 98],
        "knn_mean": [5, 10, 30, 60, 88, 107, 109, 110],
        "mst_lof": [4, 9, 29, 59, 89, 106, 109, 113],
    },
}


def print_table(headers, lines):
    print(f"| {' | '.join(headers)} |\n{'| --- ' * len(headers)}|")
    for line in lines:
        print(f"| {' | '.join(map(str, line))} |", flush=True)
    print()


def generate_scenes():
    """For each scene, its clusters and its six outliers."""
    rng = np.random.default_rng(0)

    def generate_disc(x, y, radius, spacing):
        lattice = np.mgrid[-radius:radius:spacing, -radius:radius:spacing].reshape(2, -1).T
        lattice = lattice + rng.uniform(-0.2, 0.2, lattice.shape) * spacing
        return lattice[np.hypot(*lattice.T) <= radius] + (x, y)

    def generate_arc(x, y, radius, degrees, count):
        angles = np.radians(np.linspace(*degrees, count))
        return np.c_[np.cos(angles), np.sin(angles)] * radius + rng.uniform(-0.15, 0.15, (count, 2)) + (x, y)

    return {
        "global": (
            [generate_disc(25, 30, 16, 3), generate_disc(70, 65, 10, 1.5), generate_disc(75, 20, 5, 1)],
            [(5, 75), (50, 5), (97, 45), (35, 82), (37, 83), (36, 80.5)],
        ),
        "local": (
            [generate_disc(30, 50, 28, 7), generate_disc(80, 75, 4, 0.7), generate_disc(80, 25, 7, 1.2)],
            [(80, 82), (73, 73), (87, 73), (80, 36.5), (91.5, 25), (72, 16.5)],
        ),
        "mixed": (
            [
                generate_arc(35, 50, 28, (20, 340), 150),
                generate_disc(35, 50, 9, 3),
                generate_disc(85, 78, 5, 0.8),
                generate_disc(85, 22, 11, 4),
            ],
            [(35, 69), (35, 27), (85, 87), (5, 93), (7, 94), (97, 52)],
        ),
    }


def run_scenes(arguments):
    found = {method: [] for method in METHODS}
    for name, (clusters, planted) in generate_scenes().items():
        rows = np.vstack([planted, *clusters])
        table, tops = ptreedb.connect().load("t", rows), {}
        for method in METHODS:
            k = SCENE_K if "k" in DETECTORS[method].parameters else None
            tops[method] = table.outliers(method, k=k, scale="none", top=6).arrow()["rowid"].to_numpy()
            found[method].append(np.count_nonzero(tops[method] < 6))
        if arguments.pictures:
            plot_scene(rows, tops, arguments.pictures / f"scene-{name}.png")
    print_table(
        ["planted among the top 6", *generate_scenes()],
        ([f"`{method}`", *counts] for method, counts in found.items()),
    )


def plot_scene(rows, tops, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7.4), layout="constrained")
    for axes, (method, top) in zip(figure.subplots(3, 5).flat, tops.items(), strict=True):
        axes.scatter(*rows[6:].T, s=3, color="0.6", linewidths=0, label="ordinary")
        axes.scatter(*rows[:6].T, s=14, color="#c2410c", marker="x", linewidths=1, label="planted")
        axes.scatter(*rows[top].T, s=90, facecolors="none", edgecolors="#1d4ed8", label="the method's top 6")
        axes.set(xticks=[], yticks=[], xlim=(-3, 103), ylim=(-3, 103), aspect=1)
        axes.set_title(f"{method}: {np.count_nonzero(top < 6)} of 6", fontsize=11)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def run_real(arguments):
    for name, settings in REAL.items():
        path = arguments.data / "paper" / f"{name}.csv"
        result = ptreedb.evaluate(path, "class", methods=METHODS, scale="none", **settings).df()
        headers = [
            f"{name}, k = {settings['k']}",
            f"found at m = {join_numbers(settings['m'])}",
            "published",
            "ROC AUC",
        ]
        lines = [
            [
                f"`{method}`",
                join_numbers(method_rows["found"]),
                join_numbers(PUBLISHED[name].get(method, ())),
                f"{method_rows['roc_auc'].max():.3f}",
            ]
            for method, method_rows in result.groupby("method", sort=False)
        ]
        print_table(headers, lines)


def join_numbers(numbers):
    return ", ".join(map(str, numbers))


def run_wide(arguments):
    """Neither table has outliers of its own, so each digit in turn is mixed with two rows of each other digit."""
    columns = {}
    for name in ("optdigits.csv", "mfeat.parquet"):
        frame = ptreedb.connect().load("t", arguments.data / "paper" / name).rows().df()
        is_sampled = frame.groupby("class").cumcount() < 2
        results = [
            ptreedb.evaluate(
                frame[(frame["class"] == digit) | is_sampled].assign(injected=frame["class"] != digit),
                "injected",
                exclude="class",
                methods=METHODS,
                scale="none",
                k=20,
            ).df()
            for digit in range(10)
        ]
        means = np.mean([result[["found", "roc_auc"]] for result in results], axis=0)
        header = f"{Path(name).stem}, {frame.shape[1] - 1} columns"
        columns[header] = [f"{found:.1f}, {auc:.3f}" for found, auc in means]
    names = [f"`{method}`" for method in METHODS]
    print_table(["outliers among the top 18, ROC AUC", *columns], zip(names, *columns.values(), strict=True))


def run_time(arguments):
    lines = []
    for name in ("ipums", "covertype"):
        frame = ptreedb.connect().load("t", arguments.data / "large" / f"{name}.parquet").rows().df()
        frame = frame.drop(columns="class", errors="ignore").sample(frac=1, random_state=0, ignore_index=True)
        sizes = [25_000, 50_000, 100_000]
        if arguments.full:
            sizes += [200_000, len(frame)]
        for n, k in [*((n, 10) for n in sizes), *((100_000, k) for k in (5, 20, 40))]:
            table = ptreedb.connect().load("t", frame[:n])

            def time_method(method, table=table, k=k, **options):
                clear_cache = table._snapshot().cache.clear
                return measure_best_time(
                    lambda: table.outliers(method, k=k, scale="none", **options), 2, clear_cache
                )

            top, all_rows, baseline = (
                time_method("mst", top=30),
                time_method("mst"),
                time_method("mst_lof", top=30),
            )
            times = [f"{value:.3f}" for value in (top, all_rows, baseline)]
            lines.append([name, f"{n:,}", k, *times, f"{baseline / top:.1f}x"])
    print_table(
        [
            "table",
            "rows",
            "k",
            "`mst`, top 30",
            "`mst`, all rows",
            "`mst_lof`, top 30",
            "ratio of the top 30s",
        ],
        lines,
    )


PARTS = {"scenes": run_scenes, "real": run_real, "wide": run_wide, "time": run_time}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []], metavar="part")
    parser.add_argument("--pictures", type=Path)
    parser.add_argument("--full", action="store_true")
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
