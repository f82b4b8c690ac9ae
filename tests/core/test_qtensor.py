"""The three types as Python objects and as pytrees."""

import copy
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxq

CODES = np.arange(15, dtype=np.uint8).reshape(5, 3)
SCALES = np.float32([[0.5, 1, 2], [4, 8, 16]])


@pytest.fixture(scope="module")
def q():
    return jaxq.QTensor(CODES, SCALES, 3, jaxq.quint4, axis=1, block_size={0: 3})


@pytest.mark.parametrize("name", ["int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int32"])
def test_ready_made_types_are_those_of_jax(name):
    qtype, info = getattr(jaxq, f"q{name}"), jnp.iinfo(name)
    assert (qtype.bits, qtype.qmin, qtype.qmax, repr(qtype)) == (info.bits, info.min, info.max, f"q{name}")
    assert jaxq.QParams(1.0, dtype=getattr(jnp, name)).dtype == qtype
    assert jaxq.QType(qtype.bits, qtype.signed, narrow=True).qmin == info.min + 1


def test_attributes(q):
    assert (q.shape, q.ndim, q.size, len(q), q.dtype, q.nbytes) == ((5, 3), 2, 15, 5, jaxq.quint4, 15 + 24 + 4)
    assert_array_equal(q.int_repr, CODES, strict=True)
    assert_array_equal(q.scale, SCALES, strict=True)
    assert_array_equal(q.zero_point, np.full((2, 3), 3, np.int32), strict=True)
    per_tensor = jaxq.QTensor(CODES, np.float16(0.5), np.uint8(3))
    assert_array_equal(per_tensor.scale, np.float32(0.5), strict=True)
    assert_array_equal(per_tensor.zero_point, np.int32(3), strict=True)


def test_its_grid_stands_for_type_and_granularity(q):
    chex.assert_trees_all_equal(jaxq.quantize(jaxq.dequantize(q), q.qparams), q, jaxq.QTensor(CODES, q.qparams))


def test_immutable(q):
    for name in "int_repr", "scale", "zero_point", "dtype", "new":
        with pytest.raises(AttributeError):
            setattr(q, name, 1)
    with pytest.raises(TypeError):
        q[0] = 1


def test_host_arrays_are_copied():
    def aligned(dtype):  # JAX shares the memory of aligned arrays
        raw = np.zeros(4096 + 64, np.uint8)
        array = raw[-raw.ctypes.data % 64 :][:4096].view(dtype)
        array[:] = 1
        return array

    codes, scale = aligned(np.int8), aligned(np.float32)
    tensor, grid = jax.block_until_ready((jaxq.QTensor(codes, 1.0), jaxq.QParams(scale, axis=0)))
    codes[:] = scale[:] = 2
    assert_array_equal(tensor.int_repr, 1)
    assert_array_equal(grid.scale, 1)


def test_pickle_and_copy(q):
    for original in q, q.qparams, jaxq.differentiable(jaxq.relu)(q):
        for twin in pickle.loads(pickle.dumps(original)), copy.deepcopy(original):
            chex.assert_trees_all_equal(twin, original)
    assert pickle.loads(pickle.dumps(q.dtype)) == q.dtype


def test_the_pytree_is_three_named_arrays(q):
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)]
    assert paths == [".int_repr", ".scale", ".zero_point"]


@pytest.mark.parametrize(
    "filler", [None, object(), "text", jax.sharding.PartitionSpec()], ids=lambda x: type(x).__name__
)
def test_rebuilding_checks_nothing(q, filler):
    for tree in q, q.qparams:
        filled = jax.tree.map(lambda _: filler, tree)
        assert jax.tree.leaves(filled, is_leaf=lambda x: x is filler) == [filler] * len(jax.tree.leaves(tree))
        assert "quint4" in repr(filled)


def test_repr(q):
    head = "QTensor(quint4[5, 3], per channel on axis 1, blocks of 3 on axis 0"
    assert repr(q) == f"{head}, scale=0.5..16, zero_point=3, int_repr=\n{CODES})"
    assert repr(jax.eval_shape(lambda: q)).startswith(head)
    seen = []
    jax.eval_shape(lambda traced: seen.extend([repr(traced), repr(q)]), q)
    assert seen == [f"{head}, scale=float32[2, 3], zero_point=int32[1, 1])", repr(q)]
    large = repr(jaxq.QTensor(np.zeros((9, 9, 9, 99), np.int16), 1.0)).splitlines()
    assert len(large) <= 24 and max(map(len, large)) <= 100


@pytest.mark.parametrize(
    "use",
    [
        *(jnp.sin, jnp.asarray, jnp.sum, jnp.mean, jax.nn.relu, np.asarray, np.sin, np.sum, float, bool),
        lambda q: jnp.array([q, q]),
        lambda q: jnp.concatenate([q, q]),
        lambda q: jnp.where(True, q, 0),
        lambda q: jnp.add(q, 1),
        lambda q: q == 0,
        lambda q: q == q,
        lambda q: q != q,
        lambda q: q == [0, 0, 0],
        lambda q: np.zeros(3) != q,
        lambda q: q > 0,
        lambda q: 0 in q,
    ],
)
def test_never_dequantized_silently(q, use):
    with pytest.raises(TypeError):
        use(q)


def test_traced_codes_saturate():
    q = jax.jit(lambda codes: jaxq.QTensor(codes, 1.0, dtype=jaxq.qint4))(np.int32([-300, 5, 264]))
    assert_array_equal(q.int_repr, np.int8([-8, 5, 7]), strict=True)
