"""Convert text to a typed table in two passes: profile every cell, then parse.

Between the passes the text is spilled to a temporary file, so the source is read once, in bounded memory.
A cell that does not parse is NULL, and its text is kept in an additional column, `<name>_unparsed`.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import get_validity, to_arrow, to_numpy
from ptreedb.common.identifiers import UNPARSED_SUFFIX, fold_identifier
from ptreedb.common.messages import format_count, format_list
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext, check_column_count, format_excerpt
from ptreedb.ingest.inference.hints import ColumnFormat, ColumnHints, FileHints
from ptreedb.ingest.inference.parsers import ColumnParser, PatternParser
from ptreedb.ingest.inference.patterns import PatternColumn, replace_empty_with_null
from ptreedb.ingest.inference.profile import ColumnProfile, parse_pattern
from ptreedb.ingest.inference.rules import choose_parsers
from ptreedb.ingest.inference.temporal import compile_date_format
from ptreedb.ingest.inference.vectors import parse_vectors
from ptreedb.ingest.overrides import mask_values, replace_null_markers, resolve_requested_types
from ptreedb.planes.vectors import is_vector_type

SPILL_MEMORY_BYTES = 48 << 20


@dataclass(frozen=True)
class SourceLocation:
    """The source of a batch: the noun for its rows, such as `line`, and its file name if there are several files."""

    row_noun: str
    file_suffix: str
    separator: str | None = None
    has_quoted_numbers: bool = False  # Whether a cell such as 1.234 is quoted, or is a text cell of a sheet.

    def format_line(self, line: int) -> str:
        return f"{self.row_noun} {line}{self.file_suffix}"


@dataclass(frozen=True)
class TextBatch:
    """Named text columns, with each row's line number. A column in `optional_names` is dropped if it is all NULL."""

    columns: dict[str, pa.StringArray]
    lines: np.ndarray
    location: SourceLocation
    optional_names: frozenset[str] = frozenset()


@dataclass
class _ColumnState:
    name: str
    profile: ColumnProfile
    is_required: bool = False
    parser: ColumnParser = field(init=False)
    unparsed_count: int = 0
    first_unparsed: str = ""


class _ParsedCells(NamedTuple):
    values: pa.Array
    is_unparsed: np.ndarray  # bool[n]: the cell is not a null marker, but its value is NULL.


class _SpilledBatch(NamedTuple):
    """`texts` has columns by name. The first, named '', has the line numbers."""

    texts: pa.RecordBatch
    location: SourceLocation


