"""Compaction policy: select runs of adjacent segments to rewrite, as slices of a table's segments.

Appends leave small segments at the end of a table. Size-tiered merging with a fan-in of 4 keeps their number, and
the number of times that a row is rewritten, logarithmic. A segment that is at least half full is never merged.
"""

from collections.abc import Sequence
from itertools import groupby

from ptreedb.storage import batching
from ptreedb.storage.manifest import SegmentEntry

FAN_IN = 4
MAX_MERGE_FILL = 1 / 2
SIZE_TOLERANCE = 0.9  # Appends of equal row counts differ slightly in bytes.
MIN_FILL = 1 / 256  # Smaller segments form one size tier, because merging them is cheap.


def select_merge_runs(segments: Sequence[SegmentEntry], max_bytes: int) -> list[slice]:
    """Return the longest trailing run whose first segment is at most 1/FAN_IN of the run's size."""
    start, total_fill = len(segments), 0.0
    for index in reversed(range(len(segments))):
        if (fill := max(MIN_FILL, _get_fill_ratio(segments[index], max_bytes))) >= MAX_MERGE_FILL:
            break
        total_fill += fill
        if total_fill >= FAN_IN * fill * SIZE_TOLERANCE and len(segments) - index >= FAN_IN:
            start = index
    return [slice(start, len(segments))] if start < len(segments) else []


def select_vacuum_runs(
    segments: Sequence[SegmentEntry], has_garbage: Sequence[bool], max_bytes: int
) -> list[slice]:
    """Return the runs of segments that have deleted rows or obsolete chunks, or are small and adjacent."""
    is_small = [_get_fill_ratio(segment, max_bytes) < MAX_MERGE_FILL for segment in segments]
    runs = []
    for is_selected, indexes in groupby(
        range(len(segments)), lambda index: has_garbage[index] or is_small[index]
    ):
        first, *others = indexes
        if is_selected and (others or has_garbage[first]):
            runs.append(slice(first, first + 1 + len(others)))
    return runs


def _get_fill_ratio(segment: SegmentEntry, max_bytes: int) -> float:
    return max(segment.row_count / batching.MAX_SEGMENT_ROWS, segment.decoded_bytes / max_bytes)
