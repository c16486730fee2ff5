"""P-trees: row sets as pure-1 trees, their storage format, and the evaluator of programs over stored planes."""

from ptreedb.ptree.ptree import PTree
from ptreedb.ptree.row_layout import RowidRange, RowLayout, Selection

__all__ = ["PTree", "RowLayout", "RowidRange", "Selection"]
