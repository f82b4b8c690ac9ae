"""Rounding one layer of a decoder by GPTQ, given what the calibration text has become at its input.

Under 8 bits a float model runs beside the quantized one, and each matrix also makes up for the error of all before it.
At 8 bits that would only fit noise, so the float model runs alone.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxq.calibrate.choose import choose
from jaxq.calibrate.observers import Observer
from jaxq.calibrate.signed_scales import fitted_scale
from jaxq.calibrate.spec import Spec
from jaxq.core.element import element_of
from jaxq.core.grid import Grid
from jaxq.core.qparams import fit, from_grid, with_signs
from jaxq.core.qtensor import QTensor
from jaxq.core.scales import stored_scale, with_sign_of
from jaxq.io.hf.rotations import with_rotation
from jaxq.llm import decoder
from jaxq.llm.architecture import MLP, Architecture
from jaxq.llm.checkpoint import for_decoder
from jaxq.llm.decoder import Weights, float_linear
from jaxq.llm.folded_smoothing import smoothed
from jaxq.llm.products import OnCodes
from jaxq.methods.gptq import solver
from jaxq.methods.rotation import rotated
from jaxq.ops.indexing import split
from jaxq.ops.packing import pack
from jaxq.ops.quantize import dequantize, quantize

_BATCH_TOKENS = 2048  # Each device takes about this many at a time.


class States(NamedTuple):
    """The calibration windows at one depth, as `[windows, tokens, width]` on the host."""

    exact: Any
    quantized: Any  # It is None if the float model runs alone.


class Half(NamedTuple):
    """Attention or an MLP: a norm, matrices that read its result and that a server joins, and one last matrix."""

    norm: str
    first: tuple[str, ...]
    last: str

    def inner(self, model: Architecture, w: Weights, x: Array) -> Array:
        """The input of the last matrix."""
        if self == _ATTENTION:
            return decoder.attention(model, w, x, float_linear)[0]
        return decoder.gated(w, decoder.norm(model, x, w[self.norm]), float_linear)


_ATTENTION = Half(
    "input_layernorm.weight", tuple(f"self_attn.{x}_proj.weight" for x in "qkv"), "self_attn.o_proj.weight"
)
_MLP = Half("post_attention_layernorm.weight", ("mlp.gate_proj.weight", "mlp.up_proj.weight"), "mlp.down_proj.weight")
# The matrices of a group are rounded as one, and have one scheme.
GROUPS = _ATTENTION.first, (_ATTENTION.last,), _MLP.first, (_MLP.last,)


class Rounder:
    """The batches are split among all devices, and so are a matrix's outputs while it is rounded."""

    def __init__(
        self, model: Architecture, float_type: Any, has_activations: bool, rotation: int, most_devices: int
    ) -> None:
        """`rotation` is the size of the blocks in which a server is to rotate the inputs, or 0."""
        self.model, self.float_type, self.has_activations, self.rotation = model, float_type, has_activations, rotation
        self.mesh = jax.sharding.Mesh(jax.local_devices()[:most_devices], "devices")

    def round_layer(
        self, stored: Mapping[str, Array], specs: Mapping[str, Spec], states: States
    ) -> tuple[dict[str, Any], States]:
        """Return the layer's tensors as they are to be saved, and the states at its output.

        `specs` has an entry for the first name of each of `GROUPS`.
        """
        w = self._on_devices(for_decoder(stored, jnp.float32))
        w = smoothed(self.model, w, next(self._batches(states.exact)), self.float_type, self.has_activations)
        codes, states = self._round_half(_ATTENTION, w, specs, states)
        if "mlp.gate.weight" in w:
            codes |= self._round_experts(w, specs, states)
            rounded = w | for_decoder(_floats(codes), jnp.float32)
            states = States(*(self._after_experts(*each) for each in zip((w, rounded), states)))
        else:
            own, states = self._round_half(_MLP, w, specs, states)
            codes |= own
        return {name: w[name].astype(self.float_type) for name in stored if name not in codes} | codes, states

    def _round_half(
        self, half: Half, w: dict[str, Array], specs: Mapping[str, Spec], states: States, is_expert: bool = False
    ) -> tuple[Any, States]:
        """Return the half's codes by name, and the states after it."""

        def rounded(names: tuple[str, ...], hessian: Array, drift: Array | None) -> dict[str, QTensor]:
            # The input of `o_proj` is rotated already, at no cost. No server rotates those of experts.
            block, joined = (
                0 if is_expert or _ATTENTION.last in names else self.rotation,
                jnp.concatenate([w[name] for name in names]),
            )
            by_output = jax.P("devices") if len(joined) % self.mesh.size == 0 else jax.P()
            whole = self._on_devices(_gptq(self._on_devices(joined, by_output), hessian, drift, specs[names[0]], block))
            parts = map(pack, split(whole, np.cumsum([len(w[name]) for name in names[:-1]]).tolist()))
            return {name: with_rotation(q, np.ones(block)) if block else q for name, q in zip(names, parts)}

        sums = None
        for batch in self._batches(states):
            sums = _added(sums, _first_sums(self.model, w[half.norm], batch))
        assert sums is not None
        (hessian, shift), joined = sums, jnp.concatenate([w[name] for name in half.first])
        codes = rounded(
            half.first, hessian, None if shift is None else jnp.matmul(shift, joined.T, precision="highest")
        )

        sums, exact, inner, so_far = None, np.empty_like(states.exact), [], w | _floats(codes)
        for at, batch in zip(self._slices(exact), self._batches(states)):
            more, exact[at], found = _last_sums(self.model, half, w, so_far, batch, not is_expert)
            sums = _added(sums, more)
            inner.append(None if found is None or is_expert else np.asarray(found))
        assert sums is not None
        codes |= rounded((half.last,), *sums)
        if states.quantized is None or is_expert:
            return codes, States(exact, None)
        quantized, last = np.empty_like(exact), dequantize(codes[half.last])
        for at, batch, found in zip(self._slices(exact), self._batches(states.quantized), inner):
            quantized[at] = _add_product(batch, jax.device_put(found, batch.sharding), last)
        return codes, States(exact, quantized)

    def _round_experts(self, w: dict[str, Array], specs: Mapping[str, Spec], states: States) -> dict[str, QTensor]:
        """Each expert is an MLP of the tokens that are routed to it. One that gets none is rounded to nearest."""
        assert self.model.experts is not None
        routed = states.exact if states.quantized is None else states.quantized
        chosen = np.concatenate([_chosen_experts(self.model, w, x) for x in self._batches(routed)])
        length, codes = routed.shape[1], dict[str, QTensor]()
        for expert in range(self.model.experts.total):
            is_own = (chosen == expert).any(-1)
            batch = self._batch_size(length) * length

            def own_rows(x: np.ndarray, is_own: np.ndarray = is_own, batch: int = batch) -> np.ndarray:
                """Rows of zeros fill the last batch, and add nothing to any sum."""
                rows = x[is_own]
                return np.pad(rows, ((0, -len(rows) % batch if len(rows) else batch), (0, 0))).reshape(-1, *x.shape[1:])

            own = {f"mlp.{name}.weight": w[f"mlp.experts.{name}.weight"][expert] for name in MLP}
            found, _ = self._round_half(
                _MLP, own | {_MLP.norm: w[_MLP.norm]}, specs, jax.tree.map(own_rows, states), True
            )
            codes |= {name.replace("mlp.", f"mlp.experts.{expert}."): q for name, q in found.items()}
        return codes

    def _after_experts(self, w: Weights, x: np.ndarray | None) -> np.ndarray | None:
        if x is None:
            return None
        results = np.empty_like(x)
        for at, batch in zip(self._slices(x), self._batches(x)):
            results[at] = _add_experts(self.model, w, batch)
        return results

    def _batch_size(self, length: int) -> int:
        return self.mesh.size * max(1, _BATCH_TOKENS // length)

    def _slices(self, x: np.ndarray) -> list[slice]:
        size = self._batch_size(x.shape[1])
        return [slice(start, start + size) for start in range(0, len(x), size)]

    def _batches(self, tree: Any) -> Iterator[Any]:
        leaves, structure = jax.tree.flatten(tree)
        for at in self._slices(leaves[0]):
            parts = [leaf[at] for leaf in leaves]
            by_window = jax.P("devices") if len(parts[0]) % self.mesh.size == 0 else jax.P()
            yield self._on_devices(jax.tree.unflatten(structure, parts), by_window)

    def _on_devices(self, tree: Any, spec: Any = None) -> Any:
        return jax.device_put(tree, jax.NamedSharding(self.mesh, spec or jax.P()))


def _floats(codes: Mapping[str, QTensor]) -> dict[str, Array]:
    return {name: dequantize(q) for name, q in codes.items()}


def _added(sums: Any, more: Any) -> Any:
    """Waiting here keeps the batches from piling up in a device's queue."""
    return jax.block_until_ready(more if sums is None else _add(sums, more))


_add = jax.jit(functools.partial(jax.tree.map, jnp.add), donate_argnums=0)


def _gram(a: Array, b: Array) -> Array:
    return solver.finite(jnp.matmul(a.reshape(-1, a.shape[-1]).T, b.reshape(-1, b.shape[-1]), precision="highest"))


@functools.partial(jax.jit, static_argnames="model")
def _first_sums(model: Architecture, gain: Array, states: States) -> tuple[Array, Array | None]:
    """The Hessian of the first matrices, and the matrix that gives their drift when it multiplies them."""
    wanted, found = jax.tree.map(lambda x: decoder.norm(model, x, gain), states)
    return (_gram(wanted, wanted), None) if found is None else (_gram(found, found), _gram(found, wanted - found))


@functools.partial(jax.jit, static_argnames=("model", "half", "adds_to_input"))
def _last_sums(
    model: Architecture, half: Half, w: Weights, so_far: Weights, states: States, adds_to_input: bool
) -> tuple[tuple[Array, Array | None], Array, Array | None]:
    """The Hessian and the drift of the last matrix, the float model's result, and the quantized model's input to it.

    Where that matrix's result is added to the half's input, it can make up for the error of that input as well.
    """
    wanted = half.inner(model, w, states.exact)
    result = states.exact + jnp.inner(wanted, w[half.last])
    if states.quantized is None:
        return (_gram(wanted, wanted), None), result, None
    found = half.inner(model, so_far, states.quantized)
    missing = result - (states.quantized if adds_to_input else states.exact) - jnp.inner(found, w[half.last])
    return (_gram(found, found), _gram(found, missing)), result, found


_add_product = jax.jit(lambda x, inner, weight: x + jnp.inner(inner, weight))


@functools.partial(jax.jit, static_argnames="model")
def _add_experts(model: Architecture, w: Weights, x: Array) -> Array:
    return x + decoder.feed_forward(model, w, x, OnCodes())


@functools.partial(jax.jit, static_argnames="model")
def _chosen_experts(model: Architecture, w: Weights, x: Array) -> Array:
    return decoder.route(model, w, decoder.norm(model, x, w[_MLP.norm]), float_linear)[1]


@functools.partial(jax.jit, static_argnames=("spec", "rotation"))
def _gptq(weight: Array, hessian: Array, drift: Array | None, spec: Spec, rotation: int) -> QTensor:
    """Round `[out, in]` weights, after correcting them for the drift and rotating them in blocks of `rotation`."""
    target = weight.T if drift is None else solver.corrected(weight.T, hessian, drift, solver.FOR_TEXT)
    if rotation:
        target, hessian = rotated(target, 0, rotation), rotated(rotated(hessian, 0, rotation), 1, rotation)
    hessian, element = solver.damped(hessian, solver.FOR_TEXT), element_of(spec.dtype)

    def nearest(row: Array, step: Array) -> Array:
        return element.nearest(row / step, 0.0) * step

    def storable_scales(block: Array, importance: Array) -> Array:
        scale = fitted_scale(block, importance, (0,), spec.dtype)
        return with_sign_of(scale, stored_scale(abs(scale), spec.scale_dtype))

    if spec.method == "signed" and spec.block_size:
        values, scales = solver.gptq_with_scales(target, hessian, nearest, storable_scales, spec.block_size)
        zero_point, blocks = jnp.zeros((1, 1), jnp.int32), ((-1, spec.block_size),)
        qparams = with_signs(from_grid(Grid(scales.T, zero_point, spec.dtype, blocks, scale_dtype=spec.scale_dtype)))
    else:
        energy = jnp.diagonal(hessian)
        importance = jnp.broadcast_to(solver.finite(energy / energy.mean()) + 1e-4, weight.shape)
        options = Observer(spec.dtype, axis=0, block_size={1: spec.block_size} if spec.block_size else None)
        qparams = choose(target.T, importance, method=spec.method, options=options, scale_dtype=spec.scale_dtype)
        steps = jnp.broadcast_to(fit(qparams, weight.shape).spread(weight.shape).step, weight.shape).T
        values = solver.gptq(target, hessian, nearest, (steps,))
    return quantize(values.T, qparams)
