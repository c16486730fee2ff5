"""Aggregates of a column under a mask. As in SQL, they skip NULLs, and all but count are NULL for no input.

Counts, exact sums, minima and maxima come from root counts in one shared pass, and quantiles from a search over
root counts. Variances, and sums of floats that are not short decimals, are computed from decoded values.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common.identifiers import quote_identifier
from ptreedb.common.messages import make_unknown_name_error
from ptreedb.errors import QueryError
from ptreedb.planes import quantiles, types
from ptreedb.planes.accumulators import (
    Accumulator,
    CountAccumulator,
    MinMaxAccumulator,
    SumAccumulator,
    run_grouped_accumulators,
)
from ptreedb.planes.column import PlaneColumn
from ptreedb.planes.encoding import IEEE, SINGLE
from ptreedb.ptree import PTree, Selection

MOMENT_BATCH_WORDS = 1024  # The values of a batch stay in the CPU cache between passes.


class Aggregate(NamedTuple):
    """A call of one of FUNCTIONS. A count without `column` counts rows. `parameter` is a quantile's q, or ddof.

    count returns an int, and sum an int, Decimal or float, following the column's type. mean, std and variance
    return a float. The others, and all on durations and intervals, return an Arrow array of one value.
    """

    function: str
    column: Any = None
    parameter: Any = None


# An accumulator, and the finalizer that computes the aggregate from its result and the rows.
Plan = tuple[Accumulator, Callable[[Any, PTree], Any]]


def compute_aggregates(rows: PTree, aggregates: Sequence[Aggregate]) -> list[Any]:
    return aggregate_groups(rows, [PTree(rows.layout)], aggregates)[0]


def aggregate_groups(
    rows: PTree, groups: Sequence[PTree], aggregates: Sequence[Aggregate]
) -> list[list[Any]]:
    """Return, for each group, the `aggregates` of the `rows` in that group."""
    plans = [_plan_aggregate(each, rows) for each in aggregates]
    if any(map(_decodes_values, aggregates)):
        rows.materialize()  # Otherwise the filter would run twice.
    group_states = run_grouped_accumulators(
        rows, [group.true_program for group in groups], [accumulator for accumulator, _ in plans]
    )
    results = []
    for group, states in zip(groups, group_states, strict=True):
        group_rows = rows.coalesce_false() & group.coalesce_false() if group.true_program else rows
        results.append(
            [finalize(state, group_rows) for (_, finalize), state in zip(plans, states, strict=True)]
        )
    return results


def compute_scalar_aggregate(
    function: str, column: PlaneColumn, where: PTree | None = None, parameter: Any = None
) -> Any:
    """Return one aggregate as a Python value."""
    [result] = compute_aggregates(
        column.rows.resolve_row_filter(where), [Aggregate(function, column, parameter)]
    )
    try:
        return result[0].as_py() if isinstance(result, pa.Array) else result
    except OverflowError, ValueError:
        raise QueryError(
            f"The {function} of column {column.name!r} is a value that Python's types cannot hold. "
            "Query it in SQL and call arrow() on the result."
        ) from None


def _plan_aggregate(aggregate: Aggregate, rows: PTree) -> Plan:
    if aggregate.function not in FUNCTIONS:
        raise make_unknown_name_error("aggregate", aggregate.function, FUNCTIONS)
    if aggregate.column is not None:
        aggregate.column.rows.resolve_row_filter(rows)
        if aggregate.function != "count":
            aggregate.column.require_scalar(aggregate.function)
    return FUNCTIONS[aggregate.function](*aggregate)


def _decodes_values(aggregate: Aggregate) -> bool:
    if aggregate.function in ("sum", "mean"):
        return any(chunk.encoding.form in (IEEE, SINGLE) for chunk in aggregate.column.chunks)
    return aggregate.function not in ("count", "min", "max")


def _plan_count(_: str, column: PlaneColumn | None, parameter: None) -> Plan:
    return CountAccumulator(column.non_null_program if column else ()), lambda count, rows: count


def _plan_min_max(function: str, column: PlaneColumn, parameter: None) -> Plan:
    return MinMaxAccumulator(column.chunks, function == "max"), lambda ordinal, rows: column.decode_ordinals(
        [ordinal]
    )


def _plan_sum(function: str, column: PlaneColumn, parameter: None) -> Plan:
    _require_numbers(function, column)
    scale = types.get_scale(column.type)

    def finalize_key_sums(sums: list[tuple[int, int]], rows: PTree) -> Any:
        counts, keys = zip((0, 0), *sums, strict=True)
        if not (count := sum(counts)):
            return None
        if column.is_float:
            digits = [0, *(chunk.encoding.digits for chunk in column.chunks)]
            max_digits = max(digits)
            total = sum(key * 10 ** (max_digits - each) for key, each in zip(keys, digits, strict=True))
            return total / (10**max_digits * (count if function == "mean" else 1))
        if types.is_timespan(column.type):
            return _to_timespan(function, column, Fraction(sum(keys), count if function == "mean" else 1))
        if function == "mean":
            return sum(keys) / (10**scale * count)
        return Decimal(f"{sum(keys)}e-{scale}") if pa.types.is_decimal(column.type) else sum(keys)

    def sum_decoded_floats(count: int, rows: PTree) -> float | None:
        def sum_selection(selection: Selection) -> float:
            return column.chunks[selection.segment].sum_floats(selection)

        total = sum(column.layout.workers.map(sum_selection, rows.selections))
        return total / (count if function == "mean" else 1) if count else None

    if _decodes_values(Aggregate(function, column)):
        return CountAccumulator(column.non_null_program), sum_decoded_floats
    return SumAccumulator(column.chunks), finalize_key_sums


def _plan_variance(function: str, column: PlaneColumn, ddof: int | None) -> Plan:
    _require_numbers(function, column)
    ddof = 1 if ddof is None else ddof
    if ddof not in (0, 1):
        raise QueryError(f"ddof={ddof!r} is invalid. Pass 1 for a sample or 0 for a population.")

    def finalize(count: int, rows: PTree) -> Any:
        if count <= ddof:
            return None
        variance = _sum_squared_deviations(column, column.exclude_nulls(rows)) / (count - ddof)
        if types.is_timespan(column.type):
            return _to_timespan(function, column, math.sqrt(variance))
        return math.sqrt(variance) if function == "std" else variance

    return CountAccumulator(column.non_null_program), finalize


def _sum_squared_deviations(column: PlaneColumn, rows: PTree) -> float:
    def compute_moments(selection: Selection) -> tuple[int, float, float, float]:
        values = np.empty(selection.row_count)
        column.chunks[selection.segment].read_floats(selection, values, column.origin_key)
        with np.errstate(all="ignore"):
            first = values[0]  # Unlike a rounded mean, a stored value gives exact deviations.
            values -= first
            mean = values.mean()
            values -= mean
            return selection.row_count, first, mean, np.square(values, out=values).sum()

    batches = [
        selection.slice_words(start, start + MOMENT_BATCH_WORDS)
        for selection in rows.selections
        for start in range(0, len(selection.words), MOMENT_BATCH_WORDS)
    ]
    counts, firsts, means, squares = np.array(column.layout.workers.map(compute_moments, batches)).T
    with np.errstate(all="ignore"):
        means += firsts - firsts[0]
        return float(squares.sum() + (counts * (means - np.average(means, weights=counts)) ** 2).sum())


def _plan_quantile(function: str, column: PlaneColumn, q: Any) -> Plan:
    if not isinstance(q, Real | Decimal | Fraction) or not 0 <= float(q) <= 1:
        raise QueryError(f"The quantile {q!r} is not a number from 0 to 1. The median is 0.5.")
    is_discrete = function == "quantile_disc" or column.type in (pa.string(), pa.binary(), pa.bool_())
    compute = quantiles.compute_discrete_quantile if is_discrete else quantiles.compute_continuous_quantile
    return CountAccumulator(column.non_null_program), lambda count, rows: compute(column, rows, count, q)


def _to_timespan(function: str, column: PlaneColumn, ticks: Fraction | float) -> pa.Array:
    try:
        return column.decode_ordinals([round(ticks)])
    except OverflowError:
        raise QueryError(
            f"The {function} of column {column.name!r} overflows its type {column.type}. "
            f"Compute it in SQL on epoch({quote_identifier(column.name)})."
        ) from None


def _require_numbers(function: str, column: PlaneColumn) -> None:
    if types.is_timespan(column.type) and function != "variance":
        return
    if column.is_text or column.is_binary or pa.types.is_temporal(column.type):
        raise QueryError(
            f"Column {column.name!r} has type {column.type}, but {function} requires numbers. Use min, max or median."
        )


FUNCTIONS: dict[str, Callable[..., Plan]] = {
    "count": _plan_count,
    "sum": _plan_sum,
    "mean": _plan_sum,
    "std": _plan_variance,
    "variance": _plan_variance,
    "min": _plan_min_max,
    "max": _plan_min_max,
    "quantile": _plan_quantile,
    "quantile_disc": _plan_quantile,
}
