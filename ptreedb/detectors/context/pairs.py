"""Tests a category, or whether a cell is NULL, against the few contexts that predict it best.

P(category | group) = (pair count + concentration * P(category)) / (group size + concentration), with counts from
the sample, less the row being scored. The odds are P(category) / P(category | group), whose mean over valid rows
is 1, so their reciprocal is a conservative p-value.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.context.encoding import HIGH_CODE, LOW_CODE, Encoder, Rows
from ptreedb.detectors.context.findings import Finding, Reason, Value, get_value
from ptreedb.runtime.jit import kernel

MAX_CONTEXTS = 3
MAX_SELECTION_ROWS = 2048
MAX_DENSE_CELLS = 1 << 16
MIN_GAIN = 10.0  # in log likelihood
SELECTION_CONCENTRATIONS = np.array([0.3, 5.0, 100.0])
CONCENTRATIONS = 10.0 ** np.arange(-2, 4.1, 0.5)
TRIM_FRACTION = 0.005
MAX_VIOLATIONS = 10
NOT_NULL = 2
MIN_INDEPENDENT_COUNT = 2.0


class PairCounts(NamedTuple):
    """A pair's key is group * category_count + category. If `keys` is empty, `counts` is indexed by key."""

    context: int
    concentration: float
    sparse_concentration: float  # For a pair that would be rare even if the columns were independent.
    keys: np.ndarray  # int64[pair_count], sorted
    counts: np.ndarray  # int32
    group_sizes: np.ndarray  # int64[group_count]
    modes: np.ndarray  # int64[group_count]: the largest of count << 32 | category


