"""ONNX's own conformance cases."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxq
from tests import oracle


def cases_of(module, count):
    """Float6 is left out, as JAX cannot cast to it."""
    cases = [pytest.param(*case, id=name) for name, *case in oracle.onnx_cases(module) if "float6" not in name]
    assert len(cases) >= count
    return pytest.mark.parametrize(("attributes", "inputs", "outputs"), cases)


def grid(attributes, scale, zero_point=0):
    axis = attributes.get("axis", 1)
    if size := attributes.get("block_size"):
        return {"scale": scale, "zero_point": zero_point, "block_size": {axis: size}}
    return {"scale": scale, "zero_point": zero_point, "axis": axis if scale.ndim else None}


@cases_of("quantizelinear", 13)
def test_quantize_linear(attributes, inputs, outputs):
    q = jaxq.quantize(inputs[0], dtype=outputs[0].dtype, **grid(attributes, *inputs[1:]))
    codes = np.asarray(q.int_repr)
    assert_array_equal(
        np.float32(codes if q.dtype.is_integer else codes.view(outputs[0].dtype)), np.float32(outputs[0])
    )


@cases_of("dequantizelinear", 14)
def test_dequantize_linear(attributes, inputs, outputs):
    q = jaxq.QTensor(inputs[0], **grid(attributes, *inputs[1:]))
    assert_array_equal(jaxq.dequantize(q, outputs[0].dtype), outputs[0], strict=True)


@cases_of("dynamicquantizelinear", 4)
def test_dynamic_quantize_linear(attributes, inputs, outputs):
    q = jaxq.quantize(inputs[0], dtype=jnp.uint8)
    assert_array_equal(q.int_repr, outputs[0], strict=True)
    assert q.zero_point == outputs[2]
    # Any scale describes all zeros. Ours is the smallest.
    assert q.scale == (outputs[1] if inputs[0].any() else 2.0**-60)
