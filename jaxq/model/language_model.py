"""The best post-training recipe that we know for a language model, as one call."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from jaxq.core.qtype import qint4, qint8
from jaxq.model.batches import as_batch, iterable, listed_calls
from jaxq.model.outliers import warn_of_outliers
from jaxq.model.plan import Plan, prepare
from jaxq.model.recipe import Recipe, Spec, matches, rule_for, usual_method
from jaxq.model.sites import row_name

_INT4 = Recipe(Spec(qint4, block_size=64), None)
_EXEMPT_SHARE = 0.1  # of the matrices, at most


def quantize_language_model(
    fn: Callable[..., Any], params: Any, batches: Iterable[Any], /, recipe: Recipe = _INT4
) -> tuple[Plan, dict[str, Any]]:
    """A plan and its converted model, from `prepare`, `calibrate`, `gptq` and `convert`.

    `batches` are as in `calibrate`, and the first is the example. `recipe` has the types and rules. It adds:

    - An embedding that is also the output layer is int8 and weight-only.
    - Weights under 8 bits get weighted ranges in place of the default method, and quantized activations are smoothed.
    - GPTQ is sequential if any weights have under 8 bits, or any activations are static.
    - Where a static range is still mostly one outlier, the activation stays in float: at a tenth of the sites at most.

    `plan.recipe` shows the outcome. Prepare with that to run the saved model in another process.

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

    def prepared(recipe: Recipe) -> Plan:
        plan = prepare(fn, params, *batches[0].args, recipe=recipe, **batches[0].kwargs)
        return dataclasses.replace(plan, _kwargs={})  # a batch's keywords are its own

    rules = [(glob, own and _improved(own)) for glob, own in recipe.rules]
    plan = prepared(dataclasses.replace(_improved(recipe), rules=tuple(rules)))
    found = plan._params(params)
    calls = list(plan._calls(batches, {}))
    program = plan._model.program(found, calls[0])
    # By the arrays, since a plan does not tie two keys if it smooths one of them.
    arrays = plan._model.arrays(found)
    tables = {id(arrays[path]) for path in (*program.lookups, *plan._model.tied)}
    tied = (site for site in program.sites if id(arrays[site.view.path]) in tables)
    unruled = (site.view.path for site in tied if not any(matches(g, site.name, site.view.path) for g, _ in rules))
    if wide := [(path, Recipe(Spec(qint8), None)) for path in dict.fromkeys(unruled)]:
        plan = prepared(dataclasses.replace(plan.recipe, rules=(*wide, *rules)))

    qstate, outliers = plan._calibrate(found, calls)
    sites = {row_name(site.name, layer): site for site in program.sites for layer in site.layers()}
    exempt = []
    for name in list(outliers)[: int(_EXEMPT_SHARE * len(sites))]:
        site = sites[name]
        _, own = program.assigned.layer_rules.get(name) or rule_for(plan.recipe, site.name, site.view.path)
        exempt.append((name, own and dataclasses.replace(own, activations=None, rules=())))
    if exempt:
        plan = prepared(dataclasses.replace(plan.recipe, rules=(*exempt, *plan.recipe.rules)))
        qstate, outliers = plan._calibrate(found, calls)
    warn_of_outliers(outliers)
    # Where the only errors are those of 8-bit rounding, a sequential correction fits their noise.
    sequential = any(site.is_static or site.stored.spec.dtype.bits < 8 for site in program.sites)
    return plan, plan.convert(plan._gptq(found, qstate, calls, sequential, False), qstate)


def _improved(recipe: Recipe) -> Recipe:
    """With weights alone, GPTQ gains nothing from smoothing."""
    weights = recipe.weights
    if weights.dtype.bits < 8 and weights.method == usual_method(
        weights.dtype, weights.block_size, False, weights.scale_dtype
    ):
        weights = dataclasses.replace(weights, method="weighted")
    return dataclasses.replace(recipe, weights=weights, smooth=recipe.smooth or recipe.activations is not None)
