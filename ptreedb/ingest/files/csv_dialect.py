"""Detect the field separator of delimited text from its first lines, and the columns of aligned text."""

import csv
import re
from bisect import bisect_left
from collections import Counter

from ptreedb.ingest.inference.profile import classify_cell

MAX_SCANNED_LINES = 1000
SAMPLE_LINES = 100
MAX_SAMPLE_LINE_BYTES = 1 << 16
MAX_NAME_WORDS = 3
MAX_CLASSIFIED_CELLS = 50
MIN_DATA_LINES = 3
QUOTED_FIELD = re.compile(rb'(?<![^\n,;|\t ])"(?:[^"]++|"")*+"(?=[\n,;|\t ])')
SEPARATORS = ("\t", ";", "|", ",", " ")  # Ties go to the first, which is the rarest in ordinary text.
SINGLE_COLUMN_SEPARATOR = "\t"  # A single column's values may contain commas or spaces.


def get_sample_lines(text: bytes) -> list[str]:
    """Return the first nonblank lines. Comment lines are excluded unless there are no others."""
    text = text[: len(text) - len(text.split(b"\n", MAX_SCANNED_LINES)[-1])]
    *lines, _ = QUOTED_FIELD.sub(lambda field: b'"text"' if b"\n" in field[0] else field[0], text).split(
        b"\n"
    )
    lines = [line for line in lines if line.strip()]
    lines = [line for line in lines if not line.startswith(b"#")] or lines
    return [line[:MAX_SAMPLE_LINE_BYTES].decode(errors="ignore") for line in lines[:SAMPLE_LINES]]


def detect_separator(lines: list[str]) -> str:
    """Return the separator that gives the most consistent field count and the most typed cells."""
    are_values = [classify_cell(line.strip(' "')) != "text" for line in lines]
    if len(lines) > 1 and not are_values[0] and "," not in lines[0] and sum(are_values) * 2 >= len(lines):
        return SINGLE_COLUMN_SEPARATOR
    # Long notes would outvote a short table, so prefer the lines that are certainly data, and the one above them.
    indices = [index for index, line in enumerate(lines) if _is_delimited_data(line)]
    if MIN_DATA_LINES <= len(indices) < len(lines) * 0.8:
        lines = [lines[index] for index in [max(0, indices[0] - 1), *indices]]
    scores = {separator: _score_separator(lines, separator) for separator in SEPARATORS}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    return SINGLE_COLUMN_SEPARATOR if len(lines) > 1 and "," not in lines[0] else ","


def _score_separator(lines: list[str], separator: str) -> float:
    try:
        rows = list(
            csv.reader((line.strip(" ") for line in lines), delimiter=separator, skipinitialspace=True)
        )
    except csv.Error:
        return 0
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return 0
    width = max(widths, key=lambda width: (widths[width], width))
    split_fraction, modal_fraction = widths.total() / len(rows), widths[width] / len(rows)
    modal_rows = [row for row in rows if len(row) == width]
    cells = [
        cell.strip() for row in modal_rows[len(modal_rows) // 2 :][:10] for cell in row[:MAX_CLASSIFIED_CELLS]
    ]
    typed_fraction = sum(classify_cell(cell) != "text" for cell in cells) / len(cells)
    is_prose = typed_fraction < 0.5 and '" "' not in lines[0]
    title_count = max(1, next((index for index, row in enumerate(rows) if _is_numeric_row(row)), 0))
    if separator == " " and (is_prose or widths[width] < 0.7 * (len(rows) - title_count)):
        return 0
    if split_fraction <= 0.5 and not any(
        classify_cell(cell) == "number" for row in rows if len(row) == width for cell in row
    ):
        return 0
    # A space may group digits, and so may a comma, unless it splits the first line like the rest.
    is_ambiguous = separator == " " or (separator == "," and len(rows[0]) != width)
    return 1 + split_fraction + modal_fraction + typed_fraction - 0.5 * is_ambiguous


def _is_delimited_data(line: str) -> bool:
    rows = (line.split(separator, MAX_CLASSIFIED_CELLS) for separator in SEPARATORS[:-1])
    return any(_is_numeric_row(cells := list(filter(None, row))) and len(cells) > 2 for row in rows)


def _is_numeric_row(cells: list[str]) -> bool:
    cells = cells[:MAX_CLASSIFIED_CELLS]
    return sum(classify_cell(cell) in ("number", "temporal") for cell in cells) * 2 >= len(cells) > 1


def align_leading_lines(text: bytes) -> bytes:
    """Quote the lines above the data of space-separated text, so that spaces alone do not decide their fields.

    A sentence becomes one field. The words of an aligned line go to the columns that they stand over.
    """
    *lines, rest = text.split(b"\n", SAMPLE_LINES)
    texts = [line[:MAX_SAMPLE_LINE_BYTES].decode(errors="ignore") for line in lines]
    widths = {index: len(words) for index, line in enumerate(texts) if _is_numeric_row(words := line.split())}
    if not widths:
        return text
    ((width, _),) = Counter(widths.values()).most_common(1)
    data_lines = [index for index in widths if widths[index] == width]
    spans = [word.span() for word in re.finditer(r"\S+", texts[data_lines[0]])]
    is_aligned = all("  " in texts[index] for index in data_lines)
    has_names = False
    for index in reversed(range(data_lines[0])):
        line, words = texts[index].rstrip(), texts[index].split()
        if not words or '"' in line or line.startswith("#") or len(lines[index]) > MAX_SAMPLE_LINE_BYTES:
            continue
        fields = _assign_words(line, spans) if is_aligned and "  " in line else []
        if len(words) == width and (all(fields) if fields else not (is_aligned and has_names)):
            fields = words
        elif not fields:
            is_header = not has_names and width - 1 <= len(words) <= width
            fields = words if is_header or _is_numeric_row(words) else [line.strip()]
        elif len(words) == width and not has_names:
            fields = words
        has_names |= len(fields) >= max(2, width - 1) and all(fields)
        line_end = "\r" if texts[index].endswith("\r") else ""
        lines[index] = (" ".join(f'"{field}"' for field in fields) + line_end).encode()
    return b"\n".join([*lines, rest])


def _assign_words(line: str, spans: list[tuple[int, int]]) -> list[str]:
    """Return the words of `line` that are nearest to each of `spans`, or an empty list if `line` is a sentence."""
    fields: list[list[str]] = [[] for _ in spans]
    ends = [end for _, end in spans]
    for phrase in re.finditer(r"\S+", line):
        right = min(bisect_left(ends, phrase.end()), len(spans) - 1)
        nearest = max(
            (right, max(0, right - 1)),
            key=lambda column: min(phrase.end(), spans[column][1]) - max(phrase.start(), spans[column][0]),
        )
        fields[nearest].append(phrase[0])
    is_sentence = max(map(len, fields)) > MAX_NAME_WORDS or (
        "  " not in line.strip() and len(line.split()) > 1
    )
    return [] if is_sentence else list(map(" ".join, fields))
