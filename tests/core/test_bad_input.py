"""Bad input is refused at the call, with the argument, the value found and a fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

X = np.ones((4, 3), np.float32)
CODES = np.ones((4, 3), np.int8)


@pytest.fixture(scope="module")
def q():
    return jaxq.QTensor(CODES, 0.5)


# Each takes a tensor, a scale and a zero point.
MAKERS = [
    lambda q, *grid: jaxq.QParams(*grid),
    lambda q, *grid: jaxq.QTensor(CODES, *grid),
    lambda q, *grid: jaxq.quantize(X, *grid),
    lambda q, *grid: jaxq.fake_quantize(X, *grid),
    lambda q, *grid: jaxq.quantize_per_tensor(X, *grid),
    lambda q, *grid: jaxq.quantize_per_channel(X, *grid, 0),
]
OPS = [
    jaxq.requantize,
    lambda q, *grid: jaxq.add(q, q, *grid),
    lambda q, *grid: jaxq.add_relu(q, X, *grid),
    lambda q, *grid: jaxq.sub(1, q, *grid),
    lambda q, *grid: jaxq.mul(q, q, *grid),
    lambda q, *grid: jaxq.leaky_relu(q, 0.1, *grid),
    lambda q, *grid: jaxq.prelu(q, 0.1, *grid),
    lambda q, *grid: jaxq.concatenate([q, q], 0, *grid),
]


@pytest.mark.parametrize("call", MAKERS + OPS)
def test_grids_are_checked_everywhere(q, call):
    prefix, kinds = ("out_", []) if call in OPS else ("", [jnp.asarray])
    for kind in lambda value: value, np.asarray, *kinds:
        for scale in 0, -0.5, np.nan, np.inf, 2.0**-61, 2.0**31:
            with pytest.raises(
                ValueError, match=rf"^{prefix}scale must lie between 2\*\*-60 and 2\*\*30, got"
            ) as error:
                call(q, kind(scale), 0)
            assert f"got {scale:g}. Pass" in str(error.value)
        for zero_point in 128, -129, 127.5, np.nan:
            with pytest.raises(ValueError, match=rf"^{prefix}zero_point must lie between -128 and 127 for qint8"):
                call(q, 1.0, kind(zero_point))


@pytest.mark.parametrize("call", OPS)
def test_ops_check_how_the_grid_is_named(q, call):
    with pytest.raises(ValueError, match="out_zero_point was given without out_scale"):
        call(q, None, 3)
    with pytest.raises(ValueError, match="out_scale is a QParams, which already sets the zero point"):
        call(q, jaxq.QParams(1.0), 3)
    with pytest.raises(ValueError, match=r"scale of shape \(3,\) does not fit .* QParams\(scale, axis=-1\)"):
        call(q, np.ones(3))


@pytest.mark.parametrize("call", OPS)
def test_ops_read_nothing_from_the_device(q, call, monkeypatch):
    scale, zero_point = jnp.asarray(0.5), jnp.asarray(3)
    reads, as_numpy = [], np.asarray
    monkeypatch.setattr(np, "asarray", lambda x, *args, **kwargs: reads.append(x) or as_numpy(x, *args, **kwargs))
    with jax.transfer_guard_device_to_host("disallow"):  # the CPU has no such transfer, hence the spy
        jax.eval_shape(lambda: call(q, scale, zero_point))
    assert not [x for x in reads if isinstance(x, jax.Array)]


VALUE_ERRORS = [
    (lambda q: jaxq.QType(0), "bits=0 .* Use 1 to 16"),
    (lambda q: jaxq.QType(24), "bits=24"),
    (lambda q: jaxq.QType(32, signed=False), "signed=False"),
    (lambda q: jaxq.QParams([1.0, 0.0, 1.0], axis=0), "scale .* got 0"),
    (lambda q: jaxq.QParams(1e-50), "scale .* got 1e-50"),
    (lambda q: jaxq.QParams(1.0, 2**32, jnp.int32), "zero_point .* got 4294967296"),
    (lambda q: jaxq.QParams(1.0, -1, jnp.uint8), "zero_point .* quint8, got -1"),
    (lambda q: jaxq.QTensor(CODES * 8, 1.0, dtype=jaxq.qint4), "int_repr must lie between -8 and 7 for qint4, got 8"),
    (lambda q: jaxq.QTensor(jnp.asarray(-CODES), 1.0, dtype=jnp.uint8), "int_repr .* got -1"),
    (lambda q: jaxq.QTensor([-8], 1.0, dtype=jaxq.QType(4, narrow=True)), "int_repr .* got -8"),
    (lambda q: jaxq.QTensor([2**32], 1.0, dtype=jnp.int32), "int_repr .* got 4294967296"),
    (lambda q: jaxq.QTensor(CODES, np.ones(3), axis=0), r"scale of shape \(3,\) .* need shape \(4, 1\)"),
    (lambda q: jaxq.quantize(X, np.ones(4), [1, 2], axis=0), r"zero_point of shape \(2,\)"),
    (lambda q: jaxq.quantize(X, np.ones((3, 3)), axis=1, block_size={0: 3}), r"need shape \(2, 3\)"),
    (lambda q: jaxq.quantize(X, np.ones((1, 3)), axis=0), r"need shape \(4, 1\)"),
    (lambda q: jaxq.quantize(X, zero_point=1), "zero_point was given without scale"),
    (lambda q: jaxq.quantize(X, q.qparams, axis=0), "scale is a QParams"),
    (lambda q: jaxq.quantize(X, q.qparams, dtype=jaxq.qint4), "scale is a QParams"),
    (lambda q: jaxq.quantize(X, axis=2), "axis 2 is out of range for 2 dimensions. Use -2 to 1"),
    (lambda q: jaxq.quantize(X, axis=(0, -2)), "axis names an axis twice"),
    (lambda q: jaxq.quantize(X, axis=0, block_size={0: 2}), "axis or block_size names an axis twice"),
    (lambda q: jaxq.quantize(X, block_size={0: 0}), r"block_size must be at least 1, got \{0: 0\}"),
    (lambda q: jaxq.quantize_per_tensor(X, np.ones(4), 0), "Use quantize_per_channel"),
    (lambda q: jaxq.choose_qparams(X, method="best"), "method .*'best'"),
    (lambda q: jaxq.add(q, X.T), r"a of shape \(4, 3\) and b of shape \(3, 4\) do not broadcast"),
    (lambda q: jaxq.mul(X.T, q, 1.0), "do not broadcast"),
    (lambda q: jaxq.add(q, q, alpha=np.ones(3)), r"alpha must be a scalar, got shape \(3,\)"),
    (lambda q: jaxq.sub(q, q, alpha=np.nan), "alpha must be finite in float32, got nan"),
    (lambda q: jaxq.add(q, q, out_dtype=jaxq.qint4), "out_dtype was given without out_scale"),
    (lambda q: jaxq.leaky_relu(q, 1e39), r"negative_slope must be finite in float32, got 1e\+39"),
    (lambda q: jaxq.hardtanh(q, 1, -1), "min_val and max_val .* got 1 and -1"),
    (lambda q: jaxq.hardtanh(q, np.nan), "got nan and 1.0"),
    (lambda q: jaxq.hardtanh(q, np.zeros(3)), "must be scalars"),
    (lambda q: jaxq.prelu(q, np.ones(4)), r"weight of shape \(4,\) does not fit axis 1 or -1"),
    (lambda q: jaxq.prelu(q, 0.1, axis=2), "axis 2 is out of range"),
    (lambda q: q.reshape(5, -1), r"shape \(4, 3\) to \(5, -1\)"),
    (lambda q: q.transpose(0), "axes must list all 2 axes"),
    (lambda q: jaxq.batched(q, 2), "axis 2 is out of range"),
    (lambda q: jaxq.concatenate([]), "tensors is empty"),
    (lambda q: jaxq.concatenate([q, X.T], 0, 1.0), r"shapes \[\(4, 3\), \(3, 4\)\]"),
    (lambda q: jax.vmap(jaxq.relu, (jax.tree.unflatten(jax.tree.structure(q), [0, None, None]),))(q), "jaxq.batched"),
]
TYPE_ERRORS = [
    (lambda q: jaxq.QType(4.0), "bits must be an int, got 4.0"),
    (lambda q: jaxq.QParams(1.0, dtype=jnp.float32), "dtype must be an integer type"),
    (lambda q: jaxq.QParams(None), "scale must be an array or a number, got NoneType"),
    (lambda q: jaxq.QTensor(X, 1.0), "int_repr must hold integers, got float32. For floats use jaxq.quantize"),
    (lambda q: jaxq.QTensor(CODES.astype(np.int64), 1.0), "int_repr's type, or dtype, .*int64"),
    (lambda q: jaxq.QTensor(CODES, None), "scale must be .* got None"),
    (lambda q: jaxq.quantize(q), "x must be an array or a number, got QTensor. Use jaxq.dequantize"),
    (lambda q: jaxq.quantize(X * 1j), "x must hold real numbers, got complex64"),
    (lambda q: jaxq.quantize(jax.random.key(0)), "x must hold real numbers, got key"),
    (lambda q: jaxq.quantize(np.ma.array(X)), r"got MaskedArray. Use x.filled\(0\)"),
    (lambda q: jaxq.quantize("1.0"), "x must be an array or a number, got str"),
    (lambda q: jaxq.quantize(X, jaxq.qint4), "scale must be an array or a number, got QType"),
    (lambda q: jaxq.quantize(X, block_size=2), "block_size must map an axis to a size, got 2"),
    (lambda q: jaxq.quantize(X, axis=1.0), "axis must be a Python int, got 1.0"),
    (lambda q: jaxq.dequantize(X), "q must be a QTensor, got ndarray"),
    (lambda q: jaxq.dequantize(q, jnp.int8), "dtype must be a float type"),
    (lambda q: jaxq.requantize(q, None), "out_scale must be .* got None"),
    (lambda q: jaxq.relu(X), "q must be a QTensor"),
    (lambda q: jaxq.add(q, None), "b must be an array or a number"),
    (lambda q: jaxq.add(q, q, 1.0, out_dtype="int64"), "out_dtype must be an integer type"),
    (lambda q: jaxq.add(CODES, CODES, alpha=2.0), "alpha is a float but the operands are int8 and int8"),
    (lambda q: jaxq.sub(CODES, 1, alpha=1.0), "alpha is a float"),
    (lambda q: jaxq.concatenate(q), "tensors must be a list"),
    (lambda q: jaxq.concatenate([q, X]), "got qint8, float32. Pass out_scale"),
    (lambda q: jaxq.differentiable(X), "fn must be a function"),
    (lambda q: len(jaxq.quantize(1.0, 1.0)), "0-d QTensor has no len"),
]
INDEX_ERRORS = [
    (lambda q: q[4], "index 4 is out of range for an axis of 4"),
    (lambda q: q[:, [0, -4]], "out of range for an axis of 3"),
    (lambda q: q[2**32], "out of range"),
    (lambda q: q[0, 0, 0], "Too many indices"),
    (lambda q: q[0.5], "Use integers"),
    (lambda q: q[np.ones(3, bool)], "mask of the axes' shape"),
]
CASES = [
    pytest.param(error, call, message, id=message)
    for error, cases in [(ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS), (IndexError, INDEX_ERRORS)]
    for call, message in cases
]


@pytest.mark.parametrize(("error", "call", "message"), CASES)
def test_refused(q, error, call, message):
    with pytest.raises(error, match=message):
        call(q)


def test_host_values_are_checked_under_jit_too():
    with pytest.raises(ValueError, match="scale must lie between"):
        jax.jit(lambda x: jaxq.quantize(x, -1.0))(X)


def test_the_ends_of_the_range_are_allowed():
    assert jaxq.QParams([2.0**-60, 2.0**30], [-128, 127], axis=0).scale.tolist() == [2.0**-60, 2.0**30]
