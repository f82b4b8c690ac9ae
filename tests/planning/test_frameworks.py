"""One small language model in each framework, with attention, batch norm, dropout, a tied embedding and a scan.

The oracle is the framework's own float model: at 16 bits, values and gradients must be nearly the same.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import calibrated, decibels, filled, normal, shipped

# The NNX model drops its batch statistics, which these tests do not need.
pytestmark = pytest.mark.filterwarnings(r"ignore:fn changes state.* values. norm/mean/value, norm/var/value\.")

WORDS, WIDTH, LAYERS = 11, 8, 2
IDS = np.random.default_rng(0).integers(0, WORDS, (3, 5), np.int32)
KEY = jax.random.key(0)


def plain(dtype):
    def block(x, layer):
        queries, keys, values = (part[:, :, None] for part in jnp.split(x @ layer["qkv"], 3, -1))
        return x + jax.nn.dot_product_attention(queries, keys, values, is_causal=True)[:, :, 0], None

    def fn(params, ids, *, key):
        params = jax.tree.map(lambda leaf: leaf.astype(dtype), params)
        x = lax.scan(jax.checkpoint(block), params["table"][ids], params["blocks"])[0]
        x = jax.nn.standardize(x, (0, 1)) * jax.random.bernoulli(key, 0.9, x.shape)
        return jax.jit(jnp.matmul)(x, params["table"].T)

    return fn, {"table": normal(0, WORDS, WIDTH), "blocks": {"qkv": normal(1, LAYERS, WIDTH, 3 * WIDTH, scale=0.2)}}, 2


def linen(dtype):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.MultiHeadDotProductAttention(2, dtype=dtype)(x), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(WORDS, WIDTH, dtype=dtype)
            stack = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS)
            x, _ = stack()(nn.jit(nn.Conv)(WIDTH, (3,), dtype=dtype)(embed(ids)), None)
            return embed.attend(nn.Dropout(0.1, deterministic=False)(nn.BatchNorm(False, dtype=dtype)(x)))

    def fn(variables, ids, *, key):
        return Model().apply(variables, ids, rngs={"dropout": key}, mutable=["batch_stats"])[0]

    return fn, filled(jax.eval_shape(Model().init, KEY, IDS)), 6


def flax_nnx(dtype):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX

    class Model(nnx.Module):
        def __init__(self, rngs):
            def block(key):
                return nnx.MultiHeadAttention(2, WIDTH, decode=False, dtype=dtype, keep_rngs=False, rngs=nnx.Rngs(key))

            self.embed = nnx.Embed(WORDS, WIDTH, dtype=dtype, rngs=rngs)
            self.conv = nnx.Conv(WIDTH, WIDTH, (3,), dtype=dtype, rngs=rngs)
            self.blocks = nnx.vmap(block)(jax.random.split(KEY, LAYERS))
            self.norm, self.dropout = nnx.BatchNorm(WIDTH, dtype=dtype, rngs=rngs), nnx.Dropout(0.1)

        def __call__(self, ids, *, key):
            x = nnx.jit(lambda conv, x: conv(x))(self.conv, self.embed(ids))
            layer = nnx.remat(lambda x, block: x + block(x))
            x = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
            return self.embed.attend(self.dropout(self.norm(x), rngs=nnx.Rngs(key)))

    return Model.__call__, filled(nnx.eval_shape(lambda: Model(nnx.Rngs(0)))), 6


def equinox(dtype):
    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        conv: eqx.nn.Conv1d
        blocks: eqx.nn.MultiheadAttention
        norm: eqx.nn.BatchNorm
        dropout: eqx.nn.Dropout

        def __init__(self):
            self.embed = eqx.nn.Embedding(WORDS, WIDTH, dtype=dtype, key=KEY)
            self.conv = eqx.nn.Conv1d(WIDTH, WIDTH, 3, padding=1, dtype=dtype, key=KEY)
            keys = jax.random.split(KEY, LAYERS)
            self.blocks = eqx.filter_vmap(lambda key: eqx.nn.MultiheadAttention(2, WIDTH, dtype=dtype, key=key))(keys)
            self.norm, self.dropout = eqx.nn.BatchNorm(WIDTH, "batch", dtype=dtype, mode="batch"), eqx.nn.Dropout(0.1)

        def __call__(self, ids, state, key):
            arrays, rest = eqx.partition(self.blocks, eqx.is_array)
            layer = eqx.filter_checkpoint(lambda x, block: (x + eqx.combine(block, rest)(x, x, x), None))
            x, _ = lax.scan(layer, eqx.filter_jit(self.conv)(jax.vmap(self.embed)(ids).T).T, arrays)
            return self.dropout(self.norm(x.T, state)[0].T, key=key) @ self.embed.weight.T

    def fn(params, ids, *, key):
        model, state = params
        return jax.vmap(lambda ids: model(ids, state, key), axis_name="batch")(ids)

    return fn, filled(eqx.filter_eval_shape(eqx.nn.make_with_state(Model))), 6


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("build", [plain, linen, flax_nnx, equinox])
@pytest.mark.slow
def test_values_and_gradients_match_the_float_model(build):
    fn, params, site_count = build(jnp.float32)
    wide = jaxq.Spec(jaxq.qint16)
    activations = wide if build is plain else None  # products of two 16-bit operands are slow to compile
    plan, qstate = calibrated(fn, params, IDS, key=KEY, recipe=jaxq.Recipe(wide, activations))
    assert len(plan.sites) == site_count
    assert all("neither operand" in line for line in repr(plan).splitlines()[1:])
    qstate = jax.tree.map(lambda leaf: leaf + 0.01, qstate)  # so that no peak clips and loses its gradient

    def value_and_grad(forward):
        def loss(params):
            out = forward(params)
            return (out * normal(9, *out.shape)).sum(), out

        grads, out = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(params)
        return out, flat(grads)

    exact = value_and_grad(lambda params: fn(params, IDS, key=KEY))
    found = value_and_grad(lambda params: plan.apply(params, qstate, IDS, key=KEY))
    assert 55 < decibels(exact[0], found[0]) < 110
    assert decibels(exact[1], found[1]) > 50


@pytest.mark.parametrize(
    ("build", "dtype", "recipe"),
    [
        (plain, jnp.bfloat16, jaxq.Recipe(activations=None)),
        (linen, jnp.bfloat16, jaxq.Recipe()),
        (flax_nnx, jnp.bfloat16, jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, granularity="token", dynamic=True))),
        (equinox, jnp.bfloat16, jaxq.Recipe()),
    ],
)
@pytest.mark.slow
def test_bfloat16_ships_bit_for_bit_at_another_batch_size(build, dtype, recipe, tmp_path):
    fn, params, _ = build(dtype)
    plan = jaxq.prepare(fn, params, IDS, key=KEY, recipe=recipe)
    qstate = plan.calibrate(params, [(IDS[:1],)])
    found = shipped(plan, params, qstate, IDS[:1], key=KEY)
    exact = eqx.filter_jit(fn)(params, IDS[:1], key=KEY)
    assert found.dtype == exact.dtype and decibels(exact, found) > 15
    jaxq.save(tmp_path / "model", plan.convert(params, qstate))
    np.testing.assert_array_equal(plan.infer(jaxq.load(tmp_path / "model"), IDS[:1], key=KEY), found)


def test_a_model_switched_to_inference_needs_its_own_plan():
    def fn(model, x):
        return model(x, key=KEY)

    model, x = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=KEY), eqx.nn.Dropout()]), normal(0, 4)
    plan, qstate = calibrated(fn, model, x)
    frozen = eqx.nn.inference_mode(model)
    with pytest.raises(ValueError, match="inference flag"):
        plan.convert(frozen, qstate)
    np.testing.assert_array_equal(
        shipped(jaxq.prepare(fn, frozen, x), frozen, qstate, x), plan.apply(frozen, qstate, x)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "kernels"), [(nn.GRUCell, 6), (nn.OptimizedLSTMCell, 8)])
def test_recurrent_cells(cell, kernels):
    model, x = nn.RNN(cell(4)), normal(0, 3, 5, 8)
    params = filled(jax.eval_shape(model.init, KEY, x))
    plan, qstate = calibrated(model.apply, params, x)
    assert len(plan.sites) == kernels
    assert decibels(model.apply(params, x), shipped(plan, params, qstate, x)) > 25
