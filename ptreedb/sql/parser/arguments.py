"""Parse the arguments of ptreedb's table functions: a table, then options as `name => value`.

Constants are evaluated here. Any other expression becomes a plan that runs before the function.
"""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.messages import make_unknown_name_error
from ptreedb.common.options import Option
from ptreedb.errors import QueryError
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import Plan
from ptreedb.sql.planner.literals import UNRESOLVED, evaluate_token, negate_number

ASSIGNMENT_OPERATORS = ("=>", ":=", "=")


class Arguments:
    """The arguments of one call. `plan_query` plans a subquery in the scope of the call."""

    def __init__(
        self,
        function: str,
        text: TokenizedSql,
        span: range,
        context: StatementContext,
        plan_query: Callable[[str], Plan],
    ) -> None:
        self._function, self._text, self._context, self._plan_query = function, text, context, plan_query
        self._spans = text.split_span(span)
        if not self._spans or text.get_word(self._spans[0].start + 1) in ASSIGNMENT_OPERATORS:
            raise QueryError(f"{function}() requires a first argument, as in {function}('orders.csv').")
        self.first_span = self._spans[0]

    def parse_options(self, declared: Iterable[Option]) -> tuple[dict[str, Any], dict[str, range]]:
        """Return the unvalidated value of each scalar option, and the token span of each table option."""
        by_name = {option.name: option for option in declared}
        values: dict[str, Any] = {}
        tables: dict[str, range] = {}
        for span in self._spans[1:]:
            name = self._text.tokens[span.start].name
            if name is None or self._text.get_word(span.start + 1) not in ASSIGNMENT_OPERATORS:
                raise QueryError(
                    f"Use named arguments for the options of {self._function}(), as in name => value."
                )
            option = by_name.get(fold_identifier(name))
            if option is None:
                raise make_unknown_name_error(
                    "option",
                    name,
                    [
                        declared_option.name
                        for declared_option in by_name.values()
                        if declared_option.kind != "rows"
                    ],
                )
            if option.kind == "rows":
                raise QueryError(
                    f"SQL has no option {option.name}. Filter the rows with a subquery: "
                    f"{self._function}((FROM orders WHERE ...))."
                )
            if option.name in values or option.name in tables:
                raise QueryError(f"{option.name} is specified twice. Remove one.")
            if option.kind == "table":
                tables[option.name] = span[2:]
            elif option.kind in ("integer", "number", "boolean"):
                value = self.parse_value(span[2:])
                values[option.name] = float(value) if isinstance(value, Decimal) else value
            else:
                values[option.name] = self.parse_value(span[2:], allows_names=True)
        return values, tables

    def parse_value(self, span: range, allows_names: bool = False) -> Any:
        """Return a Python value, or a plan that computes it. With `allows_names`, an identifier is a string."""
        value = self._parse_constant(span, allows_names)
        return self._plan_query(f"SELECT {self._text.get_source(span)}") if value is UNRESOLVED else value

    def _parse_constant(self, span: range, allows_names: bool) -> Any:
        text, first = self._text, self._text.tokens[span.start]
        if len(span) == 1:
            value = evaluate_token(first.text, self._context)
            is_name = allows_names and value is UNRESOLVED and first.kind in ("word", "quoted")
            return first.name if is_name else value
        if len(span) == 2 and first.text == "-":
            return negate_number(self._parse_constant(span[1:], allows_names=False))
        if first.text not in ("[", "{") or text.closing_brackets[span.start] != span[-1]:
            return UNRESOLVED
        items = text.split_span(text.get_bracket_span(span.start))
        if first.text == "[":
            values = [self._parse_constant(item, allows_names) for item in items]
            return UNRESOLVED if any(value is UNRESOLVED for value in values) else values
        keys = [text.tokens[item.start].name or "" for item in items]
        if len(set(map(fold_identifier, keys))) < len(keys):
            raise QueryError(f"Duplicate key in {text.get_source(span)}. Remove one.")
        values = [self._parse_constant(item[2:], allows_names) for item in items]
        return (
            UNRESOLVED
            if any(value is UNRESOLVED for value in values)
            else dict(zip(keys, values, strict=True))
        )
