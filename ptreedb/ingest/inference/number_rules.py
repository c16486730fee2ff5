"""Choose the decimal separator, the unit and the type of a column of numbers, or keep it as text.

The separator comes from the option `decimal`, the append target, the column itself, or the other columns. Without
evidence it is not guessed.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pyarrow as pa

from ptreedb.errors import LoadError
from ptreedb.ingest.inference.hints import ColumnFormat, ColumnHints, FileHints
from ptreedb.ingest.inference.numbers import DOUBLE_DIGITS, SYMBOL_UNIT, DigitLayout, is_canonical
from ptreedb.ingest.inference.parsers import ColumnParser, NumberParser, make_text_parser
from ptreedb.ingest.inference.profile import BOUND, ColumnProfile, is_nearly_all
from ptreedb.planes.types import MAX_DECIMAL_PRECISION

FLOAT_DIGITS = 6
MAX_PRINTED_DOUBLE_DIGITS = 17
MAX_MONEY_SCALE = 6
MIN_PHONE_DIGITS = 9
MIN_MEASUREMENT_DIGITS = 3
MAX_PLACEHOLDER_WORDS = 4
MIN_LABEL_WORDS = 8  # This many distinct words, in at least MIN_LABEL_FRACTION of the cells, are not typos.
MIN_LABEL_FRACTION = 0.01
MAX_UNIT_CANDIDATES = 3
GROUP_SEPARATORS = {".": ",", ",": "."}
SUBUNIT_SYMBOLS = ("¢", "‰")
IPV4_PATTERN = re.compile(r"\d{1,3}(\.\d{3}){3}")
CODE_PATTERN = re.compile(r"(?P<prefix>[A-Z]{1,4}-?)?(?P<digits>\d{3,})(?(prefix)[A-Z]{0,2}|-?[A-Z]{1,2})")
CHOICE_LIST_PATTERN = re.compile(r"9{1,2}(,9{1,2})*")
WORD_PATTERN = re.compile(r"[^\W\d]\D{0,24}")

type Layouts = Mapping[str, DigitLayout]  # Keyed by pattern.


def collect_decimal_separators(
    columns: Iterable[tuple[ColumnProfile, ColumnHints]], file_hints: FileHints
) -> dict[str, bool]:
    """Map each decimal separator that a numeric column proves to whether such a column also has digit groups."""
    separators: dict[str, bool] = {}
    for profile, hints in columns:
        separator = _infer_column_separator(profile)
        if separator and _build_parser(profile, hints, file_hints, separator).type != pa.string():
            separators[separator] = separators.get(separator, False) or _has_digit_groups(profile, separator)
    return separators


def choose_number_parser(
    profile: ColumnProfile, hints: ColumnHints, file_hints: FileHints, file_separators: Mapping[str, bool]
) -> ColumnParser:
    """Return the parser of a column of numbers. `file_separators` is from `collect_decimal_separators`."""
    is_unconstrained = hints.required_type is None and hints.stored_type is None
    if is_unconstrained and _is_choice_list(profile, file_hints, file_separators):
        return make_text_parser("cells such as 1,3 look like lists of choices")
    separator = file_hints.decimal_separator or _choose_decimal_separator(
        profile, hints, file_hints, file_separators
    )
    parser = _build_parser(profile, hints, file_hints, separator)
    is_proven = (
        file_hints.decimal_separator
        or file_separators.keys() == {separator}
        or any("." in pattern or "," in pattern for pattern in profile.get_numbers())
    )
    if not is_proven or parser.type == pa.string():
        return parser
    format_ = replace(parser.format, decimal_separator=separator, field_separator=file_hints.field_separator)
    return replace(parser, format=format_)


def _infer_column_separator(profile: ColumnProfile) -> str | None:
    """Return the decimal separator that most of the unambiguous cells have."""
    votes: Counter[str] = Counter()
    for pattern, number in profile.get_numbers().items():
        if len(number.layouts) == 1:
            votes.update(dict.fromkeys(number.layouts, profile.pattern_counts[pattern]))
    return max(".,", key=votes.__getitem__) if votes else None


def _has_digit_groups(profile: ColumnProfile, separator: str) -> bool:
    """Return whether a cell such as 1.234,5 proves that the other separator groups digits."""
    return any(
        number.layouts.keys() == {separator} and GROUP_SEPARATORS[separator] in pattern
        for pattern, number in profile.get_numbers().items()
    )


def _is_choice_list(
    profile: ColumnProfile, file_hints: FileHints, file_separators: Mapping[str, bool]
) -> bool:
    """Return whether the commas separate the answers to a multiple-choice question, as in 1,3 and 1,3,5."""
    patterns = profile.get_numbers()
    if file_hints.decimal_separator or not all(map(CHOICE_LIST_PATTERN.fullmatch, patterns)):
        return False
    if not any("," in pattern for pattern in patterns):
        return False
    has_longer_list = any(map(CHOICE_LIST_PATTERN.fullmatch, profile.text_pattern_counts))
    return has_longer_list or ("." in file_separators and file_hints.field_separator not in ("", ";"))


def _choose_decimal_separator(
    profile: ColumnProfile, hints: ColumnHints, file_hints: FileHints, file_separators: Mapping[str, bool]
) -> str:
    """Return the column's decimal separator. Raise LoadError if a cell such as 1.234 is ambiguous."""
    numbers = profile.get_numbers()
    ambiguous = [pattern for pattern, number in numbers.items() if number.is_ambiguous]
    column_separator = _infer_column_separator(profile)
    stored = hints.stored_format
    if not ambiguous:
        return column_separator or stored.decimal_separator or "."
    field_separator = file_hints.field_separator
    used_separators = {separator for separator in ".," if any(separator in pattern for pattern in ambiguous)}
    has_only_points = used_separators == {"."}
    # A native number, or an unquoted one between commas, is almost certainly a fraction.
    is_point_literal = has_only_points and field_separator in ("", ",") and not file_hints.has_quoted_numbers
    is_mostly_ambiguous = is_nearly_all(profile.sum_counts(ambiguous), profile.value_count)
    if column_separator:
        # A stray 1,5 or 1.234.567 must not turn the fractions around it into thousands, nor the reverse.
        if stored.decimal_separator not in (None, column_separator) and is_mostly_ambiguous:
            raise _make_ambiguity_error(hints.name, has_only_points)
        if column_separator in (".", stored.decimal_separator) or not is_point_literal:
            return column_separator
        if _has_digit_groups(profile, ",") and not is_mostly_ambiguous:
            return column_separator
    elif is_point_literal:
        if stored.decimal_separator != "," or (stored.field_separator and not field_separator):
            return "."
        if stored.field_separator == field_separator == "," and "." not in file_separators:
            return ","
    elif stored.decimal_separator:
        if file_separators.keys() != {GROUP_SEPARATORS[stored.decimal_separator]}:
            return stored.decimal_separator
    else:
        # Digit grouping leaves small numbers without a separator, as in 987 and 1.234.
        has_small_integers = len(ambiguous) < len(numbers)
        if len(file_separators) == 1:
            ((separator, has_groups),) = file_separators.items()
            is_conventional = separator == ("," if field_separator == ";" else ".")
            may_be_native = has_only_points and not field_separator
            has_evidence = has_groups or is_conventional or has_small_integers
            if used_separators == {separator} or (has_evidence and not may_be_native):
                return separator
        elif has_only_points:
            # An earlier file of a table without a stored format may have had a decimal comma.
            is_uncertain = field_separator == ";" or has_small_integers or hints.has_stored_rows
            if field_separator in ("", ",") or not is_uncertain:
                return "."
    raise _make_ambiguity_error(hints.name, has_only_points)


