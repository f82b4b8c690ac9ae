"""Integer types of any width."""

import dataclasses
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True, repr=False)
class QType:
    """An integer type: 2 to 16 bits, or signed 32.

    A `narrow` type leaves out its lowest code, so that a signed range is symmetric.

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
        if not (2 <= self.bits <= 16 or (self.bits == 32 and self.signed)):
            raise ValueError(
                f"bits={self.bits} with signed={self.signed} is not supported. Use 2 to 16 bits, or signed 32."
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

    def __repr__(self) -> str:
        return f"q{'' if self.signed else 'u'}int{self.bits}{'_narrow' if self.narrow else ''}"


QTypeLike: TypeAlias = QType | DTypeLike

qint2 = QType(2)
quint2 = QType(2, signed=False)
qint4 = QType(4)
quint4 = QType(4, signed=False)
qint8 = QType(8)
quint8 = QType(8, signed=False)
qint16 = QType(16)
quint16 = QType(16, signed=False)
qint32 = QType(32)


def as_qtype(dtype: Any, name: str = "dtype") -> QType:
    """A QType from itself or from an integer dtype such as `jnp.int8`."""
    if isinstance(dtype, QType):
        return dtype
    try:
        info = jnp.iinfo(np.dtype(dtype))
        return QType(info.bits, signed=info.min < 0)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be an integer type of 2 to 16 bits or signed 32, got {dtype!r}. "
            "Use jaxq.qint8, jaxq.quint8, jaxq.QType(bits) or jnp.int8 and its kin."
        ) from None
