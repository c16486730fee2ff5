"""Reads the data for the figure of a ranking: series against time if there are any, and otherwise scatter plots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_arrow
from ptreedb.common.identifiers import fold_identifier
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.reference import resolve_query_rows
from ptreedb.output.axes import Plot
from ptreedb.output.neighbor_table import NeighborTable
from ptreedb.output.plots import ScatterData, plot_scatter, select_axis_pairs
from ptreedb.output.series_plot import SeriesData, plot_series
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot
lazy from ptreedb.operators.series_panels import build_series_panels

MAX_SAMPLED_ROWS = 10_000


class FigureBuilder(NamedTuple):
    snapshot: Snapshot
    options: OutlierOptions
    workers: ThreadPool
    ranked: pa.Table  # the rows to mark, in rank order
    explanations: Sequence[NeighborTable]  # of the first of `ranked` or, if that is empty, of the top row
    outlier_count: int  # including the outliers that are not in `ranked`

    def build_figure(self, x: str, y: str) -> Plot:
        return self._plot_scatter([(self._resolve_axis_column(x), self._resolve_axis_column(y))])

    def build_default_figure(self) -> Plot | None:
        """Return None if no scored column can be plotted, as a vector cannot."""
        if self.options.detector.is_model_based and (all_series := self._read_series()):
            drawn_count = sum(np.count_nonzero(series.is_flagged) for series in all_series)
            return plot_series(all_series, self.outlier_count - int(drawn_count))
        pairs = self._select_axis_pairs()
        return self._plot_scatter(pairs) if pairs else None

    def _get_flags(self) -> np.ndarray:
        """Without `is_outlier`, every ranked row counts as an outlier."""
        if "is_outlier" not in self.ranked.column_names:
            return np.ones(len(self.ranked), bool)
        return np.array(self.ranked["is_outlier"].to_pylist(), bool)

    def _read_series(self) -> list[SeriesData]:
        rowids = self.ranked["rowid"].to_numpy()
        columns: list[str | None] = [None] * len(rowids)
        if "outlier_column" in self.ranked.column_names:
            columns = self.ranked["outlier_column"].to_pylist()
        columns[: len(self.explanations)] = [next(iter(each.shares)) for each in self.explanations]
        is_flagged, ranks = self._get_flags(), self.ranked["outlier_rank"].to_numpy()
        if not len(rowids):
            rowids = np.array([each.table["rowid"][0].as_py() for each in self.explanations], np.int64)
        all_series = []
        for panel in build_series_panels(self.snapshot, self.options, self.workers, rowids, columns):
            is_ranked = panel.row_indexes < len(ranks)
            rows = panel.row_indexes[is_ranked]
            if is_flagged[rows].any() or not is_flagged.any():  # Only the flagged rows are worth a panel.
                labels = [
                    str(ranks[row])
                    if columns[row] in (None, panel.column)
                    else f"{ranks[row]} ({columns[row]})"
                    for row in rows
                ]
                names = panel.group, panel.time_name, panel.column, panel.is_temporal
                marks = panel.positions[is_ranked], ranks[rows], np.array(labels), is_flagged[rows]
                all_series.append(SeriesData(*names, *panel.band, *marks))
        return all_series

    def _select_axis_pairs(self) -> list[tuple[str, str]]:
        """Choose the columns for the flagged rows, if any. A time is on the x axis, and text on the y axis."""
        explanations = self.explanations
        flagged = [each for each, flag in zip(explanations, self._get_flags(), strict=False) if flag]
        weights = [each.axis_weights for each in flagged or explanations]
        names = list(dict.fromkeys(name for row_weights in weights for name in row_weights))
        names = [name for name in names if self.snapshot.get_column(name).is_measurable]
        if not names:
            return []
        if len(names) == 1:
            times = [column.name for column in self.snapshot.columns if _is_instant(column.type)]
            scored = map(self.snapshot.get_column, explanations[0].shares)
            numbers = [column.name for column in scored if column.is_measurable and not column.is_text]
            return [(next(name for name in (*times, *numbers, "rowid") if name not in names), names[0])]

        def get_axis_order(name: str) -> int:
            column = self.snapshot.get_column(name)
            return 0 if _is_instant(column.type) else 1 + column.is_text

        pairs = (sorted(pair, key=get_axis_order) for pair in select_axis_pairs(names, weights))
        return [(x, y) for x, y in pairs]

    def _resolve_axis_column(self, name: str) -> str:
        if name == "rowid":
            return name
        column = self.snapshot.get_column(name)
        column.require_measurable("plots")
        return column.name

    def _plot_scatter(self, pairs: Sequence[tuple[str, str]]) -> Plot:
        names = list(dict.fromkeys(name for pair in pairs for name in pair))
        options, rows, training_rows = resolve_query_rows(self.snapshot, self.options)
        marked, is_flagged, reference = self.ranked["rowid"].to_numpy(), self._get_flags(), options.reference
        reference_columns = None
        if reference and set(map(fold_identifier, names)) <= set(
            map(fold_identifier, reference.schema.names)
        ):
            reference_columns = _read_columns(reference, _sample_rowids(training_rows), names)
        data = ScatterData(
            _read_columns(self.snapshot, marked, names),
            self.ranked["outlier_rank"].to_numpy(),
            is_flagged,
            [explanation.axis_weights for explanation in self.explanations],
            _read_columns(
                self.snapshot, _sample_rowids(rows - PTree.from_rowids(rows.layout, marked)), names
            ),
            reference_columns,
            self.outlier_count - int(np.count_nonzero(is_flagged)),
        )
        return plot_scatter(data, pairs)


def _is_instant(stored_type: pa.DataType) -> bool:
    return bool(pa.types.is_date(stored_type) or pa.types.is_timestamp(stored_type))


def _sample_rowids(rows: PTree) -> np.ndarray:
    sample_size = min(rows.root_count, MAX_SAMPLED_ROWS)
    return rows.get_rowids_at(np.random.default_rng(0).choice(rows.root_count, sample_size, replace=False))


def _read_columns(snapshot: Snapshot, rowids: np.ndarray, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    is_rowid = "rowid" not in map(fold_identifier, snapshot.schema.names)
    return {
        name: pa.chunked_array([to_arrow(rowids)])
        if name == "rowid" and is_rowid
        else snapshot.take(rowids, [name])[0]
        for name in names
    }
