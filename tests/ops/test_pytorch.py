"""Beside PyTorch's CPU kernels, which multiply by a reciprocal and so may round a near tie the other way."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxq

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*quantize.*deprecated:UserWarning")

A, B = np.meshgrid(np.arange(256, dtype=np.uint8), np.arange(256, dtype=np.uint8), indexing="ij")
X = np.random.default_rng(0).normal(size=(4, 500)).astype(np.float32) * 5
SCALES, ZERO_POINTS = np.float32([0.037, 0.1, 0.3, 0.011]), np.int32([0, 100, 255, 31])


def both(codes, scale, zero_point):
    theirs = torch._make_per_tensor_quantized_tensor(torch.tensor(codes), scale, zero_point)
    return jaxq.QTensor(codes, scale, zero_point), theirs


def assert_equal_off_ties(ours, theirs, scaled):
    """`scaled` is the exact result in units of the output's scale."""
    difference = np.asarray(ours.int_repr, int) - theirs.int_repr().numpy()
    near_tie = np.abs(scaled % 1 - 0.5) < 1e-4
    assert near_tie.mean() < 0.6
    assert_array_equal(np.abs(difference) <= near_tie, True)


@pytest.mark.parametrize(("dtype", "name"), [(jaxq.quint8, "quint8"), (jaxq.qint8, "qint8"), (jaxq.qint32, "qint32")])
def test_quantize_and_dequantize(dtype, name):
    ours = jaxq.quantize_per_tensor(X, 0.037, 11, dtype)
    theirs = torch.quantize_per_tensor(torch.tensor(X), 0.037, 11, getattr(torch, name))
    assert_equal_off_ties(ours, theirs, X / np.float64(0.037))
    assert_allclose(jaxq.dequantize(jaxq.QTensor(theirs.int_repr().numpy(), 0.037, 11)), theirs.dequantize(), atol=2e-6)


def test_quantize_per_channel():
    ours = jaxq.quantize_per_channel(X, SCALES, ZERO_POINTS, 0, jaxq.quint8)
    theirs = torch.quantize_per_channel(*map(torch.tensor, (X, SCALES, ZERO_POINTS)), 0, torch.quint8)
    assert_equal_off_ties(ours, theirs, X / SCALES[:, None].astype(float))


@pytest.mark.parametrize("scales", [(0.1, 0.3, 0.2), (0.0371, 0.0193, 0.0457)])
@pytest.mark.parametrize("name", ["add", "add_relu", "mul"])
def test_arithmetic_on_all_pairs(name, scales):
    (a, torch_a), (b, torch_b) = both(A, scales[0], 120), both(B, scales[1], 131)
    x, y = (A - 120.0) * scales[0], (B - 131.0) * scales[1]
    ours, theirs = (
        getattr(jaxq, name)(a, b, scales[2], 99),
        getattr(torch.ops.quantized, name)(torch_a, torch_b, scales[2], 99),
    )
    assert_equal_off_ties(ours, theirs, (x * y if name == "mul" else x + y) / scales[2])


def test_activations_on_every_code():
    ours, theirs = both(B[:1], 0.073, 120)
    for found, expected in [
        (jaxq.relu(ours), torch.relu(theirs)),
        (jaxq.relu6(ours), torch.ops.quantized.relu6(theirs)),
        (jaxq.hardtanh(ours, -2.0, 0.5), torch.nn.functional.hardtanh(theirs, -2.0, 0.5)),
    ]:
        assert_array_equal(found.int_repr, expected.int_repr())

    x = (B[:1] - 120.0) * 0.073
    scaled = np.where(x >= 0, x, 0.25 * x) / 0.05
    leaky = torch.ops.quantized.leaky_relu(theirs, 0.25, False, 0.05, 60)
    assert_equal_off_ties(jaxq.leaky_relu(ours, 0.25, 0.05, 60), leaky, scaled)
    # One weight only: with one per channel, PyTorch's kernel strays from its own float path.
    weight, torch_weight = both(np.uint8([4]), 0.0625, 0)
    assert_equal_off_ties(
        jaxq.prelu(ours, weight, 0.05, 60), torch.ops.quantized.prelu(theirs, torch_weight, 0.05, 60), scaled
    )


@pytest.mark.parametrize("axis", [None, 0])
def test_learnable_fake_quantize(axis):
    count = 1 if axis is None else 4
    args = X, SCALES[:count] * 8, np.float32([7, 3, 12, 5])[:count]
    upstream = np.random.default_rng(1).normal(size=X.shape).astype(np.float32)
    value, backward = jax.vjp(lambda *args: jaxq.fake_quantize(*args, jaxq.quint4, axis=axis), *args)

    leaves = [torch.tensor(arg, requires_grad=True) for arg in args]
    if axis is None:
        expected = torch._fake_quantize_learnable_per_tensor_affine(*leaves, 0, 15, 1.0)
    else:
        expected = torch._fake_quantize_learnable_per_channel_affine(*leaves, axis, 0, 15, 1.0)
    expected.backward(torch.tensor(upstream))
    assert_array_equal(value, expected.detach())
    for found, leaf in zip(backward(upstream), leaves):
        assert_allclose(found, leaf.grad, rtol=1e-4, atol=1e-4)


