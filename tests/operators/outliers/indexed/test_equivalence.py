"""A query returns the same bits with and without an index, after any sequence of writes."""

from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ptreedb
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.in_memory import load_training_set
from ptreedb.operators.outliers.indexed import isolated, reader, run, sample, view
from ptreedb.operators.outliers.planner import plan_outliers
from ptreedb.operators.outliers.sampling import get_index_sample
from ptreedb.runtime.threads import ThreadPool
from tests.operators.outliers.partitioned.assertions import get_column_bits
from tests.storage import write_format_2
from tests.support import brute_force

KINDS = ["heavy tails", "grid", "missing", "extreme"]
WRITES = [
    "DELETE FROM t WHERE rowid % 7 = 3",
    "DELETE FROM t WHERE abs(y) BETWEEN 15 AND 25",
    "DELETE FROM t WHERE abs(y) BETWEEN 3 AND 15",
    "UPDATE t SET x = x + 40 WHERE rowid % 500 = 1",
    "UPDATE t SET y = 0, n = 0 WHERE abs(y) > 12",
    "UPDATE t SET n = NULL WHERE rowid % 300 = 2",
    "UPDATE t SET label = 9 - label",
    "INSERT INTO t FROM t WHERE abs(y) > 20",
    "INSERT INTO t (x, y, n, label) VALUES (1, 2, 2.5, 0)",
    "ALTER TABLE t ALTER n TYPE DOUBLE USING n * 2",
    "ALTER TABLE t RENAME x TO z; ALTER TABLE t RENAME y TO x; ALTER TABLE t RENAME z TO y",
    "VACUUM",
]
SEEDS = st.integers(0, 1000)
QUERIES = st.fixed_dictionaries(
    {
        "method": st.sampled_from(["mst", "knn", "knn_mean"]),
        "columns": st.sampled_from([["x", "y", "n"], ["n", "x", "y"], ["y", "x"], ["x"]]),
        "scale": st.sampled_from(["auto", "standard", "robust", "minmax", "none"]),
        "k": st.sampled_from([None, 1, 3, 70]),
        "missing": st.sampled_from(["available", "available", "skip", "median"]),
    }
)
LIMITS = st.sampled_from(
    [{"top": 1}, {"top": 12}, {"threshold": 1.5}, {"threshold": 1e9}, {"top": 5, "threshold": 0.5}]
)


def generate_rows(kind, row_count, seed):
    random = np.random.default_rng(seed)
    x, y, n = random.standard_t(2, (3, row_count))
    if kind == "grid":  # Duplicates, tied distances and negative zeros
        x, y = x.round(), y.round()
    if kind == "missing":
        x[random.random(row_count) < 0.03], y[random.random(row_count) < 0.02] = np.nan, np.inf
    if kind == "extreme":
        x, y[0] = x + 1.7e9, 1e200
    is_null = random.random(row_count) < (0.05 if kind == "missing" else 0)
    labels = random.integers(10, size=row_count)
    return pa.table(
        {"x": x, "y": y, "n": pa.array(n.round().astype(np.int64), mask=is_null), "label": labels}
    )


def capture_outcome(db, name, **options):
    try:
        result = db[name].outliers(**options)
    except ptreedb.QueryError as error:
        return str(error)
    notes = [note for note in result.notes if not note.startswith("Ran in ")]
    return result.arrow().schema, get_column_bits(result), notes


