"""Which of LiteRT's kernels make up each op of a full-integer model.

Training computes these kernels, and the file names them. Both go through this module, so they cannot disagree.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxq.core.granularity import Shape
from jaxq.core.qparams import QParams
from jaxq.core.qtensor import QTensor, codes_of, grid_of
from jaxq.core.qtype import QType
from jaxq.core.rounding import divide_as_a_cpu, rounding_barrier
from jaxq.planning.integer.ops import IntegerOp
from jaxq.runtime import integer_kernels


class Affine(NamedTuple):
    """The grid of an activation. With 16 bits, LiteRT needs a zero point of 0."""

    scale: Any
    zero_point: Any
    bits: int

    @classmethod
    def of(cls, q: QTensor | QParams) -> "Affine":
        scale, zero_point = (lax.stop_gradient(leaf).reshape(()) for leaf in (q.scale, q.zero_point))
        return cls(scale, zero_point.astype(jnp.int32), q.dtype.bits)

    @property
    def dtype(self) -> QType:
        return QType(self.bits)

    @property
    def qparams(self) -> QParams:
        return QParams(self.scale, self.zero_point, dtype=self.dtype)

    def widened(self) -> "Affine":
        """A 16-bit grid that holds all of this one's values exactly."""
        return self if self.bits == 16 else Affine(self.scale * np.float32(2**-7), 0, 16)


class Coded(NamedTuple):
    codes: Any
    grid: Affine


class Kernels(Protocol):
    """Unless a kernel says otherwise, its operands and its result have the same number of bits."""

    def number(self, code: int, grid: Affine) -> Coded: ...
    def binary(self, kind: str, out: Affine, a: Coded, b: Coded) -> Coded: ...
    def mean(self, out: Affine, x: Coded, axes: Shape) -> Coded: ...
    def softmax(self, out: Affine, x: Coded, axes: Shape) -> Coded: ...
    def leaky_relu(self, out: Affine, x: Coded, slope: float) -> Coded: ...
    def hard_swish(self, out: Affine, x: Coded) -> Coded: ...
    def avg_pool(self, x: Coded, op: IntegerOp) -> Coded: ...
    def concatenate(self, parts: list[Coded], axis: int, stacks: bool) -> Coded: ...

    def requantize(self, out: Affine, x: Coded) -> Coded:
        """The two grids may have any widths."""

    def look_up(self, out: Affine, x: Coded, table: Array) -> Coded:
        """`table` has a code of `out` for each code of `x`, from the lowest. The grids may have any widths."""


def has_own_arithmetic(op: IntegerOp) -> bool:
    """Other ops only move or clamp codes, or compute in float. LiteRT has no integer softmax with a mask."""
    return op.kind == "avg_pool" or (op.grid is not None and not op.others)


def on_codes(k: Kernels, op: IntegerOp, operands: list[Coded], out: Affine) -> Coded:
    """Any such op but a product, without its clamp."""
    x, options = operands[0], op.options
    if op.kind == "avg_pool":
        return k.avg_pool(x, op)
    if op.kind == "concatenate":
        return k.concatenate([k.requantize(out, part) for part in operands], options["axis"], options["stacks"])
    if op.kind == "elementwise":
        # LiteRT fills its own tables with the platform's float functions, and microcontrollers use other formulas.
        is_hard_swish = options["function"] == "hardswish" and x.grid.bits == out.bits == 8
        return k.hard_swish(out, x) if is_hard_swish else k.look_up(out, x, _table(op, x.grid, out))
    if op.kind == "softmax":
        # The 8-bit kernel aborts the program if its exponentials add up to 512.
        is_long = math.prod(x.codes.shape[axis] for axis in options["axis"]) >= 512
        bits = 16 if is_long else max(x.grid.bits, out.bits)
        x, own = x if x.grid.bits == bits else k.requantize(x.grid.widened(), x), softmax_grid(bits)
        return k.requantize(out, k.softmax(own, x, tuple(options["axis"])))
    kernels: dict[str, Callable[..., Coded]] = {
        "mean": lambda out, x: k.mean(out, x, options["axis"]),
        "leaky_relu": lambda out, x: k.leaky_relu(out, x, options["slope"]),
        "affine": lambda out, x: _affine(k, out, x, options["factor"], options["shift"]),
    }
    return at_one_width(k, kernels.get(op.kind, lambda *args: k.binary(op.kind, *args)), operands, out)


def at_one_width(k: Kernels, kernel: Callable[..., Coded], operands: list[Coded], out: Affine) -> Coded:
    """Run `kernel(out, *operands)`, at 16 bits if any of the grids has that many."""
    if all(x.grid.bits == out.bits for x in operands):
        return kernel(out, *operands)
    result = kernel(out.widened(), *(x if x.grid.bits == 16 else k.requantize(x.grid.widened(), x) for x in operands))
    return result if out.bits == 16 else k.requantize(out, result)


def softmax_grid(bits: int) -> Affine:
    return Affine(np.float32(2**-8), -128, 8) if bits == 8 else Affine(np.float32(2**-15), 0, 16)


def _affine(k: Kernels, out: Affine, x: Coded, factor: float, shift: float) -> Coded:
    """With a shift, the factor is 1 or -1."""
    number, size = shift or factor, 2 ** (out.bits - 2)
    constant = k.number(int(np.sign(number)) * size, Affine(np.float32(abs(number) / size or 1), 0, out.bits))
    return (
        k.binary("mul", out, x, constant) if not shift else k.binary("add" if factor > 0 else "sub", out, constant, x)
    )


def _table(op: IntegerOp, grid: Affine, out: Affine) -> Array:
    every = QTensor(np.arange(grid.dtype.qmin, grid.dtype.qmax + 1), grid.scale, grid.zero_point, dtype=grid.dtype)
    return lax.optimization_barrier(codes_of(integer_kernels.run(op, [every], out.qparams)))


def channel_scales(weight: Any, summed: Shape) -> Array | None:
    """A weight's scales with its own rank, or None unless it is codes with one scale for each of its sums."""
    if not isinstance(weight, QTensor) or any(grid_of(weight).counts[axis] != 1 for axis in summed):
        return None
    return grid_of(weight).spread(weight.shape).step


def bias_codes(bias: Any, scale: Array) -> Array:
    """A bias in units of its sums' `scale`. The stored codes are in those, unless dropout has stretched the input."""
    if not isinstance(bias, QTensor):
        return jnp.round(divide_as_a_cpu(bias, scale)).clip(-(2**30), 2**30).astype(jnp.int32)
    codes, own = codes_of(bias), grid_of(bias).step
    return jnp.where(own == scale, codes, bias_codes(rounding_barrier(codes.astype(jnp.float32) * own), scale))