def _make_ambiguity_error(name: str, has_only_points: bool) -> LoadError:
    return LoadError(
        f"Column {name!r} has numbers like {'1.234' if has_only_points else '1,234'}, in which the separator may "
        "group digits or start a fraction. Set decimal='.' or decimal=','."
    )


def _build_parser(
    profile: ColumnProfile, hints: ColumnHints, file_hints: FileHints, separator: str
) -> ColumnParser:
    """Return the parser for the decimal `separator`, or a text parser if the cells are not quantities."""
    required, stored = hints.required_type, hints.stored_type
    is_append = stored is not None and not pa.types.is_string(stored)
    parser = NumberParser(pa.float64(), decimal_separator=separator)
    parser = replace(parser, unit=_choose_unit(profile, hints, parser))
    if (
        is_append
        and pa.types.is_integer(stored)
        and required is None
        and not hints.stored_format.is_zero_padded
    ):
        parser = _exclude_leading_zeros(profile, hints, parser)
    layouts = _match_layouts(profile, parser)
    match_count = profile.sum_counts(layouts)
    if required is None:
        if is_append:
            reason = None if match_count * 2 >= profile.value_count else _describe_mismatch(profile, layouts)
        else:
            reason = _describe_text_column(profile, layouts, parser.unit, file_hints)
        if reason:
            return make_text_parser(reason)

    type_ = _choose_type(profile, list(layouts.values()), stored)
    # Parsing text as a float rounds unchecked, so `apply_overrides` casts to a float that `types` requires.
    if required is not None and (
        pa.types.is_decimal(required) or (pa.types.is_floating(required) and not hints.is_overridden)
    ):
        type_ = required
    checks_rounding = type_ == pa.float64() and profile.large_integer_count > 0
    if (
        checks_rounding
        and required is None
        and not is_append
        and profile.large_integer_count * 2 > match_count
    ):
        return make_text_parser("DOUBLE would round its integers, and no other type fits all of its numbers")

    numbers = list(filter(parser.accepts_pattern, profile.get_numbers().values()))
    sides = {number.side for number in numbers} - {""}
    has_unmarked = hints.has_stored_rows or any(
        not number.side and "9" in pattern.partition(separator)[0]
        for pattern, number in zip(layouts, numbers, strict=True)
    )
    # Where only credits are marked, they are the opposite of the unmarked amounts.
    negative_side = hints.stored_format.negative_side or ("CR" if sides == {"CR"} and has_unmarked else "DR")
    is_zero_padded = any(layout.has_leading_zero and layout.is_integer for layout in layouts.values())
    conversions = {
        "a decimal comma": separator == "," and any(layout.fraction_digits for layout in layouts.values()),
        "digit grouping": any(layout.is_grouped for layout in layouts.values()),
        f"{parser.unit} removed": any(number.unit for number in numbers),
        f"{negative_side} as negative": sides,
        "leading zeros removed": is_zero_padded and required is None,
        "footnote marks removed": any(number.has_footnote for number in numbers),
    }
    applied = [description for description, applies in conversions.items() if applies]
    note = f"read with {' and '.join(applied)}." if applied else ""
    format_ = ColumnFormat(
        unit=parser.unit or None,
        negative_side=negative_side if sides else None,
        is_zero_padded=is_zero_padded or None,
    )
    is_complete = match_count == profile.value_count and not checks_rounding
    is_castable = separator == "." and all(is_canonical(pattern, ".") for pattern in layouts)
    if is_complete and is_castable and profile.pattern_counts.keys() <= {"", *layouts}:
        return ColumnParser(type_, note, format_)
    return replace(
        parser,
        type=type_,
        note=note,
        format=format_,
        negative_side=negative_side,
        checks_rounding=checks_rounding,
        parses_all_cells=is_complete,
    )


