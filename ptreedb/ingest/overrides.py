"""Apply the options `nulls` and `types`, which every kind of source accepts."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Context, Decimal

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ptreedb.common.arrow import text_to_arrow, to_arrow, to_numpy
from ptreedb.common.identifiers import fold_identifier, resolve_column_keys
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext, format_excerpt
from ptreedb.planes import widening
from ptreedb.planes.types import MAX_DECIMAL_PRECISION, is_timespan
lazy from ptreedb.runtime import duckdb_connection

# The default precision would round a marker for a wide DECIMAL.
NULL_MARKER_CONTEXT = Context(prec=76)
SCALAR_TYPES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_string,
    pa.types.is_date,
    pa.types.is_time,
    pa.types.is_timestamp,
    is_timespan,
)


def resolve_requested_types(context: LoadContext, columns: Iterable[str]) -> dict[str, pa.DataType]:
    """Return the Arrow type of each of `columns` that the option `types` names."""
    if not context.options["types"]:
        return {}
    types = {}
    for name, text in resolve_column_keys(context.options["types"], columns).items():
        with duckdb_connection.translate_errors(LoadError, f"The type of column {name!r} is invalid: "):
            null_relation = context.duckdb.sql(f"SELECT NULL::{context.duckdb.sqltype(text)}")
            types[name] = duckdb_connection.fetch_table(context.duckdb, null_relation).schema.types[0]
        if not any(is_type(types[name]) for is_type in SCALAR_TYPES):
            raise LoadError(
                f"Column {name!r} cannot be read as {text}. Choose a number, text, date, time or interval type."
            )
    return types


def is_type_requested(name: str, context: LoadContext) -> bool:
    """Return whether `types` or the table appended to determines the type of column `name`."""
    key = fold_identifier(name)
    return key in context.stored_types or key in map(fold_identifier, context.options["types"] or ())


def is_text_requested(name: str, context: LoadContext) -> bool:
    """Return whether `types` names column `name`, or the table appended to stores it as text."""
    key = fold_identifier(name)
    return context.stored_types.get(key) == pa.string() or key in map(
        fold_identifier, context.options["types"] or ()
    )


def is_type_declared(name: str, context: LoadContext) -> bool:
    """Return whether `types`, the table appended to or an earlier file determines the type of column `name`."""
    return is_type_requested(name, context) or fold_identifier(name) in context.pinned_types


def pin_text_type(name: str, reason: str | None, context: LoadContext) -> None:
    """Exempt column `name` from type inference, unless its type is declared. A `reason` becomes a note."""
    if is_type_declared(name, context):
        return
    context.pinned_types[fold_identifier(name)] = pa.string()
    if reason:
        context.notes.append(
            f"Column {name!r}: kept as text, because {reason}. To convert it, set its type in types."
        )


def apply_overrides(batches: pa.RecordBatchReader, context: LoadContext) -> pa.RecordBatchReader:
    """Apply the options `nulls` and `types` to `batches`. A lossy cast raises LoadError."""
    markers, types = context.options["nulls"], resolve_requested_types(context, batches.schema.names)
    if not markers and not types:
        return batches
    schema = pa.schema([(field.name, types.get(field.name, field.type)) for field in batches.schema])

    def convert_batches() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            arrays = [
                cast_column(replace_null_markers(column, markers), field)
                for column, field in zip(batch, schema, strict=True)
            ]
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, convert_batches())


def cast_column(values: pa.Array, field: pa.Field) -> pa.Array:
    """Return `values` in the type of `field`, or raise an error that names the first value that would change."""
    if (result := _cast_exactly(values, field.type)) is not None:
        return result
    index = bisect_left(
        range(len(values)), True, key=lambda last: _cast_exactly(values[: last + 1], field.type) is None
    )
    value = values[index : index + 1]
    text = _cast_exactly(value, pa.string())
    excerpt = format_excerpt(text[0].as_py()) if text else "in it"
    drops_time = pa.types.is_timestamp(values.type) and pa.types.is_date(field.type)
    cause = "it has times of day, such as" if drops_time else f"it cannot hold the {values.type} value"
    raise LoadError(
        f"Column {field.name!r} does not fit {field.type}: {cause} {excerpt}. "
        "Set another type in types, or convert it with CAST in a query."
    )


def _cast_exactly(values: pa.Array, target: pa.DataType) -> pa.Array | None:
    """Return the cast, or None if it would round, overflow or reinterpret a value. Arrow's safe cast may."""
    source = values.type
    if source == target or (is_timespan(source) and is_timespan(target)) or values.null_count == len(values):
        return widening.cast_losslessly(values, target)
    try:
        if pa.types.is_string(source) and pa.types.is_floating(target):
            doubles = values.cast(pa.float64())
            overflows = pc.any(pc.and_(pc.is_inf(doubles), pc.match_substring_regex(values, "[0-9]"))).as_py()
            return None if overflows else _cast_exactly(doubles, target)
        if pa.types.is_string(source) or pa.types.is_string(target):
            return values.cast(target)
        if _is_number(source) and _is_number(target):
            return _cast_number(values, target)
        if pa.types.is_temporal(source) != pa.types.is_temporal(target) and not pa.types.is_duration(source):
            return None  # The unit of such a number is unknown.
        result = values.cast(target)
        return result if result.cast(source).equals(values) else None
    except pa.ArrowException:
        return None


def _cast_number(values: pa.Array, target: pa.DataType) -> pa.Array | None:
    if pa.types.is_floating(values.type) and pa.types.is_integer(target):
        return values.cast(target)
    result = widening.cast_losslessly(values, target)
    if result is None and pa.types.is_integer(values.type) and pa.types.is_floating(target):
        # Arrow refuses every integer past the float's precision, even one such as 10**18 that it holds.
        return widening.cast_losslessly(values.cast(pa.decimal128(MAX_DECIMAL_PRECISION)), target)
    if result is None and values.type == pa.float64() and target == pa.float32():
        result = values.cast(target)  # 0.1 fits FLOAT, because it prints with the same digits.
        printed = result.cast(pa.string()).cast(values.type)
        is_preserved = pc.or_(pc.or_(pc.equal(printed, values), pc.equal(result, values)), pc.is_nan(values))
        return result if pc.all(is_preserved).as_py() else None
    return result


def _is_number(type_: pa.DataType) -> bool:
    return pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_)


def replace_null_markers(values: pa.Array, markers: Sequence[str]) -> pa.Array:
    """Replace each value that is in `markers` with NULL. Numeric columns are compared by value."""
    if (
        not markers
        or pa.types.is_boolean(values.type)
        or not any(is_type(values.type) for is_type in SCALAR_TYPES)
    ):
        return values
    typed_markers = []
    for marker in markers:
        with suppress(ArithmeticError, pa.ArrowException):  # The type cannot represent this marker.
            text = (
                f"{Decimal(marker).normalize(NULL_MARKER_CONTEXT):f}" if _is_number(values.type) else marker
            )
            typed_markers.append(text_to_arrow([text]).cast(values.type))
    if not typed_markers:
        return values
    return mask_values(values, ~to_numpy(pc.is_in(values, pa.concat_arrays(typed_markers)), bool))


def mask_values(values: pa.Array, is_valid: np.ndarray) -> pa.Array:
    """Return `values` with NULL wherever `is_valid` is false."""
    if is_valid.all():
        return values
    return values.filter(
        to_arrow(np.ones(len(is_valid), bool), is_valid), null_selection_behavior="emit_null"
    )
