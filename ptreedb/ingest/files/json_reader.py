"""JSON and JSON Lines: each object is a row, and nested keys become columns such as `address.city`.

Values are passed on as text, with the digits that the file has, and typed as a delimited file's are.
`json_types` restricts that typing for quoted strings.
"""

from collections.abc import Iterable, Iterator
from itertools import batched
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ptreedb.common.arrow import text_to_arrow
from ptreedb.common.identifiers import deduplicate_names, fold_identifier
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext, check_column_count, format_excerpt
from ptreedb.ingest.files.discovery import SourceFile
from ptreedb.ingest.files.encoding import open_text
from ptreedb.ingest.files.json_arrays import locate_records
from ptreedb.ingest.files.json_bulk import JsonCells, parse_in_bulk
from ptreedb.ingest.files.json_lists import (
    has_valid_structs,
    infer_json_type,
    merge_json_types,
    parse_list_columns,
)
from ptreedb.ingest.files.json_parser import MAX_DEPTH, JsonParser, format_json
from ptreedb.ingest.files.json_structure import (
    KeyPath,
    Structure,
    iterate_columns,
    iterate_key_paths,
    merge_structure,
)
from ptreedb.ingest.files.json_types import JsonColumnProfile
from ptreedb.ingest.inference.convert import SourceLocation, TextBatch
from ptreedb.ingest.inference.patterns import build_string_array, get_string_buffers
from ptreedb.ingest.overrides import is_type_declared, is_type_requested, mask_values, pin_text_type

MIN_BULK_BYTES = 1 << 16
BATCH_BYTES = 1 << 22
STRUCTURE_BATCH_ROWS = 64
LITERAL_KINDS = {bytes: "number", bool: "boolean"}


class JsonReader:
    """Reads the JSON files of one load, whose columns are typed together."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._profiles: dict[str, tuple[str, JsonColumnProfile]] = {}
        self._list_types: dict[str, pa.DataType | None] = {}

    def read_batches(self, file: SourceFile) -> Iterator[TextBatch]:
        """Yield the records of `file` as columns of text."""
        try:
            key_paths, batches, row_count = self._parse_file(file)
            names = deduplicate_names(map(".".join, key_paths))
            check_column_count(len(names), file.name)
            start = 0
            for columns in batches:
                texts = {
                    name: self._add_cells(name, cells) for name, cells in zip(names, columns, strict=True)
                }
                lines = np.arange(len(texts[names[0]])) + start + 1
                yield TextBatch(texts, lines, SourceLocation("record", file.location_suffix))
                start += len(lines)
                self._context.progress.update("Splitting", start, row_count)
        except RecursionError:
            raise LoadError(
                f"{file.name} is nested over {MAX_DEPTH} levels deep. Flatten it first."
            ) from None
        except UnicodeEncodeError as error:
            raise LoadError(
                f"{file.name} has an unpaired surrogate escape in {format_excerpt(error.object)}. Correct or remove it."
            ) from None

    def pin_string_types(self) -> None:
        """Exempt from type inference each column whose strings it would change. Call after the last file."""
        for name, profile in self._profiles.values():
            type_ = profile.get_required_type()
            if type_ == pa.string():
                pin_text_type(name, profile.describe_inexact_conversion(), self._context)
            elif type_ is not None and not is_type_declared(name, self._context):
                self._context.pinned_types[fold_identifier(name)] = type_

    def convert_arrays(self, batches: pa.RecordBatchReader) -> pa.RecordBatchReader:
        """Convert the columns of arrays in the typed `batches` from JSON text to lists, unless they have a type."""
        list_types = {
            key: type_
            for key, type_ in self._list_types.items()
            if type_ is not None and has_valid_structs(type_) and not is_type_requested(key, self._context)
        }
        return parse_list_columns(batches, list_types) if list_types else batches

    def _parse_file(self, file: SourceFile) -> tuple[list[KeyPath], Iterator[Iterable[JsonCells]], int]:
        """Return the path of each column, the batches of their cells, and the row count."""
        context, file_size = self._context, file.path.stat().st_size
        with open_text(file, context) as text:
            if file_size >= MIN_BULK_BYTES and context.options["json_path"] is None:
                if bulk := parse_in_bulk(text, file_size, context):
                    return bulk.key_paths, bulk.iterate_batches(), bulk.row_count
                text.seek(0)
            documents = JsonParser(text, file, context).parse_documents()
        table = locate_records(documents, context.options["json_path"], file.name, context.notes)
        structure: Structure = {}
        for records in batched(table.iterate_records(), STRUCTURE_BATCH_ROWS, strict=False):
            merge_structure(structure, records)
            check_column_count(len(structure), file.name)
        if not structure:
            raise LoadError(
                f"{file.name} contains no records. Expected an array of objects, or one object per line."
            )
        key_paths = list(iterate_key_paths(structure))
        batch_rows = BATCH_BYTES * table.row_count // max(file_size, table.row_count * len(key_paths))
        batches = (
            map(_format_values, iterate_columns(records, structure))
            for records in batched(table.iterate_records(), max(1, batch_rows), strict=False)
        )
        return key_paths, batches, table.row_count

    def _add_cells(self, name: str, cells: JsonCells) -> pa.StringArray:
        """Add `cells` to the profile of column `name`, and return their text for type inference."""
        options = self._context.options
        _, profile = self._profiles.setdefault(fold_identifier(name), (name, JsonColumnProfile(options)))
        profile.add_values(cells.strings, cells.literal_kinds)
        if cells.texts.null_count < len(cells.texts):
            key = fold_identifier(name)
            self._list_types[key] = merge_json_types(self._list_types.get(key, pa.null()), cells.list_type)
        if options["decimal"] != "," or "number" not in cells.literal_kinds:
            return cells.texts
        # A literal always has a point.
        is_number = pc.and_(cells.strings.is_null(), pc.match_substring_regex(cells.texts, "^[-0-9]"))
        return pc.if_else(is_number, pc.replace_substring(cells.texts, ".", ","), cells.texts)


def _format_values(values: list[Any]) -> JsonCells:
    """Convert the parsed `values` of one column to text."""
    value_types = set(map(type, values)) - {NoneType}
    if value_types <= {bytes}:
        texts = [value.decode() if value else "" for value in values]
    else:
        texts = [
            value if type(value) is str else "" if value is None else format_json(value) for value in values
        ]
    cells = text_to_arrow(texts)
    if None in values:
        cells = build_string_array(
            *get_string_buffers(cells), np.array([value is not None for value in values])
        )
    if value_types == {str}:
        return JsonCells(cells, cells, set())
    strings = mask_values(cells, np.array([type(value) is str for value in values]))
    literal_kinds = {LITERAL_KINDS.get(type_, "container") for type_ in value_types - {str}}
    return JsonCells(
        cells, strings, literal_kinds, infer_json_type(values) if value_types == {list} else None
    )
