"""Runs the neighbor search for methods whose score depends only on the query's k nearest rows."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ptreedb.detectors.interface import DetectorContext, ScoreFunction, Scores
from ptreedb.search.index import map_neighbor_lists
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.sorting import argsort_by_keys
from ptreedb.search.top_n import search_top_n
lazy from ptreedb.detectors.algorithms.dhca import score_by_dhca

MIN_DISCARDED_QUERIES = 4096  # Fewer do not justify a sort.


def score_by_neighbors(context: DetectorContext, score: ScoreFunction) -> Scores:
    """Apply `score` to neighbor lists from the search that the `search` option selects."""
    if context.parameters.search == "exact":
        return _score_exactly(context, score)
    if not context.queries.is_self_query or len(context.tree.roots) > 1:
        note = "Small groups and rows outside the training set were searched exactly, not with dhca."
        return replace(_score_exactly(context, score), notes=[note])
    return score_by_dhca(context, score, context.detector.is_bounded_by_k_distance)


def _score_exactly(context: DetectorContext, score: ScoreFunction) -> Scores:
    can_prune = context.detector.is_bounded_by_k_distance and context.cutoff.prunes
    if can_prune and not context.index.has_searched(context.queries, context.k):
        return _score_top_n(context, score)
    if context.is_self_join:
        return _concatenate_scores(context.map_nearest_rows(partial(score, context)), None)
    neighbors = context.find_nearest_rows()
    return _concatenate_scores(
        map_neighbor_lists(partial(score, context), neighbors, context.workers), neighbors
    )


def _score_top_n(context: DetectorContext, score: ScoreFunction) -> Scores:
    """Return the scores that reach the cutoff. Within one group at most `top` are returned, however many tie."""
    cutoff, k, lock = context.cutoff, context.k, threading.Lock()
    top = cutoff.top if len(context.tree.roots) == 1 else None
    retained: list[Scores] = []
    retained_count = 0

    def score_batch(batch: Neighbors) -> None:
        nonlocal retained_count
        scores = replace(score(context, batch), neighbors=batch)
        counts = (
            context.tree.get_counts(batch.ids) if context.queries.is_self_query else np.ones_like(batch.ids)
        )
        cutoff.add_scores(scores.values, counts)
        scores = scores.select(np.flatnonzero(scores.values >= cutoff.value))
        if top is None:
            context.reserve_neighbors(len(scores.values) * k)
        with lock:
            retained.append(scores)
            retained_count += len(scores.values)
            if top is not None and retained_count > 2 * top + MIN_DISCARDED_QUERIES:
                retained[:], retained_count = [_merge_batches(context, retained, top)], top

    search_top_n(context.index, context.queries, k, cutoff, score_batch, context.workers)
    if not retained:
        score_batch(Neighbors.allocate(0, k))
    if top is not None:
        context.reserve_neighbors(min(retained_count, top) * k)
    return _merge_batches(context, retained, top)


def _merge_batches(context: DetectorContext, batches: Sequence[Scores], top: int | None) -> Scores:
    """Concatenate `batches`, and retain the first `top` queries in the order of the final ranking."""
    lists = [batch.neighbors for batch in batches if batch.neighbors]
    neighbors = Neighbors(*map(np.concatenate, zip(*lists, strict=True)))
    scores = _concatenate_scores(batches, neighbors)
    if top is None or len(scores.values) <= top:
        return scores

    def generate_keys() -> Iterator[np.ndarray]:
        yield -scores.values
        yield -neighbors.compute_mean_distances()
        yield from (column[neighbors.ids] for column in context.queries.values)
        yield neighbors.ids.astype(np.float64)  # Equal external queries have their ids in rowid order.

    return scores.select(argsort_by_keys(generate_keys())[0][:top])


def _concatenate_scores(batches: Sequence[Scores], neighbors: Neighbors | None) -> Scores:
    columns = {
        name: np.concatenate([batch.columns[name] for batch in batches]) for name in batches[0].columns
    }
    return Scores(np.concatenate([batch.values for batch in batches]), columns, batches[0].notes, neighbors)
