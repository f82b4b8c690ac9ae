import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.ops.test_packing import MOVES, every_op

f32 = np.float32


def weights(shape):
    rng = np.random.default_rng(0)
    return (rng.normal(size=shape) * 4.0 ** rng.integers(-3, 2, shape)).astype(f32)


def reference(w, axis, inputs, size, dtype=jaxq.qint4, bits=4):
    """Codes, multipliers and channel scales, each broadcasting against `w`."""
    shared = tuple(i for i in range(w.ndim) if i not in (axis, inputs))
    largest = np.maximum.reduceat(np.abs(w), np.arange(0, w.shape[inputs], size), inputs).max(shared, keepdims=True)
    block_scale = np.maximum(largest / f32(dtype.qmax), f32(2**-60))
    channel = np.maximum(block_scale.max(inputs, keepdims=True) / f32(2**bits), f32(2**-60))
    multiplier = oracle.spread(np.clip(np.rint(block_scale / channel), 1, 2**bits), {inputs: size}, w.shape)
    return oracle.quantize(w, multiplier * channel, 0, dtype), multiplier, channel


@pytest.mark.parametrize(
    ("shape", "axis", "inputs", "size", "dtype", "bits", "expanded"),
    [
        ((5, 8), 0, 1, 2, jaxq.qint4, 4, jaxq.qint8),
        ((7, 5), 1, 0, 3, jaxq.qint4, 12, jaxq.qint16),
        ((3, 3, 4, 5), 3, 2, 2, jaxq.qint2, 6, jaxq.qint8),
        ((5, 4, 1, 1), 0, 1, 1, jaxq.qint8, 8, jaxq.qint16),
    ],
)
@pytest.mark.one_quick_case
def test_codes_are_rounded_against_the_two_level_scale(shape, axis, inputs, size, dtype, bits, expanded):
    w = weights(shape)
    np.moveaxis(w, axis, 0)[0] = 0  # a dead channel
    codes, multiplier, channel = reference(w, axis, inputs, size, dtype, bits)
    q = jaxq.quantize_blockwise_expansion(w, axis=axis, block_size={inputs: size}, dtype=dtype, multiplier_bits=bits)
    _, scale, _, held = jax.tree.leaves(q)
    assert (held.dtype, q.nbytes) == (f"uint{8 if bits < 8 else 16}", w.size + scale.nbytes + 4 + held.nbytes)
    wide, values = jax.jit(lambda q: (jaxq.expand(jaxq.pack(q)), jaxq.dequantize(q)))(q)
    np.testing.assert_array_equal(q.int_repr, codes)
    np.testing.assert_array_equal(wide.int_repr, codes * multiplier)
    np.testing.assert_array_equal(values, oracle.dequantize(codes * multiplier, channel))
    np.testing.assert_array_equal(wide.scale, channel)
    assert wide.dtype == expanded


@pytest.mark.parametrize("bits", [4, 12])
def test_the_lowest_code_times_the_largest_multiplier_does_not_wrap(bits):
    encoding = jaxq.qnn.BlockwiseExpansion(0, [(1, 0)], 1, bits, 16, blocks_scale16=[2**bits])
    q = jaxq.qnn.from_encoding(np.array([[-8, 7]], np.int8), encoding)
    assert jaxq.expand(q).int_repr.tolist() == [[-8 * 2**bits, 7 * 2**bits]]


def test_the_two_levels_stay_apart_through_shape_ops_scan_and_vmap():
    w = weights((3, 4, 3))
    codes, multiplier, channel = reference(w, 0, 1, 2)
    layers = [reference(layer, 1, 0, 2) for layer in w]

    @jax.jit
    def run(w):
        q = jaxq.quantize_blockwise_expansion(w, axis=0, block_size={1: 2})
        moved = [jaxq.expand(move(q)) for move in MOVES]
        stacked = jax.vmap(lambda w: jaxq.pack(jaxq.quantize_blockwise_expansion(w, axis=1, block_size=2)))(w)
        scanned = jax.lax.scan(lambda _, layer: (None, jaxq.expand(layer.T).int_repr), None, stacked)[1]
        return [(wide.int_repr, jaxq.dequantize(wide)) for wide in moved], scanned

    moved, scanned = run(w)
    for move, (found, values) in zip(MOVES, moved):
        np.testing.assert_array_equal(found, move(codes * multiplier))
        np.testing.assert_array_equal(values, move(oracle.dequantize(codes * multiplier, channel)))
    np.testing.assert_array_equal(scanned, [(codes * multiplier).T for codes, multiplier, _ in layers])


