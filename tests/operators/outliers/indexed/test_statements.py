"""Creating, maintaining, explaining and dropping an index."""

import re

import numpy as np
import pytest

import ptreedb
from ptreedb.storage.manifest import INDEX_MATRICES

TOP_QUERY = "FROM outliers(t, method => 'mst', columns => [x, y], top => 3)"


@pytest.fixture
def path(tmp_path):
    x, y = np.random.default_rng(0).standard_t(2, (2, 40_000))
    with ptreedb.connect(tmp_path / "db") as db:
        db.load("t", {"x": x, "y": y, "z": x + y, "city": ["Oslo"] * len(x)})
        db.sql("CREATE INDEX nearby ON t (x, Y)")
    return tmp_path / "db"


@pytest.fixture
def db(path):
    with ptreedb.connect(path) as db:
        yield db


def explain_query(db, sql):
    return "\n".join(line for (line,) in db.sql(f"EXPLAIN {sql}").fetchall())


def get_index_entry(db):
    return db["t"]._snapshot().descriptor.entry.indexes[0]


def test_explain_names_index_and_decoded_share(db):
    assert "  index: nearby" in explain_query(db, TOP_QUERY)
    share = re.search(
        r"index: nearby, ([\d.]+)% of its rows decoded", explain_query(db, f"ANALYZE {TOP_QUERY}")
    )
    assert 0 < float(share[1]) < 20


@pytest.mark.parametrize(
    "arguments",
    [
        "method => 'lof', columns => [x, y], top => 3",
        "method => 'mst', columns => [x, z], top => 3",
        "method => 'mst', columns => [x, y]",
        "method => 'mst', columns => [x, y], top => 3, duplicates => 'once'",
        "method => 'mst', columns => [x, y], top => 3, per => [city]",
    ],
)
def test_planner_declines_index_for_unsupported_query(db, arguments):
    assert "index:" not in explain_query(db, f"FROM outliers(t, {arguments})")


def test_explain_analyze_names_index_of_neighbors(db):
    assert "index: nearby" in explain_query(
        db, "ANALYZE FROM neighbors(t, point => {y: 1, x: 2}, scale => 'auto')"
    )
    assert "index:" not in explain_query(db, "ANALYZE FROM neighbors(t, point => {y: 1, z: 2})")
    assert "index:" not in explain_query(db, "ANALYZE FROM neighbors(t, point => {y: 1, x: 2}, k => 257)")


def test_query_that_prunes_nothing_falls_back(db):
    query = "FROM outliers(t, method => 'knn', columns => [x, y], threshold => 0)"
    assert "index:" not in explain_query(db, f"ANALYZE SELECT count(*) {query}")


def test_index_follows_renamed_columns_of_subquery(db):
    query = "FROM outliers((SELECT y AS x, x AS w FROM t WHERE z < 50), method => 'mst', top => 5)"
    assert "index: nearby" in explain_query(db, f"ANALYZE {query}")
    actual = db.sql(query).fetchall()
    db.sql("DROP INDEX nearby")
    assert actual == db.sql(query).fetchall()


def test_index_is_exact_for_subquery_that_repeats_a_column(db):
    db.load("u", {"x": np.random.default_rng(0).uniform(size=30_000), "y": np.zeros(30_000)})
    query = "FROM outliers((SELECT x, x AS w FROM u), method => 'knn', top => 5)"
    expected = db.sql(query).fetchall()
    db.sql("CREATE INDEX both_columns ON u (x, y)")
    assert db.sql(query).fetchall() == expected


def test_drop_index_removes_its_files(db, path):
    names = {file.name for file in get_index_entry(db).files}
    assert db["t"].indexes == {"nearby": ["x", "y"]}
    assert db.sql("CREATE INDEX IF NOT EXISTS NEARBY ON main.t (z)").notes
    db.sql("DROP INDEX Nearby; DROP INDEX IF EXISTS nearby")
    assert db["t"].indexes == {}
    assert names.isdisjoint(file.name for file in path.iterdir())


