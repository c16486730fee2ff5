"""Translate DuckDB's unknown-name errors.

DuckDB sees only the tables and columns that a plan registers, so its own suggestions would omit valid names.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import make_unknown_name_error
from ptreedb.errors import QueryError
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.table_references import find_references
from ptreedb.sql.plan import Plan, Scan, TableFunctionScan
from ptreedb.sql.table_functions import FUNCTION_OPTIONS

UNKNOWN_TABLE = re.compile(r"Table with name (.*) does not exist!")
UNKNOWN_TABLE_FUNCTION = re.compile(
    r"Table Function with name (.*) does not exist!(?:\nDid you mean \"(?:.*\.)?(.*)\")?"
)
UNKNOWN_FUNCTION = re.compile(r"Function with name (.*) does not exist!")
UNKNOWN_COLUMN = re.compile(
    r'(?:Referenced column|does not have a column named|Column) "(.*?)"(?= not| was|$| does| in )', re.M
)
UNKNOWN_QUALIFIER = re.compile(
    r'"([^"]*)" (?:not found!\s+Candidate tables|does not have a column named "rowid")'
)
QUOTED_NAME = re.compile(r'"((?:[^"]|"")*)"')


@contextmanager
def translate_binder_errors(
    plan: Plan, schemas: Mapping[str, pa.Schema], context: StatementContext
) -> Iterator[None]:
    """Raise DuckDB's errors as QueryError. `schemas` has the schema of each input of `plan`."""
    with duckdb_connection.translate_errors():
        try:
            yield
        except (duckdb.CatalogException, duckdb.BinderException) as error:
            raise (
                _make_name_error(str(error).partition("\n\nLINE")[0], plan, schemas, context) or error
            ) from None


def _make_name_error(
    message: str, plan: Plan, schemas: Mapping[str, pa.Schema], context: StatementContext
) -> QueryError | None:
    if (match := UNKNOWN_FUNCTION.search(message)) and fold_identifier(match[1]) in FUNCTION_OPTIONS:
        return QueryError(
            f"{match[1]} is a table function and takes no schema prefix. Write FROM {match[1]}(...)."
        )
    if match := UNKNOWN_TABLE_FUNCTION.search(message):
        return make_unknown_name_error(
            "table function", match[1], [*FUNCTION_OPTIONS, *filter(None, [match[2]])]
        )
    if match := UNKNOWN_TABLE.search(message):
        clauses = [
            clause for reference in find_references(plan.text, set()) for clause in reference.scope.clauses
        ]
        names = (
            {cte.name: cte.name for clause in clauses for cte in clause.definitions}
            | context.get_table_names()
            | {key: view.name for key, view in context.catalog.views.items()}
        )
        return (
            None
            if fold_identifier(match[1]) in names
            else make_unknown_name_error("table", match[1], names.values())
        )
    if (match := UNKNOWN_QUALIFIER.search(message)) and f'"{match[1]}".rowid' in plan.text.sql:
        return QueryError(
            f"{match[1]!r} has no column 'rowid'. A view has it only if it selects it: SELECT rowid, * FROM t."
        )
    if match := UNKNOWN_COLUMN.search(message):
        table_names = [
            node.table if isinstance(node, Scan) else node.argument
            for node in plan.inputs.values()
            if isinstance(node, Scan | TableFunctionScan)
        ]
        all_schemas = [
            *(context.get_snapshot(name).schema for name in table_names if isinstance(name, str)),
            *schemas.values(),
        ]
        columns = [name for schema in all_schemas for name in schema.names]
        columns += QUOTED_NAME.findall(message.partition("Candidate bindings:")[2])
        names = {fold_identifier(name): name for name in columns if not name.startswith("#")}
        if fold_identifier(match[1]) == "why" and "why" not in names and plan.get_function_scans():
            return QueryError(
                "Unknown column 'why'. outliers() returns it only with top, top_per or threshold."
            )
        return (
            None
            if fold_identifier(match[1]) in names
            else make_unknown_name_error("column", match[1], names.values())
        )
    return None
