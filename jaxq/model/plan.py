"""Quantizing a model without rewriting it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array, lax

from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.jit import compiled
from jaxq.core.qtensor import QTensor, stored_codes
from jaxq.model import calibration, compensation, grids, measure
from jaxq.model.blueprint import Blueprint, calls, draw_up
from jaxq.model.interpret import run
from jaxq.model.recipe import Recipe
from jaxq.model.report import Report
from jaxq.model.sites import Site
from jaxq.model.trace import Program
from jaxq.model.trees import Split, split
from jaxq.ops.quantize import quantize

_INT8 = Recipe()


def prepare(fn: Callable[..., Any], params: Any, /, *args: Any, recipe: Recipe = _INT8, **kwargs: Any) -> "Plan":
    """Plan the quantization of every dot and convolution in `fn(params, *args, **kwargs)` that has a weight.

    `params` is any pytree: a dict, Flax variables, an NNX or Equinox module. Nothing is computed, so its arrays
    and those of the example may be `jax.ShapeDtypeStruct`s. Leaves that are not arrays are static.

    >>> def model(params, x):
    ...     return jax.nn.relu(x @ params["hidden"]) @ params["out"]
    >>> params, x = {"hidden": jnp.ones((4, 8)), "out": jnp.ones((8, 2))}, jnp.ones((1, 4))
    >>> plan = jaxq.prepare(model, params, x)
    >>> qmodel = plan.convert(params, plan.calibrate(params, [(x,)]))
    >>> qmodel["params"]["hidden"].dtype, plan.infer(qmodel, x).round(3).tolist()
    (qint8, [[32.0, 32.0]])
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}. Write prepare(fn, params, *args).")
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe, got {recipe!r}. Write jaxq.Recipe(weights=jaxq.Spec(jaxq.qint8)).")
    if any(isinstance(arg, Recipe) for arg in args):
        raise TypeError("A Recipe was given among fn's arguments. Pass it by keyword: recipe=recipe.")
    return Plan(draw_up(fn, recipe, split(params, "params"), _call(args, kwargs)), kwargs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What `prepare` returns. It is hashable and static under `jit`, and holds none of the parameters.

    `calibrate`, `gptq` and `report` pass on to `fn` the keyword arguments that `prepare` got, unless given others.
    """

    _blueprint: Blueprint
    _kwargs: dict[str, Any] = dataclasses.field(compare=False)

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the quantized sites: a parameter's path, and `#2` and so on for its later uses."""
        return self._blueprint.sites

    def __repr__(self) -> str:
        skipped = "".join(f"\n  In float: {site}: {reason}" for site, reason in self._blueprint.skipped)
        return f"Plan of {len(self.sites)} sites: {', '.join(self.sites)}{skipped}"

    def calibrate(self, params: Any, batches: Iterable[Any] = (), /, **kwargs: Any) -> dict[str, Any]:
        """`qstate`: every grid, as a pytree of floats for an optimizer. Scales are held as logarithms.

        Each batch is a tuple of arguments, on which the float model is run. Only static activations need any.
        """
        each = calls(batches, self._kwargs | kwargs, "Calibrating")
        return calibration.calibrate(self._blueprint, self._blueprint.split_params(params), each)

    def apply(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The quantized model's result, differentiable in `params` and `qstate`. It is `infer` of `convert`."""
        self._blueprint.check_qstate(qstate)
        return _apply(
            self._blueprint.split_params(params), qstate, _call(args, kwargs), blueprint=self._blueprint
        ).merge()

    def convert(self, params: Any, qstate: Any) -> dict[str, Any]:
        """The model to ship: `{"params": {path: QTensor or array}, "activations": {site: QParams}}`.

        Weights are packed integers, made one at a time. Being plain dicts, it loads again without `like`.
        """
        self._blueprint.check_qstate(qstate)
        found = self._blueprint.split_params(params)
        self._blueprint.check_as_prepared(found)
        self._blueprint.check_finite(found, qstate)
        return _convert(self._blueprint, found, qstate)

    def infer(self, qmodel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The converted model's result. Under `jit` it equals that of `apply`, bit for bit."""
        self._blueprint.check_qmodel(qmodel)
        with carriers_are_leaves(True):
            result = _infer(qmodel, _call(args, kwargs), blueprint=self._blueprint)
        return result.merge()

    def report(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> Report:
        """Each site's size and error on one batch, and what stays in float. The model runs once per site."""
        self._blueprint.check_qstate(qstate)
        found, call = self._blueprint.split_params(params), _call(args, self._kwargs | kwargs)
        outputs = _apply(found, qstate, call, blueprint=self._blueprint).arrays
        return measure.measure(self._blueprint, found, _convert(self._blueprint, found, qstate), call, outputs)

    def gptq(self, params: Any, qstate: Any, batches: Iterable[Any], /, **kwargs: Any) -> Any:
        """`params` with each weight on its grid, rounded so that its layer's output on `batches` changes least.

        Convert the result with this same `qstate`: calibrating again would move the grids.
        """
        self._blueprint.check_qstate(qstate)
        if not (each := list(calls(batches, self._kwargs | kwargs, "GPTQ: loading batches"))):
            raise ValueError("batches is empty. Pass at least one tuple of arguments (a generator is read only once).")
        return compensation.compensate(self._blueprint, self._blueprint.split_params(params), qstate, each).merge()


def _call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Split:
    with carriers_are_leaves(True):
        return split((args, kwargs), "An argument")


def _convert(blueprint: Blueprint, params: Split, qstate: Any) -> dict[str, Any]:
    arrays = dict(zip(blueprint.paths, params.arrays))
    for path, weight in blueprint.weights.items():
        arrays[path] = grids.converted_weight(arrays[path], qstate["weights"][path], weight=weight)
    activations = {
        name: grids.converted_activation(qstate["activations"][name], dtype=activation.spec.dtype)
        for name, activation in blueprint.activations.items()
    }
    return {"params": arrays, "activations": activations}


def _quantized(blueprint: Blueprint, program: Program, qmodel: Any, call: Split) -> list[Any]:
    # What XLA knew of these, such as a constant zero point, would change how it fuses and rounds the float ops.
    with carriers_are_leaves(True):
        qmodel = jax.tree.map(lax.optimization_barrier, qmodel)

    def visit(site: Site, weight: Any, x: Array, layer: tuple[Array, ...], _: None) -> tuple[Array, None]:
        grid = grids.activation_qparams(site, x, qmodel["activations"], layer)
        return site.product(weight, x if grid is None else quantize(x, grid)), None

    return run(program.body, [qmodel["params"][path] for path in blueprint.paths] + call.arrays, visit)[0]


def _as_given(stored: Any, aval: jax.ShapeDtypeStruct) -> Any:
    """What the model is traced with in place of a converted parameter."""
    if not isinstance(stored, QTensor):
        return stored
    codes = jax.typeof(stored_codes(stored))
    keeps_sharding = codes.sharding.mesh.explicit_axes and codes.ndim == aval.ndim
    return aval.update(sharding=codes.sharding) if keeps_sharding else aval


@compiled
def _apply(params: Split, qstate: Any, call: Split, *, blueprint: Blueprint) -> Split:
    program = blueprint.program(params, call)
    outputs = _quantized(blueprint, program, _convert(blueprint, params, qstate), call)
    for output, parameter in program.returned.items():  # state that is handed on must keep the floats that train
        outputs[output] = params.arrays[parameter]
    return Split(outputs, program.output)


@compiled
def _infer(qmodel: Any, call: Split, *, blueprint: Blueprint) -> Split:
    like = [_as_given(qmodel["params"][path], aval) for path, aval in zip(blueprint.paths, blueprint.avals)]
    program = blueprint.program(Split(like, blueprint.structure), call)
    return Split(_quantized(blueprint, program, qmodel, call), program.output)
