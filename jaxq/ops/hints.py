"""The fixes for what someone used to PyTorch will try. Nothing here makes a wrong call work."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

from jaxq.core.qtensor import QTensor

P = ParamSpec("P")
T = TypeVar("T")


def _by_name(fixes: dict[str, str]) -> dict[str, str]:
    return {name: fix for names, fix in fixes.items() for name in names.split()}


_ATTRIBUTES = _by_name(
    {
        "q_scale q_per_channel_scales": "Use q.scale",
        "q_zero_point q_per_channel_zero_points": "Use q.zero_point",
        "qscheme q_per_channel_axis": "Use q.scale.shape, which is 1 on the axes that share a scale",
        "dequantize float half numpy item tolist sum max min": "Use jaxq.dequantize(q), which is an array",
        "to astype": "Use jaxq.dequantize(q, dtype), jaxq.requantize(q, scale, out_dtype=dtype) or jax.device_put(q)",
        "cpu cuda": "Use jax.device_put(q, device)",
        "view flatten": "Use q.reshape(shape)",
        "squeeze unsqueeze": "Index it, as in q[0] or q[None]",
        "permute t": "Use q.transpose(axes) or q.T",
        "block_until_ready": "Use jax.block_until_ready(q)",
        "dim": "Use q.ndim",
        "numel": "Use q.size",
        "clone contiguous": "It is immutable and has no strides, so use q itself",
        "detach": "Use jax.lax.stop_gradient(q)",
        "backward grad requires_grad requires_grad_": "Use jax.grad on a function of the floats that made it",
        "add add_ sub sub_ mul mul_ matmul mean relu relu_": "Ops are functions with a new result, as in jaxq.{op}(q)",
        "sigmoid tanh": "Use jaxq.elementwise(jax.nn.{op}, q, out_scale)",
        "softmax split": "Use jaxq.{op}(q, ...)",
        "clamp clamp_": "Use jaxq.hardtanh(q, low, high)",
    }
)
_RENAMED_KEYWORDS = {
    "dim": "axis",
    "keepdim": "keepdims",
    "scale": "out_scale",
    "zero_point": "out_zero_point",
    "dtype": "out_dtype",
    "kernel_size": "window",
    "stride": "strides",
    "dilation": "rhs_dilation",
    "size": "shape",
    "mode": "method",
}
_KEYWORDS = _by_name(
    {
        "inplace out": "Arrays are immutable: use the result, and jax.jit(op, donate_argnums=0) to reuse a buffer",
        "symmetric qscheme method": "Pass a grid from jaxq.choose_qparams(x, dtype, symmetric=..., method=...)",
        "quant_min quant_max reduce_range": "The type sets the range, as in dtype=jaxq.QType(7)",
    }
)


def explained(op: Callable[P, T]) -> Callable[P, T]:
    """`op`, which answers arguments that it does not take with those that it does."""
    names = inspect.signature(op).parameters
    positional = [name for name, p in names.items() if p.kind is not p.KEYWORD_ONLY]
    required = [name for name in positional if names[name].default is inspect.Parameter.empty]
    usage = f"It takes {op.__name__}({', '.join(name if name in positional else f'{name}=' for name in names)})."

    @functools.wraps(op)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not kwargs.keys() <= names.keys():
            wrong = [name for name in kwargs if name not in names]
            fixes = [f"Write {ours}=" for ours in map(_RENAMED_KEYWORDS.get, wrong) if ours in names]
            fixes += [_KEYWORDS[name] for name in wrong if name in _KEYWORDS]
            raise TypeError(". ".join([f"{op.__name__}() has no argument {wrong[0]!r}", *fixes, usage]))
        if len(args) > len(positional) or not kwargs.keys() >= set(required[len(args) :]):
            raise TypeError(
                f"{op.__name__}() got too {'many' if args[len(positional) :] else 'few'} arguments. {usage}"
            )
        return op(*args, **kwargs)

    return call


def missing_attribute(q: QTensor, name: str) -> Any:
    if name in _ATTRIBUTES:
        raise AttributeError(f"A QTensor has no attribute {name!r}. {_ATTRIBUTES[name].format(op=name.strip('_'))}.")
    return object.__getattribute__(q, name)  # Python's own error


def _refuse(q: QTensor, *operands: Any, message: str) -> NoReturn:
    raise TypeError(message)


REFUSED_OPERATORS = {
    f"__{name}__": functools.partialmethod(_refuse, message=message)
    for name, message in _by_name(
        {
            "truediv": "A QTensor has no `/`. Use q * (1 / x), or jaxq.dequantize(q) / x.",
            "neg": "A QTensor has no unary `-`. Use -1 * q, or jaxq.mul(q, -1, out_scale) for a QTensor.",
            "rtruediv pow abs lt le gt ge float int": "A QTensor never dequantizes silently. Use jaxq.dequantize(q).",
            "setitem": "A QTensor is immutable. Use q = q.at[i].set(value).",
        }
    ).items()
}
