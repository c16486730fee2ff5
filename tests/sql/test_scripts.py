"""Golden scripts: each statement is followed by a separator line, then its plan and rows or its error.

There is a script for each optimizer rule and each kind of statement. All start from the tables of `SETUP`.
After an intended change, regenerate them with UPDATE_SCRIPTS=1 and review the diff.
"""

import os
import re
from pathlib import Path

import pytest

import ptreedb

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.txt"))
SEPARATOR = "\n----"

SETUP = """
CREATE TABLE orders AS FROM (VALUES
    ('Oslo', 10.5::DOUBLE, 1, DATE '2024-01-01'),
    ('Oslo', 12, 2, '2024-01-02'),
    ('Bergen', 20, 2, '2024-01-03'),
    ('Bergen', NULL, 3, '2024-02-01'),
    (NULL, 15, 1, '2024-02-02'),
    ('Porto', 500, 40, '2024-03-01')
) AS t (city, amount, items, day);
CREATE TABLE cities AS FROM (VALUES ('Oslo', 'NO'), ('Bergen', 'NO'), ('Graz', 'AT')) AS t (city, country);
CREATE TABLE line AS SELECT unnest([0, 1, 3, 7, 50]) AS x, unnest(['a', 'b', 'c', 'd', 'e']) AS label
"""


def format_value(value):
    return "NULL" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def run_statement(db, statement):
    sql = statement.splitlines()[-1]
    is_query = sql.startswith(("SELECT", "FROM", "WITH")) and not re.search("UPDATE|DELETE|INSERT", sql)
    try:
        result = db.sql(statement)
    except ptreedb.Error as error:
        return [f"error: {error}"]
    plan = [line for (line,) in db.sql(f"EXPLAIN {statement}").fetchall()] if is_query else []
    rows = [result.columns, *result.fetchall()] if result.columns else []
    return plan + ["| " + " | ".join(map(format_value, row)) for row in rows] or ["ok"]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_golden_script_matches_recorded_output(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    db = ptreedb.connect()
    db.sql(SETUP)
    statements = [block.partition(SEPARATOR)[0].strip() for block in path.read_text().split("\n\n")]
    blocks = ["\n".join([statement + SEPARATOR, *run_statement(db, statement)]) for statement in statements]
    actual = "\n\n".join(blocks) + "\n"
    if os.environ.get("UPDATE_SCRIPTS"):
        path.write_text(actual)
    assert actual == path.read_text()
