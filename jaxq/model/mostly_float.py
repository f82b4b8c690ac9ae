"""The warning for a plan that leaves most of a model in float although no rule asked for that."""

from typing import TYPE_CHECKING

from jaxq.core.warn import warn
from jaxq.model.reasons import InFloat, Reason
from jaxq.model.recipe import rule_for

if TYPE_CHECKING:
    from jaxq.model.prepared import PreparedModel

_SHOWN = 3  # of the largest weights


def warn_if_mostly_float(model: "PreparedModel", candidates: list[tuple[str, str]]) -> None:
    """`candidates` has the name and path of each product with a parameter. What is meant to be float does not count."""
    paths, quantized = dict(candidates), model.weights.keys() | model.given.keys()
    others = quantized | model.tied.keys() | model.state

    def is_meant(entry: InFloat, path: str) -> bool:
        # The rule for a weight also speaks for its mask, and for the parameter that it is multiplied by.
        owners = entry.details if entry.reason in (Reason.WEIGHT_INPUT, Reason.OTHER_OPERAND) else ()
        is_ruled = any(rule_for(model.recipe, entry.site, each)[1] is None for each in (path, *owners))
        return is_ruled or entry.reason in (Reason.RULE, Reason.EXPERTS_OFF)

    unasked = {
        path: entry
        for entry in model.in_float
        if (path := paths.get(entry.site, entry.site)) in model.avals
        if path not in others and not is_meant(entry, path)
    }
    in_float, in_codes = (sum(model.avals[path].size for path in group) for group in (unasked, quantized))
    if in_float > in_codes:
        largest = sorted(unasked, key=lambda path: -model.avals[path].size)[:_SHOWN]
        reasons = "".join("\n  {}: {}".format(*unasked[path].skipped()) for path in largest)
        warn(
            f"{in_float / (in_float + in_codes):.0%} of the weights stay in float, and no rule says so. Printing the "
            f"plan lists them all. If that is meant, add rules such as ({largest[0]!r}, None). The largest:{reasons}"
        )
