"""The last step of the tree search and of the scan: exact distances for the candidates, and the tie rule."""

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel
from ptreedb.runtime.simd import FLOAT64_LANES
from ptreedb.search.metric import finish_distance, is_before


@inline_kernel
def refine_candidates(
    ids: np.ndarray,
    distances: np.ndarray,
    count: int,
    k: int,
    weights: np.ndarray,
    caps: np.ndarray,
    points: np.ndarray,
    queries: np.ndarray,
    query: int,
) -> None:
    """Move the k nearest of the points ids[:count] to the front, by ascending distance and then in value order.

    `distances` receives their distances. It and `ids` (uint32) need FLOAT64_LANES entries of padding after `count`.
    `points` and `queries` are float64[d, any], in either memory order.
    """
    for i in range(count, count + FLOAT64_LANES):
        ids[i] = ids[0]
    for start in range(0, count, FLOAT64_LANES):
        squares = simd.splat_float64(0.0)  # One candidate in each lane keeps every sum in column order.
        for j in range(len(weights)):
            value = queries[j, simd.to_unsigned(query)]
            # A missing value's term is the cap 0. A branch would keep the loads of `ids` inside this loop.
            squared_cap = 0.0 if np.isnan(value) else caps[j] * caps[j]
            differences = simd.subtract(value, simd.gather_float64(points, j, ids, start))
            differences = simd.multiply(differences, weights[j])
            squares = simd.add(squares, simd.minimum(simd.multiply(differences, differences), squared_cap))
        simd.store(distances, start, squares)
    for i in range(count):
        point = ids[i]
        distance = finish_distance(distances[i], weights, caps, queries, query, points, point)
        index = np.uint64(min(i, k))
        while index:
            previous = index - np.uint64(1)
            if distances[previous] < distance or (
                distances[previous] == distance and is_before(points, ids[previous], point)
            ):
                break
            ids[index], distances[index] = ids[previous], distances[previous]
            index = previous
        ids[index], distances[index] = point, distance
