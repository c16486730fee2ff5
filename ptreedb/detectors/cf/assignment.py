"""Assigns each point to a probe without a search, by comparing a whole cell with a few probes.

A cell's anchor is its own probe. For a cell outside all regions, it is the preceding or following probe, whichever has
the smaller Z-order cell in common with it. The cell's points are compared with the anchor and the anchor's neighbors.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.detectors.cf.probes import Probes
from ptreedb.detectors.cf.regions import Grid, take_points
from ptreedb.detectors.cf.subset import SubsetNeighbors
from ptreedb.runtime import simd
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import FLOAT64_LANES
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.z_order import VALUES_PER_TASK

NEAREST_PROBE_COUNT = 3


class ProbeAssignments(NamedTuple):
    """The nearest probes found for each grid point."""

    probes: np.ndarray  # int64[n]: the nearest probe
    distances: np.ndarray  # float64[n]: the distance to it; infinite if the square overflows
    mean_distances: np.ndarray  # float64[n]: the mean distance to the nearest three


def assign_probes(grid: Grid, probes: Probes, workers: ThreadPool) -> ProbeAssignments:
    """Assign each point to the nearest among its cell's anchor and the anchor's neighbors."""
    d, n = grid.points.shape
    anchors = np.empty(len(grid.offsets) - 1, np.int64)
    assignments = ProbeAssignments(np.empty(n, np.int64), *np.empty((2, n)))
    _find_anchors(grid.levels, probes.cells, anchors)
    coordinates = np.ascontiguousarray(take_points(grid, probes.subset.points, workers).T)
    workers.map_ranges(
        lambda a, b: _assign_cells(grid, a, anchors[a:b], coordinates, probes.neighbors, assignments),
        len(anchors),
        VALUES_PER_TASK // (4 * d) + 1,
    )
    return assignments


@kernel
def _find_anchors(levels: np.ndarray, probe_cells: np.ndarray, anchors: np.ndarray) -> None:
    """Divide the cells between consecutive probes at the split that is closest to the root."""
    start = 0
    for probe in range(len(probe_cells)):
        stop = probe_cells[probe] + 1
        for split in range(stop, probe_cells[probe + 1] + 1 if probe + 1 < len(probe_cells) else len(levels)):
            stop = split if levels[split] < levels[stop] else stop
        for cell in range(start, stop):
            anchors[cell] = probe
        start = stop


@kernel
def _assign_cells(
    grid: Grid,
    first_cell: int,
    anchors: np.ndarray,
    coordinates: np.ndarray,
    neighbors: SubsetNeighbors,
    assignments: ProbeAssignments,
) -> None:
    """Fill `assignments` for the cells from `first_cell` on. On a tie, the probe nearer to the anchor wins."""
    scratch, k = np.empty(3 * FLOAT64_LANES), neighbors.indices.shape[1]
    for i in range(len(anchors)):
        anchor, stop = anchors[i], grid.offsets[first_cell + i + 1]
        for offset in range(grid.offsets[first_cell + i], stop, FLOAT64_LANES):
            nearest = simd.splat_float64(anchor)
            first = second = third = simd.splat_float64(math.inf)
            for rank in range(k + 1):
                probe = np.int64(neighbors.indices[anchor, rank - 1]) if rank else anchor
                squares = _compute_squares(grid, offset, coordinates[probe])
                nearest = simd.select_lanes(simd.compare_less(squares, first), probe, nearest)
                first, squares = simd.minimum(first, squares), simd.maximum(first, squares)
                second, squares = simd.minimum(second, squares), simd.maximum(second, squares)
                third = simd.minimum(third, squares)
            first, second, third = simd.sqrt(first), simd.sqrt(second), simd.sqrt(third)
            second = second if k >= 1 else first
            third = third if k >= 2 else second
            # A probe is not its own neighbor, so the second distance replaces a first distance of 0.
            total = simd.select_lanes(simd.compare_not_greater(first, 0.0), second, first)
            simd.store(scratch, 0, nearest)
            simd.store(scratch, FLOAT64_LANES, first)
            simd.store(scratch, 2 * FLOAT64_LANES, simd.add(simd.add(total, second), third))
            for lane in range(min(FLOAT64_LANES, stop - offset)):
                assignments.probes[offset + lane] = scratch[lane]
                assignments.distances[offset + lane] = scratch[FLOAT64_LANES + lane]
                assignments.mean_distances[offset + lane] = (
                    scratch[2 * FLOAT64_LANES + lane] / NEAREST_PROBE_COUNT
                )


@inline_kernel
def _compute_squares(grid: Grid, offset: int, probe: np.ndarray) -> simd.Lanes:
    """Return the squared distances from `probe` to the points from `offset` on, rounded as in `metric`."""
    squares, n = simd.splat_float64(0.0), len(grid.counts)
    for j in range(len(probe)):
        differences = simd.subtract(simd.load_float64(grid.padded, j * n + offset), probe[j])
        differences = simd.multiply(differences, grid.weights[j])
        squares = simd.add(squares, simd.multiply(differences, differences))
    return squares
