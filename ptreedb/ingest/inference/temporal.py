"""Parse date, time and timestamp formats, and validate the values against the calendar."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from ptreedb.errors import LoadError
from ptreedb.ingest.inference.patterns import (
    ZERO,
    PatternColumn,
    Template,
    make_digit_template,
    make_literal_template,
)
from ptreedb.runtime.jit import inline_kernel, kernel

DAY_FIRST, MONTH_FIRST, YEAR_FIRST = ORDERS = ("day first", "month first", "year first")
# Two-digit years are 1940 to 2039, unless a column's years continue across 39 and 40.
DEFAULT_FIRST_YEAR = 1940
MIN_FIRST_YEAR = 1915
MAX_YEAR_GAP = 5  # Years at most this far apart are in the same century.
POSIX_FIRST_YEAR = 1969
MIN_NANOSECOND_YEAR, MAX_NANOSECOND_YEAR = 1678, 2261

_MONTH_NAMES = (  # English, German, French and Spanish. Three letters or more of a name are enough.
    "january januar janvier enero",
    "february februar février febrero",
    "march märz mrz mars marzo",
    "april avril abril",
    "may mai mayo",
    "june juni juin junio",
    "july juli juillet julio",
    "august août agosto",
    "september septembre septiembre",
    "october oktober octobre octubre",
    "november novembre noviembre",
    "december dezember décembre diciembre",
)
_MONTHS = {
    name[:length]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in range(4 if name.startswith("jui") else 3, len(name) + 1)
}

_FIELDS = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "d": r"(?P<day>\d\d?)",
    "b": r"(?P<name>[^\W\d_]{3,10})",
    "B": r"(?P<name>[^\W\d_]{3,10})",
    "a": r"[^\W\d_]{2,10}",
    "A": r"[^\W\d_]{2,10}",
    "H": r"(?P<hour>\d\d?)",
    "I": r"(?P<hour>\d\d?)",
    "M": r"(?P<minute>\d\d)",
    "S": r"(?P<second>\d\d)",
    "f": r"(?P<fraction>\d{1,9})",
    "p": r"(?P<meridiem>[ap])\.?m\.?",
    "z": r"(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[-+])(?P<zone_hour>\d\d)(?::?(?P<zone_minute>\d\d))?)",
}
_TIME = r"{H}:{M}(?::{S}(?:[.,]{f})?)?(?:\s?{p})?".format_map(_FIELDS)
_OPTIONAL_TIME = rf"(?:(?:[T:]|,?\s+){_TIME}(?:\s?{_FIELDS['z']})?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,?\s+)?"
_CTIME = _WEEKDAY + r"{b}\s+{d} {time}(?: {z})? {Y}".format(**_FIELDS, time=_TIME)
_PARTS = _FIELDS | {"year": r"(?P<year>\d{4}|\d\d)", "th": "(?:st|nd|rd|th)?", "gap": r"[-/.,\s]{1,2}"}
_DATES = [
    (order, re.compile(_WEEKDAY + pattern.format_map(_PARTS) + _OPTIONAL_TIME, re.IGNORECASE))
    for order, pattern in (
        (None, r"{Y}(?P<s>[-/.]|\.\s){m}(?P=s){d}\.?"),
        (None, r"{Y}[年년]\s?{m}[月월]\s?{d}[日일]"),
        (None, r"{Y}{gap}{b}{gap}{d}"),
        (None, r"{d}{th}(?:{gap})?{b}(?:{gap})?{year}"),
        (None, r"{b}{gap}{d}{th}{gap}{year}"),
        (DAY_FIRST, r"{d}(?P<s>[-/.]|\.\s){m}(?P=s){year}"),
        (MONTH_FIRST, r"{m}(?P<s>[-/.]|\.\s){d}(?P=s){year}"),
        (YEAR_FIRST, r"{y}-(?P<month>\d\d)-(?P<day>\d\d)"),
    )
] + [(None, re.compile(pattern, re.IGNORECASE)) for pattern in (_CTIME, _TIME)]
_ISO = re.compile(r"[09]{4}-[09]9-[09]9(?:[T ][09]9:[09]9(?::[09]9(?:\.[09]{1,6})?)?)?")

# The fields that a template writes, in order. Each default also fixes the field's width.
_FIELD_DEFAULTS = {
    "year": "1970",
    "month": "01",
    "day": "01",
    "short_year": "0",
    "hour": "00",
    "minute": "00",
    "second": "00",
    "meridiem": "0",
    "west": "0",
    "zone_hour": "00",
    "zone_minute": "00",
    "fraction": "000000000",
}
_SPANS = tuple(pairwise(accumulate(map(len, _FIELD_DEFAULTS.values()), initial=0)))
_YEAR, _MONTH, _DAY, _SHORT_YEAR, _HOUR, _MINUTE, _SECOND = _SPANS[:7]
_MERIDIEM, _WEST, _ZONE_HOUR, _ZONE_MINUTE, _FRACTION = _SPANS[7:]


@dataclass(frozen=True)
class TemporalPattern:
    """A parsed date or time pattern. `templates` has an entry for each field order under which it is valid."""

    templates: dict[str, Template]
    has_date: bool
    has_time: bool
    has_zone: bool
    fraction_digits: int
    is_ambiguous: bool
    has_short_year: bool


def parse_temporal_pattern(pattern: str, date_format: str | None) -> TemporalPattern | None:
    """Parse `pattern` as a date or time, or return None. `date_format` takes precedence."""
    matches: dict[str | None, re.Match[str]] = {}
    for order, regex in [(None, compile_date_format(date_format)), *_DATES] if date_format else _DATES:
        if (match := regex.fullmatch(pattern)) and (
            match.groupdict().get("name") or "may"
        ).lower() in _MONTHS:
            matches[order] = match
            if order is None:
                break
    if not matches:
        return None
    fields = next(iter(matches.values())).groupdict()
    return TemporalPattern(
        {
            order: _build_template(match)
            for order in ORDERS
            if (match := matches.get(None) or matches.get(order))
        },
        has_date="year" in fields,
        has_time=bool(fields.get("hour")),
        has_zone=bool(fields.get("zone")),
        fraction_digits=len(fields.get("fraction") or ""),
        is_ambiguous=None not in matches,
        has_short_year=len(fields.get("year") or "") == 2,
    )


def find_first_year(short_years: Collection[int]) -> int | None:
    """Return the start of the 100 years that a column's two-digit years are in, or None if that is ambiguous.

    Years from 35 to 90 are birth years of the 1900s. Years from 25 to 55 may be those, or maturity dates.
    """
    first = DEFAULT_FIRST_YEAR % 100
    later = min((year for year in short_years if year >= first), default=None)
    for year in sorted((year for year in short_years if year < first), reverse=True):
        if later is None or later - year > MAX_YEAR_GAP:
            break
        first = later = year
    first += 1900
    if first == DEFAULT_FIRST_YEAR:
        return first
    return first if first >= MIN_FIRST_YEAR and 1900 + max(short_years) >= POSIX_FIRST_YEAR else None


def is_iso(pattern: str) -> bool:
    """Return whether Arrow parses dates or timestamps of `pattern` directly."""
    return bool(_ISO.fullmatch(pattern))


@cache
def compile_date_format(date_format: str) -> re.Pattern[str]:
    """Compile a strptime format to a regular expression over patterns. A date format also accepts a time."""
    parts = re.split("%(.)", date_format)
    try:
        pattern = "".join(_FIELDS[part] if index % 2 else re.escape(part) for index, part in enumerate(parts))
        compiled = re.compile(pattern if "<hour>" in pattern else pattern + _OPTIONAL_TIME, re.IGNORECASE)
    except KeyError, re.error:
        compiled = None
    if not compiled or not ("<year>" in pattern or ("<hour>" in pattern and "<day>" not in pattern)):
        codes = " ".join(f"%{code}" for code in _FIELDS)
        raise LoadError(
            f"date_format {date_format!r} is invalid. Use a format such as '%d/%m/%Y', with the codes {codes}."
        )
    return compiled


def parse_ticks(
    cells: PatternColumn,
    temporals: Sequence[TemporalPattern | None],
    order: str,
    ticks_per_second: int,
    first_year: int = DEFAULT_FIRST_YEAR,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell as ticks since 1970 UTC (int64[n]), and whether it is a valid date and time (bool[n])."""
    templates = [temporal.templates.get(order) if temporal else None for temporal in temporals]
    used_patterns = [temporal for temporal in temporals if temporal]
    width = _HOUR[0]
    if any(temporal.has_time for temporal in used_patterns):
        width = _FRACTION[0] + max(temporal.fraction_digits for temporal in used_patterns)
    digits, ticks = cells.apply_templates(templates, width), np.empty(len(cells.texts), np.int64)
    is_valid, has_date = np.empty(len(ticks), bool), any(temporal.has_date for temporal in used_patterns)
    _compute_ticks(digits, _get_month_starts(), first_year, ticks_per_second, has_date, ticks, is_valid)
    return ticks, is_valid


