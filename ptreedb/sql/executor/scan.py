"""Execute a Scan as a stream of Arrow record batches."""

from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import pyarrow as pa

from ptreedb.common.arrow import to_arrow
from ptreedb.common.identifiers import quote_identifier
from ptreedb.planes import PlaneColumn, quantiles
from ptreedb.ptree import PTree, Selection
from ptreedb.runtime import duckdb_connection
from ptreedb.sql.logical_types import cast_logical_types
from ptreedb.sql.plan import Scan, TopRows
from ptreedb.storage import Snapshot

BATCH_WORDS = 2048  # 64 rows per word. DuckDB processes each batch on one thread.
MIN_TOP_FILTER_ROWS = 1 << 16  # DuckDB finds the top of fewer rows faster.
MAX_MERGED_BYTES = 16 << 20
MAX_DICTIONARY_SIZE = 8192  # DuckDB rereads the dictionary for each batch, so a larger one is slower.
DICTIONARY_TEXT = pa.dictionary(pa.int64(), pa.string())
NO_COLUMNS = pa.schema([("#", pa.null())])  # DuckDB needs a column, even to count rows.


def build_scan_schema(snapshot: Snapshot, scan: Scan) -> pa.Schema:
    columns = map(snapshot.get_column, scan.columns)
    fields = [
        snapshot.schema.field(column.name).with_type(
            DICTIONARY_TEXT if _is_dictionary_encoded(column) else column.type
        )
        for column in columns
    ]
    fields += [pa.field(scan.rowid_column, pa.int64())] if scan.rowid_column else []
    return pa.schema(fields) if fields else NO_COLUMNS


def select_top_rows(snapshot: Snapshot, top: TopRows, rows: PTree) -> PTree:
    """Return a subset of `rows` that contains `top`."""
    if snapshot.row_count < MIN_TOP_FILTER_ROWS:
        return rows
    column = snapshot.get_column(top.column)
    count = (non_null := column.exclude_nulls(rows)).root_count
    if count < 2 * top.limit:
        return rows
    rank = count - top.limit if top.is_descending else top.limit - 1
    [bound] = quantiles.select_ordinals(column, non_null, [rank])
    start, stop = (bound, None) if top.is_descending else (None, column.get_successor(bound))
    return quantiles.filter_range(column, non_null, start, stop)


def read_scan_batches(snapshot: Snapshot, scan: Scan, rows: PTree) -> Iterator[pa.RecordBatch]:
    """Yield the batches of `rows`. DuckDB pulls serially, so several are decoded in parallel ahead of it."""
    fields, workers = build_scan_schema(snapshot, scan), snapshot.layout.workers

    def read_column(task: tuple[Selection, pa.Field]) -> pa.Array:
        selection, field = task
        if fields is NO_COLUMNS:
            return pa.nulls(selection.row_count)
        if field.name == scan.rowid_column:
            return to_arrow(snapshot.layout.get_rowids(selection))
        column = snapshot.get_column(field.name)
        return (
            _read_dictionary_array(column, selection)
            if field.type == DICTIONARY_TEXT
            else column.read_selection(selection)
        )

    def read_batches(selections: list[Selection]) -> list[pa.RecordBatch]:
        arrays = iter(workers.map(read_column, product(selections, fields)))
        return [
            pa.RecordBatch.from_arrays(list(islice(arrays, len(fields))), schema=fields) for _ in selections
        ]

    pending = _split_selections(snapshot, rows)
    decoded_bytes = sum(segment.decoded_bytes for segment in snapshot.descriptor.entry.segments)
    if snapshot.row_count <= 64 * BATCH_WORDS and decoded_bytes <= MAX_MERGED_BYTES:
        # As with a small table of DuckDB's own, `list(x)` and `first(x)` then see the rows in order.
        yield from pa.Table.from_batches(read_batches(list(pending)), fields).combine_chunks().to_batches()
    batch_count = 1  # The first batch may satisfy a LIMIT.
    while selections := list(islice(pending, batch_count)):
        yield from read_batches(selections)
        batch_count = -(-2 * workers.threads // len(fields))


def _split_selections(snapshot: Snapshot, rows: PTree) -> Iterator[Selection]:
    words, layout = rows.materialize().words, snapshot.layout
    for segment in range(len(layout.rowid_ranges)):
        for selection in layout.select_words(words, range(segment, segment + 1)):
            for start in range(0, len(selection.words), BATCH_WORDS):
                yield selection.slice_words(start, start + BATCH_WORDS)
            snapshot.release_pages_if_large()


def _is_dictionary_encoded(column: PlaneColumn) -> bool:
    return column.is_text and all(
        chunk.has_values and chunk.encoding.max_code < MAX_DICTIONARY_SIZE for chunk in column.chunks
    )


def _read_dictionary_array(column: PlaneColumn, selection: Selection) -> pa.Array:
    chunk = column.chunks[selection.segment]
    return pa.DictionaryArray.from_arrays(chunk.read_indices(selection), chunk.dictionary, safe=False)


def add_cardinality_estimate(
    cursor: duckdb_connection.Connection, stream: Any, row_count: int
) -> duckdb_connection.Relation:
    """Return `stream` as a relation whose estimated cardinality in DuckDB is `row_count`.

    DuckDB estimates one row for any stream, so it could build a join's hash table on the largest input. The
    added UNION branch has an estimate of `row_count` and returns no rows.
    """
    name = quote_identifier(stream.schema.names[0])
    empty_source = "FROM range(1) WHERE random() < 0"
    empty_branch = f"SELECT NULL AS {name} FROM range({row_count}), ({empty_source})"
    relation = cursor.from_arrow(stream).query("stream", f"FROM stream UNION ALL BY NAME {empty_branch}")
    assert relation is not None  # None is returned only for statements other than queries.
    return relation


def copy_with_rowids(cursor: duckdb_connection.Connection, name: str, rows: pa.Table) -> None:
    """Create a DuckDB table with each row at its rowid: pad with NULL rows, then delete the padding."""
    cursor.register("#rows", cast_logical_types(cursor, rows, rows.schema))
    table = quote_identifier(name)
    copy = f"""
        CREATE TEMP TABLE {table} AS
        SELECT stored.* EXCLUDE (rowid)
        FROM range({rows["rowid"][-1].as_py() + 1 if rows.num_rows else 0}) AS positions (position)
        LEFT JOIN "#rows" AS stored ON stored.rowid = positions.position ORDER BY positions.position;
        DELETE FROM {table} WHERE rowid NOT IN (SELECT rowid FROM "#rows");
        DROP VIEW "#rows"
    """
    duckdb_connection.run_interruptibly(cursor, lambda: cursor.execute(copy))
