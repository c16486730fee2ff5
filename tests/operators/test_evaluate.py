import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

import ptreedb
from ptreedb.detectors.registry import DETECTORS
from ptreedb.operators import evaluate
from tests.support.datasets import create_table, generate_rows, get_column

X = [0, 1, 3, 7, 50, 200]  # by knn with k = 1, the ranks are 5, 6, 4, 3, 2, 1


def run_evaluate(labels, x=X, **options):
    result = create_table({"x": x, "y": labels}).evaluate("y", **{"methods": "knn", "k": 1, **options})
    return result.arrow().to_pylist()


def test_metrics_match_known_values():
    first, second = run_evaluate([0, 0, 0, 1, 0, 1], m=[1, 3])
    assert first.pop("seconds") > 0
    assert first == {
        "method": "knn",
        "m": 1,
        "found": 1,
        "precision": 1,
        "recall": 0.5,
        "rank_power": 1,
        "roc_auc": 7 / 8,
        "average_precision": pytest.approx(5 / 6),
    }
    assert [second[name] for name in ("found", "precision", "recall", "rank_power")] == [2, 2 / 3, 1, 3 / 4]
    assert run_evaluate([1, 0, 0, 0, 0, 0], m=2)[0]["rank_power"] == 0


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans())))
def test_auc_and_average_precision_match_sklearn_with_ties(rows):
    scores, truth = map(np.array, zip(*sorted([*rows, (2, True), (3, False)], reverse=True), strict=True))
    expected = roc_auc_score(truth, scores), average_precision_score(truth, scores)
    assert tuple(evaluate.compute_auc_and_average_precision(truth, scores).values()) == pytest.approx(
        expected
    )


def test_metrics_match_each_methods_ranking_without_label():
    rows = generate_rows("clustered", 300, 3)
    truth = np.arange(300) % 17 == 0
    table = create_table({"a": rows[:, 0], "b": rows[:, 1], "c": rows[:, 2], "bad": truth})
    lines = table.evaluate("bad").arrow().to_pylist()
    assert [line["method"] for line in lines] == list(DETECTORS)
    for line in lines:
        result = table.outliers(line["method"], exclude="bad")
        assert line["roc_auc"] == pytest.approx(roc_auc_score(truth, get_column(result)))
        assert (line["m"], line["found"]) == (18, truth[get_column(result, "outlier_rank") <= 18].sum())


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ([0, 0, 0, 0, 1, 1], None),
        ([False] * 4 + [True] * 2, None),
        ([False] * 4 + [True] * 2, "true"),
        ([False] * 4 + [True] * 2, 1),
        ([1, 1, 1, 1, -1, -1], None),
        ([0, 0, 0, 0, 1, 1], True),
        (list("ggggbb"), None),
        ([1, 1, 3, 3, 2, 6], [2, 6]),
        ([1, 1, 3, 3, 2, 6], "2, 6"),
        ([1, 1, 3, 3, 2, 6], np.array([2.0, 6.0])),
        ([1, 1, 3, 3, 2.5, 6], ["2.5", 6]),
        (["ok"] * 4 + ["late, lost", "7"], ["late, lost", 7]),
    ],
)
def test_outlier_values_accept_each_format(labels, values):
    (line,) = run_evaluate(labels, outlier_values=values)
    assert (line["m"], line["found"]) == (2, 2)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_unlabeled_row_is_scored_but_not_counted(gap):
    (line,) = run_evaluate([0, 0, 0, 0, 1.0, gap])
    assert (line["m"], line["found"], line["roc_auc"]) == (1, 1, 1)


def test_unscored_row_ranks_last():
    (line,) = run_evaluate([1, 0, 0, 0, 0, 0, 1], x=[None, *X], m=6)
    assert (line["found"], line["roc_auc"]) == (1, 0.5)


def test_where_restricts_evaluated_rows():
    table = create_table({"x": X, "y": [0, 0, 0, 0, 1, 0]})
    assert get_column(table.evaluate("y", methods="knn", where=table["x"] < 100), "roc_auc") == [1]


def test_failing_method_is_skipped_unless_requested():
    table = create_table({"x": X, "y": [0, 0, 0, 0, 1, 1]})
    result = table.evaluate("y", k=2)
    assert "pbod" not in get_column(result, "method")
    assert any(note.startswith("Left out pbod: ") for note in result.notes)
    with pytest.raises(ptreedb.Error, match="pbod requires 2 columns"):
        table.evaluate("y", methods="mst, pbod")


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([1, 1, 1, 2, 2, 3], {}, r"Say with outlier_values .* '1' \(3\), '2' \(2\), '3' \(1\)"),
        (list("aaabbb"), {}, "Say with outlier_values"),
        ([1] * 6, {}, "has one label"),
        ([0, 0, 0, 0, 1, 1], {"outlier_values": 5}, "No row has the label 5"),
        ([0, 0, 0, 0, 1, 1], {"outlier_values": "bad"}, "No row has the label 'bad'"),
        ([0, 0, 0, 0, 1, 1], {"outlier_values": [0, 1]}, "has every label"),
        ([0, 0, 0, 0, 1, 1], {"columns": ["x", "Y"]}, "must not see the label"),
        ([0, 0, 0, 0, 1, 1], {"per": "y"}, "must not see the label"),
        ([0, 0, 0, 0, 1, 1], {"m": 7}, "more than the 6 rows"),
        ([0, 0, 0, 0, 1, 1], {"m": "many"}, "m must be a whole number"),
        ([0, 0, 0, 0, 1, 1], {"methods": "knm"}, "Did you mean 'knn'"),
        ([0, 0, 0, 0, 1, 1], {"methods": "cf, sample", "k": 2}, "option k. It belongs to auto, mst, "),
        ([0, 0, 0, 0, 1, 1], {"methods": None, "exclude": "x"}, "no column to measure on"),
    ],
)
def test_invalid_arguments_raise(labels, options, message):
    with pytest.raises(ptreedb.Error, match=message):
        run_evaluate(labels, **options)
