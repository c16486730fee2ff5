"""Read Parquet and Arrow files, which have their own types, as one table."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.common.identifiers import deduplicate_names, fold_identifier
from ptreedb.common.messages import format_list
from ptreedb.errors import LoadError
from ptreedb.ingest.arrow_encodings import decode_batch, get_decoded_type
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.files.discovery import SourceFile
from ptreedb.ingest.files.parquet import read_parquet
from ptreedb.ingest.overrides import cast_column, replace_null_markers, resolve_requested_types
from ptreedb.planes import widening

ARROW_FILE_MAGIC = b"ARROW1"
# The column in which pandas saves an unnamed index.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
# The types of a partition value, each with the spellings that it preserves.
PARTITION_TYPES: dict[pa.DataType, Callable[[str], bool]] = {
    pa.int64(): lambda text: str(int(text)) == text and -(2**63) <= int(text) < 2**63,
    pa.float64(): lambda text: repr(float(text)) in (text, f"{text}.0") and not text.isalpha(),
    pa.bool_(): lambda text: text in ("true", "false"),
    pa.date32(): lambda text: str(date.fromisoformat(text)) == text,
    pa.timestamp("us"): lambda text: bool(
        re.fullmatch(r"[\d-]{10}[ T][\d:]{8}(\.\d{1,6})?", text) and datetime.fromisoformat(text)
    ),
}


def read_columnar(files: Sequence[SourceFile], context: LoadContext) -> pa.RecordBatchReader:
    """Concatenate `files`, widening each column to a type that represents all of its values."""
    names: dict[str, str] = {}
    types: dict[str, dict[pa.DataType, str]] = {}  # For each column, its types and the first file with each.
    for file in files:
        with _open_file(file, context) as (schema, _):
            for field in schema:
                names.setdefault(fold_identifier(field.name), field.name)
                types.setdefault(fold_identifier(field.name), {}).setdefault(field.type, file.name)
    for name in dict.fromkeys(name for file in files for name in file.partition):
        if fold_identifier(name) not in names:
            texts = {text for file in files if (text := file.partition.get(name)) is not None}
            names[fold_identifier(name)] = name
            types[fold_identifier(name)] = {
                context.pinned_types.get(fold_identifier(name)) or _infer_partition_type(texts): ""
            }
    requested = {
        fold_identifier(name): type_
        for name, type_ in resolve_requested_types(context, names.values()).items()
    }
    fields = {
        key: pa.field(name, requested.get(key) or _choose_type(name, types[key], files, context))
        for key, name in names.items()
    }
    schema = pa.schema(fields.values())

    def read_batches() -> Iterator[pa.RecordBatch]:
        for file in files:
            partition = {
                fold_identifier(name): pa.nulls(1) if text is None else text_to_arrow([text])
                for name, text in file.partition.items()
            }
            with _open_file(file, context) as (file_schema, batches):
                keys = list(map(fold_identifier, file_schema.names))
                for batch in batches:
                    columns = {key: pa.repeat(value[0], len(batch)) for key, value in partition.items()}
                    columns |= zip(keys, batch.columns, strict=True)
                    arrays = [
                        _convert_column(columns.get(key), field, len(batch), context)
                        for key, field in fields.items()
                    ]
                    yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, read_batches())


def _convert_column(
    values: pa.Array | None, field: pa.Field, row_count: int, context: LoadContext
) -> pa.Array:
    if values is None:
        return pa.nulls(row_count, field.type)
    return (
        values
        if values.type == field.type
        else cast_column(replace_null_markers(values, context.options["nulls"]), field)
    )


def _infer_partition_type(texts: set[str]) -> pa.DataType:
    for type_, is_preserved in PARTITION_TYPES.items():
        with suppress(ValueError):
            if all(map(is_preserved, texts)):
                return type_
    return pa.string()


def _choose_type(
    name: str, types: dict[pa.DataType, str], files: Sequence[SourceFile], context: LoadContext
) -> pa.DataType:
    """Return a type that holds every value of a column. If `types` differ, this reads the files."""
    types = {type_: file_name for type_, file_name in types.items() if type_ != pa.null()}
    if len(types) <= 1:
        return next(iter(types), pa.null())
    candidates = widening.list_common_types(list(types))
    for file in files:
        with _open_file(file, context) as (schema, batches):
            keys = list(map(fold_identifier, schema.names))
            if fold_identifier(name) in keys and set(candidates) - {
                schema.types[index := keys.index(fold_identifier(name))]
            }:
                for batch in batches:
                    values = batch.column(index)
                    candidates = [
                        type_ for type_ in candidates if widening.cast_losslessly(values, type_) is not None
                    ]
    if candidates:
        return candidates[0]
    last, last_file = types.popitem()
    conflicts = format_list(f"{type_} in {file_name}" for type_, file_name in types.items())
    raise LoadError(
        f"Column {name!r} is {last} in {last_file}, but {conflicts}, and no type holds all of its values. "
        "Set its type in types, or load the files separately."
    )


@contextmanager
def _open_file(
    file: SourceFile, context: LoadContext
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Yield the schema and the batches of `file`, with distinct names and decoded types."""
    try:
        with pa.OSFile(str(file.path)) as stream:
            if file.format == "parquet":
                schema, batches = read_parquet(stream, file, context)
            else:
                schema, batches = _read_arrow(stream)
            decoded = pa.schema(
                zip(deduplicate_names(schema.names), map(get_decoded_type, schema), strict=True)
            )
            batches = (part for batch in batches for part in decode_batch(_validate_batch(batch), decoded))
            ranges = _get_range_indexes(schema, file)
            yield _restore_pandas_index(decoded, batches, ranges)
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:  # The last two are from metadata.
        cause = " ".join(str(error).split()).rstrip(".")
        if isinstance(error, pa.ArrowNotImplementedError) or re.search(
            "[Ll]ogical type|[Uu]nsupported", cause
        ):
            raise LoadError(
                f"{file.name} uses a feature that pyarrow does not support: {cause}. "
                "Rewrite it without the affected columns."
            ) from None
        raise LoadError(f"{file.name} is corrupt or truncated: {cause}. Copy it again.") from None


