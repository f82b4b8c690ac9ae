"""ONNX's own conformance cases for the integer types."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxq
from tests import oracle


def integer_cases(module, count):
    cases = [
        pytest.param(*case, id=name)
        for name, *case in oracle.onnx_cases(module)
        if any(jnp.issubdtype(array.dtype, jnp.integer) for array in case[1] + case[2])
    ]
    assert len(cases) >= count
    return pytest.mark.parametrize(("attributes", "inputs", "outputs"), cases)


def grid(attributes, scale, zero_point=0):
    axis = attributes.get("axis", 1)
    if size := attributes.get("block_size"):
        return {"scale": scale, "zero_point": zero_point, "block_size": {axis: size}}
    return {"scale": scale, "zero_point": zero_point, "axis": axis if scale.ndim else None}


@integer_cases("quantizelinear", 10)
def test_quantize_linear(attributes, inputs, outputs):
    q = jaxq.quantize(inputs[0], dtype=outputs[0].dtype, **grid(attributes, *inputs[1:]))
    assert_array_equal(q.int_repr, outputs[0].astype(np.int32))


@integer_cases("dequantizelinear", 9)
def test_dequantize_linear(attributes, inputs, outputs):
    q = jaxq.QTensor(inputs[0], **grid(attributes, *inputs[1:]))
    assert_array_equal(jaxq.dequantize(q), outputs[0], strict=True)


@integer_cases("dynamicquantizelinear", 4)
def test_dynamic_quantize_linear(attributes, inputs, outputs):
    q = jaxq.quantize(inputs[0], dtype=jnp.uint8)
    assert_array_equal(q.int_repr, outputs[0], strict=True)
    assert q.zero_point == outputs[2]
    # Any scale describes all zeros. Ours is the smallest.
    assert q.scale == (outputs[1] if inputs[0].any() else 2.0**-60)
