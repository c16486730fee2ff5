"""Accumulators: aggregate states that the evaluator computes from root counts, without decoding values.

Any number of accumulators, over any number of row groups, share one pass over the leaves.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from operator import lshift
from typing import Any

from ptreedb.planes.chunk import Chunk, Ordinal
from ptreedb.planes.encoding import WORD_MASK
from ptreedb.ptree import PTree, evaluator, program
from ptreedb.ptree.plane_format import CODE_PLANE, LEAF_ROWS, NULL_PLANE
from ptreedb.ptree.program import POP, PUSH, ConstantOperation, PerSegmentOperation, Program

_NOOP = program.build_instruction(evaluator.NOOP)


class Accumulator(ABC):
    counter_count: int

    @abstractmethod
    def compile_program(self, first_counter: int) -> Program:
        """Return a program that fills the counters from `first_counter` on and leaves the mask unchanged."""

    @abstractmethod
    def get_result(self, counters: list[int]) -> Any: ...


class CountAccumulator(Accumulator):
    """The number of rows that `condition` selects."""

    counter_count = 1

    def __init__(self, condition: Program = ()) -> None:
        self._condition = condition

    def compile_program(self, first_counter: int) -> Program:
        count = ConstantOperation(evaluator.COUNT, 0, 0, first_counter)
        return (PUSH, *self._condition, count, POP) if self._condition else (count,)

    def get_result(self, counters: list[int]) -> int:
        return counters[0]


class _ChunkAccumulator(Accumulator):
    def __init__(self, chunks: Sequence[Chunk], counter_counts: Sequence[int]) -> None:
        self._chunks = chunks
        *self._starts, self.counter_count = accumulate(counter_counts, initial=0)

    def _build_operation(self, opcode: int, first_counter: int, operand: int = 0) -> PerSegmentOperation:
        return PerSegmentOperation(
            [
                (opcode, chunk.address, chunk.plane_count, first_counter + start, operand, 0, 0)
                if chunk.has_values
                else _NOOP
                for chunk, start in zip(self._chunks, self._starts, strict=True)
            ]
        )


class SumAccumulator(_ChunkAccumulator):
    """For each chunk, the number of non-NULL values and the sum of their keys.

    The sum of the codes is the sum over i of 2^i * root_count(plane i AND mask).
    """

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        super().__init__(chunks, [chunk.plane_count + 1 for chunk in chunks])

    def compile_program(self, first_counter: int) -> Program:
        return (self._build_operation(evaluator.COUNT_PLANES, first_counter),)

    def get_result(self, counters: list[int]) -> list[tuple[int, int]]:
        sums = []
        for chunk, start in zip(self._chunks, self._starts, strict=True):
            stop = start + chunk.plane_count
            count = counters[stop] - counters[start + NULL_PLANE]
            code_sum = sum(
                map(lshift, counters[start + CODE_PLANE : stop], range(chunk.plane_count), strict=False)
            )
            sums.append((count, chunk.encoding.base * count + chunk.encoding.step * code_sum))
        return sums


class MinMaxAccumulator(_ChunkAccumulator):
    """The maximum or the minimum ordinal, or None if every value is NULL."""

    def __init__(self, chunks: Sequence[Chunk], is_max: bool) -> None:
        self._sizes = [3 * -(-chunk.row_count // LEAF_ROWS) for chunk in chunks]
        self._is_max = is_max
        super().__init__(chunks, self._sizes)

    def compile_program(self, first_counter: int) -> Program:
        return PUSH, self._build_operation(evaluator.MIN_MAX, first_counter, 0 if self._is_max else -1), POP

    def get_result(self, counters: list[int]) -> Ordinal | None:
        select = max if self._is_max else min
        ordinals = []
        for chunk, start, size in zip(self._chunks, self._starts, self._sizes, strict=True):
            codes = [
                counters[i + 1] & WORD_MASK | (counters[i + 2] & WORD_MASK) << 64
                for i in range(start, start + size, 3)
                if counters[i]
            ]
            if codes:
                ordinals.append(chunk.to_ordinal(select(codes)))
        return select(ordinals, default=None)


def run_accumulators(rows: PTree, accumulators: Sequence[Accumulator]) -> list[Any]:
    """Return the result of each accumulator over `rows`."""
    return run_grouped_accumulators(rows, [program.MATCH_ALL], accumulators)[0]


def run_grouped_accumulators(
    rows: PTree, groups: Sequence[Program], accumulators: Sequence[Accumulator]
) -> list[list[Any]]:
    """Return, for each group, the result of each accumulator over the `rows` in that group."""
    *starts, group_size = accumulate((each.counter_count for each in accumulators), initial=0)
    allocations = list(zip(accumulators, starts, strict=True))
    operations = list(rows.true_program)
    for index, group in enumerate(groups):
        body = [
            operation
            for each, start in allocations
            for operation in each.compile_program(index * group_size + start)
        ]
        operations += [PUSH, *group, *body, POP] if group else body
    all_counters = program.run_program(rows.layout, tuple(operations), len(groups) * group_size)
    return [
        [each.get_result(counters[start : start + each.counter_count]) for each, start in allocations]
        for counters in all_counters.reshape(len(groups), group_size).tolist()
    ]
