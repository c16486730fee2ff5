"""Differential test: run generated statements in ptreedb and in DuckDB on the same rows, and compare the results.

    python -m tests.sql.differential FIRST_SEED LAST_SEED

Each seed generates two tables and 250 statements. Every difference is printed with its execution route.
"""

import math
import sys
from collections import Counter
from random import Random

import duckdb
import pyarrow as pa

import ptreedb
from ptreedb.common.identifiers import quote_identifier
from ptreedb.ptree import PTree
from ptreedb.runtime import duckdb_connection
from ptreedb.runtime.threads import ThreadPool
from ptreedb.sql import Session, session
from ptreedb.sql.plan import AggregateScan
from ptreedb.storage import Store
from tests.sql.generator import StatementGenerator
from tests.sql.tables import generate_table

STATEMENTS_PER_SEED = 250
TIME_ZONES = ["UTC", "Europe/Oslo", "America/St_Johns"]

# These depend on which rows an expression is evaluated on, which SQL does not specify.
DATA_DEPENDENT_ERRORS = (duckdb.ConversionException, duckdb.OutOfRangeException)


def load_table(name, table, rng, store, reference):
    """Store `table` in several segments with some rows deleted, and load the same rows into `reference`."""
    splits = sorted(rng.randint(0, len(table)) for _ in range(rng.choice([0, 1, 3])))
    first, *rest = [
        table.slice(start, stop - start)
        for start, stop in zip([0, *splits], [*splits, len(table)], strict=True)
    ]
    store.create_table(name, first.to_reader())
    for part in rest:
        store.append_rows(name, part.to_reader())
    reference.register("source_rows", table)
    reference.execute(f"CREATE TABLE {quote_identifier(name)} AS FROM source_rows; DROP VIEW source_rows")
    if len(table) > 5 and "rowid" not in table.column_names and rng.random() < 0.3:
        deleted_rowids = rng.sample(range(len(table)), len(table) // 4)
        store.delete_rows(name, PTree.from_rowids(store.get_snapshot(name).layout, deleted_rowids))
        reference.execute(f"DELETE FROM {quote_identifier(name)} WHERE rowid IN {deleted_rowids}")
        if rng.random() < 0.5:
            store.vacuum(name)


def to_row_tuples(table):
    """Return the rows as tuples, with temporal values as integers to preserve nanoseconds."""
    columns = [
        column.cast(f"int{column.type.bit_width}")
        if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type)
        else column
        for column in table.columns
    ]
    return list(zip(*(column.to_pylist() for column in columns), strict=True))


def is_close(actual, expected):
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=1e-9, abs_tol=1e-11) or (
            math.isnan(actual) and math.isnan(expected)
        )
    return actual == expected


def get_sort_key(row):
    return [f"{round(value, 9) + 0.0:.7g}" if isinstance(value, float) else repr(value) for value in row]


def describe_difference(actual, expected, is_ordered=False):
    """Return a description of the first difference between two Arrow tables, or None."""
    if actual.schema.names != expected.schema.names or actual.schema.types != expected.schema.types:
        return f"columns {list(actual.schema)}, not {list(expected.schema)}"
    actual_rows, expected_rows = (
        rows if is_ordered else sorted(rows, key=get_sort_key)
        for rows in map(to_row_tuples, (actual, expected))
    )
    if len(actual_rows) != len(expected_rows):
        return f"{len(actual_rows)} rows, not {len(expected_rows)}"
    mismatches = (
        f"{actual_row}, not {expected_row}"
        for actual_row, expected_row in zip(actual_rows, expected_rows, strict=True)
        if not all(map(is_close, actual_row, expected_row, strict=True))
    )
    return next(mismatches, None)


