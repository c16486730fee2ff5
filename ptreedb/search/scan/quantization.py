"""Encodes points as int16 codes on one grid for all columns, with a bound on the error of each code distance.

Distances here are in grid units. Let d be the distance of x and y, D the distance of their codes, and r the norm of
a point's rounding error. By the triangle inequality, |D - d| <= r_x + r_y <= errors[x].

The grid covers a ball around the column medians. So that a few extreme points do not coarsen it, a point outside the
ball is moved onto it, by the distance excesses[x]. That projection never increases a distance, so

    D <= d + errors[x]    always, and    d <= D + errors[x] + excesses[x]    if excesses[y] is 0.
"""

import math
from typing import NamedTuple

import numpy as np

from ptreedb.runtime import simd
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.z_order import VALUES_PER_TASK

MAX_CODE_NORM = 23_000  # The squared distance of two codes fits in an int32.
FLOAT_ERROR = 1e-3  # Exceeds all float64 rounding errors, in grid units.
MEDIAN_SAMPLE_SIZE = 32
# The ball's radius is at most MAX_RADIUS_RATIO times the norm that one in POINTS_PER_EXTREME points exceeds.
MAX_RADIUS_RATIO = 8
POINTS_PER_EXTREME = 256
MIN_RADIUS, MAX_NORM = 1e-140, 1e140  # Between these, squares neither underflow nor overflow.
TRANSPOSE_BLOCK, PREFETCH_COLUMNS = 32, 16
RESOLUTION_SAMPLE_SIZE, RESOLUTION_STRIDE = 64, 32
MIN_DISTANCE_TO_ERROR_RATIO = 30


