"""The program operation for a range of values, which it translates to each segment's codes."""

from collections.abc import Sequence

from ptreedb.planes.chunk import Chunk, Ordinal
from ptreedb.planes.encoding import wrap_int64
from ptreedb.ptree import evaluator
from ptreedb.ptree.program import Instruction, Operation, build_instruction

_NOOP, _CLEAR = build_instruction(evaluator.NOOP), build_instruction(evaluator.CLEAR)


class RangeFilter(Operation):
    """Select the non-NULL rows with `start <= ordinal < stop`. A bound of None is unbounded."""

    def __init__(self, chunks: Sequence[Chunk], start: Ordinal | None, stop: Ordinal | None) -> None:
        self.chunks, self.start, self.stop = chunks, start, stop

    def get_instructions(self, segment_count: int) -> Sequence[Instruction]:
        return [self._compile_instruction(chunk) for chunk in self.chunks]

    def merge_with(self, other: Operation) -> Operation | None:
        if not isinstance(other, RangeFilter) or other.chunks is not self.chunks:
            return None
        starts = [start for start in (self.start, other.start) if start is not None]
        stops = [stop for stop in (self.stop, other.stop) if stop is not None]
        return RangeFilter(self.chunks, max(starts, default=None), min(stops, default=None))

    def _compile_instruction(self, chunk: Chunk) -> Instruction:
        if not chunk.has_values:
            return _CLEAR
        max_code = chunk.encoding.max_code
        low = 0 if self.start is None else chunk.find_first_code(self.start)
        high = max_code if self.stop is None else chunk.find_first_code(self.stop) - 1
        if low > high:
            return _CLEAR
        if high == max_code:
            if low == 0 and not chunk.null_count:
                return _NOOP
            high = (1 << max_code.bit_length()) - 1  # An upper bound of all ones needs no comparison.
        if max_code < 1 << 63:
            return evaluator.RANGE, chunk.address, chunk.plane_count, low, 0, high, 0
        limbs = map(wrap_int64, (low, low >> 64, high, high >> 64))
        return evaluator.RANGE, chunk.address, chunk.plane_count, *limbs
