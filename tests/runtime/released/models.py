"""The model whose files in this folder were saved by commit 1ed41eb, format version 1.

To make such files for a later release, run this file from a checkout of it, with the folder to write to.
"""

import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax import lax

import jaxq

rng = np.random.default_rng(0)
SHAPES = {"conv": (3, 4, 8), "bias": (8,), "layers": (2, 8, 8), "gates": (8, 4), "more": (8, 2), "head": (5, 6)}
PARAMS = {name: np.float32(rng.integers(-64, 64, shape) / 128) for name, shape in SHAPES.items()}
PARAMS["table"] = PARAMS["head"]
X = np.float32(rng.integers(-64, 64, (2, 5, 4)) / 32)
RECIPES = {
    "default": jaxq.Recipe(),
    "mixed": jaxq.Recipe(
        jaxq.Spec(jaxq.quint4, block_size=4),
        None,
        [("conv", jaxq.Recipe(jaxq.Spec(jaxq.qint2), jaxq.Spec(jaxq.quint8, granularity="channel")))],
    ),
}


def model(p, x):
    x = jax.nn.relu(lax.conv_general_dilated(x, p["conv"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")) + p["bias"])
    x, _ = lax.scan(lambda x, w: (jax.nn.relu(x @ w) @ w.T, None), x, p["layers"])
    x = x @ jnp.concatenate([p["gates"], p["more"]], 1)
    return (x + p["table"][jnp.arange(5)]) @ p["head"].T


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    for name, recipe in RECIPES.items():
        plan = jaxq.prepare(model, PARAMS, X, recipe=recipe)
        qstate = plan.calibrate(PARAMS, [(X,)])
        qmodel = plan.convert(PARAMS, qstate)
        saved = {"qstate": qstate, "qmodel": qmodel, "output": plan.infer(qmodel, X)}
        jaxq.save(folder / f"{name}.safetensors", saved)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(saved)))
        (folder / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(qstate))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "mixed.orbax", saved)
