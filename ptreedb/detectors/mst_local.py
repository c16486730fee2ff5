"""MST-MAX-MIN: the longest edge of a row's mini-MST divided by its shortest nonzero edge, or 1 if there is none.

Wang, Wang, Ma and Wilkes, Information Systems 48, 2015, doi:10.1016/j.is.2014.09.002.
"""

import numpy as np

from ptreedb.detectors.algorithms.spanning_tree import Edges
from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.detectors.mini_mst import score_mini_msts


def detect(context: DetectorContext) -> Scores:
    return score_mini_msts(context, _compute_edge_ratios)


@np.errstate(over="ignore")
def _compute_edge_ratios(edges: Edges) -> np.ndarray:
    return np.maximum(edges.max_length / edges.min_length, 1.0)
