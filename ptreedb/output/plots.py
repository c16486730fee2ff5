"""Plots of an outlier ranking: scatter plots of outliers among inliers, and a histogram of the scores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ptreedb.output.axes import (
    INLIER_COLOR,
    MAX_PLOTTED_VALUE,
    OUTLIER_COLOR,
    PAGE_WIDTH_INCHES,
    REFERENCE_COLOR,
    Plot,
    annotate_outliers,
    configure_axis,
    create_tick_formatter,
    draw_outliers,
    finish_figure,
    format_label,
    to_coordinates,
    use_style,
)
from ptreedb.output.formatting import NULL

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

MAX_PANELS, BIN_COUNT = 3, 60
# The minimum increase in share, summed over the outliers, for which another panel is added.
MIN_PANEL_GAIN = 0.3
MAX_CATEGORIES, MAX_OUTLIER_CATEGORIES, MAX_CATEGORY_LENGTH = 13, 7, 18
MAX_HORIZONTAL_LABELS_LENGTH = 32  # of all category labels of an x axis; longer ones are rotated
CATEGORY_JITTER, MIN_CATEGORY_FRACTION = 0.3, 0.005

Columns = Mapping[str, pa.ChunkedArray]


@dataclass(frozen=True)
class ScatterData:
    """The rows to plot, by column. `ranks` and `is_flagged` correspond to `outliers`, and `shares` to the first."""

    outliers: Columns
    ranks: np.ndarray
    is_flagged: np.ndarray
    shares: Sequence[Mapping[str, float]]
    inliers: Columns
    reference: Columns | None
    omitted_count: int  # the outliers that are not in `outliers`


def select_axis_pairs(names: Sequence[str], shares: Sequence[Mapping[str, float]]) -> list[tuple[str, str]]:
    """Greedily choose up to MAX_PANELS column pairs that cover the most of the outliers' `shares`.

    `names` has at least two columns.
    """
    by_total = sorted(names, key=lambda name: -sum(share.get(name, 0) for share in shares))
    leading = {name for share in shares for name in sorted(names, key=lambda n: -share.get(n, 0))[:2]}
    candidates = [name for position, name in enumerate(by_total) if name in leading or position < 2]
    pair_shares = {
        (x, y): np.array([share.get(x, 0) + share.get(y, 0) for share in shares])
        for x, y in combinations(candidates, 2)
    }
    pairs: list[tuple[str, str]] = []
    best = np.zeros(len(shares))
    while len(pairs) < MAX_PANELS:
        gains = {pair: np.maximum(share - best, 0).sum() for pair, share in pair_shares.items()}
        pair = max(gains, key=gains.__getitem__)
        if pairs and gains[pair] < MIN_PANEL_GAIN:
            break
        pairs.append(pair)
        best = np.maximum(best, pair_shares[pair])
    return pairs


def plot_scatter(data: ScatterData, pairs: Sequence[tuple[str, str]]) -> Plot:
    """Plot one panel per column pair. A top outlier has its rank in the panels where its share is largest."""
    pair_shares = np.array(
        [[sum(row.get(name, 0) for name in pair) for row in data.shares] for pair in pairs]
    )
    is_labeled = (pair_shares == pair_shares.max(axis=0))[:, : len(data.ranks)]
    with use_style():
        figure = Plot((min(PAGE_WIDTH_INCHES, 7 * len(pairs)), 4.2), layout="constrained")
        for index, axes in enumerate(figure.subplots(1, len(pairs), squeeze=False)[0]):
            positions, rows = _draw_panel(axes, data, *pairs[index]), np.flatnonzero(is_labeled[index])
            annotate_outliers(axes, positions[rows], data.ranks[rows], data.is_flagged[rows])
        finish_figure(figure, data.omitted_count)
    return figure


def plot_histogram(scores: np.ndarray, outliers: np.ndarray, weight: float) -> Plot:
    """Plot a histogram of `scores`, each counted as `weight` rows, and highlight the scores of `outliers`."""
    with use_style():
        figure = Plot((PAGE_WIDTH_INCHES, 2.2), layout="constrained")
        axes = figure.subplots()
        scores, outliers = (each.clip(-MAX_PLOTTED_VALUE, MAX_PLOTTED_VALUE) for each in (scores, outliers))
        all_scores = np.append(scores, outliers)
        configure_axis(axes, axes.xaxis, "outlier_score", all_scores)
        scale = axes.xaxis.get_transform()
        low, high = axes.xaxis.get_major_locator().nonsingular(all_scores.min(), all_scores.max())
        start, stop = scale.transform([low, high])
        edges = scale.inverted().transform(np.linspace(start, stop, BIN_COUNT + 1))
        edges[0], edges[-1] = low, high
        for values, row_count, color in ((scores, weight, INLIER_COLOR), (outliers, 1, OUTLIER_COLOR)):
            weights = np.full(len(values), row_count)
            axes.hist(values, sorted(set(edges)), weights=weights, color=color, rwidth=0.9)
        axes.set_yscale("log")
        axes.set(ylabel="rows" if weight == 1 else "rows, from a sample", ylim=(0.5, None))
        axes.yaxis.set_major_formatter(create_tick_formatter())
        axes.minorticks_off()
        finish_figure(figure)
    return figure


def _draw_panel(axes: Axes, data: ScatterData, x: str, y: str) -> np.ndarray:
    """Return the outliers' positions, as from `draw_outliers`."""
    layers = [("reference", data.reference, REFERENCE_COLOR), ("other rows", data.inliers, INLIER_COLOR)]
    drawn = [(label, rows, color) for label, rows, color in layers if rows and len(rows[x])]
    tables = [data.outliers, *(rows for _, rows, _ in drawn)]
    (outlier_x, *layer_xs), (outlier_y, *layer_ys) = (
        _map_to_axis(axes, axis, name, [rows[name] for rows in tables])
        for axis, name in ((axes.xaxis, x), (axes.yaxis, y))
    )
    for (label, _, color), x_values, y_values in zip(drawn, layer_xs, layer_ys, strict=True):
        alpha = np.clip(1000 / len(x_values), 0.25, 0.6)
        axes.scatter(x_values, y_values, 9, color, alpha=alpha, lw=0, label=label, rasterized=True)
    return draw_outliers(axes, outlier_x, outlier_y, data.is_flagged)


