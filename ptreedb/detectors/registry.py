"""The only list of methods and their capabilities.

To add a method, write a module with a `detect` function (see `interface`) and add its entry to `DETECTORS`. Modules
are imported on first use, so reading this list loads no kernel.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ptreedb.common.options import Option
from ptreedb.detectors.parameters import DetectorParameters

DEFAULT_METHOD = "auto"


@dataclass(frozen=True)
class DetectorSpec:
    name: str
    """The value of the option `method`, and the name of the module."""
    summary: str
    parameters: tuple[str, ...] = ("k",)
    """The fields of `DetectorParameters` that it accepts."""
    query_support: Literal["self", "incomplete", "reference"] = "self"
    """The queries that it scores: indexed points only, also training rows with missing values, or any rows."""
    supports_shared_tree: bool = False
    """Whether it uses only each query's k nearest rows, so that many groups can share one tree."""
    supports_text: bool = True
    """Whether it computes all distances with the metric, and therefore accepts categorical columns."""
    is_bounded_by_k_distance: bool = False
    """Whether a score never exceeds the query's k-distance, which allows pruning for `top` and `threshold`."""
    partitioned_scoring: Literal["nearest_rows", "densities"] | None = None
    """How it runs out of core: on each query's nearest rows, or in the three rounds of LOF. None if it cannot."""
    score_range: tuple[float, float] = (0.0, math.inf)
    """Inclusive bounds."""
    density_input: Literal["k_distances", "neighbor_pairs"] | None = None
    """What a density ratio needs beyond the query's list, which constrains k. See `algorithms.density`."""
    row_list_multiple: int = 0
    """The length, in multiples of k, of the lists of nearest rows that it holds for all points at once."""
    has_flag: bool = False
    """Whether its result has the column `is_outlier`."""
    vector_method: str | None = None
    """The method that replaces it, if the cosine metric applies to numeric columns."""
    is_model_based: bool = False
    """Whether it fits a model of all columns, without an index. Its module has `fit_model` instead of `detect`."""

    @property
    def options(self) -> tuple[Option, ...]:
        return tuple(DetectorParameters.get_options()[name] for name in self.parameters)

    @property
    def supports_cosine(self) -> bool:
        return self.vector_method is not None if self.is_model_based else self.supports_text


_NearestRowsSpec = partial(
    DetectorSpec, query_support="reference", supports_shared_tree=True, partitioned_scoring="nearest_rows"
)
_ModelSpec = partial(
    DetectorSpec,
    query_support="reference",
    score_range=(-math.inf, math.inf),
    has_flag=True,
    is_model_based=True,
)
_MODEL_PARAMETERS = ("false_discovery_rate", "time_column")
_KNN_PARAMETERS = ("k", "search", "seed")
_MINI_MST_PARAMETERS = ("k", "som", "sweep", "search", "seed")

DETECTORS = {
    detector.name: detector
    for detector in (
        _ModelSpec(
            "auto",
            "Flags wrong cells, and rows far from the others",
            ("k", *_MODEL_PARAMETERS),
            vector_method="knn",
        ),
        _ModelSpec(
            "context", "Flags cells that are improbable given the rest of their row", _MODEL_PARAMETERS
        ),
        # The star from a row to its neighbors is also a spanning tree, so no MST edge exceeds the k-distance.
        _NearestRowsSpec(
            "mst",
            "Rows and small groups far from all the rest",
            _MINI_MST_PARAMETERS,
            is_bounded_by_k_distance=True,
        ),
        _NearestRowsSpec(
            "mst_local",
            "Rows that are distant relative to their neighborhood",
            _MINI_MST_PARAMETERS,
            score_range=(1.0, math.inf),
        ),
        DetectorSpec(
            "cf",
            "Flags rows and groups far from every large cluster",
            ("r", "delta", "distance_factor", "size_factor"),
            has_flag=True,
            supports_text=False,
        ),
        _NearestRowsSpec(
            "knn", "Rows whose k-th neighbor is far", _KNN_PARAMETERS, is_bounded_by_k_distance=True
        ),
        _NearestRowsSpec(
            "knn_mean",
            "Rows whose k neighbors are far on average",
            _KNN_PARAMETERS,
            is_bounded_by_k_distance=True,
        ),
        DetectorSpec(
            "distance",
            "Rows with few others within a radius",
            ("k", "radius"),
            query_support="reference",
            score_range=(0.0, 1.0),
            row_list_multiple=1,
        ),
        DetectorSpec(
            "lof",
            "Rows with a lower density than their neighbors",
            query_support="reference",
            partitioned_scoring="densities",
            density_input="k_distances",
        ),
        DetectorSpec(
            "cof", "Rows off a line or thin shape that their neighbors follow", query_support="reference"
        ),
        DetectorSpec(
            "inflo", "Like lof, with reverse neighbors, for adjacent clusters", density_input="k_distances"
        ),
        DetectorSpec(
            "ldof",
            "Rows far from their neighbors, relative to the neighbors' spread",
            query_support="reference",
            density_input="neighbor_pairs",
        ),
        DetectorSpec("rbda", "Rows that rank low among their neighbors' neighbors", row_list_multiple=1),
        DetectorSpec(
            "loci",
            "Rows with far fewer neighbors than those around them, at three radii",
            score_range=(-math.inf, math.inf),
            row_list_multiple=4,
        ),
        DetectorSpec(
            "mst_lof", "Small groups separated by long edges, ranked by lof", density_input="k_distances"
        ),
        DetectorSpec(
            "pbod",
            "Rows with a rare combination of common values",
            ("ranges", "dimensions"),
            query_support="incomplete",
            supports_text=False,
            score_range=(-math.inf, math.inf),
        ),
        DetectorSpec(
            "cblof",
            "Rows far from the center of a large cluster",
            ("clusters", "contamination", "use_weights", "seed"),
            has_flag=True,
            supports_text=False,
        ),
        DetectorSpec(
            "two_phase",
            "Flags the clusters beyond the longest edge between centers",
            ("clusters", "seed"),
            has_flag=True,
            supports_text=False,
        ),
        DetectorSpec(
            "sample",
            "Rows, and even large groups, far from random samples",
            ("seed",),
            query_support="reference",
        ),
        DetectorSpec(
            "ensemble",
            "The best ranking on labeled tables, with nothing to tune",
            (),
            query_support="reference",
            score_range=(-math.inf, math.inf),
            row_list_multiple=1,
        ),
    )
}
