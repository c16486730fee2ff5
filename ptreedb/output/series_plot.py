"""Plots a time series with its expected band and its outliers, in one row of panels for each group and column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ptreedb.output.axes import (
    INLIER_COLOR,
    MAX_PLOTTED_VALUE,
    PAGE_WIDTH_INCHES,
    Plot,
    annotate_outliers,
    configure_axis,
    draw_outliers,
    finish_figure,
    format_label,
    mask_undrawable_times,
    use_style,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BAND_COLOR, HISTORY_COLOR = "#d5e3f1", "#8d959e"
PANEL_HEIGHT_INCHES, MAX_TITLE_LENGTH, MAX_LABELED_ROWS = 2.4, 100, 5
MIN_OVERVIEW_ROWS, DETAIL_RADIUS = (
    400,
    48,
)  # A longer series also gets a panel of the rows around its top outlier.
MIN_HISTORY_ROWS, HISTORY_MULTIPLE = (
    168,
    3,
)  # The history that is drawn, at least and as a multiple of the new rows.
MAX_BINS = 2000
MIN_GAP_INTERVALS = 5  # The line is interrupted at a gap of this many typical intervals.


@dataclass(frozen=True)
class SeriesData:
    """One column of one group. The first five arrays are in time order, and the others in rank order."""

    title: str
    time_name: str
    column: str
    is_temporal: bool  # whether `times` are seconds since 1970, as opposed to plain numbers
    times: np.ndarray
    values: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_history: np.ndarray
    outlier_positions: np.ndarray
    ranks: np.ndarray
    labels: np.ndarray  # the rank, with `outlier_column` if that is not `column`
    is_flagged: np.ndarray


def plot_series(all_series: Sequence[SeriesData], omitted_count: int) -> Plot:
    """Plot each series. `omitted_count` is the number of outliers that are in none of them."""
    with use_style():
        figure = Plot((PAGE_WIDTH_INCHES, 0.7 + PANEL_HEIGHT_INCHES * len(all_series)), layout="constrained")
        grid = figure.add_gridspec(len(all_series), 2, width_ratios=(2, 1))
        for index, series in enumerate(all_series):
            span = _select_span(series)
            has_detail = len(span) > MIN_OVERVIEW_ROWS and len(series.ranks) > 0
            overview = figure.add_subplot(grid[index, 0] if has_detail else grid[index, :])
            _draw_series(overview, series, span, series.title)
            if has_detail:
                center = series.outlier_positions[0]
                span = range(
                    max(center - DETAIL_RADIUS, 0), min(center + DETAIL_RADIUS + 1, len(series.times))
                )
                _draw_series(
                    figure.add_subplot(grid[index, 1]), series, span, f"around rank {series.ranks[0]}"
                )
        finish_figure(figure, omitted_count)
    return figure


def _select_span(series: SeriesData) -> range:
    """Return the positions to draw: the scored rows, and the end of any history before them."""
    scored = np.flatnonzero(~series.is_history)
    history_count = max(MIN_HISTORY_ROWS, HISTORY_MULTIPLE * len(scored))
    return range(max(scored[0] - history_count, 0), scored[-1] + 1)


def _draw_series(axes: Axes, series: SeriesData, span: range, title: str) -> None:
    rows = slice(span.start, span.stop)
    all_values = series.values.clip(-MAX_PLOTTED_VALUE, MAX_PLOTTED_VALUE)
    times, values, is_history = series.times[rows], all_values[rows], series.is_history[rows]
    axes.set_title(format_label(title, MAX_TITLE_LENGTH))
    configure_axis(axes, axes.xaxis, series.time_name, _to_axis_times(series, times))
    configure_axis(axes, axes.yaxis, series.column, values)

    # A bin of adjacent rows is drawn as its extremes, so that no spike is lost. A NaN after a gap interrupts the line.
    starts = np.arange(0, len(times), len(times) // MAX_BINS + 1)
    intervals = np.diff(times[starts])
    typical_interval = np.median(intervals) if len(intervals) else 0
    gaps = np.flatnonzero(intervals > MIN_GAP_INTERVALS * typical_interval) + 1
    x = _to_axis_times(series, np.insert(times[starts], gaps, times[starts][gaps]))

    def reduce_bins(function: np.ufunc, array: np.ndarray) -> np.ndarray:
        return np.insert(function.reduceat(array, starts), gaps, np.nan)

    low, high = reduce_bins(np.fmin, series.low[rows]), reduce_bins(np.fmax, series.high[rows])
    if np.isfinite(low).any():
        axes.fill_between(x, low, high, color=BAND_COLOR, lw=0, label="expected range", rasterized=True)
    for label, is_drawn, color in (
        ("reference", is_history, HISTORY_COLOR),
        ("scored rows", ~is_history, INLIER_COLOR),
    ):
        if is_drawn.any():
            layer = np.where(is_drawn, values, np.nan)
            y = np.column_stack([reduce_bins(np.fmin, layer), reduce_bins(np.fmax, layer)]).ravel()
            marker = "." if len(span) <= MIN_OVERVIEW_ROWS else ""
            axes.plot(x.repeat(2), y, color=color, lw=0.8, marker=marker, ms=3, label=label, rasterized=True)

    outliers = np.flatnonzero(
        (series.outlier_positions >= span.start) & (series.outlier_positions < span.stop)
    )
    positions = series.outlier_positions[outliers]
    x = _to_axis_times(series, series.times[positions])
    marks = draw_outliers(axes, x, all_values[positions], series.is_flagged[outliers])
    labeled = outliers[:MAX_LABELED_ROWS]
    annotate_outliers(axes, marks[: len(labeled)], series.labels[labeled], series.is_flagged[labeled])


def _to_axis_times(series: SeriesData, times: np.ndarray) -> np.ndarray:
    if not series.is_temporal:
        return times
    return mask_undrawable_times(
        (times.clip(-1e12, 1e12) * 1000).round().astype(np.int64).view("datetime64[ms]")
    )