class IndexMachine(RuleBasedStateMachine):
    """Applies each write to two databases, of which the second has an index."""

    @initialize(kind=st.sampled_from(KINDS), seed=SEEDS)
    def create_tables(self, kind, seed):
        self.kind, self.databases, self.in_transaction = kind, [ptreedb.connect(), ptreedb.connect()], False
        for db in self.databases:
            db.load("t", generate_rows(kind, 4000, seed))
        self.databases[1].sql("CREATE INDEX nearby ON t (x, y, n)")

    def execute(self, sql):
        for db in self.databases:
            db.sql(sql)

    @rule(row_count=st.sampled_from([1, 60, 700]), seed=SEEDS)
    def append_rows(self, row_count, seed):
        for db in self.databases:
            db.load("t", generate_rows(self.kind, row_count, seed), mode="append")

    @rule(sql=st.sampled_from(WRITES))
    def write_rows(self, sql):
        self.execute(sql)

    @precondition(lambda self: not self.in_transaction)
    @rule()
    def begin_transaction(self):
        self.execute("BEGIN")
        self.in_transaction = True

    @precondition(lambda self: self.in_transaction)
    @rule(sql=st.sampled_from(["ROLLBACK", "COMMIT"]))
    def end_transaction(self, sql):
        self.execute(sql)
        self.in_transaction = False

    def compare_outcomes(self, name, **options):
        expected, actual = (capture_outcome(db, name, **options) for db in self.databases)
        assert actual == expected

    @rule(options=QUERIES, limit=LIMITS, where=st.sampled_from([None, None, "label < 6", "y > 0"]))
    def compare_top_rows(self, options, limit, where):
        self.compare_outcomes("t", **options, **limit, where=where)

    @rule(options=QUERIES, limit=st.just({}) | LIMITS, kind=st.sampled_from(KINDS[:3]), seed=SEEDS)
    def compare_new_rows(self, options, limit, kind, seed):
        for db in self.databases:
            db.load("new", generate_rows(kind, 80, seed), mode="replace")
        self.compare_outcomes("new", **options, **limit, reference="t")

    @rule(options=QUERIES, limit=st.just({}) | LIMITS)
    def compare_filtered_rows_with_others(self, options, limit):
        self.compare_outcomes("t", **options, **limit, where="rowid % 50 = 0", reference="t")

    @rule(options=QUERIES, x=st.sampled_from([0, 30.5, 1.7e9]), max_label=st.sampled_from([None, 8]))
    def compare_point_queries(self, options, x, max_label):
        point = {name: {"x": x, "y": 1, "n": 0}[name] for name in options["columns"]}

        def query_point(table):
            where = max_label and table["label"] <= max_label
            neighbors = table.neighbors(point, options["k"], scale=options["scale"], where=where)
            ball = table.neighborhood(point, 0.5, scale=options["scale"], metric="euclidean")
            return get_column_bits(neighbors), neighbors.notes, ball.to_numpy().tolist()

        assert query_point(self.databases[1]["t"]) == query_point(self.databases[0]["t"])

    def teardown(self):
        for db in getattr(self, "databases", ()):
            db.close()


def test_index_equals_no_index_under_random_writes(index_runs):
    run_state_machine_as_test(IndexMachine, settings=settings(max_examples=12, stateful_step_count=16))
    used = [result.counters for result in index_runs if result]
    assert len(used) >= 20
    assert sum(2 * counters["index rows decoded"] < counters["index rows"] for counters in used) >= 3


@pytest.mark.parametrize("sql", WRITES)
def test_index_is_used_and_exact_after_write(sql, index_runs):
    databases = ptreedb.connect(), ptreedb.connect()
    for db in databases:
        db.load("t", generate_rows("missing", 4000, 7))
    databases[1]["t"].create_index(["x", "y", "n"])
    for statement in sql, "VACUUM":
        for db in databases:
            db.sql(statement)
        expected, actual = (
            capture_outcome(db, "t", method="mst", top=10, exclude=["label"]) for db in databases
        )
        assert actual == expected
    assert index_runs
    assert all(index_runs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"k": 5, "sweep": True}, {"k": 10, "som": 0.5}])
