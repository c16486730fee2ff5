"""Generated inputs of `default_method.py`: errors in real tables, clean tables, and seasonal series with outages."""

import numpy as np
import pandas as pd

ERROR_FRACTION = 0.01
MIN_MEASURE_VALUES, MIN_ROWS_PER_CATEGORY = 10, 20
SCALE_FACTORS = (0.01, 0.1, 10, 100, 1000, 1 / 2.54, 2.54)


def scale_number(values, row, rng):
    scaled = values[row] * rng.choice(SCALE_FACTORS)
    return round(scaled, None if pd.api.types.is_integer_dtype(values) else 4)


def copy_other_value(values, row, rng):
    return values[rng.integers(len(values))]


def transpose_characters(values, row, rng):
    text = values[row]
    index = rng.integers(max(len(text) - 1, 1))
    return text[:index] + text[index : index + 2][::-1] + text[index + 2 :]


def shift_date(values, row, rng):
    return values[row] + pd.Timedelta(days=rng.choice([-3650, -365, 365, 3650]))


def list_corruptions(values):
    """Return the functions that can corrupt a cell of the column `values`. A key or a flag has none."""
    if pd.api.types.is_datetime64_any_dtype(values):
        return [shift_date]
    if pd.api.types.is_string_dtype(values):
        is_category = 1 < values.nunique() <= len(values) / MIN_ROWS_PER_CATEGORY
        return [transpose_characters, copy_other_value] if is_category else []
    is_measure = pd.api.types.is_numeric_dtype(values) and values.nunique() >= MIN_MEASURE_VALUES
    return [scale_number, scale_number, copy_other_value] if is_measure else []


def corrupt_cells(frame, rng):
    """Return a copy of `frame` with one wrong cell in 1% of its rows, and the `row` and `column` of those cells.

    Some cannot be detected: a value that is copied from another row may be plausible in this one.
    """
    corruptions = {name: functions for name in frame if (functions := list_corruptions(frame[name]))}
    corrupted, columns = frame.copy(), {}
    while len(columns) < ERROR_FRACTION * len(frame):
        row, name = int(rng.integers(len(frame))), str(rng.choice(list(corruptions)))
        if row in columns or pd.isna(frame.at[row, name]):
            continue
        value = rng.choice(corruptions[name])(frame[name], row, rng)
        if not pd.isna(value) and value != frame.at[row, name]:
            corrupted.at[row, name], columns[row] = value, name
    return corrupted, pd.DataFrame({"row": list(columns), "column": list(columns.values())})


def generate_orders(rng, row_count):
    """Return 9 columns of numbers, text and dates, with a product, a dependent category and group effects."""
    products, cities = rng.integers(30, size=row_count), rng.integers(12, size=row_count)
    quantities = 1 + rng.poisson(3, row_count)
    prices = ((5 + 3 * products) * rng.lognormal(0, 0.05, row_count)).round(2)
    return pd.DataFrame(
        {
            "day": np.datetime64("2024-01-01") + rng.integers(365, size=row_count),
            "city": np.array([f"city {index}" for index in range(12)])[cities],
            "region": np.array(["north", "east", "south", "west"])[cities % 4],
            "product": np.array([f"product {index}" for index in range(30)])[products],
            "quantity": quantities,
            "price": prices,
            "total": (prices * quantities).round(2),
            "weight": (quantities * (1 + products % 5) * rng.lognormal(0, 0.1, row_count)).round(1),
            "days_to_ship": rng.poisson(2 + cities % 4),
        }
    )


def generate_clusters(rng, row_count):
    centers = rng.normal(size=(5, 8)) * 6
    return pd.DataFrame(
        centers[rng.integers(5, size=row_count)] + rng.normal(size=(row_count, 8))
    ).add_prefix("x")


CLEAN_SHAPES = {
    "Gaussian": lambda rng, n: rng.normal(size=(n, 5)),
    "Gaussian, 40 columns": lambda rng, n: rng.normal(size=(n, 40)),
    "correlated": lambda rng, n: rng.normal(size=(n, 6)) @ rng.normal(size=(6, 6)),
    "uniform": lambda rng, n: rng.random((n, 3)),
    "log-normal": lambda rng, n: rng.lognormal(size=(n, 4)),
    "exponential": lambda rng, n: rng.exponential(size=(n, 4)),
    "Student's t, 4 degrees": lambda rng, n: rng.standard_t(4, (n, 3)),
    "counts": lambda rng, n: rng.poisson([0.2, 2, 30], (n, 3)),
    "mostly zero": lambda rng, n: rng.lognormal(size=(n, 4)) * (rng.random((n, 4)) < 0.3),
    "with NULLs": lambda rng, n: np.where(rng.random((n, 4)) < 0.1, np.nan, rng.normal(size=(n, 4))),
    "text": lambda rng, n: {name: np.char.add(name, rng.geometric(0.3, n).astype(str)) for name in "abc"},
    "clusters": generate_clusters,
    "orders": generate_orders,
}


def generate_seasonal_rows(rng, row_count, interval="h"):
    """Return readings with a daily and a weekly cycle, a trend and autocorrelated noise."""
    times = pd.date_range("2024-01-01", periods=row_count, freq=interval)
    hours = (times.hour + times.minute / 60).to_numpy()
    cycle = (110 - 80 * np.cos(2 * np.pi * hours / 24)) * np.where(times.weekday < 5, 1, 0.7)
    noise = np.convolve(rng.normal(size=row_count + 7), 0.6 ** np.arange(8), "valid")
    return pd.DataFrame(
        {
            "time": times,
            "load": (cycle + np.linspace(0, 10, row_count) + 4 * noise).round(1),
            "temperature": (20 + cycle / 30 + rng.normal(size=row_count) / 2).round(2),
            "error_count": 0,
            "status": rng.choice(["idle", "busy"], row_count),
        }
    )


# Each takes the 24 rows of one day of `generate_seasonal_rows`.
OUTAGES = {
    "a constant changes": lambda day: day.assign(error_count=np.where(day["time"].dt.hour == 9, 5000, 0)),
    "NULLs": lambda day: day.assign(load=day["load"].where(day["time"].dt.hour < 12)),
    "a new category": lambda day: day.assign(status=day["status"].where(day["time"].dt.hour != 9, "fault")),
    "a stuck value": lambda day: day.assign(temperature=day["temperature"].iloc[6]),
    "a gap": lambda day: day[~day["time"].dt.hour.between(4, 15)],
    "night load at noon": lambda day: day.assign(load=day["load"].where(day["time"].dt.hour != 12, 30)),
}
