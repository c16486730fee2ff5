"""The style, coordinates and ticks that all plots share.

Figures are created without pyplot, so they need no display and leave no global state.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.common.messages import escape_control_characters, make_missing_extra_error, truncate_text
from ptreedb.planes import intervals, types

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.dates import AutoDateFormatter, AutoDateLocator
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, MaxNLocator
except ImportError:
    raise make_missing_extra_error("matplotlib", "plot") from None

INLIER_COLOR, REFERENCE_COLOR, OUTLIER_COLOR, TEXT_COLOR = "#5b84b1", "#b8bec6", "#d1361f", "#333a42"
STYLE: Any = {
    "axes.edgecolor": "#9aa3ad",
    "axes.labelcolor": TEXT_COLOR,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "date.autoformatter.hour": "%H:%M\n%Y-%m-%d",
    "date.autoformatter.minute": "%H:%M\n%Y-%m-%d",
    "date.autoformatter.second": "%H:%M:%S\n%Y-%m-%d",
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "ptreedb",
    "text.parse_math": False,
    "text.usetex": False,
    "xtick.color": TEXT_COLOR,
    "ytick.color": TEXT_COLOR,
}
MAX_LABEL_LENGTH, PAGE_WIDTH_INCHES = 40, 12.2
# Above this ratio of the full range to the 2nd-98th percentile range, an axis becomes logarithmic.
MAX_LINEAR_RANGE_RATIO = 10
MIN_LABEL_DISTANCES = (0.05, 0.09)  # As fractions of the panel's width and height.
MAX_PLOTTED_VALUE = 1e150  # Beyond it, matplotlib's own arithmetic overflows.
TICK_LABEL_PADDING = 1.1  # A label's size is multiplied by it in the overlap test.


class Plot(Figure):
    """A matplotlib figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


@contextmanager
def use_style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def to_svg(figure: Figure) -> str:
    """Render `figure` as an inline SVG element. Text is kept as text, in the browser's fonts."""
    with use_style():
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(svg := io.StringIO(), format="svg", dpi=160, metadata=metadata)
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def finish_figure(figure: Figure, omitted_count: int = 0) -> None:
    """Add the legend and the number of outliers that are not drawn, and hide tick labels that would overlap."""
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if handles:
        legend = figure.legend(handles.values(), handles, loc="outside upper left", ncols=6, frameon=False)
        for handle in filter(None, legend.legend_handles):
            handle.set_alpha(1)
    if omitted_count:
        predicate = "outlier is" if omitted_count == 1 else "outliers are"
        text = f"{omitted_count:,} more {predicate} not drawn."
        figure.supxlabel(text, x=0.005, ha="left", size="medium", color=OUTLIER_COLOR)
    figure.draw_without_rendering()
    for axes in figure.axes:
        _hide_overlapping_labels(axes.xaxis)
        _hide_overlapping_labels(axes.yaxis)


def draw_outliers(axes: Axes, x: np.ndarray, y: np.ndarray, is_flagged: np.ndarray) -> np.ndarray:
    """Mark the rows at (`x`, `y`), and return their positions as fractions of the panel: float64[n, 2].

    A row with a missing coordinate is drawn on the panel's lower or left edge. Call it after drawing the other rows.
    """
    points = np.column_stack([axes.convert_xunits(x), axes.convert_yunits(y)]).reshape(-1, 2).astype(float)
    is_missing = np.isnan(points)
    is_complete = ~is_missing.any(axis=1)
    style: dict[str, Any] = {"s": 30, "zorder": 3}
    if (rows := is_complete & ~is_flagged).any():
        label = "ranked, not flagged"
        axes.scatter(
            x[rows], y[rows], facecolors="white", edgecolors=TEXT_COLOR, lw=0.8, label=label, **style
        )
    if (rows := is_complete & is_flagged).any():
        label = "outliers, by rank"
        axes.scatter(x[rows], y[rows], color=OUTLIER_COLOR, edgecolors="white", lw=0.6, label=label, **style)
    for axis in range(2):
        known = points[~is_missing[:, axis]]
        axes.update_datalim(np.nan_to_num(known), updatex=axis == 0, updatey=axis == 1)
    axes.autoscale_view()
    positions = (axes.transScale + axes.transLimits).transform(np.nan_to_num(points))
    positions[is_missing] = 0
    if not is_complete.all():
        colors = np.where(is_flagged[~is_complete], OUTLIER_COLOR, TEXT_COLOR).tolist()
        edge_style: dict[str, Any] = {"marker": "^", "lw": 0, "clip_on": False, "transform": axes.transAxes}
        edge_x, edge_y = positions[~is_complete].T
        axes.scatter(edge_x, edge_y, color=colors, label="NULL, on the axis", **edge_style, **style)
    return positions


