"""A chunk: one column of one segment, stored as planes with their encoding.

Its bytes are the planes (see `plane_format`), then for text or binary data the dictionary in Arrow's layout (int32
offsets and bytes), then zero padding to a cache line. They are loaded, and thereby verified, only when the header alone
cannot answer a query.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common import arrow
from ptreedb.common.arrow import allocate_array
from ptreedb.planes import decoder, transpose, types
from ptreedb.planes.decoder import DecodeTask
from ptreedb.planes.encoding import (
    IEEE,
    MAX_DIGITS,
    MAX_EXACT_FLOAT,
    SINGLE,
    TEXT,
    EncodedValues,
    Encoding,
    build_decimals,
    encode_values,
    wrap_int64,
)
from ptreedb.ptree import Selection, plane_format
from ptreedb.ptree.plane_format import CODE_PLANE, NEGATIVE_ZERO_PLANE, NULL_PLANE
from ptreedb.runtime.simd import CACHE_LINE_BYTES
from ptreedb.runtime.threads import stable_cached_property

Ordinal = Any  # An int, or bytes in a text or binary column. See `encoding`.

_FLOAT_OUTPUTS = {IEEE: decoder.ORDINALS, SINGLE: decoder.SINGLE_QUOTIENTS}


class Header(NamedTuple):
    row_count: int
    null_count: int
    encoding: Encoding
    plane_bytes: int


def encode_scalar_chunk(values: pa.Array) -> tuple[Header, pa.Buffer]:
    """Return the header and the bytes of the chunk for `values`, which are scalars or all NULL."""
    return serialize_chunk(encode_values(values), values)


def serialize_chunk(encoded: EncodedValues, values: pa.Array) -> tuple[Header, pa.Buffer]:
    """Return the header and the bytes of the chunk for `encoded`. Only the length and NULLs of `values` are read."""
    row_count = len(values)
    planes = plane_format.allocate_planes(CODE_PLANE + encoded.encoding.width, row_count)
    flags = planes.view(np.uint8)[:, : -(-row_count // 8)]
    if encoded.negative_zeros is not None:
        flags[NEGATIVE_ZERO_PLANE] = np.packbits(encoded.negative_zeros, bitorder="little")
    for limb, start in zip(encoded.limbs, range(CODE_PLANE, len(planes), 64), strict=False):
        transpose.fill_planes(limb, encoded.origin, planes[start : start + 64])
    if values.null_count:
        valid = arrow.get_validity(values) if values.null_count < row_count else None
        is_null = np.ones(row_count, bool) if valid is None else ~valid
        flags[NULL_PLANE] = np.packbits(is_null, bitorder="little")
        planes[NULL_PLANE + 1 :] &= ~planes[NULL_PLANE]

    parts = [plane_format.serialize_planes(planes, row_count)]
    if encoded.dictionary is not None:
        _, offset_buffer, text = encoded.dictionary.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(encoded.dictionary) + 1)
        parts += [offsets.astype(np.int32).view(np.uint8), np.frombuffer(text, np.uint8, offsets[-1])]
    size = sum(map(len, parts))
    data = pa.allocate_buffer(size + -size % CACHE_LINE_BYTES)
    np.concatenate([*parts, np.zeros(len(data) - size, np.uint8)], out=np.frombuffer(data, np.uint8))
    return Header(row_count, values.null_count, encoded.encoding, len(parts[0])), data


class Chunk:
    def __init__(self, stored_type: pa.DataType, header: Header, load_data: Callable[[], pa.Buffer]) -> None:
        self.type, self.header, self._load_data = stored_type, header, load_data
        self.row_count, self.null_count, self.encoding, self._plane_bytes = header
        self.plane_count = CODE_PLANE + self.encoding.width
        self.has_values = self.null_count < self.row_count
        self._float_tasks: dict[int, DecodeTask | None] = {}

    def verify(self) -> None:
        self._load_data()

    @stable_cached_property
    def address(self) -> int:
        """The address of the planes, valid for the lifetime of this chunk."""
        return self._data.address

    @stable_cached_property
    def ordinal_bounds(self) -> tuple[Ordinal, Ordinal]:
        """The minimum and the maximum ordinal. Requires `has_values`."""
        return self.to_ordinal(0), self.to_ordinal(self.encoding.max_code)

    @stable_cached_property
    def dictionary(self) -> pa.Array:
        size = self.encoding.max_code + 1
        offsets = self._data.slice(self._plane_bytes, 4 * (size + 1))
        data = self._data.slice(self._plane_bytes + offsets.size)
        return pa.Array.from_buffers(self.type, size, [None, offsets, data])

    def to_ordinal(self, code: int) -> Ordinal:
        if self.encoding.form != TEXT:
            return self.encoding.to_ordinal(code)
        offsets, text = self._dictionary_views
        return bytes(text[offsets[code] : offsets[code + 1]])

    def find_first_code(self, ordinal: Ordinal) -> int:
        """Return the smallest code whose ordinal is at least `ordinal`, or `max_code + 1` if there is none."""
        low, high = self.ordinal_bounds
        if ordinal <= low:
            return 0
        if ordinal > high:
            return self.encoding.max_code + 1
        if self.encoding.form == TEXT:
            return bisect_left(range(self.encoding.max_code + 1), ordinal, key=self.to_ordinal)
        return self.encoding.find_first_code(ordinal)

    def read(self, rows: Selection) -> pa.Array:
        """Return the values of `rows`."""
        return self._read_values(rows) if self.has_values else pa.nulls(rows.row_count, self.type)

    def read_indices(self, rows: Selection) -> pa.Array:
        """Return the dictionary indices of `rows` as int64."""
        return arrow.to_arrow(self.read_codes(rows), self.read_validity(rows))

    def read_validity(self, rows: Selection) -> np.ndarray | None:
        """Return a boolean for each of `rows` that is false for NULL, or None if the chunk has no NULL."""
        return self._run_task(self.null_task, rows) == 0 if self.null_count else None

    def sum_floats(self, rows: Selection) -> float:
        """Return the sum of the non-NULL floats in `rows`."""
        sums = np.zeros(64)
        if self.has_values:
            decoder.run_tasks({0: self.value_task}, rows, sums, accumulate=True)
        return sum(sums.tolist())

    def read_floats(self, rows: Selection, out: np.ndarray, origin: int = 0) -> None:
        """Fill `out` with the float64 nearest to each value, after subtracting `origin` from its key.

        NULL decodes to NaN, booleans to 0 and 1, and temporal values to ticks of their type's unit.
        """
        if out.dtype != np.float64 or out.shape != (rows.row_count,) or not out.flags.carray:
            raise ValueError("out must have one contiguous float64 for each row")
        if not self.has_values:
            out.fill(np.nan)
        elif task := self.get_float_task(origin):
            decoder.run_tasks({0: task}, rows, out)
        else:
            keys, scale = self._read_keys(rows, origin), types.get_scale(self.type)
            out[:] = keys.astype(object) / 10**scale if scale else keys
            if (valid := self.read_validity(rows)) is not None:
                out[~valid] = np.nan

    def get_float_task(self, origin: int) -> DecodeTask | None:
        """Return the task for `read_floats`, or None if the keys are too large for the kernel to round correctly."""
        if origin not in self._float_tasks:
            self._float_tasks[origin] = self._build_float_task(origin)
        return self._float_tasks[origin]

    @stable_cached_property
    def value_task(self) -> DecodeTask:
        """The task that decodes a primitive type to the input of `types.from_words`."""
        if not pa.types.is_floating(self.type):
            return self._build_key_task(0)
        return self._build_key_task(0, _FLOAT_OUTPUTS.get(self.encoding.form, decoder.QUOTIENTS))

    @stable_cached_property
    def null_task(self) -> DecodeTask:
        """The task that decodes 1 for NULL, else 0."""
        return self._build_task(range(NULL_PLANE, NULL_PLANE + 1))

    def read_ordinals(self, rows: Selection) -> list[Ordinal]:
        """Return the ordinals of a few non-NULL `rows`."""
        return list(map(self.to_ordinal, self._read_wide_codes(rows)))

    def read_codes(self, rows: Selection) -> np.ndarray:
        """Return the low 64 bits of the codes of `rows`. NULL has code 0."""
        return self._run_task(self._build_task(range(CODE_PLANE, self.plane_count)), rows)

    @stable_cached_property
    def _data(self) -> pa.Buffer:
        return self._load_data()

    @stable_cached_property
    def _dictionary_views(self) -> tuple[memoryview, memoryview]:
        _, offsets, text = self.dictionary.buffers()
        return memoryview(offsets).cast("B").cast("i"), memoryview(text)

    def _read_values(self, rows: Selection) -> pa.Array:
        if self.encoding.form == TEXT:
            return self.dictionary.take(self.read_indices(rows))
        if pa.types.is_decimal(self.type):
            return build_decimals(self._read_keys(rows, 0), self.read_validity(rows), self.type)
        return types.from_words(self._run_task(self.value_task, rows), self.read_validity(rows), self.type)

    def _read_keys(self, rows: Selection, origin: int) -> np.ndarray:
        """Return each key minus `origin`: as 64-bit integers if all fit, else as Python integers."""
        low, high = self.encoding.base - origin, self.encoding.max_key - origin
        if max(-low, high) < 1 << 63:
            return self._read_wrapped_keys(rows, origin)
        if low >= 0 and high < 1 << 64 and not pa.types.is_decimal(self.type):
            return self._read_wrapped_keys(rows, origin).view(np.uint64)
        return low + self.encoding.step * self._read_wide_codes(rows)

    def _read_wrapped_keys(self, rows: Selection, origin: int) -> np.ndarray:
        return self._run_task(self._build_key_task(origin), rows)

    def _read_wide_codes(self, rows: Selection) -> np.ndarray:
        """Return the codes as Python integers."""
        high = self._run_task(self._build_task(range(CODE_PLANE + 64, self.plane_count)), rows)
        low, high = (limb.view(np.uint64).astype(object) for limb in (self.read_codes(rows), high))
        return low + (high << 64)

    def _build_float_task(self, origin: int) -> DecodeTask | None:
        if pa.types.is_floating(self.type):
            return self.value_task
        scale = types.get_scale(self.type)
        magnitude = max(origin - self.encoding.base, self.encoding.max_key - origin)
        if magnitude > (MAX_EXACT_FLOAT if scale else (1 << 63) - 1) or scale > MAX_DIGITS:
            return None
        return self._build_key_task(origin, decoder.QUOTIENTS)

    def _build_key_task(self, origin: int, output: int = decoder.KEYS) -> DecodeTask:
        base, step = wrap_int64(self.encoding.base - origin), wrap_int64(self.encoding.step)
        digits = self.encoding.digits + types.get_scale(self.type)
        return self._build_task(range(CODE_PLANE, self.plane_count), output, base, step, digits)

    def _build_task(self, planes: range, *conversion: int) -> DecodeTask:
        return DecodeTask(
            self.address, self.plane_count, self.row_count, planes.start, len(planes[:64]), *conversion
        )

    def _run_task(self, task: DecodeTask, rows: Selection) -> np.ndarray:
        out = allocate_array(rows.row_count)
        decoder.run_tasks({0: task}, rows, out)
        return out
