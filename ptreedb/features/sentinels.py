"""Detects sentinel values such as -999, which instruments write in place of a missing reading."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ptreedb.common.messages import format_list
from ptreedb.planes import PlaneColumn, predicates
from ptreedb.ptree import PTree

NINES = re.compile(r"-9{2,}(\.9+)?|9{3,}(\.9+)?")
MIN_FRACTION = 0.005


def format_sentinel_notes(columns: Sequence[PlaneColumn], rows: PTree) -> list[str]:
    """Return a note for each likely sentinel.

    A sentinel is a column's minimum or maximum, frequent, and far from all other values. It consists of nines, or it is
    a negative integer that bounds several columns.
    """
    columns_by_bound = defaultdict(list)
    for column in columns:
        if not column.is_text:
            for bound in column.get_bounds() or ():
                columns_by_bound[float(bound)].append(column)
    notes = []
    for value, bounded in columns_by_bound.items():
        if not (
            NINES.fullmatch(f"{value:.15g}") or (value <= -99 and value.is_integer() and len(bounded) > 1)
        ):
            continue
        if names := [column.name for column in bounded if _is_frequent_and_isolated(column, value, rows)]:
            notes.append(
                f"{value:.15g} may stand for a missing value in {format_list(names)}. "
                f"If so, load the table with the option nulls set to {value:.15g}."
            )
    return notes


def _is_frequent_and_isolated(column: PlaneColumn, value: float, rows: PTree) -> bool:
    def count_between(low: float, high: float) -> int:
        return (predicates.filter_between(column, low, high, exact=not column.is_float) & rows).root_count

    count = count_between(value, value)
    is_frequent = count > max(1, MIN_FRACTION * rows.root_count)
    return is_frequent and count == count_between(*sorted((value, value / 2)))
