"""PlaneColumn: one column of one table state, made of a chunk for each segment."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NoReturn, cast

import numpy as np
import pyarrow as pa

from ptreedb.common import arrow
from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import QueryError
from ptreedb.planes import intervals, types
from ptreedb.planes.accumulators import MinMaxAccumulator, run_accumulators
from ptreedb.planes.chunk import Chunk, Ordinal
from ptreedb.planes.composite import ListChunk, StructChunk
from ptreedb.planes.encoding import MAX_EXACT_FLOAT, build_decimals, encode_values, ordinal_to_float
from ptreedb.planes.ranges import RangeFilter
from ptreedb.ptree import PTree, Selection, program
from ptreedb.runtime.threads import stable_cached_property


class PlaneColumn:
    """The planes of a column. `rows=None` selects every live row. Values are returned in rowid order."""

    def __init__(
        self,
        name: str,
        stored_type: pa.DataType,
        chunks: Sequence[Chunk],
        rows: PTree,
        parent: PlaneColumn | None = None,
    ) -> None:
        self.name, self.type, self.chunks, self.rows = name, stored_type, chunks, rows
        self.top_level_name: str = parent.top_level_name if parent else name
        """The name of the table's column that this is, or that contains this struct field."""
        self.layout = rows.layout
        self.is_text = pa.types.is_string(stored_type)
        self.is_float = pa.types.is_floating(stored_type)
        self.is_binary = pa.types.is_binary(stored_type)
        self.is_nested = pa.types.is_nested(stored_type)
        self.is_primitive = types.is_primitive(stored_type)
        self.is_measurable = not (self.is_binary or self.is_nested)
        self.may_be_null = any(chunk.null_count for chunk in chunks)

    @stable_cached_property
    def fields(self) -> list[PlaneColumn]:
        """The fields of a struct, as columns named `column.field`. Other types have none."""
        if not pa.types.is_struct(self.type):
            return []
        chunks = cast(Sequence[StructChunk], self.chunks)
        return [
            PlaneColumn(
                f"{self.name}.{field.name}",
                field.type,
                [chunk.fields[index] for chunk in chunks],
                self.rows,
                self,
            )
            for index, field in enumerate(self.type)
        ]

    def find_field(self, path: str) -> PlaneColumn | None:
        """Return the field at any depth whose dotted name is `path`, ignoring case."""
        key = fold_identifier(path)
        if not key.startswith(fold_identifier(f"{self.name}.")):
            return None
        matches = (
            field if fold_identifier(field.name) == key else field.find_field(path) for field in self.fields
        )
        return next(filter(None, matches), None)

    @stable_cached_property
    def lengths(self) -> PlaneColumn:
        """The lengths of a list or map column."""
        chunks = [chunk.lengths for chunk in cast(Sequence[ListChunk], self.chunks)]
        return PlaneColumn(f"len({self.name})", pa.int64(), chunks, self.rows)

    def require_scalar(self, operation: str) -> None:
        """Raise `QueryError` if this column is nested, because `operation` needs ordered values."""
        if self.is_nested:
            self._raise_unsupported(operation)

    def require_sortable(self, operation: str) -> None:
        """Raise `QueryError` if Arrow cannot sort this column's values."""
        if self.is_nested or pa.types.is_interval(self.type):
            self._raise_unsupported(operation)

    def require_measurable(self, operation: str = "distances") -> None:
        if not self.is_measurable:
            self._raise_unsupported(operation)

    def _raise_unsupported(self, operation: str) -> NoReturn:
        hint = (
            f"Use one of its fields, such as {self.fields[0].name!r}"
            if self.fields
            else "Convert it to a number or text in SQL"
        )
        raise QueryError(
            f"Column {self.name!r} has type {self.type}, which does not support {operation}. {hint}."
        )

    @stable_cached_property
    def null_count(self) -> int:
        if self.layout.deleted and self.may_be_null:
            return self.nulls.root_count
        return sum(chunk.null_count for chunk in self.chunks)

    @stable_cached_property
    def nulls(self) -> PTree:
        """The rows that are NULL."""
        return ~PTree(self.layout, self.non_null_program)

    @stable_cached_property
    def non_null_program(self) -> program.Program:
        return (RangeFilter(self.chunks, None, None),) if self.may_be_null else program.MATCH_ALL

    def exclude_nulls(self, rows: PTree | None) -> PTree:
        rows = self.rows.resolve_row_filter(rows)
        return PTree(self.layout, rows.true_program + self.non_null_program) if self.may_be_null else rows

    def build_predicate(self, true: program.Program) -> PTree:
        """Return a P-tree that is NULL where this column is. The program `true` must select no NULL."""
        false = self.non_null_program + program.compile_not(true) if self.may_be_null else None
        return PTree(self.layout, true, false)

    @stable_cached_property
    def planes(self) -> list[PTree]:
        """A P-tree for each code bit, lowest first, under one encoding of the whole column."""
        self.require_scalar("planes")
        rows = self.exclude_nulls(None)
        values = self.read(rows)
        values = (
            values.cast(pa.large_binary()) if self.is_text or self.is_binary else values
        ).combine_chunks()
        if pa.types.is_interval(self.type):
            values = build_decimals(
                intervals.to_nanoseconds(intervals.split_intervals(values)), None, types.HUGEINT
            )
        encoded = encode_values(values)
        rowids, limbs = rows.to_numpy(), [limb - encoded.origin for limb in encoded.limbs]
        masks = (limbs[bit // 64] >> bit % 64 & 1 == 1 for bit in range(encoded.encoding.width))
        return [
            self.build_predicate(PTree.from_rowids(self.layout, rowids[mask]).true_program) for mask in masks
        ]

    def read(self, rows: PTree | None = None) -> pa.ChunkedArray:
        selections = self.rows.resolve_row_filter(rows).selections
        return pa.chunked_array(list(map(self.read_selection, selections)), self.type)

    def read_selection(self, selection: Selection) -> pa.Array:
        return self.chunks[selection.segment].read(selection)

    @stable_cached_property
    def origin_key(self) -> int:
        """The key of `origin`."""
        if self.is_float or self.is_text or self.is_binary or self.ordinal_bounds is None:
            return 0
        low, high = self.ordinal_bounds
        return min(max(low, 0), high) if max(-low, high) > MAX_EXACT_FLOAT else 0

    @property
    def origin(self) -> int | Fraction:
        """0 or, if the keys exceed float64's exact integers, the point of the value range nearest to 0."""
        return self.to_value(self.origin_key) if self.origin_key else 0

    def get_bounds(self) -> tuple[Any, Any] | None:
        """Return the minimum and the maximum as `to_value` does, or None if `ordinal_bounds` is."""
        return self._value_bounds

    @stable_cached_property
    def _value_bounds(self) -> tuple[Any, Any] | None:
        if self.ordinal_bounds is None:
            return None
        return self.to_value(self.ordinal_bounds[0]), self.to_value(self.ordinal_bounds[1])

    @stable_cached_property
    def ordinal_bounds(self) -> tuple[Ordinal, Ordinal] | None:
        """The minimum and the maximum ordinal, or None if the column is nested or all NULL."""
        if self.is_nested:
            return None
        if self.layout.deleted:
            accumulators = [MinMaxAccumulator(self.chunks, is_max) for is_max in (False, True)]
            low, high = run_accumulators(self.rows, accumulators)
            return None if low is None else (low, high)
        bounds = [chunk.ordinal_bounds for chunk in self.chunks if chunk.has_values]
        return (min(low for low, _ in bounds), max(high for _, high in bounds)) if bounds else None

    def decode_ordinals(self, ordinals: Sequence[Ordinal | None]) -> pa.Array:
        """Return the values of `ordinals`, with NULL for None."""
        non_null = [ordinal for ordinal in ordinals if ordinal is not None]
        if not non_null:
            return pa.nulls(len(ordinals), self.type)
        if self.is_text:
            values = arrow.text_to_arrow([ordinal.decode() for ordinal in non_null])
        elif self.is_binary:
            values = pa.array(non_null, self.type)
        elif pa.types.is_interval(self.type):
            values = intervals.from_nanoseconds(np.array(non_null, object))
        elif self.is_float:
            values = arrow.to_arrow(
                np.array(list(map(ordinal_to_float, non_null)), f"f{self.type.byte_width}")
            )
        elif pa.types.is_decimal(self.type):
            values = build_decimals(np.array(non_null, object), None, self.type)
        else:
            values = arrow.to_arrow(np.array(non_null, types.get_integer_dtype(self.type)), None, self.type)
        if len(non_null) == len(ordinals):
            return values
        valid = np.array([ordinal is not None for ordinal in ordinals])
        return values.take(arrow.to_arrow(np.cumsum(valid) - 1, valid))

    def get_successor(self, ordinal: Ordinal) -> Ordinal:
        return ordinal + (b"\0" if isinstance(ordinal, bytes) else 1)

    def to_value(self, ordinal: Ordinal) -> Any:
        """Return the exact value: an int (also for booleans and temporal types), Fraction, float, str or bytes."""
        if self.is_text:
            return ordinal.decode()
        if self.is_float:
            return ordinal_to_float(ordinal)
        scale = types.get_scale(self.type)
        return Fraction(ordinal, 10**scale) if scale else ordinal
