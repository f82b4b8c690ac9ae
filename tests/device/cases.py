"""Every op and kernel at odd shapes, with NumPy's real values. A device runs them, and tests/h100 compiles them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxq
from benchmarks.workloads import BLOCK_PRODUCTS
from jaxq import qint2, qint4, qint8, qint16, qint32, quint4, quint8, quint16
from jaxq.core.rounding import divide_as_a_cpu
from jaxq.runtime.litert.fixed_point import ratio
from tests import oracle
from tests.float_types import helpers as small
from tests.kernels.operands import floats, tensor

bf16, f32 = jnp.bfloat16, np.float32
SHAPE = 3, 37, 41, 7


class Case(NamedTuple):
    fn: Callable
    args: tuple
    expected: np.ndarray  # real values in float64, before any output grid
    tolerance: float = 1e-6  # as a share of the largest
    pallas: bool = False  # whether to switch the Pallas kernels on
    multiplies_float32: bool = False  # and so follows `jax.default_matmul_precision`


def case(fn, reference, *operands, **options):
    """Each operand is a pair of what `fn` takes and its real values, which `reference` takes."""
    args, values = zip(*operands)
    return Case(fn, args, reference(*values), **options)


def onto_a_grid(fn, reference, *operands, dtype=quint8, **options):
    """`fn` takes an output grid last. It is an argument, as in a model, and clips the largest values."""
    made = case(fn, reference, *operands, **options)
    scale = f32(1.7 * abs(made.expected).max() / (dtype.qmax - dtype.qmin))
    return made._replace(args=(*made.args, jaxq.QParams(scale, (dtype.qmin + dtype.qmax) // 2 - 1, dtype)))


def same(values):
    return values


def windows(values, fill):
    padded = np.pad(values, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]


def observe(x):
    observer = jaxq.Observer()
    return jaxq.quantize(x, observer.qparams(observer.update(observer.init(), x)))


def elementwise_cases():
    x, a, b = floats(0, SHAPE), tensor(1, SHAPE), tensor(2, SHAPE, quint4, axis=3, packed=True)
    slopes, blocks = floats(3, SHAPE[-1:]), {"axis": 1, "block_size": {2: 16}}
    for dtype in qint2, quint4, qint8, quint16, qint32:
        yield f"quantize to {dtype}", onto_a_grid(jaxq.quantize, same, x, dtype=dtype)
    yield (
        "quantize bfloat16, min-max, pack",
        case(lambda x: jaxq.pack(jaxq.quantize(x, dtype=qint4, **blocks)), same, floats(0, SHAPE, bf16)),
    )
    yield "quantize_per_tensor", case(lambda x: jaxq.quantize_per_tensor(x, 0.03, 5), same, x)
    yield (
        "quantize_per_channel",
        case(lambda x: jaxq.quantize_per_channel(x, f32([0.1, 0.2, 0.3]), np.arange(3), 0), same, x),
    )
    expansion = functools.partial(jaxq.quantize_blockwise_expansion, axis=1, block_size={0: 16})
    yield (
        "quantize_blockwise_expansion, expand",
        case(lambda x: jaxq.expand(expansion(x)), same, floats(0, (48, 9)), tolerance=0.08),
    )
    yield "choose_qparams", case(lambda x: jaxq.quantize(x, jaxq.choose_qparams(x, qint4, method="mse")), same, x)
    yield "Observer", case(observe, same, x)
    yield "sqnr", case(jaxq.sqnr, lambda x, a: 10 * np.log10((x**2).sum() / ((x - a) ** 2).sum()), x, a, tolerance=1e-4)
    yield (
        "fake_quantize",
        case(lambda x: jaxq.fake_quantize(x, 2**-5), lambda x: np.rint(x * 32).clip(-128, 127) / 32, x),
    )
    yield "dequantize, unpack", case(lambda q: jaxq.dequantize(jaxq.unpack(q)), same, b)
    yield "requantize", onto_a_grid(jaxq.requantize, same, b)
    yield "add", onto_a_grid(jaxq.add, np.add, a, b)
    yield "add_relu", onto_a_grid(jaxq.add_relu, lambda a, x: np.maximum(a + x, 0), a, x)
    yield "sub", onto_a_grid(jaxq.sub, np.subtract, a, b, dtype=qint16)
    yield "mul", onto_a_grid(jaxq.mul, np.multiply, a, b)
    yield "relu", case(jaxq.relu, lambda b: b.clip(0), b)
    yield "relu6", case(jaxq.relu6, lambda q: q.clip(0, 6), tensor(1, SHAPE, qint16))
    yield "hardtanh", case(jaxq.hardtanh, lambda a: a.clip(-1, 1), a)
    yield "leaky_relu", case(jaxq.leaky_relu, lambda a: np.where(a < 0, 0.01 * a, a), a)
    yield "prelu", onto_a_grid(functools.partial(jaxq.prelu, axis=3), lambda a, s: np.where(a < 0, s * a, a), a, slopes)
    yield "concatenate", onto_a_grid(lambda a, b, out: jaxq.concatenate([a, b], 1, out), lambda *v: np.hstack(v), a, b)
    yield "stack", onto_a_grid(lambda a, b, out: jaxq.stack([a, b], 1, out), lambda *v: np.stack(v, 1), a, b)
    yield "max", case(lambda q: q.max((1, 3)), lambda v: v.max((1, 3)), b)

    def rearranged(q):
        return q[np.array([2, 0]), 1::3].transpose(3, 0, 1, 2).reshape(7, -1)

    yield "indexing, transpose, reshape", case(rearranged, rearranged, b)
    yield "max_pool", case(lambda q: jaxq.max_pool(q, 3, 2, 1), lambda v: windows(v, -np.inf).max((4, 5)), b)
    yield "avg_pool", case(lambda q: jaxq.avg_pool(q, 3, 2, 1), lambda v: windows(v, 0).mean((4, 5)), a)
    yield "mean", case(lambda q: jaxq.mean(q, (1, 2)), lambda v: v.mean((1, 2)), a)


def layer_cases():
    a, b = tensor(1, SHAPE), tensor(2, SHAPE, quint4, axis=3, packed=True)
    for name, q in ("a table", a), ("per channel", b):
        yield f"elementwise, {name}", onto_a_grid(functools.partial(jaxq.elementwise, jnp.tanh), np.tanh, q)
    yield (
        "softmax",
        onto_a_grid(lambda q, out: jaxq.softmax(q, 2, out), lambda v: np.exp(v) / np.exp(v).sum(2, keepdims=True), a),
    )
    for mode in "constant", "reflect":
        yield f"pad, {mode}", case(*(functools.partial(f, pad_width=2, mode=mode) for f in (jaxq.pad, np.pad)), b)
    yield "split", case(lambda q: jaxq.split(q, [3], 3)[1], lambda v: v[..., 3:], b)
    yield "resize, nearest", case(lambda q: jaxq.resize(q, (3, 111, 41, 7)), lambda v: v.repeat(3, 1), b)
    yield (
        "resize, linear",
        case(
            lambda q: jaxq.resize(q, (3, 37, 20, 7), "linear", antialias=False),
            lambda v: np.apply_along_axis(lambda row: np.interp(np.arange(20) * 2.05 + 0.525, range(41), row), 2, v),
            a,
        ),
    )
    yield (
        "conv_transpose",
        case(
            lambda x, kernel: jaxq.conv_transpose(x, kernel, strides=2),
            lambda x, kernel: oracle.conv(x, kernel, [(2, 2)] * 2, lhs_dilation=2),
            tensor(0, (2, 5, 7, 32), quint8),
            tensor(1, (4, 4, 32, 9), axis=3),
        ),
    )

    def written(cache, tokens):
        cache = cache.copy()
        cache[:, 5:7] = tokens
        return cache

    for dtype in qint8, quint4:
        operands = [tensor(seed, (3, n, 40), dtype, axis=(0, 1), packed=True) for seed, n in ((0, 37), (1, 2))]
        yield (
            f"dynamic_update_slice, {dtype}",
            case(lambda *q: jaxq.dynamic_update_slice(*q, (0, 5, 0)), written, *operands),
        )
        yield f"a write to a {dtype} cache", case(lambda q, new: q.at[:, np.array([5, 6])].set(new), written, *operands)


def product(subscripts, x, w, make=case, **options):
    return make(
        functools.partial(jaxq.einsum, subscripts),
        functools.partial(np.einsum, subscripts, optimize=True),
        x,
        w,
        **options,
    )


def weights(layout, depth, outputs, dtype, block):
    axis = layout.index("k")
    shape = (outputs, depth) if axis else (depth, outputs)
    return tensor(1, shape, dtype, axis=1 - axis, block_size=block and {axis: block}, packed=True)


def with_bfloat16_scales(outputs, depth):
    x, _ = floats(1, (outputs, depth))
    q = jaxq.quantize(x, dtype=qint4, axis=0, block_size={1: 32}, scale_dtype=bf16)
    return jaxq.pack(q), np.asarray(q.int_repr) * np.repeat(np.float64(q.scale), 32, 1)


def integer_product_cases():
    a, w = tensor(0, (67, 301), quint8), weights("kn", 301, 131, qint8, None)
    yield "matmul, requantized", onto_a_grid(jaxq.matmul, np.matmul, a, tensor(1, (301, 131)))
    yield (
        "matmul with bias and relu, per channel",
        onto_a_grid(
            lambda a, w, bias, out: jaxq.matmul(a, w, out, bias=bias, activation=jax.nn.relu),
            lambda a, w, bias: (a @ w + bias).clip(0),
            *(a, w, floats(2, (131,))),
            dtype=qint8,
        ),
    )
    yield "matmul, one row", case(jaxq.matmul, np.matmul, tensor(0, (301,)), w)
    yield "matmul, 16 bits", case(jaxq.matmul, np.matmul, tensor(0, (5, 301), qint16), w)
    long = tensor(0, (3, 70_001), quint8, extreme=True), tensor(1, (70_001, 5), quint8, extreme=True)
    yield "matmul, sums past int32", case(jaxq.matmul, np.matmul, *long)
    yield "matmul, int4 blocks", case(jaxq.matmul, np.matmul, a, weights("kn", 301, 130, qint4, 32), tolerance=1e-5)
    yield (
        "einsum, attention",
        product("qhd,khd->hqk", tensor(0, (33, 3, 20), axis=0), tensor(1, (35, 3, 20), quint8, axis=0)),
    )
    dimensions = ((0,), (0,)), ((), ())
    yield "dot_general", case(lambda a, b: jaxq.dot_general(a, b, dimensions), lambda a, b: a.T @ b, w, w)
    sizes, experts = np.int32([40, 0, 27]), tensor(1, (3, 301, 130), qint4, axis=(0, 2), packed=True)
    for name, x in ("codes", a), ("floats", floats(0, (67, 301))):
        by_row = functools.partial(np.einsum, "mk,mkn->mn")
        ragged = case(
            jaxq.ragged_dot,
            lambda x, w, n, dot=by_row: dot(x, np.repeat(w, n, 0)),
            x,
            experts,
            (sizes, sizes),
            tolerance=1e-5,
            multiplies_float32=name == "floats",
        )
        yield f"ragged_dot of {name}", ragged


def weight_only_cases():
    for layout in "nk", "kn":
        for rows, x_type, dtype, block, depth in [
            (1, bf16, qint8, None, 576),
            (13, bf16, quint8, None, 301),
            (1, bf16, qint4, 32, 576),
            (3, f32, quint4, 64, 330),
            (2, np.float16, qint2, 128, 384),
            (9, bf16, quint4, 64, 576),
            (9, f32, qint16, None, 301),
            (97, bf16, qint4, 32, 330),
            (97, np.float16, quint8, 128, 384),
        ]:
            name = f"{np.dtype(x_type)}[{rows}, k] x {dtype}[{layout}]" + f", blocks of {block}" * bool(block)
            x, w = floats(0, (rows, depth), x_type), weights(layout, depth, 262, dtype, block)
            # With many rows an accelerator rounds the weights to the input's type.
            tolerance = float(jnp.finfo(x_type).eps) if rows > 16 else 1e-5
            yield name, product(f"mk,{layout}->mn", x, w, tolerance=tolerance, multiplies_float32=x_type is f32)
    yield (
        "bfloat16 scales",
        product("mk,nk->mn", floats(0, (2, 576), bf16), with_bfloat16_scales(262, 576), tolerance=1e-5),
    )


def float_type_cases():
    def operand(*args):
        q, values = small.tensor(*args)
        return q, np.float64(values)

    for dtype in small.E4M3, small.E5M2, small.E2M1, jaxq.nf4:
        rounded = functools.partial(jaxq.fake_quantize, scale=0.25, dtype=dtype)
        name = getattr(dtype, "__name__", dtype)
        yield (
            f"fake_quantize to {name}",
            case(rounded, lambda x, to=dtype: small.nearest(4 * x, to) / 4, floats(0, SHAPE)),
        )
    for name, layout, rows, inputs in [
        ("e4m3", "nk", 1, None),
        ("e5m2", "kn", 13, None),
        ("nf4", "nk", 5, None),
        ("iq4_nl", "nk", 1, None),
        ("mxfp4", "nk", 2, None),
        ("nvfp4", "kn", 9, None),
        ("e4m3", "nk", 67, "e4m3"),
        ("e5m2", "kn", 3, "e4m3"),
        ("mxfp4", "nk", 33, "mxfp4"),
    ]:
        along = layout.index("k")
        w = operand(name, 1, (131, 352) if along else (352, 131), 1 - along, along)
        x = operand(inputs, 0, (rows, 352), 0) if inputs else floats(0, (rows, 352), bf16)
        # Float8 matrix units keep fewer bits of a sum, and 4-bit floats may be rounded to the input's type.
        tolerance = 1e-3 if inputs == "e4m3" else 2**-7 if name.endswith("4") and not inputs else 1e-5
        yield (
            f"{inputs or 'bfloat16'}[{rows}, k] x {name}[{layout}]",
            product(f"mk,{layout}->mn", x, w, tolerance=tolerance),
        )


def block_product_cases():
    """These are large enough that an accelerator makes copies of both operands, and not a dot for each block."""
    rows, depth, outputs = 520, 1024, 1032

    def operand(seed, length, dtype, block, scale_dtype):
        x, blocks = floats(seed, (length, depth))[0], block and {1: block}
        q = jaxq.pack(jaxq.quantize(x, dtype=dtype, axis=0, block_size=blocks, scale_dtype=scale_dtype))
        return q, np.float64(small.values(q, blocks))

    for name, (x_format, w_format) in BLOCK_PRODUCTS.items():
        x, w = operand(0, rows * (4 if "128" in name else 1), *x_format), operand(1, outputs, *w_format)
        # bfloat16 holds the values of MX and NVFP4, so no precision rounds those.
        yield name, product("mk,nk->mn", x, w, tolerance=1e-5, multiplies_float32=w_format[2] is None)


def large_weight_cases():
    """A CPU converts small weights all at once, and has other kernels for these."""
    for rows, layout, dtype, block, prepacked in [
        (1, "nk", qint4, 32, False),
        (1, "nk", quint4, 32, True),
        (5, "nk", qint8, None, False),
        (5, "kn", qint8, None, True),
        (40, "kn", qint4, 64, True),
    ]:
        (w, values), x = weights(layout, 576, 262, dtype, block), floats(0, (rows, 576))
        name = f"float32[{rows}, k] x {dtype}[{layout}]" + ", prepacked" * prepacked
        w = jaxq.prepack(w) if prepacked else w
        yield name, product(f"mk,{layout}->mn", x, (w, values), tolerance=1e-5, multiplies_float32=True)


def pallas_cases():
    """Where a device's kernel does not take one of these, XLA does, and the check says so."""
    for rows, layout, depth, outputs, dtype, block in [
        (1, "nk", 576, 1536, qint4, 32),
        (17, "nk", 1536, 576, quint4, 96),
        (256, "nk", 4096, 1024, quint4, 128),
        (100, "nk", 2048, 8448, qint8, 256),
        (5, "nk", 512, 128, quint8, 64),
        (16, "kn", 4096, 256, qint4, 128),
    ]:
        x, w = floats(0, (rows, depth), bf16), weights(layout, depth, outputs, dtype, block)
        yield (
            f"use_pallas, bfloat16[{rows}, k] x {dtype}[{layout}], blocks of {block}",
            product(f"mk,{layout}->mn", x, w, tolerance=1e-5, pallas=True),
        )
    x, w = floats(0, (3, 512), bf16), with_bfloat16_scales(128, 512)
    yield "use_pallas, qint4[nk] with bfloat16 scales", product("mk,nk->mn", x, w, tolerance=1e-5, pallas=True)


