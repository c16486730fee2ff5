"""The default method: the cell evidence of `context`, joined with the far-row evidence of `far_rows`.

The p-value is a weighted harmonic mean of the two, so either kind of row can be flagged.

The score is the larger of two terms: the joint evidence less an offset, and asinh of the far-row score, which seldom
exceeds 3. The offset is about the evidence that some valid row has by chance. So flagged rows come first, and a table
without wrong cells is ranked by distance. The more rows the reference has flagged, the lower the offset.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ptreedb.detectors.context.encoding import Role, Rows
from ptreedb.detectors.context.findings import Finding
from ptreedb.detectors.context.flags import RANKING_DISCOVERY_RATE, compute_cutoff
from ptreedb.detectors.context.model import ContextModel, Scores, to_p_values
from ptreedb.detectors.context.sampling import Counts, Sample
from ptreedb.detectors.context.schema import Kind, Schema
from ptreedb.detectors.far_rows import MIN_ROWS, FarRowModel, FarScores
from ptreedb.runtime.threads import ThreadPool

FAR_WEIGHT = 0.1
MAX_OFFSET_ROWS = 400  # So the top of a large table has its most improbable cells, and not only its extremes.
FLAGGED_ROW_WEIGHT = 27.0  # How much the flagged fraction lowers the offset.
MIN_NAMED_FAR_SCORE = 1.0
MIN_NAMED_CELL_EVIDENCE = 2.0


class AutoModel(ContextModel):
    """`k` and `scale` are those of `FarRowModel`. Distances omit times, in which every new row is far."""

    def __init__(
        self,
        schema: Schema,
        counts: Counts,
        sample: Sample,
        k: int | None = None,
        scale: str = "auto",
        workers: ThreadPool | None = None,
    ) -> None:
        self.k, self.scale = k, scale
        super().__init__(schema, counts, sample, workers)

    def _fit_rows(self, counts: Counts, rows: Rows, workers: ThreadPool) -> None:
        columns = [
            index
            for index in sorted(self.encoder.input_columns)
            if self.roles[index] is not Role.SEQUENCE and self.schema.columns[index].kind is not Kind.TIME
        ]
        self.far_model: FarRowModel | None = None

        def fit_far_model() -> None:
            if columns and len(rows.positions) >= MIN_ROWS:
                self.far_model = FarRowModel(
                    self.encoder, rows, columns, self.schema.group_column, self.k, self.scale
                )

        tasks: list[Callable[[], None]] = [partial(super()._fit_rows, counts, rows, workers), fit_far_model]
        workers.map(lambda task: task(), tasks)
        p_values = self.sample_p_values
        flagged_fraction = np.mean(
            p_values <= compute_cutoff(p_values, len(p_values), RANKING_DISCOVERY_RATE)
        )
        self.offset = -math.log(
            1 / min(self.row_count, MAX_OFFSET_ROWS) + FLAGGED_ROW_WEIGHT * flagged_fraction
        )

    def _score_chunk(self, rows: Rows, names_columns: bool = True) -> Scores:
        cells = super()._score_chunk(rows, names_columns)
        if self.far_model is None:
            return cells
        far = self.far_model.score_rows(rows)
        evidence = np.log((1 - FAR_WEIGHT) * np.exp(cells.scores) + FAR_WEIGHT * far.odds)
        if names_columns and len(indexes := self._find_far_rows(cells, far)):
            cells.columns[indexes] = self.far_model.choose_columns(far, indexes)
        return Scores(
            np.maximum(evidence - self.offset, np.arcsinh(far.scores)), to_p_values(evidence), cells.columns
        )

    def _explain_chunk(self, rows: Rows) -> list[Finding]:
        findings = super()._explain_chunk(rows)
        if self.far_model is not None:
            far = self.far_model.score_rows(rows)
            indexes = self._find_far_rows(super()._score_chunk(rows, False), far)
            for index, finding in zip(indexes, self.far_model.explain_rows(rows, far, indexes), strict=True):
                findings[index] = finding
        return findings

    def _find_far_rows(self, cells: Scores, far: FarScores) -> np.ndarray:
        """Return the indexes of the rows that distance explains. A cell is preferred, as the more specific reason."""
        is_ranked_by_cell = cells.scores - self.offset > np.arcsinh(far.scores)
        far_evidence = np.log(far.odds)
        far_evidence = np.where(is_ranked_by_cell, far_evidence / 2, np.maximum(far_evidence, far.scores))
        is_weak = cells.scores < np.maximum(far_evidence, MIN_NAMED_CELL_EVIDENCE)
        return np.flatnonzero(is_weak & (far.scores > MIN_NAMED_FAR_SCORE))


def fit_model(
    schema: Schema, counts: Counts, sample: Sample, k: int | None, scale: str, workers: ThreadPool
) -> AutoModel:
    return AutoModel(schema, counts, sample, k, scale, workers)
