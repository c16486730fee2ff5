"""COPY TO: write the rows of a query to a file, in the format of its extension."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ptreedb.common.identifiers import quote_identifier, quote_string
from ptreedb.errors import QueryError
from ptreedb.output.writers import save_table
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.executor.executor import QueryExecution, execute_query
from ptreedb.sql.parser.statement import Statement, parse_statement
from ptreedb.sql.parser.table_references import Scope, read_reference
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.planner.literals import UNRESOLVED, evaluate_token
from ptreedb.sql.planner.planner import plan_query
from ptreedb.sql.result import StatementResult, build_count_result

NATIVE_FORMATS = (".xlsx", ".arrow")  # DuckDB would have to download a writer.
TSV_SUFFIXES = (".tsv", ".tsv.gz", ".tsv.zst")  # DuckDB would write commas.
DELIMITER_OPTIONS = {"delimiter", "delim", "sep", "separator", "format"}


def execute_copy(text: TokenizedSql, context: StatementContext) -> StatementResult:
    to_index = text.find_keyword({"to", "from"})
    if text.get_word(to_index) != "to":
        raise QueryError("COPY FROM is not supported. Use INSERT INTO t BY NAME FROM 'file.csv'.")
    # The path and the options are DuckDB's own syntax, of which sqlglot parses only a part.
    statement = parse_statement(TokenizedSql(f"{text.get_source(range(to_index))} TO 'path'"))
    plan = plan_query(_build_query(statement), context)
    path, options_index = _read_path(text, to_index + 1, context)
    options = TokenizedSql(text.get_source_from(options_index))
    if path.lower().endswith(NATIVE_FORMATS):
        if options:
            raise QueryError(f"COPY to {Path(path).suffix} takes no options. Remove them.")
        result = execute_query(plan, context)
        save_table(result.table, path, escape_formulas=False)
        return build_count_result(len(result.table), result.notes)
    if path.lower().endswith(TSV_SUFFIXES) and not options.words & DELIMITER_OPTIONS:
        options = TokenizedSql(_add_tab_delimiter(options))
    with (
        _stage_output(path) as output_path,
        QueryExecution(context) as execution,
        execution.open_cursor(plan) as cursor,
    ):
        command = TokenizedSql(f"COPY ({plan.text.sql}) TO {quote_string(output_path)} {options.sql}")
        written = duckdb_connection.run_interruptibly(cursor, lambda: context.bind(cursor, command))
        table = duckdb_connection.fetch_table(cursor, written)
    return StatementResult(table, execution.notes)


def _build_query(statement: Statement) -> TokenizedSql:
    if statement.body:
        return TokenizedSql(statement.text.get_source(statement.body))
    columns = ", ".join(map(quote_identifier, statement.column_names or ())) or "*"
    return TokenizedSql(f"SELECT {columns} FROM {quote_identifier(statement.table_name)}")


def _read_path(text: TokenizedSql, start: int, context: StatementContext) -> tuple[str, int]:
    """Return the output path, which is a string, a name or an expression, and the index of the next token."""
    if text.tokens[start].kind in ("word", "quoted") and (name := read_reference(text, start, Scope())):
        path = "/dev/stdout" if text.get_word(start) == "stdout" else name.name
        return path, start + 2 * len(name.parts) - 1
    stop = text.closing_brackets.get(start, start) + 1
    value = evaluate_token(text.tokens[start].text, context)
    if value is UNRESOLVED:
        query = TokenizedSql(f"SELECT {text.get_source(range(start, stop))}")
        with QueryExecution(context) as execution:
            value = execution.fetch_scalar(plan_query(query, context))
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise QueryError(f"The path of COPY TO must be a string without NUL characters, not {value!r}.")
    return str(value), stop


@contextmanager
def _stage_output(path: str) -> Iterator[str]:
    """Yield the path for DuckDB to write. An existing file is replaced only after a complete write.

    DuckDB's own replacement overwrites `tmp_<name>` in the output directory, which may be a user's file.
    """
    try:
        target = Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 (Path raises for an unknown user.)
        if not target.is_file() or path == "/dev/stdout":
            yield path
            return
        with TemporaryDirectory(prefix=".ptreedb-", dir=target.parent) as directory:
            staged = Path(directory, Path(path).name)
            yield str(staged)
            shutil.copymode(target, staged)
            staged.replace(target)
    except OSError as error:
        raise QueryError(f"{path!r} cannot be written: {error.strerror}. Choose another path.") from None


def _add_tab_delimiter(options: TokenizedSql) -> str:
    bracket = int(options.get_word(0) == "with")
    if options.get_word(bracket) == "(":
        return f"(DELIMITER '\t', {options.get_source_from(bracket + 1)}"
    return f"{options.sql} DELIMITER '\t'"