def convolution_cases():
    def conv(x, kernel_shape, make=case, kernel_type=qint8, tolerance=1e-6, **options):
        options["padding"] = [(1, 1)] * (len(kernel_shape) - 2)
        kernel = tensor(1, kernel_shape, kernel_type, axis=-1, extreme=True, packed=True)
        return make(
            functools.partial(jaxq.conv, **options),
            functools.partial(oracle.conv, **options),
            x,
            kernel,
            tolerance=tolerance,
        )

    yield "conv, as cuDNN takes it", conv(tensor(0, (3, 13, 11, 64), quint8), (3, 3, 64, 36), onto_a_grid)
    yield (
        "conv, strided, with sums near 2**24",
        conv(tensor(0, (2, 9, 9, 112), extreme=True), (3, 3, 112, 8), strides=2),
    )
    yield "conv, with sums past 2**24", conv(tensor(0, (1, 5, 5, 256), extreme=True), (3, 3, 256, 8))
    yield "conv, 3 channels, int4", conv(tensor(0, (2, 15, 17, 3)), (5, 3, 3, 10), kernel_type=qint4, rhs_dilation=2)
    yield "conv, 1-D, grouped", conv(tensor(0, (2, 31, 6)), (3, 2, 9), groups=3, lhs_dilation=2)
    yield "conv, depthwise", conv(tensor(0, (2, 13, 11, 19), quint8), (3, 3, 1, 19), onto_a_grid, groups=19)
    weight_only = conv(floats(0, (2, 13, 11, 5)), (3, 3, 5, 7), tolerance=1e-5)
    yield "conv, weight-only", weight_only._replace(multiplies_float32=True)


