import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxq
from jaxq import qint4, qint8, qint16, qint32, quint8, quint16
from tests import oracle
from tests.kernels.operands import floats, tensor


def windows(values, fill):
    """3 x 3 at stride 2, padded by 1."""
    padded = np.pad(values, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]


@pytest.mark.parametrize("grid", [{"dtype": quint8}, {"dtype": qint4, "block_size": {3: 3}, "packed": True}])
def test_pools(grid):
    q, values = tensor(0, (2, 6, 7, 4), exact=True, **grid)
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.max_pool(q, 3, 2, 1)), windows(values, -np.inf).max((-2, -1)))
    scale, zero_point = (oracle.spread(x, grid.get("block_size"), q.shape) for x in (q.scale, q.zero_point))
    for include, fill in (True, 0), (False, np.nan):
        expected = oracle.quantize(np.nanmean(windows(values, fill), (-2, -1)), scale, zero_point, q.dtype)
        np.testing.assert_array_equal(jaxq.avg_pool(q, 3, 2, 1, count_include_pad=include).int_repr, expected)


def test_a_window_for_every_axis_and_the_default_stride():
    q, values = tensor(0, (2, 3, 4, 6), axis=1, exact=True)
    tiles = values.reshape(2, 3, 2, 2, 3, 2)
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.max_pool(q, (1, 1, 2, 2))), tiles.max((3, 5)))
    out = jaxq.avg_pool(q, (1, 1, 2, 2), out_scale=0.25, out_zero_point=3)
    np.testing.assert_array_equal(out.int_repr, oracle.quantize(tiles.mean((3, 5)), 0.25, 3, qint8))


@pytest.mark.parametrize("axis, keepdims", [(None, False), ((0, 2), True), (-1, False)])
def test_mean_across_grids(axis, keepdims):
    q, values = tensor(0, (4, 6, 8), block_size={1: 4}, exact=True)
    out = jaxq.mean(q, axis, keepdims=keepdims, out_scale=2**-7, out_dtype=qint16)
    np.testing.assert_array_equal(out.int_repr, oracle.quantize(values.mean(axis, keepdims=keepdims), 2**-7, 0, qint16))


def test_mean_keeps_blocks_on_other_axes():
    q, values = tensor(0, (6, 4), block_size={0: 4}, exact=True)
    scale, zero_point = (oracle.spread(x, {0: 4}, q.shape)[:, 0] for x in (q.scale, q.zero_point))
    np.testing.assert_array_equal(jaxq.mean(q, 1).int_repr, oracle.quantize(values.mean(1), scale, zero_point, qint8))


@pytest.mark.parametrize("dtype, code", [(quint16, 65535), (qint32, -(2**23))])
def test_long_means_do_not_wrap(dtype, code):
    assert jaxq.mean(jaxq.QTensor(np.full(2**17, code), 1.0, dtype=dtype)).int_repr == code


def test_empty():
    assert jaxq.mean(tensor(0, (0, 3))[0], 1).shape == (0,)
    assert jaxq.dequantize(jaxq.mean(tensor(0, (0, 3))[0])) == 0
    assert jaxq.max_pool(tensor(0, (0, 4, 3))[0], 2).shape == (0, 2, 3)


@pytest.mark.parametrize(
    "op, float_op",
    [
        (lambda q: jaxq.max_pool(q, 3), lambda x: x.reshape(2, 3, 3, 2).max(2)),
        (lambda q: jaxq.avg_pool(q, 3), lambda x: x.reshape(2, 3, 3, 2).mean(2)),
        (lambda q: jaxq.mean(q, 1), lambda x: x.mean(1)),
    ],
)
@pytest.mark.one_quick_case
def test_gradients_are_those_of_fake_quantization(op, float_op):
    def ours(x, scale):
        return jnp.sin(jaxq.dequantize(op(jaxq.quantize(x, scale)))).sum()

    def twin(x, scale):
        return jnp.sin(oracle.fake_quantize(float_op(oracle.fake_quantize(x, scale, 0, qint8)), scale, 0, qint8)).sum()

    found, expected = (jax.jit(jax.grad(f, (0, 1)))(floats(0, (2, 9, 2))[0], 0.023) for f in (ours, twin))
    for a, b in zip(found, expected):
        np.testing.assert_allclose(a, b, atol=1e-3)


