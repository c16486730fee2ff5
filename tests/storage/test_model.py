"""Stateful model test: after each random operation, the store equals DuckDB."""

import shutil
import tempfile
from pathlib import Path

import duckdb
import pyarrow as pa
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ptreedb.planes.aggregates import Aggregate, compute_aggregates
from ptreedb.storage import Store, batching
from tests.storage.helpers import filter_rows, list_unreferenced_files, read_rows, read_tables, select_size

# In the store, x starts as an integer column and widens, and id is the rowid.
SCHEMA = "(id BIGINT, x DOUBLE, city VARCHAR)"
NUMBERS = st.integers(-20, 20)
CITIES = st.none() | st.sampled_from(["Oslo", "Bern", "Åre", ""])
BATCHES = st.sampled_from([NUMBERS, st.integers(-(2**40), 2**40), NUMBERS.map(lambda n: n / 8)]).flatmap(
    lambda numbers: st.lists(st.tuples(st.none() | numbers, CITIES), max_size=12)
)
TABLE_NAMES = ["a", "b", "scratch"]  # The last is temporary.
EXTRA_COLUMNS = st.sampled_from(["p", "q"])
EXTRA_TYPES = {"BIGINT": pa.int64(), "DOUBLE": pa.float64(), "VARCHAR": pa.string()}
CONDITIONS = st.tuples(st.sampled_from(["=", "<", ">=", "!="]), NUMBERS, CITIES)
DATABASE = duckdb.connect(config={"threads": 1})


class StorageMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.original_max_rows, batching.MAX_SEGMENT_ROWS = batching.MAX_SEGMENT_ROWS, 16
        self.directory, self.retained_snapshots = Path(tempfile.mkdtemp()), []
        self.reference = DATABASE.cursor()
        self.reference.execute("DROP SCHEMA IF EXISTS model CASCADE; CREATE SCHEMA model; USE model")
        self.next_rowids, self.views = {}, {}
        self.committed = None
        """In a transaction: `next_rowids`, `views` and the rows as they were before it."""

    def teardown(self):
        batching.MAX_SEGMENT_ROWS = self.original_max_rows
        self.reference.close()
        if hasattr(self, "store"):
            self.store.close()
        shutil.rmtree(self.directory)

    def query_reference(self, sql, *parameters):
        return self.reference.sql(sql, params=parameters or None).to_arrow_table()

    def read_reference_rows(self, name):
        return self.reference.execute(f"SELECT * EXCLUDE (id), id FROM {name} ORDER BY id").fetchall()

    def list_extra_columns(self, name):
        return self.reference.table(name).columns[3:]

    def insert_reference_rows(self, name, rows):
        """Insert `rows` into DuckDB, and return them with the defaults of the added columns."""
        first, self.next_rowids[name] = self.next_rowids[name], self.next_rowids[name] + len(rows)
        for rowid, row in enumerate(rows, first):
            self.reference.execute(f"INSERT INTO {name} (id, x, city) VALUES (?, ?, ?)", [rowid, *row])
        table = self.query_reference(f"SELECT * EXCLUDE (id) FROM {name} WHERE id >= {first} ORDER BY id")
        return table.set_column(0, "x", pa.array([x for x, _ in rows]))

    def draw_table(self, data):
        return data.draw(st.sampled_from(sorted(self.next_rowids)))

    @initialize(in_memory=st.booleans(), rows=BATCHES)
    def connect(self, in_memory, rows):
        self.in_memory, self.store = in_memory, Store(None if in_memory else self.directory / "database")
        self.create_table("a", rows)

    @rule(name=st.sampled_from(TABLE_NAMES), rows=BATCHES)
    def create_table(self, name, rows):
        self.reference.execute(f"CREATE OR REPLACE TABLE {name} {SCHEMA}")
        self.next_rowids[name] = 0
        batches = self.insert_reference_rows(name, rows).to_reader()
        self.store.create_table(name, batches, replace=True, temporary=name == "scratch")

    @rule(data=st.data(), batches=st.lists(BATCHES, min_size=1, max_size=4), is_buffered=st.booleans())
    def append_rows(self, data, batches, is_buffered):
        name = self.draw_table(data)
        for rows in batches:
            table = self.insert_reference_rows(name, rows)
            if is_buffered:
                results = [self.store.append_buffered(name, batch) for batch in table.to_batches(3)]
            else:
                results = [self.store.append_rows(name, table.to_reader())]
            assert sum(result.row_count for result in results) == len(rows)

    @rule(data=st.data(), condition=CONDITIONS)
    def delete_rows(self, data, condition):
        name, (operator, bound, city) = self.draw_table(data), condition
        sql = f"DELETE FROM {name} WHERE x {operator} ? OR city = ?"
        [(deleted_count,)] = self.reference.execute(sql, [bound, city]).fetchall()
        rows = filter_rows(self.store, operator, bound, table=name)
        rows |= filter_rows(self.store, "=", city, "city", name)
        assert self.store.delete_rows(name, rows) == deleted_count

    @rule(data=st.data(), condition=CONDITIONS, order=st.sampled_from(["id", "-id", "hash(id)"]))
    def update_rows(self, data, condition, order):
        name, (operator, bound, city) = self.draw_table(data), condition
        choices = {"x": ["x + 1", "id / 4", "NULL"], "city": ["city || 'y'", "'Graz'", "NULL"]}
        choices |= {column: ["id", "NULL"] for column in self.list_extra_columns(name)}
        columns = data.draw(st.lists(st.sampled_from(list(choices)), min_size=1, unique=True))
        assignments = ", ".join(
            f"{column} = {data.draw(st.sampled_from(choices[column]))}" for column in columns
        )
        where = f"WHERE x {operator} ? OR city = ?"
        rowids = self.query_reference(f"SELECT id FROM {name} {where}", bound, city)["id"].to_pylist()
        self.reference.execute(f"UPDATE {name} SET {assignments} {where}", [bound, city])
        values = self.query_reference(
            f"SELECT {', '.join(columns)}, id FROM {name} WHERE id IN ? ORDER BY {order}", rowids
        )
        assert self.store.update_rows(name, values.to_reader()).row_count == len(rowids)

    @rule(
        data=st.data(),
        column=EXTRA_COLUMNS,
        sql_type=st.sampled_from(list(EXTRA_TYPES)),
        value=st.none() | NUMBERS,
    )
    def add_or_retype_column(self, data, column, sql_type, value):
        name = self.draw_table(data)
        if column in self.list_extra_columns(name):
            self.reference.execute(f"ALTER TABLE {name} ALTER {column} TYPE {sql_type}")
            self.store.change_column_type(
                name, self.query_reference(f"SELECT {column}, id FROM {name}").to_reader()
            )
        else:
            default = "NULL" if value is None else str(value)
            self.reference.execute(f"ALTER TABLE {name} ADD {column} {sql_type} DEFAULT {default}")
            field = pa.field(column, EXTRA_TYPES[sql_type])
            self.store.add_column(name, field, pa.array([value]).cast(field.type), default)

    @rule(data=st.data(), new_name=EXTRA_COLUMNS)
    def rename_or_drop_column(self, data, new_name):
        name = self.draw_table(data)
        columns = self.list_extra_columns(name)
        if new_name in columns:
            self.reference.execute(f"ALTER TABLE {name} DROP {new_name}")
            self.store.drop_column(name, new_name)
        elif columns:
            self.reference.execute(f"ALTER TABLE {name} RENAME {columns[0]} TO {new_name}")
            self.store.rename_column(name, columns[0], new_name)

    @precondition(lambda self: len(self.next_rowids.keys() & {"a", "b"}) == 1)
    @rule()
    def rename_table(self):
        name, new_name = "ab" if "a" in self.next_rowids else "ba"
        self.reference.execute(f"ALTER TABLE {name} RENAME TO {new_name}")
        self.next_rowids[new_name] = self.next_rowids.pop(name)
        self.store.rename_table(name, new_name)

    @precondition(lambda self: {"a", "b"} <= self.next_rowids.keys())
    @rule(data=st.data())
    def drop_table(self, data):
        name = self.draw_table(data)
        self.reference.execute(f"DROP TABLE {name}")
        del self.next_rowids[name]
        self.store.drop_table(name)

    @rule(value=NUMBERS)
    def replace_or_drop_view(self, value):
        if value < 0 and self.views:
            self.views = {}
            self.store.drop_view("v")
        else:
            self.views = {"v": ("v", f"SELECT {value}")}
            self.store.create_view(*self.views["v"], replace=True)

    @rule()
    def vacuum(self):
        self.store.vacuum()
        for name in self.next_rowids:
            snapshot = self.store.get_snapshot(name)
            column_ids = {column.id for column in snapshot.descriptor.entry.columns}
            assert not snapshot.layout.deleted
            assert not any(segment.has_obsolete_chunks(column_ids) for segment in snapshot.segments)

    @rule(commits=st.booleans())
    def begin_or_end_transaction(self, commits):
        if self.committed is None:
            rows = {name: self.read_reference_rows(name) for name in self.next_rowids if name != "scratch"}
            self.committed = dict(self.next_rowids), self.views, rows
            self.reference.begin()
            self.store.begin()
        elif commits:
            self.reference.commit()
            self.store.commit()
            self.committed = None
        else:
            self.store.rollback()
            self.roll_back_reference()

    def roll_back_reference(self):
        self.reference.rollback()
        (self.next_rowids, self.views, _), self.committed = self.committed, None

    @precondition(lambda self: not self.in_memory)
    @rule()
    def reopen(self):
        self.store.close()
        if self.committed:
            self.roll_back_reference()
        self.next_rowids.pop("scratch", None)
        self.store = Store(self.directory / "database")
        assert (self.store.check(), list_unreferenced_files(self.store)) == ([], set())

    @rule()
    def check_backup(self):
        self.store.backup(target := self.directory / "backup")
        rows = {name: self.read_reference_rows(name) for name in self.next_rowids if name != "scratch"}
        assert read_tables(Store(target)) == (self.committed[2] if self.committed else rows)
        shutil.rmtree(target)

    @invariant()
    def check_against_duckdb(self):
        assert self.store.list_tables() == sorted(self.next_rowids)
        assert self.store.get_catalog().views == self.views
        for name in self.next_rowids:
            snapshot, expected = self.store.get_snapshot(name), self.read_reference_rows(name)
            assert snapshot.schema.names == self.reference.table(name).columns[1:]
            assert (read_rows(snapshot), snapshot.row_count) == (expected, len(expected))
            self.retained_snapshots = [*self.retained_snapshots[-3:], (snapshot, expected)]
            count, total, minimum = compute_aggregates(
                ~filter_rows(self.store, ">", 3, table=name),
                [
                    Aggregate("count"),
                    Aggregate("sum", snapshot.get_column("x")),
                    Aggregate("min", snapshot.columns[-1]),
                ],
            )
            expected_totals = self.reference.execute(
                f"SELECT count(*), sum(x), min({snapshot.schema.names[-1]}) FROM {name} WHERE NOT x > 3"
            ).fetchall()
            assert [(count, total, minimum[0].as_py())] == expected_totals
        snapshot, expected = self.retained_snapshots[0]
        assert read_rows(snapshot) == expected
        if self.committed and not self.in_memory:
            assert read_tables(Store(self.directory / "database")) == self.committed[2]


TestStorageMachine = StorageMachine.TestCase
TestStorageMachine.settings = settings(
    max_examples=select_size(6, 200), stateful_step_count=select_size(30, 50)
)