def gradient_cases():
    def loss(x, w, cotangent):
        return (jaxq.matmul(jaxq.quantize(x, 2**-6), w) * cotangent).sum()

    def gradient(x, w, cotangent):
        return cotangent @ w.T * (abs(np.rint(x * 64) + 0.5) < 128)

    operands = floats(0, (33, 301)), weights("kn", 301, 130, qint4, 32), floats(2, (33, 130))
    yield (
        "gradient of quantize and matmul",
        case(jax.grad(loss), gradient, *operands, tolerance=1e-5, multiplies_float32=True),
    )

    # Each term of a stochastically rounded gradient is off by up to a step, and the errors add up at random.
    for spec, tolerance in (jaxq.Spec(qint8), 0.03), (jaxq.Spec(small.E5M2), 0.15):

        def of_w(x, w, cotangent, spec=spec):
            return jax.vjp(lambda w: jaxq.matmul(x, w, gradients=spec), w)[1](cotangent)[0]

        operands = floats(0, (96, 301)), floats(1, (301, 130)), floats(2, (96, 130))
        yield f"backward pass in {spec.dtype}", case(of_w, lambda x, _, g: x.T @ g, *operands, tolerance=tolerance)

    def scale_gradient(x, scale):
        scaled, codes = x / scale, np.rint(x / scale)
        return np.where(abs(codes + 0.5) < 128, codes - scaled, codes.clip(-128, 127))

    learned = jax.grad(lambda x, scale: jaxq.fake_quantize(x, scale, axis=0).sum(), 1)
    operands = floats(0, (5, 301)), (np.full(5, 2**-6, f32), 2**-6)
    yield "gradient of learned scales", case(learned, lambda *v: scale_gradient(*v).sum(1), *operands, tolerance=1e-5)


