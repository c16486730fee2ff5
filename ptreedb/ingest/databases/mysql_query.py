"""Run a SELECT on MySQL or MariaDB so that FLOAT and BIT values arrive exactly.

The server prints a FLOAT with 6 digits. It sends a stored BIT as bytes and a computed one as digits, and nothing in
the result says which. A UNION ALL with an empty row set of wider types makes it print both in full. A derived table
with casts would not do: MariaDB stores the digits of a computed BIT as bytes when it materializes one.
"""

import re
from collections import deque
from contextlib import suppress
from typing import Any

import pymysql
from pymysql.constants import FIELD_TYPE

from ptreedb.errors import LoadError

MAX_ROW_COUNT = 2**64 - 1
WIDENING_CASTS = {FIELD_TYPE.FLOAT: "{} * 1e0", FIELD_TYPE.BIT: "CAST({} AS UNSIGNED)"}
LIMIT_POSITION = re.compile(r"(?=\b(lock\s+in\s+share\s+mode|for\s+share)[\w\s]*\Z)|\Z", re.IGNORECASE)
TOKEN = re.compile(
    r"""/\*.*?\*/ | (?:--\s|\#)[^\n]* | (?P<code> '(?:\\.|[^'])*' | "(?:\\.|[^"])*" | `[^`]*` | \w+ | [()] )""",
    re.DOTALL | re.VERBOSE,
)


def execute_exactly(cursor: Any, select: str, is_whole_table: bool) -> list[Any]:
    """Execute `select` on `cursor`, and return the driver's descriptions of its columns as declared."""
    columns = _describe_columns(cursor, _add_limit(select, 0))
    accepts_limit = bool(columns)
    columns = columns or _describe_columns(cursor, f"SELECT * FROM ({select}) t LIMIT 0")
    if not _needs_widening(columns):
        cursor.execute(select)
        if not (columns := _get_columns(cursor)):
            raise LoadError("The option query returns no result set. Use a SELECT statement.")
        if not _needs_widening(columns):
            return columns
        deque(cursor, maxlen=0)  # Both descriptions failed, as for a query with a LIMIT and a repeated name.
    if is_whole_table:  # A UNION would ignore the ORDER BY of a view.
        names = ("`" + column.name.replace("`", "``") + "`" for column in columns)
        cursor.execute(select.replace("*", ", ".join(map(_widen, names, columns, strict=True)), 1))
        return columns
    with_clause, body = _split_with_clause(select)
    if accepts_limit:
        body = _add_limit(body, MAX_ROW_COUNT)  # In a UNION, an ORDER BY without a LIMIT is ignored.
    nulls = ", ".join(_widen("NULL", column) for column in columns)
    cursor.execute(f"{with_clause}({body}) UNION ALL SELECT {nulls} FROM DUAL WHERE false")
    return columns


def _needs_widening(columns: list[Any]) -> bool:
    return any(column.type_code in WIDENING_CASTS for column in columns)


def _widen(expression: str, column: Any) -> str:
    return WIDENING_CASTS.get(column.type_code, "{}").format(expression)


def _add_limit(select: str, row_count: int) -> str:
    return LIMIT_POSITION.sub(f" LIMIT {row_count} ", select, count=1)


def _split_with_clause(select: str) -> tuple[str, str]:
    """Return the leading WITH clause, if any, and the remainder. MariaDB refuses a WITH in parentheses."""
    tokens = [token for token in TOKEN.finditer(select) if token["code"]]
    depth = 0
    if tokens and tokens[0][0].lower() == "with":
        for token in tokens:
            depth += (token[0] == "(") - (token[0] == ")")
            if depth == 0 and token[0].lower() == "select":
                return select[: token.start()], select[token.start() :]
    return "", select


def _describe_columns(cursor: Any, statement: str) -> list[Any]:
    """Return the columns of `statement`, or none if it fails. Running the user's own query reports any error."""
    with suppress(pymysql.DatabaseError):
        cursor.execute(statement)
        cursor.fetchall()
        return _get_columns(cursor)
    return []


def _get_columns(cursor: Any) -> list[Any]:
    # The public description omits the sign and the character set.
    return cursor._result.fields if cursor.description else []
