"""The expected value of each row of one series: a seasonal profile plus a local level with a trend.

The rows are divided into blocks, normally calendar days. The level of a block is predicted from the blocks before
it and never from the block itself. A shift that lasts a whole day therefore remains in the residuals, and the
residuals of the history have the same distribution as those of a new day.
"""

from enum import IntEnum

import numpy as np

from ptreedb.detectors.series.quantiles import compute_median, sample_values, select_rank
from ptreedb.runtime.jit import kernel

HOUR, DAY = 3600, 86_400
WEEK, MONTH = 7 * DAY, 2_629_746
MIN_DAYS_FOR_DAILY_BLOCKS, SHORT_SERIES_BLOCKS = 4, 16
FINE_SLOT_SECONDS = 300
MIN_CYCLES, MIN_ROWS_PER_SLOT = 2.9, 2.9
MIN_SEASONAL_GAIN = 0.85  # A larger profile must leave at most this fraction of the squared error.
LEVEL_WINDOWS = (28, 7, 3, 1)
MIN_WINDOW_GAIN = 0.7  # A shorter window must leave at most this fraction of the absolute error.
MIN_EARLIER_BLOCKS = 3


class Season(IntEnum):
    """The slots of a seasonal profile, in the order in which they are tried."""

    NONE = 0
    WEEKDAY = 1
    MONTH = 2
    HOUR = 3
    HOUR_AND_WEEKEND = 4
    HOUR_AND_WEEKDAY = 5
    MINUTE = 6
    MINUTE_AND_WEEKEND = 7
    MINUTE_AND_WEEKDAY = 8


