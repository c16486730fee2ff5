"""Kernels over the UTF-8 bytes of dictionary entries: hashes, character patterns and near-equal spellings.

A character pattern replaces each run of letters by `a` and each run of digits by `9`, and keeps other characters:
"AB-1234" has the pattern `a-9`. Non-ASCII characters count as letters.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.runtime.jit import inline_kernel, kernel

FNV_OFFSET, FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
LETTER, DIGIT, SPACE = b"a9 "
MIN_WORD_BYTES = 3
BYTES_PER_SUBSTITUTION = 8

CHARACTER_CLASSES = np.array(
    [
        LETTER if code > 127 or chr(code).isalpha() else DIGIT if chr(code).isdigit() else code
        for code in range(256)
    ],
    np.uint8,
)
LOWERCASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)
# Each ASCII letter, in either case, and each digit has its own bit. Other bytes share the remaining 28.
CHARACTER_BITS = np.array(
    [int(chr(code), 36) if bytes([code]).isalnum() else 36 + code % 28 for code in range(256)]
)


class Strings(NamedTuple):
    """String i is data[offsets[i] : offsets[i + 1]]."""

    offsets: np.ndarray  # int64[count + 1]
    data: np.ndarray  # uint8

    @classmethod
    def from_arrow(cls, array: pa.Array) -> Strings:
        array = array if array.type in (pa.string(), pa.large_string()) else array.cast(pa.large_string())
        (_, offsets, data), dtype = array.buffers(), np.int32 if array.type == pa.string() else np.int64
        if not len(array):
            return cls(np.zeros(1, np.int64), np.empty(0, np.uint8))
        # The copies are writable, so each kernel has one signature.
        return cls(
            np.frombuffer(offsets, dtype, array.offset + len(array) + 1)[array.offset :].astype(np.int64),
            np.frombuffer(data or b"", np.uint8).copy(),
        )


class TextScan(NamedTuple):
    strings: Strings
    hashes: np.ndarray  # uint64[count]
    patterns: np.ndarray  # uint64[count]: the hash of each character pattern
    layouts: np.ndarray  # uint64[count]: the hash of the length, and of the positions of lowercase letters
    stems: np.ndarray  # uint64[count]: the hash of the text without its digits
    character_sets: np.ndarray  # uint64[count]: the CHARACTER_BITS that occur


def scan_text(dictionary: pa.Array) -> TextScan:
    scan = TextScan(Strings.from_arrow(dictionary), *np.empty((5, len(dictionary)), np.uint64))
    _hash_strings(scan)
    return scan


@kernel
def _hash_strings(scan: TextScan) -> None:
    strings, hashes, patterns, layouts, stems, character_sets = scan
    for index in range(len(hashes)):
        content = pattern = layout = stem = np.uint64(FNV_OFFSET)
        previous, characters = 0, np.uint64(0)
        for position in range(strings.offsets[index], strings.offsets[index + 1]):
            byte = strings.data[position]
            content = (content ^ np.uint64(byte)) * np.uint64(FNV_PRIME)
            layout = (layout ^ np.uint64(ord("a") <= byte <= ord("z"))) * np.uint64(FNV_PRIME)
            characters |= np.uint64(1) << np.uint64(CHARACTER_BITS[byte])
            symbol = CHARACTER_CLASSES[byte]
            if symbol != previous or (symbol != LETTER and symbol != DIGIT):
                pattern = (pattern ^ np.uint64(symbol)) * np.uint64(FNV_PRIME)
            if symbol != DIGIT:
                stem = (stem ^ np.uint64(byte)) * np.uint64(FNV_PRIME)
            previous = symbol
        hashes[index], patterns[index], layouts[index] = content, pattern, layout
        stems[index], character_sets[index] = stem, characters


@kernel
def match_spellings(
    scan: TextScan, entries: np.ndarray, reference: TextScan, targets: np.ndarray, matches: np.ndarray
) -> None:
    """Set matches[i] to the first of the `reference` entries `targets` of which entries[i] is a variant, or to -1."""
    (offsets, data), (target_offsets, target_data) = scan.strings, reference.strings
    for index in range(len(entries)):
        matches[index] = -1
        start, stop = offsets[entries[index]], offsets[entries[index] + 1]
        characters, is_long = scan.character_sets[entries[index]], stop - start >= 2 * BYTES_PER_SUBSTITUTION
        for target in targets:
            # One edit adds at most one character and removes at most one.
            added, removed = (
                characters & ~reference.character_sets[target],
                reference.character_sets[target] & ~characters,
            )
            if (added & (added - np.uint64(1))) | (removed & (removed - np.uint64(1))) and not is_long:
                continue
            target_start, target_stop = target_offsets[target], target_offsets[target + 1]
            is_similar_length = abs(stop - start - target_stop + target_start) <= 1
            if is_similar_length and _is_variant(data[start:stop], target_data[target_start:target_stop]):
                matches[index] = target
                break


@inline_kernel
def _is_variant(text: np.ndarray, target: np.ndarray) -> bool:
    """Test for a difference in case or in one space, one edit in a word, or a few substitutions in a long text.

    An edit is an insertion, deletion, substitution or transposition. The lengths differ by at most 1.
    """
    shorter, longer = (text, target) if len(text) < len(target) else (target, text)
    shift, first, difference_count = len(longer) - len(shorter), 0, 0
    while first < len(shorter) and LOWERCASE[shorter[first]] == LOWERCASE[longer[first]]:
        first += 1
    max_substitutions = max(1, len(shorter) // BYTES_PER_SUBSTITUTION)
    for position in range(first, len(shorter)):
        difference_count += LOWERCASE[shorter[position]] != LOWERCASE[longer[position + shift]]
        if difference_count > (0 if shift else max_substitutions + 1):
            return False
    if shift:
        return len(target) >= MIN_WORD_BYTES or longer[first] == SPACE
    if difference_count == 0:
        for position in range(len(text)):
            difference_count += text[position] != target[position]
        return difference_count > 0
    is_transposition = (
        difference_count == 2
        and LOWERCASE[text[first]] == LOWERCASE[target[first + 1]]
        and LOWERCASE[text[first + 1]] == LOWERCASE[target[first]]
    )
    return (is_transposition or difference_count <= max_substitutions) and len(target) >= MIN_WORD_BYTES
