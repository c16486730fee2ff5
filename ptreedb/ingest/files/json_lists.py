"""Convert JSON arrays to lists, where one Arrow type holds all of a column's arrays without changing a value.

Arrays pass through type inference as JSON text. Their type is inferred when they are parsed, and is applied last.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.json

from ptreedb.common.identifiers import fold_identifier
from ptreedb.ingest.files.json_structure import MAX_NESTED_KEYS

MAX_LIST_DEPTH = 8
MAX_INTEGER_DIGITS = 15  # A longer integer could be rounded if its list also has fractions.
# Over 17 significant digits, an exponent near the limits of float64, NaN or Infinity.
INEXACT_FLOAT = re.compile(rb"[1-9](?:\.?[0-9]){17}|[eE][-+]?0*(?:29[0-9]|[3-9][0-9]{2}|[1-9][0-9]{3})|[NI]")


def infer_json_type(values: Sequence[Any], depth: int = 0) -> pa.DataType | None:
    """Return the type that holds the parsed `values`, in which numbers are bytes, or None if there is none."""
    value_types = set(map(type, values)) - {NoneType}
    if len(value_types) > 1 or depth > MAX_LIST_DEPTH:
        return None
    if value_types == {bytes}:
        return _infer_number_type([value for value in values if value])
    if value_types == {list}:
        element_type = infer_json_type(list(chain.from_iterable(filter(None, values))), depth + 1)
        return None if element_type is None else pa.list_(element_type)
    if value_types == {dict}:
        records = [value for value in values if value is not None]
        keys = dict.fromkeys(chain.from_iterable(records))
        if len(keys) > MAX_NESTED_KEYS:
            return None
        fields = {key: infer_json_type([record.get(key) for record in records], depth + 1) for key in keys}
        return None if any(type_ is None for type_ in fields.values()) else pa.struct(fields)
    return {str: pa.string(), bool: pa.bool_()}.get(value_types.pop()) if value_types else pa.null()


def _infer_number_type(numbers: list[bytes]) -> pa.DataType | None:
    integers = [number for number in numbers if number.lstrip(b"-").isdigit()]
    if any(len(number.lstrip(b"-")) > MAX_INTEGER_DIGITS for number in integers):
        return None
    if len(integers) == len(numbers):
        return pa.int64()
    return None if INEXACT_FLOAT.search(b" ".join(numbers)) else pa.float64()


def merge_json_types(first: pa.DataType | None, second: pa.DataType | None) -> pa.DataType | None:
    """Return the type for the values of two results of `infer_json_type`."""
    if first is None or second is None:
        return None
    try:
        schemas = [pa.schema({"": first}), pa.schema({"": second})]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def has_valid_structs(type_: pa.DataType) -> bool:
    """Return whether SQL and Parquet accept each struct in `type_`: it has fields, with distinct names."""
    if pa.types.is_struct(type_):
        names = set(map(fold_identifier, type_.names)) - {""}
        if not 0 < len(names) == type_.num_fields <= MAX_NESTED_KEYS:
            return False
    return all(has_valid_structs(type_.field(index).type) for index in range(type_.num_fields))


def parse_list_columns(
    batches: pa.RecordBatchReader, list_types: Mapping[str, pa.DataType]
) -> pa.RecordBatchReader:
    """Parse each column of JSON text whose folded name is in `list_types`."""
    schema = pa.schema(
        field.with_type(list_types.get(fold_identifier(field.name), field.type)) for field in batches.schema
    )

    def parse_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays(
            list(map(_parse_lists, batch.columns, schema.types, strict=True)), schema=schema
        )

    return pa.RecordBatchReader.from_batches(schema, map(parse_batch, filter(len, batches)))


def _parse_lists(texts: pa.Array, type_: pa.DataType) -> pa.Array:
    if texts.type == type_:
        return texts
    lines = "".join(f'{{"value":{text or "null"}}}\n' for text in texts.to_pylist()).encode()
    table = pyarrow.json.read_json(
        pa.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
        pyarrow.json.ParseOptions(pa.schema({"value": type_})),
    )
    return table["value"].combine_chunks()
