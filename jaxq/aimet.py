"""AIMET's `.encodings` files: the grids of a model's tensors, by name."""

from typing import Any

from jaxq.formats.aimet_encoding import Encoding
from jaxq.formats.aimet_reader import load
from jaxq.formats.aimet_writer import save
from jaxq.formats.atomic import FilePath, as_path
from jaxq.model.plan import Plan

__all__ = ["Encoding", "export", "load", "save"]


def export(folder: FilePath, plan: Plan, qmodel: Any, /, *args: Any, **kwargs: Any) -> None:
    """Write the pair that Qualcomm's converter takes: a float `model.onnx`, and `model.encodings` for its tensors.

    The example is given as to `jaxq.onnx.save`, and the shapes are fixed to the example's. The weights in the ONNX
    file lie on their grids. This needs `pip install "jaxq[onnx]"`. The pair has not been run on a Qualcomm chip.
    """
    from jaxq.export import encodings

    encodings.write_pair(as_path(folder), plan, qmodel, args, kwargs)
