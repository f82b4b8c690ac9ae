"""Converted models as ONNX files. This needs `pip install "jaxq[onnx]"`."""

from typing import Any

from jaxq.formats.atomic import FilePath, as_path
from jaxq.model.plan import Plan

__all__ = ["save"]


def save(path: FilePath, plan: Plan, qmodel: Any, /, *args: Any, **kwargs: Any) -> None:
    """Write `plan.infer(qmodel, ...)` as an ONNX graph of standard ops, with QuantizeLinear and DequantizeLinear.

    `args` and `kwargs` are an example, whose arrays become the graph's inputs. Keywords start from those that
    `prepare` got. The batch axis is dynamic where the model allows; to choose the dynamic axes yourself, pass
    `jax.ShapeDtypeStruct`s with lengths from `jax.export.symbolic_shape`.

    An op that has no translation raises `NotImplementedError`, with its line. A save that fails leaves an earlier
    file whole.
    """
    from jaxq.export import files, model

    files.write(as_path(path), model.to_onnx(plan, qmodel, args, kwargs)[0])
