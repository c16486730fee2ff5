"""Splits the feature space into partitions, and sends each row to its partition.

The partitions are nodes of a spatial tree over a sample, sized by their root counts. A row's partition depends only on
its values, so equal rows stay together. The splits affect the amount of work, and never the result.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.features import imputation
from ptreedb.features.imputation import MissingReason
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.partitioned.executor import ONE_THREAD
from ptreedb.operators.outliers.partitioned.scan import FeatureReader, ScanRange
from ptreedb.operators.outliers.partitioned.shuffle import ShuffleOutput, send_records
from ptreedb.operators.outliers.partitioned.spill import Spill
from ptreedb.operators.outliers.scoring import mark_unscorable_rows
from ptreedb.search.metric import Metric
from ptreedb.search.queries import find_nearest_leaves
from ptreedb.search.tree import TreeNodes, build_tree

SPLITS_FILE = "splits"


class ExternalQueries(NamedTuple):
    """The rows of a scan range that are scored without being in a tree, and those that cannot be scored."""

    output: ShuffleOutput
    incomplete_count: int
    unscored_counts: dict[MissingReason, int]  # in the order of the codes in the range's unscored file


def create_partitions(spill: Spill, sample: np.ndarray, metric: Metric, max_sample_rows: float) -> int:
    """Write the splits, and return the partition count. A partition exceeds `max_sample_rows` only if it is a leaf."""
    tree = build_tree(sample, metric, ONE_THREAD)
    counts, lower = tree.get_root_counts(np.arange(len(tree.nodes.start))), tree.nodes.lower
    partitions, partition_count, size, stack = np.zeros(len(lower), np.int64), 0, np.inf, [0]
    while stack:
        node = stack.pop()
        if counts[node] > max_sample_rows and lower[node]:
            stack += [lower[node] + 1, lower[node]]
            continue
        if size + counts[node] > max_sample_rows:  # Consecutive small nodes share a partition.
            partition_count, size = partition_count + 1, 0
        partitions[node], lower[node], size = partition_count - 1, 0, size + counts[node]
    spill.write(SPLITS_FILE, {"partitions": partitions, **tree.nodes._asdict()})
    return partition_count


def send_training_rows(reader: FeatureReader, scan_range: ScanRange, partition_count: int) -> ShuffleOutput:
    values, rowids = reader.read_values(scan_range), reader.read_rowids(scan_range)
    return _send_rows(reader.spill, f"training-{scan_range.name}", values, rowids, partition_count)


def send_external_queries(
    reader: FeatureReader,
    scan_range: ScanRange,
    partition_count: int,
    options: OutlierOptions,
    has_reference: bool,
) -> ExternalQueries:
    """Without a reference, the complete rows are in the trees, so only the incomplete ones are sent."""
    values, rowids = reader.read_values(scan_range), reader.read_rowids(scan_range)
    is_incomplete, is_unscorable = (
        imputation.mark_incomplete_rows(values),
        mark_unscorable_rows(values, options),
    )
    table, rows = reader.get_table(scan_range), np.flatnonzero(is_unscorable)
    codes, unscored_counts = np.zeros(scan_range.row_count, np.int32), {}
    for reason, indices in imputation.find_missing_reasons(
        reader.features, values[:, rows], table, rowids[rows]
    ):
        unscored_counts[reason] = len(indices)
        codes[rows[indices]] = len(unscored_counts)
    if unscored_counts:
        table.release_pages()
        reader.spill.write(get_unscored_file_name(scan_range), {"codes": codes})
    external, name = (
        np.flatnonzero(~is_unscorable & (is_incomplete | has_reference)),
        f"external-{scan_range.name}",
    )
    output = _send_rows(reader.spill, name, values.take(external, axis=1), rowids[external], partition_count)
    return ExternalQueries(output, int(np.count_nonzero(is_incomplete & ~is_unscorable)), unscored_counts)


def get_unscored_file_name(scan_range: ScanRange) -> str:
    return f"unscored-{scan_range.name}"


def _send_rows(
    spill: Spill, name: str, values: np.ndarray, rowids: np.ndarray, partition_count: int
) -> ShuffleOutput:
    arrays, leaves = spill.read(SPLITS_FILE), np.zeros(len(rowids), np.int64)
    partitions = arrays.pop("partitions")
    find_nearest_leaves(TreeNodes(**arrays), values, leaves)
    records = {"values": values, "rowids": rowids.astype(np.uint32)}
    return send_records(spill, name, records, partitions[leaves], partition_count)
