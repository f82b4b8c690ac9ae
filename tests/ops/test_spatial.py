"""`pad`, `split`, `resize`, `conv_transpose` and pools with `ceil_mode`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxq
from jaxq import qint8, qint16, quint4, quint8
from tests import oracle
from tests.kernels.operands import floats, tensor

GRIDS = [{"dtype": quint8}, {"axis": 1}, {"dtype": quint4, "axis": 0, "block_size": {2: 4}, "packed": True}]


@pytest.mark.parametrize("grid", GRIDS, ids=["tensor", "channel", "blocks"])
@pytest.mark.parametrize(
    "mode, widths",
    [
        ("constant", [(0, 1), (2, 0), (4, 7)]),
        ("constant", 1),
        ("edge", (2, 1)),
        ("reflect", [(1, 0), (7, 2), (3, 3)]),
        pytest.param("symmetric", 2, marks=pytest.mark.slow),
        pytest.param("wrap", 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.one_quick_case
def test_pad_rounds_nothing(grid, mode, widths):
    q, values = tensor(0, (2, 5, 10), exact=True, **grid)
    found = jaxq.pad(q, widths, mode)
    assert_array_equal(jaxq.dequantize(found), np.pad(values, widths, mode))
    assert (found.scale.ndim == 0) == (q.scale.ndim == 0)


@pytest.mark.parametrize("cuts, axis", [(2, 2), ([3, 4, -1], -1), (np.array([1, 9]), 1)])
@pytest.mark.one_quick_case
def test_split(cuts, axis):
    q, values = tensor(0, (2, 5, 10), exact=True, **GRIDS[2])
    for found, expected in zip(jaxq.split(q, cuts, axis), np.split(values, cuts, axis), strict=True):
        assert_array_equal(jaxq.dequantize(found), expected)


def interpolation(old, new, antialias):
    """The [new, old] matrix of a triangle filter."""
    width = max(old / new, 1) if antialias else 1
    weights = np.maximum(1 - abs((np.arange(new)[:, None] + 0.5) * old / new - 0.5 - np.arange(old)) / width, 0)
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("grid", GRIDS, ids=["tensor", "channel", "blocks"])
def test_nearest_copies_codes_and_scales(grid):
    q, values = tensor(0, (2, 5, 10), exact=True, **grid)
    rows, columns = (((np.arange(new) + 0.5) * old // new).astype(int) for old, new in ((5, 12), (10, 3)))
    assert_array_equal(jaxq.dequantize(jaxq.resize(q, (2, 12, 3))), values[:, rows][:, :, columns])


@pytest.mark.parametrize(
    "size, antialias, dtype", [((10, 12), True, quint8), ((2, 13), True, qint16), ((3, 4), False, qint8)]
)
@pytest.mark.one_quick_case
def test_linear_rounds_the_exact_value_once(size, antialias, dtype):
    q, values = tensor(0, (2, 5, 6, 3), dtype, axis=3)
    expected = np.einsum("ah,bw,nhwc->nabc", *map(interpolation, (5, 6), size, [antialias] * 2), values)
    assert_allclose(jax.image.resize(values, expected.shape, "linear", antialias), expected, rtol=1e-4, atol=1e-3)
    found = jaxq.resize(q, expected.shape, "linear", antialias=antialias)
    scaled = np.round(expected / np.asarray(q.scale), 7)  # so that a tie is one
    slack = dtype is qint16 and abs(abs(scaled - np.rint(scaled)) - 0.5) < 0.01  # float32 has few digits to spare
    assert (abs(found.int_repr - oracle.to_codes(scaled, q.zero_point, dtype)) <= slack).all()
    assert_array_equal(found.scale, q.scale)


def test_linear_across_scales_needs_an_output_grid():
    q, values = tensor(0, (5, 2), axis=0)
    with pytest.raises(ValueError, match="Pass out_scale"):
        jaxq.resize(q, (9, 2), "linear")
    found = jaxq.resize(q, (9, 2), "linear", 0.1)
    assert_array_equal(found.int_repr, oracle.quantize(interpolation(5, 9, True) @ values, 0.1, 0, qint8))


@pytest.mark.parametrize(
    "size, options",
    [
        ((2, 2), {"strides": (2, 2), "padding": "SAME"}),
        ((4, 3), {"strides": (2, 3), "padding": "SAME", "transpose_kernel": True}),
        ((3, 1), {"strides": (2, 2), "padding": "VALID", "rhs_dilation": (2, 1)}),
        ((5, 3), {"strides": (3, 1), "padding": ((1, 2), (0, 3))}),
        ((2, 5), {"strides": (3, 2), "padding": ((-1, 4), (7, -2))}),
        ((1, 3), {"strides": (2, 2), "padding": "SAME", "rhs_dilation": (1, 2)}),
    ],
)
@pytest.mark.one_quick_case
def test_conv_transpose_is_laxs_with_exact_sums(size, options):
    flipped = options.get("transpose_kernel", False)
    x, x_values = tensor(0, (2, 4, 5, 3), quint8, exact=True)
    kernel, values = tensor(1, (*size, 6, 3) if flipped else (*size, 3, 6), axis=2 if flipped else 3, exact=True)
    expected = lax.conv_transpose(np.float32(x_values), np.float32(values), precision="highest", **options)
    assert_array_equal(jaxq.conv_transpose(x, kernel, **options), expected)


def test_conv_transpose_adds_a_copy_of_the_kernel_for_each_input():
    (x, x_values), (kernel, values) = tensor(0, (1, 4, 3), exact=True), tensor(1, (3, 2, 3), axis=1, exact=True)
    expected = np.zeros((9, 2))
    for i, pixel in enumerate(x_values[0]):
        expected[2 * i : 2 * i + 3] += values @ pixel
    found = jaxq.conv_transpose(x, kernel, 0.25, strides=2, padding="VALID", transpose_kernel=True, bias=np.ones(2))
    assert_array_equal(found.int_repr[0], oracle.quantize(expected + 1, 0.25, 0, qint8))


@pytest.mark.parametrize("length, size, stride, padding", [(3, 2, 2, 0), (6, 3, 2, 1), (5, 2, 2, 1), (2, 3, 2, 0)])
@pytest.mark.one_quick_case
def test_ceil_mode_keeps_the_last_window_and_never_counts_its_overhang(length, size, stride, padding):
    q, values = tensor(0, (2, length, 3), quint8, axis=2, exact=True)
    starts = itertools.takewhile(
        lambda i: i < length and i + size - stride < length + padding, range(-padding, 9, stride)
    )
    windows = [(values[:, max(i, 0) : i + size], min(i + size, length + padding) - i) for i in starts]
    found = jaxq.max_pool(q, size, stride, padding, ceil_mode=True)
    assert_array_equal(jaxq.dequantize(found), np.stack([seen.max(1) for seen, _ in windows], 1))
    for counted in True, False:
        means = np.stack([seen.sum(1) / (n if counted else seen.shape[1]) for seen, n in windows], 1)
        found = jaxq.avg_pool(q, size, stride, padding, ceil_mode=True, count_include_pad=counted)
        assert_array_equal(found.int_repr, oracle.to_codes(means / q.scale, q.zero_point, quint8))


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_pad_and_resize_on_an_explicit_mesh(axis):
    mesh, (q, _) = jax.make_mesh((min(jax.device_count(), 2),), ("x",)), tensor(0, (4, 6, 3), axis=0)
    ops = [functools.partial(jaxq.pad, pad_width=((0, 0), (1, 2), (0, 0)), mode=m) for m in ("constant", "edge")]
    ops += [functools.partial(jaxq.resize, shape=(4, 9, 3), method=m) for m in ("nearest", "linear")]
    for op in *ops, lambda q: jaxq.elementwise(jnp.tanh, jaxq.requantize(q, 0.1), 0.01):
        with jax.set_mesh(mesh):
            found = jax.jit(op)(jaxq.shard(q, mesh, jax.P(*[None] * axis, "x")))
        assert_array_equal(found.int_repr, op(q).int_repr)


def rounded(x, scale):
    return oracle.fake_quantize(x, scale, 0, qint8)


KERNEL = floats(2, (3, 2, 2))[0]
GRADIENTS = {
    "pad": (lambda q, s: jaxq.pad(q, 2, "reflect"), lambda x, s: jnp.pad(x, 2, "reflect")),
    "split": (lambda q, s: jaxq.split(q, [2], 1)[1], lambda x, s: x[:, 2:]),
    "nearest": (lambda q, s: jaxq.resize(q, (3, 11, 2)), lambda x, s: jax.image.resize(x, (3, 11, 2), "nearest")),
    "linear": (
        lambda q, s: jaxq.resize(q, (3, 7, 2), "linear", s),
        lambda x, s: rounded(jax.image.resize(x, (3, 7, 2), "linear"), s),
    ),
    "conv_transpose": (
        lambda q, s: jaxq.conv_transpose(q, jaxq.quantize(KERNEL, s), s, strides=2),
        lambda x, s: rounded(lax.conv_transpose(x, rounded(KERNEL, s), (2,), "SAME"), s),
    ),
    "ceil_mode": (
        lambda q, s: jaxq.avg_pool(q, 3, ceil_mode=True, out_scale=s),
        lambda x, s: rounded(jnp.stack([x[:, :3].mean(1), x[:, 3:].mean(1)], 1), s),
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.slow
def test_gradients_are_those_of_fake_quantization(name):
    op, in_float = GRADIENTS[name]
    losses = (
        lambda x, scale, s: jnp.sin(jaxq.dequantize(op(jaxq.quantize(x, scale), s))).sum(),
        lambda x, scale, s: jnp.sin(in_float(rounded(x, scale), s)).sum(),
    )
    found, expected = (jax.jit(jax.grad(f, range(3)))(floats(0, (3, 5, 2))[0], 0.0123, 0.0171) for f in losses)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-3), found, expected)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda q: jaxq.pad(q, -1), "slice the tensor"),
        (lambda q: jaxq.split(q, 2, 1), "equal parts"),
        (lambda q: jaxq.resize(q, (2, 0, 3)), "positive length"),
        (lambda q: jaxq.resize(q, q.shape, "cubic"), "'nearest' or 'linear'"),
        (lambda q: jaxq.conv_transpose(q, np.ones((2, 4, 3))), "transpose_kernel=True"),
        (lambda q: jaxq.conv_transpose(q, np.ones((2, 3, 3)), padding=1), "output_padding"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(tensor(0, (2, 5, 3))[0])
