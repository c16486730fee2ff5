"""Out-of-core rank selection, compared with a sort."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptreedb
from ptreedb.features.feature import FeatureSpec
from ptreedb.operators.outliers.partitioned import statistics
from ptreedb.operators.outliers.partitioned.executor import open_thread_executor
from ptreedb.operators.outliers.partitioned.scan import SCORED_TABLE, FeatureReader, split_rows
from ptreedb.runtime.threads import ThreadPool
from tests.support.datasets import SHAPES, generate_rows


@settings(max_examples=25)
@given(
    shape=st.sampled_from(list(SHAPES)),
    ranks=st.lists(st.integers(0, 2999), min_size=1, max_size=2).map(sorted),
    sample=st.sampled_from([slice(0), slice(200), slice(-200, None), slice(None, None, 9)]),
)
def test_rank_selection_is_exact_for_any_sample(tmp_path_factory, shape, ranks, sample):
    values = generate_rows(shape, 3000, 1)[:, 0]
    snapshot, ordered = ptreedb.connect().load("t", {"x": values})._snapshot(), np.sort(values)
    with (
        pytest.MonkeyPatch.context() as patch,
        open_thread_executor([snapshot], tmp_path_factory.getbasetemp(), ThreadPool()) as executor,
    ):
        patch.setattr(statistics, "MAX_RETAINED_VALUES", 300)
        scan_ranges = split_rows(executor.spill, SCORED_TABLE, snapshot.rows, 1024)
        feature = FeatureSpec.from_column(snapshot.get_column("x"), snapshot.rows)
        column = statistics.ScannedColumn(
            executor, FeatureReader(executor.spill, (feature,)), scan_ranges, ordered[sample]
        )
        assert column.select_ranks(ranks, len(values)) == ordered[ranks].tolist()
