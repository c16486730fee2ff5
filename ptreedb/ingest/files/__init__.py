"""Read one or more files as a single table.

discovery    paths and glob patterns -> seekable files of known formats
datasets     dataset directory conventions
columnar     Parquet (through `parquet`) and Arrow
encoding     bytes -> text
csv_reader   text -> cells, using `csv_dialect` and `csv_parser`
workbook     worksheet -> cells
json_reader  JSON -> cells, using the other `json_` modules
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.files.discovery import SourceFile, find_files
from ptreedb.ingest.inference.convert import TextBatch, infer_and_convert
lazy from ptreedb.ingest.databases import read_database
lazy from ptreedb.ingest.files.columnar import read_columnar
lazy from ptreedb.ingest.files.csv_reader import open_csv_grid
lazy from ptreedb.ingest.files.json_reader import JsonReader
lazy from ptreedb.ingest.files.workbook import read_workbook
lazy from ptreedb.ingest.layout.body import read_data_rows

TYPING_OPTIONS = ("decimal", "date_format")
LAYOUT_OPTIONS = ("table_number", "skip", "header", "skip_footer", *TYPING_OPTIONS)
TEXT_FORMATS = {
    "delimited": ("separator", "quote", "encoding", *LAYOUT_OPTIONS),
    "workbook": ("sheet", *LAYOUT_OPTIONS),
    "json": ("encoding", "json_path", *TYPING_OPTIONS),
}


def read_files(paths: Sequence[str | os.PathLike[str]], context: LoadContext) -> pa.RecordBatchReader:
    """Concatenate the files that `paths` name or match. Columns are matched by name."""
    files = find_files(paths, context)
    formats = sorted({file.format for file in files})
    if set(formats) <= TEXT_FORMATS.keys():
        context.check_allowed_options(
            files[0].name, *dict.fromkeys(name for format_ in formats for name in TEXT_FORMATS[format_])
        )
        json_reader = JsonReader(context) if "json" in formats else None
        batches = infer_and_convert(_read_text_batches(files, json_reader, context), context)
        return json_reader.convert_arrays(batches) if json_reader and len(formats) == 1 else batches
    if set(formats) <= {"parquet", "arrow"}:
        context.check_allowed_options(files[0].name)
        return read_columnar(files, context)
    if len(files) > 1:
        raise LoadError(
            f"Files of {' and '.join(formats)} cannot be loaded as one table. Load each separately with mode='append'."
        )
    return read_database(files[0].format, files[0].path, context)


def _add_partition_columns(batch: TextBatch, file: SourceFile) -> TextBatch:
    existing_names = set(map(fold_identifier, batch.columns))
    added = {
        name: pa.repeat(pa.scalar(value, pa.string()), len(batch.lines))
        for name, value in file.partition.items()
        if fold_identifier(name) not in existing_names
    }
    return replace(batch, columns=batch.columns | added)


def _read_text_batches(
    files: Sequence[SourceFile], json_reader: JsonReader | None, context: LoadContext
) -> Iterator[TextBatch]:
    for file in files:
        if json_reader and file.format == "json":
            batches = json_reader.read_batches(file)
        elif file.format == "workbook":
            batches = read_workbook(file, context)
        else:
            batches = read_data_rows(open_csv_grid(file, context), context)
        yield from (_add_partition_columns(batch, file) for batch in batches)
    if json_reader:
        json_reader.pin_string_types()