def test_gathering_rows_leaves_the_table_quantized():
    for grid in {"axis": 0}, {"axis": 0, "block_size": {1: 32}}, {"axis": 1, "block_size": {0: 32}}:
        table, values = tensor(0, (4096, 64), qint4, packed=True, exact=True, **grid)
        ids = np.array([[5, 4095], [0, -7]])
        lookup = jax.jit(lambda table, ids: jaxq.dequantize(table[ids])).lower(table, ids).compile()
        np.testing.assert_array_equal(lookup(table, ids), values[ids])
        assert lookup.memory_analysis().temp_size_in_bytes < table.size // 8


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda q: jaxq.max_pool(q, 2), "Requantize"),
        (lambda q: jaxq.avg_pool(q, 2), "out_scale"),
        (lambda q: jaxq.mean(q), "out_scale"),
        (lambda q: jaxq.max_pool(q, 2, padding=2), "smaller than window"),
        (lambda q: jaxq.max_pool(q[0], 2), "every axis"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(tensor(0, (1, 4, 2), axis=1)[0])


def test_one_stride_and_padding_leave_the_batch_and_channels_alone():
    q, values = tensor(0, (4, 6, 7, 4), exact=True)
    pooled = jaxq.max_pool(q.transpose(0, 3, 1, 2), (1, 1, 3, 3), 2, 1)
    expected = windows(values, -np.inf).max((-2, -1)).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(jaxq.dequantize(pooled), expected)


def halved_pairs(x):
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 1), (1, 2, 1), "VALID") / 2


AVERAGES = {
    "avg_pool": (halved_pairs, lambda q, **options: jaxq.avg_pool(q, 2, **options)),
    "resize": (
        lambda x: jax.image.resize(x, (1, 8, 2), "linear", antialias=False),
        lambda q, **options: jaxq.resize(q, (1, 8, 2), "linear", antialias=False, **options),
    ),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_ties_can_go_away_from_zero(name):
    steps, op = np.random.default_rng(0).integers(-100, 100, (1, 16, 2)), AVERAGES[name][1]
    q, means = jaxq.QTensor(steps + 101, 0.3, 101, jaxq.quint8), (steps[:, ::2] + steps[:, 1::2]) / 2
    away = np.sign(means) * np.ceil(abs(means))
    assert (away != np.rint(means)).any()
    np.testing.assert_array_equal(op(q, ties="away").int_repr, away + 101)
    np.testing.assert_array_equal(op(q, ties="away", out_scale=0.3, out_dtype=jaxq.qint16).int_repr, away)
    np.testing.assert_array_equal(op(q).int_repr, np.rint(means) + 101)
    with pytest.raises(ValueError, match="ties must be 'even' or 'away'"):
        op(q, ties="up")
    with pytest.raises(ValueError, match="up to 16 bits"):
        op(q, ties="away", out_scale=0.3, out_dtype=jaxq.qint32)


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.slow
def test_ties_away_from_zero_give_the_codes_of_a_full_integer_plan(name):
    (in_float, op), rng = AVERAGES[name], np.random.default_rng(0)
    w, x = np.float32(rng.normal(size=(3, 2))), np.float32(rng.normal(size=(1, 16, 3)))
    plan = jaxq.prepare(lambda w, x: (y := x @ w, in_float(y)), w, x, recipe=jaxq.Recipe(full_integer=True))
    qmodel = plan.convert(w, plan.calibrate(w, [(x,)]))
    y, averaged = plan.infer(qmodel, x)
    q = jaxq.quantize(y, qmodel["activations"]["params/output"])
    np.testing.assert_array_equal(jaxq.dequantize(op(q, ties="away")), averaged)
    assert (jaxq.dequantize(op(q)) != averaged).any()
