"""Predicate P-trees. Every comparison and HOBit cell is one range of ordinals, hence one range of codes.

The P-trees follow SQL's three-valued logic: they are NULL where the column or the literal is NULL.
`literals.find_ordinal_range` documents the parameter `exact`.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.errors import QueryError
from ptreedb.planes.chunk import Ordinal
from ptreedb.planes.column import PlaneColumn
from ptreedb.planes.literals import find_ordinal_range, to_exact_number
from ptreedb.planes.ranges import RangeFilter
from ptreedb.ptree import PTree, Selection, program

# With more ranges, it is faster to decode the column once and look up each code.
MAX_RANGE_FILTERS = 48
# Distinct stored values differ by at least 2^-1074, and finite ones are below 2^1024.
MAX_HOBIT_BITS = 1100


def filter_comparison(column: PlaneColumn, operator: str, value: Any, exact: bool = False) -> PTree:
    """Return the rows where `column <operator> value`. `operator` is one of = != < <= > >=."""
    if operator == "!=":
        return ~filter_comparison(column, "=", value, exact)
    if (equal := find_ordinal_range(column, value, exact)) is None:
        return PTree.constant(column.layout, None)
    start, stop = equal
    bounds = {"=": equal, "<": (None, start), "<=": (None, stop), ">": (stop, None), ">=": (start, None)}
    return column.build_predicate((RangeFilter(column.chunks, *bounds[operator]),))


def filter_between(column: PlaneColumn, low: Any, high: Any, exact: bool = False) -> PTree:
    """Return the rows where `low <= column <= high`."""
    first, last = find_ordinal_range(column, low, exact), find_ordinal_range(column, high, exact)
    if first is None or last is None:
        return filter_comparison(column, ">=", low, exact) & filter_comparison(column, "<=", high, exact)
    return column.build_predicate((RangeFilter(column.chunks, first[0], last[1]),))


def filter_in(column: PlaneColumn, values: Iterable[Any], exact: bool = False) -> PTree:
    """Return the rows that equal any of `values`. If `values` has a NULL, the condition is never false."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise QueryError(
            f"isin takes a list of values, not one {type(values).__name__}. Write isin([value])."
        )
    value_ranges = {find_ordinal_range(column, value, exact) for value in values}
    if not value_ranges:
        return PTree.constant(column.layout, False)
    ranges = _merge_ranges(bounds for bounds in value_ranges if bounds is not None)
    if len(ranges) > MAX_RANGE_FILTERS and all(chunk.encoding.width < 64 for chunk in column.chunks):
        true = _filter_decoded_codes(column, ranges)
    else:
        true = program.compile_union([(RangeFilter(column.chunks, *bounds),) for bounds in ranges])
    return (
        PTree(column.layout, true, program.MATCH_NONE)
        if None in value_ranges
        else column.build_predicate(true)
    )


def filter_hobit_cell(column: PlaneColumn, value: Any, bits: int) -> PTree:
    """Return the rows where `floor(column / 2^bits) = floor(value / 2^bits)`, in the column's units."""
    if column.is_text or not column.is_measurable:
        raise QueryError(
            f"Column {column.name!r} has type {column.type}, which has no HOBit cells. Use numbers, dates or times."
        )
    size = Fraction(2) ** max(-MAX_HOBIT_BITS, min(bits, MAX_HOBIT_BITS))
    if pa.types.is_decimal(column.type) and isinstance(value, float) and math.isfinite(value):
        value = Fraction(str(float(value)))  # For a decimal column, the float 0.1 denotes the decimal 0.1.
    start = to_exact_number(column, value) // size * size
    at_least_start = filter_comparison(column, ">=", start, exact=True)
    return at_least_start & filter_comparison(column, "<", start + size, exact=True)


def _merge_ranges(ranges: Iterable[tuple[Ordinal, Ordinal]]) -> list[tuple[Ordinal, Ordinal]]:
    """Return the union of the half-open `ranges` as sorted, nonempty, nonadjacent ranges."""
    merged: list[tuple[Ordinal, Ordinal]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif start < stop:
            merged.append((start, stop))
    return merged


def _filter_decoded_codes(column: PlaneColumn, ranges: Sequence[tuple[Ordinal, Ordinal]]) -> program.Program:
    def find_rowids(selection: Selection) -> np.ndarray:
        chunk = column.chunks[selection.segment]
        edges = np.array([chunk.find_first_code(bound) for bounds in ranges for bound in bounds], np.uint64)

        def is_in_ranges(codes: np.ndarray) -> np.ndarray:
            return np.searchsorted(edges, codes.view(np.uint64), side="right") & 1 == 1

        codes, code_count = chunk.read_codes(selection), chunk.encoding.max_code + 1
        mask = is_in_ranges(np.arange(code_count))[codes] if code_count <= len(codes) else is_in_ranges(codes)
        return column.layout.get_rowids(selection)[mask]

    rowids = column.layout.workers.map(find_rowids, column.exclude_nulls(None).selections)
    return PTree.from_rowids(column.layout, np.concatenate([np.empty(0, np.int64), *rowids])).true_program
