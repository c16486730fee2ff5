"""The count tree of a stored index: a binary tree over its leaves, with root counts and bounding boxes.

Every distance here is squared, and every upper bound is widened by more than the rounding error of a sum in any order.
A NaN in a query is skipped.
"""

from typing import NamedTuple

import numpy as np

from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import CACHE_LINE_BYTES, fold_sum, get_address, prefetch

# Widens a squared bound for the rounding of a square root or a mean, and for underflow.
RELATIVE_MARGIN, ABSOLUTE_MARGIN = 1 + 1e-8, 1e-300
ROWS_PER_BLOCK, PREFETCHED_COLUMNS = 128, 16


class CountTree(NamedTuple):
    """The leaves come first, in the order of their rows. A parent follows its children, so the root is last."""

    low: np.ndarray  # float64[nodes, d], in column units
    high: np.ndarray
    counts: np.ndarray  # int64[nodes]: of the rows that the query selects
    links: np.ndarray  # int64[nodes, 4]: the left and right child, the first leaf, and one past the last leaf
    weights: np.ndarray  # float64[d]
    leaf_count: int
    depth: int


LEFT, RIGHT, FIRST_LEAF, STOP_LEAF = range(4)


class LeafRows(NamedTuple):
    """Consecutive leaves, of which leaf i has the rows values[:, offsets[i] : offsets[i + 1]]."""

    values: np.ndarray  # float64[d, m]
    offsets: np.ndarray  # int64[leaves + 1]
    is_selected: np.ndarray  # bool[m]


class Balls(NamedTuple):
    """For each of m queries, a ball that contains its k nearest rows. Threads may share it."""

    centers: np.ndarray  # float64[m, d]
    squares: np.ndarray  # float64[m]: the squared radii. Any value that was ever stored is a valid bound.
    roots: np.ndarray  # int64[m]: the node to which each search is limited
    is_pruned: np.ndarray  # bool[m]: whether a square ever fell below `min_square`, despite data races
    min_square: float
    k: int

    @classmethod
    def create(
        cls, tree: CountTree, values: np.ndarray, squares: np.ndarray | float, k: int = 1, cutoff: float = 0.0
    ) -> Balls:
        """Return balls around `values` (float64[d, m]) for a search of the whole tree."""
        m = values.shape[1]
        centers, roots = np.array(values.T, order="C"), np.full(m, len(tree.counts) - 1)
        return cls(centers, np.full(m, squares), roots, np.zeros(m, bool), get_min_square(cutoff), k)


@np.errstate(over="ignore")
def widen_squares(distances: np.ndarray) -> np.ndarray:
    return distances * distances * RELATIVE_MARGIN + ABSOLUTE_MARGIN


def get_min_square(cutoff: float) -> float:
    """Return the widened square below which a distance cannot reach `cutoff`."""
    return min(max(cutoff, 0.0), 1e150) ** 2


@kernel
def link_nodes(tree: CountTree, depths: np.ndarray) -> None:
    """Fill the links and the inner nodes from the leaves and their `depths` (int64[leaf_count])."""
    low, high, counts, links = tree.low, tree.high, tree.counts, tree.links
    stack, stack_depths = np.empty(tree.depth + 2, np.int64), np.empty(tree.depth + 2, np.int64)
    size, parent = 0, tree.leaf_count
    for leaf in range(tree.leaf_count):
        links[leaf, FIRST_LEAF], links[leaf, STOP_LEAF] = leaf, leaf + 1
        right, depth = leaf, depths[leaf]
        while size and stack_depths[size - 1] == depth:
            size -= 1
            left = stack[size]
            links[parent, LEFT], links[parent, RIGHT] = left, right
            links[parent, FIRST_LEAF], links[parent, STOP_LEAF] = links[left, FIRST_LEAF], leaf + 1
            counts[parent] = counts[left] + counts[right]
            for j in range(low.shape[1]):
                low[parent, j] = min(low[left, j], low[right, j])
                high[parent, j] = max(high[left, j], high[right, j])
            right, depth, parent = parent, depth - 1, parent + 1
        stack[size], stack_depths[size] = right, depth
        size += 1


