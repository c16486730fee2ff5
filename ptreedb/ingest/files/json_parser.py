"""A JSON parser that keeps the digits of each number and reads arrays larger than memory.

The standard library decodes every value that fits in the buffer. A larger container is parsed item by item, and
the items of such an array are spilled to a temporary file. A number is returned as the `bytes` of its literal,
which distinguishes it from a string.
"""

import json
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ptreedb.common.identifiers import deduplicate_names
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.files.discovery import SourceFile

BUFFER_CHARACTERS = 1 << 20
MAX_STRING_CHARACTERS = 64 << 20
MAX_DEPTH = 200
_TOKEN_START = re.compile(r"[^ \t\r\n]")


@dataclass(frozen=True)
class SpilledArray:
    """A JSON array whose items are pickled in the file at `path`, in `chunk_count` lists."""

    path: Path
    chunk_count: int
    length: int
    item_types: frozenset[type]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        with self.path.open("rb") as spill:
            for _ in range(self.chunk_count):
                yield from pickle.load(spill)


Array = list | SpilledArray


def get_item_types(array: Array) -> frozenset[type]:
    """Return the types of the items that are not null, with `list` for both kinds of array."""
    types = array.item_types if isinstance(array, SpilledArray) else set(map(type, array))
    return frozenset(list if type_ is SpilledArray else type_ for type_ in types) - {type(None)}


def check_depth(depth: int) -> None:
    """Raise the error that the interpreter raises for deeper input, so that one handler reports both."""
    if depth > MAX_DEPTH:
        raise RecursionError


def format_json(value: Any, depth: int = 0) -> str:
    """Return a parsed value as compact JSON."""
    check_depth(depth)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return json.encoder.encode_basestring(value)
    if isinstance(value, Array):
        return "[" + ",".join([format_json(item, depth + 1) for item in value]) + "]"
    if isinstance(value, dict):
        members = [f"{format_json(key)}:{format_json(item, depth + 1)}" for key, item in value.items()]
        return "{" + ",".join(members) + "}"
    return json.dumps(value)


def _build_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the members as a dict. A duplicate key gets a suffix, so that its value is kept."""
    result = dict(members)
    if len(result) == len(members):
        return result
    return dict(
        zip(deduplicate_names(key for key, _ in members), (value for _, value in members), strict=True)
    )


DECODER = json.JSONDecoder(
    parse_float=str.encode, parse_int=str.encode, parse_constant=str.encode, object_pairs_hook=_build_object
)


class JsonParser:
    """A cursor over the text of `file`."""

    def __init__(self, text: TextIO, file: SourceFile, context: LoadContext) -> None:
        self._text, self._file, self._context = text, file, context
        self._buffer = text.read(1).removeprefix("\ufeff")
        self._index = 0
        self._offset = 0  # Characters before the buffer.
        self._line = 1  # Line number at the start of the buffer.
        self._is_exhausted = False

    def parse_documents(self) -> SpilledArray:
        """Return the top-level values: one for a JSON file, one per line for JSON Lines."""
        return self._spill_items(self._parse_value(0) for _ in iter(self._peek_token, ""))

    def _fill_buffer(self, size: int) -> None:
        self._line += self._buffer.count("\n", 0, self._index)
        self._offset += self._index
        chunk = self._text.read(size)
        self._buffer, self._index, self._is_exhausted = self._buffer[self._index :] + chunk, 0, not chunk
        self._context.progress.update("Reading", self._text.buffer.tell(), self._file.path.stat().st_size)

    def _peek_token(self) -> str:
        """Skip whitespace and return the next character, or '' at the end. Keep a full buffer after it."""
        while True:
            match = _TOKEN_START.search(self._buffer, self._index)
            self._index = match.start() if match else len(self._buffer)
            if self._is_exhausted or len(self._buffer) - self._index >= BUFFER_CHARACTERS:
                return match[0] if match else ""
            self._fill_buffer(BUFFER_CHARACTERS)

    def _consume_token(self, expected: str) -> str:
        token = self._peek_token()
        if not token or token not in expected:
            raise self._build_error(f"Expecting {' or '.join(map(repr, expected))}")
        self._index += 1
        return token

    def _parse_value(self, depth: int) -> Any:
        check_depth(depth)
        while True:
            token = self._peek_token()
            try:
                value, self._index = DECODER.raw_decode(self._buffer, self._index)
                return value
            except json.JSONDecodeError as error:
                cause = error.msg.removesuffix(" at")
            # The value is invalid or extends past the buffer. Parsing its items determines which.
            if token == "[":
                return self._spill_items(self._parse_value(depth + 1) for _ in self._iterate_items("[", "]"))
            if token == "{":
                return _build_object([self._parse_member(depth + 1) for _ in self._iterate_items("{", "}")])
            if token != '"' or self._is_exhausted or len(self._buffer) - self._index > MAX_STRING_CHARACTERS:
                raise self._build_error(cause)
            self._fill_buffer(len(self._buffer))

    def _parse_member(self, depth: int) -> tuple[str, Any]:
        if self._peek_token() != '"':
            raise self._build_error("Expecting a key in double quotes")
        key = self._parse_value(depth)
        self._consume_token(":")
        return key, self._parse_value(depth)

    def _iterate_items(self, opening: str, closing: str) -> Iterator[None]:
        """Consume the delimiters of a container, and yield at the start of each item."""
        self._consume_token(opening)
        if self._peek_token() == closing:
            self._consume_token(closing)
            return
        yield
        while self._consume_token("," + closing) == ",":
            yield

    def _spill_items(self, items: Iterator[Any]) -> SpilledArray:
        path = self._context.make_temporary_path()
        chunk_count = length = 0
        item_types: set[type] = set()
        with path.open("wb") as spill:
            for chunk in self._group_items(items):
                pickle.dump(chunk, spill)
                item_types.update(map(type, chunk))
                chunk_count, length = chunk_count + 1, length + len(chunk)
        return SpilledArray(path, chunk_count, length, frozenset(item_types))

    def _group_items(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        """Yield lists of about one buffer of text each."""
        chunk, offset = [], self._offset
        for item in items:
            chunk.append(item)
            if self._offset != offset:
                yield chunk
                chunk, offset = [], self._offset
        yield chunk

    def _build_error(self, cause: str) -> LoadError:
        line = self._line + self._buffer.count("\n", 0, self._index)
        if len(self._buffer) - self._index > MAX_STRING_CHARACTERS and cause.startswith("Unterminated"):
            return LoadError(
                f"The string in line {line:,} of {self._file.name} exceeds the limit of "
                f"{MAX_STRING_CHARACTERS >> 20} MB. Shorten it, or add its closing quote."
            )
        return LoadError(
            f"{self._file.name} is truncated or invalid JSON: {cause} at character "
            f"{self._offset + self._index + 1:,} (line {line:,}). Correct the file, or copy it again."
        )
