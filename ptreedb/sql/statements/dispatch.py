"""Dispatch each statement other than a query to its handler.

DuckDB keeps no state between statements, so a statement without a handler would appear to succeed there and have
no effect. It is rejected with the supported alternative.
"""

from collections.abc import Callable

from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import QueryError
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.statement import DML_VERBS, Statement, find_verb, parse_statement
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.result import StatementResult
from ptreedb.sql.statements import ddl, indexes, transaction, utility
from ptreedb.sql.statements.alter import execute_alter
from ptreedb.sql.statements.copy import execute_copy
from ptreedb.sql.statements.delete import execute_delete
from ptreedb.sql.statements.insert import execute_insert, insert_single_row
from ptreedb.sql.statements.update import execute_update

# These modify one table or view, and run under the write lock.
WRITE_HANDLERS: dict[str, Callable[[Statement, StatementContext], StatementResult]] = {
    "create": ddl.execute_create,
    "drop": ddl.execute_drop,
    "alter": execute_alter,
    "insert": execute_insert,
    "update": execute_update,
    "delete": execute_delete,
}
OTHER_HANDLERS: dict[str, Callable[[TokenizedSql, StatementContext], StatementResult]] = {
    "vacuum": ddl.execute_vacuum,
    "copy": execute_copy,
    "show": utility.execute_show_tables,
    "explain": utility.execute_explain,
    **dict.fromkeys(("set", "reset"), utility.execute_set),
    **dict.fromkeys(transaction.BEGIN_KEYWORDS, transaction.execute_begin),
    **dict.fromkeys(transaction.COMMIT_KEYWORDS, transaction.execute_commit),
    **dict.fromkeys(transaction.ROLLBACK_KEYWORDS, transaction.execute_rollback),
}
CREATE_MODIFIERS = {"or", "replace", "temp", "temporary", "local", "global", "unique"}

# By statement verb, or by the kind of object after CREATE, DROP or ALTER.
ALTERNATIVES = {
    "merge": "Run UPDATE ... FROM and then INSERT ... WHERE NOT EXISTS in one transaction.",
    "truncate": "Use DELETE FROM t.",
    **dict.fromkeys(("prepare", "execute"), "Pass values as parameters: db.sql('... WHERE x > ?', [60])."),
    **dict.fromkeys(("attach", "use"), "Read another database with source('shop.db', table => 'orders')."),
    "export": "Use db.backup(path), or save each table with COPY t TO 't.parquet'.",
    "import": "Load each file with CREATE TABLE t AS FROM 't.parquet'.",
    "pragma": "Use SHOW TABLES, DESCRIBE t, or FROM pragma_name(...).",
    "call": "Write FROM instead of CALL.",
    "comment": "Record descriptions in a table of your own.",
    "checkpoint": "Remove it: every commit is durable. VACUUM reclaims disk space.",
    "analyze": "Remove it: statistics are updated by every write.",
    **dict.fromkeys(("install", "load"), "Read other databases and file formats with source(...)."),
    "index": "An index only speeds up outliers(). Write CREATE INDEX name ON t (x, y), or DROP INDEX name.",
    **dict.fromkeys(
        ("macro", "function"), "Write the expression in the query, or store the query with CREATE VIEW."
    ),
    "sequence": "Use rowid, or row_number() OVER ().",
    "type": "Write the type in the column definition, as in size ENUM('S', 'L').",
    "schema": "Use a prefix in the table names, or a separate database.",
    "recursive": "Use CREATE VIEW v AS WITH RECURSIVE ...",
    "materialized": "Use CREATE TABLE AS, or CREATE VIEW.",
}


def execute_statement(text: TokenizedSql, context: StatementContext) -> StatementResult:
    """Execute a statement that is not a query."""
    verb = text.get_word(find_verb(text))
    if verb in OTHER_HANDLERS:
        return OTHER_HANDLERS[verb](text, context)
    if text.matches_keywords(0, "create index"):
        return indexes.execute_create_index(text, context)
    if text.matches_keywords(0, "drop index"):
        return indexes.execute_drop_index(text, context)
    if verb not in DML_VERBS:
        _require_supported(text)
    statement = parse_statement(text)
    if verb == "insert" and (result := insert_single_row(statement, context)):
        return result
    name, catalog = statement.table_name, context.store.get_catalog()
    if verb in DML_VERBS and fold_identifier(name) in catalog.views:
        raise QueryError(f"{name!r} is a view, and views are read-only. Write to the table that it reads.")
    is_temporary = statement.is_temporary if verb == "create" else catalog.is_temporary(name)
    # The lock keeps what the statement reads current until it commits, and makes the statement atomic.
    with context.store.lock_for_writing(temporary=is_temporary):
        return WRITE_HANDLERS[verb](statement, context)


def _require_supported(text: TokenizedSql) -> None:
    keywords = [text.get_word(0)]
    if keywords[0] in WRITE_HANDLERS:
        words = map(text.get_word, range(1, len(text) + 1))
        keywords.append(next(word for word in words if word not in CREATE_MODIFIERS))
        if keywords[1] in ("table", "view"):
            return
        if keywords[1] == "index":
            keywords[1:1] = map(text.get_word, range(1, text.find_keyword({"index"})))
    alternative = ALTERNATIVES.get(keywords[-1], "docs/sql.md lists the supported statements.")
    raise QueryError(f"{' '.join(keywords).upper()} is not supported. {alternative}")
