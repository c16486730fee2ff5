"""Differential test of DML, DDL, views and transactions on tables with declared types.

    python -m tests.sql.differential_writes FIRST_SEED LAST_SEED

After each statement, every table and view is compared with DuckDB's, and no row may have changed its rowid.
DuckDB runs in autocommit mode, because an error aborts its transactions. A rollback replays its statement log.
"""

import re
import sys
from collections import Counter
from datetime import date, datetime, time
from decimal import Decimal
from random import Random

import duckdb
import pyarrow as pa

import ptreedb
from ptreedb.common.identifiers import quote_identifier
from ptreedb.runtime import duckdb_connection
from tests.sql.differential import DATA_DEPENDENT_ERRORS, describe_difference
from tests.sql.generator import StatementGenerator
from tests.sql.tables import NAMES, TEXTS, Column

STATEMENTS_PER_SEED = 50
TABLE_NAMES = ["t", "Big Orders", "u"]
DELETE_GUARD = "id % 3 = 0"  # Limits a DELETE to a third of the rows.
VIEW_NAMES = ["v", "View 2"]
COLUMN_NAMES = [name for name in NAMES if name != "k"]
TYPES = {
    "TINYINT": (pa.int8(), [0, 1, -7, 127]),
    "INTEGER": (pa.int32(), [0, 2, -3, 1000, 2**31 - 2]),
    "BIGINT": (pa.int64(), [1, 5, -(2**40), 2**53 + 1]),
    "FLOAT": (pa.float32(), [0.1, 2.0, -7.25, 1e10]),
    "DOUBLE": (pa.float64(), [0.1, 3.0, -1.005, 24.99, 1e30]),
    "DECIMAL(9,2)": (pa.decimal128(9, 2), [Decimal("0.10"), Decimal("24.99"), Decimal(-5)]),
    "VARCHAR": (pa.string(), TEXTS),
    "BOOLEAN": (pa.bool_(), [True, False]),
    "DATE": (pa.date32(), [date(2024, 2, 29), date(1969, 12, 31)]),
    "TIME": (pa.time64("us"), [time(0), time(9, 30)]),
    "TIMESTAMP": (pa.timestamp("us"), [datetime(2024, 3, 31), datetime(2021, 10, 31, 2, 30, 0, 500)]),
    "INTERVAL": (
        pa.month_day_nano_interval(),
        ["INTERVAL 90 MINUTE", "INTERVAL '1 month -2 days'", "'3 days'"],
    ),
    "BLOB": (pa.binary(), ["''::BLOB", r"'\x00\xFF'::BLOB", "'ab'"]),
    "INTEGER[]": (pa.list_(pa.int32()), ["[]", "[1, NULL, 3]", "[2.0]", "'[4, 5]'"]),
    "FLOAT[2]": (pa.list_(pa.float32(), 2), ["[0.1, 2]", "[1e0, NULL]"]),
    "STRUCT(x INTEGER, y VARCHAR)": (pa.struct({}), ["{x: 1, y: 'a'}", "{y: NULL, x: 2}", "(3, 'c')"]),
    "MAP(VARCHAR, DOUBLE)": (pa.map_(pa.string(), pa.float64()), ["MAP {}", "MAP {'a': 1.5, 'b': NULL}"]),
}
# The values that ptreedb rejects and DuckDB rounds: a fraction for an integer, and a time of day for a DATE.
ROUNDING_ERROR = re.compile(
    r"(INT|INTEGER), which cannot hold '-?\d*\.\d*[1-9]|(INT|INTEGER), which cannot hold '[-\d.]+e-"
    r"|DATE, which cannot hold '[-\d]+ (?!00:00:00[-+'])"
)


