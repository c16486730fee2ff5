"""Detect where a table starts, by comparing readings of its first rows.

A *reading* divides the rows into titles, header rows and data. Each row has a cost in each of those roles, which
measures how unusual it is there: labels are unusual in data, values in a header, and complete rows among titles.
The reading of least total cost is used, unless another one with different data rows costs nearly the same.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from ptreedb.ingest.layout.block import Block, Row
from ptreedb.ingest.layout.column_names import (
    HORIZONTAL_RULE,
    MIN_STACKED_ROWS,
    build_column_names,
    parse_commented_names,
)
from ptreedb.ingest.layout.sample import Sample, SampleRow, is_year, take_sample

MAX_HEADER_ROWS = 12
MIN_COST_MARGIN = 0.2
MIN_LONG_TABLE_ROWS = 10
MIN_SETTING_ROWS = 4
NO_HEADER_COST = 1.5
PROHIBITIVE_COST = 10.0
UNIT = re.compile(
    r".*[°%‰µμΩ²³$€£¥].*|[(\[].*[)\]]|[^\W\d]{1,4}(/[^\W\d]{1,4}\d?)+|[kMGcdmnh]?(m[23]?|g|s|[lL]|W|Wh|V|A|Hz|Pa|J|N|B|bar|mol)"
    r"|min|h|t|K|C|F|deg\s?[CF]?|pp[mb]|lbs?|oz|ft|in|mph|rpm|psi|dB|cfs|pcs|USD|EUR|GBP"
    r"|(?i:(thousand|million|billion)s?|tonnes|hours|days|persons|per ?cent)"
)
KEY_NAME = re.compile(r"(.*[\W_])?(id|key|name|code|no|nr|date|time|year|symbol|ticker|index)", re.IGNORECASE)
TIME_DIMENSION = re.compile(r"time|year|period", re.IGNORECASE)


class Reading(NamedTuple):
    """The sample rows from `start` to `end` are the header."""

    cost: float
    start: int
    end: int


@dataclass(frozen=True)
class Layout:
    """The detected header. `names` may be empty or duplicated. `column_kinds` covers the non-text columns.

    `section_title` is the first data row's text, if that row has only a first cell.
    `alternative` has the first header row and the first data row of an equally likely reading.
    """

    first_header_row: int
    header: list[Row]
    names: list[str]
    has_row_names: bool
    data_rows: list[SampleRow]
    used_columns: list[int]
    column_kinds: dict[int, str]
    date_format: str | None
    section_title: str
    alternative: tuple[int, int] | None

    @property
    def first_data_row(self) -> int:
        return self.first_header_row + len(self.header)

    @cached_property
    def keys(self) -> set[str]:
        """The first cells of the sampled rows that have a value. A row with such a key is not a note."""
        return {
            row.cells.get(self.used_columns[0], "")
            for row in self.data_rows[: len(self.data_rows) * 3 // 4]
            if any(row.kinds.get(column) == kind for column, kind in self.column_kinds.items())
        }

    @property
    def field_count(self) -> int:
        """The number of fields in a complete row."""
        return max(
            (index + 1 for index, name in enumerate(self.names) if name), default=self.used_columns[-1] + 1
        )


def find_layout(head: Block, options: dict[str, Any], allow_titles: bool) -> Layout:
    """Detect the header in `head`, a table's first block. If the option header is set, detect only its start."""
    sample = take_sample(head, options["date_format"])
    best, *others = sorted(
        reading for reading in _ReadingScorer(sample).score_readings() if allow_titles or not reading.start
    )

    def locate_header(reading: Reading) -> tuple[int, int]:
        start = sample.rows[reading.start].offset if sample.rows else 0
        return start, sample.rows[reading.end - 1].offset + 1 if reading.end > reading.start else start

    def is_rival(other: Reading) -> bool:
        disputed = range(*sorted((best.end, other.end)))
        return other.cost < best.cost + MIN_COST_MARGIN and any(
            sample.labels[index] and len(sample.rows[index].cells) > 1 for index in disputed
        )

    start, end = locate_header(_include_stacked_words(sample, best))
    alternative = next(map(locate_header, filter(is_rival, others)), None)
    if options["header"] is not None:
        end, alternative = start + options["header"], None
    header = head[start:end].to_rows()
    names = build_column_names(header)
    data_rows = [row for row in sample.full_rows if row.offset >= end]
    used_columns = sorted(
        {column for row in sample.full_rows if row.offset >= start for column in row.cells}
    ) or [0]
    if options["header"] is None and not header and start:
        names = parse_commented_names(head[:start].to_rows(), len(used_columns))
    has_row_names = len(header) == 1 < len(data_rows) and _has_row_names(head[start:], data_rows)
    first_row = next((row for row in sample.rows if row.offset >= end), SampleRow(0, {}, {}))
    return Layout(
        start,
        header,
        ["", *names] if has_row_names else names,
        has_row_names,
        data_rows,
        used_columns,
        {column: kind for column, kind in sample.column_kinds.items() if column in used_columns},
        options["date_format"],
        first_row.cells[used_columns[0]] if first_row.kinds == {used_columns[0]: "text"} else "",
        alternative,
    )


