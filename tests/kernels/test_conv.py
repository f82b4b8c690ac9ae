import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq import qint4, qint8, qint16, quint8
from tests import oracle
from tests.kernels.operands import floats, tensor


@pytest.mark.parametrize(
    "x_shape, x_grid, kernel_shape, kernel_grid, options",
    [
        ((2, 6, 7, 4), {"dtype": quint8}, (3, 3, 4, 9), {}, {"padding": [(1, 1), (1, 1)]}),
        ((1, 4, 7, 16), {"dtype": quint8}, (2, 3, 16, 3), {}, {"padding": [(0, 1), (2, 1)], "strides": (1, 2)}),
        ((2, 9, 4), {"axis": 0}, (3, 2, 6), {}, {"padding": [(2, -1)], "lhs_dilation": 2, "groups": 2}),
        ((1, 4, 5, 6, 2), {"dtype": qint16}, (2, 1, 2, 2, 3), {}, {"padding": [(0, 1)] * 3, "strides": (1, 2, 3)}),
        ((2, 7, 7, 3), {"axis": 3, "dtype": quint8}, (3, 3, 1, 6), {}, {"padding": [(2, 0)] * 2, "groups": 3}),
        ((1, 8, 8, 1), {}, (3, 2, 1, 4), {"dtype": qint4}, {"padding": [(1, 1)] * 2, "rhs_dilation": 2, "strides": 2}),
        ((1, 6, 2), {"dtype": qint16}, (3, 1, 2), {"dtype": qint16}, {"padding": [(1, 1)], "groups": 2}),
    ],
)
@pytest.mark.one_quick_case
def test_integer_sums_are_exact(implementation, x_shape, x_grid, kernel_shape, kernel_grid, options):
    x, x_values = tensor(0, x_shape, extreme=True, exact=True, **x_grid)
    kernel, kernel_values = tensor(1, kernel_shape, axis=-1, extreme=True, exact=True, packed=True, **kernel_grid)
    expected = oracle.conv(x_values, kernel_values, **options).astype(np.float32)
    np.testing.assert_array_equal(jaxq.conv(x, kernel, **options), expected, strict=True)


@pytest.mark.parametrize(
    "make_x",
    [
        lambda shape: floats(0, (20, *shape[1:])),
        lambda shape: floats(0, shape, jnp.bfloat16),
        lambda shape: tensor(0, shape, axis=(0, 1)),
        lambda shape: tensor(0, shape, block_size={2: 16}),
    ],
)
def test_float_sums(implementation, make_x):
    x, x_values = make_x((2, 5, 40))
    kernel, kernel_values = tensor(1, (3, 40, 8), qint4, axis=2, block_size={1: 16}, packed=True)
    np.testing.assert_allclose(jaxq.conv(x, kernel), oracle.conv(x_values, kernel_values, [(1, 1)]), atol=1e-4)


def test_a_large_batch_goes_in_parts(implementation):
    (x, x_values), (kernel, kernel_values) = tensor(0, (24, 9, 4096), exact=True), tensor(1, (9, 4096, 2), exact=True)
    expected = oracle.conv(x_values, kernel_values, [(4, 4)]).astype(np.float32)
    np.testing.assert_array_equal(jaxq.conv(x, kernel), expected)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's fusions are its compiler's choice")
def test_few_pixels_build_no_float_kernel():
    kernel, _ = tensor(0, (3, 1024, 1024), axis=2)
    compiled = jax.jit(jaxq.conv).lower(jnp.zeros((1, 4, 1024)), kernel).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * kernel.size


def test_blockwise_expansion():
    x, x_values = tensor(0, (1, 5, 8))
    kernel = jaxq.quantize_blockwise_expansion(floats(1, (3, 8, 2))[0], axis=2, block_size={1: 4})
    expected = oracle.conv(x_values, np.asarray(jaxq.dequantize(kernel), float), [(1, 1)])
    np.testing.assert_allclose(jaxq.conv(x, kernel), expected, atol=1e-5)


