"""Why a product or a table stays in float."""

import enum
from typing import NamedTuple


class Reason(enum.Enum):
    """Each value is the message, with a place for each detail."""

    RULE = "the rule {!r} leaves it in float"
    NO_WEIGHT = "neither operand is a float array of params ({})"
    STATE = "it is state, such as a cache or batch statistics, and no weight"
    COMPUTED = "the weight is computed, by {}: store the result in params to quantize it"
    INSIDE_OPAQUE = "it is inside {}, which is run as it is"
    NO_INTEGER_FORM = "{} has no integer form"
    NOT_REAL = "its operands are not both real floats"
    UNUSUAL_CONVOLUTION = "only a convolution's kernel can be a weight, with a spatial axis and no batch groups"
    UNUSUAL_RAGGED_DOT = "only a ragged dot of float rows [M, K] with a table of experts [E, K, N] can be quantized"
    EXPERTS_OFF = "it is a table of experts, and the recipe has experts=False"
    EXPERTS_IN_FULL_INTEGER = "it is a table of experts, and full_integer has no integer form of routing tokens to them"
    EMPTY_SUM = "it sums over nothing"
    SCATTERED = "a reshape scatters the values that would share a scale: use granularity='tensor'"
    NOT_PREPARED = "it stayed in float for the example given to prepare"
    NOT_STORED = "the stored model has it in float"
    DEQUANTIZED = "its weight is dequantized first, as the scales cannot follow its {}: use granularity='tensor'"
    LOOKED_UP = "it is looked up by index, and never multiplied as it is stored. A rule for its path quantizes it"
    LOOKED_UP_TIED = "it is looked up by index in the codes that it shares with {}, and its rows are dequantized"
    WEIGHT_INPUT = "a weight is computed from it and {}"
    OTHER_OPERAND = "it is multiplied by {}, which is taken as the weight"
    # The remaining reasons are for a run of ops in a full-integer model, with the most informative first. Their details
    # are the names of the run's ops and of the op that is the cause.
    NORMALIZES = "{0}: this normalizes by the values' own statistics, as layer norm does, or batch norm in training"
    OWN_DERIVATIVE = "{0}: stop_gradient or a custom rule gives this {1} a derivative of its own"
    BOUND_OUTSIDE = "{0}: this {1} has a bound that its operand's grid may not reach"
    NO_GRID = "{0}: the stored model has no grid here. Calibration leaves one out if it would erase some of its values"
    NO_OP_ON_CODES = "{0}: there is no integer form of this {1}"
    SIDE_OPERAND = "{0}: {1} takes a mask, a constant, or a parameter that cannot be folded into a product"
    READ_UNROUNDED = "{0}: the result is read by an op that rounding would upset, such as a logarithm or a comparison"
    FLOAT_OPERANDS = "{0}: the input is not quantized"


class Skipped(NamedTuple):
    """A product or a lookup table that stays in float, as users see it."""

    site: str
    reason: str


class InFloat(NamedTuple):
    site: str
    reason: Reason
    details: tuple[str, ...] = ()

    def skipped(self) -> Skipped:
        return Skipped(self.site, self.reason.value.format(*self.details))
