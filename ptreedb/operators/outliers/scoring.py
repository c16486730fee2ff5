"""Runs a detector on a batch of queries, for any executor."""

import importlib
from dataclasses import dataclass, replace

import numpy as np

from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.operators.options import OutlierOptions
from ptreedb.search.knn_kernel import Neighbors
from ptreedb.search.metric import MAX_FLOAT


@dataclass(frozen=True)
class ScoredBatch:
    """The queries of one context that may be in the result."""

    context: DetectorContext
    ids: np.ndarray  # int64: indices into `context.queries`
    scores: Scores

    def find_neighbors(self, indices: np.ndarray | None = None) -> Neighbors:
        """Return the nearest rows of all queries in the batch, or of those at the ascending `indices`."""
        context, neighbors = self.context, self.scores.neighbors
        if neighbors:
            return neighbors if indices is None else neighbors.select(indices)
        ids = self.ids if indices is None else self.ids[indices]
        return context.graph.find_nearest_rows(context.queries, context.k, context.workers, ids)

    def compute_mean_distances(self) -> np.ndarray:
        """Return each query's mean distance to its nearest rows."""
        context = self.context
        if self.scores.neighbors or len(self.ids) < context.queries.values.shape[1]:
            return self.find_neighbors().compute_mean_distances()
        return np.concatenate(context.map_nearest_rows(Neighbors.compute_mean_distances))


def run_detector(context: DetectorContext) -> Scores:
    scores: Scores = importlib.import_module(f"ptreedb.detectors.{context.detector.name}").detect(context)
    return scores


def filter_scores(
    context: DetectorContext, scores: Scores, threshold: float | None, flagged_only: bool = False
) -> ScoredBatch:
    """Return the scores that exceed `threshold` and may be within `context.cutoff.top`."""
    values = np.clip(scores.values, -MAX_FLOAT, MAX_FLOAT)
    scores = replace(scores, values=values)
    is_retained = values > (-np.inf if threshold is None else threshold)
    if flagged_only:
        is_retained &= np.asarray(scores.columns["is_outlier"])
    if (top := context.cutoff.top) and np.count_nonzero(is_retained) > top:
        is_retained &= values >= np.partition(values[is_retained], -top)[-top]
    indices = np.flatnonzero(is_retained)
    scores = scores if len(indices) == len(values) else scores.select(indices)
    return ScoredBatch(context, scores.neighbors.ids if scores.neighbors else indices, scores)


def mark_unscorable_rows(values: np.ndarray, options: OutlierOptions) -> np.ndarray:
    """Return whether each external query in `values` (float64[d, m]) is missing too many features to be scored."""
    scores_incomplete = options.missing != "skip" and options.detector.query_support in (
        "incomplete",
        "reference",
    )
    return np.isnan(values).all(axis=0) if scores_incomplete else np.isnan(values).any(axis=0)
