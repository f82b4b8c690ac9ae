"""Fitting a plan to a stored model. What that holds in float stays in float, even if the plan would quantize it.

Only the structure of a `qstate` or `qmodel` is read, so this works under `jit`, and runs once for each compilation.
"""

from collections.abc import Mapping
from typing import Any

from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, stored_grid
from jaxq.core.qtype import FLOAT_TYPES, QType
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.stored import Scales, Stored
from jaxq.runtime import validation
from jaxq.runtime.qstate import UNFOLDED, Entry, describe_entry

_INTEGER_TYPES = [
    QType(bits, signed, narrow) for bits in range(2, 17) for signed in (True, False) for narrow in (False, True)
]
_TYPES_BY_NAME: dict[str, QType] = {str(dtype): dtype for dtype in (*_INTEGER_TYPES, *FLOAT_TYPES.values())}


def for_qstate(model: PreparedModel, qstate: Any) -> PreparedModel:
    """Returns the model that quantizes what `qstate` has entries for. It raises if `qstate` does not fit the plan."""
    validation.check_is_qstate(qstate)

    def scales(entry: Entry) -> Scales:
        name, shape = describe_entry(entry)
        return Scales(_TYPES_BY_NAME.get(name), shape)

    weights = {path: scales(entry) for path, entry in qstate.get("weights", {}).items()}
    grids = {name: scales(entry) for name, entry in qstate.get("activations", {}).items()}
    fitted = _fitted(model, weights, grids)
    _check_calibrated_in_training(model, fitted, qstate)
    validation.check_qstate(fitted, qstate)
    return fitted


def _check_calibrated_in_training(model: PreparedModel, fitted: PreparedModel, qstate: Any) -> None:
    """Refuses the scales of folded weights for a plan whose batch norms are in training, which cannot undo the fold.

    A `qstate` with a grid between the product and the norm is valid. One that was made with the norm folded has no
    grid after the norm, so fitting would make later products read floats. That is the case refused here.
    """
    entries, flow = qstate.get("weights", {}), model.program.flow
    unmarked = [path for path in sorted(flow.normalized_weights() & entries.keys()) if UNFOLDED not in entries[path]]
    reading_codes = [{op.name for op in each.ops if op.site and op.operands} for each in (flow, fitted.program.flow)]
    if unmarked and reading_codes[0] - reading_codes[1]:
        raise ValueError(
            f"qstate has the scales of {unmarked[0]!r} for frozen batch statistics, but this plan updates them. "
            "Calibrate with this plan. That qstate then also fits the plan for evaluation."
        )


def for_qmodel(model: PreparedModel, qmodel: Any) -> PreparedModel:
    """Returns the model that quantizes what `qmodel` holds as codes and grids. It raises if `qmodel` does not fit."""
    validation.check_is_qmodel(qmodel)
    weights = {
        path: Scales(q.dtype, stored_grid(q).counts)
        for path, q in qmodel["params"].items()
        # The other QTensors are folded biases, and tensors whose grids the plan did not choose.
        if isinstance(q, QTensor) and path in model.avals and path not in model.prequantized and path not in model.tied
    }
    grids = {
        name: Scales(grid.dtype, grid.scale.shape)
        for name, grid in qmodel["activations"].items()
        if isinstance(grid, QParams)
    }
    model = _fitted(model, weights, grids)
    validation.check_qmodel(model, qmodel)
    return model


def _fitted(model: PreparedModel, weights: Mapping[str, Scales], grids: Mapping[str, Scales]) -> PreparedModel:
    if not weights and not model.prequantized:
        return model  # A tree with nothing quantized in it is a mistake, which validation reports.
    own_weights = {path: Scales.of_weight(weight) for path, weight in model.weights.items()}
    own_grids = {name: Scales.of_activation(each) for name, each in model.grids.items()}
    stored = Stored(
        left_out=frozenset(own_weights.keys() - weights.keys()),
        weights={path: scales for path, scales in weights.items() if scales != own_weights.get(path)},
        grids=None if grids == own_grids else grids,
    )
    return model.fitted(stored)
