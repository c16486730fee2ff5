"""Read files, databases and data frames as typed Arrow record batches.

options          option declarations
context          the state of one load
source           reader dispatch, and the steps common to all readers
overrides        the options `nulls` and `types`
frames           pandas, polars, Arrow, DuckDB relations and arrays
objects          Python objects and numpy arrays
arrow_encodings  dictionaries, views and extension types
descriptors      file reads that preserve POSIX locks
files/           delimited text, workbooks, JSON, Parquet and Arrow
databases/       SQLite, DuckDB, PostgreSQL and MySQL
layout/          header, footer and data row detection
inference/       type inference for untyped sources

Readers are imported lazily.
"""

from contextlib import AbstractContextManager
from typing import Any

lazy import pyarrow as pa

from ptreedb.runtime.threads import ThreadPool
lazy from ptreedb.ingest.source import EMPTY_TARGET_KEY, Source, open_reader

__all__ = ["describe_append_target", "open_source"]


def describe_append_target(schema: pa.Schema, row_count: int) -> pa.Schema:
    """Return the `like` argument for a table. Rows of an unknown unit or format restrict what can be appended."""
    return schema if row_count else schema.with_metadata({EMPTY_TARGET_KEY: b""})


def open_source(
    source: object, workers: ThreadPool, /, like: pa.Schema | None = None, **options: Any
) -> AbstractContextManager[Source]:
    """Open a path, URL or in-memory object. The result's `notes` are complete once `batches` is exhausted.

    `like` is the schema of the table to append to. Untyped columns are parsed as the types in it.
    """
    return open_reader(source, workers, like, options)
