"""Lets `jax.export` serialize functions that take and return QTensors and QParams. Importing this registers them."""

import json
from typing import Any

import jax

from jaxq.calibrate.observers import ObserverState
from jaxq.core.grad_carrier import WithCarrier
from jaxq.core.granularity import Granularity
from jaxq.core.packing import Packing
from jaxq.core.provenance import Provenance
from jaxq.core.qparams import QParams, QParamsStatic
from jaxq.core.qtensor import QTensor, QTensorStatic
from jaxq.core.qtype import FLOAT_TYPES, QType
from jaxq.core.scales import as_scale_dtype
from jaxq.core.transforms import Carried

# Exported files hold the serialized names and the order of the fields below, so neither may change. Files from earlier
# releases may lack the last fields.


def _dumps(dtype: QType, *fields: Any) -> bytes:
    named = [dtype.bits, dtype.signed, dtype.narrow] if dtype.is_integer else str(dtype)
    return json.dumps([named, *fields]).encode()


def _qtype(named: Any) -> QType:
    return FLOAT_TYPES[named] if isinstance(named, str) else QType(*named)


def _dump_qtensor(static: QTensorStatic) -> bytes:
    return _dumps(*static[:4], static.order_axis, static.transforms)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _qtensor_static(data: bytes) -> QTensorStatic:
    dtype, blocks, multiplier_type, packing, *later = _as_tuples(json.loads(data))
    made = Provenance(None, (), False) if blocks or packing else None
    static = QTensorStatic(_qtype(dtype), blocks, multiplier_type, packing and Packing(*packing), made, *later)
    return static._replace(transforms=tuple(Carried(*each) for each in static.transforms))


def _dump_qparams(static: QParamsStatic) -> bytes:
    return _dumps(*static[:4], None if static.scale_dtype is None else static.scale_dtype.name)


def _qparams_static(data: bytes) -> QParamsStatic:
    dtype, granularity, laid_out, multiplier_type, *named = _as_tuples(json.loads(data))
    scale_dtype = as_scale_dtype(named[0] if named else None)
    return QParamsStatic(_qtype(dtype), Granularity(*granularity), laid_out, multiplier_type, scale_dtype)


jax.export.register_pytree_node_serialization(
    QTensor,
    serialized_name="jaxq.QTensor",
    serialize_auxdata=_dump_qtensor,
    deserialize_auxdata=_qtensor_static,
)
jax.export.register_pytree_node_serialization(
    QParams,
    serialized_name="jaxq.QParams",
    serialize_auxdata=_dump_qparams,
    deserialize_auxdata=_qparams_static,
)
jax.export.register_namedtuple_serialization(WithCarrier, serialized_name="jaxq.WithCarrier")
jax.export.register_namedtuple_serialization(ObserverState, serialized_name="jaxq.ObserverState")
