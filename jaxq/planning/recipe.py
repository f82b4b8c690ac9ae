"""What to quantize, and how."""

import dataclasses
import fnmatch
import numbers
from collections.abc import Iterable
from typing import Any

from jax.typing import DTypeLike

from jaxq.calibrate import microscaling, ranges
from jaxq.calibrate.range_methods.interface import check_method, range_method
from jaxq.core import checks
from jaxq.core.qtype import QType, QTypeLike, as_qtype, nf4, qint8
from jaxq.core.scales import ScaleDtype, as_scale_dtype
from jaxq.core.two_level import IntegerMultipliers, byte_multipliers


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Spec:
    """Describes how the weights or the activations of a layer are quantized.

    Args:
        dtype: The type of the codes, as in `QParams`, of up to 16 bits.
        granularity: One scale per `"tensor"`, `"channel"` or `"token"`. Weights default to channel, calibrated
            activations to tensor, and dynamic ones to token, so that no example affects another.
        block_size: The number of values along the contracted axis that share a scale.
        symmetric: Whether the grid is symmetric. It is by default for signed types, except that a calibrated activation
            that was never negative gets all the codes. `False` gives a learned zero point, as the default does for the
            activations of a full-integer recipe.
        method: How the range is chosen. It is a method of `choose_qparams` or, for calibrated activations,
            `"moving_average"`. The default is `"minmax"` from 8 bits up and when dynamic. Below that it is `"mse"`, or
            `"tight"` for blocks of 4 bits or more, whose largest values matter more than their squared error says.
            Blocks of a float type, MX and NVFP4 get `"minmax"`, as their formats define them. Weights can also use
            `"weighted"`, which is `"mse"` with each error weighted by the energy of the input that it multiplies.
        percentile: The share of the values that the method `"percentile"` covers.
        dynamic: Whether to take an activation's range from each call's own values, with no calibration.
        multiplier_bits: Stores weights in blocks as a blockwise expansion, Qualcomm's LPBQ. A block's scale is then its
            channel's scale times a multiplier of this many bits. Qualcomm's tools take 4, with `jaxq.qint4`.
        scale_dtype: How scales are stored, as in `QParams`, for weights and dynamic activations.

    Examples:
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
    multiplier_bits: int | None = None
    scale_dtype: ScaleDtype = None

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
        multiplier_bits: int | None = None,
        scale_dtype: DTypeLike | None = None,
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
        if multiplier_bits is not None:
            IntegerMultipliers(multiplier_bits := checks.as_int(multiplier_bits, "multiplier_bits")).expanded_type(
                dtype
            )
            if block_size is None or granularity not in (None, "channel") or symmetric not in (None, True):
                raise ValueError(
                    "multiplier_bits is for symmetric blocks under a scale per channel. "
                    "Write Spec(jaxq.qint4, block_size=32, multiplier_bits=4)."
                )
        if (scale_dtype := as_scale_dtype(scale_dtype)) is not None and multiplier_bits:
            raise ValueError("scale_dtype and multiplier_bits are two ways to store blocks' scales. Pass only one.")
        microscaling.check_symmetric(scale_dtype, ranges.is_symmetric(dtype, symmetric))
        method = usual_method(dtype, block_size, dynamic, scale_dtype) if method is None else method
        check_method(method, percentile, has_batches=not dynamic, has_inputs=not dynamic)
        vars(self).update(
            dtype=dtype,
            granularity="token" if dynamic and granularity is None else granularity,
            block_size=block_size,
            symmetric=None if symmetric is None else bool(symmetric),
            method=method,
            percentile=float(percentile),
            dynamic=bool(dynamic),
            multiplier_bits=multiplier_bits,
            scale_dtype=scale_dtype,
        )

    def __repr__(self) -> str:
        """Returns the call that makes this Spec, so that it can be pasted into code."""
        dtype, options = self.dtype, dataclasses.asdict(self) | {"scale_dtype": None}
        usual = dataclasses.asdict(Spec(dtype))
        usual["method"] = usual_method(dtype, self.block_size, self.dynamic, self.scale_dtype)
        usual["granularity"] = "token" if self.dynamic else None
        named = dtype.bits in (2, 4, 8, 16) and not dtype.narrow
        made = f"QType({dtype.bits}{', signed=False' * (not dtype.signed)}{', narrow=True' * dtype.narrow})"
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value != usual[name])
        given += "" if self.scale_dtype is None else f", scale_dtype=jnp.{self.scale_dtype}"
        package = "jaxq" if dtype.is_integer or dtype == nf4 else "jnp"
        return f"jaxq.Spec({package}.{dtype if named else made}{given})"


def usual_method(dtype: QType, block_size: int | None, dynamic: bool, scale_dtype: ScaleDtype) -> str:
    if dtype.bits >= 8 or dynamic or byte_multipliers(scale_dtype) or (block_size and not dtype.is_integer):
        return "minmax"
    return "tight" if block_size and dtype.bits >= 4 else "mse"


def is_shareable(spec: Spec | None) -> bool:
    """Whether activations of this kind can pass from op to op: they have one calibrated grid for the whole tensor."""
    return spec is not None and not spec.dynamic and spec.granularity in (None, "tensor") and not spec.block_size


def describe(spec: Spec | None, default_granularity: str) -> str:
    if spec is None:
        return "float"
    blocks = f", blocks of {spec.block_size}" if spec.block_size else ""
    blocks += f", {spec.multiplier_bits}-bit multipliers" if spec.multiplier_bits else ""
    blocks += "" if spec.scale_dtype is None else f", {spec.scale_dtype} scales"
    return f"{spec.dtype} per {spec.granularity or default_granularity}{blocks}{', dynamic' * spec.dynamic}"


_INT8 = Spec(qint8)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """Describes how a model's weights and activations are quantized, with rules for the sites that differ.

    A mixture of experts, behind `lax.ragged_dot` or a dot with `w[ids]`, is quantized like any product, except in a
    full-integer model. A table that is only looked up, such as an embedding, is quantized if a rule matches its path.

    Args:
        weights: The Spec of the weights. The default is int8.
        activations: The Spec of the activations, or `None` for a weight-only model. The default is calibrated int8.
        rules: Pairs of a glob and a Recipe that has no rules itself. The first glob that matches a site's name or its
            parameter's path sets that site's Recipe, and `None` leaves the site in float. The glob `layers/down[11]`
            names one layer of a stack.
        full_integer: Whether to run as an NPU does. Batch norms are folded, biases are int32, and the ops between the
            products pass codes to each other. Those ops are sites too. The activations must be calibrated and per
            tensor.
        experts: `False` leaves mixtures of experts in float. A rule's own setting comes before the recipe's.
        smooth: Whether calibration finds a factor for each input channel, which divides the activation and multiplies
            the weight. `True` searches among the factors of SmoothQuant and AWQ. A number between 0 and 1 is
            SmoothQuant's strength, alpha.

    Examples:
        >>> recipe = jaxq.Recipe(jaxq.Spec(jaxq.qint4), rules=[("head/*", None), ("stem/*", jaxq.Recipe())])
    """

    weights: Spec
    activations: Spec | None
    rules: tuple[tuple[str, "Recipe | None"], ...]
    full_integer: bool = False
    experts: bool | None = None
    smooth: float = False

    def __init__(
        self,
        weights: Spec = _INT8,
        activations: Spec | None = _INT8,
        rules: Iterable[tuple[str, "Recipe | None"]] = (),
        *,
        full_integer: bool = False,
        experts: bool | None = None,
        smooth: bool | float = False,
    ) -> None:
        if not isinstance(weights, Spec):
            raise TypeError(f"weights must be a Spec, got {weights!r}. Write weights=jaxq.Spec(jaxq.qint8).")
        if not isinstance(activations, Spec | None):
            raise TypeError(f"activations must be a Spec or None, got {activations!r}. Write jaxq.Spec(jaxq.qint8).")
        if weights.dynamic or range_method(weights.method).averages_batches:
            raise ValueError(
                f"weights cannot be dynamic or a moving average, got {weights}. Those are for activations."
            )
        if activations is not None and range_method(activations.method).needs_input_energy:
            raise ValueError(f"activations cannot be weighted, got {activations}. That is for weights: use 'mse'.")
        if not (isinstance(smooth, bool) or (isinstance(smooth, numbers.Real) and 0 < smooth < 1)):
            raise ValueError(f"smooth must be True, False or a number between 0 and 1, got {smooth!r}. Try True.")
        if activations is not None and activations.multiplier_bits:
            raise ValueError(f"activations cannot have multiplier_bits, got {activations}. That is for weights.")
        if activations is not None and activations.scale_dtype is not None and not activations.dynamic:
            raise ValueError(f"calibrated activations have float32 scales, got {activations}. Leave scale_dtype out.")
        if full_integer and not is_shareable(activations):
            raise ValueError(
                f"full_integer needs activations with one calibrated scale per tensor, got {activations}. "
                "Write activations=jaxq.Spec(jaxq.qint8), and rules for the sites that should differ."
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
        if not full_integer and any(recipe and recipe.full_integer for _, recipe in pairs):
            raise ValueError(
                "full_integer is for a whole model, but only a rule has it. Pass it to the outer Recipe, with rules "
                "that leave the other sites in float."
            )
        specs = [weights, activations, *(x for _, own in pairs if own for x in (own.weights, own.activations))]
        floats = [spec for spec in specs if spec and (not spec.dtype.is_integer or byte_multipliers(spec.scale_dtype))]
        if full_integer and floats:
            raise ValueError(f"full_integer is for integer types and plain scales, got {floats[0]}. Leave it out.")
        if full_integer and (experts or any(recipe and recipe.experts for _, recipe in pairs)):
            raise ValueError("full_integer has no integer form of routing tokens to experts. Pass only one of the two.")
        if full_integer and (smooth or any(recipe and recipe.smooth for _, recipe in pairs)):
            raise ValueError(
                "full_integer has one grid per value, which smooth would rescale. Pass only one of the two."
            )
        vars(self).update(
            weights=weights,
            activations=activations,
            rules=tuple(pairs),
            full_integer=bool(full_integer),
            experts=None if experts is None else bool(experts),
            smooth=smooth if isinstance(smooth, bool) else float(smooth),
        )

    @property
    def transforms(self) -> tuple[tuple[str, Any], ...]:
        """The name and the setting of each transform that it asks for, in the order in which they are applied."""
        return (("smoothing", self.smooth),) if self.smooth else ()

    def __repr__(self) -> str:
        """Returns the call that makes this Recipe, so that it can be pasted into code."""
        given = [f"{name}={spec}" for name in ("weights", "activations") if (spec := getattr(self, name)) != _INT8]
        given += [f"{name}={value}" for name in ("full_integer", "smooth") if (value := getattr(self, name))]
        given += [] if self.experts is None else [f"experts={self.experts}"]
        given += ["rules=[" + "".join(f"\n    {rule}," for rule in self.rules) + "\n]"] * bool(self.rules)
        return f"jaxq.Recipe({', '.join(given)})"


def matches(glob: str, name: str, path: str) -> bool:
    return any(text == glob or fnmatch.fnmatchcase(text, glob) for text in (name, path))


def for_prequantized(dtype: QType, recipe: Recipe | None) -> Recipe:
    """Adapts a recipe to a weight that is a QTensor already, for which it sets only the activations."""
    return Recipe(Spec(dtype, granularity="tensor"), recipe.activations if recipe else None)


def rule_for(recipe: Recipe, name: str, path: str) -> tuple[str, Recipe | None]:
    """The first rule that matches a site, or the recipe itself."""
    return next((rule for rule in recipe.rules if matches(rule[0], name, path)), ("*", recipe))
