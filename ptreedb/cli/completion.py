"""Tab completion in the shell: tables, columns, table functions, their options and option values."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from ptreedb.api.database import Database
from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.common.messages import escape_control_characters
from ptreedb.errors import Error
from ptreedb.ingest.options import LOAD_OPTIONS
from ptreedb.operators.options import NEIGHBORHOOD_OPTIONS, OUTLIERS_OPTIONS
from ptreedb.sql import FUNCTION_OPTIONS, TokenizedSql, is_complete

KEYWORDS = (
    "SELECT", "FROM", "WHERE", "GROUP BY", "HAVING", "ORDER BY", "DESC", "LIMIT", "JOIN", "BETWEEN", "WITH",
    "CREATE TABLE", "INSERT INTO", "DELETE FROM", "DROP TABLE", "DESCRIBE", "SHOW TABLES", "EXPLAIN",
    "COPY", "VACUUM", "UPDATE", "SET", "ALTER TABLE", "CREATE VIEW", "DROP VIEW", "BEGIN", "COMMIT", "ROLLBACK",
)  # fmt: skip
RESULT_COLUMNS = ("rowid", "outlier_rank", "outlier_score", "why", "unscored")
CHOICES = {
    option.name: option.choices for option in (*OUTLIERS_OPTIONS, *NEIGHBORHOOD_OPTIONS, *LOAD_OPTIONS)
}

KEYWORDS_BEFORE_TABLE = (
    "from",
    "join",
    "table",
    "view",
    "into",
    "update",
    "schema",
    "describe",
    "summarize",
    "copy",
)
# The text that a completion replaces. It can start with an unclosed quote, so it is not yet a SQL token.
_LAST_WORD = re.compile(r"""(?:^\.|['"])?\w*\Z""")


class SqlCompleter(Completer):
    def __init__(self, db: Database, commands: Iterable[str]) -> None:
        self._db, self._commands = db, list(commands)

    def get_completions(self, document: Document, _event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        word = _LAST_WORD.findall(typed)[0]
        with suppress(Error):  # A corrupt or locked database must not end the prompt.
            for text in dict.fromkeys(
                self._list_candidates(typed.removesuffix(word), word, document.text_after_cursor)
            ):
                if text.lstrip("'\"").casefold().startswith(word.lstrip("'\"").casefold()):
                    yield Completion(text, -len(word), display=escape_control_characters(text))

    def _list_candidates(self, prefix: str, word: str, suffix: str) -> list[str]:
        if word.startswith("."):
            return self._commands
        if not is_complete(f"{prefix};"):  # Inside a string or a comment.
            return []
        tokens = ["", "", *(fold_identifier(token.text) for token in TokenizedSql(prefix).tokens)]
        if tokens[-1] in ("=>", ":=") and (choices := CHOICES.get(tokens[-2])):
            return [f"'{choice}'" for choice in choices]
        if word.startswith("'"):
            return []
        tables = list(map(_quote_if_needed, [*self._db.tables, *self._db.views]))
        if tokens[-1] in KEYWORDS_BEFORE_TABLE:
            return [*tables, *(f"{function}(" for function in FUNCTION_OPTIONS)]
        if (function := _find_enclosing_function(tokens)) in FUNCTION_OPTIONS:
            if tokens[-1] == "(":
                return tables
            if tokens[-1] == ",":
                return [f"{name} => " for name in FUNCTION_OPTIONS[function]]
        names = TokenizedSql(prefix).names | TokenizedSql(suffix).names
        referenced_tables = [name for name in self._db.tables if fold_identifier(name) in names]
        columns = [
            column for name in referenced_tables or self._db.tables for column in self._db[name].columns
        ]
        result_columns = RESULT_COLUMNS if "outliers" in names else ()
        return [*map(_quote_if_needed, columns), *result_columns, *tables, *KEYWORDS]


def _find_enclosing_function(tokens: list[str]) -> str:
    """Return the token before the innermost unclosed bracket."""
    call_stack = []
    for previous, token in pairwise(tokens):
        if token in ("(", "[", "{"):
            call_stack.append(previous)
        elif token in (")", "]", "}") and call_stack:
            call_stack.pop()
    return call_stack[-1] if call_stack else ""


def _quote_if_needed(name: str) -> str:
    return name if name.isidentifier() else quote_identifier(name)
