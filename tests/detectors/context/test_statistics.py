"""The parts of the model, each against an independent reference."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ptreedb.detectors.context import (
    compute_cutoff,
    compute_reference_cutoff,
    find_total_rows,
    pairs,
    summarize_table,
)
from ptreedb.detectors.context.effects import PRIORS, _compute_losses
from ptreedb.detectors.context.encoding import Encoder, Transform
from ptreedb.detectors.context.formulas import Design
from ptreedb.detectors.context.robust import compute_group_medians
from ptreedb.detectors.context.tails import fit_tail
from ptreedb.detectors.context.text import match_spellings, scan_text
from tests.detectors.context.tables import convert_frame


@given(st.lists(st.floats(0, 0.004), max_size=30), st.integers(30, 3000))
def test_cutoff_matches_scipy(small_p_values, row_count):
    p_values = np.r_[small_p_values, np.ones(row_count - len(small_p_values))]
    adjusted = stats.false_discovery_control(p_values)
    is_flagged = p_values <= compute_cutoff(np.array(small_p_values), row_count, 0.05)
    is_clear = ~np.isclose(adjusted, 0.05)
    np.testing.assert_array_equal(is_flagged[is_clear], (adjusted <= 0.05)[is_clear])


def test_reference_cutoff_equals_that_of_the_appended_table():
    random = np.random.default_rng(0)
    reference, batch = np.r_[random.random(990), random.random(10) * 1e-4], random.random(20) * 2e-3
    expected = compute_cutoff(np.r_[reference, batch], 1020, 0.05)
    assert compute_reference_cutoff(batch, 20, 0.05, reference, 1000) == expected > 0


@pytest.mark.parametrize("distribution", [stats.norm(), stats.laplace(), stats.t(3)])
def test_tail_odds_are_exact_in_the_body_and_not_overstated_beyond(distribution):
    tail = fit_tail(np.abs(distribution.rvs(50_000, random_state=0)))
    probabilities = np.array([0.5, 0.1, 0.02, 1e-4, 1e-6])
    ratios = tail.compute_odds(distribution.isf(probabilities / 2)) * probabilities
    np.testing.assert_allclose(ratios[:3], 1, rtol=0.1)
    assert (ratios[3:] < 1.2).all()


def test_group_medians_match_pandas():
    random = np.random.default_rng(0)
    values, groups = random.uniform(1, 2, 300), random.integers(60, size=300).astype(np.int32)
    expected = pd.Series(values).groupby(groups).quantile(0.5, "lower").reindex(range(70), fill_value=0)
    np.testing.assert_array_equal(compute_group_medians(values, groups, 70), expected)


def test_group_losses_match_explicit_leave_one_out():
    random = np.random.default_rng(0)
    targets, groups = random.normal(size=60), random.integers(20, size=60).astype(np.int32)
    losses = np.zeros((1, len(PRIORS)))
    _compute_losses(groups[None], np.array([20]), np.array([0]), targets, losses)
    is_other = (groups[:, None] == groups) & ~np.eye(60, dtype=bool)
    expected = [
        np.square(targets - is_other @ targets / (is_other.sum(axis=1) + prior)).sum() for prior in PRIORS
    ]
    np.testing.assert_allclose(losses[0], expected, rtol=1e-6)


def test_formula_recovers_a_difference_despite_errors():
    random = np.random.default_rng(0)
    start, duration, noise = random.normal(0, [[100], [5], [1]], (3, 1000))
    features = np.repeat([start, start + duration, noise, duration], 2, axis=0)
    features[6, :5] = 500
    formula = Design(features, [0, 1, 2, 3], None).fit_formula(
        6, np.array([0, 2, 4]), Transform(0.0, 1.0, False)
    )
    assert formula.inputs.tolist() == [0, 2]
    np.testing.assert_allclose(formula.slopes, [-1, 1], atol=1e-3)


def test_pair_odds_are_equal_for_dense_and_sparse_counts(monkeypatch):
    random = np.random.default_rng(0)
    groups = random.integers(40, size=2000)
    categories = np.where(random.random(2000) < 0.02, random.integers(8, size=2000), groups % 8)
    schema, counts, sample = summarize_table(
        *convert_frame({"a": groups.astype(str), "b": categories.astype(str)})
    )
    encoder = Encoder(schema, counts, sample.values)
    rows = encoder.encode_rows(sample.values, sample.positions, None)
    dense = pairs.PairTest(1, encoder, rows, np.array([0]), tests_null=False)
    monkeypatch.setattr(pairs, "MAX_DENSE_CELLS", 0)
    sparse = pairs.PairTest(1, encoder, rows, np.array([0]), tests_null=False)
    np.testing.assert_array_equal(sparse.compute_odds(rows), dense.compute_odds(rows))
    frame = pd.DataFrame(rows.codes[:2].T)
    is_exception = frame.groupby([0, 1])[0].transform("size") < 5
    assert dense.compute_odds(rows)[is_exception].min() > 1 > dense.compute_odds(rows)[~is_exception].max()


@given(st.text("abB", min_size=2, max_size=6), st.text("abB", min_size=3, max_size=5))
def test_spelling_match_is_one_edit_or_a_change_of_case(text, target):
    word = target.lower()
    splits = [(word[:index], word[index:]) for index in range(len(word) + 1)]
    variants = {
        left + letter + right[skip:] for left, right in splits for letter in ("", "a", "b") for skip in (0, 1)
    }
    variants |= {left + right[1::-1] + right[2:] for left, right in splits}
    matches, first = np.empty(1, np.int64), np.array([0])
    match_spellings(scan_text(pa.array([text])), first, scan_text(pa.array([target])), first, matches)
    assert (matches[0] == 0) == (text != target and text.lower() in variants)


def test_character_patterns_collapse_runs_of_letters_and_digits():
    patterns = scan_text(
        pa.array(["skipped", "AB-1234", "øy-7", "AB--1", "AB1"], pa.large_string())[1:]
    ).patterns
    assert patterns[0] == patterns[1]
    assert len(set(patterns)) == 3


def make_report():
    rows = []
    for department in "North", "South":
        items = [(department, f"item {index}", 100.0 + index * len(rows) + index, 7.5) for index in range(5)]
        rows += [*items, (f"Subtotal {department}", None, sum(item[2] for item in items), 7.5)]
    rows += [("Total", None, rows[5][2] + rows[11][2], 7.5), ("Total Energies", "fuel", 333.0, 2.0)]
    return pd.DataFrame(rows, columns=["department", "item", "amount", "rate"])


def test_total_rows_need_a_label_and_a_matching_sum_in_any_order():
    frame = make_report()
    assert find_total_rows(*convert_frame(frame)).tolist() == [5, 11, 12]
    shuffled = frame.sample(frac=1, random_state=0)
    assert set(shuffled.index[find_total_rows(*convert_frame(shuffled))]) == {5, 11, 12}
    assert not len(find_total_rows(*convert_frame(frame.replace({"department": {"otal": "x"}}, regex=True))))


def test_total_rows_match_the_adjacent_run_without_a_shared_value():
    assert find_total_rows(*convert_frame(make_report().replace(["North", "South"], None))).tolist() == [
        5,
        11,
        12,
    ]
