"""The scaling from stored sums and tails equals the one from all values."""

import json

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from ptreedb.features.feature import FeatureRole, FeatureSpec
from ptreedb.features.scaling import scale_features
from ptreedb.operators.outliers.indexed.scaling import ColumnSummary, get_tail_size, scale_summaries
from ptreedb.runtime.threads import ThreadPool
from tests.support.datasets import SHAPES, generate_rows

FEATURES = [FeatureSpec("x", pa.float64(), FeatureRole.NUMBER)]


def store_summary(values, batch_count):
    summary = ColumnSummary.from_batches(np.array_split(values, batch_count), get_tail_size(len(values)))
    tails = np.array([summary.lower.values, summary.upper.values])
    return ColumnSummary.from_stored(json.loads(json.dumps(summary.to_fields())), tails)


@given(
    shape=st.sampled_from(list(SHAPES)),
    seed=st.integers(0, 100),
    batch_count=st.sampled_from([1, 7, 200]),
    added_count=st.sampled_from([0, 1, 600]),
    removed_count=st.sampled_from([0, 1, 600]),
    scale=st.sampled_from(["auto", "auto", "standard", "minmax"]),
)
def test_merged_summary_scales_as_all_values(shape, seed, batch_count, added_count, removed_count, scale):
    added, stored = np.split(generate_rows(shape, 6000 + added_count, 1, seed)[:, 0], [added_count])
    is_removed = np.random.default_rng(seed).permutation(len(stored)) < removed_count
    summary = store_summary(stored, batch_count).merge_changes(added, stored[is_removed])
    values = np.concatenate([stored[~is_removed], added])
    expected = scale_features(FEATURES, values[None], np.array([0, len(values)]), scale, ThreadPool(1))
    np.testing.assert_equal(scale_summaries(FEATURES, [summary], scale), expected)


def test_rank_beyond_tails_requires_scan():
    values = np.sort(generate_rows("heavy tails", 6000, 1)[:, 0])
    summary = store_summary(values, 1)
    assert scale_summaries(FEATURES, [summary], "robust") is None
    assert scale_summaries(FEATURES, [summary.merge_changes(values[:0], values[-120:])], "auto") is None
