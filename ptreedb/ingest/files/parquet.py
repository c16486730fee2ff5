"""Read one Parquet file, and guard against the values that pyarrow would change or omit.

pyarrow is the reader, because DuckDB reads a wide decimal as a float and drops the nanoseconds of a timestamp with
a zone.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ptreedb.common.arrow import get_validity, to_arrow, to_numpy
from ptreedb.errors import LoadError
from ptreedb.ingest.context import LoadContext
from ptreedb.ingest.files.discovery import SourceFile
from ptreedb.planes import intervals
lazy from ptreedb.common.identifiers import quote_path
lazy from ptreedb.runtime import duckdb_connection

BATCH_ROWS = 1 << 17
CELLS_PER_BATCH = 1 << 22
READ_BYTES = 1 << 16  # Or else each column of a row group is read whole, however large.
NANOSECOND_RANGE_MS = 2**63 // 10**6


def read_parquet(
    stream: pa.NativeFile, file: SourceFile, context: LoadContext
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema and the batches of `file`, which is open as `stream`."""
    parquet = _open_parquet(stream)
    if (unit := _choose_int96_unit(stream, parquet, file)) != "ns":
        parquet = _open_parquet(stream, unit)
    schema = parquet.schema_arrow
    batch_rows = min(BATCH_ROWS, CELLS_PER_BATCH // max(1, len(schema)) + 1)

    def read_batches() -> Iterator[pa.RecordBatch]:
        row_count = 0
        for batch in parquet.iter_batches(batch_rows, use_threads=context.workers.threads > 1):
            row_count += len(batch)
            yield batch
        metadata = parquet.metadata
        expected = sum(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
        # pyarrow stops at a data page without values, which the format allows.
        if (
            row_count < expected
            and metadata.num_row_groups == 1
            and not any(map(_has_nanoseconds, schema.types))
        ):
            prefix = f"{file.name} cannot be read: "
            with duckdb_connection.translate_errors(LoadError, prefix):
                relation = context.duckdb.sql(
                    f"FROM read_parquet({quote_path(file.path)}, hive_partitioning = false) OFFSET {row_count}"
                )
            for batch in duckdb_connection.stream_relation(context.duckdb, relation, LoadError, prefix):
                row_count += len(batch)
                yield batch.rename_columns(schema.names).cast(schema)
        if row_count != expected:
            raise LoadError(
                f"{file.name} declares {expected:,} rows, but {row_count:,} can be read. "
                "Copy it again, or rewrite it with the program that created it."
            )

    interval_names = {column.path for column in parquet.schema if column.converted_type == "INTERVAL"}
    if not interval_names:
        return schema, read_batches()
    decoded_schema = pa.schema(
        field.with_type(intervals.INTERVAL) if field.name in interval_names else field for field in schema
    )
    return decoded_schema, (_decode_intervals(batch, decoded_schema) for batch in read_batches())


def _decode_intervals(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Convert INTERVAL columns, which pyarrow reads as 12 bytes: months, days and milliseconds."""

    def decode_column(values: pa.Array, type_: pa.DataType) -> pa.Array:
        if values.type == type_:
            return values
        months, days, milliseconds = to_numpy(values, "3u4").T.astype(np.int64)
        parts = np.rec.fromarrays([months, days, milliseconds * 10**6], intervals.PARTS)
        return to_arrow(parts, get_validity(values), type_)

    return pa.RecordBatch.from_arrays(
        list(map(decode_column, batch.columns, schema.types, strict=True)), schema=schema
    )


def _has_nanoseconds(type_: pa.DataType) -> bool:
    return getattr(type_, "unit", None) == "ns"


def _open_parquet(stream: pa.NativeFile, int96_unit: str = "ns") -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        pre_buffer=False,
        buffer_size=READ_BYTES,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def _choose_int96_unit(stream: pa.NativeFile, parquet: pq.ParquetFile, file: SourceFile) -> str:
    """Return the unit that holds every INT96 timestamp. pyarrow overflows or truncates without an error."""
    names = [
        column.name
        for column in parquet.schema
        if column.physical_type == "INT96" and column.path == column.name
    ]
    if not names:
        return "ns"
    fits_ns = fits_us = True
    readers = [
        _open_parquet(stream, unit).iter_batches(BATCH_ROWS, columns=names) for unit in ("ms", "us", "ns")
    ]
    for batches in zip(*readers, strict=True):
        for columns in zip(*(batch.columns for batch in batches), strict=True):
            ms, us, ns = (to_numpy(column.drop_null(), np.int64) for column in columns)
            is_in_ns_range = np.abs(ms) < NANOSECOND_RANGE_MS
            fits_ns &= bool(is_in_ns_range.all())
            fits_us &= bool((us // 1000 == ms).all() and not (ns[is_in_ns_range] % 1000).any())
    if fits_ns or fits_us:
        return "ns" if fits_ns else "us"
    raise LoadError(
        f"The INT96 timestamps in {file.name} (columns {', '.join(map(repr, names))}) fit neither nanoseconds, "
        "which span 1677 to 2262, nor microseconds. Rewrite the file with TIMESTAMP_MICROS."
    )