@kernel
def bound_nodes(tree: CountTree, k: int) -> np.ndarray:
    """Return for each node an upper bound on the squared k-distance of its rows: float64[nodes]."""
    squares = np.full(len(tree.counts), np.inf)
    for node in range(len(squares) - 1, -1, -1):
        if tree.counts[node] > k:
            square = 0.0
            for j in range(len(tree.weights)):
                difference = (tree.high[node, j] - tree.low[node, j]) * tree.weights[j]
                square += difference * difference
            squares[node] = min(squares[node], square * RELATIVE_MARGIN + ABSOLUTE_MARGIN)
        if node >= tree.leaf_count:
            squares[tree.links[node, LEFT]] = squares[tree.links[node, RIGHT]] = squares[node]
    return squares


@kernel
def find_near_nodes(tree: CountTree, balls: Balls, max_count: int) -> None:
    """Set each ball's root to a near node of over k rows, and bound its radius by that node's box.

    The descent stops at a node of at most `max_count` rows. The tree's root must have over k rows.
    """
    for query in range(len(balls.squares)):
        center, node = balls.centers[query], len(tree.counts) - 1
        if balls.is_pruned[query]:
            continue
        while node >= tree.leaf_count and tree.counts[node] > max_count:
            left, right = tree.links[node, LEFT], tree.links[node, RIGHT]
            is_left = _compute_min_square(tree, left, center) <= _compute_min_square(tree, right, center)
            child, sibling = (left, right) if is_left else (right, left)
            if tree.counts[child] <= balls.k and tree.counts[sibling] <= balls.k:
                break
            node = child if tree.counts[child] > balls.k else sibling
        balls.roots[query] = node
        _shrink_ball(
            balls, query, _compute_max_square(tree, node, center) * RELATIVE_MARGIN + ABSOLUTE_MARGIN
        )


def mark_leaves(tree: CountTree, balls: Balls, first_leaf: int = 0, count: int | None = None) -> np.ndarray:
    """Return whether each of `count` leaves from `first_leaf` on, by default all, intersects a ball."""
    is_marked = np.zeros(tree.leaf_count if count is None else count, bool)
    no_rows = LeafRows(np.empty((0, 0)), np.empty(len(is_marked) + 1, np.int64), np.empty(0, bool))
    search_leaves(tree, balls, first_leaf, no_rows, is_marked)
    return is_marked


@kernel
def search_leaves(
    tree: CountTree, balls: Balls, first_leaf: int, rows: LeafRows, is_marked: np.ndarray
) -> None:
    """Search the leaves of `rows`, which start at `first_leaf`, the nearest first.

    Shrink the balls, and set `is_marked` for at least the rows within them. If `rows` has no values, set it instead
    for the leaves that intersect a ball.
    """
    stack, stack_squares = np.empty(tree.depth + 2, np.int64), np.empty(tree.depth + 2)
    nearest, block = np.empty(balls.k + 1), np.empty(ROWS_PER_BLOCK)  # The query may be one of the rows.
    stop_leaf, links = first_leaf + len(rows.offsets) - 1, tree.links
    root = len(tree.counts) - 1
    while root >= tree.leaf_count:  # Descend to the lowest node that has all of these leaves.
        middle = links[links[root, LEFT], STOP_LEAF]
        if first_leaf < middle < stop_leaf:
            break
        root = links[root, LEFT] if stop_leaf <= middle else links[root, RIGHT]
    for query in range(len(balls.squares)):
        node, square = balls.roots[query], balls.squares[query]
        if balls.is_pruned[query] or not _has_leaves(tree, node, first_leaf, stop_leaf):
            continue
        center, node = balls.centers[query], min(node, root)  # One of the two nodes contains the other.
        stack[0], stack_squares[0], size = node, _compute_min_square(tree, node, center), 1
        nearest[:] = np.inf
        while size and square >= balls.min_square:
            size -= 1
            node = stack[size]
            if stack_squares[size] > square or not _has_leaves(tree, node, first_leaf, stop_leaf):
                continue
            if node >= tree.leaf_count:
                left, right = links[node, LEFT], links[node, RIGHT]
                left_square = _compute_min_square(tree, left, center)
                right_square = _compute_min_square(tree, right, center)
                stack[size], stack[size + 1] = (right, left) if left_square <= right_square else (left, right)
                stack_squares[size] = max(left_square, right_square)
                stack_squares[size + 1] = min(left_square, right_square)
                size += 2
            elif not rows.values.size:
                is_marked[node - first_leaf] = True
            else:
                stop = rows.offsets[node - first_leaf + 1]
                for start in range(rows.offsets[node - first_leaf], stop, ROWS_PER_BLOCK):
                    squares = block[: min(ROWS_PER_BLOCK, stop - start)]
                    _compute_row_squares(tree, node, center, rows.values, start, squares)
                    square = _add_neighbors(
                        squares, rows.is_selected[start:], square, nearest, is_marked[start:]
                    )
        _shrink_ball(balls, query, square)


