"""View expansion: replace each reference to a view by its query, in parentheses.

It runs before all other planning. A view therefore behaves as a subquery does, including as the argument of a
table function, where it keeps the rowids of the table that it filters and projects.
"""

from collections.abc import Iterator

from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.errors import QueryError
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.table_references import (
    Scope,
    TableReference,
    find_references,
    lacks_alias,
    read_reference,
)
from ptreedb.sql.parser.tokens import Edit, TokenizedSql
from ptreedb.sql.planner.literals import evaluate_token
from ptreedb.sql.table_functions import TABLE_FUNCTIONS

MAX_EXPANDED_LENGTH = 1 << 20


def expand_views(
    text: TokenizedSql,
    context: StatementContext,
    parent_views: tuple[str, ...] = (),
    outer_scopes: tuple[Scope, ...] = (),
) -> TokenizedSql:
    """Return `text` with all views expanded.

    If `text` is the query of a view, `parent_views` has the folded names of the views being expanded, and
    `outer_scopes` the scope of each one's reference. The CTEs in those scopes must not capture a table name.
    """
    if not context.catalog.views and not parent_views:
        return text
    edits: list[Edit] = []
    for reference, is_argument in _find_table_names(text, context):
        key, span = fold_identifier(reference.name).removeprefix("main."), reference.span
        if key in parent_views:
            raise QueryError(f"View {key!r} would depend on itself. Define it on other tables or views.")
        if view := context.catalog.views.get(key):
            scopes = (*outer_scopes, reference.scope)
            query = expand_views(TokenizedSql(view.sql), context, (*parent_views, key), scopes)
            if len(query.sql) > MAX_EXPANDED_LENGTH:
                raise QueryError(
                    f"View {view.name!r} expands to more than {MAX_EXPANDED_LENGTH:,} characters of SQL. "
                    "Store one of the views that it reads with CREATE TABLE AS."
                )
            needs_alias = not is_argument and lacks_alias(text, span)
            edits.append(
                (span, f"({query.sql}) AS {quote_identifier(view.name)}" if needs_alias else f"({query.sql})")
            )
            if text.get_word(span.start - 1) == "table":  # The TABLE statement takes only a name.
                edits.append((range(span.start - 1, span.start), "FROM"))
            edits += _qualify_rowid(text, span)
        elif any(scope.find_cte(key) for scope in outer_scopes):
            edits.append((span, f"main.{quote_identifier(key)}"))
    return text.apply_edits(edits)


def _find_table_names(text: TokenizedSql, context: StatementContext) -> Iterator[tuple[TableReference, bool]]:
    """Yield each name that may be a table or a view, and whether it is an argument of a table function."""
    for reference in find_references(text, set()):
        if reference.arguments is None:
            if not reference.definition:
                yield reference, False
        else:
            yield from ((name, True) for name in _find_argument_names(text, reference, context))


def _find_argument_names(
    text: TokenizedSql, call: TableReference, context: StatementContext
) -> Iterator[TableReference]:
    """Yield the table-valued arguments of `call` that are an identifier, a string or a string parameter."""
    function = TABLE_FUNCTIONS.get(fold_identifier(call.name))
    if function is None or not call.arguments:
        return
    table_options = {option.name for option in function.options if option.kind == "table"}
    spans = text.split_span(call.arguments)
    for span in spans[:1] + [
        span[2:] for span in spans[1:] if fold_identifier(text.tokens[span.start].name or "") in table_options
    ]:
        reference = read_reference(text, span.start, call.scope)
        if reference and reference.span == span:
            if reference.arguments is not None:
                yield from _find_argument_names(text, reference, context)
            elif not reference.definition:
                yield reference
        elif len(span) == 1 and isinstance(name := evaluate_token(text.get_source(span), context), str):
            yield TableReference((name,), span, None, call.scope)


def _qualify_rowid(text: TokenizedSql, view_span: range) -> Iterator[Edit]:
    """Qualify `rowid` in `SELECT rowid FROM view`, so that it is an error if the view has no such column.

    Unqualified, it would refer to the outer query, and `DELETE ... WHERE rowid IN (...)` would match every row.
    """
    tree = ast.parse_query(text) if "rowid" in text.names else None
    for table in tree.find_all(exp.Table) if tree else ():
        select = ast.get_parent_select(table)
        if select and ast.get_token_position(text, table.this) == view_span[-1] and not ast.get_joins(select):
            for column in (item.unalias() for item in select.expressions):
                is_rowid = isinstance(column, exp.Column) and fold_identifier(column.name) == "rowid"
                if is_rowid and not column.table and (index := ast.get_token_position(text, column.this)):
                    yield range(index, index + 1), f"{quote_identifier(table.alias_or_name)}.rowid"
