"""From a plan to LiteRT's operators, with the model's inputs and outputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.sizes import is_symbolic
from jaxq.graph.argument_names import argument_names
from jaxq.graph.control_flow import without_scan3
from jaxq.graph.nodes import ControlFlow, Graph, Layer, Node, Scan
from jaxq.io.litert import floats, sites
from jaxq.io.litert.writer import Buffer, Operator, Writer
from jaxq.io.lowering.back_end import Unsupported
from jaxq.io.lowering.layout import value
from jaxq.io.lowering.model import chosen_names, graph_with_inputs, result_names
from jaxq.io.lowering.tensor import Tensor
from jaxq.io.lowering.unrolling import unrolled_scan
from jaxq.io.lowering.views import VIEWS
from jaxq.plan import Plan, prepared_call
from jaxq.runtime import inference

_ONLY_MOVE = "RESHAPE", "TRANSPOSE", "BROADCAST_TO", "STRIDED_SLICE", "GATHER"


class Model(NamedTuple):
    operators: list[Operator]
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]


class LiteRtTranslator(Writer):
    ops: ClassVar = {**floats.OPS, **sites.OPS}
    elementwise_ops = floats.ELEMENTWISE.keys()
    free_ops = VIEWS.keys()

    def write_control_flow(self, node: ControlFlow, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        if not isinstance(node, Scan):
            raise Unsupported("the file is a fixed list of ops. Write a loop as lax.scan, and a branch as jnp.where.")
        return unrolled_scan(self, node, inputs, wanted)

    def write_layer(self, node: Layer, inputs: list[Tensor], graph: Graph) -> Tensor | None:
        return floats.layer(self, node, inputs)

    def check_types(self, node: Node) -> None:
        types = {each.dtype for each in (*node.inputs, *node.outputs) if each.aval is not None}
        if np.dtype(np.float64) in types:
            raise Unsupported("it computes in float64. Cast the parameters and the example to float32 before prepare.")


def to_litert(
    plan: Plan,
    qmodel: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    codes: bool,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Model:
    model, call = prepared_call(plan, args, kwargs)
    if model.recipe.target != "litert":
        raise ValueError(
            "The plan does not have LiteRT's arithmetic, so the file would compute other codes. Prepare it with "
            "Recipe(full_integer=True, target='litert'), and calibrate again."
        )
    with carriers_are_leaves(True), without_scan3():
        model, parts = inference.fitted_parts(model, qmodel)
        program = inference.trace_converted(model, parts, call)
    if any(is_symbolic(*argument.shape) for argument in program.arguments):
        raise ValueError("A LiteRT file has fixed shapes. Pass an example of the size that it is to run on.")
    if any(0 in argument.shape for argument in program.arguments):
        raise ValueError(
            "The example is empty, and a LiteRT file takes its shapes. Pass one with a batch of one or more."
        )
    names = chosen_names(argument_names(model.example.fn, call), input_names, "input_names")
    results = chosen_names(result_names(program), output_names, "output_names")

    b = LiteRtTranslator()
    graph, given = graph_with_inputs(program, parts, names, b.input)
    outputs: dict[str, Buffer] = {}
    for name, result in zip(results, b.run(graph.nodes, given, graph.outputs), strict=True):
        data = value(b, result)
        # Each output must be the result of an operator of its own.
        if data.data is not None or data in (*b.inputs, *outputs.values()):
            data = b.moved("RESHAPE", data, data.shape, data.shape, newShape=list(data.shape))
        outputs[name] = data
    found = _without_unused(Model(b.operators, {x.name: x for x in b.inputs}, outputs))
    return _without_unused(_from_codes_to_codes(found)) if codes else found


def _without_unused(model: Model) -> Model:
    needed, kept = set(model.outputs.values()), list[Operator]()
    for operator in reversed(model.operators):
        if operator.output in needed:
            needed.update(operator.inputs)
            kept.append(operator)
    return model._replace(operators=kept[::-1])


def _from_codes_to_codes(model: Model) -> Model:
    """Leaves out the quantizer of each float input, and the dequantizer of each float output."""
    operators, outputs = list(model.operators), dict(model.outputs)
    makers = {operator.output: operator for operator in operators}

    def refusal(name: str) -> ValueError:
        return ValueError(
            f"codes=True needs one grid for {name!r}, but the model has an op in float there, or several grids. "
            "Printing the plan lists such ops. Move it out of fn, or leave codes out."
        )

    def as_codes(x: Buffer, name: str) -> Buffer:
        if (maker := makers[x]).name == "DEQUANTIZE":
            return maker.inputs[0]
        if maker.name not in _ONLY_MOVE or maker.inputs[0] not in makers:
            raise refusal(name)
        source = as_codes(maker.inputs[0], name)
        result = dataclasses.replace(x, dtype=source.dtype, scales=source.scales)
        operators.append(maker._replace(inputs=[source, *maker.inputs[1:]], output=result))
        return result

    outputs |= {name: as_codes(x, name) for name, x in outputs.items() if x.dtype.kind == "f"}
    moved: dict[Buffer, tuple[str, Buffer]] = {}  # These hold an input's values. Each has its name, and its codes.
    for name, x in model.inputs.items():
        values, codes = _moved_and_quantized(x, operators) if x.dtype.kind == "f" else (set(), [])
        if None in codes or len({(each.dtype, each.scales) for each in codes if each}) > 1:
            raise refusal(name)
        moved |= {each: (name, codes[0]) for each in values if codes and codes[0]}
    same = {each.output: each.inputs[0] for each in operators if each.name == "QUANTIZE" and each.inputs[0] in moved}
    for operator in operators:
        if operator.output in moved and any(x.dtype.kind == "f" and x not in moved for x in operator.inputs):
            raise refusal(moved[operator.output][0])  # The input is joined with other floats.
        operator.inputs[:] = (same.get(x, x) for x in operator.inputs)
    for x, (_, like) in moved.items():
        x.dtype, x.scales = like.dtype, like.scales
    outputs = {name: same.get(x, x) for name, x in outputs.items()}
    return Model([operator for operator in operators if operator.output not in same], model.inputs, outputs)


def _moved_and_quantized(x: Buffer, operators: list[Operator]) -> tuple[set[Buffer], list[Buffer | None]]:
    """The buffers that only move the values of `x`, and the codes that each other reader makes of them, or None."""
    values, codes = {x}, list[Buffer | None]()
    for operator in operators:
        if values.isdisjoint(operator.inputs):
            continue
        if operator.name in (*_ONLY_MOVE, "CONCATENATION"):
            values.add(operator.output)
        else:
            codes.append(operator.output if operator.name == "QUANTIZE" else None)
    return values, codes
