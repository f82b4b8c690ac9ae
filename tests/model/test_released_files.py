"""What commit 1ed41eb saved, however it was saved, gives the output that it gave there."""

import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxq
from tests.model.released.models import PARAMS, RECIPES, X, model

FOLDER = Path(__file__).parent / "released"
SHAPES = jax.eval_shape(lambda: PARAMS)


def assert_same_output(found, saved, name):
    # Exact sums have the same bits everywhere. A weight-only sum's last ones depend on the CPU.
    np.testing.assert_allclose(found, saved["output"], rtol=0, atol=0 if name == "default" else 1e-5)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_saved_and_pickled_models(name):
    plan = jaxq.prepare(model, SHAPES, X, recipe=RECIPES[name])
    for saved in jaxq.load(FOLDER / f"{name}.safetensors"), pickle.loads((FOLDER / f"{name}.pickle").read_bytes()):
        assert_same_output(plan.infer(saved["qmodel"], X), saved, name)
        converted = plan.convert(PARAMS, saved["qstate"])
        jax.tree.map(np.testing.assert_array_equal, converted, saved["qmodel"])
    qstate = flax.serialization.from_bytes(plan.calibrate(PARAMS, [(X,)]), (FOLDER / f"{name}.msgpack").read_bytes())
    assert_same_output(plan.apply(PARAMS, qstate, X), saved, name)


def test_a_float_copy_of_a_tied_weight_is_still_read():
    saved = jaxq.load(FOLDER / "default.safetensors")
    assert_same_output(jaxq.prepare(model, PARAMS, X).infer(saved["qmodel"], X), saved, "default")


def test_an_orbax_checkpoint_restores_into_todays_layout():
    plan, saved = jaxq.prepare(model, SHAPES, X, recipe=RECIPES["mixed"]), jaxq.load(FOLDER / "mixed.safetensors")
    qstate = plan.calibrate(PARAMS, [(X,)])
    like = {"qstate": qstate, "qmodel": plan.convert(PARAMS, qstate), "output": saved["output"]}
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(FOLDER / "mixed.orbax", jax.tree.map(jax.numpy.zeros_like, like))
    jax.tree.map(np.testing.assert_array_equal, restored, saved)
