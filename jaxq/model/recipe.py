"""What to quantize, and how."""

import dataclasses
import fnmatch
from collections.abc import Iterable

from jaxq.calibrate import observers, ranges
from jaxq.core import checks
from jaxq.core.qtype import QType, QTypeLike, as_qtype, qint8


@dataclasses.dataclass(frozen=True, init=False)
class Spec:
    """How the weights or the activations of a layer are quantized.

    Args:
        dtype: The type of the codes, of up to 16 bits.
        granularity: One scale per `"tensor"`, `"channel"` or `"token"`. Weights default to channel and
            activations to tensor.
        block_size: A scale of its own for every so many values along the contracted axis.
        symmetric: The default is symmetric for signed types, except that a calibrated activation that was
            never negative gets all the codes. `False` gives a learned zero point.
        method: One of `choose_qparams` or, for calibrated activations, `"moving_average"`. The default is
            `"minmax"` from 8 bits up and when dynamic. Below that it is `"mse"`, or `"tight"` for blocks of 4 bits
            or more, whose largest values matter more than their squared error says.
        percentile: The share that `"percentile"` covers.
        dynamic: Take an activation's range from each call's own values, with no calibration.

    >>> jaxq.Spec(jaxq.qint4, block_size=128).method
    'tight'
    """

    dtype: QType
    granularity: str | None
    block_size: int | None
    symmetric: bool | None
    method: str
    percentile: float
    dynamic: bool

    def __init__(
        self,
        dtype: QTypeLike,
        *,
        granularity: str | None = None,
        block_size: int | None = None,
        symmetric: bool | None = None,
        method: str | None = None,
        percentile: float = ranges.DEFAULT_PERCENTILE,
        dynamic: bool = False,
    ) -> None:
        dtype = as_qtype(dtype)
        if dtype.bits > 16:
            raise ValueError(f"dtype must have 16 bits at most to be multiplied, got {dtype}. Use jaxq.qint16.")
        if granularity not in (None, "tensor", "channel", "token"):
            raise ValueError(f"granularity must be 'tensor', 'channel' or 'token', got {granularity!r}.")
        if granularity == "token" and not dynamic:
            raise ValueError("granularity='token' cannot be calibrated, as each call has new tokens. Add dynamic=True.")
        if block_size is not None and (block_size := checks.as_int(block_size, "block_size")) < 1:
            raise ValueError(f"block_size must be at least 1, got {block_size}. Pass a positive size, or None.")
        if method is None:
            method = "minmax" if dtype.bits >= 8 or dynamic else "tight" if block_size and dtype.bits >= 4 else "mse"
        ranges.check_method(method, percentile, ranges.METHODS if dynamic else observers.METHODS)
        vars(self).update(
            dtype=dtype,
            granularity=granularity,
            block_size=block_size,
            symmetric=None if symmetric is None else bool(symmetric),
            method=method,
            percentile=float(percentile),
            dynamic=bool(dynamic),
        )


def describe(spec: Spec | None, default_granularity: str) -> str:
    if spec is None:
        return "float"
    blocks = f", blocks of {spec.block_size}" if spec.block_size else ""
    return f"{spec.dtype} per {spec.granularity or default_granularity}{blocks}{', dynamic' * spec.dynamic}"


_INT8 = Spec(qint8)


@dataclasses.dataclass(frozen=True, init=False)
class Recipe:
    """The Specs for a model's weights and activations. `activations=None` is weight-only.

    `rules` are pairs of a glob and a Recipe. The first glob that matches a site's name or its parameter's path
    sets that site's Recipe, and `None` leaves the site in float.

    >>> recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint4), rules=[("head/*", None), ("stem/*", jaxq.Recipe())])
    """

    weights: Spec
    activations: Spec | None
    rules: tuple[tuple[str, "Recipe | None"], ...]

    def __init__(
        self,
        weights: Spec = _INT8,
        activations: Spec | None = _INT8,
        rules: Iterable[tuple[str, "Recipe | None"]] = (),
    ) -> None:
        if not isinstance(weights, Spec):
            raise TypeError(f"weights must be a Spec, got {weights!r}. Write weights=jaxq.Spec(jaxq.qint8).")
        if not isinstance(activations, Spec | None):
            raise TypeError(f"activations must be a Spec or None, got {activations!r}. Write jaxq.Spec(jaxq.qint8).")
        if weights.dynamic or weights.method == "moving_average":
            raise ValueError(
                f"weights cannot be dynamic or a moving average, got {weights}. Those are for activations."
            )
        pairs = []
        for rule in rules:
            match rule:
                case (str() as glob, None | Recipe(rules=()) as recipe):
                    pairs.append((glob, recipe))
                case _:
                    raise TypeError(
                        f"rules must hold pairs of a glob and either None or a Recipe without rules, got {rule!r}. "
                        "Write rules=[('head/*', None)]."
                    )
        vars(self).update(weights=weights, activations=activations, rules=tuple(pairs))


def matches(glob: str, name: str, path: str) -> bool:
    return any(text == glob or fnmatch.fnmatchcase(text, glob) for text in (name, path))


def rule_for(recipe: Recipe, name: str, path: str) -> tuple[str, Recipe | None]:
    """The first rule that matches a site, or the recipe itself."""
    return next((rule for rule in recipe.rules if matches(rule[0], name, path)), ("*", recipe))
