"""A vectorized parser for the common layouts: JSON Lines, or one array of objects.

Arrow's JSON reader converts numbers, which loses digits. So each literal and each nested array is first rewritten
as a string that starts with LITERAL_MARKER, and Arrow reads only strings. For any other layout, and for invalid JSON,
the result is None, and `json_parser` reads the file or reports the error.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ptreedb.common.arrow import text_to_arrow, to_numpy
from ptreedb.ingest.context import MAX_COLUMNS, LoadContext
from ptreedb.ingest.files.json_lists import infer_json_type
from ptreedb.ingest.files.json_parser import DECODER, format_json
from ptreedb.ingest.files.json_structure import KeyPath, Structure, iterate_key_paths, merge_structure
from ptreedb.ingest.inference.patterns import build_string_array, get_string_buffers
from ptreedb.ingest.overrides import mask_values

CHUNK_CHARACTERS = 1 << 21
MAX_CELLS_PER_CHUNK = 1 << 24
SAMPLE_RECORDS = 64
LITERAL_MARKER = 0x7F  # DEL, which JSON allows in a string. A file that contains it is not read here.
QUOTE, BACKSLASH, OPENING_BRACE, LINE_FEED, SPACE, NULL_START = b'"\\{\n n'
KINDS_BY_FIRST_CHARACTER = {"t": "boolean", "f": "boolean", "[": "container"}
WHITESPACE = b" \t\r\n"
_IS_LITERAL_BYTE = bytes(chr(byte).isalnum() or byte in b"+-." for byte in range(256))
_VALID_CELL = (
    r"^(?:$|[^\x7f]|\x7f\[|"
    r"\x7f(?:-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|NaN|-?Infinity)$)"
)


class JsonCells(NamedTuple):
    """A batch of one column: the text of each value, a copy with NULL for each unquoted one, and the kinds of those."""

    texts: pa.StringArray
    strings: pa.StringArray
    literal_kinds: set[str]
    list_type: pa.DataType | None = None
    """The type of the values, if they are arrays that a list can hold."""


@dataclass(frozen=True)
class BulkTable:
    """Parsed records, spilled to `path` as one Arrow stream per chunk. `chunk_columns` describes each chunk."""

    path: Path
    chunk_columns: list[dict[KeyPath, pa.DataType | None]]  # The values are `JsonCells.list_type`.
    row_count: int

    @property
    def key_paths(self) -> list[KeyPath]:
        return list(self.chunk_columns[-1])

    def iterate_batches(self) -> Iterator[list[JsonCells]]:
        """Yield the cells of each chunk, in the order of `key_paths`."""
        with self.path.open("rb") as spill:
            for list_types in self.chunk_columns:
                (batch,) = pa.ipc.open_stream(spill)
                columns = dict(zip(list_types, batch.columns, strict=True))
                nulls = pa.nulls(len(batch), pa.string())
                yield [
                    _remove_markers(columns.get(path, nulls), list_types.get(path)) for path in self.key_paths
                ]


class _UnsupportedLayoutError(Exception):
    pass


def parse_in_bulk(text: TextIO, file_size: int, context: LoadContext) -> BulkTable | None:
    """Parse all records of `text`, or return None if the general parser is required."""
    structure: Structure = {}
    chunk_columns, row_count = [], 0
    populated_paths: set[KeyPath] = set()
    path = context.make_temporary_path()
    try:
        with path.open("wb") as spill:
            for chunk in _read_chunks(text):
                columns = _parse_chunk(chunk, structure)
                arrays, list_types = zip(*map(_format_arrays, columns.values()), strict=True)
                batch = pa.RecordBatch.from_arrays(list(arrays), [""] * len(arrays))
                with pa.ipc.new_stream(spill, batch.schema) as writer:
                    writer.write_batch(batch)
                chunk_columns.append(dict(zip(columns, list_types, strict=True)))
                populated_paths.update(key for key, cells in columns.items() if cells.null_count < len(cells))
                row_count += len(batch)
                context.progress.update("Reading", text.buffer.tell(), file_size)
    except _UnsupportedLayoutError, pa.ArrowInvalid, JSONDecodeError:
        return None
    # One object may be a document that contains tables. A key with both objects and scalars is JSON text.
    if row_count < 2 or not populated_paths.issubset(chunk_columns[-1]):
        return None
    return BulkTable(path, chunk_columns, row_count)


class _Chunk(NamedTuple):
    """Complete records: `original[starts[i]:ends[i]]` is record i. In `rewritten`, the literals are quoted."""

    original: bytes
    starts: np.ndarray
    ends: np.ndarray
    rewritten: np.ndarray


def _read_chunks(text: TextIO) -> Iterator[_Chunk]:
    remainder, is_array, is_first = b"", False, True
    while block := text.read(CHUNK_CHARACTERS):
        original = remainder + (block.removeprefix("\ufeff") if is_first else block).encode()
        if LITERAL_MARKER in original or (b"\\" in original and re.search(rb"\\u007[fF]", original)):
            raise _UnsupportedLayoutError
        is_array |= is_first and original.lstrip(WHITESPACE).startswith(b"[")
        is_unquoted = _find_unquoted_bytes(original)
        starts, ends = _find_containers(np.frombuffer(original, np.uint8), is_unquoted, b"{}")
        if not len(ends):
            remainder = original
            if len(remainder) > CHUNK_CHARACTERS:
                raise _UnsupportedLayoutError
            continue
        data = np.frombuffer(original, np.uint8, ends[-1]).copy()
        is_gap = _alternate_flags(np.column_stack([starts, ends]).ravel(), len(data))
        is_gap[starts] = True
        # Between the records, only whitespace and the punctuation of one array are valid.
        delimiters = (
            (b"[{" if is_first else b",{") + b",{" * (len(starts) - 1) if is_array else b"{" * len(starts)
        )
        if data[is_gap].tobytes().translate(None, WHITESPACE) != delimiters:
            raise _UnsupportedLayoutError
        data[is_gap] = LINE_FEED
        data[starts] = OPENING_BRACE
        yield _Chunk(original, starts, ends, _quote_literals(data, is_unquoted[: len(data)]))
        remainder, is_first = original[ends[-1] :], False
    if remainder.strip(WHITESPACE) != (b"]" if is_array else b""):
        raise _UnsupportedLayoutError


def _alternate_flags(boundaries: np.ndarray, length: int) -> np.ndarray:
    """Return bool[length] that starts as true, and flips at each of the ascending `boundaries`."""
    run_lengths = np.diff(boundaries, prepend=0, append=length)
    return np.repeat(np.arange(len(run_lengths)) % 2 == 0, run_lengths)


def _find_unquoted_bytes(text: bytes) -> np.ndarray:
    """Return whether each byte is outside of the strings: bool[len(text)]."""
    unescaped = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
    return _alternate_flags(np.flatnonzero(np.frombuffer(unescaped, np.uint8) == QUOTE), len(text))


def _find_containers(
    data: np.ndarray, is_unquoted: np.ndarray, brackets: bytes
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end offsets of the complete outermost pairs of `brackets` in `data` (uint8[])."""
    opening, closing = brackets
    offsets = np.flatnonzero(((data == opening) | (data == closing)) & is_unquoted)
    is_opening = data[offsets] == opening
    depths = np.cumsum(np.where(is_opening, 1, -1))
    if (depths < 0).any():
        raise _UnsupportedLayoutError
    ends = offsets[depths == 0] + 1
    return offsets[is_opening & (depths == 1)][: len(ends)], ends