def test_a_float_alpha_with_integers_is_refused_by_both():
    with pytest.raises(RuntimeError, match="alpha"):
        torch.add(torch.tensor(A), torch.tensor(B), alpha=0.5)
    with pytest.raises(TypeError, match="alpha"):
        jaxq.add(A, B, alpha=0.5)


def test_a_torch_tensor_is_named():
    with pytest.raises(TypeError, match=r"\.detach\(\)\.numpy\(\)"):
        jaxq.quantize(torch.ones(2))


IMAGE = np.random.default_rng(1).integers(0, 256, (2, 3, 7, 8), np.uint8)


def test_unary_functions_on_every_code():
    (ours, theirs), x, functional = both(B[:1], 0.073, 120), (B[:1] - 120.0) * 0.073, torch.nn.functional
    for fn, expected, exact in [
        (jax.nn.sigmoid, torch.sigmoid(theirs), torch.sigmoid),
        (jax.numpy.tanh, torch.tanh(theirs), torch.tanh),
        (jax.nn.hard_swish, torch.ops.quantized.hardswish(theirs, 0.04, 10), functional.hardswish),
        (lambda x: jax.nn.gelu(x, approximate=False), functional.gelu(theirs), functional.gelu),
    ]:
        found = jaxq.elementwise(fn, ours, expected.q_scale(), expected.q_zero_point())
        assert_equal_off_ties(found, expected, exact(torch.tensor(x)).numpy() / expected.q_scale())


def test_softmax():
    ours, theirs = both(IMAGE, 0.05, 120)
    exact = torch.softmax(theirs.dequantize().double(), 1).numpy()
    assert_equal_off_ties(jaxq.softmax(ours, 1, 0.005), torch.ops.quantized.softmax(theirs, 1, 0.005, 0), exact / 0.005)


@pytest.mark.parametrize("mode, name", [("constant", "constant"), ("edge", "replicate"), ("reflect", "reflect")])
def test_pad_and_split(mode, name):
    ours, theirs = both(IMAGE, 0.125, 120)
    found = jaxq.split(jaxq.pad(ours, [(0, 0), (0, 0), (3, 0), (1, 2)], mode), 2, axis=2)
    theirs = theirs.dequantize() if mode == "edge" else theirs  # it has no quantized kernel
    for part, expected in zip(found, torch.nn.functional.pad(theirs, (1, 2, 3, 0), name).chunk(2, 2), strict=True):
        assert_array_equal(jaxq.dequantize(part), expected.dequantize())


@pytest.mark.parametrize("size", [(14, 16), (4, 11)])
def test_resize(size):
    (ours, theirs), interpolate = both(IMAGE, 0.05, 120), torch.nn.functional.interpolate
    assert_array_equal(
        jaxq.resize(ours, (2, 3, *size)).int_repr, interpolate(theirs, size, mode="nearest-exact").int_repr()
    )
    found = jaxq.resize(ours, (2, 3, *size), "linear", antialias=False).int_repr
    assert_allclose(found, interpolate(torch.tensor(IMAGE).double(), size, mode="bilinear"), atol=0.5 + 1e-9)
    assert_allclose(np.int32(found), interpolate(theirs, size, mode="bilinear").int_repr(), atol=1)


def test_conv_transpose_with_the_padding_that_its_message_gives():
    (ours, theirs), k, p, o = both(IMAGE, 0.125, 120), 3, 1, 1
    kernel = np.random.default_rng(2).integers(-127, 128, (3, 5, k, k), np.int8)
    options = {"strides": 2, "dimension_numbers": ("NCHW", "OIHW", "NCHW"), "transpose_kernel": True}
    with pytest.raises(ValueError, match=r"\(k - 1 - p, k - 1 - p \+ o\)"):
        jaxq.conv_transpose(ours, kernel, padding=p, **options)
    found = jaxq.conv_transpose(ours, jaxq.QTensor(kernel, 1.0), padding=[(k - 1 - p, k - 1 - p + o)] * 2, **options)
    assert_array_equal(found, torch.conv_transpose2d(theirs.dequantize(), torch.tensor(kernel).float(), None, 2, p, o))


@pytest.mark.parametrize("size, stride, padding", [(2, 2, 0), (3, 2, 1), (2, 2, 1)])
def test_ceil_mode(size, stride, padding):
    (ours, theirs), functional, window = both(IMAGE, 0.05, 120), torch.nn.functional, (1, 1, size, size)
    expected = functional.max_pool2d(theirs, size, stride, padding, ceil_mode=True)
    assert_array_equal(jaxq.max_pool(ours, window, stride, padding, ceil_mode=True).int_repr, expected.int_repr())
    for counted in True, False:
        exact = functional.avg_pool2d(torch.tensor(IMAGE - 120.0), size, stride, padding, True, counted)
        found = jaxq.avg_pool(ours, window, stride, padding, ceil_mode=True, count_include_pad=counted)
        assert_array_equal(found.int_repr, exact.round() + 120)
