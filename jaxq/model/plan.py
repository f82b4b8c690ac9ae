"""Post-training quantization (PTQ) and quantization-aware training (QAT) of a model, without rewriting it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxq.core.checks import is_tracer
from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.model import calibration, gptq, inference, measure, validation
from jaxq.model.mistakes import CallWatcher
from jaxq.model.prepared import PreparedModel, prepare_model
from jaxq.model.progress import progress
from jaxq.model.recipe import Recipe
from jaxq.model.report import Report
from jaxq.model.trees import Partitioned, partition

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
    model = prepare_model(fn, recipe, partition(params, "params"), _call(args, kwargs))
    return Plan(model, kwargs, CallWatcher.of_example(fn, args, kwargs))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What `prepare` returns. It is hashable and static under `jit`, and holds none of the parameters.

    `calibrate`, `gptq` and `report` pass on to `fn` the keyword arguments that `prepare` got, unless given others.
    """

    _model: PreparedModel
    _kwargs: dict[str, Any] = dataclasses.field(compare=False)
    _watcher: CallWatcher = dataclasses.field(compare=False)
    # Each plan compiles for itself, so that its programs and their constants are freed with it.
    _compiled: dict[Any, Any] = dataclasses.field(compare=False, default_factory=dict, init=False)

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the quantized sites: a parameter's path, and `#2` and so on for its later uses."""
        return self._model.sites

    def __repr__(self) -> str:
        skipped = "".join("\n  In float: {}: {}".format(*entry.skipped()) for entry in self._model.in_float)
        return f"Plan of {len(self.sites)} sites: {', '.join(self.sites)}{skipped}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self._model, self._kwargs, self._watcher)

    def graph(self) -> str:
        """What `infer` runs for the example, a line per op, to print. Its types show which values are integers.

        >>> plan = jaxq.prepare(lambda w, x: jax.nn.relu(x @ w), jnp.ones((4, 2)), jnp.ones((1, 4)))
        >>> print(plan.graph())
        params: qint8[4, 2] per channel on axis 1
        x: float32[1, 4]
        %0: qint8[1, 4] per tensor = quantize(x, grid of params)
        %1: float32[1, 2] = quantized_dot_general(%0, params)  # site params
        %2: float32[1, 2] = relu(%1)
        return %2
        """
        return self._model.graph_text

    def calibrate(self, params: Any, batches: Iterable[Any] = (), /, **kwargs: Any) -> dict[str, Any]:
        """`qstate`: every scale and zero point, as a pytree of floats for an optimizer. Scales are held as logarithms.

        Each batch is a tuple of arguments, on which the float model is run. Only static activations need any.
        """
        calls = self._calls(batches, kwargs, "Calibrating")
        return calibration.calibrate(self._model, self._params(params), calls, self._jitted(calibration.observe_batch))

    def apply(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The result for QAT, differentiable in `params` and `qstate`. It is `infer` of `convert`.

        The gradient is the straight-through estimator, with learned step sizes.
        """
        return self._run(inference.apply, _call(args, kwargs), partition(params, "params"), qstate)

    def convert(self, params: Any, qstate: Any) -> dict[str, Any]:
        """The model to ship: `{"params": {path: QTensor or array}, "activations": {site: QParams}}`.

        Weights are packed integers, made one at a time. Being plain dicts, it loads again without `like`.
        """
        validation.check_qstate(self._model, qstate)
        found = self._params(params)
        validation.check_as_prepared(self._model, found)
        validation.check_finite(self._model, found, qstate)
        return inference.convert(self._model, found, qstate)

    def infer(self, qmodel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The converted model's result. Under `jit` it equals that of `apply`, bit for bit."""
        if type(qmodel) is not dict or qmodel.keys() != {"params", "activations"}:  # perhaps no tree that jit takes
            validation.check_qmodel(self._model, qmodel)
        return self._run(inference.infer, _call(args, kwargs), qmodel)

    def report(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> Report:
        """Each site's size and error on one batch, and what stays in float. The model runs once per site."""
        validation.check_qstate(self._model, qstate)
        found, call = self._params(params), _call(args, self._kwargs | kwargs)
        with carriers_are_leaves(True):
            outputs = self._jitted(inference.apply)(call, found, qstate, keep_carriers=True).arrays
        qmodel = inference.convert(self._model, found, qstate)
        return measure.measure(self._model, found, qmodel, call, outputs, self._jitted(measure.run_with_one_site))

    def gptq(self, params: Any, qstate: Any, batches: Iterable[Any], /, **kwargs: Any) -> Any:
        """`params` with each weight on its grid, rounded so that its layer's output on `batches` changes least.

        Convert the result with this same `qstate`: calibrating again would move the grids.
        """
        validation.check_qstate(self._model, qstate)
        if not (calls := list(self._calls(batches, kwargs, "GPTQ: loading batches"))):
            raise ValueError("batches is empty. Pass at least one tuple of arguments (a generator is read only once).")
        accumulate = self._jitted(gptq.accumulate_hessians)
        return gptq.round_weights(self._model, self._params(params), qstate, calls, accumulate).combine()

    def _params(self, params: Any) -> Partitioned:
        return validation.checked_params(self._model, partition(params, "params"))

    def _calls(self, batches: Iterable[Any], kwargs: dict[str, Any], description: str) -> Iterator[Partitioned]:
        """Each batch as the arguments of one call. A batch that is no tuple or list is the only argument."""
        if isinstance(batches, jax.Array | np.ndarray | Mapping) or not isinstance(batches, Iterable):
            raise TypeError(
                f"batches must be an iterable of argument tuples, got {validation.sketch(batches)}. Write [(x,)]."
            )
        for batch in progress(batches, description):
            args = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
            yield partition((args, self._kwargs | kwargs), "batches")

    def _run(self, fn: Callable[..., Partitioned], call: Partitioned, *state: Any) -> Any:
        with carriers_are_leaves(True):
            untraced = self._model.returns_qtensors and not any(map(is_tracer, jax.tree.leaves((call, state))))
            return self._jitted(fn)(call, *state, keep_carriers=not untraced).combine()

    def _jitted(self, fn: Callable[..., Any]) -> Any:
        """`fn(model, call, ...)`, compiled. What it checks is then checked once per signature."""
        if fn not in self._compiled:
            model, watcher = self._model, self._watcher  # not self, which would then outlive its last user

            def traced(call: Partitioned, *args: Any, **static: bool) -> Any:
                watcher.see(call)
                return fn(model, call, *args, **static)

            traced.__name__ = fn.__name__
            self._compiled[fn] = jax.jit(traced, static_argnames="keep_carriers")
        return self._compiled[fn]


def _call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Partitioned:
    with carriers_are_leaves(True):
        return partition((args, kwargs), "An argument")
