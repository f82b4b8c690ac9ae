"""`make check-device` notices what it is there for."""

import inspect
import re

import numpy as np
import pytest

import jaxq
from tests.device import cases, check
from tests.kernels.operands import floats

# Trees, meshes, files and switches: none of them has arithmetic of its own.
NO_ARITHMETIC = """
    batched differentiable from_onnx_bytes live load partition_specs prepare quantize_language_model save shard
    to_onnx_bytes use_pallas
"""


def test_every_public_op_has_a_case():
    functions = {name for name in jaxq.__all__ if inspect.isfunction(getattr(jaxq, name))}
    assert functions - set(re.findall(r"jaxq\.(\w+)", inspect.getsource(cases))) == set(NO_ARITHMETIC.split())


@pytest.mark.parametrize(
    "fn, verdict",
    [
        (lambda x: jaxq.quantize(x, 0.05), "| 0 | 0 |"),
        (lambda x: jaxq.quantize(x.at[7].add(0.05), 0.05), "1 WRONG"),
        (lambda x: x.at[7].set(np.nan), "1 WRONG"),
        (lambda x: x * 1.001, "WRONG"),
        (lambda x: x.reshape(3), "FAILED TO RUN"),
    ],
)
def test_verdicts(fn, verdict, capsys):
    assert check.check("op", cases.case(fn, cases.same, floats(0, (100,)))) == (verdict == "| 0 | 0 |")
    assert verdict in capsys.readouterr().out
