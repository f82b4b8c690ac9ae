"""Blocks of real networks, written with jaxq's ops alone: they train, and compile with no float product."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxq

pytestmark = pytest.mark.slow


def mobilenet_v3(x, weights, scales):
    """An inverted residual with squeeze-and-excite."""
    wide = jaxq.elementwise(jax.nn.hard_swish, jaxq.conv(x, weights["expand"], next(scales)), next(scales))
    wide = jaxq.conv(wide, weights["depthwise"], next(scales), groups=16)
    wide = jaxq.elementwise(jax.nn.hard_swish, wide, next(scales))
    squeezed = jaxq.relu(jaxq.matmul(jaxq.mean(wide, (1, 2), keepdims=True), weights["squeeze"], next(scales)))
    gate = jaxq.elementwise(jax.nn.hard_sigmoid, jaxq.matmul(squeezed, weights["excite"], next(scales)), 1 / 127)
    return jaxq.add(x, jaxq.conv(jaxq.mul(wide, gate, next(scales)), weights["project"], next(scales)), next(scales))


def u_net(x, weights, scales):
    """One level, on an odd size, with both ways to upsample."""
    skip = jaxq.relu(jaxq.conv(x, weights["down"], next(scales)))
    low = jaxq.relu(jaxq.conv(jaxq.max_pool(skip, 2), weights["middle"], next(scales)))
    ups = (
        jaxq.resize(low, (len(x), 6, 6, 8), "linear"),
        jaxq.conv_transpose(low, weights["up"], next(scales), strides=2),
    )
    ups = [jaxq.pad(up, ((0, 0), (0, 1), (0, 1), (0, 0))) for up in ups]
    return jaxq.conv(jaxq.concatenate([skip, *ups], -1, next(scales)), weights["out"], next(scales))


SHAPES = {
    mobilenet_v3: {
        "expand": (1, 1, 4, 16),
        "depthwise": (3, 3, 1, 16),
        "squeeze": (16, 4),
        "excite": (4, 16),
        "project": (1, 1, 16, 4),
    },
    u_net: {"down": (3, 3, 4, 8), "middle": (3, 3, 8, 8), "up": (2, 2, 8, 8), "out": (3, 3, 24, 4)},
}


@pytest.mark.parametrize("block", SHAPES, ids=lambda block: block.__name__)
def test_a_block_trains_and_ships_with_no_float_product(block):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape) for name, shape in SHAPES[block].items()}
    params = jax.tree.map(jnp.float32, (weights, np.full(9, np.log(0.04))))
    x = rng.normal(size=(8, 7, 7, 4)).astype(np.float32)
    target, codes, optimizer = x + abs(x[..., ::-1]) / 2, jaxq.quantize(x), optax.adam(2e-2)

    def convert(weights, log_scales):
        return {name: jaxq.quantize(w, axis=-1) for name, w in weights.items()}, list(jnp.exp(log_scales))

    def infer(x, weights, scales):
        return block(x, weights, iter(scales))

    def loss(params):
        shipped = convert(*params)
        y = infer(codes, *shipped)
        return jnp.mean((jaxq.dequantize(y) - target) ** 2), (y, shipped)

    @jax.jit
    def step(params, state):
        (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value, aux

    trained, state, losses = params, optimizer.init(params), []
    for _ in range(120):
        trained, state, value, (y, shipped) = step(trained, state)
        losses.append(value)
    assert losses[-1] < losses[0] / 4
    assert all(abs(trained[0][name] - params[0][name]).max() > 0.02 for name in weights)

    traced = jax.jit(infer).trace(codes, *shipped)
    np.testing.assert_array_equal(traced.lower().compile()(codes, *shipped).int_repr, y.int_repr)
    for platform in "cpu", "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).compiler_ir("hlo").as_hlo_text()
        types = re.findall(r"= (\w+)\[[^=]* (?:dot|convolution)\(", text)
        assert types and set(types) == {"s32"}
