"""How to quantize a kind of tensor whose shape is not known yet: a layer's weights, activations or gradients."""

import dataclasses
from typing import Any

from jax.typing import DTypeLike

from jaxq.calibrate import microscaling, ranges
from jaxq.calibrate.range_methods.interface import check_method, range_method
from jaxq.core import checks
from jaxq.core.qtype import QType, QTypeLike, as_qtype, binary, iq4_nl, nf4
from jaxq.core.scales import ScaleDtype, as_scale_dtype
from jaxq.core.two_level import IntegerMultipliers, byte_multipliers


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Spec:
    """Describes how the weights, the activations or the gradients of a layer are quantized.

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
            `"signed"` fits each scale to that error by least squares, and lets it be negative, so that a block's
            largest weight can get the lowest code. The scales of `jaxq.iq4_nl` always may, and its default is `"mse"`.
        percentile: The percentage of the values that the `"percentile"` method covers. The default is 99.99.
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
        is_plain = ranges.is_symmetric(dtype, symmetric) and not (multiplier_bits or byte_multipliers(scale_dtype))
        if (range_method(method).gives_signs or dtype == iq4_nl) and not is_plain:
            raise ValueError(
                f"method={method!r} with {dtype} gives the scales a sign, which needs a symmetric grid with float "
                "scales. Use a signed integer type with method='weighted'."
            )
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
        made = "QType(1)" if dtype == binary else made
        package = "jaxq" if dtype.is_integer or dtype in (nf4, iq4_nl, binary) else "jnp"
        return f"jaxq.Spec({package}.{dtype if named else made}{given})"


def has_signed_scales(spec: Spec) -> bool:
    return spec.dtype == iq4_nl or range_method(spec.method).gives_signs


def usual_method(dtype: QType, block_size: int | None, dynamic: bool, scale_dtype: ScaleDtype) -> str:
    if dtype == binary:  # Every value gets the scale's magnitude, so the largest would be a poor choice.
        return "mse"
    if dtype == iq4_nl and not dynamic:
        return "mse"
    if dtype.bits >= 8 or dynamic or byte_multipliers(scale_dtype) or (block_size and not dtype.is_integer):
        return "minmax"
    return "tight" if block_size and dtype.bits >= 4 else "mse"


def as_gradient_spec(spec: Any) -> Spec | None:
    """Checks the Spec of a quantized backward pass. It refuses the options that such a pass would have to ignore."""
    if spec is None:
        return None
    if not isinstance(spec, Spec):
        raise TypeError(f"gradients must be a Spec or None, got {spec!r}. Write gradients=jaxq.Spec(jaxq.qint8).")
    is_unsigned = spec.dtype == binary or (spec.dtype.is_integer and not spec.dtype.signed)
    if is_unsigned or not ranges.is_symmetric(spec.dtype, spec.symmetric):
        raise ValueError(f"gradients need a signed type on a symmetric grid, got {spec}. Write jaxq.Spec(jaxq.qint8).")
    if spec.dtype == iq4_nl:
        raise ValueError("gradients need a code for zero, which iq4_nl lacks. Write jaxq.Spec(jaxq.qint8).")
    if spec.method not in ("minmax", usual_method(spec.dtype, spec.block_size, spec.dynamic, spec.scale_dtype)):
        raise ValueError(f"gradients are never clipped, since that would bias them, but got {spec}. Leave method out.")
    if spec.multiplier_bits or not (spec.scale_dtype is None or byte_multipliers(spec.scale_dtype)):
        raise ValueError(
            f"gradients have float32 scales, or those of MX or NVFP4, got {spec}. "
            "Leave multiplier_bits and a half-precision scale_dtype out."
        )
    return spec
