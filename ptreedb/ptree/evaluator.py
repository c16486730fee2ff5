"""The kernel that evaluates predicate P-trees and their root counts.

It is a stack machine that runs a program on one leaf at a time, so its working set stays in the CPU cache. The
stack holds row masks, and starts with the leaf's live rows. Each mask has a block mask: a word with a bit for
each of its 64 blocks that may still hold a row. Other blocks are skipped, in the mask and in the planes.

An instruction is (opcode, address, plane_count, a, b, c, d), and may differ between segments:

NOOP          Do nothing.
CLEAR         Clear the top mask.
PUSH          Push a copy of the top mask.
POP           Pop the top mask.
SUBTRACT      Pop the top mask, and remove its rows from the new top mask.
INTERSECT     Keep the rows that are set in the whole-table words at `address`.
EMIT          Copy the top mask to the zeroed whole-table words at `address`.
RANGE         Keep the non-NULL rows whose code, in the planes at `address`, is between (a, b) and (c, d),
              inclusive. Each pair is the low and the high word of a 128-bit code.
COUNT         Add the mask's root count to counter a.
COUNT_PLANES  Add the root count of (plane i AND mask) to counter a + i, for each of the planes at `address`,
              and the mask's root count to counter a + plane_count.
MIN_MAX       Keep the rows with the maximum code (the minimum if b is -1). Write (1, low word, high word) of
              that code to the counters from a + 3 * (the leaf's index in its segment).
"""

import numpy as np

from ptreedb.ptree.plane_format import (
    CARDINALITY,
    CODE_PLANE,
    ENTRY_BYTES,
    LEAF_BYTES,
    NULL_PLANE,
    OFFSET,
    count_blocks,
    get_inversion,
    locate_entry,
    open_leaf,
)
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import (
    BLOCK_BYTES,
    CACHE_LINE_BYTES,
    broadcast_word,
    fetch_and_increment,
    find_lowest_bit,
    get_address,
    get_nonzero_mask,
    load_block,
    popcount_block,
    prefetch,
    store_block,
    sum_block,
    to_int32_pointer,
    to_word_pointer,
)

NOOP, CLEAR, PUSH, POP, SUBTRACT, INTERSECT, EMIT, RANGE, COUNT, COUNT_PLANES, MIN_MAX = range(11)
INSTRUCTION_WORDS = 7

# Scratch memory is an array of slots: an unpacked leaf, two masks for RANGE, then the stack. A slot holds the
# words of a leaf, its block mask, and padding against cache set conflicts.
UNDECIDED_SLOT, UPPER_SLOT, STACK_SLOT = 1, 2, 3
SLOT_BYTES = LEAF_BYTES + 5 * CACHE_LINE_BYTES


