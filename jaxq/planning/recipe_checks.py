"""Checks that a recipe does to a model what its user is likely to have meant."""

import math
from collections.abc import Collection, Mapping, Set

from jaxq.core.warn import warn
from jaxq.planning.program import Program
from jaxq.planning.reasons import InFloat, Reason
from jaxq.planning.recipe import matches, rule_for
from jaxq.planning.roles import Weight
from jaxq.planning.single_layers import as_layer_glob, is_in_stack

_LARGEST_SHOWN = 3  # The warning about float weights names this many.


def check_something_is_quantized(program: Program, has_other_codes: bool) -> None:
    if not program.candidates and not has_other_codes:
        reasons = "".join("\n  {}: {}".format(*entry.skipped()) for entry in program.in_float)
        raise ValueError(
            "fn has no dot or convolution with an array of params, so there is nothing to quantize. "
            f"It is called as fn(params, *args), and must multiply its weights as they are stored there.{reasons}"
        )


def check_rules_match(program: Program) -> None:
    others = [(name, name) for name in (*program.flow.names, *program.lookups)]
    targets = list(dict.fromkeys([(each.name, each.path) for each in program.candidates] + others))
    # A rule of None may also name a parameter that stays in float anyway, to say that this is intended.
    in_float = [(entry.site, entry.site) for entry in program.in_float if entry.site in program.parameters]

    def names_a_layer(glob: str) -> bool:
        glob, layer = as_layer_glob(glob)
        return any(
            is_in_stack(layer, each.stack) and matches(glob, each.name, each.path) for each in program.candidates
        )

    for glob, own in program.context.recipe.rules:
        if names_a_layer(glob) or any(matches(glob, *target) for target in (targets if own else targets + in_float)):
            continue
        if left := [entry for entry in program.in_float if matches(glob, entry.site, entry.site)]:
            site, reason = left[0].skipped()
            raise ValueError(f"The rule {glob!r} matches no site, since {site!r} stays in float: {reason}.")
        stacks = {
            site.name: f", or a layer of its {list(site.view.stack)}" for site in program.sites if site.view.stack
        }
        listed = "".join(f"\n  {name}{stacks.get(name, '')}" for name, _ in targets)
        raise ValueError(f"The rule {glob!r} matches no site. Change it to match one of:{listed}")


def check_shared_weights(program: Program, weights: Mapping[str, Weight]) -> None:
    specs = {site.name: site.stored.spec for site in program.sites}
    ruled_out = {entry.site for entry in program.in_float if entry.reason is Reason.RULE}
    for name, path in ((each.name, each.path) for each in program.candidates):
        if path in weights and (name in ruled_out or specs.get(name, weights[path].spec) != weights[path].spec):
            raise ValueError(
                f"The rules give the uses of {path!r} different weights, at {name!r}, but a parameter is stored "
                "once. Match it by its path, or let the rules differ only in activations."
            )


def warn_if_mostly_float(program: Program, in_float: list[InFloat], quantized: Set[str], tied: Collection[str]) -> None:
    """Warns if most weights stay in float. State does not count, and nor do weights that a rule leaves in float."""
    paths = {candidate.name: candidate.path for candidate in program.candidates}
    sizes = {path: math.prod(value.shape) for path, value in program.parameters.items()}
    others = {*quantized, *tied, *program.context.state}

    def is_meant(entry: InFloat, path: str) -> bool:
        # The rule for a weight also covers its mask, and the parameter that it is multiplied by.
        owners = entry.details if entry.reason in (Reason.WEIGHT_INPUT, Reason.OTHER_OPERAND) else ()
        is_ruled = any(rule_for(program.context.recipe, entry.site, each)[1] is None for each in (path, *owners))
        return is_ruled or entry.reason in (Reason.RULE, Reason.EXPERTS_OFF)

    unasked = {
        path: entry
        for entry in in_float
        if (path := paths.get(entry.site, entry.site)) in sizes
        if path not in others and not is_meant(entry, path)
    }
    as_floats, as_codes = (sum(sizes[path] for path in group) for group in (unasked, quantized))
    if as_floats > as_codes:
        largest = sorted(unasked, key=lambda path: -sizes[path])[:_LARGEST_SHOWN]
        reasons = "".join("\n  {}: {}".format(*unasked[path].skipped()) for path in largest)
        warn(
            f"{as_floats / (as_floats + as_codes):.0%} of the weights stay in float, and no rule says so. Printing the "
            f"plan lists them all. If that is meant, add rules such as ({largest[0]!r}, None). The largest:{reasons}"
        )
