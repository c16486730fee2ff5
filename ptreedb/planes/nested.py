"""Split Arrow lists, maps and structs into their children, and reassemble them.

A list has one child, its elements. A map is a list of (key, value) structs. A struct has a child for each field.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common import arrow


def is_container(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is a struct, a map, or a list in any memory layout."""
    is_other = pa.types.is_union(arrow_type) or pa.types.is_run_end_encoded(arrow_type)
    return pa.types.is_nested(arrow_type) and not is_other


def list_child_types(container_type: pa.DataType) -> list[pa.DataType]:
    return [container_type.field(index).type for index in range(container_type.num_fields)]


def convert_child_types(
    container_type: pa.DataType, convert: Callable[[pa.Field], pa.DataType]
) -> pa.DataType:
    """Return `container_type` in its default memory layout, with `convert(field)` as each child's type."""
    if pa.types.is_struct(container_type):
        return pa.struct([(field.name, convert(field)) for field in container_type])
    if pa.types.is_map(container_type):
        key_type = convert(container_type.key_field)
        # DuckDB exports `MAP {}` with keys of the null type, which pyarrow cannot construct.
        return pa.map_(pa.int32() if key_type == pa.null() else key_type, convert(container_type.item_field))
    return pa.list_(convert(container_type.value_field), getattr(container_type, "list_size", -1))


def split_array(values: pa.Array) -> tuple[np.ndarray, list[pa.Array]]:
    """Return each row's length, which is 0 for a NULL or a struct, and the children of `values`."""
    if pa.types.is_struct(values.type):
        return np.zeros(len(values), np.int64), values.flatten()
    if pa.types.is_map(values.type):  # `Array.view` gives a descendant of the null type a wrong length.
        list_type, buffers = pa.list_(values.type.field(0)), values.buffers()[:2]
        values = pa.Array.from_buffers(list_type, len(values), buffers, -1, values.offset, [values.values])
    lengths = arrow.to_numpy(pc.list_value_length(values).cast(pa.int64()), np.int64)
    valid = arrow.get_validity(values)
    return lengths if valid is None else np.where(valid, lengths, 0), [values.flatten()]


def build_array(
    stored_type: pa.DataType, valid: np.ndarray | None, lengths: np.ndarray, children: Sequence[pa.Array]
) -> pa.Array:
    """Return the array that `split_array` splits into `lengths` and `children`, NULL where `valid` is false."""
    buffers = [None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))]
    if pa.types.is_fixed_size_list(stored_type):
        if valid is not None:  # A NULL occupies `list_size` elements too.
            has_element = np.repeat(valid, stored_type.list_size)
            children = [children[0].take(arrow.to_arrow(np.cumsum(has_element) - 1, has_element))]
    elif not pa.types.is_struct(stored_type):
        buffers.append(pa.py_buffer(np.cumulative_sum(lengths, dtype=np.int32, include_initial=True)))
    return pa.Array.from_buffers(stored_type, len(lengths), buffers, children=list(children))


def convert_children(
    values: pa.Array, stored_type: pa.DataType, convert: Callable[[pa.Array, pa.DataType], pa.Array]
) -> pa.Array:
    """Return `values` as `stored_type`, which has the same shape, with `convert(child, type)` as each child."""
    lengths, children = split_array(values)
    converted = list(map(convert, children, list_child_types(stored_type), strict=True))
    return build_array(stored_type, arrow.get_validity(values), lengths, converted)
