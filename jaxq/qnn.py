"""Qualcomm QNN's encodings, in which `real = (code + offset) * scale`."""

from jaxq.formats.qnn import (
    AxisScaleOffset,
    Block,
    BlockwiseExpansion,
    BwAxisScaleOffset,
    BwScaleOffset,
    Encoding,
    ScaleOffset,
    Undefined,
    from_dict,
)
from jaxq.formats.qnn_tensors import from_encoding, to_encoding

__all__ = [
    "AxisScaleOffset",
    "Block",
    "BlockwiseExpansion",
    "BwAxisScaleOffset",
    "BwScaleOffset",
    "Encoding",
    "ScaleOffset",
    "Undefined",
    "from_dict",
    "from_encoding",
    "to_encoding",
]
