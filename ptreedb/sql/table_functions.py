"""The table functions that ptreedb adds to SQL. They share their option declarations with the Python API.

The operators are imported lazily, so that other statements do not load their kernels.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ptreedb.common.identifiers import fold_identifier
from ptreedb.common.options import Option, check_options
from ptreedb.errors import QueryError
from ptreedb.ingest.options import LOAD_OPTIONS
from ptreedb.operators.options import (
    EVALUATE_OPTIONS,
    NEIGHBORHOOD_OPTIONS,
    NEIGHBORS_OPTIONS,
    OUTLIERS_OPTIONS,
    NeighborhoodOptions,
    NeighborsOptions,
    OutlierOptions,
)
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.storage import Snapshot
lazy from ptreedb.operators.evaluate import evaluate_methods
lazy from ptreedb.operators.outliers.planner import find_outliers, find_usable_index, plan_outliers
lazy from ptreedb.operators.point_query import find_neighborhood, find_neighbors
lazy from ptreedb.operators.result import OperatorResult, build_result_table, get_result_names

Options = Mapping[str, Any]


@dataclass(frozen=True)
class FunctionCall:
    """The arguments of one call. `referenced_names` and `limit` are as in `TableFunctionScan`."""

    snapshot: Snapshot
    options: Options
    workers: ThreadPool
    referenced_names: Collection[str] | None
    limit: int | None

    @property
    def columns(self) -> list[str] | None:
        """The table columns to include in the result. A reference to `x_1` may be a renamed `x`."""
        if self.referenced_names is None:
            return None
        stems = {name[:end] for name in self.referenced_names for end in range(len(name)) if name[end] == "_"}
        requested_names = stems.union(self.referenced_names)
        return [name for name in self.snapshot.schema.names if fold_identifier(name) in requested_names]


@dataclass(frozen=True)
class TableFunction:
    """A function whose first argument is a table, a file or a subquery.

    `validate_options` runs before the argument is read. `select_rows` is set if the result is a subset of the
    table's rows, which can then be aggregated without decoding them.
    """

    name: str
    options: tuple[Option, ...]
    validate_options: Callable[[Options], Options]
    execute: Callable[[FunctionCall], OperatorResult]
    select_rows: Callable[[Snapshot, Options], PTree] | None = None


class PointOption(Option):
    """A mapping from column name to value. The operator validates it against the table."""

    def check(self, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise QueryError(
                "Option point must map columns to values, as in point => {amount: 60, items: 2}."
            )
        return value


POINT = PointOption("point", "text", "A value for each column to measure on.")


def _validate_outliers(options: Options) -> Options:
    return OutlierOptions.parse(options).to_dict()


def _execute_outliers(call: FunctionCall) -> OperatorResult:
    snapshot, options, workers = call.snapshot, OutlierOptions.parse(call.options), call.workers
    if call.limit is not None:
        top = find_outliers(snapshot, replace(options, top=call.limit), workers, call.columns, why=False)
        if top.table.num_rows == call.limit:  # Otherwise the LIMIT may include unscored rows.
            return top
    return find_outliers(snapshot, options, workers, call.columns)


def plan_index_name(call: FunctionCall) -> str | None:
    """Return the stored index that a call of `outliers` would try."""
    options = OutlierOptions.parse(call.options)
    options = options if call.limit is None else replace(options, top=call.limit)
    match = find_usable_index(plan_outliers(call.snapshot, options, call.workers))
    return match.index.name if match else None


def _execute_evaluate(call: FunctionCall) -> OperatorResult:
    return evaluate_methods(call.snapshot, call.options, call.workers)


def _execute_neighbors(call: FunctionCall) -> OperatorResult:
    point, options = _split_point_option(call.options)
    return find_neighbors(call.snapshot, point, NeighborsOptions.parse(options), call.workers)


def _select_neighborhood(snapshot: Snapshot, options: Options) -> PTree:
    point, other_options = _split_point_option(
        {name: value for name, value in options.items() if name != "where"}
    )
    return find_neighborhood(snapshot, point, NeighborhoodOptions.parse(other_options), options.get("where"))


def _execute_neighborhood(call: FunctionCall) -> OperatorResult:
    snapshot, rows = call.snapshot, _select_neighborhood(call.snapshot, call.options)
    values = snapshot.read(call.columns, rows, call.workers)
    table = build_result_table(rows.to_numpy(), values, {}, get_result_names(snapshot.schema.names, []))
    return OperatorResult(
        table, [], ["rowid", *(snapshot.get_column(name).name for name in call.options["point"])]
    )


def _split_point_option(options: Options) -> tuple[Options, Options]:
    other_options = dict(options)
    return POINT.check(other_options.pop("point", None)), other_options


def _declare_function(name: str, options: tuple[Option, ...], *implementations: Any) -> TableFunction:
    return TableFunction(name, options, partial(check_options, options), *implementations)


TABLE_FUNCTIONS = {
    function.name: function
    for function in (
        TableFunction("outliers", OUTLIERS_OPTIONS, _validate_outliers, _execute_outliers),
        _declare_function("evaluate", EVALUATE_OPTIONS, _execute_evaluate),
        _declare_function("neighbors", (POINT, *NEIGHBORS_OPTIONS), _execute_neighbors),
        _declare_function(
            "neighborhood", (POINT, *NEIGHBORHOOD_OPTIONS), _execute_neighborhood, _select_neighborhood
        ),
    )
}

FUNCTION_OPTIONS = {
    name: [option.name for option in options if option.kind != "rows"]
    for name, options in [("source", LOAD_OPTIONS), *((f.name, f.options) for f in TABLE_FUNCTIONS.values())]
}
"""The names of each table function's options."""
