"""GPTQ (Frantar et al., 2022): round a matrix row by row, and let the rows still to come make up for the error."""

import jax.numpy as jnp
from jax import Array, lax

from jaxq.core.element import element_of
from jaxq.core.granularity import split_axis
from jaxq.core.qtype import QType

_BLOCK = 128
_DAMPING = 0.01  # of the Hessian's mean diagonal


def gptq(weights: Array, scale: Array, zero_point: Array, hessian: Array, dtype: QType) -> Array:
    """`weights` of shape [K, N] on their grid, chosen to keep `x @ weights` close, where `hessian` is `x.T @ x`.

    `scale` and `zero_point` are float32, with one entry per weight. Inputs with the most energy go first.
    """
    rows, size = len(weights), min(_BLOCK, len(weights))
    order = jnp.argsort(-jnp.diagonal(hessian))
    factor = _error_feedback(hessian[order][:, order])
    # Rows that fill up the last block have no error and pass none on.
    blocks = [split_axis(x[order], 0, size, fill) for x, fill in ((weights, 0), (scale, 1), (zero_point, 0))]
    factor = jnp.pad(factor, (0, -rows % size))

    def round_block(errors: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
        start, original, scales, zero_points = block
        feedback = lax.dynamic_slice_in_dim(factor, start, size)
        within = lax.dynamic_slice_in_dim(feedback, start, size, axis=1)

        def round_row(targets: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            index, weight, step, zero, shares = row
            rounded = element_of(dtype).nearest(jnp.nan_to_num(targets[index] / step), zero) * step
            return targets + shares[:, None] * _finite(weight - rounded), rounded

        targets = original + jnp.matmul(feedback, errors, precision="highest")
        _, rounded = lax.scan(round_row, targets, (jnp.arange(size), original, scales, zero_points, within.T))
        return lax.dynamic_update_slice_in_dim(errors, _finite(original - rounded), start, 0), rounded

    errors = jnp.zeros((len(factor), weights.shape[1]), jnp.float32)
    _, rounded = lax.scan(round_block, errors, (jnp.arange(0, len(factor), size), *blocks))
    return rounded.reshape(errors.shape)[jnp.argsort(order)]


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _error_feedback(hessian: Array) -> Array:
    """Entry [i, j] is the share of row j's error that row i takes on. It is strictly lower triangular.

    With `hessian = L.T @ D @ L` and a unit diagonal in L, it is L: the paper's update, without the inverse.
    Damping grows until the factorization holds, and with no usable data the result is nearest rounding.
    """
    eye = jnp.eye(len(hessian), dtype=jnp.float32)
    hessian = _finite(hessian / jnp.diagonal(hessian).mean())

    def factorize(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
        damping, _ = attempt
        return damping * 10, lax.linalg.cholesky(hessian[::-1, ::-1] + damping * eye)

    def failed(attempt: tuple[Array, Array]) -> Array:
        return (attempt[0] < 1e4) & ~jnp.isfinite(attempt[1]).all()

    _, lower = lax.while_loop(failed, factorize, (jnp.float32(_DAMPING), jnp.full_like(eye, jnp.nan)))
    return jnp.tril(_finite(lower / jnp.diagonal(lower))[::-1, ::-1].T, -1)
