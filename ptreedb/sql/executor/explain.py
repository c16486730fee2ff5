"""Format a plan for EXPLAIN as an indented tree that shows where each node runs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ptreedb.common.identifiers import quote_string
from ptreedb.common.messages import format_list
from ptreedb.common.passwords import redact_passwords
from ptreedb.sql.executor.executor import NodeProfile
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.plan import (
    AggregateScan,
    Mask,
    MaterializedCte,
    Plan,
    PlanNode,
    Projection,
    Scan,
    SourceScan,
    TableFunctionScan,
)

Profiles = Mapping[PlanNode, NodeProfile]
type IndexFinder = Callable[[TableFunctionScan], str | None]


def format_plan(plan: Plan, profiles: Profiles, find_index: IndexFinder) -> list[str]:
    """Return the lines of `plan`, with a line of statistics for each node in `profiles`."""
    return [redact_passwords(line) for line in _format_node(plan, "", profiles, find_index, set())]


def _format_node(
    node: PlanNode, label: str, profiles: Profiles, find_index: IndexFinder, visited: set[PlanNode]
) -> Iterator[str]:
    if node in visited:
        yield f"{label}As above"
        return
    visited.add(node)
    if isinstance(node, Plan) and node.is_direct:
        [node] = node.inputs.values()
    title, details, children = _describe_node(node)
    yield label + title
    profile = profiles.get(node)
    if isinstance(node, TableFunctionScan) and (index_name := find_index(node)):
        details.append(f"index: {index_name}")
        if profile:
            share = profile.counters["index rows decoded"] / profile.counters["index rows"]
            details[-1] += f", {share:.2%} of its rows decoded"
    if profile:
        counts = [f"{name.replace('_', ' ')} {count:,}" for name, count in profile.counters.items()]
        details.append(f"took: {', '.join([f'{profile.seconds * 1000:,.2f} ms', *counts])}")
    yield from (f"  {detail}" for detail in details)
    for name, child in children.items():
        yield from (f"  {line}" for line in _format_node(child, f"{name} <- ", profiles, find_index, visited))


def _describe_node(node: PlanNode) -> tuple[str, list[str], Mapping[str, PlanNode]]:
    """Return the title of `node`, its detail lines, and its children by name."""
    match node:
        case Plan():
            return f"DuckDB: {_format_single_line(node.text)}", [], node.inputs
        case MaterializedCte():
            return "Run once", [], {"rows": node.plan}
        case Projection():
            return "Computed columns, with the table's rowids", [], {"rows": node.plan}
        case Mask():
            names = [name if name == stored else f"{stored} AS {name}" for name, stored in node.columns]
            title, details = f"P-trees: mask of {node.table}", [f"columns: {format_list(names)}"]
            if isinstance(node.rows, Plan):
                return title, details, {"rowids": node.rows}
            return title, [f"filter: {node.rows}", *details], {}
        case Scan():
            rowid = (
                ["rowid, in a copy that hides it" if node.is_rowid_hidden else "rowid"]
                if node.rowid_column
                else []
            )
            details = [f"filter: {node.filter}"] if node.filter else []
            details += [f"LIMIT as a filter: {node.top}"] if node.top else []
            columns = format_list([*node.columns, *rowid]) or "none"
            return f"P-trees: scan of {node.table}", [*details, f"columns: {columns}"], {}
        case AggregateScan():
            details = [f"filter: {node.filter}"] if node.filter else []
            details += [f"groups: {format_list(node.keys)}"] if node.keys else []
            details.append(f"aggregates: {', '.join(map(str, node.aggregates))}")
            return (
                f"P-trees: root counts of {node.table}",
                details,
                {"rows": node.region} if node.region else {},
            )
        case SourceScan():
            arguments = [_format_value(node.location), *_format_options(node.options)]
            return (
                f"Loader: source({', '.join(arguments)})",
                [],
                _select_child_nodes({"source": node.location, **node.options}),
            )
        case TableFunctionScan():
            table = node.argument if isinstance(node.argument, str) else "table"
            limit = [] if node.limit is None else [f"LIMIT as top: {node.limit}"]
            others = [
                f"{name} => {t if isinstance(t, str) else '...'}" for name, t in node.table_options.items()
            ]
            title = f"P-trees: {node.function.name}({', '.join([table, *others, *_format_options(node.options)])})"
            return (
                title,
                limit,
                _select_child_nodes({"table": node.argument, **node.table_options, **node.options}),
            )


def _select_child_nodes(values: Mapping[str, Any]) -> dict[str, PlanNode]:
    return {name: value for name, value in values.items() if isinstance(value, Plan | Mask | Projection)}


def _format_options(options: Mapping[str, Any]) -> list[str]:
    return [f"{name} => {_format_value(value)}" for name, value in options.items()]


def _format_value(value: Any) -> str:
    match value:
        case Plan():
            return "..."
        case str():
            return quote_string(redact_passwords(value))
        case list() | tuple():
            return f"[{', '.join(map(_format_value, value))}]"
        case dict():
            return "{" + ", ".join(f"{name}: {_format_value(item)}" for name, item in value.items()) + "}"
        case None:
            return "NULL"
    return f"<{type(value).__name__}>" if hasattr(value, "__len__") else str(value)  # A frame, or a number.


def _format_single_line(text: TokenizedSql) -> str:
    ends = [0, *(token.end for token in text.tokens)]
    return "".join(" " * (t.start > end) + t.text for t, end in zip(text.tokens, ends, strict=False)).strip()
