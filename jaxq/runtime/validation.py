"""Whether the `params`, `qstate` or `qmodel` that a plan is given are those that it was made for."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.core import checks
from jaxq.core.granularity import Shape
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, stored_grid, transforms_of
from jaxq.core.qtype import QType
from jaxq.core.scales import check_scale_fits
from jaxq.core.transforms import TRANSFORMS
from jaxq.graph.trees import Partitioned, path_of, sketch
from jaxq.planning.integer.ops import bias_key
from jaxq.planning.prepared import PreparedModel
from jaxq.planning.sites import transforms_of_sites
from jaxq.runtime.qstate import describe_entry, is_affine

_FIX_QSTATE = "Pass what this plan's calibrate returned"
_FIX_QMODEL = "Pass what convert returned, from a plan with the same model and recipe"


def checked_params(model: PreparedModel, params: Partitioned) -> Partitioned:
    expected = {path: aval.shape for path, aval in model.avals.items() if path not in model.program.separate_layers}
    paths = tuple(expected) if params.structure == model.example.params.structure else params.structure.paths()
    fix = "Prepare a plan for them, with arrays for any Python numbers that jit will trace"
    _compare("params", dict(zip(paths, map(np.shape, params.arrays))), expected, fix)
    if paths != tuple(expected):
        raise ValueError("params has its arrays in another order than at prepare. Prepare a plan for them.")
    # A converted weight has no weak type, and the model's results must have the same type with either.
    weak = (
        model.tied.get(p, p) in model.weights and getattr(x, "weak_type", False) for p, x in zip(paths, params.arrays)
    )
    return Partitioned(
        [x.astype(x.dtype) if is_weak else x for x, is_weak in zip(params.arrays, weak)], params.structure
    )


def check_as_prepared(model: PreparedModel, params: Partitioned) -> None:
    """Refuses static leaves or weights' float types that differ from the example's, since `infer` traces with those."""
    pairs = zip(model.avals.items(), params.arrays)
    recast = any(path in model.weights and jax.typeof(x).dtype != aval.dtype for (path, aval), x in pairs)
    if recast or params.structure != model.example.params.structure:
        raise ValueError(
            "params differ from those given to prepare in a weight's float type or in a setting such as an "
            "inference flag, which infer would not see. Prepare a plan with these params: qstate fits it too."
        )


def must_be_finite(model: PreparedModel, params: Partitioned, qstate: Any, folded: Any) -> dict[str, Any]:
    """Returns all that becomes codes or scales. A bias that stays in float may hold a mask's minus infinity."""
    weights = {path: x for path, x in model.arrays(params).items() if model.tied.get(path, path) in model.weights}
    folded = {
        name: (factor, bias if model.folds[name].input_grid else jnp.maximum(bias, 0))
        for name, (factor, bias) in folded.items()
    }
    return {"params": weights, "qstate": qstate, "what is folded into": folded}


def check_finite(model: PreparedModel, params: Partitioned, qstate: Any, folded: Any) -> None:
    """Refuses NaN and infinity. They would get a code like any number, and a diverged model would look sound."""
    for keys, x in jax.tree.leaves_with_path(must_be_finite(model, params, qstate, folded)):
        # Small arrays are read on the host, since each shape would compile a program of its own.
        values = checks.readable(x, wait=True) if np.size(x) <= 2**22 else None
        if values is None and not checks.is_tracer(x):
            values = checks.readable(jnp.where(jnp.isfinite(x).all(), 0, jnp.nan), wait=True)
        if values is not None and not np.isfinite(values).all():
            raise ValueError(f"{path_of(keys)} holds NaN or infinity. If training diverged, convert an earlier step.")
    for path, weight in model.weights.items():
        if weight.spec.scale_dtype is not None:
            scale = jnp.exp(qstate["weights"][path]["log_scale"])
            check_scale_fits(scale, weight.spec.scale_dtype, f"In {path!r}, a scale", was_chosen=True)


def check_is_qstate(qstate: Any) -> None:
    groups = qstate.items() if isinstance(qstate, Mapping) else [("", None)]
    if not all(
        isinstance(group, Mapping) and all(_is_entry(kind, x) for x in group.values()) for kind, group in groups
    ):
        raise TypeError(f"qstate must be a dict of grids, got {sketch(qstate)}. {_FIX_QSTATE}.")


