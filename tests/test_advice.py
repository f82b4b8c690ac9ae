"""A message that gives a recipe is tested by following it."""

import contextlib
import dataclasses
import os
import re
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxq
from jaxq import QuantizationWarning
from tests import oracle
from tests.kernels.operands import tensor

X = np.float32([[1, -2, 3], [0.5, 0, -1]])


def advice(mistake, pattern):
    """The part of the error's or warning's message that `pattern` matches."""
    with pytest.raises((AttributeError, TypeError, ValueError, QuantizationWarning)) as caught:
        mistake()
    return re.search(pattern, str(caught.value))[0]


def follow(code, **names):
    result = eval(code, {"jax": jax, "jnp": jnp, "jaxq": jaxq, **names})
    return jaxq.dequantize(result) if isinstance(result, jaxq.QTensor) else result


@pytest.mark.parametrize(
    "mistake, recipe, expected",
    [
        (lambda q: jaxq.matmul(q, q), "b.T", X.T),
        (lambda q: jaxq.elementwise(jnp.flip, q), "jaxq.quantize(fn(jaxq.dequantize(q)), scale)", np.flip(X)),
    ],
)
def test_a_short_recipe(mistake, recipe, expected):
    q = jaxq.quantize(X, 0.5, 9, jaxq.qint8)
    names = {"scale": 0.25, "fn": jnp.flip}
    assert_array_equal(follow(advice(lambda: mistake(q), re.escape(recipe)), q=q, b=q, **names), expected)


def test_pytorchs_size_of_a_part():
    q = jaxq.quantize(np.ones(7))
    recipe = advice(lambda: jaxq.split(q, 3), r"jaxq\.split.*\)")
    assert [len(part) for part in follow(recipe, q=q, size=3, length=7)] == [3, 3, 1]


@pytest.mark.parametrize("name", ["quint4x2", "quint2x4", "qint8", "per channel", "bfloat16"])
def test_handing_over_a_pytorch_tensor(name):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated its quantized tensors
        x = torch.tensor(X)
        if name == "bfloat16":
            t = x.bfloat16()
            assert_array_equal(follow("t" + advice(lambda: jaxq.quantize(t), r"\.detach.*\)"), t=t), X)
            return
        if name == "per channel":
            t = torch.quantize_per_channel(x, torch.tensor([0.1, 0.25, 1]), torch.tensor([0, 9, 2]), 1, torch.quint8)
        else:
            t = torch.quantize_per_tensor(x, 0.3, 2, getattr(torch, name))
        assert_array_equal(follow(advice(lambda: jaxq.relu(t), r"jaxq\..*\)"), t=t), t.dequantize().numpy())


def test_a_dilated_input_with_named_padding():
    (x, x_values), (kernel, values) = tensor(0, (1, 4, 4, 2), exact=True), tensor(1, (2, 2, 2, 3), exact=True)
    recipe = advice(lambda: jaxq.conv(x, kernel, lhs_dilation=2), r"jaxq\.conv_transpose.*?\)\)")
    expected = jax.lax.conv_transpose(np.float32(x_values), np.float32(values), (2, 2), "SAME")
    assert_array_equal(follow(recipe, x=x, kernel=kernel), expected)
    padding = advice(lambda: jaxq.conv(x, kernel, lhs_dilation=2), r"padding=\[.*\]")
    found = follow(f"jaxq.conv(x, kernel, lhs_dilation=2, {padding})", x=x, kernel=kernel)
    assert_array_equal(found, oracle.conv(x_values, values, [(0, 1)] * 2, lhs_dilation=2))


@pytest.mark.parametrize("depth, groups", [(1, 8), (4, 2)])
def test_a_grouped_kernel_with_no_groups(depth, groups):
    (x, x_values), (kernel, values) = tensor(0, (1, 5, 8), exact=True), tensor(1, (3, depth, 8), exact=True)
    assert advice(lambda: jaxq.conv(x, kernel), "Pass.*") == f"Pass groups={groups}."
    assert_array_equal(jaxq.conv(x, kernel, groups=groups), oracle.conv(x_values, values, [(1, 1)], groups=groups))


@pytest.mark.parametrize("run", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_custom_vjp_whose_backward_rule_calls_vjp(run):
    def gradient(backward):
        f = jax.custom_vjp(lambda q: 2 * q)
        f.defvjp(lambda q: (2 * q, q), backward)
        return run(jax.grad(jaxq.differentiable(lambda x: f(jaxq.quantize(x, 0.5)).sum())))(X)

    def from_a_new_tensor(q, grad):
        return jax.vjp(lambda q: 2 * q, jaxq.requantize(q, q.qparams))[1](grad)

    assert_array_equal(gradient(lambda q, grad: jax.vjp(lambda q: 2 * q, q)[1](grad)), np.full(X.shape, 2))
    recipe = advice(lambda: gradient(from_a_new_tensor), r"jaxq\.differentiable\(backward\)")
    assert_array_equal(gradient(follow(recipe, backward=from_a_new_tensor)), np.full(X.shape, 2))


class Checkpoint(NamedTuple):
    progress: Any


def test_a_dataclass_that_is_not_saved(tmp_path):
    progress, path = dataclasses.make_dataclass("Progress", ["step"]), tmp_path / "file"
    with pytest.warns(QuantizationWarning, match=r"tree\['progress'\] \(a Progress\).*register_dataclass"):
        jaxq.save(path, Checkpoint(progress(500)))
    jax.tree_util.register_dataclass(progress)
    jaxq.save(path, Checkpoint(progress(500)))
    assert jaxq.load(path, Checkpoint(progress(0))).progress.step == 500


@pytest.mark.parametrize("save", [jaxq.save, jaxq.aimet.save])
def test_a_read_only_file_is_kept_and_a_writable_one_keeps_its_owner(save, tmp_path):
    path, tree = tmp_path / "file", {"w": jaxq.quantize(X)}
    path.write_text("earlier")
    with contextlib.suppress(PermissionError):  # only root may give a file away
        os.chown(path, 1234, 2345)
    owner = path.stat().st_uid, path.stat().st_gid
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="make it writable"):
        save(path, tree)
    assert path.read_text() == "earlier"
    path.chmod(0o644)
    save(path, tree)
    assert path.read_bytes() != b"earlier" and (path.stat().st_uid, path.stat().st_gid) == owner
