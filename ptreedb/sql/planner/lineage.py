"""Subqueries that only filter and project one stored table, and so keep that table's rowids.

Such a subquery is a chain of SELECTs, each of which reads the previous one, by nesting or through a WITH
definition. If it only selects and renames columns, a table function reads the stored table through a mask.
If it computes columns, it runs with the rowids as one more column.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlglot import exp

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser import ast
from ptreedb.sql.parser.table_references import (
    CLAUSE_KEYWORDS,
    CteDefinition,
    Scope,
    lacks_alias,
    read_reference,
    read_with_clause,
)
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import ROWID_COLUMN, MaterializedCte
from ptreedb.sql.planner.aggregates import is_aggregate
from ptreedb.sql.planner.predicates import Condition, PredicateParser, build_conjunction
from ptreedb.sql.table_functions import FUNCTION_OPTIONS

ColumnMapping = tuple[tuple[str, str], ...]  # For each output column: its name, and its stored column's.


class Step(NamedTuple):
    """One SELECT of a chain: `SELECT <select_list> FROM <previous step> <clauses>`, alias included."""

    select_list: str
    clauses: str
    scope: Scope
    text: TokenizedSql
    select: exp.Select

    @property
    def source(self) -> exp.Table:
        return self.select.args["from_"].this

    @property
    def has_filter(self) -> bool:
        return not ast.has_only_args(self.select, "expressions", "from_")


@dataclass(frozen=True)
class Lineage:
    """A chain of `steps`, innermost first, over the stored `table`.

    If the chain starts at a WITH definition that runs once, `shared_input` names the input with its rows.
    """

    table: str
    steps: tuple[Step, ...] = ()
    cte_input: str | None = None

    def has_hidden_rowid(self, context: StatementContext) -> bool:
        """Whether the first step can select `rowid`. If not, its input has `ROWID_COLUMN` as a column."""
        return not self.cte_input and "rowid" not in map(
            fold_identifier, context.get_snapshot(self.table).schema.names
        )

    def map_columns(self, context: StatementContext) -> ColumnMapping | None:
        """Return the stored column behind each output column; None if any is computed."""
        return None if self.cte_input else [*self._iterate_column_mappings(context)][-1]

    def build_condition(self, context: StatementContext) -> Condition | None:
        """Return the conjunction of all filters, if P-trees can evaluate each of them."""
        conditions = []
        for step, columns in zip(self.steps, self._iterate_column_mappings(context), strict=False):
            if not step.has_filter:
                continue
            if columns is None or not ast.has_only_args(step.select, "expressions", "from_", "where"):
                return None
            where = step.select.args["where"].this
            unchanged = {fold_identifier(name) for name, stored in columns if name == stored}
            if step is self.steps[0] and self.has_hidden_rowid(context):
                unchanged.add("rowid")
            names = {fold_identifier(column.name) for column in where.find_all(exp.Column)}
            if step.source.alias_column_names or not names <= unchanged:
                return None
            conditions.append(
                PredicateParser(step.text, context, self.table, ast.get_alias(step.source)).parse_condition(
                    where
                )
            )
        return (
            None
            if None in conditions
            else build_conjunction([condition for condition in conditions if condition])
        )

    def build_query(
        self, text: TokenizedSql, context: StatementContext, rowids_only: bool = False
    ) -> TokenizedSql:
        """Return the subquery sorted by a last column, `ROWID_COLUMN`; with `rowids_only`, just that column.

        `text` is the statement that contains the subquery.
        """
        steps = list(self.steps)
        while rowids_only and len(steps) > 1 and not steps[-1].has_filter:
            steps.pop()
        source = (
            quote_identifier(self.cte_input) if self.cte_input else f"main.{quote_identifier(self.table)}"
        )
        rowid = "rowid" if self.has_hidden_rowid(context) else ROWID_COLUMN
        definitions = []
        for number, step in enumerate(steps, 1):
            is_last, output_rowid = number == len(steps), f"{ROWID_COLUMN}{number}"
            items = f'"{rowid}" AS "{output_rowid}"'
            # A filter may use the aliases of its own select list.
            if not (rowids_only and is_last and step.select_list == "*"):
                items = f"{step.select_list}, {items}"
            query = f"SELECT {items} FROM {source} {step.clauses}"
            if rowid != "rowid" and _count_stars(step.select) and not (rowids_only and is_last):
                query = f'SELECT * EXCLUDE ("{rowid}") FROM ({query})'
            source, rowid = f'"#step{number}"', output_rowid
            definitions.append(f"{source} AS ({step.scope.prepend_ctes(text, query)})")
        columns = "" if rowids_only else f'* EXCLUDE ("{rowid}"), '
        order = "" if rowids_only else f' ORDER BY "{ROWID_COLUMN}"'
        query = f'SELECT {columns}"{rowid}" AS "{ROWID_COLUMN}" FROM {source}{order}'
        return TokenizedSql(f"WITH {', '.join(definitions)} {query}")

    def _iterate_column_mappings(self, context: StatementContext) -> Iterator[ColumnMapping | None]:
        """Yield the input columns of each step, and then the output columns of the last."""
        columns: ColumnMapping | None = tuple(
            (name, name) for name in context.get_snapshot(self.table).schema.names
        )
        for step in self.steps:
            yield columns
            columns = columns and _project_columns(step, columns)
        yield columns


@dataclass(frozen=True)
class LineageTracer:
    """Finds the lineage of parts of `text`. Each method returns None if rowids are not preserved."""

    text: TokenizedSql
    context: StatementContext
    ctes: Mapping[str, MaterializedCte]

    def trace_table(self, span: range, scope: Scope) -> Lineage | None:
        """Trace a parenthesized subquery, a WITH definition's name or a table's name."""
        if self.text.get_word(span.start) == "(":
            return self._trace_query(span, scope)
        reference = read_reference(self.text, span.start, scope)
        if reference is None or reference.span != span or reference.arguments is not None:
            return None
        if definition := reference.definition:
            return self.trace_definition(definition, scope.get_scope_before(definition))
        if cte := self.ctes.get(reference.name):
            return Lineage(cte.table, cte_input=reference.name + ROWID_COLUMN) if cte.table else None
        table = self.context.get_table_names().get(fold_identifier(reference.name).removeprefix("main."))
        return Lineage(table) if table else None

    def trace_definition(self, definition: CteDefinition, scope: Scope) -> Lineage | None:
        """Trace a WITH definition. `scope` is the one before it."""
        text, span = self.text, definition.span
        body_start = [*text.iterate_top_level(span)][-1]
        lineage = self._trace_query(range(body_start, span.stop), scope)
        if lineage and text.get_word(span.start + 1) == "(":
            aliases = text.get_source(text.get_bracket_span(span.start + 1))
            return self._add_step(lineage, "*", f"AS renamed ({aliases})", Scope())
        return lineage

    def _trace_query(self, span: range, scope: Scope) -> Lineage | None:
        text = self.text
        while span and text.closing_brackets.get(span.start) == span[-1]:
            span = span[1:-1]
        if text.get_word(span.start) == "with":
            start, scope = read_with_clause(text, span, scope, FUNCTION_OPTIONS)
            return self._trace_query(range(start, span.stop), scope)
        if text.get_word(span.start) == "table":
            lineage = self.trace_table(span[1:], scope)
            return lineage and self._add_step(lineage, "*", "", scope)
        starts = [
            index
            for index in text.iterate_top_level(span)
            if text.get_word(index) in CLAUSE_KEYWORDS
            and not text.matches_keywords(index - 1, "distinct from")
        ]
        clauses = list(map(range, starts, [*starts[1:], span.stop], strict=False))
        keywords = [text.get_word(start) for start in starts]
        if starts[:1] != [span.start] or "from" not in keywords[:2] or keywords.count("select") > 1:
            return None
        select_list = (
            text.get_source(clauses.pop(keywords.index("select"))[1:]) if "select" in keywords else "*"
        )
        first = clauses[0].start + 1
        prefix_alias = text.tokens[first].text if text.get_word(first + 1) == ":" else None
        first += 2 if prefix_alias else 0
        reference = read_reference(text, first, scope)
        table = reference.span if reference else range(first, text.closing_brackets.get(first, first) + 1)
        lineage = self.trace_table(table, scope) if text.get_word(clauses[0].start) == "from" else None
        default_alias = quote_identifier(reference.parts[-1] if reference else "unnamed_subquery")
        parts = [f"AS {prefix_alias or default_alias}"] if prefix_alias or lacks_alias(text, table) else []
        parts += map(text.get_source, [range(table.stop, clauses[0].stop), *clauses[1:]])
        return lineage and self._add_step(lineage, select_list.removesuffix(","), " ".join(parts), scope)

    def _add_step(self, lineage: Lineage, select_list: str, clauses: str, scope: Scope) -> Lineage | None:
        text = TokenizedSql(f'SELECT {select_list} FROM "#input" {clauses}')
        select = ast.parse_query(text)
        if not isinstance(select, exp.Select) or not _preserves_rows(select, text, self.context):
            return None
        step = Step(select_list, clauses, scope, text, select)
        if not lineage.has_hidden_rowid(self.context) or lineage.steps:
            known_names = {*map(fold_identifier, self.context.get_snapshot(lineage.table).schema.names)}
            if _captures_rowid(step, known_names.union(*(earlier.text.names for earlier in lineage.steps))):
                return None
        return Lineage(lineage.table, (*lineage.steps, step), lineage.cte_input)


def _captures_rowid(step: Step, column_names: set[str]) -> bool:
    """Whether `step` would read an extra input column other than through one `*`: by pattern, or as a row."""
    stars, alias = ast.find_stars(step.source, step.select), ast.get_alias(step.source)
    reads_row = alias not in column_names and any(
        fold_identifier(column.name) == alias for column in step.select.find_all(exp.Column)
    )
    has_pattern = step.select.find(exp.Columns) or any(star.args.get("ilike") for star in stars)
    return bool(reads_row or has_pattern) or len(stars) > min(_count_stars(step.select), 1)


def _preserves_rows(select: exp.Select, text: TokenizedSql, context: StatementContext) -> bool:
    """Whether each output row is one input row: no join, grouping, sorting, limit, sampling or unnesting."""
    has_aggregate = any(
        is_aggregate(function, context)
        for function in select.find_all(exp.Func)
        if function.find_ancestor(exp.Window, exp.Select) is select
    )
    select_list = range(text.find_keyword({"from"}))
    return (
        ast.has_only_args(select, "expressions", "from_", "where", "windows", "qualify")
        and ast.has_only_args(select.args["from_"].this, "this", "alias")
        and not has_aggregate
        and not any(text.get_word(index) in ast.UNNESTING_FUNCTIONS for index in select_list)
    )


def _count_stars(select: exp.Select) -> int:
    return sum(item.is_star for item in select.expressions)


def _project_columns(step: Step, columns: ColumnMapping) -> ColumnMapping | None:
    aliases = step.source.alias_column_names
    if len(aliases) > len(columns):
        return None
    names = [*aliases, *(name for name, _ in columns[len(aliases) :])]
    inputs = {fold_identifier(name): (name, stored) for name, (_, stored) in zip(names, columns, strict=True)}
    outputs: list[tuple[str, str]] = []
    for item in step.select.expressions:
        column = item.unalias()
        if isinstance(column, exp.Column) and fold_identifier(column.table) not in (
            "",
            ast.get_alias(step.source),
        ):
            return None
        star = column.this if isinstance(column, exp.Column) else column
        if isinstance(star, exp.Star) and (expanded := _expand_star(star, inputs)):
            outputs += expanded
        elif type(column) is exp.Column and (match := inputs.get(fold_identifier(column.name))):
            outputs.append((item.alias or match[0], match[1]))
        else:
            return None
    has_unique_names = len(inputs) == len(columns) and len(
        {fold_identifier(name) for name, _ in outputs}
    ) == len(outputs)
    return tuple(outputs) if has_unique_names else None


def _expand_star(star: exp.Star, inputs: Mapping[str, tuple[str, str]]) -> Sequence[tuple[str, str]] | None:
    excluded = {fold_identifier(column.name) for column in star.args.get("except_") or ()}
    renamed = {fold_identifier(alias.this.name): alias.alias for alias in star.args.get("rename") or ()}
    if not ast.has_only_args(star, "except_", "rename") or not excluded | renamed.keys() <= inputs.keys():
        return None
    return [(renamed.get(key, name), stored) for key, (name, stored) in inputs.items() if key not in excluded]