def litert_cases():
    """LiteRT's arithmetic is all in 32-bit integers, so none of its codes should differ from the CPU's."""

    def requantized(scales, sums):
        fraction, shift = np.frexp(scales[0] * scales[1] / scales[2])
        once = (np.int64(sums) * np.int64(np.floor(fraction * 2**31 + 0.5)) + 2**30) >> 31
        return np.sign(once) * ((abs(once) + 2 ** (-np.int64(shift) - 1)) >> -shift)

    rng = np.random.default_rng(0)
    scales, sums = f32(rng.uniform(0.001, 0.02, (3, 4001))), rng.integers(-(2**24), 2**24, 4001, np.int32)
    scales[2] += 0.01  # Every multiplier is then below a half, as those of real layers are.
    operands = (scales, np.float64(scales)), (sums, sums)
    yield "LiteRT's multipliers", case(lambda s, sums: ratio(*s)(sums), requantized, *operands, tolerance=0)

    # These inputs lie on the ties between codes, or one float32 away, where an approximate division moves a code.
    steps = f32(rng.uniform(0.001, 0.02, 100_001))
    near_ties = (f32(rng.integers(-(2**15), 2**15, steps.size) + 0.5) * steps).view(np.int32)
    near_ties = (near_ties + rng.integers(-1, 2, steps.size, np.int32)).view(f32)
    yield "LiteRT's division", Case(divide_as_a_cpu, (near_ties, steps), np.float64(near_ties / steps), tolerance=0)

    def network(params, x):
        h = jax.lax.conv_general_dilated(x, params[0], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.nn.softmax((x + jax.nn.relu(h)).mean((1, 2)) @ params[1])

    params, (x, values) = [floats(1, (3, 3, 32, 32))[0] / 17, floats(2, (32, 9))[0] / 3], floats(0, (5, 7, 7, 32))
    powers = np.exp(
        (values + oracle.conv(values, np.float64(params[0]), [(1, 1)] * 2).clip(0)).mean((1, 2)) @ params[1]
    )
    for dtype in qint8, qint16:
        recipe = jaxq.Recipe(activations=jaxq.Spec(dtype), full_integer=True, target="litert")
        plan = jaxq.prepare(network, params, x, recipe=recipe)

        def codes(qmodel, x, plan=plan):
            return jaxq.quantize(plan.infer(qmodel, x), 2**-15, dtype=qint32)

        arguments = plan.convert(params, plan.calibrate(params, [x])), x
        yield f"a network for LiteRT, {dtype}", Case(codes, arguments, powers / powers.sum(1, keepdims=True), 0.03)


GROUPS = (
    elementwise_cases,
    layer_cases,
    integer_product_cases,
    weight_only_cases,
    float_type_cases,
    block_product_cases,
    large_weight_cases,
    convolution_cases,
    gradient_cases,
    litert_cases,
    pallas_cases,
)