class EncodedPoints(NamedTuple):
    """Points with their codes. Each array has one entry for each point."""

    rows: np.ndarray  # float64[n, d]: the exact values, row-major
    codes: np.ndarray  # int32[n, ceil(d / 2)]: pairs of int16
    squared_norms: np.ndarray  # int32[n]: of the codes
    errors: np.ndarray  # float64[n]
    excesses: np.ndarray  # float64[n]

    def has_resolution(self) -> bool:
        """Return whether the codes tell most nearby points apart. If not, a scan would refine most of their pairs."""
        codes, n = self.codes.view(np.int16), len(self.codes)
        sample = np.arange(0, n, n // RESOLUTION_SAMPLE_SIZE + 1)
        differences = np.subtract(codes[sample], codes[(sample + RESOLUTION_STRIDE) % n], dtype=float)
        is_resolved = np.linalg.norm(differences, axis=1) > MIN_DISTANCE_TO_ERROR_RATIO * self.errors[sample]
        return bool(is_resolved.mean() >= 3 / 4)


class Grid(NamedTuple):
    """A value x of column j has the code round((x - center[j]) * weights[j] * scale)."""

    center: np.ndarray  # float64[d]
    weights: np.ndarray  # float64[d]
    radius: float  # in the metric's units
    scale: float
    max_residual: float = 0.0  # the largest r among the indexed points


def encode_points(
    points: np.ndarray, weights: np.ndarray, workers: ThreadPool
) -> tuple[Grid, EncodedPoints] | None:
    """Fit a grid to `points` (float64[d, n]) and encode them. Return None if their magnitudes are out of range."""
    sample = np.sort(points[:, :: points.shape[1] // MEDIAN_SAMPLE_SIZE + 1])
    center = sample[:, sample.shape[1] // 2].copy()  # The zeros of a sparse column get no rounding error.
    rows, norms = _transpose_points(points, center, weights, workers)
    rank = len(norms) - 1 - len(norms) // POINTS_PER_EXTREME
    radius = min(float(norms.max()), MAX_RADIUS_RATIO * float(np.partition(norms, rank)[rank]))
    if not (radius > MIN_RADIUS and norms.max() < MAX_NORM):
        return None
    grid = Grid(center, weights, radius, (MAX_CODE_NORM - math.sqrt(len(points))) / radius)
    encoded = _encode_rows(grid, rows, norms, workers)
    grid = grid._replace(max_residual=float(encoded.errors.max()))
    return grid, encoded._replace(errors=encoded.errors + grid.max_residual)


def encode_queries(grid: Grid, values: np.ndarray, workers: ThreadPool) -> EncodedPoints | None:
    """Encode `values` (float64[d, m]) on `grid`. Return None if a value is missing or out of range."""
    rows, norms = _transpose_points(np.ascontiguousarray(values), grid.center, grid.weights, workers)
    return _encode_rows(grid, rows, norms, workers) if (norms < MAX_NORM).all() else None


def _transpose_points(
    points: np.ndarray, center: np.ndarray, weights: np.ndarray, workers: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    d, n = points.shape
    rows, norms = np.empty((n, d)), np.empty(n)
    workers.map_ranges(
        lambda a, b: _fill_rows(points, center, weights, a, b, rows, norms), n, VALUES_PER_TASK // d + 1
    )
    return rows, norms


def _encode_rows(grid: Grid, rows: np.ndarray, norms: np.ndarray, workers: ThreadPool) -> EncodedPoints:
    n, d = rows.shape
    codes, squared_norms, residuals = (
        np.zeros((n, (d + 1) // 2), np.int32),
        np.empty(n, np.int32),
        np.empty(n),
    )
    scales, halves = grid.scale * (grid.radius / np.maximum(norms, grid.radius)), codes.view(np.int16)
    workers.map_ranges(
        lambda a, b: _fill_codes(
            rows[a:b], grid.center, grid.weights, scales[a:b], halves[a:b], squared_norms[a:b], residuals[a:b]
        ),
        n,
        VALUES_PER_TASK // d + 1,
    )
    with np.errstate(over="ignore"):
        excesses = np.where(norms > grid.radius, (norms * (1 + 1e-9) - grid.radius) * grid.scale, 0.0)
    return EncodedPoints(rows, codes, squared_norms, residuals + grid.max_residual + FLOAT_ERROR, excesses)


@kernel
def _fill_rows(
    points: np.ndarray,
    center: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    rows: np.ndarray,
    norms: np.ndarray,
) -> None:
    """Copy points[:, start:stop] to `rows`, and store their weighted distances from `center` in `norms`."""
    for first in range(start, stop, TRANSPOSE_BLOCK):
        block = range(np.uint64(first), np.uint64(min(first + TRANSPOSE_BLOCK, stop)))
        for j in range(len(weights)):
            address = simd.get_address(points) + (j + PREFETCH_COLUMNS) * points.strides[0] + 8 * first
            for line in range(8 * TRANSPOSE_BLOCK // simd.CACHE_LINE_BYTES + 1):
                simd.prefetch(address + line * simd.CACHE_LINE_BYTES)
            for i in block:
                rows[i, j] = points[j, i]
        for i in block:
            square = 0.0
            for j in range(len(weights)):
                offset = (rows[i, j] - center[j]) * weights[j]
                square = simd.fold_sum(square, offset * offset)
            norms[i] = math.sqrt(square)


@kernel
def _fill_codes(
    rows: np.ndarray,
    center: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray,
    codes: np.ndarray,
    squared_norms: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Encode row i with scales[i] into `codes` (int16[n, >= d]), and store the norm of its rounding error."""
    for i in range(len(rows)):
        code_square = residual_square = 0.0
        for j in range(len(weights)):
            scaled = (rows[i, j] - center[j]) * weights[j] * scales[i]
            code = np.rint(scaled)
            codes[i, j] = np.int32(code)
            code_square = simd.fold_sum(code_square, code * code)
            residual_square = simd.fold_sum(residual_square, (scaled - code) * (scaled - code))
        squared_norms[i], residuals[i] = code_square, math.sqrt(residual_square)
