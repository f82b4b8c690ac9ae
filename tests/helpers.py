"""What the whole-model tests share."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

INT4 = jaxq.Spec(jaxq.qint4, method="minmax")
FULL = jaxq.Recipe(full_integer=True)
mostly_float = pytest.mark.filterwarnings("ignore:.*of the weights stay in float")  # for a model that is meant to


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def rounded(x, scale, qmin=-128, qmax=127):
    """Fake quantization in NumPy."""
    return np.clip(np.rint(x / scale), qmin, qmax) * scale


def minmax(x, shared=None, qmax=127):
    """Symmetric min-max with one scale over the `shared` axes."""
    return rounded(x, abs(x).max(shared, keepdims=True) / np.float32(qmax), -qmax - 1, qmax)


def filled(tree):
    """Random floats for a model's shapes, which is quicker than compiling its initializers."""
    leaves, treedef = jax.tree_util.tree_flatten_with_path(tree)

    def fill(seed, path, leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.zeros(leaf.shape, leaf.dtype)
        values = normal(seed, *leaf.shape, scale=0.4)
        return jnp.asarray(1 + abs(values) if "var" in jax.tree_util.keystr(path) else values, leaf.dtype)

    return treedef.unflatten(fill(seed, *pair) for seed, pair in enumerate(leaves))


def graph_ops(plan):
    return re.findall(r"= (\w+)\(", plan.graph())


def calibrated(fn, params, *args, **options):
    plan = jaxq.prepare(fn, params, *args, **options)
    return plan, plan.calibrate(params, [args])


def shipped(plan, params, qstate, *args, **kwargs):
    """The converted model's result, which must be the trained model's, bit for bit."""
    result = plan.infer(plan.convert(params, qstate), *args, **kwargs)
    jax.tree.map(np.testing.assert_array_equal, result, plan.apply(params, qstate, *args, **kwargs))
    return result


def decibels(exact, found):
    exact, found = np.float64(exact), np.float64(found)
    return 10 * np.log10((exact**2).sum() / max(((exact - found) ** 2).sum(), 1e-300))