def test_stored_summary_equals_computed_summary(kind, options, index_runs):
    db = ptreedb.connect()
    for name in "plain", "indexed":
        db.load(name, generate_rows(kind, 6000, 1))
    db["indexed"].create_index(["x", "y", "n"])
    options = {"method": "mst", "top": 10, "exclude": ["label"], **options}
    assert capture_outcome(db, "indexed", **options) == capture_outcome(db, "plain", **options)
    assert index_runs[0]


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("row_count", [600, 5000])
def test_changed_rows_are_merged_without_scan(kind, row_count, index_runs, monkeypatch):
    monkeypatch.setattr(run, "build_sample", Mock(wraps=run.build_sample))
    db, options = ptreedb.connect(), {"method": "knn", "top": 3, "columns": ["x", "y"]}
    for name in "plain", "indexed":
        db.load(name, generate_rows(kind, row_count, 5))
    db["indexed"].create_index(["x", "y"])
    monkeypatch.delattr(sample, "scan_sample")
    monkeypatch.delattr(view, "scan_scaling")
    for name in "plain", "indexed":
        db.load(name, generate_rows(kind, 700, 6), mode="append")
        db.sql(f"DELETE FROM {name} WHERE rowid % 30 = 1; UPDATE {name} SET x = x + 1 WHERE rowid % 90 = 2")
    assert capture_outcome(db, "indexed", **options) == capture_outcome(db, "plain", **options)
    plan = plan_outliers(db["plain"]._snapshot(), OutlierOptions.parse(options), ThreadPool(1))
    expected, _ = get_index_sample(load_training_set(plan).group_indexes[0].index, plan.workers)
    assert np.array_equal(run.build_sample.call_args.args[0], expected.values)


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO t FROM t WHERE rowid % 100 = 0 OR abs(x0) > 30",
        "DELETE FROM t WHERE abs(x0) > 30",
        "DELETE FROM t WHERE rowid IN (1, 2)",
        "UPDATE t SET x1 = 0 WHERE rowid IN (1, 2)",
    ],
)
def test_isolated_points_bound_wide_table_after_write(sql, index_runs, monkeypatch):
    monkeypatch.setattr(isolated, "LIST_SIZE", 256)
    random, db = np.random.default_rng(0), ptreedb.connect()
    rows = random.standard_t(2, (900, 1)) * random.normal(size=(900, 20))
    rows[:22] = random.normal(size=(22, 20)) / 100
    rows[:22, 1] = 500  # A far cluster, whose rows are outliers only after it shrinks
    table = db.load("t", rows)
    table.create_index([f"x{j}" for j in range(20)])
    db.sql(sql)
    result = table.outliers("knn", top=20)
    current = db.sql("SELECT rowid, * FROM t").df().to_numpy()
    rowids, rows = current[:, 0], current[:, 1:]
    scores, means = brute_force.compute_scores("knn", rows, 20, brute_force.compute_weights(rows, "auto"))
    expected = brute_force.compute_rank_order(rows, scores, means)[:20]
    assert result.arrow()["rowid"].to_pylist() == rowids[expected].tolist()
    assert result.arrow()["outlier_score"].to_numpy() == pytest.approx(scores[expected], rel=1e-12)
    assert index_runs[0]


def test_frequent_point_has_its_own_leaf(index_runs):
    db, values = ptreedb.connect(), np.repeat(np.arange(100.0), [1, 1, 1, 300] * 25)
    db.load("t", {"x": values}).create_index(["x"])
    [index] = db["t"]._snapshot().indexes
    low, high, counts = index.read_matrix(index.entry.cells, [0, 1, 2])
    assert counts.sum() == len(values)
    assert np.array_equal(low == high, counts > reader.MAX_MIXED_DUPLICATES)


def test_index_of_format_2_fixture_is_used_and_exact(index_runs):
    with ptreedb.connect(write_format_2.DIRECTORY, read_only=True) as db, ptreedb.connect() as plain:
        plain.load("indexed", write_format_2.build_index_table())
        plain.sql("UPDATE indexed SET x = -9000 WHERE rowid = 3; DELETE FROM indexed WHERE rowid = 398")
        expected, actual = (capture_outcome(each, "indexed", method="mst", top=5) for each in (plain, db))
        assert actual == expected
    assert index_runs[0]


def test_top_scores_equal_brute_force(index_runs):
    rows = generate_rows("heavy tails", 3000, 2)
    table = ptreedb.connect().load("t", rows)
    table.create_index(["x", "y"])
    result = table.outliers("knn", k=4, top=8, columns=["x", "y"], scale="none").arrow()
    x, y = rows["x"].to_numpy(), rows["y"].to_numpy()
    scores = np.sort(np.sqrt((x - x[:, None]) ** 2 + (y - y[:, None]) ** 2))[:, 4]
    assert result["rowid"].to_pylist() == np.argsort(-scores)[:8].tolist()
    assert result["outlier_score"].to_pylist() == np.sort(scores)[:-9:-1].tolist()
    assert index_runs[0]


@pytest.mark.parametrize("kind", ["heavy tails", "grid"])
def test_index_built_in_runs_under_memory_limit_equals_no_index(kind, databases, index_runs):
    plain, limited = databases
    for db in plain, limited:
        db.load("t", generate_rows(kind, 60_000, 3))
    limited["t"].create_index(["x", "y"])
    [index] = limited["t"]._snapshot().indexes
    assert len(index.entry.cells) > 3  # One for each run
    options = {"method": "mst", "top": 10, "columns": ["x", "y"]}
    for _ in range(2):
        assert capture_outcome(limited, "t", **options) == capture_outcome(plain, "t", **options)
        assert index_runs.pop()
        for db in plain, limited:
            db.load("t", generate_rows(kind, 100, 4), mode="append")


@pytest.fixture
def databases(tmp_path):
    with ptreedb.connect() as plain, ptreedb.connect(tmp_path / "db", memory_limit="3MB") as limited:
        yield plain, limited