SEASON_COUNT = len(Season)
SLOT_COUNTS = np.array([1, 7, 12, 24, 48, 168, 288, 576, 2016])
CYCLE_SECONDS = np.array([0, WEEK, 12 * MONTH, DAY, WEEK // 3, WEEK, DAY, WEEK // 3, WEEK])


def compute_slots(clock_seconds: np.ndarray) -> np.ndarray:
    """Return uint16[SEASON_COUNT, n]: each row's slot in each kind of profile. Weekday 0 is Monday."""
    days, second_of_day = np.divmod(clock_seconds.astype(np.int64), DAY)
    weekdays = ((days + 3) % 7).astype(np.uint16)
    months = (days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12).astype(np.uint16)
    slots = [np.zeros_like(weekdays), weekdays, months]
    for slot_seconds in (HOUR, FINE_SLOT_SECONDS):
        slot, slot_count = (second_of_day // slot_seconds).astype(np.uint16), np.uint16(DAY // slot_seconds)
        slots += [slot, slot + (weekdays >= 5) * slot_count, slot + weekdays * slot_count]
    return np.stack(slots)


@kernel
def forecast_values(
    clock_seconds: np.ndarray, slots: np.ndarray, values: np.ndarray, history_count: int, expected: np.ndarray
) -> int:
    """Fill `expected` for the finite `values` of one series in time order, and return the `Season` used.

    The profile is fitted on the first `history_count` rows.
    """
    offsets = _find_blocks(clock_seconds)
    times = np.empty(len(offsets) - 1)
    for block in range(len(times)):
        times[block] = (clock_seconds[offsets[block]] + clock_seconds[offsets[block + 1] - 1]) / 2
    span, step = clock_seconds[-1] - clock_seconds[0], np.inf
    for row in range(1, len(values)):
        if clock_seconds[row] > clock_seconds[row - 1]:
            step = min(step, clock_seconds[row] - clock_seconds[row - 1])

    # The smoothing window must cover a whole cycle, or the level would absorb the season.
    medians, detrended, scratch = _compute_block_medians(values, offsets), np.empty(len(values)), np.empty(13)
    radius = 6 if span > 14 * DAY * len(times) else 3
    for block in range(len(times)):
        level = compute_median(medians[max(block - radius, 0) : block + radius + 1], scratch)
        for row in range(offsets[block], offsets[block + 1]):
            detrended[row] = values[row] - level
    season = _fit_profile(slots, detrended, history_count, span, step, expected)

    for row in range(len(values)):
        detrended[row] = values[row] - expected[row]
    levels, slope = _predict_levels(times, _compute_block_medians(detrended, offsets))
    for block in range(len(times)):
        for row in range(offsets[block], offsets[block + 1]):
            expected[row] += levels[block] + slope * (clock_seconds[row] - times[block])
    return season


@kernel
def _find_blocks(clock_seconds: np.ndarray) -> np.ndarray:
    """Return the row offsets of the blocks. A series of a few days or less is divided into equal row counts."""
    row_count = len(clock_seconds)
    is_short = clock_seconds[row_count - 1] - clock_seconds[0] < MIN_DAYS_FOR_DAILY_BLOCKS * DAY
    offsets, block_count, previous = np.empty(row_count + 1, np.int64), 0, -np.inf
    for row in range(row_count):
        block = (
            float(row * SHORT_SERIES_BLOCKS // row_count) if is_short else np.floor(clock_seconds[row] / DAY)
        )
        if block > previous:
            offsets[block_count], block_count, previous = row, block_count + 1, block
    offsets[block_count] = row_count
    return offsets[: block_count + 1]


@kernel
def _compute_block_medians(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    medians, scratch = np.empty(len(offsets) - 1), np.empty(len(values))
    for block in range(len(medians)):
        medians[block] = compute_median(values[offsets[block] : offsets[block + 1]], scratch)
    return medians


@kernel
def _fit_profile(
    slots: np.ndarray, values: np.ndarray, history_count: int, span: float, step: float, profile: np.ndarray
) -> int:
    """Fill `profile` from the season with the least leave-one-out error, and return that season."""
    sample = sample_values(values[:history_count])
    low, high = (
        select_rank(sample, len(sample) // 50),
        select_rank(sample, len(sample) - 1 - len(sample) // 50),
    )
    best_season, best_error, best_means = 0, np.inf, np.zeros(1)
    for season in range(SEASON_COUNT):
        is_too_fine = season >= Season.HOUR.value and step >= (HOUR if season >= Season.MINUTE.value else DAY)
        if is_too_fine or span < MIN_CYCLES * CYCLE_SECONDS[season]:
            continue
        slot_count = SLOT_COUNTS[season]
        counts, sums, squares = np.zeros(slot_count), np.zeros(slot_count), np.zeros(slot_count)
        for row, slot in enumerate(slots[season, :history_count]):
            value = min(max(values[row], low), high)
            counts[slot] += 1
            sums[slot] += value
            squares[slot] += value * value
        error, used_count = 0.0, 0
        for slot in range(len(counts)):
            count, used_count = counts[slot], used_count + (counts[slot] > 0)
            if count > 1:
                error += (squares[slot] - sums[slot] ** 2 / count) * (count / (count - 1)) ** 2
            else:
                error += squares[slot]
        if error < MIN_SEASONAL_GAIN * best_error and history_count >= MIN_ROWS_PER_SLOT * used_count:
            best_season, best_error, best_means = season, error, _divide_sums(sums, counts)

    # Two Huber steps remove the bias of clipping at the peaks, and the influence of outliers on their slots.
    row_slots, limit = slots[best_season], 1.5 * np.sqrt(max(best_error, 0.0) / history_count)
    for _ in range(2):
        counts, sums = np.zeros(len(best_means)), np.zeros(len(best_means))
        for row in range(history_count):
            counts[row_slots[row]] += 1
            sums[row_slots[row]] += min(max(values[row] - best_means[row_slots[row]], -limit), limit)
        for slot, correction in enumerate(_divide_sums(sums, counts)):
            best_means[slot] += correction
    for row in range(len(values)):
        slot = row_slots[row]
        profile[row] = best_means[slot]
        # A row of the history is scored without its own contribution, as a new row is.
        if row < history_count and counts[slot] > 1:
            profile[row] -= min(max(values[row] - best_means[slot], -limit), limit) / (counts[slot] - 1)
    return best_season


@kernel
def _divide_sums(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    for slot in range(len(sums)):
        sums[slot] /= max(counts[slot], 1.0)
    return sums


@kernel
def _predict_levels(times: np.ndarray, medians: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each block's level and the trend's slope, from the longest window that predicts about as well as any."""
    block_count = len(times)
    lag, detrended, scratch = (
        max(min(block_count // 3, LEVEL_WINDOWS[0]), 1),
        np.empty(block_count),
        np.empty(block_count),
    )
    for block in range(lag, block_count):
        detrended[block] = (medians[block] - medians[block - lag]) / max(
            times[block] - times[block - lag], 1e-9
        )
    slope = compute_median(detrended[lag:], scratch)
    for block in range(block_count):
        detrended[block] = medians[block] - slope * (times[block] - times[0])

    best_levels, best_error = medians, np.inf
    for window in LEVEL_WINDOWS:
        levels, error = np.empty(block_count), 0.0
        for block in range(block_count):
            start, stop = max(block - window, 0), block
            if block < min(window, MIN_EARLIER_BLOCKS):
                start, stop = block + 1, block + 1 + min(window, 7)
            residual = detrended[block] - compute_median(detrended[start:stop], scratch)
            levels[block], error = medians[block] - residual, error + abs(residual)
        if error < MIN_WINDOW_GAIN * best_error:
            best_levels, best_error = levels, error
    return best_levels, slope
