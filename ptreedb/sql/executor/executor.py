"""Execute a plan: register its inputs as Arrow views on a new DuckDB cursor, and run its SQL text.

Tables and files are streamed, which bounds memory and lets a LIMIT stop the scan early.
"""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import is_mapped, stream_batches, to_numpy
from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.errors import Error, QueryError
from ptreedb.ingest import open_source
from ptreedb.ingest.source import Source as OpenSource
from ptreedb.output.formatting import normalize_time_zone
from ptreedb.planes.types import HUGEINT
from ptreedb.ptree import PTree
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.errors import translate_binder_errors
from ptreedb.sql.executor.aggregate import compute_aggregate_table
from ptreedb.sql.executor.scan import (
    add_cardinality_estimate,
    build_scan_schema,
    copy_with_rowids,
    read_scan_batches,
    select_top_rows,
)
from ptreedb.sql.logical_types import annotate_schema, cast_logical_types, copy_logical_types
from ptreedb.sql.parser.table_references import find_references
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import (
    ROWID_COLUMN,
    AggregateScan,
    Mask,
    MaterializedCte,
    Plan,
    PlanInput,
    PlanNode,
    Projection,
    Scan,
    SourceScan,
    TableArgument,
    TableFunctionScan,
)
from ptreedb.sql.planner.planner import plan_view
from ptreedb.sql.planner.predicates import NO_FILTER, evaluate_condition
from ptreedb.sql.result import StatementResult
from ptreedb.sql.table_functions import FunctionCall, plan_index_name
from ptreedb.storage import Snapshot, Store, create_temporary_snapshot, is_database

POSITION_FIELD = "#position"

type Binder = Callable[[duckdb_connection.Connection, TokenizedSql], duckdb_connection.Relation]


@dataclass
class NodeProfile:
    """The statistics of one plan node for EXPLAIN ANALYZE. `seconds` includes the child nodes."""

    seconds: float = 0.0
    counters: Counter[str] = field(default_factory=Counter)


@dataclass
class BatchStream:
    """A lazy stream of record batches that DuckDB may scan any number of times."""

    schema: pa.Schema
    iterate_batches: Callable[[], Iterable[pa.RecordBatch]]
    rows: PTree | None = None

    def to_reader(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.schema, self.iterate_batches())

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_reader().__arrow_c_stream__()


class DuckDBTable(NamedTuple):
    """A DuckDB table that is visible to every cursor of an execution."""

    name: str
    schema: pa.Schema


def execute_query(plan: Plan, context: StatementContext) -> StatementResult:
    with QueryExecution(context) as execution:
        table = execution.fetch_table(plan)
    return execution.build_result(table)


def read_view(name: str, context: StatementContext) -> tuple[Snapshot, list[str]]:
    """Return the rows of the view `name`, and the notes of its query."""
    with QueryExecution(context) as execution:
        snapshot = execution.read_table(plan_view(name, context))
    return snapshot, execution.notes


def bind_plan(plan: Plan, context: StatementContext) -> None:
    """Check the names and types of `plan` without executing it, if all of its inputs are table scans.

    The columns of any other input are unknown until it has run.
    """
    if len(plan.get_table_scans()) == len(plan.inputs):
        with QueryExecution(context) as execution, execution.open_cursor(plan, binds_only=True) as cursor:
            context.bind(cursor, plan.text)


