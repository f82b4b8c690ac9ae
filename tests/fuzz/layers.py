"""The layers that random programs are made of. Each takes `h` of shape [batch, TOKENS, WIDTH] to another such array.

A layer gets a `Context`, from which it takes its parameters, its random choices and the program's other arguments.
Each keeps its values near a size of one, so that any layer can follow any other.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TOKENS, WIDTH, VOCABULARY = 4, 8, 6
LAST_CHANNELS = np.arange(WIDTH) >= WIDTH - 2

PRODUCTS, OTHERS, WRAPPERS = {}, {}, {}


def register(table):
    return lambda layer: table.setdefault(layer.__name__, layer)


# Products


@register(PRODUCTS)
def dense(c, h):
    return h @ c.weight(WIDTH, WIDTH) + c.vector(WIDTH)


@register(PRODUCTS)
def weight_on_the_left(c, h):
    return jnp.einsum("oc,btc->obt", c.weight(WIDTH, WIDTH), h).transpose(1, 2, 0) * c.gain(WIDTH)


@register(PRODUCTS)
def moved_weight(c, h):
    return h @ c.weight(2, WIDTH, WIDTH)[1].T[::-1]


@register(PRODUCTS)
def heads(c, h):
    split = jnp.einsum("btc,chd->bthd", h, c.weight(WIDTH, 2, 4)) + c.vector(2, 4)
    return jnp.einsum(c.choice("BTNH,NHD->BTD", "BTHK,HKD->BTD"), split, c.weight(2, 4, WIDTH))


@register(PRODUCTS)
def weight_per_token(c, h):
    return jnp.einsum("btc,tcd->btd", h, c.weight(TOKENS, WIDTH, WIDTH)) * c.gain(TOKENS, 1)


@register(PRODUCTS)
def mixed_tokens(c, h):
    return jnp.einsum("btc,ts->bsc", h, c.weight(TOKENS, TOKENS))


@register(PRODUCTS)
def convolution(c, h):
    groups, dilation = c.choice(1, 2, WIDTH), c.choice(1, 2)
    kernel = c.weight(3, WIDTH // groups, WIDTH)
    y = lax.conv_general_dilated(h, kernel, (1,), "SAME", None, (dilation,), ("NWC", "WIO", "NWC"), groups)
    return (y - c.vector(WIDTH)) * lax.rsqrt(c.gain(WIDTH) ** 2 + 0.5) + c.vector(WIDTH)


@register(PRODUCTS)
def shared_weight(c, h):
    w = c.weight(WIDTH, WIDTH)
    return jnp.tanh(h @ w) @ c.choice(w, w.T)


@register(PRODUCTS)
def shared_weight_with_factors(c, h):
    w, g = c.weight(WIDTH, 2, 2), c.gain(2)
    parts = [jnp.einsum("btc,chd->bthd", h, w) * c.choice(g[:, None], g[None, :]) for _ in range(2)]
    return jnp.concatenate(parts, 2).reshape(h.shape)


@register(PRODUCTS)
def concatenated_weights(c, h):
    join = c.choice(jnp.concatenate, jax.jit(jnp.concatenate, static_argnums=1))
    return h @ join([c.weight(WIDTH, 4), c.weight(WIDTH, 4)], 1)


@register(PRODUCTS)
def gated(c, h):
    gate, value = jnp.split(h @ c.weight(WIDTH, 2 * WIDTH), 2, -1)
    return jax.nn.silu(gate) * value


@register(PRODUCTS)
def frozen_weight(c, h):
    return h @ lax.stop_gradient(c.weight(WIDTH, WIDTH)) * c.gain(WIDTH) + c.vector(WIDTH)


@register(PRODUCTS)
def tied_embedding(c, h):
    table = c.weight(VOCABULARY, WIDTH)
    return h @ table.T @ c.weight(VOCABULARY, WIDTH) + table[c.ids]


@register(PRODUCTS)
def experts(c, h):
    return jnp.einsum("btc,btcd->btd", h, c.weight(3, WIDTH, WIDTH)[c.ids % 3])


@register(PRODUCTS)
def attention(c, h):
    scores = jnp.einsum("bqc,bkc->bqk", h @ c.weight(WIDTH, WIDTH), h) / 4
    low = c.low()
    masked = c.choice(
        lambda: jnp.where(np.tri(TOKENS, dtype=bool), scores, low),
        lambda: scores + jnp.where(c.padding[:, None], low, 0).astype(h.dtype),
        lambda: scores + np.triu(np.full((TOKENS, TOKENS), low), 1).astype(h.dtype),
    )
    return jax.nn.softmax(masked()) @ h


@register(PRODUCTS)
def masked_classes(c, h):
    mask = np.where(LAST_CHANNELS, c.low(), 0)
    shift = c.choice(
        lambda: mask.astype(h.dtype),
        lambda: c.parameter(mask),
        lambda: -(LAST_CHANNELS.astype(h.dtype) * jnp.asarray(10, h.dtype) ** 4),
    )
    return 4 * jax.nn.softmax(h @ c.weight(WIDTH, WIDTH) + shift())


@register(PRODUCTS)
def detector(c, h):
    size = c.choice(40, 640)
    boxes, scores = (jax.nn.sigmoid(h @ c.weight(WIDTH, 4)) for _ in range(2))
    return jnp.concatenate([size * boxes, scores], -1) / np.repeat([size, 1], 4).astype(h.dtype)


# Activations, clamps and norms


@register(OTHERS)
def activation(c, h):
    names = "relu relu6 gelu silu tanh sigmoid softplus elu leaky_relu hard_swish hard_tanh"
    return getattr(jax.nn, c.choice(*names.split()))(h)


@register(OTHERS)
def clamp(c, h):
    bound = c.choice(-6, -0.5, 0.25, 2, 6)
    clamped = c.choice(jnp.maximum, jnp.minimum, lambda h, low: jnp.clip(h, low, low + 1))(h, bound)
    return c.choice(clamped, clamped + h) / max(abs(bound) / 2, 1)


@register(OTHERS)
def nearly_relu(c, h):
    return c.choice(lambda: jnp.where(h * h > 9, 1, jax.nn.relu(h)), lambda: jnp.where(h > 0.1, h, 0))()


@register(OTHERS)
def norm(c, h):
    normalized = c.choice(
        lambda: jax.nn.standardize(h, epsilon=1e-2),
        lambda: h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-2),
        lambda: 2 * h / jnp.sqrt(jnp.square(h).sum(-1, keepdims=True) + 1e-2),
        lambda: h - h.mean(1, keepdims=True),
        lambda: h * (lax.rsqrt(jnp.maximum(0, h.var(-1, keepdims=True)) + 1e-2) * c.gain(WIDTH)),
    )
    return normalized() * c.gain(WIDTH)


@register(OTHERS)
def softmax(c, h):
    return c.choice(lambda: 4 * jax.nn.softmax(h, c.choice(1, 2)), lambda: jax.nn.log_softmax(h) / 2)()


@register(OTHERS)
def arithmetic(c, h):
    return c.choice(lambda: 1 - h, lambda: h / -2, lambda: h * jnp.tanh(h[:, ::-1]), lambda: h + c.vector(TOKENS, 1))()


@register(OTHERS)
def zeroed_padding(c, h):
    return c.choice(lambda: jnp.where(c.padding[..., None], 0, h), lambda: h * ~c.padding[..., None])()


@register(OTHERS)
def pooled(c, h):
    window = (1, 3, 1), (1, 1, 1), "SAME"
    return c.choice(
        lambda: lax.reduce_window(h, 0.0, lax.add, *window) / 3,
        lambda: jnp.pad(h[:, 1:], ((0, 0), (0, 1), (0, 0))),
        lambda: jnp.concatenate([h[..., 3:], -h[..., :3]], -1),
        lambda: h + jnp.cumsum(h, 1) / 4,
    )()


# Logarithms, roots and quotients of small values. Float16 cannot hold those, so they are taken in float32.


@register(OTHERS)
def logarithm(c, h):
    z = 4 * h.astype(jnp.float32).clip(-3, 3)
    result = c.choice(
        lambda: jnp.log2(jax.nn.softmax(z)),
        lambda: jnp.log(jax.checkpoint(jax.nn.sigmoid)(z)),
        lambda: jax.scipy.special.xlogy(0.5, jax.nn.sigmoid(z)),
        lambda: jax.scipy.special.logit(jax.nn.sigmoid(z / 2)),
        lambda: 4 * jnp.log(z**2 + 1),
        lambda: jnp.log(jax.nn.sigmoid(z) + jax.nn.sigmoid(z[:, ::-1])),
        lambda: z + jnp.log(jax.nn.softmax(z, 1).sum(-1, keepdims=True)),
        lambda: z + jnp.log(jnp.einsum("btc,btc->bt", jax.nn.sigmoid(z), jax.nn.softmax(z)))[..., None],
        lambda: 4 * jnp.sqrt(jax.nn.softplus(z) + 1e-6),
    )
    return (result() / 8).astype(h.dtype)


@register(OTHERS)
def top_gates(c, h):
    gates, _ = lax.top_k(c.choice(jax.nn.softmax, jax.nn.sigmoid)(3 * h.astype(jnp.float32).clip(-8, 8)), 2)
    return h * (gates / gates.sum(-1, keepdims=True))[..., :1].astype(h.dtype)


# Derivatives that are not those of the values


@jax.custom_jvp
def _relu_with_a_surrogate(x):
    return jnp.maximum(x, 0)


_relu_with_a_surrogate.defjvp(lambda x, t: (_relu_with_a_surrogate(*x), t[0] * jax.nn.sigmoid(x[0])))


@jax.custom_vjp
def _reversed_gradient(x):
    return x


_reversed_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))


@register(OTHERS)
def own_derivative(c, h):
    f, stop = c.choice(jax.nn.relu, jnp.tanh, jax.nn.silu), lax.stop_gradient
    return c.choice(
        lambda: stop(f(h)),
        lambda: f(stop(h)) + h,
        lambda: h + stop(f(h) - h),
        lambda: f(2 * stop(h) - h),
        lambda: h * stop(jax.nn.sigmoid(h)),
        lambda: _relu_with_a_surrogate(h),
        lambda: f(_reversed_gradient(h)),
    )()


# Control flow. `inner(c, h)` runs the layers that a wrapper holds.


@register(WRAPPERS)
def residual(c, h, inner):
    return h + inner(c, h)


@register(WRAPPERS)
def jitted(c, h, inner):
    return jax.jit(lambda h: inner(c, h))(h)


@register(WRAPPERS)
def checkpointed(c, h, inner):
    return jax.checkpoint(lambda h: inner(c, h))(h)


@register(WRAPPERS)
def scanned(c, h, inner):
    return lax.scan(lambda h, w: (inner(c, h @ w), None), h, c.weight(2, WIDTH, WIDTH))[0]


@register(WRAPPERS)
def repeated(c, h, inner):
    return lax.fori_loop(0, 2, lambda _, h: inner(c, h), h)


@register(WRAPPERS)
def branched(c, h, inner):
    return lax.cond(c.ids.min() >= 0, lambda h: inner(c, h), jnp.negative, h)
