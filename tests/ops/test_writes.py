"""`q.at[index].set` and `dynamic_update_slice`, against a write to every value of a NumPy array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxq
from jaxq import QuantizationWarning, qint2, qint4, qint8, quint4, quint8
from tests import oracle
from tests.kernels.operands import floats, tensor

SHAPE = 3, 7, 10
GRIDS = {
    "tokens": {"dtype": quint8, "axis": (0, 1)},
    "tensor": {"dtype": quint8},
    "packed blocks": {"dtype": quint4, "axis": (0, 1), "block_size": {2: 4}, "packed": True},
    "blocks of tokens": {"dtype": quint4, "axis": 2, "block_size": {1: 3}, "packed": True},
    "flattened bytes": {"dtype": jaxq.quint2, "axis": 1, "packed": True},
}
INDICES = [
    np.s_[:, 2],
    np.s_[1, 3:, 3:9],
    np.s_[:, [6, 0, 2, 1, -1]],
    np.s_[...],
    np.s_[[0, 2, 2], ::-2, [9, 8, 9]],
    np.s_[None, ..., np.arange(10) % 3 > 0],
    np.s_[:, :0],
]


def expected_write(q, grid, index, values):
    """The codes, and each value's scale and zero point. Unsigned min-max is affine."""
    sizes = dict.fromkeys(np.atleast_1d(grid.get("axis", ())).tolist(), 1) | grid.get("block_size", {})
    group = sum(index // sizes[axis] * 100**axis for axis, index in enumerate(np.indices(q.shape)) if axis in sizes)
    group = np.broadcast_to(group, q.shape)
    scale, zero_point = (
        np.broadcast_to(oracle.spread(leaf, grid.get("block_size"), q.shape), q.shape).copy()
        for leaf in (q.scale, q.zero_point)
    )
    written, new = np.zeros(q.shape, bool), np.zeros(q.shape, np.float32)
    written[index], new[index] = True, values
    for members in (group == number for number in np.unique(group)):
        if written[members].all():
            scale[members], zero_point[members] = oracle.minmax(new[members], q.dtype, symmetric=False)
    return np.where(written, oracle.quantize(new, scale, zero_point, q.dtype), q.int_repr), scale, zero_point


def assert_written(found, q, grid, index, values):
    codes, scale, zero_point = expected_write(q, grid, index, values)
    assert jax.tree.structure(found) == jax.tree.structure(q)
    assert_array_equal(found.int_repr, codes)
    assert_array_equal(jaxq.dequantize(found), oracle.dequantize(codes, scale, zero_point))


def some_are_quick(cases):
    pairs = [(i, j, grid, case) for i, grid in enumerate(GRIDS) for j, case in enumerate(cases)]
    return [pytest.param(g, c, id=f"{g}-{j}", marks=() if i == j else pytest.mark.slow) for i, j, g, c in pairs]


@pytest.mark.parametrize("name, index", some_are_quick(INDICES))
@pytest.mark.one_quick_case
def test_set_equals_numpy(name, index):
    q, _ = tensor(0, SHAPE, **GRIDS[name])
    values, _ = floats(1, np.empty(SHAPE)[index].shape)
    assert_written(q.at[index].set(values), q, GRIDS[name], index, values)


@pytest.mark.parametrize("name, shape", some_are_quick([(3, 4, 10), (2, 7, 5)]))
@pytest.mark.one_quick_case
def test_dynamic_update_slice_clamps_its_traced_start(name, shape):
    (q, _), (values, _), write = tensor(0, SHAPE, **GRIDS[name]), floats(1, shape), jax.jit(jaxq.dynamic_update_slice)
    for starts in (0, 0, 0), (1, 2, 3), (9, 9, 9), (-1, -5, -6):
        first = np.clip(np.where(np.less(starts, 0), np.add(starts, SHAPE), starts), 0, np.subtract(SHAPE, shape))
        index = tuple(map(slice, first, first + shape))
        assert_written(write(q, values, jnp.array(starts)), q, GRIDS[name], index, values)


def test_values_broadcast_and_a_traced_index_out_of_range_is_dropped():
    q, _ = tensor(0, SHAPE, **GRIDS["packed blocks"])
    found = jax.jit(lambda q, at: q.at[:, at].set(1.5))(q, jnp.array([7, -2, -8, 100]))
    assert_written(found, q, GRIDS["packed blocks"], np.s_[:, 5], 1.5)


@pytest.mark.parametrize("dtype, symmetric", [(qint8, True), (qint4, False), (quint8, True), (quint4, False)])
@pytest.mark.one_quick_case
def test_a_cache_of_zeros_ends_as_if_it_were_quantized_whole(dtype, symmetric):
    x, _ = floats(0, (5, 8))

    def quantized(x):
        return jaxq.pack(jaxq.quantize(x, jaxq.choose_qparams(x, dtype, symmetric=symmetric, axis=0)))

    cache, _ = jax.lax.scan(lambda q, i: (q.at[i].set(jnp.array(x)[i]), None), quantized(0 * x), jnp.arange(5))
    scale, zero_point = oracle.minmax(x, dtype, symmetric, 1)
    assert_array_equal(cache.scale, scale)
    assert_array_equal(cache.int_repr, oracle.quantize(x, scale, zero_point, dtype))


def test_a_shared_zero_point_stays_and_the_scale_covers_both_sides():
    q = jaxq.QTensor(np.uint8([[1, 2], [3, 4]]), [1.0, 1.0], 5, axis=0).at[1].set(np.float32([-10, 50]))
    assert q.zero_point.ravel().tolist() == [5, 5]
    assert jaxq.dequantize(q).tolist() == [[-4, -3], [-10, 50]]


@pytest.mark.parametrize("dtype", [quint4, jaxq.qint32], ids=str)
def test_a_tensor_brings_its_own_grid(dtype):
    q = jaxq.pack(jaxq.QTensor(np.ones((3, 4), int), [1.0] * 3, [2] * 3, dtype, axis=0))
    codes = np.array([[dtype.qmax - 2, 0, 1, 3]] * 2)
    found = q.at[1:].set(jaxq.QTensor(codes, 0.3, 7, dtype))
    assert_array_equal(found.int_repr, [[1] * 4, *codes])
    assert_array_equal(found.scale.ravel(), np.float32([1, 0.3, 0.3]))
    assert found.zero_point.ravel().tolist() == [2, 7, 7]


@pytest.mark.parametrize("options", [{"dtype": qint2}, {"dtype": quint8, "axis": 1}])
def test_a_tensor_whose_grid_does_not_fit_counts_as_its_values(options):
    (q, _), (update, values) = tensor(0, SHAPE, **GRIDS["tokens"]), tensor(1, (3, 10), exact=True, **options)
    assert_written(q.at[:, 2].set(update), q, GRIDS["tokens"], np.s_[:, 2], values)


def test_a_blockwise_expansion_keeps_its_two_levels():
    (x, _), (row, _) = floats(0, (3, 16)), floats(1, 16)
    q = jaxq.quantize_blockwise_expansion(x, axis=0, block_size=4)
    x[1] = 5 * row
    whole = jaxq.quantize_blockwise_expansion(x, axis=0, block_size=4)
    jax.tree.map(assert_array_equal, q.at[1].set(5 * row), whole)
    found = q.at[0, 4:8].set(x[0, 4:8] / 4)
    assert found.scale[0, 1] < q.scale[0, 1] / 2
    assert_allclose(jaxq.dequantize(found)[0, 4:8], x[0, 4:8] / 4, atol=found.scale[0, 1])
    assert_array_equal(*(np.delete(jaxq.dequantize(t), range(4, 8)) for t in (found, q)))


@pytest.mark.parametrize("name", ["tokens", "packed blocks", "blocks of tokens"])
@pytest.mark.parametrize(
    "write", [lambda q, x, i: q.at[:, i].set(x[:, 0]), lambda q, x, i: jaxq.dynamic_update_slice(q, x, (0, i, 0))]
)
@pytest.mark.one_quick_case
def test_with_donation_nothing_of_the_tensors_size_is_made(name, write):
    q, _ = tensor(0, (2, 6000, 32), **GRIDS[name])
    memory = jax.jit(write, donate_argnums=0).lower(q, np.ones((2, 1, 32), np.float32), 5).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= q.nbytes
    assert memory.temp_size_in_bytes < 4096


@pytest.mark.slow
def test_looking_for_zeros_under_one_scale_makes_nothing_of_the_tensors_size():
    q, row = jaxq.quantize(np.zeros((6000, 16)), dtype=quint8), np.float32(np.arange(16) - 5)
    write = jax.jit(lambda q, i: q.at[i].set(row), donate_argnums=0).lower(q, 5).compile()
    assert write.memory_analysis().temp_size_in_bytes < q.nbytes / 10
    assert_allclose(jaxq.dequantize(write(q, 5)), np.eye(6000, 1, -5) * row, atol=1e-5)


def test_gradients_are_those_of_fake_quantization():
    (x, _), (rows, _), (weights, _) = floats(0, (4, 6)), floats(1, (3, 6)), floats(2, (4, 6))

    def loss(x, rows, scale):
        def step(q, pair):
            return q.at[pair[0]].set(pair[1]).at[pair[0] + 1, :2].set(3 * pair[1][:2]), None

        q, _ = jax.lax.scan(step, jaxq.quantize(x, scale, dtype=qint4, axis=0), (jnp.array([0, 2]), rows[:2]))
        return (jaxq.dequantize(q) * weights).sum()

    def in_float(x, rows, scale):
        y = oracle.fake_quantize(x, scale[:, None], 0, qint4)
        for i, row in zip([0, 2], rows):
            y = y.at[i].set(oracle.fake_quantize(row, jax.lax.stop_gradient(abs(row).max() / 7), 0, qint4))
            y = y.at[i + 1, :2].set(oracle.fake_quantize(3 * row[:2], scale[i + 1], 0, qint4))
        return (y * weights).sum()

    arguments = x, rows, jnp.array([0.1, 0.2, 0.3, 0.25])
    found, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(*arguments) for f in (jaxq.differentiable(loss), in_float))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), found, expected)