class PlanRecorder:
    """Records the execution route of the last statement."""

    def __enter__(self):
        self.plan, self._plan_query = None, session.plan_query
        session.plan_query = self._record_plan
        return self

    def __exit__(self, *_):
        session.plan_query = self._plan_query

    def _record_plan(self, text, context):
        self.plan = self._plan_query(text, context)
        return self.plan

    def pop_route(self):
        plan, self.plan = self.plan, None
        if plan is None:
            return "root counts, cached plan"
        if any(isinstance(source, AggregateScan) for source in plan.inputs.values()):
            return "root counts" if plan.is_direct else "root counts, then DuckDB"
        return (
            "P-tree filter, then DuckDB"
            if any(scan.filter for scan in plan.get_table_scans().values())
            else "DuckDB"
        )


def run_reference(reference, sql, parameters, commits=False):
    reference.begin()
    try:
        if is_write(sql):
            return pa.table({"Count": reference.execute(sql, parameters or None).fetchone()})
        return duckdb_connection.fetch_table(reference, reference.sql(sql, params=parameters or None))
    except duckdb.Error as error:
        commits = False
        return error
    finally:
        reference.commit() if commits else reference.rollback()


def is_write(sql):
    return sql.startswith(("INSERT", "DELETE"))


def fails_without_statistics(reference, tables, sql, parameters):
    """Whether DuckDB also raises a data-dependent error when it cannot prune by statistics."""
    with reference.cursor() as on_arrow:
        for name in tables:
            on_arrow.register(name, reference.table(quote_identifier(name)).to_arrow_table())
        results = [run_reference(on_arrow, sql, parameters)]
    reference.execute("PRAGMA disable_optimizer")  # Arrow views have no rowid and are read-only.
    results.append(run_reference(reference, sql, parameters))
    reference.execute("PRAGMA enable_optimizer")
    return any(isinstance(result, DATA_DEPENDENT_ERRORS) for result in results)


def find_differences(seed, routes):
    """Yield the differences for one seed, and count the execution route of each statement in `routes`."""
    rng, workers = Random(seed), ThreadPool(1)
    store, reference, tables = Store(workers=workers), duckdb_connection.connect(1), {}
    for name in ("t", "Big Orders"):
        tables[name], table = generate_table(rng)
        load_table(name, table, rng, store, reference)
    sql_session = Session(store, workers)
    zone = f"SET TimeZone = '{rng.choice(TIME_ZONES)}'"
    reference.execute(zone)
    sql_session.run(zone)
    with PlanRecorder() as plans:
        structure_seed = rng.random()
        for _ in range(STATEMENTS_PER_SEED):
            structure_seed = structure_seed if rng.random() < 0.3 else rng.random()
            generator = StatementGenerator(Random(structure_seed), rng, tables)
            sql, parameters = generator.generate_statement()
            try:
                actual = sql_session.run(sql, parameters).table
            except ptreedb.Error as error:
                actual = error
            expected = run_reference(reference, sql, parameters, commits=not isinstance(actual, Exception))
            route, planned = None, plans.pop_route()
            if isinstance(expected, Exception) and isinstance(actual, Exception):
                route, difference = "refused by both", None
            elif isinstance(expected, duckdb.InternalException):
                route, difference = "DuckDB internal error", None
            elif isinstance(expected, Exception):
                route = "data-dependent error only in DuckDB"
                difference = None if isinstance(expected, DATA_DEPENDENT_ERRORS) else f"rows, not {expected}"
            elif isinstance(actual, Exception):
                route = "data-dependent error only in ptreedb"
                difference = (
                    None if fails_without_statistics(reference, tables, sql, parameters) else str(actual)
                )
            else:
                difference = describe_difference(actual, expected, generator.is_ordered)
            routes[route or ("INSERT or DELETE" if is_write(sql) else planned)] += 1
            if difference:
                yield f"seed {seed}, {planned}: {sql} {parameters or ''}\n    gave {difference}"
            if is_write(sql) and isinstance(expected, Exception) and not isinstance(actual, Exception):
                break  # The two sides no longer hold the same rows.
    sql_session.close()


if __name__ == "__main__":
    route_counts = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        for message in find_differences(seed, route_counts):
            route_counts["DIFFERENT"] += 1
            print(message, flush=True)
    print(dict(route_counts.most_common()))
    sys.exit(route_counts["DIFFERENT"] > 0)
