"""Find the references to tables, files and table functions in a query, and the CTEs in scope at each.

This works on tokens, so that table functions also run in the statements that DuckDB parses and sqlglot does
not.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from ptreedb.common.identifiers import fold_identifier
from ptreedb.errors import QueryError
from ptreedb.sql.parser.tokens import TokenizedSql

SET_OPERATIONS = {"union", "except", "intersect"}
CLAUSE_KEYWORDS = SET_OPERATIONS | {
    *("select", "from", "where", "group", "having", "window", "qualify", "order", "limit", "offset", "fetch"),
}
JOIN_KEYWORDS = {
    *("join", "inner", "left", "right", "full", "cross", "natural", "asof", "positional", "semi", "anti"),
    *("on", "using"),
}
TABLE_TERMINATORS = CLAUSE_KEYWORDS | JOIN_KEYWORDS | {",", ")", "pivot", "unpivot", "tablesample"}
NAME_COMMANDS = {"describe", "desc", "show", "summarize", "table"}
TABLE_COMMANDS = NAME_COMMANDS | {"pivot", "unpivot"}
QUERY_KEYWORDS = TABLE_COMMANDS | {"select", "from", "with", "values"}
FUNCTIONS_WITH_FROM = {"extract", "trim", "substring", "overlay"}


@dataclass(frozen=True, eq=False)
class CteDefinition:
    """One `name AS (query)` of a WITH clause."""

    name: str
    span: range


@dataclass(frozen=True)
class WithClause:
    """The CTEs of one WITH clause that precede a position in the query."""

    is_recursive: bool
    definitions: tuple[CteDefinition, ...]

    @property
    def keywords(self) -> str:
        return "WITH RECURSIVE" if self.is_recursive else "WITH"


@dataclass(frozen=True)
class Scope:
    """The WITH clauses that are visible at a position, outermost first, and the CTE that contains it."""

    clauses: tuple[WithClause, ...] = ()
    owner: CteDefinition | None = None

    def find_cte(self, name: str) -> CteDefinition | None:
        visible = (definition for clause in reversed(self.clauses) for definition in clause.definitions)
        return next((definition for definition in visible if definition.name == fold_identifier(name)), None)

    def get_scope_before(self, definition: CteDefinition) -> Scope:
        """Return the scope immediately before `definition`, which must be visible in this scope."""
        depth = next(depth for depth, clause in enumerate(self.clauses) if definition in clause.definitions)
        clause = self.clauses[depth]
        earlier = clause.definitions[: clause.definitions.index(definition)]
        return Scope((*self.clauses[:depth], WithClause(clause.is_recursive, earlier)))

    def prepend_ctes(self, text: TokenizedSql, query: str) -> str:
        """Return `query` wrapped in the WITH clauses of this scope, if it references one of their CTEs."""
        if not any(map(self.find_cte, TokenizedSql(query).names)):
            return query
        for clause in reversed(self.clauses):
            if definitions := [text.get_source(d.span) for d in clause.definitions if d is not self.owner]:
                query = f"{clause.keywords} {', '.join(definitions)} FROM ({query})"
        return query


@dataclass(frozen=True)
class TableReference:
    """A qualified name in table position. With `arguments`, it is a function call."""

    parts: tuple[str, ...]
    span: range
    arguments: range | None
    scope: Scope

    @property
    def name(self) -> str:
        return ".".join(self.parts)

    @property
    def definition(self) -> CteDefinition | None:
        """The CTE that the name resolves to, if any."""
        return self.scope.find_cte(self.parts[0]) if len(self.parts) == 1 and self.arguments is None else None


def find_references(text: TokenizedSql, table_functions: Collection[str]) -> list[TableReference]:
    """Return the references in `text` in order, except inside the arguments of `table_functions`."""
    collector = _ReferenceCollector(text, table_functions)
    collector.visit_group(range(len(text)), Scope(), expects_table=False)
    return collector.references


def read_reference(text: TokenizedSql, position: int, scope: Scope) -> TableReference | None:
    """Return the name or call that starts at token `position`."""
    parts, end = [], position
    while end < len(text) and (part := text.tokens[end].name) is not None:
        parts.append(part)
        end += 2
        if text.get_word(end - 1) != ".":
            break
    if not parts:
        return None
    if text.get_word(end - 1) == "(":
        return TableReference(
            tuple(parts),
            range(position, text.closing_brackets[end - 1] + 1),
            text.get_bracket_span(end - 1),
            scope,
        )
    return TableReference(tuple(parts), range(position, end - 1), None, scope)


def read_with_clause(
    text: TokenizedSql, query: range, scope: Scope, table_functions: Collection[str]
) -> tuple[int, Scope]:
    """Return the index after the WITH clause that starts `query`, and the scope at that index."""
    return _ReferenceCollector(text, table_functions).visit_with_clause(query.start + 1, query.stop, scope)


def filter_reachable(references: list[TableReference]) -> list[TableReference]:
    """Return the references that are not inside an unused CTE."""
    reachable: set[CteDefinition | None] = {None}
    for reference in reversed(references):  # A CTE precedes its references.
        if reference.scope.owner in reachable:
            reachable.add(reference.definition)
    return [reference for reference in references if reference.scope.owner in reachable]


def lacks_alias(text: TokenizedSql, span: range) -> bool:
    """Whether the table at `span` accepts an alias and has none."""
    is_terminated = span.stop == len(text) or text.get_word(span.stop) in TABLE_TERMINATORS
    return is_terminated and text.get_word(span.start - 1) not in {":", *NAME_COMMANDS}


@dataclass
class _ReferenceCollector:
    text: TokenizedSql
    table_functions: Collection[str]
    references: list[TableReference] = field(default_factory=list)

    def visit_group(self, span: range, scope: Scope, expects_table: bool) -> None:
        """Visit a query or a parenthesized group. `expects_table` means that it is in table position."""
        text, position = self.text, span.start
        in_from = is_table_next = expects_table and not self.starts_query(position)
        at_start = True
        while position < span.stop:
            word, next_position = text.get_word(position), text.closing_brackets.get(position, position) + 1
            if word == "with" and at_start:
                next_position, scope = self.visit_with_clause(position + 1, span.stop, scope)
            elif position in text.closing_brackets:
                self.visit_group(text.get_bracket_span(position), scope, is_table_next)
                is_table_next = at_start = False
            elif at_start and word in TABLE_COMMANDS and not in_from:
                is_table_next = True
            elif is_table_next and (word in ("lateral", ":") or text.get_word(next_position) == ":"):
                pass
            elif is_table_next and not self.starts_query(position):
                next_position, is_table_next, at_start = self.visit_table(position, scope), False, False
            else:
                opens_clause = word in CLAUSE_KEYWORDS and not self.is_in_expression(position, span)
                in_from = word == "from" if opens_clause else in_from
                is_table_next = in_from and (opens_clause or word in ("join", ","))
                at_start = word in SET_OPERATIONS or (at_start and word in ("all", "distinct", "by", "name"))
            position = next_position

    def starts_query(self, position: int) -> bool:
        word = self.text.get_word(position)
        return word in QUERY_KEYWORDS and (word != "values" or self.text.get_word(position + 1) == "(")

    def is_in_expression(self, position: int, span: range) -> bool:
        """Whether `position` is the FROM of `IS DISTINCT FROM` or of a function such as `extract`."""
        compares = any(
            self.text.matches_keywords(position - 2, words) for words in ("is distinct", "not distinct")
        )
        is_argument = self.text.get_word(span.start - 2) in FUNCTIONS_WITH_FROM
        return self.text.get_word(position) == "from" and (compares or is_argument)

    def visit_table(self, position: int, scope: Scope) -> int:
        reference = read_reference(self.text, position, scope)
        if reference is None:
            return position + 1
        self.references.append(reference)
        if reference.arguments and fold_identifier(reference.name) not in self.table_functions:
            self.visit_group(reference.arguments, scope, expects_table=False)
        return reference.span.stop

    def visit_with_clause(self, position: int, stop: int, scope: Scope) -> tuple[int, Scope]:
        """Visit a WITH clause. Return the position after it, and the scope at that position."""
        text, preceding = self.text, list[CteDefinition]()
        is_recursive = text.get_word(position) == "recursive"
        if is_recursive:
            position += 1
        while True:
            bodies = (
                index
                for index in text.iterate_top_level(range(position, stop))
                if index in text.closing_brackets
            )
            body = next(index for index in bodies if text.get_word(index - 1) in ("as", "materialized"))
            end = text.closing_brackets[body] + 1
            definition = CteDefinition(
                fold_identifier(text.tokens[position].name or ""), range(position, end)
            )
            visible = WithClause(is_recursive, (*preceding, definition) if is_recursive else tuple(preceding))
            self.require_query(body + 1)
            self.visit_group(
                text.get_bracket_span(body), Scope((*scope.clauses, visible), definition), expects_table=False
            )
            preceding.append(definition)
            position = end + 1 if text.get_word(end) == "," else end
            if position == end or text.get_word(position) in ("select", "from"):
                self.require_query(position)
                return position, Scope(
                    (*scope.clauses, WithClause(is_recursive, tuple(preceding))), scope.owner
                )

    def require_query(self, position: int) -> None:
        # DuckDB would modify its own copy of the table, and the write would be lost.
        if self.text.get_word(position) not in QUERY_KEYWORDS | {"("}:
            raise QueryError(
                f"{self.text.get_word(position).upper()} is not supported inside a CTE or a subquery. "
                "Run it as a separate statement."
            )
