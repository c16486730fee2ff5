"""Build the plan of a query.

Each table function call and file reference is replaced by the name of an input, each referenced table becomes a
full scan, and then the optimizer rules run in order.
"""

import os
from dataclasses import replace
from pathlib import PurePath

from ptreedb.common.identifiers import fold_identifier, quote_identifier
from ptreedb.common.passwords import redact_passwords
from ptreedb.ingest.options import LOAD_OPTIONS
from ptreedb.sql.context import StatementContext
from ptreedb.sql.optimizer import RULES
from ptreedb.sql.parser.arguments import Arguments
from ptreedb.sql.parser.ast import may_read_any_table
from ptreedb.sql.parser.table_references import (
    Scope,
    TableReference,
    filter_reachable,
    find_references,
    lacks_alias,
    read_reference,
)
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import (
    ROWID_COLUMN,
    Mask,
    Plan,
    PlanInput,
    Projection,
    Scan,
    SourceScan,
    TableArgument,
    TableFunctionScan,
)
from ptreedb.sql.planner.cte import MaterializedCtes, materialize_ctes
from ptreedb.sql.planner.lineage import Lineage, LineageTracer
from ptreedb.sql.planner.views import expand_views
from ptreedb.sql.table_functions import FUNCTION_OPTIONS, TABLE_FUNCTIONS


def plan_query(text: TokenizedSql, context: StatementContext, ctes: MaterializedCtes | None = None) -> Plan:
    """Return the optimized plan of a syntactically valid query. `ctes` are those of the enclosing query."""
    text, ctes = materialize_ctes(
        expand_views(text, context),
        ctes or {},
        context,
        lambda query, visible_ctes: plan_query(query, context, visible_ctes),
        lambda lineage, statement, visible_ctes: _plan_lineage(lineage, statement, context, visible_ctes),
    )
    plan = build_initial_plan(text, context, ctes)
    for rewrite in RULES:
        plan = plan if plan.is_direct else rewrite(plan, context)
    return plan


def plan_view(name: str, context: StatementContext) -> TableArgument:
    """Plan the view `name` as a table function's argument, so that it keeps a table's rowids if it can."""
    text = expand_views(TokenizedSql(f"FROM {quote_identifier(name)}"), context)
    lineage = LineageTracer(text, context, {}).trace_table(range(1, text.closing_brackets[1] + 1), Scope())
    return _plan_subset(lineage, text, context, {}) if lineage else plan_query(text, context)


def build_initial_plan(text: TokenizedSql, context: StatementContext, ctes: MaterializedCtes) -> Plan:
    """Return the unoptimized plan of `text`."""
    tables = context.get_table_names()
    references = find_references(text, FUNCTION_OPTIONS)
    reachable = {reference.span for reference in filter_reachable(references)}
    replaced = [
        reference
        for reference in references
        if _is_table_function(reference) or _is_file(text, reference, tables)
    ]
    inputs: dict[str, PlanInput] = {}
    edits = []
    for number, reference in enumerate(replaced, 1):
        is_call = reference.arguments is not None
        alias = fold_identifier(reference.name) if is_call else _get_file_alias(reference.name)
        name = f"{alias}#{number}"
        alias_clause = f" AS {quote_identifier(alias)}" if lacks_alias(text, reference.span) else ""
        edits.append((reference.span, quote_identifier(name) + alias_clause))
        if reference.span in reachable:
            inputs[name] = (
                _plan_function_call(text, reference, context, ctes)
                if is_call
                else SourceScan(reference.name, {})
            )
    if len(replaced) == 1 and _is_bare_select_star(text, replaced[0]):
        return Plan(text.apply_edits(edits), inputs, is_direct=True)
    names = {
        name
        for reference in references
        if reference not in replaced
        for name in _get_candidate_names(text, reference)
    }
    text = text.apply_edits(edits)
    reads_any_table = may_read_any_table(text) and not context.duckdb.has_definitions
    for key in tables if reads_any_table else sorted(tables.keys() & names):
        inputs[tables[key]] = Scan(tables[key], tuple(context.get_snapshot(tables[key]).schema.names))
    return Plan(text, inputs | {name: ctes[name] for name in ctes if name in names})


def _is_table_function(reference: TableReference) -> bool:
    return reference.arguments is not None and fold_identifier(reference.name) in FUNCTION_OPTIONS


def _get_candidate_names(text: TokenizedSql, reference: TableReference) -> set[str]:
    """Return the possible table names in `reference`. DuckDB functions such as `histogram` take one."""
    return {fold_identifier(text.tokens[position].name or "") for position in reference.span}


def _is_file(text: TokenizedSql, reference: TableReference, tables: dict[str, str]) -> bool:
    if reference.arguments is not None or reference.definition or fold_identifier(reference.name) in tables:
        return False
    if len(reference.parts) == 1:
        return text.tokens[reference.span.start].kind == "string" or "." in reference.name
    return os.path.isfile(reference.name)  # noqa: PTH113 (Path.is_file fails on a very long name.)