@kernel
def evaluate_program(
    program: np.ndarray,
    leaves: np.ndarray,
    live_words: np.ndarray,
    has_deleted: bool,
    next_leaf: np.ndarray,
    scratch_array: np.ndarray,
    counters: np.ndarray,
) -> None:
    """Run `program`, int64[segment_count, instruction_count, INSTRUCTION_WORDS], on each unclaimed leaf.

    `leaves` is `RowLayout.leaves`. Threads claim leaves from the shared `next_leaf`, which starts as [0].
    """
    scratch = (get_address(scratch_array) + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
    for _ in range(len(leaves)):
        position = fetch_and_increment(get_address(next_leaf))
        if position >= len(leaves):
            break
        segment, leaf, row_count = leaves[position, 0], leaves[position, 1], leaves[position, 2]
        if program[segment, 0, 0] == CLEAR:
            continue
        mask = scratch + STACK_SLOT * SLOT_BYTES
        all_blocks = ~(-2 << (count_blocks(row_count) - 1))
        # Without deleted rows, all full leaves have the same mask. That of the first is likely to be cached.
        is_shared = not has_deleted and row_count == leaves[0, 2]
        _copy_mask(mask, get_address(live_words) + (0 if is_shared else position * LEAF_BYTES), all_blocks)
        for index in range(program.shape[1]):
            instruction = get_address(program) + segment * program.strides[0] + index * program.strides[1]
            fields = to_word_pointer(instruction)
            opcode, address, plane_count = fields[0], fields[1], fields[2]
            counter = get_address(counters) + 8 * fields[3]
            blocks = _get_block_mask(mask)[0]
            if opcode == PUSH:
                _copy_mask(mask + SLOT_BYTES, mask, blocks)
                mask += SLOT_BYTES
            elif opcode == POP:
                mask -= SLOT_BYTES
            elif opcode == SUBTRACT:
                mask -= SLOT_BYTES
                _intersect_mask(mask, mask + SLOT_BYTES, mask, -1, blocks)
            elif opcode == CLEAR or not blocks:
                _get_block_mask(mask)[0] = 0
            elif opcode == INTERSECT:
                _intersect_mask(mask, address + position * LEAF_BYTES, mask, 0, blocks)
            elif opcode == EMIT:
                _copy_blocks(address + position * LEAF_BYTES, mask, blocks, 0)
            elif opcode == COUNT:
                to_word_pointer(counter)[0] += _count_intersection(mask, mask, mask, blocks)
            elif opcode == COUNT_PLANES:
                _count_planes(mask, address, plane_count, leaf, row_count, counter, scratch)
            elif opcode != NOOP:
                null_entry = locate_entry(address, plane_count, leaf, NULL_PLANE)
                if to_int32_pointer(null_entry)[CARDINALITY]:
                    nulls = open_leaf(address, null_entry, row_count, scratch)
                    _intersect_mask(mask, nulls, mask, ~get_inversion(null_entry), blocks)
                if opcode == RANGE:
                    _filter_range(mask, address, plane_count, leaf, row_count, instruction + 24, scratch)
                else:
                    result = counter + 24 * leaf
                    _find_extremum(mask, address, plane_count, leaf, row_count, fields[4], result, scratch)


@inline_kernel
def _get_block_mask(mask: int) -> np.ndarray:
    return to_word_pointer(mask + LEAF_BYTES)


@inline_kernel
def _prefetch_block(address: int) -> None:
    """Prefetch a block of the next plane. A leaf is too short for the hardware prefetcher to detect its stream."""
    prefetch(address)
    prefetch(address + CACHE_LINE_BYTES)


@inline_kernel
def _copy_blocks(target: int, source: int, blocks: int, invert: int) -> None:
    while blocks:
        offset = find_lowest_bit(blocks) * BLOCK_BYTES
        store_block(target + offset, load_block(source + offset) ^ broadcast_word(invert))
        blocks &= blocks - 1


@inline_kernel
def _copy_mask(target: int, source: int, blocks: int) -> None:
    _copy_blocks(target, source, blocks, 0)
    _get_block_mask(target)[0] = blocks


@inline_kernel
def _intersect_mask(mask: int, words: int, next_words: int, invert: int, blocks: int) -> None:
    """Set `mask &= words ^ invert` in `blocks`, where `invert` is 0 or -1, and update the block mask."""
    nonempty = _get_block_mask(mask)[0] & ~blocks
    while blocks:
        block = find_lowest_bit(blocks)
        offset = block * BLOCK_BYTES
        _prefetch_block(next_words + offset)
        result = load_block(mask + offset) & (load_block(words + offset) ^ broadcast_word(invert))
        store_block(mask + offset, result)
        nonempty |= get_nonzero_mask(result) << block
        blocks &= blocks - 1
    _get_block_mask(mask)[0] = nonempty


@inline_kernel
def _count_intersection(mask: int, words: int, next_words: int, blocks: int) -> int:
    counts = broadcast_word(0)
    while blocks:
        offset = find_lowest_bit(blocks) * BLOCK_BYTES
        _prefetch_block(next_words + offset)
        counts = counts + popcount_block(load_block(mask + offset) & load_block(words + offset))
        blocks &= blocks - 1
    return sum_block(counts)


@inline_kernel
def _count_planes(
    mask: int, directory: int, plane_count: int, leaf: int, row_count: int, counters: int, scratch: int
) -> None:
    blocks = _get_block_mask(mask)[0]
    selected_count = _count_intersection(mask, mask, mask, blocks)
    to_word_pointer(counters)[plane_count] += selected_count
    for plane in range(plane_count):
        entry = locate_entry(directory, plane_count, leaf, plane)
        count = to_int32_pointer(entry)[CARDINALITY]
        if count == row_count:
            count = selected_count
        elif count and selected_count < row_count:
            words = next_words = open_leaf(directory, entry, row_count, scratch)
            if plane + 1 < plane_count:
                next_words = directory + to_int32_pointer(entry + ENTRY_BYTES)[OFFSET]
            count = _count_intersection(mask, words, next_words, blocks)
            if get_inversion(entry):
                count = selected_count - count
        to_word_pointer(counters)[plane] += count


@inline_kernel
def _filter_range(
    mask: int, directory: int, plane_count: int, leaf: int, row_count: int, bounds_address: int, scratch: int
) -> None:
    """Keep the rows whose code is between two bounds, comparing from the highest plane down.

    A row must match the bounds' common prefix. At the first bit in which the bounds differ, each row matches
    one of them, and it stays undecided for as long as it equals that bound.
    """
    undecided, upper = scratch + UNDECIDED_SLOT * SLOT_BYTES, scratch + UPPER_SLOT * SLOT_BYTES
    bounds = to_word_pointer(bounds_address)
    active_blocks, in_prefix = _get_block_mask(mask)[0], True
    # Trailing bits that are 0 in the lower bound and 1 in the upper bound exclude no row.
    last_bit = find_lowest_bit(bounds[0] | ~bounds[2] | -1 << 63)
    for bit in range(plane_count - CODE_PLANE - 1, last_bit - 1, -1):
        if not active_blocks:
            break
        low = -(bounds[bit >> 6] >> (bit & 63) & 1)
        high = -(bounds[2 + (bit >> 6)] >> (bit & 63) & 1)
        entry = locate_entry(directory, plane_count, leaf, CODE_PLANE + bit)
        cardinality = to_int32_pointer(entry)[CARDINALITY]
        if in_prefix and low == high and (cardinality == 0 or cardinality == row_count):
            if (cardinality == 0) != (low == 0):
                active_blocks = _get_block_mask(mask)[0] = 0
            continue
        words, invert = open_leaf(directory, entry, row_count, scratch), get_inversion(entry)
        next_words = directory + to_int32_pointer(entry - ENTRY_BYTES)[OFFSET]
        if not in_prefix:
            active_blocks = _compare_plane(
                mask, undecided, upper, words, next_words, invert, low, high, active_blocks
            )
        elif low == high:
            _intersect_mask(mask, words, next_words, ~low ^ invert, active_blocks)
            active_blocks = _get_block_mask(mask)[0]
        else:
            _copy_blocks(undecided, mask, active_blocks, 0)
            _copy_blocks(upper, words, active_blocks, invert)
            in_prefix = False
    if not in_prefix:
        # This drops empty blocks from the block mask.
        _intersect_mask(mask, mask, mask, 0, _get_block_mask(mask)[0])


@inline_kernel
def _compare_plane(
    mask: int,
    undecided: int,
    upper: int,
    words: int,
    next_words: int,
    invert: int,
    low: int,
    high: int,
    blocks: int,
) -> int:
    """Decide the rows that differ from their bound in this plane. Return the blocks with undecided rows."""
    active_blocks = 0
    while blocks:
        block = find_lowest_bit(blocks)
        offset = block * BLOCK_BYTES
        _prefetch_block(next_words + offset)
        is_upper, pending = load_block(upper + offset), load_block(undecided + offset)
        bound = broadcast_word(low) ^ (is_upper & broadcast_word(low ^ high))
        decided = pending & (load_block(words + offset) ^ broadcast_word(invert) ^ bound)
        store_block(mask + offset, load_block(mask + offset) ^ (decided & (bound ^ is_upper)))
        store_block(undecided + offset, pending ^ decided)
        active_blocks |= get_nonzero_mask(pending ^ decided) << block
        blocks &= blocks - 1
    return active_blocks


@inline_kernel
def _find_extremum(
    mask: int,
    directory: int,
    plane_count: int,
    leaf: int,
    row_count: int,
    invert: int,
    result: int,
    scratch: int,
) -> None:
    to_word_pointer(result)[0] = _count_intersection(mask, mask, mask, _get_block_mask(mask)[0]) > 0
    for bit in range(plane_count - CODE_PLANE - 1, -1, -1):
        entry = locate_entry(directory, plane_count, leaf, CODE_PLANE + bit)
        words = open_leaf(directory, entry, row_count, scratch)
        leaf_invert = invert ^ get_inversion(entry)
        blocks, has_match = _get_block_mask(mask)[0], 0
        while blocks and not has_match:
            offset = find_lowest_bit(blocks) * BLOCK_BYTES
            matches = load_block(mask + offset) & (load_block(words + offset) ^ broadcast_word(leaf_invert))
            has_match = get_nonzero_mask(matches)
            blocks &= blocks - 1
        if has_match:
            _intersect_mask(mask, words, mask, leaf_invert, _get_block_mask(mask)[0])
        to_word_pointer(result)[1 + (bit >> 6)] |= ((has_match ^ invert) & 1) << (bit & 63)
