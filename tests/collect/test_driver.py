"""The driver goes a layer at a time: it reads weights when it gets there, and never gathers a stack."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq.collect.batches import call_of
from jaxq.collect.driver import Driver, Version
from jaxq.collect.statistic import Request
from jaxq.collect.weight_sources import WeightSource
from jaxq.graph.trees import partition
from jaxq.methods import smoothing
from jaxq.methods.gptq import method as gptq
from jaxq.methods.input_moments import InputMoments
from jaxq.plan import prepared_call
from tests.helpers import normal

PARAMS = {"up": normal(0, 3, 8, 16, scale=0.4), "down": normal(1, 3, 16, 8, scale=0.3), "head": normal(2, 8, 4)}
BATCHES = [normal(3, 5, 8), normal(4, 5, 8)]
SHAPES = partition(jax.eval_shape(lambda: PARAMS), "params")


def model(params, x):
    def layer(x, weights):
        return x + jnp.tanh(x @ weights[0]) @ weights[1], None

    return lax.scan(layer, x, (params["up"], params["down"]))[0] @ params["head"]


def prepared(recipe):
    plan = jaxq.prepare(model, PARAMS, BATCHES[0], recipe=recipe)
    return plan, prepared_call(plan, (), {})[0], [call_of(x, {}) for x in BATCHES]


def test_each_layer_is_fetched_once_when_it_is_reached_and_then_dropped():
    (_, prepared_model, calls), fetched, alive = prepared(jaxq.Recipe()), [], []

    class Recording(WeightSource):
        def read(self, path, layer=()):
            assert sum(array() is not None for array in alive) <= 1
            fetched.append((path, layer))
            alive.append(weakref.ref(array := jnp.asarray(PARAMS[path][layer])))
            return array

    driver = Driver(prepared_model, SHAPES, calls, [Version(Recording({}))], by_layer=True)
    (moments,) = driver.collect("", Request(InputMoments(frozenset(PARAMS))))
    assert fetched == [*((path, (i,)) for i in range(3) for path in ("up", "down")), ("head", ())]
    x = np.concatenate(BATCHES)
    for i in range(3):
        np.testing.assert_allclose(moments["up"].energy[i], (x**2).sum(0), rtol=1e-5)
        x = x + np.tanh(x @ PARAMS["up"][i]) @ PARAMS["down"][i]
    np.testing.assert_allclose(moments["head"].largest, abs(x).max(0), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [jax.P(None, "x"), jax.P(None, None, "x")])
def test_no_device_of_an_explicit_mesh_gathers_a_stack(spec, monkeypatch):
    scratch = {}

    def measured(module, name):
        fn = getattr(module, name)
        jitted = fn if hasattr(type(fn), "lower") else fn.__wrapped__

        def call(*args, **static):
            scratch[name] = jitted.lower(*args, **static).compile().memory_analysis().temp_size_in_bytes
            return fn(*args, **static)

        monkeypatch.setattr(module, name, call)

    def layers(w, x):
        return lax.scan(lambda x, w: (jnp.tanh(jnp.dot(x, w, out_sharding=jax.P())), None), x, w)[0]

    for module, name in (
        (gptq, "solve"),
        (gptq, "nearest"),
        (smoothing, "_candidates"),
        (jaxq.methods.calibration.method, "weight_entry"),
    ):
        measured(module, name)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        w, x = jax.device_put(normal(0, 96, 32, 32, scale=0.3), spec), jax.device_put(normal(1, 8, 32), jax.P())
        recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint8, method="percentile"), None, smooth=0.5)
        plan = jaxq.prepare(layers, w, x, recipe=recipe)
        rounded = plan.gptq(w, plan.calibrate(w, [x]), [x])
    assert rounded.sharding.is_equivalent_to(w.sharding, 3)
    assert len(scratch) == 4 and max(scratch.values()) < w.nbytes, scratch