@inline_kernel
def _shrink_ball(balls: Balls, query: int, square: float) -> None:
    if square < balls.squares[query]:
        balls.squares[query] = square
    if square < balls.min_square:
        balls.is_pruned[query] = True


@inline_kernel
def _has_leaves(tree: CountTree, node: int, first_leaf: int, stop_leaf: int) -> bool:
    """Return whether `node` has rows, and a leaf in the given range."""
    return (
        tree.links[node, STOP_LEAF] > first_leaf
        and tree.links[node, FIRST_LEAF] < stop_leaf
        and tree.counts[node] > 0
    )


@inline_kernel
def _compute_row_squares(
    tree: CountTree, leaf: int, center: np.ndarray, values: np.ndarray, start: int, squares: np.ndarray
) -> None:
    """Fill `squares` for the rows of `leaf` from `start` on. A column that is constant in the leaf is not read."""
    low, high, constant = tree.low[leaf], tree.high[leaf], 0.0
    for j in range(len(center)):
        distance = abs(center[j] - low[j]) * tree.weights[j]
        constant = fold_sum(constant, distance * distance if (low[j] == high[j]) & (distance > 0) else 0.0)
    for j in range(min(len(center), PREFETCHED_COLUMNS)):
        for offset in range(0, squares.nbytes if low[j] < high[j] else 0, CACHE_LINE_BYTES):
            prefetch(get_address(values[j, start:]) + offset)
    for i in range(len(squares)):
        squares[i] = constant
    for j in range(len(center)):
        if low[j] < high[j] and not np.isnan(center[j]):
            column, value, weight = values[j, start:], center[j], tree.weights[j]
            for i in range(len(squares)):
                difference = (value - column[i]) * weight
                squares[i] += difference * difference


@inline_kernel
def _add_neighbors(
    squares: np.ndarray, is_selected: np.ndarray, square: float, nearest: np.ndarray, is_marked: np.ndarray
) -> float:
    """Mark the rows within `square`, insert them into the ascending `nearest`, and return the reduced `square`."""
    hit_count = 0
    for i in range(len(squares)):  # This loop is vectorized, and most leaves have no hit.
        hit_count += squares[i] <= square
    if not hit_count:
        return square
    for i in range(len(squares)):
        if squares[i] <= square and is_selected[i]:
            is_marked[i], rank = True, len(nearest) - 1
            if squares[i] < nearest[rank]:
                while rank and nearest[rank - 1] > squares[i]:
                    nearest[rank], rank = nearest[rank - 1], rank - 1
                nearest[rank] = squares[i]
                square = min(square, nearest[-1] * RELATIVE_MARGIN + ABSOLUTE_MARGIN)
    return square


@inline_kernel
def _compute_min_square(tree: CountTree, node: int, center: np.ndarray) -> float:
    low, high, square = tree.low[node], tree.high[node], 0.0
    for j in range(len(center)):
        below, above = low[j] - center[j], center[j] - high[j]
        distance = (below if below > above else above) * tree.weights[j]
        square = fold_sum(square, distance * distance if distance > 0 else 0.0)
    return square


@inline_kernel
def _compute_max_square(tree: CountTree, node: int, center: np.ndarray) -> float:
    square = 0.0
    for j in range(len(center)):
        distance = max(tree.high[node, j] - center[j], center[j] - tree.low[node, j]) * tree.weights[j]
        square += distance * distance if distance > 0 else 0.0
    return square
