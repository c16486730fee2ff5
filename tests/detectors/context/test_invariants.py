"""Results do not depend on row order, batches, threads or processes, and any input has a result."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb.detectors.auto import AutoModel
from ptreedb.detectors.context import (
    Schema,
    build_sample,
    count_rows,
    format_reason,
    merge_counts,
    merge_samples,
    sample_rows,
    sampling,
    summarize_table,
)
from tests.detectors.context.tables import convert_frame, format_value, make_orders, rank_frame


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 2048)


def make_dirty_orders(row_count):
    frame = make_orders(row_count)
    frame.loc[::97, "net"] *= 10
    frame.loc[::501, "city"] = "Olso"
    return pd.concat([frame, frame.iloc[[0] * 300 + [1, 1, 2]]], ignore_index=True)


def assert_scores_equal(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(left, right)


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize(("row_count", "per"), [(700, None), (6000, None), (6000, "day_number")])
def test_scores_are_equal_for_any_order_batches_and_threads(row_count, per):
    frame = make_dirty_orders(row_count)
    columns, values = convert_frame(frame.assign(day_number=frame.day.dt.day_of_year), per)
    expected = AutoModel(*summarize_table(columns, values)).score_rows(values)

    order = np.random.default_rng(0).permutation(len(frame))
    batches, schema = np.split(values[:, order], [1, 1, 64, 129, 600], axis=1), Schema(columns)
    counts = reduce(merge_counts, (count_rows(schema, batch) for batch in batches))
    rows = reduce(
        partial(merge_samples, schema, counts), (sample_rows(schema, counts, batch) for batch in batches)
    )
    model = pickle.loads(pickle.dumps(AutoModel(schema, counts, build_sample(schema, counts, rows))))
    with ThreadPoolExecutor(3) as pool:
        actual = map(np.concatenate, zip(*pool.map(model.score_rows, batches), strict=True))
    assert_scores_equal(actual, [array[order] for array in expected])


def test_new_row_has_the_same_score_alone_and_in_a_batch():
    model = AutoModel(*summarize_table(*convert_frame(make_orders(1000, seed=1))))
    frame = make_dirty_orders(100).iloc[:100]
    columns, values = convert_frame(frame)
    expected = model.score_rows(values, columns)
    for row in range(0, 100, 7):
        own_columns, own_values = convert_frame(frame.iloc[[row]])
        for actual in model.score_rows(own_values, own_columns), model.score_rows(values[:, [row]], columns):
            assert_scores_equal(actual, [array[[row]] for array in expected])


def test_unused_dictionary_entries_change_no_score():
    frame = make_dirty_orders(1000)
    is_selected = (frame.city != "Graz").to_numpy()
    columns, values = convert_frame(frame)
    values = values[:, is_selected]
    expected_columns, expected_values = convert_frame(frame[is_selected])
    expected = AutoModel(*summarize_table(expected_columns, expected_values)).score_rows(expected_values)
    assert_scores_equal(AutoModel(*summarize_table(columns, values)).score_rows(values), expected)


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("duplicate", [0.0, 1.0, 2.0, 3.0])
def test_sample_has_duplicates_in_proportion(duplicate):
    values = np.r_[np.full(30_000, duplicate), np.random.default_rng(0).normal(100, 5, 70_000)]
    sample = summarize_table(*convert_frame(values))[2].values[0]
    assert len(sample) == pytest.approx(2048, rel=0.1)
    assert np.mean(sample == duplicate) == pytest.approx(0.3, abs=0.03)
    assert not rank_frame(values, AutoModel).flagged


def test_counts_match_numpy():
    columns, values = convert_frame(make_orders(500))
    values[5, :3] = np.inf, -np.inf, np.nan
    counts = summarize_table(columns, values)[1]
    values[np.isinf(values)] = np.nan
    extremes = np.array([np.nanmin(values, axis=1), np.nanmax(values, axis=1)])
    np.testing.assert_array_equal(counts.null_counts, np.isnan(values).sum(axis=1))
    np.testing.assert_array_equal(counts.extremes * [1, -1], extremes.T)
    np.testing.assert_array_equal(counts.extreme_counts, (values == extremes[:, :, None]).sum(axis=2).T)


NUMBERS = st.one_of(st.floats(), st.sampled_from([0.0, 1.0, np.nan]), st.integers(-5, 5).map(float))
TEXTS = st.one_of(st.none(), st.sampled_from(["", "abc", "abd", "ABC"]), st.text(max_size=5))


@settings(max_examples=100)
@given(
    rows=st.lists(st.tuples(NUMBERS, NUMBERS, TEXTS, TEXTS), min_size=2, max_size=30),
    copy_count=st.sampled_from([1, 7]),
    per=st.sampled_from([None, "3"]),
)
@pytest.mark.filterwarnings("error")
def test_any_table_has_finite_scores_and_reasons(rows, copy_count, per):
    reference = pd.DataFrame(rows[1:] * copy_count).astype({2: "str", 3: "str"})
    columns, values = convert_frame(reference, per)
    model = AutoModel(*summarize_table(columns, values))
    new_columns, new_values = convert_frame(pd.DataFrame(rows).astype({2: "str", 3: "str"}), per)
    for arguments in (values, None), (new_values, new_columns):
        scores = model.score_rows(*arguments)
        assert np.isfinite(scores.scores).all()
        assert ((scores.p_values > 0) & (scores.p_values <= 1)).all()
        for finding, column in zip(model.explain_rows(*arguments), scores.columns, strict=True):
            assert format_reason(finding, columns, format_value).startswith(f"{column} ")
