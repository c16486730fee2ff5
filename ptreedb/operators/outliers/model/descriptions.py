"""Describes scored rows: the column with the most evidence, its expected value, and the reason."""

import calendar
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ptreedb.detectors.context import Finding, format_expected, format_reason
from ptreedb.detectors.series.forecast import DAY, HOUR, Season
from ptreedb.operators.outliers.model.reader import TableReader
from ptreedb.operators.outliers.model.scoring import (
    MODEL_SOURCE,
    SERIES_SOURCE,
    VECTOR_SOURCE,
    Records,
    Scoring,
)
lazy from ptreedb.detectors.series.analysis import SeriesTest

BAND_DEVIATIONS = 2.6  # The band holds 99% of Gaussian residuals.
EXPLAINED_CELLS = 1 << 20  # in one call, which bounds its memory


class Description(NamedTuple):
    column: str
    expected: str | None
    reason: str


def list_column_names(scoring: Scoring) -> list[str]:
    """Return the names that `get_column_indexes` refers to: the model's columns, the rules', and the time column."""
    snapshot, series = scoring.plan.snapshot, scoring.fitted.series
    names = [feature.name for feature in scoring.scorer.reader.features] + list(scoring.plan.options.per[:1])
    names += [rule.column for rule in scoring.rules] + ([series.time_features[0].name] if series else [])
    return [snapshot.get_column(name).name for name in names]


def get_column_indexes(scoring: Scoring, records: Records) -> np.ndarray:
    column_count = len(scoring.scorer.reader.columns)
    indexes = np.where(records["source"] >= 0, column_count + records["source"], records["column"])
    return np.where(indexes < 0, column_count + len(scoring.rules), indexes)


def describe_records(scoring: Scoring, records: Records) -> list[Description]:
    """Return the description of each record."""
    descriptions: dict[int, Description] = {}
    scorer, names = scoring.scorer, list_column_names(scoring)
    columns, chunk_size = (
        get_column_indexes(scoring, records),
        EXPLAINED_CELLS // len(scorer.reader.columns) // 16 + 1,
    )
    for start in range(0, len(columns), chunk_size):
        indexes = np.arange(start, min(start + chunk_size, len(columns)))
        values, sources = (
            scorer.reader.take_values(scoring.plan.snapshot, records["rowid"][indexes]),
            records["source"][indexes],
        )
        if (is_model := sources == MODEL_SOURCE).any():
            findings = explain_values(scoring, values[:, is_model])
            descriptions.update(
                zip(indexes[is_model], (format_finding(scoring, each) for each in findings), strict=True)
            )
        is_other = ~is_model & (sources != VECTOR_SOURCE)
        for index, row_values in zip(indexes[is_other], values.T[is_other], strict=True):
            name, record = names[columns[index]], {field: array[index] for field, array in records.items()}
            if record["source"] == SERIES_SOURCE:
                descriptions[index] = _describe_series(scoring, name, record, row_values)
            else:
                descriptions[index] = Description(
                    name, None, scoring.rules[record["source"]].format_reason(record["rowid"])
                )
    for test in scorer.vector_tests:
        indexes = np.flatnonzero((records["source"] == VECTOR_SOURCE) & (columns == test.column))
        indexes = indexes[records["rowid"][indexes].argsort()]
        reasons = test.format_reasons(scoring.plan.snapshot, records["rowid"][indexes])
        descriptions.update(
            zip(indexes, (Description(names[test.column], None, each) for each in reasons), strict=True)
        )
    return [descriptions[index] for index in range(len(columns))]


def explain_values(scoring: Scoring, values: np.ndarray) -> list[Finding]:
    """Return the model's finding for each row, with any time that was shifted restored."""
    scorer = scoring.scorer
    shifted = scorer.shift_new_times(values)
    findings = scorer.model.explain_rows(shifted, scorer.new_columns)
    return list(map(restore_times, findings, (values - shifted).T, strict=True))


def restore_times(finding: Finding, shifts: np.ndarray) -> Finding:
    """Undo `Scorer.shift_new_times` in `finding`. `shifts` has the amount that it subtracted from each column."""
    if not (shift := shifts[finding.column]) > 0:
        return finding
    times = {name: getattr(finding, name) for name in ("value", "expected", "low", "high")}
    return finding._replace(**{name: each + shift for name, each in times.items() if each is not None})


