"""Integer codes for values that are compared only for equality: categories and group keys."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ptreedb.common.arrow import get_validity, to_arrow, to_numpy
from ptreedb.errors import QueryError

UNKNOWN_CODE = -1


class Dictionary:
    """The sorted distinct values of a column, including NULL. A value's code is its index in `values`."""

    def __init__(self, name: str, values: pa.ChunkedArray) -> None:
        distinct = pc.unique(_normalize_zeros(values))
        self.name, self.values = name, distinct.take(pc.sort_indices(distinct))

    def encode(self, values: pa.ChunkedArray) -> np.ndarray:
        """Return the int64 code of each of `values`, or UNKNOWN_CODE. They may come from another table."""
        values, entries = _normalize_zeros(values), self.values
        if values.type != entries.type:
            try:
                schemas = [pa.schema([("", side.type)]) for side in (values, entries)]
                common_type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
                values, entries = values.cast(common_type), entries.cast(common_type)
            except pa.ArrowException:
                raise make_type_mismatch_error(self.name, values.type, entries.type) from None
        indices = pc.index_in(values, entries, skip_nulls=False).combine_chunks()
        codes, is_valid = to_numpy(indices, np.int32).astype(np.int64), get_validity(indices)
        return codes if is_valid is None else np.where(is_valid, codes, UNKNOWN_CODE)


def make_type_mismatch_error(name: str, table_type: pa.DataType, reference_type: pa.DataType) -> QueryError:
    """Return the error for a column whose type is not comparable with its type in the reference."""
    return QueryError(
        f"Column {name!r} is {table_type} here, but {reference_type} in the reference. "
        "Cast one to the other's type."
    )


def _normalize_zeros(values: pa.ChunkedArray) -> pa.ChunkedArray:
    # Arrow distinguishes -0.0 from 0.0. Adding 0.0 maps both to 0.0.
    return pc.add(values, to_arrow(np.zeros(1))[0]) if pa.types.is_floating(values.type) else values
