"""What commits 1ed41eb and 98e2686 saved, however it was saved, opens whole and runs as it did."""

import dataclasses
import functools
import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxq
from tests.helpers import decibels
from tests.runtime.released.models import PARAMS, RECIPES, X, model
from tests.runtime.released.models_98e2686 import MODELS, for_flax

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


@pytest.mark.slow
def test_a_float_copy_of_a_tied_weight_is_still_read():
    saved = jaxq.load(FOLDER / "default.safetensors")
    assert_same_output(jaxq.prepare(model, PARAMS, X).infer(saved["qmodel"], X), saved, "default")


@pytest.mark.slow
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
    if recipe.activations and recipe.activations.dynamic:  # The release's default was one scale for all tokens.
        recipe = dataclasses.replace(recipe, activations=dataclasses.replace(recipe.activations, granularity="tensor"))
    return jaxq.prepare(fn, params, *args, recipe=recipe)


def by_path(tree):
    """A QTensor of `params` has the same paths whether a `qmodel` holds it whole or as its leaves."""
    return {jax.tree_util.keystr(k, simple=True, separator="/"): x for k, x in jax.tree.leaves_with_path(tree)}


def target_of(name, qstate):
    """The structure in which the release stored a `qmodel`, made as the changelog says."""
    fn, params, args, _ = MODELS[name]
    if "smoothing" not in qstate:
        return jax.eval_shape(plan_of(name).convert, params, qstate)
    recipe = dataclasses.replace(plan_of(name).recipe, smooth=False)
    plain = jaxq.prepare(fn, jax.eval_shape(lambda: params), *args, recipe=recipe)
    like = jax.eval_shape(plain.convert, params, {key: qstate[key] for key in ("weights", "activations")})
    like["params"] |= {f"{site}/smoothing": entry["log_scale"] for site, entry in qstate["smoothing"].items()}
    return like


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
    # A smoothed weight now carries its vector, under the same path and with the weight's rank.
    converted, stored = by_path(plan.convert(params, saved["qstate"])), by_path(saved["qmodel"])
    assert_same_tree({key: x.squeeze() if key.endswith("/smoothing") else x for key, x in converted.items()}, stored)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(output))

    outputs = output, jax.jit(fn)(params, *args), released()["outputs"][name]
    for found, exact, at_release in zip(*(jax.tree.leaves(without_released_faults(name, x)) for x in outputs)):
        assert decibels(exact, found) > LEAST_DECIBELS[name]
        np.testing.assert_allclose(found, at_release, rtol=1e-5, atol=1e-5)


def test_a_pickle_opens_with_the_recipe_and_the_report_beside_its_model():
    saved = pickle.loads((FOLDER / "98e2686.pickle").read_bytes())
    fn, params, args, recipe = MODELS["smoothed"]
    assert saved["recipe"] == dataclasses.replace(recipe, experts=False)  # That was the release's default.
    assert decibels(fn(params, *args), plan_of("smoothed").infer(saved["qmodel"], *args)) == pytest.approx(
        saved["report"].output_sqnr, abs=0.01
    )


@functools.cache
def read_with_no_target(library):
    if library == "flax":
        return flax.serialization.msgpack_restore((FOLDER / "98e2686.msgpack").read_bytes())
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / "98e2686.orbax")


def assert_runs_as_saved(name, qmodel):
    plan, args, saved = plan_of(name), MODELS[name].args, released()["saved"][name]["qmodel"]
    assert_same_tree(by_path(qmodel), by_path(saved))
    assert_same_tree(plan.infer(qmodel, *args), plan.infer(saved, *args))


@pytest.mark.parametrize("library", ["orbax", "flax"])
@pytest.mark.parametrize("name", NAMES)
def test_a_released_qstate_needs_no_target_and_gives_that_of_its_qmodel(name, library):
    stored = read_with_no_target(library)[name]
    assert_same_tree(stored["qstate"], released()["saved"][name]["qstate"])
    like = target_of(name, stored["qstate"])
    if library == "flax":  # It was given the list of the leaves.
        leaves = flax.serialization.from_state_dict(jax.tree.leaves(like), stored["qmodel"])
    else:
        leaves = map(by_path(stored["qmodel"]).get, by_path(like))
    assert_runs_as_saved(name, jax.tree.unflatten(jax.tree.structure(like), leaves))


@pytest.mark.parametrize("name", NAMES)
def test_orbax_restores_a_released_qmodel_without_its_qstate(name):
    """The shapes of the stored scales make a `qstate` from which `convert` gives the target."""
    plan, (_, params, args, _), stored = plan_of(name), MODELS[name], read_with_no_target("orbax")[name]["qmodel"]
    qstate = jax.eval_shape(lambda: plan.calibrate(params, [args]))

    def resized(entry, leaves):
        shape = np.broadcast_shapes(*(x.shape for key, x in leaves.items() if key != "int_repr"))
        return jax.tree.map(lambda _: np.zeros(shape, np.float32), entry)

    codes = {path: x for path, x in stored["params"].items() if isinstance(x, dict)}
    qstate["weights"] = {path: resized(x, codes[path]) for path, x in qstate["weights"].items() if path in codes}
    grid = {"log_scale": 0, "qint8": None}
    qstate["activations"] = {key: resized(grid, x) for key, x in stored["activations"].items()}
    like = target_of(name, qstate)
    assert_runs_as_saved(name, jax.tree.unflatten(jax.tree.structure(like), map(by_path(stored).get, by_path(like))))
