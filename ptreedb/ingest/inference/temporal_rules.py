"""Choose the type and the field order of a column of dates or times.

The order comes from the append target, the column itself, or the other columns. Without evidence it is not guessed.
"""

from collections import Counter
from collections.abc import Iterable

import pyarrow as pa

from ptreedb.errors import LoadError
from ptreedb.ingest.inference.hints import ColumnFormat, ColumnHints
from ptreedb.ingest.inference.parsers import ColumnParser, TemporalParser, make_text_parser
from ptreedb.ingest.inference.profile import ColumnProfile, is_nearly_all
from ptreedb.ingest.inference.temporal import DAY_FIRST, ORDERS, find_first_year, is_iso

DATE_FORMAT_HINT = "Set date_format, such as '%d/%m/%Y' or '%m/%d/%Y'."


def collect_date_orders(profiles: Iterable[ColumnProfile]) -> set[str]:
    """Return each field order that one of the temporal columns proves."""
    orders = set()
    for profile in profiles:
        order, *others = _find_best_orders(profile)
        if not others and is_nearly_all(profile.valid_temporal_counts[order], profile.value_count):
            orders.add(order)
    return orders


def choose_temporal_parser(profile: ColumnProfile, hints: ColumnHints, file_orders: set[str]) -> ColumnParser:
    """Return the parser of a column of dates or times. `file_orders` is from `collect_date_orders`."""
    temporals = [(parsed.temporal, count) for parsed, count in profile.list_patterns() if parsed.temporal]
    is_ambiguous = any(temporal.is_ambiguous for temporal, _ in temporals)
    stored_order = hints.stored_format.date_order
    order, *other_orders = (
        _find_candidate_orders(profile, stored_order, file_orders) if is_ambiguous else [DAY_FIRST]
    )
    valid_count = profile.valid_temporal_counts[order]
    if valid_count < profile.any_order_temporal_count:
        return _reject_dates(hints, f"are some day first and some month first. {DATE_FORMAT_HINT}")
    if other_orders:
        return _reject_dates(hints, f"may be {' or '.join([order, *other_orders])}. {DATE_FORMAT_HINT}")
    short_years = profile.short_years[order]
    if (first_year := hints.stored_format.first_year or find_first_year(short_years)) is None:
        return _reject_dates(
            hints, "have two-digit years that fit either century. Write the years with four digits."
        )

    variant_counts: Counter[tuple[bool, bool]] = Counter()
    for temporal, count in temporals:
        variant_counts[temporal.has_date, temporal.has_zone] += count
    has_date, has_zone = max(variant_counts, key=variant_counts.__getitem__, default=(True, False))
    match_count = min(valid_count, variant_counts[has_date, has_zone])
    if hints.stored_type is not None:
        is_match = match_count * 2 >= profile.value_count
    else:  # A time such as 25:00 indicates minutes and seconds, or a duration, rather than a typo.
        is_match = is_nearly_all(match_count, profile.value_count) and (
            has_date or valid_count >= variant_counts[has_date, has_zone]
        )
    if not is_match and hints.required_type is None:
        return make_text_parser(
            f"only {match_count:,} of its {profile.value_count:,} cells are dates or times of one kind"
        )

    unit = "ns" if any(temporal.fraction_digits > 6 for temporal, _ in temporals) else "us"
    if not has_date:
        type_ = pa.time64(unit)
    elif any(temporal.has_time for temporal, _ in temporals if temporal.has_date):
        type_ = pa.timestamp(unit, "UTC" if has_zone else None)
    else:
        type_ = pa.date32()
    if valid_count == profile.value_count and all(
        is_iso(pattern) for pattern in profile.pattern_counts if pattern
    ):
        return ColumnParser(type_)
    assumptions = [order] if is_ambiguous else []
    if any(year >= first_year % 100 for year in short_years):
        assumptions.append(f"with two-digit years as {first_year} to {first_year + 99}")
    return TemporalParser(
        type_,
        f"read {', '.join(assumptions)}." if assumptions else "",
        ColumnFormat(
            date_order=order if is_ambiguous else None,
            date_format=profile.date_format,
            first_year=first_year if short_years else None,
        ),
        order=order,
        first_year=first_year,
        parses_all_cells=match_count == profile.value_count and unit != "ns",  # Nanoseconds limit the years.
    )


def _find_best_orders(profile: ColumnProfile) -> list[str]:
    """Return the field orders under which the most cells are valid."""
    counts = profile.valid_temporal_counts
    return [order for order in ORDERS if counts[order] == max(counts.values(), default=0)]


def _find_candidate_orders(
    profile: ColumnProfile, stored_order: str | None, file_orders: set[str]
) -> list[str]:
    """Return the field orders that remain plausible given all the evidence."""
    orders = _find_best_orders(profile)
    if len(orders) > 1 and len(file_orders) == 1 and file_orders <= set(orders):
        own_orders, orders = orders, list(file_orders)
        if stored_order in own_orders and stored_order not in orders:
            return [*orders, stored_order]
    if stored_order is None:
        return orders
    if stored_order in orders:
        return [stored_order]
    # A single 04/13/2024 among dates that are valid in the stored order may be a typo.
    is_stored_plausible = profile.valid_temporal_counts[stored_order] * 2 > profile.any_order_temporal_count
    return [*orders, stored_order] if is_stored_plausible else orders


def _reject_dates(hints: ColumnHints, reason: str) -> ColumnParser:
    """Keep ambiguous dates as text, or raise LoadError if the column must be temporal."""
    if hints.required_type is not None or (
        hints.stored_type is not None and pa.types.is_temporal(hints.stored_type)
    ):
        raise LoadError(f"The dates in column {hints.name!r} {reason}")
    return ColumnParser(pa.string(), f"kept as text, because its dates {reason}")
