"""Lossless, order-preserving encoding of values as unsigned codes.

A value maps to an integer key, and key = base + step * code, where base is the minimum key and step is the GCD
of the keys' differences. The form of an encoding defines its keys:

integer  Arrow's physical integer, for an integer, boolean, decimal or temporal type.
scaled   A float that is a short decimal, times 10^digits. `single` is the same for float32.
ieee     The ordinal of any other float: its bits without the sign, negated if it is negative. NaN is the maximum.
text     The index of a string or binary value in a sorted dictionary.

Each segment has its own encoding, so values are compared across segments by their ordinal: the physical integer,
the float's ordinal, or the string's UTF-8 bytes.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ptreedb.common import arrow
from ptreedb.common.arrow import allocate_array
from ptreedb.planes import types
from ptreedb.planes.decoder import NAN_BITS, SIGN_BIT
from ptreedb.planes.dictionary import encode_dictionary
from ptreedb.runtime.jit import kernel
from ptreedb.runtime.simd import get_address, to_float_pointer, to_word_pointer

INTEGER, SCALED, SINGLE, IEEE, TEXT = "integer", "scaled", "single", "ieee", "text"

MAX_DIGITS = 22  # Powers of ten up to 10^22 are exact in float64, so one division rounds correctly.
MAX_EXACT_FLOAT = 1 << 53
MAX_SCALED_KEY = 1 << 50
MAX_SINGLE_KEY = 1 << 24  # A larger key has more bits than a float32 significand.
SAMPLE_SIZE = 256
WORD_MASK = (1 << 64) - 1

_FLOAT64, _INT64 = struct.Struct("d"), struct.Struct("q")


class Encoding(NamedTuple):
    form: str = INTEGER
    base: int = 0
    step: int = 1
    max_code: int = 0
    digits: int = 0

    @property
    def width(self) -> int:
        return self.max_code.bit_length()

    @property
    def max_key(self) -> int:
        return self.base + self.step * self.max_code

    def to_ordinal(self, code: int) -> int:
        key = self.base + self.step * code
        return float_to_ordinal(self._key_to_float(key)) if self.form in (SCALED, SINGLE) else key

    def find_first_code(self, ordinal: int) -> int:
        """Return the smallest code whose ordinal is at least `ordinal`, which is within the encoded range."""
        key = ordinal
        if self.form in (SCALED, SINGLE):
            # The same monotonic rounding produced the keys, so only the rounded key can fall on either side.
            value = ordinal_to_float(ordinal)
            key = round(value * float(10**self.digits))
            if self._key_to_float(key) < value:
                key += 1
        return -((self.base - key) // self.step)

    def _key_to_float(self, key: int) -> float:
        value = key / float(10**self.digits)
        return float(np.float32(value)) if self.form == SINGLE else value


def float_to_ordinal(value: float) -> int:
    bits = NAN_BITS if math.isnan(value) else _INT64.unpack(_FLOAT64.pack(value))[0]
    return bits if bits >= 0 else SIGN_BIT - bits


def ordinal_to_float(ordinal: int) -> float:
    return _FLOAT64.unpack(_INT64.pack(ordinal if ordinal >= 0 else SIGN_BIT - ordinal))[0]


def wrap_int64(integer: int) -> int:
    """Return the low 64 bits of `integer` as a signed value."""
    return ((integer - SIGN_BIT) & WORD_MASK) + SIGN_BIT


def widen_encoding(encoding: Encoding, narrow: pa.DataType, wide: pa.DataType) -> Encoding | None:
    """Return the encoding under which the same codes denote the same values in type `wide`, if any."""
    if (
        narrow == wide
        or pa.types.is_null(narrow)
        or pa.types.is_floating(narrow)
        or pa.types.is_nested(narrow)
    ):
        return encoding
    base, step = encoding.base, encoding.step
    if pa.types.is_floating(wide):
        digits = types.get_scale(narrow)
        while digits and base % 10 == 0 and (step % 10 == 0 or not encoding.max_code):
            base, step, digits = base // 10, step // 10 or 1, digits - 1
        result = Encoding(SCALED, base, step, encoding.max_code, digits)
        max_key = MAX_SCALED_KEY if digits else MAX_EXACT_FLOAT
        return result if max(-base, result.max_key) <= max_key and digits <= MAX_DIGITS else None
    factor = int(types.get_tick_size(narrow) / types.get_tick_size(wide))
    result = encoding._replace(base=base * factor, step=step * factor)
    limit = 10**wide.precision if pa.types.is_decimal(wide) else 1 << 63
    return result if -limit < result.base and result.max_key < limit else None


class EncodedValues(NamedTuple):
    """The codes of an array. A NULL has the code of an arbitrary other row.

    `limbs[0] - origin` is the low 64 bits of the codes, as int64. `limbs[1]`, if present, is the high bits.
    """

    encoding: Encoding
    limbs: list[np.ndarray]
    origin: int = 0
    negative_zeros: np.ndarray | None = None
    dictionary: pa.Array | None = None


def encode_values(values: pa.Array) -> EncodedValues:
    """Choose an encoding for `values`, which are scalars or all NULL, and apply it."""
    if values.null_count == len(values):
        return EncodedValues(Encoding(), [])
    if values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        codes, dictionary = encode_dictionary(values)
        return EncodedValues(Encoding(TEXT, max_code=len(dictionary) - 1), [codes], dictionary=dictionary)
    valid = arrow.get_validity(values)
    if pa.types.is_floating(values.type):
        floats = arrow.to_numpy(values, f"f{values.type.byte_width}")
        return _encode_floats(_fill_nulls(floats, valid, np.float64), is_single=floats.itemsize == 4)
    if not pa.types.is_decimal(values.type):
        keys = arrow.to_numpy(values, types.get_integer_dtype(values.type))
        return _encode_keys(_fill_nulls(keys, valid, np.uint64 if keys.dtype == np.uint64 else np.int64))
    low, high = (_fill_nulls(limb, valid, np.int64) for limb in arrow.to_numpy(values, "2i8").T)
    if np.array_equal(high, np.right_shift(low, 63, out=allocate_array(len(low)))):
        return _encode_keys(low)
    return _encode_keys((high.astype(object) << 64) + low.view(np.uint64).astype(object))


def split_limbs(integers: np.ndarray) -> list[np.ndarray]:
    """Return the low and the high 64 bits of an object array of Python integers, as int64."""
    return [(limb & WORD_MASK).astype(np.uint64).view(np.int64) for limb in (integers, integers >> 64)]


def build_decimals(keys: np.ndarray, valid: np.ndarray | None, decimal_type: pa.DataType) -> pa.Array:
    """Return the decimals whose physical integers are `keys`: int64, or an object array of Python integers."""
    limbs = allocate_array(2 * len(keys)).reshape(-1, 2)
    limbs[:, 0], limbs[:, 1] = split_limbs(keys) if keys.dtype == object else (keys, keys >> 63)
    return arrow.to_arrow(limbs, valid, decimal_type)


def _fill_nulls(values: np.ndarray, valid: np.ndarray | None, dtype: type) -> np.ndarray:
    """Return `values` as a contiguous array of `dtype`, with each NULL replaced by the first valid value."""
    if valid is None and values.dtype == dtype and values.flags.c_contiguous:
        return values
    filled = allocate_array(len(values), dtype)
    with np.errstate(invalid="ignore"):
        filled[:] = values
    if valid is not None:
        filled[np.flatnonzero(~valid)] = filled[valid.argmax()]
    return filled


def _encode_keys(keys: np.ndarray, form: str = INTEGER, digits: int = 0) -> EncodedValues:
    """Encode `keys`: 64-bit integers, or an object array of wider Python integers."""
    base = int(keys.min())
    key_range = int(keys.max()) - base
    if keys.dtype == object:
        step = math.gcd(*(keys - base)) or 1
        return EncodedValues(
            Encoding(form, base, step, key_range // step), split_limbs((keys - base) // step)
        )
    keys, step = keys.view(np.int64), key_range
    # The GCD of a sample is a candidate step. Keys that it does not divide supply the next sample.
    sample = (_draw_sample(keys) - wrap_int64(base)).view(np.uint64)
    while (step := math.gcd(step, int(np.gcd.reduce(sample)))) > 1:
        remainders = np.subtract(keys, wrap_int64(base), out=allocate_array(len(keys))).view(np.uint64)
        codes = np.floor_divide(remainders, step, out=allocate_array(len(keys), np.uint64))
        remainders -= np.multiply(codes, step, out=allocate_array(len(keys), np.uint64))
        if not remainders.max():
            return EncodedValues(
                Encoding(form, base, step, key_range // step, digits), [codes.view(np.int64)]
            )
        sample = _draw_sample(remainders[remainders != 0])
    return EncodedValues(Encoding(form, base, 1, key_range, digits), [keys], wrap_int64(base))


def _encode_floats(values: np.ndarray, is_single: bool) -> EncodedValues:
    keys = allocate_array(len(values))
    is_scaled, digits = _compute_float_keys(values.ctypes.data, is_single, keys)
    scaled_form = SINGLE if is_single and digits else SCALED
    encoded = _encode_keys(keys, scaled_form if is_scaled else IEEE, digits)
    bits = values.view(np.int64)
    return encoded._replace(negative_zeros=bits == SIGN_BIT) if bits.min() == SIGN_BIT else encoded


@kernel
def _compute_float_keys(address: int, is_single: bool, keys: np.ndarray) -> tuple[bool, int]:
    """Fill `keys` for the float64 values at `address`, and return (is_scaled, digits).

    Scaled keys use the minimum number of digits that round-trips every value. Other keys are ordinals.
    """
    max_key = float(MAX_SINGLE_KEY if is_single else MAX_SCALED_KEY)
    power = 1.0
    for digits in range(MAX_DIGITS + 1):
        start = mismatch_count = 0
        while start < len(keys) and not mismatch_count:
            values, out = (
                to_float_pointer(address + 8 * start),
                to_word_pointer(get_address(keys) + 8 * start),
            )
            for row in range(SAMPLE_SIZE if start + SAMPLE_SIZE < len(keys) else len(keys) - start):
                key = np.rint(values[row] * power)
                key = key if abs(key) <= max_key else 0.0
                mismatch_count += (np.float32(key / power) if is_single else key / power) != values[row]
                out[row] = key
            start += SAMPLE_SIZE
        if not mismatch_count:
            return True, digits
        power *= 10
    for row in range(len(keys)):
        bits = NAN_BITS if np.isnan(to_float_pointer(address)[row]) else to_word_pointer(address)[row]
        keys[row] = bits if bits >= 0 else SIGN_BIT - bits
    return False, 0


def _draw_sample(values: np.ndarray) -> np.ndarray:
    return values[:: len(values) // SAMPLE_SIZE + 1]
