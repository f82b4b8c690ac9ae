"""AIMET's `.encodings` files: the grids of a model's tensors, by name."""

from typing import Any

from jaxq.io.aimet.encoding import Encoding
from jaxq.io.aimet.reader import load
from jaxq.io.aimet.writer import save
from jaxq.io.atomic import FilePath, as_path
from jaxq.plan import Plan

__all__ = ["Encoding", "export", "load", "save"]


def export(folder: FilePath, plan: Plan, qmodel: Any, /, *args: Any, **kwargs: Any) -> None:
    """Write the pair of files that Qualcomm's converter takes: a float `model.onnx`, and its `model.encodings`.

    The example is given as for `jaxq.onnx.save`, but the graph's shapes are fixed to the example's. The weights in the
    ONNX file lie on their grids. This needs `pip install "jaxq[onnx]"`. The pair has not been run on a Qualcomm chip.

    Args:
        folder: The folder to write to, which is created if necessary.
        plan: The plan from `prepare`.
        qmodel: The converted model, from `plan.convert`.
        *args: The positional arguments of an example call. Its arrays become the graph's inputs.
        **kwargs: The keyword arguments of the example call. They add to, or override, those that `prepare` got.

    Raises:
        NotImplementedError: If an op has no translation, or an activation's grid is not a fixed, per-tensor integer
            one.
        ValueError: If the encodings file cannot hold a tensor's grid.
    """
    from jaxq.io.aimet import export as encodings

    encodings.write_pair(as_path(folder), plan, qmodel, args, kwargs)
