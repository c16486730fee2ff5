"""CREATE INDEX and DROP INDEX. Their only forms are short, so tokens are read."""

from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import QueryError
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.result import StatementResult, build_empty_result

CREATE_SYNTAX = (
    "Write CREATE INDEX [IF NOT EXISTS] name ON table (column, ...), without expressions or options."
)
DROP_SYNTAX = "Write DROP INDEX [IF EXISTS] name."


def execute_create_index(text: TokenizedSql, context: StatementContext) -> StatementResult:
    may_exist = text.matches_keywords(2, "if not exists")
    name_position = 5 if may_exist else 2
    bracket = text.find_keyword({"("})
    if text.get_word(name_position + 1) != "on" or text.closing_brackets.get(bracket) != len(text) - 1:
        raise QueryError(f"This form of CREATE INDEX is not supported. {CREATE_SYNTAX}")
    spans = [range(name_position, name_position + 1), range(name_position + 2, bracket)]
    spans += text.split_span(text.get_bracket_span(bracket))
    name, table_name, *columns = (_read_name(text, span, CREATE_SYNTAX) for span in spans)
    is_created = context.store.create_index(table_name, name, columns, if_not_exists=may_exist)
    return build_empty_result([] if is_created else [f"Index {name!r} already exists and was not changed."])


def execute_drop_index(text: TokenizedSql, context: StatementContext) -> StatementResult:
    may_be_missing = text.matches_keywords(2, "if exists")
    name = _read_name(text, range(4 if may_be_missing else 2, len(text)), DROP_SYNTAX)
    if not may_be_missing or context.catalog.find_index_table(name):
        context.store.drop_index(name)
    return build_empty_result()


def _read_name(text: TokenizedSql, span: range, syntax: str) -> str:
    """Return the identifier that `span` consists of, which may be qualified by the schema `main`."""
    names = [text.tokens[position].name for position in span]
    if len(span) == 3 and fold_identifier(names[0] or "") == "main" and text.get_word(span[1]) == ".":
        del names[:2]
    if len(names) != 1 or names[0] is None:
        raise QueryError(f"Expected a name, but found {text.get_source(span)!r}. {syntax}")
    return names[0]
