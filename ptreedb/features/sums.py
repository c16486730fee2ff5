"""Exact sums of float64 values and of their squares, from which a mean and a deviation are rounded once.

Every float64 is an integer in units of 2^-1074, so both sums are integers. They do not depend on the order of the
values, and those of two sets of rows can be added or subtracted. A constant offset cancels exactly in the variance.

Kernels hold the sums as limbs, int64[LIMB_COUNT]: SUM_LIMBS digits of the sum, then twice as many of the squares,
lowest first. A digit may exceed DIGIT_BITS bits until `_propagate_carries`. Python holds them as integers, in `Sums`.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba import types

from ptreedb.runtime.jit import inline_kernel, kernel
from ptreedb.runtime.simd import define_intrinsic, find_highest_bit, fold_maximum, fold_sum

UNIT_EXPONENT = -1074
DIGIT_BITS, BLOCK_SIZE = 22, 512  # A block's sum of products of two digits is exact in float64.
DIGIT_MASK, RADIX = (1 << DIGIT_BITS) - 1, float(1 << DIGIT_BITS)
BAND_LIMBS = 7  # Four digits, their misalignment, and the carries of 2^32 values
SUM_LIMBS = 100
LIMB_COUNT = 3 * SUM_LIMBS
LEADING_BITS = 62


@dataclass(frozen=True)
class Sums:
    count: int = 0
    total: int = 0  # in units of 2^-1074
    squares: int = 0  # in the square of that unit

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Return the sums of the finite `values` (float64[n])."""
        limbs = np.zeros(LIMB_COUNT, np.int64)
        _fill_limbs(np.ascontiguousarray(values), limbs)
        return cls(len(values), _join_limbs(limbs[:SUM_LIMBS]), _join_limbs(limbs[SUM_LIMBS:]))

    @classmethod
    def from_copies(cls, value: float, count: int) -> Self:
        units = _to_units(value)
        return cls(count, count * units, count * units * units)

    def __add__(self, other: Sums) -> Sums:
        return Sums(self.count + other.count, self.total + other.total, self.squares + other.squares)

    def __sub__(self, other: Sums) -> Sums:
        return Sums(self.count - other.count, self.total - other.total, self.squares - other.squares)

    def compute_mean(self, origin: float) -> float:
        """Return the mean minus `origin`, which no value is below."""
        leading, shift = _truncate_integer(self.total - self.count * _to_units(origin))
        return _round_mean.py_func(leading, shift, self.count)  # type: ignore[attr-defined]

    def compute_deviation(self) -> float:
        leading, shift = _truncate_integer(self.count * self.squares - self.total**2)
        return _round_deviation.py_func(leading, shift, self.count)  # type: ignore[attr-defined]

    def has_only_bounds(self, minimum: float, maximum: float) -> bool:
        """Return whether every value is a bound, which is when Σ (x - minimum)(maximum - x) is 0."""
        low, high = _to_units(minimum), _to_units(maximum)
        return (low + high) * self.total == self.squares + self.count * low * high


def _to_units(value: float) -> int:
    numerator, denominator = value.as_integer_ratio()
    return (numerator << -UNIT_EXPONENT) // denominator


def _join_limbs(limbs: np.ndarray) -> int:
    return sum(int(limbs[i]) << DIGIT_BITS * i for i in limbs.nonzero()[0].tolist())


def _truncate_integer(integer: int) -> tuple[int, int]:
    shift = max(integer.bit_length() - LEADING_BITS, 0)
    return integer >> shift, shift


@inline_kernel
def _round_mean(leading: int, shift: int, count: int) -> float:
    return math.ldexp(float(leading) / max(count, 1), shift + UNIT_EXPONENT)


