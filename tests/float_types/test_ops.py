"""Every op on the small float types, beside NumPy on their real values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.float_types.helpers import E2M1, E4M3, E5M2, FORMATS, nearest, scales, tensor
from tests.float_types.marks import each_format
from tests.helpers import normal
from tests.kernels.conftest import implementation  # noqa: F401
from tests.kernels.operands import assert_sums_close, floats

SHAPE = 2, 4, 6, 32


def real(q):
    return np.asarray(jaxq.dequantize(q))


@each_format("nf4", with_zero=True)
def test_ops_that_round_nothing(name):
    q, x = tensor(name, 0, SHAPE, 0)
    other, y = tensor(name, 1, SHAPE, 0)
    found = jax.jit(
        lambda q, other: [
            jaxq.relu(q),
            jaxq.max_pool(q, 2),
            jaxq.pad(q, 1),
            jaxq.pad(q, 1, "reflect"),
            jaxq.concatenate([q, other], 1),
            jaxq.concatenate([q, other], 3),
            jaxq.resize(q, (2, 8, 6, 32)),
            q.transpose(0, 3, 1, 2)[1, 3:20].reshape(17, 24),
            q.at[1].set(other[0]),
            jax.vmap(jaxq.unpack)(jaxq.batched(q)),
        ]
    )(q, other)
    expected = [
        x.clip(0),
        x.reshape(2, 2, 2, 3, 2, 32).max((2, 4)),
        np.pad(x, 1),
        np.pad(x, 1, "reflect"),
        np.concatenate([x, y], 1),
        np.concatenate([x, y], 3),
        x.repeat(2, 1),
        x.transpose(0, 3, 1, 2)[1, 3:20].reshape(17, 24),
        np.stack([x[0], y[0]]),
        x,
    ]
    for i, (result, values) in enumerate(zip(found, expected, strict=True)):
        is_regridded = (i, name) == (8, "nvfp4")  # its blocks' scales are rounded under the other tensor's
        np.testing.assert_allclose(real(result), values, atol=0.7 * is_regridded, rtol=0, err_msg=str(i))


@each_format("e4m3")
def test_ops_that_round_once(name):
    (q, x), (other, y), (dtype, _, size) = tensor(name, 0, SHAPE, 0), tensor("e4m3", 1, SHAPE), FORMATS[name]
    step, scale = scales(q, size and {3: size}), 1.7 * jaxq.choose_qparams(x, dtype).scale
    found = jax.jit(
        lambda q, other: [
            (jaxq.add(q, other, scale), scale),
            (jaxq.sub(q, q, scale, alpha=0.3), scale),
            (jaxq.mul(q, other, scale), scale),
            (jaxq.requantize(q, scale), scale),
            (jaxq.elementwise(jnp.tanh, q, scale), scale),
            (jaxq.mean(q, 3, out_scale=scale), scale),
            (jaxq.hardtanh(q, -0.4, 0.9), step),
            (jaxq.leaky_relu(q, 0.3), step),
            (jaxq.avg_pool(q, 2), step),
        ]
    )(q, other)
    expected = [x + y, 0.7 * x, x * y, x, np.tanh(x), x.mean(3), x.clip(-0.4, 0.9), np.maximum(x, 0.3 * x)]
    expected += [x.reshape(2, 2, 2, 3, 2, 32).mean((2, 4))]
    for i, ((result, unit), values) in enumerate(zip(found, expected, strict=True)):
        unit = np.asarray(unit)
        low, high = (nearest(values / unit + side * (2e-6 * abs(x).max() / unit), dtype) * unit for side in (-1, 1))
        assert result.dtype == dtype and ((low <= real(result)) & (real(result) <= high)).all(), i


def test_float8_keeps_nan_through_every_kind_of_op():
    q = jaxq.quantize(np.float32([[[np.nan], [1], [2], [4]]]), 0.5, dtype=E4M3)
    results = jaxq.relu(q), jaxq.relu6(q), jaxq.add(q, q, 1.0), jaxq.elementwise(jnp.tanh, q, 0.1)
    for result in (*results, jaxq.max_pool(q, 2), jaxq.avg_pool(q, 2), jaxq.avg_pool(q, 2, out_scale=1.0)):
        assert np.isnan(real(result).ravel()).tolist() == [True] + [False] * (result.size - 1)
    assert np.isnan(jaxq.matmul(q[0].T, q[0])).all()
    assert jaxq.avg_pool(q, 2, out_scale=1.0, out_dtype=jaxq.qint8).int_repr.ravel().tolist() == [0, 3]


@each_format("mxfp4", "iq4_nl")
def test_a_cache_gives_each_write_its_own_scales(name):
    dtype, scale_dtype, size = FORMATS[name]
    options = {"dtype": dtype, "axis": 0, "block_size": size and {1: size}, "scale_dtype": scale_dtype}
    start, rows = np.zeros((4, 32), np.float32), normal(0, 2, 32)
    start[0, 0] = abs(rows).max()  # NVFP4 keeps its tensor's scale
    cache = jaxq.dynamic_update_slice(jaxq.pack(jaxq.quantize(start, **options)), rows, (1, 0))
    start[1:3] = rows
    np.testing.assert_array_equal(real(cache), jaxq.fake_quantize(start, **options))


@pytest.mark.parametrize("dtype, scale_dtype", [(jaxq.iq4_nl, np.float16), (jaxq.qint4, np.float32)], ids=str)
def test_a_write_keeps_the_values_of_a_tensor_with_negative_scales(dtype, scale_dtype):
    options = {"axis": 0, "block_size": {1: 16}, "scale_dtype": scale_dtype}
    codes = jaxq.quantize(normal(0, 4, 32), dtype=dtype, **options)
    new = jax.tree.map(lambda leaf: -abs(leaf) if leaf.dtype == scale_dtype else leaf, codes)
    written = jaxq.quantize(normal(1, 6, 32), dtype=dtype, **options).at[1:5].set(new)
    np.testing.assert_array_equal(real(written)[1:5], real(new))


def test_a_write_past_the_scale_of_an_nvfp4_tensor_warns():
    small = jaxq.quantize(np.full((2, 16), 0.1), dtype=E2M1, axis=0, block_size={1: 16}, scale_dtype=E4M3)
    with pytest.warns(jaxq.QuantizationWarning, match="are lost"):
        small.at[0].set(np.ones(16))


@pytest.mark.parametrize(
    "name, layout, rows, inputs",
    [
        ("e4m3", "nk", 1, None),
        ("e5m2", "kn", 9, None),
        ("nf4", "nk", 2, None),
        ("nf4", "kn", 20, None),
        ("iq4_nl", "nk", 1, None),
        ("iq4_nl", "kn", 9, None),
        ("mxfp4", "nk", 9, None),
        ("nvfp4", "kn", 1, None),
        ("e4m3", "nk", 20, "e5m2"),
        ("mxfp4", "nk", 20, "e4m3"),
        ("nvfp4", "nk", 3, "nvfp4"),
        ("nf4", "kn", 20, "mxint8"),
        ("mxint8", "kn", 5, "mxint8"),
    ],
)
@pytest.mark.one_quick_case
def test_products(implementation, name, layout, rows, inputs):  # noqa: F811
    depth, along = 288, layout.index("k")
    w, w_values = tensor(name, 1, (256, depth) if along else (depth, 256), 1 - along, along)
    x, x_values = tensor(inputs, 0, (rows, depth), 0) if inputs else floats(0, (rows, depth))
    subscripts = f"mk,{layout}->mn"
    assert_sums_close(jaxq.einsum(subscripts, x, w), subscripts, np.float64(x_values), np.float64(w_values))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1], ids=lambda dtype: dtype.__name__)
@pytest.mark.one_quick_case
def test_one_row_reads_every_code(dtype):
    codes = np.zeros((512, 256), np.uint8)
    codes[np.arange(512), np.arange(512) // 2] = np.arange(512) % 2 ** jnp.finfo(dtype).bits
    found = jaxq.einsum("k,nk->n", np.ones(256, np.float32), jaxq.pack(jaxq.QTensor(codes, 1.0, dtype=dtype)))
    np.testing.assert_array_equal(found, codes.max(1).view(dtype).astype(np.float32))


@each_format("nf4")
def test_convolutions_pad_with_real_zero(name):
    (x, x_values), (kernel, kernel_values) = tensor(name, 0, (1, 4, 5, 32)), tensor(name, 1, (3, 3, 32, 4), 3, 2)
    for options in {}, {"lhs_dilation": 2}:
        expected = oracle.conv(x_values, kernel_values, [(1, 1)] * 2, **options)
        np.testing.assert_allclose(jaxq.conv(x, kernel, padding=1, **options), expected, atol=1e-4)
    expected = oracle.conv(x_values, kernel_values[:, :, :, :1].swapaxes(2, 3), [(1, 1)] * 2, groups=32)
    np.testing.assert_allclose(jaxq.conv(x, kernel[..., :1].transpose(0, 1, 3, 2), groups=32), expected, atol=1e-4)


@pytest.mark.slow
def test_experts_and_a_mesh():
    (w, w_values), (x, _), sizes = tensor("mxfp4", 0, (2, 64, 8), (0, 2), 1), floats(1, (5, 64)), np.int32([2, 3])
    expected = np.einsum("mk,mkn->mn", x, np.repeat(w_values, sizes, 0))
    for table in w, jaxq.shard(w, jax.make_mesh((2,), ("x",)), jax.P(None, None, "x")):
        np.testing.assert_allclose(jaxq.ragged_dot(x, table, sizes), expected, atol=1e-4)


@each_format()
def test_files_cards_and_plots(name, tmp_path):
    q, x = tensor(name, 0, (3, 64), 0)
    asked = jaxq.QParams(0.25, dtype=q.dtype, scale_dtype=q.scale_dtype)
    jaxq.save(tmp_path / "q", tree := {"q": q, "taken": q.qparams, "asked": asked})
    assert b'"jaxq":"3 ' in (tmp_path / "q").read_bytes()
    loaded = jaxq.load(tmp_path / "q")
    jax.tree.map(np.testing.assert_array_equal, loaded, tree)
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda tree: tree))(tree).serialize())
    assert jax.tree.structure(exported.call(tree)) == jax.tree.structure(tree)
    np.testing.assert_array_equal(jaxq.from_onnx_bytes(jaxq.to_onnx_bytes(q), q.shape, q.qparams).int_repr, q.int_repr)

    top = float(nearest(np.float32(1e9), q.dtype))
    assert f"<span>{top:g}</span>" in q._repr_html_() and str(q.dtype) in q._repr_html_()
    if name in ("nf4", "nvfp4"):
        stairs = jaxq.plot.staircase(asked).lines[1]
        np.testing.assert_allclose(stairs.get_ydata(), nearest(stairs.get_xdata() * 4, q.dtype) / 4, rtol=1e-6)
        assert len(jaxq.plot.histogram(x, q).collections[0].get_segments()) == 15 + (name == "nf4")
        np.testing.assert_array_equal(jaxq.plot.scales(q).images[0].get_array(), q.scale)
        pytest.importorskip("matplotlib.pyplot").close("all")
