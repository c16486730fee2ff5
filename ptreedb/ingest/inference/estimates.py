"""Estimate the values of cells in one pass, without inferring their format.

Total detection needs the numbers of every row before the column types are known. These values are never stored.
"""

import numpy as np
import pyarrow as pa

from ptreedb.ingest.inference.patterns import NINE, ZERO, get_string_buffers
from ptreedb.runtime.jit import inline_kernel, kernel

MAX_PREFIX_LETTERS = 3  # As in EUR 12. More letters are a label, as in Total 2024.
_MINUS, _PLUS, _LOWERCASE_E = b"-+e"
# A UTF-8 lead byte counts as a letter, except those of currency signs and punctuation: 0xC2 and 0xE2.
_IS_LETTER = np.array([bytes([byte]).isalpha() or 0xC3 <= byte != 0xE2 for byte in range(256)])
# The last UTF-8 bytes of the minus sign and the en dash are among these.
_IS_NEGATIVE = np.isin(np.arange(256), list(b"-(\x92\x93"))
_IS_GROUPING = np.isin(np.arange(256), list(b".,' ")) | (np.arange(256) >= 0x80)


def estimate_numbers(texts: pa.StringArray, decimal_separator: str, output: np.ndarray) -> None:
    """Fill `output` (float64[n]) with the number in each cell, or with NaN if it has none."""
    _estimate_numbers(*get_string_buffers(texts), ord(decimal_separator), output)


@inline_kernel
def _read_exponent(data: np.ndarray, position: int, end: int) -> int:
    sign, exponent = -1 if data[position] == _MINUS else 1, 0
    if data[position] in (_MINUS, _PLUS):
        position += 1
    while position < end and ZERO <= data[position] <= NINE:
        exponent, position = min(999, exponent * 10 + data[position] - ZERO), position + 1
    return sign * exponent


@kernel
def _estimate_numbers(offsets: np.ndarray, data: np.ndarray, separator: int, output: np.ndarray) -> None:
    for row in range(len(output)):
        position, end = int(offsets[row]), offsets[row + 1]
        is_negative, letter_count, divisor, step = False, 0, 1.0, 1.0
        while position < end and not ZERO <= data[position] <= NINE:
            is_negative |= _IS_NEGATIVE[data[position]]
            letter_count += _IS_LETTER[data[position]]
            step = 10.0 if data[position] == separator and not letter_count else 1.0
            position += 1
        value = 0.0 if position < end and letter_count <= MAX_PREFIX_LETTERS else np.nan
        while position < end:
            byte, position = data[np.uint64(position)], position + 1
            if ZERO <= byte <= NINE:
                value, divisor = value * 10 + (byte - ZERO), divisor * step
            elif byte == separator:
                step = 10.0
            elif not _IS_GROUPING[byte]:
                if byte | 0x20 == _LOWERCASE_E and position < end:
                    divisor /= 10.0 ** _read_exponent(data, position, end)
                is_negative |= byte == _MINUS and data[position - 2] != separator  # 5,- is five.
                break
        output[row] = (-value if is_negative else value) / divisor