def check_qstate(model: PreparedModel, qstate: Any) -> None:
    def describe(kind: str, entry: Any) -> Any:
        return sorted(set(map(np.shape, jax.tree.leaves(entry)))) if kind in TRANSFORMS else describe_entry(entry)

    entries = {f"{kind}/{name}": entry for kind in qstate for name, entry in qstate[kind].items()}
    planned = {f"weights/{path}": (weight.spec, weight.counts) for path, weight in model.weights.items()}
    planned |= {f"activations/{name}": (grid.spec, grid.stored_shape) for name, grid in model.grids.items()}
    expected: dict[str, Any] = {key: (str(spec.dtype), shape) for key, (spec, shape) in planned.items()}
    for site in model.inputs.values():
        expected |= {f"{name}/{site.name}": [(*site.layers.stack, site.layout.inputs)] for name in site.transforms}
    found = {key: describe(key.partition("/")[0], entry) for key, entry in entries.items()}
    _compare("qstate", found, expected, _FIX_QSTATE + _advice_on_batch_norms(model))
    if affine := [key for key, (spec, _) in planned.items() if spec.symmetric and is_affine(entries[key])]:
        raise ValueError(
            f"qstate does not fit this plan: at {affine[0]!r} it has a zero point, "
            f"and the plan has symmetric=True. {_FIX_QSTATE}."
        )


def _advice_on_batch_norms(model: PreparedModel) -> str:
    folded = (op.site for op in model.program.flow.ops if op.site and op.fold and op.fold.layout.scales)
    if not any(site.stored.spec.granularity == "tensor" for site in folded):
        return ""
    return (
        ". One from a plan that updates batch statistics fits only if the weights have a scale for each channel. With "
        'granularity="tensor", calibrate the trained parameters with this plan, and train on with it'
    )


def _is_entry(kind: str, entry: Any) -> bool:
    return isinstance(entry, Mapping) and (kind in TRANSFORMS or "log_scale" in entry)


def check_is_qmodel(qmodel: Any) -> None:
    has_keys = isinstance(qmodel, Mapping) and set(qmodel) == {"params", "activations"}
    if not (has_keys and all(isinstance(group, Mapping) for group in qmodel.values())):
        raise TypeError(f"qmodel must be a dict of 'params' and 'activations', got {sketch(qmodel)}. {_FIX_QMODEL}.")


def check_qmodel(model: PreparedModel, qmodel: Any) -> None:
    def describe(value: Any) -> Any:
        if isinstance(value, QTensor):
            transforms = [carried.name for carried, _ in transforms_of(value)]
            return _described(value.dtype, value.shape, stored_grid(value).counts, transforms)
        return f"{value.dtype}{list(value.scale.shape)}" if isinstance(value, QParams) else np.shape(value)

    expected: dict[str, Any] = {f"params/{path}": aval.shape for path, aval in model.avals.items()}
    for path, weight in model.weights.items():
        transforms = transforms_of_sites(model.transformed.get(path, []))
        expected[f"params/{path}"] = _described(weight.spec.dtype, weight.shape, weight.counts, transforms)
    for name, layout in model.folds.items():
        shape = [*layout.stack, math.prod(layout.shape[axis] for axis in layout.channels)]
        if layout.shifts:  # A product that gives floats adds its bias as floats, however that is stored.
            is_int32 = layout.input_grid or isinstance(qmodel["params"].get(bias_key(name)), QTensor)
            expected[f"params/{bias_key(name)}"] = f"qint32{shape} with {shape} scales" if is_int32 else (*shape,)
    for name, grid in model.grids.items():
        expected[f"activations/{name}"] = f"{grid.spec.dtype}{list(grid.stored_shape)}"
    found = {f"{kind}/{name}": describe(value) for kind in qmodel for name, value in qmodel[kind].items()}
    for path, dtype in model.prequantized.items():  # These may have any grid.
        key, start = f"params/{path}", f"{dtype}{list(model.avals[path].shape)}"
        expected[key] = found[key] if str(found.get(key)).startswith(start) else f"a QTensor of {start}"
    # A path that is never multiplied may be tied to a weight. A plan made from shapes alone cannot know which is.
    for path in model.avals.keys() - model.program.multiplied:
        key = f"params/{path}"
        if any(found.get(key) == expected[f"params/{w}"] for w in model.weights if model.avals[w] == model.avals[path]):
            expected[key] = found[key]
    _compare("qmodel", found, expected, _FIX_QMODEL)


def _described(dtype: QType, shape: Shape, counts: Shape, transforms: list[str]) -> str:
    return " and ".join([f"{dtype}{list(shape)} with {list(counts)} scales", *transforms])


def _compare(name: str, found: dict[str, Any], expected: Mapping[str, Any], fix: str) -> None:
    for key in (*expected, *found):
        if found.get(key) != expected.get(key):
            has, needs = (shapes.get(key, "nothing") for shapes in (found, expected))
            raise ValueError(f"{name} does not fit this plan: at {key!r} it has {has}, where {needs} belongs. {fix}.")