class PairTest:
    """With `tests_null`, the categories are 1 for NULL and 2 for a value. Otherwise they are the column's codes."""

    def __init__(
        self, column: int, encoder: Encoder, sample: Rows, contexts: np.ndarray, tests_null: bool
    ) -> None:
        self.column, self.encoder, self.tests_null = column, encoder, tests_null
        categories = self._get_categories(sample)
        self.counts = np.bincount(categories, minlength=encoder.code_counts[column] + 1)
        self.counts[0] = 0
        self.total = int(self.counts.sum())
        self.pairs: list[PairCounts] = []
        best_contexts = _choose_contexts(categories, sample.codes, encoder.code_counts, contexts)
        for context in best_contexts[: 1 if tests_null else MAX_CONTEXTS]:
            # Errors must not inflate the concentration. A bin has valid exceptions near its edges.
            trim_fraction = 0.0 if context in encoder.numbers or tests_null else TRIM_FRACTION
            self.pairs.append(self._count_pairs(categories, sample.codes[context], context, trim_fraction))
        self.weight = float(bool(self.pairs))

    def compute_odds(self, rows: Rows) -> np.ndarray:
        categories, odds = self._get_categories(rows), np.zeros(len(rows.positions))
        for pair in self.pairs:
            _add_odds(
                pair, self.counts, self.total, categories, rows.codes[pair.context], rows.positions, odds
            )
        return odds / len(self.pairs)

    def repair_cells(self, rows: Rows, span: slice) -> np.ndarray:
        _, modes, fractions = self._predict_cells(rows.take_rows(np.arange(span.start, span.stop)))
        if not self.tests_null:
            rows.codes[self.column, span], rows.values[self.column, span] = modes, -1
        return -np.log(fractions)

    def explain_cells(self, rows: Rows) -> list[Finding]:
        findings = []
        for row, (context, mode, fraction) in enumerate(zip(*self._predict_cells(rows), strict=True)):
            value, groups = (
                get_value(rows, self.column, row),
                ((int(context), get_value(rows, context, row)),),
            )
            if self.tests_null:
                reason, expected = Reason.NULL if mode == NOT_NULL else Reason.NOT_NULL, None
            else:
                reason, expected = Reason.COMBINATION, self._decode_category(mode) if fraction > 0.5 else None
            findings.append(Finding(self.column, reason, value, expected, groups=groups))
        return findings

    def _get_categories(self, rows: Rows) -> np.ndarray:
        codes = rows.codes[self.column]
        return np.minimum(codes, 1) + 1 if self.tests_null else codes

    def _decode_category(self, code: int) -> Value:
        if binary := self.encoder.binaries.get(self.column):
            return {LOW_CODE: binary.low, HIGH_CODE: binary.high}.get(code)
        vocabulary = self.encoder.vocabularies[self.column]
        return vocabulary.get_text(vocabulary.coded_entries[code - 2])

    def _predict_cells(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the context that contradicts each cell most, the mode of its group, and the mode's fraction."""
        categories, odds = self._get_categories(rows), np.zeros((len(self.pairs), len(rows.positions)))
        for pair, output in zip(self.pairs, odds, strict=True):
            _add_odds(
                pair, self.counts, self.total, categories, rows.codes[pair.context], rows.positions, output
            )
        best, indexes = odds.argmax(axis=0), np.arange(odds.shape[1])
        modes = np.array([pair.modes[rows.codes[pair.context]] for pair in self.pairs])[best, indexes]
        sizes = np.array([pair.group_sizes[rows.codes[pair.context]] for pair in self.pairs])[best, indexes]
        contexts = np.array([pair.context for pair in self.pairs])[best]
        return contexts, modes & 0xFFFFFFFF, ((modes >> 32) + 0.5) / (sizes + 1)

    def _count_pairs(
        self, categories: np.ndarray, groups: np.ndarray, context: int, trim_fraction: float
    ) -> PairCounts:
        groups, group_count = groups[categories > 0].astype(np.int64), self.encoder.code_counts[context]
        keys, counts = np.unique(groups * len(self.counts) + categories[categories > 0], return_counts=True)
        (pair_groups, pair_categories), sizes = (
            divmod(keys, len(self.counts)),
            np.bincount(groups, minlength=group_count),
        )
        other_counts = self.counts[pair_categories] - 1
        expected_sizes = (counts - 1) * self.total / (other_counts + 0.5)
        log_lifts = np.log(
            (expected_sizes + CONCENTRATIONS[:, None]) / (sizes[pair_groups] - 1 + CONCENTRATIONS[:, None])
        )
        log_lifts *= other_counts > 0
        best = (log_lifts * counts).sum(axis=1).argmax()
        order = log_lifts[best].argsort(kind="stable")
        weights = counts.copy()
        weights[order[counts[order].cumsum() <= trim_fraction * self.total]] = 0
        concentration = float(CONCENTRATIONS[(log_lifts * weights).sum(axis=1).argmax()])
        if trim_fraction and concentration == CONCENTRATIONS[0]:
            # A rule that all but a few rows obey is more likely a constraint than the grid's end allows.
            concentration *= min(max(counts[log_lifts[0] < 0].sum(), 1) / MAX_VIOLATIONS, 1)
        modes = np.full(group_count, self.counts.argmax())
        np.maximum.at(modes, pair_groups, counts << 32 | pair_categories)
        if (cell_count := group_count * len(self.counts)) <= MAX_DENSE_CELLS:
            keys, counts = keys[:0], np.bincount(keys, counts, cell_count).astype(np.int64)
        concentrations = concentration, float(CONCENTRATIONS[best])
        return PairCounts(context, *concentrations, keys, counts.astype(np.int32), sizes, modes)


def _choose_contexts(
    categories: np.ndarray, codes: np.ndarray, code_counts: np.ndarray, contexts: np.ndarray
) -> list[int]:
    categories = categories[:MAX_SELECTION_ROWS]
    counts = np.bincount(categories)
    order = np.flatnonzero((categories > 0) & (counts[categories] > 1))
    order = order[categories[order].argsort(kind="stable")]
    gains = np.zeros((len(contexts), len(SELECTION_CONCENTRATIONS)))
    _compute_gains(order, counts[1:][counts[1:] > 1].cumsum(), codes, code_counts, contexts, gains)
    best_gains = gains.max(axis=1)
    return [int(contexts[i]) for i in (-best_gains).argsort(kind="stable") if best_gains[i] > MIN_GAIN]


@kernel
def _compute_gains(
    order: np.ndarray,
    stops: np.ndarray,
    codes: np.ndarray,
    code_counts: np.ndarray,
    contexts: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Add each context's leave-one-out log-likelihood gain. `order` lists rows by category; `stops` ends each."""
    for index in range(len(contexts)):
        groups, start = codes[contexts[index]], 0
        counts = np.zeros((code_counts[contexts[index]], 2), np.int64)  # in this category, and in all
        seen_groups = np.empty(len(counts) + 1, np.int64)
        for stop in stops:
            seen_count = 0
            for position in range(start, stop):
                group = groups[order[position]]
                seen_groups[seen_count] = group
                seen_count += counts[group, 0] == 0
                counts[group, 0] += 1
            for position in range(seen_count):
                group = seen_groups[position]
                count, counts[group, 0] = counts[group, 0], 0
                counts[group, 1] += count
                expected_size = (count - 1) * len(order) / (stop - start - 0.5)
                for option in range(len(SELECTION_CONCENTRATIONS)):
                    if count > 1:
                        gains[index, option] += count * math.log1p(
                            expected_size / SELECTION_CONCENTRATIONS[option]
                        )
            start = stop
        for group in range(len(counts)):
            size = counts[group, 1]
            for option in range(len(SELECTION_CONCENTRATIONS)):
                if size > 1:
                    gains[index, option] -= size * math.log1p((size - 1) / SELECTION_CONCENTRATIONS[option])


@kernel
def _add_odds(
    pair: PairCounts,
    category_counts: np.ndarray,
    total: int,
    categories: np.ndarray,
    groups: np.ndarray,
    positions: np.ndarray,
    odds: np.ndarray,
) -> None:
    _, trimmed_concentration, sparse_concentration, keys, counts, group_sizes, _ = pair
    for row in range(len(odds)):
        category, group, own_count = (
            np.uint32(categories[row]),
            np.uint32(groups[row]),
            int(positions[row] >= 0),
        )
        key = np.int64(group) * len(category_counts) + np.int64(category)
        if len(keys):
            index, length = 0, len(keys)
            while length > 1:
                half = length >> 1
                index += half * (keys[np.uint64(index + half)] <= key)
                length -= half
            pair_count = counts[index] * (keys[index] == key)
        else:
            pair_count = counts[np.uint64(key)]
        other_count, size = category_counts[category] - own_count, max(group_sizes[group] - own_count, 0)
        is_sparse = size * other_count < MIN_INDEPENDENT_COUNT * total
        concentration = sparse_concentration if is_sparse else trimmed_concentration
        smoothed_count = other_count + 0.5
        denominator = max(pair_count - own_count, 0) * total + concentration * smoothed_count
        odds[row] += (size + concentration) * smoothed_count / denominator if other_count > 0 else 1.0
