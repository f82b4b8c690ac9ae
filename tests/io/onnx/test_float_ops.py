"""Float ops in ONNX Runtime against JAX's own, at another batch size than the example's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests.helpers import normal
from tests.io.onnx.helpers import WEIGHT_ONLY, assert_close, input_shapes, ops, run

pytestmark = pytest.mark.slow


def save(path, fn, *example):
    def model(w, *args):  # a plan needs a product, but the file does not
        return [fn(*args), w @ np.ones(1, np.float32)][0]

    w = np.ones((1, 1), np.float32)
    plan = jaxq.prepare(model, w, *example, recipe=WEIGHT_ONLY)
    jaxq.onnx.save(path, plan, plan.convert(w, plan.calibrate(w)), *example)


def check(path, fn, *args, **tolerances):
    """With a symbolic batch and with a fixed one, for which JAX writes other primitives."""
    expected = jax.jit(fn)(*args)
    save(path, fn, *(x[:2] for x in args))
    for optimize in False, True:
        assert_close(run(path, *args, optimize=optimize), expected, **tolerances)
    with pytest.warns(jaxq.QuantizationWarning, match="only the example's shapes"):
        save(path, lambda *args: len(args[0]) and fn(*args), *args)
    assert_close(run(path, *args), expected, **tolerances)


def test_elementwise_functions(path):
    def fn(x, y):
        anywhere = "abs arcsinh arctan cbrt ceil cos cosh exp exp2 floor negative sign sin sinh square tanh trunc"
        positive, small = abs(x) + 1, jnp.tanh(x) * 0.9
        return (
            [getattr(jnp, name)(x) for name in anywhere.split()],
            [f(positive) for f in (jnp.log, jnp.log2, jnp.log10, jnp.sqrt, lax.rsqrt, jnp.arccosh, jnp.reciprocal)],
            [f(small) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.tan, lax.erf, lax.erfc, lax.logistic)],
            [f(x, y) for f in (jnp.arctan2, jnp.fmod, jnp.mod, jnp.floor_divide, jnp.logaddexp, jnp.minimum)],
            [x**0, x**3, positive**-2, positive**y, x ** jnp.round(y).astype(int), lax.clamp(-0.5, x, 0.5)],
            [x < y, x <= y, x > y, x >= y, x == y, x != y, (x > 0) ^ (y > 0), ~(x > 0) | (y > 0), (x > 0) == (y > 0)],
            lax.select_n((x > 0).astype(int) + (y > 0), x, y, x * y),
            jnp.where(x > 0, y > 0, y < -1),
        )

    check(path, fn, normal(0, 3, 4, 5), normal(1, 3, 4, 5), tolerance=2e-5)


def test_small_arguments_keep_their_digits(path):
    x = np.tile(np.float32([0, 1e-20, -1e-9, 1e-6, -3e-4, 0.3, -0.9, 5, 80, np.inf]), (3, 1))
    check(path, lambda x: (jnp.log1p(x), jnp.expm1(x)), x, tolerance=0, relative=1e-5)


def test_small_results_keep_their_digits(path):
    def fn(x):
        layers = jax.nn.sigmoid, jax.nn.silu, jax.nn.elu, jax.nn.selu, jax.nn.softplus, jax.nn.log_sigmoid, jax.nn.mish
        return [f(x) for f in (*layers, jnp.tanh, lax.erf)], lax.erfc(-x / 9), jax.nn.gelu(x / 7, False)

    x = np.concatenate([np.linspace(-80, 80, 321), np.geomspace(1e-20, 1, 21), -np.geomspace(1e-20, 1, 21)])
    check(path, fn, np.tile(np.float32(x), (3, 1)), tolerance=0, relative=3e-5)


def test_rounding_and_casts(path):
    def fn(x):
        casts = [x.astype(dtype) for dtype in (np.int32, np.uint32, np.int8, np.uint8, np.int16, bool)]
        tests = jnp.isnan(x), jnp.isfinite(x), jnp.isinf(x), jnp.nan_to_num(x)
        return jnp.round(x), lax.round(x), casts, casts[0].astype(np.int8), casts[1].astype(np.float32), tests

    x = [0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, -1.9, 127.5, 300, -300, 8388609, 2**31, 3e9, -3e9, 1e20]
    check(path, fn, np.tile(np.float32([*x, np.inf, -np.inf, np.nan]), (3, 1)), tolerance=0)


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint32])
def test_integer_arithmetic_at_its_edges(path, dtype):
    def fn(x, y):
        return (
            [x // y, x % y, lax.div(x, y), lax.rem(x, y), x // 3, x % 3, x + y, x - y, x * y, -x, x**2, jnp.sign(x)],
            [abs(x), x & y, x | y, x ^ y, ~x, jnp.maximum(x, y), jnp.minimum(x, y), x < y, x.max(1), x.argmin(1)],
        )

    edges = np.array([0, 1, -1, 2, 7, -7, -3, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
    check(path, fn, *np.meshgrid(edges, edges))


def test_reductions_and_ties(path):
    def fn(x):
        turned, masked = x.transpose(2, 0, 1), jnp.where(x > 9, x, -np.inf)
        return (
            [x.sum(), x.mean(0), turned.var((0, 2)), x.prod(1), turned.max(0), x.min((1, 2)), x.sum(()), masked.max(2)],
            [(x > 0).any(1), (x > -1).all(2), (x > 0).sum(2), x.argmax(2), turned.argmin(0), (x > 0).argmax(1)],
            [x.cumsum(0), lax.cumsum(turned, 2, reverse=True), lax.cummax(x, 2), jnp.cumprod(x, 1)],
            [lax.top_k(x, 3), jnp.sort(turned, 0), jnp.argsort(x), jnp.argsort(x, descending=True)],
            [jax.nn.logsumexp(x, 1), jax.nn.log_softmax(x), jax.nn.softmax(x, where=x > 0), jax.nn.softmax(x, (1, 2))],
        )

    check(path, fn, np.round(normal(0, 3, 4, 6)) + 0)


def test_shape_ops(path):
    def fn(x):
        turned, n = x.transpose(0, 2, 1), x.shape[0]
        return (
            [turned.reshape(n, -1), turned.reshape(n, 2, 3, 4), turned.reshape(-1, 4), x.reshape(-1), x[:, None, 1]],
            [x[:, 1:3, ::2], turned[:, ::-2], x[-1], x[::-1], x[:, :0], jnp.roll(x, 2, 2), jnp.tril(x[0])],
            [jnp.split(turned, [1, 4], 1), jnp.unstack(x, axis=1), jnp.stack([x, -x], 2), jnp.tile(turned, (2, 1, 2))],
            [jnp.concatenate([turned, x.reshape(turned.shape), jnp.ones_like(turned)], 1), jnp.repeat(x, 2, 1)],
            [
                lax.pad(turned, 1.5, [(1, 0, 0), (-2, 3, 1), (2, -1, 2)]),
                lax.pad(x, 0.0, [(0, 0, 0), (5, -6, 0), (0, 0, 0)]),
            ],
            [jnp.pad(x, ((0, 0), (2, 1), (1, 2)), mode) for mode in ("reflect", "edge", "wrap")],
            [jnp.pad(x > 0, 1), jnp.arange(n) * 2, jnp.broadcast_to(x[:, :1], x.shape).reshape(n, -1), jnp.ones(n) + 1],
            [lax.reshape(x, (n, 24), (0, 2, 1)), jnp.diagonal(x, 0, 1, 2), x, x],
        )

    check(path, fn, normal(0, 3, 4, 6))


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_indices_out_of_range(path, mode):
    def fn(x, i):
        table, at = normal(1, 5, 3), x.at[:, i[0], i[1]]
        return (
            [jnp.take(table, i, 0, mode=mode), jnp.take(x, i, 2, mode=mode), jnp.asarray(table)[i], x[:, i[0, 0]]],
            [jnp.take_along_axis(x, i[:, None], 2, mode), at.get(mode=mode), x.at[i[0], :, i[1]].get(mode=mode)],
            [x.at[:, i[0, 2], 1:3].get(mode=mode), jnp.take(i, i[0].astype(np.uint8), 1, mode=mode)],
            [at.add(1.0, mode=mode), at.max(0.5, mode=mode), at.multiply(2.0, mode=mode), at.set(7.0, mode=mode)],
            [x.at[:, 1].set(0.0), x.at[:, 1:3, i[0]].subtract(1.0, mode=mode), jax.nn.one_hot(i, 4)],
            jax.vmap(lambda row, i: row.at[i].add(row[0], mode=mode))(x, i),
        )

    check(path, fn, normal(0, 3, 4, 6), np.int32([[1, -1, 9, 1, -20], [2, 3, 0, 2, 1], [5, 6, -6, -7, 0]]))


def test_dynamic_slices_clamp(path):
    def fn(x, i):
        patch = -x[:, :2, :3]
        return (
            [lax.dynamic_slice(x, (0, i[0, k], i[1, k]), (x.shape[0], 2, 3)) for k in range(3)],
            [lax.dynamic_update_slice(x, patch, (1, i[0, k], i[1, k])) for k in range(3)],
            [lax.dynamic_slice_in_dim(x, 9, 2, 1), lax.dynamic_update_slice(x, patch, (0, 9, 1))],
            jax.vmap(lambda row, i: lax.dynamic_slice(row, i[:2], (2, 3)))(x, i),
            jax.vmap(lambda row, new, i: lax.dynamic_update_slice(row, new, i[:2]))(x, patch, i),
        )

    check(path, fn, normal(0, 3, 4, 6), np.int32([[1, 9, -20], [2, -1, 50], [3, 0, 0]]))


def test_dots_of_any_shape(path):
    def fn(x, y):
        formulas = "bij,bkj->bik", "bij,bij->b", "bij,ckj->kcib", "bij,bij->", "bij,bkl->blijk", "bij,cij->jbc"
        whole, w = (x * 50).astype(np.int8), normal(2, 4, 7)
        return (
            [jnp.einsum(formula, x, y) for formula in formulas],
            [x[0, 0] @ y[0, 0], x @ y[0, 0], w.T @ x, lax.dot_general(w, x, (((0,), (1,)), ((), ())))],
            jnp.einsum("bij,bkj->bik", whole, whole, preferred_element_type=np.int32),
        )

    check(path, fn, normal(0, 3, 4, 5), normal(1, 3, 4, 5))
    assert "Einsum" not in ops(path)


def test_convolutions(path):
    def fn(x):
        def conv(x, kernel, strides, padding, groups=1, **options):
            spatial = "DHW"[5 - x.ndim :]
            numbers = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
            return lax.conv_general_dilated(
                x,
                normal(1, *kernel),
                strides,
                padding,
                **options,
                dimension_numbers=numbers,
                feature_group_count=groups,
            )

        return (
            conv(x, (3, 2, 4, 5), (2, 1), "SAME"),
            conv(x, (3, 3, 1, 8), (1, 1), [(-1, 2), (3, 0)], 4, rhs_dilation=(2, 1)),
            conv(x[:, 0], (3, 2, 6), (2,), "VALID", 2),
            conv(x[..., None], (2, 2, 2, 1, 3), (1, 2, 1), "SAME"),
            conv(x, (3, 2, 2, 6), (1, 1), [(1, 3), (-1, 1)], 2, lhs_dilation=(2, 3), rhs_dilation=(1, 2)),
            conv(x, (3, 3, 4, 2), (2, 1), [(4, 4), (0, 0)], lhs_dilation=(2, 2)),
            [lax.conv_transpose(x, normal(2, k, k, 4, 3), (3, 3), padding) for k in (2, 4) for padding in PADDINGS],
            lax.conv(x, normal(3, 2, 7, 3, 3), (1, 1), "SAME"),
        )

    check(path, fn, normal(0, 3, 7, 6, 4), tolerance=2e-5)
    assert ops(path)["ConvTranspose"] == 4


PADDINGS = "SAME", "VALID"


def test_pools_and_resizing(path):
    def fn(x):
        kinds, window = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)], (1, 3, 2, 1)
        uneven = [(0, 0), (3, -1), (0, 2), (0, 0)]
        return (
            [lax.reduce_window(x, *kind, window, (1, 2, 2, 1), padding) for kind in kinds for padding in PADDINGS],
            [lax.reduce_window(x, *kind, window, (1,) * 4, "SAME", None, (1, 2, 2, 1)) for kind in kinds],
            lax.reduce_window(x, 0.0, lax.add, window, (1,) * 4, uneven, (1, 1, 2, 1)),
            lax.reduce_window(x, 0.0, lax.add, window, window, "SAME") / 6,
            lax.reduce_window(x, 0.0, lax.add, (1, 1, 1, 3), (1,) * 4, "SAME"),
            lax.reduce_window(x[0, 0, 0], -np.inf, lax.max, (2,), (1,), "VALID"),
            lax.reduce_window(
                jnp.pad(x.transpose(0, 3, 1, 2), [(0, 0), (0, 0), (1, 1), (1, 1)]),
                -np.inf,
                lax.max,
                (1, 1, 2, 2),
                (1, 1, 2, 2),
                "VALID",
            ),
            lax.reduce_window(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), -np.inf, lax.max, window, window, "VALID"),
            [jax.image.resize(x, (x.shape[0], 14, 4, 4), method) for method in ("nearest", "linear", "cubic")],
        )

    check(path, fn, normal(0, 3, 7, 6, 4))


def test_recognised_layers_become_own_ops(path):
    names = "relu relu6 hard_tanh leaky_relu elu silu hard_sigmoid hard_swish gelu softmax softplus mish selu"

    def fn(x):
        return [getattr(jax.nn, name)(x) for name in names.split()], jax.nn.gelu(x, False), jax.nn.softmax(x, 0)

    check(path, fn, normal(0, 3, 8, scale=4))
    wanted = {"Relu": 1, "Clip": 2, "LeakyRelu": 1, "HardSigmoid": 1, "HardSwish": 1, "Gelu": 1, "Softmax": 2}
    assert {op: ops(path)[op] for op in wanted} == wanted


def test_what_only_resembles_a_layer_is_written_as_it_is(path):
    def fn(x):
        return 1 / jnp.maximum(x, 1e-6), jnp.clip(x * 1e5, 0, 1e4), jnp.clip(x, 0, 5000), jnp.log(jax.nn.relu(x) + 1e-7)

    check(path, fn, normal(0, 3, 8, scale=1e4))


def test_control_flow(path):
    @jax.custom_vjp
    def doubled(x):
        return 2 * x

    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))

    def fn(x):
        def step(total, row):
            return total / 2 + row * x[0, 0], (total, row.sum())

        def halve(x):
            return lax.while_loop(lambda s: abs(s[0]).max() > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

        branches = [jnp.sin, lambda y: y * x, jnp.zeros_like]
        return (
            [lax.scan(step, jnp.zeros(4), x, reverse=reverse) for reverse in (False, True)],
            [lax.scan(step, x[:, 0], x.T), lax.scan(step, x[0], jnp.zeros((0, 4)))],
            [halve(x), halve(x * 0), jax.vmap(halve)(x), lax.fori_loop(0, 3, lambda i, y: y + i, x)],
            [lax.switch((x[0, 0] * 0).astype(int) + i, branches, x) for i in (-1, 1, 5)],
            [lax.cond(x.sum() > 0, lambda: x, lambda: -x), jax.checkpoint(jnp.cos)(x), doubled(x)],
        )

    check(path, fn, normal(0, 3, 4))


def test_constants_are_computed_at_export_and_masks_stay_small(path):
    def fn(x):
        noise = jax.random.normal(jax.random.key(0), (600,)) + jnp.fft.fft(jnp.arange(600.0)).real / 1e5
        return jnp.where(jnp.tril(jnp.ones((600, 600), bool)), x[:, None] + noise, jnp.full((600, 600), 2.0) * 3)

    check(path, fn, normal(0, 3, 600))
    assert path.stat().st_size < 20_000


def test_symbolic_axes_of_the_example_are_kept(path):
    def fn(x):
        n = x.shape[1]
        halves = lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 2), "SAME")
        return x[:, 1:], x[:, -1], x.mean(1), jnp.tri(n), x.T.reshape(-1), jnp.pad(x, 1), halves, x[:, ::2] * (n // -3)

    save(path, fn, jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, length", constraints=["length >= 2"]), "f4"))
    assert list(input_shapes(path).values()) == [["rows", "length"]]
    for x in normal(0, 3, 7), normal(0, 1, 2):
        assert_close(run(path, x), fn(jnp.asarray(x)))