def _match_layouts(profile: ColumnProfile, parser: NumberParser) -> Layouts:
    """Return the digit layout of each pattern that `parser` accepts."""
    return {
        pattern: number.layouts[parser.decimal_separator]
        for pattern, number in profile.get_numbers().items()
        if parser.accepts_pattern(number)
    }


def _choose_unit(profile: ColumnProfile, hints: ColumnHints, parser: NumberParser) -> str:
    """Return the unit that fits the most cells. Raise LoadError if it may differ from the append target's."""
    unit_counts: Counter[str] = Counter()
    for pattern, number in profile.get_numbers().items():
        unit_counts[number.unit] += profile.pattern_counts[pattern]
    stored_unit = hints.stored_format.unit or ""

    def rank_unit(unit: str) -> tuple[int, bool, int]:
        match_count = profile.sum_counts(_match_layouts(profile, replace(parser, unit=unit)))
        return match_count, unit == stored_unit, unit_counts[unit]

    unit = max((unit for unit, _ in unit_counts.most_common(MAX_UNIT_CANDIDATES)), key=rank_unit, default="")
    if unit in ("", stored_unit) or not (stored_unit or hints.has_stored_rows):
        return unit
    if stored_unit:
        if rank_unit(stored_unit)[0] * 2 >= profile.value_count:
            return stored_unit
        raise LoadError(
            f"Column {hints.name!r} has values in {unit!r}, but the table stores it in {stored_unit!r}. "
            f"Convert the values to {stored_unit!r} first."
        )
    if hints.required_type is None and (unit in SUBUNIT_SYMBOLS or not SYMBOL_UNIT.fullmatch(unit)):
        raise LoadError(
            f"Column {hints.name!r} has values in {unit!r}, but the table does not record the column's unit. "
            f"If it is {unit!r} too, set types={{{hints.name!r}: 'DOUBLE'}}. Otherwise convert the values first."
        )
    return unit


def _exclude_leading_zeros(profile: ColumnProfile, hints: ColumnHints, parser: NumberParser) -> NumberParser:
    """Return `parser` with codes such as 01234 rejected. Raise LoadError if they are the majority."""
    strict_parser = replace(parser, accepts_leading_zeros=False)
    padded = _match_layouts(profile, parser).keys() - _match_layouts(profile, strict_parser).keys()
    if profile.sum_counts(padded) * 2 > profile.value_count:
        raise LoadError(
            f"Column {hints.name!r} has leading zeros, which its type in the table, {hints.stored_type}, would "
            f"drop. Change that type to VARCHAR, or set types={{{hints.name!r}: 'BIGINT'}} to drop them."
        )
    return strict_parser


def _describe_mismatch(profile: ColumnProfile, layouts: Layouts) -> str:
    return (
        f"only {profile.sum_counts(layouts):,} of its {profile.value_count:,} cells are numbers of one kind"
    )


