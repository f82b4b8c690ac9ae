import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxq
from jaxq import qint4, quint8
from tests.kernels.operands import assert_sums_close, floats, tensor

pytestmark = pytest.mark.slow

KINDS = [AxisType.Auto, AxisType.Explicit]


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[:4])


def place(mesh, x, spec):
    return jaxq.shard(x, mesh, spec) if isinstance(x, jaxq.QTensor) else jax.device_put(x, NamedSharding(mesh, spec))


def test_scales_follow_the_data():
    q, values = tensor(0, (128, 8), qint4, axis=1, block_size={0: 32}, packed=True, exact=True)
    placed = jaxq.shard(q, make_mesh(AxisType.Auto), P("data", "model"))
    assert [leaf.addressable_shards[0].data.size * 4 for leaf in jax.tree.leaves(placed)] == [512, 32, 32]
    np.testing.assert_array_equal(jaxq.dequantize(placed), values)


@pytest.mark.parametrize("spec", [P("data"), P(None, "data"), P("rows"), P(None, None, None)])
def test_a_split_that_does_not_fit_is_refused(spec):
    with pytest.raises(ValueError, match=r"Cannot split|does not fit"):
        jaxq.shard(tensor(0, (96, 3), block_size={0: 32})[0], make_mesh(AxisType.Auto), spec)


def test_a_plain_spec_that_cuts_a_block_is_refused():
    mesh, (q, values) = make_mesh(AxisType.Auto), tensor(0, (120, 4), axis=1, block_size={0: 32})
    q = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (max(len(leaf), 4), 4)), q)
    specs = {"mesh": mesh, "in_specs": P("data"), "out_specs": P("data")}
    with pytest.raises(ValueError, match="partition_specs"):
        jax.shard_map(jaxq.dequantize, **specs)(q)
    joined = jax.shard_map(lambda x: jaxq.quantize(x, dtype=quint8, axis=1, block_size={0: 32}), **specs)(
        np.float32(values)
    )
    with pytest.raises(ValueError, match="partition_specs"):
        jaxq.dequantize(joined)


@pytest.mark.parametrize("kind", KINDS)
def test_shard_map_returns_a_qtensor_outside_jit(kind):
    mesh, (q, values) = make_mesh(kind), tensor(0, (8, 4), exact=True)
    specs = jaxq.partition_specs(q, mesh, P("data"))
    result = jax.shard_map(jaxq.relu, mesh=mesh, in_specs=(specs,), out_specs=specs)(jaxq.shard(q, mesh, P("data")))
    np.testing.assert_array_equal(jaxq.dequantize(result), np.maximum(values, 0))


@pytest.mark.parametrize("kind", KINDS)
def test_elementwise_ops_add_no_collective(kind):
    def chain(a, b, x):
        total = jaxq.leaky_relu(jaxq.relu6(jaxq.add(jaxq.relu(a), b, 0.05, 3)))
        return jaxq.mul(total, jaxq.quantize(x, b.qparams), 0.1)

    a, b = tensor(0, (8, 64), quint8, axis=0), tensor(1, (8, 64), qint4, axis=0, block_size={1: 16}, packed=True)
    args, mesh = (a[0], b[0], floats(2, (8, 64))[0]), make_mesh(kind)
    expected = jax.jit(chain)(*args)
    with jax.set_mesh(mesh):
        placed = [place(mesh, x, P("data", "model")) for x in args]
        compiled = jax.jit(chain).lower(*placed).compile()
        np.testing.assert_array_equal(compiled(*placed).int_repr, expected.int_repr)
    assert not re.search("all-reduce|all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("specs", [(P("data"), P(None, "model")), (P("data", "model"), P("model"))])
def test_products(implementation, kind, specs):
    (a, _), (x, x_values), mesh = tensor(0, (8, 512), quint8, axis=0), floats(1, (8, 512)), make_mesh(kind)
    w, _ = tensor(2, (512, 256), axis=1)
    blocked, blocked_values = tensor(3, (512, 256), qint4, axis=1, block_size={0: 32}, packed=True)
    np.testing.assert_array_equal(place(mesh, a, specs[0]) @ place(mesh, w, specs[1]), a @ w)
    found = place(mesh, x, specs[0]) @ place(mesh, blocked, specs[1])
    assert_sums_close(found, "mk,kn->mn", x_values, blocked_values)


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_data_parallel_model_gathers_nothing(kind):
    kernel, dense, mesh = tensor(0, (3, 64, 8))[0], tensor(1, (4096, 32), axis=1)[0], make_mesh(kind)

    def convolve(images):
        return jaxq.conv(jaxq.quantize(images, 0.02), kernel, 1.0).reshape(len(images), -1)

    def model(images):
        return convolve(images) @ dense, jax.vmap(lambda image: convolve(image[None])[0] @ dense)(images)

    images = floats(2, (64, 512, 64))[0]
    expected = jax.jit(model)(images)[0]
    with jax.set_mesh(mesh):
        images = place(mesh, images, P("data"))
        compiled = jax.jit(model).lower(images).compile()
        for found in compiled(images):
            np.testing.assert_array_equal(found, expected)
    assert not re.search(r"[su]8\[.* all-gather", compiled.as_text())


def test_a_percentile_on_an_explicit_mesh():
    x, mesh = floats(0, (8, 64))[0], make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        grid = jaxq.choose_qparams(place(mesh, x, P("data", "model")), axis=0, method="percentile", percentile=90)
    np.testing.assert_allclose(grid.scale, np.percentile(abs(x), 90, axis=1, keepdims=True) / 127, rtol=1e-5)


def test_shape_ops_on_an_explicit_mesh():
    (a, a_values), (b, b_values) = tensor(0, (4, 6), exact=True), tensor(1, (4, 6), axis=0, exact=True)
    mesh, ids = make_mesh(AxisType.Explicit), np.array([3, 0])

    def moved(a, b, ids):
        results = jax.vmap(jaxq.relu)(jaxq.batched(a)), jaxq.concatenate([a, b], 1), b.T, b.reshape(4, 2, 3), b[:, 1]
        return list(map(jaxq.dequantize, (*results, b[ids])))

    with jax.set_mesh(mesh):
        found = jax.jit(moved)(place(mesh, a, P("data")), place(mesh, b, P("data")), place(mesh, ids, P("model")))
    joined = np.concatenate([a_values, b_values], 1)
    expected = a_values.clip(0), joined, b_values.T, b_values.reshape(4, 2, 3), b_values[:, 1], b_values[ids]
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y)


