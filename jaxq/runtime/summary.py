"""A plan's sites, its floats and its printed graph. All come from the graph that `infer` would run for the example."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq.core.qtensor import QTensor
from jaxq.graph.argument_names import argument_names
from jaxq.graph.printing import as_text
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.reasons import InFloat
from jaxq.planning.roles import Weight
from jaxq.runtime.insert_conversions import insert_conversions
from jaxq.runtime.qstate import converted_weight


class Summary(NamedTuple):
    sites: tuple[str, ...]
    in_float: list[InFloat]
    graph_text: str


def summarize_model(model: PreparedModel) -> Summary:
    program, example = model.program, model.example
    weights = {
        path: _abstract_weight(model.weights[model.tied.get(path, path)]) for path in (*model.weights, *model.tied)
    }
    quantized = insert_conversions(program, dict(zip(model.avals, example.params.arrays)) | weights)

    names = {quantized.codes.get(path, value): path for path, value in program.parameters.items()}
    names |= dict(zip(program.arguments, argument_names(example.fn, example.call)))
    names |= {value: f"grid of {name}" for name, value in quantized.grids.items()}
    names |= {value: key for key, value in (quantized.biases | quantized.vectors).items()}

    sites = [op.name for op in program.flow.ops if op.name] or [site.name for site in program.sites]
    dequantized = {entry.site for entry in quantized.in_float}
    return Summary(
        tuple(name for name in (*model.tables, *sites) if name not in dequantized),
        model.in_float + quantized.in_float,
        as_text(quantized.graph, names),
    )


@functools.lru_cache(maxsize=256)
def _abstract_weight(weight: Weight) -> QTensor:
    """Returns a converted weight that has shapes but no data."""
    entry = {"log_scale": jax.ShapeDtypeStruct(weight.counts, jnp.float32)}
    floats = jax.ShapeDtypeStruct(weight.shape, jnp.float32)
    return jax.eval_shape(functools.partial(converted_weight, weight=weight), floats, entry)
