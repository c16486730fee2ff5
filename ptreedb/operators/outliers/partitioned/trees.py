"""Each partition's tree. It is built once and spilled, and a task that maps it reads only the leaves that it visits.

A tree's `rows` are rowids here. A point's global id is its index in its tree plus the point counts of all
earlier partitions.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np

from ptreedb.features.grouping import concatenate_ranges
from ptreedb.operators.outliers.partitioned.budget import TaskBudget
from ptreedb.operators.outliers.partitioned.executor import ONE_THREAD, TaskExecutor
from ptreedb.operators.outliers.partitioned.shuffle import (
    FileSlice,
    Shuffle,
    count_records,
    receive_records,
    split_slices,
)
from ptreedb.operators.outliers.partitioned.spill import Spill
from ptreedb.operators.outliers.sampling import draw_rows
from ptreedb.search.metric import Metric
from ptreedb.search.tree import SpatialTree, TreeNodes, build_tree

ARRAY_FIELDS, SCALAR_FIELDS = ("points", "first_row", "leaves", "roots"), ("unit", "depth")
FOREST_FILE = "forest"


class Forest:
    """The trees of a run. A partition without rows has no tree, and an empty bounding box."""

    def __init__(self, spill: Spill) -> None:
        arrays, self.spill = spill.read(FOREST_FILE), spill
        self.metric = Metric(arrays["weights"], arrays["caps"], arrays["is_categorical"])
        self.low, self.high, self.first_global_ids = arrays["low"], arrays["high"], arrays["first_global_ids"]

    @property
    def point_count(self) -> int:
        return int(self.first_global_ids[-1])

    def open_tree(self, partition: int) -> SpatialTree:
        arrays = self.spill.read(f"tree-{partition}")
        tree_fields: dict[str, Any] = {name: arrays.pop(name) for name in ARRAY_FIELDS}
        tree_fields |= {name: arrays.pop(name).item() for name in SCALAR_FIELDS}
        rows = np.frombuffer(self.spill.map(f"rowids-{partition}"), np.uint32)
        return SpatialTree(rows=rows, metric=self.metric, nodes=TreeNodes(**arrays), **tree_fields)


class TreeSummary(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    block_offsets: list[int]  # from 0 to the point count: ranges of whole leaves whose lists fit in a task


def build_partition_trees(
    executor: TaskExecutor, shuffle: Shuffle, metric: Metric, budget: TaskBudget
) -> dict[int, list[int]]:
    """Build the forest. Return the `block_offsets` of each partition that has a tree."""
    count, d = len(shuffle.sizes), len(metric.caps)
    low, high, sizes = (
        np.full((count, d), np.inf),
        np.full((count, d), -np.inf),
        np.zeros(count + 1, np.int64),
    )
    partitions, block_offsets = np.flatnonzero(shuffle.sizes).tolist(), {}
    calls = (
        (executor.spill, partition, shuffle.get_slices(partition), metric, budget) for partition in partitions
    )
    for number, summary in executor.run_tasks(
        _build_partition_tree, calls, "Building trees", len(partitions)
    ):
        shuffle.mark_received(partition := partitions[number])
        low[partition], high[partition], block_offsets[partition] = summary
        sizes[partition + 1] = summary.block_offsets[-1]
    executor.spill.write(
        FOREST_FILE,
        {
            "low": low,
            "high": high,
            "first_global_ids": np.cumsum(sizes),
            "weights": metric.weights,
            "caps": metric.caps,
            "is_categorical": metric.is_categorical,
        },
    )
    return dict(sorted(block_offsets.items()))


def sample_partition(spill: Spill, partition: int, total_row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes and values of the partition's rows that may be in the sample for `why`."""
    tree = Forest(spill).open_tree(partition)
    hashes, points = draw_rows(tree, total_row_count, ONE_THREAD)
    return hashes, tree.points.take(points, axis=1)


def _build_partition_tree(
    spill: Spill, partition: int, slices: Sequence[FileSlice], metric: Metric, budget: TaskBudget
) -> TreeSummary:
    with spill.create_file(f"rowids-{partition}") as file:
        if count_records(slices) <= budget.max_rows:
            rows = receive_records(spill, slices)
            tree = build_tree(rows["values"], metric, ONE_THREAD)
            file.write(rows["rowids"][tree.rows].data)
        else:
            batches = list(split_slices(slices, budget.max_rows // 2))
            tree = _build_oversized_tree(spill, batches, metric)
            _write_rowids(spill, batches, tree, file)
    tree_fields = {name: np.asarray(getattr(tree, name)) for name in ARRAY_FIELDS + SCALAR_FIELDS}
    spill.write(f"tree-{partition}", tree_fields | tree.nodes._asdict())
    starts = tree.nodes.start[tree.leaves]
    first_leaves = np.flatnonzero(np.diff(starts // budget.max_queries, prepend=-1))
    return TreeSummary(
        tree.nodes.low[0].copy(),
        tree.nodes.high[0].copy(),
        [*starts[first_leaves].tolist(), tree.point_count],
    )


def _build_oversized_tree(
    spill: Spill, batches: Sequence[Sequence[FileSlice]], metric: Metric
) -> SpatialTree:
    """Build the tree of more rows than fit. No split separated them, so they have few distinct points."""
    points, counts = np.empty((len(metric.caps), 0)), np.empty(0, np.int64)
    for batch in batches:
        tree = build_tree(np.hstack([points, receive_records(spill, batch)["values"]]), metric, ONE_THREAD)
        counts = np.append(counts, np.ones(count_records(batch), np.int64))
        points, counts = tree.points, np.add.reduceat(counts[tree.rows], tree.first_row[:-1])
    return replace(tree, first_row=np.cumsum(np.append(0, counts)))


def _write_rowids(
    spill: Spill, batches: Sequence[Sequence[FileSlice]], tree: SpatialTree, file: IO[bytes]
) -> None:
    """Write the `rows` of an oversized partition's tree."""
    write_offsets = tree.first_row[:-1].copy()
    for batch in batches:
        rows = receive_records(spill, batch)
        merged = build_tree(np.hstack([tree.points, rows["values"]]), tree.metric, ONE_THREAD)
        # Each point's first row is the point itself.
        points, counts = (
            merged.rows[merged.first_row[:-1]],
            merged.counts - 1,
        )
        rowids = rows["rowids"][merged.rows[merged.rows >= tree.point_count] - tree.point_count]
        mapped_rowids = np.memmap(file, np.uint32, "r+", shape=int(tree.first_row[-1]))
        mapped_rowids[concatenate_ranges(write_offsets[points], write_offsets[points] + counts)] = rowids
        mapped_rowids.flush()
        write_offsets[points] += counts
