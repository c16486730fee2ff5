"""Detect totals, subtotals and averages by arithmetic, under any label.

The evidence that a row is a summary is the number of significant digits in which it agrees with an aggregate of the
rows above. A label such as `Total`, or a missing key, lowers the number that is required.
"""

import math
import re
from collections import deque
from typing import NamedTuple

import numpy as np

from ptreedb.common.arrow import allocate_array
from ptreedb.ingest.inference.estimates import estimate_numbers
from ptreedb.ingest.inference.patterns import to_pattern
from ptreedb.ingest.inference.profile import parse_pattern
from ptreedb.ingest.layout.block import Block
from ptreedb.ingest.layout.header import Layout
from ptreedb.ingest.layout.sample import SampleRow, classify_row
from ptreedb.runtime.jit import kernel

MAX_SUMMARY_ROWS = 10
MAX_SUMMED_COLUMNS = 12
MAX_GROUP_STARTS = 200
MAX_SIGN_ROWS = 10_000
MAX_UNPENALIZED_GAPS = 1000
SINCE_SUMMARY, SINCE_GAP, SINCE_HEADER, SINCE_START = range(4)
MIN_TERM_COUNT = 4  # Fewer terms may match a total by chance.
MANY_TERM_COUNT = 8
ROUNDING_TOLERANCE = 2e-3  # Relative. A published total is often computed before its terms are rounded.
# The required digits, for a row that looks like a record and for one that lacks a key.
MIN_RECORD_DIGITS, MIN_KEYLESS_DIGITS = 6, 4
TOTAL = re.compile(
    r"(\b((grand |sub-?)?totals?|sum|\w*summe|(ins)?gesamt|(sub)?totaal|totale|итого)\b|合計|合计|小計|小计|합계):?",
    re.I,
)
AVERAGE = re.compile(
    r"\b(average|avg|mean|median|min(imum)?|max(imum)?|count|std|mittelwert|moyenne)\b:?", re.I
)
SUMMARY = re.compile(rf"{TOTAL.pattern}|(average|mean|median):?", re.I)


