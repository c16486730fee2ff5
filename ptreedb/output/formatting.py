"""Format values as text for terminals, notebooks and files."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from itertools import islice
from typing import Any

import pyarrow as pa
from rich.cells import cell_len
lazy from pyarrow import compute

from ptreedb.common.messages import ELLIPSIS, escape_control_characters, format_count
from ptreedb.planes.types import format_timespan

NULL = "NULL"
SIGNIFICANT_DIGITS = 6
MAX_EXACT_FLOAT_LENGTH = 12  # In characters. Longer floats are usually computed, and are rounded.

# Arrow pads seconds with zeros, and cannot format SQL's infinite dates or the time 24:00:00.
TEMPORAL_REPLACEMENTS = (
    (r"\.0+(\D|$)", r"\1"),
    (rf"^<value out of range: (-?)({2**31 - 1}|{2**63 - 1})>", r"\1infinity"),
    (r"^<value out of range: 86400(000)*>", "24:00:00"),
)


@dataclass(frozen=True)
class FormattedColumn:
    """A column's name and its values as text."""

    name: str
    texts: list[str]
    is_number: bool

    @cached_property
    def max_width(self) -> int:
        """The width of the widest value in a terminal."""
        return max(map(len if self.is_number else cell_len, self.texts), default=1)


def format_column(table: pa.Table, position: int, max_rows: int | None) -> FormattedColumn:
    """Format the column at `position`. With more than `max_rows` rows, an ellipsis replaces the middle rows."""
    column, format_texts = table.column(position), format_cells
    if (
        table.field(position).name == "p_value"
        and column.type == pa.float64()
        and "outlier_column" in table.column_names
    ):
        format_texts = _format_p_values
    if max_rows is None or len(column) <= max_rows:
        texts = format_texts(column)
    else:
        half = max_rows // 2
        texts = format_texts(
            pa.chunked_array(column[:half].chunks + column[len(column) - half :].chunks, column.type)
        )
        texts.insert(half, ELLIPSIS)
    return FormattedColumn(
        escape_control_characters(table.field(position).name), texts, is_number(column.type)
    )


def format_row_count(table: pa.Table, max_rows: int | None) -> str:
    """Format the row count of `table`, and the number shown if it exceeds `max_rows`."""
    text = format_count(table.num_rows, "row")
    return text if max_rows is None or table.num_rows <= max_rows else f"{text} ({max_rows} shown)"


def is_number(type_: pa.DataType) -> bool:
    return pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_)


def is_temporal(type_: pa.DataType) -> bool:
    return pa.types.is_temporal(type_) and not pa.types.is_interval(type_)


def is_interval_or_union(type_: pa.DataType) -> bool:
    """Whether Arrow has the type but Parquet and polars do not."""
    return pa.types.is_interval(type_) or pa.types.is_union(type_)


def contains_type(type_: pa.DataType, predicate: Callable[[pa.DataType], bool]) -> bool:
    """Whether `predicate` holds for `type_` or for a type nested in it."""
    children = (type_.field(index).type for index in range(type_.num_fields))
    return predicate(type_) or any(contains_type(child, predicate) for child in children)


