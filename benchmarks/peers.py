"""PyTorch, ONNX Runtime and Qwix, where they are installed. The first two quantize on the CPU only."""

import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.timing import ON_CPU, Work


def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


torch, onnxruntime = (_optional(name) if ON_CPU else None for name in ("torch", "onnxruntime"))
onnx, qwix = _optional("onnx"), _optional("qwix")
warnings.filterwarnings("ignore", ".*quantize_per_tensor.*deprecated")


def versions() -> str:
    found = {"PyTorch": torch, "ONNX Runtime": onnxruntime, "Qwix": qwix}
    return ", ".join(f"{name} {getattr(m, '__version__', '')}" if m else f"no {name}" for name, m in found.items())


def torch_tensor(codes: np.ndarray, scale: float, zero_point: int) -> Any:
    return torch._make_per_tensor_quantized_tensor(torch.from_numpy(codes), scale, zero_point)


def onnx_work(nodes: Sequence[tuple[str, list[Any], dict[str, Any]]], x: np.ndarray, *more: np.ndarray) -> Work | None:
    """A chain of (operator, further inputs, attributes) run on `x`. Inputs not in `more` are constants."""
    if not (onnx and onnxruntime):
        return None
    helper, feed, constants, graph_nodes = onnx.helper, {"y0": x}, [], []
    for i, (operator, inputs, attributes) in enumerate(nodes):
        names = [f"c{i}_{j}" for j in range(len(inputs))]
        for name, value in zip(names, inputs):
            if any(value is fed for fed in more):
                feed[name] = value
            else:
                constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        domain, _, operator = operator.rpartition(":")
        graph_nodes.append(helper.make_node(operator, [f"y{i}", *names], [f"y{i + 1}"], domain=domain, **attributes))
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feed.items()
    ]
    graph = helper.make_graph(
        graph_nodes, "g", inputs, [helper.make_empty_tensor_value_info(f"y{len(nodes)}")], constants
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)
