"""Parse delimited text into cells with Arrow's CSV reader, with all of its inference disabled.

That reader requires rows of equal length, and does not report an unclosed quote. Ragged rows are therefore
parsed separately and merged back in order, and each chunk ends with an empty line, which must parse as a
separate row.
"""

import codecs
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ptreedb.common.arrow import allocate_array, get_validity, to_arrow
from ptreedb.errors import LoadError
from ptreedb.ingest.context import check_column_count
from ptreedb.ingest.inference.patterns import build_string_array, get_string_buffers, is_nonempty
from ptreedb.ingest.layout.block import Block
from ptreedb.runtime.jit import kernel

MAX_CELLS_PER_CHUNK = 1 << 26
QUOTING_SAMPLE_BYTES = 1 << 16
LINE_FEED, CARRIAGE_RETURN = b"\n\r"


@dataclass(frozen=True)
class ParsedChunk:
    """The complete rows of a chunk, with lines numbered from 0. `remainder` is a final row with an open quote."""

    block: Block
    line_count: int
    remainder: bytes = b""
    misquoted_line: int | None = None


@dataclass(frozen=True)
class CsvParser:
    """A parser for one dialect. `quote` is empty if fields are never quoted.

    With `has_empty_strings`, a quoted empty field is an empty string instead of a missing value.
    """

    file_name: str
    separator: str
    quote: str
    has_empty_strings: bool = True

    def parse_chunk(self, original: bytes) -> ParsedChunk:
        """Parse `original`, which consists of complete lines followed by an empty line."""
        text = _strip_byte_order_marks(self._normalize_dialect(normalize_line_ends(original)))
        line_count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == LINE_FEED)) - 1
        columns, empty_strings = self._parse_columns(text, line_count)
        if len(columns[0]) == line_count + 1:
            return ParsedChunk(Block(np.arange(line_count + 1), columns, empty_strings)[:-1], line_count)
        spans = sum(map(_count_line_breaks, columns), np.ones(len(columns[0]), np.int64))
        lines = np.cumsum(spans) - spans
        starts = np.flatnonzero(np.frombuffer(b"\n" + text, np.uint8) == LINE_FEED)[lines]
        misquoted = self._find_misquoted_row(text, starts, spans)
        remainder = text[starts[-1] : -1]
        if b"\r" in original:
            original_lines = original.splitlines(keepends=True)
            columns = _restore_line_ends(columns, lines, original_lines)
            remainder = b"".join(original_lines[lines[-1] : -1])
        return ParsedChunk(
            Block(lines, columns, {index: lines[rows] for index, rows in empty_strings.items()})[:-1],
            int(lines[-1]),
            remainder,
            None if misquoted is None else int(lines[misquoted]),
        )

    def is_fully_quoted(self, text: bytes) -> bool:
        """Whether `text` quotes every field. Such a writer has no other way to write a missing value."""
        row = rb"%b(?:%b *%b)*+" % (
            self._get_quoted_pattern(),
            re.escape(self.separator.encode()),
            self._get_quoted_pattern(),
        )
        rows = re.match(rb"(?:(?:%b)?\n)*+" % row, text[: 2 * QUOTING_SAMPLE_BYTES])
        return bool(rows and rows.end() >= min(len(text), QUOTING_SAMPLE_BYTES))

    def _estimate_field_count(self, text: bytes) -> int:
        """Return the field count of the line in the middle of `text`."""
        middle = text.rfind(b"\n", 0, len(text) // 2) + 1
        line = text[middle : text.find(b"\n", middle)]
        return re.sub(self._get_quoted_pattern(), b"", line).count(self.separator.encode()) + 1

    def _get_quoted_pattern(self) -> bytes:
        return '"(?:[^"]++|"")*+"'.replace('"', self.quote).encode() if self.quote else b"(?!)"

    def _find_misquoted_row(self, text: bytes, starts: np.ndarray, spans: np.ndarray) -> int | None:
        """Return the index of the first multiline row whose quote closes in the middle of a field."""
        separator = re.escape(self.separator.encode())
        field = rb"(?:%b *|(?!%b)[^%b\n]*+)" % (self._get_quoted_pattern(), self.quote.encode(), separator)
        valid_rows = re.compile(rb"(?:%b(?:%b%b)*+\n)*+" % (field, separator, field))
        row = 0
        while row < len(starts) and (match := valid_rows.match(text, starts[row], starts[-1])):
            row = int(starts.searchsorted(match.end()))
            if row < len(starts) - 1 and spans[row] > 1:
                return row
            row += 1
        return None

    def _normalize_dialect(self, text: bytes) -> bytes:
        """Rewrite aligned columns, backslash escapes and spaces before quotes as RFC 4180 text."""
        quote, separator = self.quote.encode(), self.separator.encode()
        if separator == b" ":  # Aligned columns: a run of spaces is one separator, but a comment is one cell.
            text = re.sub(
                rb"(?m)^#.*", lambda match: quote + match[0].replace(quote, quote * 2) + quote, text
            )
            return re.sub(rb"(?m)(%b)|^ +| +(?=[ \n])" % self._get_quoted_pattern(), rb"\1", text)
        if not quote or quote not in text:
            return text
        ends_field = rb"[%b\n%b]" % (re.escape(separator), quote)
        if b"\\" in text and re.search(rb"\\%b(?!%b)" % (quote, ends_field), text):
            text = re.sub(rb"\\(\\|%b)" % quote, lambda match: match[1] * (1 + (match[1] == quote)), text)
        if re.search(rb"%b +%b(?!%b)" % (re.escape(separator), quote, ends_field), text):
            text = re.sub(
                rb"(?<![^%b\n]) *(%b)" % (re.escape(separator), self._get_quoted_pattern()), rb"\1", text
            )
        return text

    def _parse_columns(
        self, text: bytes, line_count: int
    ) -> tuple[list[pa.StringArray], dict[int, np.ndarray]]:
        """Return the columns, and by column index the rows that hold an empty string."""
        # Keyed by field count, then by row index.
        ragged_rows: defaultdict[int, dict[int, str]] = defaultdict(dict)

        def collect_ragged_row(row: csv.InvalidRow) -> str:
            ragged_rows[row.actual_columns][row.number - 1] = row.text
            return "skip"

        table = self._read_table(text, self._estimate_field_count(text), line_count, collect_ragged_row)
        field_counts = np.full(len(table), table.num_columns)
        if ragged_rows:
            tables = [
                self._read_table("\n".join([*rows.values(), ""]).encode(), width, line_count)
                for width, rows in ragged_rows.items()
            ]
            ragged_indices = np.array([row_index for rows in ragged_rows.values() for row_index in rows])
            row_indices = np.concatenate(
                [np.delete(np.arange(len(table) + len(ragged_indices)), ragged_indices), ragged_indices]
            )
            order = np.argsort(row_indices, kind="stable")
            field_counts = np.concatenate(
                [np.full(len(part), part.num_columns) for part in (table, *tables)]
            )[order]
            table = pa.concat_tables([table, *tables], promote_options="default").take(to_arrow(order))
        columns, empty_strings = [], {}
        for index, column in enumerate(table.combine_chunks().columns):
            cells = column.chunk(0)
            is_valid = get_validity(cells)
            is_empty_string = ~is_nonempty(cells) if is_valid is None else ~is_nonempty(cells) & is_valid
            if self.has_empty_strings and is_empty_string.any():
                empty_strings[index] = np.flatnonzero(is_empty_string)
            columns.append(
                cells
                if is_valid is None
                else build_string_array(*get_string_buffers(cells), field_counts > index)
            )
        return columns, empty_strings

    def _read_table(self, text: bytes, width: int, line_count: int, on_ragged_row: object = None) -> pa.Table:
        check_column_count(width - 1, self.file_name)  # A separator at the end of each line adds no column.
        if width * line_count > MAX_CELLS_PER_CHUNK:
            raise LoadError(
                f"{self.file_name} has a row of {width:,} fields among far shorter rows. Correct that row."
            )
        names = list(map(str, range(width)))
        return csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=self.separator,
                quote_char=self.quote or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )


