"""Vectors as pgvector writes them: `[0.25,-1,3e-05]`."""

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

_NUMBER = r"-?\d+(\.\d+)?([eE][-+]?\d{1,2})?"
# An integer of over 15 digits is more likely an identifier than a coordinate, and DOUBLE would round it.
_LONG_INTEGER = r"[\[, ]-?\d{16,}[\],]"
_VECTOR = rf"^(\[{_NUMBER}(, ?{_NUMBER})*\])?$"


def _get_first_byte(texts: pa.StringArray) -> bytes:
    """Return the first byte of the first non-empty cell, which rules out most columns without pyarrow.compute."""
    _, offset_buffer, data = texts.buffers()
    start, stop = np.frombuffer(offset_buffer, np.int32)[[texts.offset, texts.offset + len(texts)]].tolist()
    return data[start : start + 1].to_pybytes() if start < stop else b""


def has_only_vectors(texts: pa.StringArray) -> bool:
    """Return whether every cell is a vector, empty or NULL."""
    if (first := _get_first_byte(texts)) != b"[":
        return not first
    return bool(
        pc.all(pc.match_substring_regex(texts, _VECTOR), min_count=0).as_py()
        and not pc.any(pc.match_substring_regex(texts, _LONG_INTEGER), min_count=0).as_py()
    )


def has_fraction(texts: pa.StringArray) -> bool:
    """Return whether a cell has a decimal point. Lists of integers, such as tags, are not vectors."""
    return bool(_get_first_byte(texts) and pc.any(pc.match_substring(texts, ".")).as_py())


def parse_vectors(texts: pa.StringArray, list_type: pa.ListType) -> pa.Array:
    """Parse `texts`, which are vectors or NULL."""
    elements = pc.split_pattern(pc.replace_substring(pc.utf8_trim(texts, "[]"), " ", ""), ",")
    return elements.cast(list_type)
