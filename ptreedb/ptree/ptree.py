"""PTree: the public type for a set of rows of one table state.

A PTree starts as a program over stored planes and is evaluated lazily: a root count builds no bitmap, reading
the rows builds a mask of words, and `root` builds the tree with its Roaring leaves. For SQL's three-valued
logic it also holds a program for the rows where its condition is false.
"""

import operator
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike
from pyroaring import BitMap

from ptreedb.errors import QueryError
from ptreedb.ptree import node, program
from ptreedb.ptree.program import MaterializedRows, Program
from ptreedb.ptree.row_layout import RowLayout, Selection
from ptreedb.runtime.threads import stable_cached_property

# A longer program is materialized, so that a condition built in a loop takes linear time and memory.
MAX_PROGRAM_LENGTH = 256
PRINTED_DEPTH = 4


class PTree:
    """A set of rows: those for which a condition is true.

    `&`, `|` and `~` are SQL's AND, OR and NOT, so a row for which a condition is NULL is in neither `p` nor
    `~p`. `-` and `^` are the difference and the symmetric difference of the sets.
    """

    __array_ufunc__ = None  # Stops numpy from broadcasting a PTree as a scalar.

    def __init__(self, layout: RowLayout, true: Program = (), false: Program | None = None) -> None:
        """`false` is None for a condition that is never NULL. The empty program selects every live row."""
        self.layout = layout
        self.true_program = self._limit_length(true)
        self._false_program = None if false is None else self._limit_length(false)

    @classmethod
    def from_rowids(cls, layout: RowLayout, rowids: ArrayLike) -> PTree:
        """Return the set of `rowids`, which may be unsorted, excluding deleted rows."""
        words = layout.build_words(np.sort(np.asarray(rowids, np.int64)))
        return cls(layout, (MaterializedRows(layout, words & layout.live_words),))

    @classmethod
    def constant(cls, layout: RowLayout, value: bool | None) -> PTree:
        """Return the condition that is TRUE, FALSE or NULL for every row."""
        false = program.MATCH_NONE if value is None else None
        return cls(layout, program.MATCH_ALL if value else program.MATCH_NONE, false)

    @stable_cached_property
    def root_count(self) -> int:
        """The number of rows in the set."""
        if not self.true_program:
            return self.layout.row_count
        if rows := program.get_materialized(self.true_program):
            return rows.cached_root.cardinality if rows.cached_root else node.count_bits(rows.words)
        return int(program.run_program(self.layout, (*self.true_program, program.COUNT), 1)[0])

    @property
    def root(self) -> node.Node:
        """The root node of the pure-1 tree."""
        return self.materialize().root

    @stable_cached_property
    def selections(self) -> list[Selection]:
        """The rows as one selection for each segment that has any."""
        return list(self.layout.select_words(self.materialize().words))

    def to_numpy(self) -> np.ndarray:
        """Return the sorted rowids as int64."""
        return np.concatenate([np.empty(0, np.int64), *map(self.layout.get_rowids, self.selections)])

    def get_rowids_at(self, positions: np.ndarray) -> np.ndarray:
        """Return `to_numpy()[positions]` without building the full array."""
        layout, rowids, start = self.layout, positions.astype(np.int64), 0
        if not self.true_program and layout.rowid_ranges and layout.rowid_ranges[-1].stop == layout.row_count:
            return rowids
        for selection in self.selections:
            indices = np.flatnonzero((positions >= start) & (positions < start + selection.row_count))
            rowids.flat[indices] = layout.get_rowids_at(selection, positions.flat[indices] - start)
            start += selection.row_count
        return rowids

    def to_roaring(self) -> BitMap:
        """Return the rowids as a `pyroaring.BitMap`."""
        return node.to_bitmap(self.to_numpy())

    def materialize(self) -> MaterializedRows:
        """Evaluate the program and cache its rows, so that later uses read no planes."""
        rows = program.materialize_program(self.layout, self.true_program)
        if self.true_program:
            self.true_program = (rows,)
        return rows

    def coalesce_false(self) -> PTree:
        """Return the condition with NULL replaced by FALSE, so that `~` selects all other rows."""
        return PTree(self.layout, self.true_program)

    def resolve_row_filter(self, rows: object) -> PTree:
        """Return the filter `rows` after checking it against this layout, or `self` if it is None."""
        if rows is None:
            return self
        if not isinstance(rows, PTree):
            raise QueryError(
                f'The row filter must be a P-tree such as t["x"] > 0, not {type(rows).__name__}.'
            )
        rows._require_layout(self.layout)
        return rows

    def require_table(self, layout: RowLayout) -> None:
        """Raise `QueryError` unless this P-tree belongs to any state of the table of `layout`."""
        actual, expected = self.layout.table, layout.table
        if actual != expected:
            raise QueryError(
                f"A P-tree of table {actual!r} cannot be used with table {expected!r}. "
                f"Write every condition on the columns of one table."
            )
        if self.layout.identity != layout.identity:
            raise QueryError(
                f"This P-tree belongs to another table named {actual!r}, which was replaced or is in "
                "another database. Write the condition again on this table."
            )

    def _require_layout(self, layout: RowLayout) -> None:
        if self.layout is not layout and self.layout.state != layout.state:
            self.require_table(layout)
            raise QueryError(
                f"Table {layout.table!r} has changed since this P-tree was created. Write the condition "
                "again, or work on table.snapshot(), which does not change."
            )

    def __and__(self, other: PTree) -> PTree:
        true = program.compile_and(self.layout, self.true_program, self._check_operand(other).true_program)
        if self._false_program is None and other._false_program is None:
            return PTree(self.layout, true)
        return PTree(
            self.layout,
            true,
            program.compile_or(self.layout, self._get_false_program(), other._get_false_program()),
        )

    def __or__(self, other: PTree) -> PTree:
        true = program.compile_or(self.layout, self.true_program, self._check_operand(other).true_program)
        if self._false_program is None and other._false_program is None:
            return PTree(self.layout, true)
        return PTree(
            self.layout,
            true,
            program.compile_and(self.layout, self._get_false_program(), other._get_false_program()),
        )

    def __invert__(self) -> PTree:
        return PTree(
            self.layout, self._get_false_program(), None if self._false_program is None else self.true_program
        )

    def __sub__(self, other: PTree) -> PTree:
        return self.coalesce_false() & ~self._check_operand(other).coalesce_false()

    def __xor__(self, other: PTree) -> PTree:
        root = node.combine_trees(operator.xor, self.root, self._check_operand(other).root)
        return PTree(self.layout, (MaterializedRows(self.layout, root),))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __bool__(self) -> NoReturn:
        raise QueryError(
            "A P-tree is a set of rows, not true or false. Write (a) & (b) for 'and', (a) | (b) for 'or', "
            "~(a) for 'not', x.between(1, 5) for 1 <= x <= 5, and p.root_count > 0 to ask if it has rows."
        )

    def __repr__(self) -> str:
        # `self.root` would replace the program and cache the tree, which changes how later operations run.
        layout = self.layout
        words = program.materialize_program(layout, self.true_program).words
        root = node.build_tree(words, layout.leaf_row_count)
        title = f"PTree of {layout.table}: root count {root.cardinality:,} of {layout.row_count:,} rows"
        return "\n".join([title, *node.format_tree(root, PRINTED_DEPTH)])

    def _get_false_program(self) -> Program:
        if self._false_program is not None:
            return self._false_program
        if root := program.get_cached_root(self.true_program):
            return (MaterializedRows(self.layout, node.subtract_trees(self.layout.live_root, root)),)
        return program.compile_not(self.true_program)

    def _limit_length(self, operations: Program) -> Program:
        if len(operations) <= MAX_PROGRAM_LENGTH:
            return operations
        return (program.materialize_program(self.layout, operations),)

    def _check_operand(self, other: object) -> PTree:
        if not isinstance(other, PTree):
            raise QueryError(
                f"A P-tree combines only with another P-tree, not with {type(other).__name__}. "
                "Put each comparison in parentheses: (x > 1) & (y < 2)."
            )
        other._require_layout(self.layout)
        return other