def _describe_text_column(
    profile: ColumnProfile, layouts: Layouts, unit: str, file_hints: FileHints
) -> str | None:
    """Return why a column in which most cells are numbers is text, or None if it is numeric."""
    units = {number.unit for number in profile.get_numbers().values()}
    if len(symbols := sorted(filter(SYMBOL_UNIT.fullmatch, units))) > 1:
        return f"it mixes {' and '.join(symbols)}"
    words = list(filter(WORD_PATTERN.fullmatch, profile.text_pattern_counts))
    placeholder_count = _count_placeholders(profile, layouts, words)
    if not is_nearly_all(profile.sum_counts(layouts), profile.value_count - placeholder_count):
        return _describe_mismatch(profile, layouts)
    if (
        len(words) >= MIN_LABEL_WORDS
        and profile.sum_counts(words) >= MIN_LABEL_FRACTION * profile.value_count
    ):
        return f"it has {len(words):,} different words among its numbers"
    if not file_hints.decimal_separator and all(map(IPV4_PATTERN.fullmatch, layouts)):
        return "these look like IP addresses"
    if not all(layout.is_integer for layout in layouts.values()):
        return None
    if any(layout.has_leading_zero for layout in layouts.values()):
        return "there are leading zeros"
    long_patterns = [pattern for pattern, layout in layouts.items() if layout.integer_digits > DOUBLE_DIGITS]
    if profile.exceeds_int64 and profile.sum_counts(long_patterns) * 2 > profile.value_count:
        return "there are identifiers too long for BIGINT"
    if all(
        pattern[0] == "+" and layout.integer_digits >= MIN_PHONE_DIGITS for pattern, layout in layouts.items()
    ):
        return "these look like phone numbers"
    if not unit and _has_codes(profile, layouts):
        return "it has codes of letters and digits"
    return None


def _count_placeholders(profile: ColumnProfile, layouts: Layouts, words: list[str]) -> int:
    """Count the cells in which a bound, or one of a few `words` such as `suppressed`, replaces a measurement.

    Among short numbers a word may be a size, and among integers of one length several words are probably labels.
    """
    placeholders = [*words, *filter(BOUND.fullmatch, profile.text_pattern_counts)]
    digit_counts = {layout.integer_digits + (layout.fraction_digits or 0) for layout in layouts.values()}
    is_fixed_width = len(digit_counts) == 1 and all(map(str.isdecimal, layouts))
    if max(digit_counts, default=0) < MIN_MEASUREMENT_DIGITS or (is_fixed_width and len(words) > 1):
        return 0
    return profile.sum_counts(placeholders) if len(placeholders) <= MAX_PLACEHOLDER_WORDS else 0


def _has_codes(profile: ColumnProfile, layouts: Layouts) -> bool:
    """Return whether a cell such as C536366 or 85123A has as many digits as the column's unsigned integers."""
    if not all(map(str.isdecimal, layouts)):
        return False
    width_counts: Counter[int] = Counter()
    for pattern in layouts:
        width_counts[len(pattern)] += profile.pattern_counts[pattern]
    for pattern in (*profile.text_pattern_counts, *profile.pattern_counts):
        if code := CODE_PATTERN.fullmatch(pattern):
            count = width_counts[len(code["digits"])]
            # A suffix may be a unit, as in 150K, unless the integers have a fixed width.
            if count and (code["prefix"] or is_nearly_all(count, width_counts.total())):
                return True
    return False


def _choose_type(
    profile: ColumnProfile, layouts: list[DigitLayout], stored: pa.DataType | None
) -> pa.DataType:
    if all(layout.is_integer for layout in layouts) and not profile.exceeds_int64:
        return pa.int64()
    scale = max((layout.fraction_digits or 0 for layout in layouts), default=0)
    precision = max((layout.integer_digits for layout in layouts), default=0) + scale
    if precision > MAX_DECIMAL_PRECISION or any(layout.has_exponent for layout in layouts):
        return pa.float64()
    if stored is not None and stored == pa.float32() and precision <= FLOAT_DIGITS:
        return stored
    needs_decimal = (
        (stored is not None and pa.types.is_decimal(stored))
        or profile.large_integer_count
        or (scale <= MAX_MONEY_SCALE and any(map(_exceeds_double, layouts)))
    )
    return pa.decimal128(MAX_DECIMAL_PRECISION, scale) if needs_decimal else pa.float64()


def _exceeds_double(layout: DigitLayout) -> bool:
    """Return whether DOUBLE might lose a digit. Up to 17 digits are probably a printed DOUBLE, except for money."""
    max_digits = DOUBLE_DIGITS if layout.fraction_digits in (None, 2) else MAX_PRINTED_DOUBLE_DIGITS
    return layout.integer_digits + (layout.fraction_digits or 0) > max_digits
