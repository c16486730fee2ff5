"""ALTER TABLE, declared types and load settings."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest

from ptreedb.errors import LoadError, QueryError
from ptreedb.planes import types
from ptreedb.planes.aggregates import compute_scalar_aggregate
from ptreedb.storage import Store, batching, get_load_settings, with_load_settings
from tests.storage.helpers import filter_rows, make_reader, read_files, read_tables
from tests.storage.write_format_1 import build_type_table
from tests.support.columns import to_comparable_values


def test_add_drop_and_rename_write_only_the_manifest(directory, store):
    store.create_table("t", make_reader(x=[1, 2], y=["a", "b"]))
    file_names = read_files(directory).keys()
    store.add_column("t", pa.field("reviewed", pa.bool_()), pa.array([False]), default="false")
    store.drop_column("t", "X")
    store.rename_column("t", "y", "x")
    store.rename_table("t", "u")
    assert read_files(directory).keys() == file_names
    assert read_tables(Store(directory)) == {"u": [("a", False, 0), ("b", False, 1)]}
    assert Store(directory).get_table_entry("u").get_column("reviewed").default == "false"


def test_added_column_of_every_type_has_its_value_in_old_rows(directory, store, monkeypatch):
    monkeypatch.setattr(batching, "MAX_SEGMENT_ROWS", 2)
    store.create_table("t", make_reader(x=[1, 2, 3]))
    table, expected = build_type_table(), {}
    with store.transaction():
        for index in 0, 2:  # Row 2 is NULL in every column.
            for field, column in zip(table.schema, table.columns, strict=True):
                name = f"{field.name} {index}"
                store.add_column("t", field.with_name(name), column.chunk(0).slice(index, 1))
                expected[name] = to_comparable_values(column.take([index] * 3))
    actual = Store(directory).get_snapshot("t").read(list(expected))
    assert list(map(to_comparable_values, actual.columns)) == list(expected.values())


@pytest.mark.parametrize("text", ["short", "long" * 100])
def test_added_column_supports_filters_appends_and_updates(directory, store, text):
    store.create_table("t", make_reader(x=[1, 2, 3]))
    store.delete_rows("t", filter_rows(store, "=", 2))
    store.add_column("t", pa.field("note", pa.string()), pa.array([text]))
    store.append_rows("t", make_reader(x=[4], note=["new"]))
    selected = filter_rows(store, "=", text, "note")
    assert compute_scalar_aggregate("sum", store.get_snapshot("t").get_column("x"), selected) == 4
    store.update_rows("t", make_reader(note=[None], rowid=[0]))
    assert read_tables(Store(directory)) == {"t": [(1, None, 0), (3, text, 2), (4, "new", 3)]}


def test_column_added_after_drop_does_not_see_old_values(directory, store):
    store.create_table("t", make_reader(x=[1], y=[2]))
    store.drop_column("t", "y")
    Store(directory).add_column("t", pa.field("y", pa.int64()))
    store.drop_column("t", "x")
    assert read_tables(store) == {"t": [(None, 0)]}
    store.vacuum()
    assert read_tables(Store(directory)) == {"t": [(None, 0)]}


def test_type_change_keeps_index_name_and_default(directory, store):
    store.create_table("t", make_reader(x=[1, 2, 3], y=[4, 5, 6]), defaults={"x": "7"})
    store.delete_rows("t", filter_rows(store, "=", 2))
    with pytest.raises(QueryError, match="each of the 2 rows, but 1"):
        store.change_column_type("t", make_reader(x=["1"], rowid=[0]))
    store.change_column_type("t", make_reader(X=["1", "3"], rowid=[0, 2]))
    reopened = Store(directory)
    assert read_tables(reopened) == {"t": [("1", 4, 0), ("3", 6, 2)]}
    column = reopened.get_table_entry("t").columns[0]
    assert (column.name, column.is_declared, column.default) == ("x", True, "7")
    store.set_column_default("t", "x", None)
    assert reopened.get_table_entry("t").columns[0].default is None


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda store: store.add_column("t", pa.field("X", pa.int8())), "already has a column 'X'"),
        (lambda store: store.add_column("t", pa.field("z", pa.int8()), pa.array([300])), "cannot hold 300"),
        (lambda store: store.add_column("t", types.create_field("z", "uuid"), pa.array(["a"])), "UUID"),
        (lambda store: store.rename_column("t", "x", "Y"), "already has a column 'Y'"),
        (lambda store: store.rename_column("t", "x", ""), "Invalid column name"),
        (lambda store: store.drop_column("t", "z"), "Unknown column 'z'"),
        (lambda store: store.drop_column("u", "x"), "only column"),
        (lambda store: store.rename_table("t", "U"), "Table 'u' already exists"),
        (lambda store: store.rename_table("v", "w"), "Unknown table 'v'"),
    ],
)
def test_invalid_alter_changes_nothing(directory, store, alter, message):
    store.create_table("t", make_reader(x=[1], y=[2]))
    store.create_table("u", make_reader(x=[1]))
    original_files = read_files(directory)
    with pytest.raises((QueryError, LoadError), match=message):
        alter(store)
    assert read_files(directory) == original_files


def test_rename_can_change_only_letter_case(store):
    store.create_table("t", make_reader(x=[1]))
    store.rename_table("t", "T")
    store.rename_column("t", "x", "X")
    assert (store.list_tables(), store.get_snapshot("t").schema.names) == (["T"], ["X"])


@pytest.mark.parametrize(
    ("data_type", "accepted", "expected", "refused", "message"),
    [
        (pa.int8(), 3.0, 3, 300, "300"),
        (pa.int32(), Decimal("2.00"), 2, 2.5, "2.5"),
        (pa.float32(), 0.2, pa.scalar(0.2, pa.float32()).as_py(), 1e300, r"1e\+300"),
        (pa.float64(), Decimal("0.1234567890123456789"), 0.1234567890123456789, 2**53 + 1, str(2**53 + 1)),
        (pa.decimal128(10, 2), 0.25, Decimal("0.25"), 10 / 3, "3.33"),
        (
            pa.date32(),
            dt.datetime(2025, 1, 2),
            dt.date(2025, 1, 2),
            dt.datetime(2025, 1, 2, 9),
            "2025-01-02 09",
        ),
    ],
)
def test_declared_type_never_changes(directory, store, data_type, accepted, expected, refused, message):
    store.create_table("t", make_reader(x=pa.array([], data_type)), declared=["x"])
    store = Store(directory)
    assert store.append_rows("t", make_reader(x=[accepted])) == (1, [])
    with pytest.raises(LoadError, match=f"Column 'x' of table 't' is declared .* cannot hold {message}"):
        store.append_rows("t", make_reader(x=[None, refused]))
    assert store.get_snapshot("t").read().equals(pa.table({"x": pa.array([expected], data_type)}))


def test_append_adds_load_settings_but_never_changes_them(directory, store):
    def append_with_settings(**settings):
        schema = pa.schema([with_load_settings(pa.field("x", pa.int64()), settings)])
        store.append_rows("t", pa.table({"x": [1]}, schema).to_reader(), create=True)
        return get_load_settings(Store(directory).get_snapshot("t").schema.field("x"))

    assert append_with_settings(unit="kg") == append_with_settings() == {"unit": "kg"}
    assert append_with_settings(unit="g", decimal_mark=",") == {"unit": "kg", "decimal_mark": ","}
    store.change_column_type("t", make_reader(x=[1, 2, 3], rowid=range(3)))
    assert get_load_settings(store.get_snapshot("t").schema.field("x")) == {}


@pytest.mark.parametrize("text", [b"[1]", b"{", b"\xff", b"[" * 100_000], ids=len)
def test_invalid_load_settings_are_ignored(store, text):
    schema = pa.schema([pa.field("x", pa.int64(), metadata={b"ptreedb.load_settings": text})])
    assert (
        store.create_table("t", pa.table({"x": [1]}, schema).to_reader()).schema.field("x").metadata is None
    )


def test_append_adds_new_columns_with_inferred_types(directory, store):
    store.create_table("t", make_reader(x=[1]))
    for value in 5, 0.5:
        store.append_rows("t", make_reader(extra=[value], x=[2]), new_columns=["extra"])
    assert read_tables(Store(directory)) == {"t": [(1, None, 0), (2, 5.0, 1), (2, 0.5, 2)]}
