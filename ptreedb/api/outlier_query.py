"""The `outliers` call that produced a Result, used to explain, plot and report its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common.messages import format_count
from ptreedb.errors import MemoryLimitError, QueryError
from ptreedb.operators.options import OutlierOptions
from ptreedb.output.formatting import format_value
from ptreedb.output.neighbor_table import NeighborTable
from ptreedb.ptree import PTree
from ptreedb.runtime.settings import DEFAULT_TABLE_NAME, DEFAULT_TOP
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot
lazy from ptreedb.api.explanations import build_neighbor_table
lazy from ptreedb.api.figures import FigureBuilder
lazy from ptreedb.operators.explain import explain_rows
lazy from ptreedb.operators.outliers.planner import apply_vector_method, find_outliers
lazy from ptreedb.operators.outliers.reference import resolve_query_rows
lazy from ptreedb.operators.result import OperatorResult
lazy from ptreedb.output import html_report, plots
lazy from ptreedb.output.axes import Plot

MAX_MARKED_ROWS, MAX_EXPLAINED_ROWS = 1000, 20
HISTOGRAM_SAMPLE_ROWS, MIN_SAMPLING_RATIO = 5000, 20
RANKING_COLUMNS = ("rowid", "outlier_rank", "outlier_score")


class OutlierQuery(NamedTuple):
    """A table snapshot and the options used to score it. The `reference` option is already a Snapshot."""

    snapshot: Snapshot
    options: OutlierOptions
    workers: ThreadPool
    flagged_count: int | None = None
    """The number of flagged rows, including those that a limit removed, if the executor reported it."""

    def resolve_method(self) -> OutlierQuery:
        """Return the query with the method that the planner ran, which differs for a table of vectors."""
        return self._replace(options=apply_vector_method(self.snapshot, self.options)[0])

    def has_outliers(self, result: pa.Table) -> bool:
        if self.options.detector.has_flag:
            return self._count_flagged_rows(result) > 0
        if self.options.threshold is None:
            raise QueryError(f"{self.options.method} flags no rows. Pass threshold to define an outlier.")
        return (
            len(result) > 0
            or len(self._rescore(top=1, threshold=self.options.threshold, columns=[]).table) > 0
        )

    def find_neighbors(self, rowids: Sequence[int]) -> list[NeighborTable]:
        """Return a table of each row in `rowids` and its neighbors."""
        options = resolve_query_rows(self.snapshot, self.options).options
        explanations = explain_rows(self.snapshot, options, self.workers, rowids)
        return [build_neighbor_table(self.snapshot, options.reference, each) for each in explanations]

    def plot(self, result: pa.Table, x: str | None, y: str | None) -> Plot:
        if (x is None) != (y is None):
            raise QueryError("Pass both x and y, or neither.")
        builder = self._create_figure_builder(result)
        figure = builder.build_default_figure() if x is None or y is None else builder.build_figure(x, y)
        if figure is None:
            raise QueryError("No scored column can be plotted. Pass other columns as x and y.")
        return figure

    def render_report(self, result: pa.Table, notes: Sequence[str], key_columns: Sequence[str]) -> str:
        builder = self._create_figure_builder(result)
        rows = self.snapshot.rows.resolve_row_filter(self.options.where)
        is_sampled = self._is_limited(result) and self._can_sample_scores(rows)
        ranked = builder.ranked
        scores = self._sample_scores(rows) if is_sampled else self._read_all_scores(result)
        scored_rows = format_count(rows.root_count, "row")
        if scores is not None and not is_sampled:
            scored_rows = format_count(len(scores), "scored row")
        summary = f"{len(ranked):,} of {scored_rows}, by the method {self.options.method}."
        if self.options.detector.has_flag:
            flagged = f"{builder.outlier_count:,}" if builder.outlier_count else "none"
            summary = f"The method {self.options.method} flags {flagged} of {scored_rows}."
        histogram = None
        if scores is not None and len(scores):
            weight = rows.root_count / HISTOGRAM_SAMPLE_ROWS if is_sampled else 1.0
            outlier_scores = _select_flagged(ranked)["outlier_score"].to_numpy()
            histogram = plots.plot_histogram(scores, outlier_scores, weight)
        name = self.snapshot.name
        return html_report.render_page(
            html_report.Report(
                title="Outliers" if name == DEFAULT_TABLE_NAME else f"Outliers in {name}",
                summary=summary,
                options={
                    name: _format_option_value(value)
                    for name, value in self.options.to_dict().items()
                    if value not in (None, ())
                },
                notes=notes,
                ranked=ranked,
                key_columns=key_columns,
                figure=builder.build_default_figure(),
                histogram=histogram,
                explanations=builder.explanations[: len(ranked)],
            )
        )

    def _create_figure_builder(self, result: pa.Table) -> FigureBuilder:
        if any(result.column_names.count(name) != 1 for name in RANKING_COLUMNS):
            raise QueryError(
                f"The result must have the columns {', '.join(RANKING_COLUMNS)}, once each. Select them."
            )
        flagged_count = self._count_flagged_rows(result) if self.options.detector.has_flag else 0
        if self._is_limited(result):
            ranked = result.filter(result["outlier_rank"].is_valid()).sort_by("outlier_rank")
        elif flagged_count:
            ranked = self._rescore(MAX_MARKED_ROWS, flagged_only=True).table
        else:
            ranked = self._rescore(DEFAULT_TOP).table
        outlier_count = flagged_count if "is_outlier" in ranked.column_names else len(ranked)
        # If no row is ranked, the highest-scoring row determines what is plotted.
        explained = ranked if len(ranked) else self._rescore(1, why=False, columns=[]).table
        explanations = self.find_neighbors(explained["rowid"][:MAX_EXPLAINED_ROWS].to_pylist())
        return FigureBuilder(
            self.snapshot, self.options, self.workers, ranked[:MAX_MARKED_ROWS], explanations, outlier_count
        )

    def _can_sample_scores(self, rows: PTree) -> bool:
        """Whether a sample is much cheaper than all scores, which need every row's neighbors."""
        is_large = rows.root_count > MIN_SAMPLING_RATIO * HISTOGRAM_SAMPLE_ROWS
        return is_large and self.options.reference is None and self.options.detector.is_bounded_by_k_distance

    def _sample_scores(self, rows: PTree) -> np.ndarray:
        """Return the scores of a random sample of `rows`, against the other rows."""
        positions = np.random.default_rng(0).choice(rows.root_count, HISTOGRAM_SAMPLE_ROWS, replace=False)
        sample = PTree.from_rowids(rows.layout, rows.get_rowids_at(np.sort(positions)))
        reference = self.snapshot.select_rows(rows)
        query = self._replace(options=replace(self.options, where=sample, reference=reference))
        return query._rescore(why=False, columns=[]).table["outlier_score"].drop_null().to_numpy()

    def _read_all_scores(self, result: pa.Table) -> np.ndarray | None:
        """Return the score of every scored row, or None if they exceed the memory limit."""
        try:
            all_rows = self._rescore(why=False, columns=[]).table if self._is_limited(result) else result
        except MemoryLimitError:
            return None
        return all_rows["outlier_score"].drop_null().to_numpy()

    def _is_limited(self, result: pa.Table) -> bool:
        """Whether a limit option or the enclosing SQL query removed rows from `result`."""
        rows = self.snapshot.rows.resolve_row_filter(self.options.where)
        return self.options.has_limit or len(result) < rows.root_count

    def _count_flagged_rows(self, result: pa.Table) -> int:
        if self.flagged_count is not None:
            return self.flagged_count
        if self._is_limited(result) or "is_outlier" not in result.column_names:
            result = self._rescore(flagged_only=True, why=False, columns=[]).table
        return len(_select_flagged(result))

    def _rescore(
        self,
        top: int | None = None,
        threshold: float | None = None,
        flagged_only: bool = False,
        **layout: Any,
    ) -> OperatorResult:
        options = replace(self.options, top=top, top_per=None, threshold=threshold, flagged_only=flagged_only)
        return find_outliers(self.snapshot, options, self.workers, **layout)


def _select_flagged(ranked: pa.Table) -> pa.Table:
    """Return the rows with `is_outlier` set, or all rows if the method has no such column."""
    return ranked.filter(ranked["is_outlier"]) if "is_outlier" in ranked.column_names else ranked


def _format_option_value(value: object) -> str:
    match value:
        case Snapshot():
            return ("" if value.name == DEFAULT_TABLE_NAME else f"{value.name}, ") + format_count(
                value.row_count, "row"
            )
        case PTree():
            return format_count(value.root_count, "row")
        case tuple():
            return ", ".join(map(str, value))
    return format_value(value)
