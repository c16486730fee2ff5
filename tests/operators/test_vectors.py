"""Vector columns and the cosine metric."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics.pairwise import cosine_distances
from sklearn.neighbors import LocalOutlierFactor

import ptreedb
from ptreedb.detectors.registry import DETECTORS
from ptreedb.operators import vector_query
from tests.detectors import reference
from tests.support import brute_force
from tests.support.datasets import create_table, generate_rows, get_column

VECTORS = generate_rows("clustered", 120, 9) * np.random.default_rng(1).uniform(0.1, 50, (120, 1))


def create_vector_table(vectors, **columns):
    vectors = vectors.tolist() if isinstance(vectors, np.ndarray) else vectors
    return create_table({**columns, "embedding": pa.array(vectors, pa.list_(pa.float64()))})


@pytest.fixture
def cosine_brute_force(monkeypatch):
    """Make the reference implementations use scikit-learn's cosine distance."""

    def compute_distances(queries, rows, *_):
        # The reference implementations rely on equal pairs having equal distances.
        return np.where((queries[:, None] == rows).all(axis=2), 0, cosine_distances(queries, rows).round(14))

    monkeypatch.setattr(brute_force, "compute_distances", compute_distances)


@pytest.mark.parametrize("create", [create_vector_table, create_table])
@pytest.mark.parametrize("shape", [(120, 9), (1500, 64)])
def test_knn_cosine_distances_equal_scikit_learn(create, shape):
    vectors = generate_rows("normal", *shape)
    rowids, distances = create(vectors).knn(4, metric="cosine")
    expected = cosine_distances(vectors)
    assert np.array_equal(rowids, np.argsort(expected)[:, 1:5])
    np.testing.assert_allclose(distances, np.sort(expected)[:, 1:5], rtol=0, atol=1e-12)


@pytest.mark.parametrize("method", ["mst", "mst_local", "knn", "knn_mean"])
@pytest.mark.usefixtures("cosine_brute_force")
def test_cosine_top_n_equals_definition(method):
    expected, _ = brute_force.compute_scores(method, VECTORS, 5, np.ones(9))
    result = create_vector_table(VECTORS).outliers(method, k=5, metric="cosine", top=7)
    np.testing.assert_allclose(get_column(result), np.sort(expected)[::-1][:7], rtol=1e-7)


@pytest.mark.parametrize(
    "method", ["lof", "cof", "inflo", "ldof", "rbda", "loci", "mst_lof", "distance", "sample"]
)
@pytest.mark.usefixtures("cosine_brute_force")
def test_cosine_scores_equal_definition(method):
    unit_vectors = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
    options = {"k": 5} if "k" in DETECTORS[method].parameters else {}
    actual = get_column(create_vector_table(VECTORS).outliers(method, metric="cosine", **options))
    np.testing.assert_allclose(actual, getattr(reference, method)(unit_vectors, 5, np.ones(9)), 1e-7, 1e-12)


def test_cosine_lof_against_reference_equals_scikit_learn():
    queries = generate_rows("normal", 30, 9)
    model = LocalOutlierFactor(10, metric="cosine", novelty=True).fit(VECTORS)
    result = create_vector_table(queries).outliers(
        "lof", k=10, metric="cosine", reference=create_vector_table(VECTORS)
    )
    np.testing.assert_allclose(get_column(result), -model.score_samples(queries), rtol=1e-5)


@pytest.mark.parametrize("method", ["mst", "lof", "ensemble"])
def test_cosine_groups_are_scored_independently(method):
    result = create_vector_table(VECTORS, g=np.arange(120) % 2).outliers(method, metric="cosine", per="g")
    expected = create_vector_table(VECTORS[1::2]).outliers(method, metric="cosine")
    assert np.array_equal(get_column(result)[1::2], get_column(expected))


@pytest.mark.parametrize("magnitude", [1e-300, 1e300])
def test_cosine_is_independent_of_magnitude(magnitude):
    _, expected = create_vector_table(VECTORS).knn(3, metric="cosine")
    for create in (create_vector_table, create_table):
        np.testing.assert_allclose(
            create(VECTORS * magnitude).knn(3, metric="cosine")[1], expected, atol=1e-14
        )


@pytest.mark.parametrize("per", [(), "g"])
def test_vector_is_scaled_as_one_column(per):
    x = np.random.default_rng(0).normal(size=120)
    table = create_vector_table(VECTORS, x=x, g=np.zeros(120, int))
    weights = np.append(1 / x.std(), np.full(9, 1 / np.linalg.norm(VECTORS.std(axis=0))))
    expected, _ = brute_force.compute_scores("knn", np.c_[x, VECTORS], 5, weights)
    result = table.outliers("knn", k=5, per=per)
    np.testing.assert_allclose(get_column(result), expected)
    assert "Measured on x, embedding." in result.notes


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_why_names_vector_column_and_nearest_rows(metric):
    vectors = np.vstack([generate_rows("normal", 99, 9) + 10, np.full(9, -10)])
    table = create_vector_table(vectors, year=np.arange(100) % 7)
    result = table.outliers("knn", metric=metric, columns=["embedding"], top=1)
    nearest = ", ".join(map(str, table.knn(3, metric=metric, columns=["embedding"])[0][99]))
    assert get_column(result, "why").tolist() == [f"embedding far from its nearest rows: {nearest}"]
    assert result.explain(99).shares == {"embedding": pytest.approx(1)}