def network_loss(params, images):
    def weights(name):
        return jaxq.pack(jaxq.quantize(params[name], dtype=qint4, axis=-1))

    x = jaxq.quantize(images, params["scale"])
    x = jaxq.conv(x, weights("kernel"), params["scale"] * 4, activation=jax.nn.relu)
    x = jaxq.mean(jaxq.avg_pool(jaxq.max_pool(x, 2), 2, 1), (1, 2))
    return jnp.sin(jaxq.matmul(x, weights("dense"), bias=params["bias"])).sum()


def network():
    shapes = {"kernel": (3, 3, 2, 8), "dense": (8, 8), "bias": (8,)}
    params = {name: floats(i, shape)[0] for i, (name, shape) in enumerate(shapes.items())}
    return params | {"scale": np.float32(0.03)}, floats(9, (4, 6, 6, 2))[0]


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_equal_one_device(kind):
    (params, images), mesh = network(), make_mesh(kind)
    step = jax.jit(jax.value_and_grad(network_loss))
    expected = step(params, images)
    specs = {"kernel": P(None, None, None, "model"), "dense": P(None, "model"), "bias": P("model"), "scale": P()}
    with jax.set_mesh(mesh):
        found = step({k: place(mesh, v, specs[k]) for k, v in params.items()}, place(mesh, images, P("data")))
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("quantize_x", [lambda x: x, lambda x: jaxq.quantize(x, 0.02)])
def test_shard_map(quantize_x):
    mesh = make_mesh(AxisType.Auto)
    args = floats(0, (8, 1024))[0], floats(1, (1024, 256))[0], np.full((32, 256), 0.4, np.float32)

    def loss(x, w, scale, sharded):
        q = jaxq.pack(jaxq.quantize(w, scale, dtype=qint4, axis=1, block_size={0: 32}))
        if not sharded:
            return ((quantize_x(x) @ q) ** 2).mean()
        in_specs = P("data", "model"), jaxq.partition_specs(q, mesh, P("model"))
        product = jax.shard_map(
            lambda x, q: jax.lax.psum(quantize_x(x) @ q, "model"), mesh=mesh, in_specs=in_specs, out_specs=P("data")
        )
        return (product(x, q) ** 2).mean()

    step = jax.jit(jax.value_and_grad(jaxq.differentiable(loss), (0, 1, 2)), static_argnums=3)
    with jax.default_matmul_precision("highest"):
        chex.assert_trees_all_close(*jax.device_get((step(*args, True), step(*args, False))), rtol=1e-4, atol=1e-4)


WORKER = """
import sys
import jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import numpy as np
from tests.kernels.test_sharding import network, network_loss

params, images = network()
mesh = jax.make_mesh((2,), ("data",))
mine = np.split(images, 2)[jax.process_index()]
images = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("data")), mine)
with jax.set_mesh(mesh):
    step = jax.jit(lambda p, x: jax.tree.map(lambda p, g: p - 1e-3 * g, p, jax.grad(network_loss)(p, x)))
    np.savez(sys.argv[3], **jax.device_get(step(params, images)))
"""


def test_a_training_step_in_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, str(i), tmp_path / f"{i}.npz"], **options)
        for i in range(2)
    ]
    try:
        params, images = network()
        with jax.default_device(jax.devices("cpu")[0]):
            gradients = jax.jit(jax.grad(network_loss))(params, images)
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    for i in range(2):
        with np.load(tmp_path / f"{i}.npz") as found:
            for name, value in params.items():
                np.testing.assert_allclose(found[name], value - 1e-3 * gradients[name], atol=1e-5)
