"""The paths that only some shapes take on some platform. Each runs here, on whichever device is present."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq import qint2, qint4, qint8, quint4, quint8
from jaxq.core.grid import Grid
from jaxq.core.packing import Packing
from jaxq.kernels import native_conv
from jaxq.kernels.requantize import encode_in_dot
from jaxq.kernels.sliding import Window
from jaxq.ops.packing import repack
from tests import oracle
from tests.device import cases, verdicts
from tests.kernels.operands import assert_sums_close, floats, tensor

only_cuda = pytest.mark.parametrize("implementation", ["cuda"], indirect=True)


@only_cuda
@pytest.mark.parametrize("layout", ["nk", "kn"])
@pytest.mark.parametrize(
    "rows, depth, dtype, block, pack_outputs",
    [
        (1, 192, quint8, None, False),
        (2, 330, quint4, 64, False),
        (2, 512, qint2, 256, False),
        (2, 96, qint4, 32, True),
        (1, 128, quint4, None, True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_few_rows_as_a_reduction(implementation, layout, rows, depth, dtype, block, pack_outputs):
    w, w_values = cases.weights(layout, depth, 22, dtype, block)
    x, x_values = floats(0, (rows, depth), jnp.bfloat16)
    w = repack(w, packing=Packing(layout.index("n") - 2)) if pack_outputs else w
    assert_sums_close(jaxq.einsum(f"mk,{layout}->mn", x, w), f"mk,{layout}->mn", x_values, w_values)


@pytest.mark.parametrize("x_type, scale", [(jnp.bfloat16, 1), (np.float16, 1e-9), (np.float16, 1e7)])
def test_many_half_rows_round_the_weights_but_keep_their_range(implementation, x_type, scale):
    (w, w_values), (x, x_values) = floats(1, (64, 24)), floats(0, (40, 64), x_type)
    w = jaxq.quantize(w * np.float32(scale), dtype=quint4, axis=1, block_size={0: 32})
    w_values = oracle.dequantize(w.int_repr, *(np.repeat(leaf, 32, 0) for leaf in (w.scale, w.zero_point))).astype(
        float
    )
    error = abs(np.asarray(jaxq.matmul(x, jaxq.pack(w))) - x_values @ w_values)
    np.testing.assert_array_less(error, float(jnp.finfo(x_type).eps) / 2 * abs(x_values) @ abs(w_values))


@pytest.mark.parametrize("rows", [1, 8])
def test_an_infinite_input_stays_infinite_on_a_symmetric_grid(implementation, rows):
    w = jaxq.pack(jaxq.quantize(np.float32([[1, -1]] * 64), dtype=qint4, axis=1, block_size={0: 32}))
    x = jnp.ones((rows, 64), jnp.bfloat16).at[0, 3].set(jnp.inf)
    np.testing.assert_allclose(jaxq.matmul(x, w), [[np.inf, -np.inf]] + [[64, -64]] * (rows - 1), 1e-6)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="on a CPU, older XLA divides by multiplying")
@pytest.mark.parametrize("dtype, zero_point", [(qint8, -3), (quint8, 131)], ids=str)
def test_the_rounding_inside_a_dot_keeps_ties_and_special_values(dtype, zero_point):
    scale = np.float32(0.3)
    ties = (np.arange(-300, 300, dtype=np.float32) + np.float32(0.5)) * scale
    x = np.concatenate([ties, np.nextafter(ties, 0), np.float32([np.nan, np.inf, -np.inf, 3e38, -1e10, -0.0])])
    found = jax.jit(encode_in_dot)(x, Grid(scale, np.int32(zero_point), dtype))
    np.testing.assert_array_equal(found, oracle.quantize(x, scale, zero_point, dtype))


def test_a_requantized_product_on_each_platform(implementation):
    (a, a_values), (b, b_values) = tensor(0, (40, 24), quint8, exact=True), tensor(1, (24, 33), axis=1, exact=True)
    scale = np.linspace(0.25, 8, 33, dtype=np.float32)
    found = jaxq.matmul(a, b, jaxq.QParams(scale, 100, quint8, axis=1))
    np.testing.assert_array_equal(found.int_repr, oracle.quantize(a_values @ b_values, scale, 100, quint8))


@pytest.mark.parametrize(
    "x_grid, kernel_type, options",
    [
        ({"dtype": quint8}, qint8, {"padding": [(1, 1), (1, 1)]}),
        ({"axis": 0}, quint8, {"padding": [(0, 2), (3, 1)], "strides": (2, 3)}),
        ({"dtype": quint4, "packed": True}, qint4, {"padding": [(2, 2), (0, 0)], "rhs_dilation": (2, 1)}),
    ],
)
@pytest.mark.one_quick_case
def test_xlas_own_convolution_is_exact(implementation, x_grid, kernel_type, options):
    x, x_values = tensor(0, (2, 6, 7, 112), extreme=True, exact=True, **x_grid)
    kernel, kernel_values = tensor(1, (3, 3, 112, 8), kernel_type, axis=3, extreme=True, exact=True, packed=True)
    expected = oracle.conv(x_values, kernel_values, **options).astype(np.float32)
    np.testing.assert_array_equal(jaxq.conv(x, kernel, **options), expected)


@pytest.mark.parametrize("channels", [112, 116])
def test_the_largest_sums_on_either_side_of_cudnns_limit(implementation, channels):
    """Past 2**24 float32 would drop the odd part of the sum, which is all that the zero point leaves."""
    x, kernel = np.full((1, 3, 3, channels), -127, np.int8), np.full((3, 3, channels, 4), -127, np.int8)
    x[0, 0, 0, 0] = -126
    window = Window((3, 3), (1, 1), ((0, 0), (0, 0)), (1, 1), (1, 1))
    assert native_conv.suits_cudnn(kernel.shape, window, qint8, qint8) == (channels == 112)
    found = jaxq.conv(jaxq.QTensor(x, 1.0, -127), jaxq.QTensor(kernel, 1.0), padding="VALID")
    np.testing.assert_array_equal(found.ravel(), [-127] * 4)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_products_can_be_exported(platform):
    (w, _), (a, _), (kernel, _) = (
        cases.weights("kn", 512, 256, qint4, 32),
        tensor(0, (4, 512)),
        tensor(2, (3, 3, 32, 4)),
    )

    def fn(x):
        return x @ w, jaxq.matmul(a, a.T, 0.5).int_repr, jaxq.conv(a.reshape(1, 8, 8, 32), kernel)

    exported = jax.export.export(jax.jit(fn), platforms=[platform])(jnp.ones((1, 512)))
    assert [out.shape for out in exported.out_avals] == [(1, 256), (4, 4), (1, 8, 8, 4)]


@pytest.mark.slow
@only_cuda
@pytest.mark.parametrize("group", cases.GROUPS[:-1], ids=lambda group: group.__name__)
def test_a_gpu_that_computes_as_this_device_does_passes_check_device(implementation, group, monkeypatch):
    if group is cases.block_product_cases:  # These kernels do their own rounding, which a card's tolerance allows.
        tolerance_of = verdicts.tolerance_of
        monkeypatch.setattr(verdicts, "tolerance_of", lambda case, _, precision: tolerance_of(case, "gpu", precision))
    assert [name for name, case in group() if not verdicts.check(name, case, precisions=[None])] == []
