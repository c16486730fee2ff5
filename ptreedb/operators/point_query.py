"""Queries around one point: `neighborhood`, `neighbors` and `consistent_region`.

They build no spatial tree. Range predicates on the planes select a box, and only its rows are decoded. A stored
index supplies the scaling, and the rows near the point.
"""

import bisect
import math
import operator
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import text_to_arrow, to_arrow
from ptreedb.detectors.cf.regions import get_seed_row_count
from ptreedb.errors import QueryError
from ptreedb.features.feature import FeatureSpec, read_features
from ptreedb.features.imputation import mark_incomplete_rows
from ptreedb.features.scaling import Scaling, format_scaling_notes, scale_features
from ptreedb.operators.options import NeighborhoodOptions, NeighborsOptions, RegionOptions, validate_metric
from ptreedb.operators.outliers.group_index import get_default_k
from ptreedb.operators.outliers.memory_estimate import get_available_bytes, make_memory_error
from ptreedb.operators.outliers.validation import describe_source, require_rows
from ptreedb.operators.result import OperatorResult, build_result_table, get_result_names
from ptreedb.operators.vector_query import parse_vector, scan_nearest_rows
from ptreedb.planes import PlaneColumn, literals, predicates, vectors
from ptreedb.planes.encoding import float_to_ordinal, ordinal_to_float
from ptreedb.planes.predicates import MAX_HOBIT_BITS
from ptreedb.ptree import PTree
from ptreedb.runtime.threads import ThreadPool
from ptreedb.search.metric import MAX_FLOAT, compute_distances
from ptreedb.storage import Snapshot
lazy from ptreedb.operators.outliers.indexed.reader import IndexNotUsefulError
lazy from ptreedb.operators.outliers.indexed.selection import find_covering_index
lazy from ptreedb.operators.outliers.indexed.view import IndexView

ROWS_PER_ROOT_COUNT = 2048  # Decoding this many rows costs about as much as one root count.
EXPONENT_RANGE = -1074.0, 1023.0
MAX_ROOT_COUNTS = 16
HOBIT_RANGE = range(-MAX_HOBIT_BITS, MAX_HOBIT_BITS + 1)


def resolve_point(snapshot: Snapshot, point: Mapping[str, Any]) -> list[tuple[PlaneColumn, Any]]:
    """Validate `point`, and return each of its columns with its value."""
    _require_mapping(point)
    pairs = [(snapshot.get_column(name), value) for name, value in point.items()]
    for position, (column, value) in enumerate(pairs):
        if literals.find_ordinal_range(column, value, exact=True) is None:
            raise QueryError(f"The point has no value for {column.name!r}. Give one, or remove the column.")
        if any(column is other for other, _ in pairs[:position]):
            raise QueryError(f"The point names the column {column.name!r} twice. Give it one value.")
    return pairs


def _require_mapping(point: Any) -> None:
    if not hasattr(point, "items") or not len(point):
        raise QueryError("Give the point as a value for each column to measure on, such as {'x': 1, 'y': 2}.")