class QueryExecution(ExitStack):
    """The resources of one statement. Exiting closes its cursors and sources and completes `notes`.

    With `guards_positions`, a table function's `rowid` that is only a row position has a STRUCT type with the
    field `POSITION_FIELD`. DuckDB then rejects its comparison with a table's rowid, through any alias or
    subquery.
    """

    def __init__(
        self, context: StatementContext, is_analyzing: bool = False, guards_positions: bool = False
    ) -> None:
        super().__init__()
        self._guards_positions = guards_positions
        self.context, self._is_analyzing = context, is_analyzing
        self.notes: list[str] = []
        self.source_schemas: list[pa.Schema] = []  # Of the files and databases that were opened.
        self.unparsed_names: list[str] = []  # The columns in which those keep unparsed cells.
        self._key_columns: list[str] = []
        self._outliers_calls: list[FunctionCall] = []
        self.profiles: defaultdict[PlanNode, NodeProfile] = defaultdict(NodeProfile)
        self._index_names: dict[TableFunctionScan, str | None] = {}
        self._materialized_ctes: dict[MaterializedCte, DuckDBTable] = {}
        self._stream_error: BaseException | None = None
        self.push(self._raise_stream_error)

    def build_result(self, table: pa.Table) -> StatementResult:
        """Return `table` with the notes and metadata of the execution. Call it after exiting."""
        key_columns = [name for name in self._key_columns if name in table.column_names]
        outliers_call = self._outliers_calls[0] if len(self._outliers_calls) == 1 else None
        return StatementResult(table, self.notes, key_columns, outliers_call)

    def find_index_name(self, call: TableFunctionScan) -> str | None:
        """Return the stored index that `call` used or, if nothing was executed, the one that it would try."""
        if self._is_analyzing:
            return self._index_names.get(call)
        mask = call.argument if isinstance(call.argument, Mask) else None
        inputs = [mask.rows if mask else call.argument, *call.options.values(), *call.table_options.values()]
        if call.function.name != "outliers" or any(isinstance(each, Plan | Projection) for each in inputs):
            return None
        snapshot = self._resolve_table(call.argument, ())
        tables = {name: self._resolve_table(table, ()) for name, table in call.table_options.items()}
        if not tables.get("reference", snapshot).indexes or "reference_table" in call.options:
            return None
        options = {
            **self._evaluate_options(call.options),
            **tables,
            "where": mask and self._evaluate_mask(mask),
        }
        return plan_index_name(FunctionCall(snapshot, options, self.context.workers, None, call.limit))

    def fetch_table(self, plan: Plan) -> pa.Table:
        """Execute `plan` and return all of its rows."""
        with self._profile_node(plan) as counters:
            if plan.is_direct:
                [(_, source)] = plan.inputs.items()
                rows = (
                    self._compute_aggregates(source, plan.schema)
                    if isinstance(source, AggregateScan)
                    else self._execute_input(source)
                )
                table = rows.to_reader().read_all() if isinstance(rows, BatchStream) else rows
            else:
                with self.open_cursor(plan) as cursor:
                    table = duckdb_connection.fetch_table(cursor, self.context.bind(cursor, plan.text))
            counters["rows"] += table.num_rows
        return table

    def read_table(self, table: TableArgument) -> Snapshot:
        """Return the rows of `table`. A mask copies none."""
        snapshot = self._resolve_table(table, ())
        if not isinstance(table, Mask):
            return snapshot
        return snapshot.select_rows(snapshot.rows.resolve_row_filter(self._evaluate_mask(table)))

    def fetch_scalar(self, plan: Plan) -> Any:
        """Execute `plan`, which returns one row and one column, and return that value."""
        column = normalize_time_zone(self.fetch_table(plan).column(0))
        value = column[0].as_py()
        return int(value) if column.type == HUGEINT and value is not None else value

    def stream_batches(self, plan: Plan, bind: Binder | None = None) -> pa.RecordBatchReader:
        """Execute `plan` and stream its rows, with duplicate column names made unique.

        `bind` replaces `StatementContext.bind`. It is called after the inputs have been opened.
        """
        if plan.is_direct and plan.schema is None:
            return self._open_input(*plan.inputs.values()).to_reader()
        with self._profile_node(plan), self.open_cursor(plan) as cursor:
            relation = (bind or self.context.bind)(cursor, plan.text).select("*")
            reader = duckdb_connection.stream_relation(cursor, relation)
        return pa.RecordBatchReader.from_batches(annotate_schema(reader.schema, relation), reader)

    @contextmanager
    def open_cursor(self, plan: Plan, binds_only: bool = False) -> Iterator[duckdb_connection.Connection]:
        """Yield a cursor with the inputs of `plan` registered. It stays open until the execution exits."""
        table_names = [
            fold_identifier(reference.parts[-1])
            for reference in find_references(plan.text, set())
            if not reference.definition
        ]
        views = {name: self._open_input(source) for name, source in plan.inputs.items()}
        cursor = self.enter_context(closing(self.context.duckdb.create_cursor()))
        with translate_binder_errors(plan, {name: view.schema for name, view in views.items()}, self.context):
            for name, view in views.items():
                source = plan.inputs[name]
                if isinstance(view, DuckDBTable):
                    hides_rowid = ROWID_COLUMN in view.schema.names and not name.endswith(ROWID_COLUMN)
                    columns = f'* EXCLUDE ("{ROWID_COLUMN}")' if hides_rowid else "*"
                    query = f"SELECT {columns} FROM {view.name}"
                    cursor.execute(f"CREATE TEMP VIEW {quote_identifier(name)} AS {query}")
                    continue
                rows = view
                if isinstance(source, Scan) and not binds_only:
                    if source.is_rowid_hidden:
                        copy_with_rowids(cursor, name, view.to_reader().read_all())
                        continue
                    if len(table_names) > 1 and fold_identifier(name) in table_names:
                        rows = add_cardinality_estimate(cursor, view, view.rows.root_count)
                cursor.register(name, cast_logical_types(cursor, rows, view.schema))
            yield cursor

    def _open_input(self, source: PlanInput) -> Any:
        """Return `_execute_input(source)`, as a stream if the table has been spilled to a file."""
        rows = self._execute_input(source)
        is_spilled = isinstance(rows, pa.Table) and is_mapped(rows)
        return BatchStream(rows.schema, lambda: stream_batches(rows)) if is_spilled else rows

    def _execute_input(self, source: PlanInput) -> Any:
        """Return the rows of `source` as an Arrow table, a BatchStream or a DuckDBTable."""
        match source:
            case Scan():
                return self._open_scan(source)
            case SourceScan():
                return self._open_source(source)
            case TableFunctionScan():
                return self._call_function(source)
            case AggregateScan():
                return self._compute_aggregates(source, None)
            case MaterializedCte():
                return self._materialized_ctes.get(source) or self._materialized_ctes.setdefault(
                    source, self._materialize_cte(source.plan)
                )

    def _materialize_cte(self, plan: Plan) -> DuckDBTable:
        """Store the rows of `plan` in DuckDB, which preserves their types and order and can spill."""
        name = f"memory.main.with_{uuid.uuid4().hex}"
        with self._profile_node(plan), self.open_cursor(plan) as cursor:
            self.callback(cursor.execute, f"DROP TABLE IF EXISTS {name}")
            statement, parameters = (
                f"CREATE TABLE {name} AS {plan.text.sql}",
                self.context.select_parameters(plan.text),
            )
            duckdb_connection.run_interruptibly(cursor, lambda: cursor.execute(statement, parameters))
            return DuckDBTable(
                name, duckdb_connection.fetch_table(cursor, cursor.sql(f"FROM {name} LIMIT 0")).schema
            )

    def _open_scan(self, scan: Scan) -> BatchStream:
        snapshot = self.context.get_snapshot(scan.table)
        with self._profile_node(scan):
            rows = evaluate_condition(scan.filter, snapshot, self.context)
            rows = select_top_rows(snapshot, scan.top, rows) if scan.top else rows
        self._count_pruned(scan, snapshot, rows)
        schema = build_scan_schema(snapshot, scan)
        return BatchStream(
            schema, lambda: self._profile_stream(scan, read_scan_batches(snapshot, scan, rows)), rows
        )

    def _open_source(self, source: SourceScan) -> BatchStream:
        location, options = self._evaluate_option(source.location), self._evaluate_options(source.options)
        open_reader = partial(
            open_source, location, self.context.workers, like=source.target_schema, **options
        )
        first_reader = self.enter_context(open_reader())
        self.callback(lambda: self.notes.extend(first_reader.notes))
        self.source_schemas.append(first_reader.batches.schema)
        self.unparsed_names += first_reader.new_columns
        unread_batches = [first_reader.batches]

        def iterate_batches() -> Iterator[pa.RecordBatch]:
            if unread_batches:
                yield from unread_batches.pop()
            else:
                with open_reader() as reader:
                    yield from reader.batches

        return BatchStream(
            first_reader.batches.schema, lambda: self._profile_stream(source, iterate_batches())
        )

    def _call_function(self, call: TableFunctionScan) -> pa.Table:
        with self._profile_node(call) as counters:
            options, workers = self._evaluate_options(call.options), self.context.workers
            required_columns = call.function.validate_options(options).get("columns") or ()
            snapshot = self._resolve_table(call.argument, required_columns)
            if isinstance(call.argument, Mask):
                options["where"] = self._evaluate_mask(call.argument)
            options |= {
                name: self._resolve_table(table, required_columns)
                for name, table in call.table_options.items()
            }
            if isinstance(reference := call.table_options.get("reference"), Mask):
                options["reference"] = self.read_table(reference)
            if (name := options.pop("reference_table", None)) is not None:
                options["reference"] = self._open_external_table(options["reference"], name, required_columns)
            arguments = FunctionCall(snapshot, options, workers, call.referenced_names, call.limit)
            result = call.function.execute(arguments)
            counters.update({**result.counters, "rows returned": result.table.num_rows})
        if call.function.name == "outliers":
            self._outliers_calls.append(arguments)
        self._index_names[call] = result.index_name
        self.notes += result.notes
        self._key_columns += result.key_columns
        table = copy_logical_types(snapshot.schema, result.table)
        if self._guards_positions and isinstance(call.argument, Plan) and "rowid" in table.column_names:
            positions = pa.StructArray.from_arrays([table["rowid"].combine_chunks()], [POSITION_FIELD])
            return table.set_column(table.column_names.index("rowid"), "rowid", positions)
        return table

    def _evaluate_mask(self, mask: Mask) -> PTree | None:
        """Return the rows of `mask`; None if it has no filter."""
        snapshot = self.context.get_snapshot(mask.table)
        with self._profile_node(mask) as counters:
            if isinstance(mask.rows, Plan):
                rowids = self.fetch_table(mask.rows).column(0).combine_chunks()
                rows = PTree.from_rowids(snapshot.layout, to_numpy(rowids, np.int64))
            else:
                rows = evaluate_condition(mask.rows, snapshot, self.context)
            self._count_pruned(mask, snapshot, rows)
            counters["rows"] += rows.root_count
        return None if mask.rows == NO_FILTER else rows

    def _resolve_table(self, table: TableArgument, required_columns: Iterable[str]) -> Snapshot:
        """Return a function's table argument, with the unsupported columns outside `required_columns` as text."""
        if isinstance(table, str):
            return self.context.get_snapshot(table)
        if isinstance(table, Mask):
            return self.context.get_snapshot(table.table).select_columns(table.columns)
        batches = self.stream_batches(table.plan if isinstance(table, Projection) else table)
        storable = OpenSource(batches, self.notes).convert_unsupported_columns(required_columns)
        return create_temporary_snapshot(
            storable, self.context.workers, has_rowids=isinstance(table, Projection)
        )

    def _open_external_table(self, location: Any, name: str, required_columns: Iterable[str]) -> Snapshot:
        """Return table `name` of the database at `location`. Only a ptreedb database is read without a copy."""
        workers = self.context.workers
        if isinstance(location, str) and is_database(location):
            context = replace(self.context, store=Store(location, read_only=True, workers=workers))
            if not context.catalog.find_view(name):
                return context.get_snapshot(name)
            snapshot, notes = read_view(name, context)
            self.notes += notes
            return snapshot
        with open_source(location, workers, table=name) as source:
            snapshot = create_temporary_snapshot(
                source.convert_unsupported_columns(required_columns), workers
            )
        self.notes += source.notes
        return snapshot

    def _compute_aggregates(self, scan: AggregateScan, schema: pa.Schema | None) -> pa.Table:
        with self._profile_node(scan) as counters:
            snapshot = self.context.get_snapshot(scan.table)
            rows = evaluate_condition(scan.filter, snapshot, self.context)
            if scan.region and scan.region.function.select_rows:
                rows &= scan.region.function.select_rows(
                    snapshot, self._evaluate_options(scan.region.options)
                )
            table = compute_aggregate_table(scan, rows, self.context, schema)
            counters["rows"] += table.num_rows
            self._count_pruned(scan, snapshot, rows)
            snapshot.release_pages_if_large()
        return table

    def _count_pruned(self, node: PlanNode, snapshot: Snapshot, selected_rows: PTree) -> None:
        if self._is_analyzing:  # Counting costs an extra pass over the planes.
            self.profiles[node].counters["rows pruned"] += snapshot.row_count - selected_rows.root_count

    def _evaluate_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._evaluate_option(value) for name, value in options.items()}

    def _evaluate_option(self, value: Any) -> Any:
        if not isinstance(value, Plan):
            return value
        try:
            return self.fetch_scalar(value)
        except QueryError as error:
            if value.inputs:
                raise
            raise QueryError(
                f"{error} An option must be a constant or a list of names, such as [a, b]. "
                "Compute new columns in a subquery."
            ) from None

    @contextmanager
    def _profile_node(self, node: PlanNode) -> Iterator[Counter[str]]:
        profile, start_time = self.profiles[node], time.perf_counter()
        yield profile.counters
        profile.seconds += time.perf_counter() - start_time

    def _profile_stream(
        self, source: PlanInput, batches: Iterator[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        """Profile `batches` and record their exception, of which DuckDB propagates only the message."""
        try:
            while True:
                with self._profile_node(source) as counters:
                    batch = next(batches, None)
                if batch is None:
                    return
                counters["rows"] += batch.num_rows
                yield batch
        except (Exception, KeyboardInterrupt) as error:
            self._stream_error = self._stream_error or error
            raise

    def _raise_stream_error(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error | duckdb.Error) and self._stream_error and self._stream_error is not error:
            raise self._stream_error from None