def test_channels_first_with_bias_activation_and_grid():
    (x, x_values), (kernel, kernel_values) = tensor(0, (2, 6, 6, 3), exact=True), tensor(1, (3, 3, 3, 3), exact=True)
    bias, bias_values = tensor(2, (3,), qint16, exact=True)
    total = oracle.conv(x_values, kernel_values, [(0, 1)] * 2, strides=2) + bias_values
    x, kernel, layout = x.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1), ("NCHW", "OIHW", "NCHW")
    out = jaxq.conv(x, kernel, 8.0, 5, strides=2, dimension_numbers=layout, bias=bias, activation=jnp.abs)
    np.testing.assert_array_equal(out.int_repr, oracle.quantize(abs(total), 8, 5, qint8).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("x_shape, expected", [((0, 4, 2), (0, 2, 3)), ((1, 2, 2), (1, 0, 3))])
def test_empty(x_shape, expected):
    assert jaxq.conv(tensor(0, x_shape)[0], tensor(1, (3, 2, 3))[0], 1.0, padding="VALID").shape == expected


@pytest.mark.parametrize("module", ["qlinearconv", "convinteger"])
def test_onnx_cases(implementation, module):
    cases = oracle.onnx_cases(module)
    assert cases
    for name, attributes, inputs, (expected,) in cases:
        pads = attributes.get("pads", [0] * 4)
        options = {"padding": list(zip(pads[:2], pads[2:])), "dimension_numbers": ("NCHW", "OIHW", "NCHW")}
        if module == "convinteger":
            x, kernel, x_zero, *kernel_zero = inputs
            found = jaxq.conv(jaxq.QTensor(x, 1.0, x_zero), jaxq.QTensor(kernel, 1.0, *kernel_zero, axis=0), **options)
        else:
            found = jaxq.conv(jaxq.QTensor(*inputs[:3]), jaxq.QTensor(*inputs[3:6]), *inputs[6:], **options).int_repr
        np.testing.assert_array_equal(found, expected, name)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.one_quick_case
def test_gradients_are_those_of_fake_quantization(groups):
    x, kernel = floats(0, (3, 5, 5, 4))[0], floats(1, (3, 3, 4 // groups, 4))[0]

    def ours(x, kernel, x_scale, kernel_scale):
        def one(image):
            a, b = jaxq.quantize(image[None], x_scale, 9), jaxq.quantize(kernel, kernel_scale, dtype=qint4)
            return jaxq.conv(a, b, groups=groups)

        return jnp.sin(jax.vmap(one)(x)).sum()

    def twin(x, kernel, x_scale, kernel_scale):
        a, b = oracle.fake_quantize(x, x_scale, 9, qint8), oracle.fake_quantize(kernel, kernel_scale, 0, qint4)
        layout = ("NHWC", "HWIO", "NHWC")
        return jnp.sin(jax.lax.conv_general_dilated(a, b, (1, 1), "SAME", None, None, layout, groups)).sum()

    with jax.default_matmul_precision("highest"):
        found, expected = (jax.jit(jax.grad(f, range(4)))(x, kernel, 0.013, 0.21) for f in (ours, twin))
    for a, b in zip(found, expected):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"groups": 2}, "NCHW"),
        ({"padding": "CIRCULAR"}, "'VALID'"),
        ({"padding": [(1, 1)]}, "pairs"),
        ({"strides": 0}, "positive"),
        ({"bias": np.ones(5)}, "per output channel"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.conv(tensor(0, (1, 5, 5, 2))[0], tensor(1, (3, 3, 2, 4))[0], **options)


def test_parts_of_one_grid_are_joined_on_it_and_convolved_as_integers():
    (q, values), (kernel, weights) = tensor(0, (1, 5, 4), exact=True), tensor(1, (3, 8, 2), axis=2, exact=True)

    def fn(q, kernel):
        return jaxq.conv(jaxq.concatenate([q, q], -1), kernel)

    np.testing.assert_array_equal(fn(q, kernel), oracle.conv(np.tile(values, 2), weights, [(1, 1)]))
    text = jax.jit(fn).lower(q, kernel).compiler_ir("hlo").as_hlo_text()
    assert " dot(" in text and not re.search(r"= f32\[[^=]* (dot|convolution)\(", text)
    assert jaxq.concatenate([q, q]).scale.shape == (2, 1, 1)  # a stack, to scan over
    assert jaxq.concatenate([q, jaxq.relu(q)], -1).scale.shape == ()
    assert jaxq.concatenate([q, jaxq.requantize(q, 1.0)], -1).scale.shape == (1, 1, 8)
