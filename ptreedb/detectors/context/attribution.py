"""Decides which cell of an improbable row is the wrong one.

One wrong cell makes every cell that is predicted from it improbable too. So each candidate is replaced by its
expected value in turn, and the candidate whose repair leaves the most probable row is named. Repairing any term of
an exact sum satisfies the sum, so the repaired rows are also compared by a regularized Mahalanobis distance.
"""

import numpy as np

from ptreedb.detectors.context.encoding import Rows
from ptreedb.detectors.context.findings import CellTest
from ptreedb.detectors.context.frequencies import NullTest
from ptreedb.detectors.context.numbers import NumberTest
from ptreedb.runtime.jit import kernel

MIN_ROW_EVIDENCE = 4.0
MAX_CANDIDATES = 4
MIN_EVIDENCE_FRACTION = 0.4  # of the row's largest
MAX_Z_SCORE, Z_SCORE_STEPS = 5.0, 256
RIDGE = 0.1
COVARIANCE_ROWS = 2048
OWN_WEIGHT, DISTANCE_WEIGHT = 0.5, 0.5
MIN_COSTLY_ODDS = 20.0  # Lower odds add little to the cost of a repaired row.


class Attributor:
    def __init__(self, tests: list[CellTest], sample: Rows) -> None:
        self.tests = tests
        numbers = [test for test in tests if isinstance(test, NumberTest)]
        self.features = np.array([test.feature for test in numbers], np.int64)
        self.medians = np.array([test.median for test in numbers])
        self.scales = np.array([1.25 * test.spread for test in numbers])
        self.number_indexes = np.full(len(sample.values), -1)
        self.number_indexes[self.features // 2] = np.arange(len(numbers))
        self.test_columns = np.array([test.column for test in tests], np.int64)
        self.null_tests = [index for index, test in enumerate(tests) if isinstance(test, NullTest)]
        self.dependent_tests: list[list[int]] = [[] for _ in sample.values]  # by the column that they read
        for index, test in enumerate(tests):
            for column in test.formula.inputs // 2 if isinstance(test, NumberTest) else ():
                self.dependent_tests[column].append(index)
        z_scores = self._standardize(sample.features[:, :COVARIANCE_ROWS])
        covariance = z_scores.T @ z_scores / len(z_scores)  # Exact, because the z-scores are on a grid.
        # Rounding removes the last bits, which may depend on BLAS threads.
        self.precision = np.linalg.inv(covariance + RIDGE * np.eye(len(numbers))).round(4)

    def compute_odds(self, rows: Rows) -> np.ndarray:
        """Return float64[test_count, n]."""
        odds = np.empty((len(self.tests), len(rows.positions)))
        for index, test in enumerate(self.tests):
            odds[index] = test.compute_odds(rows)
        return odds

    def choose_tests(self, rows: Rows, odds: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        """Return, for each row, the index of the test that names its wrong cell."""
        choices, suspects = np.zeros(len(evidence), np.int64), np.flatnonzero(evidence > MIN_ROW_EVIDENCE)
        _find_maxima(odds, np.zeros(len(evidence)), choices)
        if not len(suspects):
            return choices
        cell_evidence = np.log(np.maximum(odds[:, suspects].T, 1))
        self._discard_null_side_effects(cell_evidence)
        tests = (-cell_evidence).argsort(axis=1, kind="stable")[:, :MAX_CANDIDATES]
        choices[suspects] = tests[:, 0]
        cell_evidence = np.take_along_axis(cell_evidence, tests, axis=1)
        is_candidate = cell_evidence >= MIN_EVIDENCE_FRACTION * cell_evidence[:, :1]
        is_candidate &= (is_candidate & (self.test_columns[tests] != self.test_columns[tests[:, :1]])).any(
            axis=1
        )[:, None]
        if not is_candidate.any():
            return choices
        costs = np.full(tests.shape, np.inf)
        indexes, ranks = np.nonzero(is_candidate)
        order = tests[indexes, ranks].argsort(kind="stable")
        indexes, ranks = indexes[order], ranks[order]
        costs[indexes, ranks] = self._compute_costs(rows.take_rows(suspects[indexes]), tests[indexes, ranks])
        best = (costs - OWN_WEIGHT * cell_evidence).argmin(axis=1)
        columns = self.test_columns[tests]
        # Of the tests of that column, name the one with the most evidence.
        best = (columns == columns[np.arange(len(tests)), best, None]).argmax(axis=1)
        choices[suspects] = tests[np.arange(len(tests)), best]
        return choices

    def _discard_null_side_effects(self, cell_evidence: np.ndarray) -> None:
        """An unexpected NULL makes a formula that uses its column fail, so the NULL is the cause."""
        is_unexpected = cell_evidence[:, self.null_tests] > MIN_ROW_EVIDENCE
        for index in np.flatnonzero(is_unexpected.any(axis=0)):
            dependents = self.dependent_tests[self.test_columns[self.null_tests[index]]]
            cell_evidence[np.ix_(is_unexpected[:, index], dependents)] = 0

    def _compute_costs(self, rows: Rows, tests: np.ndarray) -> np.ndarray:
        """Repair row i by tests[i], which is sorted, and return how improbable each row remains."""
        before = self._standardize(rows.features)
        costs = np.zeros(len(tests))
        for test in np.unique(tests):
            span = slice(tests.searchsorted(test), tests.searchsorted(test, "right"))
            costs[span] = self.tests[test].repair_cells(rows, span)
        costs += np.log1p(np.ascontiguousarray(self.compute_odds(rows).T) / MIN_COSTLY_ODDS).sum(axis=1)
        numbers = self.number_indexes[self.test_columns[tests]]
        indexes = np.flatnonzero(numbers >= 0)
        numbers, before, after = numbers[indexes], before[indexes], self._standardize(rows.features)[indexes]
        changes = (after - before)[np.arange(len(indexes)), numbers]
        costs[indexes] += DISTANCE_WEIGHT * changes * (self.precision[numbers] * (before + after)).sum(axis=1)
        return costs

    def _standardize(self, features: np.ndarray) -> np.ndarray:
        """Return float64[n, number_count], with 0 for NULL."""
        z_scores = (np.ascontiguousarray(features[self.features].T) - self.medians) / self.scales
        return (
            np.nan_to_num(z_scores).clip(-MAX_Z_SCORE, MAX_Z_SCORE) * Z_SCORE_STEPS
        ).round() / Z_SCORE_STEPS


@kernel
def _find_maxima(odds: np.ndarray, maxima: np.ndarray, tests: np.ndarray) -> None:
    """`odds.argmax(axis=0)`, without its transposed copy."""
    for test in range(len(odds)):
        for row in range(len(tests)):
            is_larger = odds[test, row] > maxima[row]
            tests[row] = test if is_larger else tests[row]
            maxima[row] = odds[test, row] if is_larger else maxima[row]
