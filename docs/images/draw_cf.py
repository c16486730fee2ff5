"""Draws cf.png, beside this file: python docs/images/draw_cf.py"""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

import ptreedb

rng = np.random.default_rng(0)
dense, sparse = rng.normal((2, 2), 0.45, (900, 2)), rng.normal((10, 7), 1.6, (900, 2))
small_cluster, isolated = rng.normal((2, 11), 0.12, (40, 2)), [(5.5, 0.5)]
rows = ptreedb.outliers(np.vstack([dense, sparse, small_cluster, isolated]), method="cf", scale="none").df()

figure = Figure(figsize=(9, 4.3), layout="constrained")
regions, statuses = figure.subplots(1, 2, sharex=True, sharey=True)
inside = rows.dropna(subset="region")
regions.scatter(inside["x0"], inside["x1"], 9, colormaps["tab20"](inside["region"].to_numpy(int) * 7 % 20))
regions.set_title("Regions, in two clusters")
markers = {"pruned": ("silver", "o", 9), "merged": ("tab:blue", "o", 14), "boundary": ("tab:orange", "^", 22)}
for status, (color, marker, size) in {**markers, "outlier": ("tab:red", "x", 30)}.items():
    status_rows = rows[rows["status"] == status]
    statuses.scatter(
        status_rows["x0"],
        status_rows["x1"],
        size,
        color,
        marker=marker,
        label=f"{status}: {len(status_rows):,}",
    )
statuses.set_title("Each row's status")
figure.legend(loc="outside lower right", ncols=4, frameon=False)
for axes in (regions, statuses):
    axes.set(xticks=[], yticks=[], aspect="equal")
figure.savefig(Path(__file__).with_name("cf.png"), dpi=100)
