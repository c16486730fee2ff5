"""Choose an exact type for a server's column whose declared type admits values that Arrow's does not."""

from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common.arrow import text_to_arrow
from ptreedb.ingest.inference.numbers import DOUBLE_DIGITS
from ptreedb.planes.types import MAX_DECIMAL_PRECISION

RESERVED_INTEGER_DIGITS = 19  # Trailing zeros are kept only if they leave this many digits for later appends.


@dataclass
class NumericStatistics:
    """The maximum digit counts of a NUMERIC column, which may have any precision and may contain NaN."""

    integer_digits: int = 0
    printed_scale: int = 0
    required_scale: int = 0
    is_finite: bool = True
    fits_double: bool = True

    def add(self, texts: pa.StringArray, declared_type: pa.DataType) -> None:
        """Include a batch of printed values."""
        if pa.types.is_decimal(declared_type) and declared_type.precision <= DOUBLE_DIGITS:
            self.is_finite &= not pc.starts_with(texts, "NaN").true_count  # Its digits fit either type.
            return
        texts = texts.drop_null()
        finite = texts.filter(pc.invert(pc.is_in(texts, text_to_arrow(["NaN", "Infinity", "-Infinity"]))))
        self.is_finite &= len(finite) == len(texts)
        magnitudes = pc.ascii_ltrim(finite, "-0")
        fractions = pc.ascii_ltrim(magnitudes, "0123456789")  # Each starts with its point, or is empty.
        integer_lengths = pc.subtract(pc.binary_length(magnitudes), pc.binary_length(fractions))
        self.integer_digits = max(self.integer_digits, pc.max(integer_lengths).as_py() or 0)
        self.printed_scale = max(self.printed_scale, _get_max_length(fractions) - 1)
        self.required_scale = max(self.required_scale, _get_max_length(pc.ascii_rtrim(fractions, "0")) - 1)
        if self.fits_double and _get_max_length(magnitudes) > DOUBLE_DIGITS:
            self.fits_double = all(Decimal(text) == Decimal(repr(float(text))) for text in finite.to_pylist())

    def choose_field(self, declared: pa.Field, notes: list[str]) -> pa.Field:
        """Return `declared` as the first of DECIMAL, DOUBLE and text that preserves every value."""
        if self.is_finite and pa.types.is_decimal(declared.type):
            return declared
        if self.is_finite and self.integer_digits + self.required_scale <= MAX_DECIMAL_PRECISION:
            keeps_zeros = (
                max(self.integer_digits, RESERVED_INTEGER_DIGITS) + self.printed_scale
                <= MAX_DECIMAL_PRECISION
            )
            scale = self.printed_scale if keeps_zeros else self.required_scale
            return declared.with_type(pa.decimal128(MAX_DECIMAL_PRECISION, scale))
        cause = f"needs over {MAX_DECIMAL_PRECISION} digits" if self.is_finite else "contains NaN or infinity"
        if self.fits_double:
            notes.append(f"Column {declared.name!r}: read as DOUBLE, because it {cause}.")
            return declared.with_type(pa.float64())
        notes.append(
            f"Column {declared.name!r}: read as text, because it {cause} and DOUBLE would round it. "
            "To round it, cast it in a query."
        )
        return declared.with_type(pa.string())


@dataclass
class TimeStatistics:
    """Whether a TIME column contains 24:00:00, which PostgreSQL allows and Arrow does not."""

    has_end_of_day: bool = False

    def add(self, texts: pa.StringArray, declared_type: pa.DataType) -> None:
        """Include a batch of printed values."""
        self.has_end_of_day |= pc.starts_with(texts, "24").true_count > 0

    def choose_field(self, declared: pa.Field, notes: list[str]) -> pa.Field:
        """Return `declared`, as text if its type cannot represent every value."""
        if not self.has_end_of_day:
            return declared
        notes.append(f"Column {declared.name!r}: read as text, because it contains the time 24:00:00.")
        return declared.with_type(pa.string())


@dataclass
class ArrayStatistics:
    """Whether an array has several dimensions or a lower bound, which PostgreSQL's declared type does not tell."""

    is_irregular: bool = False

    def add(self, texts: pa.StringArray, declared_type: pa.DataType) -> None:
        """Include a batch of printed values."""
        self.is_irregular |= any(pc.starts_with(texts, prefix).true_count for prefix in ("{{", "["))

    def choose_field(self, declared: pa.Field, notes: list[str]) -> pa.Field:
        """Return `declared`, as text if a list cannot represent every value."""
        if not self.is_irregular:
            return declared
        notes.append(
            f"Column {declared.name!r}: read as text, because an array has several dimensions or a lower bound."
        )
        return declared.with_type(pa.string())


type Statistics = NumericStatistics | TimeStatistics | ArrayStatistics


def trim_fractions(texts: pa.StringArray) -> pa.StringArray:
    """Remove the trailing zeros of the fractions, if a printed number is longer than the widest DECIMAL."""
    if _get_max_length(texts) <= MAX_DECIMAL_PRECISION:
        return texts
    trimmed = pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")
    return pc.if_else(pc.match_substring(texts, "."), trimmed, texts)


def _get_max_length(texts: pa.StringArray) -> int:
    return pc.max(pc.binary_length(texts)).as_py() or 0
