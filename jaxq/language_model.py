"""The best post-training recipe that we know for a language model, as one call."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from jaxq.calibrate.ranges import is_symmetric
from jaxq.calibrate.spec import Spec, usual_method
from jaxq.collect.batches import Batch, as_batch, call_of, iterable, listed_calls, warn_of_many_shapes
from jaxq.core import checks
from jaxq.core.qtype import iq4_nl, qint4, qint8
from jaxq.core.two_level import byte_multipliers
from jaxq.graph.trees import Partitioned
from jaxq.methods.calibration.method import calibrate
from jaxq.methods.calibration.outliers import warn_of_outliers
from jaxq.methods.gptq.method import round_weights
from jaxq.methods.gptq.solver import FOR_TEXT
from jaxq.methods.layer_widths import rules_for_size
from jaxq.plan import Plan
from jaxq.planning.activation_grids import row_name
from jaxq.planning.call_warnings import CallWatcher
from jaxq.planning.prepared import PreparedModel, prepare_model
from jaxq.planning.prequantized import partition_params
from jaxq.planning.recipe import Recipe, matches
from jaxq.runtime import validation

_INT4 = Spec(qint4, block_size=32, scale_dtype=jnp.float16)
# For each target, the most faithful recipe of 4.5 bits that it can run.
_BEST = {
    "jax": Recipe(Spec(iq4_nl, block_size=32, scale_dtype=jnp.float16), None, rotate=True),
    "onnx": Recipe(_INT4, None, rotate=True),
    "hf": Recipe(dataclasses.replace(_INT4, scale_dtype=jnp.bfloat16), None),
}
_EXEMPT_SHARE = 0.1  # At most this share of the sites keeps its activations in float.


def quantize_language_model(
    fn: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    /,
    recipe: Recipe | None = None,
    *,
    target: str = "jax",
    max_bytes: float | None = None,
) -> tuple[Plan, dict[str, Any]]:
    """Quantizes a language model in one call, with `prepare`, `calibrate`, `gptq` and `convert`.

    It does what `recipe` says, and makes these choices where that is silent:

    - An embedding that is also the output layer is int8 and weight-only. For `"hf"` it stays in float.
    - Weights under 8 bits get signed scales, or else weighted ranges, in place of the default method.
    - Such weights are smoothed, and so are quantized activations, if the target has a place for the factors.
    - GPTQ is sequential if any weights have under 8 bits, or any activations are static.
    - Where a static range is still mostly one outlier, the activation stays in float, at a tenth of the sites at most.

    `plan.recipe` shows the outcome. Prepare with that recipe to run the saved model in another process.

    Args:
        fn: The model, called as `fn(params, *args, **kwargs)`.
        params: The model's parameters, as in `prepare`.
        batches: The calibration data, as in `Plan.calibrate`. The first batch is also the example for `prepare`.
        recipe: The types and rules, which must not be full-integer. The default is the most faithful one of 4.5
            bits for the target.
        target: Where the model is to run: `"jax"` for `plan.infer`, `"onnx"` for `onnx.save`, or `"hf"` for `hf.save`.
        max_bytes: A size for the converted model. What the recipe leaves of it is spent on int8 for the weights, or
            the layers of a stack, whose error matters most.

    Returns:
        The plan and its converted model, as a pair.

    Examples:
        >>> params, tokens = {"table": jnp.eye(8), "w": jnp.ones((8, 8))}, jnp.arange(8)
        >>> plan, qmodel = jaxq.quantize_language_model(lambda p, tokens: p["table"][tokens] @ p["w"], params, [tokens])
        >>> qmodel["params"]["w"].dtype, plan.infer(qmodel, tokens).shape
        (iq4_nl, (8, 8))
    """
    if not isinstance(target, str) or target not in _BEST:
        raise ValueError(f"target must be one of {', '.join(map(repr, _BEST))}, got {target!r}.")
    checks.check_max_bytes(max_bytes)
    recipe = _BEST[target] if recipe is None else recipe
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

    rules = [(glob, own and _with_best_methods(own, target)) for glob, own in recipe.rules]
    model = with_rules(dataclasses.replace(_with_best_methods(recipe, target), rules=()), rules)
    found = validation.checked_params(model, found)
    # Where the only errors are those of 8-bit rounding, a sequential correction would fit their noise.
    is_narrow = any(site.stored.spec.dtype.bits < 8 for site in model.program.sites)
    sequential = is_narrow or any(site.is_static for site in model.program.sites)
    if tied := _tied_output_layers(model, found):
        # transformers cannot tie a quantized embedding.
        table = None if target == "hf" else Recipe(Spec(qint8), None, gradients=recipe.gradients)
        model = with_rules(model.recipe, ((path, table) for path in tied))

    qstate, outliers = calibrate(model, found, calls)
    if exempt := _exemptions(model, outliers):
        model = with_rules(model.recipe, exempt)
        qstate, outliers = calibrate(model, found, calls)
    splits_stacks = target != "hf"  # `hf.save` cannot take a layer that is stored apart from its stack.
    if max_bytes is not None and (wider := rules_for_size(model, found, qstate, calls[0], max_bytes, splits_stacks)):
        model = with_rules(model.recipe, wider)
        qstate, outliers = calibrate(model, found, calls)
    warn_of_outliers(outliers)
    plan = Plan(model, {}, CallWatcher.of_example(fn, first.args, first.kwargs))  # Each batch has its own keywords.
    # The stronger damping was tuned for narrow weights. At 8 bits it holds back a correction that helps.
    rounded = round_weights(model, found, qstate, calls, sequential, damping=FOR_TEXT if is_narrow else None)
    return plan, plan.convert(rounded.combine(), qstate)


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


def _with_best_methods(recipe: Recipe, target: str) -> Recipe:
    weights, smooth = recipe.weights, recipe.smooth
    is_narrow = weights.dtype.bits < 8
    if is_narrow and weights.method == usual_method(weights.dtype, weights.block_size, False, weights.scale_dtype):
        has_two_levels = weights.multiplier_bits or byte_multipliers(weights.scale_dtype)
        may_have_signs = is_symmetric(weights.dtype, weights.symmetric) and not has_two_levels
        weights = dataclasses.replace(weights, method="signed" if may_have_signs else "weighted")
    if smooth is None and target != "hf" and (is_narrow or recipe.activations is not None):
        smooth = True
    return dataclasses.replace(recipe, weights=weights, smooth=smooth)
