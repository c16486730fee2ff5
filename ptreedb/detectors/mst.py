"""MST-MAX: the longest edge of a row's mini-MST.

If a group of at most k rows is far from all others, the edge that connects it to them is in each member's tree.
Wang, Wang, Ma and Wilkes, Information Systems 48, 2015, doi:10.1016/j.is.2014.09.002.
"""

from ptreedb.detectors.interface import DetectorContext, Scores
from ptreedb.detectors.mini_mst import score_mini_msts


def detect(context: DetectorContext) -> Scores:
    return score_mini_msts(context, lambda edges: edges.max_length, is_max_length=True)
