"""Projection-based outliers: rows in a low-dimensional cube that has far fewer rows than independence predicts.

Each column is split into equi-depth ranges. Equal values are assigned to the range of their middle rank, and NULL to
no range. A cube with c of n rows has sparsity (c - nf) / sqrt(nf(1 - f)), where f is the product of its ranges' row
fractions. The score is the negated minimum over the row's cubes, or 0 if the row is in no cube. The paper uses an
evolutionary search. Here all cubes are counted, as root counts of the AND of their ranges' P-trees.
Aggarwal and Yu, SIGMOD 2001, doi:10.1145/375663.375668.
"""

import math

import numpy as np

from ptreedb.detectors.algorithms.subspace_cubes import RangeTrees, build_range_trees, compute_min_sparsities
from ptreedb.detectors.interface import DetectorContext, InsufficientDataError, Scores
from ptreedb.errors import QueryError

MAX_CUBES = 200_000_000
MAX_CUBES_TIMES_ROWS = 10**13


def detect(context: DetectorContext) -> Scores:
    tree, ranges, dimensions = context.tree, context.parameters.ranges, context.parameters.dimensions
    is_self_query, d = context.queries.is_self_query, len(tree.points)
    incomplete = context.incomplete if is_self_query else context.queries.values
    assert incomplete is not None
    row_count = tree.row_count + incomplete.shape[1]
    _check_cube_count(d, row_count, ranges, dimensions)

    def index_column(j: int) -> RangeTrees:
        complete = (
            tree.points[j] if tree.point_count == tree.row_count else np.repeat(tree.points[j], tree.counts)
        )
        values = np.concatenate([complete, incomplete[j]])
        return build_range_trees(values, _compute_boundaries(values, ranges))

    trees = RangeTrees(*map(np.stack, zip(*context.workers.map(index_column, range(d)), strict=True)))
    sparsities = compute_min_sparsities(trees, row_count, dimensions, context.workers)
    sparsities = sparsities[tree.first_row[:-1]] if is_self_query else sparsities[tree.row_count :]
    return Scores(np.where(np.isinf(sparsities), 0.0, 0.0 - sparsities))


def _check_cube_count(d: int, row_count: int, ranges: int, dimensions: int) -> None:
    if dimensions > d:
        raise InsufficientDataError(
            f"pbod requires {dimensions} columns with dimensions={dimensions}, but has only {d}. "
            f"{'Use another method' if d == 1 else 'Reduce dimensions'}."
        )
    cube_count = math.comb(d, dimensions) * ranges**dimensions
    limit = min(MAX_CUBES, MAX_CUBES_TIMES_ROWS // row_count)
    if cube_count > limit:
        raise QueryError(
            f"pbod would count {cube_count:,} cubes, and its limit for {row_count:,} rows is {limit:,}. "
            "Reduce dimensions or ranges, or choose fewer columns."
        )


def _compute_boundaries(values: np.ndarray, ranges: int) -> np.ndarray:
    """Return the lower bound of each range, followed by infinity. An empty range has the bound of the next."""
    ordered = np.sort(values)
    ordered = ordered[: np.searchsorted(ordered, np.inf)]
    scaled_ranks = np.arange(ranges) * len(ordered)
    splits = ordered[scaled_ranks // ranges]
    left, right = (np.searchsorted(ordered, splits, side) for side in ("left", "right"))
    is_inclusive = (left + right) * ranges >= 2 * scaled_ranks
    return np.append(np.where(is_inclusive, splits, np.nextafter(splits, np.inf)), np.inf)
