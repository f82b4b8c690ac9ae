"""The blocked solver against the paper's algorithm, one row at a time in float64."""

import jax
import numpy as np
import pytest

import jaxq
from jaxq.calibrate.gptq import gptq

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(150, 8)).astype(np.float32)  # a full block and a short one
SCALE = np.broadcast_to(abs(WEIGHTS).max(0) / 7, WEIGHTS.shape)
INPUTS = (RNG.normal(size=(400, 150)) @ RNG.normal(size=(150, 150))).astype(np.float32)


def solve(hessian):
    return jax.jit(gptq, static_argnums=4)(WEIGHTS, SCALE, 0 * SCALE, hessian, jaxq.qint4)


def test_matches_the_paper():
    hessian = INPUTS.T @ INPUTS
    order = np.argsort(-np.diag(hessian))
    damped = np.float64(hessian)[order][:, order] + 0.01 * np.diag(hessian).mean() * np.eye(150)
    upper, left = np.linalg.cholesky(np.linalg.inv(damped)).T, np.float64(WEIGHTS)[order]
    for i in range(150):
        error = (left[i] - np.clip(np.rint(left[i] / SCALE[0]), -8, 7) * SCALE[0]) / upper[i, i]
        left -= np.outer(upper[i], error)
    np.testing.assert_allclose(solve(hessian)[order], left, atol=1e-5)


def test_a_singular_hessian_still_helps():
    inputs = INPUTS[:5] * (np.arange(150) % 3 > 0)
    nearest, found = np.rint(WEIGHTS / SCALE) * SCALE, solve(np.float32(inputs.T @ inputs))
    assert np.linalg.norm(inputs @ (found - WEIGHTS)) < 0.3 * np.linalg.norm(inputs @ (nearest - WEIGHTS))


@pytest.mark.parametrize("fill", [0, np.nan, np.inf])
def test_no_usable_data_gives_nearest_rounding(fill):
    np.testing.assert_allclose(solve(np.full((150, 150), fill, np.float32)), np.rint(WEIGHTS / SCALE) * SCALE)
