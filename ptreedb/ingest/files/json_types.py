"""Decide whether the strings in a JSON column may be converted to another type.

A quoted string becomes a number or a boolean only if the value prints with the same characters, and a date or a
time only if it is ISO 8601. The options `decimal` and `date_format` request conversion of other spellings.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ptreedb.ingest.context import format_excerpt
from ptreedb.ingest.inference.numbers import SYMBOL_UNIT
from ptreedb.ingest.inference.patterns import to_pattern
from ptreedb.ingest.inference.profile import classify_cell, parse_pattern
from ptreedb.planes.types import MAX_DECIMAL_PRECISION

_NUMBER = re.compile(r"(?!-[0.]*$)-?(?:0|[1-9][0-9]*)(?:\.(?P<fraction>[0-9]+))?")
_FLOAT = re.compile(r"-?(?:[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?|Infinity)")
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_SECONDS = r":[0-5][0-9](?:\.[0-9]{1,9})?"
_TIME = re.compile(_CLOCK + _SECONDS)
_TIMESTAMP = re.compile(
    rf"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}(?:[T ]{_CLOCK}(?:{_SECONDS})?(?P<zone>Z|[-+][0-9]{{2}}(?::?[0-9]{{2}})?)?)?"
)


@dataclass
class JsonColumnProfile:
    """The kinds of value seen in one column, over all files of a load."""

    options: Mapping[str, Any]
    kinds: set[str] = field(default_factory=set)
    has_literals: bool = False  # Unquoted numbers or booleans.
    has_strings: bool = False
    has_free_text: bool = False
    # The fraction digits of the quoted numbers, with None for a number that no DECIMAL holds.
    scales: set[int | None] = field(default_factory=set)
    fits_double: bool = True
    inexact_string: str | None = None  # A number, boolean or date that conversion would respell.

    def add_values(self, strings: pa.StringArray, literal_kinds: set[str]) -> None:
        """Record a batch: its quoted `strings`, and the kinds of its other values."""
        self.kinds |= literal_kinds
        self.has_literals |= not literal_kinds <= {"container"}
        strings = strings.drop_null()
        if not len(strings):
            return
        self.has_strings = True
        if not self.options["nulls"] and (kind := _get_common_timestamp_kind(strings)):
            self.kinds.add(kind)
            return
        is_known_text = self.has_free_text and not self.has_literals
        for text in (strings[:1] if is_known_text else strings.unique()).to_pylist():
            if self.has_free_text and not self.has_literals:
                # The remaining strings are not examined, so the column must stay text.
                self.kinds.add("text")
                return
            if text not in self.options["nulls"]:
                self._add_string(text)

    def get_required_type(self) -> pa.DataType | None:
        """Return the type that preserves every string, or None if type inference does."""
        if self.inexact_string is not None or len(self.kinds) > 1 or self.kinds & {"container", "text"}:
            return pa.string()
        if (self.has_free_text and not self.has_literals) or (self.has_strings and not self.kinds):
            return pa.string()
        if self.fits_double or self.scales == {0}:
            return None
        scale, *others = self.scales
        if scale is None or others or self.has_literals:
            return pa.string()
        return pa.decimal128(MAX_DECIMAL_PRECISION, scale)

    def describe_inexact_conversion(self) -> str | None:
        """Return why a column of quoted numbers or dates is text, or None if it has other text too."""
        if self.has_free_text or not (self.inexact_string or self.kinds == {"number"}):
            return None
        example = f" such as {format_excerpt(self.inexact_string)}" if self.inexact_string else ""
        return f"conversion would change quoted values{example}"

    def _add_string(self, text: str) -> None:
        number = _NUMBER.fullmatch(text)
        is_float = bool(_FLOAT.fullmatch(text)) and text != "-0" and _prints_as_float(text)
        if self.options["decimal"] and classify_cell(text) == "number":
            self.kinds.add("number")
        elif number or is_float:
            self.kinds.add("number")
            self.fits_double &= is_float
            self.scales.add(
                len(number["fraction"] or "") if number and len(text) <= MAX_DECIMAL_PRECISION else None
            )
        elif text in ("true", "false"):
            self.kinds.add("boolean")
        elif temporal_kind := _get_temporal_kind(text):
            self.kinds.add(temporal_kind)
        elif (kind := classify_cell(text, self.options["date_format"])) == "temporal" and self.options[
            "date_format"
        ]:
            self.kinds.add("timestamp")
        elif kind == "text" or (self.has_literals and _has_unit(text)):  # Unparsed among unquoted numbers.
            self.has_free_text = True
        elif kind != "missing":
            self.inexact_string = self.inexact_string or text


def _has_unit(text: str) -> bool:
    number = parse_pattern(to_pattern(text), None).number
    return bool(number and number.unit and not SYMBOL_UNIT.fullmatch(number.unit))


def _prints_as_float(text: str) -> bool:
    return text.endswith("Infinity") or repr(float(text)) in (text, f"{text}.0")


def _get_common_timestamp_kind(strings: pa.StringArray) -> str | None:
    """Return the kind of `strings` if all are valid ISO timestamps of one kind. This is a vectorized shortcut."""
    kind = _get_temporal_kind(strings[0].as_py())
    if kind in (None, "time") or pc.match_substring_regex(strings, f"^(?:{_TIMESTAMP.pattern})$").false_count:
        return None
    try:
        strings.cast(pa.timestamp("ns", None if kind == "timestamp" else "UTC"))
    except pa.ArrowInvalid:
        return None
    return kind


def _get_temporal_kind(text: str) -> str | None:
    if not (match := _TIMESTAMP.fullmatch(text)):
        return "time" if _TIME.fullmatch(text) else None
    try:
        date.fromisoformat(text[:10])
    except ValueError:
        return None
    return "timestamp with zone" if match["zone"] else "timestamp"
