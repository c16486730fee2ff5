"""Distinguishes floating-point rounding error, such as 0.1 + 0.2 versus 0.3, from variation."""

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

# The relative error that a chain of operations can accumulate. float32 has too few digits to allow for a long one.
TOLERANCES = {pa.float64(): 2.0**-44, pa.float32(): 2.0**-21}
MIN_RESIDUE, MAX_RESIDUE = 2.0**-80, 2.0**-30
RESIDUE_BITS = 10


def get_tolerance(stored_type: pa.DataType) -> float:
    """Return the largest relative difference that is rounding error: 0 for an exact type."""
    return TOLERANCES.get(stored_type, 0.0)


@np.errstate(over="ignore")
def is_constant_range(low: ArrayLike, high: ArrayLike, tolerance: float) -> np.ndarray:
    """Return whether the values from each `low` to its `high` differ by no more than rounding error."""
    is_narrow = np.subtract(high, low) <= tolerance * np.abs(low)
    return is_narrow | (is_zero_residue(low) & is_zero_residue(high) & (tolerance > 0))


def has_constant_bounds(low: float, high: float, tolerance: float) -> bool:
    """Return `is_constant_range` of one column. Most columns are decided without numpy's overhead for scalars."""
    is_wide = high - low > tolerance * abs(low) and max(-low, high) >= MAX_RESIDUE
    return not is_wide and bool(is_constant_range(low, high, tolerance))


def is_zero_residue(values: ArrayLike) -> np.ndarray:
    """Return whether each value is 0 or the residue of a cancellation, such as 0.1 + 0.2 - 0.3.

    A residue is tiny and has few significant bits. A tiny measurement, such as 1.6e-19, uses all of them.
    """
    magnitudes = np.abs(values)
    is_short = np.ldexp(np.frexp(magnitudes)[0], RESIDUE_BITS) % 1 == 0
    return (magnitudes == 0) | (is_short & (magnitudes > MIN_RESIDUE) & (magnitudes < MAX_RESIDUE))
