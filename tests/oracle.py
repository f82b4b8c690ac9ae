"""The documented formulas, stated without jaxq: in NumPy for values, in plain JAX for gradients.

A `dtype` is anything with `qmin` and `qmax`. Scales and zero points broadcast against the data.
"""

import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np

f32 = np.float32


def spread(per_block, block_size, shape):
    """One entry per block as one per value. `block_size` maps an axis to a size."""
    per_block = np.asarray(per_block)
    for axis, size in (block_size or {}).items():
        per_block = np.take(per_block, np.arange(shape[axis]) // size, axis)
    return per_block


def to_codes(scaled, zero_point, dtype):
    whole = np.rint(np.where(np.isnan(scaled), 0, scaled)).astype(np.float64)
    return np.clip(whole + np.asarray(zero_point), dtype.qmin, dtype.qmax).astype(np.int64)


def quantize(x, scale, zero_point, dtype):
    with np.errstate(over="ignore"):
        return to_codes(np.asarray(x).astype(f32) / np.asarray(scale, f32), zero_point, dtype)


def dequantize(codes, scale, zero_point=0):
    return (np.asarray(codes, np.int64) - np.asarray(zero_point)).astype(f32) * np.asarray(scale, f32)


def add(a, b, out_scale, out_zero_point, dtype, alpha=1, relu=False):
    """The codes of `a + alpha * b`, each a triple (codes, scale, zero point). Every step is float32."""
    (codes_a, scale_a, zero_a), (codes_b, scale_b, zero_b) = a, b
    scale_a, scale_b, out_scale = (np.asarray(scale, f32) for scale in (scale_a, scale_b, out_scale))
    total = dequantize(codes_a, 1, zero_a) + dequantize(codes_b, f32(alpha) * scale_b / scale_a, zero_b)
    return to_codes((np.maximum(total, 0) if relu else total) * (scale_a / out_scale), out_zero_point, dtype)


def minmax(x, dtype, symmetric, shared=None):
    """The scale and zero point of a min-max grid that is shared along the axes `shared`."""
    x = np.asarray(x).astype(f32)
    low, high = x.min(shared, keepdims=True, initial=0), x.max(shared, keepdims=True, initial=0)
    if symmetric:
        middle = 0 if dtype.qmin < 0 else (dtype.qmax + 1) // 2
        return np.maximum(-low, high) / f32(dtype.qmax - middle), np.full(low.shape, middle)
    scale = (high - low) / f32(dtype.qmax - dtype.qmin)
    return scale, to_codes(-low / scale, dtype.qmin, dtype)


def fake_quantize(x, scale, zero_point, dtype):
    """Float fake-quantization in JAX, with the straight-through and learned-step-size gradients."""

    def round_through(value):
        return jax.lax.stop_gradient(jnp.round(value)) + (value - jax.lax.stop_gradient(value))

    zero_point = round_through(jnp.asarray(zero_point, jnp.float32))
    code = round_through(x / scale) + zero_point
    code = jnp.where(code < dtype.qmin, dtype.qmin, jnp.where(code > dtype.qmax, dtype.qmax, code))
    return (code - zero_point) * scale


def conv(x, kernel, padding, strides=1, lhs_dilation=1, rhs_dilation=1, groups=1):
    """Channels last, one output at a time."""
    space = x.ndim - 2
    strides, gaps, dilation = (np.broadcast_to(v, space) for v in (strides, lhs_dilation, rhs_dilation))
    low, high = np.transpose(padding)
    lengths = (np.array(x.shape[1:-1]) - 1) * gaps + 1 + low + high
    shape = (lengths - (np.array(kernel.shape[:-2]) - 1) * dilation - 1) // strides + 1
    out = np.zeros((len(x), *shape, kernel.shape[-1]))
    for at in np.ndindex(*shape):
        for tap in np.ndindex(*kernel.shape[:-2]):
            source, between = np.divmod(at * strides + tap * dilation - low, gaps)
            if not between.any() and (source >= 0).all() and (source < x.shape[1:-1]).all():
                pairs = zip(np.split(x[:, *source], groups, -1), np.split(kernel[tap], groups, -1))
                out[:, *at] += np.concatenate([a @ b for a, b in pairs], -1)
    return out


def onnx_cases(module):
    """ONNX's conformance cases from one module, such as "quantizelinear": (name, attributes, inputs, outputs)."""
    import onnx

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(f"onnx.backend.test.case.node.{module}")

    def arrays(values):
        return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]

    # No data files ship, and the public loader builds the cases of every operator.
    return [
        (case.name, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}, *map(arrays, data))
        for case in onnx.backend.test.case.node._NodeTestCases
        for node in case.model.graph.node[:1]
        if node.op_type.lower() == module
        for data in case.data_sets
    ]
