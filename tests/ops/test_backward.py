"""`gradients=`: both products of the backward pass on codes, against the float gradient of the same real values."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.float_types.helpers import E2M1, E4M3, E5M2, E8M0
from tests.helpers import decibels, normal

INT8 = jaxq.Spec(jaxq.qint8)
# Each has a Spec, the forward pass's options, and a little less than the SQNR that its steps give normal values.
TYPES = {
    "int8": (INT8, {}, 34),
    "e4m3": (jaxq.Spec(E4M3), {"dtype": E4M3}, 25),
    "e5m2": (jaxq.Spec(E5M2), {"dtype": E4M3}, 19),
    "mxfp8": (jaxq.Spec(E4M3, block_size=32, scale_dtype=E8M0), {"dtype": E4M3}, 23),
    "nvfp4": (jaxq.Spec(E2M1, block_size=16, scale_dtype=E4M3), {"dtype": E4M3}, 12),
    "per tensor": (jaxq.Spec(jaxq.qint8, granularity="tensor"), {"dtype": jaxq.quint8}, 30),
}


def rows(**options):
    return functools.partial(jaxq.quantize, axis=0, **options)


def columns(**options):
    return functools.partial(jaxq.quantize, axis=-1, **options)


def floats(x):
    return x


def compare(op, in_float, shapes, quantizers, spec=INT8, least=34):
    """The forward pass must keep its bits. The gradients must be near the float ones, and must not be those."""
    operands = [normal(seed, *shape) for seed, shape in enumerate(shapes)]

    def both(*operands, **options):
        found, pull = jax.vjp(lambda *xs: op(*(q(x) for q, x in zip(quantizers, xs)), **options), *operands)
        return found, pull(normal(9, *found.shape))

    value, found = jax.jit(functools.partial(both, gradients=spec))(*operands)
    np.testing.assert_array_equal(value, jax.jit(lambda *xs: both(*xs)[0])(*operands))
    reals = [x if q is floats else jaxq.dequantize(q(x)) for q, x in zip(quantizers, operands)]
    exact = jax.jit(lambda *xs: jax.vjp(in_float, *xs)[1](normal(9, *value.shape)))(*reals)
    for theirs, ours in zip(exact, found):
        assert ours.shape == theirs.shape and least < decibels(theirs, ours) < 60


@pytest.mark.one_quick_case
@pytest.mark.parametrize("name", TYPES)
def test_each_type(name):
    spec, forward, least = TYPES[name]
    compare(jaxq.matmul, jnp.matmul, [(40, 24), (24, 48)], [rows(**forward), columns(**forward)], spec, least)


@pytest.mark.slow
@pytest.mark.parametrize(
    "quantizers",
    [
        (floats, floats),
        (floats, lambda w: jaxq.pack(jaxq.quantize(w, dtype=jaxq.qint4, axis=1, block_size={0: 8}))),
        (lambda x: jaxq.quantize(x, 0.04, 100, jaxq.quint8), lambda w: jaxq.pack(columns(dtype=jaxq.qint4)(w))),
        (rows(dtype=jaxq.qint16), rows(dtype=jaxq.quint8)),
    ],
    ids=["floats", "weight-only blocks", "zero point and packing", "wide and scaled along the sum"],
)
def test_any_operands(quantizers):
    compare(jaxq.matmul, jnp.matmul, [(40, 24), (24, 48)], quantizers)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8", "nvfp4"])
@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("btk,nk->btn", [(3, 20, 24), (32, 24)]),
        ("hbd,dnh->nb", [(4, 36, 6), (6, 20, 4)]),
        ("qbd,bkd->bqk", [(20, 3, 8), (3, 24, 8)]),
        ("m,n->mn", [(40,), (48,)]),
    ],
)
def test_layouts(subscripts, shapes, name):
    spec, _, least = TYPES[name]
    op, in_float = (functools.partial(module.einsum, subscripts) for module in (jaxq, jnp))
    compare(op, in_float, shapes, [rows(), columns()], spec, least - 1)


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "name, shapes, options",
    [
        ("int8", [(2, 7, 6, 4), (3, 2, 4, 6)], {"strides": (2, 1), "padding": [(1, 1), (0, 2)]}),
        ("int8", [(2, 6, 6, 32), (3, 3, 32, 32)], {"padding": [(1, 1), (1, 1)]}),
        ("int8", [(3, 9, 4), (3, 2, 6)], {"groups": 2, "rhs_dilation": (2,), "padding": [(-1, 3)]}),
        ("int8", [(3, 12, 6), (3, 1, 6)], {"groups": 6, "strides": (3,), "padding": [(0, 1)]}),
        ("int8", [(3, 5, 4), (4, 4, 6)], {"lhs_dilation": (2,), "padding": [(2, 4)]}),
        (
            "int8",
            [(2, 4, 9), (6, 4, 1)],
            {"dimension_numbers": ("NCH", "OIH", "CNH"), "padding": [(0, 0)]},
        ),
        ("e5m2", [(2, 9, 4), (3, 4, 6)], {"padding": [(1, 1)]}),
        ("nvfp4", [(2, 19, 4), (3, 4, 20)], {"padding": [(1, 1)]}),
        ("per tensor", [(2, 9, 4), (3, 4, 6)], {"padding": [(1, 1)]}),
    ],
    ids=["strided", "wide", "grouped", "depthwise", "transposed", "channels first", "e5m2", "nvfp4", "zero point"],
)
def test_convolutions(name, shapes, options):
    spec, forward, least = TYPES[name]
    space, is_default = "HW"[: len(shapes[0]) - 2], "dimension_numbers" not in options
    in_float = functools.partial(
        lax.conv_general_dilated,
        window_strides=options.get("strides", (1,) * len(space)),
        padding=options["padding"],
        lhs_dilation=options.get("lhs_dilation"),
        rhs_dilation=options.get("rhs_dilation"),
        dimension_numbers=options.get("dimension_numbers", (f"N{space}C", f"{space}IO", f"N{space}C")),
        feature_group_count=options.get("groups", 1),
    )
    x = functools.partial(jaxq.quantize, **forward) if name == "per tensor" else rows(**forward)
    quantizers = x, (columns if is_default else rows)(**forward)
    compare(functools.partial(jaxq.conv, **options), in_float, shapes, quantizers, spec, least)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("name", ["int8", "mxfp8"])
def test_experts(name):
    (spec, forward, least), sizes = TYPES[name], jnp.array([21, 0, 3, 12])  # Four rows have no expert.
    op, in_float = (functools.partial(module.ragged_dot, group_sizes=sizes) for module in (jaxq, lax))
    table = functools.partial(jaxq.quantize, axis=(0, 2), **forward)
    compare(op, in_float, [(40, 16), (4, 16, 24)], [rows(**forward), table], spec, least)


def to_weight(x, gradient, spec=INT8):
    w = jnp.ones((x.shape[-1], gradient.shape[-1]))
    return jax.vjp(lambda w: jaxq.matmul(x, w, gradients=spec), w)[1](gradient)[0]


@pytest.mark.one_quick_case
@pytest.mark.parametrize("name", ["int8", "e5m2", "mxfp8", "nvfp4"])
def test_the_mean_over_steps_is_the_gradient(name):
    """The inputs are an identity, which every type holds exactly, and one small feature that changes with the step."""
    steps, gradient = 2000, normal(0, 32, 8)
    gradient[0] = 30  # On its grid, int8 and FP4 would round most of the other values coarsely or to zero.
    x = np.concatenate([np.tile(np.eye(32, dtype=np.float32), (steps, 1, 1)), np.tanh(normal(1, steps, 32, 1))], -1)
    found = jax.jit(jax.vmap(lambda x: to_weight(x, gradient, TYPES[name][0])))(x)[:, :32]
    found = np.float64(found)
    assert (abs(found.mean(0) - gradient) <= 5 * found.std(0) / np.sqrt(steps) + 5e-3).all()
    errors = (found - gradient)[:, 1:].reshape(steps, -1)
    correlations = np.corrcoef(errors[:, errors.std(0) > errors.std() / 2].T)
    # The correlation of two independent errors has a variance of one over the number of steps.
    assert np.mean(correlations[np.triu_indices_from(correlations, 1)] ** 2) < 1.2 / steps


def test_a_run_repeats_at_any_magnitude_and_nan_shows():
    x, gradient, step = normal(0, 32, 8), normal(1, 32, 4), jax.jit(to_weight)
    np.testing.assert_array_equal(step(x, gradient), step(x.copy(), gradient.copy()))
    for size in np.float32([1e-30, 1e30]):
        assert decibels(x.T @ gradient, step(x, gradient * size) / size) > 34
    assert not step(x, gradient * 0).any()
    gradient[3, 1], gradient[5, 2] = np.nan, np.inf
    assert np.isnan(step(x, gradient)).all(0).tolist() == [False, True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e4m3", "mxfp8", "nvfp4"])
def test_infinity_shows_in_every_type(name):
    gradient = normal(1, 32, 4)
    gradient[5, 2] = -np.inf
    assert np.isnan(to_weight(normal(0, 32, 8), gradient, TYPES[name][0])[:, 2]).all()


def test_three_integer_dots_and_only_codes_are_kept():
    x, w = normal(0, 40, 24), normal(1, 24, 48)

    def product(x, w):
        return jaxq.matmul(x, w, gradients=INT8)

    kept = jax.tree.leaves(jax.eval_shape(lambda x, w: jax.vjp(product, x, w)[1], x, w))
    assert sorted((leaf.size, leaf.dtype) for leaf in kept if leaf.size > 48) == [(960, np.int8), (1152, np.int8)]
    gradient = jax.grad(lambda x, w: (product(rows()(x), columns()(w)) ** 2).sum(), (0, 1))
    dots = re.findall(r"dot_general.*: \((.*)\) ->", jax.jit(gradient).lower(x, w).as_text())
    assert len(dots) >= 3 and not any("f32" in types for types in dots)


@pytest.mark.slow
def test_scales_learn_also_those_of_frozen_codes():
    x, w, gradient = normal(0, 64, 32), normal(1, 32, 16), normal(2, 64, 16)

    def loss(scales, spec):
        frozen = jaxq.QTensor(np.int8(w * 20), jaxq.QParams(scales[1], axis=1))
        return (jaxq.matmul(jaxq.quantize(x, scales[0], axis=0), frozen, gradients=spec) * gradient).sum()

    scales = jnp.full(64, 0.01), jnp.full(16, 0.05)
    for exact, found in zip(*(jax.jit(jax.grad(loss), static_argnums=1)(scales, spec) for spec in (None, INT8))):
        assert 30 < decibels(exact, found) < 60


@pytest.mark.slow
def test_on_a_mesh_each_device_has_its_own_noise():
    mesh, x = jax.make_mesh((4,), ("data",)), np.tile(normal(0, 16, 8), (4, 1))
    w, gradient = normal(1, 8, 32), np.tile(normal(2, 16, 32), (4, 1))

    def product(x, w):
        return jaxq.matmul(rows()(x), columns()(w), gradients=INT8)

    with jax.set_mesh(mesh):
        sharded, cotangent = jax.device_put((x, gradient), jax.P("data"))
        for fn in product, jax.shard_map(product, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")):
            to_x, to_w = jax.jit(lambda x, w, g, fn=fn: jax.vjp(fn, x, w)[1](g))(sharded, w, cotangent)
            assert decibels(gradient @ w.T, to_x) > 32 and decibels(x.T @ gradient, to_w) > 32
            assert len(np.unique(np.asarray(to_x).reshape(4, -1), axis=0)) == 4


@pytest.mark.parametrize("loss", [jnp.sum, lambda y: (y**2).sum()], ids=["linear", "square"])
def test_a_second_derivative_is_refused(loss):
    def first(w):
        return jax.grad(lambda x: loss(jaxq.matmul(x, columns()(w), gradients=INT8)))(jnp.ones((2, 4))).sum()

    with pytest.raises(TypeError, match="no derivative of its own"):
        jax.eval_shape(jax.grad(first), jnp.ones((4, 3)))


@pytest.mark.parametrize(
    "spec, message",
    [
        (jaxq.qint8, "must be a Spec"),
        (jaxq.Spec(jaxq.quint8), "signed type on a symmetric grid"),
        (jaxq.Spec(jaxq.qint8, symmetric=False), "signed type on a symmetric grid"),
        (jaxq.Spec(jaxq.qint8, method="percentile"), "never clipped"),
        (jaxq.Spec(jaxq.qint8, scale_dtype=jnp.float16), "float32 scales"),
    ],
)
def test_specs_that_do_not_suit_gradients(spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxq.matmul(jnp.ones(2), jnp.ones(2), gradients=spec)
    with pytest.raises((TypeError, ValueError), match=message):
        jaxq.Recipe(gradients=spec)
