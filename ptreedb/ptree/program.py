"""Programs: row sets represented as the operations that compute them.

A program is a flat tuple of operations, each of which compiles to one evaluator instruction. Every program
narrows its input mask. AND is therefore concatenation, and a later condition reads only the rows that earlier
ones kept. NOT runs a program on a copy of the mask and subtracts the result.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, chain

import numpy as np

from ptreedb.ptree import evaluator, node
from ptreedb.ptree.row_layout import RowLayout
from ptreedb.runtime.threads import stable_cached_property

Instruction = tuple[int, ...]

# Dispatching to another thread costs about as much as reading this many full leaves.
MIN_LEAF_READS_PER_THREAD = 512


class Operation(ABC):
    @abstractmethod
    def get_instructions(self, segment_count: int) -> Sequence[Instruction]:
        """Return one instruction for each segment. The operation keeps their addresses valid."""

    def merge_with(self, other: Operation) -> Operation | None:
        """Return one operation that is equivalent to this one followed by `other`, if there is one."""
        return None


Program = tuple[Operation, ...]


def build_instruction(opcode: int, *operands: int) -> Instruction:
    return (opcode, *operands) + (0,) * (evaluator.INSTRUCTION_WORDS - 1 - len(operands))


class ConstantOperation(Operation):
    """An operation with the same instruction in every segment."""

    def __init__(self, opcode: int, *operands: int) -> None:
        self._instruction = build_instruction(opcode, *operands)

    def get_instructions(self, segment_count: int) -> Sequence[Instruction]:
        return [self._instruction] * segment_count


class PerSegmentOperation(Operation):
    """An operation with explicit instructions. The caller keeps their addresses valid."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._instructions = instructions

    def get_instructions(self, segment_count: int) -> Sequence[Instruction]:
        return self._instructions


class MaterializedRows(Operation):
    """A computed row set, as words or as a tree. Each representation is derived from the other on demand."""

    def __init__(self, layout: RowLayout, rows: np.ndarray | node.Node) -> None:
        self._layout, self._rows = layout, rows
        self.cached_root = rows if isinstance(rows, node.Node) else None

    @property
    def root(self) -> node.Node:
        if self.cached_root is None:
            self.cached_root = node.build_tree(self.words, self._layout.leaf_row_count)
        return self.cached_root

    @stable_cached_property
    def words(self) -> np.ndarray:
        if not isinstance(self._rows, node.Node):
            return self._rows
        words = self._layout.allocate_words()
        node.flatten_tree(self._rows, words, self._layout.leaf_row_count)
        return words

    def get_instructions(self, segment_count: int) -> Sequence[Instruction]:
        return [build_instruction(evaluator.INTERSECT, self.words.ctypes.data)] * segment_count


PUSH = ConstantOperation(evaluator.PUSH)
POP = ConstantOperation(evaluator.POP)
SUBTRACT = ConstantOperation(evaluator.SUBTRACT)
COUNT = ConstantOperation(evaluator.COUNT)
MATCH_ALL: Program = ()
MATCH_NONE: Program = (ConstantOperation(evaluator.CLEAR),)


def compile_and(layout: RowLayout, a: Program, b: Program) -> Program:
    if (left := get_cached_root(a)) and (right := get_cached_root(b)):
        return (MaterializedRows(layout, node.combine_trees(operator.and_, left, right)),)
    if a and b and (merged := a[-1].merge_with(b[0])):
        return (*a[:-1], merged, *b[1:])
    return a + b


def compile_or(layout: RowLayout, a: Program, b: Program) -> Program:
    if (left := get_cached_root(a)) and (right := get_cached_root(b)):
        return (MaterializedRows(layout, node.combine_trees(operator.or_, left, right)),)
    return compile_union([a, b])


def compile_union(programs: Sequence[Program]) -> Program:
    return compile_not(tuple(chain.from_iterable(map(compile_not, programs))))


def compile_not(program: Program) -> Program:
    """Return a program for the live rows that `program` does not select."""
    if program and program[0] is PUSH and _compute_stack_depths(program).index(0) == len(program) - 1:
        return program[1:-1]
    return (PUSH, *program, SUBTRACT)


def get_materialized(program: Program) -> MaterializedRows | None:
    """Return the rows of `program` if it is already materialized."""
    return program[0] if len(program) == 1 and isinstance(program[0], MaterializedRows) else None


def get_cached_root(program: Program) -> node.Node | None:
    """Return the tree of `program` if it is already built."""
    return rows.cached_root if (rows := get_materialized(program)) else None


def materialize_program(layout: RowLayout, program: Program) -> MaterializedRows:
    if not program:
        return MaterializedRows(layout, layout.live_words)
    if rows := get_materialized(program):
        return rows
    words = layout.allocate_words()
    run_program(layout, (*program, ConstantOperation(evaluator.EMIT, words.ctypes.data)))
    return MaterializedRows(layout, words)


def run_program(layout: RowLayout, program: Program, counter_count: int = 0) -> np.ndarray:
    """Run `program` on every leaf, with one kernel call per thread, and return int64[counter_count]."""
    segment_count = len(layout.rowid_ranges)
    by_segment = list(zip(*[operation.get_instructions(segment_count) for operation in program], strict=True))
    code = np.array(by_segment, np.int64).reshape(segment_count, len(program), evaluator.INSTRUCTION_WORDS)
    slot_count = evaluator.STACK_SLOT + max(_compute_stack_depths(program), default=0) + 2
    live_words, next_leaf = layout.live_words, np.zeros(1, np.int64)

    def run_thread(_: int) -> np.ndarray:
        counters = np.zeros(counter_count, np.int64)
        scratch = np.empty(slot_count * evaluator.SLOT_BYTES, np.uint8)
        evaluator.evaluate_program(
            code, layout.leaves, live_words, bool(layout.deleted), next_leaf, scratch, counters
        )
        return counters

    # Plain Python is faster than numpy on so few values, above all when the CPU cache is cold.
    leaf_reads = sum(
        leaf_count * (1 + sum([instruction[2] for instruction in instructions]))
        for instructions, leaf_count in zip(by_segment, layout.segment_leaf_counts.tolist(), strict=False)
        if instructions[0][0] != evaluator.CLEAR
    )
    thread_count = min(layout.workers.threads, len(live_words), leaf_reads // MIN_LEAF_READS_PER_THREAD)
    if thread_count <= 1:
        return run_thread(0)
    return reduce(operator.iadd, layout.workers.map(run_thread, range(thread_count)))


def _compute_stack_depths(program: Program) -> list[int]:
    """Return the number of masks that are pushed and not yet popped, after each operation."""
    changes: dict[Operation, int] = {PUSH: 1, POP: -1, SUBTRACT: -1}
    return list(accumulate(changes.get(operation, 0) for operation in program))