class QueryPoint:
    """A point in the feature space of `rows`, which set the scale. Every P-tree returned is a subset of `rows`."""

    def __init__(
        self, snapshot: Snapshot, point: Mapping[str, Any], rows: PTree, scale: str, workers: ThreadPool
    ) -> None:
        self._snapshot, self._rows, self._workers = snapshot, rows, workers
        self._columns, self._literals = zip(*resolve_point(snapshot, point), strict=True)
        self.features = [FeatureSpec.from_column(column, rows) for column in self._columns]
        self._values = np.array(
            [*map(_compute_coordinate, self._columns, self.features, self._literals, strict=True)]
        )
        self._scale = scale
        view = self.index_view if scale != "none" else None
        scaling = view.compute_scaling(scale) if view else self._scan_scaling()
        self._metric, self._weights, self._caps = (
            scaling.metric,
            scaling.metric.weights[0],
            scaling.metric.caps,
        )
        self.notes = format_scaling_notes(self.features, [scaling])

    @cached_property
    def index_view(self) -> IndexView | None:
        """The rows in terms of a stored index, if one has the point's columns and most of the rows."""
        snapshot, rows = self._snapshot, self._rows
        if snapshot.indexes and (match := find_covering_index(snapshot, self.features, rows.root_count)):
            with suppress(IndexNotUsefulError):
                return IndexView(match, snapshot, rows, self._workers)
        return None

    def search_index(self, view: IndexView, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rowids and distances of the k nearest rows."""
        point = self._values.reshape(-1, 1)
        values, rowids = view.read_near_rows(self._metric, point, k)
        return _select_nearest(rowids, values, compute_distances(self._metric, point, values), k)

    def filter_box(self, radius: float) -> PTree:
        """Return the rows within `radius` in every column, rounding as a distance does. Unscaled decimals are exact."""
        filters = []
        for j, (column, literal) in enumerate(zip(self._columns, self._literals, strict=True)):
            if pa.types.is_decimal(column.type) and self._scale == "none":
                middle = (
                    Fraction(str(literal))
                    if isinstance(literal, float)
                    else literals.to_exact_number(column, literal)
                )
                half_width = Fraction(str(radius))
                filters.append(
                    predicates.filter_between(column, middle - half_width, middle + half_width, exact=True)
                )
            else:
                coordinate, weight = float(self._values[j]), float(self._weights[j])
                filters.append(
                    self._filter_column(
                        j,
                        radius,
                        -_find_upper_bound(-coordinate, weight, radius),
                        _find_upper_bound(coordinate, weight, radius),
                    )
                )
        return reduce(operator.and_, filters, self._rows)

    def filter_bounding_box(self, radius: float) -> PTree:
        """Return the rows in a box that is slightly wider than the ball, which is cheaper than `filter_box`."""
        filters = []
        for j, (coordinate, weight) in enumerate(
            zip(self._values.tolist(), self._weights.tolist(), strict=True)
        ):
            # A difference under 1e-150 may add nothing to a distance, because its square underflows.
            half_width = (radius * (1 + 1e-9) + 1e-150) / weight + math.ulp(coordinate)
            filters.append(
                self._filter_column(
                    j,
                    radius,
                    max(coordinate - half_width, -MAX_FLOAT),
                    min(coordinate + half_width, MAX_FLOAT),
                )
            )
        return reduce(operator.and_, filters, self._rows)

    def compute_distances(self, rows: PTree) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rowids, feature values and distances of `rows`, which must be complete."""
        values = read_features(self.features, self._snapshot, rows, self._workers)
        return rows.to_numpy(), values, compute_distances(self._metric, self._values.reshape(-1, 1), values)

    def _scan_scaling(self) -> Scaling:
        features, rows, workers = self.features, self._rows, self._workers
        complete = np.empty((len(features), 0))
        if self._scale != "none":
            required_bytes = 16 * rows.root_count * (len(features) + 1)
            if required_bytes > get_available_bytes(workers.memory_limit):
                task = f"Scaling {rows.root_count:,} rows"
                raise make_memory_error(task, required_bytes, workers.memory_limit)
            complete = read_features(features, self._snapshot, rows, workers)
            complete = complete.compress(~mark_incomplete_rows(complete), axis=1)
        if not complete.size:
            self._scale = "none"
        return scale_features(features, complete, np.array([0, complete.shape[1]]), self._scale, workers)

    def _filter_column(self, j: int, radius: float, low: float, high: float) -> PTree:
        column = self._columns[j]
        if column.is_text:
            same = predicates.filter_comparison(column, "=", self._literals[j])
            return same if radius < self._caps[j] else same | ~same
        low, high = (bound / self.features[j].multiplier for bound in (low, high))
        if column.origin:
            return predicates.filter_between(
                column, Fraction(low) + column.origin, Fraction(high) + column.origin, exact=True
            )
        return predicates.filter_between(column, low, high, exact=not pa.types.is_decimal(column.type))


def _compute_coordinate(column: PlaneColumn, feature: FeatureSpec, value: Any) -> float:
    if feature.dictionary:
        return float(feature.dictionary.encode(pa.chunked_array([text_to_arrow([value])]))[0])
    exact = literals.to_exact_number(column, value) - column.origin
    exact *= int(feature.multiplier)
    if abs(exact) > MAX_FLOAT:
        raise QueryError(f"The point's value for {feature.name!r} is too large for a float.")
    return float(exact)


def _find_upper_bound(coordinate: float, weight: float, radius: float) -> float:
    """Return the largest float whose weighted difference from `coordinate` rounds to at most `radius`."""
    low, high = float_to_ordinal(coordinate), float_to_ordinal(MAX_FLOAT)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (
            (middle, high)
            if (ordinal_to_float(middle) - coordinate) * weight <= radius
            else (low, middle - 1)
        )
    return ordinal_to_float(low)


def find_neighborhood(
    snapshot: Snapshot, point: Mapping[str, Any], options: NeighborhoodOptions, where: PTree | None = None
) -> PTree:
    """Return the rows of `where` in the box or the ball of a radius around a point, or in its HOBit cell."""
    radius, bits = options.radius, options.hobit
    if radius is None and bits is not None:
        if options.scale != "none" or options.metric != "box":
            raise QueryError("A HOBit cell is a box in the columns' units. Use scale and metric with radius.")
        return filter_hobit_cell(snapshot, point, bits) & snapshot.rows.resolve_row_filter(where)
    if radius is None or bits is not None:
        raise QueryError("Give either radius, for a box or a ball, or hobit, for a HOBit cell.")
    query_point = QueryPoint(
        snapshot, point, snapshot.rows.resolve_row_filter(where), options.scale, snapshot.layout.workers
    )
    if options.metric == "box":
        return query_point.filter_box(radius)
    box = query_point.filter_bounding_box(radius)
    rowids, _, distances = query_point.compute_distances(box)
    return box & ~PTree.from_rowids(snapshot.layout, rowids[distances > radius])  # NULL where the box is.


def filter_hobit_cell(snapshot: Snapshot, point: Mapping[str, Any], bits: int) -> PTree:
    """Return the rows that agree with `point` on all but the lowest bits of each column."""
    cells = (
        predicates.filter_hobit_cell(column, value, bits) for column, value in resolve_point(snapshot, point)
    )
    return reduce(operator.and_, cells)


def find_neighbors(
    snapshot: Snapshot, point: Mapping[str, Any], options: NeighborsOptions, workers: ThreadPool
) -> OperatorResult:
    """Return the k rows nearest to `point`, among those that have a value in each of its columns."""
    rows = snapshot.rows.resolve_row_filter(options.where)
    _require_mapping(point)
    index_name = None
    if options.metric == "cosine" or any(
        vectors.is_vector_type(snapshot.get_column(name).type) for name in point
    ):
        rowids, distances = _search_all_rows(snapshot, point, rows, options, workers)
        notes, counters = [], {"rows pruned": 0}
    else:
        query_point = QueryPoint(snapshot, point, rows, options.scale, workers)
        rowids, distances, counters, index_name = _search_near_rows(query_point, rows, options)
        notes = query_point.notes

    names = get_result_names(snapshot.schema.names, ["distance"])
    table = build_result_table(rowids, snapshot.take(rowids), {"distance": to_arrow(distances)}, names)
    feature_names = dict.fromkeys(names[snapshot.get_column(name).top_level_name] for name in point)
    summary_names, counters = ["distance", "rowid", *feature_names], {"rows": rows.root_count, **counters}
    return OperatorResult(table, notes, summary_names, counters, index_name=index_name)


def _choose_k(complete_count: int, rows: PTree, options: NeighborsOptions) -> int:
    source, has_missing_values = describe_source(options.where), complete_count < rows.root_count
    require_rows(complete_count, source, options.k, is_external=True, has_missing_values=has_missing_values)
    return options.k or int(get_default_k(complete_count))


def _search_all_rows(
    snapshot: Snapshot, point: Mapping[str, Any], rows: PTree, options: NeighborsOptions, workers: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rowids and distances of the nearest rows."""
    validate_metric(options.metric, options.scale)
    _choose_k(rows.root_count, rows, options)
    features: list[FeatureSpec] = []
    coordinates: list[float] = []
    for name, value in point.items():
        if vectors.is_vector_type((column := snapshot.get_column(name)).type):
            features += FeatureSpec.from_vector_column(column, rows)
            coordinates.extend(parse_vector(column, value, features[-1].dimension))
        else:
            resolve_point(snapshot, {name: value})
            features.append(FeatureSpec.from_column(column, rows))
            coordinates.append(_compute_coordinate(column, features[-1], value))
    nearest = scan_nearest_rows(
        snapshot, rows, features, np.array(coordinates).reshape(-1, 1), options, workers
    )
    k = _choose_k(nearest.complete_count, rows, options)
    return nearest.rowids[:k], nearest.distances[:k]


def _search_near_rows(
    query_point: QueryPoint, rows: PTree, options: NeighborsOptions
) -> tuple[np.ndarray, np.ndarray, dict[str, int], str | None]:
    """Return the rowids and distances of the nearest rows, the counters, and the name of any index that was used."""
    if view := query_point.index_view:
        with suppress(IndexNotUsefulError):
            nearest = query_point.search_index(view, _choose_k(view.row_count, rows, options))
            return *nearest, view.collect_counters(), view.name
    rowids, distances, read_count = _search_boxes(query_point, rows, options)
    return rowids, distances, {"rows pruned": rows.root_count - read_count}, None


def _search_boxes(
    query_point: QueryPoint, rows: PTree, options: NeighborsOptions
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the rowids and distances of the nearest rows, and the number of rows decoded."""
    n = query_point.filter_bounding_box(math.inf).root_count
    k = _choose_k(n, rows, options)
    radius = _find_enclosing_radius(query_point, k, n)
    rowids, values, distances = query_point.compute_distances(query_point.filter_bounding_box(radius))
    if (
        kth_distance := np.partition(distances, k - 1)[k - 1]
    ) > radius:  # A nearer row may lie just outside that box.
        rowids, values, distances = query_point.compute_distances(
            query_point.filter_bounding_box(float(kth_distance))
        )
    return *_select_nearest(rowids, values, distances, k), len(rowids)


def _select_nearest(
    rowids: np.ndarray, values: np.ndarray, distances: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first k of the ascending `rowids` by distance and then value order, and their distances."""
    near = np.flatnonzero(distances <= np.partition(distances, k - 1)[k - 1])
    nearest = near[np.lexsort([*values[::-1, near], distances[near]])[:k]]
    return rowids[nearest], distances[nearest]


def _find_enclosing_radius(query_point: QueryPoint, k: int, n: int) -> float:
    """Bisect for a radius whose box contains at least k of the n rows, and not many more."""
    (low, high), radius = EXPONENT_RANGE, math.inf
    for _ in range(MAX_ROOT_COUNTS):
        if n <= ROWS_PER_ROOT_COUNT + 2 * k:
            break
        middle = (low + high) / 2
        count = query_point.filter_bounding_box(2.0**middle).root_count
        if count < k:
            low = middle
        else:
            high, radius, n = middle, 2.0**middle, count
    return radius


def find_consistent_region(snapshot: Snapshot, point: Mapping[str, Any], options: RegionOptions) -> PTree:
    """Return the point's HOBit cell, widened one bit at a time while the added ring has a similar density.

    Small counts differ by chance, so the consistent factor may exceed `delta` by its standard error.
    After Ren, Rahal and Perrizo, ICTAI 2004.
    """

    @cache
    def count_rows(bits: int) -> int:
        return filter_hobit_cell(snapshot, point, bits).root_count

    bits = options.hobit
    if bits is None:
        # Start from the widest cell that has too few rows for a density, or only the point's duplicates.
        max_count = max(get_seed_row_count(snapshot.row_count) - 1, count_rows(HOBIT_RANGE[0]))
        bits = HOBIT_RANGE[bisect.bisect_right(HOBIT_RANGE, max_count, key=count_rows) - 1]
    while _is_consistent(
        count_rows(bits), count_rows(bits + 1) - count_rows(bits), len(point), options.delta
    ):
        bits += 1
    return filter_hobit_cell(snapshot, point, bits)


def _is_consistent(cell_count: int, ring_count: int, d: int, delta: float) -> bool:
    if not ring_count:
        return False
    expected = max(cell_count, 1) * (2**d - 1)  # The point need not be a row.
    error = math.sqrt(1 / max(cell_count, (cell_count + ring_count) >> d, 1) + 1 / ring_count) / 2
    return abs(expected - ring_count) / (expected + ring_count) <= delta + error
