"""Classify cell patterns, and accumulate the pattern statistics of a column."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_numpy
from ptreedb.ingest.inference.durations import is_duration_pattern, parse_durations
from ptreedb.ingest.inference.numbers import (
    DOUBLE_DIGITS,
    MAX_EXACT_INTEGER,
    NumberPattern,
    parse_number_pattern,
    to_canonical_text,
)
from ptreedb.ingest.inference.patterns import PatternColumn, to_pattern
from ptreedb.ingest.inference.temporal import (
    DAY_FIRST,
    ORDERS,
    TemporalPattern,
    is_iso,
    parse_temporal_pattern,
    parse_ticks,
)
from ptreedb.ingest.inference.vectors import has_fraction, has_only_vectors

MAX_VALUE_LENGTH = 100
MAX_TEXT_PATTERNS = 2000  # Profiling stops early for a column that is mostly text with this many patterns.

BOUND = re.compile(r"[<>≤≥].{1,12}")
_MISSING = re.compile(
    r"|[-\N{EN DASH}\N{EM DASH}.*?…:/_]+|n\.?/?[ad]\.?|-?nan|nat|null|none|nil|missing|unknown|undefined|\\N|<na>"
    r"|[(\[](?:[a-z]|n/?a|null|blank|empty)[)\]]|: [a-z]{1,3}|#(?:n/a|nv|div/0!|value!|ref!|name\?|num!|null!)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ParsedPattern:
    """The possible interpretations of a pattern. A pattern that has none is text."""

    is_missing: bool = False
    is_boolean: bool = False
    number: NumberPattern | None = None
    temporal: TemporalPattern | None = None
    is_duration: bool = False

    @property
    def kind(self) -> str:
        """One of missing, boolean, temporal, number and text."""
        if self.is_missing or self.is_boolean:
            return "missing" if self.is_missing else "boolean"
        return "temporal" if self.temporal or self.is_duration else "number" if self.number else "text"


TEXT = ParsedPattern()


def parse_pattern(pattern: str, date_format: str | None) -> ParsedPattern:
    """Return the possible interpretations of `pattern`."""
    return TEXT if len(pattern) > MAX_VALUE_LENGTH else _parse_short_pattern(pattern, date_format)


def classify_cell(cell: str | None, date_format: str | None = None) -> str:
    """Return the kind of `cell`: missing, boolean, temporal, number or text."""
    return parse_pattern(to_pattern((cell or "")[: MAX_VALUE_LENGTH + 1]), date_format).kind


@lru_cache(maxsize=1 << 15)
def _parse_short_pattern(pattern: str, date_format: str | None) -> ParsedPattern:
    if _MISSING.fullmatch(pattern):
        return ParsedPattern(is_missing=True)
    if pattern.lower() in ("true", "false"):
        return ParsedPattern(is_boolean=True)
    if not re.search(r"\d", pattern):
        return ParsedPattern(number=parse_number_pattern(pattern))
    return ParsedPattern(
        number=parse_number_pattern(pattern),
        temporal=parse_temporal_pattern(pattern, date_format),
        is_duration=is_duration_pattern(pattern),
    )


def is_nearly_all(match_count: int, cell_count: int) -> bool:
    """Return whether at most a tenth of the cells mismatch, or at most two in a short column."""
    return match_count > 0 and cell_count - match_count <= max(cell_count // 10, min(2, match_count // 2))


class ColumnProfile:
    """The statistics of one column, accumulated batch by batch."""

    def __init__(self, date_format: str | None) -> None:
        self.date_format = date_format
        self.pattern_counts: Counter[str] = Counter()  # Patterns of values and of null markers.
        self.value_count = 0  # Non-missing cells.
        self.valid_temporal_counts: Counter[str] = Counter()  # Keyed by field order.
        self.any_order_temporal_count = 0
        self.short_years: dict[str, set[int]] = {order: set() for order in ORDERS}  # From 0 to 99.
        self.has_long_duration = False  # A duration that is not a valid time of day.
        self.large_integer_count = 0  # Integers of magnitude MAX_EXACT_INTEGER or more.
        self.exceeds_int64 = False
        self.has_empty_string = False
        self.is_text = False
        self.has_only_vectors, self.has_fractional_vector = True, False
        self.text_pattern_counts: Counter[str] = Counter()  # The first MAX_TEXT_PATTERNS short ones.
        self._parsed_patterns: dict[str, ParsedPattern] = {}  # For the keys of `pattern_counts`.
        self._text_cell_count = self._text_pattern_count = 0

    def list_patterns(self) -> list[tuple[ParsedPattern, int]]:
        """Return each parsed pattern with its cell count."""
        return [(self._parsed_patterns[pattern], count) for pattern, count in self.pattern_counts.items()]

    def get_numbers(self) -> dict[str, NumberPattern]:
        """Return the parsed number for each numeric pattern."""
        return {pattern: parsed.number for pattern, parsed in self._parsed_patterns.items() if parsed.number}

    def count_cells(self, interpretation: str) -> int:
        """Count the cells whose ParsedPattern has the field `interpretation` set."""
        return sum(count for parsed, count in self.list_patterns() if getattr(parsed, interpretation))

    def count_null_markers(self) -> dict[str, int]:
        """Return the cell count of each nonempty null marker."""
        return {
            pattern: count
            for pattern, count in self.pattern_counts.items()
            if pattern and self._parsed_patterns[pattern].is_missing
        }

    def sum_counts(self, patterns: Iterable[str]) -> int:
        """Count the cells that have one of `patterns`."""
        return sum(self.pattern_counts[pattern] + self.text_pattern_counts[pattern] for pattern in patterns)

    def add_cells(self, texts: pa.StringArray) -> None:
        """Add a batch of cells to the statistics."""
        if self.has_only_vectors:
            self.has_only_vectors = has_only_vectors(texts)
            self.has_fractional_vector |= self.has_only_vectors and has_fraction(texts)
        if self.is_text:
            return
        cells = PatternColumn(texts)
        parsed_patterns = [TEXT] * len(cells.patterns)
        for index in sorted(range(len(parsed_patterns)), key=cells.counts.__getitem__, reverse=True):
            pattern, count = cells.patterns[index], cells.counts[index]
            parsed_patterns[index] = parsed = parse_pattern(pattern, self.date_format)
            self.value_count += 0 if parsed.is_missing else count
            if parsed.kind != "text":
                self.pattern_counts[pattern] += count
                self._parsed_patterns[pattern] = parsed
                continue
            has_capacity = len(self.text_pattern_counts) < MAX_TEXT_PATTERNS
            if len(pattern) <= MAX_VALUE_LENGTH and (has_capacity or pattern in self.text_pattern_counts):
                self.text_pattern_counts[pattern] += count
            self._text_cell_count += count
            self._text_pattern_count += 1
            if (
                self._text_pattern_count > MAX_TEXT_PATTERNS
                and self._text_cell_count > 0.9 * self.value_count
            ):
                self.is_text = True
                return
        if "" in cells.patterns:
            self.has_empty_string |= cells.counts[cells.patterns.index("")] > texts.null_count
        previous_count = self.any_order_temporal_count
        self._count_temporal_values(cells, [parsed.temporal for parsed in parsed_patterns])
        self._check_long_integers(cells, [parsed.number for parsed in parsed_patterns])
        duration_count = sum(compress(cells.counts, (parsed.is_duration for parsed in parsed_patterns)))
        time_count = self.any_order_temporal_count - previous_count
        if duration_count > time_count and not self.has_long_duration:
            self.has_long_duration = len(parse_durations(texts).drop_null()) > time_count

    def _count_temporal_values(self, cells: PatternColumn, temporals: list[TemporalPattern | None]) -> None:
        if not any(temporals):
            return
        if all(not pattern or is_iso(pattern) for pattern in cells.patterns) and _can_cast(
            cells.texts, pa.timestamp("us")
        ):
            count = len(cells.texts) - cells.texts.null_count
            self.valid_temporal_counts.update(dict.fromkeys(ORDERS, count))
            self.any_order_temporal_count += count
            return
        # Under an order that is not parsed, the unambiguous cells count as valid.
        orders = {
            order
            for temporal in temporals
            if temporal and temporal.is_ambiguous
            for order in temporal.templates
        }
        temporal_count = sum(compress(cells.counts, temporals))
        leader, *followers = sorted(
            orders or [DAY_FIRST], key=lambda order: -self.valid_temporal_counts[order]
        )
        results = {leader: parse_ticks(cells, temporals, leader, 1)}
        is_leader_valid = results[leader][1].sum() == temporal_count
        for order in followers:
            # An order that earlier cells ruled out need not be counted while another fits every cell.
            if not is_leader_valid or self.valid_temporal_counts[order] == self.any_order_temporal_count:
                results[order] = parse_ticks(cells, temporals, order, 1)
        validity = {order: is_valid for order, (_, is_valid) in results.items()}
        is_valid_in_any_order = np.logical_or.reduce(list(validity.values()))
        is_unambiguous = is_valid_in_any_order & cells.broadcast_flags(
            [bool(temporal and not temporal.is_ambiguous) for temporal in temporals]
        )
        self.valid_temporal_counts.update(
            {order: int(validity.get(order, is_unambiguous).sum()) for order in ORDERS}
        )
        self.any_order_temporal_count += int(is_valid_in_any_order.sum())
        has_short_year = cells.broadcast_flags(
            [bool(temporal and temporal.has_short_year) for temporal in temporals]
        )
        if not has_short_year.any():
            return
        for order in ORDERS:
            seconds, is_valid = results.get(order) or (next(iter(results.values()))[0], is_unambiguous)
            years = np.unique(seconds[is_valid & has_short_year] // 86400).astype("M8[D]").astype("M8[Y]")
            self.short_years[order].update(((years.view(np.int64) + 1970) % 100).tolist())

    def _check_long_integers(self, cells: PatternColumn, numbers: list[NumberPattern | None]) -> None:
        large_count = 0
        for separator in ".,":
            long_numbers = [number if _is_long_integer(number, separator) else None for number in numbers]
            if any(long_numbers):
                texts = to_canonical_text(cells, long_numbers, separator).drop_null()
                magnitudes = np.abs(to_numpy(texts.cast(pa.float64()), np.float64))
                large_count = max(large_count, int((magnitudes >= MAX_EXACT_INTEGER).sum()))
                self.exceeds_int64 = self.exceeds_int64 or not _can_cast(texts, pa.int64())
        self.large_integer_count += large_count


def _is_long_integer(number: NumberPattern | None, decimal_separator: str) -> bool:
    layout = number.layouts.get(decimal_separator) if number else None
    return bool(layout and layout.is_integer and layout.integer_digits > DOUBLE_DIGITS)


def _can_cast(texts: pa.StringArray, target: pa.DataType) -> bool:
    try:
        texts.cast(target)
    except pa.ArrowInvalid:
        return False
    return True
