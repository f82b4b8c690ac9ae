"""Post-training quantization (PTQ) and quantization-aware training (QAT) of a model, without rewriting it."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxq.core.checks import is_tracer
from jaxq.core.grad_carrier import carriers_are_leaves
from jaxq.core.qtype import qint8
from jaxq.model import calibration, fitting, folding, gptq, inference, measure, search, validation
from jaxq.model.batches import Batch, call_of, iterable, listed_calls, refuse_batch
from jaxq.model.given import partition_params
from jaxq.model.mistakes import CallWatcher, takes, warn_of_many_shapes
from jaxq.model.outliers import warn_of_outliers
from jaxq.model.prepared import PreparedModel, prepare_model
from jaxq.model.recipe import Recipe, Spec
from jaxq.model.report import Report
from jaxq.model.trees import Partitioned, partition

_INT8, _INT8_WEIGHTS = Recipe(), Spec(qint8)


def prepare(fn: Callable[..., Any], params: Any, /, *args: Any, recipe: Recipe = _INT8, **kwargs: Any) -> "Plan":
    """Plan the quantization of every dot and convolution in `fn(params, *args, **kwargs)` that has a weight.

    `params` is any pytree: a dict, Flax variables, an NNX or Equinox module. Nothing is computed, so its arrays
    and those of the example may be `jax.ShapeDtypeStruct`s. Leaves that are not arrays are static.

    A weight that is a QTensor already, as from `jaxq.hf.load`, looks like a float array to `fn`. It keeps its codes,
    and the recipe sets only its activations.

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
        """The names of the quantized sites: a parameter's path, and `#2` and so on for its later uses.

        A full-integer plan's other ops are named after the last product before them, as in `conv/kernel/add`.
        """
        return self._model.sites

    @property
    def recipe(self) -> Recipe:
        """What it was prepared with. Printed, it is the call that makes it."""
        return self._model.recipe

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

        Each batch is a tuple of arguments or a `Batch`, on which the float model is run. Only static activations,
        `smooth` and `method="weighted"` need any.
        """
        found = self._params(params)
        qstate, outliers = self._calibrate(found, self._calls(batches, kwargs))
        warn_of_outliers(outliers, can_smooth=not self.recipe.full_integer)
        return qstate

    def apply(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The result for QAT, differentiable in `params` and `qstate`. It is `infer` of `convert`.

        The gradient is the straight-through estimator, with learned step sizes.
        """
        return self._run(inference.apply, _call(args, kwargs), partition(params, "params", self._model.given), qstate)

    def convert(self, params: Any, qstate: Any) -> dict[str, Any]:
        """The model to ship: `{"params": {path: QTensor or array}, "activations": {site: QParams}}`.

        Weights are packed integers, made one at a time. Being plain dicts, it loads again without `like`.
        """
        plan = self._fitted(qstate)
        found = plan._params(params)
        validation.check_as_prepared(plan._model, found)
        folder = plan._folder(found, qstate)
        validation.check_finite(plan._model, found, qstate, folder.vectors)
        return inference.convert(plan._model, found, qstate, folder)

    def infer(self, qmodel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The converted model's result. Under `jit` it equals that of `apply`, bit for bit."""
        if type(qmodel) is not dict or qmodel.keys() != {"params", "activations"}:  # perhaps no tree that jit takes
            validation.check_is_qmodel(qmodel)
        return self._run(inference.infer, _call(args, kwargs), qmodel)

    def report(self, params: Any, qstate: Any, /, *args: Any, **kwargs: Any) -> Report:
        """Each site's size and error on these arguments or one `Batch`, and what stays in float. It runs once per site.

        With the keyword `metric`, each row also gets `metric(float_result, quantized_result)`: one number, of which
        higher is better, such as the share of predictions that agree. If `fn` has a `metric` of its own, it goes there.
        """
        metric = kwargs.pop("metric") if callable(kwargs.get("metric")) and not self._passes_on("metric") else None
        plan = self._fitted(qstate)
        found = plan._params(params)
        qmodel = inference.convert(plan._model, found, qstate, plan._folder(found, qstate))
        is_batch, kwargs = len(args) == 1 and isinstance(args[0], Batch), self._kwargs | kwargs
        return plan._report(
            found, qstate, qmodel, call_of(args[0], kwargs) if is_batch else _call(args, kwargs), metric
        )

    def search(
        self,
        params: Any,
        batches: Iterable[Any],
        /,
        max_bytes: int,
        *,
        wider: Spec | Iterable[Spec] = _INT8_WEIGHTS,
        metric: measure.Metric | None = None,
    ) -> Recipe:
        """A mixed-precision recipe whose converted model takes at most `max_bytes`. It is printed too, to paste.

        From this plan's recipe, it raises the weights that hurt most for their size to one of the `wider` Specs.
        Harm is measured on `batches`, as in `report`, and by `metric` if there is one.
        """
        specs = [wider] if isinstance(wider, Spec) else list(wider) if isinstance(wider, Iterable) else [None]
        if not specs or not all(isinstance(spec, Spec) for spec in specs):
            raise TypeError(f"wider must be a Spec or a list of them, got {wider!r}. Write jaxq.Spec(jaxq.qint8).")
        if not isinstance(max_bytes, numbers.Real) or not (metric is None or callable(metric)):
            raise TypeError("max_bytes must be a number and metric a function. Write search(params, [(x,)], 10**6).")
        model, found = self._model, self._params(params)
        calls = listed_calls(call_of(batch, self._kwargs) for batch in iterable(batches))
        program = model.program(found, calls[0])

        def tried(plan: Plan) -> tuple[int, dict[str, search.Trial]]:
            qstate, _ = plan._calibrate(found, calls)
            is_start, plan = plan is self, plan._fitted(qstate)
            qmodel = inference.convert(plan._model, found, qstate, plan._folder(found, qstate))
            if (size := measure.size_of(qmodel)) > max_bytes and is_start:
                raise ValueError(
                    f"This plan's own recipe takes {size:,} bytes, more than max_bytes={max_bytes:,}. "
                    "Search from a plan with fewer bits: weights are only raised."
                )
            reports = [plan._report(found, qstate, qmodel, call, metric) for call in calls]
            sizes = {path: qmodel["params"][path].nbytes for path in plan._model.weights}
            sites = [site for site in plan._model.program(found, calls[0]).sites if site.view.path in sizes]
            return size, search.trials(sites, sizes, reports)

        size, start = tried(self)
        recipes = [search.with_weights(model.recipe, program, dict.fromkeys(start, spec)) for spec in specs if spec]
        plans = (Plan(prepare_model(model.fn, each, found, calls[0]), self._kwargs, self._watcher) for each in recipes)
        raised = search.spend(int(min(max_bytes, 2**62)) - size, start, [tried(plan)[1] for plan in plans])
        print(recipe := search.with_weights(model.recipe, program, raised))
        return recipe

    def gptq(self, params: Any, qstate: Any, batches: Iterable[Any], /, **kwargs: Any) -> Any:
        """`params` with each weight on its grid, rounded so that its layer's output on `batches` changes least.

        Convert the result with this same `qstate`: calibrating again would move the grids. Two keywords are GPTQ's own,
        unless `fn` has one of that name:

        - `sequential=True` is slower and more accurate. Each layer sees the layers before it quantized, and makes up
          for their error too.
        - `keep_zeros=True` keeps the zeros of pruned weights.
        """
        own = [not self._passes_on(name) and bool(kwargs.pop(name, False)) for name in ("sequential", "keep_zeros")]
        plan = self._fitted(qstate)
        found = plan._params(params)
        return plan._gptq(found, qstate, listed_calls(plan._calls(batches, kwargs)), *own)

    def _fitted(self, qstate: Any) -> "Plan":
        """The plan that quantizes what `qstate` has entries for. Usually that is this one."""
        model = fitting.for_qstate(self._model, qstate)
        if model is self._model:
            return self
        return self._compiled.setdefault(model.stored, Plan(model, self._kwargs, self._watcher))

    def _gptq(self, params: Partitioned, qstate: Any, calls: list[Partitioned], *options: bool) -> Any:
        return gptq.round_weights(self._model, params, qstate, calls, self._folder(params, qstate), *options).combine()

    def _passes_on(self, keyword: str) -> bool:
        return keyword in self._kwargs or takes(self._model.fn, keyword)

    def _calibrate(self, params: Partitioned, calls: Iterable[Partitioned]) -> tuple[dict[str, Any], dict[str, float]]:
        run, folder = self._jitted(calibration.run_with_taps), functools.partial(self._folder, params)
        return calibration.calibrate(self._model, params, calls, run, folder)

    def _report(
        self, params: Partitioned, qstate: Any, qmodel: Any, call: Partitioned, metric: measure.Metric | None
    ) -> Report:
        with carriers_are_leaves(True):
            outputs = self._jitted(inference.apply)(call, params, qstate, keep_carriers=True).arrays
        run = self._jitted(measure.run_with_one_site)
        return measure.measure(self._model, params, qmodel, call, outputs, run, metric)

    def _folder(self, params: Partitioned, qstate: Any) -> folding.Folder:
        if not self._model.folds:
            return folding.Folder(self._model, {}, qstate)
        vectors = jax.jit(functools.partial(folding.vectors_of_example, self._model))
        return folding.Folder(self._model, self._compiled.setdefault(folding.vectors, vectors)(params), qstate)

    def _params(self, params: Any) -> Partitioned:
        return validation.checked_params(self._model, partition(params, "params", self._model.given))

    def _calls(self, batches: Iterable[Any], kwargs: dict[str, Any]) -> Iterator[Partitioned]:
        return warn_of_many_shapes(call_of(batch, self._kwargs | kwargs) for batch in iterable(batches))

    def _run(self, fn: Callable[..., Partitioned], call: Partitioned, *state: Any) -> Any:
        with carriers_are_leaves(True):
            untraced = self._model.returns_qtensors and not any(map(is_tracer, jax.tree.leaves((call, state))))
            return self._jitted(fn)(call, *state, keep_carriers=not untraced).combine()

    def _jitted(self, fn: Callable[..., Any]) -> Any:
        """`fn(model, call, ...)`, compiled. What it checks is then checked once per signature."""
        if fn not in self._compiled:
            model, watcher = self._model, self._watcher  # not self, which would then outlive its last user

            def traced(call: Partitioned, *args: Any, **static: Any) -> Any:
                watcher.see(call)
                return fn(model, call, *args, **static)

            traced.__name__ = fn.__name__
            self._compiled[fn] = jax.jit(traced, static_argnames=("keep_carriers", "taps"))
        return self._compiled[fn]


def _call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Partitioned:
    refuse_batch(args)
    with carriers_are_leaves(True):
        return partition((args, kwargs), "An argument")