def test_each_example_writes_at_its_own_position_under_vmap():
    (q, _), (x, _), at = tensor(0, SHAPE, **GRIDS["packed blocks"]), floats(1, (3, 10)), np.array([4, 0, 6])
    found = jax.vmap(lambda q, x, i: q.at[i].set(x))(jaxq.batched(q), x, at)
    assert_written(found, q, GRIDS["packed blocks"], (np.arange(3), at), x)


@pytest.mark.slow
def test_a_write_keeps_an_explicit_sharding():
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("x",))
    (q, _), (x, _) = tensor(0, (4, 7, 10), **GRIDS["packed blocks"]), floats(1, (4, 10))
    with jax.set_mesh(mesh):
        found = jax.jit(lambda q, i: q.at[:, i].set(x))(jaxq.shard(q, mesh, jax.P("x")), 3)
    assert all(leaf.sharding.spec[0] == "x" for leaf in jax.tree.leaves(found))
    assert_written(jax.device_get(found), q, GRIDS["packed blocks"], np.s_[:, 3], x)


@pytest.mark.slow
def test_a_cache_inside_a_prepared_model():
    def step(w, cache, x, position):
        cache = cache.at[position].set(x @ w)
        return cache @ x, cache

    (w, _), (xs, _), cache = floats(0, (8, 8)), floats(1, (3, 8)), jaxq.quantize(np.zeros((3, 8)), axis=0)
    plan = jaxq.prepare(step, w, cache, xs[0], jnp.int32(0), recipe=jaxq.Recipe(activations=None))
    qstate = plan.calibrate(w)
    qmodel = plan.convert(w, qstate)
    for position, x in enumerate(xs):
        scores, cache = plan.infer(qmodel, cache, x, jnp.int32(position))
    assert len(jax.tree.leaves(cache)) == 3
    assert_allclose(scores, xs @ w @ x, atol=0.15)
    gradient = jax.grad(lambda w: plan.apply(w, qstate, cache, x, jnp.int32(0))[0].sum())(w)
    assert_allclose(gradient, np.outer(x, x), atol=1e-5)


