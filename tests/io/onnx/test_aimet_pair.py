"""The pair for Qualcomm's converter. The oracles are ONNX Runtime and aimet-onnx: `make .venv/has-aimet`."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxq
from tests.helpers import FULL, calibrated, decibels, filled, normal
from tests.io.onnx.helpers import ops, run
from tests.planning.integer import test_folding
from tests.planning.integer.test_full_integer import THREE, Scanned, X, residual

pytestmark = pytest.mark.slow

LPBQ = jaxq.Spec(jaxq.qint4, block_size=4, multiplier_bits=4)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu6(nn.BatchNorm(True)(nn.Conv(8, (3, 3))(x))), (2, 2), (2, 2))
        y = nn.Conv(8, (1, 1))(jnp.pad(x, ((0, 0), (1, 0), (0, 0), (0, 0))))[:, 1:]
        x = nn.relu(x + y * nn.hard_sigmoid(nn.Dense(8)(y.mean((1, 2))))[:, None, None])
        x = jnp.concatenate([nn.hard_swish(nn.Conv(4, (3, 3))(x)), nn.silu(nn.Conv(4, (3, 3))(x)), x], -1)
        x = jax.image.resize(nn.avg_pool(0.5 * x, (3, 3), padding="SAME"), (len(x), 6, 6, 16), "linear")
        return nn.Dense(6)(nn.relu(nn.Dense(8, use_bias=False)(x.reshape(len(x), -1))))


def every_layer():
    x = normal(0, 16, 8, 8, 4)
    return Net().apply, filled(jax.eval_shape(Net().init, jax.random.key(0), x)), x


def exported(folder, fn, params, x, recipe=FULL):
    plan, qstate = calibrated(fn, params, x, recipe=recipe)
    jaxq.aimet.export(folder, plan, qmodel := plan.convert(params, qstate), x)
    return plan.infer(qmodel, x), qmodel


def simulated(folder, x, strict=True, set_up=lambda sim, aimet_onnx: None, **options):
    with warnings.catch_warnings(action="ignore"):
        aimet_onnx = pytest.importorskip("aimet_onnx")
        model = onnx.load(folder / "model.onnx")
        name = model.graph.input[0].name
        sim = aimet_onnx.QuantizationSimModel(model, **options)
        set_up(sim, aimet_onnx)
        mismatches = aimet_onnx.quantsim.load_encodings_to_sim(sim, str(folder / "model.encodings"), strict=strict)
        assert not (strict and mismatches)
        return sim.session.run(None, {name: x})[0]


def test_the_model_is_float_and_the_encodings_name_its_tensors(tmp_path):
    fn, params, x = every_layer()
    _, qmodel = exported(folder := tmp_path / "new" / "folder", fn, params, x)
    graph, encodings = onnx.load(folder / "model.onnx").graph, jaxq.aimet.load(folder / "model.encodings")
    assert not {"QuantizeLinear", "DequantizeLinear"} & ops(folder / "model.onnx").keys()
    assert decibels(fn(params, x), run(folder / "model.onnx", x)[0]) > 30
    arrays = {array.name: onnx.numpy_helper.to_array(array) for array in graph.initializer}
    assert encodings.keys() <= {*arrays, graph.input[0].name, *(name for node in graph.node for name in node.output)}
    kernel, ours = arrays[name := "params/Conv_0/kernel"], qmodel["params"][name]
    codes = jaxq.quantize(kernel, encodings[name].qparams(kernel.shape, 0)).int_repr
    np.testing.assert_array_equal(codes.transpose(2, 3, 1, 0), ours.int_repr)


@pytest.mark.parametrize(("build", "steps"), [(every_layer, 4), (test_folding.equinox, 1)])
def test_aimet_loads_it_strictly_and_agrees_with_infer(build, steps, tmp_path):
    """AIMET also rounds inside a silu, and breaks the ties of pools and resizing in another way."""
    fn, params, x = build()
    expected, _ = exported(tmp_path, fn, params, x)
    assert abs(simulated(tmp_path, x) - expected).max() < (steps + 0.1) * np.ptp(expected) / 255


def test_lpbq_weights_beside_16_bit_activations(tmp_path):
    def fn(p, x):
        x = jax.lax.conv_general_dilated(x, p["conv"], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return (jax.nn.relu(x) @ p["dense"] + p["bias"]) @ p["head"].T

    def with_lpbq(sim, aimet_onnx):
        for name in "conv", "dense", "head":
            sim.qc_quantize_op_dict[name].set_qspec(aimet_onnx.QSpec.lpbq(aimet_onnx.int4, block_size=4))

    p = {"conv": normal(0, 3, 3, 8, 8), "dense": normal(1, 8, 12), "bias": normal(2, 12), "head": normal(3, 5, 12)}
    x, recipe = normal(4, 2, 5, 5, 8), jaxq.Recipe(LPBQ, jaxq.Spec(jaxq.qint16), full_integer=True)
    expected, _ = exported(tmp_path, fn, p, x, recipe)
    assert (tmp_path / "model.encodings").read_text().count('"LPBQ"') == 3
    assert decibels(expected, simulated(tmp_path, x, set_up=with_lpbq, activation_type="int16")) > 80


@pytest.mark.parametrize(
    "recipe", [jaxq.Recipe(), jaxq.Recipe(LPBQ, None), jaxq.Recipe(rules=[("b/add", None)], full_integer=True)]
)
def test_what_stays_in_float_has_no_entry(recipe, tmp_path):
    expected, _ = exported(tmp_path, residual, THREE, X, recipe)
    assert decibels(expected, simulated(tmp_path, X, strict=False)) > 60


def test_a_transformer(tmp_path):
    ids = np.random.default_rng(0).integers(0, 7, (4, 6), np.int32)
    expected, _ = exported(
        tmp_path, Scanned().apply, filled(jax.eval_shape(Scanned().init, jax.random.key(0), ids)), ids
    )
    assert decibels(expected, simulated(tmp_path, ids, strict=False)) > 35


@pytest.mark.parametrize(
    ("recipe", "error", "message"),
    [
        (jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, dynamic=True)), NotImplementedError, "dynamic=False"),
        (
            jaxq.Recipe(activations=jaxq.Spec(jaxq.quint8, dynamic=True, granularity="tensor")),
            NotImplementedError,
            "dynamic=False",
        ),
        (jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, granularity="channel")), NotImplementedError, "one scale"),
        (jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=3)), ValueError, r"model\.encodings.*'a'.*another Spec"),
    ],
)
def test_what_the_pair_cannot_say_is_refused_and_the_earlier_pair_stays(recipe, error, message, tmp_path):
    exported(tmp_path, residual, THREE, X, jaxq.Recipe(activations=None))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(error, match=message):
        exported(tmp_path, residual, THREE, X, recipe)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