class SummaryFinder:
    """Finds the summary rows in the successive blocks of one table.

    An aggregate is float64[2, column_count]: the sums of the numeric columns, and their counts of nonzero terms.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        columns = [column for column, kind in layout.column_kinds.items() if kind == "number"]
        half = MAX_SUMMED_COLUMNS // 2
        self.columns = sorted({*columns[:half], *columns[-half:]})
        self.key_columns = [
            column
            for column in layout.used_columns
            if (column not in columns or column == layout.used_columns[0])
            and sum(column in row.cells for row in layout.data_rows) * 2 > len(layout.data_rows)
        ]
        self.decimal_separators = [_choose_decimal_separator(layout, column) for column in self.columns]
        # The aggregates of the data rows, indexed by SINCE_SUMMARY and so on.
        self.aggregates = np.zeros((SINCE_START + 1, 2, len(self.columns)))
        self.group_starts = deque([self.aggregates[SINCE_START].copy()], MAX_GROUP_STARTS)
        self.label_stems: set[str] = set()  # Of the totals that were found.
        self.follows_total, self.gap_count = False, 0
        unknown = np.full(len(self.columns), np.nan)
        self.history = _Statistics(unknown, unknown, np.zeros(len(self.columns)))  # Of the earlier blocks.

    def find_summaries(
        self, block: Block, is_data: np.ndarray, is_header: np.ndarray, is_last: bool
    ) -> np.ndarray:
        """Return a mask of the summaries among the rows `is_data`."""
        mask, rows = np.zeros(len(block), bool), np.flatnonzero(is_data)
        if not (self.columns and len(rows)):
            return mask
        self.block, self.rows, self.last_index = block, rows, len(rows) - 1 if is_last else None
        steps = np.diff(rows, prepend=rows[0])
        self.follows_gap = steps > steps[1:].min(initial=2)
        self.follows_header = np.zeros(len(rows) + 1, bool)
        self.follows_header[rows.searchsorted(np.flatnonzero(is_header))] = True
        self.gap_count += int(self.follows_gap.sum())
        self.numbers = allocate_array(len(self.columns) * len(block), np.float64).reshape(-1, len(block))
        for column, separator, output in zip(
            self.columns, self.decimal_separators, self.numbers, strict=True
        ):
            estimate_numbers(block.columns[column], separator, output)
        if len(rows) < len(block):
            self.numbers = self.numbers.take(rows, axis=1)
        self.is_signed = (self.numbers[:, :MAX_SIGN_ROWS] < 0).mean(axis=1) > 0.1
        with np.errstate(all="ignore"):
            previous_total = self.aggregates[SINCE_START].copy()
            is_summary = self.find_totals()
            if is_last:
                is_summary[self.find_final_summaries(is_summary, previous_total) :] = True
            else:
                self.numbers[:, is_summary] = np.nan
                self.history = self.history.add_rows(self.numbers)
        mask[rows] = is_summary
        return mask

    def find_totals(self) -> np.ndarray:
        """Return a mask of the rows that sum the rows since a total, a gap, a repeated header or the start."""
        is_summary, index = np.zeros(len(self.rows), bool), 0
        while index < len(is_summary):
            candidates, total = self.aggregates, self.aggregates[SINCE_START]
            if self.follows_total:  # A total of several groups follows the last one's subtotal.
                candidates = np.concatenate([candidates, total - np.array(self.group_starts)])
            is_summary[index] = self.follows_total = self.is_total(index, candidates)
            if is_summary[index]:
                self.aggregates[[SINCE_SUMMARY, SINCE_GAP]] = 0
                self.group_starts.append(total.copy())
                self.label_stems.add(_get_stem(_get_label(self.get_row(index))))
                index += 1
            else:
                index = _accumulate_rows(
                    self.numbers, self.follows_gap, self.follows_header, index, self.aggregates
                )
        return is_summary

    def is_total(self, index: int, aggregates: np.ndarray) -> bool:
        """Return whether row `index` has the sums of one of `aggregates`."""
        numbers = self.numbers[:, index]
        errors = abs(aggregates[:, 0] - numbers) / abs(numbers)
        best = np.where(errors < ROUNDING_TOLERANCE, 2 - errors, 0).sum(axis=1).argmax()
        if not (is_match := errors[best] < ROUNDING_TOLERANCE).any():
            return False
        row, key_column = self.get_row(index), self.layout.used_columns[0]
        has_numeric_key = key_column == self.columns[0] and row.kinds.get(key_column) == "number"
        term_count, label = aggregates[best, 1][is_match].max(), _get_label(row)
        is_last = index == self.last_index
        if has_numeric_key and not (
            is_match[0] and (bool(label) or (is_last and term_count >= MANY_TERM_COUNT))
        ):
            return False
        is_majority = is_match.sum() * 2 > np.count_nonzero(np.nan_to_num(numbers))
        has_wrong_key = row.kinds.get(key_column) == "text" and key_column in self.layout.column_kinds
        is_keyless = has_wrong_key or not all(column in row.cells for column in self.key_columns)
        digit_count = _count_matching_digits(numbers[is_match], errors[best][is_match])
        is_plain = bool(TOTAL.fullmatch(label))
        is_marked = bool(TOTAL.search(label)) or (has_wrong_key and term_count > 1)
        # In a column of row numbers, 3 is the sum of the rows above.
        if (is_plain or (is_marked and (digit_count >= 3 or bool(self.label_stems)))) and (
            is_majority or ((is_plain or is_keyless) and term_count >= MIN_TERM_COUNT)
        ):
            return True
        if not (is_last or is_majority) or self.is_doubling(index, is_match):
            return False
        if self.is_signed[is_match].all() and not is_last:  # A running sum of both signs passes many values.
            digit_count -= math.log10(max(1, term_count)) + (2 if is_match.sum() == 1 else 0)
        elif term_count >= MANY_TERM_COUNT:
            digit_count += 1
        # A match is less likely to be chance in the last row, after a gap, or under the label of earlier totals.
        digit_count += 2 * is_last + self.follows_gap[index]
        if _get_stem(label) in self.label_stems:
            digit_count += 3
        elif not is_last:  # Each gap starts another sum that a row may match by chance.
            digit_count -= math.log10(max(1, self.gap_count / MAX_UNPENALIZED_GAPS))
        min_term_count = 2 if is_keyless or is_match.sum() > 1 else 3
        return bool(
            digit_count >= (MIN_KEYLESS_DIGITS if is_keyless else MIN_RECORD_DIGITS)
            and term_count >= (min_term_count if is_majority else MIN_TERM_COUNT)
        )

    def is_doubling(self, index: int, columns: np.ndarray) -> bool:
        """Return whether `columns` double in each row up to `index`. Every such row is near the sum of those above."""
        if index < MIN_TERM_COUNT:
            return False
        numbers = self.numbers[columns, index - MIN_TERM_COUNT : index + 1]
        return np.allclose(numbers[:, 1:], 2 * numbers[:, :-1], rtol=ROUNDING_TOLERANCE, atol=0)

    def find_final_summaries(self, is_summary: np.ndarray, previous_total: np.ndarray) -> int:
        """Return the first index from which every row is a statistic of the rows above that index."""
        row_count, key_column = len(self.rows), self.layout.used_columns[0]
        for start in range(max(2, row_count - MAX_SUMMARY_ROWS), row_count):
            if is_summary[start] or self.get_row(start).kinds.get(key_column, "text") != "text":
                continue
            numbers = self.numbers[:, :start].compress(~is_summary[:start], axis=1)
            total = previous_total + np.stack([np.nansum(numbers, axis=1), (abs(numbers) > 0).sum(axis=1)])
            if all(
                is_summary[index]
                or self.is_total(index, total[None])
                or self.is_statistic(index, numbers, total[0], index > start or is_summary[start - 1])
                for index in range(start, row_count)
            ):
                return start
        return row_count

    def is_statistic(self, index: int, numbers: np.ndarray, sums: np.ndarray, follows_summary: bool) -> bool:
        """Return whether row `index` has the mean, or another statistic, of most columns.

        `sums` covers the whole table, and `numbers` (float64[column_count, row_count]) its last block.
        """
        keyword = AVERAGE.search(_get_label(self.get_row(index)))
        minima, maxima, counts = self.history.add_rows(numbers)
        is_long = counts.max() >= MAX_SUMMARY_ROWS
        match_counts, digit_counts = np.zeros((2, 6))  # For each of `statistics`.
        columns = np.flatnonzero(~np.isnan(self.numbers[:, index]) & (counts > 1))
        for column in columns:
            value, terms = self.numbers[column, index], numbers[column][~np.isnan(numbers[column])]
            if len(terms) < 2:
                continue
            spread = terms.std(ddof=1)
            median = np.median(terms) if keyword or follows_summary else np.nan
            mean = sums[column] / counts[column]
            statistics = np.array([mean, median, spread, minima[column], maxima[column], counts[column]])
            rounding_error = 0.51 * 10.0 ** -len(f"{value:.10g}".partition(".")[2])
            tolerances = np.full(len(statistics), max(rounding_error, 1e-9 * abs(value)))
            if len(terms) < counts[column]:  # The median and the spread are estimates.
                tolerances[1:3] += 4 * spread / math.sqrt(len(terms))
            elif not is_long and value.is_integer():
                tolerances[:] = ROUNDING_TOLERANCE * abs(value)
            is_match = abs(statistics - value) <= tolerances
            match_counts += is_match
            digit_counts += np.where(
                is_match & (tolerances > 0), np.log10(np.maximum(1, spread / tolerances)), 0
            )
        required_digits = 0 if keyword else MIN_KEYLESS_DIGITS - 1 if follows_summary else MIN_RECORD_DIGITS
        is_found = (match_counts * 2 > len(columns)) & (digit_counts >= required_digits)
        # A statistic other than the mean and the median needs its label.
        return bool(is_found.any() if keyword and (follows_summary or is_long) else is_found[:2].any())

    def get_row(self, index: int) -> SampleRow:
        offset = self.rows[index]
        return classify_row(index, self.block[offset : offset + 1].to_rows()[0], self.layout.date_format)


class _Statistics(NamedTuple):
    """The extremes and the count of the numbers in each column."""

    minima: np.ndarray
    maxima: np.ndarray
    counts: np.ndarray

    def add_rows(self, numbers: np.ndarray) -> _Statistics:
        return _Statistics(
            np.fmin(self.minima, np.fmin.reduce(numbers, axis=1, initial=np.nan)),
            np.fmax(self.maxima, np.fmax.reduce(numbers, axis=1, initial=np.nan)),
            self.counts + [np.count_nonzero(column == column) for column in numbers],
        )


@kernel
def _accumulate_rows(
    numbers: np.ndarray,
    follows_gap: np.ndarray,
    follows_header: np.ndarray,
    start: int,
    aggregates: np.ndarray,
) -> int:
    """Add the rows from `start` to `aggregates`, up to the next that may be a total. Return that row's index."""
    column_count, row_count = numbers.shape
    for row in range(start, row_count):
        if follows_gap[row]:
            aggregates[SINCE_GAP] = 0
        if follows_header[row]:
            aggregates[SINCE_HEADER] = 0
        # Constant columns repeat a single term, so that counts only where it may be a whole group.
        is_group_end = row + 2 >= row_count or follows_gap[row + 2]
        match_count = value_count = 0
        for column in range(column_count):
            value, following = numbers[column, row], numbers[column, min(row + 1, row_count - 1)]
            is_term, term_count = 0 < abs(value) < np.inf, 0.0
            for span in range(SINCE_START + 1):
                aggregates[span, 0, column] += value if is_term else 0
                aggregates[span, 1, column] += is_term
                if abs(aggregates[span, 0, column] - following) < ROUNDING_TOLERANCE * abs(following):
                    term_count = max(term_count, aggregates[span, 1, column])
            if term_count >= MIN_TERM_COUNT:
                match_count += column_count
            elif term_count > 1 or (
                term_count and (is_group_end or aggregates[SINCE_SUMMARY, 1, column] == 1)
            ):
                match_count += 1
            value_count += abs(following) > 0
        if match_count * 2 > value_count:
            return row + 1
    return row_count


def _choose_decimal_separator(layout: Layout, column: int) -> str:
    """Return the separator under which the most sampled cells of `column` are numbers."""
    cells = (row.cells.get(column, "") for row in layout.data_rows)
    numbers = [number for cell in cells if (number := parse_pattern(to_pattern(cell), None).number)]
    return max(".,", key=lambda separator: sum(separator in number.layouts for number in numbers))


def _get_label(row: SampleRow) -> str:
    return " ".join(cell[:100] for column, cell in row.cells.items() if row.kinds[column] == "text")


def _get_stem(label: str) -> str:
    return re.sub(r"\d+", "", label)


def _count_matching_digits(numbers: np.ndarray, relative_errors: np.ndarray) -> float:
    """Return the significant digits that are correct, summed over the distinct `numbers`."""
    return sum(
        min(len(f"{abs(number):.11e}"[:13].rstrip("0")) - 1, -math.log10(20 * error + 1e-15))
        for number, error in dict(zip(numbers.tolist(), relative_errors.tolist(), strict=True)).items()
    )
