"""Moving the activations' ranges towards those of one batch, during training."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.calibrate.observers import observed_range
from jaxq.collect.driver import Driver, Version
from jaxq.collect.statistic import Request
from jaxq.collect.weight_sources import WeightSource
from jaxq.core.element import element_of
from jaxq.core.qtype import QType
from jaxq.graph.trees import Partitioned
from jaxq.methods.calibration.activations import ActivationRanges
from jaxq.methods.gptq.round_layer import WeightGrid, nearest
from jaxq.planning.prepared import PreparedModel
from jaxq.runtime import fitting, validation
from jaxq.runtime.conversion import converted_activations
from jaxq.runtime.folding import Folding
from jaxq.runtime.following import never_clips
from jaxq.runtime.qstate import Entry, observer_for


def update_ranges(model: PreparedModel, call: Partitioned, params: Partitioned, qstate: Any, momentum: Array) -> Any:
    """Observes the model with rounded weights and float activations, so that no grid hides what it clips."""
    model = fitting.for_qstate(model, qstate)
    params = validation.checked_params(model, params)
    folding, grids = Folding.of(model, params, qstate), converted_activations(model, qstate)
    arrays = model.arrays(params)
    for path, weight in model.weights.items():
        own = WeightGrid(folding.entry(path, qstate["weights"][path], grids), folding.weight_map(path))
        # Rounding that clips nothing hardly changes an activation's range.
        if not never_clips(own.entry, weight.spec):
            arrays[path] = nearest(arrays[path], own, weight=weight)

    vectors = {name: folding.transforms.get(grid.input_name or "") for name, grid in model.grids.items()}
    driver = Driver(model, params, [call], [Version(WeightSource(lax.stop_gradient(arrays)))])
    (observed,) = driver.collect("Observing", Request(ActivationRanges(), vectors))
    entries = {}
    for name, grid in model.grids.items():
        low, high = observed_range(observer_for(grid.spec), observed[name].observer)
        entries[name] = _moved(qstate["activations"][name], low, high, grid.spec.dtype, momentum)
    return {**qstate, "activations": entries}


def _moved(entry: Entry, low: Array, high: Array, dtype: QType, momentum: Array) -> Entry:
    """Averages the two ends of the entry's range with `low` and `high`. A zero point stays unrounded."""
    scale, largest, steps = jnp.exp(entry["log_scale"]), element_of(dtype).largest, dtype.qmax - dtype.qmin
    was_one_sided = entry.get("one_sided", -1) > 0
    if "zero_point" in entry:
        below = jnp.where(was_one_sided, 0, jnp.clip(entry["zero_point"] - dtype.qmin, 0, steps))
        old_low, old_high, new_low, new_high = -below * scale, (steps - below) * scale, low, high
    else:
        old_low, old_high = (jnp.where(was_one_sided, *ends) * scale for ends in ((0, -largest), (steps, largest)))
        new_low, new_high = low, jnp.maximum(-low, high)
    bottom, top = (momentum * old + (1 - momentum) * new for old, new in ((old_low, new_low), (old_high, new_high)))

    is_one_sided = was_one_sided & (low == 0)
    scale = (top - bottom) / steps if "zero_point" in entry else top / jnp.where(is_one_sided, steps, largest)
    moved = {
        "log_scale": jnp.log(scale),
        "zero_point": dtype.qmin - bottom / scale,
        "one_sided": jnp.where(is_one_sided, np.float32(1), np.float32(-1)),
    }
    # A batch that gave a grid no values, or only zeros, shows no range.
    return {key: old if old is None else jnp.where(low < high, moved[key], old) for key, old in entry.items()}
