"""Qualcomm QNN's six encodings, in which `real = (code + offset) * scale`."""

from jaxq.formats.qnn import (
    AxisScaleOffset,
    BlockwiseExpansion,
    BwAxisScaleOffset,
    BwScaleOffset,
    Encoding,
    ScaleOffset,
    Undefined,
    from_dict,
    from_encoding,
    to_encoding,
)

__all__ = [
    "AxisScaleOffset",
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
