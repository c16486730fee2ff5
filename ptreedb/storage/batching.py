"""Convert input batches of any size and Arrow layout into segment-sized tables of stored types."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import LoadError
from ptreedb.planes import types
from ptreedb.ptree.plane_format import LEAF_ROWS
from ptreedb.runtime.threads import ThreadPool

MAX_SEGMENT_ROWS = 16 * LEAF_ROWS
MAX_SEGMENT_BYTES = 128 << 20


def get_max_segment_bytes(workers: ThreadPool) -> int:
    """Return the maximum decoded size of a segment. Encoding needs several times that much memory."""
    return min(MAX_SEGMENT_BYTES, max(MAX_SEGMENT_BYTES // 8, workers.memory_limit // 8))


def get_stored_schema(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with its stored types. Raise LoadError if it cannot be stored."""
    if not len(schema):
        raise LoadError("The source has no columns. A table needs at least one.")
    names_by_key: dict[str, str] = {}
    for name in schema.names:
        if (key := fold_identifier(name)) in names_by_key:
            raise LoadError(
                f"The columns {names_by_key[key]!r} and {name!r} have the same name. Rename one with AS."
            )
        names_by_key[key] = name
    return pa.schema([(field.name, types.get_stored_type(field.name, field.type)) for field in schema])


def combine_chunks(values: pa.ChunkedArray) -> pa.Array:
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def split_into_segments(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, max_bytes: int
) -> Iterator[pa.Table]:
    pending: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    for part in _slice_batches(batches, schema, max_bytes):
        pending.append(part)
        row_count, byte_count = row_count + len(part), byte_count + part.nbytes
        if row_count >= MAX_SEGMENT_ROWS or byte_count >= max_bytes:
            table = pa.Table.from_batches(pending)
            split_index = min(MAX_SEGMENT_ROWS, row_count - row_count % LEAF_ROWS or row_count)
            pending = table.slice(split_index).to_batches()
            row_count, byte_count = row_count - split_index, sum(part.nbytes for part in pending)
            yield table.slice(0, split_index)
            del table
    if row_count:
        yield pa.Table.from_batches(pending)


def _slice_batches(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, max_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Yield slices of `batches`, cast to `schema`, each at most about a quarter of `max_bytes`."""
    for batch in batches:
        # `nbytes` of a dictionary-encoded batch can be far below its decoded size.
        max_rows = MAX_SEGMENT_ROWS if batch.schema == schema else min(MAX_SEGMENT_ROWS, LEAF_ROWS)
        row_count = max(1, min(max_rows, len(batch) * max_bytes // (4 * batch.nbytes + 1)))
        for start in range(0, len(batch), row_count):
            part = batch.slice(start, row_count)
            if part.schema != schema:
                part = pa.RecordBatch.from_arrays(
                    list(map(cast_to_stored_type, part.columns, schema, strict=True)), schema=schema
                )
            yield part


def cast_to_stored_type(values: pa.Array, field: pa.Field) -> pa.Array:
    if values.type == field.type:
        return values
    try:
        if pa.types.is_dictionary(values.type):
            return cast_to_stored_type(values.dictionary, field).take(values.indices)
        if pa.types.is_run_end_encoded(values.type):
            return cast_to_stored_type(pc.run_end_decode(values), field)
        return values.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise LoadError(
            f"Column {field.name!r} cannot be stored as {field.type}: {error}. Cast it first."
        ) from error
