"""GROUP BY on low-cardinality columns: one tuple P-tree for each key that occurs."""

import math
from collections.abc import Sequence
from itertools import chain, product

import pyarrow as pa

from ptreedb.planes.accumulators import CountAccumulator, run_grouped_accumulators
from ptreedb.planes.chunk import Ordinal
from ptreedb.planes.column import PlaneColumn
from ptreedb.planes.ranges import RangeFilter
from ptreedb.ptree import PTree
from ptreedb.ptree.program import Program


def find_groups(
    columns: Sequence[PlaneColumn], rows: PTree, limit: int
) -> tuple[list[pa.Array], list[PTree]] | None:
    """Return the keys that occur in `rows`, as an array for each column, and each key's whole-table P-tree.

    Keys are sorted, with NULL last. Return None, without a scan, if the encodings allow over `limit` keys.
    """
    if any(column.is_nested for column in columns):
        return None
    if any(chunk.encoding.max_code >= limit for column in columns for chunk in column.chunks):
        return None
    filters = [_build_value_filters(column) for column in columns]
    if math.prod(map(len, filters)) > limit:
        return None
    keys = list(product(*filters))
    programs = [tuple(chain.from_iterable(map(dict.__getitem__, filters, key, strict=True))) for key in keys]
    counts = run_grouped_accumulators(rows, programs, [CountAccumulator()])
    nonempty = [group for group, [count] in enumerate(counts) if count]
    values = [
        column.decode_ordinals([keys[group][index] for group in nonempty])
        for index, column in enumerate(columns)
    ]
    return values, [PTree(rows.layout, programs[group]) for group in nonempty]


def _build_value_filters(column: PlaneColumn) -> dict[Ordinal | None, Program]:
    """Return the equality filter for each ordinal that has a code in any segment, and for NULL."""
    chunks = [chunk for chunk in column.chunks if chunk.has_values]
    ordinals = {chunk.to_ordinal(code) for chunk in chunks for code in range(chunk.encoding.max_code + 1)}
    filters: dict[Ordinal | None, Program] = {
        ordinal: (RangeFilter(column.chunks, ordinal, column.get_successor(ordinal)),)
        for ordinal in sorted(ordinals)
    }
    return filters | {None: column.nulls.true_program} if column.may_be_null else filters
