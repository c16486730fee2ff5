"""Finds the rows of a report that are totals of other rows, which should be neither scored nor learned from.

A total has a label such as "Total" or "Subtotal" in some text column, and its numbers equal the sums of other rows:
all rows without such a label, those that share a text value, or the adjacent run of them above or below. Only that
last case reads the order of the rows. Columns such as a price or a year do not add up, so half need to match.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from ptreedb.detectors.context.schema import Column, Kind

TOTAL_LABEL = (
    r"(?i)(\b|_)((sub|grand|sous)?-?tota+l(s|e|es|i)?|sum|(zwischen|gesamt)?summe|(ins)?gesamt)(\b|_)"
)
MIN_SUMMED_ROWS = 2
RELATIVE_TOLERANCE = 1e-4  # A printed total may be the sum of unrounded values.
MAX_COMPARISONS = 1 << 24


def has_total_label(columns: Sequence[Column]) -> bool:
    """Return whether any dictionary has the label of a total. It reads no rows."""
    dictionaries = (column.dictionary for column in columns if column.dictionary is not None)
    return any(pc.any(pc.match_substring_regex(each, TOTAL_LABEL)).as_py() for each in dictionaries)


def find_total_labels(columns: Sequence[Column], values: np.ndarray) -> np.ndarray:
    """Return bool[row_count]: whether a text cell of the row is the label of a total."""
    is_labeled = np.zeros(values.shape[1], bool)
    for column, entries in zip(columns, values, strict=True):
        if column.dictionary is not None:
            matches = pc.indices_nonzero(pc.match_substring_regex(column.dictionary, TOTAL_LABEL))
            if len(matches):
                is_labeled |= np.isin(entries, matches.to_numpy())
    return is_labeled


def find_total_rows(columns: Sequence[Column], values: np.ndarray) -> np.ndarray:
    """Return the ascending indexes of the total rows of a whole table."""
    is_labeled = find_total_labels(columns, values)
    labeled = np.flatnonzero(is_labeled)
    if not len(labeled) or len(labeled) * MIN_SUMMED_ROWS > len(is_labeled) - len(labeled):
        return labeled[:0]
    numbers = values[[column.kind is Kind.NUMBER for column in columns]]
    numbers = np.where(np.isfinite(numbers), numbers, 0)
    totals, is_total = numbers[:, labeled], np.zeros(len(labeled), bool)

    def compare_sums(sums: np.ndarray) -> np.ndarray:
        """Compare each total with sums[column, option, total or 1], and return whether any option matches."""
        tolerances = np.where(totals == 0, -1, RELATIVE_TOLERANCE * np.abs(totals))[:, None]
        match_counts = (np.abs(sums - totals[:, None]) <= tolerances).sum(axis=0)
        return (2 * match_counts >= np.maximum(np.count_nonzero(totals, axis=0), 1)).any(axis=0)

    details, run_ids = numbers[:, ~is_labeled], is_labeled.cumsum()[~is_labeled]
    run_sums = _sum_groups(details, run_ids, len(labeled) + 1)
    is_total |= compare_sums(np.stack([run_sums[:, :-1], run_sums[:, 1:]], axis=1))
    for groups in _list_groupings(columns, values[:, ~is_labeled]):
        sums = _sum_groups(details, groups, groups.max() + 1)
        sums = sums[:, ~np.isnan(sums).all(axis=0)]
        if sums.size * len(labeled) <= MAX_COMPARISONS:
            is_total |= compare_sums(sums[:, :, None])
    return labeled[is_total]


def _list_groupings(columns: Sequence[Column], values: np.ndarray) -> Iterator[np.ndarray]:
    yield np.zeros(values.shape[1], np.int64)
    for column, entries in zip(columns, values, strict=True):
        if column.dictionary is not None:
            yield np.nan_to_num(entries + 1).astype(np.int64)


def _sum_groups(numbers: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return float64[column_count, group_count], with NaN for a group of too few rows."""
    sums = np.array([np.bincount(groups, column, group_count) for column in numbers]).reshape(-1, group_count)
    return np.where(np.bincount(groups, minlength=group_count) >= MIN_SUMMED_ROWS, sums, np.nan)
