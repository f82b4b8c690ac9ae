"""What commits 1ed41eb and 98e2686 saved, however it was saved, opens whole and runs as it did."""

import functools
import pickle
import warnings
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxq
from tests.model.helpers import decibels
from tests.model.released.models import PARAMS, RECIPES, X, model
from tests.model.released.models_98e2686 import MODELS, for_flax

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


# The rest is for the files of commit 98e2686.

NAMES = [name if name == "float_experts" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
# The signal-to-noise ratio against the float model, in dB, that a few 8-bit roundings leave, or one of 4 bits.
LEAST_DECIBELS = dict.fromkeys(MODELS, 30) | {"mx": 10, "einsum_in_blocks": 20}


@functools.cache
def released():
    return jaxq.load(FOLDER / "98e2686.safetensors")


@functools.cache
def plan_of(name):
    fn, params, args, recipe = MODELS[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fn multiplies the QTensors", jaxq.QuantizationWarning)
        return jaxq.prepare(fn, params, *args, recipe=recipe)


def restore_target(name):
    """The tree that Orbax and Flax restore into, made as a user would: by today's plan, with none of the values."""
    plan, (_, params, args, _) = plan_of(name), MODELS[name]

    def quantized():
        qstate = plan.calibrate(params, [args])
        return {"qstate": qstate, "qmodel": plan.convert(params, qstate)}

    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(quantized))


def assert_same_tree(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True), found, wanted)


def without_released_faults(name, output):
    """The release got the detector's clamp, masked softmax and scores wrong, and those values need not stay."""
    if name != "detector":
        return output
    kept = {key: value for key, value in output.items() if key not in ("clamped", "masked", "detections")}
    return kept | {"boxes": output["detections"][:, :2]}


def test_each_file_holds_the_same_leaves():
    """Flax's own reader needs no target, so it shows that `jaxq.load` drops nothing."""
    stored = flax.serialization.msgpack_restore((FOLDER / "98e2686.msgpack").read_bytes())
    loaded = {name: for_flax(saved) for name, saved in released()["saved"].items()}
    assert stored.keys() == MODELS.keys()
    assert_same_tree(flax.serialization.to_state_dict(loaded), stored)


@pytest.mark.parametrize("name", NAMES)
def test_a_released_model_runs_as_it_did(name):
    plan, (fn, params, args, _), saved = plan_of(name), MODELS[name], released()["saved"][name]
    output = plan.infer(saved["qmodel"], *args)
    assert_same_tree(plan.apply(params, saved["qstate"], *args), output)
    assert_same_tree(plan.convert(params, saved["qstate"]), saved["qmodel"])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(output))

    outputs = output, jax.jit(fn)(params, *args), released()["outputs"][name]
    for found, exact, at_release in zip(*(jax.tree.leaves(without_released_faults(name, x)) for x in outputs)):
        assert decibels(exact, found) > LEAST_DECIBELS[name]
        np.testing.assert_allclose(found, at_release, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_orbax_and_flax_restore_a_released_model(name):
    target, saved = restore_target(name), released()["saved"][name]
    with ocp.PyTreeCheckpointer() as checkpointer:
        only_this_model = ocp.args.PyTreeRestore({name: target}, partial_restore=True)
        assert_same_tree(checkpointer.restore(FOLDER / "98e2686.orbax", only_this_model)[name], saved)

    restored = flax.serialization.from_bytes({name: for_flax(target)}, (FOLDER / "98e2686.msgpack").read_bytes())[name]
    qmodel = jax.tree.unflatten(jax.tree.structure(target["qmodel"]), restored["qmodel"])
    assert_same_tree(restored | {"qmodel": qmodel}, saved)
