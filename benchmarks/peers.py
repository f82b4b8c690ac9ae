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


def onnx_session(nodes: list[Any], feed: dict[str, np.ndarray], outputs: list[str], constants: dict[str, Any]) -> Any:
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feed.items()
    ]
    initializers = [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "g", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnx_node(operator: str, inputs: list[str], outputs: list[str], **attributes: Any) -> Any:
    """`operator` may start with a domain and a colon."""
    domain, _, operator = operator.rpartition(":")
    return onnx.helper.make_node(operator, inputs, outputs, domain=domain, **attributes)


def matmul_nbits(w: np.ndarray, bits: int, block: int, int8_input: bool) -> tuple[str, list[Any], dict[str, Any]]:
    """ONNX Runtime's weight-only product for float `[out, in]` weights, which are rounded here."""
    blocks, middle = w.reshape(len(w), -1, block), 2 ** (bits - 1)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(middle - 1)
    codes = (np.rint(blocks / scales) + middle).astype(np.uint8)
    stored = codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes
    sizes = {"N": len(w), "K": w.shape[1], "bits": bits, "block_size": block}
    return "com.microsoft:MatMulNBits", [stored, scales.ravel()], sizes | {"accuracy_level": 4 if int8_input else 0}


def onnx_work(nodes: Sequence[tuple[str, list[Any], dict[str, Any]]], x: np.ndarray, *more: np.ndarray) -> Work | None:
    """A chain of (operator, further inputs, attributes) run on `x`. Inputs not in `more` are constants."""
    if not (onnx and onnxruntime):
        return None
    feed, constants, graph_nodes = {"y0": x}, {}, []
    for i, (operator, inputs, attributes) in enumerate(nodes):
        names = [f"c{i}_{j}" for j in range(len(inputs))]
        for name, value in zip(names, inputs):
            (feed if any(value is fed for fed in more) else constants)[name] = value
        graph_nodes.append(onnx_node(operator, [f"y{i}", *names], [f"y{i + 1}"], **attributes))
    session = onnx_session(graph_nodes, feed, [f"y{len(nodes)}"], constants)
    return lambda: session.run(None, feed)
