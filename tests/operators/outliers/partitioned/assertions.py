"""Compares a partitioned run with the same run in memory."""

import re

import pyarrow as pa

import ptreedb


def store_table(directory, rows, name="t"):
    with ptreedb.connect(directory) as db:
        db.load(name, pa.table(rows) if isinstance(rows, dict) else rows, mode="replace")
    return directory


def list_spill_directories(directory):
    return [path for path in directory.iterdir() if path.is_dir()]


def get_column_bits(result):
    """Return each column, with floats as their bits, so that NaN equals NaN and 0.0 is not -0.0."""
    table = result.arrow().combine_chunks()
    return {
        name: (
            column.chunk(0).view(pa.int64()) if column.type == pa.float64() and len(column) else column
        ).to_pylist()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def assert_equal(actual, expected):
    """Return the number of partitions."""
    assert actual.arrow().schema == expected.arrow().schema
    assert get_column_bits(actual) == get_column_bits(expected)
    assert actual.notes[:-1] == expected.notes
    return int(re.match(r"Ran in (\d+) partition", actual.notes[-1])[1])


def compare_executors(directory, query, limit="40kB", **connection):
    """Return the partition count. `query` is a function of the database, or options for `mst` on table t."""
    run_query = query if callable(query) else lambda db: db["t"].outliers(**{"method": "mst", **query})
    with (
        ptreedb.connect(directory) as unlimited,
        ptreedb.connect(directory, memory_limit=limit, **connection) as limited,
    ):
        partitions = assert_equal(run_query(limited), run_query(unlimited))
    assert not list_spill_directories(directory)
    return partitions
