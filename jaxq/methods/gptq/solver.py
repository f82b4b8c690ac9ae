"""GPTQ (Frantar et al., 2022): round a matrix row by row, and let the rows still to come make up for the error.

`weights` have the shape [K, N], and `hessian` is `x.T @ x` for the `x @ weights` that is to stay close.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxq.core.granularity import split_axis

# This takes a row of weights and that row of each of the grid's arrays, and returns the nearest values on the grid.
Nearest: TypeAlias = Callable[..., Array]

_BLOCK = 128
_DAMPING = 0.01  # This is a share of the mean of the Hessian's diagonal.
_RIDGE = 0.1  # This is a share of each input's own energy.


def gptq(weights: Array, hessian: Array, nearest: Nearest, grid: tuple[Array, ...]) -> Array:
    """Rounds `weights` onto `grid`, whose arrays have one entry per weight. Inputs with the most energy go first."""
    rows, size = len(weights), min(_BLOCK, len(weights))
    order = jnp.argsort(-jnp.diagonal(hessian))
    factor = _error_feedback(hessian[order][:, order])
    # Rows that fill up the last block have no error and pass none on.
    blocks = split_axis(weights[order], 0, size), [split_axis(x[order], 0, size, 1) for x in grid]
    factor = jnp.pad(factor, (0, -rows % size))

    def round_block(errors: Array, block: tuple[Any, ...]) -> tuple[Array, Array]:
        start, original, grids = block
        feedback = lax.dynamic_slice_in_dim(factor, start, size)
        within = lax.dynamic_slice_in_dim(feedback, start, size, axis=1)

        def round_row(targets: Array, row: tuple[Any, ...]) -> tuple[Array, Array]:
            index, weight, own_grid, shares = row
            rounded = nearest(targets[index], *own_grid)
            return targets + shares[:, None] * finite(weight - rounded), rounded

        targets = original + jnp.matmul(feedback, errors, precision="highest")
        _, rounded = lax.scan(round_row, targets, (jnp.arange(size), original, grids, within.T))
        return lax.dynamic_update_slice_in_dim(errors, finite(original - rounded), start, 0), rounded

    errors = jnp.zeros((len(factor), weights.shape[1]), jnp.float32)
    _, rounded = lax.scan(round_block, errors, (jnp.arange(0, len(factor), size), *blocks))
    return rounded.reshape(errors.shape)[jnp.argsort(order)]


def refine(weights: Array, rounded: Array, hessian: Array, nearest: Nearest, grid: tuple[Array, ...]) -> Array:
    """One sweep of coordinate descent: each row is rounded again, given all the others. The error cannot grow."""
    rows, size = len(weights), min(_BLOCK // 2, len(weights))
    hessian = _normalized(hessian) + _DAMPING * jnp.eye(rows, dtype=jnp.float32)
    shares = jnp.pad(hessian / jnp.diagonal(hessian)[:, None], (0, -rows % size))
    blocks = [split_axis(x, 0, size) for x in (shares, rounded)], [split_axis(x, 0, size, 1) for x in grid]

    def round_block(errors: Array, block: tuple[Any, ...]) -> tuple[Array, Array]:
        start, (feedback, before), grids = block
        within = lax.dynamic_slice_in_dim(feedback, start, size, axis=1)

        def round_row(pulls: Array, row: tuple[Any, ...]) -> tuple[Array, Array]:
            index, old, own_grid, own_shares = row
            new = nearest(old + pulls[index], *own_grid)
            return pulls - own_shares[:, None] * (new - old), new

        pulls = jnp.matmul(feedback, errors, precision="highest")
        _, after = lax.scan(round_row, pulls, (jnp.arange(size), before, grids, within.T))
        left = lax.dynamic_slice_in_dim(errors, start, size) - (after - before)
        return lax.dynamic_update_slice_in_dim(errors, left, start, 0), after

    errors = jnp.pad(finite(weights - rounded), ((0, -rows % size), (0, 0)))
    _, rounded = lax.scan(round_block, errors, (jnp.arange(0, len(errors), size), *blocks))
    return rounded.reshape(errors.shape)[:rows]


def corrected(weights: Array, hessian: Array, drift: Array) -> Array:
    """The weights that best give the float model's result from inputs that earlier rounding has changed.

    `drift` is `x.T @ (exact - x @ weights)`. This is a ridge regression, as in GPTAQ (Li et al., 2025) and Qronos.
    """
    energy = jnp.diagonal(hessian)
    ridge = jnp.diag(_RIDGE * (energy + _DAMPING * energy.mean()))
    return weights + finite(cho_solve((lax.linalg.cholesky(hessian + ridge), True), drift))


def finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _normalized(hessian: Array) -> Array:
    return finite(hessian / jnp.diagonal(hessian).mean())


def _error_feedback(hessian: Array) -> Array:
    """Returns a strictly lower triangular matrix whose entry [i, j] is the share of row j's error that row i takes on.

    With `hessian = L.T @ D @ L` and a unit diagonal in L, it is L: the paper's update, without the inverse.
    Damping grows until the factorization holds, and with no usable data the result is nearest rounding.
    """
    eye, hessian = jnp.eye(len(hessian), dtype=jnp.float32), _normalized(hessian)

    def factorize(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
        damping, _ = attempt
        return damping * 10, lax.linalg.cholesky(hessian[::-1, ::-1] + damping * eye)

    def failed(attempt: tuple[Array, Array]) -> Array:
        return (attempt[0] < 1e4) & ~jnp.isfinite(attempt[1]).all()

    _, lower = lax.while_loop(failed, factorize, (jnp.float32(_DAMPING), jnp.full_like(eye, jnp.nan)))
    return jnp.tril(finite(lower / jnp.diagonal(lower))[::-1, ::-1].T, -1)
