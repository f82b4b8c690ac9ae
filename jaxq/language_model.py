"""The best post-training recipe that we know for a language model, as one call."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from jaxq.calibrate.spec import Spec, usual_method
from jaxq.collect.batches import Batch, as_batch, call_of, iterable, listed_calls, warn_of_many_shapes
from jaxq.core.qtype import qint4, qint8
from jaxq.graph.trees import Partitioned
from jaxq.methods.calibration.method import calibrate
from jaxq.methods.calibration.outliers import warn_of_outliers
from jaxq.methods.gptq.method import round_weights
from jaxq.plan import Plan
from jaxq.planning.activation_grids import row_name
from jaxq.planning.call_warnings import CallWatcher
from jaxq.planning.prepared import PreparedModel, prepare_model
from jaxq.planning.prequantized import partition_params
from jaxq.planning.recipe import Recipe, matches
from jaxq.runtime import validation

_INT4 = Recipe(Spec(qint4, block_size=64), None)
_EXEMPT_SHARE = 0.1  # At most this share of the sites keeps its activations in float.


def quantize_language_model(
    fn: Callable[..., Any], params: Any, batches: Iterable[Any], /, recipe: Recipe = _INT4
) -> tuple[Plan, dict[str, Any]]:
    """Quantizes a language model in one call, with `prepare`, `calibrate`, `gptq` and `convert`.

    It adds these choices to `recipe`:

    - An embedding that is also the output layer is int8 and weight-only.
    - Weights under 8 bits get weighted ranges in place of the default method, and quantized activations are smoothed.
    - GPTQ is sequential if any weights have under 8 bits, or any activations are static.
    - Where a static range is still mostly one outlier, the activation stays in float, at a tenth of the sites at most.

    `plan.recipe` shows the outcome. Prepare with that recipe to run the saved model in another process.

    Args:
        fn: The model, called as `fn(params, *args, **kwargs)`.
        params: The model's parameters, as in `prepare`.
        batches: The calibration data, as in `Plan.calibrate`. The first batch is also the example for `prepare`.
        recipe: The types and rules, which must not be full-integer. The default is weight-only int4 in blocks of 64.

    Returns:
        The plan and its converted model, as a pair.

    Examples:
        >>> params, tokens = {"table": jnp.eye(8), "w": jnp.ones((8, 8))}, jnp.arange(8)
        >>> plan, qmodel = jaxq.quantize_language_model(lambda p, tokens: p["table"][tokens] @ p["w"], params, [tokens])
        >>> qmodel["params"]["w"].dtype, plan.infer(qmodel, tokens).shape
        (qint4, (8, 8))
    """
    if not isinstance(recipe, Recipe) or recipe.full_integer:
        raise TypeError(
            f"recipe must be a Recipe that is not full-integer, got {recipe!r}. Use jaxq.prepare for those."
        )
    batches = listed_calls(map(as_batch, iterable(batches)))

    first, calls = batches[0], list(warn_of_many_shapes(call_of(batch, {}) for batch in batches))
    example = call_of(Batch(*first.args, **first.kwargs), {})
    found = partition_params(fn, params, example)

    def with_rules(recipe: Recipe, rules: Iterable[tuple[str, Recipe | None]]) -> PreparedModel:
        return prepare_model(fn, dataclasses.replace(recipe, rules=(*rules, *recipe.rules)), found, example)

    rules = [(glob, own and _with_best_methods(own)) for glob, own in recipe.rules]
    model = with_rules(dataclasses.replace(_with_best_methods(recipe), rules=()), rules)
    found = validation.checked_params(model, found)
    # Where the only errors are those of 8-bit rounding, a sequential correction would fit their noise.
    sequential = any(site.is_static or site.stored.spec.dtype.bits < 8 for site in model.program.sites)
    if tied := _tied_output_layers(model, found):
        table = Recipe(Spec(qint8), None, gradients=recipe.gradients)
        model = with_rules(model.recipe, ((path, table) for path in tied))

    qstate, outliers = calibrate(model, found, calls)
    if exempt := _exemptions(model, outliers):
        model = with_rules(model.recipe, exempt)
        qstate, outliers = calibrate(model, found, calls)
    warn_of_outliers(outliers)
    plan = Plan(model, {}, CallWatcher.of_example(fn, first.args, first.kwargs))  # Each batch has its own keywords.
    return plan, plan.convert(round_weights(model, found, qstate, calls, sequential).combine(), qstate)


def _tied_output_layers(model: PreparedModel, params: Partitioned) -> list[str]:
    """Returns the paths of the weights that are also embeddings and that no rule matches.

    They are found by array identity, because `model.tied` leaves out smoothed weights.
    """
    arrays, rules = model.arrays(params), model.recipe.rules
    tables = {id(arrays[path]) for path in (*model.program.lookups, *model.tied)}
    tied = (site for site in model.program.sites if id(arrays[site.view.path]) in tables)
    return list(dict.fromkeys(s.view.path for s in tied if not any(matches(g, s.name, s.view.path) for g, _ in rules)))


def _exemptions(model: PreparedModel, outliers: Iterable[str]) -> list[tuple[str, Recipe]]:
    """Rules that leave the activations with the worst outliers in float."""
    sites = {row_name(site.name, layer): site for site in model.program.sites for layer in site.layers.indices()}
    worst = list(outliers)[: int(_EXEMPT_SHARE * len(sites))]
    return [(name, dataclasses.replace(sites[name].recipe, activations=None, rules=())) for name in worst]


def _with_best_methods(recipe: Recipe) -> Recipe:
    """Adds weighted ranges under 8 bits, and smoothing if the activations are quantized.

    A weight-only recipe is not smoothed, because GPTQ gains nothing from it there.
    """
    weights = recipe.weights
    if weights.dtype.bits < 8 and weights.method == usual_method(
        weights.dtype, weights.block_size, False, weights.scale_dtype
    ):
        weights = dataclasses.replace(weights, method="weighted")
    return dataclasses.replace(recipe, weights=weights, smooth=recipe.smooth or recipe.activations is not None)