def _map_to_axis(axes: Axes, axis: Axis, name: str, columns: Sequence[pa.ChunkedArray]) -> list[np.ndarray]:
    """Configure `axis`, and return the coordinates of each of `columns`, of which the first has the outliers."""
    if not any(pa.types.is_string(column.type) for column in columns):
        coordinates = list(map(to_coordinates, columns))
        configure_axis(axes, axis, name, np.concatenate(coordinates))
        return coordinates
    texts = [column.cast(pa.string()).to_pylist() for column in columns]
    counts = Counter(text for layer in texts for text in layer)
    # The top outliers' values and the most frequent ones get a tick each. The rest share one.
    min_count = MIN_CATEGORY_FRACTION * counts.total()
    frequent = [text for text, count in counts.most_common(MAX_CATEGORIES) if count >= min_count]
    candidates = [*list(dict.fromkeys(texts[0]))[:MAX_OUTLIER_CATEGORIES], *frequent]
    categories = sorted(list(dict.fromkeys(candidates))[:MAX_CATEGORIES], key=lambda text: -counts[text])
    labels = [NULL if text is None else _format_category(text) for text in categories]
    if len(counts) > len(categories):
        labels.append("(others)")
    is_rotated = axis is axes.xaxis and sum(map(len, labels)) > MAX_HORIZONTAL_LABELS_LENGTH
    axis.set_ticks(range(len(labels)), labels, rotation=90 * is_rotated, size="small")
    axis.set_label_text(format_label(name))
    if axis is axes.xaxis:
        axes.set_xlim(-0.5, len(labels) - 0.5)
    else:
        axes.set_ylim(len(labels) - 0.5, -0.5)
    codes = {text: code for code, text in enumerate(categories)}
    random = np.random.default_rng(int(axis is axes.xaxis))
    return [
        np.array([codes.get(text, len(codes)) for text in layer], float)
        + random.uniform(-CATEGORY_JITTER, CATEGORY_JITTER, len(layer))
        for layer in texts
    ]


def _format_category(text: str) -> str:
    """Quote `text` if it is empty or has surrounding whitespace, which a label would not show."""
    return format_label(text if text and text == text.strip() else f"'{text}'", MAX_CATEGORY_LENGTH)
