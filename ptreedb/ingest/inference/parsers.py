"""Parsers that convert a column's text to values, once its type is chosen."""

from dataclasses import dataclass, field, replace
from decimal import Decimal

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_arrow, to_numpy
from ptreedb.ingest.inference.durations import parse_durations
from ptreedb.ingest.inference.hints import ColumnFormat
from ptreedb.ingest.inference.numbers import (
    MAX_EXACT_INTEGER,
    RATIO_UNITS,
    SYMBOL_UNIT,
    NumberPattern,
    to_canonical_text,
)
from ptreedb.ingest.inference.patterns import PatternColumn
from ptreedb.ingest.inference.profile import ParsedPattern
from ptreedb.ingest.inference.temporal import DEFAULT_FIRST_YEAR, parse_ticks
from ptreedb.ingest.overrides import mask_values

BOOLEAN_LITERALS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)


@dataclass(frozen=True)
class ColumnParser:
    """A parser for text, or for values that an Arrow cast parses directly. `note` reports its assumptions."""

    type: pa.DataType
    note: str = ""
    format: ColumnFormat = field(default_factory=ColumnFormat)


@dataclass(frozen=True, kw_only=True)
class PatternParser(ColumnParser):
    """A parser that works by pattern. `parses_all_cells` is true if the profile proves that no cell fails."""

    parses_all_cells: bool = False

    def parse_cells(self, cells: PatternColumn, parsed_patterns: list[ParsedPattern]) -> pa.Array:
        """Return the values of `cells`, with NULL for each cell that does not parse."""
        raise NotImplementedError


class NullParser(PatternParser):
    """The parser of a column that contains only null markers."""

    def parse_cells(self, cells: PatternColumn, parsed_patterns: list[ParsedPattern]) -> pa.Array:
        return pa.nulls(len(cells.texts))


class BooleanParser(PatternParser):
    def parse_cells(self, cells: PatternColumn, parsed_patterns: list[ParsedPattern]) -> pa.Array:
        encoded = cells.texts.dictionary_encode(null_encoding="encode")
        values = [BOOLEAN_LITERALS.get((text or "").lower()) for text in encoded.dictionary.to_pylist()]
        is_valid = np.array([value is not None for value in values], bool)
        return to_arrow(np.array(values, bool), is_valid).take(encoded.indices)


class DurationParser(PatternParser):
    def parse_cells(self, cells: PatternColumn, parsed_patterns: list[ParsedPattern]) -> pa.Array:
        return parse_durations(cells.texts)


@dataclass(frozen=True, kw_only=True)
class NumberParser(PatternParser):
    """`negative_side` is the one of DR and CR that negates. `checks_rounding` rejects integers that DOUBLE rounds."""

    decimal_separator: str = "."
    unit: str = ""
    negative_side: str = "DR"
    accepts_leading_zeros: bool = True
    checks_rounding: bool = False

    def accepts_pattern(self, number: NumberPattern | None) -> bool:
        """Return whether `number` has this column's decimal separator and unit."""
        if number is None or not (layout := number.layouts.get(self.decimal_separator)):
            return False
        if layout.has_leading_zero and layout.is_integer and not self.accepts_leading_zeros:
            return False
        if number.unit or not self.unit:
            return number.unit == self.unit
        # In a column of pounds, `50 p` is pence. In a column of percentages, 0.15 may be 15%.
        has_other_scale = number.has_footnote or (self.unit in RATIO_UNITS and layout.is_below_one)
        return bool(SYMBOL_UNIT.fullmatch(self.unit)) and not has_other_scale

    def parse_cells(self, cells: PatternColumn, parsed_patterns: list[ParsedPattern]) -> pa.Array:
        numbers = [self._resolve_pattern(parsed.number) for parsed in parsed_patterns]
        texts = to_canonical_text(cells, numbers, self.decimal_separator)
        values = texts.cast(self.type)
        if not self.checks_rounding:
            return values
        is_integer = [
            bool(number and number.layouts[self.decimal_separator].is_integer) for number in numbers
        ]
        doubles = to_numpy(values, np.float64)
        is_exact = np.ones(len(values), bool)
        for row in np.flatnonzero(cells.broadcast_flags(is_integer) & (np.abs(doubles) >= MAX_EXACT_INTEGER)):
            double = float(doubles[row])
            is_exact[row] = Decimal(texts[row].as_py()) in (Decimal(double), Decimal(repr(double)))
        return mask_values(values, is_exact)

    def _resolve_pattern(self, number: NumberPattern | None) -> NumberPattern | None:
        if number is None or not self.accepts_pattern(number):
            return None
        return replace(number, is_negative=number.side == self.negative_side) if number.side else number


@dataclass(frozen=True, kw_only=True)
class TemporalParser(PatternParser):
    order: str
    first_year: int = DEFAULT_FIRST_YEAR

    def parse_cells(self, cells: PatternColumn, parsed_patterns: list[ParsedPattern]) -> pa.Array:
        expected_fields = (not pa.types.is_time(self.type), bool(getattr(self.type, "tz", None)))
        temporals = [
            temporal
            if (temporal := parsed.temporal) and (temporal.has_date, temporal.has_zone) == expected_fields
            else None
            for parsed in parsed_patterns
        ]
        if pa.types.is_date(self.type):
            seconds, is_valid = parse_ticks(cells, temporals, self.order, 1, self.first_year)
            return to_arrow((seconds // 86400).astype(np.int32), is_valid, self.type)
        ticks_per_second = 10**9 if self.type.unit == "ns" else 10**6
        return to_arrow(
            *parse_ticks(cells, temporals, self.order, ticks_per_second, self.first_year), self.type
        )


def make_text_parser(reason: str) -> ColumnParser:
    """Return the parser of a column that resembles a typed one, but stays text because of `reason`."""
    return ColumnParser(pa.string(), f"kept as text, because {reason}. To convert it, set its type in types.")