@pytest.mark.slow
def test_every_op_takes_an_expansion():
    # With powers of two for scales, the same values in plain blocks leave no room for float error.
    rng = np.random.default_rng(0)
    x, codes = rng.integers(-9, 9, (2, 2, 4, 3)).astype(f32) / 4, rng.integers(-8, 8, (2, 2, 4, 3), np.int8)
    channel, multiplier = np.array([0.125, 0.25, 0.0625]), np.array([[16, 1], [2, 8], [4, 16]])
    encoding = jaxq.qnn.BlockwiseExpansion(3, [(scale, 0) for scale in channel], 2, 4, 8, multiplier.ravel())
    blocks = jaxq.QTensor(codes, multiplier.T * channel, 0, jaxq.qint4, axis=3, block_size={2: 2})
    expansion = jaxq.pack(jaxq.qnn.from_encoding(codes, encoding))
    for found, wanted in zip(*(jax.jit(every_op)(q, x) for q in (expansion, blocks))):
        np.testing.assert_array_equal(found, wanted)


def test_it_trains_straight_through():
    w, x = weights((8, 5)), weights((2, 8))
    _, multiplier, channel = reference(w, 1, 0, 2)
    grid = jaxq.quantize_blockwise_expansion(w, axis=1, block_size=2).qparams

    def loss(w, scale):
        learned = jax.tree.structure(grid).unflatten([scale, *jax.tree.leaves(grid)[1:]])
        chosen = jaxq.quantize_blockwise_expansion(w, axis=1, block_size=2)
        return jnp.sum((x @ jaxq.pack(chosen)) * (x @ jaxq.expand(jaxq.quantize(w, learned))))

    def float_loss(w, scale):
        chosen, learned = (oracle.fake_quantize(w, multiplier * s, 0, jaxq.qint4) for s in (channel, scale))
        return jnp.sum(jnp.matmul(x, chosen, precision="highest") * jnp.matmul(x, learned, precision="highest"))

    for found, wanted in zip(*(jax.jit(jax.grad(fn, (0, 1)))(w, channel) for fn in (loss, float_loss))):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_empty_in_gives_empty_out(shape):
    assert jaxq.expand(jaxq.quantize_blockwise_expansion(np.zeros(shape, f32), axis=0, block_size=2)).shape == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": jaxq.quint4}, "Use a signed type"),
        ({"multiplier_bits": 13}, "at most 16 bits"),
        ({"multiplier_bits": 0}, "1 or more"),
        ({"block_size": {}}, "must name the input-channel axis"),
        ({"block_size": {0: 2}}, "names an axis twice"),
        ({"block_size": np.int64(0)}, "at least 1"),
        ({"axis": 2}, "out of range"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.quantize_blockwise_expansion(np.ones((2, 4)), **{"axis": 0, "block_size": 2} | options)


def test_only_an_expansion_expands():
    with pytest.raises(ValueError, match="no multipliers to expand"):
        jaxq.expand(jaxq.QTensor([1], 1.0, dtype=jaxq.qint4))


def test_concatenate_joins_expansions_only_with_their_own_kind():
    w = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)
    q = jaxq.quantize_blockwise_expansion(w, axis=0, block_size=4)
    joined = jaxq.expand(jaxq.concatenate([q, q]))
    np.testing.assert_array_equal(jaxq.dequantize(joined), np.tile(jaxq.dequantize(q), (2, 1)))
    with pytest.raises(ValueError, match="expand them first"):
        jaxq.concatenate([q, jaxq.quantize(w, 0.5, 3, jaxq.qint4)])