@inline_kernel
def _round_deviation(leading: int, shift: int, count: int) -> float:
    root = math.sqrt(float(leading) * (1 + shift % 2))
    return math.ldexp(root / max(count, 1), shift // 2 + UNIT_EXPONENT)


@kernel
def _fill_limbs(values: np.ndarray, limbs: np.ndarray) -> None:
    _add_values(values, limbs)


@kernel
def compute_moments(values: np.ndarray, origin: float, limbs: np.ndarray) -> tuple[float, float]:
    """Return the mean and the deviation of `values`, as `Sums` does. `limbs` is zero before and after the call.

    If `origin` is NaN, the mean is too.
    """
    count, (first, stop) = len(values), _add_values(values, limbs)
    total, squares = limbs[first:stop], limbs[SUM_LIMBS + 2 * first : SUM_LIMBS + 2 * stop]
    _propagate_carries(total)
    _propagate_carries(squares)
    for i in range(len(squares)):
        squares[i] *= count
    for i in range(len(total)):
        digit, products = total[i], squares[i:]
        if digit:
            for j in range(len(total)):
                products[j] -= digit * total[j]
    leading, shift = _pop_leading_bits(squares, 2 * first)
    deviation = _round_deviation(leading, shift, count)
    if np.isnan(origin):
        total[:] = 0
        return origin, deviation

    if origin:
        bits: Any = np.float64(abs(origin)).view(np.int64)
        shift = max((bits >> 52) - 1, 0)
        significand, factor = bits - (shift << 52), count if origin < 0 else -count
        low, middle = significand & DIGIT_MASK, significand >> DIGIT_BITS & DIGIT_MASK
        _add_terms(limbs, (low * factor, middle * factor, (significand >> 2 * DIGIT_BITS) * factor), shift)
        first, stop = _extend_range(first, stop, shift)
    leading, shift = _pop_leading_bits(limbs[first:stop], first)
    return _round_mean(leading, shift, count), deviation


@inline_kernel
def _add_values(values: np.ndarray, limbs: np.ndarray) -> tuple[int, int]:
    """Add `values` to `limbs`, and return the range of the sum's limbs that they affect."""
    first, stop = SUM_LIMBS, 0
    for start in range(0, len(values), BLOCK_SIZE):
        block, maximum = values[start : start + BLOCK_SIZE], 0.0
        for i in range(len(block)):
            maximum = fold_maximum(maximum, abs(block[i]))
        while maximum > 0:
            # Four signed digits hold 87 bits, which is 34 more than a significand.
            bits: Any = np.float64(maximum).view(np.int64)
            shift = max((bits >> 52) - 35, 0)
            maximum = _add_band(block, maximum, shift, limbs)
            first, stop = _extend_range(first, stop, shift)
    return first, stop


@inline_kernel
def _add_band(values: np.ndarray, maximum: float, shift: int, limbs: np.ndarray) -> float:
    """Add the `values` up to `maximum` whose lowest bit is at least 2^shift units. Return the next lower magnitude."""
    minimum = _get_power_of_two(shift + UNIT_EXPONENT + 52) if shift else 0.0
    scale, remaining = _get_power_of_two(-(shift + UNIT_EXPONENT + 3 * DIGIT_BITS)), 0.0
    low_total = high_total = q0 = q1 = q2 = q3 = q4 = q5 = q6 = 0.0
    for i in range(len(values)):
        magnitude = abs(values[i])
        is_below = magnitude < minimum
        remaining = fold_maximum(remaining, magnitude if is_below else 0.0)
        value = (0.0 if is_below | (magnitude > maximum) else values[i]) * scale * RADIX
        high = np.rint(value)
        low = (value - high) * RADIX**2
        low_total, high_total = fold_sum(low_total, low), fold_sum(high_total, high)
        d1, d3 = np.rint(low / RADIX), np.rint(high / RADIX)
        d0, d2 = _add_product(low, d1, -RADIX), _add_product(high, d3, -RADIX)
        q0, q1 = _add_product(q0, d0, d0), _add_product(q1, d0, d1)
        q2 = _add_product(_add_product(q2, d0, 2 * d2), d1, d1)
        q3 = _add_product(_add_product(q3, d0, d3), d1, d2)
        q4 = _add_product(_add_product(q4, d1, 2 * d3), d2, d2)
        q5, q6 = _add_product(q5, d2, d3), _add_product(q6, d3, d3)
    _add_terms(limbs, (low_total, 0.0, high_total), shift)
    _add_terms(limbs[SUM_LIMBS:], (q0, 2 * q1, q2, 2 * q3, q4, 2 * q5, q6), 2 * shift)
    return remaining


@define_intrinsic(types.float64(types.float64, types.float64, types.float64))
def _add_product(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Return total + left * right, which must be exact, so that LLVM may fuse and reorder it."""
    flags = ["contract", "reassoc"]
    return builder.fadd(total, builder.fmul(left, right, flags=["contract"]), flags=flags)


@inline_kernel
def _get_power_of_two(exponent: int) -> float:
    return np.int64(exponent + 1023 << 52).view(np.float64)


@inline_kernel
def _extend_range(first: int, stop: int, shift: int) -> tuple[int, int]:
    return min(first, shift // DIGIT_BITS), max(stop, shift // DIGIT_BITS + BAND_LIMBS)


@inline_kernel
def _add_terms(limbs: np.ndarray, terms: tuple[float, ...], shift: int) -> None:
    """Add each integer terms[i] * RADIX^i * 2^shift, in parts of at most 32 bits, so that no limb overflows."""
    window, bits, carry, shifted = limbs[shift // DIGIT_BITS :], shift % DIGIT_BITS, 0, 0
    for i in range(len(terms)):
        carry += int(terms[i])
        shifted += (carry & DIGIT_MASK) << bits
        window[i] += shifted & DIGIT_MASK
        carry, shifted = carry >> DIGIT_BITS, shifted >> DIGIT_BITS
    shifted += carry << bits
    window[len(terms)] += shifted & DIGIT_MASK
    window[len(terms) + 1] += shifted >> DIGIT_BITS


@inline_kernel
def _propagate_carries(limbs: np.ndarray) -> None:
    """Reduce each limb to DIGIT_BITS bits, except the last, which has the sign."""
    for i in range(len(limbs) - 1):
        limbs[i + 1] += limbs[i] >> DIGIT_BITS
        limbs[i] &= DIGIT_MASK


@inline_kernel
def _pop_leading_bits(limbs: np.ndarray, first: int) -> tuple[int, int]:
    """Return `_truncate_integer` of the non-negative `limbs`, which start at limb `first`, and zero them."""
    _propagate_carries(limbs)
    leading, shift = 0, (first + len(limbs)) * DIGIT_BITS
    for i in range(len(limbs) - 1, -1, -1):
        if leading < 1 << LEADING_BITS - DIGIT_BITS:
            leading, shift = leading << DIGIT_BITS | limbs[i], shift - DIGIT_BITS
        elif leading < 1 << LEADING_BITS - 1:
            bit_count = LEADING_BITS - 1 - find_highest_bit(leading)
            leading, shift = leading << bit_count | limbs[i] >> DIGIT_BITS - bit_count, shift - bit_count
        limbs[i] = 0
    return leading, shift