def quantized(x, packed=False, **grid):
    q = jaxq.quantize(x, **grid)
    return jaxq.pack(q) if packed else q


BLANK_GRIDS = GRIDS | {
    "heads": {"dtype": qint8, "axis": 1},
    "half-precision scales": {"dtype": quint8, "axis": 2, "scale_dtype": jnp.float16},
    "float8": {"dtype": jnp.float8_e4m3fn, "axis": 0},
    "mx": {"dtype": jnp.float4_e2m1fn, "axis": (0, 2), "block_size": {1: 4}, "scale_dtype": jnp.float8_e8m0fnu},
}
PARTS = np.s_[1, 2:5, 3:6], np.s_[[0, 2], [6, 1]]


@pytest.mark.parametrize(
    "name, index",
    [
        pytest.param(name, PARTS[i % 2], id=name, marks=() if name == "blocks of tokens" else pytest.mark.slow)
        for i, name in enumerate(BLANK_GRIDS, 1)
    ],
)
def test_the_first_write_to_zeros_gives_what_quantizing_the_result_would(name, index):
    x = np.zeros(SHAPE, np.float32)
    empty = quantized(x.copy(), **BLANK_GRIDS[name])
    x[index], _ = floats(1, x[index].shape)
    found = jax.jit(lambda q, values: q.at[index].set(values))(empty, x[index])
    jax.tree.map(assert_array_equal, found, quantized(x, **BLANK_GRIDS[name]))


