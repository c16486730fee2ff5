"""Read in-memory tables: pandas, polars, Arrow, DuckDB relations, arrays and dicts of columns.

No data frame library is imported here: if the source is a frame, its library is already in `sys.modules`.
"""

import sys
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import to_arrow
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext, check_column_count
from ptreedb.ingest.objects import convert_numpy_array, convert_objects, format_objects, is_missing
from ptreedb.planes.types import MAX_DECIMAL_PRECISION
lazy from ptreedb.runtime import duckdb_connection


def read_frame(source: Any, context: LoadContext) -> pa.RecordBatchReader:
    """Return the rows of the in-memory object `source`."""
    context.check_allowed_options("a frame or an array")
    if _is_instance(source, "duckdb", "DuckDBPyRelation"):
        return duckdb_connection.stream_relation(None, source, LoadError)
    if _is_instance(source, "polars", "LazyFrame"):
        source = _evaluate_frame(source.collect)
    if _is_instance(source, "dask.dataframe", "DataFrame") or _is_instance(
        source, "dask.dataframe", "Series"
    ):
        source = _evaluate_frame(source.compute)
    if _is_instance(source, "pandas", "Series") or _is_instance(source, "polars", "Series"):
        source = source.to_frame(source.name or "x0")
    if _is_instance(source, "pandas", "DataFrame"):
        return _build_reader([*_get_index_columns(source, context), *source.items()], context)
    if _is_instance(source, "polars", "DataFrame"):
        return _build_reader([(series.name, series) for series in source.get_columns()], context)
    if isinstance(source, pa.Array | pa.ChunkedArray):
        return _build_reader([("x0", source)], context)
    if isinstance(source, pa.RecordBatchReader):
        return source
    if hasattr(source, "__arrow_c_stream__"):
        return pa.RecordBatchReader.from_stream(source)
    if isinstance(source, Mapping):
        return _build_reader(_get_mapping_columns(source), context)
    if isinstance(source, list | tuple) and source and all(isinstance(row, Mapping) for row in source):
        names = dict.fromkeys(name for row in source for name in row)
        return _build_reader([(name, [row.get(name) for row in source]) for name in names], context)
    return _build_reader(_get_array_columns(source), context)


def _evaluate_frame(evaluate: Callable[[], Any]) -> Any:
    try:
        return evaluate()
    except Exception as error:  # A lazy frame runs arbitrary code.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise LoadError(f"The lazy frame cannot be evaluated: {cause}. Correct its query.") from error


def _get_index_columns(frame: Any, context: LoadContext) -> list[tuple[object, Any]]:
    """Return the named levels of a pandas index, except those that duplicate a column."""
    columns: list[tuple[object, Any]] = []
    for level, name in enumerate(frame.index.names):
        labels = frame.index.get_level_values(level)
        if name is None:
            if labels.dtype.kind not in "iu" and len(labels):
                context.notes.append(
                    "The frame's unnamed index is not a column. To make it one, use reset_index()."
                )
        elif name not in frame.columns:
            columns.append((name, labels))
        elif frame[name].ndim > 1 or not labels.equals(sys.modules["pandas"].Index(frame[name])):
            columns.append((f"{name}_index", labels))
    return columns


def _get_mapping_columns(source: Mapping[Any, Any]) -> list[tuple[object, Any]]:
    """Return the columns of a dict. Those of `DataFrame.to_dict()` map row labels to values."""
    if not source or not all(isinstance(column, Mapping) for column in source.values()):
        return list(source.items())
    labels = list(dict.fromkeys(label for column in source.values() for label in column))
    columns = [(name, [column.get(label) for label in labels]) for name, column in source.items()]
    return columns if labels == list(range(len(labels))) else [("index", labels), *columns]


