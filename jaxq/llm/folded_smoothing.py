"""Smoothing that costs nothing at run time, because the op before each product takes on the inverse factors.

An input channel's factor gives it and its weights the same size. So the weights that meet large inputs get finer steps,
as in AWQ (Lin et al., 2024), and an input's outliers shrink, as in SmoothQuant (Xiao et al., 2023).
The values of each head are rotated as well, which `o_proj` undoes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxq.llm import decoder
from jaxq.llm.architecture import Architecture
from jaxq.llm.decoder import Weights
from jaxq.methods.gptq import solver
from jaxq.methods.rotation import rotated

_WIDEST_FACTOR = 30  # Without a limit, a channel that is nearly zero in the calibration text would be blown up.


@functools.partial(jax.jit, static_argnames=("model", "float_type", "by_largest"))
def smoothed(model: Architecture, w: Weights, x: Array, float_type: Any, by_largest: bool) -> dict[str, Array]:
    """The float32 tensors of a layer that computes the same as `w`, with factors chosen on the layer's input `x`.

    Vectors hold values of `float_type`, in which they will be stored. Experts are left as they are, since they share
    their input with the router. A channel's size is its largest magnitude if `by_largest`, and else the part of its
    energy that the other channels do not predict.
    """
    inputs, w = {}, dict(w)

    def recording(x: Array, w: Weights, name: str, group_sizes: Array | None) -> Array:
        inputs[name] = x
        return decoder.float_linear(x, w, name, group_sizes)

    def sizes(*names: str) -> tuple[Array, Array]:
        rows, weights = (
            inputs[names[0]].reshape(-1, inputs[names[0]].shape[-1]),
            jnp.concatenate([w[f"{name}.weight"] for name in names]),
        )
        if by_largest:
            return abs(rows).max(0), abs(weights).max(0)
        return jnp.sqrt(_own_energy(rows)), jnp.sqrt(jnp.square(weights).mean(0))

    def stored(vector: Array) -> Array:
        return lax.reduce_precision(vector, jnp.finfo(float_type).nexp, jnp.finfo(float_type).nmant)

    def into_norm(gain: str, *names: str) -> None:
        # The factors are taken from the rounded gains, so that this rounding costs nothing.
        new = stored(w[gain] / _factors(*sizes(*names)))
        new = jnp.where((new != 0) & jnp.isfinite(new), new, w[gain])
        factors, w[gain] = jnp.where(new == 0, 1, w[gain] / new), new
        w.update({f"{name}.weight": w[f"{name}.weight"] * factors for name in names})

    def into_rows(before: str, name: str, factors: Array, per_input: Array) -> None:
        w[f"{name}.weight"] *= per_input
        w[f"{before}.weight"] /= factors[:, None]
        if f"{before}.bias" in w:
            w[f"{before}.bias"] = w[f"{before}.bias"] / factors

    decoder.layer(model, w, x, recording)
    # The query heads of a group read the same values, so they share their factors.
    grouped = model.kv_heads, model.heads // model.kv_heads, model.head_size
    factors = _factors(*(each.reshape(grouped).max(1).ravel() for each in sizes("self_attn.o_proj")))
    per_input = jnp.broadcast_to(factors.reshape(model.kv_heads, 1, -1), grouped).ravel()
    into_norm("input_layernorm.weight", *(f"self_attn.{name}_proj" for name in "qkv"))
    into_rows("self_attn.v_proj", "self_attn.o_proj", factors, per_input)
    block = min(model.head_size & -model.head_size, 128)  # It is a power of two that divides a head.
    for name, axis in ("v_proj.weight", 0), ("v_proj.bias", 0), ("o_proj.weight", 1):
        if (key := f"self_attn.{name}") in w:
            w[key] = rotated(w[key], axis, block)
    w |= {key: stored(w[key]) for key in w.keys() & {"self_attn.v_proj.bias"}}
    if "mlp.down_proj" in inputs:
        into_norm("post_attention_layernorm.weight", "mlp.gate_proj", "mlp.up_proj")
        factors = _factors(*sizes("mlp.down_proj"))
        into_rows("mlp.up_proj", "mlp.down_proj", factors, factors)
    return w


def _own_energy(rows: Array) -> Array:
    """For each channel, the energy that the others do not predict. GPTQ makes up for the error in the rest."""
    hessian = solver.damped(jnp.matmul(rows.T, rows, precision="highest"), solver.FOR_TEXT)
    inverse = solve_triangular(jnp.linalg.cholesky(hessian), jnp.eye(len(hessian), dtype=jnp.float32), lower=True)
    return 1 / jnp.square(inverse).sum(0)


def _factors(of_inputs: Array, of_weights: Array) -> Array:
    logs = jnp.log(of_inputs / of_weights) / 2
    logs = jnp.where(jnp.isfinite(logs), logs, np.nan)
    limit = np.float32(np.log(_WIDEST_FACTOR))
    return jnp.exp(jnp.nan_to_num(logs - jnp.nanmedian(logs)).clip(-limit, limit))
