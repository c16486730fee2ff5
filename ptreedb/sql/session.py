"""Session: runs SQL scripts on one store. It is thread-safe."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import pyarrow as pa

from ptreedb.common.passwords import redact_passwords
from ptreedb.errors import Error, QueryError
from ptreedb.ptree import PTree
from ptreedb.runtime import duckdb_connection
from ptreedb.runtime.threads import ThreadPool
from ptreedb.sql.context import DuckDBInstance, StatementContext
from ptreedb.sql.executor.executor import execute_query, read_view
from ptreedb.sql.parser import ast, script
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan_cache import PlanCache
from ptreedb.sql.planner.planner import plan_query
from ptreedb.sql.result import StatementResult
from ptreedb.sql.schema import format_definitions, open_catalog_context
from ptreedb.sql.statements.casts import get_sql_types
from ptreedb.sql.statements.dispatch import execute_statement
from ptreedb.sql.statements.target import TargetQuery, select_matching_rows
from ptreedb.sql.statements.transaction import COMMIT_KEYWORDS, ROLLBACK_KEYWORDS
from ptreedb.sql.statements.utility import is_query
from ptreedb.storage import Snapshot, Store


class Session:
    def __init__(self, store: Store, workers: ThreadPool) -> None:
        self._store, self._workers = store, workers
        self._duckdb = DuckDBInstance(workers)
        self._plan_cache = PlanCache()

    def run(self, sql: str, parameters: script.Parameters = None) -> StatementResult:
        """Run a script. Return the result of its last statement, with the notes of all statements."""
        notes = []
        for result in self.run_each(sql, parameters):
            notes += result.notes
        result.notes = notes
        return result

    def run_each(self, sql: str, parameters: script.Parameters = None) -> Iterator[StatementResult]:
        """Yield the result of each statement. No statement runs if any has a syntax error."""
        if not isinstance(sql, str):
            raise QueryError(f"The SQL statement must be a str, not a {type(sql).__name__}.")
        named_parameters = script.normalize_parameters(parameters)
        with _translate_errors():
            result = self._plan_cache.execute_cached(sql, self._create_context(named_parameters))
        if result is not None:
            yield result
            return
        with _translate_errors(), closing(self._duckdb.create_cursor()) as cursor:
            statements = script.split_statements(sql, named_parameters, cursor)
        has_outer_transaction = self._store.in_transaction
        for index, text in enumerate(statements):
            try:
                result = self._execute(text, named_parameters, sql if len(statements) == 1 else None)
            except BaseException:
                # A script that begins and ends a transaction must not leave it open, holding the write lock.
                verbs = {statement.get_word(0) for statement in statements[index:]}
                owns_transaction = self._store.in_transaction and not has_outer_transaction
                if owns_transaction and verbs & (COMMIT_KEYWORDS | ROLLBACK_KEYWORDS):
                    self._store.rollback()
                raise
            has_outer_transaction &= self._store.in_transaction
            yield result

    def get_type_names(self, schema: pa.Schema) -> list[str]:
        """Return the SQL type of each field of `schema`."""
        fields = [field.with_name(str(index)) for index, field in enumerate(schema)]  # Names may repeat.
        with _translate_errors(), closing(self._duckdb.create_cursor()) as cursor:
            return list(map(str, get_sql_types(cursor, pa.schema(fields))))

    def format_schema(self, name: str | None = None) -> str:
        """Return the CREATE statement of the table or view `name`, or of all of them."""
        with _translate_errors():
            return format_definitions(name, self._create_context({}))

    def read_view(self, name: str) -> tuple[Snapshot, list[str]]:
        """Return the rows of the view `name`, and the notes of its query."""
        with _translate_errors():
            return read_view(name, self._create_context({}))

    def filter_rows(self, snapshot: Snapshot, condition: str) -> PTree:
        """Return the rows of `snapshot` for which the SQL expression `condition` is true."""
        with _translate_errors():
            with closing(self._duckdb.create_cursor()) as cursor:
                checked = script.parse_condition(condition, cursor)
            query = TargetQuery(snapshot, snapshot.name, [], f"WHERE {checked}", self._create_context({}))
            return select_matching_rows(query)[0]

    def close(self) -> None:
        self._duckdb.close()

    def _execute(
        self, text: TokenizedSql, parameters: dict[str, object], cache_key: str | None
    ) -> StatementResult:
        """Execute one statement. `cache_key` is the script's SQL, if this is its only statement."""
        context = self._create_context(parameters)
        with _translate_errors():
            if not is_query(text):
                if text.get_word(0) in ("set", "reset"):  # The time zone is part of cached result types.
                    self._plan_cache.clear()
                return execute_statement(text, context)
            if ast.reads_catalog(text) and not ast.names_tables_in_strings(text):
                with open_catalog_context(text, context) as catalog_context:
                    return execute_query(plan_query(text, catalog_context), catalog_context)
            plan = plan_query(text, context)
            result = execute_query(plan, context)
            if cache_key is not None:
                self._plan_cache.add_plan(cache_key, text, plan, context)
            return result

    def _create_context(self, parameters: dict[str, object]) -> StatementContext:
        return StatementContext(self._store, self._workers, self._duckdb, parameters)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        with duckdb_connection.translate_errors():
            yield
    except RecursionError:
        raise QueryError(script.NESTING_ERROR_MESSAGE) from None
    except (pa.ArrowException, UnicodeError) as error:
        cause = redact_passwords(duckdb_connection.format_error_message(str(error)))
        raise QueryError(f"A value or type cannot be converted: {cause} Cast it to another type.") from None
    except Error as error:
        raise type(error)(redact_passwords(str(error))) from None