def _get_file_alias(location: str) -> str:
    """Return DuckDB's alias for a file: its name up to the first dot. A URL may contain a password."""
    if "://" in location or redact_passwords(location) != location:
        return "source"
    return PurePath(location).name.partition(".")[0] or "source"


def _is_bare_select_star(text: TokenizedSql, reference: TableReference) -> bool:
    start, stop = reference.span.start, reference.span.stop
    return stop == len(text) and (
        (start == 1 and text.matches_keywords(0, "from"))
        or (start == 3 and text.matches_keywords(0, "select * from"))
    )


def _plan_function_call(
    text: TokenizedSql, call: TableReference, context: StatementContext, ctes: MaterializedCtes
) -> SourceScan | TableFunctionScan:
    def plan_subquery(query: str) -> Plan:
        return plan_query(TokenizedSql(call.scope.prepend_ctes(text, query)), context, ctes)

    def plan_table(span: range) -> str | Plan:
        """Return the name of a stored table, or the plan of a file, a subquery or a CTE."""
        reference = read_reference(text, span.start, call.scope)
        if reference and reference.span == span:
            if (
                reference.arguments is None
                and not reference.definition
                and not _is_file(text, reference, tables)
            ):
                return context.get_snapshot(reference.name.removeprefix("main.")).name
        elif text.get_word(span.start) != "(" or text.closing_brackets[span.start] != span[-1]:
            value = arguments.parse_value(span)
            if isinstance(value, str) and fold_identifier(value) in tables:
                return tables[fold_identifier(value)]
            return plan_subquery(f"FROM source({text.get_source(span)})")
        return plan_subquery(f"FROM {text.get_source(span)}")

    name, tables = fold_identifier(call.name), context.get_table_names()
    arguments = Arguments(name, text, call.arguments or range(0), context, plan_subquery)
    if name == "source":
        return SourceScan(
            arguments.parse_value(arguments.first_span, allows_names=True),
            arguments.parse_options(LOAD_OPTIONS)[0],
        )
    options, table_spans = arguments.parse_options(TABLE_FUNCTIONS[name].options)
    if options.get("reference_table") is not None and "reference" in table_spans:  # It is a location.
        options["reference"] = arguments.parse_value(table_spans.pop("reference"))
    other_tables: dict[str, TableArgument] = {
        option: plan_table(span) for option, span in table_spans.items()
    }
    tracer = LineageTracer(text, context, ctes)
    lineage = tracer.trace_table(arguments.first_span, call.scope)
    if not lineage or not lineage.steps:
        table = plan_table(arguments.first_span)
        return TableFunctionScan(TABLE_FUNCTIONS[name], table, options, other_tables)
    subset = _plan_subset(lineage, text, context, ctes)
    if isinstance(subset, Mask) and "reference" in table_spans:
        reference_lineage = tracer.trace_table(table_spans["reference"], call.scope)
        if (
            reference_lineage
            and reference_lineage.steps
            and _shares_cells(reference_lineage, subset, context)
        ):
            other_tables["reference"] = _plan_subset(reference_lineage, text, context, ctes)
    return TableFunctionScan(TABLE_FUNCTIONS[name], subset, options, other_tables)


def _shares_cells(lineage: Lineage, mask: Mask, context: StatementContext) -> bool:
    """Return whether a rowid and a column name denote the same stored cell in `lineage` and in `mask`."""
    if lineage.table != mask.table or (columns := lineage.map_columns(context)) is None:
        return False
    stored_names = {fold_identifier(name): stored for name, stored in mask.columns}
    return all(stored_names.get(fold_identifier(name), stored) == stored for name, stored in columns)


def _plan_subset(
    lineage: Lineage, text: TokenizedSql, context: StatementContext, ctes: MaterializedCtes
) -> Mask | Projection:
    """Plan a table function's argument that keeps the rowids of a stored table."""
    if (columns := lineage.map_columns(context)) is None:
        return Projection(_plan_lineage(lineage, text, context, ctes))
    rows = lineage.build_condition(context) or _plan_lineage(lineage, text, context, ctes, rowids_only=True)
    return Mask(lineage.table, columns, rows)


def _plan_lineage(
    lineage: Lineage,
    text: TokenizedSql,
    context: StatementContext,
    ctes: MaterializedCtes,
    rowids_only: bool = False,
) -> Plan:
    """Plan the query of `lineage`, with the stored table's rowids as its last column."""
    plan = plan_query(lineage.build_query(text, context, rowids_only), context, ctes)
    if not lineage.has_hidden_rowid(context) and not lineage.cte_input:
        return plan.replace_inputs(
            {lineage.table: replace(plan.get_table_scans()[lineage.table], rowid_column=ROWID_COLUMN)}
        )
    return plan