def test_why_names_only_the_outlying_column():
    rng = np.random.default_rng(0)
    vectors, x = rng.normal(size=(200, 9)), rng.normal(size=200)
    vectors[3], x[4] = 30, 40
    result = create_vector_table(vectors, x=x).outliers("knn", top=2)
    reasons = dict(zip(get_column(result, "rowid"), get_column(result, "why"), strict=True))
    assert reasons[3].startswith("embedding far from")
    assert reasons[4].startswith("x 40, neighbors mostly")
    assert "embedding" not in reasons[4]


def test_cosine_uses_only_vector_columns_by_default():
    result = create_vector_table(VECTORS, year=np.arange(120) % 7).outliers("knn", metric="cosine")
    assert "Measured on embedding." in result.notes


def test_rows_without_direction_are_unscored():
    vectors = [[0.0] * 9, None, [np.inf] + [1.0] * 8, *VECTORS.tolist()]
    result = create_vector_table(vectors).outliers("knn", k=5, metric="cosine")
    assert get_column(result, "unscored")[:4].tolist() == [
        "embedding is a zero vector, which has no cosine",
        "embedding is NULL",
        "embedding is not finite",
        None,
    ]
    expected = create_vector_table(VECTORS).outliers("knn", k=5, metric="cosine")
    assert np.array_equal(get_column(result)[3:], get_column(expected))


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"columns": ["embedding"]}])
@pytest.mark.parametrize("method", ["auto", "knn"])
def test_unequal_lengths_error_names_row(method, options):
    with pytest.raises(ptreedb.Error, match="row 120 has length 2"):
        create_vector_table([*VECTORS.tolist(), [1.0, 2.0]]).outliers(method, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "cf", "metric": "cosine"}, "cf does not support metric='cosine'"),
        ({"method": "context", "metric": "cosine"}, "does not support metric='cosine'"),
        ({"method": "context", "columns": ["embedding"]}, "does not support the vector column"),
        ({"metric": "cosine", "scale": "standard"}, "Omit scale"),
        ({"metric": "cosine", "columns": ["embedding", "title"]}, "column 'title' has type string"),
    ],
)
def test_unsupported_cosine_options_are_rejected(options, message):
    with pytest.raises(ptreedb.Error, match=message):
        create_vector_table(VECTORS, title=list("ab") * 60).outliers(**{"method": "knn"} | options)


def test_reference_of_other_dimension_is_rejected():
    with pytest.raises(ptreedb.Error, match="length 4, but those of the reference have length 9"):
        create_vector_table(VECTORS[:, :4]).outliers("knn", reference=create_vector_table(VECTORS))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_neighbors_of_vector_equal_brute_force(monkeypatch, metric):
    monkeypatch.setattr(vector_query, "VALUES_PER_BATCH", 200)
    point = np.arange(9) / 4
    expected = (
        cosine_distances([point], VECTORS)[0]
        if metric == "cosine"
        else np.linalg.norm(VECTORS - point, axis=1)
    )
    database = ptreedb.connect()
    table = database.load("t", pa.table({"embedding": [*VECTORS.tolist(), None]}))
    for result in (
        table.neighbors({"embedding": point}, 5, metric=metric),
        table.neighbors({"embedding": str(point.tolist())}, 5, metric=metric),
        database.sql(
            f"FROM neighbors(t, point => {{'embedding': {point.tolist()}}}, k => 5, metric => '{metric}')"
        ),
    ):
        assert np.array_equal(get_column(result, "rowid"), np.argsort(expected)[:5])
        np.testing.assert_allclose(get_column(result, "distance"), np.sort(expected)[:5], rtol=1e-12)


@pytest.mark.parametrize(
    ("point", "message"), [([1, 2], "list of 9 finite"), ("a", "list of 9"), ([0] * 9, "zero vector")]
)
def test_neighbors_rejects_invalid_vector(point, message):
    with pytest.raises(ptreedb.Error, match=message):
        create_vector_table(VECTORS).neighbors({"embedding": point}, metric="cosine")


def test_default_method_ranks_numeric_columns_by_knn_under_cosine():
    table = create_table(VECTORS)
    expected = table.outliers("knn", metric="cosine", top=5)
    assert np.array_equal(get_column(table.outliers(metric="cosine", top=5)), get_column(expected))
    with pytest.raises(ptreedb.Error, match="Use top or threshold"):
        table.outliers(metric="cosine", flagged_only=True)


def test_example_prints_off_topic_text(tmp_path, monkeypatch, capsys):
    vectors = np.vstack([generate_rows("normal", 99, 9) + 10, np.full(9, -10)])
    table = pa.table({"text": [*["on topic"] * 99, "off topic"], "embedding": vectors.tolist()})
    pq.write_table(table, tmp_path / "texts.parquet")
    monkeypatch.setattr(sys, "argv", ["off_topic_texts.py", str(tmp_path / "texts.parquet")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/off_topic_texts.py"))
    assert capsys.readouterr().out.splitlines()[0].endswith("off topic")
