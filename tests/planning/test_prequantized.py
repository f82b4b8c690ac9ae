"""`prepare` with params that hold QTensors already."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.helpers import calibrated, graph_ops, minmax, normal, shipped
from tests.io.hf.helpers import CHECKPOINTS
from tests.io.onnx.helpers import assert_runs_as_infer

AS_IT_IS = jaxq.Recipe(rules=[("*", None)])
TOKENS = np.arange(8, dtype=np.int32)


def floats(params, dtype=jnp.float32):
    def is_tensor(x):
        return isinstance(x, jaxq.QTensor)

    return jax.tree.map(lambda x: jaxq.dequantize(x, dtype) if is_tensor(x) else x, params, is_leaf=is_tensor)


def model(params, tokens):
    def layer(x, w):
        return jnp.tanh(jnp.einsum("ti,oi->to", x, w)), None

    return jax.lax.scan(layer, params["table"][tokens], params["layers"])[0] @ params["head"]


def loaded(name):
    tensors = jaxq.hf.load(CHECKPOINTS / name)
    layers = [tensors[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qo"]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    return {"table": tensors["model.layers.0.mlp.up_proj.weight"], "layers": stack, "head": normal(0, 64, 4)}


@pytest.mark.parametrize(
    "name", ["gptq_act_order", *(pytest.param(x, marks=pytest.mark.slow) for x in ("awq", "ct_nvfp4", "fp8_blocks"))]
)
def test_a_stacked_checkpoint_runs_in_a_float_model(name, tmp_path):
    plan = jaxq.prepare(model, params := loaded(name), TOKENS, recipe=AS_IT_IS)
    qstate = plan.calibrate(params)
    np.testing.assert_allclose(shipped(plan, params, qstate, TOKENS), model(floats(params), TOKENS), atol=2e-4)
    assert "dequantize" not in graph_ops(plan) and plan.sites == ("table", "layers") and not qstate["weights"]
    jaxq.save(tmp_path / "qmodel", qmodel := plan.convert(params, qstate))
    assert qmodel["params"]["layers"] is params["layers"]
    np.testing.assert_array_equal(plan.infer(jaxq.load(tmp_path / "qmodel"), TOKENS), plan.infer(qmodel, TOKENS))
    if name != "ct_nvfp4":
        jaxq.onnx.save(tmp_path / "model.onnx", plan, qmodel, TOKENS)
        assert_runs_as_infer(tmp_path / "model.onnx", plan, qmodel, TOKENS, tolerance=1e-3)


@pytest.mark.slow
def test_the_recipe_quantizes_activations_and_the_other_weights():
    params, recipe = loaded("ct_w8a8"), jaxq.Recipe(jaxq.Spec(jaxq.qint4), rules=[("layers[1]", None)], smooth=True)
    plan, qstate = calibrated(model, params, TOKENS, recipe=recipe)
    assert qstate["weights"].keys() == qstate["smoothing"].keys() == {"head"}
    assert qstate["activations"].keys() == {"layers", "head"}
    rounded = plan.gptq(params, qstate, [TOKENS], sequential=True)
    assert rounded["layers"] is params["layers"] and (rounded["head"] != params["head"]).any()
    rows = {row.site: row for row in plan.report(params, qstate, TOKENS).rows}
    assert "qint8 per channel" in rows["layers[0]"].weights and rows["layers[1]"].activations == "float"
    assert 30 < rows["layers[0]"].sqnr < 60 < 100 < rows["layers[1]"].sqnr
    assert [name for name, _ in plan.search(params, [TOKENS], 10**6).rules] == ["layers[1]", "head"]


def test_given_weights_take_the_models_float_type_and_pass_gradients():
    def adapted(params, x):
        return jnp.dot(x, params["w"]) + x @ params["a"]

    x, w = normal(0, 3, 8).astype(jnp.bfloat16), jaxq.quantize(normal(1, 8, 4), axis=1)
    plan, qstate = calibrated(adapted, params := {"w": w, "a": jnp.zeros((8, 4), jnp.bfloat16)}, x, recipe=AS_IT_IS)
    assert plan.apply(params, qstate, x).dtype == jnp.bfloat16
    gradient = jax.grad(lambda x: plan.apply(params, qstate, x).astype(jnp.float32).sum())(x)
    np.testing.assert_allclose(np.float32(gradient[0]), jaxq.dequantize(w).sum(1), rtol=0.01)
    with pytest.raises(ValueError, match="where a QTensor of qint8"):
        plan.infer({"params": floats(params, jnp.bfloat16), "activations": {}}, x)
    with pytest.raises(ValueError, match="'w' is a QTensor"):
        jaxq.prepare(adapted, params, x, recipe=jaxq.Recipe(full_integer=True))


def test_given_experts_are_never_dequantized():
    (w,) = (x for x in jaxq.hf.load(CHECKPOINTS / "gpt_oss").values() if isinstance(x, jaxq.QTensor))

    def experts(w, x, ids):
        return jnp.einsum("ti,toi->to", x, w[ids])

    x, ids = normal(0, 5, 64), np.int32([2, 0, 2, 1, 0])
    plan, qstate = calibrated(experts, w, x, ids, recipe=AS_IT_IS)
    np.testing.assert_allclose(plan.apply(w, qstate, x, ids), experts(floats(w), x, ids), atol=1e-4)
    assert "dequantize" not in graph_ops(plan)


X, HEAD = normal(0, 3, 8), normal(2, 4, 2)


@pytest.mark.parametrize("options", [{}, {"scale_dtype": jnp.bfloat16}], ids=["float32", "bfloat16"])
@pytest.mark.one_quick_case
def test_a_tensor_is_a_site_whatever_its_scales(options):
    w = jaxq.quantize(normal(1, 8, 4), jaxq.choose_qparams(normal(1, 8, 4), axis=1, **options))
    plan, qstate = calibrated(lambda p, x: (x @ p["w"], x[:, :4] @ p["head"]), params := {"w": w, "head": HEAD}, X)
    assert plan.sites == ("w", "head")
    np.testing.assert_allclose(plan.apply(params, qstate, X)[0], minmax(X) @ floats(w), atol=1e-5)


def scanned(w, x):
    return jax.lax.map(lambda layer: jaxq.matmul(x, layer), jaxq.batched(w[None]))[0]


WRITTEN_FOR_TENSORS = {
    "dequantize": lambda w, x: x @ jaxq.dequantize(w),
    "matmul": lambda w, x: jaxq.matmul(x, w),
    "einsum in a jit": jax.jit(lambda w, x: jaxq.einsum("tk,nk->tn", x, w.T)),
    "attributes": lambda w, x: x @ w.int_repr * w.scale,
    "scan": scanned,
}


@pytest.mark.parametrize("name", WRITTEN_FOR_TENSORS)
def test_a_function_that_is_written_for_tensors_gets_them(name):
    def fn(p, x):
        return WRITTEN_FOR_TENSORS[name](p["w"], x) @ p["head"]

    params = {"w": (w := jaxq.quantize(normal(1, 8, 4), axis=1)), "head": HEAD}
    plan, qstate = calibrated(fn, params, X, recipe=jaxq.Recipe(activations=None))
    qmodel = plan.convert(params, qstate)
    assert plan.sites == ("head",) and "w/int_repr" in qmodel["params"]
    np.testing.assert_allclose(plan.infer(qmodel, X), X @ floats(w) @ minmax(HEAD, 0), atol=1e-5)
    if name == "matmul":  # as an earlier release stored a tensor with other scales
        whole = qmodel | {"params": {"w": w, "head": qmodel["params"]["head"]}}
        np.testing.assert_array_equal(plan.infer(whole, X), plan.infer(qmodel, X))


def test_an_error_of_the_function_is_raised_as_it_is():
    w, calls = jaxq.quantize(normal(1, 8, 4)), []

    def fn(w, x):
        calls.append(w)
        return jnp.dot(x, w)

    with pytest.raises(TypeError, match=r"(?s)contracting dimensions.*fn saw the QTensors of params as float32"):
        jaxq.prepare(fn, w, X.T)
    assert len(calls) == 1