def test_python_api_creates_and_drops_index(db):
    assert db["t"].create_index("z") == "t_z"
    db["t"].drop_index("nearby")
    assert db["t"].indexes == {"t_z": ["z"]}


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE INDEX nearby ON t (z)", "already exists on table 't'"),
        ("CREATE INDEX i ON t (city)", "column 'city' of type string"),
        ("CREATE INDEX i ON t (x, X)", "each of them once"),
        ("CREATE INDEX i ON t (missing)", "Unknown column"),
        ("CREATE INDEX i ON missing (x)", "Unknown table"),
        ("CREATE INDEX i ON t ((x + 1))", "without expressions"),
        ("CREATE INDEX i ON t USING art (x)", "without expressions or options"),
        ("DROP INDEX nearbi", "Did you mean 'nearby'"),
        ("ALTER TABLE t ALTER x TYPE VARCHAR", "Index 'nearby' cannot have column 'x'"),
    ],
)
def test_invalid_statement_changes_nothing(db, path, sql, message):
    files = sorted(path.iterdir())
    with pytest.raises(ptreedb.QueryError, match=message):
        db.sql(sql)
    assert sorted(path.iterdir()) == files


def test_rollback_restores_indexes(db):
    db.sql("BEGIN; DROP INDEX nearby; CREATE INDEX other ON t (z)")
    assert db["t"].indexes == {"other": ["z"]}
    db.sql("ROLLBACK")
    assert db["t"].indexes == {"nearby": ["x", "y"]}
    db.check()


def test_index_follows_renames_and_is_dropped_with_its_column(db):
    db.sql("ALTER TABLE t RENAME x TO w; ALTER TABLE t DROP z; ALTER TABLE t RENAME TO u")
    assert db["u"].indexes == {"nearby": ["w", "y"]}
    db.sql("ALTER TABLE u DROP y")
    assert db["u"].indexes == {}


def test_index_is_rebuilt_only_by_large_change_or_vacuum(db):
    rows = get_index_entry(db).rows
    db.sql("INSERT INTO t FROM t LIMIT 1000; UPDATE t SET z = 0; DELETE FROM t WHERE rowid < 100")
    assert get_index_entry(db).rows == rows
    db.sql("INSERT INTO t FROM t LIMIT 4000")
    assert get_index_entry(db).next_rowid == 45_000
    db.sql("INSERT INTO t FROM t LIMIT 1; VACUUM")
    assert get_index_entry(db).next_rowid == 45_001


def test_index_on_empty_table_is_built_by_first_large_append(db):
    db.sql("DROP INDEX nearby; ALTER TABLE t RENAME TO old; CREATE TABLE t (x DOUBLE, y DOUBLE)")
    db.sql("CREATE INDEX nearby ON t (x, y); INSERT INTO t SELECT x, y FROM old")
    assert "index: nearby" in explain_query(db, f"ANALYZE {TOP_QUERY}")


def test_backup_includes_index(db, tmp_path):
    db.backup(tmp_path / "copy")
    with ptreedb.connect(tmp_path / "copy", read_only=True) as copy:
        assert "index: nearby" in explain_query(copy, f"ANALYZE {TOP_QUERY}")


@pytest.mark.parametrize("matrix", INDEX_MATRICES)
@pytest.mark.parametrize("damage", ["modify", "truncate", "remove"])
def test_corrupt_index_is_named_and_can_be_dropped(path, matrix, damage):
    with ptreedb.connect(path) as db:
        expected, file = (
            db.sql(TOP_QUERY).fetchall(),
            path / getattr(get_index_entry(db), matrix)[0].files[0].name,
        )
    data = file.read_bytes()
    file.unlink()
    if damage != "remove":
        file.write_bytes(data[:-9] if damage == "truncate" else bytes([data[0] ^ 1]) + data[1:])
    with ptreedb.connect(path) as db:
        with pytest.raises(ptreedb.StorageError, match=r"Index 'nearby' of table 't' is corrupt.*DROP INDEX"):
            db.sql(TOP_QUERY)
        with pytest.raises(ptreedb.StorageError, match="Index 'nearby'"):
            db.check()
        assert len(db.sql("FROM t").arrow()) == 40_000
        db.sql("DROP INDEX nearby")
        assert db.sql(TOP_QUERY).fetchall() == expected
        db.check()
