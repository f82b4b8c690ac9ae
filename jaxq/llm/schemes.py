"""The schemes that a whole model can be quantized to."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxq.calibrate.spec import Spec
from jaxq.core.qtype import QType, float4_e2m1fn, float8_e4m3fn, iq4_nl, qint4, qint8


class Scheme(NamedTuple):
    dtype: QType
    block: int | None = None  # Without blocks there is a scale for each output.
    scale_dtype: Any = None  # None is the model's own float type, to which a reader casts the scales.
    has_activations: bool = False  # They are of the weights' type, with a dynamic scale for each token.
    gguf_type: str | None = None
    wider: tuple[str, ...] = ()  # A size in bytes is spent on giving some matrices these schemes.

    @property
    def activations(self) -> Spec | None:
        return Spec(self.dtype, dynamic=True) if self.has_activations else None

    @property
    def noise(self) -> float:
        """The relative power of its rounding error. IQ4_NL's uneven levels count as 0.2 more bits."""
        return 4.0 ** -(self.dtype.bits + 0.2 * (self.dtype == iq4_nl))

    def bytes(self, shape: tuple[int, ...], float_type: Any) -> int:
        """What an `[out, in]` matrix takes in a file."""
        scales = math.prod(shape) // self.block if self.block else shape[0]
        return math.prod(shape) * self.dtype.bits // 8 + scales * jnp.dtype(self.scale_dtype or float_type).itemsize

    def weights(self, float_type: Any) -> Spec:
        scale_dtype = self.scale_dtype or (None if float_type == jnp.float32 else float_type)
        # MXFP4 and NVFP4 have no sign in their scales.
        method = "minmax" if self.dtype.bits >= 8 else "weighted" if self.dtype == float4_e2m1fn else "signed"
        return Spec(self.dtype, block_size=self.block, method=method, scale_dtype=scale_dtype)


SCHEMES = {
    "w4a16": Scheme(qint4, 32, wider=("w8a16",)),
    "w8a16": Scheme(qint8),
    "w8a8": Scheme(qint8, has_activations=True),
    "fp8": Scheme(float8_e4m3fn, has_activations=True),
    "mxfp4": Scheme(float4_e2m1fn, 32, jnp.float8_e8m0fnu),
    "nvfp4": Scheme(float4_e2m1fn, 16, jnp.float8_e4m3fn),
    "iq4_nl": Scheme(iq4_nl, 32, jnp.float16, gguf_type="IQ4_NL", wider=("q5_0", "q8_0")),
    "q4_0": Scheme(qint4, 32, jnp.float16, gguf_type="Q4_0", wider=("q5_0", "q8_0")),
    "q5_0": Scheme(QType(5), 32, jnp.float16, gguf_type="Q5_0", wider=("q8_0",)),
    # llama.cpp's kernels negate codes, which -128 does not survive.
    "q8_0": Scheme(QType(8, narrow=True), 32, jnp.float16, gguf_type="Q8_0"),
}


def scheme_for(name: str | None, is_gguf: bool) -> Scheme:
    names = [key for key, scheme in SCHEMES.items() if bool(scheme.gguf_type) == is_gguf]
    if name is not None and name not in names:
        others = ", ".join(key for key in SCHEMES if key not in names)
        here, there = ("a .gguf file", "a folder") if is_gguf else ("a folder", "a .gguf file")
        raise ValueError(
            f"The scheme of {here} is one of {', '.join(names)}, got {name!r}. For {others}, name {there}."
        )
    return SCHEMES[name or names[0]]
