"""Scores a block: the queries of one task, either a range of a tree's points or external queries of its partition.

A task returns records, one for each row: its sort `keys`, of which the last is its rowid, the `block` and `id` of its
query, and the detector's columns.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.operators.options import OutlierOptions
from ptreedb.operators.outliers.partitioned.boundary_search import PrecomputedGraph, refine_neighbors
from ptreedb.operators.outliers.partitioned.budget import TaskBudget
from ptreedb.operators.outliers.partitioned.executor import ONE_THREAD
from ptreedb.operators.outliers.partitioned.shuffle import FileSlice, receive_records
from ptreedb.operators.outliers.partitioned.spill import Arrays, Spill
from ptreedb.operators.outliers.partitioned.trees import Forest
from ptreedb.operators.outliers.ranking import generate_sort_keys
from ptreedb.operators.outliers.scoring import ScoredBatch, filter_scores, run_detector
from ptreedb.search.duplicates import expand_duplicates
from ptreedb.search.index import NeighborIndex
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.planner import AccessPath
from ptreedb.search.queries import BATCH_START, build_external_queries
from ptreedb.search.top_n import Cutoff

DETECTOR_PREFIX = "detector:"  # of the record key for one of the detector's columns

type ScoreFunction = Callable[[BlockScorer], tuple[ScoredBatch, np.ndarray]]


class ScoringConfig(NamedTuple):
    """The picklable settings that all blocks of a run share."""

    spill: Spill
    options: OutlierOptions  # without `where` and `reference`
    k: int
    budget: TaskBudget


class Block(NamedTuple):
    number: int
    partition: int
    points: range = range(0)
    external_slices: Sequence[FileSlice] = ()


class BlockScorer:
    """A block that a task has opened. An id is an index into `queries`."""

    def __init__(self, config: ScoringConfig, block: Block) -> None:
        self.config, self.block, self.forest = config, block, Forest(config.spill)
        self.tree = self.forest.open_tree(block.partition)
        self.index = NeighborIndex(self.tree, AccessPath.TREE)  # The budget has no memory for a scan.
        if block.external_slices:
            records = receive_records(config.spill, block.external_slices)
            self.queries, order = build_external_queries(self.tree, records["values"])
            self._first_row, self._rowids = np.arange(len(order) + 1), records["rowids"][order]
        else:
            batch_starts = self.index.self_queries.batches[:, BATCH_START]
            start, stop = np.searchsorted(batch_starts, [block.points.start, block.points.stop])
            self.queries = self.index.self_queries.select_batches(slice(start, stop))
            self._first_row, self._rowids = self.tree.first_row, self.tree.rows

    def find_graph(self, lists_rows: bool, ids: np.ndarray | None = None) -> PrecomputedGraph:
        """Return the exact nearest rows, or else distinct points, of all queries or of `ids`."""
        queries = self.queries if ids is None else self.queries.select_queries(ids)
        neighbors = self.index.find_nearest_points(queries, self.config.k, ONE_THREAD)
        if lists_rows:
            neighbors = expand_duplicates(self.tree, queries, neighbors)
        return self.refine_neighbors(neighbors, lists_rows)

    def refine_neighbors(
        self, neighbors: Neighbors, lists_rows: bool, cutoff: float = 0.0
    ) -> PrecomputedGraph:
        partition = self.block.partition
        return refine_neighbors(
            self.forest, partition, self.tree, self.queries, neighbors, lists_rows, cutoff
        )

    def create_context(self, graph: PrecomputedGraph) -> DetectorContext:
        options = self.config.options
        return DetectorContext(
            graph, graph.queries, self.config.k, options.detector, options, Cutoff(), ONE_THREAD
        )

    def score_graph(self, graph: PrecomputedGraph) -> tuple[ScoredBatch, np.ndarray]:
        """Run the detector on lists of rows. Return the scores that pass the threshold, and the id of each."""
        context = self.create_context(graph)
        return self.filter_scores(context, run_detector(context), graph.block_ids)

    def filter_scores(
        self, context: DetectorContext, scores: Scores, ids: np.ndarray
    ) -> tuple[ScoredBatch, np.ndarray]:
        """Return the scores that pass the threshold, and their `ids`, which are filtered as a temporary column."""
        scores = replace(scores, columns={**scores.columns, "id": ids})
        batch = filter_scores(context, scores, self.config.options.threshold)
        columns = dict(batch.scores.columns)
        ids = columns.pop("id")
        return replace(batch, scores=replace(batch.scores, columns=columns)), ids

    def count_rows(self, ids: np.ndarray) -> np.ndarray:
        """Return the number of rows that each query represents."""
        return self._first_row[ids + 1] - self._first_row[ids]

    def generate_records(self, batch: ScoredBatch, ids: np.ndarray, counts: np.ndarray) -> Iterator[Arrays]:
        """Yield the records of the first counts[i] rows of each query, in at least one chunk of bounded size."""
        keys = np.stack(list(generate_sort_keys([batch], by_mean_distance=True)))
        stops, chunk_size = np.cumsum(counts), self.config.budget.max_rows // 4
        for start in range(0, int(counts.sum()) or 1, chunk_size):
            indices = np.arange(start, min(start + chunk_size, counts.sum()))
            queries = np.searchsorted(stops, indices, side="right")
            rowids = self._rowids[self._first_row[ids[queries]] + indices - (stops - counts)[queries]]
            yield {
                "keys": np.vstack([keys.take(queries, axis=1), rowids]),
                "block": np.full(len(queries), self.block.number, np.uint32),
                "id": ids[queries].astype(np.uint32),
                **{DETECTOR_PREFIX + name: values[queries] for name, values in batch.scores.columns.items()},
            }


def score_block(scorer: BlockScorer) -> tuple[ScoredBatch, np.ndarray]:
    """Score a whole block with a detector that reads only each query's nearest rows."""
    return scorer.score_graph(scorer.find_graph(lists_rows=True))
