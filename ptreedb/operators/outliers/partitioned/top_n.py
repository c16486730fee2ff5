"""Finds the leading rows of the ranking: those within `top`, or above `threshold`.

Each task starts from the cutoff that earlier tasks have reached. If the score is bounded by the k-distance, a block is
a whole partition, and only the queries that its tree cannot prune search the other partitions.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.interface import Scores
from ptreedb.errors import MemoryLimitError
from ptreedb.features.feature import FeatureSpec
from ptreedb.operators.outliers.comparison import Sample
from ptreedb.operators.outliers.partitioned.executor import ONE_THREAD, TaskExecutor
from ptreedb.operators.outliers.partitioned.scoring import Block, BlockScorer, ScoreFunction, ScoringConfig
from ptreedb.operators.outliers.partitioned.shuffle import concatenate_records, group_indices, select_records
from ptreedb.operators.outliers.partitioned.spill import Arrays
from ptreedb.operators.outliers.reasons import Reasons, compute_reasons
from ptreedb.operators.outliers.scoring import ScoredBatch
from ptreedb.runtime.memory import format_size
from ptreedb.search.knn_kernel import SEARCH_PROGRESS_LABEL, Neighbors
from ptreedb.search.sorting import argsort_by_keys
from ptreedb.search.top_n import Cutoff, search_top_n

INITIAL_REFINE_SIZE, DEFAULT_REFINE_SIZE = 256, 4096  # The first batch is small, to get a cutoff early.


class ResultLimit(NamedTuple):
    top: int | None
    max_rows: int  # that fit in `memory_limit`
    memory_limit: int


class TopNBuffer:
    """The records that may still be in the result."""

    def __init__(self, limit: ResultLimit, min_score: float | None) -> None:
        self.limit, self.cutoff = limit, Cutoff(limit.top, min_score)
        self._chunks: list[Arrays] = []
        self._record_count = 0

    def add_records(self, records: Arrays) -> None:
        top, max_rows, memory_limit = self.limit
        self._chunks.append(records)
        self._record_count += len(records["id"])
        if top is not None and self._record_count > 2 * top:
            self.sort_records()
        elif top is None and self._record_count > max_rows:
            raise MemoryLimitError(
                f"More than {max_rows:,} rows are above the threshold, which is all that a memory_limit of "
                f"{format_size(memory_limit)} can hold. Increase either, add top, or score all rows and filter those."
            )

    def add_batch(self, scorer: BlockScorer, batch: ScoredBatch, ids: np.ndarray) -> None:
        counts = scorer.count_rows(ids)
        self.cutoff.add_scores(batch.scores.values, counts)
        counts = counts if self.limit.top is None else np.minimum(counts, self.limit.top)
        counts = np.where(batch.scores.values >= self.cutoff.value, counts, 0)
        for records in scorer.generate_records(batch, ids, counts):
            self.add_records(records)

    def sort_records(self) -> Arrays:
        """Discard the records beyond `top`, and return the others in rank order."""
        records = concatenate_records(self._chunks)
        records = select_records(records, argsort_by_keys(records["keys"])[0][: self.limit.top])
        self._chunks, self._record_count = [records], len(records["id"])
        return records


def find_top_records(
    executor: TaskExecutor,
    config: ScoringConfig,
    blocks: Sequence[Block],
    limit: ResultLimit,
    score_block: ScoreFunction | None,
) -> tuple[Arrays, Counter[str]]:
    """Return the result's records in rank order, and pruning counters. Without `score_block`, the search prunes."""
    buffer, counters = TopNBuffer(limit, config.options.threshold), Counter[str]()
    calls = ((config, block, limit, buffer.cutoff.value, score_block) for block in blocks)
    for _, (records, block_counters) in executor.run_tasks(
        _find_block_top, calls, SEARCH_PROGRESS_LABEL, len(blocks)
    ):
        buffer.cutoff.add_scores(-records["keys"][0], np.ones(len(records["id"]), np.int64))
        buffer.add_records(records)
        counters.update(block_counters)
    return buffer.sort_records(), counters


