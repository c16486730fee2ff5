"""Generated tables with known faults, for the tests of explanations and plots."""

import numpy as np
import pandas as pd

NOON_ROWID = 24 * 20 + 12  # of host 'a'


def generate_metrics(day_count=30):
    """Return hourly rows of two hosts. One noon load is at night level, and `mem` is NULL in the last 6 rows."""
    rng, times = np.random.default_rng(0), pd.date_range("2024-01-01", periods=24 * day_count, freq="h")
    cycle = -80 * np.cos(times.hour / 24 * 2 * np.pi)
    frame = pd.concat(
        [
            pd.DataFrame({"at": times, "host": host, "load": level + cycle})
            for host, level in (("a", 100), ("b", 300))
        ],
        ignore_index=True,
    )
    frame["load"] = (frame["load"] + rng.normal(0, 3, len(frame))).round(1)
    frame["mem"] = rng.normal(60, 2, len(frame)).round(1)
    frame.loc[NOON_ROWID, "load"] = 20
    frame.loc[len(frame) - 6 :, "mem"] = np.nan
    return frame


def generate_payments(row_count=1000):
    """Return rows in which `total` is `quantity` times `price`, except in row 5."""
    rng = np.random.default_rng(0)
    vendors, quantities = rng.integers(0, 8, row_count), rng.integers(1, 9, row_count)
    prices = ((10 + 20 * vendors) * rng.lognormal(0, 0.08, row_count)).round(2)
    frame = pd.DataFrame(
        {"vendor": [f"v{each}" for each in vendors], "quantity": quantities, "price": prices}
    )
    frame["total"] = (quantities * prices).round(2)
    frame.loc[5, "total"] *= 10
    return frame


def generate_addresses(row_count=1000):
    """Return text columns only. Row 10 has the wrong country, and row 20 a NULL status."""
    rng = np.random.default_rng(0)
    countries = {
        "Oslo": "Norway",
        "Bergen": "Norway",
        "Paris": "France",
        "Lyon": "France",
        "Porto": "Portugal",
    }
    frame = pd.DataFrame({"city": rng.choice(list(countries), row_count)})
    frame["country"], frame["status"] = (
        frame["city"].map(countries),
        rng.choice(["open", "closed"], row_count),
    )
    frame.loc[10, ["city", "country"]] = ["Oslo", "France"]
    frame.loc[20, "status"] = None
    return frame
