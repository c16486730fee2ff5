"""`FeatureSpec`: how a column is decoded to one float64 for each row, with NaN for a missing or infinite value.

A spec holds no reference to storage. It can be pickled to a worker, and it decodes the column of the same name in any
table, so the training rows and the scored rows are transformed identically by every executor.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from fractions import Fraction
from itertools import groupby
from typing import Self

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import get_validity, to_arrow
from ptreedb.errors import QueryError
from ptreedb.features.categories import Dictionary, make_type_mismatch_error
from ptreedb.planes import PlaneColumn, batch, types, vectors
from ptreedb.ptree import PTree, Selection
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import MAX_FLOAT
from ptreedb.search.z_order import VALUES_PER_TASK
from ptreedb.storage import Snapshot

SIGNIFICANT_DIGITS = 7
TINY_MAGNITUDE, TINY_MULTIPLIER = 1e-280, 2.0**200


class FeatureRole(Enum):
    """Two columns are comparable only if they have the same role."""

    NUMBER = auto()  # Includes booleans.
    CATEGORY = auto()
    TEMPORAL = auto()  # A date or timestamp.
    DURATION = auto()  # Includes intervals.
    TIME_OF_DAY = auto()
    VECTOR = auto()  # One element of a vector column.

    @classmethod
    def from_type(cls, stored_type: pa.DataType) -> FeatureRole:
        if pa.types.is_string(stored_type):
            return cls.CATEGORY
        if types.is_timespan(stored_type):
            return cls.DURATION
        if pa.types.is_time(stored_type):
            return cls.TIME_OF_DAY
        return cls.TEMPORAL if pa.types.is_temporal(stored_type) else cls.NUMBER


@dataclass(frozen=True)
class FeatureSpec:
    """A category is its code in `dictionary`. Other features are (value - origin) * multiplier, in the type's ticks."""

    name: str
    type: pa.DataType  # of the column in the training table
    role: FeatureRole
    origin: int | Fraction = 0  # Keeps the differences of large integers exact in float64.
    origin_key: int = 0  # `origin` as the planes encode it
    multiplier: float = 1.0  # 1, unless the values are so small that 1 / spread could overflow
    dictionary: Dictionary | None = None
    element: int = 0  # of a vector column, whose specs are consecutive and have the same name
    dimension: int = 1

    @classmethod
    def from_column(cls, column: PlaneColumn, rows: PTree) -> Self:
        """Return the spec of `column`. The dictionary of a text column has the values in `rows`."""
        column.require_measurable()
        role = FeatureRole.from_type(column.type)
        if column.is_text:
            batches = [column.read_selection(selection).unique() for selection in rows.selections]
            dictionary = Dictionary(column.name, pa.chunked_array(batches, column.type))
            return cls(column.name, column.type, role, dictionary=dictionary)
        bounds = column.get_bounds() if column.is_float else None
        is_tiny = bounds and any(bounds) and all(abs(bound) < TINY_MAGNITUDE for bound in bounds)
        multiplier = TINY_MULTIPLIER if is_tiny else 1.0
        return cls(column.name, column.type, role, column.origin, column.origin_key, multiplier)

    @classmethod
    def from_vector_column(cls, column: PlaneColumn, rows: PTree) -> list[Self]:
        """Return one spec for each element of the vectors in `rows`."""
        dimension, element_type = vectors.require_dimension(column, rows), pa.float64()
        return [
            cls(column.name, element_type, FeatureRole.VECTOR, element=element, dimension=dimension)
            for element in range(dimension)
        ]

    @property
    def is_vector(self) -> bool:
        return self.role is FeatureRole.VECTOR

    @property
    def is_category(self) -> bool:
        return self.role is FeatureRole.CATEGORY

    @property
    def unit(self) -> float:
        """The unscaled distance for a difference of 1. Dates are measured in days, and times in seconds."""
        if (
            pa.types.is_time(self.type)
            or pa.types.is_timestamp(self.type)
            or self.role is FeatureRole.DURATION
        ):
            return float(types.get_tick_size(self.type))
        return 1 / self.multiplier

    def is_identity(self, column: PlaneColumn) -> bool:
        """Return whether this feature's values in `column` are its decoded floats, with no further conversion."""
        is_same_scale = (
            column.type == self.type and column.origin_key == self.origin_key and self.multiplier == 1
        )
        return is_same_scale and not (self.is_category or self.is_vector) and is_finite(column)

    def read_selection(self, column: PlaneColumn, selection: Selection, out: np.ndarray) -> None:
        """Decode `selection` of `column`, which may belong to any table, into `out` (float64[row_count])."""
        chunk = column.chunks[selection.segment]
        if column.type != self.type:
            if column.null_count == column.layout.row_count:
                out.fill(np.nan)
                return
            if not column.is_measurable or FeatureRole.from_type(column.type) is not self.role:
                raise make_type_mismatch_error(self.name, column.type, self.type)
        if self.dictionary:
            values = chunk.read(selection)
            out[:] = self.dictionary.encode(pa.chunked_array([values]))
            if (is_valid := get_validity(values)) is not None:
                out[~is_valid] = np.nan
        elif column.type == self.type:
            chunk.read_floats(selection, out, self.origin_key)
        else:
            is_number = self.role is FeatureRole.NUMBER
            ratio = 1 if is_number else types.get_tick_size(column.type) / types.get_tick_size(self.type)
            chunk.read_floats(selection, out, column.origin_key)
            out[:] = out * ratio.numerator / ratio.denominator + float(column.origin * ratio - self.origin)
        if not is_finite(column):
            out[np.isinf(out)] = np.nan
        if self.multiplier != 1:  # A row of another table can have any magnitude.
            out[:] = out.clip(-MAX_FLOAT / self.multiplier, MAX_FLOAT / self.multiplier) * self.multiplier

    def format_values(self, values: np.ndarray) -> list[str]:
        """Convert feature values back to the column's values, as text."""
        if self.dictionary:
            entries = self.dictionary.values
            return [entries[int(code)].as_py() if code >= 0 else "unseen" for code in values]
        if pa.types.is_boolean(self.type):
            return ["true" if value else "false" for value in values]
        if pa.types.is_floating(self.type) or pa.types.is_decimal(self.type):
            return [_format_decimal(value / self.multiplier + self.origin) for value in values.tolist()]
        ticks = [round(value) + self.origin for value in values.tolist()]
        if self.role is FeatureRole.NUMBER:
            return list(map(str, ticks))
        if self.role is FeatureRole.DURATION:
            return [types.format_timespan(tick, self.type) for tick in ticks]
        limits = np.iinfo(dtype := types.get_integer_dtype(self.type))
        clipped = np.array([min(max(tick, limits.min), limits.max) for tick in ticks], dtype)
        texts = to_arrow(clipped, None, self.type).cast(pa.string()).to_pylist()
        return [re.sub(r"\.0+(?!\d)", "", text) for text in texts]