@inline_kernel
def _read_field(digits: np.ndarray, row: int, span: tuple[int, int]) -> int:
    value = 0
    for offset in range(span[0], span[1]):
        value = value * 10 + digits[row, offset] - ZERO
    return value


@kernel
def _compute_ticks(
    digits: np.ndarray,
    month_starts: np.ndarray,
    first_year: int,
    ticks_per_second: int,
    has_date: bool,
    ticks: np.ndarray,
    is_valid: np.ndarray,
) -> None:
    """Fill `ticks` and `is_valid` from the output of templates. A row of `digits` that is all '0' is invalid."""
    width = digits.shape[1]
    fraction_scale = ticks_per_second // 10 ** max(0, width - _FRACTION[0])
    for row in range(len(ticks)):
        year, month = _read_field(digits, row, _YEAR), _read_field(digits, row, _MONTH)
        if _read_field(digits, row, _SHORT_YEAR):
            year += 2000 if year < first_year % 100 else 1900
        months = year * 12 + month - 1 if 1 <= month <= 12 else 0
        days = month_starts[months] + _read_field(digits, row, _DAY) - 1
        is_in_range = ticks_per_second <= 10**6 or MIN_NANOSECOND_YEAR <= year <= MAX_NANOSECOND_YEAR
        is_valid[row] = (
            is_in_range and 1 <= month <= 12 and month_starts[months] <= days < month_starts[months + 1]
        )
        ticks[row] = days * 86400 * ticks_per_second
        if width > _HOUR[0]:
            hour, minute = _read_field(digits, row, _HOUR), _read_field(digits, row, _MINUTE)
            second, meridiem = _read_field(digits, row, _SECOND), _read_field(digits, row, _MERIDIEM)
            ends_day = has_date and hour == 24 and minute + second + meridiem == 0
            is_valid[row] &= ends_day or (hour < (13 if meridiem else 24) and minute < 60 and second < 60)
            if meridiem:
                hour = hour % 12 + (meridiem - 1) * 12
            zone_minutes = _read_field(digits, row, _ZONE_HOUR) * 60 + _read_field(digits, row, _ZONE_MINUTE)
            minute += zone_minutes if _read_field(digits, row, _WEST) else -zone_minutes
            ticks[row] += (hour * 3600 + minute * 60 + second) * ticks_per_second
            ticks[row] += _read_field(digits, row, (_FRACTION[0], width)) * fraction_scale


@cache
def _get_month_starts() -> np.ndarray:
    """Return the first day of each month of the years 0 to 9999, in days since 1970."""
    return np.arange("0000-01", "10000-02", dtype="datetime64[M]").astype("datetime64[D]").view(np.int64)


def _build_template(match: re.Match[str]) -> Template:
    fields = {name: text for name, text in match.groupdict().items() if text}
    constants = {
        "month": f"{_MONTHS[fields['name'].lower()]:02}" if "name" in fields else None,
        "short_year": str(int(len(fields.get("year", "")) == 2)),
        "meridiem": {"a": "1", "p": "2"}.get(fields.get("meridiem", "").lower()),
        "west": str(int(fields.get("sign") == "-")),
    }
    template: Template = ()
    for name, default in _FIELD_DEFAULTS.items():
        if constants.get(name) or name not in fields:
            template += make_literal_template(constants.get(name) or default)
        else:
            copied = make_digit_template(match.string, match.span(name))
            zeros = make_literal_template("0" * (len(default) - len(copied)))
            template += copied + zeros if name == "fraction" else zeros + copied
    return template
