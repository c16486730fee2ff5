"""Carry the results of a file's type inference through CREATE TABLE AS and INSERT, as `Database.load` does.

DuckDB drops field metadata, so the load settings are attached again to the columns that a query passes unchanged.
The text of unparsed cells is stored with the columns that are computed from them, even if the query omits it.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

import duckdb
import pyarrow as pa
from sqlglot import exp

from ptreedb.common.identifiers import UNPARSED_SUFFIX, fold_identifier, quote_identifier
from ptreedb.errors import QueryError
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.executor.executor import QueryExecution
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import Plan
from ptreedb.sql.planner.aggregates import is_aggregate
from ptreedb.storage import Store, TableEntry, get_load_settings, with_load_settings


def restore_load_settings(
    batches: pa.RecordBatchReader, plan: Plan, source_schemas: Sequence[pa.Schema], names: Collection[str]
) -> pa.RecordBatchReader:
    """Attach the settings of the only source of `plan` to those of the columns `names` that it does not compute."""
    if len(plan.inputs) != 1 or len(source_schemas) != 1 or (query := ast.parse_query(plan.text)) is None:
        return batches
    aliases = [alias.alias for alias in query.find_all(exp.Alias)]
    aliases += [column.name for alias in query.find_all(exp.TableAlias) for column in alias.columns]
    keys = set(map(fold_identifier, names)) - set(map(fold_identifier, aliases))
    settings = {fold_identifier(field.name): get_load_settings(field) for field in source_schemas[0]}
    settings = {key: settings[key] for key in keys if settings.get(key)}
    schema = pa.schema(
        with_load_settings(field, settings[key])
        if (key := fold_identifier(field.name)) in settings
        else field
        for field in batches.schema
    )
    return pa.RecordBatchReader.from_batches(
        schema, (pa.RecordBatch.from_arrays(batch.columns, schema=schema) for batch in batches)
    )


def keep_unparsed_cells(
    cursor: duckdb_connection.Connection,
    text: TokenizedSql,
    rows: duckdb_connection.Relation,
    targets: Sequence[str],
    execution: QueryExecution,
) -> duckdb_connection.Relation:
    """Return `rows`, the bound query `text`, with `<target>_unparsed` appended for each of `targets` that needs it.

    Raise QueryError if the query cannot be extended. A query that mentions an unparsed column is left as it is.
    """
    mentioned = text.names | set(map(fold_identifier, rows.columns))
    omitted = {
        fold_identifier(name).removesuffix(UNPARSED_SUFFIX): name
        for name in execution.unparsed_names
        if fold_identifier(name) not in mentioned
    }
    if not omitted:
        return rows
    query = ast.parse_query(text)
    is_summary = query is not None and any(
        is_aggregate(function, execution.context) and not function.find_ancestor(exp.Window, exp.Where)
        for function in query.find_all(exp.Func)
    )
    lost = {} if is_summary else {key: name for key, name in omitted.items() if key in mentioned}
    execution.notes += [
        f"The query does not select {name!r}, so that text was not stored."
        for key, name in omitted.items()
        if key not in lost
    ]
    if not lost:
        return rows
    if _is_extensible(query, text, len(targets)):
        assert query is not None
        items = []
        for item, target in zip(query.expressions, targets, strict=True):
            keys = lost.keys() & {fold_identifier(column.name) for column in item.find_all(exp.Column)}
            if keys:
                names = ", ".join(quote_identifier(lost[key]) for key in sorted(keys))
                alias = quote_identifier(target + UNPARSED_SUFFIX)
                items.append(f", nullif(concat_ws('; ', {names}), '') AS {alias}")
        position = text.find_keyword({"from"})
        head = text.get_source(range(position)).removesuffix(",")
        extended = TokenizedSql(f"{head}{''.join(items)} {text.get_source_from(position)}")
        if items or len(list(query.find_all(exp.Select))) == 1:
            with suppress(duckdb.BinderException):  # A subquery has dropped the unparsed column.
                return execution.context.bind(cursor, extended)
    raise _make_lost_text_error(next(iter(lost.values())))


def require_unparsed_columns(text: TokenizedSql, execution: QueryExecution) -> None:
    """Raise QueryError if `text` mentions a column of a source, but not the one with its unparsed cells."""
    for name in execution.unparsed_names:
        key = fold_identifier(name)
        if key not in text.names and key.removesuffix(UNPARSED_SUFFIX) in text.names:
            raise _make_lost_text_error(name)


def _make_lost_text_error(name: str) -> QueryError:
    return QueryError(
        f"Some cells of column {name.removesuffix(UNPARSED_SUFFIX)!r} did not parse, and this statement would lose "
        f"their text. Also store {quote_identifier(name)}, or skip those rows: WHERE {quote_identifier(name)} IS NULL."
    )


def _is_extensible(query: exp.Expr | None, text: TokenizedSql, column_count: int) -> bool:
    """Whether `query` lists its columns before FROM, and returns the same rows with more columns."""
    return (
        isinstance(query, exp.Select)
        and ast.has_only_args(
            query, "expressions", "from_", "joins", "where", "qualify", "order", "limit", "offset", "with_"
        )
        and text.find_keyword({"select"}) < text.find_keyword({"from"})
        and len(query.expressions) == column_count
        and not any(item.is_star or item.find(exp.Columns) for item in query.expressions)
    )


def add_unparsed_columns(source_names: Sequence[str], table: TableEntry, store: Store) -> list[str]:
    """Return the trailing `source_names` that keep unparsed cells for `table`, and add those that it lacks."""
    keys = set(map(fold_identifier, table.schema.names))
    names: list[str] = []
    for name in reversed(source_names):
        key = fold_identifier(name)
        if not key.endswith(UNPARSED_SUFFIX) or key.removesuffix(UNPARSED_SUFFIX) not in keys:
            break
        names.insert(0, name)
    for name in names:
        if fold_identifier(name) not in keys:
            store.add_column(table.name, pa.field(name, pa.string()))
    return names