def _include_stacked_words(sample: Sample, reading: Reading) -> Reading:
    """Extend a header of stacked words upward, over the rows in which its tallest names stand beside a title."""
    start, key_column = reading.start, sample.used_columns[0]
    if reading.end - start < MIN_STACKED_ROWS or key_column in sample.rows[start].cells:
        return reading
    while start and (row := sample.rows[start - 1]).offset + 1 == sample.rows[start].offset:
        columns = row.cells.keys() - {key_column}
        is_setting = (
            key_column + 1 in columns or row.typed_count or row.cells.get(key_column, "").endswith(":")
        )
        if is_setting or not columns or not columns <= sample.rows[start].cells.keys():
            break
        start -= 1
    return reading._replace(start=start)


def _has_row_names(block: Block, data_rows: list[SampleRow]) -> bool:
    """Return whether the first row of `block` lacks a field for a first column of row names, as in R's output."""
    header, *rows = block[: len(data_rows) + 1].to_rows()
    rows = list(filter(any, rows))
    field_count = len(header) - header.count(None)
    if len(rows) < 2 or any(len(row) - row.count(None) != field_count + 1 for row in rows):
        return False
    keys = {row.cells.get(0) for row in data_rows}
    return (
        any(row[field_count] for row in rows)
        and len(keys) == len(data_rows)
        and all(row.kinds.get(0) == "text" or row.cells.get(0, "").isdecimal() for row in data_rows)
        and not KEY_NAME.fullmatch(header[0] or "")
    )


