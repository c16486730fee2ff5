"""Exact sums, compared with rational arithmetic."""

import math
import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptreedb.features.sums import LIMB_COUNT, Sums, compute_moments
from tests.support.datasets import SHAPES, generate_rows

FLOATS = st.floats(-8e307, 8e307) | st.floats(-1e-300, 1e-300) | st.sampled_from([0.0, -0.0, 1.0, 0.1])


def assert_exact_moments(values, origin):
    units = [int(Fraction(value) * 2**1074) for value in values]
    sums, limbs = Sums.from_values(np.array(values)), np.zeros(LIMB_COUNT, np.int64)
    assert sums == Sums(len(values), sum(units), sum(unit * unit for unit in units))
    mean, deviation = sums.compute_mean(origin), sums.compute_deviation()
    assert compute_moments(np.array(values), origin, limbs) == (mean, deviation)
    assert not limbs.any()
    assert abs(deviation - statistics.pstdev(values)) <= 2 * math.ulp(deviation)
    assert abs(mean - float(statistics.mean(map(Fraction, values)) - Fraction(origin))) <= 2 * math.ulp(mean)


@given(st.lists(FLOATS, min_size=2, max_size=30))
def test_moments_are_exact_at_any_magnitude(values):
    origin = values.pop(values.index(min(values)))
    assert_exact_moments(values, origin)


@pytest.mark.parametrize("shape", SHAPES)
def test_moments_are_exact_across_blocks(shape):
    values = generate_rows(shape, 1100, 1)[:, 0].tolist()
    assert_exact_moments(values, min(values))


@pytest.mark.parametrize("value", [2 - 2.0**-52, -(1 + 2.0**-21 + 2.0**-43), 1.7976931348623157e308, 5e-324])
def test_sums_of_largest_digits_do_not_round(value):
    assert Sums.from_values(np.full(5000, value)) == Sums.from_copies(value, 5000)


@given(st.lists(FLOATS, min_size=1, max_size=8))
def test_sums_identify_two_valued_column(values):
    sums = Sums.from_values(np.array(values))
    assert sums.has_only_bounds(min(values), max(values)) == (len(set(values)) <= 2)
