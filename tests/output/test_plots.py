from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection

import ptreedb
from tests.support.monitoring import NOON_ROWID, generate_addresses, generate_metrics


def count_markers(axes, *labels):
    layers = [
        each for each in axes.collections if isinstance(each, PathCollection) and each.get_label() in labels
    ]
    return sum(np.isfinite(np.ma.filled(each.get_offsets(), np.nan)).all(axis=1).sum() for each in layers)


def count_outliers(axes):
    return count_markers(axes, "outliers, by rank", "NULL, on the axis")


@pytest.mark.parametrize("method", ["auto", "mst"])
def test_scatter_draws_outliers_with_a_null(method):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 2)), columns=["x", "y"])
    frame.loc[:4] = [[20, np.nan], [30, np.nan], [np.nan, 40], [50, np.nan], [19, 19]]
    [axes] = ptreedb.outliers(frame, method, top=5).plot().axes
    assert (count_outliers(axes), count_markers(axes, "NULL, on the axis")) == (5, 4)


def test_series_plot_has_the_band_that_why_states():
    result = ptreedb.outliers(generate_metrics(), per="host", flagged_only=True)
    assert result["rowid"][0] == NOON_ROWID
    overview, detail, *_ = result.plot().axes
    assert (overview.get_title("left"), overview.get_xlabel(), overview.get_ylabel()) == (
        "host 'a'",
        "at",
        "load",
    )
    band, markers = detail.collections
    [(time, value)] = markers.get_offsets().tolist()
    vertices = band.get_paths()[0].vertices
    low, high = sorted(set(vertices[np.isclose(vertices[:, 0], time, rtol=0), 1]))
    assert value == 20
    assert f"expected {low:.0f} to {high:.0f}" in result["why"][0]


def test_series_plot_draws_or_counts_every_flagged_row():
    frame = generate_metrics()
    options = {"per": "host", "where": "\"at\" >= '2024-01-30'", "reference": frame}
    flagged = ptreedb.outliers(frame, flagged_only=True, **options)
    assert np.isnan(flagged["mem"]).sum() == 6
    figure = flagged.plot()
    assert (sum(map(count_outliers, figure.axes)), figure.get_supxlabel()) == (len(flagged), "")
    figure = ptreedb.outliers(frame, top=2, **options).plot()
    assert sum(map(count_outliers, figure.axes)) == 2
    assert figure.get_supxlabel() == f"{len(flagged) - 2} more outliers are not drawn."


def test_series_plot_of_a_clean_batch_has_no_markers():
    frame = generate_metrics()[:400]
    result = ptreedb.outliers(frame[-24:], reference=frame[:-24], flagged_only=True)
    [axes] = result.plot().axes
    assert (len(result), count_outliers(axes), axes.get_xlabel()) == (0, 0, "at")


def test_single_column_is_plotted_against_time():
    frame = pd.DataFrame({"v": np.random.default_rng(0).normal(size=200)})
    frame["at"] = pd.date_range("2024", periods=200, freq="h")
    assert ptreedb.outliers(frame, "mst", top=3).plot().axes[0].get_xlabel() == "at"


def test_text_axis_labels_each_category():
    [axes] = ptreedb.outliers(generate_addresses(), flagged_only=True).plot("country", "status").axes
    assert {label.get_text() for label in axes.get_yticklabels()} == {"open", "closed", "NULL"}
    assert count_outliers(axes) == 2


def test_tick_labels_do_not_overlap():
    values = np.random.default_rng(0).normal(size=(300, 6)) * 1e12 + 9e14
    values[range(6), range(6)] += 1e13
    figure = ptreedb.outliers(values, "mst", top=6).plot()
    figure.draw_without_rendering()
    assert len(figure.axes) == 3
    for axes in figure.axes:
        low, high = axes.get_xlim()
        boxes = [
            each.get_window_extent()
            for each in axes.get_xticklabels()
            if low <= each.get_position()[0] <= high
        ]
        assert len(boxes) > 1
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


def test_vectors_have_a_report_but_no_default_plot(tmp_path):
    result = ptreedb.outliers({"embedding": np.random.default_rng(0).normal(size=(50, 4)).tolist()}, top=2)
    result.report(tmp_path / "r.html")
    assert "auto flags none of 50 scored rows" in (tmp_path / "r.html").read_text(encoding="utf-8")
    with pytest.raises(ptreedb.Error, match="No scored column can be plotted"):
        result.plot()