class _ReadingScorer:
    """The methods take indices into the rows of the sample."""

    def __init__(self, sample: Sample) -> None:
        self.sample, self.rows = sample, sample.rows
        self.values, self.labels = sample.values, sample.labels
        self.key_column = sample.used_columns[0]
        self.last_offsets = {column: row.offset for row in sample.full_rows for column in row.cells}
        clean_rows = [row for row, labels in zip(self.rows, self.labels, strict=True) if not labels]
        self.is_long = len(clean_rows) >= MIN_LONG_TABLE_ROWS

    def score_readings(self) -> Iterator[Reading]:
        indices = range(len(self.rows))
        data_costs = list(accumulate(map(self.score_data_row, reversed(indices)), initial=0.0))[::-1]
        if not self.rows:
            yield Reading(0, 0, 0)
        title_cost = detached_title_cost = 0.0
        for start in indices:
            if start:
                title_cost += self.score_title(start - 1, is_detached=False)
                detached_title_cost += self.score_title(start - 1, is_detached=True)
                if self.follows_blank_row(start) or self.is_setting(start - 1):
                    title_cost = detached_title_cost
            yield Reading(title_cost + self.score_missing_header(start) + data_costs[start], start, start)
            if detached_title_cost > 2 * PROHIBITIVE_COST:
                return
            for end, header_cost in self.score_headers(start):
                yield Reading(title_cost + header_cost + data_costs[end], start, end)

    def score_missing_header(self, start: int) -> float:
        if not self.sample.column_kinds:
            return PROHIBITIVE_COST
        # A row of names that is one field short is not a title.
        is_below_names = (
            start > 0
            and self.is_label_row(start - 1)
            and len(self.rows[start - 1].cells) + 1 >= self.sample.width
        )
        return NO_HEADER_COST + 3 * self.get_label_share(start) + (2 if is_below_names else 0)

    def score_headers(self, start: int) -> Iterator[tuple[int, float]]:
        """Yield the end and the cost of each header that starts at `start`."""
        cost, names, is_complete = self.score_first_header_row(start), dict[int, tuple[str, ...]](), False
        for index in range(start, min(start + MAX_HEADER_ROWS, len(self.rows))):
            row = self.rows[index]
            is_marker = index > start and self.is_header_marker(start, index)
            if index > start:
                cost += (
                    -0.05
                    if is_marker
                    else self.score_further_header_row(index, is_complete, self.key_column in names)
                )
                if row.cells == self.rows[start].cells or index == len(self.rows) - 1:
                    return
            if cost >= PROHIBITIVE_COST:
                return
            for column, cell in row.cells.items():
                names[column] = (*names.get(column, ()), cell)
            columns = [column for column, offset in self.last_offsets.items() if offset > row.offset]
            column_names = [names.get(column, ()) for column in columns if column != self.key_column]
            unnamed_count = len(column_names) - len(set(column_names) - {()})
            is_complete = not unnamed_count
            if index == start or self.labels[index] or is_marker:
                naming_cost = 0 if is_complete else 0.5 + unnamed_count / len(columns)
                yield index + 1, cost + naming_cost + (0 if self.key_column in names else 0.9)

    def score_title(self, index: int, is_detached: bool) -> float:
        """`is_detached` is whether a blank row or a setting stands between the row and the header."""
        columns, width = list(self.rows[index].cells), self.sample.width
        if self.is_caption(index):
            return 0
        if self.is_narrow(index):
            return 0.01
        if self.values[index] and not self.get_label_share(index):
            return 0.3 if self.rows[index].cells[columns[0]].startswith("#") else 4
        if self.values[index] or self.rows[index].cells[columns[0]].startswith("#"):
            return 0.3
        if is_detached:
            return 0.1 if len(columns) <= 2 else 1.75
        return 1.5 if len(columns) < width else 4.5

    def score_first_header_row(self, index: int) -> float:
        share, kinds = self.get_label_share(index), list(self.rows[index].kinds.values())
        if (
            kinds in (["text", "number"], ["text", "temporal"])
            and share
            and index
            and self.is_setting(index - 1)
        ):
            return 3  # The last of a list of settings.
        if self.values[index]:
            return 2 * (1 - share) if share else PROHIBITIVE_COST
        if self.is_caption(index):
            return 3
        return (0.5 if self.is_narrow(index) else 0) + (1 if self.has_units(index) else 0)

    def score_further_header_row(self, index: int, is_redundant: bool, has_key_name: bool) -> float:
        """`is_redundant` is whether the rows above already give each column after the first a unique name."""
        row, labels = self.rows[index], self.labels[index]
        cost = 1 if self.follows_blank_row(index) else 0.0
        if self.has_units(index):
            return cost + 0.25
        if self.values[index]:
            return cost + 5 if self.get_label_share(index) else PROHIBITIVE_COST
        if is_redundant and self.key_column in row.cells and self.has_numbered_labels(index):
            return PROHIBITIVE_COST
        texts = [(column, cell) for column, cell in row.cells.items() if column not in labels]
        if not is_redundant or (not texts and len(labels) > 1):
            return cost + 0.15
        # Words in numeric columns may be data, such as `pending`, above all beside a key like those below.
        patterns = {(column, re.sub(r"\d+", "0", cell)) for column, cell in texts}
        resembles_data = any(
            (column, re.sub(r"\d+", "0", below.cells.get(column, ""))) in patterns
            for below, values in zip(self.rows[index:], self.values[index:], strict=True)
            for column, _ in texts[:1]
            if values
        )
        return cost + (6 if resembles_data else 3 if has_key_name or len(labels) < 2 else 1)

    def score_data_row(self, index: int) -> float:
        row, labels = self.rows[index], self.labels[index]
        if self.values[index]:
            # One word among keys may be a typo. Several in succession are more likely the names of settings.
            keys = {
                row.cells[self.key_column]
                for row, row_labels in zip(
                    self.rows[index : index + 2], self.labels[index : index + 2], strict=True
                )
                if self.key_column in row_labels
            }
            return 2 if self.has_units(index) else 1 if len(keys) > 1 else 0.05 if labels else 0
        if not labels:
            return 0.1 if self.is_caption(index) else 0
        if self.is_narrow(index):
            return 0.1  # A section title, or a sparse record.
        if self.has_numbered_labels(index):
            return 1.9
        date_count = sum(self.sample.column_kinds[column] == "temporal" for column in labels)
        return len({row.cells[column] for column in labels}) + date_count + (1 if self.is_long else 0)

    def get_label_share(self, index: int) -> float:
        """Return the fraction of labels among a row's labels and values, with extra weight on the first column."""
        labels, values = self.labels[index], self.values[index]
        if self.key_column in values and len(labels) == 1 < len(values):  # A mistyped cell.
            return 0
        share = len(labels) / max(1, len(labels) + len(values))
        return max(share, 0.75) if self.key_column in labels else share

    def follows_blank_row(self, index: int) -> bool:
        return self.rows[index].offset > self.rows[index - 1].offset + 1

    def is_narrow(self, index: int) -> bool:
        """Return whether a row has a few cells at the left of a wider table."""
        cells, width = self.rows[index].cells, self.sample.width
        return min(cells) <= self.key_column and len(cells) <= max(min(2, width - 1), width // 2 - 1)

    def has_numbered_labels(self, index: int) -> bool:
        """Return whether a row's labels are a sequence such as 1, 2, 3, 4, which data may have by chance."""
        cells = self.rows[index].cells
        return any(cells[column].isdecimal() and not is_year(cells[column]) for column in self.labels[index])

    def is_setting(self, index: int) -> bool:
        """Return whether a row has a value under a key of another kind, or ends a list of keys and distinct words."""
        if self.values[index]:
            return self.key_column in self.labels[index]
        rows = self.rows[: index + 1] if self.labels[index] and self.sample.width == 2 else []
        words = {row.cells[labels[-1]] for row, labels in zip(rows, self.labels, strict=False) if labels}
        return len(words) >= MIN_SETTING_ROWS

    def is_label_row(self, index: int) -> bool:
        return bool(self.labels[index]) and not self.values[index] and not self.is_caption(index)

    def is_caption(self, index: int) -> bool:
        """Return whether a row is one text at the left, a rule, a short comment, or a setting such as `Unit:,kg`."""
        row = self.rows[index]
        column, cell = next(iter(row.cells.items()))
        if len(row.cells) == 1:
            return column <= self.key_column and row.kinds[column] == "text" and self.sample.width > 1
        is_setting = cell.endswith(":") and not all(text.endswith(":") for text in row.cells.values())
        return (
            is_setting or self.is_rule(index) or (cell.startswith("#") and len(row.cells) < self.sample.width)
        )

    def is_rule(self, index: int) -> bool:
        cells = self.rows[index].cells.values()
        return all(map(HORIZONTAL_RULE.fullmatch, cells)) and any(len(cell) > 1 for cell in cells)

    def has_units(self, index: int) -> bool:
        cells, labels = self.rows[index].cells, self.labels[index]
        unit_count = sum(bool(UNIT.fullmatch(cells[column])) for column in labels)
        is_bracketed = all(cell[0] in "([" for cell in cells.values())
        is_unkeyed = self.key_column not in cells
        return bool(labels) and (
            is_bracketed
            or (
                unit_count * 2 >= len(labels) + 2 * len(self.values[index])
                and (len(labels) > 1 or is_unkeyed)
            )
        )

    def is_header_marker(self, start: int, index: int) -> bool:
        """Return whether a row is an underline, units such as `[h]`, or the name of the first column alone."""
        cells, above = self.rows[index].cells, self.rows[index - 1]
        if self.is_rule(index):
            return True
        if self.key_column not in cells and all(cell[0] == "[" for cell in cells.values()):
            return {"[x]", "[c]", "[z]"}.isdisjoint(cells.values())  # These are null markers, not units.
        if list(cells) != [self.key_column] or self.rows[index].kinds[self.key_column] != "text":
            return False
        if "number" in above.kinds.values() and self.key_column in above.cells:
            has_gaps = max(above.cells) - min(above.cells) >= len(above.cells)
            return has_gaps or bool(TIME_DIMENSION.fullmatch(above.cells[self.key_column]))
        return index > start + 1 and not any(self.key_column in row.cells for row in self.rows[start:index])
