"""Tests of a cell against its own column's exact counts: text, two-valued numbers and NULLs."""

import numpy as np

from ptreedb.detectors.context.encoding import HIGH_CODE, LOW_CODE, BinaryEncoder, Rows
from ptreedb.detectors.context.findings import Finding, Reason, get_value
from ptreedb.detectors.context.vocabulary import RARITY, SPELLING, Frequencies, Vocabulary, sharpen_odds

NULL_PRIOR = 0.1  # A prior is in rows. One below 1 makes a value that no other row has a finding of its own.
MIN_CONSTANT_ROWS = 15  # Beyond this many equal values, the prior of any other falls quadratically.
MIN_DOMINANT_FRACTION = 0.9


class TextTest:
    """Tests text for a rare value, a misspelling and a rare character pattern."""

    def __init__(self, column: int, vocabulary: Vocabulary) -> None:
        self.column, self.vocabulary = column, vocabulary
        self.weight = 1.0 if vocabulary.is_free_text else 2.0

    def compute_odds(self, rows: Rows) -> np.ndarray:
        rarity, spelling, pattern = self._get_odds(rows)
        return np.maximum(rarity, pattern) + (spelling - 1)

    def repair_cells(self, rows: Rows, span: slice) -> float:
        entries = rows.values[self.column, span].astype(np.int64)
        spellings = rows.text[self.column].spellings[entries]
        codes = rows.codes[self.column, span]
        codes[spellings >= 0] = self.vocabulary.entries.codes[spellings[spellings >= 0]]
        rows.values[self.column, span] = -1  # This entry has no evidence.
        return 0.0

    def explain_cells(self, rows: Rows) -> list[Finding]:
        text, vocabulary, findings = rows.text[self.column], self.vocabulary, []
        for row, statistic in enumerate(self._get_odds(rows).argmax(axis=0)):
            finding = Finding(self.column, Reason.PATTERN, get_value(rows, self.column, row))
            entry = int(rows.values[self.column, row])
            if statistic == SPELLING:
                finding = finding._replace(
                    reason=Reason.SPELLING, expected=vocabulary.get_text(text.spellings[entry])
                )
            elif statistic == RARITY and not vocabulary.is_free_text and entry >= 0:
                mode = int(vocabulary.counts.argmax()) if vocabulary.counts.any() else -1
                is_dominant = (
                    mode >= 0 and vocabulary.counts[mode] >= MIN_DOMINANT_FRACTION * vocabulary.counts.sum()
                )
                expected = vocabulary.get_text(mode) if is_dominant else None
                finding = finding._replace(
                    reason=Reason.RARE_VALUE, expected=expected, row_count=int(text.counts[entry])
                )
            else:
                finding = finding._replace(example=vocabulary.get_text(vocabulary.pattern_example))
            findings.append(finding)
        return findings

    def _get_odds(self, rows: Rows) -> np.ndarray:
        return rows.text[self.column].odds.take(rows.values[self.column].astype(np.int64), axis=1)


class BinaryTest:
    """Tests a column with at most two values for the rare one, and for any other."""

    weight = 1.0

    def __init__(self, column: int, encoder: BinaryEncoder) -> None:
        self.column, self.counts = column, encoder.counts
        self.mode_code = HIGH_CODE if self.counts[HIGH_CODE] > self.counts[LOW_CODE] else LOW_CODE
        self.mode = encoder.high if self.mode_code == HIGH_CODE else encoder.low
        is_flag = (encoder.low, encoder.high) == (0, 1)  # A flag that is set once is not a broken constant.
        prior = 1.0 if is_flag else (MIN_CONSTANT_ROWS / max(self.counts.max(), MIN_CONSTANT_ROWS)) ** 2
        frequencies = Frequencies(self.counts, prior)
        self.odds = np.array([frequencies.compute_odds(self.counts, own_count) for own_count in range(2)])
        self.odds[:, 0] = 1
        self.odds = np.maximum(self.odds, 1)

    def compute_odds(self, rows: Rows) -> np.ndarray:
        return self.odds[int(rows.is_reference)].take(rows.codes[self.column])

    def repair_cells(self, rows: Rows, span: slice) -> float:
        rows.codes[self.column, span] = self.mode_code
        return 0.0

    def explain_cells(self, rows: Rows) -> list[Finding]:
        expected = None if np.isnan(self.mode) else self.mode
        return [
            Finding(
                self.column,
                Reason.RARE_VALUE,
                get_value(rows, self.column, row),
                expected,
                row_count=int(count),
            )
            for row, count in enumerate(self.counts[rows.codes[self.column]])
        ]


class NullTest:
    """Tests for a NULL in a column that has few. A value in a column that is mostly NULL is not reported."""

    weight = 0.0  # Its odds are 1 unless the cell is NULL, and then no other test of the column applies.

    def __init__(self, column: int, null_count: int, row_count: int) -> None:
        self.column = column
        own_counts = np.arange(2)  # for a new row, and for a row of the reference
        odds = (row_count - own_counts + NULL_PRIOR) / (np.maximum(null_count - own_counts, 0) + NULL_PRIOR)
        self.odds = sharpen_odds(odds, row_count)

    def compute_odds(self, rows: Rows) -> np.ndarray:
        return (rows.codes[self.column] == 0) * self.odds[int(rows.is_reference)]

    def repair_cells(self, rows: Rows, span: slice) -> float:
        return 0.0

    def explain_cells(self, rows: Rows) -> list[Finding]:
        return [Finding(self.column, Reason.NULL, None)] * len(rows.positions)
