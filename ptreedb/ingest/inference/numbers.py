"""Parse number formats: decimal separators, digit groups, signs, parentheses, currencies and units."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ptreedb.ingest.inference.patterns import (
    PatternColumn,
    Template,
    build_string_array,
    get_string_buffers,
    make_digit_template,
    make_literal_template,
)

DOUBLE_DIGITS = 15  # DOUBLE preserves any number that has this many digits.
MAX_EXACT_INTEGER = 2**53
MINUS = "-\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}"
POINTS = ".\N{FULLWIDTH FULL STOP}"
GROUPING = r"\s'\N{RIGHT SINGLE QUOTATION MARK}"
CURRENCY = (
    r"(?:[A-Z]{0,3}[$¢-¥\u20a0-\u20c0฿￥]|USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|RMB|INR|SEK|NOK|DKK|PLN|CZK|HUF"
    r"|BRL|MXN|ZAR|RUB|TRY|KRW|HKD|SGD|(?:Rs|Rp|kr|Fr)\.?|zł|Kč|Ft|円|元)"
)
# A column's cells may omit one of these symbols, but not a unit such as `k`.
SYMBOL_UNIT = re.compile(rf"{CURRENCY}|[%‰]")
RATIO_UNITS = ("%", "‰")
# Statistics offices flag a value as estimated, provisional, revised, unreliable, or after a break.
_FOOTNOTE = re.compile(r"(?<=[\d%])(?: ?[*†‡#§]{1,3}| [bepru]{1,3}| ?[(\[][a-zA-Z][)\]]| ?\[\d\d?\])$")
# Debit or credit. As a prefix it requires cents, because CR 1234 is more probably a code.
_SIDE = re.compile(r"(?<![a-z])[DC]R\.?$|^[DC]R\.?(?=\s.*[.,]\d\d$)", re.IGNORECASE)

_SIGNS = rf"[{MINUS}+(\s]*"
_NUMBER = re.compile(
    rf"(?P<left>{_SIGNS}(?P<before>{CURRENCY}|%)?{_SIGNS})"
    rf"(?P<body>[.,]?\d(?:[{POINTS},{GROUPING}]?\d)*(?:\.(?![{MINUS}]))?)(?:[.,][{MINUS}]+)?"  # `5,-` is five.
    rf"(?:(?:[eE]|D(?=[-+]))(?P<exponent>[-+]?\d+))?"
    rf"(?P<right>[{MINUS})]?(?:\s*(?P<after>{SYMBOL_UNIT.pattern}|°[CF]?|[℃℉])|\s*(?P<word>(?<=\s)[^\W\d_]|[^\W\d_][^\d\s().,-]+))?"
    rf"\s*[{MINUS})]?)"
)
_BODY = {
    decimal_separator: re.compile(
        # Groups are of three digits, or of two as in India but for the last. 1.10.100 is a version number.
        rf"(?P<integer>\d*|(?!0)\d{{1,3}}(?P<g>[{other}{GROUPING}])"
        rf"(?:(?:\d{{3}}(?P=g))*|(?<!\.)(?:\d\d(?P=g))*)\d{{3}})"
        rf"(?:[{POINTS if decimal_separator == '.' else decimal_separator}](?P<fraction>\d*))?"
    )
    for decimal_separator, other in (".,", ",.")
}
_ACCOUNTING_ZERO = re.compile(rf"(?P<before>{CURRENCY})\s*[{MINUS}]|[{MINUS}]\s*(?P<after>{CURRENCY})")
_INFINITY = re.compile(r"[-+]?(?:inf|infinity|∞)", re.IGNORECASE)
_CANONICAL = {
    decimal_separator: re.compile(rf"-?[0-9]*[{decimal_separator}]?[0-9]*(?:[eE][-+]?[0-9]+)?")
    for decimal_separator in ".,"
}
_COMMA_TO_POINT = np.uint8(ord(".") - ord(","))


@dataclass(frozen=True)
class DigitLayout:
    """The digits of a number pattern under one decimal separator. `template` writes the unsigned canonical text."""

    template: Template
    integer_digits: int
    fraction_digits: int | None = None
    has_exponent: bool = False
    has_leading_zero: bool = False
    is_grouped: bool = False
    is_below_one: bool = False

    @property
    def is_integer(self) -> bool:
        return self.fraction_digits is None and not self.has_exponent


@dataclass(frozen=True)
class NumberPattern:
    """A parsed number pattern. `layouts` has an entry for each decimal separator under which it is valid."""

    layouts: dict[str, DigitLayout]
    is_negative: bool = False
    unit: str = ""
    has_footnote: bool = False
    side: str = ""  # DR or CR, if the sign is written as a debit or a credit.

    @property
    def is_ambiguous(self) -> bool:
        return len(self.layouts) == 2 and self.layouts["."] != self.layouts[","]


def parse_number_pattern(pattern: str) -> NumberPattern | None:
    """Parse `pattern` as a number, or return None."""
    if side := _SIDE.search(pattern):
        # Spaces replace a prefix, so that the offsets of the digits stay valid.
        amount = pattern[: side.start()].rstrip() or " " * side.end() + pattern[side.end() :]
        number = parse_number_pattern(amount)
        if not number or number.is_negative or number.side:
            return None
        name = side[0][:2].upper()
        return replace(number, is_negative=name == "DR", side=name)
    if _INFINITY.fullmatch(pattern):
        return NumberPattern(
            dict.fromkeys(".,", DigitLayout(make_literal_template("1e999"), 1, has_exponent=True)),
            pattern[0] == "-",
        )
    if zero := _ACCOUNTING_ZERO.fullmatch(pattern):
        return NumberPattern(
            dict.fromkeys(".,", DigitLayout(make_literal_template("0"), 1)),
            unit=zero["before"] or zero["after"],
        )
    if not (match := _NUMBER.fullmatch(_FOOTNOTE.sub("", pattern))):
        return None
    signs = re.sub(rf"[^{MINUS}+()]", "", match["left"] + "|" + match["right"])
    units = [unit for unit in match.group("before", "after", "word") if unit]
    if len(units) > 1 or signs not in ("", "+", "()", *MINUS) or (signs == "()" and match["word"]):
        return None
    layouts = {
        decimal_separator: layout
        for decimal_separator in ".,"
        if (layout := _parse_digits(match, decimal_separator))
    }
    if match["before"] in ("$", "£", "¥", "₹") and len(layouts) == 2 and "," in match["body"]:
        del layouts[","]  # With these currencies, the comma in $1,234 always groups digits.
    return (
        NumberPattern(layouts, signs not in ("", "+"), "".join(units), match.string != pattern)
        if layouts
        else None
    )


def is_canonical(pattern: str, decimal_separator: str) -> bool:
    """Return whether Arrow parses numbers of `pattern` directly, once `decimal_separator` is replaced by a point."""
    return bool(_CANONICAL[decimal_separator].fullmatch(pattern))


def to_canonical_text(
    cells: PatternColumn, numbers: Sequence[NumberPattern | None], decimal_separator: str
) -> pa.StringArray:
    """Rewrite `cells` as numbers that Arrow parses. `numbers` has one entry per pattern; None gives NULL."""
    is_valid = cells.broadcast_flags([number is not None for number in numbers])
    if all(
        is_canonical(pattern, decimal_separator)
        for pattern, number in zip(cells.patterns, numbers, strict=True)
        if number
    ):
        offsets, data = get_string_buffers(cells.texts)
        return build_string_array(
            offsets,
            data if decimal_separator == "." else data + (data == ord(",")) * _COMMA_TO_POINT,
            is_valid,
        )
    width = 1 + max(len(number.layouts[decimal_separator].template) for number in numbers if number)

    def pad_template(number: NumberPattern) -> Template:
        template = number.layouts[decimal_separator].template
        return (
            make_literal_template(("-" if number.is_negative else "").ljust(width - len(template), "0"))
            + template
        )

    output = cells.apply_templates([pad_template(number) if number else None for number in numbers], width)
    return build_string_array(np.arange(len(is_valid) + 1, dtype=np.int32) * width, output.ravel(), is_valid)


def _parse_digits(number: re.Match[str], decimal_separator: str) -> DigitLayout | None:
    pattern = number.string
    body = _BODY[decimal_separator].fullmatch(pattern, *number.span("body"))
    if not body or (body["g"] and number["exponent"]):
        return None
    template = integer_part = make_digit_template(pattern, body.span("integer"))
    if body["fraction"]:
        template += make_literal_template(".") + make_digit_template(pattern, body.span("fraction"))
    if exponent := number["exponent"]:
        template += make_literal_template("e-" if exponent[0] == "-" else "e") + make_digit_template(
            pattern, number.span("exponent")
        )
    return DigitLayout(
        template,
        len(integer_part),
        None if body["fraction"] is None else len(body["fraction"]),
        has_exponent=bool(exponent),
        has_leading_zero=len(integer_part) > 1 and body["integer"][0] == "0",
        is_grouped=bool(body["g"]),
        is_below_one=body["integer"] in ("", "0") and bool(body["fraction"]),
    )
