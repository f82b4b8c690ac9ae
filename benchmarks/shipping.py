"""ResNet-18 in ONNX Runtime, from jaxq and from its own quantizer: python -m benchmarks.shipping"""

import collections
import functools
import platform
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

import jaxq
from benchmarks.resnet_files import print_beside_peer
from benchmarks.timing import print_header, print_row, race
from examples import resnet18
from jaxq.graph.evaluate import Tap, evaluate
from jaxq.plan import prepared_call
from jaxq.runtime import inference
from jaxq.runtime.insert_conversions import insert_conversions
from jaxq.runtime.quantized_nodes import IntegerNode, QuantizedProduct

RECIPES = {"jaxq": jaxq.Recipe(full_integer=True), 'jaxq, `"tight"` weights': resnet18.RECIPE}
SIGNED = "jaxq, `signed_weights=True`"
PEER = "`quantize_static`"
CROPS = 16  # of each photo, to calibrate on. Twice as many of other photos are scored


def save_float_model(checkpoint: dict[str, np.ndarray], path: Path) -> None:
    """As PyTorch would export it. It owes nothing to jaxq or to the Flax model."""
    nodes = []

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [name := f"{kind}_{len(nodes)}"], name, **attributes))
        return name

    def conv_norm(x: str, conv: str, norm: str, stride: int = 1) -> str:
        x = op(
            "Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[checkpoint[f"{conv}.weight"].shape[-1] // 2] * 4
        )
        return op(
            "BatchNormalization", x, *(f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        )

    x = op(
        "MaxPool", op("Relu", conv_norm("images", "conv1", "bn1", 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    )
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks = f"{block}.downsample.0.weight" in checkpoint
        y = op("Relu", conv_norm(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
        x = op(
            "Relu", op("Add", y, conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x)
        )
    logits = op("Gemm", op("Flatten", op("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    ends = ("images", ["batch", 3, resnet18.SIDE, resnet18.SIDE]), (logits, ["batch", 1000])
    first, last = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name, shape in ends)
    arrays = [numpy_helper.from_array(array, name) for name, array in checkpoint.items() if array.ndim]
    graph = helper.make_graph(nodes, "resnet18", first, last, arrays)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), path)


def quantize_static(source: Path, path: Path, batches: list[np.ndarray]) -> None:
    """ONNX Runtime's own int8 model: batch norms folded, weights per channel, uint8 activations, min-max ranges."""

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"images": batch} for batch in batches)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8)


def has_vnni() -> bool:
    return platform.system() == "Linux" and "_vnni" in Path("/proc/cpuinfo").read_text()


def load(path: Path) -> tuple[Any, collections.Counter[str]]:
    """A session, and the ops that it runs."""
    options, optimized = onnxruntime.SessionOptions(), path.with_suffix(".optimized")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.optimized_model_filepath, options.log_severity_level = str(optimized), 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session, collections.Counter(node.op_type for node in onnx.load(optimized).graph.node)


def layer_by_layer(path: Path, plan: jaxq.Plan, qmodel: Any, images: np.ndarray) -> dict[str, tuple[float, int]]:
    """For each site, given ONNX Runtime's codes as its input: the share of equal codes, and the largest difference."""
    model = onnx.load(path)
    names = {site: f"{site}/QuantizeLinear" for site in plan.sites}
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names.values()))
    onnx.save(model, opened := path.with_name("opened.onnx"))
    session, fused = load(opened)
    assert fused["QLinearConv"] == load(path)[1]["QLinearConv"]
    theirs = dict(zip(names, session.run(list(names.values()), {"images": images})))

    def swap(ours: jaxq.QTensor, codes: Any, scope: Any) -> tuple[jaxq.QTensor, Any]:
        codes = (codes.transpose(0, 2, 3, 1) if codes.ndim == 4 else codes).reshape(ours.shape).astype(np.int32) - 128
        distance = abs(codes - ours.int_repr)
        return jaxq.QTensor(codes, ours.qparams), ((distance != 0).sum(), distance.max())

    @jax.jit
    def run(qmodel: Any, images: Any, theirs: dict[str, Any]) -> Any:
        model, call = prepared_call(plan, (images,), {})
        model, parts = inference.fitted_parts(model, qmodel)
        program = inference.trace_converted(model, parts, call)
        quantized = insert_conversions(program, parts.params)
        ops = {
            node.outputs[0]: node.op
            for node in quantized.graph.nodes
            if isinstance(node, QuantizedProduct | IntegerNode)
        }
        taps = {value: Tap(op.name, (), swap) for value, op in ops.items() if op and op.name}
        return evaluate(quantized.graph, quantized.inputs(parts) | program.argument_values(call), taps, theirs)[1]

    found = run(qmodel, images, theirs)
    return {site: (1 - int(count) / theirs[site].size, int(most)) for site, (count, most) in found.items()}


