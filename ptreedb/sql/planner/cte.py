"""Materialize the CTEs that are read by a table function and by at least one other reference.

A table function evaluates its arguments separately from the enclosing query. Without materialization, the
readers could see different random samples, or different row orders and therefore different rowids.
"""

from collections.abc import Callable, Mapping

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.table_references import CteDefinition, Scope, filter_reachable, find_references
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import ROWID_COLUMN, MaterializedCte, Plan
from ptreedb.sql.planner.lineage import Lineage, LineageTracer
from ptreedb.sql.table_functions import FUNCTION_OPTIONS

MaterializedCtes = Mapping[str, MaterializedCte]


def materialize_ctes(
    text: TokenizedSql,
    ctes: MaterializedCtes,
    context: StatementContext,
    plan_query: Callable[[TokenizedSql, MaterializedCtes], Plan],
    plan_lineage: Callable[[Lineage, TokenizedSql, MaterializedCtes], Plan],
) -> tuple[TokenizedSql, MaterializedCtes]:
    """Return `text` with each such CTE replaced by a read of an input, and `ctes` plus those inputs."""
    while True:
        scopes, tracer = _find_argument_ctes(text), LineageTracer(text, context, ctes)
        lineages = {
            definition: tracer.trace_definition(definition, scope)
            for definition, scope in scopes.items()
            if _needs_materialization(text, definition, ctes)
        }
        pending = [cte for cte, lineage in lineages.items() if not _is_deterministic(lineage, context)]
        if not pending:
            return text, ctes
        first = min(pending, key=lambda definition: definition.span.stop)
        scope, cte_name, name = scopes[first], text.tokens[first.span.start].text, f"#with{len(ctes) + 1}"
        if lineage := lineages[first]:
            cte_input = MaterializedCte(plan_lineage(lineage, text, ctes), lineage.table)
            ctes = {**ctes, name: cte_input, name + ROWID_COLUMN: cte_input}
        else:
            query = f"{scope.clauses[-1].keywords} {text.get_source(first.span)} FROM {cte_name}"
            ctes = {
                **ctes,
                name: MaterializedCte(plan_query(TokenizedSql(scope.prepend_ctes(text, query)), ctes)),
            }
        text = text.apply_edits([(first.span, f"{cte_name} AS (FROM {quote_identifier(name)})")])


def _is_deterministic(lineage: Lineage | None, context: StatementContext) -> bool:
    """Whether a CTE is stored columns under a P-tree filter, and so identical for every reader."""
    return bool(lineage and lineage.map_columns(context) and lineage.build_condition(context))


def _find_argument_ctes(text: TokenizedSql) -> dict[CteDefinition, Scope]:
    """Return each CTE that a table function may read, transitively, with the scope before it."""
    references = filter_reachable(find_references(text, FUNCTION_OPTIONS)) if "with" in text.words else []
    stack = [
        (reference.arguments, reference.scope)
        for reference in references
        if reference.arguments and fold_identifier(reference.name) in FUNCTION_OPTIONS
    ]
    scopes = {}
    while stack:
        span, scope = stack.pop()
        for position in span:
            definition = scope.find_cte(text.tokens[position].name or "")
            if definition and definition not in scopes and position not in definition.span:
                scopes[definition] = scope.get_scope_before(definition)
                stack.append((definition.span[1:], scopes[definition]))
    return scopes


def _needs_materialization(text: TokenizedSql, definition: CteDefinition, ctes: MaterializedCtes) -> bool:
    reference_count = sum(
        fold_identifier(text.tokens[position].name or "") == definition.name
        and text.get_word(position + 1) != "."
        for position in range(definition.span.stop, len(text))
    )
    is_materialized = len(definition.span) == 6 and text.tokens[definition.span[-2]].name in ctes
    return reference_count > 1 and not is_materialized