def normalize_line_ends(text: bytes) -> bytes:
    """Replace each CRLF and each CR with LF."""
    if CARRIAGE_RETURN not in text:
        return text
    output = allocate_array(len(text), np.uint8)
    return output[: _copy_with_line_feeds(np.frombuffer(text, np.uint8), output)].tobytes()


@kernel
def _copy_with_line_feeds(data: np.ndarray, output: np.ndarray) -> int:
    length, previous = np.uint64(0), LINE_FEED
    for byte in data:
        output[length] = LINE_FEED if byte == CARRIAGE_RETURN else byte
        length += np.uint64((byte != LINE_FEED) | (previous != CARRIAGE_RETURN))
        previous = byte
    return int(length)


def _strip_byte_order_marks(text: bytes) -> bytes:
    """Remove byte order marks at line starts. Arrow skips one only at the start of its input."""
    has_mark = codecs.BOM_UTF8[0] in text and codecs.BOM_UTF8 in text  # The first test is much faster.
    return re.sub(rb"(?m)^(?:%b)+" % codecs.BOM_UTF8, b"", text) if has_mark else text


def _restore_line_ends(
    columns: list[pa.StringArray], lines: np.ndarray, original_lines: list[bytes]
) -> list[pa.StringArray]:
    """Replace each LF within a cell with the line end that the file has there. Row i starts on `lines[i]`."""
    ends_with_crlf = np.array([line.endswith(b"\r\n") for line in original_lines])
    last_bytes = np.array([line[-1] for line in original_lines], np.uint8)
    restored = []
    for cells in columns:
        break_counts = _count_line_breaks(cells)
        if break_counts.any():
            offsets, data = get_string_buffers(cells)
            breaks = np.flatnonzero(data == LINE_FEED)
            break_lines = np.repeat(lines - breaks.searchsorted(offsets[:-1]), break_counts) + np.arange(
                len(breaks)
            )
            data = data.copy()
            data[breaks] = last_bytes[break_lines]
            insertions = breaks[ends_with_crlf[break_lines]]
            offsets = (offsets + insertions.searchsorted(offsets)).astype(np.int32)
            if (is_valid := get_validity(cells)) is None:
                is_valid = np.ones(len(cells), bool)
            cells = build_string_array(offsets, np.insert(data, insertions, CARRIAGE_RETURN), is_valid)
        restored.append(cells)
        lines = lines + break_counts
    return restored


def _count_line_breaks(cells: pa.StringArray) -> np.ndarray:
    offsets, data = get_string_buffers(cells)
    return np.diff(np.flatnonzero(data == LINE_FEED).searchsorted(offsets))
