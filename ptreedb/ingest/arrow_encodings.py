"""Decode Arrow's physical encodings: dictionaries, views, run ends and extension types."""

import json
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common.arrow import get_validity, to_arrow, to_numpy
from ptreedb.common.messages import make_missing_extra_error
from ptreedb.errors import LoadError
from ptreedb.planes import nested
from ptreedb.planes.types import get_stored_type

MAX_TEXT_BYTES = 1 << 26  # Of one decoded column of a batch; far below the 2 GB that a string array can hold.


def get_decoded_type(field: pa.Field) -> pa.DataType:
    """Return the stored type of a field, or its own type if it cannot be stored."""
    if frequency := _get_period_frequency(field):
        if frequency.endswith(("h", "min", "s")):
            return pa.timestamp("ns" if frequency.endswith("ns") else "us")
        return pa.date32()
    if pa.types.is_dictionary(field.type) or pa.types.is_run_end_encoded(field.type):
        return get_decoded_type(field.with_type(field.type.value_type))
    if isinstance(field.type, pa.UuidType | pa.JsonType):
        return pa.string()
    if isinstance(field.type, pa.Bool8Type):
        return pa.bool_()
    if isinstance(field.type, pa.BaseExtensionType) and not isinstance(field.type, pa.OpaqueType):
        return get_decoded_type(field.with_type(field.type.storage_type))
    if nested.is_container(field.type):
        return nested.convert_child_types(field.type, get_decoded_type)
    with suppress(LoadError):
        return get_stored_type(field.name, field.type)
    return field.type


def decode_batch(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield `batch` in the types of `schema`, from `get_decoded_type`, split until its text fits."""
    columns = list(map(_expand_layout, batch.columns))
    if len(batch) > 1 and max(map(_count_text_bytes, columns), default=0) > MAX_TEXT_BYTES:
        fields = [field.with_type(column.type) for field, column in zip(batch.schema, columns, strict=True)]
        batch = pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))
        yield from decode_batch(batch[: len(batch) // 2], schema)
        yield from decode_batch(batch[len(batch) // 2 :], schema)
    else:
        arrays = map(_decode_array, columns, batch.schema, schema.types, strict=True)
        yield pa.RecordBatch.from_arrays(list(arrays), schema=schema)


def _expand_layout(values: pa.Array) -> pa.Array:
    """Replace the layouts for which Arrow lacks `take` and `binary_length`."""
    if pa.types.is_string_view(values.type):
        return values.cast(pa.large_string())
    if pa.types.is_run_end_encoded(values.type):
        run_indices = np.searchsorted(
            to_numpy(values.run_ends.cast(pa.int64()), np.int64),
            np.arange(len(values)) + values.offset,
            "right",
        )
        return pa.DictionaryArray.from_arrays(to_arrow(run_indices), _expand_layout(values.values))
    if pa.types.is_dictionary(values.type) and pa.types.is_string_view(values.type.value_type):
        return pa.DictionaryArray.from_arrays(values.indices, _expand_layout(values.dictionary))
    return values


def _count_text_bytes(values: pa.Array) -> int:
    if pa.types.is_large_string(values.type):
        return values.nbytes
    if pa.types.is_dictionary(values.type) and values.type.value_type in (pa.string(), pa.large_string()):
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    return 0


def _decode_array(values: pa.Array, field: pa.Field, type_: pa.DataType) -> pa.Array:
    if values.type == type_:
        return values
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if frequency := _get_period_frequency(field.with_type(values.type)):
        ordinals = getattr(values, "storage", values)
        is_valid = get_validity(ordinals)
        starts = _compute_period_starts(
            to_numpy(ordinals, np.int64) * (1 if is_valid is None else is_valid), frequency
        )
        return to_arrow(starts.view(np.int64), is_valid, pa.from_numpy_dtype(starts.dtype)).cast(type_)
    if isinstance(values.type, pa.UuidType):
        return pa.array([value and str(value) for value in values.to_pylist()], type_)
    if isinstance(values.type, pa.BaseExtensionType):
        return _decode_child(values.storage, type_)
    if nested.is_container(values.type):
        return nested.convert_children(values, type_, _decode_child)
    return values.cast(type_)


def _decode_child(values: pa.Array, type_: pa.DataType) -> pa.Array:
    return _decode_array(_expand_layout(values), pa.field("", values.type), type_)


def _get_period_frequency(field: pa.Field) -> str | None:
    """Return the frequency of a pandas Period column. Until pandas is imported, only metadata marks one."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return field.type.freq
    if field.metadata and field.metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]
    return None


def _compute_period_starts(ordinals: np.ndarray, frequency: str) -> np.ndarray:
    try:
        import pandas as pd
    except ImportError:
        raise make_missing_extra_error("pandas", "pandas") from None
    try:
        return pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).start_time.to_numpy()
    except (ValueError, OverflowError) as error:
        raise LoadError(
            f"Periods of frequency {frequency!r} cannot be read: {error}. Convert them with to_timestamp()."
        ) from None
