"""Generated tables, and the conversion of a frame to the package's input."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ptreedb.detectors.context import (
    Column,
    ContextModel,
    Kind,
    compute_cutoff,
    format_reason,
    summarize_table,
)


def convert_frame(frame, per=None):
    """Return the columns and the values of `frame`. A time is in days."""
    columns, values = [], []
    for name, series in pd.DataFrame(frame).rename(columns=str).items():
        if pd.api.types.is_datetime64_any_dtype(series):
            columns.append(Column(name, Kind.TIME))
            values.append((series - pd.Timestamp(0)) / pd.Timedelta(days=1))
        elif pd.api.types.is_numeric_dtype(series) and name != per:
            columns.append(Column(name, Kind.BOOLEAN if series.dtype == bool else Kind.NUMBER))
            values.append(series)
        else:
            codes, dictionary = pd.factorize(series.astype("str"), sort=True)
            kind = Kind.GROUP if name == per else Kind.CATEGORY
            columns.append(Column(name, kind, pa.array(list(dictionary), pa.string())))
            values.append(np.where(codes < 0, np.nan, codes))
    return columns, np.array(values, float)


def format_value(column, value):
    return f"{value:.10g}"


class Ranking(NamedTuple):
    order: list
    flagged: set
    p_values: np.ndarray
    reasons: list  # of the rows in `order[:30]`

    def get_reason(self, row):
        return self.reasons[self.order.index(row)]


def rank_frame(frame, model_type=ContextModel, per=None, **options):
    columns, values = convert_frame(frame, per)
    model = model_type(*summarize_table(columns, values), **options)
    scores = model.score_rows(values)
    order = (-scores.scores).argsort(kind="stable")
    findings = model.explain_rows(values[:, order[:30]])
    assert [finding.column for finding in findings] == scores.columns[order[:30]].tolist()
    flagged = np.flatnonzero(scores.p_values <= compute_cutoff(scores.p_values, len(order), 0.05))
    reasons = [format_reason(finding, columns, format_value) for finding in findings]
    return Ranking(order.tolist(), set(flagged.tolist()), scores.p_values, reasons)


def make_orders(row_count, seed=0):
    """Return a valid table with a product, a sum, a lookup, a key, a flag, a date and NULLs."""
    random = np.random.default_rng(seed)
    cities = np.array(["Bergen", "Oslo", "Lisbon", "Porto", "Vienna", "Graz"])
    city = random.integers(6, size=row_count)
    quantity, price = random.integers(1, 12, row_count), random.lognormal(3, 0.5, row_count).round(2)
    shipping = random.normal(10 + 5 * city, 1).round(2)
    return pd.DataFrame(
        {
            "reference": [f"AB-{number}" for number in random.permutation(10 * row_count)[:row_count]],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(365, size=row_count), "D"),
            "city": cities[city],
            "country": np.array(["Norway", "Portugal", "Austria"])[city // 2],
            "quantity": quantity.astype(float),
            "price": price,
            "net": (quantity * price).round(2),
            "shipping": shipping,
            "total": (quantity * price + shipping).round(2),
            "is_gift": random.random(row_count) < 0.1,
            "rating": np.where(random.random(row_count) < 0.4, np.nan, random.integers(1, 6, row_count)),
        }
    )
