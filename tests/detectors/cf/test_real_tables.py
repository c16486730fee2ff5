import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import ptreedb
from tests.support.datasets import create_table, get_column


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            ["games_played", "goals", "assists", "points", "penalty_minutes"],
            ["Mario Lemieux", "Jaromir Jagr"],
        ),
        (
            ["points", "plus_minus", "penalty_minutes"],
            ["Vladimir Konstantinov", "Mario Lemieux", "Jaromir Jagr"],
        ),
    ],
)
def test_top_hockey_players_rank_first(columns, expected, data):
    result = ptreedb.outliers(
        data / "sports/nhl_1995_96.csv", method="cf", columns=columns, top=len(expected)
    )
    assert get_column(result, "name").tolist() == expected
    assert get_column(result, "is_outlier")[0]


def read_labeled_tables(data):
    for path in [*sorted(data.glob("labelled/*.parquet")), data / "large/http.parquet"]:
        *values, labels = pyarrow.parquet.read_table(path).columns
        yield np.column_stack(values).astype(float), labels.to_numpy() == 1
    *values, classes = pyarrow.csv.read_csv(data / "paper/shuttle.csv").columns
    yield np.column_stack(values).astype(float), np.isin(classes, [2, 6, 7])


def test_mean_accuracy_and_pruning_meet_minimums(data):
    metrics = []
    for rows, labels in read_labeled_tables(data):
        sample = np.random.default_rng(0).choice(len(rows), min(len(rows), 10_000), replace=False)
        result, labels = create_table(rows[sample]).outliers("cf", scale="standard"), labels[sample]
        scores, pruned = get_column(result), get_column(result, "status") == "pruned"
        metrics.append(
            [roc_auc_score(labels, scores), average_precision_score(labels, scores), pruned.mean()]
        )
    assert (np.mean(metrics, axis=0) >= [0.765, 0.362, 0.8]).all()
