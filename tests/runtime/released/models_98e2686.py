"""The models whose files in this folder were saved by commit 98e2686. Each file but the pickle holds all of them.

To make the files again, run this file with a checkout of that commit as PYTHONPATH, and name the folder to write to.
"""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax import lax

import jaxq

rng = np.random.default_rng(0)


def weights(**shapes):
    return {name: np.float32(rng.integers(-64, 64, shape) / 128) for name, shape in shapes.items()}


def inputs(*shape):
    return np.float32(rng.integers(-64, 64, shape) / 32)


def int8(w):
    scale = abs(w).max(0) / np.float32(127)
    return jaxq.QTensor(np.int8(np.rint(w / scale)), scale, axis=1)


def residual_block(p, x):
    y = lax.conv_general_dilated(x, p["conv"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    y = (y - p["mean"]) * lax.rsqrt(p["variance"] + 1e-5) * p["gamma"] + p["beta"]
    return jax.nn.relu(x + y).mean(1) @ p["head"] + p["bias"]


def detector(p, x):
    """Made of ops that later releases plan differently."""
    hidden = lax.stop_gradient(jax.nn.relu(x @ p["frozen"]))
    z = hidden @ p["shared"]
    gates = lax.top_k(jax.nn.softmax(hidden @ p["router"]), 2)[0]
    return {
        "plain": z,
        "clamped": jnp.maximum(z, 2.0),
        "gates": gates / gates.sum(-1, keepdims=True),
        "bits": jnp.log2(jax.nn.softmax(hidden @ p["classes"])),
        "masked": jax.nn.softmax(hidden @ p["attention"] + np.float32([0, 0, 0, -1000])),
        "detections": jnp.concatenate(
            [640 * jax.nn.sigmoid(hidden @ p["boxes"]), jax.nn.sigmoid(hidden @ p["scores"])], -1
        ),
    }


def two_layers(p, x):
    return jax.nn.relu(x @ p["hidden"]) @ p["head"]


def two_layers_with_jaxq_ops(p, x):
    return jax.nn.relu(jaxq.matmul(x, p["hidden"])) @ p["head"]


def mixture(p, x, ids):
    """Each token goes to one expert of `gathered`, and the tokens in their order to those of `ragged`."""
    x = jnp.einsum("td,tdn->tn", x @ p["dense"], p["gathered"][ids])
    return lax.ragged_dot(x, p["ragged"], jnp.bincount(ids, length=2))


def embedded(p, tokens):
    return p["table"][tokens] @ p["head"]


def attention_output(p, x):
    return jnp.einsum("BTNH,NHD->BTD", x, p["out"])


class Model(NamedTuple):
    fn: Callable
    params: dict
    args: tuple
    recipe: jaxq.Recipe


FULL_INTEGER = jaxq.Recipe(full_integer=True)
BLOCK = weights(conv=(3, 4, 4), mean=4, gamma=4, beta=4, head=(4, 3), bias=3) | {"variance": np.float32([1, 2, 3, 4])}
DETECTOR = weights(frozen=(4, 4), shared=(4, 2), router=(4, 4), classes=(4, 3), attention=(4, 4))
DETECTOR |= weights(boxes=(4, 2), scores=(4, 2))
LAYERS, X = weights(hidden=(8, 4), head=(4, 3)), inputs(6, 8)
PREQUANTIZED = LAYERS | {"hidden": int8(LAYERS["hidden"])}
MXFP4 = jaxq.Spec(jnp.float4_e2m1fn, block_size=32, scale_dtype=jnp.float8_e8m0fnu)
MXFP8 = jaxq.Spec(jnp.float8_e4m3fn, block_size=32, scale_dtype=jnp.float8_e8m0fnu, dynamic=True)
MODELS = {
    "full_integer": Model(residual_block, BLOCK, (inputs(4, 5, 4),), FULL_INTEGER),
    "detector": Model(detector, DETECTOR, (inputs(6, 4),), FULL_INTEGER),
    "smoothed": Model(two_layers, LAYERS, (X * np.float32([1, 16, 1, 1, 4, 1, 1, 1]),), jaxq.Recipe(smooth=0.5)),
    "mx": Model(two_layers, weights(hidden=(64, 4), head=(4, 3)), (inputs(6, 64),), jaxq.Recipe(MXFP4, MXFP8)),
    "float_experts": Model(
        mixture,
        weights(dense=(8, 4), gathered=(2, 4, 4), ragged=(2, 4, 3)),
        (X, np.int32([0, 1, 1, 0, 1, 1])),
        jaxq.Recipe(),
    ),
    "qtensors_with_operators": Model(two_layers, PREQUANTIZED, (X,), jaxq.Recipe()),
    "qtensors_with_jaxq_ops": Model(two_layers_with_jaxq_ops, PREQUANTIZED, (X,), jaxq.Recipe()),
    "dynamic": Model(two_layers, LAYERS, (X,), jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, dynamic=True))),
    "float_table": Model(
        embedded,
        weights(table=(5, 4), head=(4, 3)),
        (np.int32([4, 0, 2, 2]),),
        jaxq.Recipe(rules=[("*", jaxq.Recipe())]),
    ),
    "einsum_in_blocks": Model(
        attention_output,
        weights(out=(4, 8, 3)),
        (inputs(1, 3, 4, 8),),
        jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=4), None),
    ),
}


def for_flax(saved):
    """Flax knows no QTensor or QParams, so it gets a `qmodel` as the list of its leaves."""
    return saved | {"qmodel": jax.tree.leaves(saved["qmodel"])}


if __name__ == "__main__":
    folder, saved, outputs = Path(sys.argv[1]).resolve(), {}, {}
    for name, (fn, params, args, recipe) in MODELS.items():
        plan = jaxq.prepare(fn, params, *args, recipe=recipe)
        qstate = plan.calibrate(params, [args])
        saved[name] = {"qstate": qstate, "qmodel": plan.convert(params, qstate)}
        outputs[name] = plan.infer(saved[name]["qmodel"], *args)
        if name == "smoothed":
            beside = {"recipe": recipe, "report": plan.report(params, qstate, *args)}
            (folder / "98e2686.pickle").write_bytes(pickle.dumps(beside | saved[name]))
    jaxq.save(folder / "98e2686.safetensors", {"saved": saved, "outputs": outputs})
    (folder / "98e2686.msgpack").write_bytes(flax.serialization.to_bytes({k: for_flax(v) for k, v in saved.items()}))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "98e2686.orbax", jax.device_get(saved))