def _read_arrow(stream: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    is_file_format = stream.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    stream.seek(0)
    if is_file_format:
        reader = pa.ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)


def _validate_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Check offsets, dictionary indices and UTF-8, which Arrow's readers trust."""
    batch.validate()
    for column in batch.columns:
        if not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)):
            column.validate(full=True)
    return batch


def _get_range_indexes(schema: pa.Schema, file: SourceFile) -> dict[str, range]:
    """Return the named RangeIndex that pandas saved as metadata only, unless rows were since added or removed."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index.get("name") is not None and index["name"] not in schema.names
    }
    if not ranges:
        return {}
    with pa.OSFile(str(file.path)) as stream:
        is_parquet = file.format == "parquet"
        row_count = pq.read_metadata(stream).num_rows if is_parquet else sum(map(len, _read_arrow(stream)[1]))
    return {name: labels for name, labels in ranges.items() if len(labels) == row_count}


def _restore_pandas_index(
    schema: pa.Schema, batches: Iterator[pa.RecordBatch], ranges: dict[str, range]
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Add `ranges` as columns. Keep an unnamed index unless it is row numbers."""
    selected_fields = [
        field
        for field in schema
        if not (UNNAMED_INDEX.fullmatch(field.name) and pa.types.is_integer(field.type))
    ]
    fields = [
        field.with_name("index") if UNNAMED_INDEX.fullmatch(field.name) else field
        for field in selected_fields
    ]
    fields += [pa.field(name, pa.int64()) for name in ranges]
    names = deduplicate_names(field.name for field in fields)
    restored = pa.schema(field.with_name(name) for field, name in zip(fields, names, strict=True))

    def restore_batches() -> Iterator[pa.RecordBatch]:
        row_count = 0
        for batch in batches:
            row_indices = np.arange(row_count, row_count + len(batch))
            labels = [to_arrow(index.start + row_indices * index.step) for index in ranges.values()]
            yield pa.RecordBatch.from_arrays(
                [*(batch[field.name] for field in selected_fields), *labels], schema=restored
            )
            row_count += len(batch)

    return restored, restore_batches()
