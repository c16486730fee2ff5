"""DDL, DML and COPY statements as sqlglot syntax trees.

The query inside a statement stays text: DuckDB accepts queries that sqlglot rejects, and it names result columns
after their spelling. So the query is replaced by a placeholder, and sqlglot parses the remaining clauses.
"""

from dataclasses import dataclass
from functools import lru_cache

import sqlglot
from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.errors import QueryError
from ptreedb.sql.parser.table_references import QUERY_KEYWORDS
from ptreedb.sql.parser.tokens import TokenizedSql

# DuckDB allows keywords such as `values` as names and sqlglot does not, so names are quoted before parsing.
BEFORE_NAME = {"table", "view", "update", "exists", "into", "from", "copy", ".", "(", ","}
RESERVED_WORDS = {"select", "primary", "unique", "check", "foreign", "constraint"}
# What stands in for the body of each kind of statement. The default is a query.
PLACEHOLDERS = {"delete": "", "update": "SET a = 1", "alter": "RENAME TO a"}
DML_VERBS = {"insert", "update", "delete"}
ALTER_ACTIONS = {"add", "drop", "rename", "alter", "set", "reset"}


@dataclass(frozen=True)
class Statement:
    """`tree` omits the tokens of `text` in `body`: the query, the clauses of DELETE or UPDATE, or the ALTER action.

    `column_matching` is "name" or "position" if an INSERT has a BY clause, which sqlglot parses only in part.
    `with_clause` is the WITH clause before INSERT, UPDATE or DELETE, which `text` omits.
    """

    tree: exp.Expr
    text: TokenizedSql
    body: range
    column_matching: str | None = None
    with_clause: str = ""

    @property
    def table_name(self) -> str:
        table = self.tree.find(exp.Table)
        assert table is not None
        if table.catalog or fold_identifier(table.db) not in ("", "main"):
            raise QueryError(
                "Schemas are not supported. Use an unqualified name, in double quotes if it contains a dot."
            )
        return table.name

    @property
    def is_temporary(self) -> bool:
        """Whether this is CREATE TEMP."""
        return self.tree.find(exp.TemporaryProperty) is not None

    @property
    def column_names(self) -> list[str] | None:
        """The column list after the table name, if there is one."""
        schema = self.tree.this
        return [column.name for column in schema.expressions] if isinstance(schema, exp.Schema) else None


def find_verb(text: TokenizedSql) -> int:
    """Return the position of the keyword that gives the type of a statement: 0, unless a WITH clause precedes DML."""
    if text.get_word(0) == "with":
        for index in text.iterate_top_level(range(len(text))):
            if text.get_word(index - 1) == ")" and text.get_word(index) in DML_VERBS | QUERY_KEYWORDS | {"("}:
                return index if text.get_word(index) in DML_VERBS else 0
    return 0


def parse_statement(text: TokenizedSql) -> Statement:
    """Parse a statement whose syntax DuckDB has accepted."""
    start = find_verb(text)
    with_clause, text = text.get_source(range(start)), text.extract_span(range(start, len(text)))
    body = _find_body(text)
    placeholder = PLACEHOLDERS.get(text.get_word(0), "SELECT 1") if body else ""
    tree, column_matching = _parse_clauses(
        text.get_source(range(body.start)), f"{placeholder} {text.get_source_from(body.stop)}"
    )
    return Statement(tree, text, body, column_matching, with_clause)


@lru_cache(maxsize=64)
def _parse_clauses(head_sql: str, tail_sql: str) -> tuple[exp.Expr, str | None]:
    """Return the syntax tree of `head_sql tail_sql`, and `Statement.column_matching`."""
    head, column_matching = TokenizedSql(head_sql), None
    kind, outer_positions = head.get_word(0), list(head.iterate_top_level(range(len(head))))
    for bracket in head.closing_brackets.keys() & outer_positions:
        outer_positions += head.iterate_top_level(head.get_bracket_span(bracket))
    edits = [
        (range(index, index + 1), quote_identifier(head.tokens[index].text))
        for index in outer_positions
        if _is_name(head, index)
    ]
    if kind == "insert" and (by_index := head.find_keyword({"by"})) < len(head):
        column_matching = head.get_word(by_index + 1)
        edits.append((range(by_index, by_index + 2), ""))
    try:
        tree = sqlglot.parse_one(f"{head.apply_edits(edits).sql} {tail_sql}", read="duckdb")
    except sqlglot.errors.SqlglotError:
        tree = exp.Command()
    if isinstance(tree, exp.Command):
        raise QueryError(
            f"This form of {kind.upper()} is not supported. docs/sql.md lists the supported forms."
        )
    return tree, column_matching


def _is_name(text: TokenizedSql, index: int) -> bool:
    """Whether the token at `index` is the unquoted name of a table or a column."""
    is_existence_clause = text.matches_keywords(index, "if not") or text.matches_keywords(index, "if exists")
    return (
        text.get_word(index - 1) in BEFORE_NAME
        and text.tokens[index].kind == "word"
        and not (is_existence_clause or text.get_word(index) in RESERVED_WORDS or _is_name(text, index - 1))
    )


def _find_body(text: TokenizedSql) -> range:
    """Return the tokens that sqlglot does not parse; an empty range at the end if there are none."""
    end = len(text)
    match text.get_word(0):
        case "create":
            suffix_lengths = {"with no data": 3, "with data": 2}
            stops = (
                end - length
                for suffix, length in suffix_lengths.items()
                if text.matches_keywords(end - length, suffix)
            )
            return range(min(text.find_keyword({"as"}) + 1, end), next(stops, end))
        case "update":
            return range(text.find_keyword({"set"}, 2), text.find_keyword({"returning"}))
        case "alter":
            name_index = 4 if text.matches_keywords(2, "if exists") else 2
            return range(text.find_keyword(ALTER_ACTIONS, name_index + 1), end)
        case "insert":
            indexes = list(text.iterate_top_level(range(end)))
            start = next((index for index in indexes if _starts_inserted_query(text, index)), end)
            conflict = next((index for index in indexes if text.matches_keywords(index, "on conflict")), end)
            return range(start, min(conflict, text.find_keyword({"returning"})))
        case "delete":
            return range(text.find_keyword({"using", "where", "returning"}), text.find_keyword({"returning"}))
        case "copy" if text.get_word(1) == "(":
            return text.get_bracket_span(1)
    return range(end, end)


def _starts_inserted_query(text: TokenizedSql, index: int) -> bool:
    if text.get_word(index) == "(":  # Parentheses before another query enclose the column list.
        return text.get_word(text.closing_brackets[index] + 1) not in QUERY_KEYWORDS | {"(", "default"}
    is_name = text.get_word(index - 1) in ("into", "default", ".", "as")
    return text.get_word(index) in QUERY_KEYWORDS and not is_name
