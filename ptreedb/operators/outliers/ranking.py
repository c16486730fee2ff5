"""Sorts scored rows by descending score, then descending mean neighbor distance, then values, then rowid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ptreedb.features.grouping import concatenate_ranges, sort_by_group
from ptreedb.operators.outliers.group_index import RowMapping
from ptreedb.operators.outliers.scoring import ScoredBatch
from ptreedb.search.sorting import argsort_by_keys


@dataclass(frozen=True)
class GroupBatch(ScoredBatch):
    """The scored queries of one group index, with the mapping to their rows."""

    groups: np.ndarray  # as in `GroupIndex`
    row_mapping: RowMapping


class Ranking(NamedTuple):
    """Rows, the most outlying first."""

    positions: np.ndarray  # indices into the selected rows
    entries: np.ndarray  # indices into the concatenated queries of all batches

    def select_rows(self, indices: slice | np.ndarray) -> Ranking:
        return Ranking(self.positions[indices], self.entries[indices])


def rank_rows(batches: Sequence[GroupBatch], by_mean_distance: bool) -> Ranking:
    order, tie_classes = argsort_by_keys(generate_sort_keys(batches, by_mean_distance))
    expanded = [batch.row_mapping.expand_ids(batch.ids) for batch in batches]
    positions, counts = (concatenate(arrays) for arrays in zip(*expanded, strict=True))
    if len(positions) == len(order):
        ranking = Ranking(positions[order], order)
    else:
        stops, counts = np.cumsum(counts)[order], counts[order]
        ranking = Ranking(positions[concatenate_ranges(stops - counts, stops)], np.repeat(order, counts))
        tie_classes = None if tie_classes is None else np.repeat(tie_classes, counts)
    return (
        ranking if tie_classes is None else ranking.select_rows(np.lexsort((ranking.positions, tie_classes)))
    )


def limit_each_group(ranking: Ranking, batches: Sequence[GroupBatch], count: int) -> Ranking:
    """Retain the first `count` rows of each group."""
    entry_groups = concatenate(
        [batch.groups[batch.context.queries.get_groups(batch.ids)] for batch in batches]
    )
    groups = entry_groups[ranking.entries]
    order, offsets = sort_by_group(groups, groups.max(initial=0) + 1)
    leading = concatenate_ranges(offsets[:-1], np.minimum(offsets[1:], offsets[:-1] + count))
    return ranking.select_rows(np.sort(order[leading]))


def generate_sort_keys(batches: Sequence[ScoredBatch], by_mean_distance: bool) -> Iterator[np.ndarray]:
    """Yield the ascending sort keys of the batches' queries, most significant first, up to but excluding the rowid."""
    yield -concatenate([batch.scores.values for batch in batches])
    if by_mean_distance:
        yield -concatenate([batch.compute_mean_distances() for batch in batches])
    for j in range(len(batches[0].context.queries.values)):
        yield concatenate([batch.context.queries.values[j][batch.ids] for batch in batches])


def concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Like `np.concatenate`, but a single array is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
