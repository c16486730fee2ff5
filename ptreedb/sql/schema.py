"""The tables and views of a database as CREATE statements, and as DuckDB's system catalog."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import duckdb

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.common.messages import make_unknown_name_error
from ptreedb.sql.context import DuckDBInstance, StatementContext
from ptreedb.sql.parser.table_references import find_references
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.planner.views import expand_views
from ptreedb.sql.statements.casts import get_column_types


def format_definitions(name: str | None, context: StatementContext) -> str:
    """Return the statement that defines the table or view `name`; with None, those of all tables and views."""
    definitions = _format_each_definition(context)
    if name is None:
        return "\n".join(definitions.values())
    if not isinstance(name, str) or fold_identifier(name) not in definitions:
        catalog = context.catalog
        raise make_unknown_name_error("table", name, catalog.list_tables() + catalog.list_views())
    return definitions[fold_identifier(name)]


@contextmanager
def open_catalog_context(query: TokenizedSql, context: StatementContext) -> Iterator[StatementContext]:
    """Yield a context whose DuckDB defines the tables and views, except the tables whose rows `query` reads."""
    catalog, expanded = context.catalog, expand_views(query, context)
    scanned_keys = catalog.tables.keys() & {
        fold_identifier(expanded.tokens[position].name or "")
        for reference in find_references(expanded, set())
        if not reference.name.lower().startswith("pragma_")
        for position in reference.span
    }
    with closing(DuckDBInstance(context.workers, has_definitions=True)) as instance:
        instance.time_zone = context.duckdb.time_zone
        with closing(instance.create_cursor()) as cursor:
            for key, definition in _format_each_definition(context, marks_temporary=False).items():
                if view := catalog.views.get(key):
                    try:
                        cursor.execute(definition)
                    except duckdb.Error:  # Its columns are unknown until it runs, as with `outliers`.
                        name = quote_identifier(view.name)
                        cursor.execute(f"CREATE VIEW {name} WITH (defer_binding) AS FROM {name}")
                elif key not in scanned_keys:
                    cursor.execute(definition)
        catalog_context = replace(context, duckdb=instance)
        catalog_context.catalog = catalog
        yield catalog_context


def _format_each_definition(context: StatementContext, marks_temporary: bool = True) -> dict[str, str]:
    """Return the CREATE statement of each table and then of each view, by folded name."""
    catalog, statements = context.catalog, {}
    with closing(context.duckdb.create_cursor()) as cursor:
        keywords = {
            keyword
            for (keyword,) in cursor.execute(
                "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category != 'unreserved'"
            ).fetchall()
        }

        def format_name(identifier: str) -> str:
            is_plain = (
                identifier.isascii() and identifier.isidentifier() and identifier.lower() not in keywords
            )
            return identifier if is_plain else quote_identifier(identifier)

        for key in [*catalog.tables, *catalog.views]:
            create = "CREATE TEMP" if marks_temporary and catalog.is_temporary(key) else "CREATE"
            if view := catalog.views.get(key):
                statements[key] = f"{create} VIEW {format_name(view.name)} AS {view.sql};"
                continue
            table, lines = catalog.tables[key], []
            for column, sql_type in zip(table.columns, get_column_types(cursor, table), strict=True):
                default = "" if column.default is None else f" DEFAULT {column.default}"
                lines.append(f"    {format_name(column.name)} {sql_type}{default}")
            statements[key] = f"{create} TABLE {format_name(table.name)} (\n{',\n'.join(lines)}\n);"
    return statements
