"""Parse durations: `72:13:20`, `-0:00:01.5`, and `3 days 00:13:20` as pandas and Python print it."""

import re

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common.arrow import get_validity, to_arrow, to_numpy

DURATION_TYPE = pa.duration("us")
# The same expression matches patterns, with `re`, and cells, with Arrow. Its digit limits keep values in int64.
_DURATION = (
    r"^(?:(?P<days>-?[0-9]{1,7}) days?,? \+?|(?P<sign>-))?"
    r"(?P<hours>[0-9]{1,7}):(?P<minutes>[0-9]{2}):(?P<seconds>[0-9]{2})(?:\.(?P<fraction>[0-9]{1,6}))?$"
)


def is_duration_pattern(pattern: str) -> bool:
    return bool(re.fullmatch(_DURATION, pattern))


def parse_durations(texts: pa.StringArray) -> pa.DurationArray:
    """Return the value of each cell, or NULL if it is not a duration."""
    matches = pc.extract_regex(texts, _DURATION)

    def read_integers(digits: pa.StringArray) -> np.ndarray:
        return to_numpy(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()), np.int64)

    days, hours, minutes, seconds = (
        read_integers(matches.field(name)) for name in ("days", "hours", "minutes", "seconds")
    )
    microseconds = read_integers(pc.ascii_rpad(matches.field("fraction"), 6, "0"))
    microseconds = microseconds + (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * 10**6
    is_negative = to_numpy(pc.starts_with(matches.field("sign"), "-"), bool)
    is_valid = (minutes < 60) & (seconds < 60)
    if (is_match := get_validity(matches)) is not None:
        is_valid &= is_match
    return to_arrow(np.where(is_negative, -microseconds, microseconds), is_valid, DURATION_TYPE)
