"""`python -m tests.device.check` notices what it is there for."""

import inspect
import io
import re
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import jaxq
from benchmarks.timing import kernels_in
from jaxq.kernels import table
from tests.device import cases, check, verdicts
from tests.kernels.operands import floats

# Trees, meshes, files and switches: none of them has arithmetic of its own.
NO_ARITHMETIC = """
    batched differentiable from_onnx_bytes live load partition_specs quantize_language_model save shard
    to_onnx_bytes use_pallas
"""


def test_every_public_op_has_a_case():
    functions = {name for name in jaxq.__all__ if inspect.isfunction(getattr(jaxq, name))}
    assert functions - set(re.findall(r"jaxq\.(\w+)", inspect.getsource(cases))) == set(NO_ARITHMETIC.split())


@pytest.mark.slow
def test_every_kernel_has_a_case_on_each_of_its_platforms(monkeypatch):
    reached, kernel_for = set(), table.kernel_for

    def recording(platform, x, w):
        reached.add((platform, (kernel := kernel_for(platform, x, w)).name))
        return kernel

    monkeypatch.setattr(table, "kernel_for", recording)
    for _, case in (pair for group in cases.GROUPS[2:] for pair in group()):
        for precision in verdicts.PRECISIONS:
            with jaxq.use_pallas(case.pallas), jax.default_matmul_precision(precision), table.trying("no kernel"):
                jax.eval_shape(case.fn, *case.args)
    listed = {(platform, k.name) for k in table.FLOAT_INPUT + table.QUANTIZED_INPUT for platform in k.platforms}
    too_old = {("cpu", "digits"), ("cuda", "mosaic_gpu")} if jax.__version_info__ < (0, 12) else set()
    assert listed - reached <= too_old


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
    assert verdicts.check("op", cases.case(fn, cases.same, floats(0, (100,)))) == (verdict == "| 0 | 0 |")
    assert verdict in capsys.readouterr().out


def test_the_kernel_that_is_named_is_the_one_in_the_program(capsys):
    operands = floats(0, (3, 512), cases.bf16), cases.weights("nk", 512, 128, jaxq.qint4, 128)
    case = cases.product("mk,nk->mn", *operands, tolerance=1e-5, pallas=True)
    assert verdicts.check("op", case, precisions=[None])
    assert ("| converted |" in capsys.readouterr().out) == (jax.default_backend() == "cpu")
    for switched_on, kernel in (True, "mosaic_tpu"), (False, "dot_on_codes"):
        with jaxq.use_pallas(switched_on):
            program = jax.jit(case.fn).trace(*case.args).lower(lowering_platforms=("tpu",))
        assert kernels_in(program.as_text(debug_info=True)) == [kernel]
        assert ("tpu_custom_call" in program.as_text()) == switched_on


def test_only_an_accelerators_float32_products_get_more_room_by_default():
    exact = cases.case(cases.same, cases.same, floats(0, (4,)))
    product = exact._replace(multiplies_float32=True)
    strict = (exact, "gpu", None), (product, "cpu", None), (product, "gpu", "highest")
    assert {verdicts.tolerance_of(*x) for x in strict} == {exact.tolerance}
    assert verdicts.tolerance_of(product, "gpu", None) > exact.tolerance


@pytest.mark.parametrize(
    "ending, seconds, failures",
    [
        ("print('A row can be WRONG.')", 60, []),
        ("print('| mul | 3 WRONG |')", 60, ["mul"]),
        ("import os; os._exit(3)", 60, ["part crashed with status 3"]),
        ("import time; time.sleep(60)", 1, ["part ran out of time"]),
    ],
)
def test_the_report_keeps_what_a_part_printed_before_it_failed(ending, seconds, failures):
    report = check.Report(io.StringIO())
    report.run("part", ["-c", f"print('| add | 0 |'); {ending}"], time.monotonic() + seconds)
    assert report.file.getvalue().startswith("| add | 0 |\n")
    assert report.failures == failures


def test_an_earlier_report_is_not_overwritten(tmp_path):
    (path := tmp_path / "report.md").write_text("kept")
    with pytest.raises(SystemExit):
        check.main(["--report", str(path)])
    assert path.read_text() == "kept"


@pytest.mark.slow
def test_the_check_imports_only_what_jaxq_itself_needs():
    program = "import sys, tests.device.check, benchmarks.tuning; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", program], cwd=check.ROOT, capture_output=True, text=True, check=True
    )
    others = {"pytest", "hypothesis", "flax", "optax", "onnx", "tokenizers", "huggingface_hub", "torch"}
    assert others.isdisjoint(imported.stdout.split())