def compute_band(scoring: Scoring, column: int, centers: ArrayLike, spreads: ArrayLike) -> np.ndarray:
    """Return the expected values of a series, stacked with the lower and the upper bounds of their range."""
    margins = np.multiply(BAND_DEVIATIONS, spreads)
    band = np.stack([centers, np.subtract(centers, margins), np.add(centers, margins)])
    # A quantity that was never negative is not expected to be.
    return np.maximum(band, 0) if scoring.fitted.counts.extremes[column, 0] >= 0 else band


def format_finding(scoring: Scoring, finding: Finding) -> Description:
    reader = scoring.scorer.reader
    reason = format_reason(finding, reader.columns, reader.format_value)
    return Description(
        reader.columns[finding.column].name, format_expected(finding, reader.format_value), reason
    )


def _describe_series(
    scoring: Scoring, name: str, record: dict[str, np.generic], values: np.ndarray
) -> Description:
    reader, column, length = scoring.scorer.reader, int(record["column"]), float(record["lengths"])
    center, spread = float(record["expected"]), float(record["spreads"])
    if record["tests"] in (SeriesTest.GAP_BEFORE, SeriesTest.GAP_AFTER):
        assert scoring.fitted.series
        feature = scoring.fitted.series.time_features[0]
        instant = TableReader(scoring.plan.snapshot, scoring.rows, [feature])
        value = instant.format_value(
            0, instant.take_values(scoring.plan.snapshot, np.array([record["rowid"]]))[0, 0]
        )
        side = "after" if record["tests"] == SeriesTest.GAP_BEFORE else "before"
        detail = f"{side} a gap of {_format_duration(length)}, expected at most {_format_duration(center)}"
        return Description(name, None, f"{name} {value}, {detail}")
    if np.isnan(values[column]):
        return Description(
            name,
            None,
            f"{name} NULL, " + (f"for {length:,.0f} consecutive rows" if length > 1 else "expected a value"),
        )
    cell = f"{name} {reader.format_value(column, values[column])}"
    if record["tests"] == SeriesTest.RUN:
        return Description(name, None, f"{cell}, unchanged for {length:,.0f} rows")
    center, low, high = compute_band(scoring, column, center, spread).tolist()
    rounded = scoring.scorer.model.encoder.round_bounds(column, center, low, high)
    expected, low_text, high_text = (reader.format_value(column, each) for each in rounded)
    band = low_text if low_text == high_text else f"{low_text} to {high_text}"
    reason = f"{cell}, expected {band} {format_season(Season(int(record['seasons'])), float(record['clock_seconds']))}"
    if length > 1:
        reason += f", in a run of about {length:,.0f} rows that are too {'high' if values[column] > center else 'low'}"
    return Description(name, expected, reason)


def format_season(season: Season, clock_seconds: float) -> str:
    if season is Season.NONE:
        return "from the rows around it"
    clock = time.gmtime(clock_seconds)
    weekday, at_time = (
        f"on a {calendar.Day(clock.tm_wday).name.title()}",
        f"at {clock.tm_hour:02}:{clock.tm_min:02}",
    )
    match season:
        case Season.WEEKDAY:
            return weekday
        case Season.MONTH:
            return f"in {calendar.Month(clock.tm_mon).name.title()}"
        case Season.HOUR_AND_WEEKEND | Season.MINUTE_AND_WEEKEND:
            return f"{at_time} on a {'weekend' if clock.tm_wday >= calendar.SATURDAY else 'weekday'}"
        case Season.HOUR_AND_WEEKDAY | Season.MINUTE_AND_WEEKDAY:
            return f"{at_time} {weekday}"
    return at_time


def _format_duration(seconds: float) -> str:
    units = ((DAY, "day"), (HOUR, "hour"), (60, "minute"), (1, "second"))
    size, unit = next((each for each in units if seconds >= each[0]), units[-1])
    count = f"{seconds / size:.3g}" if seconds < 100 * size else f"{seconds / size:,.0f}"
    return f"{count} {unit}" if count == "1" else f"{count} {unit}s"