class WriteGenerator(StatementGenerator):
    """Generates one write. Every table has a unique column `id` that is never modified, and is not in `tables`."""

    def __init__(self, rng, tables, ids):
        super().__init__(rng, rng, tables)
        self.ids = ids

    def generate_sql(self):
        if not self.tables:
            return self.generate_create_table()
        kinds = [self.generate_insert] * 7 + [self.generate_update] * 6 + [self.generate_alter] * 4
        kinds += [
            self.generate_delete,
            self.generate_create_table,
            self.generate_view,
            self.generate_drop_or_vacuum,
        ]
        return self.choose([*kinds, self.generate_transaction, self.generate_transaction])()

    def draw_table(self):
        name = self.choose(list(self.tables))
        return self.format_name(name), [(name, column) for column in self.tables[name]]

    def generate_value(self, column):
        if column.family == "number" and self.draw_boolean(0.7):
            return self.format_value(self.choose(column.pool))
        return self.generate_constant(column)

    def generate_composite(self, sql):
        """The pool of a composite column has SQL expressions."""
        return f"({sql})"

    def generate_definition(self, name):
        self.marker, type_name = None, self.choose(list(TYPES))
        default = f" DEFAULT ({self.generate_value(Column(name, *TYPES[type_name]))})"
        return f"{self.format_name(name)} {type_name}{self.choose(['', default])}"

    def generate_create_table(self):
        definitions = ", ".join(map(self.generate_definition, self.structure_rng.sample(COLUMN_NAMES, 3)))
        name = self.choose(TABLE_NAMES)
        kind = "TEMP TABLE" if name == "u" else "TABLE"
        return f"CREATE {kind} {self.choose(['', 'IF NOT EXISTS '])}{self.format_name(name)} (id BIGINT, {definitions})"

    def generate_insert(self):
        table, scope = self.draw_table()
        columns = [
            column
            for _, column in self.structure_rng.sample(scope, self.structure_rng.randint(1, len(scope)))
        ]
        names = ", ".join(self.format_name(column.name) for column in columns)
        rows = [
            ", ".join(
                [
                    str(next(self.ids)),
                    *(
                        "DEFAULT" if self.draw_boolean(0.1) else self.generate_value(column)
                        for column in columns
                    ),
                ]
            )
            for _ in range(self.choose([1, 1, 1, 3]))
        ]
        return f"INSERT INTO {table} (id, {names}) VALUES ({'), ('.join(rows)})"

    def generate_update(self):
        source, scope = self.generate_source(alias="l")
        other_source, other_scope = self.generate_source(alias="r")
        has_from = self.draw_boolean(0.25)
        visible = scope + other_scope if has_from else scope
        assignments = []
        for _, column in self.structure_rng.sample(scope, min(len(scope), self.choose([1, 1, 2]))):
            operand = self.generate_column(visible, [column.family])[0]
            expressions = [
                "DEFAULT",
                operand,
                f"(SELECT count(*) FROM {other_source})",
                f"coalesce({operand}, NULL)",
            ]
            expressions += [f"{operand} / 2", f"-{operand}"] if column.family == "number" else []
            value = self.generate_value(column) if self.draw_boolean(0.5) else self.choose(expressions)
            assignments.append(f"{self.format_name(column.name)}{self.choose([' = ', ' = ', '= '])}{value}")
        condition = self.generate_filter(visible)
        if has_from:
            clauses = f"FROM {other_source} WHERE l.id = r.id + {self.choose([0, 1, 2])} AND ({condition})"
        else:
            clauses = self.choose(["", f"WHERE {condition}", f"WHERE {condition}"])
        return f"UPDATE {source} SET {', '.join(assignments)} {clauses}"

    def generate_filter(self, scope):
        """DuckDB's rowids differ after a rollback, so conditions on `rowid` are redrawn."""
        while "rowid" in (condition := self.generate_condition(scope, 1)):
            pass
        return condition

    def generate_delete(self):
        table, scope = self.draw_table()
        return f"DELETE FROM {table} WHERE {DELETE_GUARD} AND ({self.generate_filter(scope)})"

    def generate_alter(self):
        self.marker = None
        table, scope = self.draw_table()
        column, new_name = self.choose(scope)[1], self.choose(COLUMN_NAMES)
        name, keyword = self.format_name(column.name), self.choose(["", "COLUMN "])
        actions = [
            f"ADD {keyword}{self.choose(['', 'IF NOT EXISTS '])}{self.generate_definition(new_name)}",
            f"RENAME {keyword}{name} TO {self.format_name(new_name)}",
            f"ALTER {keyword}{name} {self.choose(['TYPE', 'SET DATA TYPE'])} {self.choose(list(TYPES))}",
            f"ALTER {keyword}{name} TYPE INTEGER USING length({name}::VARCHAR) + id",
            f"ALTER {keyword}{name} SET DEFAULT ({self.generate_value(column)})",
            f"ALTER {keyword}{name} DROP DEFAULT",
        ]
        if len(scope) > 1:
            actions.append(f"DROP {keyword}{self.choose([name, f'IF EXISTS {self.format_name(new_name)}'])}")
        if scope[0][0].lower() != "u":  # A renamed temporary table could shadow a stored one.
            actions.append(f"RENAME TO {quote_identifier(self.choose(TABLE_NAMES[:2]))}")
        return f"ALTER TABLE {table} {self.choose(actions)}"

    def generate_view(self):
        self.marker = None
        table, scope = self.draw_table()
        query = self.choose(
            [
                f"SELECT id, {self.generate_column(scope)[0]} AS n FROM {table} WHERE {self.generate_filter(scope)}",
                f"SELECT id, count(*) OVER () FROM {table}",
            ]
        )
        name, create = self.choose(VIEW_NAMES), self.choose(["CREATE", "CREATE OR REPLACE"])
        query = (
            "SELECT a.id FROM v AS a JOIN v ON a.id > v.id"
            if name != "v" and self.draw_boolean(0.5)
            else query
        )
        return f"{create} VIEW {self.format_name(name)}{self.choose(['', ' (key)'])} AS {query}"

    def generate_drop_or_vacuum(self):
        view, table = self.format_name(self.choose(VIEW_NAMES)), self.format_name(self.choose(TABLE_NAMES))
        return self.choose(
            [f"DROP VIEW {view}", f"DROP VIEW IF EXISTS {view}", f"DROP TABLE {table}", "VACUUM"]
        )

    def generate_transaction(self):
        return self.choose(["BEGIN", "BEGIN", "COMMIT", "ROLLBACK"])


