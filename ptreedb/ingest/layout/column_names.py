"""Build column names from header rows or from a comment."""

import re
from itertools import dropwhile, takewhile
from operator import not_

from ptreedb.ingest.layout.block import Row

MAX_SHORT_TITLE_WORDS = 3
MIN_STACKED_ROWS = 4
# An underline, or a placeholder in a row of units.
HORIZONTAL_RULE = re.compile(r"[-=]+|[-+=: ]{3,}|[*_]{4,}")
STRAY_SEPARATORS = ",;"  # A spreadsheet that opened the file with the wrong separator leaves cells of these.


def build_column_names(header: list[Row]) -> list[str]:
    """Return one name for each column. Names may be empty or duplicated."""
    rows = [[_normalize_name(cell) for cell in row] for row in header if any(row)]
    if len(rows) >= MIN_STACKED_ROWS:
        # Names that are stacked word by word are unique without merged cells.
        first, *others = zip(*rows, strict=True)
        # In the first column, text above an empty cell is a title.
        first_words = list(takewhile(bool, dropwhile(not_, reversed(first))))[::-1]
        names = [" ".join(filter(None, words)) for words in (first_words, *others)]
        if len(set(filter(None, names))) == sum(map(bool, names)):
            return names
    return _join_header_rows(rows)


def parse_commented_names(above: list[Row], width: int) -> list[str]:
    """Return the names in the trailing comments of `above`, such as `# x y z`, if they have `width` words."""
    comments = (row[0][1:].split() if row[0] and row[0][0] == "#" else [] for row in reversed(above))
    rows = list(takewhile(lambda words: len(words) == width, comments))[::-1]
    return _join_header_rows(rows if width > MAX_SHORT_TITLE_WORDS else rows[-1:])


def _normalize_name(cell: str | None) -> str:
    is_name = cell and cell.strip(STRAY_SEPARATORS) and not HORIZONTAL_RULE.fullmatch(cell)
    return " ".join(cell.split()) if cell and is_name else ""


def _join_header_rows(header: list[list[str]]) -> list[str]:
    """Join each column's header cells from top to bottom. A merged cell applies to the empty cells on its right."""
    names = []
    above = [""] * len(header)
    for cells in zip(*header, strict=True):
        first = next((level for level, cell in enumerate(cells) if cell), 0)
        above = above[:first] + list(cells[first:])
        names.append(" ".join(filter(None, above)))
    if len(names) > 1 and re.fullmatch(r"# \S+", names[0]):  # A header written as a comment.
        names[0] = names[0].removeprefix("# ")
    return names