def find_reasons(
    executor: TaskExecutor,
    config: ScoringConfig,
    features: Sequence[FeatureSpec],
    blocks: Sequence[Block],
    records: Arrays,
    sample: Sample,
) -> Reasons:
    """Return the reason for each record. Its neighbors are searched again."""
    texts, weights = np.empty(len(records["id"]), object), np.zeros(len(features))
    by_block = list(group_indices(records["block"]))
    calls = [
        (config, blocks[number], features, records["id"][indices], sample) for number, indices in by_block
    ]
    for (_, indices), reasons in zip(
        by_block, executor.map(_find_block_reasons, calls, "Computing reasons"), strict=True
    ):
        texts[indices], weights = reasons.texts, weights + reasons.feature_weights
    return Reasons(texts.tolist(), weights)


def _find_block_top(
    config: ScoringConfig,
    block: Block,
    limit: ResultLimit,
    min_score: float,
    score_block: ScoreFunction | None,
) -> tuple[Arrays, dict[str, int]]:
    scorer, buffer = BlockScorer(config, block), TopNBuffer(limit, min_score)
    if score_block:
        buffer.add_batch(scorer, *score_block(scorer))
    else:
        _search_with_pruning(scorer, buffer)
    return buffer.sort_records(), {
        "distinct rows": int(scorer.queries.sizes.sum()),
        "distinct rows pruned": buffer.cutoff.pruned_points,
        "cells": len(scorer.queries.batches),
        "cells pruned": buffer.cutoff.skipped_leaves,
    }


def _search_with_pruning(scorer: BlockScorer, buffer: TopNBuffer) -> None:
    """Queries are accumulated before other partitions are searched, because that search has a high fixed cost."""
    config, cutoff, max_queries = scorer.config, buffer.cutoff, scorer.config.budget.max_queries
    pending = [Neighbors.allocate(0, config.k)]
    refine_size = min(DEFAULT_REFINE_SIZE if cutoff.value > 0 else INITIAL_REFINE_SIZE, max_queries)

    def refine_pending() -> None:
        neighbors = Neighbors(*map(np.concatenate, zip(*pending, strict=True)))
        neighbors = neighbors.select(np.argsort(-neighbors.distances[:, -1]))
        del pending[1:]
        for start in range(0, len(neighbors.ids) or 1, max_queries):
            graph = scorer.refine_neighbors(
                neighbors.select(slice(start, start + max_queries)), True, cutoff.value
            )
            buffer.add_batch(scorer, *scorer.score_graph(graph))

    def enqueue_neighbors(neighbors: Neighbors) -> None:
        nonlocal refine_size
        config.spill.require_running()
        pending.append(Neighbors(*map(np.copy, neighbors)))
        if sum(len(each.ids) for each in pending) >= refine_size:
            refine_pending()
            refine_size = min(2 * refine_size, max_queries)

    search_top_n(scorer.index, scorer.queries, config.k, cutoff, enqueue_neighbors, ONE_THREAD)
    refine_pending()


def _find_block_reasons(
    config: ScoringConfig, block: Block, features: Sequence[FeatureSpec], ids: np.ndarray, sample: Sample
) -> Reasons:
    scorer, texts, weights = BlockScorer(config, block), list[str](), np.zeros(len(features))
    distinct, inverse = np.unique(ids.astype(np.int64), return_inverse=True)
    for start in range(0, len(distinct), config.budget.max_queries):
        graph = scorer.find_graph(lists_rows=True, ids=distinct[start : start + config.budget.max_queries])
        neighbors = graph.neighbors
        scores = Scores(neighbors.distances[:, -1], neighbors=neighbors)
        batch = ScoredBatch(scorer.create_context(graph), neighbors.ids, scores)
        reasons = compute_reasons(features, [batch], np.arange(len(neighbors.ids)), sample)
        texts, weights = texts + reasons.texts, weights + reasons.feature_weights
    return Reasons([texts[index] for index in inverse.tolist()], weights)
