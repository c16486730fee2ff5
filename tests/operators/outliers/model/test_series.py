"""Time as context, and the daily check against a history."""

import re

import numpy as np
import pandas as pd
import pytest

import ptreedb
from ptreedb.operators.outliers.model import series

HISTORY_HOURS = 24 * 56


def generate_load(hour_count=HISTORY_HOURS + 24, seed=0, zone=None):
    """Hourly load with a daily cycle, quiet weekends and a trend."""
    times, rng = (
        pd.date_range("2024-03-06", periods=hour_count, freq="h", tz=zone),
        np.random.default_rng(seed),
    )
    cycle = np.where(times.day_of_week < 5, 80, 30) * (1 - np.cos(times.hour / 24 * 2 * np.pi))
    return pd.DataFrame(
        {
            "time": times,
            "load": (20 + cycle + 0.02 * np.arange(hour_count) + rng.normal(0, 3, hour_count)).round(1),
        }
    )


def check_day(frame, **options):
    return ptreedb.outliers(
        frame[HISTORY_HOURS:], reference=frame[:HISTORY_HOURS], flagged_only=True, **options
    )


@pytest.mark.parametrize("zone", [None, "Europe/Oslo"])
def test_night_level_at_noon_is_the_only_finding(zone):
    frame = generate_load(zone=zone)  # The clocks change on 31 March.
    (row,) = frame.index[frame.time == pd.Timestamp("2024-04-10 12:00", tz=zone)]
    actual_load, frame.loc[row, "load"] = frame.load[row], 40.0
    result = ptreedb.outliers(frame, flagged_only=True)
    assert result["rowid"].tolist() == [row]
    low, high = re.fullmatch(
        r"load 40, expected (\d+) to (\d+) at 12:00 on a weekday", result["why"][0]
    ).groups()
    assert float(low) < actual_load < float(high)
    assert any("time series along time" in note for note in result.notes)


def test_sustained_shift_is_found():
    frame = generate_load()
    frame.loc[700:730, "load"] += 9  # Three deviations, so no single row stands out.
    flagged = ptreedb.outliers(frame, flagged_only=True)
    assert len(flagged) > 10
    assert flagged["rowid"].min() >= 695
    assert flagged["rowid"].max() <= 735
    assert flagged["why"][0].endswith("rows that are too high")


def test_time_column_false_disables_the_series():
    frame = generate_load()
    db = ptreedb.connect()
    db.load("t", frame)
    for result in (
        ptreedb.outliers(frame, time_column=False),
        db.sql("FROM outliers(t, time_column => false)"),
    ):
        assert not any("series" in note for note in result.notes)


def test_uncorrelated_table_is_not_a_series():
    frame = generate_load().assign(load=np.random.default_rng(0).normal(size=HISTORY_HOURS + 24))
    assert not any("series" in note for note in ptreedb.outliers(frame).notes)


@pytest.mark.parametrize(
    "format_time", [lambda times: times.dt.time, lambda times: times.dt.strftime("%H.%M.%S")]
)
def test_date_and_time_in_two_columns_are_one_time(format_time):
    frame = generate_load()
    frame.loc[852, "load"] = 40.0
    split = pd.DataFrame({"date": frame.time.dt.date, "clock": format_time(frame.time), "load": frame.load})
    assert ptreedb.outliers(split, top=1)["why"][0] == ptreedb.outliers(frame, top=1)["why"][0]


@pytest.mark.parametrize(("frequency", "period", "context"), [("D", 7, "on a Friday"), ("MS", 12, "in May")])
def test_daily_and_monthly_data_have_seasons(frequency, period, context):
    steps, rng = np.arange(15 * period), np.random.default_rng(0)
    sales = 100 + 0.3 * steps + 40 * (steps % period >= 3) + rng.normal(0, 1, len(steps))
    sales[7 * period + 4] -= 40
    frame = pd.DataFrame(
        {"date": pd.date_range("2001-01-01", periods=len(steps), freq=frequency), "sales": sales}
    )
    result = ptreedb.outliers(frame, flagged_only=True)
    assert result["rowid"].tolist() == [7 * period + 4]
    assert result["why"][0].endswith(context)


def test_each_group_has_its_own_season():
    east, west = generate_load(seed=1), generate_load(seed=2)
    west["load"] = np.roll(west.load, 12) * 10
    east.loc[852, "load"] = 40.0
    frame = pd.concat([east.assign(site="east"), west.assign(site="west")], ignore_index=True)
    assert ptreedb.outliers(frame, per="site", top=1)["rowid"].tolist() == [852]


