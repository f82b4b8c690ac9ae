"""The types of codes: integers of any width, and small floats."""

import dataclasses
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True, repr=False)
class QType:
    """An integer type for the codes of a quantized tensor.

    Args:
        bits: The number of bits, from 2 to 16. A signed type may also have 32. `QType(1)` is binary: its codes 0 and 1
            stand for minus and plus the scale, and it has no zero.
        signed: Whether codes can be negative.
        narrow: Whether to leave out the lowest code, so that a signed range is symmetric.

    Examples:
        >>> t = jaxq.QType(4, narrow=True)
        >>> t.qmin, t.qmax
        (-7, 7)
    """

    bits: int
    signed: bool = True
    narrow: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int | np.integer):
            raise TypeError(f"bits must be an int, got {self.bits!r}. Write, for example, QType(4).")
        if self.bits == 1:
            if self.narrow:
                raise ValueError("A binary type cannot be narrow, as it would have one code left. Write QType(1).")
            object.__setattr__(self, "signed", False)  # As with the float types, a code is a bit pattern.
        if not (1 <= self.bits <= 16 or (self.bits == 32 and self.signed)):
            raise ValueError(
                f"bits={self.bits} with signed={self.signed} is not supported. Use 1 to 16 bits, or signed 32."
            )
        for name, kind in ("bits", int), ("signed", bool), ("narrow", bool):
            object.__setattr__(self, name, kind(getattr(self, name)))

    @property
    def qmin(self) -> int:
        """The lowest code."""
        return (-(2 ** (self.bits - 1)) if self.signed else 0) + self.narrow

    @property
    def qmax(self) -> int:
        """The highest code."""
        return 2 ** (self.bits - self.signed) - 1

    @property
    def is_integer(self) -> bool:
        """Whether the codes are integers. It is False for float8, float4, NF4, IQ4_NL and binary codes."""
        return self.bits > 1

    def __repr__(self) -> str:
        if self.bits == 1:
            return "binary"
        return f"q{'' if self.signed else 'u'}int{self.bits}{'_narrow' if self.narrow else ''}"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FloatType(QType):
    """A type with unevenly spaced values. Its codes are unsigned bit patterns, and its zero point is always 0."""

    signed: bool = False
    name: str = ""

    @property
    def is_integer(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        """Also compare equal to the matching JAX type, which is how users name this one."""
        if isinstance(other, type | np.dtype):
            return self.name == (other.name if isinstance(other, np.dtype) else other.__name__)
        return isinstance(other, FloatType) and self.name == other.name

    def __hash__(self) -> int:
        return hash(getattr(jnp, self.name, self.name))

    def __repr__(self) -> str:
        return self.name


QTypeLike: TypeAlias = QType | DTypeLike


def integer_type(bits: int, signed: bool = True) -> QType:
    """The type for a width that another tool names. One bit there means 0 and 1, which `QType(1)` does not."""
    if bits == 1:
        raise ValueError("bits=1 is not supported for an integer grid. Use 2 to 16 bits.")
    return QType(bits, signed)


qint2 = QType(2)
"""Integer codes from -2 to 1."""
quint2 = QType(2, signed=False)
"""Integer codes from 0 to 3."""
qint4 = QType(4)
"""Integer codes from -8 to 7."""
quint4 = QType(4, signed=False)
"""Integer codes from 0 to 15."""
qint8 = QType(8)
"""Integer codes from -128 to 127."""
quint8 = QType(8, signed=False)
"""Integer codes from 0 to 255."""
qint16 = QType(16)
"""Integer codes from -32,768 to 32,767."""
quint16 = QType(16, signed=False)
"""Integer codes from 0 to 65,535."""
qint32 = QType(32)
"""32-bit integer codes, for biases and the sums of products."""
float8_e4m3fn = FloatType(8, name="float8_e4m3fn")
float8_e5m2 = FloatType(8, name="float8_e5m2")
float4_e2m1fn = FloatType(4, name="float4_e2m1fn")
nf4 = FloatType(4, name="nf4")
"""QLoRA's table of sixteen values, which are spaced for normally distributed weights."""
iq4_nl = FloatType(4, name="iq4_nl")
"""llama.cpp's table of sixteen values, which lie closer together near zero."""
binary = QType(1)
# These are the types whose codes are not integers, by the names that files use.
FLOAT_TYPES = {str(dtype): dtype for dtype in (float8_e4m3fn, float8_e5m2, float4_e2m1fn, nf4, iq4_nl, binary)}


def as_qtype(dtype: Any, name: str = "dtype") -> QType:
    """Convert a dtype such as `jnp.int8` to a QType. A QType is returned as it is."""
    if isinstance(dtype, QType):
        return dtype
    try:
        if (found := FLOAT_TYPES.get(np.dtype(dtype).name)) is not None:
            return found
        info = jnp.iinfo(np.dtype(dtype))
        return QType(info.bits, signed=info.min < 0)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be an integer type of 2 to 16 bits or signed 32, or a small float type, got {dtype!r}. "
            "Use jaxq.qint8, jaxq.QType(bits), jnp.int8 and its kin, jnp.float8_e4m3fn, jnp.float8_e5m2, "
            "jnp.float4_e2m1fn, jaxq.nf4 or jaxq.iq4_nl."
        ) from None


def as_integer_type(dtype: Any, name: str = "dtype") -> QType:
    """Like `as_qtype`, for a format that supports only integer types."""
    if not (found := as_qtype(dtype, name)).is_integer:
        raise TypeError(f"{name} must be an integer type here, got {found}. Use jaxq.qint8 or its kin.")
    return found
