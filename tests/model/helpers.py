"""What the whole-model tests share."""

import jax
import numpy as np

import jaxq

INT4 = jaxq.Spec(jaxq.qint4, method="minmax")


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def rounded(x, scale, qmin=-128, qmax=127):
    """Fake quantization in NumPy."""
    return np.clip(np.rint(x / scale), qmin, qmax) * scale


def minmax(x, shared=None, qmax=127):
    """Symmetric min-max with one scale over the `shared` axes."""
    return rounded(x, abs(x).max(shared, keepdims=True) / np.float32(qmax), -qmax - 1, qmax)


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
    return 10 * np.log10((exact**2).sum() / ((exact - found) ** 2).sum())