def main(folder: Path) -> None:
    checkpoint, (seen, unseen) = resnet18.load_checkpoint(), resnet18.load_photos()
    batches, test = np.split(resnet18.crops(seen, CROPS), 8), resnet18.crops(unseen, 2 * CROPS)
    paths = {name: folder / f"{i}.onnx" for i, name in enumerate([*RECIPES, SIGNED, PEER, "float32"])}
    save_float_model(checkpoint, paths["float32"])
    quantize_static(paths["float32"], paths[PEER], [batch.transpose(0, 3, 1, 2) for batch in batches])
    variables, converted = resnet18.as_variables(checkpoint), {}
    for name, recipe in RECIPES.items():
        plan = jaxq.prepare(resnet18.classify, variables, test[:1], recipe=recipe)
        converted[name] = plan, plan.convert(variables, plan.calibrate(variables, batches))
        jaxq.onnx.save(paths[name], *converted[name], test[:1])
    jaxq.onnx.save(paths[SIGNED], *converted["jaxq"], test[:1], signed_weights=True)

    sessions, ops = (dict(zip(paths, found)) for found in zip(*map(load, paths.values())))
    channels_first = np.ascontiguousarray(test.transpose(0, 3, 1, 2))
    images = {name: test if name in (*RECIPES, SIGNED) else channels_first for name in paths}
    logits = {name: sessions[name].run(None, {"images": images[name]})[0] for name in paths}
    one_image = {name: functools.partial(sessions[name].run, None, {"images": images[name][:1]}) for name in paths}
    times, exact = race(one_image, 41), logits["float32"]

    print(f"{platform.machine()}, VNNI: {has_vnni()}, JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}\n")
    if not has_vnni():
        print(f"On x86 without VNNI, sums saturate in the models with signed weights: {SIGNED} and {PEER}.\n")
    print_header("", *paths)
    print_row("Integer convolutions, of 20", *(str(found["QLinearConv"]) for found in ops.values()))
    print_row("Integer adds, of 8", *(str(found["QLinearAdd"]) for found in ops.values()))
    print_beside_peer(PEER, paths, times, logits)
    print(f"Flax against float32: {jaxq.sqnr(exact, jax.jit(resnet18.classify)(variables, test)):.0f} dB.")

    for name, (plan, qmodel) in converted.items():
        layers, inferred = layer_by_layer(paths[name], plan, qmodel, test[:32]), plan.infer(qmodel, test)
        shares, distances = zip(*layers.values())
        print(f"\n{name}, against plan.infer. Given the same input codes, each of {len(layers)} layers has")
        print(f"  {min(shares):.4%} or more of its codes equal, and none is off by more than {max(distances)}.")
        print(f"  From end to end, {np.mean(inferred == logits[name]):.1%} of the logits are equal,")
        print(f"  and their SQNR is {jaxq.sqnr(inferred, logits[name]):.1f} dB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
