"""The places where a gradient through integers could be lost without a word."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxq
from tests import oracle

X = np.float32([[0.3, -0.9, 40], [1.1, 0.05, -70], [2, 0.7, -0.1], [0.4, 3.3, 9]])
SCALE = np.float32(0.23)
LOST = r"Wrap the loss: jax.grad\(jaxq.differentiable\(loss\)\)"


def ours(x, scale):
    return jaxq.dequantize(jaxq.quantize(x, scale))


def theirs(x, scale):
    return oracle.fake_quantize(x, scale, 0, jaxq.qint8)


def assert_same_gradients(loss, float_loss, *args):
    found, wanted = (jax.jit(jax.grad(f, range(len(args))))(*args) for f in (loss, float_loss))
    chex.assert_trees_all_close(found, wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("in_axes", "scale"), [((0, None), SCALE), ((None, 0), np.float32([0.23, 0.41]))])
@pytest.mark.one_quick_case
def test_grad_of_vmap_over_the_data_or_only_the_scale(in_axes, scale):
    def loss(f):
        return lambda *args: (f(*args) ** 2).sum()

    def crossing(*args):
        return jaxq.dequantize(jax.vmap(jaxq.quantize, in_axes)(*args))

    assert_same_gradients(loss(jax.vmap(ours, in_axes)), loss(jax.vmap(theirs, in_axes)), X, scale)
    assert_same_gradients(jaxq.differentiable(loss(crossing)), loss(jax.vmap(theirs, in_axes)), X, scale)
    for argnum in 0, 1:
        with pytest.raises(TypeError, match=LOST):
            jax.eval_shape(jax.grad(loss(crossing), argnum), X, scale)


def test_second_derivatives():
    def penalty(f):
        def of_gradients(x, scale):
            to_x, to_scale = jax.grad(lambda *args: (f(*args) ** 3).sum(), (0, 1))(x, scale)
            return (to_x**2).sum() + to_scale

        return of_gradients

    assert_same_gradients(penalty(ours), penalty(theirs), X[:, :2], SCALE)


def test_an_outer_gradient_is_guarded_too():
    def inner(w, x):
        return (jaxq.dequantize(jax.jit(jaxq.quantize)(x, SCALE)) * w).sum()

    with pytest.raises(TypeError, match=LOST):
        jax.eval_shape(jax.grad(lambda x: jax.grad(inner)(1.0, x)), X)


@pytest.mark.parametrize("specs", [(P("rows"), P()), (P(), P("rows"))], ids=["data", "scale"])
def test_shard_map_sums_the_gradient_of_what_is_shared(specs):
    mesh = jax.sharding.Mesh(jax.devices()[: 2 if jax.device_count() > 1 else 1], "rows")

    def loss(f):
        each = jax.shard_map(lambda x, s: f(x, s[0]) ** 2, mesh=mesh, in_specs=specs, out_specs=P("rows"))
        return lambda *args: each(*args).sum()

    assert_same_gradients(loss(ours), loss(theirs), X, np.float32([0.23, 0.41]))


def test_a_tensor_that_leaves_as_aux_output_is_frozen():
    @jaxq.differentiable
    def loss(x, state):
        q = jaxq.add(state, x, SCALE)
        return (jaxq.dequantize(q) ** 2).sum(), q

    x, step = X[:, :2], jax.grad(loss, has_aux=True)
    start = jaxq.quantize(np.zeros_like(x), SCALE)

    def twice(x):
        gradient, state = step(x, step(x, start)[1])
        assert len(jax.tree.leaves(state)) == 3
        return gradient

    for run in twice, jax.jit(twice):
        chex.assert_trees_all_close(run(x), 2 * theirs(theirs(x, SCALE) + x, SCALE), rtol=1e-6)


def test_a_tensor_that_leaves_differentiable_is_still_guarded():
    def loss(x, then):
        return jaxq.dequantize(then(jaxq.differentiable(jaxq.quantize)(x, SCALE))).sum()

    assert_same_gradients(lambda x: loss(x, jaxq.relu), lambda x: jax.nn.relu(theirs(x, SCALE)).sum(), X)
    with pytest.raises(TypeError, match=LOST):
        jax.eval_shape(jax.grad(lambda x: loss(x, jax.jit(jaxq.relu))), X)


def test_state_from_outside_a_trace_takes_a_new_scale():
    state = jaxq.differentiable(jaxq.quantize)(X, SCALE)
    gradient = jax.jit(jax.grad(lambda q: jaxq.dequantize(q).sum(), allow_int=True))(state)
    assert jax.tree.leaves(gradient)[1] == oracle.quantize(X, SCALE, 0, jaxq.qint8).sum()


def test_one_jitted_function_serves_inside_and_outside_differentiable():
    quantize = jax.jit(jaxq.quantize)

    def loss(x):
        return jaxq.dequantize(quantize(x, SCALE)).sum()

    for _ in range(2):
        assert [leaf.dtype for leaf in jax.tree.leaves(quantize(X, SCALE))] == [jnp.int8, jnp.float32, jnp.int32]
        assert_array_equal(jax.grad(jaxq.differentiable(loss))(X), np.abs(X) < 29)
        with pytest.raises(TypeError, match=LOST):
            jax.grad(loss)(X)


@pytest.mark.parametrize(
    "use",
    [
        jaxq.dequantize,
        lambda q: q + 1,
        lambda q: jaxq.dequantize(jaxq.add(q, q, 0.5)),
        lambda q: jaxq.dequantize(jaxq.relu(q)),
        lambda q: jaxq.dequantize(jaxq.live(q)),
        lambda q: jaxq.dequantize(q[1:].T.reshape(-1)),
        lambda q: jaxq.dequantize(jaxq.concatenate([q, q])),
        lambda q: jaxq.dequantize(q[:0].reshape(0, 5)) + 0 * jaxq.dequantize(q).sum(),
    ],
)
@pytest.mark.parametrize("cross", [jax.jit(lambda q: q), lambda q: jax.tree.map(lambda x: x, q)], ids=["jit", "map"])
def test_no_op_hides_a_lost_grad_carrier(use, cross):
    with pytest.raises(TypeError, match=LOST):
        jax.eval_shape(jax.grad(lambda x: use(cross(jaxq.quantize(x, SCALE))).sum()), X)


def test_tensors_off_the_gradients_path_cross_freely():
    def loss(w, x):
        frozen = jax.jit(jaxq.relu)(jaxq.quantize(x, 1.0))
        stopped = lax.stop_gradient(jaxq.quantize(w, 1.0))
        return (frozen * w + frozen.int_repr + stopped.int_repr + jaxq.dequantize(stopped)).sum()

    assert_array_equal(jax.jit(jax.grad(loss))(X, X), np.maximum(np.rint(X), 0))


@pytest.mark.parametrize("argnum", [0, 1])
@pytest.mark.parametrize("wrap", [lambda f: f, jaxq.differentiable, jax.jit], ids=["plain", "differentiable", "jit"])
@pytest.mark.parametrize("quantize", [jaxq.quantize, jax.jit(jaxq.quantize)], ids=["direct", "crossed"])
def test_dequantizing_by_hand_is_refused(quantize, wrap, argnum):
    def loss(x, scale):
        q = quantize(x, scale)
        return (q.int_repr * q.scale).sum()

    with pytest.raises(TypeError, match=r"int_repr .* Use jaxq.dequantize"):
        jax.eval_shape(jax.grad(wrap(loss), argnum), X, SCALE)


@pytest.mark.parametrize("control", ["scan", "cond"])
def test_a_frozen_tensor_beside_a_trained_one_needs_live(control):
    codes = np.ones(X.shape, np.int8)

    def loss(x, scale, live=jaxq.live):
        start = live(jaxq.QTensor(codes, scale))
        if control == "scan":
            return jaxq.dequantize(lax.scan(lambda q, _: (jaxq.add(q, x, scale), None), start, length=2)[0]).sum()
        return jaxq.dequantize(lax.cond(scale > 0, lambda: start, lambda: jaxq.quantize(x, scale))).sum()

    def float_loss(x, scale):
        start = codes * scale
        return (theirs(theirs(start + x, scale) + x, scale) if control == "scan" else start).sum()

    assert_same_gradients(jaxq.differentiable(loss), float_loss, X, SCALE)
    with pytest.raises(TypeError, match="UseJaxqLiveOnFrozenTensors"):
        jax.eval_shape(jax.grad(jaxq.differentiable(lambda x: loss(x, SCALE, lambda q: q))), X)


def test_a_grid_is_a_parameter():
    def loss(grid):
        q = jaxq.quantize(X, grid)
        return (q + jaxq.quantize(-X, q.qparams) * 0.5).sum()

    def float_loss(scale, zero_point):
        second = oracle.fake_quantize(-X, scale, lax.stop_gradient(zero_point), jaxq.qint8)
        return (oracle.fake_quantize(X, scale, zero_point, jaxq.qint8) + second * 0.5).sum()

    found = jax.jit(jax.grad(loss))(jaxq.QParams(SCALE, 2.0))
    wanted = jax.jit(jax.grad(float_loss, (0, 1)))(SCALE, 2.0)
    chex.assert_trees_all_close((found.scale, found.zero_point), wanted, rtol=1e-5)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_its_gradient(duplicate):
    gradient = jax.jit(jax.grad(lambda x: jaxq.dequantize(duplicate(jaxq.quantize(x, SCALE))).sum()))
    assert_array_equal(gradient(X), np.abs(X) < 29)


def test_forward_mode_is_refused():
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: ours(x, SCALE), (X,), (X,))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_users_custom_vjp_passes_the_gradient_on(transform):
    hook = jax.custom_vjp(lambda q: q)
    hook.defvjp(lambda q: (q, None), lambda _, grad: (grad,))

    def loss(x):
        return jaxq.dequantize(hook(jaxq.quantize(x, 0.5))).sum() + x.sum()

    assert_array_equal(transform(jax.grad(jaxq.differentiable(loss)))(np.float32([1, 2, 99])), [2, 2, 1])