def _quote_literals(data: np.ndarray, is_unquoted: np.ndarray) -> np.ndarray:
    """Return `data` (uint8[]) with each array, and each other literal but null, in quotes after LITERAL_MARKER."""
    is_literal = np.frombuffer(data.tobytes().translate(_IS_LITERAL_BYTE), bool) & is_unquoted
    array_starts, array_ends = _find_containers(data, is_unquoted, b"[]")
    escapes = np.empty(0, np.intp)
    if len(array_starts):
        is_in_array = ~_alternate_flags(np.column_stack([array_starts, array_ends]).ravel(), len(data))
        is_literal &= ~is_in_array
        escapes = np.flatnonzero(is_in_array & ((data == QUOTE) | (data == BACKSLASH)))
        controls = np.flatnonzero(is_in_array & is_unquoted & (data < SPACE))
        data[controls[np.isin(data[controls], list(WHITESPACE))]] = SPACE
    starts, ends = (np.flatnonzero(is_literal[1:] != is_literal[:-1]) + 1).reshape(-1, 2).T
    is_value = data[starts] != NULL_START
    starts, ends = (
        np.concatenate([starts[is_value], array_starts]),
        np.concatenate([ends[is_value], array_ends]),
    )
    offsets = np.concatenate([np.column_stack([starts, starts, ends]).ravel(), escapes])
    insertions = bytes([QUOTE, LITERAL_MARKER, QUOTE]) * len(starts) + bytes([BACKSLASH]) * len(escapes)
    return np.insert(data, offsets, np.frombuffer(insertions, np.uint8))


