"""Builds an index. The rows are sorted in runs that fit in memory, and each run is a subtree of the count tree.

For d columns, the index has these matrices:

    rows      d values, then the rowid; in the order of the leaves
    cells     for each leaf: d minimums, d maximums, its row count, and its depth
    sample    d values, then the two halves of the row's hash
    tails     for each column: its smallest values, then its largest ones negated; both ascending
    isolated  d values, then the k-distance; only if there is one run

An index lacks `sample` or `tails` if the memory limit is too low to compute them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureSpec, decode_features, is_finite
from ptreedb.features.scaling import Scaling
from ptreedb.operators.outliers.indexed.isolated import LIST_K, list_isolated_points
from ptreedb.operators.outliers.indexed.reader import MAX_MIXED_DUPLICATES
from ptreedb.operators.outliers.indexed.sample import HashedSample, can_scan_sample, scan_sample
from ptreedb.operators.outliers.indexed.scaling import (
    ColumnSummary,
    get_tail_size,
    scale_summaries,
    scan_scaling,
)
from ptreedb.operators.outliers.indexed.selection import METADATA_VERSION, describe_encoding
from ptreedb.operators.outliers.memory_estimate import estimate_tree_row_bytes, get_available_bytes
from ptreedb.planes import PlaneColumn
from ptreedb.ptree import PTree, Selection, node
from ptreedb.search.metric import MAX_FLOAT
from ptreedb.search.tree import SpatialTree, build_tree
from ptreedb.storage import IndexWriter, Snapshot
from ptreedb.storage.manifest import to_json

MAX_MAGNITUDE = MAX_FLOAT / 4  # so that no range overflows
MAX_COLUMNS = 256
WORDS_PER_BLOCK = 1024
# Both tails and their copies while a query merges them, in half of the available memory
TAIL_BYTES_PER_VALUE = 64


def build_index(snapshot: Snapshot, writer: IndexWriter) -> None:
    """The `IndexBuilder` of every database."""
    columns, workers = list(map(snapshot.get_column, writer.columns)), snapshot.layout.workers
    _validate_columns(writer.name, columns)
    features = [FeatureSpec.from_column(column, snapshot.rows) for column in columns]
    excluded = _find_excluded_rowids(features, snapshot)
    writer.write_excluded_rowids(excluded)
    rows = snapshot.rows
    if excluded:
        rows -= PTree.from_rowids(rows.layout, node.to_numbers(excluded))
    if not rows.root_count:
        return

    scaling = _write_statistics(features, snapshot, rows, writer)
    row_bytes = estimate_tree_row_bytes(len(features)) + 32
    runs = list(_split_runs(rows, get_available_bytes(workers.memory_limit) * 3 // 4 // row_bytes))
    if len(runs) > 1 and can_scan_sample(rows.root_count, workers):
        writer.append_matrix("sample", list(scan_sample(features, snapshot, rows, workers).to_matrix()))
    for number, run in enumerate(runs):
        rowids = np.concatenate(list(map(snapshot.layout.get_rowids, run)))
        tree = build_tree(_read_run(features, snapshot, run), scaling.metric, workers)
        writer.append_matrix("cells", _describe_leaves(tree, root_depth=min(number + 1, len(runs) - 1)))
        if len(runs) == 1:
            sample = HashedSample.from_points(tree.points, tree.first_row, tree.row_count, workers)
            writer.append_matrix("sample", list(sample.to_matrix()))
            if tree.point_count > LIST_K:
                writer.append_matrix("isolated", list_isolated_points(tree, workers))
        points, counts, rowids = tree.points, tree.counts, rowids.take(tree.rows)
        del tree
        values = points if len(counts) == len(rowids) else points.repeat(counts, axis=1)
        writer.append_matrix("rows", [*values, rowids])
        del points, values


def _write_statistics(
    features: Sequence[FeatureSpec], snapshot: Snapshot, rows: PTree, writer: IndexWriter
) -> Scaling:
    """Write the tails and the metadata, and return the scaling under which the rows are to be sorted."""
    workers, tail_size = snapshot.layout.workers, get_tail_size(rows.root_count)
    # A batch is as long as a tail, so that merging the two takes linear time in all.
    runs = list(_split_runs(rows, max(tail_size, 64 * WORDS_PER_BLOCK)))

    def summarize_column(feature: FeatureSpec) -> ColumnSummary:
        return ColumnSummary.from_batches((_read_run([feature], snapshot, run)[0] for run in runs), tail_size)

    scaling, summaries = None, []
    if TAIL_BYTES_PER_VALUE * tail_size * len(features) <= get_available_bytes(workers.memory_limit):
        summaries = workers.map(summarize_column, features)
        writer.append_matrix("tails", [tail.values for _, *tails in summaries for tail in tails])
        scaling = scale_summaries(features, summaries, "auto")
    scaling = scaling or scan_scaling(features, snapshot, rows, "auto", workers)
    metadata = {
        "version": METADATA_VERSION,
        "encodings": list(map(describe_encoding, features)),
        "sums": [summary.to_fields() for summary in summaries],
        "weights": scaling.metric.weights[0].tolist(),
    }
    writer.write_metadata(to_json(metadata))
    return scaling


def _read_run(features: Sequence[FeatureSpec], snapshot: Snapshot, run: Sequence[Selection]) -> np.ndarray:
    offsets = np.cumsum([0, *(selection.row_count for selection in run)])
    values = np.empty((len(features), offsets[-1]))

    def read_selection(i: int) -> None:
        decode_features(features, snapshot, run[i], values[:, offsets[i] : offsets[i + 1]])
        snapshot.release_pages_if_large(run[i].segment)

    snapshot.layout.workers.map(read_selection, range(len(run)))
    return values


def _validate_columns(name: str, columns: Sequence[PlaneColumn]) -> None:
    if len(columns) > MAX_COLUMNS:
        raise QueryError(f"Index {name!r} has {len(columns):,} columns. Use at most {MAX_COLUMNS:,}.")
    for column in columns:
        if column.is_text or not column.is_measurable or pa.types.is_null(column.type):
            raise QueryError(
                f"Index {name!r} cannot have column {column.name!r} of type {column.type}, because an index takes "
                "only numbers, booleans and times. Use an index without that column: filters need none."
            )


def _find_excluded_rowids(features: Sequence[FeatureSpec], snapshot: Snapshot) -> BitMap:
    """Return the rows that have a missing value, or one beyond MAX_MAGNITUDE."""
    excluded = BitMap()
    for feature in features:
        column = snapshot.get_column(feature.name)
        if is_finite(column) and all(abs(bound) <= MAX_MAGNITUDE for bound in column.get_bounds() or ()):
            if column.may_be_null:
                excluded |= column.nulls.to_roaring()
            continue
        for selection in snapshot.rows.selections:
            values = np.empty(selection.row_count)
            feature.read_selection(column, selection, values)
            excluded |= node.to_bitmap(
                snapshot.layout.get_rowids(selection)[~(np.abs(values) <= MAX_MAGNITUDE)]
            )
            snapshot.release_pages_if_large(selection.segment)
    return excluded


def _split_runs(rows: PTree, max_rows: int) -> Iterator[list[Selection]]:
    """Yield consecutive runs of at most `max_rows` rows, or of one word."""
    run, row_count, step = list[Selection](), 0, max(min(max_rows // 64, WORDS_PER_BLOCK), 1)
    for selection in rows.selections:
        for start in range(0, len(selection.words), step):
            block = selection.slice_words(start, start + step)
            if run and row_count + block.row_count > max_rows:
                yield run
                run, row_count = [], 0
            run.append(block)
            row_count += block.row_count
    yield run


def _describe_leaves(tree: SpatialTree, root_depth: int) -> list[np.ndarray]:
    """Return the columns of `cells` for one run."""
    nodes, leaves = tree.nodes, tree.leaves
    depths, level = np.empty(len(nodes.lower), np.int64), tree.roots
    while len(level):
        depths[level], lower, root_depth = root_depth, nodes.lower[level], root_depth + 1
        level = np.concatenate([lower[lower > 0], lower[lower > 0] + 1])
    starts, depths = nodes.start[leaves], depths[leaves]
    low, high = nodes.low[leaves].T, nodes.high[leaves].T
    if len(frequent := np.flatnonzero(tree.counts > MAX_MIXED_DUPLICATES)):
        # A frequent point gets its own leaf, which its box and root count describe. The parts form a chain.
        bounds = np.union1d(starts, np.concatenate([frequent, frequent[frequent + 1 < tree.point_count] + 1]))
        parents = starts.searchsorted(bounds, "right") - 1
        ranks, part_counts = np.arange(len(bounds)) - parents.searchsorted(parents), np.bincount(parents)
        starts, depths = bounds, depths[parents] + np.minimum(ranks + 1, part_counts[parents] - 1)
        low, high = (function.reduceat(tree.points, starts, axis=1) for function in (np.minimum, np.maximum))
    return [*low, *high, np.diff(tree.first_row[starts], append=tree.row_count), depths]
