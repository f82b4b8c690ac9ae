"""`make check-device` notices what it is there for."""

import inspect
import re

import jax
import numpy as np
import pytest

import jaxq
from benchmarks.timing import kernel_in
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
        (lambda x: x if jax.config.jax_default_matmul_precision else x.at[7].add(1), "| 1 WRONG | 0 |"),
        (lambda x: x.reshape(3), "FAILED TO RUN"),
    ],
)
def test_verdicts(fn, verdict, capsys):
    assert check.check("op", cases.case(fn, cases.same, floats(0, (100,)))) == (verdict == "| 0 | 0 |")
    assert verdict in capsys.readouterr().out


def test_the_kernel_that_is_named_is_the_one_in_the_program(capsys):
    case = cases.product(
        "mk,nk->mn",
        floats(0, (3, 512), cases.bf16),
        cases.weights("nk", 512, 128, jaxq.qint4, 128),
        tolerance=1e-5,
        pallas=True,
    )
    assert check.check("op", case, precisions=[None])
    assert ("| XLA |" in capsys.readouterr().out) == (jax.default_backend() == "cpu")
    for switched_on, kernel in (True, "Pallas"), (False, "XLA"):
        with jaxq.use_pallas(switched_on):
            program = jax.jit(case.fn).trace(*case.args).lower(lowering_platforms=("tpu",))
        assert kernel_in(program.as_text()) == kernel


def test_only_an_accelerators_float32_products_get_more_room_by_default():
    exact = cases.case(cases.same, cases.same, floats(0, (4,)))
    product = exact._replace(multiplies_float32=True)
    strict = (exact, "gpu", None), (product, "cpu", None), (product, "gpu", "highest")
    assert {check.tolerance_of(*x) for x in strict} == {exact.tolerance}
    assert check.tolerance_of(product, "gpu", None) > exact.tolerance
