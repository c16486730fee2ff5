"""The script that wrote format_2/, a small database that every later version must read. Never run it again.

python -m tests.storage.write_format_2
"""

import datetime as dt
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa

from ptreedb.operators.outliers.indexed.build import build_index
from ptreedb.planes import types
from ptreedb.ptree import PTree
from ptreedb.storage import Store, manifest, with_load_settings
from tests.storage import write_format_1

DIRECTORY = Path(__file__).with_name("format_2")
LOAD_SETTINGS = {"decimal_mark": ",", "unit": "kg"}
VIEW_SQL = "SELECT * FROM altered WHERE NOT reviewed"

# The table "altered": (weight, reviewed, note, code, rowid) after the writes in `write_altered_table`.
ALTERED_TABLE_ROWS = [
    (10.0, False, None, "1", 0),
    (0.5, False, None, "4", 3),
    (14.0, True, "appended", "5", 4),
]


def build_type_table():
    """Return the types of format 1, the logical types, and the types that format 2 adds."""
    table, point = write_format_1.build_type_table(), {"lat": 59.9, "tags": ["a", None]}
    intervals = [(1, -2, 3), (0, 0, 0), None, (-(2**31), 2**31 - 1, -(2**63)), (0, 30, 0)]
    columns = {
        f"duration[{unit}]": pa.array([-5, 0, None, 2**40, 7], pa.duration(unit))
        for unit in ("s", "ms", "us", "ns")
    } | {
        "interval": pa.array(intervals, pa.month_day_nano_interval()),
        "binary": pa.array([b"", b"\xff\0", None, b"a", b"a"]),
        "list": pa.array([[1, None], [], None, [2], [3, 4, 5]]),
        "vector": pa.array([[0.5, 1], [2, -3], None, [0, 0], [1e-3, 7]], pa.list_(pa.float32(), 2)),
        "struct": pa.array([point, {"lat": None, "tags": []}, None, point, {"lat": 0.0, "tags": None}]),
        "map": pa.array(
            [{"a": dt.date(2025, 1, 2)}, {}, None, {"b": None}, {}], pa.map_(pa.string(), pa.date32())
        ),
    }
    for name, values in columns.items():
        table = table.append_column(name, values)
    for type_name, value in (
        ("uuid", "01234567-89ab-cdef-0123-456789abcdef"),
        ("ENUM('low', 'it''s')", "it's"),
        ("hugeint", Decimal(10**30)),
    ):
        field = types.create_field(type_name, type_name)
        table = table.append_column(field, pa.array([value, value, None, None, value], field.type))
    return table


def build_leaf_table():
    """Return a table with pure, run, bitset, inverted bitset and array leaves."""
    table = write_format_1.build_leaf_table()
    rowids = np.arange(len(table))
    columns = {
        "array": rowids % 1000 == 0,
        "bitset": (rowids < 10_000) & (rowids % 2 == 0),
        "inverted": (rowids >= 65_536) & (rowids % 2 == 0),
    }
    return pa.Table.from_arrays([*table.columns, *columns.values()], [*table.column_names, *columns])


def write_altered_table(store):
    def delete_row(rowid):
        store.delete_rows("altered", PTree.from_rowids(store.get_snapshot("altered").layout, [rowid]))

    schema = pa.schema([("dropped", pa.int8()), with_load_settings(pa.field("x", pa.int64()), LOAD_SETTINGS)])
    store.create_table("altered", pa.table([[1, 2, 3, 4], [10, 11, 12, 13]], schema=schema).to_reader())
    delete_row(1)
    store.vacuum()
    store.drop_column("altered", "dropped")
    store.rename_column("altered", "x", "weight")
    store.add_column("altered", pa.field("reviewed", pa.bool_()), pa.array([False]), default="false")
    store.add_column("altered", pa.field("note", pa.string()))
    store.add_column("altered", pa.field("code", pa.int8()))
    store.change_column_type("altered", pa.table({"code": ["1", "3", "4"], "rowid": [0, 2, 3]}).to_reader())
    store.update_rows("altered", pa.table({"weight": [0.5], "rowid": [3]}).to_reader())
    appended = pa.table({"weight": [14], "reviewed": [True], "note": ["appended"], "code": ["5"]})
    store.append_rows("altered", appended.to_reader())
    delete_row(2)


def build_index_table():
    """Return 400 points on a spiral that widens, with a NULL in row 7."""
    angles = np.arange(400)
    x, y = (np.round(function(angles) * 1.02**angles, 1) for function in (np.cos, np.sin))
    return pa.table({"x": x, "y": pa.array(y, mask=angles == 7)})


def write_indexed_table(store):
    """Write an index that has every kind of file, then append, update and delete a row."""
    table = build_index_table()
    store.create_table("indexed", table.slice(0, 399).to_reader())
    store.create_index("indexed", "nearby", ["x", "y"])
    store.append_rows("indexed", table.slice(399).to_reader())
    store.update_rows("indexed", pa.table({"x": [-9000.0], "rowid": [3]}).to_reader())
    store.delete_rows("indexed", PTree.from_rowids(store.get_snapshot("indexed").layout, [398]))


def main():
    assert manifest.FORMAT_VERSION == 2
    store = Store(DIRECTORY, index_builder=build_index)
    store.create_table("every type", build_type_table().to_reader())
    store.create_table("every leaf", build_leaf_table().to_reader())
    write_altered_table(store)
    store.create_view("pending", VIEW_SQL)
    write_indexed_table(store)
    (DIRECTORY / "ptreedb.lock").unlink()


if __name__ == "__main__":
    main()
