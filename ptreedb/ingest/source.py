"""Dispatch a source to its reader, then normalize column names and apply the common options."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ptreedb.common.identifiers import UNPARSED_SUFFIX, deduplicate_names, fold_identifier
from ptreedb.common.messages import format_list
from ptreedb.common.options import check_options
from ptreedb.errors import LoadError
from ptreedb.ingest.arrow_encodings import decode_batch, get_decoded_type
from ptreedb.ingest.context import LoadContext, check_column_count
from ptreedb.ingest.objects import format_objects
from ptreedb.ingest.options import LOAD_OPTIONS
from ptreedb.ingest.overrides import apply_overrides
from ptreedb.planes.types import get_stored_type
from ptreedb.runtime.progress import Progress
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import get_load_settings, with_load_settings
lazy from ptreedb.ingest.databases import read_url
lazy from ptreedb.ingest.files import read_files
lazy from ptreedb.ingest.frames import read_frame

EMPTY_TARGET_KEY = b"ptreedb.is_empty"
URL_PATTERN = re.compile(r"\s*(jdbc:)?[a-z][\w+]+://", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A single-pass stream of rows, and notes on skipped or converted input, which grow as it is read.

    `new_columns` names the unparsed columns that the load added, which an append target may lack.
    """

    batches: pa.RecordBatchReader
    notes: list[str]
    new_columns: Sequence[str] = ()

    def convert_unsupported_columns(self, required_names: Iterable[str] = ()) -> pa.RecordBatchReader:
        """Convert the columns of unsupported types to text. Raise LoadError if one is in `required_names`."""
        required_names = set(map(fold_identifier, required_names))
        schema, unsupported = self.batches.schema, []
        for index, field in enumerate(self.batches.schema):
            try:
                get_stored_type(field.name, field.type)
            except LoadError:
                if fold_identifier(field.name) in required_names:
                    raise
                schema = schema.set(index, pa.field(field.name, pa.string()))
                unsupported.append(index)
        if not unsupported:
            return self.batches
        names = format_list(repr(schema.names[index]) for index in unsupported)
        self.notes.append(f"Converted {names} to text, because the type cannot be stored.")

        def convert_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
            for index in unsupported:
                batch = batch.set_column(index, schema.field(index), format_objects(batch[index].to_pylist()))
            return batch

        return pa.RecordBatchReader.from_batches(schema, map(convert_batch, self.batches))


@contextmanager
def open_reader(
    source: object, workers: ThreadPool, like: pa.Schema | None, options: Mapping[str, Any]
) -> Iterator[Source]:
    """Implement `open_source`. This module is imported lazily, because it imports pyarrow."""
    with ExitStack() as resources:
        context = LoadContext(check_options(LOAD_OPTIONS, options), workers, resources, Progress())
        context.stored_types = {
            fold_identifier(field.name): field.type
            for field in like or ()
            if field.type != pa.null() and not pa.types.is_nested(field.type)
        }
        context.pinned_types = {
            name: type_ for name, type_ in context.stored_types.items() if type_ == pa.string()
        }
        context.stored_settings = {
            fold_identifier(field.name): get_load_settings(field) for field in like or ()
        }
        context.has_stored_rows = like is not None and EMPTY_TARGET_KEY not in (like.metadata or {})
        resources.callback(context.progress.close)
        with _translate_system_errors():
            batches = _create_reader(source, context)
        if not batches.schema:
            raise LoadError("The source has no columns. Check that it contains a table.")
        check_column_count(len(batches.schema), "The source")
        batches = apply_overrides(_normalize_batches(batches, context), context)
        yield Source(_complete_schema(batches, like, context), context.notes, context.unparsed_names)


def _create_reader(source: object, context: LoadContext) -> pa.RecordBatchReader:
    if isinstance(source, str) and URL_PATTERN.match(source):
        return read_url(source.strip(), context)
    names: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if names and all(isinstance(name, str | os.PathLike) for name in names):
        if any(URL_PATTERN.match(str(name)) for name in names):
            raise LoadError(
                "A database URL cannot be combined with other sources. Load each separately with mode='append'."
            )
        return read_files(names, context)
    return read_frame(source, context)


def _normalize_batches(batches: pa.RecordBatchReader, context: LoadContext) -> pa.RecordBatchReader:
    """Deduplicate the column names, and decode dictionary, view and extension arrays."""
    names = deduplicate_names(batches.schema.names)
    if renamed := [
        f"{old!r} to {new!r}" for old, new in zip(batches.schema.names, names, strict=True) if old != new
    ]:
        context.notes.append(
            f"Renamed {format_list(renamed)}, because column names must be unique and nonempty."
        )
    schema = pa.schema(zip(names, map(get_decoded_type, batches.schema), strict=True))

    def decode_batches() -> Iterator[pa.RecordBatch]:
        row_count = 0
        with _translate_system_errors():
            for batch in batches:
                yield from decode_batch(batch, schema)
                row_count += len(batch)
                context.progress.update(f"Stored {row_count:,} rows", row_count, context.row_count)
        context.progress.close()

    return pa.RecordBatchReader.from_batches(schema, decode_batches())


def _complete_schema(
    batches: pa.RecordBatchReader, like: pa.Schema | None, context: LoadContext
) -> pa.RecordBatchReader:
    """Attach each column's load settings, and add as NULL the unparsed columns that only `like` has.

    The unparsed columns of `like` keep their order, so that an INSERT can match them by position.
    """
    fields = {fold_identifier(field.name): field for field in batches.schema}
    for key, settings in context.load_settings.items():
        if settings:
            fields[key] = with_load_settings(fields[key], settings)
    source_names = {key: field.name for key, field in fields.items()}
    stored_fields = {
        key: field
        for field in like or ()
        if (key := fold_identifier(field.name)).endswith(UNPARSED_SUFFIX) and field.type == pa.string()
    }
    added_fields = {key: fields.pop(key) for key in map(fold_identifier, context.unparsed_names)}
    for key, field in (stored_fields | added_fields).items():
        fields.setdefault(key, field)
    schema = pa.schema(fields.values())

    def complete_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = [
            batch[source_names[key]] if key in source_names else pa.nulls(len(batch), pa.string())
            for key in fields
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, map(complete_batch, batches))


@contextmanager
def _translate_system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        subject = f"{error.filename}" if error.filename else "The source or the temporary directory (TMPDIR)"
        raise LoadError(f"{subject} cannot be used: {error.strerror or error}.") from None
    except (pa.ArrowException, UnicodeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise LoadError(
            f"The source cannot be read as a table: {cause}. Convert or remove that value."
        ) from None
