"""Qualcomm QNN's encodings, in which `real = (code + offset) * scale`."""

from jaxq.io.qnn.encodings import (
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
from jaxq.io.qnn.tensors import from_encoding, to_encoding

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