class _Spill:
    """Batches that are buffered for the second pass: the first in memory, and the others in a temporary file."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._resident_batches: list[_SpilledBatch] = []
        self._byte_count = 0
        self.locations: list[SourceLocation] = []
        self.row_count = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        return self._context.resources.enter_context(tempfile.TemporaryFile())

    def append_batch(self, batch: _SpilledBatch) -> None:
        self.locations.append(batch.location)
        self.row_count += len(batch.texts)
        self._byte_count += batch.texts.get_total_buffer_size()
        if self._byte_count <= SPILL_MEMORY_BYTES:
            self._resident_batches.append(batch)
            return
        with pa.ipc.new_stream(self._file, batch.texts.schema) as writer:
            writer.write_batch(batch.texts)

    def __iter__(self) -> Iterator[_SpilledBatch]:
        yield from self._resident_batches
        if locations := self.locations[len(self._resident_batches) :]:
            self._file.seek(0)
        for location in locations:
            (texts,) = pa.ipc.open_stream(self._file)
            yield _SpilledBatch(texts, location)


def infer_and_convert(batches: Iterator[TextBatch], context: LoadContext) -> pa.RecordBatchReader:
    """Consume `batches`, infer the column types, and return the typed rows. Columns are matched by name."""
    if context.options["date_format"]:
        compile_date_format(context.options["date_format"])  # Validate it before reading.
    spill = _Spill(context)
    with context.prefetch(batches) as prefetched:
        columns = _profile_columns(prefetched, spill, context)
    context.row_count = spill.row_count
    _assign_parsers(columns, spill.locations, context)
    context.notes += _build_parser_notes(columns)
    unparsed_names = _name_unparsed_columns(_find_unparsed_columns(columns, spill), columns)
    context.unparsed_names += unparsed_names.values()
    schema = pa.schema(
        [(column.name, column.parser.type) for column in columns]
        + [(name, pa.string()) for name in unparsed_names.values()]
    )

    def convert_batches() -> Iterator[pa.RecordBatch]:
        for batch in spill:
            results = context.workers.map(partial(_convert_column, batch), columns)
            arrays = [values for values, _ in results]
            for column, (_, is_unparsed) in zip(columns, results, strict=True):
                if column.name in unparsed_names:
                    arrays.append(mask_values(_get_texts(batch, column.name), is_unparsed))
                else:
                    assert not is_unparsed.any(), column.name
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)
        context.notes += _build_null_notes(columns, unparsed_names)

    return pa.RecordBatchReader.from_batches(
        schema, context.resources.enter_context(context.prefetch(convert_batches()))
    )


def _get_stored_format(name: str, context: LoadContext) -> ColumnFormat:
    return ColumnFormat.from_settings(context.stored_settings.get(fold_identifier(name), {}))


def _profile_columns(batches: Iterator[TextBatch], spill: _Spill, context: LoadContext) -> list[_ColumnState]:
    columns: dict[str, _ColumnState] = {}
    for batch in batches:
        texts = {}
        for name, cells in batch.columns.items():
            if fold_identifier(name) not in columns:
                date_format = context.options["date_format"] or _get_stored_format(name, context).date_format
                columns[fold_identifier(name)] = _ColumnState(name, ColumnProfile(date_format))
            column = columns[fold_identifier(name)]
            column.is_required |= name not in batch.optional_names or cells.null_count < len(cells)
            texts[column.name] = replace_null_markers(cells, context.options["nulls"])
        check_column_count(len(columns), "The source")
        context.workers.map(
            lambda item: columns[fold_identifier(item[0])].profile.add_cells(item[1]), texts.items()
        )
        arrays = [to_arrow(batch.lines), *texts.values()]
        spill.append_batch(_SpilledBatch(pa.RecordBatch.from_arrays(arrays, ["", *texts]), batch.location))
    return [column for column in columns.values() if column.is_required]


def _assign_parsers(
    columns: list[_ColumnState], locations: list[SourceLocation], context: LoadContext
) -> None:
    """Set the parser of each of `columns`, and record its format in `context.load_settings`."""
    overrides = resolve_requested_types(context, [column.name for column in columns])
    # An exported table has unparsed columns of its own.
    pinned_types = {fold_identifier(column.name + UNPARSED_SUFFIX): pa.string() for column in columns}
    pinned_types = {key: type_ for key, type_ in pinned_types.items() if key not in context.stored_types}
    pinned_types |= context.pinned_types

    def collect_hints(name: str) -> ColumnHints:
        key = fold_identifier(name)
        required_type = overrides.get(name, pinned_types.get(key))
        stored_type, stored_format = context.stored_types.get(key), _get_stored_format(name, context)
        has_stored_rows = context.has_stored_rows and stored_type not in (None, pa.string())
        return ColumnHints(
            name, required_type, name in overrides, stored_type, stored_format, has_stored_rows
        )

    file_hints = FileHints(
        locations[0].separator or "",
        any(location.has_quoted_numbers for location in locations),
        context.options["decimal"],
    )
    parsers = choose_parsers([(column.profile, collect_hints(column.name)) for column in columns], file_hints)
    for column, parser in zip(columns, parsers, strict=True):
        column.parser = parser
        context.load_settings[fold_identifier(column.name)] = parser.format.to_settings()


def _find_unparsed_columns(columns: list[_ColumnState], spill: _Spill) -> list[str]:
    """Return the names of the columns that have an unparsed cell. The schema needs them before the second pass."""
    candidates = [
        column
        for column in columns
        if isinstance(column.parser, PatternParser) and not column.parser.parses_all_cells
    ]
    pending, batches = candidates, iter(spill)
    while pending and (batch := next(batches, None)):
        pending = [column for column in pending if not _parse_column(batch, column).is_unparsed.any()]
    clean_names = {column.name for column in pending}
    return [column.name for column in candidates if column.name not in clean_names]


def _name_unparsed_columns(names: list[str], columns: list[_ColumnState]) -> dict[str, str]:
    """Map each of `names` to the name of its unparsed column, which differs from the names of `columns`."""
    used_keys = {fold_identifier(column.name) for column in columns}
    unparsed_names = {}
    for name in names:
        unparsed_name = name
        while fold_identifier(unparsed_name) in used_keys:
            unparsed_name += UNPARSED_SUFFIX
        used_keys.add(fold_identifier(unparsed_name))
        unparsed_names[name] = unparsed_name
    return unparsed_names


def _get_texts(batch: _SpilledBatch, name: str) -> pa.StringArray:
    """Return column `name` of `batch`, or NULLs if the file of that batch lacks it."""
    index = batch.texts.schema.get_field_index(name)
    return batch.texts.column(index) if index >= 0 else pa.nulls(len(batch.texts), pa.string())


def _parse_column(batch: _SpilledBatch, column: _ColumnState) -> _ParsedCells:
    texts, parser = _get_texts(batch, column.name), column.parser
    is_unparsed = np.zeros(len(texts), bool)
    try:
        if is_vector_type(parser.type):
            return _ParsedCells(parse_vectors(replace_empty_with_null(texts), parser.type), is_unparsed)
        if not isinstance(parser, PatternParser):
            is_text = parser.type == pa.string()
            return _ParsedCells(
                texts if is_text else replace_empty_with_null(texts).cast(parser.type), is_unparsed
            )
        cells = PatternColumn(texts)
        parsed_patterns = [parse_pattern(pattern, column.profile.date_format) for pattern in cells.patterns]
        values = parser.parse_cells(cells, parsed_patterns)
    except pa.ArrowInvalid as error:
        raise LoadError(
            f"Column {column.name!r} does not fit its type: {error}. Set a wider type in types."
        ) from None
    if parser.type != pa.null() and (is_valid := get_validity(values)) is not None:
        is_unparsed = ~is_valid & ~cells.broadcast_flags([parsed.is_missing for parsed in parsed_patterns])
    return _ParsedCells(values, is_unparsed)


def _convert_column(batch: _SpilledBatch, column: _ColumnState) -> _ParsedCells:
    """Parse `column` in `batch`, and record its unparsed cells for the notes."""
    result = _parse_column(batch, column)
    unparsed_rows = np.flatnonzero(result.is_unparsed)
    if len(unparsed_rows) and not column.unparsed_count:
        row = int(unparsed_rows[0])
        line = batch.location.format_line(to_numpy(batch.texts.column(0), np.int64)[row])
        column.first_unparsed = f"{format_excerpt(_get_texts(batch, column.name)[row].as_py())} in {line}"
    column.unparsed_count += len(unparsed_rows)
    return result


def _build_parser_notes(columns: list[_ColumnState]) -> list[str]:
    """Return one note for each distinct assumption, listing the columns to which it applies."""
    names_by_note: dict[str, list[str]] = {}
    for column in columns:
        if column.parser.note:
            names_by_note.setdefault(column.parser.note, []).append(repr(column.name))
    return [f"{_format_column_names(names)}: {note}" for note, names in names_by_note.items()]


def _build_null_notes(columns: list[_ColumnState], unparsed_names: dict[str, str]) -> list[str]:
    """Return the notes on the null markers and the unparsed cells of the typed columns."""
    notes, marked_names = [], []
    marker_counts: Counter[str] = Counter()
    for column in columns:
        if column.parser.type != pa.string() and (counts := column.profile.count_null_markers()):
            marker_counts.update(counts)
            marked_names.append(repr(column.name))
        if column.unparsed_count:
            notes.append(
                f"Column {column.name!r}: {format_count(column.unparsed_count, 'cell')} did not parse and became "
                f"NULL. Column {unparsed_names[column.name]!r} keeps the text. The first is {column.first_unparsed}."
            )
    if marker_counts:
        cells, markers = (
            format_count(marker_counts.total(), "cell"),
            format_list(map(repr, sorted(marker_counts))),
        )
        notes.insert(0, f"{_format_column_names(marked_names)}: {cells} marked {markers} read as NULL.")
    return notes


def _format_column_names(names: list[str]) -> str:
    return f"{'Columns' if len(names) > 1 else 'Column'} {format_list(names)}"
