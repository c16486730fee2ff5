import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import ptreedb
from ptreedb.sklearn import OutlierDetector

TRAIN, NEW = np.split(np.random.default_rng(0).normal(size=(600, 3)) * [1, 10, 100], [400])


@parametrize_with_checks([OutlierDetector()])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_scores_match_nearest_neighbors():
    detector = OutlierDetector("knn", k=5, scale="none").fit(TRAIN)
    peer = NearestNeighbors(n_neighbors=5).fit(TRAIN)
    expected = np.concatenate([peer.kneighbors()[0], peer.kneighbors(NEW)[0]])[:, -1]
    np.testing.assert_allclose(-detector.score_samples(np.vstack([TRAIN, NEW])), expected)
    np.testing.assert_allclose(detector.outlier_scores_, expected[: len(TRAIN)])


def test_contamination_sets_the_outlier_fraction():
    detector = OutlierDetector("knn_mean", contamination=0.05)
    labels = detector.fit_predict(TRAIN)
    top = ptreedb.outliers(TRAIN, "knn_mean", top=20).arrow()["rowid"].to_pylist()
    assert np.flatnonzero(labels == -1).tolist() == sorted(top)
    assert detector.predict(TRAIN).tolist() == labels.tolist()


def test_pipeline_is_picklable():
    pipeline = make_pipeline(StandardScaler(), OutlierDetector()).fit(TRAIN)
    copied = pickle.loads(pickle.dumps(pipeline))
    assert copied.decision_function(NEW).tolist() == pipeline.decision_function(NEW).tolist()
    assert copied.predict([[0, 0, 0], [0, 500, 0], [np.nan, 500, 0], [np.nan] * 3]).tolist() == [
        1,
        -1,
        -1,
        -1,
    ]


def test_options_accept_frame_column_names():
    frame = pd.DataFrame(TRAIN, columns=["a", "b", "c"])
    detector = OutlierDetector(options={"exclude": ["c"]}).fit(frame)
    assert detector.outlier_scores_.tolist() == OutlierDetector().fit(TRAIN[:, :2]).outlier_scores_.tolist()


@pytest.mark.parametrize(
    "parameters",
    [
        {"method": "mts"},
        {"contamination": 0.7},
        {"k": 400},
        {"options": {"top": 3}},
        {"contamination": "auto", "method": "knn"},
    ],
)
def test_invalid_parameter_raises_value_error_and_ptreedb_error(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters.get("options", parameters)))) as raised:
        OutlierDetector(**parameters).fit(TRAIN)
    assert isinstance(raised.value, ptreedb.Error)


@pytest.mark.parametrize("threads", [-1, -1000])
def test_negative_threads_count_back_from_the_core_count(threads):
    expected = OutlierDetector(threads=1).fit(TRAIN).outlier_scores_
    assert np.array_equal(OutlierDetector(threads=threads).fit(TRAIN).outlier_scores_, expected)


def test_notes_match_the_outliers_call():
    detector = pickle.loads(pickle.dumps(OutlierDetector().fit(TRAIN)))
    assert detector.notes_ == ptreedb.outliers(TRAIN).notes != []


def generate_orders(row_count, seed):
    rng = np.random.default_rng(seed)
    cities = rng.integers(3, size=row_count)
    return pd.DataFrame(
        {
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(365, size=row_count), "D"),
            "city": np.array(["Oslo", "Porto", "Graz"])[cities],
            "code": rng.choice(["007", "12", "x9"], row_count),
            "store_id": rng.choice([101, 205, 340], row_count),
            "amount": (100 * (1 + 3 * cities) + rng.normal(size=row_count) * 5).round(2),
            "items": rng.integers(1, 6, row_count),
        }
    )


@pytest.fixture(scope="module")
def orders():
    frame = generate_orders(1000, seed=0)
    frame.loc[3, ["city", "amount"]] = "Oslo", 700.0
    frame.loc[8, "city"] = "Prto"
    return frame


def test_auto_contamination_labels_the_flagged_rows(orders):
    detector = OutlierDetector(contamination="auto")
    labels = detector.fit_predict(orders)
    assert np.flatnonzero(labels == -1).tolist() == [3, 8]
    assert np.array_equal(labels == -1, ptreedb.outliers(orders)["is_outlier"])
    assert np.array_equal(pickle.loads(pickle.dumps(detector)).predict(orders), labels)


def test_auto_contamination_labels_no_clean_row():
    detector = OutlierDetector(contamination="auto").fit(TRAIN)
    assert set(detector.predict(np.vstack([TRAIN, NEW]))) == {1}
    assert detector.predict([[0, 500, 0]]).tolist() == [-1]


@pytest.mark.parametrize("contamination", ["auto", 0.1])
def test_frame_prediction_is_independent_of_batch(orders, contamination):
    detector, batch = OutlierDetector(contamination=contamination).fit(orders), generate_orders(40, seed=1)
    batch["amount"] = 100.5  # A constant column, and valid only in Oslo.
    batch.loc[0, "store_id"], batch.loc[1, "city"], batch.loc[2, "day"] = 999, None, None
    expected = [detector.score_samples(batch[index : index + 1])[0] for index in range(len(batch))]
    assert detector.score_samples(batch).tolist() == expected
    if contamination == "auto":
        assert np.array_equal(detector.predict(batch)[3:] == 1, batch["city"][3:] == "Oslo")


def test_polars_frame_equals_pandas_frame(orders):
    detector = OutlierDetector().fit(pl.from_pandas(orders))
    assert np.array_equal(detector.score_samples(orders), -OutlierDetector().fit(orders).outlier_scores_)
