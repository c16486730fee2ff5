"""Conversions between intervals, which are (months, days, nanoseconds), and total nanoseconds.

As in DuckDB's comparisons, a month counts as 30 days and a day as 24 hours.
"""

import numpy as np
import pyarrow as pa

from ptreedb.common import arrow
from ptreedb.planes.types import get_tick_size

INTERVAL = pa.month_day_nano_interval()
PARTS = np.dtype([("months", np.int32), ("days", np.int32), ("nanoseconds", np.int64)])
DAYS_PER_MONTH = 30
NANOSECONDS_PER_DAY = 86_400 * 10**9
_MAX_DAYS = (1 << 31) - 1


def split_intervals(values: pa.Array) -> np.ndarray:
    """Return `values` as an array of PARTS, with zeros for NULL."""
    parts = arrow.to_numpy(values, PARTS).copy()
    if (valid := arrow.get_validity(values)) is not None:
        parts[~valid] = 0
    return parts


def count_days(parts: np.ndarray) -> np.ndarray:
    return parts["months"].astype(np.int64) * DAYS_PER_MONTH + parts["days"]


def to_nanoseconds(parts: np.ndarray) -> np.ndarray:
    """Return each interval's total: as int64 if that cannot overflow, else as Python integers."""
    days, nanoseconds = count_days(parts), parts["nanoseconds"]
    if (abs(days) * float(NANOSECONDS_PER_DAY) + abs(nanoseconds.astype(float)) > 1 << 62).any():
        days, nanoseconds = days.astype(object), nanoseconds.astype(object)
    return days * NANOSECONDS_PER_DAY + nanoseconds


def to_seconds(values: pa.Array) -> np.ndarray:
    """Return durations or intervals as float64 seconds, with NaN for NULL."""
    is_interval = pa.types.is_interval(values.type)
    ticks = to_nanoseconds(split_intervals(values)) if is_interval else arrow.to_numpy(values, np.int64)
    seconds, valid = ticks.astype(float) * float(get_tick_size(values.type)), arrow.get_validity(values)
    return seconds if valid is None else np.where(valid, seconds, np.nan)


def from_nanoseconds(totals: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    """Return intervals for an object array of integers. Months are used only where days would overflow."""
    signs, parts = np.where(totals < 0, -1, 1), np.empty(len(totals), PARTS)
    days = abs(totals) // NANOSECONDS_PER_DAY
    months = np.where(days > _MAX_DAYS, np.minimum(days // DAYS_PER_MONTH, _MAX_DAYS), 0)
    parts["months"], parts["days"] = signs * months, signs * (days - months * DAYS_PER_MONTH)
    parts["nanoseconds"] = signs * (abs(totals) % NANOSECONDS_PER_DAY)
    return arrow.to_arrow(parts, valid, INTERVAL)
