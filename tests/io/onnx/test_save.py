"""`save` itself: its arguments, its errors and its files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import jaxq
from jaxq.io.lowering import layout, tensor
from jaxq.io.onnx import files, products, reductions
from jaxq.io.onnx.qdq import QDQ
from jaxq.io.onnx.translate import OnnxTranslator
from tests.helpers import FULL, normal
from tests.io.onnx.helpers import WEIGHT_ONLY, assert_close, assert_runs_as_infer, input_shapes, run, saved

W, X = normal(0, 64, 32), normal(1, 2, 64)


def dense(w, x):
    return x @ w


def test_onnx_own_evaluator_agrees(path):
    plan, qmodel = saved(path, dense, W, X, recipe=jaxq.Recipe(jaxq.Spec(jaxq.qint4, block_size=16)), standard_ops=True)
    x = normal(2, 5, 64)
    assert_close(ReferenceEvaluator(str(path)).run(["output"], {"x": x}), plan.infer(qmodel, x), 1e-4)


@pytest.mark.slow
def test_keywords_start_from_those_of_prepare(path):
    def fn(w, x, *, gain=1.0, shift=None, key=None):
        return {"x": x @ w * gain + shift}

    plan = jaxq.prepare(fn, W, X, gain=2.0, shift=np.float32(1), key=jax.random.key(0))
    qmodel = plan.convert(W, plan.calibrate(W, [(X,)]))
    jaxq.onnx.save(path, plan, qmodel, X)
    assert input_shapes(path) == {"x": ["batch", 64], "shift": []}
    assert_close(run(path, X, np.float32(3)), plan.infer(qmodel, X, gain=2.0, shift=np.float32(3)), 1e-4)


@pytest.mark.parametrize(
    "fn, cause",
    [
        (lambda w, x: x @ w * len(x), r"raises \w+, at .*test_save.py:\d+: "),
        (lambda w, x: x @ w if x.shape[0] == 2 else x @ w[:, ::-1], "other sites"),
        (lambda w, x: jnp.cumprod(x @ w / 9, 0), r"cumprod, at .*test_save.py:\d+.*fixed length"),
        (lambda w, x: x.reshape(2, 2, 32) @ w[:32], r"reshape, at .*test_save.py:\d+.*Write -1"),
    ],
    ids=["needs a number", "other sites", "no symbolic form", "reshapes to a number"],
)
def test_a_fixed_batch_gets_a_warning_with_its_cause(path, fn, cause):
    with pytest.warns(jaxq.QuantizationWarning, match=f"only the example's shapes.*{cause}"):
        plan, qmodel = saved(path, fn, W, X)
    assert input_shapes(path) == {"x": [2, 64]}
    assert_runs_as_infer(path, plan, qmodel, X)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn, shapes",
    [
        (lambda w, x, y: x @ w + y[:, None], [["batch", 64], ["batch"]]),
        (lambda w, x, y: (x @ w)[:, :2] * y, [["batch", 64], [2]]),
    ],
    ids=["both", "as long by chance"],
)
def test_which_arguments_have_the_batch(path, fn, shapes):
    plan, qmodel = saved(path, fn, W, X, X[:, 0])
    assert list(input_shapes(path).values()) == shapes
    assert_runs_as_infer(path, plan, qmodel, X, X[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "op, name", [(jax.lax.lgamma, "lgamma"), (jnp.fft.rfft, "fft"), (jnp.linalg.cholesky, "cholesky")]
)
def test_an_op_with_no_translation_is_named_with_its_line(path, op, name):
    def fn(w, x):
        return op((x @ w)[:, :2])

    with pytest.raises(NotImplementedError, match=rf"{name}, at .*test_save.py:{fn.__code__.co_firstlineno + 1}\b"):
        saved(path, fn, W, X)
    assert not list(path.parent.iterdir())


@pytest.mark.slow
def test_wrong_arguments(path):
    plan, qmodel = saved(path, dense, W, X)
    with pytest.raises(TypeError, match="plan must be a Plan"):
        jaxq.onnx.save(path, qmodel, plan, X)
    with pytest.raises(TypeError, match="The path comes first"):
        jaxq.onnx.save(plan, qmodel, X)
    with pytest.raises(NotImplementedError, match="argument key has the type key"):
        saved(path, lambda w, x, key: x @ w * jax.random.uniform(key), W, X, jax.random.key(0))


@pytest.mark.slow
def test_external_data_is_replaced_with_its_model(path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 1000)
    saved(path, dense, -W, X)
    plan, qmodel = saved(path, dense, W, X)
    assert len(list(path.parent.iterdir())) == 2 and path.stat().st_size < W.size
    onnx.checker.check_model(path, full_check=True)
    assert_runs_as_infer(path, plan, qmodel, X)

    def replace(source, target, replace=os.replace):
        if target == path:  # the last step, when the new data is already there
            raise OSError("disk full")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(os, "replace", replace)
        saved(path, dense, -W, X)
    assert len(list(path.parent.iterdir())) == 2
    assert_runs_as_infer(path, plan, qmodel, X)

    monkeypatch.undo()
    saved(path, dense, W, X)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_a_renamed_or_copied_model_keeps_its_data(path, monkeypatch, keep):
    monkeypatch.setattr(files, "LARGEST_FILE", 1000)
    plan, qmodel = saved(path, dense, W, X)
    keep(path, kept := path.with_name("v1.onnx"))
    saved(path, dense, -W, X)
    saved(path, dense, -W, X)
    assert len(list(path.parent.iterdir())) == 4
    assert_runs_as_infer(kept, plan, qmodel, X)

    monkeypatch.undo()
    saved(kept, dense, W, X)  # its data has another model's name, and goes with it all the same
    assert len(list(path.parent.iterdir())) == 3


@pytest.mark.parametrize("recipe", [WEIGHT_ONLY, pytest.param(FULL, marks=pytest.mark.slow)])
def test_a_float64_model_is_refused(path, recipe):
    with jax.enable_x64(), pytest.raises(NotImplementedError, match=r"float64.*Cast the parameters"):
        saved(path, dense, np.float64(W), np.float64(X), recipe=recipe)
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [WEIGHT_ONLY, FULL, jaxq.Recipe(activations=jaxq.Spec(jaxq.qint8, dynamic=True))])
def test_a_float32_model_with_x64_switched_on(path, recipe):
    def fn(w, x):
        y = x @ w
        return y + jnp.where(x[:, :32] > 0, 0.0, -9.0), jax.lax.erfc(y), jnp.take_along_axis(y, y.argmax(1)[:, None], 1)

    with jax.enable_x64():
        plan, qmodel = saved(path, fn, W, X, recipe=recipe)
        assert_runs_as_infer(path, plan, qmodel, normal(2, 3, 64))
        with pytest.raises(NotImplementedError, match=r"at .*test_save.py.*float64"):
            saved(path, lambda w, x: jax.lax.erf(jnp.float64(x @ w)), W, X, recipe=recipe)


@pytest.mark.slow
def test_a_missing_extra_is_named(path):
    script = "import sys; sys.modules['onnx_ir'] = None; import jaxq; jaxq.onnx.save('model.onnx', None, None)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=Path(jaxq.__file__).parent.parent)
    assert b'pip install "jaxq[onnx]"' in ended.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_bias_joins_its_product(path):
    image, kernel, matrix, bias = normal(0, 2, 5, 5, 3), normal(1, 3, 3, 3, 4), normal(2, 4, 4), normal(3, 4)

    def conv(x):
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    b = OnnxTranslator(QDQ())
    x = tensor.wrap(b.input("x", np.float32, image.shape), image.dtype, image.shape)
    x = products.conv(b, x, tensor.constant(kernel), jax.make_jaxpr(conv)(image).eqns[-1].params, tensor.constant(bias))
    x = products.dot(
        b, reductions.mean(b, x, (1, 2)), tensor.constant(matrix), (((1,), (0,)), ((), ())), tensor.constant(bias)
    )
    b.output(layout.value(b, x))
    files.write(path, b.model())
    written = [node.op_type for node in onnx.load(path).graph.node]
    assert written == ["Transpose", "Conv", "GlobalAveragePool", "Reshape", "Gemm"]
    assert_close(run(path, image), (conv(image) + bias).mean((1, 2)) @ matrix + bias)
