"""Every combination of missing, duplicates, per, reference, where and text columns, against brute force."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

import ptreedb
from tests.support.brute_force import compute_scores, compute_weights
from tests.support.datasets import get_column

COLUMNS = ["a", "b", "kind"]
KINDS = np.array(["ash", "birch", "cedar", "only in the new rows"])
CAPS = np.array([np.inf, np.inf, 2.0])


def generate_grouped_rows(seed, sizes, n_kinds):
    """Return (a, b, kind) with duplicates and missing values, and each row's group, of which 0 is NULL."""
    rng = np.random.default_rng(seed)
    n = sum(sizes)
    rows = np.column_stack([rng.normal(size=(n, 2)) * [1, 50], rng.integers(n_kinds, size=n)])
    rows[1::5] = rows[::5][: len(rows[1::5])]
    rows[rng.random((n, 3)) < 0.06] = np.nan
    rows[7] = np.nan
    order = rng.permutation(n)
    return rows[order], np.repeat(np.arange(len(sizes)), sizes)[order]


def to_table(rows, groups):
    kind = pa.array(KINDS[np.nan_to_num(rows[:, 2]).astype(int)], mask=np.isnan(rows[:, 2]))
    a, b = (pa.array(values, from_pandas=True) for values in rows.T[:2])
    return pa.table({"g": pa.array(groups, mask=groups == 0), "b": b, "kind": kind, "a": a})


def impute_rows(rows, source):
    kinds, counts = np.unique(source[~np.isnan(source[:, 2]), 2], return_counts=True)
    return np.where(np.isnan(rows), [*np.nanmedian(source[:, :2], axis=0), kinds[counts.argmax()]], rows)


def compute_expected_scores(method, rows, history, k, missing, duplicates):
    """Return one group's scores, NaN where there is none."""
    source, scores = rows if history is None else history, np.full(len(rows), np.nan)
    if not len(source):
        return scores
    if missing == "median":
        rows, source = impute_rows(rows, source), impute_rows(source, source)
    base = source[~np.isnan(source).any(axis=1)]
    base, of_row = (
        np.unique(base, axis=0, return_inverse=True) if duplicates == "once" else (base, slice(None))
    )
    k = k or min(20, max(1, len(base) // 4))
    if len(base) + (history is not None) <= k or (history is None and (base == base[0]).all()):
        return scores
    weights, is_missing = [*compute_weights(base[:, :2], "standard"), 2.0], np.isnan(rows)
    is_external = ~is_missing.any(axis=1) if missing == "skip" else ~is_missing.all(axis=1)
    if history is None:
        scores[~is_missing.any(axis=1)] = compute_scores(method, base, k, weights, CAPS)[0][of_row]
        is_external &= is_missing.any(axis=1)
    scores[is_external] = compute_scores(method, base, k, weights, CAPS, rows[is_external])[0]
    return scores


@pytest.fixture(scope="module")
def tables():
    db = ptreedb.connect()
    new, old = (
        generate_grouped_rows(0, [30, 90, 3, 14, 14, 9], 4),
        generate_grouped_rows(1, [40, 70, 20, 2], 3),
    )
    return db.load("new", to_table(*new)), new, db.load("old", to_table(*old)), old


@pytest.mark.parametrize(
    ("missing", "duplicates", "per", "reference", "where", "k"),
    list(
        itertools.product(["available", "skip", "median"], ["each", "once"], *[[False, True]] * 3, [None, 4])
    ),
)
def test_option_combinations_match_brute_force(tables, missing, duplicates, per, reference, where, k):
    table, (rows, groups), history, (old_rows, old_groups) = tables
    options = {
        "method": "mst",
        "columns": COLUMNS,
        "scale": "standard",
        "k": k,
        "missing": missing,
        "duplicates": duplicates,
    }
    options |= {"per": "g" if per else None, "reference": history if reference else None}
    rowids = np.arange(len(rows))
    if where:
        options["where"], rowids = ~(table["a"] > 1).coalesce_false(), rowids[~(rows[:, 0] > 1)]
    rows, groups, expected = rows[rowids], groups[rowids] * per, np.empty(len(rowids))
    for group in np.unique(groups):
        old = old_rows[old_groups * per == group] if reference else None
        expected[groups == group] = compute_expected_scores(
            "mst", rows[groups == group], old, k, missing, duplicates
        )

    result = table.outliers(**options)
    assert np.array_equal(get_column(result, "rowid"), rowids)
    assert get_column(result) == pytest.approx(expected, rel=1e-11, nan_ok=True)
    assert np.array_equal(result.arrow()["unscored"].is_valid(), np.isnan(expected))
    ranked = result.arrow().sort_by("outlier_rank")[: np.isfinite(expected).sum()]
    assert table.outliers(**options, top=7).arrow().drop_columns("why") == ranked[:7]
    if per:
        keys = ranked["g"].to_pylist()
        firsts = [rowid for i, rowid in enumerate(ranked["rowid"].to_pylist()) if keys[:i].count(keys[i]) < 2]
        assert get_column(table.outliers(**options, top_per=2), "rowid").tolist() == firsts
        assert get_column(table.outliers(**options, top_per=2, top=3), "rowid").tolist() == firsts[:3]