def normalize_time_zone(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the same instants in UTC if Arrow does not know the column's zone. DuckDB accepts more, such as PST."""
    if pa.types.is_timestamp(column.type) and not _is_known_time_zone(column.type.tz):
        return column.cast(pa.timestamp(column.type.unit, "UTC"))
    return column


@cache
def _is_known_time_zone(time_zone: str | None) -> bool:
    try:
        pa.Array.from_buffers(pa.timestamp("s", time_zone), 1, [None, pa.py_buffer(bytes(8))]).cast(
            pa.string()
        )
    except pa.ArrowInvalid:
        return False
    return True


def to_plain_values(column: pa.ChunkedArray) -> list[Any]:
    """Return Python values in which dates and times, at any depth, are ISO text."""
    type_ = column.type
    if not contains_type(type_, is_temporal):
        return column.to_pylist()
    if is_temporal(type_):
        return format_temporal(column).to_pylist()
    if pa.types.is_struct(type_):
        rows = zip(column.is_valid().to_pylist(), *map(to_plain_values, column.flatten()), strict=True)
        return [dict(zip(type_.names, row, strict=True)) if is_valid else None for is_valid, *row in rows]
    if pa.types.is_union(type_):
        members = (scalar.value for chunk in column.chunks for scalar in chunk)
        return [
            None if member is None else to_plain_values(pa.chunked_array([pa.repeat(member, 1)]))[0]
            for member in members
        ]
    if pa.types.is_map(type_):
        maps = to_plain_values(column.cast(pa.list_(type_.field(0))))
        return [entries and [tuple(entry.values()) for entry in entries] for entries in maps]
    items = iter(to_plain_values(compute.list_flatten(column)))
    lengths = compute.list_value_length(column).to_pylist()
    return [None if length is None else list(islice(items, length)) for length in lengths]


def format_temporal(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Format dates and times as ISO text. Python's types cannot represent nanoseconds or years above 9999."""
    if pa.types.is_duration(column.type):
        all_ticks = column.cast(pa.int64()).to_pylist()
        durations = [None if ticks is None else format_timespan(ticks, column.type) for ticks in all_ticks]
        return pa.chunked_array([pa.array(durations, pa.string())])
    texts = normalize_time_zone(column).cast(pa.string())
    if pa.types.is_timestamp(column.type) and column.type.tz:  # With a zone, infinity overflows in Arrow.
        in_utc = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
        texts = compute.if_else(compute.starts_with(in_utc, "<"), in_utc, texts)
    for pattern, replacement in TEMPORAL_REPLACEMENTS:
        texts = compute.replace_substring_regex(texts, pattern, replacement)
    return texts


def widen_float32(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast a float32 column to float64 through its shortest decimal form, so that no spurious digits appear."""
    return column.cast(pa.string()).cast(pa.float64()) if pa.types.is_float32(column.type) else column


def format_value(value: object) -> str:
    """Format one value at full precision."""
    match value:
        case None:
            return NULL
        case bool():
            return str(value).lower()
        case pa.MonthDayNano():
            parts = zip(
                (value.months, value.days, Decimal(value.nanoseconds) / 10**9),
                ("months", "days", "seconds"),
                strict=True,
            )
            return " ".join(f"{format_value(count)} {unit}" for count, unit in parts if count) or "0 seconds"
        case bytes():
            return repr(value)[2:-1]
        case Decimal():
            return format(value, "f")
    return str(value)


def format_cells(column: pa.ChunkedArray) -> list[str]:
    if pa.types.is_floating(column.type):
        return _format_floats(widen_float32(column).to_pylist())
    if pa.types.is_integer(column.type):
        return [NULL if value is None else str(value) for value in column.to_pylist()]
    return [escape_control_characters(format_value(value)) for value in to_plain_values(column)]


def _format_p_values(column: pa.ChunkedArray) -> list[str]:
    """A p-value is an estimate, so only its magnitude is informative."""
    return [NULL if value is None else f"{value:.2g}" for value in column.to_pylist()]


def _format_floats(values: list[float | None]) -> list[str]:
    """Format floats with a common number of decimals, so that their decimal points align."""
    fixed_point = {
        value for value in values if value is not None and (value == 0 or 1e-4 <= abs(value) < 1e16)
    }
    decimals = max(map(_count_decimals, fixed_point), default=1)
    return [
        NULL
        if value is None
        else format(value, f".{decimals}f" if value in fixed_point else f".{SIGNIFICANT_DIGITS}g")
        for value in values
    ]


def _count_decimals(value: float) -> int:
    exact_count = len(repr(value).partition(".")[2])
    if len(repr(value)) <= MAX_EXACT_FLOAT_LENGTH:
        return exact_count
    return min(exact_count, max(2, SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(value)))))