def read_features(
    features: Sequence[FeatureSpec], snapshot: Snapshot, rows: PTree, workers: ThreadPool
) -> np.ndarray:
    """Return the features of `rows`, in rowid order: float64[d, n]."""
    values = np.empty((len(features), rows.root_count))
    rows.materialize()

    def read_columns(start: int, stop: int) -> None:
        offset = 0
        for selection in rows.selections:
            out = values[start:stop, offset : offset + selection.row_count]
            decode_features(features[start:stop], snapshot, selection, out)
            snapshot.release_pages_if_large(selection.segment)
            offset += selection.row_count

    workers.map_ranges(read_columns, len(features), get_columns_per_task(values.shape[1]))
    for j, feature in enumerate(features):
        if feature.is_vector and feature.element == 0:
            read_vectors(snapshot.get_column(feature.name), rows, values[j : j + feature.dimension], workers)
    return values


def decode_features(
    features: Sequence[FeatureSpec], snapshot: Snapshot, selection: Selection, out: np.ndarray
) -> None:
    """Fill `out` (float64[d, row_count]). Adjacent features that need no transform take one kernel call."""
    columns = [snapshot.get_column(feature.name) for feature in features]
    for is_identity, run in groupby(range(len(features)), lambda j: features[j].is_identity(columns[j])):
        indexes = list(run)
        if is_identity:
            span = slice(indexes[0], indexes[-1] + 1)
            batch.read_float_matrix(columns[span], [selection], out[span])
        else:
            for j in indexes:
                if not features[j].is_vector:  # `read_features` decodes a vector as a whole.
                    features[j].read_selection(columns[j], selection, out[j])


def read_vectors(column: PlaneColumn, rows: PTree, out: np.ndarray, workers: ThreadPool) -> None:
    """Decode the vectors of `rows` into `out` (float64[dimension, n])."""
    if not column.exclude_nulls(rows).root_count:
        out.fill(np.nan)
        return
    if (dimension := vectors.require_dimension(column, rows)) != len(out):
        raise QueryError(
            f"The vectors of column {column.name!r} have length {dimension:,}, but those of the reference have "
            f"length {len(out):,}. Compute both with the same model."
        )
    offsets = np.cumsum([0, *(selection.row_count for selection in rows.selections)])

    def read_segment(index: int) -> None:
        block = out[:, offsets[index] : offsets[index + 1]]
        vectors.read_vectors(column, [rows.selections[index]], block)
        if not -MAX_FLOAT / 2 < block.min() <= block.max() < MAX_FLOAT / 2:
            block[np.isinf(block)] = np.nan
            if (np.abs(block) >= MAX_FLOAT / 2).any():
                raise QueryError(
                    f"The range of column {column.name!r} overflows float64. Divide it by 10 first."
                )

    workers.map(read_segment, range(len(rows.selections)))


def get_columns_per_task(row_count: int) -> int:
    """Return the minimum number of columns of `row_count` rows that justifies a task on another thread."""
    return VALUES_PER_TASK // (row_count + 1) + 1


def is_finite(column: PlaneColumn) -> bool:
    """Return whether `column` contains no NaN and no infinity."""
    return not column.is_float or all(map(math.isfinite, column.get_bounds() or ()))


def _format_decimal(value: float) -> str:
    integer_digits = len(f"{abs(value):.0f}")
    precision = max(SIGNIFICANT_DIGITS, integer_digits) if integer_digits <= 15 else SIGNIFICANT_DIGITS
    return f"{value:.{precision}g}"