def test_healthy_days_are_rarely_flagged():
    assert sum(len(check_day(generate_load(seed=seed))) > 0 for seed in range(40)) <= 2


@pytest.mark.parametrize(
    ("break_day", "reason"),
    [
        (lambda day: day.assign(load=100.0), "load 100, unchanged for 24 rows"),
        (lambda day: day.assign(load=np.nan), "load NULL, for 24 consecutive rows"),
        (
            lambda day: day.drop(day.index[3:12]),
            "time 2024-05-01 12:00:00, after a gap of 10 hours, expected at most 1 hour",
        ),
        (lambda day: day.assign(load=day.load + 12), "rows that are too high"),
    ],
)
def test_outage_is_flagged_with_its_reason(break_day, reason):
    frame = generate_load()
    flagged = check_day(pd.concat([frame[:HISTORY_HOURS], break_day(frame[HISTORY_HOURS:])]))
    assert flagged["why"][0].endswith(reason)


@pytest.mark.parametrize(
    ("time", "reason"),
    [("1970-01-01", "before a gap"), ("2042-03-10", "after a gap"), (None, "time NULL, expected a time")],
)
def test_wrong_time_is_flagged_in_its_own_row(time, reason):
    frame = generate_load()
    frame.loc[100, "time"] = pd.Timestamp(time)
    flagged = ptreedb.outliers(frame, flagged_only=True)
    assert flagged["rowid"].tolist() == [100]
    assert reason in flagged["why"][0]


def test_flagged_rows_rank_first():
    frame = generate_load()
    frame.loc[HISTORY_HOURS + 12 :, "load"] += 15
    for options in ({}, {"reference": frame[:HISTORY_HOURS]}):
        flags = ptreedb.outliers(frame[HISTORY_HOURS:] if options else frame, top=24, **options)[
            "is_outlier"
        ].tolist()
        assert any(flags)
        assert flags == sorted(flags, reverse=True)


def test_long_history_is_fitted_on_its_latest_rows(monkeypatch):
    monkeypatch.setattr("ptreedb.operators.outliers.model.fitting.MAX_WINDOW_ROWS", 600)
    frame = generate_load().assign(errors=0)
    frame.loc[:100, "errors"] = np.arange(101)
    frame.loc[HISTORY_HOURS + 5, "errors"] = 50
    assert check_day(frame)["rowid"].tolist() == [5]


def test_earlier_outages_do_not_hide_the_next():
    frame = generate_load()
    for start in (100, 600, HISTORY_HOURS):
        frame.loc[start : start + 23, "load"] = np.nan
    assert len(check_day(frame)) == 24


def test_cumulative_counter_is_not_flagged_for_growing():
    frame = generate_load()
    assert len(check_day(frame.assign(total=frame.load.cumsum()))) == 0


def test_scores_are_independent_of_row_order_with_repeated_times(monkeypatch):
    monkeypatch.setattr(series, "MAX_WINDOW_ROWS", 600)
    frame = generate_load()
    frame = pd.concat([frame, frame[100:110], generate_load(seed=1)[300:320]], ignore_index=True)
    frame.loc[5, "time"] = None
    expected = ptreedb.outliers(frame, time_column="time").df()
    actual = (
        ptreedb.outliers(frame.sample(frac=1, random_state=0), time_column="time", threads=1)
        .df()
        .sort_index()
    )
    columns = ["outlier_score", "p_value", "is_outlier", "outlier_column"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], check_exact=True)


def test_numeric_time_column_is_not_tested_as_a_value():
    query = """SELECT DISTINCT outlier_column FROM outliers((SELECT (i % 8) * 1.5 AS phase, sin(i) AS x,
        DATE '2024-01-01' + (i % 20)::INT AS day FROM range(400) r(i)), time_column => 'phase')"""
    assert ("phase",) not in ptreedb.connect().sql(query).fetchall()


def test_batch_without_the_time_column_is_rejected():
    db = ptreedb.connect()
    db.sql("CREATE TABLE t AS SELECT DATE '2024-01-01' + i::INT AS day, sin(i / 9) AS x FROM range(400) r(i)")
    with pytest.raises(ptreedb.Error, match="time series along 'day', but the table lacks"):
        db.sql("FROM outliers((SELECT 0.5 AS x), reference => t)")
    assert len(db.sql("FROM outliers((SELECT 0.5 AS x), reference => t, exclude => ['day'])").fetchall()) == 1