def test_only_a_group_of_zeros_on_the_least_scale_takes_a_new_grid():
    write = jax.jit(lambda q, at, value: q.at[at].set(value))
    codes = np.int8([[0, 0, 0], [0, 0, 1]])
    first = write(jaxq.QTensor(codes, [2.0**-60, 0.5, 2.0**-60], axis=1), 0, 127.0)
    assert jaxq.dequantize(first).tolist() == [[127, 63.5, 127 * 2.0**-60], [0, 0, 2.0**-60]]
    assert jaxq.dequantize(write(first, 1, 2.25))[:, 0].tolist() == [127, 2]


@pytest.mark.slow
def test_an_nvfp4_cache_has_room_for_tokens_far_from_the_first():
    x = floats(0, (4, 32))[0] * np.float32([[1], [20], [0.02], [3]])
    nvfp4 = {"dtype": jnp.float4_e2m1fn, "axis": 0, "block_size": {1: 16}, "scale_dtype": jnp.float8_e4m3fn}
    cache, _ = jax.lax.scan(
        lambda q, row: (q.at[row[0]].set(row[1]), None), quantized(0 * x, **nvfp4), (np.arange(4), x)
    )
    # Four bits leave about 20 dB, in every token.
    assert (10 * np.log10((x**2).sum(1) / ((jaxq.dequantize(cache) - x) ** 2).sum(1)) > 17).all()


@pytest.mark.slow
def test_a_blockwise_expansion_of_zeros_takes_both_levels_from_the_first_writes():
    empty, write = (
        jaxq.quantize_blockwise_expansion(np.zeros((2, 8)), axis=0, block_size=4),
        jax.jit(jaxq.dynamic_update_slice),
    )
    found = write(write(empty, np.float32([[14]]), (1, 0)), np.float32([[-3.5]]), (1, 5))
    assert jaxq.dequantize(found).tolist() == [[0] * 8, [14, 0, 0, 0, 0, -3.5, 0, 0]]


@pytest.mark.slow
def test_the_first_write_under_grad_vmap_and_shard_map():
    x, mesh = np.float32([[1, -2], [30, 5]]), jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))

    def first_row(x):
        return jaxq.dequantize(jaxq.quantize(np.zeros((3, 2)), dtype=quint8).at[0].set(x.ravel()))

    wanted = np.pad(x[:, None], [(0, 0), (0, 2), (0, 0)])
    assert_allclose(jax.vmap(first_row)(x), wanted, atol=0.06)
    sharded = jax.shard_map(first_row, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert_allclose(jax.jit(sharded)(x), wanted.reshape(6, 2), atol=0.06)
    assert jax.grad(lambda x: first_row(x).sum())(x[0]).tolist() == [1, 1]

    calibrated = jaxq.quantize(np.zeros((3, 2)), 0.5)  # its scale stays the same on every device
    specs = jaxq.partition_specs(calibrated, mesh, jax.P(None, "x"))
    write = jax.shard_map(lambda q, x: q.at[0].set(x), mesh=mesh, in_specs=(specs, jax.P("x")), out_specs=specs)
    assert_array_equal(jaxq.dequantize(jax.jit(write)(calibrated, x[0])), wanted[0])


@pytest.mark.slow
def test_values_that_their_grid_would_lose_get_a_warning_whose_advice_works():
    zeros = np.zeros((2, 3))
    for q in jaxq.quantize(zeros + 1e-17), jaxq.quantize(zeros, np.ones(2), 0, quint8, axis=0):
        with pytest.warns(QuantizationWarning, match=r"lost.*jaxq.quantize\(zeros, axis=0\)"):
            q.at[1].set(-2.0)
    assert_allclose(jaxq.dequantize(jaxq.quantize(zeros, axis=0).at[1].set(-2.0))[1], -2)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda q: q.at[3].set(1), IndexError, "out of range"),
        (lambda q: q.at[0].set(np.ones(3)), ValueError, r"shape \(3,\) do not broadcast to the shape \(7, 10\)"),
        (lambda q: q.at[0].set("one"), TypeError, "values must be an array"),
        (lambda q: q.at[0].add(1), AttributeError, r"Read with q\[index\]"),
        (lambda q: q.at[0][1].set(1), TypeError, r"q.at\[i, j\]"),
        (lambda q: jaxq.dynamic_update_slice(q, np.ones((7, 10)), (0, 0, 0)), ValueError, "as many axes"),
        (lambda q: jaxq.dynamic_update_slice(q, np.ones((1, 8, 1)), (0, 0, 0)), ValueError, "none longer"),
        (lambda q: jaxq.dynamic_update_slice(q, q, (0, 0)), TypeError, "3 integers"),
        (lambda q: jaxq.dynamic_update_slice(q, q, (0, 0.5, 0)), TypeError, "3 integers"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(tensor(0, SHAPE)[0])
