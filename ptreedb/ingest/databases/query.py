"""Build the SELECT statement for the option `table` or `query`, and fetch its rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ptreedb.common.messages import format_list, make_unknown_name_error
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext

CELLS_PER_BATCH = 1 << 17


class CatalogEntry(NamedTuple):
    """A table or view in a catalog. `is_visible` is true if its unqualified name resolves to it."""

    schema: str
    name: str
    is_visible: bool


def build_select_statement(
    context: LoadContext, list_tables: Callable[[], Iterable[tuple]], quote: str = '"'
) -> str:
    """Return a statement that is valid as a subquery. `list_tables` returns the fields of each CatalogEntry."""
    table_name, query = context.options["table"], context.options["query"]
    if query is not None:
        if table_name is not None:
            raise LoadError("Set the option table or the option query, not both.")
        return query.rstrip("; \t\r\n") + "\n"  # It may end in a comment.
    table = _find_table(table_name, sorted(map(CatalogEntry._make, list_tables())))
    names = (quote + name.replace(quote, quote * 2) + quote for name in (table.schema, table.name))
    return f"SELECT * FROM {'.'.join(names)}"


def fetch_column_batches(cursor: Any) -> Iterator[list[tuple]]:
    """Yield the rows of a DB-API cursor in batches of columns. An empty result yields one empty batch."""
    column_count = len(cursor.description)
    batch_rows = CELLS_PER_BATCH // column_count
    yield list(zip(*cursor.fetchmany(batch_rows), strict=True)) or [()] * column_count
    while rows := cursor.fetchmany(batch_rows):
        yield list(zip(*rows, strict=True))


def _find_table(table_name: str | None, tables: list[CatalogEntry]) -> CatalogEntry:
    qualified = {f"{table.schema}.{table.name}": table for table in tables}
    by_display_name = {table.name if table.is_visible else name: table for name, table in qualified.items()}
    if table_name is None:
        if len(tables) == 1:
            return tables[0]
        raise LoadError(
            f"Set the option table or query. The database has {format_list(map(repr, by_display_name)) or 'none'}."
        )
    by_name = qualified | by_display_name
    by_folded = {name.casefold(): table for name, table in by_name.items()}
    if entry := by_name.get(table_name) or by_folded.get(table_name.casefold()):
        return entry
    raise make_unknown_name_error("table", table_name, by_display_name)