def annotate_outliers(axes: Axes, positions: np.ndarray, labels: np.ndarray, is_flagged: np.ndarray) -> None:
    """Label the `positions` from `draw_outliers` with their `labels`, except where those would overlap."""
    labeled: list[np.ndarray] = []
    for position, label, flag in zip(positions, labels, is_flagged, strict=True):
        if all((np.abs(position - other) > MIN_LABEL_DISTANCES).any() for other in labeled):
            style: dict[str, Any] = (
                {"color": OUTLIER_COLOR, "weight": "bold"} if flag else {"color": TEXT_COLOR}
            )
            axes.annotate(
                format_label(str(label)), position, (4, 3), "axes fraction", "offset points", **style
            )
            labeled.append(position)


def to_coordinates(column: pa.ChunkedArray) -> np.ndarray:
    """Return the float64 or datetime64 values of a column that is not text, with NaN or NaT for NULL."""
    if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
        return mask_undrawable_times(column.to_numpy().astype("datetime64[s]"))
    if pa.types.is_time(column.type):
        return column.cast(pa.time64("ns")).cast(pa.int64()).to_numpy() / 3.6e12  # In hours.
    if types.is_timespan(column.type):
        return intervals.to_seconds(column.combine_chunks())
    numbers = column.cast(pa.float64(), safe=False).to_numpy()
    return np.where(np.isfinite(numbers), numbers.clip(-MAX_PLOTTED_VALUE, MAX_PLOTTED_VALUE), np.nan)


def mask_undrawable_times(times: np.ndarray) -> np.ndarray:
    """Replace with NaT each time that is near or beyond the limits of matplotlib's date axis."""
    is_drawable = (times > np.datetime64("1000")) & (times < np.datetime64("9000"))
    return np.where(is_drawable, times, np.datetime64("NaT", "s"))


def configure_axis(axes: Axes, axis: Axis, name: str, values: np.ndarray) -> None:
    """Set the label and ticks of an axis, and use a symmetric log scale if `values` has extreme numbers."""
    axis.set_label_text(format_label(name))
    if values.dtype.kind != "f":
        axis.update_units(values)
        axis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=7))
        axis.set_major_formatter(AutoDateFormatter(locator))
        return
    if not len(values := values[np.isfinite(values)]):
        return
    low, high = np.percentile(values, [2, 98])
    is_near_zero = max(-low, high) < 2 * (high - low)
    if low < high and np.ptp(values) > MAX_LINEAR_RANGE_RATIO * (high - low) and is_near_zero:
        linear_threshold = 10 ** np.floor(np.log10(low if low > 0 else high - low))
        (axes.set_xscale if axis is axes.xaxis else axes.set_yscale)("symlog", linthresh=linear_threshold)
        axes.locator_params("x" if axis is axes.xaxis else "y", numticks=7)
        axis.set_label_text(f"{axis.get_label_text()} (log scale)")
    else:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=bool((values % 1 == 0).all())))
    axis.set_major_formatter(create_tick_formatter())


def format_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    return truncate_text(escape_control_characters(text), max_length)


def create_tick_formatter() -> FuncFormatter:
    return FuncFormatter(_format_tick)


def _format_tick(value: float, _position: int) -> str:
    return f"{value:,.10g}" if abs(value) >= 1e4 else f"{value:.10g}"


def _hide_overlapping_labels(axis: Axis) -> None:
    low, high = sorted(axis.get_view_interval())
    previous_box = None
    for tick in axis.get_major_ticks():
        if low <= tick.get_loc() <= high and tick.label1.get_text():
            box = tick.label1.get_window_extent().expanded(TICK_LABEL_PADDING, TICK_LABEL_PADDING)
            if previous_box is not None and box.overlaps(previous_box):
                tick.label1.set_visible(False)
            else:
                previous_box = box
