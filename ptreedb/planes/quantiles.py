"""Quantiles with DuckDB's definitions, computed from root counts.

Segments have different encodings, so their planes cannot be descended together. Instead, as in Floyd and Rivest's
selection, a sample gives two pivots that enclose the rank, and root counts tell which range of values to search next.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.common import arrow
from ptreedb.planes import types
from ptreedb.planes.chunk import Ordinal
from ptreedb.planes.column import PlaneColumn
from ptreedb.planes.encoding import float_to_ordinal
from ptreedb.planes.ranges import RangeFilter
from ptreedb.ptree import PTree, Selection

MAX_SAMPLE_ROWS = 4096
MAX_OBJECT_SAMPLE_ROWS = 256  # For a type whose values are compared as Python objects.
MAX_DECODED_LEAVES = 2  # Decoding so small a table is faster than sampling it.
MICROSECONDS_PER_DAY = types.SECONDS_PER_DAY * 10**6


def compute_discrete_quantile(column: PlaneColumn, rows: PTree, count: int, q: Any) -> pa.Array:
    """Return the smallest value that at least a fraction `q` of the `count` values do not exceed."""
    rank = max(1, math.ceil(count * Fraction(str(float(q))))) - 1  # In float64, 100 * 0.55 exceeds 55.
    return column.decode_ordinals(select_ordinals(column, rows, [rank]) if count else [None])


def compute_continuous_quantile(column: PlaneColumn, rows: PTree, count: int, q: Any) -> pa.Array:
    """Return the value interpolated at rank `q * (count - 1)`. Integers yield floats, and dates timestamps."""
    result_type = column.type
    if pa.types.is_integer(column.type) or pa.types.is_null(column.type):
        result_type = pa.float64()
    elif pa.types.is_date(column.type):
        result_type = pa.timestamp("us")
    if not count:
        return pa.nulls(1, result_type)
    rank, fraction = divmod((count - 1) * float(q), 1)
    low, high = select_ordinals(column, rows, [int(rank), int(rank) + (fraction > 0)])
    if pa.types.is_floating(result_type):
        first, second = float(column.to_value(low)), float(column.to_value(high))
        value = first if low == high else first * (1 - fraction) + second * fraction
        return arrow.to_arrow(np.array([value], f"f{result_type.byte_width}"))
    interpolated = low + (high - low) * Fraction(fraction)
    if pa.types.is_decimal(column.type):
        return column.decode_ordinals([math.trunc(interpolated)])
    if pa.types.is_date(column.type):
        interpolated = max(
            -types.INFINITE_TIME, min(interpolated * MICROSECONDS_PER_DAY, types.INFINITE_TIME)
        )
    ticks = math.floor(interpolated + Fraction(1, 2))
    if result_type == column.type:
        return column.decode_ordinals([ticks])
    return arrow.to_arrow(np.array([ticks], types.get_integer_dtype(result_type)), None, result_type)


def split_at_ranks(column: PlaneColumn, rows: PTree, ranks: Sequence[int]) -> list[PTree]:
    """Divide the non-NULL `rows` into ranges of values, at the values that have the ascending `ranks`."""
    bounds = [None, *select_ordinals(column, rows, ranks), None]
    return [filter_range(column, rows, start, stop) for start, stop in pairwise(bounds)]


def filter_range(column: PlaneColumn, rows: PTree, start: Ordinal | None, stop: Ordinal | None) -> PTree:
    """Return the `rows` whose ordinal is at least `start` and below `stop`. None leaves an end open."""
    return PTree(rows.layout, (*rows.true_program, RangeFilter(column.chunks, start, stop)))


def select_ordinals(column: PlaneColumn, rows: PTree, ranks: Sequence[int]) -> list[Ordinal]:
    """Return the ordinals of the non-NULL values at the ascending, zero-based `ranks`."""
    if not ranks:
        return []
    rows = column.exclude_nulls(rows)
    rows.materialize()
    count, sample_size = rows.root_count, MAX_SAMPLE_ROWS if column.is_primitive else MAX_OBJECT_SAMPLE_ROWS
    if count <= sample_size or (column.is_primitive and len(rows.layout.leaves) <= MAX_DECODED_LEAVES):
        return _select_decoded(column, rows.selections, ranks)
    stride = -(-count // sample_size)
    sample, _ = rows.layout.select_rowids(rows.get_rowids_at(np.arange(0, count, stride)))
    center, last = ranks[len(ranks) // 2] // stride, (count - 1) // stride
    margin = 2 + int(3 * math.sqrt(center * (1 - center / (last + 1))))  # Three standard deviations.
    low, high = _select_decoded(column, sample, [max(center - margin, 0), min(center + margin, last)])
    # The ranks are usually between the pivots. All three ranges exclude the pivots, so the recursion ends.
    middle = filter_range(column, rows, column.get_successor(low), high)
    middle.materialize()
    start = filter_range(column, rows, None, column.get_successor(low)).root_count
    stop = start + middle.root_count
    ordinals = select_ordinals(column, middle, [rank - start for rank in ranks if start <= rank < stop])
    if ranks[0] < start:
        lower = filter_range(column, rows, None, low)
        below = select_ordinals(column, lower, [rank for rank in ranks if rank < lower.root_count])
        ordinals[:0] = below + [low for rank in ranks if lower.root_count <= rank < start]
    if ranks[-1] >= stop:
        upper = filter_range(column, rows, column.get_successor(high), None)
        first = count - upper.root_count
        ordinals += [high for rank in ranks if stop <= rank < first]
        ordinals += select_ordinals(column, upper, [rank - first for rank in ranks if rank >= first])
    return ordinals


def _select_decoded(column: PlaneColumn, selections: list[Selection], ranks: Sequence[int]) -> list[Ordinal]:
    """Return `select_ordinals` of the rows of `selections`, none of which is NULL."""
    if not column.is_primitive:
        ordinals = sorted(
            ordinal for each in selections for ordinal in column.chunks[each.segment].read_ordinals(each)
        )
        return [ordinals[rank] for rank in ranks]
    dtype = f"f{column.type.byte_width}" if column.is_float else types.get_integer_dtype(column.type)
    values = np.concatenate([arrow.to_numpy(column.read_selection(each), dtype) for each in selections])
    values.sort()  # Faster than a partition at several ranks. NaN is last, as in SQL.
    return list(map(float_to_ordinal if column.is_float else int, values[ranks].tolist()))
