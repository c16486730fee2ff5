"""Generated edge-case tables for neighbor searches, and helpers to score them."""

import numpy as np
import pyarrow as pa

import ptreedb


def _generate_huge_value(rng, n, d):
    rows = rng.normal(size=(n, d)) / 1000
    rows[0, 0] = 1e12
    return rows


SHAPES = {
    "normal": lambda rng, n, d: rng.normal(size=(n, d)),
    "clustered": lambda rng, n, d: (
        rng.normal(size=(n, d)) / 50 + rng.normal(size=(7, d))[rng.integers(7, size=n)]
    ),
    "lattice": lambda rng, n, d: rng.integers(5, size=(n, d)).astype(float),
    "mostly equal": lambda rng, n, d: rng.integers(9, size=(n, d)) * (rng.random((n, 1)) < 0.2) * 1.0,
    "sparse flags": lambda rng, n, d: (rng.random((n, d)) < 0.08) * 1.0,
    "heavy tails": lambda rng, n, d: rng.standard_cauchy((n, d)) ** 3,
    "large offset": lambda rng, n, d: 1.7e9 + rng.integers(1000, size=(n, d)),
    "one huge value": _generate_huge_value,
    "sorted": lambda rng, n, d: np.arange(n)[:, None] * np.ones(d),
    "every magnitude": lambda rng, n, d: (
        rng.choice([-1, 1], (n, d)) * 10.0 ** rng.integers(-100, 100, (n, d))
    ),
}


def generate_rows(shape, n, d, seed=0):
    """Return n rows of `shape`. The first and the last differ in every column."""
    rows = SHAPES[shape](np.random.default_rng(seed), n, d)
    rows[-1] += (rows[-1] == rows[0]) * (np.abs(rows[0]) + 1)
    return rows


def create_table(columns, threads=None):
    """Load a dict of columns, a 2-D array, or a list (as column `x`) into an in-memory database."""
    if isinstance(columns, list):
        columns = {"x": columns}
    return ptreedb.connect(threads=threads).load(
        "t", pa.table(columns) if isinstance(columns, dict) else columns
    )


def get_column(result, name="outlier_score"):
    """Return a result column, with NaN for a NULL number."""
    return result.arrow()[name].to_numpy()


def compute_scores(rows, method="mst", scale="none", **options):
    return get_column(create_table(rows).outliers(method, scale=scale, **options))
