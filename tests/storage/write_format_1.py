"""The script that wrote format_1/, a small database that every later version must read. Never run it again.

python -m tests.storage.write_format_1
"""

import math
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa

from ptreedb.ptree import PTree
from ptreedb.storage import Store, manifest

DIRECTORY = Path(__file__).with_name("format_1")


def build_type_table():
    columns = {}
    for data_type in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)):
        columns[data_type] = pa.array(
            [int(np.iinfo(data_type).min), int(np.iinfo(data_type).max), None, 7, 7], data_type
        )
    times = [pa.date32(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")]
    times += [*map(pa.timestamp, ("s", "ms", "us", "ns")), pa.timestamp("us", "Europe/Oslo")]
    columns |= {str(data_type): pa.array([0, 86_399, None, 60, 3_600], data_type) for data_type in times}
    nines = Decimal("9" * 28 + "." + "9" * 10)
    return pa.table(
        columns
        | {
            "short doubles": [-0.0, 0.25, None, -12.5, 0.1],
            "any doubles": [math.nan, -math.inf, None, 5e-324, math.pi],
            "short floats": pa.array([0.1, 0.2, None, -0.0, 7], pa.float32()),
            "any floats": pa.array([math.inf, 1e-40, None, -math.pi, 0], pa.float32()),
            "money": pa.array([Decimal("-999.99"), Decimal("0.05"), None, 1, 1], pa.decimal128(5, 2)),
            "wide decimals": pa.array([nines, nines.copy_negate(), None, 0, 1], pa.decimal128(38, 10)),
            "boolean": [True, False, None, True, True],
            "tëxt": ["", "Åre", None, "a\0b", "表"],
            "null": pa.nulls(5),
        }
    )


def build_leaf_table():
    """Return a table with two leaves for each plane, covering pure, run and bitmap leaves."""
    rowids = np.arange(66_000)
    return pa.table({"runs": rowids // 10_000, "bits": (rowids > 65_536) & (rowids % 3 == 0)})


# The table "changed": its values and their rowids after a vacuum, a widening append and a delete.
MODIFIED_TABLE_ROWS = [(10.0, 0), (13.0, 3), (0.5, 4)]


def main():
    assert manifest.FORMAT_VERSION == 1
    store = Store(DIRECTORY)
    store.create_table("every type", build_type_table().to_reader())
    store.create_table("every leaf", build_leaf_table().to_reader())
    store.create_table("changed", pa.table({"x": [10, 11, 12, 13]}).to_reader())
    store.delete_rows("changed", PTree.from_rowids(store.get_snapshot("changed").layout, [1]))
    store.vacuum()
    store.append_rows("changed", pa.table({"x": [0.5]}).to_reader())
    store.delete_rows("changed", PTree.from_rowids(store.get_snapshot("changed").layout, [2]))
    (DIRECTORY / "ptreedb.lock").unlink()


if __name__ == "__main__":
    main()
