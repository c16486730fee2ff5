"""Group cells by pattern, and rewrite them with one template for each pattern.

A pattern has 9 for every digit, except a 0 that starts a run of digits. That 0 distinguishes a code (`007`)
from a number, and a fraction (`0,123`) from digit groups.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ptreedb.common.arrow import allocate_array, to_arrow
from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import get_address, load_big_endian

# One entry per output byte: an offset into the cell if nonnegative, otherwise the negated constant byte.
Template = tuple[int, ...]

ZERO, NINE = np.uint8(ord("0")), np.uint8(ord("9"))
_NONZERO_TO_NINE = str.maketrans("12345678", "9" * 8)
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def to_pattern(text: str) -> str:
    """Return the pattern of one cell."""
    return text.translate(_NONZERO_TO_NINE).replace("00", "09").replace("90", "99")


def make_literal_template(text: str) -> Template:
    """Return the template that writes the constant `text`."""
    return tuple(-byte for byte in text.encode())


def make_digit_template(pattern: str, span: tuple[int, int]) -> Template:
    """Return the template that copies the digits in `span` of `pattern`. Non-ASCII digits become ASCII."""
    return tuple(
        len(pattern[:index].encode()) if pattern[index].isascii() else -ord(str(int(pattern[index])))
        for index in range(*span)
        if pattern[index].isdecimal()
    )


def get_string_buffers(texts: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets (int32[n + 1], starting at 0) and the data (uint8[]) of `texts`. Both are read-only."""
    _, offsets, data = texts.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(texts) + 1, texts.offset * 4)
    data = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0] if offsets[0] else offsets
    offsets.flags.writeable = data.flags.writeable = False
    return offsets, data


def is_nonempty(texts: pa.StringArray) -> np.ndarray:
    """Return whether each cell has at least one byte: bool[n]."""
    offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, texts.offset * 4)
    return offsets[1:] > offsets[:-1]


def replace_empty_with_null(texts: pa.StringArray) -> pa.StringArray:
    """Return `texts` with NULL for each empty string."""
    if (is_valid := is_nonempty(texts)).all():
        return texts
    return build_string_array(*get_string_buffers(texts), is_valid)


def build_string_array(offsets: np.ndarray, data: np.ndarray, is_valid: np.ndarray) -> pa.StringArray:
    """Build a string array from `offsets` (int32[n + 1]), `data` (uint8[]) and `is_valid` (bool[n])."""
    buffers = map(pa.py_buffer, [offsets, data, np.packbits(is_valid, bitorder="little")])
    return pa.StringArray.from_buffers(len(is_valid), *buffers)


class PatternColumn:
    """Cells, dictionary-encoded by pattern. NULL has the pattern ''.

    Cell i has `patterns[pattern_indices[i]]`, and `counts` has the number of cells with each pattern.
    """

    def __init__(self, texts: pa.StringArray) -> None:
        self.texts = texts
        self._offsets, self._bytes = get_string_buffers(texts)
        masked = allocate_array(len(self._bytes) + 8, np.uint8)
        self.pattern_indices, first_rows, counts = allocate_array(3 * len(texts), np.int32).reshape(
            3, len(texts)
        )
        slots = allocate_array(2 << len(texts).bit_length(), np.int32)
        slots.fill(0)
        _mask_digits(self._offsets, self._bytes, masked)
        pattern_count = _encode_cells(self._offsets, masked, slots, self.pattern_indices, first_rows, counts)
        cells = pa.StringArray.from_buffers(len(texts), pa.py_buffer(self._offsets), pa.py_buffer(masked))
        self.patterns: list[str] = cells.take(to_arrow(first_rows[:pattern_count])).to_pylist()
        self.counts: list[int] = counts[:pattern_count].tolist()

    def broadcast_flags(self, pattern_flags: Sequence[bool]) -> np.ndarray:
        """Map one flag per pattern to one flag per cell."""
        if all(pattern_flags) or not any(pattern_flags):
            return np.full(len(self.texts), any(pattern_flags))
        return np.array(pattern_flags, bool).take(self.pattern_indices)

    def apply_templates(self, templates: Sequence[Template | None], width: int) -> np.ndarray:
        """Return uint8[cell_count, width]: each cell rewritten by its pattern's template, or '0's if that is None."""
        table = np.full((len(templates), width), -ord("0"), np.int16)
        for row, template in zip(table, templates, strict=True):
            if template:
                row[:] = template[:width]
        output = np.empty((len(self.texts), width), np.uint8)
        _apply_templates(self._offsets, self._bytes, self.pattern_indices, table, output)
        return output


@kernel
def _mask_digits(offsets: np.ndarray, data: np.ndarray, masked: np.ndarray) -> None:
    """Write the pattern of each cell to `masked`, at the cell's own offsets."""
    previous, current, output = data[:-1], data[1:], masked[1:]
    for index in range(len(current)):
        byte, follows_digit = current[index], (previous[index] >= ZERO) & (previous[index] <= NINE)
        output[index] = NINE if (byte <= NINE) & ((byte > ZERO) | ((byte == ZERO) & follows_digit)) else byte
    for start in offsets.view(np.uint32):
        if start < len(data):
            masked[start] = NINE if ZERO < data[start] <= NINE else data[start]


@inline_kernel
def _load_prefix(address: int, byte_count: int) -> int:
    """Return a word that identifies the first `byte_count` bytes at `address`, or the first 8. It reads 8."""
    return load_big_endian(address) >> 8 * max(0, 8 - byte_count)


@kernel
def _encode_cells(
    offsets: np.ndarray,
    data: np.ndarray,
    slots: np.ndarray,
    indices: np.ndarray,
    first_rows: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Number the distinct cells in `indices`, fill `first_rows` and `counts` for each, and return how many there are.

    `data` has 8 bytes of padding. `slots` is a zeroed hash table of a power-of-two size, and holds 1 + an index.
    Arrow's `dictionary_encode` takes about four times as long on short cells.
    """
    base, distinct_count = get_address(data), 0
    for row in range(len(indices)):
        address, length = base + offsets[row], offsets[row + 1] - offsets[row]
        hash_ = length
        for start in range(0, length, 8):
            hash_ = (hash_ ^ (hash_ >> 32) ^ _load_prefix(address + start, length - start)) * _HASH_MULTIPLIER
        slot = ((hash_ ^ (hash_ >> 32)) * _HASH_MULTIPLIER >> 32) & (len(slots) - 1)
        while slots[slot]:
            other = first_rows[slots[slot] - 1]
            if offsets[other + 1] - offsets[other] == length:
                difference = 0
                for start in range(0, length, 8):
                    expected = _load_prefix(base + offsets[other] + start, length - start)
                    difference |= expected ^ _load_prefix(address + start, length - start)
                if not difference:
                    break
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:
            first_rows[distinct_count], counts[distinct_count] = row, 0
            slots[slot] = distinct_count = distinct_count + 1
        indices[row] = slots[slot] - 1
        counts[indices[row]] += 1
    return distinct_count


@kernel
def _apply_templates(
    offsets: np.ndarray, data: np.ndarray, indices: np.ndarray, templates: np.ndarray, output: np.ndarray
) -> None:
    for row in range(len(output)):
        start, index = offsets[row], np.uint32(indices[row])
        for position in range(output.shape[1]):
            entry = templates[index, position]
            output[row, position] = -entry if entry < 0 else data[np.uint32(start + entry)]
