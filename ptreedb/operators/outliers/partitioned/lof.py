"""Partitioned LOF. A row's score depends on its neighbors' neighbors, so it takes three rounds.

The first spills each block's exact lists and its points' k-distances, the second spills their densities, and the third
computes the scores. In the last two, a block looks up the previous round's values for the points in its lists.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ptreedb.detectors import lof
from ptreedb.detectors.algorithms.density import choose_neighbor_count
from ptreedb.operators.outliers.partitioned.boundary_search import GatheredPoints, PrecomputedGraph
from ptreedb.operators.outliers.partitioned.executor import TaskExecutor
from ptreedb.operators.outliers.partitioned.scoring import Block, BlockScorer, ScoringConfig
from ptreedb.operators.outliers.partitioned.shuffle import group_indices
from ptreedb.operators.outliers.partitioned.trees import Forest
from ptreedb.operators.outliers.scoring import ScoredBatch
from ptreedb.search.knn_kernel import Neighbors

BLOCKS_FILE = "blocks"


def spill_densities(executor: TaskExecutor, config: ScoringConfig, blocks: Sequence[Block]) -> None:
    """Run the first two rounds. `blocks` cover all points, and are numbered from 0."""
    forest, options = Forest(config.spill), config.options
    choose_neighbor_count(options.detector, options, config.k, forest.point_count, True)  # Validates k.
    starts = np.array([forest.first_global_ids[block.partition] + block.points.start for block in blocks])
    config.spill.write(BLOCKS_FILE, {"starts": starts})
    calls = [(config, block) for block in blocks]
    executor.map(_spill_block_lists, calls, "Finding neighbors")
    executor.map(_spill_block_densities, calls, "Finding densities")


def score_block(scorer: BlockScorer) -> tuple[ScoredBatch, np.ndarray]:
    """Run the third round."""
    graph = _read_graph(scorer) if scorer.block.points else scorer.find_graph(lists_rows=False)
    context, neighborhoods = scorer.create_context(graph), _get_neighborhoods(scorer, graph)
    k_distances, densities = (_look_up_values(scorer, name, graph) for name in ("k_distances", "densities"))
    scores = lof.compute_outlier_factors(
        context, neighborhoods, k_distances, densities, scorer.forest.point_count
    )
    return scorer.filter_scores(
        context, replace(scores, neighbors=context.find_nearest_rows()), graph.block_ids
    )


def _spill_block_lists(config: ScoringConfig, block: Block) -> None:
    scorer = BlockScorer(config, block)
    graph = scorer.find_graph(lists_rows=False)
    points = {"counts": graph.point_set.counts, "global_ids": graph.global_ids}
    config.spill.write(f"lists-{block.number}", graph.neighbors._asdict() | points)
    config.spill.write(
        f"k_distances-{block.number}", {"values": _get_neighborhoods(scorer, graph).distances[:, -1]}
    )


def _spill_block_densities(config: ScoringConfig, block: Block) -> None:
    scorer = BlockScorer(config, block)
    graph = _read_graph(scorer)
    k_distances = _look_up_values(scorer, "k_distances", graph)
    densities = lof.compute_densities(
        scorer.create_context(graph), _get_neighborhoods(scorer, graph), k_distances
    )
    config.spill.write(f"densities-{block.number}", {"values": densities})


def _read_graph(scorer: BlockScorer) -> PrecomputedGraph:
    """Read the first round's lists. Only the queries' coordinates are restored, since only the ranking reads any."""
    arrays, block = scorer.config.spill.read(f"lists-{scorer.block.number}"), scorer.block.points
    counts, global_ids = arrays.pop("counts"), arrays.pop("global_ids")
    neighbors, points = Neighbors(**arrays), np.zeros((len(scorer.tree.points), len(counts)))
    points[:, neighbors.ids] = scorer.tree.points[:, block.start : block.stop]
    point_set, queries = (
        GatheredPoints(points, counts, scorer.tree.metric),
        scorer.queries._replace(values=points),
    )
    return PrecomputedGraph(point_set, queries, neighbors, global_ids, np.arange(block.start, block.stop))


def _get_neighborhoods(scorer: BlockScorer, graph: PrecomputedGraph) -> Neighbors:
    """Return the lists truncated to the distinct points in N(p)."""
    options, k, is_self_query = scorer.config.options, scorer.config.k, graph.queries.is_self_query
    return graph.neighbors.truncate(
        choose_neighbor_count(options.detector, options, k, scorer.forest.point_count, is_self_query)
    )


def _look_up_values(scorer: BlockScorer, name: str, graph: PrecomputedGraph) -> np.ndarray:
    """Return the spilled values called `name` for each point of `graph`."""
    spill, global_ids = scorer.config.spill, graph.global_ids
    starts, values = spill.read(BLOCKS_FILE)["starts"], np.empty(len(global_ids))
    for number, indices in group_indices(np.searchsorted(starts, global_ids, side="right") - 1):
        values[indices] = spill.read(f"{name}-{number}")["values"][global_ids[indices] - starts[number]]
    return values
