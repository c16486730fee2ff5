"""Finds the time column of a table, and divides its rows into windows of time that are analyzed independently."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ptreedb.common.arrow import to_arrow, to_numpy
from ptreedb.common.identifiers import fold_identifier
from ptreedb.detectors.context import Kind, Schema
from ptreedb.detectors.series.timeline import (
    MIN_DISTINCT_FRACTION,
    MIN_SERIES_ROWS,
    build_timeline,
    is_series,
)
from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureRole, FeatureSpec
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.model.reader import TableReader
from ptreedb.planes import PlaneColumn, quantiles, types
from ptreedb.ptree import PTree, Selection
from ptreedb.storage import Snapshot

MAX_WINDOW_ROWS, MAX_WINDOW_CELLS = 1 << 20, 1 << 24
HISTORY_ROWS, HISTORY_ROWS_PER_GROUP = 1 << 17, 2048
DETECTION_ROWS, DETECTION_ROWS_PER_GROUP = 1 << 13, 2 * MIN_SERIES_ROWS
CLOCK_TEXT = re.compile(r"(\d\d?)[:.]([0-5]\d)(?:[:.]([0-5]\d))?")


class SeriesSpec(NamedTuple):
    """A date, timestamp or number, optionally followed by a time of day."""

    time_features: tuple[FeatureSpec, ...]

    @property
    def name(self) -> str:
        return " and ".join(feature.name for feature in self.time_features)


class TimeReader:
    """Decodes the times of one table's rows. Picklable."""

    def __init__(self, snapshot: Snapshot, rows: PTree, series: SeriesSpec) -> None:
        self._reader = TableReader(snapshot, rows, series.time_features)
        dictionary = self._reader.columns[-1].dictionary
        self._clock_seconds = None if dictionary is None else _parse_clock_text(dictionary)

    def read_times(
        self, snapshot: Snapshot, selections: Sequence[Selection]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's elapsed seconds and local clock seconds since 1970, with NaN for NULL."""
        values, features = self._reader.read_values(snapshot, selections), self._reader.features
        seconds = _to_seconds(features[0], values[0])
        if self._clock_seconds is not None:
            seconds += self._clock_seconds[np.nan_to_num(values[1], nan=-1).astype(np.int64)]
        elif len(features) > 1:
            seconds += _to_seconds(features[1], values[1])
        if not (pa.types.is_timestamp(features[0].type) and features[0].type.tz):
            return seconds, seconds
        instants = to_arrow(
            np.nan_to_num(seconds).astype(np.int64), None, pa.timestamp("s", features[0].type.tz)
        )
        try:
            return seconds, to_numpy(pc.local_timestamp(instants), np.int64).astype(np.float64)
        except pa.ArrowInvalid:  # DuckDB has zone names that Arrow lacks.
            return seconds, seconds


def find_series(
    snapshot: Snapshot, rows: PTree, reader: TableReader, options: OutlierOptions
) -> SeriesSpec | None:
    """Return the columns that `time_column` names or, by default, the first along which the rows form a series."""
    if options.time_column is not None:
        return _resolve_time_column(snapshot, rows, options.time_column) if options.time_column else None
    group_count = reader.group_count
    if rows.root_count < MIN_SERIES_ROWS * group_count:
        return None
    for series in _list_candidates(snapshot, rows, options):
        column = snapshot.get_column(series.time_features[0].name)
        if len(series.time_features) == 1 and not _has_enough_ticks(column, rows.root_count / group_count):
            continue
        recent = select_latest(
            column, rows, max(DETECTION_ROWS, DETECTION_ROWS_PER_GROUP * group_count), reader
        )
        values = reader.read_values(snapshot, recent.selections)
        seconds, clock_seconds = TimeReader(snapshot, recent, series).read_times(snapshot, recent.selections)
        groups = values[-1] if options.per else np.zeros(len(seconds))
        numbers = values[[column.kind is Kind.NUMBER for column in reader.columns]]
        hashes = Schema([column for column in reader.columns if column.kind is Kind.NUMBER]).hash_rows(
            numbers
        )
        if is_series(build_timeline(seconds, clock_seconds, groups, hashes, len(seconds)), numbers):
            return series
    return None


def require_time_columns(snapshot: Snapshot, series: SeriesSpec) -> None:
    """Raise QueryError if the scored table lacks a time column of its reference."""
    for feature in series.time_features:
        try:
            snapshot.get_column(feature.name)
        except QueryError:
            raise QueryError(
                f"The reference is a time series along {feature.name!r}, but the table lacks that column. "
                "Add it, or exclude it."
            ) from None


def split_windows(snapshot: Snapshot, rows: PTree, series: SeriesSpec, reader: TableReader) -> list[PTree]:
    """Divide `rows` into consecutive windows of time. The rows whose time is NULL are in the last."""
    window_count = -(-rows.root_count // _get_max_window_rows(reader))
    if window_count == 1:
        return [rows]
    column = snapshot.get_column(series.time_features[0].name)
    dated = column.exclude_nulls(rows)
    ranks = [index * dated.root_count // window_count for index in range(1, window_count)]
    windows = quantiles.split_at_ranks(column, dated, ranks) if dated.root_count else [dated]
    windows[-1] |= rows - dated
    return [window for window in windows if window.root_count]


def select_history(
    snapshot: Snapshot, rows: PTree, series: SeriesSpec, reader: TableReader, end_seconds: float
) -> PTree:
    """Return the latest of the training `rows` whose time is at most `end_seconds`."""
    feature = series.time_features[0]
    column = snapshot.get_column(feature.name)
    if feature.role is FeatureRole.TEMPORAL and math.isfinite(end_seconds):
        rows = quantiles.filter_range(
            column, rows, None, int(end_seconds / types.get_tick_size(column.type)) + 1
        )
    return select_latest(column, rows, max(HISTORY_ROWS, HISTORY_ROWS_PER_GROUP * reader.group_count), reader)


def select_latest(column: PlaneColumn, rows: PTree, row_count: int, reader: TableReader) -> PTree:
    """Return about `row_count` of `rows`, at most one window, with the latest times in `column`."""
    rows = column.exclude_nulls(rows)
    excess = rows.root_count - min(row_count, _get_max_window_rows(reader))
    return quantiles.split_at_ranks(column, rows, [excess])[1] if excess > 0 else rows


def _get_max_window_rows(reader: TableReader) -> int:
    return min(MAX_WINDOW_ROWS, MAX_WINDOW_CELLS // len(reader.columns))


def _has_enough_ticks(column: PlaneColumn, row_count: float) -> bool:
    """Return whether the column's range allows `row_count` nearly unique values."""
    bounds = column.ordinal_bounds
    return bounds is not None and bounds[1] - bounds[0] + 1 >= MIN_DISTINCT_FRACTION * row_count


def _list_candidates(snapshot: Snapshot, rows: PTree, options: OutlierOptions) -> Iterator[SeriesSpec]:
    excluded = set(map(fold_identifier, options.exclude + options.per))
    columns = [column for column in snapshot.columns if fold_identifier(column.name) not in excluded]
    instants = [
        column for column in columns if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)
    ]
    for column in instants:
        yield SeriesSpec((FeatureSpec.from_column(column, rows),))
    for clock in filter(_is_clock_column, columns if instants else ()):
        yield SeriesSpec((FeatureSpec.from_column(instants[0], rows), _create_clock_feature(clock, rows)))


def _resolve_time_column(snapshot: Snapshot, rows: PTree, names: Sequence[str]) -> SeriesSpec:
    first, *others = map(snapshot.get_column, names)
    if len(others) == 1 and _is_clock_column(first):
        first, others = others[0], [first]
    if first.is_text or not first.is_measurable or pa.types.is_boolean(first.type):
        raise QueryError(
            f"time_column {first.name!r} has type {first.type}. Name a date, timestamp or numeric column, "
            "or load the table with date_format."
        )
    if len(others) > 1 or not all(map(_is_clock_column, others)):
        raise QueryError(f"time_column must be one column, or a date and a time of day, not {list(names)}.")
    return SeriesSpec(
        (FeatureSpec.from_column(first, rows), *(_create_clock_feature(each, rows) for each in others))
    )


def _create_clock_feature(column: PlaneColumn, rows: PTree) -> FeatureSpec:
    if column.is_text:
        return FeatureSpec(column.name, column.type, FeatureRole.CATEGORY)
    return FeatureSpec.from_column(column, rows)


def _is_clock_column(column: PlaneColumn) -> bool:
    """Text such as `18.00.00` counts too, since the loader does not take it for a time."""
    if not column.is_text:
        return bool(pa.types.is_time(column.type))
    bounds = column.decode_ordinals(column.ordinal_bounds or ()).to_pylist()
    return bool(bounds) and all(map(CLOCK_TEXT.fullmatch, bounds))


def _parse_clock_text(dictionary: pa.Array) -> np.ndarray:
    """Return the seconds of each entry, with NaN for other text, followed by NaN for NULL."""
    matches = map(CLOCK_TEXT.fullmatch, dictionary.to_pylist())
    seconds = [
        3600 * int(match[1]) + 60 * int(match[2]) + int(match[3] or 0) if match else np.nan
        for match in matches
    ]
    return np.array([*seconds, np.nan])


def _to_seconds(feature: FeatureSpec, values: np.ndarray) -> np.ndarray:
    """A number counts as seconds, which suits Unix times. A row number then has no season."""
    tick_size = 1 if feature.role is FeatureRole.NUMBER else types.get_tick_size(feature.type)
    seconds = (
        (values / feature.multiplier + float(feature.origin)) * tick_size.numerator / tick_size.denominator
    )
    return np.where(np.abs(seconds) < 2.0**62, seconds, np.nan)
