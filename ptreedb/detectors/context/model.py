"""Fits the tests of every column, and combines their results for each row."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.attribution import Attributor
from ptreedb.detectors.context.encoding import Encoder, Role, Rows
from ptreedb.detectors.context.findings import CellTest, Finding
from ptreedb.detectors.context.formulas import Design
from ptreedb.detectors.context.frequencies import BinaryTest, NullTest, TextTest
from ptreedb.detectors.context.numbers import NumberTest
from ptreedb.detectors.context.pairs import PairTest
from ptreedb.detectors.context.sampling import Counts, Sample
from ptreedb.detectors.context.schema import Column, Schema
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.threads import ThreadPool

MIN_FIT_ROWS, MIN_CALIBRATION_ROWS = 8192, 4096
MAX_CONTEXT_CANDIDATES, WIDE_CONTEXT_CANDIDATES = 80, 32
CORRELATION_ROWS = 2048
CHUNK_ROWS, CHUNK_CELLS = 8192, 1 << 20
MIN_NULL_PAIR_ROWS = 5


class Scores(NamedTuple):
    """Arrays over rows."""

    scores: np.ndarray  # float64: `outlier_score`
    p_values: np.ndarray  # float64
    columns: np.ndarray  # int64: the index of `outlier_column`


class ContextModel:
    """A picklable model of a reference table with at least one row. Threads may share it.

    Methods take `values` as float64[column_count, n]. With `columns=None` these are rows of the reference, and each
    is scored without its own contribution. For new rows, `columns` holds the dictionaries that `values` refers to.
    """

    def __init__(
        self, schema: Schema, counts: Counts, sample: Sample, workers: ThreadPool | None = None
    ) -> None:
        self.schema, self.row_count, self.lookup = schema, counts.row_count, sample.lookup
        self.encoder = Encoder(schema, counts, sample.values)
        self.roles = self.encoder.roles
        self._fit_rows(
            counts, self.encoder.encode_rows(sample.values, sample.positions, None), workers or ThreadPool(1)
        )

    def _fit_rows(self, counts: Counts, rows: Rows, workers: ThreadPool) -> None:
        self.tests = self._fit_tests(counts, rows, workers)
        self.test_columns = np.array([test.column for test in self.tests], np.int64)
        self.test_weight = max(sum(test.weight for test in self.tests), 1.0)
        self.attributor = Attributor(self.tests, rows)
        rows = rows.take_prefix(max(MIN_CALIBRATION_ROWS, self.row_count // 8))
        odds = np.empty((len(self.tests), len(rows.positions)))
        for test, output in zip(self.tests, odds, strict=True):
            if isinstance(test, NumberTest):
                output[:] = test.fit_exceptions(rows, self.row_count)
            else:
                output[:] = test.compute_odds(rows)
        self.sample_p_values = to_p_values(self._combine_odds(odds))

    def score_rows(
        self, values: np.ndarray, columns: Sequence[Column] | None = None, names_columns: bool = True
    ) -> Scores:
        """Score each row. The result for a row does not depend on the other rows of `values`.

        Without `names_columns`, which takes a fifth of the time, every column index is 0.
        """
        row_count, chunk_size = values.shape[1], min(CHUNK_ROWS, CHUNK_CELLS // len(values) + 1)
        scores = Scores(np.empty(row_count), np.empty(row_count), np.empty(row_count, np.int64))
        for start in range(0, row_count, chunk_size):
            span = slice(start, start + chunk_size)
            chunk = self._score_chunk(self._encode_rows(values[:, span], columns), names_columns)
            for output, result in zip(scores, chunk, strict=True):
                output[span] = result
        return scores

    def explain_rows(self, values: np.ndarray, columns: Sequence[Column] | None = None) -> list[Finding]:
        """Return the finding for each row's `outlier_column`."""
        return self._explain_chunk(self._encode_rows(values, columns))

    def explain_cells(self, values: np.ndarray, columns: Sequence[Column] | None = None) -> list[Finding]:
        """Return a finding for each tested cell of the one row in `values`, by descending evidence."""
        rows = self._encode_rows(values, columns)
        odds = self.attributor.compute_odds(rows)
        tests = (-odds[:, 0]).argsort(kind="stable")
        tests = tests[odds[tests, 0] > 0]
        tests = tests[np.sort(np.unique(self.test_columns[tests], return_index=True)[1])]
        return self._explain_cells(rows, odds, np.zeros_like(tests), tests)

    def _encode_rows(self, values: np.ndarray, columns: Sequence[Column] | None) -> Rows:
        if columns is not None:
            return self.encoder.encode_rows(values, np.full(values.shape[1], -1), columns)
        return self.encoder.encode_rows(
            values, self.lookup.find_positions(self.schema.hash_rows(values)), None
        )

    def _score_chunk(self, rows: Rows, names_columns: bool = True) -> Scores:
        odds = self.attributor.compute_odds(rows)
        evidence = self._combine_odds(odds)
        columns = np.zeros(len(evidence), np.int64)
        if names_columns:
            columns = self.test_columns[self.attributor.choose_tests(rows, odds, evidence)]
        return Scores(evidence, to_p_values(evidence), columns)

    def _explain_chunk(self, rows: Rows) -> list[Finding]:
        odds = self.attributor.compute_odds(rows)
        tests = self.attributor.choose_tests(rows, odds, self._combine_odds(odds))
        return self._explain_cells(rows, odds, np.arange(len(tests)), tests)

    def _explain_cells(
        self, rows: Rows, odds: np.ndarray, indexes: np.ndarray, tests: np.ndarray
    ) -> list[Finding]:
        findings: dict[int, Finding] = {}
        evidence = np.log(np.maximum(odds[tests, indexes], 1))
        for test in np.unique(tests):
            cells = np.flatnonzero(tests == test)
            findings.update(
                zip(cells, self.tests[test].explain_cells(rows.take_rows(indexes[cells])), strict=True)
            )
        return [findings[cell]._replace(evidence=float(evidence[cell])) for cell in range(len(tests))]

    def _combine_odds(self, odds: np.ndarray) -> np.ndarray:
        """Return the log of the mean odds. Its p-value is the harmonic mean of the tests' p-values."""
        evidence = np.zeros(odds.shape[1])
        _compute_log_means(odds, self.test_weight, evidence)
        return evidence

    def _fit_tests(self, counts: Counts, rows: Rows, workers: ThreadPool) -> list[CellTest]:
        encoder, group = self.encoder, self.schema.group_column
        # Numbers are fitted on a prefix of the sample. Every group needs its rows, and every column some values.
        fit_count = len(rows.positions) if group is not None else max(MIN_FIT_ROWS, counts.row_count // 32)
        for column in encoder.input_columns:
            fit_count = max(fit_count, np.flatnonzero(rows.codes[column])[: CORRELATION_ROWS // 8][-1] + 1)
        fit_rows = rows.take_prefix(fit_count)
        design = Design(
            fit_rows.features, sorted(encoder.input_columns), None if group is None else fit_rows.codes[group]
        )
        all_contexts = _rank_contexts(rows.codes[:-1, :CORRELATION_ROWS])

        def fit_column(column: int) -> Iterator[CellTest]:
            role, null_count, contexts = (
                self.roles[column],
                int(counts.null_counts[column]),
                all_contexts[column],
            )
            if role is Role.GROUP:
                return
            if role is Role.MEASURE:
                # The last row of codes is scratch space.
                own_rows = fit_rows._replace(codes=fit_rows.codes.copy())
                yield NumberTest(column, encoder, own_rows, design, contexts, group)
            elif role is Role.BINARY:
                yield BinaryTest(column, encoder.binaries[column])
            elif role in (Role.CATEGORY, Role.FREE_TEXT):
                yield TextTest(column, encoder.vocabularies[column])
            yield NullTest(column, null_count, counts.row_count)
            for tests_null, applies in (
                (False, role in (Role.BINARY, Role.CATEGORY)),
                (True, null_count >= MIN_NULL_PAIR_ROWS),
            ):
                if applies and (test := PairTest(column, encoder, rows, contexts, tests_null)).pairs:
                    yield test

        return [
            test
            for tests in workers.map(lambda column: list(fit_column(column)), range(len(self.roles)))
            for test in tests
        ]


def to_p_values(evidence: np.ndarray) -> np.ndarray:
    return np.exp(-np.maximum(evidence, 0))


def _rank_contexts(codes: np.ndarray) -> list[np.ndarray]:
    """Return each column's candidate contexts, by descending correlation of their codes."""
    matrix = codes.astype(np.float64)
    matrix -= matrix.mean(axis=1, keepdims=True).round()
    gram = matrix @ matrix.T  # Sums of integers are exact, so the result does not depend on BLAS threads.
    totals = matrix.sum(axis=1)
    covariances = gram - np.outer(totals, totals) / matrix.shape[1]
    strengths = np.abs(covariances) / np.sqrt(covariances.diagonal() + 1e-9)
    np.fill_diagonal(strengths, -1)
    count = len(codes) - 1 if len(codes) <= MAX_CONTEXT_CANDIDATES else WIDE_CONTEXT_CANDIDATES
    return [row[:count].copy() for row in (-strengths).argsort(axis=1, kind="stable")]


@kernel
def _compute_log_means(odds: np.ndarray, weight: float, results: np.ndarray) -> None:
    """Sum in test order for any number of rows, which `np.sum` does not."""
    for test in range(len(odds)):
        for row in range(len(results)):
            results[row] += odds[test, row]
    for row in range(len(results)):
        results[row] = np.log(max(results[row], 1.0) / weight)


def fit_model(
    schema: Schema, counts: Counts, sample: Sample, k: int | None, scale: str, workers: ThreadPool
) -> ContextModel:
    """The entry point of a model-based method. This one measures no distance, so `k` and `scale` have no effect."""
    return ContextModel(schema, counts, sample, workers)