class Reference:
    """A DuckDB database, and the log of the statements that produced its state."""

    def __init__(self):
        self.log, self.transaction_start = [], None
        self.truncate_log(0)

    def truncate_log(self, length):
        del self.log[length:]
        self.connection = duckdb_connection.connect(1)
        for statement in self.log:
            self.connection.execute(*statement)

    def execute(self, sql, parameters):
        """Return the rows of the statement, or its error."""
        if sql in ("BEGIN", "COMMIT", "ROLLBACK"):
            is_open = self.transaction_start is not None
            if (sql, is_open) in (("BEGIN", True), ("COMMIT", False)):
                return duckdb.TransactionException(sql)
            if sql == "ROLLBACK" and is_open:
                self.truncate_log(self.transaction_start)
            self.transaction_start = len(self.log) if sql == "BEGIN" else None
            return []
        try:
            rows = self.connection.execute(sql, parameters or None).fetchall()
        except duckdb.Error as error:
            if isinstance(error, duckdb.InternalException):
                self.truncate_log(len(self.log))
            return error
        self.log.append((sql, parameters or None))
        return rows

    def fails_without_pruning(self, sql, parameters):
        """Whether DuckDB accepts the statement only because it skips an expression that fails."""
        log_length = len(self.log)
        self.connection.execute("PRAGMA disable_optimizer")
        result = self.execute(sql.replace(DELETE_GUARD, "true"), parameters)
        self.truncate_log(log_length)
        return isinstance(result, DATA_DEPENDENT_ERRORS)

    def list_columns(self):
        tables = {}
        query = "FROM duckdb_columns() JOIN duckdb_tables() USING (table_name)"
        query += " SELECT table_name, column_name, data_type"
        for table, name, type_name in self.connection.execute(f"{query} ORDER BY ALL").fetchall():
            if name != "id":
                tables.setdefault(table, []).append(Column(name, *TYPES[type_name]))
        return tables


def compare_relations(db, reference, rowids):
    """Return the first difference between the tables and views of both. `rowids` has each row's first rowid."""
    names = [name for (name,) in reference.connection.execute("SHOW TABLES").fetchall()]
    if sorted(names) != sorted(db.tables + db.views):
        return f"relations {db.tables + db.views}, not {names}"
    for name in names:
        query = f"FROM {quote_identifier(name)}"
        try:
            expected = reference.connection.sql(query).to_arrow_table()
        except duckdb.Error:
            continue  # A view of a column that was dropped or altered.
        if difference := describe_difference(db.sql(query).arrow(), expected):
            return f"{name}: {difference}"
        if name in db.tables:
            for row_id, rowid in db.sql(f"SELECT id, rowid {query}"):
                if rowids.setdefault(row_id, rowid) != rowid:
                    return f"{name}: rowid {rowid}, not {rowids[row_id]}"
    return None


def find_write_difference(seed, counts, path=None):
    """Return the first difference for one seed, or None. Count the kinds of statement in `counts`."""
    rng, reference, ids, rowids = Random(seed), Reference(), iter(range(10**6)), {}
    with ptreedb.connect(path, threads=1) as db:
        for _ in range(STATEMENTS_PER_SEED):
            sql, parameters = WriteGenerator(rng, reference.list_columns(), ids).generate_statement()
            try:
                actual = db.sql(sql, parameters).fetchall()
            except ptreedb.Error as error:
                actual = error
            expected = reference.execute(sql, parameters)
            kind, difference = " ".join(sql.split()[:1]), None
            if isinstance(actual, Exception) and isinstance(expected, Exception):
                kind = "rejected by both"
            elif isinstance(actual, Exception):
                # DuckDB does not cast a default until it is used.
                is_invalid_default = kind in ("CREATE", "ALTER") and "cannot hold" in str(actual)
                reference.truncate_log(len(reference.log) - 1)
                is_intended = is_invalid_default or ROUNDING_ERROR.search(str(actual))
                if not is_intended and reference.fails_without_pruning(sql, parameters):
                    kind = "data-dependent error only in ptreedb"
                else:
                    kind, difference = "rejected only by ptreedb", None if is_intended else str(actual)
            elif isinstance(expected, DATA_DEPENDENT_ERRORS) and kind != "INSERT":
                counts["data-dependent error only in DuckDB"] += 1
                return None  # The two databases have diverged.
            elif isinstance(expected, Exception) or (actual and actual != expected):
                difference = f"{actual}, not {expected}"
            counts[kind] += 1
            # Reading flushes the rows that a transaction has buffered, so some statements are not followed by it.
            if difference := difference or (rng.random() < 0.7 and compare_relations(db, reference, rowids)):
                return f"seed {seed}: {sql} {parameters or ''}\n    gave {difference}"
        return compare_relations(db, reference, rowids)


if __name__ == "__main__":
    statement_counts = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        if message := find_write_difference(seed, statement_counts):
            statement_counts["DIFFERENT"] += 1
            print(message, flush=True)
    print(dict(statement_counts.most_common()))
    sys.exit(statement_counts["DIFFERENT"] > 0)
