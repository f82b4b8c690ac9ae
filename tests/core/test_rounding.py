"""The correction of an accelerator's approximate division, beside NumPy's."""

import jax
import numpy as np
import pytest

from jaxq.core.rounding import corrected_quotient


@pytest.mark.parametrize("off_by", [-2, -1, 0, 1, 2])
def test_a_quotient_that_is_off_in_its_last_bits_becomes_the_nearest(off_by):
    rng = np.random.default_rng(0)
    divisor, x = np.float32(10 ** rng.uniform(-8, 4, (2, 20_000)))
    x[::2] = np.float32(rng.integers(-(2**15), 2**15, 10_000) + 0.5) * divisor[::2]
    approximate = ((x / divisor).view(np.int32) + off_by).view(np.float32)
    np.testing.assert_array_equal(jax.jit(corrected_quotient)(approximate, x, divisor), x / divisor)


def test_a_quotient_of_zero_or_infinity_is_kept():
    x, divisor = np.float32([[0, np.inf, -3e38, 1, np.nan], [2, 2, 1e-3, np.inf, 2]])
    quotient = np.float32([0, np.inf, -np.inf, 0, 0])
    np.testing.assert_array_equal(corrected_quotient(quotient, x, divisor), quotient)
