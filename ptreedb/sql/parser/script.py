"""Validate a whole script before any of it runs, and split it into statements.

DuckDB's parser checks the syntax. Each `?` is numbered across the script, so that any fragment can run alone.
Parameter values are never interpolated into the text.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import duckdb
import numpy as np

from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import format_list
from ptreedb.common.passwords import redact_passwords
from ptreedb.errors import QueryError
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.parser.table_references import CLAUSE_KEYWORDS, QUERY_KEYWORDS
from ptreedb.sql.parser.tokens import CLOSING_BRACKETS, OPENING_BRACKETS, Token, TokenizedSql

Parameters = Sequence[Any] | Mapping[str, Any] | None

MAX_NESTING_DEPTH = 200
NESTING_ERROR_MESSAGE = (
    f"The statement is nested too deeply: the limits are {MAX_NESTING_DEPTH} levels of parentheses and 1,000 of "
    "operators. Split it with WITH or CREATE TABLE."
)


def normalize_parameters(parameters: Parameters) -> dict[str, Any]:
    """Return the parameter values by folded name. Positional names are "1", "2" and so on."""
    if parameters is None:
        return {}
    if isinstance(parameters, Mapping):
        return {fold_identifier(str(name)): _to_python_scalar(value) for name, value in parameters.items()}
    if isinstance(parameters, str | bytes) or not isinstance(parameters, Sequence | np.ndarray):
        raise QueryError(f"parameters must be a list or a dict, not a {type(parameters).__name__}.")
    return {str(number): _to_python_scalar(value) for number, value in enumerate(parameters, 1)}


def _to_python_scalar(value: Any) -> Any:
    is_number = isinstance(value, np.generic) and value.dtype.kind in "biuf"
    return value.item() if is_number else value


def get_parameter_names(text: TokenizedSql) -> set[str]:
    """Return the folded names of the parameters in `text`."""
    return {fold_identifier(token.text[1:]) for token in text.tokens if token.kind == "parameter"}


def is_blank(sql: str) -> bool:
    """Whether `sql` contains only comments and semicolons."""
    return TokenizedSql(sql).words <= {";"}


def is_complete(sql: str) -> bool:
    """Whether `sql` ends with a semicolon outside any string or comment."""
    script = TokenizedSql(sql)
    return script.get_word(len(script) - 1) == ";"


def split_statements(
    sql: str, parameters: Mapping[str, Any], connection: duckdb_connection.Connection, first_line: int = 1
) -> list[TokenizedSql]:
    """Validate the syntax and the parameters of a script, and return its statements."""
    if re.search("[\0\ud800-\udfff]", sql):
        raise QueryError("The statement contains a NUL or an invalid Unicode character. Save it as UTF-8.")
    script = TokenizedSql(sql)
    _check_nesting(script)
    _check_syntax(script, connection, first_line)
    script = _number_parameters(script)
    _check_parameters(get_parameter_names(script), set(parameters))
    spans = script.split_span(range(len(script)), ";")
    if not spans:
        raise QueryError("The SQL text contains no statement. Pass one, such as SHOW TABLES.")
    return [script.extract_span(span) for span in spans]


def parse_condition(sql: str, connection: duckdb_connection.Connection) -> str:
    """Validate that `sql` is a single WHERE expression, and return it."""
    first, *others = split_statements(f"FROM t WHERE\n{sql}", {}, connection, first_line=0)
    if others or first.find_keyword(CLAUSE_KEYWORDS - {"from"}, 3) < len(first):
        raise QueryError("The filter must be a single WHERE condition. Combine several with AND.")
    return first.get_source_from(3)


def _check_nesting(script: TokenizedSql) -> None:
    depth = 0
    for token in script.tokens:
        depth += (token.text in OPENING_BRACKETS) - (token.text in CLOSING_BRACKETS)
        if depth > MAX_NESTING_DEPTH:
            raise QueryError(NESTING_ERROR_MESSAGE)


def _check_syntax(script: TokenizedSql, connection: duckdb_connection.Connection, first_line: int) -> None:
    # Mask option names, which may be reserved words, as in `table => 'orders'`.
    masked = script.apply_edits(
        (range(position, position + 1), "_" * len(token.text))
        for position, token in enumerate(script.tokens)
        if token.kind == "word" and script.get_word(position + 1) in ("=>", ":=")
    )
    try:
        connection.extract_statements(masked.sql)
    except duckdb.Error:
        raise _make_syntax_error(masked.sql, script, connection, first_line) from None


def _make_syntax_error(
    sql: str, script: TokenizedSql, connection: duckdb_connection.Connection, first_line: int
) -> QueryError:
    connection.execute("SET errors_as_json = true")  # Only the JSON form includes the position.
    try:
        connection.extract_statements(sql)
    except duckdb.Error as error:
        details = json.loads(str(error)[str(error).index("{") :])
    message = duckdb_connection.format_error_message(details["exception_message"])
    if "Max expression depth" in message:
        return QueryError(NESTING_ERROR_MESSAGE)
    if "position" not in details:
        return QueryError(f"Syntax error: {message}")
    offset = len(sql.encode()[: int(details["position"])].decode(errors="ignore"))
    line, column = sql.count("\n", 0, offset) + first_line, offset - sql.rfind("\n", 0, offset)
    prefix = f"Syntax error at line {line}, column {column}"
    if not message.startswith("syntax error at"):
        return QueryError(f"{prefix}: {message}")
    position = sum(token.start <= offset for token in script.tokens) - 1
    token = script.tokens[position]
    if script.get_word(position) in QUERY_KEYWORDS and script.get_word(position - 1) == "(":
        return QueryError(f"{prefix}, near {token.text}. A subquery argument needs its own parentheses.")
    token_text = "'...'" if token.kind == "string" else redact_passwords(token.text)[:40]
    return QueryError(f"{prefix}, near {token_text}. Check the SQL at that position.")


def _number_parameters(script: TokenizedSql) -> TokenizedSql:
    """Return `script` with each positional parameter as `$n`. Tokens are shifted, which is faster than tokenizing."""
    if not get_parameter_names(script):
        return script
    fragments, tokens, max_number, shift, copied_length = [], [], 0, 0, 0
    for kind, text, start in script.tokens:
        if kind != "parameter" or not (text == "?" or text[1:].isdecimal()):
            tokens.append(Token(kind, text, start + shift))
            continue
        number, end = int(text[1:] or max_number + 1), start + len(text)
        max_number = max(max_number, number)
        padding = " " if script.sql[start - 1].isalnum() or script.sql[end : end + 1].isalnum() else ""
        tokens.append(Token(kind, f"${number}", start + shift + len(padding)))
        fragments += [script.sql[copied_length:start], f"{padding}${number}{padding}"]
        shift, copied_length = shift + len(fragments[-1]) - len(text), end
    return TokenizedSql("".join(fragments) + script.sql[copied_length:], tokens)


def _check_parameters(required_names: set[str], supplied_names: set[str]) -> None:
    if missing := sorted(required_names - supplied_names):
        raise QueryError(
            f"Missing value for parameter {format_list(f'${name}' for name in missing)}. Pass one for each parameter."
        )
    if extra := sorted(supplied_names - required_names):
        raise QueryError(
            f"The statement has no parameter {format_list(f'${name}' for name in extra)}. Remove the extra values."
        )
