"""`jax.export`: QTensors as arguments and results, serialized, with a symbolic batch and length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxq
from jaxq import qint4, quint8
from jaxq.io.native import jax_export
from tests.kernels.operands import tensor

RNG = np.random.default_rng(0)
W, W_VALUES = tensor(0, (32, 8), axis=1)
W4, _ = tensor(1, (32, 8), qint4, axis=1, block_size={0: 16}, packed=True)
WIDE, _ = tensor(2, (4096, 32), qint4, axis=0, block_size={1: 16}, packed=True)
KERNEL, DEPTHWISE = tensor(3, (3, 32, 4), axis=2)[0], tensor(4, (3, 1, 32), axis=2)[0]
SQUARE = tensor(5, (3, 3, 32, 4), axis=3)[0]


def per_token(x, dtype=quint8, **options):
    return jaxq.quantize(x, dtype=dtype, axis=(0, 1), **options)


# Each gets floats and their per-tensor codes, of shape [batch, length, 32].
OPS = {
    "quantize": lambda x, q: (per_token(x), jaxq.fake_quantize(x, 0.1), jaxq.requantize(q, 0.3), jaxq.sqnr(x, q)),
    "blocks": lambda x, q: jaxq.quantize(x, dtype=qint4, axis=(0, 2), block_size={1: 4}),
    "methods": lambda x, q: [jaxq.choose_qparams(x, axis=2, method=m) for m in ("tight", "mse", "percentile")],
    "observer": lambda x, q: (o := jaxq.Observer(method="percentile")).qparams(o.update(o.init(), x)),
    "packing": lambda x, q: jaxq.unpack(jaxq.pack(per_token(x, qint4, block_size={2: 16}))),
    "odd packing": lambda x, q: jaxq.dequantize(jaxq.pack(per_token(x[..., :3], qint4))),
    "expansion": lambda x, q: jaxq.expand(jaxq.quantize_blockwise_expansion(x, axis=0, block_size={2: 8})),
    "arithmetic": lambda x, q: (jaxq.add_relu(q, per_token(x), 0.1), q - x, jaxq.mul(q, q[:1], 0.1)),
    "activations": lambda x, q: (jaxq.relu6(jaxq.relu(per_token(x))), jaxq.prelu(q, np.ones(32), axis=2)),
    "elementwise": lambda x, q: (jaxq.elementwise(jnp.tanh, q, 0.01), jaxq.softmax(q, 1)),
    "indexing": lambda x, q: [(p := per_token(x))[:, 1:], p[:, -1], p[::-1, ::2], p[0, :-1, None], q[:, :2]],
    "reshape": lambda x, q: (q.reshape(-1, 8), per_token(x).reshape(-1, 2, 16).T, jaxq.batched(q)),
    "joining": lambda x, q: (
        jaxq.concatenate([q, per_token(x, jaxq.qint8)], 1),
        jaxq.split(q, 2, 2),
        jaxq.split(q, [1], 1),
    ),
    "pad": lambda x, q: [
        jaxq.pad(per_token(x), ((0, 0), (1, 2), (0, 1)), mode) for mode in ("constant", "edge", "reflect")
    ],
    "resize": lambda x, q: [jaxq.resize(q, (q.shape[0], 2 * q.shape[1], 16), m) for m in ("nearest", "linear")],
    "pools": lambda x, q: (
        jaxq.max_pool(q, 2, ceil_mode=True),
        jaxq.avg_pool(q, 3, 2, "SAME", count_include_pad=False),
        jaxq.avg_pool(q, 2, ceil_mode=True),
        jaxq.mean(q, 1),
    ),
    "writes": lambda x, q: (
        per_token(x).at[:, -1].set(x[:, 0]),
        q.at[:, 1:].set(x[:, :-1]),
        jaxq.dynamic_update_slice(jaxq.pack(per_token(x, qint4)), q[:, :2], (0, 1, 0)),
    ),
    "matmul": lambda x, q: (jaxq.matmul(q, W, 0.1, bias=np.ones(8)), q @ W4, x @ W, x.astype(jnp.bfloat16) @ WIDE.T),
    "attention": lambda x, q: (
        jaxq.einsum("bst,btd->bsd", jaxq.softmax(jaxq.einsum("bsd,btd->bst", q, q, 1.0), -1, 1 / 127), q),
        jaxq.einsum("bt,btd->bd", x[..., 0], per_token(x)),
        jaxq.einsum("bt,btd->bd", q[..., 0], per_token(x)),
    ),
    "conv": lambda x, q: (
        jaxq.conv(q, KERNEL, 0.1, strides=2),
        jaxq.conv(x, KERNEL),
        jaxq.conv(q, DEPTHWISE, groups=32),
        jaxq.conv(q[:, None], SQUARE),
        jaxq.conv_transpose(q, KERNEL, strides=2),
    ),
}


def round_trip(fn, *like, **options):
    return export.deserialize(export.export(jax.jit(fn), **options)(*like).serialize(vjp_order=0)).call


def values(tree):
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: isinstance(leaf, jaxq.QTensor))
    return [jaxq.dequantize(leaf) if isinstance(leaf, jaxq.QTensor) else leaf for leaf in leaves]


def assert_close(found, expected):
    for a, b in zip(values(found), values(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_every_op_takes_a_symbolic_batch_and_length(name):
    def fn(x):
        return OPS[name](x, jaxq.quantize(x, 0.03, 2))

    like = jax.ShapeDtypeStruct(export.symbolic_shape("batch, length, 32", constraints=["length >= 3"]), jnp.float32)
    exported = round_trip(fn, like, platforms=["cpu", "cuda", "tpu"])
    for shape in (1, 3, 32), (3, 10, 32):
        x = RNG.normal(size=shape).astype(np.float32)
        assert_close(exported(x), jax.jit(fn)(x))


@pytest.mark.slow
def test_a_length_with_no_constraint():
    def fn(x):
        q = jaxq.quantize(x, 0.03, 2)
        convolutions = jaxq.conv(q, KERNEL, padding="VALID", strides=2), jaxq.conv(q, DEPTHWISE, padding=0, groups=32)
        return convolutions, jaxq.conv_transpose(q, KERNEL, strides=2), jaxq.max_pool(q, 2), jaxq.avg_pool(q, 2)

    like = jax.ShapeDtypeStruct(export.symbolic_shape("batch, length, 32"), jnp.float32)
    x = RNG.normal(size=(2, 8, 32)).astype(np.float32)
    assert_close(round_trip(fn, like)(x), fn(x))
    assert "length" in repr(jax.eval_shape(jaxq.quantize, like))
    with pytest.raises(ValueError, match="Constrain symbolic lengths"):
        jax.eval_shape(lambda x: jaxq.dynamic_update_slice(W, x[0, :, :8], (0, 0)), like)


def test_a_long_symbolic_resize_does_not_wrap():
    like, codes = jax.ShapeDtypeStruct(export.symbolic_shape("length"), jnp.uint16), np.arange(48_001, dtype=np.uint16)
    found = round_trip(lambda codes: jaxq.resize(jaxq.QTensor(codes, 1.0), (44_100,)), like)(codes)
    np.testing.assert_array_equal(found.int_repr, (2 * np.arange(44_100) + 1) * 48_001 // 88_200)


@pytest.mark.slow
def test_a_long_symbolic_sum_does_not_wrap():
    like = jax.ShapeDtypeStruct(export.symbolic_shape("depth"), jnp.uint8)
    exported = round_trip(lambda codes: (q := jaxq.QTensor(codes, 1.0)) @ q, like)
    for depth in 1, 70_001:
        assert exported(np.full(depth, 255, np.uint8)) == np.float32(255 * 255 * depth)


def test_tensors_and_grids_are_arguments_and_results():
    def fn(q, weights, grid):
        return jaxq.matmul(q, weights["blocks"], grid), weights, q.qparams

    q, _ = tensor(0, (3, 32), jaxq.QType(5, narrow=True), axis=0)
    odd = tensor(1, (3, 3), qint4, packed=True)[0]
    weights = {"blocks": W4, "odd": odd, "lpbq": jaxq.quantize_blockwise_expansion(W_VALUES, axis=1, block_size=8)}
    arguments = q, weights, jaxq.QParams(np.linspace(0.1, 0.2, 8), axis=1)
    found = round_trip(fn, *arguments)(*arguments)
    assert jax.tree.structure(found) == jax.tree.structure(fn(*arguments))
    assert_close(found, fn(*arguments))


@pytest.mark.slow
def test_a_tensor_argument_with_a_symbolic_batch():
    (batch,) = export.symbolic_shape("batch")
    make = jax.jit(lambda x: jaxq.pack(jaxq.quantize(x, dtype=qint4, axis=0, block_size={1: 16})))
    exported = round_trip(lambda q: (q @ W, q), jax.eval_shape(make, jax.ShapeDtypeStruct((batch, 32), jnp.float32)))
    for rows in 1, 5:
        q = make(RNG.normal(size=(rows, 32)))
        assert_close(exported(q), (q @ W, q))


DYNAMIC = jaxq.Spec(jaxq.qint8, granularity="token", dynamic=True)


@pytest.mark.parametrize(
    "recipe",
    [
        jaxq.Recipe(),
        pytest.param(jaxq.Recipe(activations=DYNAMIC), marks=pytest.mark.slow),
        pytest.param(jaxq.Recipe(jaxq.Spec(qint4, block_size=8), None), marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_plan_takes_a_symbolic_batch_and_length(recipe):
    def model(params, ids):
        x = params["table"][ids] + params["positions"][: ids.shape[1]]
        x = jax.nn.gelu(
            jax.lax.conv_general_dilated(x, params["conv"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
        )
        x, _ = jax.lax.scan(lambda x, w: (x + jax.nn.softmax((x @ w + 1) @ x.mT) @ x, None), x, params["layers"])
        return x.reshape(-1, 16) @ params["table"].T

    shapes = {"table": (11, 16), "positions": (8, 16), "conv": (3, 16, 16), "layers": (2, 16, 16)}
    params = {name: RNG.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    ids = RNG.integers(11, size=(3, 5), dtype=np.int32)
    plan = jaxq.prepare(model, params, ids, recipe=recipe)
    qmodel = plan.convert(params, plan.calibrate(params, [(ids,)]))
    like = jax.ShapeDtypeStruct(export.symbolic_shape("batch, length", constraints=["length <= 8"]), jnp.int32)
    exported = round_trip(plan.infer, qmodel, like)
    for part in ids, ids[:1, :2]:
        assert_close(exported(qmodel, part), plan.infer(qmodel, part))


def test_the_shorter_records_of_earlier_exports_are_still_read():
    """Commits 1ed41eb and 98e2686 left out a last field that was empty."""
    q = jaxq.QTensor(np.int8([1]), 0.5)
    assert jax_export._qtensor_static(b"[[8, true, false], [], 0, null]") == q._static
    assert jax_export._qparams_static(b"[[8, true, false], [[], []], false, 0]") == q.qparams._static