def _is_instance(source: object, module: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def _get_array_columns(source: Any) -> list[tuple[object, Any]]:
    hint = "Pass a file path, a database URL, a data frame or a 2-D array."
    if not (isinstance(source, list | tuple | range) or hasattr(source, "__array__")):
        raise LoadError(f"A value of type {type(source).__name__} is not a table. {hint}")
    # Lists stay Python objects, since numpy would give all their columns one type.
    try:
        array = np.array(source, object) if isinstance(source, list | tuple) else np.asanyarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LoadError(
            f"The {type(source).__name__} cannot be converted to an array: {error}. {hint}"
        ) from None
    if array.ndim == 1 and array.dtype == object and all(isinstance(row, list | tuple) for row in array):
        raise LoadError(
            "The rows differ in length, or there are none. Each row needs a value for every column."
        )
    if array.dtype.names and array.ndim == 1:
        return [(name, array[name]) for name in array.dtype.names]
    if array.ndim not in (1, 2):
        raise LoadError(f"An array of {array.ndim} dimensions is not a table. {hint}")
    columns = (np.asarray(array) if isinstance(array, np.matrix) else array).T if array.ndim == 2 else [array]
    check_column_count(len(columns), "The array")
    return [(f"x{index}", column) for index, column in enumerate(columns)]


def _build_reader(columns: list[tuple[object, Any]], context: LoadContext) -> pa.RecordBatchReader:
    names = [
        " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name) for name, _ in columns
    ]
    arrays = [_to_array(name, values, context) for name, (_, values) in zip(names, columns, strict=True)]
    for name, array in zip(names, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise LoadError(
                f"Column {name!r} has {len(array):,} values, but {names[0]!r} has {len(arrays[0]):,}. "
                "All columns must have the same length."
            )
    return pa.Table.from_arrays(arrays, names).to_reader()


def _to_array(name: str, values: Any, context: LoadContext) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise LoadError(f"Column {name!r} is a single value. Pass a list or an array of values.")
    if isinstance(values, Mapping | Set) or getattr(values, "ndim", 1) > 1:
        raise LoadError(
            f"Column {name!r} is a {type(values).__name__}, not a sequence of values. Pass a list or a 1-D array."
        )
    try:
        if _is_instance(values, "polars", "Series"):
            return _convert_polars_series(values)
        if _is_instance(values, "pandas", "Series") or _is_instance(values, "pandas", "Index"):
            return _convert_pandas_series(values)
        return convert_numpy_array(values) if isinstance(values, np.ndarray) else convert_objects(values)
    except pa.ArrowException, ArithmeticError, TypeError, ValueError:
        context.notes.append(
            f"Column {name!r}: kept as text, because its values have no common storable type."
        )
        return format_objects(values)


def _convert_polars_series(series: Any) -> pa.Array | pa.ChunkedArray:
    polars = sys.modules["polars"]
    if series.dtype in (polars.Int128, polars.UInt128):  # Arrow has no integers of 128 bits.
        decimals = series.cast(polars.String).cast(polars.Decimal(MAX_DECIMAL_PRECISION, 0), strict=False)
        if decimals.null_count() > series.null_count():
            raise OverflowError
        series = decimals
    if series.dtype == polars.Object:
        return convert_objects(series.to_list())
    return series.to_frame().to_arrow().column(0)


def _convert_pandas_series(series: Any) -> pa.Array | pa.ChunkedArray:
    pandas = sys.modules["pandas"]
    dtype = series.dtype
    if isinstance(dtype, pandas.SparseDtype):
        return _convert_pandas_series(pandas.Series(series.array.to_dense()))
    if isinstance(dtype, pandas.CategoricalDtype):
        codes = series.array.codes
        categories = _convert_pandas_series(dtype.categories)
        if isinstance(categories, pa.ChunkedArray):
            categories = categories.combine_chunks()
        return pa.DictionaryArray.from_arrays(to_arrow(codes, codes >= 0), categories)
    if isinstance(dtype, pandas.IntervalDtype):
        return format_objects(series)
    if not isinstance(dtype, np.dtype):
        return pa.array(series)
    if dtype.kind == "O":
        return convert_objects([None if is_missing(value) else value for value in series.tolist()])
    return pa.array(series.to_numpy().astype(dtype.newbyteorder("="), copy=False), from_pandas=True)
