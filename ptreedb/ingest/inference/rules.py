"""Choose the parser of each column from the column profiles.

A column gets the type that nearly all of its cells match, or in an append the type that the table stores.
`number_rules` and `temporal_rules` choose the type and the format within those kinds.
"""

from collections.abc import Sequence

import pyarrow as pa

from ptreedb.ingest.inference.durations import DURATION_TYPE
from ptreedb.ingest.inference.hints import ColumnHints, FileHints
from ptreedb.ingest.inference.number_rules import choose_number_parser, collect_decimal_separators
from ptreedb.ingest.inference.parsers import (
    BOOLEAN_LITERALS,
    BooleanParser,
    ColumnParser,
    DurationParser,
    NullParser,
)
from ptreedb.ingest.inference.profile import ColumnProfile, is_nearly_all
from ptreedb.ingest.inference.temporal_rules import choose_temporal_parser, collect_date_orders
from ptreedb.planes.types import is_timespan
from ptreedb.planes.vectors import is_vector_type


def choose_parsers(
    columns: Sequence[tuple[ColumnProfile, ColumnHints]], file_hints: FileHints
) -> list[ColumnParser]:
    """Return a parser for each of `columns`."""
    kinds = [_choose_kind(profile, hints) for profile, hints in columns]
    file_separators = collect_decimal_separators(
        [column for column, kind in zip(columns, kinds, strict=True) if kind == "number"], file_hints
    )
    file_orders = collect_date_orders(
        [profile for (profile, _), kind in zip(columns, kinds, strict=True) if kind == "temporal"]
    )

    def choose_parser(profile: ColumnProfile, hints: ColumnHints, kind: str) -> ColumnParser:
        if vector_type := _choose_vector_type(profile, hints):
            return ColumnParser(vector_type)
        match kind:
            case "number":
                return choose_number_parser(profile, hints, file_hints, file_separators)
            case "temporal":
                return choose_temporal_parser(profile, hints, file_orders)
            case "duration":
                return DurationParser(DURATION_TYPE)
            case "boolean":
                is_complete = profile.count_cells("is_boolean") == profile.value_count
                return BooleanParser(pa.bool_(), parses_all_cells=is_complete)
        is_only_empty = profile.pattern_counts.keys() == {""} and hints.stored_type is None
        if (
            profile.value_count
            or (profile.has_empty_string and is_only_empty)
            or hints.required_type is not None
        ):
            return ColumnParser(pa.string())
        return NullParser(pa.null(), parses_all_cells=True)  # The first append with values sets the type.

    return [choose_parser(*column, kind) for column, kind in zip(columns, kinds, strict=True)]


def _choose_vector_type(profile: ColumnProfile, hints: ColumnHints) -> pa.DataType | None:
    """Return the list type for a column of vectors, unless it is required or stored as another type."""
    if not (profile.has_only_vectors and profile.value_count):
        return None
    declared_type = hints.stored_type if hints.required_type is None else hints.required_type
    if declared_type is None or pa.types.is_null(declared_type):
        return pa.list_(pa.float64()) if profile.has_fractional_vector else None
    return declared_type if is_vector_type(declared_type) else None


def _choose_kind(profile: ColumnProfile, hints: ColumnHints) -> str:
    """Return the kind of the required type, of the stored type, or else of the majority of the cells."""
    if hints.required_type is not None:
        return _get_type_kind(hints.required_type)
    if profile.is_text or not profile.value_count:
        return "text"
    counts = {
        "boolean": profile.count_cells("is_boolean"),
        "duration": profile.count_cells("is_duration"),
        "temporal": profile.any_order_temporal_count,
        "number": profile.count_cells("number"),
    }
    if hints.stored_type is not None:
        # The patterns of 0 and 1 are 0 and 9. Another digit is detected when the cells are parsed.
        counts["boolean"] += profile.pattern_counts["0"] + profile.pattern_counts["9"]
        counts["boolean"] += sum(
            count for word, count in profile.text_pattern_counts.items() if word.lower() in BOOLEAN_LITERALS
        )
        if counts.get(kind := _get_type_kind(hints.stored_type), 0) * 2 >= profile.value_count:
            return kind
    if is_nearly_all(profile.count_cells("is_boolean"), profile.value_count):
        return "boolean"
    if profile.has_long_duration and is_nearly_all(counts["duration"], profile.value_count):
        return "duration"
    return next((kind for kind in ("temporal", "number") if counts[kind] * 2 > profile.value_count), "text")


def _get_type_kind(type_: pa.DataType) -> str:
    predicates = {
        "text": pa.types.is_string,
        "boolean": pa.types.is_boolean,
        "duration": is_timespan,
        "temporal": pa.types.is_temporal,
    }
    return next((kind for kind, is_kind in predicates.items() if is_kind(type_)), "number")
