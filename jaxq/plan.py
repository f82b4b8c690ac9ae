"""Post-training quantization (PTQ) and quantization-aware training (QAT) of a model, without rewriting it."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxq.calibrate.spec import Spec
from jaxq.collect.batches import Batch, call_of, iterable, listed_calls, refuse_batch, warn_of_many_shapes
from jaxq.core.checks import check_max_bytes, is_tracer
from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.qtype import qint8
from jaxq.graph.argument_names import takes
from jaxq.graph.trees import Partitioned, partition
from jaxq.methods.calibration.method import calibrate
from jaxq.methods.calibration.moving_ranges import update_ranges
from jaxq.methods.calibration.outliers import warn_of_outliers
from jaxq.methods.gptq.method import round_weights
from jaxq.methods.report.measure import Metric, make_report
from jaxq.methods.report.table import Report
from jaxq.methods.search import search
from jaxq.planning.call_warnings import CallWatcher
from jaxq.planning.prepared import PreparedModel, prepare_model
from jaxq.planning.prequantized import partition_params
from jaxq.planning.recipe import Recipe
from jaxq.runtime import fitting, inference, validation
from jaxq.runtime.conversion import convert
from jaxq.runtime.folding import Folding
from jaxq.runtime.parts import as_qmodel
from jaxq.runtime.summary import Summary, summarize_model

_INT8, _INT8_WEIGHTS = Recipe(), Spec(qint8)
_MOMENTUM = 0.99


def prepare(fn: Callable[..., Any], params: Any, /, *args: Any, recipe: Recipe = _INT8, **kwargs: Any) -> "Plan":
    """Plans the quantization of every dot and convolution in `fn(params, *args, **kwargs)` that has a weight.

    Nothing is computed, so the arrays of `params` and of the example may be `jax.ShapeDtypeStruct`s. Leaves that are
    not arrays are static.

    A weight that is a QTensor already, as from `jaxq.hf.load`, looks like a float array to `fn`. It keeps its codes,
    and the recipe sets only its activations.

    Args:
        fn: The model, called as `fn(params, *args, **kwargs)`.
        params: The model's parameters, as any pytree: a dict, Flax variables, an NNX or Equinox module.
        *args: An example of the arguments of `fn` after `params`.
        recipe: What to quantize, and how. The default is int8 weights and calibrated int8 activations.
        **kwargs: An example of the keyword arguments of `fn`.

    Returns:
        A `Plan`, whose methods calibrate, train, convert and run the model.

    Raises:
        ValueError: If `fn` has nothing to quantize, or a rule of the recipe matches no site.

    Examples:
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
    call = _call(args, kwargs)
    model = prepare_model(fn, recipe, partition_params(fn, params, call), call)
    return Plan(model, kwargs, CallWatcher.of_example(fn, args, kwargs))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """A model's quantization plan, as `prepare` returns it.

    It is hashable and static under `jit`, and holds none of the parameters.

    `apply` and `infer` pass on to `fn` only their own keyword arguments. The other methods also pass on those that
    `prepare` got, unless they are given others.
    """

    _model: PreparedModel
    _kwargs: dict[str, Any] = dataclasses.field(compare=False)
    _watcher: CallWatcher = dataclasses.field(compare=False)
    # Each plan compiles for itself, so that its programs and their constants are freed with it.
    _compiled: dict[Any, Any] = dataclasses.field(compare=False, default_factory=dict, init=False)

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the quantized sites.

        A name is a parameter's path, followed by `#2` and so on for its later uses.

        A full-integer plan's other ops are named after the last product before them, as in `conv/kernel/add`.
        """
        return self._summary.sites

    @property
    def recipe(self) -> Recipe:
        """The recipe that the plan was prepared with. It prints as the call that makes it."""
        return self._model.recipe

    def __repr__(self) -> str:
        skipped = "".join("\n  In float: {}: {}".format(*entry.skipped()) for entry in self._summary.in_float)
        return f"Plan of {len(self.sites)} sites: {', '.join(self.sites)}{skipped}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self._model, self._kwargs, self._watcher)

    def graph(self) -> str:
        """Returns the graph that `infer` runs for the example, as text to print.

        Returns:
            A line for each op. The types in it show which values are integers.

        Examples:
            >>> plan = jaxq.prepare(lambda w, x: jax.nn.relu(x @ w), jnp.ones((4, 2)), jnp.ones((1, 4)))
            >>> print(plan.graph())
            params: qint8[4, 2] per channel on axis 1
            x: float32[1, 4]
            %0: qint8[1, 4] per tensor = quantize(x, grid of params)
            %1: float32[1, 2] = quantized_dot_general(%0, params)  # site params
            %2: float32[1, 2] = relu(%1)
            return %2
        """
        return self._summary.graph_text

    def calibrate(self, params: Any, batches: Iterable[Any] = (), /, **kwargs: Any) -> dict[str, Any]:
        """Chooses every scale and zero point from the weights and from the float model's activations on `batches`.

        Args:
            params: The float parameters, with the structure and shapes that `prepare` got.
            batches: The data to run the float model on. Each batch is a tuple of arguments or a `Batch`. Only static
                activations, `smooth` and `method="weighted"` need any.
            **kwargs: Keyword arguments of `fn`. They override those that `prepare` got.

        Returns:
            The `qstate`, a pytree of floats that an optimizer can train. Its scales are held as logarithms.

        Raises:
            ValueError: If batches are needed and there are none, or they give a static activation no finite value.
        """
        qstate, outliers = calibrate(self._model, self._params(params), self._calls(batches, kwargs))
        warn_of_outliers(outliers, can_smooth=not self.recipe.full_integer)
        return qstate

    def apply(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the quantized model from its float parameters, for quantization-aware training (QAT).

        It computes `infer` of `convert`, and is differentiable in `params` and `qstate`. The gradient is the
        straight-through estimator, with learned step sizes.

        Args:
            params: The float parameters, with the structure and shapes that `prepare` got.
            qstate: The scales and zero points, from `calibrate` or from training.
            *args: The arguments of `fn` after `params`.
            **kwargs: Keyword arguments of `fn`.

        Returns:
            The result of `fn`, computed with quantized weights and activations.
        """
        return self._run(inference.apply, _call(args, kwargs), self._partitioned(params), qstate)

    def update_ranges(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Moves the range of each calibrated activation towards that of one batch, as a moving average.

        Each end of a range becomes `momentum * old + (1 - momentum) * new`. The keyword `momentum` defaults to 0.99,
        unless `fn` has one of that name. This costs a forward pass in float, and can be called inside a training step.

        Args:
            params: The float parameters, with the structure and shapes that `prepare` got.
            qstate: The scales and zero points, from `calibrate` or from training.
            *args: The arguments of `fn` after `params`, or one `Batch`.
            **kwargs: `momentum`, and keyword arguments of `fn`, which override those that `prepare` got.

        Returns:
            A `qstate` of the same structure, in which only the activations' entries have changed.

        Examples:
            >>> w, x = jnp.ones((4, 2)), jnp.ones((1, 4))
            >>> plan = jaxq.prepare(lambda w, x: x @ w, w, x)
            >>> qstate = plan.update_ranges(w, plan.calibrate(w, [(x,)]), 3 * x, momentum=0.5)
            >>> plan.apply(w, qstate, 3 * x).round(3).tolist()  # The range now ends at 2.
            [[8.0, 8.0]]
        """
        momentum = _MOMENTUM if self._passes_on("momentum") else kwargs.pop("momentum", _MOMENTUM)
        if not is_tracer(momentum) and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must lie between 0 and 1, got {momentum!r}. Try 0.99.")
        with carriers_are_leaves(True):
            return self._jitted(update_ranges)(
                self._one_batch(args, kwargs), self._partitioned(params), qstate, momentum
            )

    def convert(self, params: Any, qstate: Any) -> dict[str, Any]:
        """Converts the float parameters to the quantized model that you ship.

        The weights become packed integers, one at a time. The result is made of plain dicts, so `jaxq.load` reads it
        back without `like`.

        Args:
            params: The float parameters, with the structure and shapes that `prepare` got.
            qstate: The scales and zero points, from `calibrate` or from training.

        Returns:
            The `qmodel`, which is `{"params": {path: QTensor or array}, "activations": {site: QParams}}`.

        Raises:
            ValueError: If `params` or `qstate` does not fit the plan, or a weight or a scale is NaN or infinite.
        """
        model, found = fitting.for_qstate(self._model, qstate), self._params(params)
        validation.check_as_prepared(model, found)
        folding = Folding.of(model, found, qstate)
        validation.check_finite(model, found, qstate, folding.folds)
        return as_qmodel(model, convert(found, qstate, folding))

    def infer(self, qmodel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a converted model.

        Under `jit` the result equals that of `apply`, bit for bit.

        Args:
            qmodel: The converted model, from `convert`.
            *args: The arguments of `fn` after `params`.
            **kwargs: Keyword arguments of `fn`.

        Returns:
            The result of `fn`, computed with quantized weights and activations.

        Raises:
            ValueError: If `qmodel` does not fit the plan.
        """
        # Check this first, because `jit` may reject a wrong object with an error of its own.
        if type(qmodel) is not dict or qmodel.keys() != {"params", "activations"}:
            validation.check_is_qmodel(qmodel)
        return self._run(inference.infer, _call(args, kwargs), qmodel)

    def report(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> Report:
        """Measures each site's size and error, and lists what stays in float.

        The model runs once per site, with that site alone quantized.

        With the keyword `metric`, each row also gets `metric(float_result, quantized_result)`. It must return one
        number, of which higher is better, such as the share of predictions that agree. If `fn` has a `metric` of its
        own, the keyword goes to `fn` instead.

        Args:
            params: The float parameters, with the structure and shapes that `prepare` got.
            qstate: The scales and zero points, from `calibrate` or from training.
            *args: The arguments of `fn` to measure on, or one `Batch`.
            **kwargs: `metric`, and keyword arguments of `fn`, which override those that `prepare` got.

        Returns:
            A `Report`, which prints as a table.
        """
        metric = kwargs.pop("metric") if callable(kwargs.get("metric")) and not self._passes_on("metric") else None
        model, found = fitting.for_qstate(self._model, qstate), self._params(params)
        return make_report(model, found, qstate, self._watcher.see(self._one_batch(args, kwargs)), metric)

    def search(
        self,
        params: Any,
        batches: Iterable[Any],
        /,
        max_bytes: int,
        *,
        wider: Spec | Iterable[Spec] = _INT8_WEIGHTS,
        metric: Metric | None = None,
    ) -> Recipe:
        """Finds a mixed-precision recipe whose converted model takes at most `max_bytes`.

        It starts from this plan's recipe, and raises the weights that hurt most for their size to one of the `wider`
        Specs. It also prints the recipe, so that you can paste it into your code.

        Args:
            params: The float parameters, with the structure and shapes that `prepare` got.
            batches: The data to calibrate on, and to measure harm on as `report` does. Each batch is a tuple of
                arguments or a `Batch`.
            max_bytes: The largest size allowed for the converted model.
            wider: The Spec, or Specs, that a weight may be raised to. The default is int8.
            metric: A score as in `report`. If it is given, harm is measured by it.

        Returns:
            This plan's recipe with rules for the raised weights. Pass it to `prepare`.

        Raises:
            ValueError: If this plan's own recipe already takes more than `max_bytes`.
        """
        specs: list[Any] = (
            [wider] if isinstance(wider, Spec) else list(wider) if isinstance(wider, Iterable) else [None]
        )
        if not specs or not all(isinstance(spec, Spec) for spec in specs):
            raise TypeError(f"wider must be a Spec or a list of them, got {wider!r}. Write jaxq.Spec(jaxq.qint8).")
        if not isinstance(max_bytes, numbers.Real) or not (metric is None or callable(metric)):
            raise TypeError("max_bytes must be a number and metric a function. Write search(params, [(x,)], 10**6).")
        check_max_bytes(max_bytes)
        found, calls = self._params(params), listed_calls(self._calls(batches, {}))
        print(recipe := search(self._model, found, calls, max_bytes, specs, metric))
        return recipe

    def gptq(self, params: Any, qstate: Any, batches: Iterable[Any], /, **kwargs: Any) -> Any:
        """Rounds each weight onto its grid with GPTQ, so that its layer's output on `batches` changes least.

        Convert the result with this same `qstate`, because calibrating again would move the grids. Two keywords are
        GPTQ's own, unless `fn` has one of that name:

        - `sequential=True` is slower and more accurate. Each layer sees the layers before it quantized, and makes up
          for their error too.
        - `keep_zeros=True` keeps the zeros of pruned weights.

        Args:
            params: The float parameters, with the structure and shapes that `prepare` got.
            qstate: The scales and zero points that define the grids, from `calibrate`.
            batches: At least one batch. Each is a tuple of arguments or a `Batch`.
            **kwargs: `sequential`, `keep_zeros`, and keyword arguments of `fn`, which override those that `prepare`
                got.

        Returns:
            A copy of `params` in which each quantized weight is still float, but lies on its grid.
        """
        sequential, keep_zeros = (
            not self._passes_on(name) and bool(kwargs.pop(name, False)) for name in ("sequential", "keep_zeros")
        )
        model, found = fitting.for_qstate(self._model, qstate), self._params(params)
        calls = listed_calls(self._calls(batches, kwargs))
        return round_weights(model, found, qstate, calls, sequential, keep_zeros).combine()

    @functools.cached_property
    def _summary(self) -> Summary:
        return summarize_model(self._model)

    def _passes_on(self, keyword: str) -> bool:
        """Whether a keyword belongs to the user's function, and so is not an option of the plan's method."""
        return keyword in self._kwargs or takes(self._model.example.fn, keyword)

    def _partitioned(self, params: Any) -> Partitioned:
        return partition(params, "params", self._model.prequantized)

    def _params(self, params: Any) -> Partitioned:
        return validation.checked_params(self._model, self._partitioned(params))

    def _one_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Partitioned:
        is_batch, kwargs = len(args) == 1 and isinstance(args[0], Batch), self._kwargs | kwargs
        return call_of(args[0], kwargs) if is_batch else _call(args, kwargs)

    def _calls(self, batches: Iterable[Any], kwargs: dict[str, Any]) -> Iterator[Partitioned]:
        calls = (call_of(batch, self._kwargs | kwargs) for batch in iterable(batches))
        return warn_of_many_shapes(map(self._watcher.see, calls))

    def _run(self, fn: Callable[..., Partitioned], call: Partitioned, *state: Any) -> Any:
        with carriers_are_leaves(True):
            untraced = self._model.returns_qtensors and not any(map(is_tracer, jax.tree.leaves((call, state))))
            return self._jitted(fn)(call, *state, keep_carriers=not untraced).combine()

    def _jitted(self, fn: Callable[..., Any]) -> Any:
        """Returns `fn(model, call, ...)` under `jit`, so that the checks in it run only once per signature."""
        if fn not in self._compiled:
            model, watcher = self._model, self._watcher  # Holding `self` would keep the plan alive.

            def traced(call: Partitioned, *args: Any, **static: Any) -> Any:
                watcher.see(call)
                return fn(model, call, *args, **static)

            traced.__name__ = fn.__name__
            self._compiled[fn] = jax.jit(traced, static_argnames="keep_carriers")
        return self._compiled[fn]


def prepared_call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[PreparedModel, Partitioned]:
    """Gives an exporter the model behind a plan, and a call whose keywords default to those that `prepare` got."""
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a Plan, got {type(plan).__name__}. Pass the path, the plan, qmodel, an example.")
    return plan._model, _call(args, plan._kwargs | kwargs)


def _call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Partitioned:
    refuse_batch(args)
    with carriers_are_leaves(True):
        return partition((args, kwargs), "An argument")
