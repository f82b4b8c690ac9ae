"""Converted models as ONNX files. This needs `pip install "jaxq[onnx]"`."""

import functools
from typing import Any

from jaxq.formats.atomic import FilePath, as_path
from jaxq.model.plan import Plan

__all__ = ["save"]


def save(
    path: FilePath,
    plan: Plan,
    qmodel: Any,
    /,
    *args: Any,
    signed_weights: bool = False,
    standard_ops: bool = False,
    **kwargs: Any,
) -> None:
    """Write `plan.infer(qmodel, ...)` as an ONNX graph, which gives its values in ONNX Runtime with default options.

    `args` and `kwargs` are an example, whose arrays become the graph's inputs. Keywords start from those that
    `prepare` got. The batch axis is dynamic, or a warning says why it cannot be. To choose the dynamic axes yourself,
    pass `jax.ShapeDtypeStruct`s with lengths from `jax.export.symbolic_shape`.

    int8 weights are written as uint8 of the same real values. `signed_weights=True` keeps them signed, which is faster
    on x86 with VNNI, but makes ONNX Runtime's sums saturate on x86 without it.

    A product of floats with quantized weights is written as ONNX Runtime's own MatMulNBits. `standard_ops=True` writes
    DequantizeLinear and MatMul, which other runtimes read too. ONNX Runtime then rounds that product's input to 8 bits.

    An op that has no translation raises `NotImplementedError`, with its line. A save that fails leaves an earlier
    file whole.
    """
    from jaxq.export import files, model, qdq

    make_quantizers = functools.partial(qdq.QDQ, signed_weights, standard_ops)
    files.write(as_path(path), model.to_onnx(plan, qmodel, args, kwargs, make_quantizers)[0])
