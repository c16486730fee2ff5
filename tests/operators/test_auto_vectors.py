"""Vector columns under the default method."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics.pairwise import cosine_distances

import ptreedb
from ptreedb.detectors.context import sampling
from ptreedb.features import vectors as vector_features
from ptreedb.operators.outliers.model import tasks
from tests.support.datasets import get_column

CENTERS = np.random.default_rng(0).normal(size=(4, 24))


def generate_vectors(row_count, seed=1):
    """Row i is near CENTERS[i % 3], at a random magnitude."""
    rng = np.random.default_rng(seed)
    directions = CENTERS[np.arange(row_count) % 3] + rng.normal(0, 0.2, (row_count, 24))
    return directions * rng.lognormal(0, 2, (row_count, 1))


def load_table(vectors, **columns):
    vectors = vectors.tolist() if isinstance(vectors, np.ndarray) else vectors
    embedding = pa.array(vectors, pa.list_(pa.float64()))
    return ptreedb.connect().load("t", pa.table({**columns, "embedding": embedding}))


def get_flagged(result):
    rows = zip(get_column(result, "rowid"), result.arrow().to_pylist(), strict=True)
    return {rowid: row for rowid, row in rows if row["is_outlier"]}


def generate_amounts(row_count):
    return np.random.default_rng(2).normal(100, 10, row_count)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({}, {}),
        ({"id": np.arange(300), "title": [f"text {i}" for i in range(300)]}, {}),
        ({"amount": generate_amounts(300)}, {}),
        ({"amount": generate_amounts(300)}, {"columns": ["embedding"]}),
        ({"amount": generate_amounts(300)}, {"metric": "cosine"}),
        (
            {"amount": generate_amounts(300), "day": np.datetime64("2026-01-01") + np.arange(300)},
            {"time_column": "day"},
        ),
    ],
)
def test_far_direction_is_flagged_with_its_nearest_rows(columns, options):
    vectors = generate_vectors(300)
    vectors[7] = CENTERS[3]
    result = load_table(vectors, **columns).outliers(top=5, **options)
    distances = cosine_distances(vectors[[7]], vectors)[0]
    nearest = distances.argsort()[1:11]
    [(rowid, row)] = get_flagged(result).items()
    assert (rowid, row["outlier_rank"], row["outlier_column"]) == (7, 1, "embedding")
    assert row["why"] == f"embedding far from its nearest rows: {', '.join(map(str, nearest[:3]))}"
    explanation = result.explain(7)
    assert next(iter(explanation.shares)) == "embedding"
    assert np.array_equal(get_column(explanation, "rowid")[-10:], nearest)


def test_each_finding_names_its_own_column():
    vectors, images, amounts = generate_vectors(600), generate_vectors(600, seed=3), generate_amounts(600)
    vectors[1], images[2], amounts[3] = CENTERS[3], -CENTERS[0], 900
    flagged = get_flagged(load_table(vectors, amount=amounts, image=images.tolist()).outliers())
    columns = {rowid: row["outlier_column"] for rowid, row in flagged.items()}
    assert columns == {1: "embedding", 2: "image", 3: "amount"}


@pytest.mark.parametrize("dimension", [2, 8, 64])
def test_valid_vectors_are_not_flagged(dimension):
    result = load_table(np.random.default_rng(0).normal(1, 0.5, (3000, dimension))).outliers()
    assert not get_flagged(result)
    assert np.mean(get_column(result, "p_value") < 0.05) < 0.05


def test_vector_is_compared_with_its_group():
    vectors = generate_vectors(600)
    vectors[0] = vectors[1]
    table = load_table(vectors, topic=[*list("abc") * 199, "a", "b", "single"])
    assert not get_flagged(table.outliers(columns=["embedding"]))
    assert list(get_flagged(table.outliers(per="topic"))) == [0]


@pytest.mark.parametrize(("per", "expected"), [((), [0]), ("topic", [0, 1, 2])])
def test_new_vectors_are_compared_with_the_reference(per, expected):
    reference = load_table(generate_vectors(600), topic=list("bcd") * 200)
    new_rows = load_table(CENTERS[[3, 0, 0, 2]], topic=list("bcad"))
    flagged = get_flagged(new_rows.outliers(reference=reference, per=per, columns=["embedding"]))
    assert list(flagged) == expected
    nearest = cosine_distances(CENTERS[[3]], generate_vectors(600))[0].argsort()
    assert flagged[0]["why"].startswith(
        f"embedding far from its nearest rows: {nearest[nearest % 3 == 0][0] if per else nearest[0]},"
    )


def test_rows_without_direction_are_unscored_if_there_is_no_other_column():
    vectors = generate_vectors(100)
    result = load_table([[0.0] * 24, None, [np.inf] + [1.0] * 23, *vectors.tolist()]).outliers()
    assert get_column(result, "unscored")[:4].tolist() == [
        "embedding is a zero vector, which has no cosine",
        "embedding is NULL",
        "embedding is not finite",
        None,
    ]
    assert np.array_equal(get_column(result)[3:], get_column(load_table(vectors).outliers()))


def test_rare_zero_and_null_vectors_are_findings_with_other_columns():
    vectors = [[0.0] * 24, None, *generate_vectors(2998).tolist()]
    rows = load_table(vectors, amount=generate_amounts(3000)).outliers(top=2).arrow().to_pylist()
    assert [row["why"] for row in rows] == ["embedding NULL or zero, expected a value"] * 2


@pytest.mark.parametrize(
    "vectors", [[[1.0, 2.0]] * 50, [[1.0, 2.0], [2.0, 1.0]], [[0.0, 0.0]] * 50, [[1.0, 2.0], None]]
)
def test_degenerate_vectors_are_not_flagged(vectors):
    table = load_table(vectors, amount=generate_amounts(len(vectors)))
    assert not get_flagged(result := table.outliers(top=50))
    assert np.isfinite(get_column(result)).all()


def test_sampled_scores_are_independent_of_row_order_and_batches(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 256)
    vectors = np.repeat(generate_vectors(1000), 2, axis=0)[1:]
    vectors[0] = CENTERS[3]
    expected = load_table(vectors).outliers()
    assert get_flagged(expected)[0]["why"].startswith("embedding far from its nearest sampled rows: ")
    monkeypatch.setattr(tasks, "MAX_BATCH_ROWS", 300)
    monkeypatch.setattr(vector_features, "ELEMENTS_PER_PART", 2400)
    assert load_table(vectors).outliers().arrow().equals(expected.arrow())
    order = np.random.default_rng(0).permutation(len(vectors))
    assert np.array_equal(get_column(load_table(vectors[order]).outliers()), get_column(expected)[order])
