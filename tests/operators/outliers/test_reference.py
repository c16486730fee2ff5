import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

import ptreedb
from ptreedb.sklearn import OutlierDetector
from tests.support.datasets import compute_scores, create_table, generate_rows


@pytest.mark.parametrize("method", ["mst", "mst_local", "knn", "knn_mean"])
def test_score_is_independent_of_batch(method):
    history, new = create_table(generate_rows("clustered", 3000, 3)), generate_rows("heavy tails", 1001, 3)
    together = compute_scores(new, method, "auto", reference=history)
    for row in (0, 500, 1000):
        assert compute_scores(new[row : row + 1], method, "auto", reference=history) == together[row]


def test_columns_are_matched_by_name():
    history = create_table({"a": [0, 1, 2], "b": [10, 20, 30]})
    assert compute_scores(
        {"B": [20], "extra": [1], "a": [4]}, "knn", k=1, reference=history, exclude="extra"
    ) == [3]
    with pytest.raises(ptreedb.Error, match=r"The table lacks a column .* 'b'"):
        compute_scores({"a": [1]}, reference=history)
    with pytest.raises(ptreedb.Error, match="'b' is string here, but int64 in the reference"):
        compute_scores({"a": [1], "b": ["x"]}, reference=history)


def test_constant_reference_column_has_unit_weight():
    history = create_table({"a": [0, 2], "b": [5, 5]})
    assert compute_scores(
        {"a": [0], "b": [12]}, "knn", "standard", k=1, reference=history, columns=["a", "b"]
    ) == [7]


def test_timestamps_compare_across_units():
    days = [dt.datetime(2024, 1, day) for day in (1, 2, 3)]
    history = create_table({"at": pa.array(days, pa.timestamp("ns"))})
    for stored in (pa.timestamp("ns"), pa.timestamp("s"), pa.date32()):
        new = {"at": pa.array([dt.datetime(2024, 1, 5)]).cast(stored)}
        assert compute_scores(new, "knn", k=1, reference=history, columns="at") == pytest.approx([2 * 86_400])


def test_group_missing_from_reference_is_unscored():
    history = create_table({"g": ["a", "a", "b"], "x": [1, 2, 3]})
    result = create_table({"g": ["a", "b", "c"], "x": [1, 1, 1]}).outliers(
        "mst", k=2, per="g", reference=history
    )
    reasons = [None, "group has 1 row in the reference, k is 2", "group is not in the reference"]
    assert result.arrow()["unscored"].to_pylist() == reasons


@pytest.mark.parametrize(("constant", "changed"), [(0, 4200), (0, 1), (0.001, 0.5), (False, True)])
def test_column_constant_in_reference_counts_when_new_row_differs(constant, changed):
    history = create_table(
        {"x": generate_rows("normal", 300, 1)[:, 0], "jobs": [constant] * 300, "batch_id": [1] * 300}
    )
    new = {"x": [0.0, 6.0], "jobs": [changed, constant], "batch_id": [2, 2]}
    scores = compute_scores(new, "mst", "auto", reference=history)
    assert scores[0] > scores[1]
    assert scores[1] == compute_scores({"x": [6.0]}, "mst", "auto", reference=history)[0]


def test_estimator_flags_change_in_column_constant_in_fit():
    detector = OutlierDetector("mst").fit(np.column_stack([np.zeros(50), generate_rows("normal", 50, 2)]))
    assert detector.predict([[1e9, 0, 0], [0, 0, 0]]).tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("reference_key", "key"),
    [
        ("i % 3", "(i % 3)::DECIMAL(5, 2)"),
        ("i % 3 / 2", "(i % 3 / 2)::DECIMAL(5, 2)"),
        ("DATE '2024-01-01' + (i % 3)::INT", "TIMESTAMP '2024-01-01' + to_days((i % 3)::INT)"),
    ],
)
def test_group_keys_match_across_types(reference_key, key):
    query = f"""SELECT x FROM outliers((SELECT {key} AS g, if(i = 4, 900, i % 7) AS x FROM range(6) r(i)),
        reference => (SELECT {reference_key} AS g, i % 7 AS x FROM range(210) r(i)), per => 'g') WHERE is_outlier"""
    assert ptreedb.connect().sql(query).fetchall() == [(900,)]


@pytest.mark.parametrize(
    ("table", "reference", "expected"),
    [
        ("(FROM v WHERE y > 5)", "v", [7]),
        ("(FROM t WHERE x > 5)", "(FROM t WHERE x > 0)", [7]),
        ("v", "v", [2, 2, 7]),
        ("v", "(FROM v WHERE y < 5)", [0, 0, 7]),
        ("(FROM v WHERE y > 5)", "(SELECT z AS y FROM t)", [2]),
    ],
)
def test_reference_view_excludes_scored_rows(table, reference, expected):
    db = ptreedb.connect()
    db.load("t", {"x": [0, 1, 3, 10], "z": [0, 1, 3, 12]})
    db.sql("CREATE VIEW v AS SELECT x AS y FROM t WHERE x > 0")
    columns = "x" if " t " in table else "y"
    query = f"""SELECT outlier_score FROM outliers({table}, reference => {reference}, method => 'knn', k => 1,
        scale => 'none', columns => ['{columns}'])"""
    assert db.sql(query).fetchall() == [(score,) for score in expected]
    assert db.sql(f"EXPLAIN ANALYZE {query}").fetchall()
