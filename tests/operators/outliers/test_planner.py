"""The planner, and the declarations of detectors, executors and features that it relies on."""

import pickle

import numpy as np
import pytest

import ptreedb
from ptreedb.detectors import neighbor_scoring
from ptreedb.detectors.registry import DETECTORS
from ptreedb.features.feature import FeatureSpec, read_features
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers import training_set
from ptreedb.operators.outliers.planner import IN_MEMORY, PARTITIONED, plan_outliers
from ptreedb.runtime.threads import ThreadPool
from tests.support.datasets import compute_scores, create_table, generate_rows


def plan_query(table, memory_limit, **arguments):
    options = OutlierOptions.parse({"method": "mst", **arguments})
    return plan_outliers(table._snapshot(), options, ThreadPool(1, memory_limit))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"top": 5}, IN_MEMORY),
        ({}, PARTITIONED),
        ({"threshold": 1}, PARTITIONED),
        ({"threshold": 1, "duplicates": "once"}, IN_MEMORY),
    ],
)
def test_executor_is_chosen_from_estimate(arguments, expected):
    assert plan_query(create_table(generate_rows("normal", 2000, 2)), 10**6, **arguments).executor is expected


@pytest.mark.parametrize("memory_limit", [None, "100kB"])
def test_features_are_selected_once(monkeypatch, memory_limit):
    calls, select_features = [], training_set.select_features
    monkeypatch.setattr(
        training_set, "select_features", lambda *args: calls.append(1) or select_features(*args)
    )
    notes = ptreedb.outliers(generate_rows("normal", 2000, 2), "mst", top=1, memory_limit=memory_limit).notes
    assert ("partitions" in notes[-1]) == (memory_limit is not None)
    assert len(calls) == 1


@pytest.mark.parametrize("name", sorted(OutlierOptions.get_options().keys() - PARTITIONED.options))
def test_undeclared_option_is_unsupported(name):
    options = OutlierOptions(method="mst", **{name: "other"})
    assert PARTITIONED.find_unsupported(options, has_text=False).endswith(f"not support {name}='other'.")


@pytest.mark.parametrize(
    "method", [method for method in IN_MEMORY.methods if method not in PARTITIONED.methods]
)
def test_undeclared_method_is_refused(method):
    with pytest.raises(ptreedb.MemoryLimitError, match="supports only the methods"):
        plan_query(create_table(generate_rows("normal", 500, 2)), 10_000, method=method)


@pytest.mark.parametrize("method", DETECTORS)
def test_scores_satisfy_detector_spec(method):
    detector = DETECTORS[method]
    for shape in "clustered", "mostly equal":
        rows = generate_rows(shape, 300, 3)
        scores = compute_scores(rows, method)
        assert detector.score_range[0] <= scores.min() <= scores.max() <= detector.score_range[1]
        if detector.is_bounded_by_k_distance:
            assert (scores <= compute_scores(rows, "knn") * (1 + 1e-12)).all()


@pytest.mark.parametrize("uses_reference", [False, True])
def test_top_with_tied_scores_keeps_to_estimate(monkeypatch, uses_reference):
    monkeypatch.setattr(neighbor_scoring, "MIN_DISCARDED_QUERIES", 50)
    rows = np.random.default_rng(0).permutation(np.array([*np.ndindex(50, 50)], float))
    db = ptreedb.connect(memory_limit="1.2MB")
    options = {"method": "knn", "k": 2, "scale": "none"}
    if uses_reference:
        options["reference"], rows = db.load("history", rows), rows % 3 + 0.5
    actual = db.load("t", rows).outliers(top=9, **options)
    assert not any("partition" in note for note in actual.notes)
    expected = create_table(rows).outliers(**options).arrow().sort_by("outlier_rank")[:9]
    assert actual.arrow().drop_columns("why") == expected


def test_pickled_feature_spec_reads_other_table():
    training = create_table({"city": ["b", "a"], "big": [2**60, 2**60 + 1]})._snapshot()
    features = pickle.loads(
        pickle.dumps([FeatureSpec.from_column(c, training.rows) for c in training.columns])
    )
    other = create_table({"big": [2**60 + 5, None, 2**60], "city": ["b", "new", None]})._snapshot()
    actual = read_features(features, other, other.rows, ThreadPool(1))
    np.testing.assert_array_equal(actual, [[1, -1, np.nan], [5, np.nan, 0]])
