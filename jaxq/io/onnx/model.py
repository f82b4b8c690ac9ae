"""From a plan to an ONNX model: its batch axis, its inputs and its outputs."""

import functools
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import onnx_ir as ir

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.sizes import is_symbolic
from jaxq.core.warn import listed, warn
from jaxq.graph.argument_names import argument_names
from jaxq.graph.control_flow import without_scan3
from jaxq.graph.trees import Partitioned
from jaxq.io.lowering.layout import value
from jaxq.io.lowering.model import chosen_names, graph_with_inputs, result_names
from jaxq.io.onnx.norms import write_norms
from jaxq.io.onnx.qdq import QDQ
from jaxq.io.onnx.translate import OnnxTranslator
from jaxq.plan import Plan, prepared_call
from jaxq.planning.program import Program
from jaxq.runtime import inference
from jaxq.runtime.parts import Parts


def to_onnx(
    plan: Plan,
    qmodel: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    make_quantizers: Callable[[], QDQ],
    dynamic_batch: bool = True,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> tuple[ir.Model, QDQ]:
    """The ONNX model, and the quantizers that wrote its grids. Each attempt at a translation makes new quantizers."""
    model, call = prepared_call(plan, args, kwargs)
    with carriers_are_leaves(True):
        model, parts = inference.fitted_parts(model, qmodel)
        trace = functools.partial(inference.trace_converted, model, parts)
        with without_scan3():
            example = trace(call)
            if experts := [site.name for site in example.sites if site.routing]:
                raise NotImplementedError(
                    f"Cannot export the experts of {listed(experts)}: standard ONNX has no grouped matrix "
                    "product. Ship the model with jax.export, or multiply by every expert and mask the results."
                )
            batched, obstacle = _with_a_batch(trace, call, example) if dynamic_batch else (None, "")
    inputs = chosen_names(argument_names(model.example.fn, call), input_names, "input_names")
    outputs = chosen_names(result_names(example), output_names, "output_names")
    if output_names is not None and (both := set(inputs) & set(outputs)):
        raise ValueError(f"An input and an output cannot both be named {min(both)!r}. Change output_names.")
    if batched is not None:
        try:
            return _translated(batched, parts, inputs, outputs, make_quantizers())
        # If the symbolic batch is not the cause, translating the example below raises the error again.
        except NotImplementedError as error:
            obstacle = str(error)
    translated = _translated(example, parts, inputs, outputs, make_quantizers())
    if obstacle:
        warn(
            "The ONNX model takes only the example's shapes, because fn cannot be exported with a symbolic batch. "
            f"{obstacle}\nIf it should take any batch, change that part of fn, as by writing x.shape[0] for len(x)."
        )
    return translated


def _with_a_batch(
    trace: Callable[[Partitioned], Program], call: Partitioned, example: Program
) -> tuple[Program | None, str]:
    """Trace the model with a symbolic batch. Return the program, or None and the reason that it cannot have one.

    The batch is the first axis of the first array argument. Other arguments whose first axis has that length may share
    the batch or match it by chance, so fewer and fewer of them are tried.
    """
    avals = [argument.aval for argument in example.arguments]
    arrays = [i for i, aval in enumerate(avals) if aval.shape]
    if not arrays or any(is_symbolic(*aval.shape) for aval in avals):
        return None, ""
    (batch,) = jax.export.symbolic_shape("batch")
    alike = [i for i in arrays if avals[i].shape[0] == avals[arrays[0]].shape[0]]
    obstacles = []
    for count in range(len(alike), 0, -1):
        symbolic = [
            jax.ShapeDtypeStruct((batch, *aval.shape[1:]), aval.dtype) if i in alike[:count] else array
            for i, (aval, array) in enumerate(zip(avals, call.arrays))
        ]
        try:
            program = trace(Partitioned(symbolic, call.structure))
        except Exception as error:  # The model's own code may raise anything, and the warning passes it on.
            obstacles.append(_describe_error(error))
            continue
        if _is_same_model(program, example):
            return program, ""
        obstacles.append("It then quantizes other sites, or returns other shapes.")
    return None, obstacles[0]


def _describe_error(error: Exception) -> str:
    """An error's first line, and the last line outside JAX and jaxq that it passed through."""
    libraries = tuple(f"{folder}{os.sep}" for folder in (Path(jax.__file__).parent, Path(__file__).parents[2]))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"It then raises {type(error).__name__}{place}: " + str(error).partition("\n")[0]


def _is_same_model(program: Program, example: Program) -> bool:
    sites = [[(site.name, site.side, site.view) for site in each.sites] for each in (program, example)]
    return (
        sites[0] == sites[1]
        and program.result == example.result
        and all(
            len(new.shape) == len(old.shape) and all(is_symbolic(n) or n == m for n, m in zip(new.shape, old.shape))
            for new, old in zip(program.graph.outputs, example.graph.outputs)
        )
    )


def _translated(
    program: Program, parts: Parts, inputs: list[str], outputs: list[str], quantizers: QDQ
) -> tuple[ir.Model, QDQ]:
    b = OnnxTranslator(quantizers)
    graph, given = graph_with_inputs(program, parts, inputs, b.input)
    outputs = list(map(b.unique, outputs))
    for name, result in zip(outputs, [value(b, x) for x in b.run(graph.nodes, given, graph.outputs)], strict=True):
        b.output(result, name)
    if not quantizers.keeps_layers:
        write_norms(b)
    quantizers.finish(b)
    return b.model(), quantizers
