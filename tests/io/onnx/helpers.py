"""What the export tests share. The oracles are ONNX Runtime and ONNX's reference evaluator."""

import collections

import jax
import numpy as np
import onnx
import onnxruntime

import jaxq

WEIGHT_ONLY = jaxq.Recipe(activations=None)


def session(path, optimized=None, optimize=True):
    """The options are a user's defaults, but for the threads and the log."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if optimized:
        options.optimized_model_filepath = str(optimized)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(path, *args, **options):
    loaded = session(path, **options)
    names = [value.name for value in loaded.get_inputs()]
    return loaded.run(None, dict(zip(names, map(np.asarray, jax.tree.leaves(args)), strict=True)))


def ops(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def fused_ops(path):
    """The ops that ONNX Runtime runs."""
    session(path, optimized=path.with_suffix(".optimized"))
    return ops(path.with_suffix(".optimized"))


def input_shapes(path):
    return {value.name: value.shape for value in session(path, optimize=False).get_inputs()}


def saved(path, fn, params, *args, recipe=WEIGHT_ONLY, example=None, **options):
    plan = jaxq.prepare(fn, params, *args, recipe=recipe)
    qmodel = plan.convert(params, plan.calibrate(params, [args]))
    jaxq.onnx.save(path, plan, qmodel, *(example or args), **options)
    return plan, qmodel


def assert_close(found, expected, tolerance=1e-5, relative=None):
    for i, (a, b) in enumerate(zip(found, map(np.asarray, jax.tree.leaves(expected)), strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"output {i}"
        if b.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=relative or tolerance, atol=tolerance, err_msg=f"output {i}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"output {i}")


def assert_runs_as_infer(path, plan, qmodel, *args, tolerance=1e-4):
    expected = plan.infer(qmodel, *args)
    for optimize in False, True:
        assert_close(run(path, *args, optimize=optimize), expected, tolerance)
