"""Read a delimited file as a grid, in chunks of a few megabytes.

Chunks end at line boundaries and are parsed in parallel. If a boundary is inside a quoted field, the incomplete
row is prepended to the next chunk, which is parsed again.
"""

import codecs
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import TextIO

import numpy as np
import pyarrow as pa

from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.files.csv_dialect import align_leading_lines, detect_separator, get_sample_lines
from ptreedb.ingest.files.csv_parser import QUOTING_SAMPLE_BYTES, CsvParser, normalize_line_ends
from ptreedb.ingest.files.discovery import SourceFile
from ptreedb.ingest.files.encoding import open_text
from ptreedb.ingest.inference.convert import SourceLocation
from ptreedb.ingest.layout.block import Block, Grid

MAX_ROW_LENGTH = 16 << 20
CHUNK_BYTES = 4 << 20
MAX_PARALLEL_CHUNKS = 8
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
QUOTED_NUMBER = r'"[-+]?[1-9]\d{0,2}\.\d{3}"'
QUOTE_HINT = "Correct it, or set quote='none' if quotes are literal characters in this file."


def open_csv_grid(file: SourceFile, context: LoadContext) -> Grid:
    """Return the cells of `file` as a lazily read grid."""
    grid = Grid(file.name, SourceLocation("line", file.location_suffix))
    grid.blocks = context.resources.enter_context(closing(_read_blocks(file, grid, context)))
    return grid


def _read_blocks(file: SourceFile, grid: Grid, context: LoadContext) -> Generator[Block]:
    with open_text(file, context, newline="") as text:
        chunks = _read_chunks(text, grid)
        head, line = _skip_lines(chunks, context.options["skip"] or 0), 1 + (context.options["skip"] or 0)
        separator = SEPARATOR_NAMES.get(context.options["separator"], context.options["separator"])
        if directive := re.match(rb'"?sep=([ -~\t])"?(\r\n?|\n)', head):  # Excel's separator directive.
            separator, head, line = separator or directive[1].decode(), head[directive.end() :], line + 1
        sample = normalize_line_ends(head)
        separator = separator or detect_separator(get_sample_lines(sample))
        if len(separator.encode()) != 1 or separator in '"\r\n\0':
            raise LoadError(f"separator must be one ASCII character other than a quote, not {separator!r}.")
        quote = (context.options["quote"] or '"').replace("none", "")
        has_quoted_numbers = bool(
            quote and re.search(QUOTED_NUMBER.replace('"', quote).encode(), sample[:QUOTING_SAMPLE_BYTES])
        )
        grid.location = SourceLocation("line", file.location_suffix, separator, has_quoted_numbers)
        parser = CsvParser(file.name, separator, quote)
        parser = replace(parser, has_empty_strings=not parser.is_fully_quoted(sample))
        if separator == " " and quote == '"':
            head = align_leading_lines(head)
        for block in _parse_chunks(chain([head] if head else [], chunks), parser, line, context):
            context.progress.update("Reading", text.buffer.tell(), file.path.stat().st_size)
            yield block


def _read_chunks(text: TextIO, grid: Grid) -> Iterator[bytes]:
    """Yield chunks of complete lines in UTF-8, each followed by an empty line."""
    is_utf8 = codecs.lookup(text.encoding).name in ("utf-8", "utf-8-sig")

    def read_bytes() -> bytes:  # Validating UTF-8 is several times faster than decoding and encoding it.
        return text.buffer.read(CHUNK_BYTES) if is_utf8 else text.read(CHUNK_BYTES).encode()

    remainder, data = b"", read_bytes().removeprefix(codecs.BOM_UTF8)
    while data:
        following = read_bytes()
        # A final carriage return may be half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if following else len(data)
        if len(remainder) > MAX_ROW_LENGTH:
            raise LoadError(f"{grid.name} has a line of over {MAX_ROW_LENGTH >> 20} MB, which is the limit.")
        if end:
            # After a carriage return, a line feed would complete that line end instead of adding a line.
            grid.lacks_final_newline = (last_byte := data[end - 1 : end]) not in b"\r\n"
            empty_line = b"\n\n" if grid.lacks_final_newline else last_byte
            yield _validate_utf8(b"".join([remainder, memoryview(data)[:end], empty_line]))
        remainder, data = data[end:] if end else remainder + data, following


def _validate_utf8(text: bytes) -> bytes:
    offsets = pa.py_buffer(np.array([0, len(text)], np.int32))
    try:
        pa.StringArray.from_buffers(1, offsets, pa.py_buffer(text)).validate(full=True)
    except pa.ArrowInvalid:
        raise UnicodeError from None
    return text


def _skip_lines(chunks: Iterator[bytes], line_count: int) -> bytes:
    """Return the first chunk after `line_count` lines, or no bytes if there are no more lines."""
    head = next(chunks, b"")
    while line_count and head:
        lines = head.splitlines(keepends=True)
        if line_count < len(lines) - 1:
            return b"".join(lines[line_count:-1]) + next(chunks, lines[-1])
        head, line_count = next(chunks, b""), line_count - (len(lines) - 1)
    return head


def _parse_chunks(
    chunks: Iterator[bytes], parser: CsvParser, line: int, context: LoadContext
) -> Iterator[Block]:
    remainder = b""
    while batch := list(islice(chunks, min(context.workers.threads, MAX_PARALLEL_CHUNKS))):
        for chunk, parsed in zip(batch, context.workers.map(parser.parse_chunk, batch), strict=True):
            if remainder:
                parsed = parser.parse_chunk(remainder + chunk)
            if parsed.misquoted_line is not None:
                misquoted_line = line + parsed.misquoted_line
                raise LoadError(
                    f"{parser.file_name} has a misplaced quote in line {misquoted_line}. {QUOTE_HINT}"
                )
            yield parsed.block.shift_lines(line)
            line, remainder = line + parsed.line_count, parsed.remainder
            if len(remainder) > MAX_ROW_LENGTH:
                raise LoadError(
                    f"{parser.file_name} has a quote in line {line} that is still open after "
                    f"{MAX_ROW_LENGTH >> 20} MB, the limit for a row. {QUOTE_HINT}"
                )
    if remainder:
        raise LoadError(
            f"{parser.file_name} is truncated, or a quote in line {line} never closes. {QUOTE_HINT}"
        )