def _parse_chunk(chunk: _Chunk, structure: Structure) -> dict[KeyPath, pa.StringArray]:
    """Return the columns of `chunk`, and add its keys to `structure`. The first records usually have all keys."""
    try:
        return _read_columns(chunk, structure, SAMPLE_RECORDS)
    except pa.ArrowInvalid:
        return _read_columns(chunk, structure, len(chunk.starts))


def _read_columns(chunk: _Chunk, structure: Structure, sample_count: int) -> dict[KeyPath, pa.StringArray]:
    spans = zip(chunk.starts[:sample_count].tolist(), chunk.ends[:sample_count].tolist(), strict=True)
    merge_structure(structure, [DECODER.decode(chunk.original[start:end].decode()) for start, end in spans])
    paths = list(iterate_key_paths(structure))
    if not 0 < len(paths) <= min(MAX_COLUMNS, MAX_CELLS_PER_CHUNK // len(chunk.starts)):
        raise _UnsupportedLayoutError
    table = pyarrow.json.read_json(
        pa.BufferReader(pa.py_buffer(chunk.rewritten)),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk.rewritten) + 1),
        pyarrow.json.ParseOptions(pa.schema(_build_fields(structure)), unexpected_field_behavior="error"),
    )
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    columns = [column.combine_chunks() for column in table.columns]
    for cells in columns:
        cells.validate(full=True)  # An unpaired surrogate escape is invalid UTF-8.
        if pc.match_substring_regex(cells, _VALID_CELL).false_count:
            raise _UnsupportedLayoutError
    return dict(zip(paths, columns, strict=True))


def _build_fields(structure: Structure) -> list[pa.Field]:
    return [
        pa.field(
            key, pa.struct(_build_fields(nested)) if nested and isinstance(nested, dict) else pa.string()
        )
        for key, nested in structure.items()
    ]


def _format_arrays(cells: pa.StringArray) -> tuple[pa.StringArray, pa.DataType | None]:
    """Return `cells` with each array as compact JSON, and their list type if all values are arrays."""
    marker = chr(LITERAL_MARKER)
    is_array = pc.starts_with(cells, marker + "[")
    if not is_array.true_count:
        return cells, None
    encoded = cells.filter(is_array).dictionary_encode()
    arrays = [DECODER.decode(text[1:]) for text in encoded.dictionary.to_pylist()]
    texts = text_to_arrow([marker + format_json(array) for array in arrays]).take(encoded.indices)
    return pc.replace_with_mask(cells, is_array, texts), None if is_array.false_count else infer_json_type(
        arrays
    )


def _remove_markers(cells: pa.StringArray, list_type: pa.DataType | None) -> JsonCells:
    offsets, data = get_string_buffers(cells)
    markers = np.flatnonzero(data == LITERAL_MARKER)
    if not len(markers):
        return JsonCells(cells, cells, set())
    is_literal = (offsets[1:] > offsets[:-1]) & (data.take(offsets[:-1], mode="clip") == LITERAL_MARKER)
    first_bytes = np.flatnonzero(np.bincount(data[markers + 1])).tolist()
    kinds = {KINDS_BY_FIRST_CHARACTER.get(chr(byte), "number") for byte in first_bytes}
    offsets = offsets - np.concatenate([[0], np.cumsum(is_literal)]).astype(np.int32)
    texts = build_string_array(offsets, data[data != LITERAL_MARKER], to_numpy(cells.is_valid(), bool))
    return JsonCells(texts, mask_values(cells, ~is_literal), kinds, list_type)
